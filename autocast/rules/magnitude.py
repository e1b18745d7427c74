"""How large a value can get on other inputs than calibration's, and whether that matters to its consumers."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from autocast.graph.dataflow import (
    Along,
    Direction,
    computed_values,
    destinations,
    downstream,
    feeding_heavy_operators,
    float_inputs_of,
    learned_values,
    once_per_graph,
    origins,
    outputs_of,
    reads_values,
    solve,
    upstream,
)
from autocast.graph.graph import Graph
from autocast.graph.node import Node, Use
from autocast.graph.operators import BIAS, DIVISOR, EXACT, HEAVY, NUMERATOR, PASSING, QUANTIZING, TOTALLING, Effect
from autocast.graph.patterns import applies_attention_weights, around_softmaxes
from autocast.graph.ranges import HEADROOM, Range, Ranges
from autocast.graph.work import Work, reduced_axes

# The trunk of a network: its heavy operators and the layers between them, where 16 bits pay.

_SAFE_ANYWHERE = EXACT | QUANTIZING | {Effect.INTERFACE, Effect.CAST, Effect.SHAPE, Effect.NORMALIZE}
_ENDING_A_LAYER = _SAFE_ANYWHERE | {Effect.ADD, Effect.ACTIVATE, Effect.SATURATE, Effect.SOFTMAX}


@once_per_graph
def bare_products(graph: Graph) -> Iterator[Node]:
    """The products of activations, but for attention's: its scores end in a Softmax, and its weights add up to 1."""
    products = [node for node in graph.nodes if node.op in ("MatMul", "Gemm", "Einsum")]
    products = [node for node in products if not any(map(graph.is_foldable, node.inputs[:2]))]
    if not products:
        return
    scores, weights = around_softmaxes(graph)
    computed = computed_values(graph)
    logarithms = outputs_of(node for node in graph.nodes if node.effect is Effect.SOFTMAX)
    exponentials = [node for node in graph.nodes if node.effect is Effect.EXP and node.inputs[0] not in logarithms]
    undivided = downstream(graph, outputs_of(exponentials), lambda node: node.effect in PASSING | TOTALLING).values
    for node in products:
        has_weights = any(value in weights and value not in undivided for value in node.inputs[:2])
        is_attention = has_weights or node.outputs[0] in scores
        if not is_attention and not computed.isdisjoint(node.inputs):
            yield node


def outside_the_trunk(graph: Graph, in_masks: Collection[Node]) -> list[Node]:
    """Light arithmetic before the first heavy operator, after the last or on a side branch, and what hands it on."""
    heavy = [node for node in graph.nodes if node.effect in HEAVY]
    if not heavy:
        return []
    learned = learned_values(graph)
    lookups = [node for node in graph.nodes if node.effect is Effect.SELECT and graph.is_weight(node.inputs[0])]
    sources = [*heavy, *(node for node in lookups if node.inputs[0] in learned)]
    computed = downstream(graph, outputs_of(sources), reads_values)
    trunk = {*sources, *feeding_heavy_operators(graph).intersection(computed.nodes)}
    for node in graph.nodes:
        varying = [value for value in graph.floats(node.data_inputs) if not graph.is_foldable(value)]
        if node.effect in _ENDING_A_LAYER and varying and all(graph.producers[value] in trunk for value in varying):
            trunk.add(node)

    trunk.update(in_masks)
    for node in reversed(graph.nodes if in_masks else ()):  # what only makes a mask holds zeros and ones
        readers = [reader for value in graph.floats(node.outputs) for reader in graph.consumers(value)]
        if readers and all(reader in in_masks for reader in readers):
            trunk.add(node)

    def is_outside(node: Node) -> bool:
        return node not in trunk and not all(map(graph.is_foldable, node.outputs))

    arithmetic = [node for node in graph.nodes if node.effect not in _SAFE_ANYWHERE and is_outside(node)]
    # A table of such numbers must not be rounded first.
    arithmetic += [node for node in lookups if is_outside(node)]
    handing_on = downstream(
        graph, outputs_of(arithmetic), lambda node: node.effect in EXACT and is_outside(node), Along.DATA
    )
    return [*arithmetic, *handing_on.nodes]


# Values that grow with a sequence's length, which calibration may have seen only short.

LONG_SEQUENCE = 32_768
LARGE_IMAGE = 1 << 20  # pixels, or samples of audio
_RANGE_LIMIT = 1


def positions_needing_digits(graph: Graph) -> dict[Node, Node]:
    """The nodes that take positions or a length to a difference, a divisor or a Softmax, each with that consumer."""
    growing = growing_values(graph)
    consumers = [node for node in graph.nodes if _needs_digits(node, growing)]
    sinks = float_inputs_of(graph, consumers)
    before = upstream(graph, sinks, lambda node: any(value in growing for value in node.outputs), Along.FLOATS)
    return {node: node for node in consumers} | before.nodes


@once_per_graph
def long_sums(graph: Graph) -> Iterator[tuple[Node, int]]:
    """The sums and products over a free axis, each with the most terms that it is taken to have."""
    yield from (
        (node, LARGE_IMAGE) for node in graph.nodes if node.effect is Effect.SUM and sums_a_free_axis(graph, node)
    )
    # An image has two axes that may be free.
    shapes = (graph.shape(name) or () for name in graph.floats(graph.inputs))
    has_pixels = any(len(shape) >= 4 and sum(not isinstance(size, int) for size in shape[1:]) >= 2 for shape in shapes)
    bare, declared, learned = set(bare_products(graph)), Work(graph, {}), learned_values(graph)
    for node in graph.nodes:
        if node.effect not in HEAVY or any(map(graph.is_foldable, node.inputs[:2])) or declared.depth(node) is not None:
            continue
        # Attention between channels sums over positions, and so does a matrix of ones.
        is_between_channels = all(isinstance(side, int) for side in (graph.shape(node.outputs[0]) or (None,))[-2:])
        is_scores = node.op in ("MatMul", "Einsum") and not applies_attention_weights(graph, node)
        if node in bare or (is_scores and (is_between_channels or not learned.issuperset(node.inputs))):
            yield node, LARGE_IMAGE if has_pixels else LONG_SEQUENCE


def sums_a_free_axis(graph: Graph, reduction: Node) -> bool:
    shape = graph.shape(reduction.inputs[0])
    if shape is None:
        return True
    axes = reduced_axes(graph, reduction)
    summed = shape if axes is None else [shape[axis] for axis in axes if -len(shape) <= axis < len(shape)]
    return not all(isinstance(size, int) for size in summed)


def averages_a_free_axis(graph: Graph, mean: Node) -> bool:
    if mean.op == "AveragePool":
        return False
    shape = graph.shape(mean.inputs[0])
    if mean.op == "GlobalAveragePool":
        return shape is None or not all(isinstance(size, int) for size in shape[2:])
    if shape is None and reduced_axes(graph, mean) == [-1]:
        return False  # inference has lost the shape, and this is what a norm over features looks like
    return sums_a_free_axis(graph, mean)


def growing_values(graph: Graph) -> dict[str, Node]:
    def transfer(node: Node, growing: Mapping[str, Node]) -> dict[str, Node]:
        for position, value in enumerate(node.inputs):
            if value in growing and node.operator.grows_with(position) and not has_upper_limit(node):
                return dict.fromkeys(filter(None, node.outputs), growing[value])
        return {}

    counters = [node for node in graph.nodes if _counts(graph, node)] + [node for node, _ in long_sums(graph)]
    return solve(graph, Direction.FORWARD, outputs_of(counters), transfer)


def has_upper_limit(node: Node) -> bool:
    return node.op == "Min" or (node.op == "Clip" and bool(node.input(2) or node.attribute("max")))


def _counts(graph: Graph, node: Node) -> bool:
    """Whether the node gives a length, positions or running totals whose number is not known in advance."""
    if node.op == "Range":
        return not graph.is_foldable(node.inputs[_RANGE_LIMIT])
    return node.effect in (Effect.CUMULATE, Effect.SHAPE) and graph.static_shape(node.inputs[0]) is None


def _needs_digits(node: Node, growing: Mapping[str, Node]) -> bool:
    if node.effect is Effect.DIVIDE:
        return node.inputs[DIVISOR] in growing
    if node.effect is Effect.SUBTRACT:
        return all(value in growing for value in node.inputs)
    return (node.effect is Effect.SOFTMAX or node.operator.power == -1) and node.inputs[0] in growing


# How large a value can get on other inputs than calibration's, and whether that matters to its consumers.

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
