"""A report as a few lines for a terminal. Reports of earlier releases lack some keys."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from autocast.errors import counted, listing, printable, rounded_up
from autocast.plan import Reason
from autocast.verify.verdict import describe

# Says in words why a verdict is negative, and which tolerance would pass.

Record = Mapping[str, Any]


def failure(record: Record) -> str:
    """Why a verdict is negative."""
    checked = record["verification"]
    if checked.get("run_failure"):
        return f"the runtime cannot run the converted model: {checked['run_failure']}"
    if "findings" not in checked:  # a report of format version 1
        return f"the error is {float(record['error']):.3g}, against a tolerance of {float(record['tolerance']):g}"
    worst = checked["findings"][0]
    reachable = float(checked["reachable_tolerance"])
    if math.isinf(reachable):
        return f"{describe(worst)}, so no tolerance would pass"
    is_of_another_plan = reachable < float(checked["needed_tolerance"])
    would_pass = "would pass, with the other nodes in FP32" if is_of_another_plan else "would pass"
    factor = reachable / float(record["tolerance"])
    options = record.get("options", {})
    if (
        isinstance(options.get("tolerance"), Mapping)
        or options.get("atol") is not None
        or options.get("rtol") is not None
    ):
        return f"{describe(worst)}; limits that are all {rounded_up(factor):g} times as large {would_pass}"
    return f"{describe(worst)}; --tolerance {rounded_up(reachable):g} {would_pass}"


# A report as a few lines for a terminal. Reports of earlier releases lack some keys.

_LONGEST_COMMAND = 600
_MOST_OUTPUTS = 3
_MOST_DIFFERENCES = 10
_CLEARLY_MORE = 1.05
_MUCH = 1.25  # a gain that is worth a hint


class _Row(NamedTuple):
    label: str
    text: str


def summary(record: Record) -> str:
    lines = {"folder": _folder_lines, "application": _application_lines}.get(record["kind"], _model_lines)(record)
    return "\n".join(map(printable, lines))


def _application_lines(record: Record) -> list[str]:
    share = f"{record['differing_lines']:,} of {counted(record['lines'], 'line')} differ"
    outcome = record["failure"] or f"{share}, tolerance {record['tolerance']:g}"
    calls = ", ".join(f"{count:,} of {name}" for name, count in record["calls"].items())
    rows = [
        _Row("Verdict", f"{'passed' if record['passed'] else 'FAILED'}: {outcome}"),
        _Row("Calls", f"{calls}; by {record['method']}"),
    ]
    if ties := record.get("near_ties"):
        first = ties[0]
        where = f"call {first['call']} of {first['model']}, where the two best scores of '{first['output']}'"
        rows.append(_Row("Near tie", f"the runs part at a near tie in {where} have a margin of {first['margin']:.2g}"))
        rows.append(_Row("", "that is no failure, so the lines were compared with the original's choice at near ties"))
    if parting := record["first_parting"]:
        rows.append(_Row("Parting", f"call {parting['call']} of {parting['model']} {parting['what']}"))
    lines = [f"Ran the application on {record['original']} and on {record['converted']}"]
    lines += [f"  {row.label:<10}{row.text}" for row in rows]
    for difference in record["differences"][:_MOST_DIFFERENCES]:
        sides = (("-", difference["original"]), ("+", difference["converted"]))
        lines += [f"{difference['line']:>6} {sign} {text:.200}" for sign, text in sides if text is not None]
    return lines


def _folder_lines(record: Record) -> list[str]:
    """The verdict, and the main rows of each part. The rest is in the report."""
    if record["passed"] is None:
        verdict = f"NOT VERIFIED in full: {record['not_verified']}"
    else:
        verdict = "every part passed" if record["passed"] else "FAILED in some parts"
    done = "Converted {} to {}" if record["parts"][0]["report"]["kind"] == "conversion" else "Compared {} with {}"
    lines = [f"{done.format(record['original'], record['converted'])}: {verdict}"]
    if record.get("speed"):
        is_recorded = any(part["calls"] for part in record["parts"])
        weights = "by its recorded calls" if is_recorded else "once"
        lines.append(f"  {'Speed-up':<10}{_gains(record['speed'])}, with each part counted {weights}")
    for part in record["parts"]:
        own = part["report"]
        rows = [*_speed(own), *_verdict(own), *_data(own), *_totals(own), *_build(own)]
        rows = [row for row in rows if row.label not in ("Sample", "Closest", "Data", "Opset")]
        if part["borrowed_from"]:
            rows.append(_Row("Data", f"it never ran, so it borrowed the feeds of {part['borrowed_from']}"))
        calls = f", {counted(part['calls'], 'call')}" if part.get("calls") else ""
        lines += [part["name"] + calls, *(f"  {row.label:<10}{row.text}" for row in rows)]
    if len(record["parts"]) > 1:
        command = f"autocast compare {record['original']} {record['converted']} -- COMMAND"
        lines.append(f"Each part was judged alone. To judge your whole application: {command}")
    return lines


def _model_lines(record: Record) -> list[str]:
    if record["kind"] == "conversion":
        lines = [f"Converted {record['original']} to {record['converted']}"]
    else:
        lines = [f"Compared {record['original']} with {record['converted']}"]
    rows = [*_speed(record), *_verdict(record), *_data(record), *_totals(record), *_build(record)]
    lines += [f"  {row.label:<10}{row.text}" for row in rows]
    reasons = list(_reasons(record))
    if reasons:
        lines += ["FP32 nodes, by reason and the estimated time that it costs:", *reasons]
    return [*lines, *_choices(record), *_trtexec(record)]


def _choices(record: Record) -> Iterator[str]:
    if record.get("choices"):
        yield "What each tolerance gives:"
    for choice in record.get("choices", []):
        error = f"{'' if choice['is_verified'] else '~'}{float(choice['error']):.2g}"
        gains = " and ".join(f"{entry['estimated_speedup']:.2f}x" for entry in choice["speed"])
        share = f"{choice['low_share'] or 0:.0%} {record['format_limits']['name'].upper()}"
        columns = (
            f"{float(choice['tolerance']):<8g} error {error:<9}{share:>9}  {_size(choice['weight_bytes']):>8}  {gains}"
        )
        yield f"  --tolerance {columns}{'  (this result)' if choice['is_chosen'] else ''}"


def _gains(estimates: list[Record]) -> str:
    gains = ", ".join(f"{entry['estimated_speedup']:.2f}x on {entry['runtime']}" for entry in estimates)
    return f"estimated, not measured: {gains}"


def _assumptions(estimate: Record) -> str:
    if estimate.get("batch_size") is None:
        return f"for NVIDIA's {estimate['device']}, at the model's fixed batch size; --gpu changes that"
    return (
        f"for NVIDIA's {estimate['device']}, at batch size {estimate['batch_size']}; --gpu and --batch_size change that"
    )


def _speed(record: Record) -> Iterator[_Row]:
    estimates = record.get("speed")
    if estimates:
        yield _Row("Speed-up", _gains(estimates))
        yield _Row("", _assumptions(estimates[0]))
    gain = max((entry.get("gain_if_fused", 1) for entry in estimates or ()), default=1)
    if record.get("fuser"):
        yield _Row("Fused", f"by {record['fuser']}, so the result runs on ONNX Runtime alone")
    elif gain >= _MUCH and record["kind"] == "conversion" and not record["options"].get("fuse"):
        flags = "--fuse" if record["options"]["target"] in ("cuda", "webgpu") else "--target cuda --fuse"
        yield _Row("Fusing", f"on ONNX Runtime, {flags} gains up to {gain:.1f}x more, if a fuser knows this attention")
    ours = {entry["runtime"]: entry["estimated_speedup"] for entry in estimates or ()}
    for other in record.get("other_targets", []):
        if other["estimated_speedup"] >= _CLEARLY_MORE * ours.get(other["runtime"], math.inf):
            gain_there = f"about {other['estimated_speedup']:.2f}x on {other['runtime']}"
            yield _Row("Target", f"for that runtime alone, --target {other['target']} would give {gain_there}")
    checked = record["verification"] or {}
    times = checked.get("measured_seconds")
    if times:
        both = f"{times['before'] * 1e3:.3g} ms in FP32, {times['after'] * 1e3:.3g} ms converted"
        yield _Row("Measured", f"{both}, for one feed on {checked['method']}")


def _verdict(record: Record) -> Iterator[_Row]:
    checked = record["verification"]
    if record["passed"] is None:
        yield _Row("Verdict", f"NOT VERIFIED: {record['not_verified']}")
        return
    if record["passed"]:
        yield from _passed(record)
    else:
        yield _Row("Verdict", f"FAILED: {failure(record)}")
    yield from _top_1(checked["outputs"])
    if checked["divergence"]:
        yield _Row("Breaks at", _divergence(checked["divergence"]))
    yield _Row("Verified", _method(checked))
    # The steps of a run are no independent draws.
    if record["passed"] and not checked["random_inputs"] and not checked.get("longest_run"):
        yield _Row("Sample", _what_the_sample_shows(len(checked["feeds"])))
    if checked.get("not_loaded"):
        yield _Row("Loading", f"not checked: {checked['not_loaded']}")
    if checked.get("longest_run"):
        yield _Row("State", f"the result ran on its own state, for up to {counted(checked['longest_run'], 'step')}")
    elif checked.get("state"):
        pairs = counted(len(checked["state"]), "output")
        yield _Row("State", f"{pairs} fed back; only single steps were verified, so drift over many was not measured")
    if checked["decisions"]:
        flipped = sum(decision["flipped"] for decision in checked["decisions"])
        total = sum(decision["total"] for decision in checked["decisions"])
        text = f"{flipped:,} of {total:,} fall the other way; the error is that with the original's choices"
        yield _Row("Decisions", text)


def _passed(record: Record) -> Iterator[_Row]:
    checked = record["verification"]
    worst_feed = max(float(feed["error"]) for feed in checked["feeds"])
    measure = f"metric {checked['metric']}" if checked.get("metric") else "error"
    tolerance = f"tolerance {float(record['tolerance']):g}"
    own = [
        output for output in checked["outputs"] if output.get("tolerance", record["tolerance"]) != record["tolerance"]
    ]
    if own:
        tolerance += " (" + ", ".join(f"'{output['name']}' {float(output['tolerance']):g}" for output in own[:4]) + ")"
    yield _Row("Verdict", f"passed: {measure} {float(record['error']):.2g} (worst feed {worst_feed:.2g}), {tolerance}")
    closest = (checked.get("findings") or [None])[0]
    if closest is not None and closest["view"] not in ("overall", "metric") and float(closest["severity"]) > 0.5:
        yield _Row("Closest", describe(closest))
    for doubt in checked.get("doubts", [])[:1]:
        yield _Row("Doubt", f"{describe(doubt)}. If your task reads that, judge it with --metric")


def _top_1(outputs: list[Record]) -> Iterator[_Row]:
    scored = [output for output in outputs if output.get("top1_agreement") is not None]
    worst = sorted(scored, key=lambda output: output["top1_agreement"])[:_MOST_OUTPUTS]
    shares = [f"{math.floor(output['top1_agreement'] * 1000) / 1000:.1%} in '{output['name']}'" for output in worst]
    if shares:
        yield _Row("Top-1", f"the highest score stays the same for {', '.join(shares)}")


def _what_the_sample_shows(feeds: int) -> str:
    """If more than this share of like inputs were worse, one of them would have been drawn, 19 times in 20."""
    share = 1 - 0.05 ** (1 / feeds)
    return f"up to {100 * share:.2g}% of inputs like these may be worse than the worst feed (95% confidence)"


def _divergence(found: Record) -> str:
    if found["overflows"]:
        what = f"overflows (it reaches {found['peak']:.3g} in FP32)"
    else:
        what = f"is off by {float(found['error']):.2g}"
    when = f" in iteration {found['iteration']}" if found.get("iteration") else ""
    return f"'{found['tensor']}', from the {found['op_type']} '{found['node']}', which {what}{when}"


def _method(checked: Record) -> str:
    verified = len(checked["feeds"])
    if "total_feeds" in checked:
        feeds = f"{verified:,} of {counted(checked['total_feeds'], 'feed')}"
    else:
        feeds = counted(verified, "feed")
    if checked.get("repeats"):
        feeds += f" ({checked['repeats']:,} more are repeats)"
    if checked["random_inputs"]:
        feeds += " of RANDOM inputs"
    if checked["method"] == "emulation":
        sums = "FP16" if checked.get("accumulation") == "fp16" else "FP32"
        tf32 = "on" if checked.get("tf32") else "off"
        return f"on {feeds}, by emulation, with {sums} sums inside MatMul and Conv, and TF32 {tf32}"
    return f"on {feeds}, on {checked['method']}"


def _data(record: Record) -> Iterator[_Row]:
    seen = record["calibration"]
    if not seen:
        return
    samples = counted(seen["samples"], "random sample" if seen["random_inputs"] else "sample")
    unseen = f"; {counted(len(seen['unobserved']), 'tensor')} never had values" if seen["unobserved"] else ""
    yield _Row("Data", f"{samples} in {counted(seen['feeds'], 'feed')}{unseen}")
    if seen.get("unexercised"):
        yield _Row("Untested", "; ".join(seen["unexercised"][:4]))


def _totals(record: Record) -> Iterator[_Row]:
    totals = record["totals"]
    precision = record["format_limits"]["name"]
    lowered = sum(node["precision"] == precision for node in record["nodes"])
    share = "" if totals["low_share"] is None else f"{totals['low_share']:.1%} of multiply-adds, "
    nodes = f"{lowered:,} of {counted(len(record['nodes']), 'float node')}"
    yield _Row(precision.upper(), f"{share}{nodes}, with {counted(totals['casts'], 'Cast')}")
    widened = sum(bool(node.get("fp32_arithmetic")) for node in record["nodes"])
    if widened:
        work = f"{totals['fp32_arithmetic_share']:.1%} of multiply-adds"
        yield _Row("", f"{widened:,} of those nodes ({work}) compute in FP32 on 16-bit tensors and weights")
    low_inputs = [name for name, kind in totals["inputs"].items() if kind == precision]
    if low_inputs and record["kind"] == "conversion":
        yield _Row(
            "Inputs",
            f"callers must now give {listing(low_inputs, 1)} in {precision.upper()}; --keep_io_types avoids that",
        )
    yield _Row("Weights", f"{_size(totals['weight_bytes']['before'])} -> {_size(totals['weight_bytes']['after'])}")
    if totals["opset"]["before"] != totals["opset"]["after"]:
        yield _Row("Opset", f"{totals['opset']['before']} -> {totals['opset']['after']}")
    scaled = record["rescaling"]
    if scaled and scaled["tensors"]:
        changes = f"{counted(len(scaled['tensors']), 'tensor')}, changing {counted(len(scaled['weights']), 'weight')}"
        yield _Row("Rescaled", f"{changes} by powers of two")
    if record.get("renamed"):
        count = counted(len(record["renamed"]), "tensor")
        yield _Row("Renamed", f"{count} with changed values. To refit or swap weights later, use --no_rescale")


def _build(record: Record) -> Iterator[_Row]:
    build = record.get("build")
    if not build:
        return
    if build["builds"] and build["kernels"]:
        found = f"{counted(build['kernels'], 'kernel')}, {counted(build['fused_attention'], 'fused attention block')}"
        yield _Row("Build", f"{build['builder']} builds it: {found}")
    elif build["builds"]:
        yield _Row("Build", f"{build['builder']} builds it")
    elif build["original_builds"]:
        yield _Row("Build", f"FAILED: {build['builder']} builds the original, but not this: {build['refusal']}")
    else:
        yield _Row("Build", f"not checked: {build['builder']} does not build the original either: {build['refusal']}")


def _trtexec(record: Record) -> Iterator[str]:
    command, note = record["trtexec"], record.get("trtexec_note")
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


def _reasons(record: Record) -> Iterator[str]:
    by_heading: dict[str, list[Record]] = {}
    for node in record["nodes"]:
        if node["reason"]:
            by_heading.setdefault(Reason.from_stored(node["reason"]).heading, []).append(node)
    unpriced = [{"heading": heading, "cost": None, "lift": None} for heading in by_heading]
    has_advised = False
    for entry in record.get("reasons", unpriced):
        nodes = by_heading.get(entry["heading"])
        if not nodes:
            continue
        example = max(nodes, key=lambda node: node["work"])
        cost = "" if entry["cost"] is None else f"{entry['cost']:>6.1%}  "
        line = (
            f"  {len(nodes):>5}  {cost}{entry['heading']}, {'such as' if len(nodes) > 1 else 'in'} '{example['name']}'"
        )
        detail = Reason.from_stored(example["reason"]).detail
        yield f"{line}: {detail}" if detail else line
        if entry["lift"] and not has_advised:
            has_advised = True
            yield f"{'':17}{entry['lift']}."
