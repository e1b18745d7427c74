"""Runs a candidate on the reference's feeds, by emulation or on a real device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from autocast.base.errors import RunError
from autocast.base.log import progress, warn
from autocast.calibration.sessions import LoadedModel, Outputs
from autocast.calibration.statistics import Statistics
from autocast.data.inputs import Feed
from autocast.ir.graph import Graph
from autocast.verify.criteria import Criteria
from autocast.verify.decisions import Replay, add_replays, count_flips
from autocast.verify.randomness import fix_noise
from autocast.verify.reference import Reference, as_array
from autocast.verify.runners import Runner, Workload
from autocast.verify.verdict import Difference, Flips, Verdict, difference


def choose_feeds(count: int, most: int, statistics: Statistics | None) -> list[int]:
    """Up to ``most`` feeds: those that set the extreme ranges, and an even spread of the rest."""
    if count <= most:
        return list(range(count))
    ranges = list(statistics.ranges.values()) if statistics else []
    by_peak = sorted(ranges, key=lambda seen: (-seen.peak, seen.peak_feed))
    by_mean = sorted(ranges, key=lambda seen: (seen.mean or math.inf, seen.smallest_feed))

    chosen: set[int] = set()

    def take(feeds: Iterable[int], until: int) -> None:
        for feed in feeds:
            if len(chosen) < until and 0 <= feed < count:
                chosen.add(feed)

    take((seen.peak_feed for seen in by_peak), until=math.ceil(most * 3 / 8))
    take((seen.smallest_feed for seen in by_mean), until=most // 2)
    rest = [feed for feed in range(count) if feed not in chosen]
    spread = np.linspace(0, len(rest) - 1, most - len(chosen)).round().astype(int)
    return sorted([*chosen, *(rest[place] for place in spread)])


class Verifier:
    """Judges models against a reference, on the feeds with these ``indices``."""

    def __init__(self, reference: Reference, indices: Sequence[int], runner: Runner, criteria: Criteria) -> None:
        self.reference = reference
        self.indices = indices
        self.runner = runner
        self.criteria = criteria
        self._has_measured_noise = False

    def verify(self, converted: Graph) -> Verdict:
        verdict = self._run_all_feeds(converted)
        if self.criteria.accept(verdict) or self._has_measured_noise:
            return verdict
        # Quantized models and vocoders amplify even FP32's last digit, which must not be blamed on 16 bits.
        self._has_measured_noise = True
        noise = self.reference.fp32_noise(verdict.worst_feeds(1)[0])
        if noise <= self.criteria.tolerance / 4:
            return verdict
        warn(
            f"The model amplifies the smallest rounding, as quantized ones do: in FP32, ONNX Runtime's optimisations "
            f"alone move its outputs by {noise:.2g}. A tolerance below that keeps much of it in FP32."
        )
        self.reference.disable_optimisations()
        return self._run_all_feeds(converted)

    def _run_all_feeds(self, converted: Graph) -> Verdict:
        self.reference.run_missing(self.indices)
        graph, replays = self.replaying(converted)
        with self.load(graph, replays) as loaded, progress("Verifying", len(self.indices), "feed") as step:
            return self.measure(loaded, replays, self.indices, step=step, rank=True)

    def replaying(self, graph: Graph) -> tuple[Graph, list[Replay]]:
        """The graph on the reference's noise and decisions."""
        return add_replays(fix_noise(graph, self.reference.seed), self.reference.decisions)

    def load(self, graph: Graph, replays: Sequence[Replay]) -> AbstractContextManager[LoadedModel]:
        feeds = (self.feed(index, replays) for index in self.indices)
        return self.runner.load(graph, Workload(feeds, len(self.indices), self.reference.backend))

    def feed(self, index: int, replays: Sequence[Replay]) -> Feed:
        reference = self.reference
        return reference.feeds[index] | {r.given: reference.value(index, r.decision.choice) for r in replays}

    def measure(
        self,
        loaded: LoadedModel,
        replays: Sequence[Replay],
        indices: Sequence[int],
        extra: Mapping[str, object] | None = None,
        *,
        step: Callable[[], object] = lambda: None,
        rank: bool = False,
    ) -> Verdict:
        reference = self.reference
        outputs: dict[str, list[Difference]] = {name: [] for name in reference.graph.outputs}
        flips = {replay.decision.node.name: Flips() for replay in replays}
        evidence_errors = []
        runs = loaded.run_each({**self.feed(index, replays), **(extra or {})} for index in indices)
        for index, actual in zip(indices, runs, strict=True):
            if isinstance(actual, RunError):
                for entries in outputs.values():
                    entries.append(Difference(fault=f"the run fails: {actual}"))
                evidence_errors.append(0.0)
                continue
            for name, entries in outputs.items():
                entries.append(difference(reference.value(index, name), as_array(actual[name]), rank=rank))
            errors = [self._tally(replay, index, actual, flips[replay.decision.node.name]) for replay in replays]
            evidence_errors.append(max(errors, default=0.0))
            step()
        return Verdict(indices, outputs, flips, evidence_errors)

    def _tally(self, replay: Replay, index: int, actual: Outputs, flips: Flips) -> float:
        """Add one feed to a decision's tally, and return the error of its evidence."""
        decision, value = replay.decision, self.reference.value
        flipped, total = count_flips(decision, value(index, decision.choice), actual[replay.own])
        flips.flipped, flips.total = flips.flipped + flipped, flips.total + total
        pairs = zip(decision.evidence, replay.evidence, strict=True)
        found = [difference(value(index, decision.node.inputs[i]), actual[name]) for i, name in pairs]
        flips.evidence += found
        return max(entry.error for entry in found)
