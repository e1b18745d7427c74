"""How far below the tolerance a verdict must be, to leave room for data that calibration never saw."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from autocast.verify.judge.verdict import Verdict

_STANDARD_ERRORS = 2
FAR_OFF = 2  # chosen: above this severity, the error has causes that a passing plan will not have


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


def least_margin(verdicts: Sequence[Verdict]) -> float:
    """The margin for the last of a search's plans. One that is lucky on the worst feeds also hides their scatter."""
    *earlier, last = verdicts
    alike = [verdict for verdict in earlier if verdict.worst.severity <= FAR_OFF]
    return min(map(margin, [*alike, last]))


def has_margin(verdict: Verdict) -> bool:
    return verdict.passed and verdict.worst.severity <= margin(verdict)
