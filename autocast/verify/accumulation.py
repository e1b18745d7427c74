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
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from autocast.base.precision import FLOAT, Format
from autocast.ir.editor import Editor
from autocast.ir.graph import WHOLE_TYPES, Graph
from autocast.ir.node import Node
from autocast.ir.operators import COPYING, WEIGHT
from autocast.ir.weights import Array
from autocast.verify.lowering import add_rounding

FIRST_OPSET = 11
_TABLE_SIZE = 8191  # a prime, so that the noise does not line up with a tensor's rows
_VARIANCE_OF_A_ROUNDING = 0.045  # relative to the square of the value, in units of the format's largest spacing
_SWALLOWED_BELOW = 0.25  # of the format's spacing at 1: half the spacing of a sum that is just below 1
_SWALLOWED_SHARE = 0.5  # of such terms. The others come while the sum is still small
_INT64, _BOOL = TensorProto.INT64, TensorProto.BOOL


class Accumulation:
    """Adds inner rounding to nodes of a model whose tensors are already FP32. The noise depends only on the feed."""

    def __init__(self, editor: Editor, seed: int) -> None:
        self._editor = editor
        self._seed = seed
        self._signs = ""
        self._feed_offset = ""
        self._constants: dict[tuple[object, ...], str] = {}
        self._signed: dict[tuple[str, int], str] = {}
        self._sizes: dict[tuple[str, int], tuple[str, str]] = {}

    def add_noise(
        self, node: Node, inputs: list[str], result: str, precision: Format, terms_per_rounding: int, gain: str | None
    ) -> str:
        """The result of a MatMul or a Conv, with the noise of its running sum. A scalar ``gain`` scales that."""
        if not self._signs:
            self._add_table()
        scope = node.scope
        varying = WEIGHT if self._editor.graph.is_foldable(node.inputs[0]) else 0
        operands = inputs[:2]
        operands[varying] = self._with_random_signs(inputs[varying], node)
        spread = self._add(node.op, scope, *operands, **_attributes(node))

        squares = self._add("Mul", scope, result, result)
        twice = self._add("Add", scope, squares, squares)
        wander = self._add("Sqrt", scope, self._add("Add", scope, twice, self._add("Mul", scope, spread, spread)))

        spacing = 2.0 ** (1 - precision.significant_bits)
        deviation = self._deviation(node, inputs, _VARIANCE_OF_A_ROUNDING * spacing**2 / terms_per_rounding / 6)
        if gain is not None:
            deviation = self._add("Mul", scope, deviation, gain)
        signed = self._add("Mul", scope, wander, self._random_signs(result, node, "result"))
        noisy = self._add("Add", scope, result, self._add("Mul", scope, signed, deviation))
        if not _applies_attention_weights(self._editor.graph, node):
            return noisy
        lost = self._swallowed(node, inputs, _SWALLOWED_BELOW * spacing / terms_per_rounding)
        return self._add("Sub", scope, noisy, lost if gain is None else self._add("Mul", scope, lost, gain))

    def narrow_mean(self, node: Node, operand: str, result: str, precision: Format) -> str:
        """The result of a mean whose sum and count are held in 16 bits."""
        scope = node.scope
        if node.op == "AveragePool":
            count = self._constant(math.prod(node.attribute("kernel_shape")))
        else:
            count = self._add("Div", scope, self._size(operand, scope), self._size(result, scope))
        total = self._rounded(self._add("Mul", scope, result, count), precision)
        return self._add("Div", scope, total, self._rounded(count, precision))

    def _swallowed(self, node: Node, inputs: list[str], least_weight: float) -> str:
        """What the running sum loses of the terms with the smallest of attention's weights."""
        weights, values = inputs
        is_small = self._add("Less", node.scope, weights, self._constant(least_weight))
        small = self._add("Where", node.scope, is_small, weights, self._constant(0))
        their_sum = self._add("MatMul", node.scope, small, values)
        return self._add("Mul", node.scope, their_sum, self._constant(_SWALLOWED_SHARE))

    def _with_random_signs(self, operand: str, node: Node) -> str:
        """Nodes that read one operand, as an attention block's three projections do, share this."""
        key = (operand, node.scope)
        if key not in self._signed:
            self._signed[key] = self._add("Mul", node.scope, operand, self._random_signs(operand, node, "terms"))
        return self._signed[key]

    def _deviation(self, node: Node, inputs: list[str], variance_per_term: float) -> str:
        """The noise's size, relative to how far the partial sums wander."""
        weight_shape = self._editor.graph.static_shape(node.inputs[WEIGHT]) or ()
        if node.op == "MatMul" and len(weight_shape) > 1:
            return self._constant(math.sqrt(variance_per_term * weight_shape[-2]))  # the commonest case needs no nodes
        variance = self._add("Mul", node.scope, self._terms(node, inputs), self._constant(variance_per_term))
        return self._add("Sqrt", node.scope, variance)

    def _terms(self, node: Node, inputs: list[str]) -> str:
        """How many terms each result sums, as a scalar."""
        scope = node.scope
        if node.op in ("MatMul", "Gemm"):
            return self._dimension(inputs[0], 0 if node.attribute("transA") else -1, scope)
        weights = self._size(inputs[WEIGHT], scope)
        if node.op == "Conv":
            return self._add("Div", scope, weights, self._dimension(inputs[WEIGHT], 0, scope))
        # Each result of a ConvTranspose meets only one in `strides` of the kernel's positions.
        sharing = self._constant(node.attribute("group", 1) * math.prod(node.attribute("strides", ())))
        return self._add(
            "Div", scope, weights, self._add("Mul", scope, self._dimension(inputs[WEIGHT], 1, scope), sharing)
        )

    def _add_table(self) -> None:
        signs = np.random.default_rng(self._seed).choice(np.array([-1, 1], np.float32), _TABLE_SIZE)
        self._signs = self._editor.add_constant("noise_signs", signs)
        self._feed_offset = self._integers([0])
        name = _first_numeric_input(self._editor.graph)
        if name is not None:
            # Without this every feed would get the same noise, which for a small output may happen to cancel.
            flat = self._add("Reshape", 0, self._add("Cast", 0, name, to=FLOAT), self._integers([-1]))
            finite = self._add("Clip", 0, flat, self._constant(-1e6), self._constant(1e6))
            scattered = self._add("Sin", 0, self._add("Mul", 0, finite, self._constant(1e3)))
            digest = self._add("Mul", 0, self._add("ReduceL1", 0, scattered), self._constant(1e3))
            self._feed_offset = self._add(
                "Mod", 0, self._add("Cast", 0, digest, to=_INT64), self._integers([_TABLE_SIZE])
            )

    def _random_signs(self, like: str, node: Node, purpose: str) -> str:
        """A tensor of 1 and -1 with the shape of ``like``: a stretch of the table, repeated as needed."""
        scope = node.scope
        table_size = self._integers([_TABLE_SIZE])
        own_offset = self._integers([zlib.crc32(f"{node.name} {purpose}".encode()) % _TABLE_SIZE])
        start = self._add("Add", scope, self._feed_offset, own_offset)
        shape, count = self._shape_and_count(like, scope)
        end = self._add("Add", scope, start, count)
        repeats = self._add("Div", scope, self._add("Add", scope, end, table_size), table_size)
        stretch = self._add("Slice", scope, self._add("Tile", scope, self._signs, repeats), start, end)
        return self._add("Reshape", scope, stretch, shape)

    def _shape_and_count(self, value: str, scope: int) -> tuple[str, str]:
        """Reshape reads a size of 0 as "as it is", so an empty axis gets one element here, which broadcasts."""
        if (value, scope) not in self._sizes:
            shape = self._add("Shape", scope, value)
            shape = self._add("Where", scope, self._add("Cast", scope, shape, to=_BOOL), shape, self._integers(1))
            count = self._add("ReduceProd", scope, self._add("Concat", scope, shape, self._integers([1]), axis=0))
            self._sizes[value, scope] = shape, count
        return self._sizes[value, scope]

    def _dimension(self, value: str, axis: int, scope: int) -> str:
        size = self._add("Gather", scope, self._add("Shape", scope, value), self._integers(axis))
        return self._add("Cast", scope, size, to=FLOAT)

    def _size(self, value: str, scope: int) -> str:
        return self._add("Cast", scope, self._add("Size", scope, value), to=FLOAT)

    def _rounded(self, value: str, precision: Format) -> str:
        target = self._editor.name("noise")
        add_rounding(self._editor, value, target, precision.onnx_type)
        return target

    def _constant(self, number: float) -> str:
        return self._shared(np.array(number, np.float32))

    def _integers(self, numbers: int | list[int]) -> str:
        return self._shared(np.array(numbers, np.int64))

    def _shared(self, values: Array) -> str:
        key = (values.dtype.kind, values.shape, values.tobytes())
        if key not in self._constants:
            self._constants[key] = self._editor.add_constant("noise", values)
        return self._constants[key]

    def _add(self, op: str, scope: int, *inputs: str, **attributes: Any) -> str:
        return self._editor.add(op, inputs, self._editor.name("noise"), scope=scope, **attributes)


def _applies_attention_weights(graph: Graph, node: Node) -> bool:
    source = graph.real_producer(node.inputs[0]) if node.op == "MatMul" else None
    while source is not None and (source.effect in COPYING or source.op == "Dropout"):
        source = graph.real_producer(source.data_inputs[-1] if source.op == "Where" else source.inputs[0])
    return source is not None and source.op == "Softmax"


def _attributes(node: Node) -> Mapping[str, Any]:
    assert node.proto is not None
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.proto.attribute}


def _first_numeric_input(graph: Graph) -> str | None:
    required = [name for name in graph.inputs if name not in graph.defaults]
    return next((name for name in required if graph.is_float(name) or graph.types[name] in WHOLE_TYPES), None)
