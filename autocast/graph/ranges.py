"""Finds the range of values in each FP32 tensor, which the rules compare with the limits of the 16-bit format.

A range has one of three sources:

- ``weight_ranges`` reads it from a weight, chunk by chunk;
- calibration measures it;
- ``complete`` derives it from the ranges of a node's inputs. A Transpose keeps its input's range, a Relu clips it, and
  a Softmax gives 0 to 1. Calibration saves time by not measuring such tensors.
"""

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


_NO_FEED = FeedId()  # the range is that of a weight, or was not measured


@dataclass(frozen=True, slots=True)
class Range:
    """A summary of the values that one tensor held, over all feeds."""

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
        """The largest magnitude."""
        return max(abs(self.min), abs(self.max))

    def scaled(self, exponent: int) -> Range:
        """Return the range of the tensor times ``2 ** exponent``."""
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
    """How a tensor changes when calibration varies one of the user's feeds.

    Each number is a ratio to the same statistic on the unchanged feed. For example, the square of an input has
    ``to_larger == 16`` when the input is 4 times as large. ``calibration/calibrate.py`` makes the varied feeds.
    """

    to_larger: float = 1.0  # the peak, with inputs `HEADROOM` times as large
    to_smaller: float = 1.0  # the mean magnitude, with much smaller inputs
    to_alike: float = 1.0  # the mean magnitude, with rows or inputs that hardly differ from each other


Ranges = Mapping[str, Range]

_KEEPING_MAGNITUDE = EXACT | ADDING | {Effect.MULTIPLY, Effect.CAST}


def _range_of(chunks: Iterable[Array]) -> Range:
    """Return the range of a constant. Its bounds leave out infinities, because every format can hold those."""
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
    """Return the ranges of the FP32 weights whose names are not in ``known``."""
    tensors = graph.constants | graph.defaults
    return {
        name: _range_of(graph.weights.chunks(tensors[name])) for name in graph.fp32_among(tensors) if name not in known
    }


def complete(graph: Graph, known: Ranges, guess_for: Format | None = None) -> dict[str, Range]:
    """Return the known ranges together with those that follow from them.

    For a conversion without data, pass the 16-bit format as ``guess_for``. A constant that this format cannot hold is
    then assumed to pass its magnitude on, so that the result of ``x * 1e9`` counts as too large as well.
    """
    unknown = [node for node in graph.nodes if not all(value in known for value in graph.fp32_among(node.outputs))]
    return solve(graph, Direction.FORWARD, known, partial(_output_ranges, graph, guess_for), starts=unknown)


def _output_ranges(graph: Graph, guess_for: Format | None, node: Node, ranges: Ranges) -> dict[str, Range]:
    """Return ranges for those of the node's outputs that have none yet."""
    found = {}
    for value in graph.fp32_among(node.outputs):
        if value in ranges:
            continue
        candidates = _folded_range(graph, node, value) or _implied_ranges(graph, node, ranges, guess_for is None)
        if not candidates and guess_for is not None:
            candidates = _guessed_ranges(graph, node, ranges, guess_for)
        if candidates:
            found[value] = reduce(Range.union, candidates)
    return found


def _folded_range(graph: Graph, node: Node, value: str) -> list[Range]:
    """Return the range of a small tensor that is computed from constants alone, or an empty list."""
    is_worth_folding = node.op == "ConstantOfShape" or (graph.is_foldable(value) and node.effect not in REARRANGING)
    numbers = graph.small_constant(value) if is_worth_folding else None
    return [] if numbers is None else [_range_of([numbers])]


def _implied_ranges(graph: Graph, node: Node, ranges: Ranges, is_measured: bool) -> list[Range]:
    """Return ranges whose union is the range of the node's output, or an empty list if the inputs do not imply one.

    This must cover every operator for which ``probes.needs_probe`` is false, since calibration does not measure those.
    """
    inputs = graph.fp32_among(node.data_inputs)
    seen = [ranges[value] for value in inputs if value in ranges]
    if node.op == "Softmax":
        return [Range(0.0, 1.0)] if seen else []
    if node.op == "Relu":
        return [replace(each, min=max(each.min, 0), max=max(each.max, 0)) for each in seen]
    if node.op == "MaxPool":
        return seen
    if node.effect in REARRANGING:
        # After calibration, an input without a range was always empty. Without calibration, it may hold anything.
        return seen if is_measured or len(seen) == len(inputs) else []
    return seen if is_measured and node.effect in MOVING and len(inputs) == 1 else []


def _guessed_ranges(graph: Graph, node: Node, ranges: Ranges, precision: Format) -> list[Range]:
    """Return the ranges of the inputs that the format cannot hold, if the node passes their magnitude on.

    One huge input makes the result huge. A tiny input makes a product tiny, but a sum only if all its terms are tiny.
    """
    if node.effect not in _KEEPING_MAGNITUDE:
        return []
    inputs = graph.fp32_among(node.data_inputs)
    seen = [ranges[value] for value in inputs if value in ranges]
    tiny = precision.smallest_normal / 16
    too_large = [each for each in seen if each.peak > precision.largest]
    too_small = [each for each in seen if 0 < each.peak < tiny]
    stays_small = node.effect is Effect.MULTIPLY or sum(each.peak < tiny for each in seen) == len(inputs)
    return too_large + too_small if stays_small else too_large
