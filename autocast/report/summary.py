"""A report as a few lines for a terminal."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from autocast.base.errors import counted
from autocast.verify.verdict import Flips

Record = Mapping[str, Any]


def summary(record: Record) -> str:
    verb = "Converted {} to {}" if record["kind"] == "conversion" else "Compared {} with {}"
    rows = [*_verdict(record), *_totals(record)]
    lines = [verb.format(record["original"], record["converted"]), *(f"  {k:<10}{text}" for k, text in rows)]
    if reasons := list(_reasons(record)):
        lines += ["FP32 nodes, by reason:", *reasons]
    if record["trtexec"]:
        lines += ["To build a TensorRT engine:", f"  {record['trtexec']}"]
    return "\n".join(re.sub(r"[\x00-\x1f\x7f]", "?", line) for line in lines)  # names come from the model


def failure(record: Record) -> str:
    """Why a verdict is negative, and which tolerance would pass."""
    checked = record["verification"]
    needed = float(checked["needed_tolerance"])
    worst = max(checked["outputs"], key=lambda output: float(output["worst_error"]))
    if worst["fault"]:
        return f"in '{worst['name']}' {worst['fault']} ({worst['worst_sample']}), so no tolerance would pass"
    if math.isinf(needed):
        return "a finite value that goes into a decision becomes inf or NaN, so no tolerance would pass"
    step = 10.0 ** (math.floor(math.log10(needed)) - 1)
    decisive = (d for d in checked["decisions"] if Flips(d["flipped"], d["total"]).needed_tolerance >= needed)
    if flips := next(decisive, None):
        cause = f"'{flips['node']}' makes {flips['flipped']} of its {flips['total']} choices differently,"
    else:
        cause = (
            f"the error is {float(record['error']):.3g} (worst {worst['worst_error']:.3g}, in '{worst['name']}' on "
            f"{worst['worst_sample']})"
        )
    return (
        f"{cause} against a tolerance of {float(record['tolerance']):g}; "
        f"--tolerance {math.ceil(needed / step + 1e-9) * step:.2g} would pass"
    )


def _verdict(record: Record) -> Iterator[tuple[str, str]]:
    if (checked := record["verification"]) is None:
        yield "Verdict", f"NOT VERIFIED: {record['not_verified']}"
        return
    if record["passed"]:
        worst = max(float(feed["error"]) for feed in checked["feeds"])
        tolerance = float(record["tolerance"])
        yield (
            "Verdict",
            f"passed: error {float(record['error']):.2g} (worst feed {worst:.2g}), tolerance {tolerance:g}",
        )
    else:
        yield "Verdict", f"FAILED: {failure(record)}"
    if found := checked["divergence"]:
        what = (
            f"overflows (it reaches {found['peak']:.3g} in FP32)"
            if found["overflows"]
            else f"is off by {float(found['error']):.2g}"
        )
        yield "Breaks at", f"'{found['tensor']}', from the {found['op_type']} '{found['node']}', which {what}"
    feeds = counted(len(checked["feeds"]), "feed") + (" of RANDOM inputs" if checked["random_inputs"] else "")
    if checked["method"] == "emulation":
        yield "Verified", f"on {feeds}, by emulation (which assumes FP32 accumulation inside each node)"
    else:
        yield "Verified", f"on {feeds}, on {checked['method']}"
    if decisions := checked["decisions"]:
        flipped, total = (sum(decision[key] for decision in decisions) for key in ("flipped", "total"))
        yield (
            "Decisions",
            f"{flipped:,} of {total:,} fall the other way; the error is that with the original's choices",
        )


def _size(count: int) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= s), ("bytes", 1))
    return f"{count / scale:.3g} {unit}"


def _totals(record: Record) -> Iterator[tuple[str, str]]:
    totals, low = record["totals"], record["format_limits"]["name"].upper()
    if seen := record["calibration"]:
        kind = "random sample" if seen["random_inputs"] else "sample"
        unseen = f"; {counted(len(seen['unobserved']), 'tensor')} never had values" if seen["unobserved"] else ""
        yield "Data", f"{counted(seen['samples'], kind)} in {counted(seen['feeds'], 'feed')}{unseen}"
    lowered = sum(node["precision"] != "fp32" for node in record["nodes"])
    share = "" if totals["low_share"] is None else f"{totals['low_share']:.1%} of multiply-adds, "
    yield (
        low,
        f"{share}{lowered:,} of {counted(len(record['nodes']), 'float node')}, with {counted(totals['casts'], 'Cast')}",
    )
    yield "Weights", f"{_size(totals['weight_bytes']['before'])} -> {_size(totals['weight_bytes']['after'])}"
    if totals["opset"]["before"] != totals["opset"]["after"]:
        yield "Opset", f"{totals['opset']['before']} -> {totals['opset']['after']}"
    if (scaled := record["rescaling"]) and scaled["tensors"]:
        yield (
            "Rescaled",
            (
                f"{counted(len(scaled['tensors']), 'tensor')}, changing {counted(len(scaled['weights']), 'weight')} by "
                "powers of two. To refit or swap weights later, use --no_rescale"
            ),
        )


def _reasons(record: Record) -> Iterator[str]:
    groups: dict[str, list[Record]] = {}
    for node in record["nodes"]:
        if node["reason"]:
            groups.setdefault(node["reason"].partition(": ")[0], []).append(node)
    for heading, nodes in sorted(groups.items(), key=lambda group: -len(group[1])):
        example = max(nodes, key=lambda node: node["work"])
        detail = example["reason"].partition(": ")[2]
        line = f"  {len(nodes):>5}  {heading}{', such as' if len(nodes) > 1 else ', in'} '{example['name']}'"
        yield f"{line}: {detail}" if detail else line
