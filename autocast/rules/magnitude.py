"""Predicts how large a tensor can become on inputs that calibration never saw.

FP16 ends at 65,504. The basic rule keeps a tensor in FP32 if calibration saw it above a quarter of that, which leaves
room for inputs ``HEADROOM`` (4) times as large. That margin is enough only for a tensor that is proportional to the
inputs. These are not:

    tensor                    peak in calibration    peak in use
    exp(x)                    100                    1e8, when x is 4 times as large
    x ** 3                    2,000                  128,000, when x is 4 times as large
    a sum over all pixels     200 at 16 x 16         819,200 at 1024 x 1024
    380 / (relu(h) + 1e-4)    40                     3.8e6, when h is 0

This module holds three analyses. They decide nothing: the rules in ``limits.py``, ``digits.py`` and ``roles.py`` do.

1. ``growing_values`` finds the tensors whose values grow with the length of a *free axis*, which is an axis whose size
   the model does not fix. Positions, lengths and sums over such an axis are examples. It needs only the graph.
2. ``Extrapolation`` estimates a peak for each node like those in the table, and carries that peak forward through the
   graph. It starts from the measured ranges.
3. ``saturation_points`` finds the tensors whose overflow does no harm, because they only feed a Tanh, Sigmoid or Erf.

The estimates are heuristics for plausible inputs, and not bounds. Interval arithmetic would give true bounds, but after
a few layers those exceed FP16 for every tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from autocast.graph.dataflow import (
    Along,
    Direction,
    computed_values,
    destinations,
    downstream,
    learned_values,
    once_per_graph,
    origins,
    outputs_of,
    solve,
    unlabelled,
    upstream,
)
from autocast.graph.graph import Graph
from autocast.graph.node import Node, Use
from autocast.graph.operators import BIAS, DIVISOR, NUMERATOR, PASSING, TOTALLING, Effect
from autocast.graph.patterns import IN_ATTENTION, applies_attention_weights
from autocast.graph.ranges import HEADROOM, Range, Ranges
from autocast.graph.work import Work, reduced_axes

# 1. Tensors that grow with the length of a free axis

# The sizes that a free axis is assumed to reach in use. Both are chosen: a long context, and a megapixel.
_LONG_SEQUENCE = 32_768  # tokens, or steps of a recurrence
LARGE_IMAGE = 1 << 20  # pixels, or samples of audio

_RANGE_LIMIT = 1  # the position of Range's input `limit`
_IN_A_SOFTMAX = IN_ATTENTION | {Effect.CARRY, Effect.EXP}  # including one that is decomposed with Exp and Div


def growing_values(graph: Graph) -> dict[str, Node]:
    """Return the tensors whose values grow with the length of a free axis, each with the node where that starts.

    Growth starts at a Shape, a Range, a CumSum or a long sum. It passes through the operators whose output is large
    when their input is, and so ends at a norm, a Softmax or an upper limit.
    """

    def transfer(node: Node, growing: Mapping[str, Node]) -> dict[str, Node]:
        for position, value in enumerate(node.inputs):
            if value in growing and _passes_growth_on(node, position):
                return dict.fromkeys(filter(None, node.outputs), growing[value])
        return {}

    counters = [node for node in graph.nodes if _counts_a_free_axis(graph, node)]
    sums = [node for node, _ in _long_sums(graph)]
    return solve(graph, Direction.FORWARD, outputs_of(counters + sums), transfer)


def sums_a_free_axis(graph: Graph, reduction: Node) -> bool:
    """Whether a Reduce operator covers an axis of unknown size. Unknown axes and unknown shapes count as that."""
    shape = graph.shape(reduction.inputs[0])
    if shape is None:
        return True
    axes = reduced_axes(graph, reduction)
    summed = shape if axes is None else [shape[axis] for axis in axes if -len(shape) <= axis < len(shape)]
    return not all(isinstance(size, int) for size in summed)


@once_per_graph
def unnormalized_matmuls(graph: Graph) -> Iterator[Node]:
    """Yield the MatMul, Gemm and Einsum nodes that multiply two activations outside softmax attention.

    Gram matrices, pairwise distances and linear attention are examples. Nothing keeps their results in range, so the
    rules treat them as ordinary arithmetic, and may keep them in FP32 although they are compute-bound.

    The two MatMuls of softmax attention are left out: the first ends in a Softmax, and the second takes a weighted
    mean.
    """
    matmuls = [node for node in graph.nodes if node.op in ("MatMul", "Gemm", "Einsum")]
    matmuls = [node for node in matmuls if not any(map(graph.is_foldable, node.inputs[:2]))]
    if not matmuls:
        return

    def in_softmax(node: Node) -> bool:
        return node.effect in _IN_A_SOFTMAX

    # An Exp counts as a Softmax here, because it may be the core of a decomposed one.
    softmaxes = [node for node in graph.nodes if node.effect in (Effect.SOFTMAX, Effect.EXP)]
    scores = upstream(graph, unlabelled(node.inputs[0] for node in softmaxes), in_softmax, Along.DATA).values
    weights = downstream(graph, outputs_of(softmaxes), in_softmax, Along.DATA).values

    # But its results add up to 1 only after a division, unless its input comes from a LogSoftmax.
    normalized = outputs_of(node for node in softmaxes if node.effect is Effect.SOFTMAX)
    exponentials = [node for node in softmaxes if node.effect is Effect.EXP and node.inputs[0] not in normalized]
    undivided = downstream(graph, outputs_of(exponentials), lambda node: node.effect in PASSING | TOTALLING).values

    computed = computed_values(graph)
    for node in matmuls:
        takes_weighted_mean = any(value in weights and value not in undivided for value in node.inputs[:2])
        is_attention = takes_weighted_mean or node.outputs[0] in scores
        if not is_attention and not computed.isdisjoint(node.inputs):
            yield node


@once_per_graph
def _long_sums(graph: Graph) -> Iterator[tuple[Node, int]]:
    """Yield the ReduceSums and MatMuls that sum over a free axis, each with the number of terms to assume."""
    for node in graph.nodes:
        if node.effect is Effect.SUM and sums_a_free_axis(graph, node):
            yield node, LARGE_IMAGE

    # A MatMul's free axis holds pixels if some input looks like an image, with two free axes besides the batch.
    shapes = (graph.shape(name) or () for name in graph.fp32_among(graph.inputs))
    has_pixels = any(len(shape) >= 4 and sum(not isinstance(size, int) for size in shape[1:]) >= 2 for shape in shapes)
    terms = LARGE_IMAGE if has_pixels else _LONG_SEQUENCE

    unnormalized = set(unnormalized_matmuls(graph))
    learned = learned_values(graph)
    declared = Work(graph, {})  # without measured shapes, it knows a node's depth only if the model fixes that
    for node in graph.nodes:
        if (
            not node.is_compute_bound
            or any(map(graph.is_foldable, node.inputs[:2]))
            or declared.depth(node) is not None
        ):
            continue
        # Attention's scores usually sum over a head's features, whose number inference may merely have lost.
        # They sum over positions in two cases: in attention between channels, whose scores have a fixed size,
        # and where one operand holds nothing learned, such as a triangle of ones that gives running totals.
        may_be_scores = node.op in ("MatMul", "Einsum") and not applies_attention_weights(graph, node)
        is_between_channels = all(isinstance(side, int) for side in (graph.shape(node.outputs[0]) or (None,))[-2:])
        sums_positions = is_between_channels or not learned.issuperset(node.inputs)
        if node in unnormalized or (may_be_scores and sums_positions):
            yield node, terms


def _counts_a_free_axis(graph: Graph, node: Node) -> bool:
    """Whether the node gives a length, positions or running totals for an axis of unknown size."""
    if node.op == "Range":
        return not graph.is_foldable(node.inputs[_RANGE_LIMIT])
    return node.effect in (Effect.CUMULATE, Effect.SHAPE) and graph.static_shape(node.inputs[0]) is None


def _passes_growth_on(node: Node, position: int) -> bool:
    """Whether the node's output is large when this input is. A Min, or a Clip with a maximum, stops that."""
    has_upper_limit = node.op == "Min" or (node.op == "Clip" and bool(node.input(2) or node.attribute("max")))
    return node.operator.grows_with(position) and not has_upper_limit


# 2. Peaks on other inputs

_MAX_POWER = 16  # a Pow with a higher exponent is not extrapolated
# The operators that may lie between a layer's output and a divisor that the layer predicts, such as a disparity.
_IN_A_PREDICTION = PASSING | {Effect.ADD, Effect.MULTIPLY, Effect.BOUND, Effect.ACTIVATE, Effect.SATURATE, Effect.MIX}


class Peak(NamedTuple):
    """A magnitude that a tensor may reach on other inputs."""

    magnitude: float
    cause: str  # completes the message "on other data 'x' may overflow, through ..."
    # A speculative peak assumes inputs far from the calibration data. That justifies FP32 for cheap nodes,
    # but not for a MatMul or Conv with weights. See `limits.possible_overflows`.
    is_speculative: bool = False


class Extrapolation:
    """Estimates the peaks of the tensors that grow faster than the model's inputs, and of those computed from them.

    A peak starts at one of the nodes that ``_peak_starting_at`` lists. Each later node multiplies it by a gain, and a
    gain of 0 ends it. In ``y = Tanh(0.5 * Exp(h))``, an Exp that reached 100 gets the peak 1e8, the Mul 5e7, and y
    none.

    ``largest`` is the largest finite number of the 16-bit format.
    """

    def __init__(self, graph: Graph, ranges: Ranges, work: Work, largest: float) -> None:
        self._graph = graph
        self._ranges = ranges
        self._work = work
        self._largest = largest
        self._assumed_terms = dict(_long_sums(graph))
        self._matmuls = set(unnormalized_matmuls(graph))

    def peaks(self, accumulators: Iterable[str]) -> dict[str, Peak]:
        """Return the peak of each tensor that has one. ``accumulators`` names the states to which each step adds.

        Such a state is assumed to grow with the number of steps only if an unnormalized MatMul reads it, as in linear
        attention. A cache that is filled by adding into empty slots does not grow, and softmax attention reads that.
        """

        def keeps_the_total(node: Node) -> bool:
            return node.operator.grows_with(0) or node.op == "Gemm"

        seeds = {}
        for state in accumulators:
            readers = destinations(self._graph, state, keeps_the_total)
            if state in self._ranges and not self._matmuls.isdisjoint(readers):
                magnitude = self._ranges[state].peak * _LONG_SEQUENCE
                seeds[state] = Peak(magnitude, f"the total '{state}'", is_speculative=True)
        starts = [node for node in self._graph.nodes if self._peak_starting_at(node)]
        return solve(self._graph, Direction.FORWARD, seeds, self._output_peaks, _widen, starts)

    def _output_peaks(self, node: Node, peaks: Mapping[str, Peak]) -> dict[str, Peak]:
        """Give the node's outputs the largest of the node's own peak and its inputs' peaks times their gains."""
        candidates = [self._peak_starting_at(node)]
        for position, value in enumerate(node.inputs):
            if value in peaks and (gain := self._gain(node, position)):
                candidates.append(peaks[value]._replace(magnitude=peaks[value].magnitude * gain))
        largest = max(filter(None, candidates), default=None)
        return {} if largest is None else dict.fromkeys(self._graph.fp32_among(node.outputs), largest)

    def _peak_starting_at(self, node: Node) -> Peak | None:
        """Return the node's own peak, if it is an exponential, a long sum, a power or an inverse, or hides an input."""
        if not self._graph.fp32_among(node.outputs):
            return None
        seen = self._ranges.get(node.outputs[0])
        if node.effect is Effect.EXP:
            if seen is None:
                return None
            magnitude = min(seen.peak, self._largest) ** HEADROOM  # exp(4 * x) = exp(x) ** 4
            return Peak(magnitude, f"the {node.op} '{node.name}'") if magnitude > 1 else None
        if node in self._assumed_terms:
            # The sum grows in proportion to its number of terms. Without a measurement, a ReduceSum may reach anything.
            cause, terms = f"the long sum '{node.name}'", self._work.depth(node)
            if seen is None or not terms:
                return Peak(math.inf, cause, is_speculative=True) if node.effect is Effect.SUM else None
            return Peak(seen.peak * self._assumed_terms[node] / terms, cause, is_speculative=True)
        power = self._graph.power(node) or 1
        if 1 < power <= _MAX_POWER and seen is not None:
            return Peak(seen.peak * HEADROOM**power, f"the power '{node.name}'")
        return self._peak_of_an_inverse(node) or self._hidden_peak(node)

    def _peak_of_an_inverse(self, node: Node) -> Peak | None:
        """Return ``peak(a) / epsilon`` for ``a / (d + epsilon)`` or ``a / max(d, epsilon)``, if a layer predicts ``d``.

        A predicted ``d`` can fall to zero whatever ``a`` is. The divisor of a norm is different: it comes from a
        reduction of ``a``, so it is small only when ``a`` is small too.
        """
        graph = self._graph
        is_division = node.effect is Effect.DIVIDE
        if not is_division and graph.power(node) != -1:
            return None
        guard = graph.real_producer(node.inputs[DIVISOR if is_division else 0])
        if guard is None or guard.effect not in (Effect.ADD, Effect.BOUND):
            return None
        epsilon = max(graph.scalar(value) or 0 for value in guard.inputs[:2])
        sources = origins(graph, guard.outputs[0], lambda each: each.effect in _IN_A_PREDICTION)
        is_predicted = any(graph.producers[value].is_compute_bound for value in sources if value in graph.producers)
        numerator = self._ranges.get(node.inputs[NUMERATOR]) if is_division else Range(1, 1)
        if epsilon <= 0 or not is_predicted or numerator is None:
            return None
        return Peak(numerator.peak / epsilon, f"the division '{node.name}'", is_speculative=True)

    def _hidden_peak(self, node: Node) -> Peak | None:
        """Return the peak of a huge input of a Where, or of a Mul whose other factor was always zero.

        The measured output may never have shown that input: ``Where(padding, -1e9, x)`` looks harmless until some
        input has padding.
        """
        if node.op != "Where" and node.effect is not Effect.MULTIPLY:
            return None
        peaks = {value: self._ranges[value].peak for value in node.inputs if value in self._ranges}
        huge = [Peak(peak, f"the huge '{value}'") for value, peak in peaks.items() if peak > self._largest]
        return max(huge) if huge and (node.op == "Where" or 0 in peaks.values()) else None

    def _gain(self, node: Node, position: int) -> float:
        """Return the factor by which the node multiplies the peak of this input, or 0 if the peak ends here."""
        is_matmul = node in self._matmuls
        is_matmul_factor = is_matmul and position < BIAS and len(node.inputs) > 1
        if node.effect is Effect.MULTIPLY or is_matmul_factor:
            other = self._ranges.get(node.inputs[1 - position])
            return other.peak if other is not None and other.peak else 1
        if node.effect is Effect.DIVIDE:
            # A varying divisor usually normalises the numerator, as a count does a sum.
            divisor = self._graph.scalar(node.inputs[DIVISOR])
            return 1 / abs(divisor) if divisor else 0
        reduces = node.effect in TOTALLING or node.effect is Effect.EXTREME or node.op == "LogSoftmax"
        return 1 if reduces or is_matmul or _passes_growth_on(node, position) else 0


def _widen(old: Peak, new: Peak) -> Peak:
    """Merge two peaks of one tensor. One that grows around a loop at least doubles, so that the solver terminates."""
    if new.magnitude <= old.magnitude:
        return old
    return new._replace(magnitude=max(new.magnitude, 2 * old.magnitude))


# 3. Overflows that do no harm

_SATURATED = 20  # Tanh, Sigmoid and Erf are flat for inputs beyond this magnitude


def saturation_points(graph: Graph, ranges: Ranges) -> dict[str, float]:
    """Return, for each tensor that only feeds Tanh, Sigmoid or Erf nodes, the magnitude at which those saturate.

    All values beyond a tensor's point give the same results, and so does infinity. If the point lies within the format,
    the tensor may therefore overflow. The usual case is the cube in a GELU's ``tanh(0.8 * (x + 0.045 * x**3))``.

    The analysis walks backward from each saturating node. A Mul by a constant divides the point by that constant,
    and an Add raises it by the peak of the other term. Any other consumer needs the true value, so there is no point.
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
        for value in graph.fp32_among(node.inputs):
            producer = graph.real_producer(value)
            # A MatMul or Conv must not overflow: a partial sum could end at the wrong infinity, or at NaN.
            if producer is not None and not producer.is_compute_bound:
                found[value] = max(point_for(use, points) for use in graph.uses(value))
        return {value: point for value, point in found.items() if point < math.inf}

    saturating = [node for node in graph.nodes if node.effect is Effect.SATURATE]
    return solve(graph, Direction.BACKWARD, {}, transfer, starts=saturating)
