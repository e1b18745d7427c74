"""Tapes carry a value out of or into a subgraph, however often that runs.

A tape is a vector with an entry for each time that the value is computed: its rank, its sizes, then its elements.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from autocast.ir.builder import NodeBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.weights import Array, numpy_type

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
