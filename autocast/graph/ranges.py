"""The range of every FP32 tensor: read from a weight, measured, or following from its inputs' ranges."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from autocast.arrays import Format
from autocast.graph.dataflow import Direction, solve
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, EXACT, MOVING, REARRANGING, Effect
from autocast.graph.weights import Array

HEADROOM = 4  # inputs may be this many times larger than any in the calibration data


class FeedId(NamedTuple):
    """Names one feed. Feeds sort by their content first, so that their order in the data breaks no tie."""

    fingerprint: int = 0
    number: int = 0


_NO_FEED = FeedId()


@dataclass(frozen=True, slots=True)
class Range:
    """The values that one tensor held."""

    min: float
    max: float
    mean: float = 0.0  # the smallest mean magnitude of any feed that was not all zeros; 0 if there was none
    nan: bool = False
    peak_feed: FeedId = _NO_FEED  # the feed that set the peak
    smallest_feed: FeedId = _NO_FEED  # the feed that set the mean
    infinite: bool = False  # whether a weight holds infinities, which its bounds leave out
    response: Response | None = None

    @property
    def peak(self) -> float:
        return max(abs(self.min), abs(self.max))

    def scaled(self, exponent: int) -> Range:
        factor = 2.0**exponent
        return replace(self, min=self.min * factor, max=self.max * factor, mean=self.mean * factor)

    def union(self, other: Range) -> Range:
        """Return the range that covers both. The bounds and the feeds do not depend on the order of merging."""
        largest = min(self, other, key=lambda seen: (-seen.peak, seen.peak_feed))
        smallest = min(self, other, key=lambda seen: (seen.mean or math.inf, seen.smallest_feed))
        return Range(
            min=min(self.min, other.min),
            max=max(self.max, other.max),
            mean=smallest.mean,
            nan=self.nan or other.nan,
            peak_feed=largest.peak_feed,
            smallest_feed=smallest.smallest_feed,
            infinite=self.infinite or other.infinite,
            response=self.response or other.response,
        )


class Response(NamedTuple):
    """How a tensor answers feeds that are derived from one of the user's, as multiples of what that feed gives."""

    to_larger: float = 1.0  # its peak
    to_smaller: float = 1.0  # its mean magnitude
    to_alike: float = 1.0  # its mean magnitude, where rows or inputs hardly differ


Ranges = Mapping[str, Range]

_PROBABILITY = Range(0.0, 1.0)
_KEEPING_MAGNITUDE = EXACT | ADDING | {Effect.MULTIPLY, Effect.CAST}


def range_of(chunks: Iterable[Array]) -> Range:
    """The range of a constant. Infinite values are left out of its bounds: every format holds them."""
    least, most = math.inf, -math.inf
    magnitude_sum, count = 0.0, 0
    has_nan = has_infinity = False
    for values in chunks:
        with np.errstate(over="ignore"):
            magnitudes = float(np.abs(values).sum())
        if not math.isfinite(magnitudes):
            has_nan |= bool(np.isnan(values).any())
            has_infinity |= bool(np.isinf(values).any())
            values = values[np.isfinite(values)].astype(np.float64)
            magnitudes = float(np.abs(values).sum())
        if values.size:
            least = min(least, float(values.min()))
            most = max(most, float(values.max()))
            magnitude_sum += magnitudes
            count += values.size
    if not count:
        return Range(0.0, 0.0, nan=has_nan, infinite=has_infinity)
    return Range(least, most, magnitude_sum / count, nan=has_nan, infinite=has_infinity)


def weight_ranges(graph: Graph, known: Container[str] = ()) -> dict[str, Range]:
    """The ranges of the FP32 weights that are not ``known``."""
    tensors = graph.constants | graph.defaults
    return {name: range_of(graph.weights.chunks(tensors[name])) for name in graph.floats(tensors) if name not in known}


def complete(graph: Graph, known: Ranges, guess_for: Format | None = None) -> dict[str, Range]:
    """The known ranges, and those that follow from them.

    Without measurements, give ``guess_for``: a constant that this format cannot hold is then taken to pass
    its magnitude on through the arithmetic that reads it.
    """
    unknown = [node for node in graph.nodes if not all(value in known for value in graph.floats(node.outputs))]
    return solve(graph, Direction.FORWARD, known, partial(_output_ranges, graph, guess_for), starts=unknown)


def _output_ranges(graph: Graph, guess_for: Format | None, node: Node, ranges: Ranges) -> dict[str, Range]:
    found = {}
    for value in graph.floats(node.outputs):
        if value in ranges:
            continue
        candidates = _folded_range(graph, node, value) or _implied_ranges(graph, node, ranges, guess_for is None)
        if not candidates and guess_for is not None:
            candidates = _guessed_ranges(graph, node, ranges, guess_for)
        if candidates:
            found[value] = reduce(Range.union, candidates)
    return found


def _folded_range(graph: Graph, node: Node, value: str) -> list[Range]:
    is_worth_folding = node.op == "ConstantOfShape" or (graph.is_foldable(value) and node.effect not in REARRANGING)
    numbers = graph.small_constant(value) if is_worth_folding else None
    return [] if numbers is None else [range_of([numbers])]


def _implied_ranges(graph: Graph, node: Node, ranges: Ranges, is_measured: bool) -> list[Range]:
    """Ranges whose union is that of the node's output. Calibration relies on this: see ``probes.needs_probe``."""
    inputs = graph.floats(node.data_inputs)
    seen = [ranges[value] for value in inputs if value in ranges]
    if node.op == "Softmax":
        return [_PROBABILITY] if seen else []
    if node.op == "Relu":
        return [replace(each, min=max(each.min, 0), max=max(each.max, 0)) for each in seen]
    if node.op == "MaxPool":
        return seen
    if node.effect in REARRANGING:
        # An input that calibration never saw with values adds none, but one that nobody measured may add any.
        return seen if is_measured or len(seen) == len(inputs) else []
    return seen if is_measured and node.effect in MOVING and len(inputs) == 1 else []


def _guessed_ranges(graph: Graph, node: Node, ranges: Ranges, precision: Format) -> list[Range]:
    """The ranges of those inputs that the format cannot hold, if the node passes their magnitude on."""
    if node.effect not in _KEEPING_MAGNITUDE:
        return []
    inputs = graph.floats(node.data_inputs)
    seen = [ranges[value] for value in inputs if value in ranges]
    tiny = precision.smallest_normal / 16
    too_large = [each for each in seen if each.peak > precision.largest]
    too_small = [each for each in seen if 0 < each.peak < tiny]
    stays_small = node.effect is Effect.MULTIPLY or sum(each.peak < tiny for each in seen) == len(inputs)
    return too_large + too_small if stays_small else too_large
