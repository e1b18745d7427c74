"""The groups of nodes that runtimes fuse into one kernel, unless a Cast stands among them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from autocast.analysis.dataflow import Along, Direction, downstream, outputs_of, solve, unlabelled, upstream
from autocast.analysis.memo import once_per_graph
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, COPYING, DIVISOR, NUMERATOR, SCALING, Effect

_IN_AN_ACTIVATION = frozenset({Effect.ADD, Effect.MULTIPLY, Effect.DIVIDE, Effect.POWER, Effect.SATURATE})
_IN_ATTENTION = COPYING | ADDING | SCALING | {Effect.BOUND, Effect.SATURATE}


def quantized_operators(graph: Graph) -> Iterator[list[Node]]:
    """An operator with its DequantizeLinears, bias, activation and QuantizeLinear, as overlapping groups."""

    def reshapes(node: Node) -> bool:
        return node.op in ("Transpose", "Reshape") or graph.is_copy(node)

    for node in graph.nodes:
        if node.effect is Effect.DEQUANTIZE:
            values = downstream(graph, outputs_of([node]), reshapes, Along.DATA).values
            consumers = [consumer for value in values for consumer in graph.consumers(value)]
            yield [node, *(consumer for consumer in consumers if not consumer.is_boundary)]
        elif node.effect is Effect.QUANTIZE:
            yield [node, *_quantized_producers(graph, node)]


def _quantized_producers(graph: Graph, quantize: Node) -> list[Node]:
    """The activation, the operator before it, and for a bias the product before that."""
    data = unlabelled(quantize.inputs[:1])
    activations = upstream(graph, data, lambda node: node.op in ("Relu", "Clip") or graph.is_copy(node), Along.FLOATS)
    computed = [value for value in activations.values if not graph.is_foldable(value) or value in data]
    producers = [graph.producers[value] for value in computed if value in graph.producers]
    nodes = [node for node in producers if not node.is_boundary]
    addends = [graph.real_producer(value) for node in nodes if node.effect is Effect.ADD for value in node.inputs]
    return nodes + [node for node in addends if node is not None and node.effect is Effect.LINEAR]


class _Function(NamedTuple):
    """A value that is an elementwise function of one tensor, with only scalars beside it."""

    argument: str
    is_gate: bool  # it has passed through a saturating function, and has not yet multiplied the argument


@once_per_graph
def gated_activations(graph: Graph) -> Iterator[list[Node]]:
    """x times a saturating function of x: the GELUs, and SiLU."""
    functions = _elementwise_functions(graph)
    for product in graph.nodes:
        if product.effect is not Effect.MULTIPLY or product.outputs[0] not in functions:
            continue
        factors = [_function_of(graph, value, functions) for value in product.inputs if graph.scalar(value) is None]
        if {factor.is_gate for factor in factors} == {True, False}:
            halving = [node for node in graph.real_consumers(product.outputs[0]) if _halves(graph, node)]
            yield _formula_of(graph, product, functions) + halving


def _function_of(graph: Graph, value: str, functions: Mapping[str, _Function]) -> _Function:
    value = graph.skip_copies(value)
    return functions.get(value, _Function(value, False))


def _elementwise_functions(graph: Graph) -> dict[str, _Function]:
    def transfer(node: Node, functions: Mapping[str, _Function]) -> dict[str, _Function]:
        if node.effect not in _IN_AN_ACTIVATION:
            return {}
        operands = [_function_of(graph, value, functions) for value in node.inputs if graph.scalar(value) is None]
        if len({operand.argument for operand in operands}) != 1:
            return {}
        is_gate = node.effect is Effect.SATURATE or all(operand.is_gate for operand in operands)
        return {node.outputs[0]: _Function(operands[0].argument, is_gate)}

    if not any(node.effect is Effect.SATURATE for node in graph.nodes):
        return {}
    starts = [node for node in graph.nodes if node.effect in _IN_AN_ACTIVATION]
    return solve(graph, Direction.FORWARD, {}, transfer, starts=starts)


def _formula_of(graph: Graph, product: Node, functions: Mapping[str, _Function]) -> list[Node]:
    """The nodes from the point where the product's two factors part, up to the product.

    It steps back from the product, latest node first, until just one value is still open. Every value on the way
    is a function of the same argument, so at the latest that argument is the one.
    """
    open_values = {product.outputs[0]}
    formula: list[Node] = []
    while not formula or len(open_values) > 1:
        latest = max((value for value in open_values if value in functions), key=lambda v: graph.producers[v].index)
        node = graph.producers[latest]
        formula.append(node)
        open_values.remove(latest)
        open_values.update(graph.skip_copies(value) for value in node.inputs if graph.scalar(value) is None)
    return formula


def _halves(graph: Graph, node: Node) -> bool:
    return node.effect is Effect.MULTIPLY and 0.5 in map(graph.scalar, node.inputs)


class NormBorder(NamedTuple):
    producer: Node | None  # of the norm's input, if that must have the type of the gain
    nodes: list[Node]  # the centring before the variance, and the gain and bias after it


@once_per_graph
def norm_borders(graph: Graph) -> Iterator[NormBorder]:
    """For each ``(x - mean(x)) / sqrt(...) * gain + bias``: the nodes on either side of its variance.

    ONNX Runtime fuses the whole norm, with any Cast at its input or around its variance, but only if the input
    and the gain have one type.
    """
    for division in graph.nodes:
        if division.effect is not Effect.DIVIDE or not _origin(graph, division.inputs[DIVISOR], "Sqrt"):
            continue
        centring = _centring(graph, division)
        parameters = _gain_and_bias(graph, division)
        producer = graph.real_producer(centring[0].inputs[0]) if centring and parameters else None
        yield NormBorder(producer, centring + parameters)


@once_per_graph
def attention_blocks(graph: Graph) -> Iterator[list[Node]]:
    """For each ``Softmax(q @ k ...) @ v``: the nodes from the first product to the second, in order."""

    def is_between(node: Node) -> bool:
        return node.effect in _IN_ATTENTION and graph.is_float(node.outputs[0])

    products = [node for node in graph.nodes if node.op in ("MatMul", "Einsum")]
    products = [node for node in products if not any(map(graph.is_foldable, node.inputs))]
    scores = downstream(graph, outputs_of(products), is_between, Along.DATA)
    for softmax in graph.nodes:
        if softmax.op != "Softmax" or softmax.inputs[0] not in scores.values:
            continue
        before = upstream(graph, unlabelled(softmax.inputs), scores.nodes.__contains__, Along.DATA).nodes
        after = downstream(graph, outputs_of([softmax]), is_between, Along.DATA)
        mixes = [node for value in after.values for node in graph.consumers(value) if node.op in ("MatMul", "Einsum")]
        if mixes:
            nodes = {scores.values[softmax.inputs[0]], *before, softmax, *after.nodes, mixes[0]}
            yield sorted(nodes, key=lambda node: node.index)


def with_projections(graph: Graph, block: Sequence[Node]) -> list[Node]:
    """An attention block, with the products that only reshaping separates from it.

    A Cast between them would have no light kernel to join, and so would be a kernel of its own.
    """

    def reshapes(node: Node) -> bool:
        return node.effect is Effect.VIEW or node.op == "Transpose"

    first, last = block[0], block[-1]
    before = upstream(graph, unlabelled([*first.inputs, *last.inputs]), reshapes, Along.DATA)
    after = downstream(graph, unlabelled(last.outputs), reshapes, Along.DATA)
    neighbours = [graph.producers.get(value) for value in before.values]
    neighbours += [node for value in after.values for node in graph.consumers(value)]
    products = [node for node in neighbours if node is not None and node.effect is Effect.LINEAR]
    return [*block, *before.nodes, *after.nodes, *products]


def _origin(graph: Graph, value: str, op: str) -> Node | None:
    """The producer, seen through Casts as ONNX Runtime's fusions do, if it has this operator."""
    node = graph.real_producer(value)
    if node is not None and node.effect is Effect.CAST and graph.is_float(node.inputs[0]):
        node = graph.real_producer(node.inputs[0])
    return node if node is not None and node.op == op else None


def _centring(graph: Graph, division: Node) -> list[Node]:
    subtraction = _origin(graph, division.inputs[NUMERATOR], "Sub")
    mean = None if subtraction is None else _origin(graph, subtraction.inputs[1], "ReduceMean")
    if mean is None:
        return []
    subtractions = [node for node in graph.real_consumers(mean.outputs[0]) if node.effect is Effect.SUBTRACT]
    return [mean, *subtractions]


def _gain_and_bias(graph: Graph, division: Node) -> list[Node]:
    quotient = division.outputs[0]
    casts = [node.outputs[0] for node in graph.real_consumers(quotient) if node.effect is Effect.CAST]
    nodes = []
    for value in (quotient, *filter(graph.is_float, casts)):
        for gain in _parameter_consumers(graph, value, Effect.MULTIPLY):
            nodes += [gain, *_parameter_consumers(graph, gain.outputs[0], Effect.ADD)]
    return nodes


def _parameter_consumers(graph: Graph, value: str, effect: Effect) -> list[Node]:
    """The consumers with this effect whose other operand is a constant, or a vector as a gain is."""

    def is_parameter(operand: str) -> bool:
        is_vector = len(graph.shape(operand) or ()) == 1
        return graph.skip_copies(operand) != value and (graph.is_foldable(operand) or is_vector)

    consumers = [node for node in graph.real_consumers(value) if node.effect is effect]
    return [node for node in consumers if any(map(is_parameter, node.inputs))]
