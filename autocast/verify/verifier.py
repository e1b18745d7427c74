"""Runs a candidate on the reference's feeds, by emulation or on a real device, and judges it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

from autocast.arrays import Feed, Outputs
from autocast.calibration.profile import InputTally, profile
from autocast.config import Options
from autocast.data.feeds import Runs, next_state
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
from autocast.verify.reference import Reference, without_repeats
from autocast.verify.verdict import Criteria, Verdict, describe_finding, failed_run, margin

# Runners: the ways to run a 16-bit model so that it really rounds.


@dataclass(frozen=True)
class Workload:
    """What a model is going to be run on."""

    feeds: Iterable[Feed]  # read lazily, and only by a runner that must know the shapes in advance
    count: int
    reference_backend: Backend  # where the original ran


@dataclass(frozen=True)
class Emulator:
    """Runs the emulated model where the original ran."""

    arithmetic: Arithmetic
    seed: int
    name: str = "emulation"

    @property
    def tf32(self) -> bool:
        return self.arithmetic.tf32

    def without_tf32(self) -> Emulator:
        return replace(self, arithmetic=replace(self.arithmetic, tf32=False))

    def load(self, graph: Graph, workload: Workload) -> AbstractContextManager[LoadedModel]:
        emulated = emulated_proto(graph, self.arithmetic, self.seed)
        return on_runtime(emulated, graph.weights, workload.reference_backend, workload.count)


@dataclass(frozen=True)
class Device:
    """Runs the real model on a GPU with an application's default options: on a provider, or as a TensorRT engine."""

    provider: Provider
    plugins: tuple[str, ...]
    tf32: bool

    @property
    def name(self) -> str:
        return str(self.provider)

    @property
    def arithmetic(self) -> Arithmetic:
        """What its kernels may round. They are real, so this only tells the search which remedies to try."""
        return Arithmetic(terms_per_rounding=None if self.provider.kind == "cuda" else 1, tf32=self.tf32)

    def without_tf32(self) -> Device:
        return replace(self, tf32=False)

    def load(self, graph: Graph, workload: Workload) -> AbstractContextManager[LoadedModel]:
        model = with_fp32_interface(graph).proto
        if self.provider.kind != "trt":
            return on_runtime(model, graph.weights, Backend((self.provider,), as_deployed=True, tf32=self.tf32))
        tally = InputTally(shape_inputs(graph))
        for feed in workload.feeds:
            tally.add(feed)
        settings = EngineSettings(profile(graph, tally.result()), self.plugins, self.provider.device, self.tf32)
        return on_tensorrt(model, graph.weights, settings)


Runner = Emulator | Device  # the model that either loads takes and gives FP32 in place of 16 bits


def choose_runner(options: Options) -> Runner:
    """Return the runner that ``--verify_on`` asks for. A device that does not load is an error."""
    device = options.device
    if device is None:
        return Emulator(target_of(options).arithmetic, options.seed)
    if device.kind == "trt":
        require_tensorrt()
    else:
        select([device])
    return Device(device, plugin_paths(options.trt_plugins), tf32=device.kind in ("cuda", "trt"))


# Runs a candidate from step to step on its own state, and on the original's other inputs, so that drift shows.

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


# Runs a candidate on the reference's feeds, by emulation or on a real device, and judges it.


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


# Settles how a model is verified, from the verdict on its first conversion.
#
# Three things can change, each at most once and all before any search:
#
# 1. A costly model is first verified on a few feeds. Unless it is far within the tolerance, it gets all of them.
# 2. Some models amplify even FP32's last digit. Both models then run without ONNX Runtime's optimisations.
# 3. If the FP32 original itself misses the tolerance under TF32, the result is verified with TF32 off.

_HARMLESS_DRIFT = 1 / 4  # of the tolerance
_FAR_BELOW = 0.5  # of the limit, for the confidence bound of the error


class Judged(NamedTuple):
    verifier: Verifier
    verdict: Verdict


class Settled(NamedTuple):
    final: Judged
    by_default: Judged  # with optimisations and TF32, as at any tolerance that the model passes
    holds_below: float  # any larger tolerance than this could settle on another verifier

    @property
    def turns_tf32_off(self) -> bool:
        return self.by_default.verifier.runner.tf32 and not self.final.verifier.runner.tf32


def settle(verifier: Verifier, converted: Graph, will_search: bool = False) -> Settled:
    """Verify a model, and return the verifier that later models should get. A search may add FP32 products."""
    verdict = verifier.verify(converted)
    if verifier.reserve and not verdict.run_failure and verdict.worst.severity > _FAR_BELOW * margin(verdict):
        verifier = Verifier.of(verifier.reference, verifier.reserve, verifier.runner, verifier.criteria)
        verdict = verifier.verify(converted)
    by_default = Judged(verifier, verdict)
    if verdict.passed or verdict.run_failure:
        return Settled(by_default, by_default, math.inf)

    holds_below = math.inf
    drift = verifier.reference.optimiser_drift(verdict.worst_first[0])
    if drift > _HARMLESS_DRIFT * min(verifier.criteria.tolerances.values()):
        warn(
            f"The model amplifies the smallest rounding, as quantized ones do: in FP32, ONNX Runtime's optimisations "
            f"alone move its outputs by {drift:.2g}. A tolerance below that keeps much of it in FP32."
        )
        reference = verifier.reference.without_optimisations()
        verifier = replace(verifier, reference=reference, baseline=Baseline(reference, verifier.indices))
        verdict = verifier.verify(converted)
        holds_below = min(drift / _HARMLESS_DRIFT, by_default.verdict.needed_tolerance)

    has_fp32_products = uses_tf32(converted)
    if verifier.runner.tf32 and not verdict.passed and (will_search or has_fp32_products):
        of_the_original = _verdict_of_tf32(verifier)
        if of_the_original is not None:
            verifier = replace(verifier, runner=verifier.runner.without_tf32())
            verdict = verifier.verify(converted) if has_fp32_products else verdict
            holds_below = min(holds_below, of_the_original.needed_tolerance, by_default.verdict.needed_tolerance)
    return Settled(Judged(verifier, verdict), by_default, holds_below)


def _verdict_of_tf32(verifier: Verifier) -> Verdict | None:
    """Return the FP32 original's verdict with TF32 on, and warn, if TF32 alone makes it fail."""
    original = verifier.reference.graph
    if not uses_tf32(original):
        return None
    verdict = verifier.verify(original)
    if verdict.passed or verdict.run_failure:
        return None
    warn(
        "TF32 must be off to meet the tolerance: set use_tf32=0 on ONNX Runtime's CUDA provider, and give trtexec "
        f"--noTF32. Both use TF32 by default, and with it even in the FP32 original {describe_finding(verdict.worst)}."
    )
    return verdict
