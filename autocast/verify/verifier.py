"""Runs a candidate on the reference's feeds, by emulation or on a real device, and judges it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from autocast.base.arrays import Feed
from autocast.base.errors import ModelError, RunError
from autocast.base.log import progress, warn
from autocast.emulation.decisions import Replay, Replaying
from autocast.emulation.randomness import with_fixed_draws
from autocast.ir.graph import Graph
from autocast.ir.running.sessions import LoadedModel
from autocast.verify.feed_choice import without_repeats
from autocast.verify.judge.baseline import Baseline
from autocast.verify.judge.criteria import Criteria
from autocast.verify.judge.judge import Judge
from autocast.verify.judge.margin import margin
from autocast.verify.judge.verdict import Verdict, failed_run
from autocast.verify.own_state import FeedOutcome, on_its_own_state
from autocast.verify.reference import Reference
from autocast.verify.runners import Runner, Workload

_HARMLESS_DRIFT = 1 / 4  # of the tolerance
_FAR_BELOW = 0.5  # of the limit, for the confidence bound of the error


class Verifier:
    """Judges models against a reference, on the feeds with these ``indices``.

    The ``reserve`` takes their place as soon as a verdict is not far below its limit.
    """

    def __init__(
        self,
        reference: Reference,
        indices: Sequence[int],
        runner: Runner,
        criteria: Criteria,
        reserve: Sequence[int] = (),
    ) -> None:
        self.reference = reference
        self.runner = runner
        self.criteria = criteria
        self._take(indices)
        self._reserve = reserve
        self._has_measured_drift = False

    @property
    def is_on_a_device(self) -> bool:
        return self.runner.arithmetic is None

    @property
    def accumulation(self) -> str | None:
        """The emulated type of the sums inside a product: "fp16" or "fp32". That of a device is not known."""
        if self.runner.arithmetic is None:
            return None
        return "fp16" if self.runner.arithmetic.terms_per_rounding else "fp32"

    def with_criteria(self, criteria: Criteria) -> Verifier:
        other = copy.copy(self)
        other.criteria = criteria
        return other

    def verify(self, converted: Graph) -> Verdict:
        verdict = self.verify_once(converted)
        if self._reserve and not verdict.run_failure and verdict.worst.severity > _FAR_BELOW * margin(verdict):
            self._take(self._reserve)
            self._reserve = ()
            verdict = self.verify_once(converted)
        if verdict.passed or verdict.run_failure or self._has_measured_drift:
            return verdict
        # Quantized models and vocoders amplify even FP32's last digit, which must not be blamed on 16 bits.
        self._has_measured_drift = True
        drift = self.reference.optimiser_drift(verdict.worst_feeds(1)[0])
        if drift <= _HARMLESS_DRIFT * min(self.criteria.tolerances.values()):
            return verdict
        warn(
            f"The model amplifies the smallest rounding, as quantized ones do: in FP32, ONNX Runtime's optimisations "
            f"alone move its outputs by {drift:.2g}. A tolerance below that keeps much of it in FP32."
        )
        self.reference.disable_optimisations()
        self.baseline = Baseline(self.reference, self.indices)
        return self.verify_once(converted)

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

    def on_some(self, count: int) -> Verifier:
        """Return a verifier for so many of the feeds."""
        return self.on(sorted(self.sample(count)))

    def _take(self, indices: Sequence[int]) -> None:
        self.indices = without_repeats(self.reference.feeds, indices)
        self.repeats = len(indices) - len(self.indices)
        self.baseline = Baseline(self.reference, self.indices)

    def on(self, indices: Sequence[int]) -> Verifier:
        other = copy.copy(self)
        other.indices = indices
        return other

    def verify_once(self, converted: Graph) -> Verdict:
        """The verdict, with no second look at whether the original is to blame for a failure."""
        graph, replays = self.replaying(converted)
        try:
            with self.load(graph, replays) as loaded, progress("Verifying", len(self.indices), "feed") as step:
                return self.measure(loaded, replays, self.indices, step=step)
        except ModelError as error:
            return failed_run(self.indices, self.criteria.tolerance, str(error).rstrip("."))
