"""Masks: huge negative constants or inputs that hide scores, and are neither overflows nor a signal."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from onnx import TensorProto

from autocast.arrays import Format
from autocast.graph.dataflow import Along, Direction, solve, unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.node import Node, Use
from autocast.graph.operators import ADDING, DIVISOR, HEAVY, INPUT, NUMERATOR, PASSING, SCALING, Effect
from autocast.graph.ranges import Ranges

_MOST_SHRINKING = 128  # a clamped mask may shrink by this much and still give a weight of exactly zero
_FIRST_OPSET_TO_CLAMP = 8  # before it, Max does not broadcast
_SUBTRAHEND = 1
MASK_LEVEL = -9000.0  # exporters' masks are -10,000 or lower, and a score may have been added
_KEEPING_A_MASK = PASSING | ADDING | SCALING | {Effect.SIGN, Effect.BOUND, Effect.SCATTER}


class Sign(IntEnum):
    """The sign of the huge value in a tensor, or the factor that a node puts on it."""

    NEGATIVE = -1
    LOST = 0  # the value is no longer known to be huge, or has both signs
    POSITIVE = 1


@dataclass(frozen=True)
class Mask:
    source: str
    signs: Mapping[str, Sign]  # for each tensor that holds the huge value
    nodes: list[Node]  # from the source to the Softmaxes; they share one type
    needs_clamp: bool


def find_masks(graph: Graph, ranges: Ranges, precision: Format, computed: Container[str]) -> list[Mask]:
    """The masks that end in a Softmax. ``computed`` holds the values that depend on heavy operators."""
    tracer = _Tracer(graph, ranges, precision, clamp_keeps_infinity=False)
    candidates = [tracer.from_input(name, computed) for name in graph.floats(graph.inputs)]
    tracer = _Tracer(graph, ranges, precision, clamp_keeps_infinity=True)
    candidates += [tracer.from_constant(name) for name in graph.literals() if name in ranges]
    return [mask for mask in candidates if mask is not None]


def may_hold_masks(graph: Graph, value: str, computed: Container[str]) -> bool:
    """Whether the graph puts a mask into the value, whose elements below ``MASK_LEVEL`` are then no signal."""

    def passes(node: Node) -> bool:
        return node.effect in _KEEPING_A_MASK or node.op == "LogSoftmax"

    joining = [
        node for node in upstream(graph, unlabelled([value]), passes, Along.DATA).nodes if node.effect not in SCALING
    ]
    put_in = [operand for node in joining for operand in node.data_inputs]
    operands = [operand for operand in (value, *put_in) if operand not in computed]
    for source in graph.floats(upstream(graph, unlabelled(operands), passes, Along.DATA).values):
        if _is_a_mask_value(graph, source) or (source in graph.inputs and value in computed):
            return True
    return False


def _is_a_mask_value(graph: Graph, value: str) -> bool:
    """Whether a constant holds huge numbers and otherwise zeros. One that is added everywhere is only an offset."""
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
    def __init__(self, graph: Graph, ranges: Ranges, precision: Format, *, clamp_keeps_infinity: bool) -> None:
        self._clamp_keeps_infinity = clamp_keeps_infinity
        self._graph = graph
        self._ranges = ranges
        self._huge = precision.largest / 4
        self._clamp = precision.mask_limit

    def from_constant(self, name: str) -> Mask | None:
        seen = self._ranges[name]
        is_negative = seen.min < -self._huge or seen.infinite
        is_positive = seen.max > self._huge
        if is_negative == is_positive:
            return None
        return self._trace(name, Sign.NEGATIVE if is_negative else Sign.POSITIVE, seen.peak > self._clamp)

    def from_input(self, name: str, computed: Container[str]) -> Mask | None:
        """An input that is added to attention's scores is a mask, even if calibration saw it mask nothing."""
        seen = self._ranges.get(name)
        is_bias = seen is not None and -self._huge <= seen.min < seen.max
        if is_bias or self._graph.opset < _FIRST_OPSET_TO_CLAMP or name in self._graph.outputs:
            return None
        mask = self._trace(name, Sign.NEGATIVE, needs_clamp=True)
        if mask is None or any(node.effect in SCALING | {Effect.SUBTRACT, Effect.SIGN} for node in mask.nodes):
            return None
        addends = [value for node in mask.nodes if node.effect is Effect.ADD for value in node.inputs]
        meets_scores = any(value in computed and value not in mask.signs for value in addends)
        enters_attention = any(node.effect in HEAVY for node in mask.nodes)
        return mask if meets_scores or enters_attention else None

    def _trace(self, source: str, sign: Sign, needs_clamp: bool) -> Mask | None:
        """Follow a huge value. It is a mask if every path ends in a Softmax, or in a harmless test."""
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
        found = set()
        for position, value in enumerate(node.inputs):
            use = Use(node, position)
            is_type_only = node.effect is Effect.CAST and not node.operator.reads_data_at(position)
            if signs.get(value) and not is_type_only and not self._is_harmless(use) and not self._is_end(use, signs):
                found.add(Sign(signs[value] * self._factor(use)))
        if not found:
            return {}
        sign = found.pop() if len(found) == 1 else Sign.LOST
        return dict.fromkeys(self._graph.floats(node.outputs), sign)

    def _is_end(self, use: Use, signs: Mapping[str, Sign]) -> bool:
        node, position = use
        return position in node.operator.masks and signs[node.inputs[position]] is Sign.NEGATIVE

    def _is_harmless(self, use: Use) -> bool:
        """Whether the consumer gives the same answer for a clamped mask."""
        node, position = use
        if node.effect is Effect.COMPARE:
            other = self._graph.scalar(node.inputs[1 - position])
            if other is None:
                return False
            return self._clamp_keeps_infinity if math.isinf(other) else abs(other) < self._clamp / _MOST_SHRINKING
        return node.effect is Effect.SHAPE or (node.op == "Cast" and node.attribute("to") == TensorProto.BOOL)

    def _factor(self, use: Use) -> Sign:
        """Whether the consumer passes the huge value on, negates it, or does anything else."""
        node, position = use
        if not self._graph.floats(node.outputs):
            return Sign.LOST
        if node.op == "Neg" or (node.effect is Effect.SUBTRACT and position == _SUBTRAHEND):
            return Sign.NEGATIVE
        if node.effect in PASSING or node.effect in (Effect.ADD, Effect.SUBTRACT, Effect.SCATTER):
            return Sign.POSITIVE
        if node.effect is Effect.BOUND and len(node.inputs) > 1:  # not Relu, which drops it
            return Sign.POSITIVE
        if node.effect is Effect.MULTIPLY:
            return self._sign_of_multiplier(node.inputs[1 - position], node.inputs[position])
        if node.effect is Effect.DIVIDE and position == NUMERATOR:
            divisor = self._ranges.get(node.inputs[DIVISOR])
            if divisor is not None and divisor.min >= 1 and divisor.max <= _MOST_SHRINKING:
                return Sign.POSITIVE
        return Sign.LOST

    def _sign_of_multiplier(self, multiplier: str, huge: str) -> Sign:
        seen = self._ranges.get(multiplier)
        if seen is None or seen.peak == 0:
            # It is a padding mask, of which calibration saw only zeros, so its sign must come from the graph:
            # exporters write either `(1 - mask) * -1e9` or `(mask - 1) * 1e9`.
            is_positive = self._graph.is_foldable(huge) and huge in self._ranges and self._ranges[huge].min > 0
            return Sign.NEGATIVE if is_positive and self._subtracts_one(multiplier) else Sign.POSITIVE
        if not 1 / _MOST_SHRINKING <= seen.peak <= 1:
            return Sign.LOST
        if seen.min >= 0:
            return Sign.POSITIVE
        return Sign.NEGATIVE if seen.max <= 0 else Sign.LOST

    def _subtracts_one(self, value: str) -> bool:
        node = self._graph.real_producer(value)
        return node is not None and node.effect is Effect.SUBTRACT and self._graph.scalar(node.inputs[_SUBTRAHEND]) == 1


def _agreeing(old: Sign, new: Sign) -> Sign:
    return old if old is new else Sign.LOST
