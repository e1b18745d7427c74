"""Runs a candidate from step to step on its own state, and on the original's other inputs, so that drift shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from autocast.base.arrays import Feed, Outputs
from autocast.base.errors import RunError
from autocast.data.runs import Runs, next_state
from autocast.ir.running.sessions import LoadedModel

FeedOutcome = tuple[int, Outputs | RunError]  # of the feed with that index


def on_its_own_state(
    loaded: LoadedModel, runs: Runs, indices: Sequence[int], verified: Sequence[int], feed_at: Callable[[int], Feed]
) -> Iterator[FeedOutcome]:
    """The results of these feeds. The verified steps before them run too, the first on the original's state."""
    wanted = set(indices)
    for steps in runs.leading_to(indices, verified):
        state: Feed = {}
        for index in steps:
            feed = feed_at(index) | state
            try:
                outputs = loaded.run(feed)
            except RunError as error:
                yield index, error
                return
            if index in wanted:
                yield index, outputs
            state = next_state(runs.pairs, feed, outputs)
