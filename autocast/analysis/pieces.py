"""What an output is made of. The graph says so, and neither the output's shape nor its values.

An output is followed back through *packaging*, which only rearranges, joins, negates or casts, to its *pieces*.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from autocast.analysis.dependence import computed_values
from autocast.analysis.outputs import whole_numbers
from autocast.analysis.patterns.masks import may_hold_masks
from autocast.ir.dataflow import Along, Direction, origins, outputs_of, solve, unlabelled, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, EXACT, MOVING, SCALING, WEIGHT, Effect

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
        self._whole = whole_numbers(graph, {})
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
