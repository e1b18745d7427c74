"""What an output is made of. The graph says so, and neither the output's shape nor its values.

An output is followed back through *packaging*, which only rearranges, joins, negates or casts, to its *pieces*.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import FLOAT
from autocast.graph.dataflow import Along, Direction, computed_values, origins, outputs_of, solve, unlabelled, upstream
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.masks import may_hold_masks
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, EXACT, MOVING, SCALING, WEIGHT, Effect
from autocast.graph.weights import Array
from autocast.rules.roles import whole_number_outputs

# What an output is made of. The graph says so, and neither the output's shape nor its values.

_INVERTIBLE = ("Transpose", "Concat", "Neg", "ai.onnx.ml.ZipMap")
_KEEPING_BOUNDS = EXACT | {Effect.CAST, Effect.MULTIPLY, Effect.SUBTRACT, Effect.AVERAGE}
_AFFINE = ADDING | SCALING | {Effect.CAST}
_KEEPING_SCORES = _AFFINE | {Effect.SELECT, Effect.CARRY, Effect.SATURATE}


@dataclass(frozen=True)
class Piece:
    """Axes are counted from the end."""

    value: str
    is_bounded: bool = False  # it comes from a Sigmoid, a Softmax or a Tanh
    is_probability: bool = False
    sums_to_one: bool = False
    is_whole: bool = False  # it holds indices, counts or rounded values
    may_hold_masks: bool = False
    field_axes: frozenset[int] = frozenset()  # along these each entry has weights of its own, and so its own scale
    class_axis: int | None = None  # along it lie scores to choose from


def is_packaging(graph: Graph, node: Node) -> bool:
    """Whether the node's inputs can be recovered from its output, but for rounding."""
    if node.effect is Effect.CAST:
        return graph.is_float(node.inputs[0]) and graph.is_float(node.outputs[0])
    return node.effect is Effect.VIEW or node.op in _INVERTIBLE


def is_selection(graph: Graph, node: Node) -> bool:
    """Whether each element of the node's output is one of its inputs', or a constant that the node fills in."""
    if node.op == "Where":  # between two tensors it is a formula with two cases, as in an activation
        return any(graph.scalar(value) is not None for value in node.data_inputs)
    return node.effect in MOVING or is_packaging(graph, node)


class Pieces:
    """Describes a graph's values as pieces."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._computed = computed_values(graph)
        self._whole = whole_number_outputs(graph, {})
        probable = [node for node in graph.nodes if node.operator.gives_probabilities]
        saturating = [node for node in graph.nodes if node.effect is Effect.SATURATE]
        self._probabilities = _bounded_by(graph, probable)
        self._bounded = _bounded_by(graph, probable + saturating)

    def describe(self, value: str, shown_as: str) -> Piece:
        """The piece ``value``, whose elements are seen in the layout of ``shown_as``."""
        graph = self._graph
        producer = graph.producers.get(value)
        has_own_layout = graph.scope_of[shown_as] == 0
        return Piece(
            value,
            is_bounded=value in self._bounded,
            is_probability=value in self._probabilities,
            sums_to_one=value == shown_as and producer is not None and producer.op == "Softmax",
            is_whole=value in self._whole,
            may_hold_masks=may_hold_masks(graph, value, self._computed),
            field_axes=self._field_axes(shown_as) if has_own_layout else frozenset(),
            class_axis=self._class_axis(shown_as) if has_own_layout else None,
        )

    def _field_axes(self, value: str) -> frozenset[int]:
        """The features of a last layer, and the axes along which a constant scales or shifts its result."""
        graph = self._graph
        axes = set()
        for source in upstream(graph, unlabelled([value]), partial(self._is_unary, _AFFINE), Along.DATA).values:
            node = graph.producers.get(source)
            if graph.is_foldable(source):
                shape = graph.shape(source) or ()
                axes |= {axis for axis in range(-len(shape), 0) if shape[axis] != 1}
            elif node is not None and node.effect is Effect.LINEAR and graph.is_foldable(node.inputs[WEIGHT]):
                axes.add(self._feature_axis(node))
        return frozenset(axes)

    def _class_axis(self, value: str) -> int | None:
        """The axis of a Softmax, or the features of a last layer that has no positions, as a waveform has."""
        graph = self._graph
        for source in origins(graph, value, partial(self._is_unary, _KEEPING_SCORES)):
            node = graph.producers.get(source)
            if node is None or source not in self._computed:
                continue
            shape = graph.shape(source) or ()
            if node.effect is Effect.SOFTMAX:
                axis: int = node.attribute("axis", -1)
                return -1 if axis >= 0 and not shape else _from_the_end(axis, len(shape))
            if node.op.endswith(("MatMul", "Gemm", "MatMulNBits")):
                return -1
            if len(shape) > 2 and all(size == 1 for size in shape[2:]):  # pooled channels
                return _from_the_end(1, len(shape))
        return None

    def _is_unary(self, effects: Container[Effect], node: Node) -> bool:
        """Whether the node has one of these effects, and only one of its operands comes from the network."""
        computed = [value for value in node.data_inputs if value in self._computed]
        return node.effect in effects and (len(computed) == 1 or node.effect is Effect.CARRY)

    def _feature_axis(self, product: Node) -> int:
        kernel_rank = len(self._graph.shape(product.inputs[WEIGHT]) or ())
        return _from_the_end(1, kernel_rank) if product.op.startswith("Conv") else -1


def _from_the_end(axis: int, rank: int) -> int:
    return axis if axis < 0 else axis - rank


def _bounded_by(graph: Graph, sources: Iterable[Node]) -> Container[str]:
    """The results of these nodes, and what is selected, multiplied or averaged from such results alone."""

    def is_within_one(value: str) -> bool:
        number = graph.scalar(value)
        return number is not None and abs(number) <= 1

    def transfer(node: Node, bounded: Mapping[str, Node]) -> dict[str, Node]:
        if node.effect not in _KEEPING_BOUNDS and node.op != "TopK":
            return {}
        is_bounded = all(value in bounded or is_within_one(value) for value in graph.floats(node.data_inputs))
        return dict.fromkeys(graph.floats(node.outputs), node) if is_bounded else {}

    return solve(graph, Direction.FORWARD, outputs_of(sources), transfer)


# Takes an output's array apart into its pieces, so that no verdict depends on how they were packed.
#
# The original's run tells the shapes on the way, and which piece each selected element comes from. A converted model is
# unpacked in the same way, so it is judged on what its user gets, whatever it looks like inside.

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
