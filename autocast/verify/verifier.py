"""Runs a candidate on the reference's feeds, by emulation or on a real device, and judges it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from autocast.base.errors import ModelError, RunError
from autocast.base.log import progress, warn
from autocast.base.precision import FLOAT16
from autocast.calibration.sessions import LoadedModel
from autocast.data.inputs import Feed
from autocast.ir.graph import Graph
from autocast.ir.operators import Effect
from autocast.verify.baseline import Baseline
from autocast.verify.criteria import Criteria
from autocast.verify.decisions import Replay, Replaying
from autocast.verify.judge import Judge
from autocast.verify.load_check import load_check
from autocast.verify.optimiser_check import OptimiserCheck
from autocast.verify.own_state import Result, on_its_own_state
from autocast.verify.randomness import fix_noise
from autocast.verify.reference import Reference
from autocast.verify.runners import Emulator, Runner, Workload
from autocast.verify.verdict import Verdict, failed_run

_FEEDS_FOR_AN_ESTIMATE = 2


class Verifier:
    """Judges models against a reference, on the feeds with these ``indices``."""

    def __init__(self, reference: Reference, indices: Sequence[int], runner: Runner, criteria: Criteria) -> None:
        self.reference = reference
        self.indices = indices
        self.runner = runner
        self.criteria = criteria
        self.baseline = Baseline(reference, indices)
        self._has_measured_noise = False
        self._is_brief = False  # for so few runs that optimising the graph takes longer than they do

    def with_criteria(self, criteria: Criteria) -> Verifier:
        other = copy.copy(self)
        other.criteria = criteria
        return other

    def verify(self, converted: Graph) -> Verdict:
        verdict = self._run_all_feeds(converted)
        if verdict.passed or verdict.run_failure or self._has_measured_noise:
            return verdict
        # Quantized models and vocoders amplify even FP32's last digit, which must not be blamed on 16 bits.
        self._has_measured_noise = True
        noise = self.reference.fp32_noise(verdict.worst_feeds(1)[0])
        if noise <= min(self.criteria.tolerances.values()) / 4:
            return verdict
        warn(
            f"The model amplifies the smallest rounding, as quantized ones do: in FP32, ONNX Runtime's optimisations "
            f"alone move its outputs by {noise:.2g}. A tolerance below that keeps much of it in FP32."
        )
        self.reference.disable_optimisations()
        self.baseline = Baseline(self.reference, self.indices)
        return self._run_all_feeds(converted)

    def with_load_check(self, converted: Graph, verdict: Verdict, as_written: bool = False) -> Verdict:
        """The verdict, once the real model has also been loaded with default options and has run a feed."""
        if verdict.run_failure:
            return verdict
        index = self.indices[0]
        check = load_check(converted, self.reference.graph, self.reference.feeds[index], as_written)
        failure = check.failure
        if check.outputs is not None:
            optimiser = OptimiserCheck(self.reference, self.baseline, self.criteria, index)
            failure = optimiser.failure(converted, check.outputs)
        return replace(verdict, run_failure=failure, why_not_loaded=check.why_skipped)

    def run_failure(self, converted: Graph) -> str | None:
        """The runtime's own words, if the model fails to load or to run."""
        return self.with_load_check(converted, self._run_all_feeds(converted)).run_failure

    def error_with_fp16_accumulators(self, converted: Graph) -> float | None:
        """The tolerance that a few feeds would need on such kernels, if the emulation assumes FP32 ones."""
        runner = self.runner
        if not isinstance(runner, Emulator) or runner.arithmetic.terms_per_rounding:
            return None
        if not any(node.effect is Effect.LINEAR and converted.float_type(node) == FLOAT16 for node in converted.nodes):
            return None
        narrow = copy.copy(self)
        narrow.runner = replace(runner, arithmetic=replace(runner.arithmetic, terms_per_rounding=1))
        narrow.indices = self.indices[:: math.ceil(len(self.indices) / _FEEDS_FOR_AN_ESTIMATE)]
        narrow._is_brief = True
        verdict = narrow._run_all_feeds(converted)
        return None if verdict.run_failure else verdict.needed_tolerance

    def replaying(self, graph: Graph) -> Replaying:
        """The graph on the reference's noise and decisions. A user's metric sees the model's own decisions."""
        if self.criteria.metric is None:
            return self.reference.replaying(graph)
        return Replaying(fix_noise(graph, self.reference.seed), [])

    def load(self, graph: Graph, replays: Sequence[Replay]) -> AbstractContextManager[LoadedModel]:
        feeds = (self.reference.feed(index, replays) for index in self.indices)
        backend = replace(self.reference.backend, unoptimised=True) if self._is_brief else self.reference.backend
        return self.runner.load(graph, Workload(feeds, len(self.indices), backend))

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
            results: Iterable[Result] = zip(indices, loaded.run_each(map(feed, indices)), strict=True)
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

    def _run_all_feeds(self, converted: Graph) -> Verdict:
        graph, replays = self.replaying(converted)
        try:
            with self.load(graph, replays) as loaded, progress("Verifying", len(self.indices), "feed") as step:
                return self.measure(loaded, replays, self.indices, step=step)
        except ModelError as error:
            return failed_run(self.indices, self.criteria.tolerance, str(error).rstrip("."))
