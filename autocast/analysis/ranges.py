"""The range of every FP32 tensor: read from a weight, measured, or following from its inputs' ranges."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from autocast.analysis.dataflow import Direction, solve
from autocast.base.precision import Format
from autocast.calibration.statistics import Range
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, EXACT, MOVING, REARRANGING, Effect
from autocast.ir.weights import Array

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
    outputs = [value for value in graph.floats(node.outputs) if value not in ranges]
    if not outputs:
        return {}
    if node.op == "ConstantOfShape" or (graph.is_foldable(outputs[0]) and node.effect not in REARRANGING):
        numbers = graph.small_constant(outputs[0])
        if numbers is not None:
            return {outputs[0]: range_of([numbers])}
    candidates = _derived_ranges(graph, node, ranges, guess_for)
    return dict.fromkeys(outputs, reduce(Range.union, candidates)) if candidates else {}


def _derived_ranges(graph: Graph, node: Node, ranges: Ranges, guess_for: Format | None) -> list[Range]:
    """Ranges whose union is that of the node's output."""
    inputs = graph.floats(node.data_inputs)
    seen = [ranges[value] for value in inputs if value in ranges]
    if node.op == "Softmax":
        return [_PROBABILITY] if seen else []
    if node.op == "Relu":
        return [replace(each, min=max(each.min, 0), max=max(each.max, 0)) for each in seen]
    if node.op == "MaxPool":
        return seen
    if guess_for is None:
        # An input that calibration never saw with values adds none.
        return seen if node.effect in REARRANGING or (node.effect in MOVING and len(inputs) == 1) else []
    if node.effect in REARRANGING and len(seen) == len(inputs):
        return seen
    if node.effect not in _KEEPING_MAGNITUDE:
        return []

    too_large = [each for each in seen if each.peak > guess_for.largest]
    tiny = guess_for.smallest_normal / 16
    too_small = [each for each in seen if 0 < each.peak < tiny]
    stays_small = node.effect is Effect.MULTIPLY or sum(each.peak < tiny for each in seen) == len(inputs)
    return too_large + too_small if stays_small else too_large
