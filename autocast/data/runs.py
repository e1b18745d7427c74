"""Runs: stretches of consecutive feeds, each of which takes its state from the outputs of the one before."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autocast.base.arrays import Feed

Pairs = Sequence[tuple[str, str]]  # each input, with the output that it takes


@dataclass(frozen=True)
class Runs:
    pairs: Pairs
    starts: Sequence[int]  # the first feed of each run
    total: int  # of the feeds

    def each(self) -> list[range]:
        return [range(start, stop) for start, stop in zip(self.starts, [*self.starts[1:], self.total], strict=True)]

    def start_of(self, feed: int) -> int:
        return self.starts[bisect.bisect_right(self.starts, feed) - 1]

    def leading_to(self, feeds: Iterable[int], verified: Iterable[int]) -> list[range]:
        """The stretches of consecutive ``verified`` steps that end in these feeds."""
        first_of: dict[int, int] = {}
        for feed in sorted(verified):
            continues = feed - 1 in first_of and feed != self.start_of(feed)
            first_of[feed] = first_of[feed - 1] if continues else feed
        last_of = {first_of[feed]: feed for feed in sorted(feeds)}
        return [range(first, last + 1) for first, last in last_of.items()]


def next_state(pairs: Pairs, previous: Feed, outputs: Mapping[str, Any]) -> Feed:
    """An empty output leaves its state as it was: a merged decoder gives its encoder's cache only once."""
    return {name: outputs[output] if outputs[output].size else previous[name] for name, output in pairs}
