"""How far below the tolerance the search aims, to leave room for data that calibration never saw."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

# Goals, as shares of the tolerance.
LEAST_SHARE = 0.3
FIRM_SHARE = 0.6  # a goal below this is worth only a limited cost
_SHARE_WITH_FEW_FEEDS = 0.7
_MOST_SHARE = 0.95
_FEWEST_FEEDS_FOR_A_SPREAD = 4


def goal(feed_errors: Sequence[float], tolerance: float, least_share: float = LEAST_SHARE) -> float:
    """The tolerance less a margin, but at least ``least_share`` of it.

    The margin is two standard errors of the difference to as many other feeds, plus a term for heavy
    tails: where the feeds' errors scatter widely, a few unseen feeds can outweigh all the rest.
    """
    count = len(feed_errors)
    if count < _FEWEST_FEEDS_FOR_A_SPREAD or not 0 < sum(feed_errors) < math.inf:
        return tolerance * _SHARE_WITH_FEW_FEEDS
    scatter = statistics.stdev(feed_errors) / statistics.fmean(feed_errors)
    share = math.exp(-2 * scatter * math.sqrt(2 / count) - 3 * scatter**2)
    return tolerance * min(max(share, least_share), _MOST_SHARE)
