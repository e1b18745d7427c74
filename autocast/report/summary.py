"""The summary that the command line prints, and the same rows as a Markdown report.

A summary is a title, and then rows that each have a label and a sentence. For one model they say, in this order: the
verdict, the gain, what to change in the calling code, how it was verified, and what to do next.

That summary must fit a terminal, in 20 lines of 120 characters. If the rows need more, the least important ones are
left out. The Markdown report holds them all, and the warnings too, which a terminal has shown on stderr.
"""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import asdict

from autocast.errors import counted, listing, printable
from autocast.plan import Reason
from autocast.report import schema
from autocast.report.advice import NOTICEABLE, failure, is_useful
from autocast.report.schema import ApplicationRecord, ConversionRecord, FolderRecord, ModelRecord, Verification
from autocast.targets.speed import CLEARLY_FASTER
from autocast.verify.verdict import describe

_LONGEST_COMMAND = 600
_MOST_OUTPUTS = 3
_MOST_DIFFERENCES = 10
_WORTH_FUSING = 1.25  # a smaller gain gets no hint

_WIDTH, _HEIGHT = 120, 20
_FEW_FEEDS = 20  # with fewer, over one input in seven may be worse than all that were verified
# The rows to leave out of a summary that is too long, from the least important on.
_DISPENSABLE = ("Opset", "Data", "Closest", "Rescaled", "Sample", "Decisions", "Renamed", "Top-1", "Other", "FP32")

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


def markdown(record: schema.AnyRecord) -> str:
    """Return the summary and the warnings in Markdown, for a pull request or a CI page."""
    verdict = {True: "Passed", False: "Failed", None: "Not verified"}[record.passed]
    lines = [f"## autocast: {verdict}", ""]
    if isinstance(record, ModelRecord):
        lines += [_escaped(_title(record, record)), "", "| | |", "|---|---|"]
        rows = [*_model_rows(record), *_next_steps(record)]
        lines += [f"| {label and f'**{label}**'} | {_escaped(text)} |" for label, text in rows]
        if record.trtexec:
            lines += ["", "To build a TensorRT engine:", "", f"    {printable(record.trtexec)}"]
        if record.trtexec_note:
            lines += ["", f"{_escaped(record.trtexec_note)}."]
    else:
        lines += [f"    {line}" for line in summary(record).split("\n")]
    if record.warnings:
        lines += ["", "### Warnings", "", *(f"- {_escaped(warning)}" for warning in record.warnings)]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Escape what Markdown would read as markup, because a model's names may hold anything."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#]", r"\\\g<0>", printable(text))


def _aligned(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Return the lines of the rows, with their sentences in one column."""
    lines = []
    for label, text in rows:
        start = f"  {label:<10}"
        lines += textwrap.wrap(
            printable(text), _WIDTH, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False
        )
    return lines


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
        rows.append(("Near tie", f"the runs diverge at a near tie in {where} have a margin of {tie.margin:.2g}"))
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
        rows = [*_model_rows(part.report), *_faster_flags(part.report)]
        rows = [row for row in rows if row[0] not in ("Sample", "Closest", "Data", "Opset")]
        if part.borrowed_from:
            rows.append(("Data", f"it never ran, so it borrowed the feeds of {part.borrowed_from}"))
        yield f"{part.name}, {counted(part.calls, 'call')}" if part.calls else part.name
        yield from _aligned(rows)
    if len(record.parts) > 1:
        command = f"autocast compare {record.original} {record.converted} -- COMMAND"
        yield f"Each part was judged alone. To judge your whole application: {command}"


def _model_lines(record: ModelRecord) -> Iterator[str]:
    rows, ending = [*_model_rows(record), *_next_steps(record)], list(_trtexec(record))
    for label in _DISPENSABLE:
        while len(_aligned(rows)) + len(ending) >= _HEIGHT and (own := [row for row in rows if row[0] == label]):
            rows.remove(own[-1])
    yield _title(record, record)
    yield from _aligned(rows)
    yield from ending


def _next_steps(record: ModelRecord) -> _Rows:
    """Yield what the FP32 nodes cost, and what would be faster."""
    for section in (_reasons, _choices, _faster_flags):
        yield from section(record)


def _title(record: schema.Record, model: ModelRecord) -> str:
    if isinstance(model, ConversionRecord):
        return f"Converted {record.original} to {record.converted}"
    return f"Compared {record.original} with {record.converted}"


def _model_rows(record: ModelRecord) -> _Rows:
    for section in (_verdict, _speed, _totals, _checks, _data, _build):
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
    if record.fuser:
        yield "Fused", f"by {record.fuser}, so the result runs only on ONNX Runtime"
    if record.verification and (times := record.verification.measured_seconds):
        both = f"{times.before * 1e3:.3g} ms in FP32, {times.after * 1e3:.3g} ms converted"
        yield "Measured", f"{both}, for one feed on {record.verification.method}"


def _faster_flags(record: ModelRecord) -> _Rows:
    gain = max((speed.gain_if_fused for speed in record.speed), default=1)
    if gain >= _WORTH_FUSING and isinstance(record, ConversionRecord) and not record.options.get("fuse"):
        flags = "--fuse" if record.options.get("target") in ("cuda", "webgpu") else "--target cuda --fuse"
        yield "Try", f"on ONNX Runtime, {flags} gains up to {gain:.1f}x more, if a fuser knows this attention"
    ours = {speed.runtime: speed.estimated_speedup for speed in record.speed}
    for other in record.other_targets:
        if other.estimated_speedup >= CLEARLY_FASTER * ours.get(other.runtime, math.inf):
            yield "Try", f"--target {other.target} would give about {other.estimated_speedup:.2f}x on {other.runtime}"


def _verdict(record: ModelRecord) -> _Rows:
    checked = record.verification
    if record.passed is None or checked is None:
        yield "Verdict", f"NOT VERIFIED: {record.not_verified}"
        return
    if record.passed:
        yield "Verdict", _passed(record, checked)
    else:
        yield "Verdict", f"FAILED: {failure(record, checked)}"
    if checked.divergence:
        yield "Breaks at", _divergence(checked.divergence, record.format_limits)
    yield from _top_1(checked.outputs)


def _checks(record: ModelRecord) -> _Rows:
    """Yield how the verdict was reached, and what it does not cover."""
    checked = record.verification
    if record.passed is None or checked is None:
        return
    yield "Verified", _method(checked)
    # The steps of one run of a stateful model are not independent samples.
    if record.passed and checked.feeds and not checked.random_inputs and not checked.longest_run:
        # If more than this share of inputs were worse, one of them would have been among the feeds, 19 times in 20.
        percent = 100 * (1 - 0.05 ** (1 / len(checked.feeds)))
        bound = f"up to {percent:.2g}% of inputs like these may be worse than the worst feed"
        if checked.total_feeds - checked.repeats < _FEW_FEEDS:
            yield "Few data", f"{bound}, so add samples"
        else:
            yield "Sample", f"{bound} (95% confidence)"
    for closest in checked.findings[:1]:
        if record.passed and closest.view not in ("overall", "metric") and closest.severity > 0.5:
            yield "Closest", describe(asdict(closest))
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
        yield "Decisions", f"ArgMax, TopK and comparison results: {flipped:,} of {total:,} changed"


def _passed(record: ModelRecord, checked: Verification) -> str:
    worst_feed = max((feed.error for feed in checked.feeds), default=0)
    measure = f"metric {checked.metric}" if checked.metric else "error"
    tolerance = f"tolerance {record.tolerance:g}"
    own = [f"'{each.name}' {each.tolerance:g}" for each in checked.outputs if each.tolerance != record.tolerance]
    if own:
        tolerance += f" ({', '.join(own[:4])})"
    warnings = f", with {counted(len(record.warnings), 'warning')}" if record.warnings else ""
    return f"passed: {measure} {record.error:.2g} (worst feed {worst_feed:.2g}), {tolerance}{warnings}"


def _top_1(outputs: Sequence[schema.OutputRow]) -> _Rows:
    scored = sorted((output.top1_agreement, output.name) for output in outputs if output.top1_agreement is not None)
    shares = [f"{math.floor(share * 1000) / 1000:.1%} in '{name}'" for share, name in scored[:_MOST_OUTPUTS]]
    if shares:
        yield "Top-1", f"the highest score stays the same for {', '.join(shares)}"


def _divergence(found: schema.FirstDivergence, limits: schema.FormatLimits) -> str:
    what = f"is off by {found.error:.2g}"
    if found.overflows:
        is_too_large = found.peak > limits.largest
        what = f"overflows (it reaches {found.peak:.3g} in FP32)" if is_too_large else "gives inf or NaN"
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
    return f"on {feeds}, by emulation, assuming {sums} sums inside MatMul and Conv, and TF32 {tf32}"


def _data(record: ModelRecord) -> _Rows:
    if seen := record.calibration:
        samples = counted(seen.samples, "random sample" if seen.random_inputs else "sample")
        unseen = f"; {counted(len(seen.unobserved), 'tensor')} never had values" if seen.unobserved else ""
        yield "Data", f"{samples} in {counted(seen.feeds, 'feed')}{unseen}"


def _stores_only(record: ModelRecord) -> bool:
    return isinstance(record, ConversionRecord) and record.options.get("target") == "cpu"


def _totals(record: ModelRecord) -> _Rows:
    totals, precision = record.totals, record.format_limits.name
    lowered = sum(node.precision == precision for node in record.nodes)
    share = "" if totals.low_share is None else f"{totals.low_share:.1%} of multiply-adds, "
    nodes = f"{lowered:,} of {counted(len(record.nodes), 'float node')}"
    if _stores_only(record):
        yield precision.upper(), "only the stored weights; all arithmetic stays FP32, so a run is no faster"
    else:
        yield precision.upper(), f"{share}{nodes}, with {counted(totals.casts, 'Cast')}"
    if widened := sum(bool(node.fp32_arithmetic) for node in record.nodes):
        work = f"{totals.fp32_arithmetic_share:.1%} of multiply-adds"
        yield "", f"{widened:,} of those nodes ({work}) compute in FP32 on 16-bit tensors and weights"
    low_inputs = [name for name, kind in totals.inputs.items() if kind == precision]
    low_outputs = [name for name, kind in totals.outputs.items() if kind == precision]
    changes = [f"{verb} {listing(own, 1)}" for verb, own in (("give", low_inputs), ("read", low_outputs)) if own]
    if changes and isinstance(record, ConversionRecord):
        yield "Your code", f"must now {' and '.join(changes)} in {precision.upper()}; --keep_io_types avoids that"
    yield "Weights", f"{size_in_words(totals.weight_bytes.before)} -> {size_in_words(totals.weight_bytes.after)}"
    if totals.opset.before != totals.opset.after:
        yield "Opset", f"{totals.opset.before} -> {totals.opset.after}"
    if (scaled := record.rescaling) and scaled.tensors:
        counts = f"{counted(len(scaled.tensors), 'tensor')}, changing {counted(len(scaled.weights), 'weight')}"
        yield "Rescaled", f"{counts} by powers of two"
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


def _reasons(record: ModelRecord) -> _Rows:
    """Yield each reason for FP32 that costs noticeable time, with its busiest node. The costliest gets advice."""
    reasons = [(node, Reason.from_stored(node.reason)) for node in record.nodes if node.reason]
    has_advised = False
    for entry in record.reasons:
        own = [(node, reason) for node, reason in reasons if reason.heading == entry.heading]
        # With --target cpu a reason costs bytes and no time. Its share of the work stands for those bytes.
        share = entry.work if _stores_only(record) else entry.cost
        if not own or (share is not None and share < NOTICEABLE):
            continue
        example, reason = max(own, key=lambda pair: pair[0].work)
        cost = "" if not entry.cost else f", at {entry.cost:.1%} of the time"
        text = f"{counted(len(own), 'node')} for '{entry.heading}'{cost}."
        if reason.detail:
            text += f" For '{example.name}': {reason.detail}."
        if entry.lift and not has_advised:
            has_advised = True
            text += f" {entry.lift}."
        yield "FP32", text


def _choices(record: ModelRecord) -> _Rows:
    """Yield what larger tolerances give, the nearest first."""
    for choice in reversed(record.choices):
        if not choice.is_chosen and is_useful(choice.tolerance, record):
            error = f"{'' if choice.is_verified else 'about '}{choice.error:.2g}"
            gains = [f"{gain.estimated_speedup:.2f}x" for gain in choice.speed]
            speed = f", speed-up {' and '.join(gains)}" if gains else ""
            size = size_in_words(choice.weight_bytes)
            yield "Other", f"--tolerance {choice.tolerance:g} gives error {error}{speed}, weights {size}"


def _trtexec(record: ModelRecord) -> Iterator[str]:
    command, note = record.trtexec, record.trtexec_note
    if command:
        yield "To build a TensorRT engine:"
        if len(command) > _LONGEST_COMMAND:
            command = f"The command has {len(command):,} characters. A --report has it, under 'trtexec'."
        yield f"  {command}"
    if note:
        yield f"  {note}." if command else f"{note}."


def size_in_words(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.3g} {unit}"
    return f"{count} bytes"
