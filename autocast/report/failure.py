"""Says in words why a verdict is negative, and which tolerance would pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from autocast.base.errors import rounded_up
from autocast.verify.judge.wording import describe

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
