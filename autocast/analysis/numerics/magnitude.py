"""How large a value can get on other inputs than calibration's, and whether that matters to its consumers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autocast.analysis.cost.work import Work
from autocast.analysis.numerics.lengths import LONG_SEQUENCE, has_upper_limit, long_sums
from autocast.analysis.numerics.ranges import Range, Ranges
from autocast.analysis.trunk import bare_products
from autocast.ir.dataflow import Direction, destinations, origins, solve
from autocast.ir.graph import Graph
from autocast.ir.node import Node, Use
from autocast.ir.operators import BIAS, DIVISOR, HEAVY, NUMERATOR, PASSING, TOTALLING, Effect

HEADROOM = 4  # inputs may be this many times larger than any in the calibration data
_SATURATED = 20  # Tanh, Sigmoid and Erf are flat beyond this
_HIGHEST_POWER = 16
_IN_A_DISPARITY = PASSING | {Effect.ADD, Effect.MULTIPLY, Effect.BOUND, Effect.ACTIVATE, Effect.SATURATE, Effect.MIX}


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
    is_remote: bool = False  # so far from the data that no product with weights is given up for it


class Extrapolation:
    """Follows what grows faster than the inputs do: powers, exponentials, inverses, long sums and hidden constants."""

    def __init__(self, graph: Graph, ranges: Ranges, work: Work, largest: float) -> None:
        self._graph = graph
        self._ranges = ranges
        self._work = work
        self._largest = largest
        self._most_terms = dict(long_sums(graph))
        self._products = set(bare_products(graph))

    def peaks(self, totals: Iterable[str]) -> dict[str, Peak]:
        """``totals`` are the states to which each step adds."""
        seeds = {
            state: Peak(self._ranges[state].peak * LONG_SEQUENCE, f"the total '{state}'", is_remote=True)
            for state in totals
            if state in self._ranges and any(node in self._products for node in self._readers_of_a_total(state))
        }
        starts = [node for node in self._graph.nodes if self._own_peak(node)]
        return solve(self._graph, Direction.FORWARD, seeds, self._output_peaks, _widen, starts)

    def _readers_of_a_total(self, state: str) -> list[Node]:
        return destinations(self._graph, state, lambda node: node.operator.grows_with(0) or node.op == "Gemm")

    def _output_peaks(self, node: Node, peaks: Mapping[str, Peak]) -> dict[str, Peak]:
        candidates = [self._own_peak(node)]
        for position, value in enumerate(node.inputs):
            if value in peaks and (factor := self._gain(node, position)):
                candidates.append(peaks[value]._replace(magnitude=peaks[value].magnitude * factor))
        largest = max(filter(None, candidates), default=None)
        return {} if largest is None else dict.fromkeys(self._graph.floats(node.outputs), largest)

    def _own_peak(self, node: Node) -> Peak | None:
        """The peak that arises in the node itself."""
        if not self._graph.floats(node.outputs):
            return None
        seen = self._ranges.get(node.outputs[0])
        if node.effect is Effect.EXP:
            if seen is None:
                return None
            magnitude = min(seen.peak, self._largest) ** HEADROOM  # exp(4 x) = exp(x) ** 4
            return Peak(magnitude, f"the {node.op} '{node.name}'") if magnitude > 1 else None
        if node in self._most_terms:
            terms = self._work.depth(node)
            if seen is None or not terms:
                return Peak(math.inf, f"the long sum '{node.name}'", True) if node.effect is Effect.SUM else None
            return Peak(seen.peak * self._most_terms[node] / terms, f"the long sum '{node.name}'", is_remote=True)
        power = self._graph.power(node) or 1
        if 1 < power <= _HIGHEST_POWER and seen is not None:
            return Peak(seen.peak * HEADROOM**power, f"the power '{node.name}'")
        return self._peak_of_an_inverse(node) or self._hidden_peak(node)

    def _peak_of_an_inverse(self, node: Node) -> Peak | None:
        """A divisor that the network gives may fall to its guard. That of a norm falls only with what it divides."""
        graph = self._graph
        if node.effect is not Effect.DIVIDE and graph.power(node) != -1:
            return None
        guard = graph.real_producer(node.inputs[-1] if node.effect is Effect.DIVIDE else node.inputs[0])
        if guard is None or guard.effect not in (Effect.ADD, Effect.BOUND):
            return None
        least = max(graph.scalar(value) or 0 for value in guard.inputs[:2])
        sources = origins(graph, guard.outputs[0], lambda each: each.effect in _IN_A_DISPARITY)
        if least <= 0 or not any(
            graph.producers[value].effect in HEAVY for value in sources if value in graph.producers
        ):
            return None
        numerator = self._ranges.get(node.inputs[NUMERATOR]) if node.effect is Effect.DIVIDE else Range(1, 1)
        if numerator is None:
            return None
        return Peak(numerator.peak / least, f"the division '{node.name}'", is_remote=True)

    def _hidden_peak(self, node: Node) -> Peak | None:
        """A huge input that a Where never chose, or that was only ever multiplied by zero."""
        if node.op != "Where" and node.effect is not Effect.MULTIPLY:
            return None
        peaks = {value: self._ranges[value].peak for value in node.inputs if value in self._ranges}
        huge = [Peak(peak, f"the huge '{value}'") for value, peak in peaks.items() if peak > self._largest]
        return max(huge) if huge and (node.op == "Where" or 0 in peaks.values()) else None

    def _gain(self, node: Node, position: int) -> float:
        """The factor by which the node passes this input's peak on; 0 if it does not."""
        if node.effect is Effect.MULTIPLY or (node in self._products and position < BIAS < len(node.inputs) + 1):
            other = self._ranges.get(node.inputs[1 - position])
            return other.peak if other is not None and other.peak else 1
        if node.effect is Effect.DIVIDE:
            divisor = self._graph.scalar(node.inputs[DIVISOR])
            return 1 / abs(divisor) if divisor else 0
        reduces = node.effect in TOTALLING or node.effect is Effect.EXTREME or node.op == "LogSoftmax"
        return reduces or node in self._products or (node.operator.grows_with(position) and not has_upper_limit(node))


def _widen(old: Peak, new: Peak) -> Peak:
    """A peak that grows around a loop at least doubles, so that the solver soon ends."""
    if new.magnitude <= old.magnitude:
        return old
    return new._replace(magnitude=max(new.magnitude, 2 * old.magnitude))
