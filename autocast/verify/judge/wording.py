"""Says in words what a finding is, for the log and for the report."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from autocast.verify.judge.verdict import Finding, View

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


def describe(finding: Mapping[str, Any]) -> str:
    """The words for a finding as a report stores it."""
    view, subject, detail = View(finding["view"]), finding["subject"], finding["detail"]
    if view in (View.FAULT, View.SIDE):
        return f"in '{subject}' {detail}"
    if view is View.ELEMENTS:
        return f"in '{subject}' {detail}, which is {float(finding['error']):.3g} times what --atol and --rtol allow"
    if math.isinf(float(finding["error"])):
        return f"a finite value in '{subject}' becomes inf or NaN, or its shape changes"
    phrase = _PHRASES[view].format(subject=subject, detail=detail, error=f"{float(finding['error']):.3g}")
    return f"{phrase}, against a limit of {float(finding['limit']):.3g}"


def describe_finding(finding: Finding) -> str:
    return describe(asdict(finding))
