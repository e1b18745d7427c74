"""Makes a converted model follow the original's decisions, so that a near tie does not fail a sound conversion.

A *decision* is a node that turns floats into a discrete result: ArgMax, TopK, a comparison, a rounding, NonZero or
NonMaxSuppression. When two logits are almost equal or a box lies on the threshold, any rounding may change that
result, and everything after it is then far off, or has another shape. So the converted model is rewired:

    logits -> ArgMax -> an extra output          the model's own choice, only to count how often it differs
    an extra input -> the ArgMax's consumers     the original's choice on the same feed

The model is then judged on the floats that go into the decision, on the outputs that follow from the original's
choice, and on the number of choices that would have differed. The extra outputs are called *taps*.

Inside an If, a Loop or a Scan a decision is made any number of times, so its values travel on a *tape*. That is one
vector, with an entry for each time: the rank, the sizes, and then the elements. [2, 1, 2, 7, 9] holds [[7, 9]].
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import DOUBLE, FLOAT, FLOAT_TYPES, LOW_TYPES
from autocast.calibration.probes import carry_out, out_of_branch
from autocast.graph.dataflow import computed_values, size_setters
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.weights import Array, numpy_type

_FIRST_OPSET_FOR_TAPES = 11
_FIRST_OPSET_WITH_ALLOWZERO = 14
_INT64 = TensorProto.INT64
_CHOICE_TAPE = DOUBLE  # the type of a tape of choices. It holds indices, flags and rounded floats exactly


@dataclass(frozen=True)
class Decision:
    """A node of the original that turns floats into a discrete result, its *choice*, which is its last output."""

    node: Node
    rank: int | None  # of the choice
    element_type: int  # of the choice. Another converter's model may use another
    operands: tuple[int, ...]  # the positions of the float inputs that the model computes, unlike a fixed threshold

    @property
    def is_taped(self) -> bool:
        return self.node.scope != 0

    def choices(self, output: Array) -> list[Array]:
        """Return the choice of each time that the node ran, from the output ``Taps.choice``."""
        return read_tape(output) if self.is_taped else [output]

    def operand_values(self, output: Array) -> Array:
        """Return an operand's values from its tap. Those of all iterations are joined into one vector."""
        if not self.is_taped:
            return output
        return np.concatenate([np.zeros(0, output.dtype), *(entry.reshape(-1) for entry in read_tape(output))])


class Taps(NamedTuple):
    """The names of the extra outputs that show one decision."""

    choice: str
    operands: tuple[str, ...]


class Replay(NamedTuple):
    """The extra input and outputs with which a converted model follows one decision."""

    decision: Decision
    given: str  # the input that takes the original's choice
    taps: Taps  # show the choice that the converted model would have made


def find_decisions(graph: Graph) -> list[Decision]:
    """Return the decisions to replay: those that depend on a MatMul or a Conv, where a near tie is possible."""
    candidates = [node for node in graph.nodes if _is_replayable(graph, node)]
    if not candidates:
        return []
    computed = computed_values(graph)
    sizes = size_setters(graph)
    found = []
    for node in candidates:
        floats = [position for position, value in enumerate(node.inputs) if graph.types.get(value) in FLOAT_TYPES]
        operands = tuple(position for position in floats if node.inputs[position] in computed)
        if operands and _may_be_a_near_tie(graph, node, sizes):
            found.append(Decision(node, _rank(graph, node), graph.types[node.outputs[-1]], operands))
    return found


def tap(editor: Editor, decision: Decision, node: Node, choice: str) -> Taps:
    """Add outputs for a decision's choice and operands. ``node`` makes the decision in the edited graph."""
    operands = node.inputs_at(decision.operands)
    if decision.is_taped:
        tapes = tuple(record_tape(editor, value, node.scope, FLOAT) for value in operands)
        return Taps(record_tape(editor, choice, node.scope, _CHOICE_TAPE), tapes)

    choice_copy = editor.add("Identity", [choice], editor.name("choice"))
    editor.add_output(choice_copy, editor.graph.types[node.outputs[-1]])
    copies = tuple(editor.add("Cast", [value], editor.name("operand"), to=FLOAT) for value in operands)
    for copy in copies:
        editor.add_output(copy, FLOAT)
    return Taps(choice_copy, copies)


class Replaying(NamedTuple):
    """A rewired model, and the decisions that it follows."""

    graph: Graph
    replays: Sequence[Replay]


def add_replays(graph: Graph, decisions: Sequence[Decision]) -> Replaying:
    """Return the model with the original's choices as inputs, and with taps on its own."""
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
            given = _play_tape(editor, own, choice)
        else:
            input_type = FLOAT if decision.element_type in LOW_TYPES else decision.element_type
            given = editor.add_input(f"{choice}_given", input_type)
            editor.add("Cast", [given], choice, to=graph.types[choice])
        replays.append(Replay(decision, given, tap(editor, decision, node, own)))
    return Replaying(editor.to_graph(), replays)


def counterpart(graph: Graph, decision: Decision) -> Node | None:
    """Find the node that makes the decision in another form of the model. A converter may rename it or its output."""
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
    """Return false for two kinds of decision that are not replayed.

    A rounding that sets a length must come out right. And at the switch of a piecewise function, either case gives
    nearly the same value, so the result can simply be compared.
    """
    if node.outputs[-1] in sizes and not node.operator.is_filter:
        return False
    uses = graph.uses(node.outputs[-1])
    return not uses or not all(_is_piecewise_function(graph, node, consumer, position) for consumer, position in uses)


def _is_piecewise_function(graph: Graph, comparison: Node, consumer: Node, position: int) -> bool:
    """Return whether a Where picks between the compared tensor and a function of it, as in Where(x > 0, x, f(x))."""
    if consumer.op != "Where" or position != 0:
        return False
    cases = consumer.data_inputs
    return not set(cases).isdisjoint(comparison.inputs) and not any(map(graph.is_foldable, cases))


# Tapes


def can_tape(graph: Graph, node: Node) -> bool:
    """Return whether the node's operands can go on a tape.

    A Scan's states and outputs must keep their shape, so there the node must be in the body itself, and no filter.
    """
    owners = graph.owners_of(node.scope)
    if graph.opset < _FIRST_OPSET_FOR_TAPES or not all(owner.op == "If" or graph.is_loop(owner) for owner in owners):
        return False
    has_fixed_length = not node.operator.is_filter
    return all(owner.op != "Scan" or (depth == 0 and has_fixed_length) for depth, owner in enumerate(owners))


def read_tape(tape: Array) -> list[Array]:
    """Return the tensors on a tape."""
    entries = []
    start = 0
    while start < len(tape):
        first_element = start + 1 + int(tape[start])
        shape = tape[start + 1 : first_element].astype(np.int64)
        start = first_element + int(shape.prod())
        entries.append(tape[first_element:start].reshape(shape))
    return entries


def record_tape(editor: Editor, value: str, scope: int, element_type: int) -> str:
    """Add an output of the model, and return its name: a tape that gets the value each time that ``scope`` runs."""
    add = NodeBuilder(editor, "tape").within(scope)
    shape = add("Shape", value)
    header = add("Concat", add("Shape", shape), shape, axis=0)
    elements = add.flatten(add("Cast", value, to=element_type))
    tape = add("Concat", add("Cast", header, to=element_type), elements, axis=0)
    for owner in editor.graph.owners_of(scope):
        if owner.op == "Scan":  # a Scan's state cannot grow, so the entries are stacked
            tape = add.within(owner.scope).flatten(editor.add_scan_output(owner, tape, element_type, [None]))
        else:
            tape = carry_out(add, owner, tape, "Concat", np.zeros(0, numpy_type(element_type)), length=None)
    editor.add_output(tape, element_type, [None])
    return tape


def _play_tape(editor: Editor, own: str, target: str) -> str:
    """Add an input for a tape, and return its name. Each time that ``own`` is computed, ``target`` is the next entry.

    A subgraph can read the input directly. Only the read position, the cursor, must be carried through the loops.
    """
    scope = editor.scope_of[own]
    add = NodeBuilder(editor, "tape").within(scope)
    tape = editor.add_input(f"{target}_tape", _CHOICE_TAPE)
    owners = editor.graph.owners_of(scope)

    # On the way in, the cursor becomes a state of each loop.
    cursor = add.integers([0])
    cursor_before = {}
    for owner in reversed(owners):
        cursor_before[owner] = cursor
        if owner.op != "If":
            cursor = editor.add_state_input(owner, cursor, _INT64, [1])

    sizes_start = add("Add", cursor, add.integers([1]))
    elements_start = add("Add", sizes_start, add("Shape", add("Shape", own)))
    shape = add("Cast", add("Slice", tape, sizes_start, elements_start), to=_INT64)
    cursor = add("Add", elements_start, add.product(shape))
    elements = add("Slice", tape, elements_start, cursor)
    if editor.graph.opset >= _FIRST_OPSET_WITH_ALLOWZERO:
        entry = add("Reshape", elements, shape, allowzero=1)
    else:  # an older Reshape reads a size of 0 as "keep the input's", so an empty axis is written as -1
        is_empty = add("Equal", shape, add.integers(0))
        entry = add("Reshape", elements, add("Where", is_empty, add.integers(-1), shape))
    add("Cast", entry, output=target, to=editor.graph.types[target])

    # On the way out, each loop takes the advanced cursor as its next state. An If's other branch leaves it as it was.
    for owner in owners:
        if owner.op == "If":
            cursor = out_of_branch(add, owner, cursor, cursor_before[owner], _INT64, length=1)
        else:
            cursor = editor.add_state_output(owner, cursor, _INT64, [1])
    return tape
