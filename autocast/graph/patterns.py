"""Recognises the groups of nodes that runtimes fuse into one kernel.

A Cast in the middle of such a group breaks the fusion, so the partition, the speed estimate and the passes all need to
know where the groups are. There are four kinds:

- activations: ``x * gate(x)``, such as GELU and SiLU;
- attention blocks: ``Softmax(q @ k ...) @ v``;
- norms: ``(x - mean(x)) / sqrt(mean(square(...)) + epsilon) * gain + bias``, perhaps without centring, gain or bias,
  or as Flax writes it, ``(x - mean(x)) * (gain / sqrt(max(0, mean(x * x) - mean(x) ** 2) + epsilon)) + bias``;
- quantized operators, with the QuantizeLinear and DequantizeLinear nodes around them.

"Decomposed" means written as primitive operators, and exporters do that in many ways. So the code follows dataflow
where it can, and matches no fixed sequence of nodes. A GELU, for example, is recognised by evaluating it at 25 points.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import Format
from autocast.graph.dataflow import (
    Along,
    Direction,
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
from autocast.graph.operators import ADDING, COPYING, NUMERATOR, SCALE, SCALING, ZERO_POINT, Effect
from autocast.graph.weights import Array
from autocast.graph.work import reduced_axes

# Activations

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
_SAME_FUNCTION = 5e-5  # the absolute difference allowed: a tenth of that between the two GELUs


class Gelu(NamedTuple):
    """A decomposed GELU, with the input and the attribute of the Gelu node that could replace it."""

    argument: str
    approximate: str
    nodes: list[Node]  # in topological order


class _Function(NamedTuple):
    """Describes a tensor that is computed elementwise from one other tensor and scalar constants."""

    argument: str
    is_gate: bool  # it comes from a Tanh, Sigmoid or Erf, and was not yet multiplied by the argument


@once_per_graph
def gated_activations(graph: Graph) -> Iterator[list[Node]]:
    """Yield the nodes of each ``x * gate(x)`` whose gate is a Tanh, Sigmoid or Erf, with any later Mul by 0.5."""
    functions = _elementwise_functions(graph)
    for product in graph.nodes:
        if product.effect is not Effect.MULTIPLY or product.outputs[0] not in functions:
            continue
        factors = [_function_of(graph, value, functions) for value in product.inputs if graph.scalar(value) is None]
        if {factor.is_gate for factor in factors} == {True, False}:
            after = [node for node in graph.real_consumers(product.outputs[0]) if node.effect is Effect.MULTIPLY]
            halving = [node for node in after if 0.5 in map(graph.scalar, node.inputs)]
            yield _formula_of(graph, product, functions) + halving


@once_per_graph
def decomposed_gelus(graph: Graph) -> Iterator[Gelu]:
    """Yield the gated activations that give the same numbers as an exact GELU or as its tanh approximation."""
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
    """Return the tensor's description. A tensor that has none is its own argument."""
    value = graph.skip_copies(value)
    return functions.get(value, _Function(value, False))


def _elementwise_functions(graph: Graph) -> dict[str, _Function]:
    """Describe every tensor that is an elementwise function of one other tensor."""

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
    """Return the nodes from the tensor at which the product's two factors branch, up to the product.

    The walk goes back from the product, latest node first, until only one tensor is left to explain. Every tensor on
    the way is a function of the same argument, so the walk ends at that argument at the latest.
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


# Attention

# What may stand between the two MatMuls and the Softmax: reshapes, a scale, a mask, a soft cap.
IN_ATTENTION = COPYING | ADDING | SCALING | {Effect.BOUND, Effect.SATURATE}


@once_per_graph
def attention_blocks(graph: Graph) -> Iterator[list[Node]]:
    """Yield the nodes of each ``Softmax(q @ k ...) @ v`` in order, from the first MatMul to the second."""

    def is_between(node: Node) -> bool:
        return node.effect in IN_ATTENTION and graph.is_float(node.outputs[0])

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
    """Return an attention block with its projections, and with the reshapes, biases and scales between them.

    ONNX Runtime's transformer fuser makes one node of all these.
    """

    def reshapes(node: Node) -> bool:
        return node.effect is Effect.VIEW or node.op == "Transpose"

    def prepares(node: Node) -> bool:
        is_bias = node.effect is Effect.ADD and any(map(graph.is_foldable, node.inputs))
        return reshapes(node) or is_bias or node.effect in SCALING

    first, last = block[0], block[-1]
    before = upstream(graph, unlabelled([*first.inputs, *last.inputs]), prepares, Along.DATA)
    after = downstream(graph, unlabelled(last.outputs), reshapes, Along.DATA)
    neighbours = [graph.producers.get(value) for value in before.values]
    neighbours += [node for value in after.values for node in graph.consumers(value)]
    products = [node for node in neighbours if node is not None and node.effect is Effect.LINEAR]
    return [*block, *before.nodes, *after.nodes, *products]


def applies_attention_weights(graph: Graph, node: Node) -> bool:
    """Whether the node is a MatMul that sums values with the unchanged results of a Softmax."""
    if node.op != "MatMul":
        return False
    sources = origins(graph, node.inputs[0], lambda node: node.effect in COPYING or node.op == "Dropout")
    return any(value in graph.producers and graph.producers[value].op == "Softmax" for value in sources)


# Norms


@dataclass(frozen=True)
class Norm:
    """A decomposed LayerNorm or RMSNorm. ``gain`` and ``bias`` say where a Mul and an Add read those parameters."""

    inputs: list[str]  # the tensors that its first nodes read. Each is x or a Cast of x
    axes: list[int]  # the normalized axes, as negative numbers in rising order
    epsilon: float
    is_centred: bool  # true for a LayerNorm, false for an RMSNorm
    is_plain: bool  # whether the variance is a ReduceMean with `keepdims`, and any gain comes after the division
    core: list[Node]  # the nodes up to the one that divides, in order
    gain: Use | None
    bias: Use | None

    @property
    def parameters(self) -> list[str]:
        """The names of the gain and the bias, as far as the norm has them."""
        return [use.consumer.inputs[use.position] for use in (self.gain, self.bias) if use is not None]

    @property
    def nodes(self) -> list[Node]:
        return self.core + [use.consumer for use in (self.gain, self.bias) if use and use.consumer not in self.core]

    @property
    def is_over_last_axes(self) -> bool:
        """Whether it normalizes just the last axes, as ONNX's operators do."""
        return self.axes[0] == -len(self.axes)

    @property
    def is_fused_by_onnx_runtime(self) -> bool:
        """Whether ONNX Runtime's optimiser recognises this form: it needs a Pow, a Sqrt, a Div and a gain."""
        ops = {node.op for node in self.core}
        divides = self.core[-1].op == "Div" or (not self.is_centred and "Div" in ops)
        return self.is_plain and {"Pow", "Sqrt"} <= ops and divides and self.gain is not None


class _Mean(NamedTuple):
    """A mean, written as a ReduceMean or as a sum that is divided by a constant."""

    reduction: Node
    axes: list[int]  # as in ``Norm``
    divisor: float | None  # what the sum is divided by, or None for a ReduceMean


@once_per_graph
def decomposed_norms(graph: Graph) -> Iterator[Norm]:
    """Yield the graph's norms. The search looks through Casts, because ONNX Runtime fuses a norm across them too."""
    for node in graph.nodes:
        if node.effect is Effect.POWER and graph.power(node) in (0.5, -0.5):
            norm = _norm_around(graph, node)
            if norm is not None and (norm.is_over_last_axes or not norm.is_plain):
                yield norm


def before_casts(graph: Graph, value: str) -> str:
    """Return the tensor from which this one comes through Identity nodes and Casts between float types."""
    return origins(graph, value, partial(_keeps_floats, graph))[0] if value else value


def _norm_around(graph: Graph, root: Node) -> Norm | None:
    """Return the norm whose ``sqrt(variance + epsilon)`` this node computes, if there is one."""
    guard = _producer(graph, root.inputs[0], "Add")
    if guard is None:
        return None
    operand, epsilon = sorted(guard.inputs, key=graph.is_foldable)
    number = graph.single_number(epsilon)
    difference = _statistic(graph, operand)
    if difference is not None and difference.op != "Sub":
        difference = None
    variance = _mean(graph, difference.inputs[0] if difference else operand)
    division = _use_dividing_by(graph, root)
    if variance is None or number is None or division is None:
        return None
    axes = variance.axes
    squared = variance.reduction.inputs[0]
    if variance.reduction.op != "ReduceSumSquare":
        squared = _base_of_square(graph, graph.producers.get(before_casts(graph, squared)))

    # Flax multiplies the inverse root by the gain first, and x by that product.
    early_gain = _parameter(graph, division, squared, axes) if division.consumer.op == "Mul" else None
    if early_gain and graph.is_foldable(division.consumer.inputs[early_gain.position]):
        division = _only_use(graph, division.consumer, "Mul", through_views=True)
    else:
        early_gain = None
    if not squared or division is None:
        return None
    numerator = division.consumer.inputs[1 - division.position]

    # Each way to centre gives the means of x that it takes, and the tensors that must all be x.
    centred = [numerator] if difference else [squared, numerator]
    subtractions = [node for value in centred if (node := _producer(graph, value, "Sub"))]
    means = [_mean(graph, node.inputs[1]) for node in subtractions]
    inputs = [node.inputs[0] for node in subtractions]
    if difference:
        means.append(_mean(graph, _base_of_square(graph, _statistic(graph, difference.inputs[1]))))
        inputs.append(squared)
    centres = [mean for mean in means if mean and mean.axes == axes and mean.reduction.op != "ReduceSumSquare"]
    inputs = [mean.reduction.inputs[0] for mean in centres] + inputs
    is_centred = len(centres) == 2 and len({before_casts(graph, value) for value in inputs}) == 1
    if not is_centred:
        inputs, centres = [squared, numerator], []
        if difference or before_casts(graph, squared) != before_casts(graph, numerator):
            return None
    x = before_casts(graph, inputs[0])

    def is_inside(node: Node) -> bool:
        return x not in node.outputs and not graph.is_foldable(node.outputs[0])

    inside = upstream(graph, outputs_of([division.consumer]), is_inside, Along.DATA).nodes
    core = sorted((node for node in inside if not _keeps_floats(graph, node)), key=lambda node: node.index)
    gain = early_gain or _parameter(graph, _only_use(graph, core[-1], "Mul"), x, axes)
    scaled = gain.consumer if gain and not early_gain else core[-1]
    bias = _parameter(graph, _only_use(graph, scaled, "Add"), x, axes) if gain and is_centred else None
    shape = graph.shape(gain.consumer.inputs[gain.position] if gain else x)
    if not all(_divides_by_its_terms(mean, shape) for mean in (variance, *centres)):
        return None
    if not _broadcasts_along(graph, core, x, axes):
        return None
    is_plain = not early_gain and _producer(graph, operand, "ReduceMean") is not None
    return Norm(inputs, axes, number, is_centred, is_plain, core, gain, bias)


def _use_dividing_by(graph: Graph, root: Node) -> Use | None:
    """Return where a Div reads the root's result as its divisor, or where a Mul reads the inverse of that result."""
    if graph.power(root) == -0.5:
        return _only_use(graph, root, "Mul", through_views=True)
    use = _only_use(graph, root, through_views=True)
    if use is None:
        return None
    node = use.consumer
    if graph.power(node) == -1 or (node.op == "Div" and graph.single_number(node.inputs[NUMERATOR]) == 1):
        return _only_use(graph, node, "Mul", through_views=True)
    return use if node.op == "Div" and use.position != NUMERATOR else None


def _statistic(graph: Graph, value: str) -> Node | None:
    """Return the node that computes a mean or a variance, looking through views and a variance's ``max(0, ...)``."""
    node = graph.producers.get(origins(graph, value, partial(_is_view, graph))[0]) if value else None
    if node is not None and node.op in ("Max", "Relu"):
        operands = [name for name in node.inputs if graph.scalar(name) != 0]
        difference = _statistic(graph, operands[0]) if len(operands) == 1 else None
        return difference if difference is not None and difference.op == "Sub" else None
    return node


def _base_of_square(graph: Graph, node: Node | None) -> str:
    """Return the tensor that the node squares, or an empty name if it is no square."""
    return node.inputs[0] if node is not None and graph.power(node) == 2 else ""


def _mean(graph: Graph, value: str) -> _Mean | None:
    """Return the mean that the tensor holds, if it is one over known axes."""
    node, count = _statistic(graph, value), None
    if node is not None and node.effect in SCALING:
        total, factor = sorted(node.inputs, key=graph.is_foldable) if node.op == "Mul" else node.inputs
        count = graph.single_number(factor)
        if count and node.op == "Mul":
            count = 1 / count
        node = _statistic(graph, total) if count else None
    if node is None or node.op not in (("ReduceSum", "ReduceSumSquare") if count else ("ReduceMean",)):
        return None
    rank = len(graph.shape(node.inputs[0]) or ())
    axes = sorted(axis if axis < 0 else axis - rank for axis in reduced_axes(graph, node) or ())
    return _Mean(node, axes, count) if axes and axes[-1] < 0 else None


def _divides_by_its_terms(mean: _Mean, shape: Sequence[int | str | None] | None) -> bool:
    """Whether a sum's divisor is its number of terms, to FP32's precision. ``shape`` is that of x or of the gain."""
    sizes = [shape[axis] for axis in mean.axes] if shape else [None]
    terms = math.prod(size if isinstance(size, int) else 0 for size in sizes)
    return mean.divisor is None or math.isclose(mean.divisor, terms, rel_tol=1e-6)


def _broadcasts_along(graph: Graph, core: Sequence[Node], x: str, axes: Sequence[int]) -> bool:
    """Whether the statistics get back the axes that they lost, as far as the shapes are known."""
    rank = len(graph.shape(x) or ())
    shapes = [graph.shape(node.outputs[0]) or () for node in core if node.effect is Effect.VIEW]
    restored = [shape for shape in shapes if len(shape) == rank > 0]
    sizes = {shape[axis] for shape in restored for axis in axes if isinstance(shape[axis], int)}
    keeps_axes = not shapes and all(node.attribute("keepdims", 1) for node in core)
    return keeps_axes or (bool(restored) and sizes <= {1})


def _parameter(graph: Graph, use: Use | None, x: str, axes: Sequence[int]) -> Use | None:
    """Return where the consumer of ``use`` reads its other operand, if that can be a gain or a bias.

    The parameter must have the shape of the normalized axes, and must not raise the rank of ``x`` by broadcasting.
    """
    if use is None:
        return None
    shape = graph.static_shape(use.consumer.inputs[1 - use.position]) or ()
    has_axes = [axis for axis, size in enumerate(shape, -len(shape)) if size > 1] == axes
    keeps_rank = len(shape) <= (len(graph.shape(x) or ()) or -axes[0])
    return Use(use.consumer, 1 - use.position) if has_axes and keeps_rank else None


def _only_use(graph: Graph, node: Node, op: str = "", through_views: bool = False) -> Use | None:
    """Return the one place where the node's result is read, looking through Casts. ``op`` must read it, if given."""
    passes = partial(_is_view if through_views else _keeps_floats, graph)
    copies = downstream(graph, outputs_of([node]), passes, Along.DATA)
    uses = [use for value in copies.values for use in graph.uses(value) if use.consumer not in copies.nodes]
    return uses[0] if len(uses) == 1 and op in ("", uses[0].consumer.op) else None


def _is_view(graph: Graph, node: Node) -> bool:
    """Whether the node only reshapes, broadcasts or casts floats."""
    return node.effect is Effect.VIEW or node.op == "Expand" or _keeps_floats(graph, node)


def _keeps_floats(graph: Graph, node: Node) -> bool:
    is_copy = node.effect is Effect.CAST or node.op == "Identity"
    return is_copy and graph.is_float(node.inputs[0]) and graph.is_float(node.outputs[0])


def _producer(graph: Graph, value: str, op: str) -> Node | None:
    """Return the node that computes the tensor, looking through Casts, if its operator is ``op``."""
    node = graph.producers.get(before_casts(graph, value))
    return node if node is not None and node.op == op else None


# Quantized operators


def integer_bias(graph: Graph, node: Node) -> Array | None:
    """Return the dequantized values, if the node dequantizes a stored vector of 32-bit integers."""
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
    """Yield each DequantizeLinear with its consumers, and each QuantizeLinear with its producers.

    The groups overlap. Merged, they give an operator with its inputs' DQ nodes, its bias, its activation and its Q
    node.
    """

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
    """Return what fuses with a QuantizeLinear: a Relu or Clip, the operator before it, and a bias's MatMul."""
    data = unlabelled(quantize.inputs[:1])
    activations = upstream(graph, data, lambda node: node.op in ("Relu", "Clip") or graph.is_copy(node), Along.FLOATS)
    computed = [value for value in activations.values if not graph.is_foldable(value) or value in data]
    producers = [graph.producers[value] for value in computed if value in graph.producers]
    nodes = [node for node in producers if not node.is_boundary]
    addends = [graph.real_producer(value) for node in nodes if node.effect is Effect.ADD for value in node.inputs]
    return nodes + [node for node in addends if node is not None and node.effect is Effect.LINEAR]


def is_folded_bias(graph: Graph, node: Node, precision: Format) -> bool:
    """Whether the node dequantizes a bias that fits the format, although its scale or its integer codes do not.

    Such a bias is dequantized during the conversion, and stored as 16-bit floats.
    """
    values = integer_bias(graph, node)
    if values is None or not values.size or np.abs(values).max() > precision.largest:
        return False
    scales = nonzero_magnitudes(graph, node.inputs[SCALE])
    codes = nonzero_magnitudes(graph, node.inputs[0])
    return bool(scales.min(initial=1) < precision.smallest_normal or codes.max(initial=0) > precision.largest)


def nonzero_magnitudes(graph: Graph, value: str) -> Array:
    """Return the absolute values in a constant, without its zeros. The array is empty if the values are unknown."""
    values = graph.constant_values(value)
    return np.empty(0) if values is None else np.abs(values[values != 0].astype(np.float64))
