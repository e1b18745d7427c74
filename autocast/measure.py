"""Runs the original model on the user's data.

One pass over the feeds gives two things:

- The statistics hold the range of every tensor. The rules plan with them.
- The verifier holds the original's outputs on some of the feeds. Every converted model is compared with those.

Stored statistics need no pass. If nothing here can run some operator, the pass covers the nodes that come before it.
The ``calibrate`` command uses only the first half, for one shard of the feeds, here or on Dask workers.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autocast.calibration.calibrate import calibrate
from autocast.calibration.statistics import Statistics, attributes_fingerprint, data_fingerprint, model_fingerprint
from autocast.config import Options
from autocast.data.feeds import Feeds, no_samples_error
from autocast.data.formats import Context
from autocast.data.random import random_feeds
from autocast.data.rollout import Rollout, Statefulness
from autocast.data.sources import data_files, is_processed, label_of, named_paths, read_sources
from autocast.errors import ModelError, NoKernelError, UsageError, listing
from autocast.files import require_room
from autocast.graph import save
from autocast.graph.constraints import signature_of
from autocast.graph.dataflow import input_hints
from autocast.graph.graph import Graph
from autocast.graph.load import ModelSource
from autocast.graph.sessions import on_runtime
from autocast.log import warn
from autocast.passes.norms import decompose
from autocast.passes.retype import load_original
from autocast.plan import Plan, Reason
from autocast.runtime import cluster, session
from autocast.runtime.providers import Backend, select
from autocast.verify.emulation import emulate, with_fixed_draws
from autocast.verify.reference import (
    Reference,
    affordable_feeds,
    choose_feeds,
    feeds_for_a_first_look,
    measurable,
    runnable_part,
)
from autocast.verify.verdict import Criteria
from autocast.verify.verifier import Runner, Verifier, choose_runner


@dataclass(frozen=True)
class Request:
    """One model, and what the user gave for it. The names are those that messages and the report use."""

    source: Graph
    options: Options
    source_name: str
    output_name: str
    data: Any = None
    statistics: Statistics | None = None
    plan: Plan | None = None
    may_run: bool = True  # false where the original must not run, not even on random inputs
    why_no_run: str = "no calibration data was given, so nothing was verified"
    fp32_interface: Mapping[str, Reason] = field(default_factory=dict)  # by the names of Input and Output nodes

    @property
    def runs_the_original(self) -> bool:
        is_replay = self.data is None and (self.statistics is not None or self.plan is not None)
        return self.may_run and not is_replay


@dataclass(frozen=True)
class Measurements:
    """What running the original gave. Without a ``verifier``, ``why_unverified`` says why there is none."""

    criteria: Criteria
    statistics: Statistics | None
    verifier: Verifier | None = None
    why_unverified: str = ""
    reference: Reference | None = None  # if the original ran

    @property
    def missing(self) -> list[str]:
        """The operators that nothing here can run, if the nodes before them ran."""
        return [] if self.reference is None else sorted(self.reference.missing)

    def statistics_of(self, graph: Graph, indices: Sequence[int] | None = None) -> Statistics | None:
        """Calibrate a prepared or fused form of the model, on these feeds or on all.

        If the original never ran, there are no feeds, and its own statistics are returned.
        """
        if (reference := self.reference) is None:
            return self.statistics
        feeds = reference.feeds
        part = runnable_part(decompose(graph), reference.missing)
        runnable = measurable(part, feeds, reference.backend, reference.seed)
        return calibrate(runnable, range(len(feeds)) if indices is None else indices)


def measure(request: Request, criteria: Criteria) -> Measurements:
    """Return the statistics and the verifier, as far as the request and this machine allow."""
    source, statistics = request.source, request.statistics
    if statistics is not None and not statistics.is_of(model_fingerprint(source), attributes_fingerprint(source)):
        raise UsageError(
            f"{statistics.origin} holds the statistics of another model than {request.source_name}, or of other "
            "weights or attributes. Run 'autocast calibrate' on this one."
        )
    if not request.runs_the_original:
        return Measurements(criteria, statistics, why_unverified=request.why_no_run)
    try:
        return run_original(request, criteria, in_part=True)
    except NoKernelError as error:
        warn(f"{error} Calibration and verification were not possible: only the graph and its weights were read.")
        why = "the model cannot run here, so calibration and verification were not possible"
        return Measurements(criteria, statistics, why_unverified=why)
    except ModelError as error:
        raise ModelError(f"{request.source_name}: {error}") from error


def run_original(request: Request, criteria: Criteria, in_part: bool = False) -> Measurements:
    """Calibrate on all the feeds, and choose those to verify on.

    An operator that cannot run here raises ``NoKernelError``. With ``in_part`` the nodes before it run regardless.
    """
    source, options = request.source, request.options
    backend = select(options.reference_providers, options.trt_plugins)
    runner = choose_runner(options)
    if options.verify_samples != 0:
        size = save.weight_bytes(source.proto, source.weights)
        require_room(Path(tempfile.gettempdir()), size, "verification", "Point TMPDIR at a larger disk.")
        session.start()  # the child process of the load check starts up while the feeds run
    missing = _without_a_schema(source, backend)
    _require_a_part(source, missing, in_part)  # fail before the warning about random inputs is printed
    feeds = open_feeds(source, request.data, options, backend)
    while True:
        try:
            return _measure(request, criteria, Reference(source, feeds, backend, options.seed, missing), runner)
        except NoKernelError as error:  # ONNX Runtime knows the schemas of some plugins, such as EfficientNMS_TRT
            op_types = re.findall(r"(\w+)\(-?\d+\)", str(error))  # its message has the type and the version
            named = {node.op for node in source.nodes if node.proto is not None and node.proto.op_type in op_types}
            if named <= missing or not in_part:
                raise
            missing |= named
            _require_a_part(source, missing, in_part)


def _measure(request: Request, criteria: Criteria, reference: Reference, runner: Runner) -> Measurements:
    source, feeds, options = reference.graph, reference.feeds, request.options
    all_feeds = range(len(feeds))
    statistics = request.statistics
    if statistics is None:
        statistics = calibrate(reference.original, all_feeds, None if options.verify_samples == 0 else reference)
    else:
        _check_statistics_cover(feeds, statistics)

    if options.verify_samples == 0:
        return Measurements(criteria, statistics, None, "--verify_samples is 0", reference)
    if reference.missing and criteria.metric is not None:
        unknown = listing(sorted(reference.missing))
        needs_outputs = f"the metric needs the model's outputs, and nothing here can run {unknown}"
        return Measurements(criteria, statistics, None, needs_outputs, reference)
    # A costly model is verified on a few feeds first. The reserve is used only if its error is near the tolerance.
    most = options.verify_samples or affordable_feeds(source, statistics)
    first = options.verify_samples or feeds_for_a_first_look(source, statistics) or most
    reserve = choose_feeds(feeds, most, statistics) if first < min(most, len(feeds)) else ()
    verifier = Verifier.of(reference, choose_feeds(feeds, first, statistics), runner, criteria, reserve)
    why = verifier.baseline.why_nothing_to_compare()
    if why is not None:
        warn(f"Nothing was verified: {why}.")
        return Measurements(criteria, statistics, None, why, reference)
    return Measurements(criteria, statistics, verifier, reference=reference)


def _check_statistics_cover(feeds: Feeds, statistics: Statistics) -> None:
    """Warn if stored statistics were not measured on these feeds."""
    feeds.check(range(len(feeds)))
    if statistics.shards:
        return  # incomplete shards got their warning when they were merged
    if statistics.feeds < len(feeds):
        warn(f"The statistics cover {statistics.feeds} feeds, but the data has {len(feeds)}.")
    elif statistics.data not in (None, data_fingerprint(feeds, range(len(feeds)))):
        warn(
            f"The ranges in {statistics.origin} were measured on other data than this, so only the feeds that are "
            "verified are known to fit them. Drop --statistics to measure this data."
        )


def _without_a_schema(graph: Graph, backend: Backend) -> set[str]:
    """Return the operators that ONNX Runtime does not know. TensorRT's provider may run them as plugins."""
    if any(provider.kind == "trt" for provider in backend.providers):
        return set()
    return {node.op for node in graph.nodes if node.proto is not None and signature_of(graph, node) is None}


def _require_a_part(graph: Graph, missing: set[str], in_part: bool) -> None:
    """Raise ``NoKernelError`` if operators are missing, unless running the nodes before them is of use."""
    if missing and not (in_part and runnable_part(graph, missing).outputs):
        raise NoKernelError(f"Nothing here can run the operator {min(missing)} (see --trt_plugins).")


def open_feeds(graph: Graph, data: Any, options: Options, backend: Backend) -> Feeds:
    """Return the feeds: random ones without data, and otherwise the user's, with any state that they lack added."""
    state = Statefulness.of(graph, options)
    if data is None:
        _warn_of_unused(options, "steps", "preprocess", because="there is no calibration data")
        return random_feeds(graph, options, input_hints(graph))

    sources = list(read_sources(data, Context(graph, options, state.inputs)))
    if not sources:
        raise no_samples_error(label_of(data))
    _warn_of_unused(options, "val_range", because="it describes random inputs")
    left_out = state.left_out_of(graph, sources[0])
    if left_out:
        runnable = emulate(with_fixed_draws(graph, options.seed))
        with on_runtime(runnable.proto, runnable.weights, backend) as loaded:
            return Rollout(graph, options, replace(state, pairs=left_out), loaded.run).feeds(sources)

    _warn_of_unused(options, "steps", because="the data leaves out no state that --state or the model's names show")
    if options.input_shapes and not any(map(is_processed, data_files(data))):
        _warn_of_unused(
            options, "input_shapes", because="it describes random inputs, images, audio, text and first states"
        )
    feeds = Feeds(graph, sources)
    feeds.refuse_if_empty(label_of(data))
    return feeds


def _warn_of_unused(options: Options, *names: str, because: str) -> None:
    for name in names:
        if getattr(options, name) not in (None, ()):
            warn(f"--{name} is ignored: {because}.")


# The ``calibrate`` command.


def calibrate_here(graph: Graph, data: Any, options: Options, first: int, step: int) -> Statistics:
    """Return the statistics of every ``step``-th feed, starting at ``first``."""
    backend = select(options.reference_providers, options.trt_plugins)
    feeds = open_feeds(graph, data, options, backend)
    original = measurable(runnable_part(graph, _without_a_schema(graph, backend)), feeds, backend, options.seed)
    indices = range(first, len(feeds), step)
    return replace(
        calibrate(original, indices),
        model=model_fingerprint(graph),
        attributes=attributes_fingerprint(graph),
        data=data_fingerprint(feeds, indices),
    )


def calibrate_on_workers(
    model: ModelSource, data: Any, options: Options, first: int, step: int, workers: int | None, scheduler: str | None
) -> Statistics:
    """Return what ``calibrate_here`` does, with the feeds split among Dask workers."""
    data_paths = [os.path.abspath(path) for path in named_paths(data)]
    if not data_paths or not isinstance(model, str | os.PathLike):
        raise UsageError("Workers get paths, never arrays. Give the model and the calibration data as files.")
    model_path = os.path.abspath(model)
    with cluster.connect(workers, scheduler, needs_gpu=options.needs_gpu) as pool:
        count = pool.size(options.needs_gpu)
        tasks = [(model_path, data_paths, options, first + worker * step, step * count) for worker in range(count)]
        return Statistics.merge(*pool.results(_calibrate_file, tasks, options.needs_gpu))


def _calibrate_file(path: str, data: list[str], options: Options, first: int, step: int) -> Statistics:
    return calibrate_here(load_original(path), data, options, first, step)
