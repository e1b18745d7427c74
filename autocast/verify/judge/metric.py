"""The user's own measure of error."""

from __future__ import annotations

import copy
import math
import numbers
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from autocast.base.errors import UsageError, brief
from autocast.base.scripts import SCRIPT_ERRORS, Script, importing_beside, load_function, script_of
from autocast.options import MetricFunction


@dataclass(frozen=True)
class Metric:
    name: str
    function: MetricFunction
    script: Script | None = None

    def __call__(
        self, expected: Mapping[str, Any], actual: Mapping[str, Any], feed: Mapping[str, Any], label: str
    ) -> float:
        """The error on one feed, which ``label`` names. The function gets copies, which it is free to change."""
        arguments = [copy.deepcopy(dict(arrays)) for arrays in (expected, actual, feed)]
        try:
            # stdout is for the summary.
            with redirect_stdout(sys.stderr) if self.script is None else importing_beside(self.script):
                result = self.function(*arguments)
        except SCRIPT_ERRORS as error:
            raise UsageError(
                f"The metric {self.name} raised {type(error).__name__} on {label}: {brief(error)}. "
                "It is called as metric(expected, actual, feed), each a dict of arrays by name."
            ) from error
        number = _as_number(result)
        if math.isnan(number):
            raise UsageError(
                f"The metric {self.name} returned {result!r:.60} on {label}. "
                "It must return one number: the error, which is 0 for equal outputs."
            )
        return number


def load_metric(given: MetricFunction | str) -> Metric:
    if not isinstance(given, str):
        return Metric(getattr(given, "__name__", type(given).__name__), given)
    script = script_of(given, default_function="metric")
    assert script is not None  # the option's check has seen to it
    with importing_beside(script):
        return Metric(given, load_function(script, UsageError, "--metric"), script)


def _as_number(result: object) -> float:
    """NaN for anything but one real number, which may come as an array or a tensor."""
    if hasattr(result, "item") and math.prod(getattr(result, "shape", ())) == 1:
        result = result.item()
    return float(result) if isinstance(result, numbers.Real | np.bool_) else math.nan
