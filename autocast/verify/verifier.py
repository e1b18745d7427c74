"""Runs a candidate on the reference's feeds, by emulation or on a real device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from autocast.base.errors import RunError
from autocast.base.log import progress
from autocast.calibration.profile import InputTally, profile
from autocast.calibration.sessions import Outputs, Runner, on_runtime, on_tensorrt
from autocast.calibration.statistics import Statistics
from autocast.data.inputs import Feed
from autocast.ir.graph import Graph
from autocast.runtime.providers import Backend
from autocast.verify.decisions import Replay, add_replays, count_flips
from autocast.verify.emulation import emulate, with_fp32_interface
from autocast.verify.randomness import fix_noise
from autocast.verify.reference import Reference, as_array
from autocast.verify.verdict import Difference, Flips, Verdict, difference


def choose_feeds(count: int, most: int, statistics: Statistics | None) -> list[int]:
    """Up to ``most`` feeds: those that set the extreme ranges, and an even spread."""
    if count <= most:
        return list(range(count))
    ranges = list(statistics.ranges.values()) if statistics else []
    loud = [r.peak_feed for r in sorted(ranges, key=lambda r: (-r.peak, r.peak_feed))]
    quiet = [r.smallest_feed for r in sorted(ranges, key=lambda r: (r.mean or math.inf, r.smallest_feed))]
    chosen: dict[int, None] = {}
    for extremes, limit in ((loud, -(-most * 3 // 8)), (quiet, most // 2)):
        for feed in extremes:
            if len(chosen) < limit and 0 <= feed < count:
                chosen[feed] = None
    rest = [feed for feed in range(count) if feed not in chosen]
    spread = np.linspace(0, len(rest) - 1, most - len(chosen)).round().astype(int)
    return sorted([*chosen, *(rest[place] for place in spread)])


@dataclass(frozen=True)
class Verifier:
    """Judges models against a reference, on the given feeds. Without a ``device`` it emulates."""

    reference: Reference
    indices: Sequence[int]
    device: Backend | None

    def verify(self, converted: Graph, tolerance: float) -> Verdict:
        verdict = self._verify(converted)
        if verdict.needed_tolerance > tolerance and self.reference.settle(verdict.worst_feeds(1)[0], tolerance / 4):
            return self._verify(converted)
        return verdict

    def _verify(self, converted: Graph) -> Verdict:
        self.reference.prepare(self.indices)
        with self.open(converted) as (runner, replays), progress("Verifying", len(self.indices), "feed") as step:
            return self.measure(runner, replays, self.indices, step=step, rank=True)

    def replaying(self, graph: Graph) -> tuple[Graph, list[Replay]]:
        """The graph on the reference's noise and decisions."""
        return add_replays(fix_noise(graph, self.reference.seed), self.reference.decisions)

    @contextmanager
    def open(self, converted: Graph) -> Iterator[tuple[Runner, list[Replay]]]:
        graph, replays = self.replaying(converted)
        with self.start(graph, replays, len(self.indices)) as runner:
            yield runner, replays

    @contextmanager
    def start(self, graph: Graph, replays: Sequence[Replay], feeds: int = 1) -> Iterator[Runner]:
        if self.device is None:
            opened = on_runtime(emulate(graph).proto, graph.weights, self.reference.backend, feeds)
        elif self.device.providers[0].kind != "trt":
            opened = on_runtime(with_fp32_interface(graph).proto, graph.weights, self.device)
        else:
            tally = InputTally(graph)
            for index in self.indices:
                tally.add(self.feed(index, replays))
            shapes = profile(graph, tally.shapes, tally.values)
            opened = on_tensorrt(with_fp32_interface(graph).proto, graph.weights, shapes, self.device.plugins)
        with opened as runner:
            yield runner

    def feed(self, index: int, replays: Sequence[Replay]) -> Feed:
        reference = self.reference
        return reference.feeds[index] | {r.given: reference.value(index, r.decision.choice) for r in replays}

    def measure(
        self,
        runner: Runner,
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
        runs = runner.each({**self.feed(index, replays), **(extra or {})} for index in indices)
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
