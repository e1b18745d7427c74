"""The flow of a conversion: calibrate, plan, rewrite, verify, search, check, report."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from autocast.analysis.facts import Facts, after_rescaling, gather
from autocast.base.errors import ModelError, NoKernelError, ToleranceError, UsageError
from autocast.base.log import warn
from autocast.calibration import calibrate as calibration
from autocast.calibration.statistics import Statistics
from autocast.data.feeds import Feeds, read_feeds
from autocast.data.random import random_feeds
from autocast.ir import constraints
from autocast.ir.check import check
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.plan import Plan
from autocast.policy import overrides
from autocast.policy.planner import Planner
from autocast.report import assemble, record, summary
from autocast.report.report import Report
from autocast.runtime.providers import Backend, plugin_paths, select
from autocast.runtime.tensorrt import require_tensorrt
from autocast.search.search import search
from autocast.targets import target as targets
from autocast.transforms import opset
from autocast.transforms.apply import apply
from autocast.verify.reference import Reference
from autocast.verify.verdict import Verdict
from autocast.verify.verifier import Verifier, choose_feeds


@dataclass(frozen=True)
class Request:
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
    """What running the model gave. Without a verifier, ``gap`` says why there is none."""

    statistics: Statistics | None
    verifier: Verifier | None = None
    gap: str = ""


def convert(request: Request) -> tuple[Graph, Plan, Report]:
    source, options = request.source, request.options
    targets.check_target(options.target)
    overrides.warn_of_unmatched(source, options)
    graph = _at_its_opset(request)
    evidence = gather_evidence(request)
    verifier, verdict = evidence.verifier, None

    if request.plan is None:
        shaped = replace(options, opset=graph.opset) if graph is not source else options
        planner = Planner(graph, source.fingerprint, shaped, evidence.statistics)
        facts = planner.facts
        if verifier is None:
            applied = apply(graph, plan := planner.plan())
        else:
            best = search(planner, verifier)
            plan, applied, verdict = best.plan, best.applied, best.verdict
    else:
        applied = apply(graph, plan := replace(request.plan, options=options))
        facts = after_rescaling(gather(graph, options, evidence.statistics), applied.rescaled)
        if verifier is None:
            _check_weights(plan, facts)
        else:
            verdict = verifier.verify(applied.converted, options.allowed_error)

    check(applied.converted.proto, source.proto)
    judged = _judge(request, evidence, verdict)
    subject = assemble.Subject(source, request.source_name, request.output_name, options, evidence.statistics)
    return applied.converted, plan, assemble.conversion(subject, judged, plan, applied, facts)


def _at_its_opset(request: Request) -> Graph:
    if (plan := request.plan) is None:
        graph = opset.raise_where_useful(request.source, request.options)
    elif plan.graph == request.source.fingerprint:
        graph = opset.at_least(request.source, request.options.opset)
    else:
        raise UsageError(
            f"{plan.origin} was made for another graph than {request.source_name}: their nodes or their weights' "
            "shapes differ. Convert this model with --save_plan to get a plan for it."
        )
    if request.options.trt_plugins_precision:
        constraints.solve(graph, request.options)  # refuses a wrong number of types before anything slow
    return graph


def open_feeds(graph: Graph, data: Any, options: Options) -> Feeds:
    if data is None:
        return random_feeds(graph, options)
    if options.input_shapes or options.val_range:
        warn("--input_shapes and --val_range describe random inputs, so they are ignored beside calibration data.")
    return read_feeds(graph, data)


def open_device(options: Options) -> Backend | None:
    if (device := options.device) is None:
        return None
    if device.kind != "trt":
        return select([device])
    require_tensorrt()
    return Backend((device,), plugin_paths(options.trt_plugins))


def gather_evidence(request: Request) -> Evidence:
    source, options, statistics = request.source, request.options, request.statistics
    if statistics is not None and statistics.model != calibration.fingerprint(source):
        raise UsageError(
            f"{statistics.origin} holds the statistics of another model than {request.source_name}, or of other "
            "weights. Run 'autocast calibrate' on this one."
        )
    if not request.may_run or (request.data is None and (statistics or request.plan)):
        return Evidence(statistics, gap="no calibration data was given, so nothing was verified")
    backend, device = select(options.reference_providers, options.trt_plugins), open_device(options)
    unknown = [n.op for n in source.nodes if n.proto is not None and constraints.signature_of(source, n) is None]
    try:
        feeds = open_feeds(source, request.data, options) if request.data is not None or not unknown else None
        if unknown and not any(provider.kind == "trt" for provider in backend.providers):
            raise NoKernelError(f"Nothing here can run the operator {unknown[0]} (see --trt_plugins).")
        feeds = feeds or open_feeds(source, None, options)
        reference, every = Reference(source, feeds, backend, options.seed), range(len(feeds))
        if statistics is None:
            statistics = calibration.calibrate(reference, every, keep=len(feeds) <= options.verify_samples)
        else:
            feeds.check(every)
        if statistics.feeds < len(feeds) and not statistics.shards:
            warn(f"The statistics cover {statistics.feeds} feeds, but the data has {len(feeds)}.")
    except NoKernelError as error:
        warn(f"{error} Calibration and verification were not possible: only the graph and its weights were read.")
        return Evidence(statistics, gap="the model cannot run here, so calibration and verification were not possible")
    except ModelError as error:
        raise ModelError(f"{request.source_name}: {error}") from error
    if not options.verify_samples:
        return Evidence(statistics, gap="--verify_samples is 0")
    return Evidence(
        statistics, Verifier(reference, choose_feeds(len(feeds), options.verify_samples, statistics), device)
    )


def _check_weights(plan: Plan, facts: Facts) -> None:
    """Retrained weights may have left the format, which must not pass for want of data."""
    for node, value in facts.operands():
        is_low = not node.is_among(plan.fp32) and value in facts.graph.constants and value not in plan.masks
        if is_low and facts.seen[value].peak > plan.options.precision.largest:
            raise ToleranceError(
                f"The weight '{value}' reaches {facts.seen[value].peak:.3g}, and {plan.origin} would make it "
                f"infinite. List '{node.name}' under \"fp32\" there, or verify with --calibration_data."
            )


def _judge(request: Request, evidence: Evidence, verdict: Verdict | None) -> record.Section:
    tolerance = request.options.allowed_error
    if verdict is None or evidence.verifier is None:
        return record.unverified(evidence.gap, tolerance)
    judged = record.verified(verdict, evidence.verifier, tolerance)
    if not judged["passed"]:
        if request.plan is not None:
            raise ToleranceError(f"With {request.plan.origin}, {summary.failure(judged)}. Or convert without the plan.")
        options = request.options
        if not (options.nodes_to_include or options.op_types_to_include or options.trt_plugins_precision):
            raise ToleranceError(
                f"Even in FP32, {summary.failure(judged)}. The cause is not precision, but a change of opset, "
                "the device, or a model that does not repeat itself."
            )
        message = f"With the nodes that are forced to 16 bits, {summary.failure(judged)}. Or include fewer nodes."
        if options.tolerance is not None:
            raise ToleranceError(message)
        warn(message)
    return judged
