"""Tells the user what is wrong with a result, and what to do about it.

Each function reads a finished record and returns words. There are two kinds of them:

- A warning goes with a result that is written, but that may disappoint.
- A refusal is the error that takes the place of a result. Only the report is written then.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from autocast.errors import SpeedupError, listing, rounded_up
from autocast.measure import Measurements, Request
from autocast.report.schema import FolderRecord, ModelRecord, ReasonCost, Speed, Verification
from autocast.targets.speed import CLEARLY_FASTER
from autocast.verify.verdict import describe

NOTICEABLE = 0.01  # a reason for FP32 that costs a smaller share of the time is left to the report
_LARGEST_USEFUL_ERROR = 0.1  # a model that is further off than this is broken, and not just less accurate
_LITTLE_OF_THE_WORK = 0.5
_MOSTLY_LAUNCHES = 0.8
_BUILD_ROUTE = '--setBuildRoute="-cask:fp16_acc=off -cask_fusion:fp16_acc=off"'
_OR_UNVERIFIED = "or give --verify_samples 0 to write the result unverified"


def is_useful(tolerance: float, record: ModelRecord) -> bool:
    """Whether this tolerance may be suggested. A metric has a scale of its own, so the user's tolerance counts too."""
    return tolerance <= max(_LARGEST_USEFUL_ERROR, 10 * record.tolerance)


def accuracy_warnings(record: ModelRecord) -> Iterator[str]:
    """Yield the warnings about what a verdict of "passed" leaves open."""
    if record.calibration and (untested := record.calibration.unexercised):
        yield f"The data does not exercise all of the model: {'; '.join(untested[:4])}. Add samples that do."
    if record.passed and record.verification:
        for part in record.verification.doubts[:1]:
            above = describe(asdict(part), limit_is="which is more than")
            yield f"The result passes, but {above}. If your task depends on such details, judge it with --metric."


def warnings_about(record: ModelRecord, request: Request, measured: Measurements) -> Iterator[str]:
    """Yield the warnings about a conversion."""
    yield from accuracy_warnings(record)
    if record.build and record.build.original_builds:
        yield f"{record.build.builder} builds the original, but not the result: {record.build.refusal}."

    if measured.missing:
        yield (
            f"Nothing here can run {listing(measured.missing)} (see --trt_plugins). Calibration and verification "
            "covered only the nodes that do not depend on that."
        )

    graph, keep_io_types = request.source, request.options.keep_io_types or request.options.target == "cpu"
    kept = [node for node in record.nodes if node.op_type in ("Input", "Output") and node.reason]
    if kept and not keep_io_types:
        verb = "stays" if len(kept) == 1 else "stay"
        yield f"{listing(node.name for node in kept)} {verb} FP32 ({kept[0].reason})."
    defaults = graph.fp32_among(graph.defaults)
    if keep_io_types and len(defaults) > 1:
        yield f"The weights {listing(defaults, 3)} are also inputs, so they stay FP32 as the other inputs do."
    ranges = measured.statistics.ranges if measured.statistics else {}
    if graph.inputs and all(name in ranges and ranges[name].peak == 0 for name in graph.inputs):
        yield "The calibration data is all zeros, so it says little about real inputs."

    speeds = record.speed if record.calibration else []  # without data, the shapes behind an estimate are guesses
    if little := _little_converted(record) or _little_gain(speeds, record.reasons):
        yield little
    for speed in speeds:
        if (gain := round(speed.estimated_speedup, 2)) < 1:
            yield f"On {speed.runtime} the result is slower than the original: an estimated {gain:.2f}x."


def _little_converted(record: ModelRecord) -> str | None:
    """Return a warning if less than half of the work is in 16 bits."""
    totals, label = record.totals, record.format_limits.name.upper()
    advice = _advice_on(sorted(record.reasons, key=lambda reason: -reason.work))
    if record.options.get("target") == "cpu":
        saved = 1 - totals.weight_bytes.after / max(totals.weight_bytes.before, 1)
        is_little = 2 * saved < _LITTLE_OF_THE_WORK
        return (
            f"Few weights went to {label}, so they are only {max(saved, 0):.0%} smaller.{advice}" if is_little else None
        )
    if not record.nodes and totals.low_share:
        return "The model has no FP32 node, so it is converted already. Give the original."
    if all(node.precision == "fp32" for node in record.nodes) and not totals.low_share:
        return f"No node went to {label}, so the result is still FP32. Any gain comes from fusing or folding.{advice}"
    share = 1.0 if totals.low_share is None else totals.low_share + totals.fp32_arithmetic_share
    if share < _LITTLE_OF_THE_WORK:
        return f"Only {share:.0%} of the multiply-adds went to {label}.{advice}"
    return None


def _little_gain(speeds: Sequence[Speed], reasons: Sequence[ReasonCost]) -> str | None:
    best = max((speed.estimated_speedup for speed in speeds), default=math.inf)
    if best >= CLEARLY_FASTER:
        return None
    is_small = all(speed.launch_share > _MOSTLY_LAUNCHES for speed in speeds)
    why = " At these sizes, launching the kernels takes most of the time." if is_small else _advice_on(reasons)
    return f"The estimated speed-up over FP32 is only {best:.2f}.{why}"


def _advice_on(reasons: Sequence[ReasonCost]) -> str:
    """Return two sentences about the first of these reasons that the user can override, or nothing."""
    for reason in reasons:
        if reason.lift and max(reason.cost or 0, reason.work) >= NOTICEABLE:
            return f" The costliest reason for FP32 is '{reason.heading}'. {reason.lift}."
    return ""


def costly_search(record: ModelRecord, before_the_search: Sequence[Speed]) -> Iterator[str]:
    """Yield a warning that names what would be faster, if the search cost over half of the gain on some runtime."""
    gains = {speed.runtime: speed.estimated_speedup for speed in record.speed}
    at_best = {speed.runtime: speed.estimated_speedup for speed in before_the_search}
    halved = [name for name, best in at_best.items() if best > CLEARLY_FASTER and gains[name] - 1 < (best - 1) / 2]
    if not halved:
        return
    sentences = [f"The tolerance costs over half of the gain on {halved[0]}."]
    for other in record.other_targets:
        if other.estimated_speedup > CLEARLY_FASTER * gains.get(other.runtime, 1):
            gain = f"about {other.estimated_speedup:.2f}x on {other.runtime}"
            sentences.append(f"--target {other.target} would give {gain}.")
            if other.target == "cuda" and "TensorRT" in halved:
                sentences.append(f"From TensorRT 11.1 on, trtexec {_BUILD_ROUTE} asks for the same FP32 sums.")
    for fastest in [row for row in record.choices if is_useful(row.tolerance, record) and not row.is_chosen][:1]:
        speedup = next(speed.estimated_speedup for speed in fastest.speed if speed.runtime == halved[0])
        sentences.append(f"--tolerance {fastest.tolerance:g} gives {speedup:.2f}x.")
    yield " ".join([*sentences, "A --metric that fits your task may allow more too."])


def failure(record: ModelRecord, checked: Verification) -> str:
    """Say why a verdict is negative, and which tolerance would pass."""
    if checked.run_failure:
        return f"the runtime cannot run the converted model: {checked.run_failure}"
    if not checked.findings:  # version 1 of the report has none
        return f"the error is {record.error:.3g}, against a tolerance of {record.tolerance:g}"
    worst, needed = describe(asdict(checked.findings[0])), checked.needed_tolerance
    if math.isinf(needed):
        return f"{worst}, so no tolerance would pass"
    has_element_limits = any(record.options.get(name) is not None for name in ("atol", "rtol"))
    if not is_useful(needed, record) and not has_element_limits:
        return f"{worst}. That is too far off for a larger tolerance to make sense"
    if isinstance(record.options.get("tolerance"), dict) or has_element_limits:
        return f"{worst}; limits that are all {rounded_up(needed / record.tolerance):g} times as large would pass"
    return f"{worst}; --tolerance {rounded_up(needed):g} would pass"


def failed_conversion(request: Request, why: str) -> str:
    """Return the message for a result that failed its verdict. It names the user's choice that led to the failure."""
    options = request.options
    if request.plan is not None:
        return f"With {request.plan.origin}, {why}. Convert without the plan, {_OR_UNVERIFIED}."
    if options.force_io_types:
        return f"With --force_io_types, {why}. Or drop that flag."
    if options.forces_nodes_low:
        return f"With the nodes that are forced to 16 bits, {why}. Include fewer nodes, {_OR_UNVERIFIED}."
    if options.metric is not None:
        return f"Even in FP32, {why}. A metric must be an error: 0 for equal outputs, and larger for worse ones."
    return (
        f"Even in FP32, {why}. The cause is not precision, but a change of opset, "
        "the device, or a model that does not repeat itself."
    )


def too_slow(record: ModelRecord | FolderRecord, least: float | None) -> SpeedupError | None:
    """Return the error for a result that is not shown to gain what ``--min_speedup`` asks."""
    if least is None:
        return None
    if not record.speed:
        return SpeedupError(
            f"{record.original}: --min_speedup cannot be checked, because the target lacks some of the model's "
            "operators and so has no estimate. Name another --target, or drop the flag."
        )
    speedup, runtime = min((speed.estimated_speedup, speed.runtime) for speed in record.speed)
    if speedup >= least:
        return None
    advice = _advice_on(record.reasons) if isinstance(record, ModelRecord) else ""
    return SpeedupError(
        f"{record.original}: the estimated speed-up on {runtime} is {math.floor(speedup * 100) / 100:.2f}, "
        f"below --min_speedup {least:g}.{advice}"
    )
