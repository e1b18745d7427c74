"""The cases in which a conversion gives an error, and no model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn
from weakref import WeakKeyDictionary

from autocast.base.errors import ModelError, SpeedupError, ToleranceError, listing
from autocast.base.log import warn
from autocast.base.reasons import Heading, Reason
from autocast.flows.measure import Request
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.options import Options
from autocast.plan import Plan
from autocast.policy.facts import Facts
from autocast.report.failure import failure
from autocast.report.record import Section
from autocast.report.report import Report
from autocast.report.speed import advice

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
