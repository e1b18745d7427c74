"""Models what GPU kernels round inside a node, with FP32 operators that any CPU runs. ``emulation.py`` applies it.

**Rounded sums.** TensorRT and WebGPU round the running sum of an FP16 MatMul or Conv every few terms. Computing those
sums one by one would be very slow, so the result gets random noise of the same size instead. Take a result y of K terms
whose squares add up to V. Its partial sums are a random walk from 0 to y, and their roundings have a total variance of

    0.045 * 2^-20 * (K / terms_per_rounding) * (y^2 / 3 + V / 6)

V is the same operator on the squared operands. That would double the work, so a squared weight is approximated by the
outer product of its row sums and column sums. V then costs one product with a vector.

In attention over many keys, the smallest terms fall below half a step of the sum and are lost. That is a bias. Such
terms cause no further rounding, so the noise counts at most one rounding for each of the other terms.

**Attention's scores.** The standard holds them in the operands' type, as unfused kernels do. The fused node runs once
more, with the scores' rounding errors added to its mask, so none of its options has to be written out here. That needs
all the scores at once, so for a very long sequence only their overflow is emulated.

**TF32.** From Ampere on, TensorRT and the CUDA provider by default round both operands of an FP32 MatMul or Conv to 11
significant bits, and sum in FP32. So moving a product to FP32 removes the error of its sum and of its result, but not
the error of its operands.
"""

from __future__ import annotations

import math
import zlib
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import FLOAT, FLOAT_TYPES, FP16, LOW_TYPES, Format
from autocast.calibration.probes import has_projections, read_scores, score_factors
from autocast.graph.dataflow import origins
from autocast.graph.editor import BranchBuilder, Editor, NodeBuilder
from autocast.graph.graph import WHOLE_TYPES, Graph
from autocast.graph.node import Node
from autocast.graph.operators import BIAS, COPYING, REARRANGING, WEIGHT, Effect
from autocast.graph.patterns import applies_attention_weights
from autocast.graph.weights import Array, RoundToTF32

FIRST_OPSET = 11  # the oldest that has the operators which the noise is written in


def add_rounding(add: NodeBuilder, source: str, low_type: int, target: str | None = None) -> str:
    """Add ``source``, rounded to the 16-bit type, as an FP32 tensor, and return its name.

    ONNX Runtime's CPU provider drops the rounding between 16-bit nodes, but since 1.17 it keeps this adjacent pair of
    Casts (https://github.com/microsoft/onnxconverter-common/issues/271).
    """
    return add("Cast", add("Cast", source, to=low_type), output=target, to=FLOAT)


def read_table(add: NodeBuilder, table: Array, shape: str, start: str, factor: str | None = None) -> str:
    """Add a tensor of this shape that holds the table from ``start`` on, repeated as needed and times any ``factor``.

    A fixed table gives random numbers that are the same on every run and runtime. Its length should be a prime, so that
    it does not line up with the tensor's rows. Reshape reads a size of 0 as "keep the input's", so an empty axis gets
    one element here, which broadcasts.
    """
    shape = add("Where", add("Cast", shape, to=TensorProto.BOOL), shape, add.integers(1))
    length = add.integers([len(table)])
    end = add("Add", start, add.product(shape))
    repeats = add("Div", add("Add", end, length), length)
    values = add.constant(table) if factor is None else add("Mul", add.constant(table), factor)
    return add("Reshape", add("Slice", add("Tile", values, repeats), start, end), shape)


# Rounded sums

_TABLE_SIZE = 8191  # the number of random signs, a prime
_NUMERIC = WHOLE_TYPES.union(FLOAT_TYPES)
_SPACING = 2.0 ** (1 - FP16.significant_bits)  # between FP16's numbers just above 1
_VARIANCE_OF_A_ROUNDING = 0.045 * _SPACING**2  # relative to the squared value, averaged over an octave
_LOST_BELOW = 0.25 * _SPACING  # a term below half the spacing of a sum just under 1 is rounded away
_LOST_SHARE = 0.5  # of such terms. The others are added while the sum is still small


class _Squares(NamedTuple):
    """A weight's squares, approximated as ``outer(by_input, by_output)``."""

    by_input: Array  # their sums for each input channel
    by_output: Array  # each output channel's share of all of them


def has_a_float_sum(graph: Graph, node: Node) -> bool:
    """Return whether the node is a MatMul or Conv that sums floats. A GPU sums two dequantized operands as integers."""
    if node.effect is not Effect.LINEAR:
        return False

    def is_dequantized(value: str) -> bool:
        sources = map(graph.producers.get, origins(graph, value, lambda other: other.effect in COPYING))
        return all(source is not None and source.effect is Effect.DEQUANTIZE for source in sources)

    return not (is_dequantized(node.inputs[WEIGHT]) and is_dequantized(node.inputs[0]))


class Accumulation:
    """Adds the error of rounded sums to an FP32 model. The noise depends only on the seed, the node and the feed."""

    def __init__(self, editor: Editor, seed: int) -> None:
        self._graph = editor.graph
        self._builder = NodeBuilder(editor, "noise")
        self._signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), _TABLE_SIZE)
        self._squared: dict[str, str] = {}

    def error_of_sum(self, node: Node, inputs: list[str], result: str, terms_per_rounding: int) -> str:
        """Return the error that rounding its running sum adds to the ``result`` of a MatMul, a Gemm or a Conv."""
        add = self._builder.within(node.scope)
        total = self._without_bias(add, node, inputs, result)
        # sqrt(y^2 + V / 2) is the root mean square of the partial sums, but for the factor 1/3 that follows.
        squares = add("Add", add("Mul", total, total), self._half_of_squared_terms(add, node, inputs))
        partial_sums = add("Sqrt", squares)
        if not applies_attention_weights(self._graph, node):
            factor = _noise_factor(add, node, inputs, _VARIANCE_OF_A_ROUNDING / terms_per_rounding / 3)
            return add("Mul", partial_sums, self._random_signs(add, node, result, factor))

        # The product of attention weights and values loses its smallest terms, and only the others cause noise.
        weights, values = inputs
        least_weight = _LOST_BELOW / terms_per_rounding
        large_weights = add("ThresholdedRelu", weights, alpha=least_weight)
        lost = add("Mul", add("Sub", result, add("MatMul", large_weights, values)), add.constant(_LOST_SHARE))
        # Capping the large weights at the threshold makes each count as 1.
        capped = add("Clip", large_weights, add.constant(0), add.constant(least_weight))
        large_terms = add("Div", add.sum_last_axis(capped), add.constant(least_weight))
        roundings = add(
            "Min", large_terms, add("Div", _term_count(add, node, inputs), add.constant(terms_per_rounding))
        )
        signs = self._random_signs(add, node, result, add.constant(math.sqrt(_VARIANCE_OF_A_ROUNDING / 3)))
        return add("Sub", add("Mul", add("Mul", partial_sums, signs), add("Sqrt", roundings)), lost)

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
        """Return y of the module's formula: the result less its bias, which a kernel adds after the sum."""
        kernel = self._graph.shape(node.inputs[WEIGHT])
        if not node.input(BIAS) or kernel is None:
            return result
        if node.op == "Gemm":
            return add("Sub", result, add("Mul", inputs[BIAS], add.constant(node.attribute("beta", 1.0))))
        along_channels = [-1] + [1] * (len(kernel) - 2)
        return add("Sub", result, add("Reshape", inputs[BIAS], add.integers(along_channels)))

    def _half_of_squared_terms(self, add: NodeBuilder, node: Node, inputs: list[str]) -> str:
        """Return V / 2 of the module's formula, for each element of the node's result."""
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
        """Approximate the squared weight, if the node multiplies by a stored matrix or by an ungrouped kernel."""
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
        """Return the value's square. Nodes with one operand, such as the Q, K and V projections, share it."""
        if value not in self._squared:
            add = self._builder.within(self._builder.editor.scope_of[value])
            self._squared[value] = add("Mul", value, value)
        return self._squared[value]

    @cached_property
    def _feed_offset(self) -> str:
        """A place in the table, hashed from the first input. One noise for all feeds might cancel in a small output."""
        add = self._builder
        numeric = [name for name in self._graph.required_inputs if self._graph.types[name] in _NUMERIC]
        if not numeric:
            return add.integers([0])
        finite = add("Clip", add.flatten(add("Cast", numeric[0], to=FLOAT)), add.constant(-1e6), add.constant(1e6))
        scattered = add("Sin", add("Mul", finite, add.constant(1e3)))
        digest = add("Mul", add("ReduceL1", scattered), add.constant(1e3))
        return add("Mod", add("Cast", digest, to=TensorProto.INT64), add.integers([_TABLE_SIZE]))


def _noise_factor(add: NodeBuilder, node: Node, inputs: list[str], variance_per_term: float) -> str:
    """Return sqrt(K * variance_per_term): the noise's standard deviation, relative to the partial sums."""
    weight = add.editor.graph.static_shape(node.inputs[WEIGHT]) or ()
    if node.op == "MatMul" and len(weight) > 1:  # the commonest cases need no nodes
        return add.constant(math.sqrt(variance_per_term * weight[-2]))
    if node.op == "Conv" and weight:
        return add.constant(math.sqrt(variance_per_term * math.prod(weight[1:])))
    return add("Sqrt", add("Mul", _term_count(add, node, inputs), add.constant(variance_per_term)))


def _term_count(add: NodeBuilder, node: Node, inputs: list[str]) -> str:
    """Return K, the number of terms in each of the node's sums, as a scalar."""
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


# Attention's scores

_MAX_SCORES_TO_ROUND = 2**24  # 64 MB in FP32, and the rounding holds about four such tensors


def with_rounded_scores(add: NodeBuilder, node: Node, inputs: list[str], exact: str, precision: Format) -> str:
    """Return the result of a fused attention node that holds its scores in 16 bits. It is NaN if one overflows."""
    assert node.proto is not None
    factors = score_factors(add, node, inputs)
    _, highest, _, count = read_scores(add, factors)
    overflow = add("Mul", add_rounding(add, add("Relu", highest), precision.onnx_type), add.constant(0))
    if has_projections(node) and node.inputs_at(tuple(node.operator.states)):
        return add("Add", exact, overflow)  # ONNX Runtime 1.32 refuses an additive mask beside this node's cache

    short, long = BranchBuilder(add.editor, "rounded_scores"), BranchBuilder(add.editor, "exact_scores")
    scores = short("Reshape", short("MatMul", factors.queries, factors.keys), factors.shape)
    errors = short("Sub", add_rounding(short, scores, precision.onnx_type), scores)
    (position,) = node.operator.masks
    operands = inputs + [""] * (position + 1 - len(inputs))
    if mask := operands[position]:
        length = short("Gather", short("Shape", mask), add.integers([-1]))  # a mask may be shorter than the keys
        errors = short("Slice", errors, add.integers([0]), length, add.integers([-1]))
        if add.editor.graph.types.get(node.inputs[position]) == TensorProto.BOOL:
            errors = short("Where", mask, errors, add.constant(-np.inf))
        else:
            errors = short("Add", errors, mask)
        if node.op == "Attention" and not has_projections(node):  # it reads its type's lowest number as -inf
            is_visible = short("Greater", errors, add.constant(1 - precision.largest))
            errors = short("Where", is_visible, errors, add.constant(-np.inf))
    operands[position] = errors
    short(node.op, *operands, domain=node.proto.domain, **node.attributes)
    rounded = short.finish()
    rounded.node[-1].output.extend(output and short.name() for output in node.outputs[1:])
    long("Identity", exact)
    is_short = add("Less", count, add.constant(_MAX_SCORES_TO_ROUND))
    result = add("If", is_short, after=[exact, *inputs], then_branch=rounded, else_branch=long.finish())
    return add("Add", result, overflow)


# TF32

_SPLITTER = 2**13 + 1  # FP32 has 13 more significant bits than TF32
_LARGEST = float(np.finfo(np.float32).max)


def tf32_operands(graph: Graph, node: Node) -> list[int]:
    """Return the positions of the node's inputs that TF32 would change.

    Grouped convolutions are assumed to run without tensor cores. A value that was cast from 16 bits is exact already.
    """
    if not node.is_compute_bound or node.attribute("group", 1) > 1:
        return []
    factors = 3 if node.operator.states else 2  # attention and recurrent operators multiply a third input too
    positions = []
    for position, value in enumerate(node.inputs[:factors]):
        source = graph.producers.get(value)
        is_widened = (
            source is not None and source.effect is Effect.CAST and graph.types.get(source.inputs[0]) in LOW_TYPES
        )
        if graph.types.get(value) == FLOAT and not is_widened:
            positions.append(position)
    return positions


def uses_tf32(graph: Graph) -> bool:
    """Return whether TF32 would change any operand in the graph."""
    return any(tf32_operands(graph, node) for node in graph.nodes)


class TF32:
    """Rounds the operands of FP32 products to TF32. Each value is rounded once, however many nodes read it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._builder = NodeBuilder(editor, "tf32")
        self._rounded: dict[str, str] = {}

    def rounded(self, value: str) -> str:
        """Return the name of a tensor that holds the value in TF32. A weight is rounded once, and not on each run."""
        if value not in self._rounded:
            self._rounded[value] = self._round_weight(value) or self._round_activation(value)
        return self._rounded[value]

    def _round_weight(self, value: str) -> str | None:
        """Return a rounded copy of a constant, or ``None`` if the value is not one."""
        graph = self._editor.graph
        if value in graph.constants:
            copy = self._editor.add_tensor(self._builder.name(), graph.constants[value])
            graph.weights.change(copy, RoundToTF32())
            return copy.name
        node = graph.producers.get(value)
        if node is None or node.effect not in REARRANGING or node.op == "Concat" or not graph.is_foldable(value):
            return None
        # A transposed or reshaped weight, such as a tied embedding table, is rearranged again from a rounded copy.
        return self._builder.within(node.scope).repeat(node, [self.rounded(node.inputs[0]), *node.inputs[1:]])[0]

    def _round_activation(self, value: str) -> str:
        """Apply Veltkamp's splitting: with s = x * (2^13 + 1), the difference s - (s - x) is x in 11 bits."""
        add = self._builder.within(self._editor.scope_of[value])
        scaled = add("Mul", value, add.constant(_SPLITTER))
        finite = add("Clip", scaled, add.constant(-_LARGEST), add.constant(_LARGEST))
        return add("Sub", finite, add("Sub", finite, value))
