"""The original model's outputs, which every candidate is judged against. They wait in scratch space."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from autocast.analysis.dependence import shape_inputs
from autocast.base.arrays import Feed, Outputs
from autocast.base.files import Spool
from autocast.calibration.original import Original
from autocast.data.columns import Column, spooled
from autocast.data.feeds import Feeds
from autocast.emulation.decisions import (
    Decision,
    Replay,
    Replaying,
    Taps,
    add_replays,
    counterpart,
    find_decisions,
    tap,
)
from autocast.emulation.model import emulate
from autocast.emulation.randomness import with_fixed_draws
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.running.optimising import is_worth_optimising
from autocast.ir.running.sessions import on_runtime
from autocast.ir.weights import Array
from autocast.runtime.providers import Backend
from autocast.verify.feed_choice import MOST_FEEDS, MOST_STORED_BYTES
from autocast.verify.judge.parts import relative_error
from autocast.verify.judge.unpacking import Unpacked, Unpacker, members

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
