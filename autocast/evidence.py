"""Runs the original model: gives the statistics to plan with, and the verifier to judge with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from autocast.analysis.dependence import input_hints
from autocast.base.errors import ModelError, NoKernelError, UsageError
from autocast.base.log import warn
from autocast.calibration.calibrate import calibrate
from autocast.calibration.identity import model_fingerprint
from autocast.calibration.statistics import Statistics
from autocast.data.feeds import Feeds, read_feeds
from autocast.data.random import random_feeds
from autocast.ir.constraints import signature_of
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.plan import Plan
from autocast.runtime.providers import Backend, select
from autocast.verify.criteria import Criteria
from autocast.verify.reference import Reference
from autocast.verify.runners import choose_runner
from autocast.verify.verifier import Verifier, choose_feeds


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


@dataclass(frozen=True)
class Evidence:
    statistics: Statistics | None
    verifier: Verifier | None = None
    why_unverified: str = ""


def gather_evidence(request: Request) -> Evidence:
    """As much evidence as the request and this machine allow."""
    statistics = request.statistics
    if statistics is not None and statistics.model != model_fingerprint(request.source):
        raise UsageError(
            f"{statistics.origin} holds the statistics of another model than {request.source_name}, or of other "
            "weights. Run 'autocast calibrate' on this one."
        )
    is_replay = request.data is None and (statistics is not None or request.plan is not None)
    if is_replay or not request.may_run:
        return Evidence(statistics, why_unverified="no calibration data was given, so nothing was verified")
    try:
        return run_original(request)
    except NoKernelError as error:
        warn(f"{error} Calibration and verification were not possible: only the graph and its weights were read.")
        why = "the model cannot run here, so calibration and verification were not possible"
        return Evidence(statistics, why_unverified=why)
    except ModelError as error:
        raise ModelError(f"{request.source_name}: {error}") from error


def run_original(request: Request) -> Evidence:
    source, options = request.source, request.options
    backend = select(options.reference_providers, options.trt_plugins)
    runner = choose_runner(options)
    if request.data is None:
        _require_kernels(source, backend)  # before random feeds warn of what they are
    feeds = open_feeds(source, request.data, options)
    _require_kernels(source, backend)

    reference = Reference(source, feeds, backend, options.seed)
    all_feeds = range(len(feeds))
    statistics = request.statistics
    if statistics is None:
        will_verify_all = len(feeds) <= options.verify_samples
        statistics = calibrate(reference.original, all_feeds, reference if will_verify_all else None)
    else:
        feeds.check(all_feeds)
    if statistics.feeds < len(feeds) and not statistics.shards:
        warn(f"The statistics cover {statistics.feeds} feeds, but the data has {len(feeds)}.")

    if not options.verify_samples:
        return Evidence(statistics, why_unverified="--verify_samples is 0")
    chosen = choose_feeds(len(feeds), options.verify_samples, statistics)
    return Evidence(statistics, Verifier(reference, chosen, runner, Criteria.of(options)))


def open_feeds(graph: Graph, data: Any, options: Options) -> Feeds:
    """The user's data, or random feeds if there is none."""
    if data is None:
        return random_feeds(graph, options, input_hints(graph))
    if options.input_shapes or options.val_range:
        warn("--input_shapes and --val_range describe random inputs, so they are ignored beside calibration data.")
    return read_feeds(graph, data)


def _require_kernels(graph: Graph, backend: Backend) -> None:
    """Only TensorRT runs an operator that has no schema."""
    if any(provider.kind == "trt" for provider in backend.providers):
        return
    for node in graph.nodes:
        if node.proto is not None and signature_of(graph, node) is None:
            raise NoKernelError(f"Nothing here can run the operator {node.op} (see --trt_plugins).")
