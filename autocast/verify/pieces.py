"""Splits an output into the tensors that the graph packed into it, so that each is judged on its own scale.

A detector may give ``Concat(boxes, scores)``, with boxes up to 640 and scores up to 1. The relative error of that
output sees only the boxes. And a verdict should not change when an exporter transposes or joins its outputs. So each
output is followed backwards through the original graph, past two kinds of node:

- *Packaging* can be undone: reshapes, Transpose, Concat, Neg, and Casts between floats.
- *Selections* cannot, but each element of their result is an element of an input: Gather, Split, Pad, or a Where that
  fills in a constant.

The tensors at which this walk ends are the output's *pieces*. The graph alone says what kind each is (``Piece``).

The pieces are recovered from the output's array, with NumPy. For that the original gets extra outputs, called *taps*.
They give the shapes before each reshape and Concat. They also give the piece that each selected element comes from,
by repeating the selections on tensors of labels. The converted model needs no taps, so it may come from any converter
and have any inner names, and the error of its last Cast is judged too.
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

# Packaging, besides the reshapes and Casts.
_INVERTIBLE = ("Transpose", "Concat", "Neg", "ai.onnx.ml.ZipMap")
# Operators whose result lies in [-1, 1] if their inputs do. A Subtract is included for the sake of 1 - p.
_KEEPING_BOUNDS = EXACT | {Effect.CAST, Effect.MULTIPLY, Effect.SUBTRACT, Effect.AVERAGE}
_AFFINE = ADDING | SCALING | {Effect.CAST}
# Operators after which the scores of classes are still scores of those classes.
# A Sigmoid or a Tanh gives independent values, such as a box's coordinates, among which no class wins.
_KEEPING_SCORES = _AFFINE | {Effect.SELECT, Effect.CARRY}


@dataclass(frozen=True)
class Piece:
    """One tensor that the graph packs into an output, and what the graph says about it. Axes count from the end."""

    value: str  # its name in the original graph
    is_bounded: bool  # it comes from a Sigmoid, a Softmax or a Tanh
    is_probability: bool  # it comes from a Sigmoid or a Softmax
    sums_to_one: bool  # it is the whole result of a Softmax
    is_whole: bool  # it holds indices, counts or rounded values
    may_hold_masks: bool  # very negative values in it are attention masks, and no signal
    field_axes: frozenset[int]  # along these each entry, a *field*, has weights of its own, and so its own scale
    class_axis: int | None  # the axis of the class scores, for the top-1 agreement


def _is_packaging(graph: Graph, node: Node) -> bool:
    """Return whether the node's inputs can be recovered from its output, apart from rounding."""
    if node.effect is Effect.CAST:
        return graph.is_float(node.inputs[0]) and graph.is_float(node.outputs[0])
    return node.effect is Effect.VIEW or node.op in _INVERTIBLE


def _is_selection(graph: Graph, node: Node) -> bool:
    """Return whether each element of the node's output is an element of an input, or a constant that it fills in."""
    if node.op == "Where":  # without a scalar to fill in, it is a formula with two cases, as in an activation
        return any(graph.scalar(value) is not None for value in node.data_inputs)
    return node.effect in MOVING or _is_packaging(graph, node)


class _PieceAnalysis:
    """Works out from the graph what kind of piece a tensor is."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._computed = computed_values(graph)
        self._whole = whole_number_outputs(graph, {})
        giving_probabilities = [node for node in graph.nodes if node.operator.gives_probabilities]
        saturating = [node for node in graph.nodes if node.effect is Effect.SATURATE]
        self._probabilities = _bounded_by(graph, giving_probabilities)
        self._bounded = _bounded_by(graph, giving_probabilities + saturating)

    def describe(self, value: str, laid_out_as: str) -> Piece:
        """Describe the piece ``value``. Its axes are those of ``laid_out_as``, the tensor that it is selected into."""
        graph = self._graph
        producer = graph.producers.get(value)
        is_in_main_graph = graph.scope_of[laid_out_as] == 0
        return Piece(
            value,
            is_bounded=value in self._bounded,
            is_probability=value in self._probabilities,
            sums_to_one=value == laid_out_as and producer is not None and producer.op == "Softmax",
            is_whole=value in self._whole,
            may_hold_masks=may_hold_masks(graph, value, self._computed),
            field_axes=self._field_axes(laid_out_as) if is_in_main_graph else frozenset(),
            class_axis=self._class_axis(laid_out_as) if is_in_main_graph else None,
        )

    def _field_axes(self, value: str) -> frozenset[int]:
        """Return the last layer's feature axis, and the axes along which a constant scales or shifts its result."""
        graph = self._graph
        axes = set()
        is_affine = partial(self._has_one_computed_input, _AFFINE)
        for source in upstream(graph, unlabelled([value]), is_affine, Along.DATA).values:
            node = graph.producers.get(source)
            if graph.is_foldable(source):
                shape = graph.shape(source) or ()
                axes |= {axis for axis in range(-len(shape), 0) if shape[axis] != 1}
            elif node is not None and node.effect is Effect.LINEAR and graph.is_foldable(node.inputs[WEIGHT]):
                kernel_rank = len(graph.shape(node.inputs[WEIGHT]) or ())
                axes.add(_from_the_end(1, kernel_rank) if node.op.startswith("Conv") else -1)
        return frozenset(axes)

    def _class_axis(self, value: str) -> int | None:
        """Return the axis of a Softmax, the features of a last MatMul, or the channels after a global pooling.

        The channels of a convolution that still has positions, as a waveform does, are not taken for classes.
        """
        graph = self._graph
        for source in origins(graph, value, partial(self._has_one_computed_input, _KEEPING_SCORES)):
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

    def _has_one_computed_input(self, effects: Container[Effect], node: Node) -> bool:
        """Return whether the node has one of these effects, and only one of its operands comes from the network."""
        computed = [value for value in node.data_inputs if value in self._computed]
        return node.effect in effects and (len(computed) == 1 or node.effect is Effect.CARRY)


def _from_the_end(axis: int, rank: int) -> int:
    return axis if axis < 0 else axis - rank


def _bounded_by(graph: Graph, sources: Iterable[Node]) -> Container[str]:
    """Return the results of these nodes, and all that is selected, multiplied or averaged from such results alone."""

    def is_within_one(value: str) -> bool:
        number = graph.scalar(value)
        return number is not None and abs(number) <= 1

    def transfer(node: Node, bounded: Mapping[str, Node]) -> dict[str, Node]:
        if node.effect not in _KEEPING_BOUNDS and node.op != "TopK":
            return {}
        is_bounded = all(value in bounded or is_within_one(value) for value in graph.fp32_among(node.data_inputs))
        return dict.fromkeys(graph.fp32_among(node.outputs), node) if is_bounded else {}

    return solve(graph, Direction.FORWARD, outputs_of(sources), transfer)


# Splitting an output's array into its pieces

# The label of fill values. It is 0 because Pad and Trilu fill in zeros when they are repeated on the labels.
_FILL_LABEL = 0
_FIRST_OPSET_WITH_EXPAND = 8


class Unpacked(NamedTuple):
    """The values of one piece on one feed."""

    piece: Piece | None  # None for the fill values: constants that a Where or a Pad puts in
    values: Array
    selected: Array | None = None  # marks the piece's elements, if `values` mixes several pieces


class Unpacker:
    """Splits the arrays of these ``values`` into pieces. The original must have run with the taps of ``expose``."""

    def __init__(self, graph: Graph, values: Iterable[str]) -> None:
        self._graph = graph
        self._describe = cache(_PieceAnalysis(graph).describe)
        in_main_graph = [value for value in values if graph.scope_of[value] == 0]
        packed = upstream(graph, unlabelled(in_main_graph), partial(_is_packaging, graph), Along.DATA)
        self._packaging = packed.nodes
        # For each tensor that goes into the packaging, the pieces that its elements are selected from.
        contents = [
            value for value in graph.fp32_among(packed.values) if graph.producers.get(value) not in packed.nodes
        ]
        self._origins = {value: origins(graph, value, partial(_is_selection, graph)) for value in contents}
        self._shape_taps: dict[str, str] = {}  # by value, the output that gives its shape
        self._label_taps: dict[str, str] = {}  # by value, the output that gives each element's piece

    @property
    def taps(self) -> list[str]:
        """The names of the outputs that ``expose`` added."""
        return [*self._shape_taps.values(), *self._label_taps.values()]

    def expose(self, editor: Editor) -> None:
        """Add outputs to the original for the shapes and the labels that unpacking needs."""
        add = NodeBuilder(editor, "unpacking")
        for node in self._packaging:
            if node.op == "Concat" or (node.effect is Effect.VIEW and node.op != "Identity"):
                self._shape_taps |= {value: add("Shape", value) for value in node.data_inputs}
        for value, sources in self._origins.items():
            if len(sources) > 1 and self._graph.opset >= _FIRST_OPSET_WITH_EXPAND:
                self._label_taps[value] = self._add_labels(add, value)
        for tap in self._shape_taps.values():
            editor.add_output(tap, TensorProto.INT64)
        for tap in self._label_taps.values():
            editor.add_output(tap, FLOAT)

    def unpack(self, value: str, array: Array, read_tap: Callable[[str], Array]) -> Iterator[Unpacked]:
        """Yield the pieces of either model's array for ``value``, in an order that is the same on every feed.

        ``read_tap`` gives the array of a tap, from the original's run on the same feed.
        """
        pending = [(value, array)]
        while pending:
            value, array = pending.pop()
            node = self._graph.producers.get(value)
            if node is not None and node in self._packaging:
                pending += reversed(list(zip(node.data_inputs, self._undo(node, array, read_tap), strict=True)))
            elif value in self._label_taps:
                labels = read_tap(self._label_taps[value])
                yield Unpacked(None, array, labels == _FILL_LABEL)
                for label, source in enumerate(self._origins[value], 1):
                    yield Unpacked(self._describe(source, value), array, labels == label)
            else:
                yield Unpacked(self._describe(value, value), array)

    def _undo(self, node: Node, array: Array, read_tap: Callable[[str], Array]) -> Sequence[Array]:
        """Return the inputs of a packaging node, given its output."""
        if node.op == "Neg":
            return [-array]
        if node.op == "Transpose":
            order = node.attribute("perm")
            return [array.T if order is None else array.transpose(np.argsort(order))]
        if node.op == "Concat":
            axis = node.attribute("axis")
            lengths = [read_tap(self._shape_taps[value])[axis] for value in node.data_inputs]
            return np.split(array, np.cumsum(lengths)[:-1], axis)
        shape_tap = self._shape_taps.get(node.inputs[0])
        return [array if shape_tap is None else array.reshape(read_tap(shape_tap))]

    def _add_labels(self, add: NodeBuilder, mixed: str) -> str:
        """Add a tensor like ``mixed`` in which each element is the number of the piece that it comes from.

        Each piece is replaced by a tensor full of its number, and the selections are repeated on those.
        """
        graph = self._graph
        labels = {}
        for label, source in enumerate(self._origins[mixed], 1):
            number = label if graph.scalar(source) is None else _FILL_LABEL
            labels[source] = add("Expand", add.constant(number), add("Shape", source))
        selections = upstream(graph, unlabelled([mixed]), partial(_is_selection, graph), Along.DATA).nodes
        for node in sorted(selections, key=lambda node: node.index):
            if node.op == "Neg" or node.effect is Effect.CAST:
                labels[node.outputs[0]] = labels[node.inputs[0]]
                continue
            inputs = [labels[name] if name in node.data_inputs else name for name in node.inputs]
            labels |= zip(node.outputs, add.repeat(node, inputs), strict=True)
        return add("Identity", labels[mixed])


def members(output: Any) -> list[Array]:
    """Return an output of any ONNX type as a list of arrays.

    A tensor gives itself, a sequence its tensors, and an empty optional nothing. A map, or a sequence of maps as ZipMap
    makes, gives one table of its values.
    """
    if output is None:
        return []
    if isinstance(output, dict):
        return [np.array(list(output.values()))]
    if not isinstance(output, list):
        return [np.asarray(output)]
    if output and isinstance(output[0], dict):
        return [np.array([list(row.values()) for row in output])]
    return [np.asarray(tensor) for tensor in output]
