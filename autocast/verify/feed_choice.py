"""Chooses the feeds to verify on."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from autocast.analysis.work import Work
from autocast.calibration.statistics import Statistics
from autocast.data.feeds import Feeds
from autocast.data.runs import Runs
from autocast.ir.graph import Graph

FEWEST_FEEDS = 64

# Work is counted in multiply-adds, and other costs as the multiply-adds that take as long on a CPU.
_BUDGET = 2e11
_WORK_OF_A_RUN = 5e7
_WORK_OF_A_NODE = 5e5
_WORK_OF_AN_ELEMENT = 100
_GUESSED_TRIPS = 100  # of a loop


def affordable_feeds(graph: Graph, statistics: Statistics) -> int:
    """How many feeds the fixed budget of work allows, and at least ``FEWEST_FEEDS``."""
    work = Work(graph, statistics.shapes)
    total = _WORK_OF_A_RUN
    for node in graph.nodes:
        written = sum(map(work.elements, graph.floats(node.outputs)))
        is_in_a_loop = any(map(graph.is_loop, graph.owners_of(node.scope)))
        once = _WORK_OF_A_NODE + work.multiply_adds(node) + _WORK_OF_AN_ELEMENT * written
        total += once * _GUESSED_TRIPS if is_in_a_loop else once
    return max(int(_BUDGET / total), FEWEST_FEEDS)


def choose_feeds(feeds: Feeds, most: int, statistics: Statistics) -> list[int]:
    """Up to ``most`` feeds: those that set the extreme ranges, and an even spread of the rest."""
    if len(feeds) <= most:
        return list(range(len(feeds)))
    chosen = _extremes_and_a_spread(len(feeds), most, statistics)
    return sorted(chosen if feeds.runs is None else _whole_runs(feeds.runs, chosen, most))


def _whole_runs(runs: Runs, wanted: Iterable[int], most: int) -> list[int]:
    """A step needs all those before it, and drift shows last. So runs are taken whole, and only the last is cut."""
    by_start = {run.start: run for run in runs.each()}
    starts = dict.fromkeys([*map(runs.start_of, wanted), *by_start])
    return [feed for start in starts for feed in by_start[start]][:most]


def _extremes_and_a_spread(count: int, most: int, statistics: Statistics) -> list[int]:
    ranges = statistics.ranges.values()
    by_peak = sorted(ranges, key=lambda seen: (-seen.peak, seen.peak_feed))
    by_mean = sorted(ranges, key=lambda seen: (seen.mean or math.inf, seen.smallest_feed))

    chosen: dict[int, None] = {}  # as an ordered set

    def take(feeds: Iterable[int], until: int) -> None:
        for feed in feeds:
            if len(chosen) < until and 0 <= feed < count:
                chosen[feed] = None

    take((seen.peak_feed for seen in by_peak), until=math.ceil(most * 3 / 8))
    take((seen.smallest_feed for seen in by_mean), until=most // 2)
    rest = [feed for feed in range(count) if feed not in chosen]
    spread = np.linspace(0, len(rest) - 1, most - len(chosen)).round().astype(int)
    return [*chosen, *(rest[place] for place in spread)]
