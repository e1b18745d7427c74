"""Replays the original's decisions in a converted model.

A near tie may rightly fall the other way: a box on the threshold, two equal logits. So the converted
model goes on with the original's choice, and is judged on the floats that go into the choice, on the
outputs that follow from it, and on how often it would have chosen otherwise.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import DOUBLE, FLOAT, FLOAT_TYPES, LOW_TYPES
from autocast.graph.dataflow import computed_values, size_setters
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.weights import Array, numpy_type

# Tapes carry a value out of or into a subgraph, however often that runs.
#
# A tape is a vector with an entry for each time that the value is computed: its rank, its sizes, then its elements.

_FIRST_OPSET = 11
_FIRST_OPSET_WITH_ALLOWZERO = 14
_INT64 = TensorProto.INT64


def can_tape(graph: Graph, node: Node) -> bool:
    """Whether the node's operands can go on a tape. A Scan needs entries of one length in each iteration."""
    owners = graph.owners_of(node.scope)
    if graph.opset < _FIRST_OPSET or not all(owner.op == "If" or graph.is_loop(owner) for owner in owners):
        return False
    has_fixed_length = not node.operator.is_filter
    return all(owner.op != "Scan" or (depth == 0 and has_fixed_length) for depth, owner in enumerate(owners))


def entries(tape: Array) -> Iterator[Array]:
    start = 0
    while start < len(tape):
        first_element = start + 1 + int(tape[start])
        shape = tape[start + 1 : first_element].astype(np.int64)
        start = first_element + int(shape.prod())
        yield tape[first_element:start].reshape(shape)


class Tapes:
    """Adds tapes of one element type to a model."""

    def __init__(self, editor: Editor, element_type: int) -> None:
        self._editor = editor
        self._type = element_type
        self._builder = NodeBuilder(editor, "tape")

    def record(self, value: str, scope: int) -> str:
        """Add an output of the model with the tape of a value that ``scope`` sees, and return its name."""
        add = self._builder.within(scope)
        shape = add("Shape", value)
        header = add("Concat", add("Shape", shape), shape, axis=0)
        elements = add.flatten(add("Cast", value, to=self._type))
        tape = add("Concat", add("Cast", header, to=self._type), elements, axis=0)
        for owner in self._editor.graph.owners_of(scope):
            tape = self._out_of(owner, tape)
        self._editor.add_output(tape, self._type, [None])
        return tape

    def play(self, own: str, target: str, target_type: int) -> str:
        """Add an input for a tape whose next entry becomes ``target`` each time that ``own`` is computed."""
        editor = self._editor
        scope = editor.scope_of[own]
        add = self._builder.within(scope)
        tape = editor.add_input(f"{target}_tape", self._type)
        owners = editor.graph.owners_of(scope)

        cursor = add.integers([0])
        cursors = {}  # for each owner: the cursor before it, and its subgraph that leads to the value
        inner_scopes = [scope, *(owner.scope for owner in owners)]
        for owner, inner in reversed(list(zip(owners, inner_scopes, strict=False))):
            inside = cursor if owner.op == "If" else editor.add_state_input(owner, cursor, _INT64, [1])
            cursors[owner] = (cursor, inner)
            cursor = inside

        rank = add("Shape", add("Shape", own))
        sizes_start = add("Add", cursor, add.integers([1]))
        elements_start = add("Add", sizes_start, rank)
        shape = add("Cast", add("Slice", tape, sizes_start, elements_start), to=_INT64)
        end = add("Add", elements_start, add.product(shape))
        elements = add("Slice", tape, elements_start, end)
        add("Cast", self._reshape(add, elements, shape), output=target, to=target_type)

        for owner in owners:
            before, inner = cursors[owner]
            end = self._cursor_after(owner, inner, before, end)
        return tape

    def _cursor_after(self, owner: Node, inner: int, before: str, advanced: str) -> str:
        if owner.op != "If":
            return self._editor.add_state_output(owner, advanced, _INT64, [1])
        for branch in owner.bodies:
            cursor = advanced if branch == inner else self._builder.within(branch)("Identity", before)
            self._editor.add_output(cursor, _INT64, [1])
        return self._editor.add_result(owner, "cursor")

    def _out_of(self, owner: Node, tape: str) -> str:
        editor = self._editor
        if owner.op == "Scan":
            return self._builder.within(owner.scope).flatten(editor.add_scan_output(owner, tape, self._type, [None]))
        empty = self._builder.constant([], numpy_type(self._type))
        if owner.op == "Loop":
            so_far = editor.add_state_input(owner, empty, self._type, [None])
            longer = self._builder.within(editor.scope_of[tape])("Concat", so_far, tape, axis=0)
            return editor.add_state_output(owner, longer, self._type, [None])
        for branch in owner.bodies:
            own = tape if branch == editor.scope_of[tape] else self._builder.within(branch)("Identity", empty)
            editor.add_output(own, self._type, [None])
        return editor.add_result(owner, "tape")

    def _reshape(self, add: NodeBuilder, elements: str, shape: str) -> str:
        """Before opset 14 Reshape reads a size of 0 as "as it is", so there an empty axis is written as -1."""
        if self._editor.graph.opset >= _FIRST_OPSET_WITH_ALLOWZERO:
            return add("Reshape", elements, shape, allowzero=1)
        is_empty = add("Equal", shape, add.integers(0))
        sizes = add("Where", is_empty, add.integers(-1), shape)
        return add("Reshape", elements, sizes)


# Replays the original's decisions in a converted model.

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
