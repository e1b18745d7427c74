"""The original model's outputs, which every candidate is judged against. They wait in scratch space."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from autocast.arrays import Feed, Outputs
from autocast.calibration.calibrate import Original
from autocast.calibration.statistics import Statistics
from autocast.data.columns import Column, spooled
from autocast.data.feeds import Feeds, Runs
from autocast.files import Spool
from autocast.graph.dataflow import shape_inputs
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.sessions import is_worth_optimising, on_runtime
from autocast.graph.weights import Array
from autocast.graph.work import Work
from autocast.runtime.providers import Backend
from autocast.targets.speed import FP32_BYTES
from autocast.verify.decisions import Decision, Replay, Replaying, Taps, add_replays, counterpart, find_decisions, tap
from autocast.verify.emulation import emulate, with_fixed_draws
from autocast.verify.pieces import Unpacked, Unpacker, members
from autocast.verify.statistic import relative_error

# Chooses the feeds to verify on.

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


# The original model's outputs, which every candidate is judged against. They wait in scratch space.

Subject = str | Decision  # what is judged: an output, by its name, or the floats that go into a decision


class PieceKey(NamedTuple):
    """Identifies one piece of a subject over all feeds."""

    member: int
    place: int


def measurable(graph: Graph, feeds: Feeds, backend: Backend, seed: int) -> Original:
    """The original as it is measured: with fixed random draws, and with its own 16-bit parts emulated."""
    return Original(emulate(with_fixed_draws(graph, seed)), feeds, backend, shape_inputs(graph))


class Reference:
    def __init__(self, graph: Graph, feeds: Feeds, backend: Backend, seed: int) -> None:
        self.graph = graph
        self.feeds = feeds
        self.seed = seed
        self.original = measurable(graph, feeds, backend, seed)
        self.decisions = [found for found in find_decisions(graph) if counterpart(self.original.graph, found)]
        self._taps: dict[Decision, Taps] = {}
        # For each subject, the values of the graph that its tensors hold.
        self.subjects: dict[Subject, list[str]] = {name: [name] for name in graph.outputs}
        self.subjects |= {decision: self._node_of(decision).inputs_at(decision.evidence) for decision in self.decisions}
        self._unpacker = Unpacker(self.original.graph, itertools.chain(*self.subjects.values()))
        self._stored: dict[int, dict[str, list[Column]]] = {}  # by feed and name: the members of each output and tap
        self._stored_bytes = 0
        self._spool = Spool()
        self._latest: tuple[Graph, Replaying] | None = None

    @property
    def backend(self) -> Backend:
        return self.original.backend

    def tensors(self, index: int, subject: Subject) -> list[Array]:
        """An output's members, or a decision's evidence."""
        if isinstance(subject, str):
            return [column.read() for column in self._stored[index][subject]]
        return [subject.evidence_values(self._tapped(index, tap)) for tap in self._taps[subject].evidence]

    def unpack(self, index: int, subject: Subject, tensors: Sequence[Array]) -> dict[PieceKey, Unpacked]:
        """The pieces of a subject's float tensors, as either model gave them on this feed. Empty ones are left out."""
        pieces: dict[PieceKey, Unpacked] = {}
        for member, (value, tensor) in enumerate(zip(itertools.cycle(self.subjects[subject]), tensors)):
            if tensor.dtype.kind == "f" and tensor.size:
                unpacked = self._unpacker.unpack(value, tensor, partial(self._tapped, index))
                pieces |= {PieceKey(member, place): each for place, each in enumerate(unpacked) if each.values.size}
        return pieces

    def choice(self, index: int, decision: Decision) -> Array:
        return self._tapped(index, self._taps[decision].choice)

    def feed(self, index: int, replays: Sequence[Replay]) -> Feed:
        """A feed, with the original's choices for a model that replays them."""
        return self.feeds[index] | {replay.given: self.choice(index, replay.decision) for replay in replays}

    def replaying(self, graph: Graph) -> Replaying:
        """The graph on the original's random draws and decisions. The latest is kept, since several checks use it."""
        latest = self._latest
        if latest is None or latest[0] is not graph:
            latest = self._latest = graph, add_replays(with_fixed_draws(graph, self.seed), self.decisions)
        return latest[1]

    def expose(self, editor: Editor) -> None:
        """Add outputs for the decisions, and for unpacking. Their names depend only on the graph."""
        for decision in self.decisions:
            node = self._node_of(decision)
            self._taps[decision] = tap(editor, decision, node, node.outputs[-1])
        self._unpacker.expose(editor)

    def store(self, index: int, outputs: Outputs) -> None:
        """Keep what calibration's run gave, within a budget: it is not yet known which feeds will be verified."""
        if len(self._stored) < MOST_FEEDS and self._stored_bytes < MOST_STORED_BYTES:
            self._store(index, outputs)

    def _store(self, index: int, outputs: Outputs) -> None:
        names = [*self.graph.outputs, *self._unpacker.taps]
        names += [name for taps in self._taps.values() for name in (taps.choice, *taps.evidence)]
        self._stored[index] = {name: [spooled(each, self._spool) for each in members(outputs[name])] for name in names}
        self._stored_bytes += sum(each.nbytes for name in names for each in members(outputs[name]))

    def run_missing(self, indices: Sequence[int]) -> None:
        """Run the original on those of the feeds whose outputs are not yet stored."""
        missing = [index for index in indices if index not in self._stored]
        if not missing:
            return
        editor = Editor(self.original.graph)
        self.expose(editor)
        for index, outputs in self.original.run(editor.finish(), missing, "Running the original"):
            self._store(index, outputs)

    def optimiser_drift(self, index: int) -> float:
        """How far the outputs for one feed move in FP32, through ONNX Runtime's optimisations alone."""
        # The stored outputs may come from calibration, whose probes prevent some fusions. So either run may differ.
        graph = self.original.graph
        errors = [0.0]
        backends = [replace(self.backend, unoptimised=True)]
        if is_worth_optimising(graph.proto, len(self.feeds)):
            backends.append(self.backend)
        for backend in backends:
            with on_runtime(graph.proto, graph.weights, backend, len(self.feeds)) as loaded:
                outputs = loaded.run(self.feeds[index])
            for name in graph.outputs:
                errors += map(relative_error, self.tensors(index, name), members(outputs[name]))
        return max(errors)

    def without_optimisations(self) -> Reference:
        """Return a reference that runs every node as it is written, so that equal graphs give equal bits."""
        return Reference(self.graph, self.feeds, replace(self.backend, unoptimised=True), self.seed)

    def _tapped(self, index: int, name: str) -> Array:
        return self._stored[index][name][0].read()

    def _node_of(self, decision: Decision) -> Node:
        node = counterpart(self.original.graph, decision)
        assert node is not None
        return node
