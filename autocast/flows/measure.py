"""Runs the original model: gives the statistics to plan with, and the verifier to judge with."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autocast.base.errors import ModelError, NoKernelError, UsageError
from autocast.base.files import require_room
from autocast.base.log import warn
from autocast.base.reasons import Reason
from autocast.calibration.calibrate import calibrate
from autocast.calibration.coverage import unexercised
from autocast.calibration.identity import attributes_fingerprint, data_fingerprint, model_fingerprint
from autocast.calibration.statistics import Statistics
from autocast.data.feeds import Feeds
from autocast.flows.feeding import open_feeds
from autocast.ir import save
from autocast.ir.constraints import signature_of
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.plan import Plan
from autocast.runtime import isolated
from autocast.runtime.providers import Backend, select
from autocast.transforms.spell_out import spell_out
from autocast.verify.feed_choice import affordable_feeds, choose_feeds, feeds_for_a_first_look
from autocast.verify.judge.criteria import Criteria
from autocast.verify.reference import Reference, measurable
from autocast.verify.runners import choose_runner
from autocast.verify.verifier import Verifier


@dataclass(frozen=True)
class Request:
    """What the user gave."""

    source: Graph
    options: Options
    source_name: str
    output_name: str
    data: Any = None
    statistics: Statistics | None = None
    plan: Plan | None = None
    may_run: bool = True
    why_no_run: str = "no calibration data was given, so nothing was verified"
    fp32_interface: Mapping[str, Reason] = field(default_factory=dict)  # by the names of Input and Output nodes

    @property
    def runs_the_original(self) -> bool:
        is_replay = self.data is None and (self.statistics is not None or self.plan is not None)
        return self.may_run and not is_replay


@dataclass(frozen=True)
class Measurements:
    statistics: Statistics | None
    verifier: Verifier | None = None
    why_unverified: str = ""
    reference: Reference | None = None  # if the original ran

    def statistics_of(self, graph: Graph, indices: Sequence[int] | None = None) -> Statistics | None:
        """The statistics of another form of the model, on these feeds or on all. Without feeds, the original's."""
        if self.reference is None:
            return self.statistics
        feeds = self.reference.feeds
        runnable = measurable(spell_out(graph), feeds, self.reference.backend, self.reference.seed)
        return calibrate(runnable, range(len(feeds)) if indices is None else indices)


def measure(request: Request, criteria: Criteria) -> Measurements:
    """The statistics and the verifier, as far as the request and this machine allow."""
    source, statistics = request.source, request.statistics
    if statistics is not None and not statistics.is_of(model_fingerprint(source), attributes_fingerprint(source)):
        raise UsageError(
            f"{statistics.origin} holds the statistics of another model than {request.source_name}, or of other "
            "weights or attributes. Run 'autocast calibrate' on this one."
        )
    if not request.runs_the_original:
        return Measurements(statistics, why_unverified=request.why_no_run)
    try:
        return run_original(request, criteria)
    except NoKernelError as error:
        warn(f"{error} Calibration and verification were not possible: only the graph and its weights were read.")
        why = "the model cannot run here, so calibration and verification were not possible"
        return Measurements(statistics, why_unverified=why)
    except ModelError as error:
        raise ModelError(f"{request.source_name}: {error}") from error


def run_original(request: Request, criteria: Criteria) -> Measurements:
    source, options = request.source, request.options
    backend = select(options.reference_providers, options.trt_plugins)
    runner = choose_runner(options)
    if options.verify_samples != 0:
        size = save.weight_bytes(source.proto, source.weights)
        require_room(Path(tempfile.gettempdir()), size, "verification", "Point TMPDIR at a larger disk.")
        isolated.start()  # for the load check
    if request.data is None:
        _require_kernels(source, backend)  # before random feeds warn of what they are
    feeds = open_feeds(source, request.data, options, backend)
    _require_kernels(source, backend)

    reference = Reference(source, feeds, backend, options.seed)
    all_feeds = range(len(feeds))
    statistics = request.statistics
    if statistics is None:
        statistics = calibrate(reference.original, all_feeds, None if options.verify_samples == 0 else reference)
    else:
        _check_statistics_cover(feeds, statistics)
    untested = unexercised(source, statistics)
    if untested:
        warn(f"The data does not exercise all of the model: {'; '.join(untested[:4])}. Add samples that do.")

    if options.verify_samples == 0:
        return Measurements(statistics, None, "--verify_samples is 0", reference)
    most = options.verify_samples or affordable_feeds(source, statistics)
    first = options.verify_samples or feeds_for_a_first_look(source, statistics) or most
    reserve = choose_feeds(feeds, most, statistics) if first < min(most, len(feeds)) else ()
    verifier = Verifier.of(reference, choose_feeds(feeds, first, statistics), runner, criteria, reserve)
    why = verifier.baseline.why_nothing_to_compare()
    if why is not None:
        warn(f"Nothing was verified: {why}.")
        return Measurements(statistics, None, why, reference)
    return Measurements(statistics, verifier, reference=reference)


def _check_statistics_cover(feeds: Feeds, statistics: Statistics) -> None:
    feeds.check(range(len(feeds)))
    if statistics.shards:
        return  # they have their own warning
    if statistics.feeds < len(feeds):
        warn(f"The statistics cover {statistics.feeds} feeds, but the data has {len(feeds)}.")
    elif statistics.data not in (None, data_fingerprint(feeds, range(len(feeds)))):
        warn(
            f"The ranges in {statistics.origin} were measured on other data than this, so only the feeds that are "
            "verified are known to fit them. Drop --statistics to measure this data."
        )


def _require_kernels(graph: Graph, backend: Backend) -> None:
    """Only TensorRT runs an operator that has no schema."""
    if any(provider.kind == "trt" for provider in backend.providers):
        return
    for node in graph.nodes:
        if node.proto is not None and signature_of(graph, node) is None:
            raise NoKernelError(f"Nothing here can run the operator {node.op} (see --trt_plugins).")
