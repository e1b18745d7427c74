"""Replays the original's decisions in a converted model.

A near tie may rightly fall the other way: a box on the threshold, two equal logits. So the converted
model goes on with the original's choice, and is judged on the floats that go into the choice, on the
outputs that follow from it, and on how often it would have chosen otherwise.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autocast.analysis.dependence import computed_values, size_setters
from autocast.base.precision import DOUBLE, FLOAT, FLOAT_TYPES, LOW_TYPES
from autocast.emulation.tapes import Tapes, can_tape, entries
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.weights import Array

_CHOICE_TAPE = DOUBLE  # it holds indices, flags and rounded floats exactly


@dataclass(frozen=True)
class Decision:
    node: Node  # of the original
    rank: int | None  # of its choice
    element_type: int  # of its choice. Another converter's may differ
    evidence: tuple[int, ...]  # the positions of the inputs that the model computed

    @property
    def is_taped(self) -> bool:
        """In a subgraph a decision may be made any number of times, so its values travel on tapes."""
        return self.node.scope != 0

    def choices(self, output: Array) -> list[Array]:
        return list(entries(output)) if self.is_taped else [output]

    def evidence_values(self, output: Array) -> Array:
        if not self.is_taped:
            return output
        return np.concatenate([np.zeros(0, output.dtype), *(entry.reshape(-1) for entry in entries(output))])


class Taps(NamedTuple):
    """The outputs of a model that show one decision."""

    choice: str
    evidence: tuple[str, ...]


class Replay(NamedTuple):
    decision: Decision
    given: str  # the input that takes the original's choice
    taps: Taps  # of the model's own choice


def find_decisions(graph: Graph) -> list[Decision]:
    """The decisions that depend on heavy operators."""
    candidates = [node for node in graph.nodes if _is_replayable(graph, node)]
    if not candidates:
        return []
    computed = computed_values(graph)
    sizes = size_setters(graph)
    found = []
    for node in candidates:
        floats = [position for position, value in enumerate(node.inputs) if graph.types.get(value) in FLOAT_TYPES]
        evidence = tuple(position for position in floats if node.inputs[position] in computed)
        if evidence and _may_be_a_near_tie(graph, node, sizes):
            found.append(Decision(node, _rank(graph, node), graph.types[node.outputs[-1]], evidence))
    return found


def tap(editor: Editor, decision: Decision, node: Node, choice: str) -> Taps:
    """Add outputs for a decision's choice and evidence. ``node`` makes the decision in the edited graph."""
    evidence = node.inputs_at(decision.evidence)
    if decision.is_taped:
        evidence_tapes = tuple(Tapes(editor, FLOAT).record(value, node.scope) for value in evidence)
        return Taps(Tapes(editor, _CHOICE_TAPE).record(choice, node.scope), evidence_tapes)

    choice_copy = editor.add("Identity", [choice], editor.name("choice"))
    editor.add_output(choice_copy, editor.graph.types[node.outputs[-1]])
    copies = tuple(editor.add("Cast", [value], editor.name("evidence"), to=FLOAT) for value in evidence)
    for copy in copies:
        editor.add_output(copy, FLOAT)
    return Taps(choice_copy, copies)


class Replaying(NamedTuple):
    graph: Graph
    replays: Sequence[Replay]


def add_replays(graph: Graph, decisions: Sequence[Decision]) -> Replaying:
    """The model with each choice as an input, and with its own choice and the evidence as outputs."""
    counterparts = {decision: counterpart(graph, decision) for decision in decisions}
    if not any(counterparts.values()):
        return Replaying(graph, [])
    editor = Editor(graph)
    replays = []
    for decision, node in counterparts.items():
        if node is None:
            continue
        choice = node.outputs[-1]
        own = editor.detach(choice, "own")
        if decision.is_taped:
            given = Tapes(editor, _CHOICE_TAPE).play(own, choice, graph.types[choice])
        else:
            given = editor.add_input(
                f"{choice}_given", FLOAT if decision.element_type in LOW_TYPES else decision.element_type
            )
            editor.add("Cast", [given], choice, to=graph.types[choice])
        replays.append(Replay(decision, given, tap(editor, decision, node, own)))
    return Replaying(editor.to_graph(), replays)


def counterpart(graph: Graph, decision: Decision) -> Node | None:
    """The node that makes the decision in another form of the model. Converters rename nodes or tensors."""
    original = decision.node
    for node in (graph.by_name.get(original.name), graph.producers.get(original.outputs[-1])):
        if node is None or node.op != original.op or not _is_replayable(graph, node):
            continue
        ranks = {_rank(graph, node), decision.rank} - {None}  # raising the opset may flatten a node's operands
        if len(ranks) <= 1 and (node.scope != 0) == decision.is_taped:
            return node
    return None


def _is_replayable(graph: Graph, node: Node) -> bool:
    if not graph.is_decision(node) or not graph.types.get(node.outputs[-1]):
        return False
    return node.scope == 0 or can_tape(graph, node)


def _rank(graph: Graph, node: Node) -> int | None:
    shape = graph.shape(node.outputs[-1])
    return None if shape is None else len(shape)


def _may_be_a_near_tie(graph: Graph, node: Node, sizes: Container[str]) -> bool:
    """A rounded length is never a near tie, and the choice between two nearly equal floats shows in the result."""
    if node.outputs[-1] in sizes and not node.operator.is_filter:
        return False
    uses = graph.uses(node.outputs[-1])
    return not uses or not all(_picks_a_piece(graph, node, consumer, position) for consumer, position in uses)


def _picks_a_piece(graph: Graph, comparison: Node, consumer: Node, position: int) -> bool:
    """Whether a Where picks between the compared tensor and a function of it, as a spelled-out activation does."""
    if consumer.op != "Where" or position != 0:
        return False
    pieces = consumer.data_inputs
    return not set(pieces).isdisjoint(comparison.inputs) and not any(map(graph.is_foldable, pieces))
