"""Finds attention masks: the huge negative numbers that make a Softmax ignore some of its scores.

Exporters write ``Softmax(scores + (1 - mask) * -3.4e38)``. The constant does not fit FP16, so the rule for overflows
would keep all of attention in FP32. Rounded to -inf it would give NaN, from ``0 * -inf`` or from a fully masked row.
But any sufficiently negative number gives the same weight of zero, so the constant can be clamped instead.

Clamping is safe only if nothing else depends on the exact number. ``find_masks`` therefore follows each huge constant
and each float input forward, and tracks the sign of the huge value. It is a mask if every path ends in a Softmax or an
attention operator with a negative sign, or in a test whose result the clamp cannot change.

There is one exception. ONNX's Attention and GroupQueryAttention give zeros for a row that is all -inf or the lowest
float, but not for a row of any other number. So they must read -inf there, and ``infinite_masks`` says where.

``may_hold_masks`` answers a looser question for verification, which must not count masked elements as signal.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce

import numpy as np
from onnx import TensorProto

from autocast.arrays import Format
from autocast.graph.dataflow import Along, Direction, downstream, solve, unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.node import Node, Use
from autocast.graph.operators import ADDING, DIVISOR, INPUT, NUMERATOR, PASSING, SCALING, Effect
from autocast.graph.ranges import Ranges

_MAX_SHRINKING = 128  # a clamped mask can be divided by this and still give a Softmax weight of exactly zero
_FIRST_OPSET_TO_CLAMP = 8  # an input is clamped by a Max node, which broadcasts only from this opset on
_SUBTRAHEND = 1
_LARGEST = float(np.finfo(np.float32).max)
MASK_LEVEL = -9000.0  # exporters' masks are -10,000 or lower, and a score may have been added
_KEEPING_A_MASK = PASSING | ADDING | SCALING | {Effect.SIGN, Effect.BOUND, Effect.SCATTER}


class Sign(IntEnum):
    """The sign of the huge value in a tensor, or the factor that a node puts on it."""

    NEGATIVE = -1
    LOST = 0  # the value is no longer known to be huge, or has both signs
    POSITIVE = 1


@dataclass(frozen=True)
class Mask:
    """A constant or an input that holds a huge value, and the paths from there to the Softmaxes."""

    source: str
    signs: Mapping[str, Sign]  # for each tensor that holds the huge value
    nodes: list[Node]  # from the source to the Softmaxes. They must share one type
    needs_clamp: bool  # whether the source may exceed the format's `mask_limit`


def find_masks(graph: Graph, ranges: Ranges, precision: Format, computed: Container[str]) -> list[Mask]:
    """Return the graph's masks. ``computed`` holds the tensors that depend on a compute-bound operator."""
    tracer = _Tracer(graph, ranges, precision, clamp_keeps_infinity=False)
    candidates = [tracer.from_input(name, computed) for name in graph.fp32_among(graph.inputs)]
    tracer = _Tracer(graph, ranges, precision, clamp_keeps_infinity=True)
    candidates += [tracer.from_constant(name) for name in graph.literals() if name in ranges]
    return [mask for mask in candidates if mask is not None]


def infinite_masks(graph: Graph, clamped: Iterable[str]) -> list[Use]:
    """Return the attention nodes' masks that must be -inf again, where these ``clamped`` sources hide a score."""
    uses = []
    for source in clamped:
        reach = downstream(graph, unlabelled([source]), lambda node: node.effect in _KEEPING_A_MASK, Along.DATA).values
        ends = [use for value in reach for use in graph.uses(value) if use.position in use.consumer.operator.masks]
        zeroing = [use for use in ends if _zeroes_masked_rows(use.consumer)]
        if source in graph.inputs:
            # An input that only such nodes read is clamped only if it was seen to hold another number.
            uses += zeroing if zeroing != ends else []
        elif zeroing:
            stored = graph.constants.get(source)
            chunks = [graph.small_constant(source)] if stored is None else graph.weights.chunks(stored)
            if any(numbers is not None and (np.abs(numbers) == _LARGEST).any() for numbers in chunks):
                uses += zeroing
    return sorted(set(uses), key=lambda use: use.consumer.index)


def _zeroes_masked_rows(node: Node) -> bool:
    is_standard = node.proto is not None and node.proto.domain != "com.microsoft"
    return node.op == "GroupQueryAttention" or (node.op == "Attention" and is_standard)


def may_hold_masks(graph: Graph, value: str, computed: Container[str]) -> bool:
    """Whether the graph puts a mask into this tensor, so that its elements below ``MASK_LEVEL`` are not signal.

    That is so if a huge constant is added or copied into the tensor, or if an input is added to computed scores.
    """

    def passes(node: Node) -> bool:
        return node.effect in _KEEPING_A_MASK or node.op == "LogSoftmax"

    before = upstream(graph, unlabelled([value]), passes, Along.DATA).nodes
    put_in = [operand for node in before if node.effect not in SCALING for operand in node.data_inputs]
    operands = [operand for operand in (value, *put_in) if operand not in computed]
    for source in graph.fp32_among(upstream(graph, unlabelled(operands), passes, Along.DATA).values):
        if _is_a_mask_value(graph, source) or (source in graph.inputs and value in computed):
            return True
    return False


def _is_a_mask_value(graph: Graph, value: str) -> bool:
    """Whether a constant holds only huge numbers and zeros. One that is added to every element is an offset instead."""
    stored = graph.constants.get(graph.skip_copies(value))
    chunks = [graph.small_constant(value)] if stored is None else graph.weights.chunks(stored)
    is_huge: set[bool] = set()
    for numbers in chunks:
        if numbers is None or numbers[~(np.abs(numbers) >= -MASK_LEVEL)].any():
            return False
        is_huge.update(np.unique(numbers != 0).tolist())
    is_offset = False not in is_huge and all(node.effect in ADDING for node in graph.real_consumers(value))
    return True in is_huge and not is_offset


class _Tracer:
    """Follows a huge value forward. The clamp leaves a constant's infinities alone, but not those of an input."""

    def __init__(self, graph: Graph, ranges: Ranges, precision: Format, *, clamp_keeps_infinity: bool) -> None:
        self._clamp_keeps_infinity = clamp_keeps_infinity
        self._graph = graph
        self._ranges = ranges
        self._huge = precision.largest / 4
        self._clamp = precision.mask_limit

    def from_constant(self, name: str) -> Mask | None:
        """Return the mask that starts at this constant, if it has huge values of just one sign."""
        seen = self._ranges[name]
        is_negative = seen.min < -self._huge or seen.infinite
        is_positive = seen.max > self._huge
        if is_negative == is_positive:
            return None
        return self._trace(name, Sign.NEGATIVE if is_negative else Sign.POSITIVE, seen.peak > self._clamp)

    def from_input(self, name: str, computed: Container[str]) -> Mask | None:
        """Return the mask that starts at this input, if the input is added to attention's scores.

        Calibration need not have seen it mask anything. But an input that held varied, moderate values is a bias.
        """
        seen = self._ranges.get(name)
        is_bias = seen is not None and -self._huge <= seen.min < seen.max
        if is_bias or self._graph.opset < _FIRST_OPSET_TO_CLAMP or name in self._graph.outputs:
            return None
        mask = self._trace(name, Sign.NEGATIVE, needs_clamp=True)
        if mask is None or any(node.effect in SCALING | {Effect.SUBTRACT, Effect.SIGN} for node in mask.nodes):
            return None
        addends = [value for node in mask.nodes if node.effect is Effect.ADD for value in node.inputs]
        meets_scores = any(value in computed and value not in mask.signs for value in addends)
        enters_attention = any(node.is_compute_bound for node in mask.nodes)
        has_finite_fill = seen is not None and -_LARGEST < seen.min < -self._huge
        if not has_finite_fill and all(_zeroes_masked_rows(node) for node in mask.nodes if node.operator.masks):
            mask = replace(mask, needs_clamp=False)
        return mask if meets_scores or enters_attention else None

    def _trace(self, source: str, sign: Sign, needs_clamp: bool) -> Mask | None:
        """Follow the huge value, and return a mask if every path ends in a Softmax or in a harmless test."""
        graph = self._graph
        signs = solve(graph, Direction.FORWARD, {source: sign}, self._output_signs, _agreeing)
        uses = [use for value in signs for use in graph.uses(value) if not self._is_harmless(use)]
        ends = [use for use in uses if self._is_end(use, signs)]
        passes = [use for use in uses if not self._is_end(use, signs)]
        if not ends or Sign.LOST in signs.values() or any(self._factor(use) is Sign.LOST for use in passes):
            return None
        nodes = dict.fromkeys(use.consumer for use in uses)
        producer = graph.producers.get(source)
        if producer is not None and producer.op != INPUT:
            nodes = {producer: None} | nodes
        return Mask(source, signs, list(nodes), needs_clamp)

    def _output_signs(self, node: Node, signs: Mapping[str, Sign]) -> dict[str, Sign]:
        """Return the sign of the huge value in the node's outputs, from its signs in the inputs."""
        found = set()
        for position, value in enumerate(node.inputs):
            use = Use(node, position)
            is_type_only = node.effect is Effect.CAST and not node.operator.reads_data_at(position)
            if signs.get(value) and not is_type_only and not self._is_harmless(use) and not self._is_end(use, signs):
                found.add(Sign(signs[value] * self._factor(use)))
        return dict.fromkeys(self._graph.fp32_among(node.outputs), reduce(_agreeing, found)) if found else {}

    def _is_end(self, use: Use, signs: Mapping[str, Sign]) -> bool:
        """Whether the consumer turns the huge value into a weight of zero."""
        node, position = use
        return position in node.operator.masks and signs[node.inputs[position]] is Sign.NEGATIVE

    def _is_harmless(self, use: Use) -> bool:
        """Whether the consumer gives the same answer for a clamped mask."""
        node, position = use
        if node.effect is Effect.COMPARE:
            other = self._graph.scalar(node.inputs[1 - position])
            if other is None:
                return False
            return self._clamp_keeps_infinity if math.isinf(other) else abs(other) < self._clamp / _MAX_SHRINKING
        return node.effect is Effect.SHAPE or (node.op == "Cast" and node.attribute("to") == TensorProto.BOOL)

    def _factor(self, use: Use) -> Sign:
        """Return POSITIVE if the consumer passes the huge value on, NEGATIVE if it negates it, and otherwise LOST."""
        node, position = use
        if not self._graph.fp32_among(node.outputs):
            return Sign.LOST
        if node.op == "Neg" or (node.effect is Effect.SUBTRACT and position == _SUBTRAHEND):
            return Sign.NEGATIVE
        if node.effect in PASSING or node.effect in (Effect.ADD, Effect.SUBTRACT, Effect.SCATTER):
            return Sign.POSITIVE
        if node.effect is Effect.BOUND and len(node.inputs) > 1:  # Min, Max or Clip. A Relu would drop the value
            return Sign.POSITIVE
        if node.effect is Effect.MULTIPLY:
            return self._sign_of_multiplier(node.inputs[1 - position], node.inputs[position])
        if node.effect is Effect.DIVIDE and position == NUMERATOR:
            divisor = self._ranges.get(node.inputs[DIVISOR])
            if divisor is not None and divisor.min >= 1 and divisor.max <= _MAX_SHRINKING:
                return Sign.POSITIVE
        return Sign.LOST

    def _sign_of_multiplier(self, multiplier: str, huge: str) -> Sign:
        """Return the sign of a factor such as ``1 - mask``, or LOST if it may enlarge or erase the huge value."""
        seen = self._ranges.get(multiplier)
        if seen is None or seen.peak == 0:
            # Calibration saw no padding, so the multiplier was all zeros and its sign must come from the graph.
            # Exporters write either `(1 - mask) * -1e9` or `(mask - 1) * 1e9`.
            is_positive = self._graph.is_foldable(huge) and huge in self._ranges and self._ranges[huge].min > 0
            node = self._graph.real_producer(multiplier)
            if is_positive and node is not None and node.effect is Effect.SUBTRACT:
                return Sign.NEGATIVE if self._graph.scalar(node.inputs[_SUBTRAHEND]) == 1 else Sign.POSITIVE
            return Sign.POSITIVE
        if not 1 / _MAX_SHRINKING <= seen.peak <= 1:
            return Sign.LOST
        if seen.min >= 0:
            return Sign.POSITIVE
        return Sign.NEGATIVE if seen.max <= 0 else Sign.LOST


def _agreeing(old: Sign, new: Sign) -> Sign:
    return old if old is new else Sign.LOST
