"""How large a value can get on other inputs than calibration's, and whether that matters to its consumers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from autocast.analysis.numerics.divisors import Divisors
from autocast.analysis.numerics.ranges import Ranges
from autocast.ir.dataflow import Direction, solve
from autocast.ir.graph import Graph
from autocast.ir.node import Node, Use
from autocast.ir.operators import ADDING, DIVISOR, HEAVY, NUMERATOR, PASSING, TOTALLING, Effect

HEADROOM = 4  # inputs may be this many times larger than any in the calibration data
_SATURATED = 20  # Tanh, Sigmoid and Erf are flat beyond this
_HIGHEST_POWER = 16
_KEEPING_MAGNITUDE = PASSING | ADDING | {Effect.MULTIPLY, Effect.SIGN, Effect.ACTIVATE}


def grows_with(node: Node, position: int) -> bool:
    """Whether the node's output is large when this input is."""
    if node.effect is Effect.DIVIDE:
        return position == NUMERATOR
    if node.effect is Effect.BOUND:
        has_upper_limit = node.op == "Min" or (node.op == "Clip" and (node.input(2) or node.attribute("max")))
        return not has_upper_limit
    keeps_magnitude = node.effect in _KEEPING_MAGNITUDE
    return keeps_magnitude and node.operator.reads_data_at(position)


def saturation_points(graph: Graph, ranges: Ranges) -> dict[str, float]:
    """For values that only go into saturating functions: the magnitude from which all have the same effect.

    Infinity has that effect too, so such a value may overflow, as x^3 does in a GELU.
    """

    def point_for(use: Use, points: Mapping[str, float]) -> float:
        node, position = use
        if node.effect is Effect.SATURATE:
            return _SATURATED
        if not node.outputs or node.outputs[0] not in points:
            return math.inf
        after = points[node.outputs[0]]
        if node.effect is Effect.VIEW:
            return after
        if node.effect not in (Effect.MULTIPLY, Effect.ADD) or len(node.inputs) != 2:
            return math.inf
        other = node.inputs[1 - position]
        if node.effect is Effect.ADD:
            return after + ranges[other].peak if other in ranges else math.inf
        factor = graph.scalar(other)
        return max(after, _SATURATED) / abs(factor) if factor else math.inf

    def transfer(node: Node, points: Mapping[str, float]) -> dict[str, float]:
        found = {}
        for value in graph.floats(node.inputs):
            origin = graph.real_producer(value)
            # A sum that overflows on its way may end at the wrong infinity, or at NaN.
            if origin is not None and origin.effect not in HEAVY:
                found[value] = max(point_for(use, points) for use in graph.uses(value))
        return {value: point for value, point in found.items() if point < math.inf}

    saturating = [node for node in graph.nodes if node.effect is Effect.SATURATE]
    return solve(graph, Direction.BACKWARD, {}, transfer, starts=saturating)


class Peak(NamedTuple):
    """A magnitude that a value may reach, and what would cause it."""

    magnitude: float
    cause: str


class Extrapolation:
    """Follows powers and exponentials of larger inputs, and huge constants that calibration never let through."""

    def __init__(self, graph: Graph, ranges: Ranges, divisors: Divisors, largest: float) -> None:
        self._graph = graph
        self._ranges = ranges
        self._divisors = divisors
        self._largest = largest

    def peaks(self) -> dict[str, Peak]:
        effects = (Effect.EXP, Effect.POWER, Effect.MULTIPLY, Effect.SELECT)
        starts = [node for node in self._graph.nodes if node.effect in effects and self._own_peak(node)]
        return solve(self._graph, Direction.FORWARD, {}, self._output_peaks, _widen, starts)

    def _output_peaks(self, node: Node, peaks: Mapping[str, Peak]) -> dict[str, Peak]:
        candidates = [self._own_peak(node)]
        for position, value in enumerate(node.inputs):
            if value in peaks:
                candidates.append(self._passed_on(node, position, peaks[value]))
        largest = max(filter(None, candidates), default=None)
        return {} if largest is None else dict.fromkeys(self._graph.floats(node.outputs), largest)

    def _own_peak(self, node: Node) -> Peak | None:
        """The peak that arises in the node itself."""
        if node.effect is Effect.EXP:
            return self._peak_of_exp(node)
        power = self._graph.power(node) or 1
        if 1 < power <= _HIGHEST_POWER and node.outputs[0] in self._ranges:
            return Peak(self._ranges[node.outputs[0]].peak * HEADROOM**power, f"the power '{node.name}'")
        return self._hidden_peak(node)

    def _peak_of_exp(self, node: Node) -> Peak | None:
        seen = self._ranges.get(node.outputs[0])
        if seen is not None:
            magnitude = min(seen.peak, self._largest) ** HEADROOM  # exp(4 x) = exp(x) ** 4
        else:
            magnitude = math.inf if self._divisors.is_before_division(node) else 0
        return Peak(magnitude, f"the Exp '{node.name}'") if magnitude > 1 else None

    def _hidden_peak(self, node: Node) -> Peak | None:
        """A huge input that a Where never chose, or that was only ever multiplied by zero."""
        peaks = {value: self._ranges[value].peak for value in node.inputs if value in self._ranges}
        may_hide_an_input = node.op == "Where" or (node.effect is Effect.MULTIPLY and 0 in peaks.values())
        huge = [Peak(peak, f"the huge '{value}'") for value, peak in peaks.items() if peak > self._largest]
        return max(huge) if huge and may_hide_an_input else None

    def _passed_on(self, node: Node, position: int, peak: Peak) -> Peak | None:
        if node.effect is Effect.MULTIPLY:
            other = self._ranges.get(node.inputs[1 - position])
            factor = other.peak if other is not None and other.peak else 1
            return Peak(peak.magnitude * factor, peak.cause)
        if node.effect is Effect.DIVIDE:
            divisor = self._graph.scalar(node.inputs[DIVISOR])
            return Peak(peak.magnitude / abs(divisor), peak.cause) if divisor else None
        reduces = node.effect in TOTALLING or node.effect is Effect.EXTREME or node.op == "LogSoftmax"
        return peak if reduces or grows_with(node, position) else None


def _widen(old: Peak, new: Peak) -> Peak:
    """A peak that grows around a loop at least doubles, so that the solver soon ends."""
    if new.magnitude <= old.magnitude:
        return old
    return Peak(max(new.magnitude, 2 * old.magnitude), new.cause)
