"""Values that grow with a sequence's length, which calibration may have seen only short."""

from __future__ import annotations

from collections.abc import Mapping

from autocast.analysis.cost.work import reduced_axes
from autocast.analysis.numerics.magnitude import grows_with
from autocast.ir.dataflow import Along, Direction, float_inputs_of, outputs_of, solve, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import DIVISOR, Effect

LONG_SEQUENCE = 32_768
LARGE_IMAGE = 1 << 20  # pixels, or samples of audio
_RANGE_LIMIT = 1


def positions_needing_digits(graph: Graph) -> dict[Node, Node]:
    """The nodes that take positions or a length to a difference, a divisor or a Softmax, each with that consumer."""
    growing = growing_values(graph)
    consumers = [node for node in graph.nodes if _needs_digits(node, growing)]
    sinks = float_inputs_of(graph, consumers)
    before = upstream(graph, sinks, lambda node: any(value in growing for value in node.outputs), Along.FLOATS)
    return {node: node for node in consumers} | before.nodes


def most_positions(graph: Graph) -> int:
    """How many tokens or pixels a product may have to sum over. An image has two axes that may be free."""
    shapes = (graph.shape(name) or () for name in graph.floats(graph.inputs))
    is_free = (len(shape) >= 4 and sum(not isinstance(size, int) for size in shape[1:]) >= 2 for shape in shapes)
    return LARGE_IMAGE if any(is_free) else LONG_SEQUENCE


def sums_a_free_axis(graph: Graph, reduction: Node) -> bool:
    shape = graph.shape(reduction.inputs[0])
    if shape is None:
        return True
    axes = reduced_axes(graph, reduction)
    summed = shape if axes is None else [shape[axis] for axis in axes if -len(shape) <= axis < len(shape)]
    return not all(isinstance(size, int) for size in summed)


def averages_a_free_axis(graph: Graph, mean: Node) -> bool:
    if mean.op == "AveragePool":
        return False
    shape = graph.shape(mean.inputs[0])
    if mean.op == "GlobalAveragePool":
        return shape is None or not all(isinstance(size, int) for size in shape[2:])
    if shape is None and reduced_axes(graph, mean) == [-1]:
        return False  # inference has lost the shape, and this is what a norm over features looks like
    return sums_a_free_axis(graph, mean)


def growing_values(graph: Graph) -> dict[str, Node]:
    def transfer(node: Node, growing: Mapping[str, Node]) -> dict[str, Node]:
        for position, value in enumerate(node.inputs):
            if value in growing and grows_with(node, position):
                return dict.fromkeys(filter(None, node.outputs), growing[value])
        return {}

    counters = [node for node in graph.nodes if _counts(graph, node)]
    return solve(graph, Direction.FORWARD, outputs_of(counters), transfer)


def _counts(graph: Graph, node: Node) -> bool:
    """Whether the node gives a length, positions or running totals whose number is not known in advance."""
    if node.op == "Range":
        return not graph.is_foldable(node.inputs[_RANGE_LIMIT])
    adds_integers = node.effect is Effect.SUM and not graph.floats(node.inputs)
    return (adds_integers or node.effect in (Effect.CUMULATE, Effect.SHAPE)) and graph.static_shape(
        node.inputs[0]
    ) is None


def _needs_digits(node: Node, growing: Mapping[str, Node]) -> bool:
    if node.effect is Effect.DIVIDE:
        return node.inputs[DIVISOR] in growing
    if node.effect is Effect.SUBTRACT:
        return all(value in growing for value in node.inputs)
    return (node.effect is Effect.SOFTMAX or node.operator.power == -1) and node.inputs[0] in growing
