"""Runs a candidate on the reference's feeds, by emulation or on a real device, and judges it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from autocast.base.arrays import Feed
from autocast.base.errors import ModelError, RunError
from autocast.base.log import progress
from autocast.emulation.decisions import Replay, Replaying
from autocast.emulation.randomness import with_fixed_draws
from autocast.ir.graph import Graph
from autocast.ir.running.sessions import LoadedModel
from autocast.verify.feed_choice import without_repeats
from autocast.verify.judge.baseline import Baseline
from autocast.verify.judge.criteria import Criteria
from autocast.verify.judge.judge import Judge
from autocast.verify.judge.verdict import Verdict, failed_run
from autocast.verify.own_state import FeedOutcome, on_its_own_state
from autocast.verify.reference import Reference
from autocast.verify.runners import Device, Runner, Workload


@dataclass(frozen=True)
class Verifier:
    """Judges models against a reference, on the feeds with these ``indices``.

    A verifier never changes, so all its verdicts are comparable. ``settle.py`` chooses the one that a search uses.
    """

    reference: Reference
    runner: Runner
    criteria: Criteria
    indices: Sequence[int]
    baseline: Baseline
    repeats: int  # how many feeds were left out as equal to another
    reserve: Sequence[int]  # a larger set of feeds, for a verdict that these leave in doubt

    @staticmethod
    def of(
        reference: Reference, indices: Sequence[int], runner: Runner, criteria: Criteria, reserve: Sequence[int] = ()
    ) -> Verifier:
        distinct = without_repeats(reference.feeds, indices)
        baseline = Baseline(reference, distinct)
        return Verifier(reference, runner, criteria, distinct, baseline, len(indices) - len(distinct), reserve)

    @property
    def is_on_a_device(self) -> bool:
        return isinstance(self.runner, Device)

    def verify(self, converted: Graph) -> Verdict:
        graph, replays = self.replaying(converted)
        try:
            with self.load(graph, replays) as loaded, progress("Verifying", len(self.indices), "feed") as step:
                return self.measure(loaded, replays, self.indices, step=step)
        except ModelError as error:
            return failed_run(self.indices, self.criteria.tolerance, str(error).rstrip("."))

    def replaying(self, graph: Graph) -> Replaying:
        """The graph on the reference's random draws and decisions. A user's metric sees the model's own decisions."""
        if self.criteria.metric is None:
            return self.reference.replaying(graph)
        return Replaying(with_fixed_draws(graph, self.reference.seed), [])

    def load(self, graph: Graph, replays: Sequence[Replay]) -> AbstractContextManager[LoadedModel]:
        feeds = (self.reference.feed(index, replays) for index in self.indices)
        return self.runner.load(graph, Workload(feeds, len(self.indices), self.reference.backend))

    def measure(
        self,
        loaded: LoadedModel,
        replays: Sequence[Replay],
        indices: Sequence[int],
        extra_inputs: Mapping[str, object] | None = None,
        step: Callable[[], object] | None = None,
    ) -> Verdict:
        """The verdict on these feeds. ``step`` is called after each, and asks for the report's figures too."""
        judge = Judge(self.reference, self.baseline, self.criteria, replays, is_final=step is not None)

        def feed(index: int) -> Feed:
            return {**self.reference.feed(index, replays), **(extra_inputs or {})}

        runs = self.reference.feeds.runs
        if runs is None:
            results: Iterable[FeedOutcome] = zip(indices, loaded.run_each(map(feed, indices)), strict=True)
        else:
            results = on_its_own_state(loaded, runs, indices, self.indices, feed)
        for index, outputs in results:
            if isinstance(outputs, RunError):
                message = f"it fails on {self.reference.feeds.label(index)}: {outputs}"
                return failed_run(indices, self.criteria.tolerance, message, index)
            judge.add(index, outputs)
            if step is not None:
                step()
        return judge.verdict()

    def sample(self, count: int) -> list[int]:
        """Return so many of the feeds, chosen by their content and not by their position."""
        return sorted(self.indices, key=self.reference.feeds.fingerprint)[:count]

    def on(self, indices: Sequence[int]) -> Verifier:
        """Return a verifier for some of the feeds. Their errors keep the scale of all the feeds."""
        return replace(self, indices=sorted(indices))
