"""Takes an output's array apart into its pieces, so that no verdict depends on how they were packed.

The original's run tells the shapes on the way, and which piece each selected element comes from. A converted model
is unpacked in the same way, so it is judged on what its user gets, whatever it looks like inside.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.analysis.pieces import Piece, Pieces, is_packaging, is_selection
from autocast.base.precision import FLOAT
from autocast.ir.builder import NodeBuilder
from autocast.ir.dataflow import Along, origins, unlabelled, upstream
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.ir.weights import Array

_FILLED = 0  # the label of a constant that the graph fills in. It is also what Pad and Trilu give
_FIRST_OPSET_WITH_EXPAND = 8


class Unpacked(NamedTuple):
    """One piece on one feed."""

    piece: Piece | None  # None for the constants that the graph fills in
    values: Array
    own: Array | None = None  # marks the piece's elements, where a selection has mixed several pieces


class Unpacker:
    """Unpacks these values of a graph."""

    def __init__(self, graph: Graph, values: Iterable[str]) -> None:
        self._graph = graph
        self._describe = cache(Pieces(graph).describe)
        in_main_graph = [value for value in values if graph.scope_of[value] == 0]
        packed = upstream(graph, unlabelled(in_main_graph), partial(is_packaging, graph), Along.DATA)
        self._packaging = packed.nodes
        leaves = [value for value in graph.floats(packed.values) if graph.producers.get(value) not in packed.nodes]
        self._origins = {leaf: origins(graph, leaf, partial(is_selection, graph)) for leaf in leaves}
        self._shape_taps: dict[str, str] = {}
        self._label_taps: dict[str, str] = {}

    @property
    def taps(self) -> list[str]:
        """The outputs that ``expose`` added."""
        return [*self._shape_taps.values(), *self._label_taps.values()]

    def expose(self, editor: Editor) -> None:
        """Add outputs for the shapes and the labels that unpacking needs."""
        add = NodeBuilder(editor, "unpacking")
        for node in self._packaging:
            if node.op == "Concat" or (node.effect is Effect.VIEW and node.op != "Identity"):
                self._shape_taps |= {value: add("Shape", value) for value in node.data_inputs}
        for leaf, sources in self._origins.items():
            if len(sources) > 1 and self._graph.opset >= _FIRST_OPSET_WITH_EXPAND:
                self._label_taps[leaf] = self._add_labels(add, leaf)
        for tap in self._shape_taps.values():
            editor.add_output(tap, TensorProto.INT64)
        for tap in self._label_taps.values():
            editor.add_output(tap, FLOAT)

    def unpack(self, value: str, array: Array, tapped: Callable[[str], Array]) -> Iterator[Unpacked]:
        """The pieces of the value's array, in an order that is the same on every feed."""
        pending = [(value, array)]
        while pending:
            value, array = pending.pop()
            node = self._graph.producers.get(value)
            if node is not None and node in self._packaging:
                pending += reversed(list(zip(node.data_inputs, self._undo(node, array, tapped), strict=True)))
            elif value in self._label_taps:
                labels = tapped(self._label_taps[value])
                yield Unpacked(None, array, labels == _FILLED)
                for label, source in enumerate(self._origins[value], 1):
                    yield Unpacked(self._describe(source, value), array, labels == label)
            else:
                yield Unpacked(self._describe(value, value), array)

    def _undo(self, node: Node, array: Array, tapped: Callable[[str], Array]) -> Sequence[Array]:
        """The node's inputs, from its output."""
        if node.op == "Neg":
            return [-array]
        if node.op == "Transpose":
            order = node.attribute("perm")
            return [array.T if order is None else array.transpose(np.argsort(order))]
        if node.op == "Concat":
            axis = node.attribute("axis")
            lengths = [tapped(self._shape_taps[value])[axis] for value in node.data_inputs]
            return np.split(array, np.cumsum(lengths)[:-1], axis)
        shape_tap = self._shape_taps.get(node.inputs[0])
        return [array if shape_tap is None else array.reshape(tapped(shape_tap))]

    def _add_labels(self, add: NodeBuilder, leaf: str) -> str:
        """Repeat the selections that lead to the leaf, on tensors that hold the number of each piece."""
        graph = self._graph
        labels = {}
        for label, source in enumerate(self._origins[leaf], 1):
            number = label if graph.scalar(source) is None else _FILLED
            labels[source] = add("Expand", add.constant(number), add("Shape", source))
        selections = upstream(graph, unlabelled([leaf]), partial(is_selection, graph), Along.DATA).nodes
        for node in sorted(selections, key=lambda node: node.index):
            if node.op == "Neg" or node.effect is Effect.CAST:
                labels[node.outputs[0]] = labels[node.inputs[0]]
                continue
            inputs = [labels[name] if name in node.data_inputs else name for name in node.inputs]
            labels |= zip(node.outputs, add.repeat(node, inputs), strict=True)
        return add("Identity", labels[leaf])


def members(output: Any) -> list[Array]:
    """A tensor itself; the tensors of a sequence; the values of maps, as one table; nothing for an empty optional."""
    if output is None:
        return []
    if isinstance(output, dict):
        return [np.array(list(output.values()))]
    if not isinstance(output, list):
        return [np.asarray(output)]
    if output and isinstance(output[0], dict):
        return [np.array([list(row.values()) for row in output])]
    return [np.asarray(tensor) for tensor in output]
