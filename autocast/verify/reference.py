"""The original model's outputs, which every candidate is judged against. They wait in scratch space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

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
from autocast.ir.running.optimising import is_worth_optimising
from autocast.ir.running.sessions import on_runtime
from autocast.ir.weights import Array
from autocast.runtime.providers import Backend
from autocast.verify.judge.members import members
from autocast.verify.judge.views import relative_error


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
        self._outputs: dict[int, dict[str, list[Column]]] = {}  # by feed and name, each output's members
        self._choices: dict[int, dict[Decision, list[Column]]] = {}  # by feed: each choice, then its evidence
        self._spool = Spool()
        self._latest: tuple[Graph, Replaying] | None = None

    @property
    def backend(self) -> Backend:
        return self.original.backend

    def member_count(self, index: int, output: str) -> int:
        return len(self._outputs[index][output])

    def member(self, index: int, output: str, member: int) -> Array:
        return self._outputs[index][output][member].read()

    def members(self, index: int, output: str) -> list[Array]:
        return [column.read() for column in self._outputs[index][output]]

    def choice(self, index: int, decision: Decision) -> Array:
        return self._choices[index][decision][0].read()

    def feed(self, index: int, replays: Sequence[Replay]) -> Feed:
        """A feed, with the original's choices for a model that replays them."""
        return self.feeds[index] | {replay.given: self.choice(index, replay.decision) for replay in replays}

    def replaying(self, graph: Graph) -> Replaying:
        """The graph on the original's random draws and decisions. The latest is kept, since several checks use it."""
        if self._latest is None or self._latest[0] is not graph:
            self._latest = graph, add_replays(with_fixed_draws(graph, self.seed), self.decisions)
        return self._latest[1]

    def evidence(self, index: int, decision: Decision, number: int) -> Array:
        return decision.evidence_values(self._choices[index][decision][1 + number].read())

    def expose(self, editor: Editor) -> None:
        """Add outputs for the decisions."""
        for decision in self.decisions:
            node = counterpart(editor.graph, decision)
            assert node is not None
            self._taps[decision] = tap(editor, decision, node, node.outputs[-1])

    def store(self, index: int, outputs: Outputs) -> None:
        self._outputs[index] = {}
        for name in self.graph.outputs:
            self._outputs[index][name] = [spooled(tensor, self._spool) for tensor in members(outputs[name])]
        self._choices[index] = {}
        for decision, taps in self._taps.items():
            names = (taps.choice, *taps.evidence)
            self._choices[index][decision] = [spooled(outputs[name], self._spool) for name in names]

    def run_missing(self, indices: Sequence[int]) -> None:
        """Run the original on those of the feeds whose outputs are not yet stored."""
        missing = [index for index in indices if index not in self._outputs]
        if not missing:
            return
        editor = Editor(self.original.graph)
        self.expose(editor)
        for index, outputs in self.original.run(editor.finish(), missing, "Running the original"):
            self.store(index, outputs)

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
                errors += map(relative_error, self.members(index, name), members(outputs[name]))
        return max(errors)

    def disable_optimisations(self) -> None:
        """Run every node as it is written from here on, so that equal graphs give equal bits."""
        self.original = replace(self.original, backend=replace(self.backend, unoptimised=True))
        self._outputs.clear()
        self._choices.clear()
