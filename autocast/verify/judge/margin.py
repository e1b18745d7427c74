"""How far below the tolerance a verdict must be, to leave room for data that calibration never saw."""

from __future__ import annotations

import math
import statistics

from autocast.verify.judge.verdict import Verdict

_STANDARD_ERRORS = 2


def margin(verdict: Verdict) -> float:
    """The share of the tolerance at which as many other feeds would still pass, by a confidence bound.

    It is near 1 for many feeds with much the same error, and about a half where one feed has all of it.
    """
    squares = [error * error for error in verdict.feed_errors]
    if len(squares) < 2 or not 0 < sum(squares) < math.inf:
        relative_error = 1.0  # the most that the mean of numbers of one sign can have
    else:
        relative_error = statistics.stdev(squares) / math.sqrt(len(squares)) / statistics.fmean(squares)
    of_the_difference = math.sqrt(2) * relative_error
    return 1 / math.sqrt(1 + _STANDARD_ERRORS * of_the_difference)


def has_margin(verdict: Verdict) -> bool:
    return verdict.passed and verdict.worst.severity <= margin(verdict)
