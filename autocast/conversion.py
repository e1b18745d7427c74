"""The flow of a conversion: calibrate, plan, rewrite, verify, search, check, report."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from autocast.calibration.profile import profile
from autocast.calibration.statistics import InputStatistics
from autocast.config import Options
from autocast.errors import ModelError, SpeedupError, ToleranceError, listing
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import Effect
from autocast.graph.save import check
from autocast.log import warn
from autocast.measure import Request, measure
from autocast.passes.rescale import with_changed_tensors_renamed
from autocast.passes.retype import with_interface_of, without_the_other_format
from autocast.plan import Heading, Plan, Reason
from autocast.planning import CheckedPlan, Planning
from autocast.report import assemble, speed
from autocast.report.report import Report
from autocast.report.sections import Section, unverified, verified
from autocast.report.speed import advice
from autocast.report.summary import failure
from autocast.rules.facts import Facts
from autocast.rules.partition import load_solver
from autocast.runtime.providers import plugin_paths
from autocast.runtime.tensorrt import EngineBuilder
from autocast.system import thread_pool
from autocast.verify.checks import BuildCheck
from autocast.verify.divergence import conclude
from autocast.verify.verdict import Criteria

# The cases in which a conversion gives an error, and no model.

_reports: WeakKeyDictionary[Exception, Report] = WeakKeyDictionary()


def with_report(refusal: Exception, report: Report) -> Exception:
    """The error, with the report of the result that it refuses."""
    _reports[refusal] = report
    return refusal


def report_of(refusal: Exception) -> Report:
    """Return the report of the result that this error refuses."""
    return _reports[refusal]


@contextmanager
def reporting_refusals(paths: Sequence[Path]) -> Iterator[None]:
    """Write the report of a result that is refused inside the block."""
    try:
        yield
    except (ToleranceError, SpeedupError) as refusal:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)  # it may be an output folder that was not written
            report_of(refusal).save(path)
        raise


def too_slow(report: Report, least: float) -> SpeedupError | None:
    """Return the error for a result that is not shown to gain what ``--min_speedup`` asks."""
    record = report.to_dict()
    if not record["speed"]:
        return SpeedupError(
            f"{record['original']}: --min_speedup cannot be checked, because the target lacks some of the model's "
            "operators and so has no estimate. Name another --target, or drop the flag."
        )
    slowest = min(record["speed"], key=lambda entry: entry["estimated_speedup"])
    if slowest["estimated_speedup"] >= least:
        return None
    gain = math.floor(slowest["estimated_speedup"] * 100) / 100
    return SpeedupError(
        f"{record['original']}: the estimated speed-up on {slowest['runtime']} is {gain:.2f}, below --min_speedup "
        f"{least:g}.{advice(record.get('reasons', []))}"
    )


def refuse_unchecked_criteria(request: Request, verdict: Section) -> None:
    """Refuse a result whose accuracy the user asked for but nothing could check."""
    if request.options.has_own_criteria and request.options.verify_samples != 0:
        raise ToleranceError(
            f"{request.source_name}: the tolerance could not be checked: {verdict['not_verified']}. "
            "Give --verify_samples 0 to write the result unverified."
        )


def refuse_failure(request: Request, verdict: Section) -> NoReturn:
    """Refuse a result that failed its verdict, and say which of the user's choices led to it."""
    options = request.options
    why = failure({**verdict, "options": options.to_dict()})
    insist = "or give --verify_samples 0 to write the result unverified"
    if verdict["verification"]["run_failure"]:
        raise ModelError(f"{request.source_name}: {why}. This is no matter of accuracy, so no tolerance would help.")
    if request.plan is not None:
        raise ToleranceError(f"With {request.plan.origin}, {why}. Convert without the plan, {insist}.")
    if options.force_io_types:
        raise ToleranceError(f"With --force_io_types, {why}. Or drop that flag.")
    if options.forces_nodes_low:
        raise ToleranceError(f"With the nodes that are forced to 16 bits, {why}. Include fewer nodes, {insist}.")
    if options.metric is not None:
        raise ToleranceError(
            f"Even in FP32, {why}. A metric must be an error: 0 for equal outputs, and larger for worse ones."
        )
    raise ToleranceError(
        f"Even in FP32, {why}. The cause is not precision, but a change of opset, "
        "the device, or a model that does not repeat itself."
    )


def check_forced_interface(overridden: Mapping[Node, Reason], is_verified: bool) -> None:
    """Say what ``--force_io_types`` overrides. With no verdict to catch it, a value out of range is an error."""
    for node, reason in overridden.items():
        if node.effect is not Effect.INTERFACE:
            continue
        if not is_verified and reason.heading in (Heading.TOO_LARGE, Heading.TOO_SMALL, Heading.WHOLE_NUMBER):
            raise ToleranceError(f"With --force_io_types, '{node.name}' would be wrong ({reason}). Drop that flag.")
        warn(f"--force_io_types makes '{node.name}' 16-bit, which may do harm on other data ({reason}).")


def require_low_interface(converted: Graph, options: Options) -> None:
    floats = filter(converted.is_float, [*converted.inputs, *converted.outputs])
    others = [name for name in floats if converted.types[name] != options.precision.onnx_type]
    if others:
        raise ToleranceError(
            f"--force_io_types: {listing(others)} cannot be {options.precision.label}, because it is a constant or of "
            "another float type, or a plan holds it. Drop that flag."
        )


def refuse_overflowing_weights(plan: Plan, facts: Facts) -> None:
    """Retrained weights may have left the format, which must not go unnoticed for lack of data."""
    for node, value in facts.convertible_operands():
        if value not in facts.graph.constants or node.is_among(plan.fp32) or value in plan.masks:
            continue
        peak = facts.ranges_with_masks[value].peak
        if peak > plan.options.precision.largest:
            raise ToleranceError(
                f"The weight '{value}' reaches {peak:.3g}, and {plan.origin} would make it "
                f"infinite. List '{node.name}' under \"fp32\" there, or verify with --calibration_data."
            )


# The flow of a conversion: calibrate, plan, rewrite, verify, search, check, report.


class Conversion(NamedTuple):
    graph: Graph
    plan: Plan
    report: Report


def convert_model(request: Request) -> Conversion:
    source, options = request.source, request.options
    criteria = Criteria.of(options, source)
    builder = EngineBuilder.find(plugin_paths(options.trt_plugins)) if options.check_build else None
    widened = without_the_other_format(source, options.precision)
    planning = Planning(request, widened)
    with thread_pool() as meanwhile:  # ONNX Runtime loads a model on one core
        meanwhile.submit(load_solver)
        measured = measure(request, criteria)
    seen = InputStatistics() if measured.statistics is None else measured.statistics.inputs
    shapes = profile(source, seen, options.profile_shapes, options.batch_size)
    build_check = None if builder is None else BuildCheck(builder, source, shapes)
    outcome = planning.run(measured, build_check)
    source.weights.check_unchanged()  # or its failures would be blamed on the result
    converted = outcome.applied.converted
    if widened is not source and options.keep_io_types:
        converted = with_interface_of(converted, source)
    result, renamed = with_changed_tensors_renamed(converted, source, outcome.applied.rescaled.origins)
    check(result.proto, source.proto)
    if outcome.settled is None or outcome.verdict is None:
        verdict = unverified(measured.why_unverified, criteria.tolerance)
    else:
        conclusion = conclude(outcome.settled.final.verifier, converted, outcome.verdict, options)
        verdict = verified(conclusion, options)
    alternatives = outcome.alternatives()
    source.weights.free_scratch()
    refusal = _refusal(request, outcome, converted, verdict)
    subject = assemble.Subject(
        source, request.source_name, request.output_name, options, measured.statistics, outcome.tf32
    )
    sections = verdict | speed.build_section(outcome.build)
    sections["renamed"] = renamed
    if refusal is None:
        sections |= speed.command_section(request.output_name, converted, options, shapes, outcome.build, outcome.tf32)
    report = assemble.conversion(subject, sections, outcome.plan, outcome.applied, outcome.facts, alternatives)
    if refusal is None and options.min_speedup is not None:
        refusal = too_slow(report, options.min_speedup)
    if refusal is not None:
        raise with_report(refusal, report)
    return Conversion(result, outcome.plan, report)


def _refusal(request: Request, outcome: CheckedPlan, converted: Graph, verdict: Section) -> Exception | None:
    """The error for a result that is not accurate enough. It is raised once the report stands."""
    try:
        if request.options.force_io_types:
            overridden = {} if outcome.planner is None else outcome.planner.overridden
            check_forced_interface(overridden, is_verified=outcome.verdict is not None)
            require_low_interface(converted, request.options)
        if request.plan is not None and outcome.verdict is None:
            refuse_overflowing_weights(outcome.plan, outcome.facts)
        if verdict["passed"] is False:
            refuse_failure(request, verdict)
        if verdict["passed"] is None:
            refuse_unchecked_criteria(request, verdict)
    except ToleranceError as refusal:
        return refusal
    return None
