"""Values that grow with a sequence's length, which calibration may have seen only short."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from autocast.analysis.cost.work import Work, reduced_axes
from autocast.analysis.dependence import learned_values
from autocast.analysis.patterns.attention import applies_attention_weights
from autocast.analysis.trunk import bare_products
from autocast.ir.dataflow import Along, Direction, float_inputs_of, once_per_graph, outputs_of, solve, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import DIVISOR, HEAVY, Effect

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


@once_per_graph
def long_sums(graph: Graph) -> Iterator[tuple[Node, int]]:
    """The sums and products over a free axis, each with the most terms that it is taken to have."""
    yield from (
        (node, LARGE_IMAGE) for node in graph.nodes if node.effect is Effect.SUM and sums_a_free_axis(graph, node)
    )
    # An image has two axes that may be free.
    shapes = (graph.shape(name) or () for name in graph.floats(graph.inputs))
    has_pixels = any(len(shape) >= 4 and sum(not isinstance(size, int) for size in shape[1:]) >= 2 for shape in shapes)
    bare, declared, learned = set(bare_products(graph)), Work(graph, {}), learned_values(graph)
    for node in graph.nodes:
        if node.effect not in HEAVY or any(map(graph.is_foldable, node.inputs[:2])) or declared.depth(node) is not None:
            continue
        # Attention between channels sums over positions, and so does a matrix of ones.
        is_between_channels = all(isinstance(side, int) for side in (graph.shape(node.outputs[0]) or (None,))[-2:])
        is_scores = node.op in ("MatMul", "Einsum") and not applies_attention_weights(graph, node)
        if node in bare or (is_scores and (is_between_channels or not learned.issuperset(node.inputs))):
            yield node, LARGE_IMAGE if has_pixels else LONG_SEQUENCE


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
            if value in growing and node.operator.grows_with(position) and not has_upper_limit(node):
                return dict.fromkeys(filter(None, node.outputs), growing[value])
        return {}

    counters = [node for node in graph.nodes if _counts(graph, node)] + [node for node, _ in long_sums(graph)]
    return solve(graph, Direction.FORWARD, outputs_of(counters), transfer)


def has_upper_limit(node: Node) -> bool:
    return node.op == "Min" or (node.op == "Clip" and bool(node.input(2) or node.attribute("max")))


def _counts(graph: Graph, node: Node) -> bool:
    """Whether the node gives a length, positions or running totals whose number is not known in advance."""
    if node.op == "Range":
        return not graph.is_foldable(node.inputs[_RANGE_LIMIT])
    return node.effect in (Effect.CUMULATE, Effect.SHAPE) and graph.static_shape(node.inputs[0]) is None


def _needs_digits(node: Node, growing: Mapping[str, Node]) -> bool:
    if node.effect is Effect.DIVIDE:
        return node.inputs[DIVISOR] in growing
    if node.effect is Effect.SUBTRACT:
        return all(value in growing for value in node.inputs)
    return (node.effect is Effect.SOFTMAX or node.operator.power == -1) and node.inputs[0] in growing
