"""Models the rounding inside FP16 kernels, with FP32 operators.

TensorRT and WebGPU round the running sum of a MatMul or a Conv to FP16 every few terms. Computing those sums one by
one would be very slow, so the result gets noise of the same size instead. Take a result y of K terms whose squares
add up to V. Its partial sums wander from 0 to y, and their roundings have a total variance of

    0.045 * 2^-20 * (K / terms_per_rounding) * (y^2 / 3 + V / 6)

V is the same operator on the squared operands. For a weight that would double the work, so the squared weight is
replaced by the outer product of its row sums and column sums. V then costs one product with a vector.

In attention over many keys, the smallest terms fall below half a step of the sum and are lost. That is a bias. Such
terms cause no further rounding, so the noise counts at most one rounding for each of the other terms.
"""

from __future__ import annotations

import math
import zlib
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.analysis.patterns.attention import applies_attention_weights
from autocast.base.precision import FLOAT, FLOAT_TYPES, FP16, Format
from autocast.emulation.rounding import add_rounding
from autocast.emulation.tables import read_table
from autocast.ir.builder import NodeBuilder
from autocast.ir.dataflow import origins
from autocast.ir.editor import Editor
from autocast.ir.graph import WHOLE_TYPES, Graph
from autocast.ir.node import Node
from autocast.ir.operators import BIAS, COPYING, WEIGHT, Effect
from autocast.ir.weights import Array

_TABLE_SIZE = 8191  # random signs
_NUMERIC = WHOLE_TYPES.union(FLOAT_TYPES)
_SPACING = 2.0 ** (1 - FP16.significant_bits)  # between FP16's numbers just above 1
_VARIANCE_OF_A_ROUNDING = 0.045 * _SPACING**2  # relative to the square of the value
_SWALLOWED_BELOW = 0.25 * _SPACING  # half the spacing of a sum that is just below 1
_SWALLOWED_SHARE = 0.5  # of such terms. The others come while the sum is still small


class _Squares(NamedTuple):
    """A weight's squares, approximated as ``outer(by_input, by_output)``."""

    by_input: Array  # their sums for each input channel
    by_output: Array  # each output channel's share of all of them


def has_a_float_sum(graph: Graph, node: Node) -> bool:
    """Whether the node is a product that sums floats. A GPU sums two dequantized operands as exact integers."""
    if node.effect is not Effect.LINEAR:
        return False

    def is_dequantized(value: str) -> bool:
        sources = map(graph.producers.get, origins(graph, value, lambda other: other.effect in COPYING))
        return all(source is not None and source.effect is Effect.DEQUANTIZE for source in sources)

    return not (is_dequantized(node.inputs[WEIGHT]) and is_dequantized(node.inputs[0]))


class Accumulation:
    """Adds the rounding inside kernels to an FP32 model. The noise depends only on the seed and the feed."""

    def __init__(self, editor: Editor, seed: int) -> None:
        self._graph = editor.graph
        self._builder = NodeBuilder(editor, "noise")
        self._signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), _TABLE_SIZE)
        self._squared: dict[str, str] = {}

    def error_of_sum(self, node: Node, inputs: list[str], result: str, terms_per_rounding: int) -> str:
        """Return the error that rounding its running sum adds to the ``result`` of a MatMul, a Gemm or a Conv."""
        add = self._builder.within(node.scope)
        total = self._without_bias(add, node, inputs, result)
        wander = add("Sqrt", add("Add", add("Mul", total, total), self._half_of_squared_terms(add, node, inputs)))
        if not applies_attention_weights(self._graph, node):
            deviation = _deviation(add, node, inputs, _VARIANCE_OF_A_ROUNDING / terms_per_rounding / 3)
            return add("Mul", wander, self._random_signs(add, node, result, deviation))

        weights, values = inputs
        least_weight = _SWALLOWED_BELOW / terms_per_rounding
        large_weights = add("ThresholdedRelu", weights, alpha=least_weight)
        lost = add("Mul", add("Sub", result, add("MatMul", large_weights, values)), add.constant(_SWALLOWED_SHARE))
        capped = add("Clip", large_weights, add.constant(0), add.constant(least_weight))
        large_terms = add("Div", add.sum_last_axis(capped), add.constant(least_weight))
        roundings = add("Min", large_terms, add("Div", _terms(add, node, inputs), add.constant(terms_per_rounding)))
        signs = self._random_signs(add, node, result, add.constant(math.sqrt(_VARIANCE_OF_A_ROUNDING / 3)))
        return add("Sub", add("Mul", add("Mul", wander, signs), add("Sqrt", roundings)), lost)

    def narrow_mean(self, node: Node, operand: str, result: str, precision: Format) -> str:
        """Return the result of a mean whose sum and count are held in 16 bits."""
        add = self._builder.within(node.scope)
        if node.op == "AveragePool":
            count = add.constant(math.prod(node.attribute("kernel_shape")))
        else:
            count = add("Div", _size(add, operand), _size(add, result))
        total = add_rounding(add, add("Mul", result, count), precision.onnx_type)
        return add("Div", total, add_rounding(add, count, precision.onnx_type))

    def _random_signs(self, add: NodeBuilder, node: Node, like: str, size: str) -> str:
        """Return a tensor with the shape of ``like``, in which each element is plus or minus the scalar ``size``."""
        own_offset = add.integers([zlib.crc32(node.name.encode()) % _TABLE_SIZE])
        return read_table(add, self._signs, add("Shape", like), add("Add", self._feed_offset, own_offset), size)

    def _without_bias(self, add: NodeBuilder, node: Node, inputs: list[str], result: str) -> str:
        """Return the sum itself. A kernel adds the bias afterwards."""
        kernel = self._graph.shape(node.inputs[WEIGHT])
        if not node.input(BIAS) or kernel is None:
            return result
        if node.op == "Gemm":
            return add("Sub", result, add("Mul", inputs[BIAS], add.constant(node.attribute("beta", 1.0))))
        along_channels = [-1] + [1] * (len(kernel) - 2)
        return add("Sub", result, add("Reshape", inputs[BIAS], add.integers(along_channels)))

    def _half_of_squared_terms(self, add: NodeBuilder, node: Node, inputs: list[str]) -> str:
        """Return V / 2 of the formula above, for each element of the node's result."""
        share = node.attribute("alpha", 1.0) ** 2 / 2
        squared_input = self._square(inputs[0])
        squares = self._squares_of_weight(node)
        if squares is None:
            scaled_weight = add("Mul", self._square(inputs[WEIGHT]), add.constant(share))
            attributes = {name: value for name, value in node.attributes.items() if name not in ("alpha", "beta")}
            return add(node.op, squared_input, scaled_weight, **attributes)
        by_output = share * squares.by_output
        if node.op in ("MatMul", "Gemm"):
            rows = add("Transpose", squared_input) if node.attribute("transA") else squared_input
            return add("Mul", add("MatMul", rows, add.constant(squares.by_input[:, None])), add.constant(by_output))
        # A convolution first sums over the channels at each position, and then averages over its window.
        window = (self._graph.static_shape(node.inputs[WEIGHT]) or ())[2:]
        ones = (1,) * len(window)
        at_positions = add("Conv", squared_input, add.constant(squares.by_input.reshape(1, -1, *ones)))
        mean_kernel = add.constant(np.full((1, 1, *window), 1 / math.prod(window)))
        in_windows = add(node.op, at_positions, mean_kernel, **node.attributes)
        return add("Mul", in_windows, add.constant(by_output.reshape(-1, *ones)))

    def _squares_of_weight(self, node: Node) -> _Squares | None:
        """Return the approximation, if the node multiplies by a stored matrix or by an ungrouped kernel."""
        graph = self._graph
        name = graph.skip_copies(node.inputs[WEIGHT])
        has_outputs_first = node.op == "Conv" or bool(node.attribute("transB"))
        source = graph.producers.get(name)
        if source is not None and source.op == "Transpose" and source.attribute("perm", [1, 0]) == [1, 0]:
            name, has_outputs_first = graph.skip_copies(source.inputs[0]), not has_outputs_first
        weight = graph.constants.get(name)
        if weight is None or not math.prod(weight.dims) or node.attribute("group", 1) > 1:
            return None
        if node.op == "MatMul" and len(weight.dims) != 2:
            return None
        by_input, by_output = graph.weights.sums_of_squares(weight)
        if has_outputs_first:
            by_input, by_output = by_output, by_input
        return _Squares(by_input, by_output / (by_output.sum() or 1.0))

    def _square(self, value: str) -> str:
        """Nodes that read one operand, as the three projections of an attention block do, share its square."""
        if value not in self._squared:
            add = self._builder.within(self._builder.editor.scope_of[value])
            self._squared[value] = add("Mul", value, value)
        return self._squared[value]

    @cached_property
    def _feed_offset(self) -> str:
        """A place in the table for each feed. The same noise on all feeds may happen to cancel in a small output."""
        add = self._builder
        numeric = [name for name in self._graph.required_inputs if self._graph.types[name] in _NUMERIC]
        if not numeric:
            return add.integers([0])
        finite = add("Clip", add.flatten(add("Cast", numeric[0], to=FLOAT)), add.constant(-1e6), add.constant(1e6))
        scattered = add("Sin", add("Mul", finite, add.constant(1e3)))
        digest = add("Mul", add("ReduceL1", scattered), add.constant(1e3))
        return add("Mod", add("Cast", digest, to=TensorProto.INT64), add.integers([_TABLE_SIZE]))


def _deviation(add: NodeBuilder, node: Node, inputs: list[str], variance_per_term: float) -> str:
    """Return the size of the noise, relative to how far the partial sums wander."""
    weight = add.editor.graph.static_shape(node.inputs[WEIGHT]) or ()
    if node.op == "MatMul" and len(weight) > 1:  # the commonest cases need no nodes
        return add.constant(math.sqrt(variance_per_term * weight[-2]))
    if node.op == "Conv" and weight:
        return add.constant(math.sqrt(variance_per_term * math.prod(weight[1:])))
    return add("Sqrt", add("Mul", _terms(add, node, inputs), add.constant(variance_per_term)))


def _terms(add: NodeBuilder, node: Node, inputs: list[str]) -> str:
    """Return how many terms each result sums, as a scalar."""
    if node.op in ("MatMul", "Gemm"):
        return _dimension(add, inputs[0], 0 if node.attribute("transA") else -1)
    weights = _size(add, inputs[WEIGHT])
    if node.op == "Conv":
        return add("Div", weights, _dimension(add, inputs[WEIGHT], 0))
    # Each result of a ConvTranspose meets only one in `strides` of the kernel's positions.
    sharing = add.constant(node.attribute("group", 1) * math.prod(node.attribute("strides", ())))
    return add("Div", weights, add("Mul", _dimension(add, inputs[WEIGHT], 1), sharing))


def _dimension(add: NodeBuilder, value: str, axis: int) -> str:
    return add("Cast", add("Gather", add("Shape", value), add.integers(axis)), to=FLOAT)


def _size(add: NodeBuilder, value: str) -> str:
    return add("Cast", add("Size", value), to=FLOAT)
