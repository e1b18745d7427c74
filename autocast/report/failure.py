"""Says in words which view of the error failed, where, and which tolerance would pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from autocast.verify.judge.verdict import View

Record = Mapping[str, Any]

_PHRASES = {
    View.OVERALL: "the error is {error} in '{subject}'",
    View.WORST_FEED: "'{subject}' is off by {error} on {detail}",
    View.FILLS: "the mask values in '{subject}' change by {error}",
    View.SCALE: "the part of '{subject}' that has a scale of its own ({detail}) is off by {error}",
    View.SLICE: "one slice of '{subject}' ({detail}) is off by {error}",
    View.VARIATION: "'{subject}' is off by {error} of its variation ({detail})",
    View.CHANGE: "'{subject}' is off by {error} of how much it changes from feed to feed",
    View.FLIPS: "'{subject}' {detail}, which is {error} of the rarer outcome",
    View.TIES: "in '{subject}' {detail} become ties, a rate of {error}",
    View.METRIC: "the metric {subject} is {error}",
}


def describe(finding: Record) -> str:
    view, subject, detail = View(finding["view"]), finding["subject"], finding["detail"]
    if view is View.FAULT:
        return f"in '{subject}' {detail}"
    if view is View.ELEMENTS:
        return f"in '{subject}' {detail}, which is {float(finding['error']):.3g} times what --atol and --rtol allow"
    if math.isinf(float(finding["error"])):
        return f"a finite value in '{subject}' becomes inf or NaN, or its shape changes"
    phrase = _PHRASES[view].format(subject=subject, detail=detail, error=f"{float(finding['error']):.3g}")
    return f"{phrase}, against a limit of {float(finding['limit']):.3g}"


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
        return f"{describe(worst)}; limits that are all {_rounded_up(factor)} times as large {would_pass}"
    return f"{describe(worst)}; --tolerance {_rounded_up(reachable)} {would_pass}"


def _rounded_up(number: float) -> str:
    """The number to two digits, and never less."""
    step = 10.0 ** (math.floor(math.log10(number)) - 1)
    return f"{math.ceil(number / step + 1e-9) * step:.2g}"
