"""A model of the rounding inside 16-bit kernels, written as FP32 operators.

A MatMul or a Conv that rounds its running sum gets noise. For a result y of K terms whose squares add up to V,
the partial sums wander from 0 to y, and rounding each of them adds up to a variance of

    0.045 * 2^-20 * (K / terms_per_rounding) * (y^2 / 3 + V / 6)

in FP16. V would need a squared copy of the weights. The same operator on an operand with random signs gives a number
whose square is V on average, so that takes its place.

Attention over many keys also has an error that is no noise: its smallest terms fall below half a step of the sum.
"""

from __future__ import annotations

import math
import zlib
from functools import cached_property

import numpy as np
from onnx import TensorProto

from autocast.analysis.patterns.attention import applies_attention_weights
from autocast.base.precision import FLOAT, FLOAT_TYPES, Format
from autocast.emulation.rounding import add_rounding
from autocast.emulation.tables import read_table
from autocast.ir.builder import NodeBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import WHOLE_TYPES
from autocast.ir.node import Node
from autocast.ir.operators import WEIGHT

_TABLE_SIZE = 8191
_NUMERIC = WHOLE_TYPES.union(FLOAT_TYPES)
_VARIANCE_OF_A_ROUNDING = 0.045  # relative to the square of the value, in units of the format's largest spacing
_SWALLOWED_BELOW = 0.25  # of the format's spacing at 1: half the spacing of a sum that is just below 1
_SWALLOWED_SHARE = 0.5  # of such terms. The others come while the sum is still small


class Accumulation:
    """Adds inner rounding to nodes of a model whose tensors are already FP32. The noise depends only on the feed."""

    def __init__(self, editor: Editor, seed: int) -> None:
        self._graph = editor.graph
        self._builder = NodeBuilder(editor, "noise")
        self._signs = np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), _TABLE_SIZE)
        self._signed: dict[tuple[str, int], str] = {}

    def add_noise(
        self, node: Node, inputs: list[str], result: str, precision: Format, terms_per_rounding: int, gain: str | None
    ) -> str:
        """The result of a MatMul or a Conv, with the noise of its running sum. A scalar ``gain`` scales that."""
        add = self._builder.within(node.scope)
        varying = WEIGHT if self._graph.is_foldable(node.inputs[0]) else 0
        operands = inputs[:2]
        operands[varying] = self._with_random_signs(inputs[varying], node)
        (spread,) = add.repeat(node, operands)
        squares = add("Mul", result, result)
        wander = add("Sqrt", add("Add", add("Add", squares, squares), add("Mul", spread, spread)))

        spacing = 2.0 ** (1 - precision.significant_bits)
        deviation = _deviation(add, node, inputs, _VARIANCE_OF_A_ROUNDING * spacing**2 / terms_per_rounding / 6)
        if gain is not None:
            deviation = add("Mul", deviation, gain)
        signed = add("Mul", wander, self._random_signs(result, node, "result"))
        noisy = add("Add", result, add("Mul", signed, deviation))
        if not applies_attention_weights(self._graph, node):
            return noisy
        lost = _swallowed(add, inputs, _SWALLOWED_BELOW * spacing / terms_per_rounding)
        return add("Sub", noisy, lost if gain is None else add("Mul", lost, gain))

    def narrow_mean(self, node: Node, operand: str, result: str, precision: Format) -> str:
        """The result of a mean whose sum and count are held in 16 bits."""
        add = self._builder.within(node.scope)
        if node.op == "AveragePool":
            count = add.constant(math.prod(node.attribute("kernel_shape")))
        else:
            count = add("Div", _size(add, operand), _size(add, result))
        total = add_rounding(add, add("Mul", result, count), precision.onnx_type)
        return add("Div", total, add_rounding(add, count, precision.onnx_type))

    def _with_random_signs(self, operand: str, node: Node) -> str:
        """Nodes that read one operand, as an attention block's three projections do, share this."""
        key = (operand, node.scope)
        if key not in self._signed:
            add = self._builder.within(node.scope)
            self._signed[key] = add("Mul", operand, self._random_signs(operand, node, "terms"))
        return self._signed[key]

    def _random_signs(self, like: str, node: Node, purpose: str) -> str:
        """A tensor of 1 and -1 with the shape of ``like``."""
        add = self._builder.within(node.scope)
        own_offset = add.integers([zlib.crc32(f"{node.name} {purpose}".encode()) % _TABLE_SIZE])
        return read_table(add, self._signs, add("Shape", like), add("Add", self._feed_offset, own_offset))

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


def _swallowed(add: NodeBuilder, inputs: list[str], least_weight: float) -> str:
    """What the running sum loses of the terms with the smallest of attention's weights."""
    weights, values = inputs
    small = add("Where", add("Less", weights, add.constant(least_weight)), weights, add.constant(0))
    return add("Mul", add("MatMul", small, values), add.constant(_SWALLOWED_SHARE))


def _deviation(add: NodeBuilder, node: Node, inputs: list[str], variance_per_term: float) -> str:
    """The noise's size, relative to how far the partial sums wander."""
    weight_shape = add.editor.graph.static_shape(node.inputs[WEIGHT]) or ()
    if node.op == "MatMul" and len(weight_shape) > 1:
        return add.constant(math.sqrt(variance_per_term * weight_shape[-2]))  # the commonest case needs no nodes
    return add("Sqrt", add("Mul", _terms(add, node, inputs), add.constant(variance_per_term)))


def _terms(add: NodeBuilder, node: Node, inputs: list[str]) -> str:
    """How many terms each result sums, as a scalar."""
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
