"""Chooses the feeds to verify on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from autocast.analysis.cost.speed import FP32_BYTES
from autocast.analysis.cost.work import Work
from autocast.calibration.statistics import Statistics
from autocast.data.feeds import Feeds
from autocast.data.runs import Runs
from autocast.ir.graph import Graph

FEWEST_FEEDS = 64
MOST_FEEDS = 4000  # that the budget of work allows
MOST_STORED_BYTES = 1 << 30  # of the original's outputs
_FEWEST_FOR_A_FIRST_LOOK = 8
_MOST_STRETCHES = 24

# Work is counted in multiply-adds, and other costs as the multiply-adds that take as long on a CPU.
BUDGET, _GREAT_WORK = 2e11, 5e12
_WORK_OF_A_RUN = 5e7
_WORK_OF_A_NODE = 5e5
_WORK_OF_AN_ELEMENT = 100
_GUESSED_TRIPS = 100  # of a loop


def affordable_feeds(graph: Graph, statistics: Statistics) -> int:
    """How many feeds the fixed budget of work allows, and at least ``FEWEST_FEEDS``."""
    return max(int(BUDGET / work_of_a_run(graph, Work(graph, statistics.shapes))), FEWEST_FEEDS)


def feeds_for_a_first_look(graph: Graph, statistics: Statistics) -> int | None:
    """For a model on which ``FEWEST_FEEDS`` are a great cost, how many to try before all of those."""
    work = Work(graph, statistics.shapes)
    output_bytes = FP32_BYTES * sum(map(work.elements, graph.floats(graph.outputs)))
    count = int(min(_GREAT_WORK / work_of_a_run(graph, work), MOST_STORED_BYTES / max(output_bytes, 1)))
    return max(count, _FEWEST_FOR_A_FIRST_LOOK) if count < FEWEST_FEEDS else None


def work_of_a_run(graph: Graph, work: Work) -> float:
    total = _WORK_OF_A_RUN
    for node in graph.nodes:
        written = sum(map(work.elements, graph.floats(node.outputs)))
        is_in_a_loop = any(map(graph.is_loop, graph.owners_of(node.scope)))
        once = _WORK_OF_A_NODE + work.multiply_adds(node) + _WORK_OF_AN_ELEMENT * written
        total += once * _GUESSED_TRIPS if is_in_a_loop else once
    return total


def choose_feeds(feeds: Feeds, most: int, statistics: Statistics) -> list[int]:
    """Up to ``most`` feeds: those that set the extreme ranges, and a random sample of the rest."""
    if len(feeds) <= most:
        return list(range(len(feeds)))
    if feeds.runs is None:
        return sorted(_extremes_and_a_sample(feeds, most, statistics))
    wanted = _extremes_and_a_sample(feeds, min(most, _MOST_STRETCHES), statistics)
    return sorted(_runs_and_stretches(feeds, feeds.runs, wanted, most))


def without_repeats(feeds: Feeds, indices: Sequence[int]) -> Sequence[int]:
    """The first of each set of equal feeds. A repeat adds no evidence, unless it is a step of a run."""
    if feeds.runs is not None:
        return indices
    first_of: dict[int, int] = {}
    for index in indices:
        first_of.setdefault(feeds.fingerprint(index), index)
    return list(first_of.values())


def _runs_and_stretches(feeds: Feeds, runs: Runs, wanted: Sequence[int], most: int) -> list[int]:
    """Drift shows late, so half the budget goes to whole runs. The rest goes to stretches from all over the data."""
    by_start = {run.start: run for run in runs.each()}
    starts = dict.fromkeys([*map(runs.start_of, wanted), *sorted(by_start, key=feeds.fingerprint)])
    in_whole_runs = [feed for start in starts for feed in by_start[start]]

    length = max(most // 2 // _MOST_STRETCHES, 1)
    last_steps = [by_start[start][-1] for start in list(starts)[: _MOST_STRETCHES // 4]]
    ends = [*last_steps, *wanted]
    in_stretches = [feed for end in ends for feed in range(max(end - length + 1, runs.start_of(end)), end + 1)]
    return list(dict.fromkeys([*in_whole_runs[: math.ceil(most / 2)], *in_stretches, *in_whole_runs]))[:most]


def _extremes_and_a_sample(feeds: Feeds, most: int, statistics: Statistics) -> list[int]:
    """Choose ``most`` distinct feeds. Those with the lowest fingerprints are a random sample, whatever their order."""
    ranges = statistics.ranges.values()
    by_peak = sorted(ranges, key=lambda seen: (-seen.peak, seen.peak_feed))
    by_mean = sorted(ranges, key=lambda seen: (seen.mean or math.inf, seen.smallest_feed))
    chosen: dict[int, int] = {}  # by fingerprint

    def take(indices: Iterable[int], until: int) -> None:
        for index in indices:
            if len(chosen) < until and 0 <= index < len(feeds):
                chosen.setdefault(feeds.fingerprint(index), index)

    take((seen.peak_feed.number for seen in by_peak), until=math.ceil(most * 3 / 8))
    take((seen.smallest_feed.number for seen in by_mean if seen.mean), until=most // 2)
    take(sorted(range(len(feeds)), key=feeds.fingerprint), until=most)
    return list(chosen.values())
