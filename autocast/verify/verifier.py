"""Runs a converted model on the verified feeds, by emulation or on a real device, and gives its verdict.

A ``Verifier`` joins the original's outputs (``Reference``), the way to run (``Runner``) and the limits (``Criteria``):

    verifier = Verifier.of(reference, indices, choose_runner(options), criteria)
    verifier, verdict = initial_verdict(verifier, converted).adjusted
    another_verdict = verifier.verify(another_converted)

``verify`` rewires the model to follow the original's decisions, loads it, and hands each feed's outputs to a ``Judge``.
``initial_verdict`` gives the first verdict, and replaces the verifier if that shows it to be unsuitable for this model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

from autocast.arrays import Feed, Outputs
from autocast.calibration.profile import InputTally, profile
from autocast.config import Options
from autocast.data.feeds import next_state
from autocast.errors import ModelError, RunError
from autocast.graph.dataflow import shape_inputs
from autocast.graph.graph import Graph
from autocast.graph.sessions import LoadedModel, on_runtime, on_tensorrt
from autocast.log import progress, warn
from autocast.parsing import Provider
from autocast.passes.retype import with_fp32_interface
from autocast.runtime.providers import Backend, plugin_paths, select
from autocast.runtime.tensorrt import EngineSettings, require_tensorrt
from autocast.targets.target import Arithmetic, target_of
from autocast.verify.arithmetic import uses_tf32
from autocast.verify.decisions import Replay, Replaying
from autocast.verify.emulation import emulated_proto, with_fixed_draws
from autocast.verify.judge import Baseline, Judge
from autocast.verify.reference import Reference
from autocast.verify.verdict import Criteria, Verdict, describe_finding, failed_run, margin


@dataclass(frozen=True)
class Runner:
    """Where a converted model runs so that it really rounds: emulated, or as it is on a ``device``.

    A device's kernels are real, so there ``arithmetic`` only sets TF32, and tells the search what it may promote.
    """

    arithmetic: Arithmetic
    device: Provider | None = None
    plugins: tuple[str, ...] = ()  # TensorRT's

    @property
    def name(self) -> str:
        return "emulation" if self.device is None else str(self.device)

    @property
    def tf32(self) -> bool:
        return self.arithmetic.tf32

    def without_tf32(self) -> Runner:
        return replace(self, arithmetic=replace(self.arithmetic, tf32=False))


def choose_runner(options: Options) -> Runner:
    """Return the runner that ``--verify_on`` asks for. A device that does not load is an error."""
    device = options.device
    if device is None:
        return Runner(target_of(options).arithmetic)
    if device.kind == "trt":
        require_tensorrt()
    else:
        select([device])
    if target_of(options).stores_only:
        return Runner(Arithmetic(), device, plugin_paths(options.trt_plugins))
    terms_per_rounding = None if device.kind == "cuda" else 1  # only the CUDA provider is known to sum in FP32
    arithmetic = Arithmetic(terms_per_rounding=terms_per_rounding, tf32=device.kind in ("cuda", "trt"))
    return Runner(arithmetic, device, plugin_paths(options.trt_plugins))


@dataclass(frozen=True)
class Verifier:
    """Judges models against a reference, on the feeds with these ``indices``.

    A verifier never changes, so all its verdicts are comparable.
    """

    reference: Reference
    runner: Runner
    criteria: Criteria
    indices: Sequence[int]
    baseline: Baseline
    repeats: int  # how many feeds were left out as equal to another
    reserve: Sequence[int]  # a larger set of feeds, used unless the model passes on these by far

    @staticmethod
    def of(
        reference: Reference, indices: Sequence[int], runner: Runner, criteria: Criteria, reserve: Sequence[int] = ()
    ) -> Verifier:
        """Return a verifier for these feeds. Of equal feeds only the first counts, unless they are steps of a run."""
        distinct = indices
        if reference.feeds.runs is None:
            by_content: dict[int, int] = {}
            for index in indices:
                by_content.setdefault(reference.feeds.fingerprint(index), index)
            distinct = list(by_content.values())
        baseline = Baseline(reference, distinct)
        return Verifier(reference, runner, criteria, distinct, baseline, len(indices) - len(distinct), reserve)

    @property
    def is_on_a_device(self) -> bool:
        return self.runner.device is not None

    def verify(self, converted: Graph) -> Verdict:
        """Return the model's verdict. A model that does not load or run gets a failing verdict, and raises no error."""
        graph, replays = self.replaying(converted)
        try:
            with self.load(graph, replays) as loaded, progress("Verifying", len(self.indices), "feed") as step:
                return self.measure(loaded, replays, self.indices, step=step)
        except ModelError as error:
            return failed_run(self.indices, self.criteria.tolerance, str(error).rstrip("."))

    def replaying(self, graph: Graph) -> Replaying:
        """Return the graph with the original's random draws and decisions. With a metric it makes its own choices."""
        if self.criteria.metric is None:
            return self.reference.replaying(graph)
        return Replaying(with_fixed_draws(graph, self.reference.seed), [])

    def load(self, graph: Graph, replays: Sequence[Replay]) -> AbstractContextManager[LoadedModel]:
        """Load a converted model on the runner. The loaded model takes and gives FP32 in place of 16 bits."""
        reference, runner = self.reference, self.runner
        if runner.device is None:
            emulated = emulated_proto(graph, runner.arithmetic, reference.seed)
            return on_runtime(emulated, graph.weights, reference.backend, len(self.indices))
        model = with_fp32_interface(graph).proto
        if runner.device.kind != "trt":
            return on_runtime(model, graph.weights, Backend((runner.device,), as_deployed=True, tf32=runner.tf32))
        tally = InputTally(shape_inputs(graph))  # TensorRT must know the shapes before it builds an engine
        for index in self.indices:
            tally.add(reference.feed(index, replays))
        settings = EngineSettings(profile(graph, tally.result()), runner.plugins, runner.device.device, runner.tf32)
        return on_tensorrt(model, graph.weights, settings)

    def measure(
        self,
        loaded: LoadedModel,
        replays: Sequence[Replay],
        indices: Sequence[int],
        extra_inputs: Mapping[str, object] | None = None,
        step: Callable[[], object] | None = None,
    ) -> Verdict:
        """Run a loaded model on these feeds, and return its verdict.

        ``extra_inputs`` are added to each feed. ``step`` is called after each, and also asks for the report's details.
        """
        judge = Judge(self.reference, self.baseline, self.criteria, replays, in_detail=step is not None)

        def feed(index: int) -> Feed:
            return {**self.reference.feed(index, replays), **(extra_inputs or {})}

        for index, outputs in self._run(loaded, indices, feed):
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

    def _run(
        self, loaded: LoadedModel, indices: Sequence[int], feed_at: Callable[[int], Feed]
    ) -> Iterator[tuple[int, Outputs | RunError]]:
        """Yield each feed's index, with its outputs or the error of its run.

        A model with state runs from step to step on its own state, so that drift shows. For that the verified steps
        before these feeds run too, and only the first of them gets the original's state.
        """
        runs = self.reference.feeds.runs
        if runs is None:
            yield from zip(indices, loaded.run_each(map(feed_at, indices)), strict=True)
            return
        wanted = set(indices)
        for steps in runs.leading_to(indices, self.indices):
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


# Choosing the verifier for a search

_HARMLESS_DRIFT = 1 / 4  # of the tolerance: the error that ONNX Runtime's optimisations may cause in FP32
_FAR_BELOW = 0.5  # of the limit: with its error's confidence bound below this, a first look is enough


class Judged(NamedTuple):
    """A verdict, and the verifier that gave it."""

    verifier: Verifier
    verdict: Verdict


class InitialVerdict(NamedTuple):
    """The result of ``initial_verdict``."""

    adjusted: Judged  # after any of the changes that `initial_verdict` lists. Later models get this verifier
    by_default: Judged  # with optimisations and TF32, as at any tolerance that the model passes
    holds_below: float  # at a larger tolerance than this, `initial_verdict` could choose another verifier

    @property
    def turns_tf32_off(self) -> bool:
        return self.by_default.verifier.runner.tf32 and not self.adjusted.verifier.runner.tf32


def initial_verdict(verifier: Verifier, converted: Graph, will_search: bool = False) -> InitialVerdict:
    """Verify the first converted model, and return its verdict with the verifier that later models should get.

    Three things can change, each at most once:

    1. A costly model is first verified on a few feeds. Unless it is far within the tolerance, it gets all of them.
    2. Some models amplify even FP32's last digit. Both models then run without ONNX Runtime's optimisations.
    3. If the FP32 original itself misses the tolerance under TF32, the result is verified with TF32 off. This is
       checked if the model has FP32 products, or if it ``will_search``, which may add some.
    """
    verdict = verifier.verify(converted)
    if verifier.reserve and not verdict.run_failure and verdict.worst.severity > _FAR_BELOW * margin(verdict):
        verifier = Verifier.of(verifier.reference, verifier.reserve, verifier.runner, verifier.criteria)
        verdict = verifier.verify(converted)
    by_default = Judged(verifier, verdict)
    if verdict.passed or verdict.run_failure:
        return InitialVerdict(by_default, by_default, math.inf)

    holds_below = math.inf
    drift = verifier.reference.optimiser_drift(verdict.worst_first[0])
    if drift > _HARMLESS_DRIFT * min(verifier.criteria.tolerances.values()):
        warn(
            f"The model amplifies the smallest rounding, as quantized ones do: in FP32, ONNX Runtime's optimisations "
            f"alone move its outputs by {drift:.2g}. A tolerance below that keeps much of it in FP32."
        )
        optimised = verifier.reference
        backend = replace(optimised.backend, unoptimised=True)  # then equal graphs give equal bits
        reference = Reference(optimised.graph, optimised.feeds, backend, optimised.seed, optimised.missing)
        verifier = replace(verifier, reference=reference, baseline=Baseline(reference, verifier.indices))
        verdict = verifier.verify(converted)
        holds_below = min(drift / _HARMLESS_DRIFT, by_default.verdict.needed_tolerance)

    has_fp32_products = uses_tf32(converted)
    if verifier.runner.tf32 and not verdict.passed and (will_search or has_fp32_products):
        of_the_original = _failure_from_tf32(verifier)
        if of_the_original is not None:
            verifier = replace(verifier, runner=verifier.runner.without_tf32())
            verdict = verifier.verify(converted) if has_fp32_products else verdict
            holds_below = min(holds_below, of_the_original.needed_tolerance, by_default.verdict.needed_tolerance)
    return InitialVerdict(Judged(verifier, verdict), by_default, holds_below)


def _failure_from_tf32(verifier: Verifier) -> Verdict | None:
    """Return the FP32 original's verdict with TF32 on, and warn, if TF32 alone makes it fail."""
    original = verifier.reference.graph
    if not uses_tf32(original):
        return None
    verdict = verifier.verify(original)
    if verdict.passed or verdict.run_failure:
        return None
    warn(
        "TF32 must be off to meet the tolerance: set use_tf32=0 on ONNX Runtime's CUDA provider, and give trtexec "
        f"--noTF32. With TF32, their default, even the original fails: {describe_finding(verdict.worst)}."
    )
    return verdict
