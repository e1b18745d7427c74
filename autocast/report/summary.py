"""The summary that the command line prints: a title, then rows that each have a label and a sentence."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import asdict

from autocast.errors import counted, listing, printable
from autocast.plan import Reason
from autocast.report import schema
from autocast.report.advice import CLEARLY_FASTER, failure
from autocast.report.schema import ApplicationRecord, ConversionRecord, FolderRecord, ModelRecord, Verification
from autocast.verify.verdict import describe

_LONGEST_COMMAND = 600
_MOST_OUTPUTS = 3
_MOST_DIFFERENCES = 10
_WORTH_FUSING = 1.25  # a smaller gain gets no hint

_Rows = Iterator[tuple[str, str]]  # a label, and its text


def summary(record: schema.AnyRecord) -> str:
    """Return the lines for a record of any kind. Control characters in a model's names are escaped."""
    if isinstance(record, ApplicationRecord):
        lines = _application_lines(record)
    elif isinstance(record, FolderRecord):
        lines = _folder_lines(record)
    else:
        lines = _model_lines(record)
    return "\n".join(map(printable, lines))


def _aligned(rows: Iterable[tuple[str, str]]) -> list[str]:
    return [f"  {label:<10}{text}" for label, text in rows]


def _application_lines(record: ApplicationRecord) -> Iterator[str]:
    share = f"{record.differing_lines:,} of {counted(record.lines, 'line')} differ"
    outcome = record.failure or f"{share}, tolerance {record.tolerance:g}"
    calls = ", ".join(f"{count:,} of {name}" for name, count in record.calls.items())
    rows = [
        ("Verdict", f"{'passed' if record.passed else 'FAILED'}: {outcome}"),
        ("Calls", f"{calls}; by {record.method}"),
    ]
    for tie in record.near_ties[:1]:
        where = f"call {tie.call} of {tie.model}, where the two best scores of '{tie.output}'"
        rows.append(("Near tie", f"the runs part at a near tie in {where} have a margin of {tie.margin:.2g}"))
        rows.append(("", "that is no failure, so the lines were compared with the original's choice at near ties"))
    if parting := record.first_parting:
        rows.append(("Parting", f"call {parting.call} of {parting.model} {parting.what}"))
    yield f"Ran the application on {record.original} and on {record.converted}"
    yield from _aligned(rows)
    for difference in record.differences[:_MOST_DIFFERENCES]:
        for sign, text in (("-", difference.original), ("+", difference.converted)):
            if text is not None:
                yield f"{difference.line:>6} {sign} {text:.200}"


def _folder_lines(record: FolderRecord) -> Iterator[str]:
    """Yield the folder's verdict, and the main rows of each part. The rest is in the report."""
    if record.passed is None:
        verdict = f"NOT VERIFIED in full: {record.not_verified}"
    else:
        verdict = "every part passed" if record.passed else "FAILED in some parts"
    yield f"{_title(record, record.parts[0].report)}: {verdict}"
    if record.speed:
        weights = "by its recorded calls" if any(part.calls for part in record.parts) else "once"
        yield from _aligned([("Speed-up", f"{_gains(record.speed)}, with each part counted {weights}")])
    for part in record.parts:
        rows = [row for row in _model_rows(part.report) if row[0] not in ("Sample", "Closest", "Data", "Opset")]
        if part.borrowed_from:
            rows.append(("Data", f"it never ran, so it borrowed the feeds of {part.borrowed_from}"))
        yield f"{part.name}, {counted(part.calls, 'call')}" if part.calls else part.name
        yield from _aligned(rows)
    if len(record.parts) > 1:
        command = f"autocast compare {record.original} {record.converted} -- COMMAND"
        yield f"Each part was judged alone. To judge your whole application: {command}"


def _model_lines(record: ModelRecord) -> Iterator[str]:
    yield _title(record, record)
    yield from _aligned(_model_rows(record))
    if reasons := list(_reasons(record)):
        yield from ("FP32 nodes, by reason and the estimated time that it costs:", *reasons)
    yield from _choices(record)
    yield from _trtexec(record)


def _title(record: schema.Record, model: ModelRecord) -> str:
    if isinstance(model, ConversionRecord):
        return f"Converted {record.original} to {record.converted}"
    return f"Compared {record.original} with {record.converted}"


def _model_rows(record: ModelRecord) -> _Rows:
    for section in (_speed, _verdict, _data, _totals, _build):
        yield from section(record)


def _gains(gains: Sequence[schema.Gain]) -> str:
    return "estimated, not measured: " + ", ".join(f"{each.estimated_speedup:.2f}x on {each.runtime}" for each in gains)


def _speed(record: ModelRecord) -> _Rows:
    for first in record.speed[:1]:
        yield "Speed-up", _gains(record.speed)
        batch = f"batch size {first.batch_size}; --gpu and --batch_size change that"
        if first.batch_size is None:
            batch = "the model's fixed batch size; --gpu changes that"
        yield "", f"for NVIDIA's {first.device}, at {batch}"
    gain = max((speed.gain_if_fused for speed in record.speed), default=1)
    if record.fuser:
        yield "Fused", f"by {record.fuser}, so the result runs on ONNX Runtime alone"
    elif gain >= _WORTH_FUSING and isinstance(record, ConversionRecord) and not record.options.get("fuse"):
        flags = "--fuse" if record.options.get("target") in ("cuda", "webgpu") else "--target cuda --fuse"
        yield "Fusing", f"on ONNX Runtime, {flags} gains up to {gain:.1f}x more, if a fuser knows this attention"
    ours = {speed.runtime: speed.estimated_speedup for speed in record.speed}
    for other in record.other_targets:
        if other.estimated_speedup >= CLEARLY_FASTER * ours.get(other.runtime, math.inf):
            gain_there = f"about {other.estimated_speedup:.2f}x on {other.runtime}"
            yield "Target", f"for that runtime alone, --target {other.target} would give {gain_there}"
    if record.verification and (times := record.verification.measured_seconds):
        both = f"{times.before * 1e3:.3g} ms in FP32, {times.after * 1e3:.3g} ms converted"
        yield "Measured", f"{both}, for one feed on {record.verification.method}"


def _verdict(record: ModelRecord) -> _Rows:
    checked = record.verification
    if record.passed is None or checked is None:
        yield "Verdict", f"NOT VERIFIED: {record.not_verified}"
        return
    if record.passed:
        yield from _passed(record, checked)
    else:
        yield "Verdict", f"FAILED: {failure(record, checked)}"
    yield from _top_1(checked.outputs)
    if checked.divergence:
        yield "Breaks at", _divergence(checked.divergence)
    yield "Verified", _method(checked)
    # The steps of one run of a stateful model are not independent samples.
    if record.passed and checked.feeds and not checked.random_inputs and not checked.longest_run:
        # If more than this share of inputs were worse, one of them would have been among the feeds, 19 times in 20.
        percent = 100 * (1 - 0.05 ** (1 / len(checked.feeds)))
        yield "Sample", f"up to {percent:.2g}% of inputs like these may be worse than the worst feed (95% confidence)"
    if checked.not_loaded:
        yield "Loading", f"not checked: {checked.not_loaded}"
    if checked.longest_run:
        yield "State", f"the result ran on its own state, for up to {counted(checked.longest_run, 'step')}"
    elif checked.state:
        pairs = counted(len(checked.state), "output")
        yield "State", f"{pairs} fed back; only single steps were verified, so drift over many was not measured"
    if checked.decisions:
        flipped = sum(decision.flipped for decision in checked.decisions)
        total = sum(decision.total for decision in checked.decisions)
        yield "Decisions", f"{flipped:,} of {total:,} fall the other way; the error is that with the original's choices"


def _passed(record: ModelRecord, checked: Verification) -> _Rows:
    worst_feed = max((feed.error for feed in checked.feeds), default=0)
    measure = f"metric {checked.metric}" if checked.metric else "error"
    tolerance = f"tolerance {record.tolerance:g}"
    own = [f"'{each.name}' {each.tolerance:g}" for each in checked.outputs if each.tolerance != record.tolerance]
    if own:
        tolerance += f" ({', '.join(own[:4])})"
    yield "Verdict", f"passed: {measure} {record.error:.2g} (worst feed {worst_feed:.2g}), {tolerance}"
    for closest in checked.findings[:1]:
        if closest.view not in ("overall", "metric") and closest.severity > 0.5:
            yield "Closest", describe(asdict(closest))
    for doubt in checked.doubts[:1]:
        yield "Doubt", f"{describe(asdict(doubt))}. If your task reads that, judge it with --metric"


def _top_1(outputs: Sequence[schema.OutputRow]) -> _Rows:
    scored = sorted((output.top1_agreement, output.name) for output in outputs if output.top1_agreement is not None)
    shares = [f"{math.floor(share * 1000) / 1000:.1%} in '{name}'" for share, name in scored[:_MOST_OUTPUTS]]
    if shares:
        yield "Top-1", f"the highest score stays the same for {', '.join(shares)}"


def _divergence(found: schema.FirstDivergence) -> str:
    what = f"overflows (it reaches {found.peak:.3g} in FP32)" if found.overflows else f"is off by {found.error:.2g}"
    when = f" in iteration {found.iteration}" if found.iteration else ""
    return f"'{found.tensor}', from the {found.op_type} '{found.node}', which {what}{when}"


def _method(checked: Verification) -> str:
    feeds = f"{len(checked.feeds):,} of {counted(checked.total_feeds, 'feed')}"
    if checked.repeats:
        feeds += f" ({checked.repeats:,} more are repeats)"
    if checked.random_inputs:
        feeds += " of RANDOM inputs"
    if checked.method != "emulation":
        return f"on {feeds}, on {checked.method}"
    sums = "FP16" if checked.accumulation == "fp16" else "FP32"
    tf32 = "on" if checked.tf32 else "off"
    return f"on {feeds}, by emulation, with {sums} sums inside MatMul and Conv, and TF32 {tf32}"


def _data(record: ModelRecord) -> _Rows:
    if seen := record.calibration:
        samples = counted(seen.samples, "random sample" if seen.random_inputs else "sample")
        unseen = f"; {counted(len(seen.unobserved), 'tensor')} never had values" if seen.unobserved else ""
        yield "Data", f"{samples} in {counted(seen.feeds, 'feed')}{unseen}"
        if seen.unexercised:
            yield "Untested", "; ".join(seen.unexercised[:4])


def _totals(record: ModelRecord) -> _Rows:
    totals, precision = record.totals, record.format_limits.name
    lowered = sum(node.precision == precision for node in record.nodes)
    share = "" if totals.low_share is None else f"{totals.low_share:.1%} of multiply-adds, "
    nodes = f"{lowered:,} of {counted(len(record.nodes), 'float node')}"
    yield precision.upper(), f"{share}{nodes}, with {counted(totals.casts, 'Cast')}"
    if widened := sum(bool(node.fp32_arithmetic) for node in record.nodes):
        work = f"{totals.fp32_arithmetic_share:.1%} of multiply-adds"
        yield "", f"{widened:,} of those nodes ({work}) compute in FP32 on 16-bit tensors and weights"
    low_inputs = [name for name, kind in totals.inputs.items() if kind == precision]
    if low_inputs and isinstance(record, ConversionRecord):
        names = listing(low_inputs, 1)
        yield "Inputs", f"callers must now give {names} in {precision.upper()}; --keep_io_types avoids that"
    yield "Weights", f"{_size(totals.weight_bytes.before)} -> {_size(totals.weight_bytes.after)}"
    if totals.opset.before != totals.opset.after:
        yield "Opset", f"{totals.opset.before} -> {totals.opset.after}"
    if (scaled := record.rescaling) and scaled.tensors:
        changes = f"{counted(len(scaled.tensors), 'tensor')}, changing {counted(len(scaled.weights), 'weight')}"
        yield "Rescaled", f"{changes} by powers of two"
    if record.renamed:
        count = counted(len(record.renamed), "tensor")
        yield "Renamed", f"{count} with changed values. To refit or swap weights later, use --no_rescale"


def _build(record: ModelRecord) -> _Rows:
    build = record.build
    if build is None:
        return
    if build.builds and build.kernels:
        found = f"{counted(build.kernels, 'kernel')}, {counted(build.fused_attention or 0, 'fused attention block')}"
        yield "Build", f"{build.builder} builds it: {found}"
    elif build.builds:
        yield "Build", f"{build.builder} builds it"
    elif build.original_builds:
        yield "Build", f"FAILED: {build.builder} builds the original, but not this: {build.refusal}"
    else:
        yield "Build", f"not checked: {build.builder} does not build the original either: {build.refusal}"


def _reasons(record: ModelRecord) -> Iterator[str]:
    """Yield a line for each reason, with its busiest node as the example. Only the costliest reason gets a remedy."""
    reasons = [(node, Reason.from_stored(node.reason)) for node in record.nodes if node.reason]
    has_advised = False
    for entry in record.reasons:
        own = [(node, reason) for node, reason in reasons if reason.heading == entry.heading]
        if not own:
            continue
        example, reason = max(own, key=lambda pair: pair[0].work)
        cost = "" if entry.cost is None else f"{entry.cost:>6.1%}  "
        line = f"  {len(own):>5}  {cost}{entry.heading}, {'such as' if len(own) > 1 else 'in'} '{example.name}'"
        yield f"{line}: {reason.detail}" if reason.detail else line
        if entry.lift and not has_advised:
            has_advised = True
            yield f"{'':17}{entry.lift}."


def _choices(record: ModelRecord) -> Iterator[str]:
    if record.choices:
        yield "What each tolerance gives:"
    for choice in record.choices:
        error = f"{'' if choice.is_verified else '~'}{choice.error:.2g}"
        gains = " and ".join(f"{gain.estimated_speedup:.2f}x" for gain in choice.speed)
        share = f"{choice.low_share or 0:.0%} {record.format_limits.name.upper()}"
        columns = f"{choice.tolerance:<8g} error {error:<9}{share:>9}  {_size(choice.weight_bytes):>8}  {gains}"
        yield f"  --tolerance {columns}{'  (this result)' if choice.is_chosen else ''}"


def _trtexec(record: ModelRecord) -> Iterator[str]:
    command, note = record.trtexec, record.trtexec_note
    if command:
        yield "To build a TensorRT engine:"
        if len(command) > _LONGEST_COMMAND:
            command = f"The command has {len(command):,} characters. A --report has it, under 'trtexec'."
        yield f"  {command}"
    if note:
        yield f"  {note}." if command else f"{note}."


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.3g} {unit}"
    return f"{count} bytes"
