"""What rounding a quantization scale to 16 bits does to the tensor that it scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import Format
from autocast.graph.dataflow import (
    Along,
    Direction,
    destinations,
    downstream,
    once_per_graph,
    origins,
    outputs_of,
    solve,
    unlabelled,
    upstream,
)
from autocast.graph.graph import Graph
from autocast.graph.node import Node, Use
from autocast.graph.operators import ADDING, COPYING, NUMERATOR, PASSING, QUANTIZING, SCALE, SCALING, ZERO_POINT, Effect
from autocast.graph.weights import Array, KeepPositive, Retype
from autocast.graph.work import reduced_axes

# Spelled-out activations, which a runtime fuses into one kernel unless a Cast stands among their nodes.

_IN_AN_ACTIVATION = frozenset({Effect.ADD, Effect.MULTIPLY, Effect.DIVIDE, Effect.POWER, Effect.SATURATE})


_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
}
_POINTS = np.linspace(-6, 6, 25)
_GELUS = {  # by the attribute `approximate` of ONNX's operator
    "none": _POINTS * (1 + _ARITHMETIC["Erf"](_POINTS / math.sqrt(2))) / 2,
    "tanh": _POINTS * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))) / 2,
}
_SAME_FUNCTION = 5e-5  # a tenth of how far those two lie apart


class Gelu(NamedTuple):
    argument: str
    approximate: str
    nodes: list[Node]  # in order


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


@once_per_graph
def spelled_out_gelus(graph: Graph) -> Iterator[Gelu]:
    """The activations that give a GELU's numbers, however they are spelled."""
    for formula in gated_activations(graph):
        nodes = sorted(formula, key=lambda node: node.index)
        if any(node.op not in _ARITHMETIC for node in nodes):
            continue
        argument = next(graph.skip_copies(value) for value in nodes[0].inputs if graph.scalar(value) is None)
        values = {argument: _POINTS}
        for count, node in enumerate(nodes, 1):
            operands = [values.get(graph.skip_copies(name), graph.single_number(name)) for name in node.inputs]
            if any(operand is None for operand in operands):
                break
            with np.errstate(all="ignore"):
                result = values[node.outputs[0]] = _ARITHMETIC[node.op](*operands)
            for approximate, expected in _GELUS.items():
                if np.abs(result - expected).max() < _SAME_FUNCTION:
                    yield Gelu(argument, approximate, nodes[:count])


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


# Attention: the scores that go into a Softmax, the weights that come out of it, and the block around both.

_IN_ATTENTION = COPYING | ADDING | SCALING | {Effect.BOUND, Effect.SATURATE}
_IN_A_SPELLED_OUT_SOFTMAX = _IN_ATTENTION | {Effect.CARRY, Effect.EXP}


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


class AroundSoftmaxes(NamedTuple):
    scores: Container[str]
    weights: Container[str]


def around_softmaxes(graph: Graph) -> AroundSoftmaxes:
    """The values that only light arithmetic separates from a Softmax, or from the Exp of a spelled-out one."""

    def passes(node: Node) -> bool:
        return node.effect in _IN_A_SPELLED_OUT_SOFTMAX

    softmaxes = [node for node in graph.nodes if node.effect in (Effect.SOFTMAX, Effect.EXP)]
    scores = upstream(graph, unlabelled(node.inputs[0] for node in softmaxes), passes, Along.DATA)
    weights = downstream(graph, outputs_of(softmaxes), passes, Along.DATA)
    return AroundSoftmaxes(scores.values, weights.values)


def applies_attention_weights(graph: Graph, node: Node) -> bool:
    """Whether the node is a MatMul that sums values with the unchanged results of a Softmax."""
    if node.op != "MatMul":
        return False
    sources = origins(graph, node.inputs[0], lambda node: node.effect in COPYING or node.op == "Dropout")
    return any(value in graph.producers and graph.producers[value].op == "Softmax" for value in sources)


# Spelled-out norms: ``(x - mean(x)) / sqrt(mean(square(...)) + epsilon) * gain + bias``.
#
# The centring, the gain and the bias may be missing. ONNX Runtime fuses a norm even across Casts, so the recogniser
# looks through them too.


@dataclass(frozen=True)
class Norm:
    inputs: list[str]  # what its first nodes read: all are x, but for Casts
    axis: int  # the first of the trailing axes that it covers, from the end
    epsilon: float
    is_centred: bool
    core: list[Node]  # up to the node that divides, which is the last
    gain: Use | None
    bias: Use | None

    @property
    def parameters(self) -> list[str]:
        return [use.consumer.inputs[use.position] for use in (self.gain, self.bias) if use is not None]

    @property
    def nodes(self) -> list[Node]:
        return self.core + [use.consumer for use in (self.gain, self.bias) if use is not None]

    @property
    def is_fused_by_onnx_runtime(self) -> bool:
        """Whether it is spelled as that optimiser expects."""
        ops = {node.op for node in self.core}
        divides = self.core[-1].op == "Div" or (not self.is_centred and "Div" in ops)
        return {"Pow", "Sqrt"} <= ops and divides and self.gain is not None


@once_per_graph
def spelled_out_norms(graph: Graph) -> Iterator[Norm]:
    for node in graph.nodes:
        if node.effect is Effect.POWER and graph.power(node) in (0.5, -0.5):
            norm = _norm_around(graph, node)
            if norm is not None:
                yield norm


def before_casts(graph: Graph, value: str) -> str:
    """The value of which this one is a copy, in the same float type or in another."""
    return origins(graph, value, partial(_keeps_floats, graph))[0] if value else value


def _norm_around(graph: Graph, root: Node) -> Norm | None:
    guard = _producer(graph, root.inputs[0], "Add")
    if guard is None:
        return None
    operand, epsilon = sorted(guard.inputs, key=graph.is_foldable)
    variance = _producer(graph, operand, "ReduceMean")
    number = graph.single_number(epsilon)
    if variance is None or number is None:
        return None
    axis = _first_trailing_axis(graph, variance)
    square = graph.producers.get(before_casts(graph, variance.inputs[0]))
    dividing = _division_by(graph, root)
    if axis is None or square is None or graph.power(square) != 2 or dividing is None:
        return None

    squared, numerator = square.inputs[0], dividing.numerator
    centring = _centring(graph, squared, numerator, axis)
    if not centring and before_casts(graph, squared) != before_casts(graph, numerator):
        return None
    inputs = [node.inputs[0] for node in centring] or [squared, numerator]
    core = [*centring, square, variance, guard, root, *dividing.nodes]
    gain = _parameter(graph, core[-1], "Mul", inputs[0], axis)
    bias = _parameter(graph, gain.consumer, "Add", inputs[0], axis) if gain and centring else None
    return Norm(inputs, axis, number, bool(centring), core, gain, bias)


class _Division(NamedTuple):
    nodes: list[Node]
    numerator: str


def _division_by(graph: Graph, root: Node) -> _Division | None:
    """The nodes that divide by the root: a Div, or a Mul after whatever inverts it."""
    nodes = []
    is_inverted = graph.power(root) == -0.5
    use = _only_use(graph, root)
    if use is not None and not is_inverted and _inverts(graph, use):
        nodes.append(use.consumer)
        is_inverted = True
        use = _only_use(graph, use.consumer)
    if use is None or use.consumer.op != ("Mul" if is_inverted else "Div") or not (is_inverted or use.position):
        return None
    return _Division([*nodes, use.consumer], use.consumer.inputs[1 - use.position])


def _inverts(graph: Graph, use: Use) -> bool:
    node = use.consumer
    return graph.power(node) == -1 or (node.op == "Div" and graph.single_number(node.inputs[NUMERATOR]) == 1)


def _centring(graph: Graph, squared: str, numerator: str, axis: int) -> list[Node]:
    """The mean and its subtractions, if both values are ``x - mean(x)``. Exporters may subtract twice."""
    subtractions = dict.fromkeys(_producer(graph, value, "Sub") for value in (squared, numerator))
    found = [node for node in subtractions if node is not None]
    means = {_producer(graph, node.inputs[1], "ReduceMean") for node in found}
    mean = means.pop() if len(means) == 1 and None not in subtractions else None
    if mean is None or _first_trailing_axis(graph, mean) != axis:
        return []
    sources = {before_casts(graph, node.inputs[0]) for node in (mean, *found)}
    return [mean, *found] if len(sources) == 1 else []


def _first_trailing_axis(graph: Graph, mean: Node) -> int | None:
    """From the end; ``None`` unless the mean keeps its axes, and they are the last ones."""
    rank = len(graph.shape(mean.inputs[0]) or ())
    axes = sorted(axis if axis < 0 else axis - rank for axis in reduced_axes(graph, mean) or ())
    return axes[0] if axes and mean.attribute("keepdims", 1) and axes == list(range(-len(axes), 0)) else None


def _parameter(graph: Graph, node: Node, op: str, x: str, axis: int) -> Use | None:
    """Where the node's only consumer, if it has this operator, reads a tensor with the shape of the norm's axes."""
    use = _only_use(graph, node)
    if use is None or use.consumer.op != op:
        return None
    shape = graph.static_shape(use.consumer.inputs[1 - use.position]) or ()
    has_axes = len(shape) >= -axis and min(shape[axis:]) > 1 and math.prod(shape[:axis]) == 1
    keeps_rank = len(shape) <= len(graph.shape(x) or shape[axis:])
    return Use(use.consumer, 1 - use.position) if has_axes and keeps_rank else None


def _only_use(graph: Graph, node: Node) -> Use | None:
    value = node.outputs[0]
    consumers = destinations(graph, value, partial(_keeps_floats, graph))
    if len(consumers) != 1:
        return None
    positions = [place for place, name in enumerate(consumers[0].inputs) if before_casts(graph, name) == value]
    return Use(consumers[0], positions[0]) if len(positions) == 1 else None


def _keeps_floats(graph: Graph, node: Node) -> bool:
    is_copy = node.effect is Effect.CAST or node.op == "Identity"
    return is_copy and graph.is_float(node.inputs[0]) and graph.is_float(node.outputs[0])


def _producer(graph: Graph, value: str, op: str) -> Node | None:
    node = graph.producers.get(before_casts(graph, value))
    return node if node is not None and node.op == op else None


# Quantized groups: an operator with the Q and DQ nodes around it, and a bias that is stored as 32-bit integers.


def integer_bias(graph: Graph, node: Node) -> Array | None:
    """The values, if the node dequantizes a stored vector of 32-bit integers."""
    if node.effect is not Effect.DEQUANTIZE or graph.types.get(node.inputs[0]) != TensorProto.INT32:
        return None
    stored = [graph.constants.get(graph.skip_copies(value)) for value in node.inputs if value]
    tensors = [tensor for tensor in stored if tensor is not None and len(tensor.dims) <= 1]
    if len(tensors) < len(stored) or node.attribute("block_size"):
        return None
    vectors = [graph.weights.values(tensor).reshape(-1).astype(np.float64) for tensor in tensors]
    if len({len(vector) for vector in vectors} - {1}) > 1:
        return None
    codes = vectors[0] - vectors[ZERO_POINT] if len(vectors) > ZERO_POINT else vectors[0]
    return np.reshape(codes * vectors[SCALE], tuple(tensors[0].dims))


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


# What rounding a quantization scale to 16 bits does to the tensor that it scales.

_HARMLESS_ERROR = 2.0**-10  # twice what rounding any tensor to FP16 may do
_LEAST_PEAK = 1 / 8  # of the smallest normal number. Below it even 8-bit codes give a tensor with few digits
_GAIN_OF_A_NORM = 300  # it divides a channel that has no variance by the root of its epsilon
_NORMS_OF_CHANNELS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")


def harmful_scale(graph: Graph, node: Node, precision: Format) -> float | None:
    """A scale of a Q or DQ node that the format cannot hold without harm.

    A dead channel's scale is far below the format's range, but so is all that the channel adds to the tensor.
    """
    scales = _sizes(graph, node.input(SCALE))
    if scales is None or not scales.size:
        return None
    if scales.max() > precision.largest:
        return float(scales.max())
    tiny = scales[scales < precision.smallest_normal]
    if not tiny.size:
        return None
    is_stored = graph.skip_copies(node.inputs[SCALE]) in graph.constants  # only then is it kept above zero
    if not is_stored or scales.max() < precision.smallest_normal * _LEAST_PEAK:
        return float(tiny.min())

    rounded = Retype(precision.onnx_type)(KeepPositive(precision.onnx_type)(tiny.astype(np.float32)))
    error = np.linalg.norm(rounded.astype(np.float64) - tiny) / np.linalg.norm(scales)
    return float(tiny.min()) if error * _later_gain(graph, node) > _HARMLESS_ERROR else None


def is_folded_bias(graph: Graph, node: Node, precision: Format) -> bool:
    """Whether this is an integer bias that fits the format, although its scale or its codes do not."""
    values = integer_bias(graph, node)
    if values is None or not values.size or np.abs(values).max() > precision.largest:
        return False
    scales, codes = _sizes(graph, node.inputs[SCALE]), _sizes(graph, node.inputs[0])
    assert scales is not None and codes is not None
    return bool(scales.min(initial=1) < precision.smallest_normal or codes.max(initial=0) > precision.largest)


def _sizes(graph: Graph, value: str) -> Array | None:
    """The magnitudes in a constant, without its zeros."""
    values = graph.constant_values(value)
    return None if values is None else np.abs(values[values != 0].astype(np.float64))


def _later_gain(graph: Graph, quantizer: Node) -> float:
    """How much the light operators after the quantized one may enlarge one channel against the others."""

    def keeps_channels(node: Node) -> bool:
        return node.effect in PASSING | ADDING | QUANTIZING | {Effect.BOUND}

    before = downstream(graph, outputs_of([quantizer]), lambda node: node.effect in PASSING | QUANTIZING, Along.DATA)
    products = [node for value in before.values for node in graph.consumers(value) if node.effect is Effect.LINEAR]
    after = downstream(graph, outputs_of(products) | dict(before.values), keeps_channels, Along.DATA)
    return max((_gain(graph, node) for value in after.values for node in graph.consumers(value)), default=1.0)


def _gain(graph: Graph, node: Node) -> float:
    if node.op in _NORMS_OF_CHANNELS:
        return _GAIN_OF_A_NORM
    if node.effect not in SCALING:
        return 1.0
    gain = 1.0
    for value in filter(graph.is_foldable, node.inputs):
        factors = _sizes(graph, value)
        if factors is not None and factors.size:
            factors = 1 / factors if node.effect is Effect.DIVIDE else factors
            gain = max(gain, float(factors.max() / np.quantile(factors, 0.1)))
    return gain if math.isfinite(gain) else 1.0
