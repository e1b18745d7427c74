"""The range of every FP32 tensor: read from a weight, measured, or following from its inputs'."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import TensorProto, numpy_helper

from autocast.analysis import op_sets as operators
from autocast.base.precision import FLOAT, Format
from autocast.calibration.statistics import Range
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.weights import Weights

Ranges = Mapping[str, Range]

_RECTIFYING = ("Relu", "MaxPool")
_PROBABILITY = Range(0.0, 1.0)
_INHERITING = ("Add", "Sub", "Mul", "Sum")


def follows_from_inputs(node: Node) -> bool:
    """Whether a probe on the node's output would say nothing new."""
    return node.op in operators.REARRANGING or node.op in _RECTIFYING or node.op in ("Softmax", "ConstantOfShape")


def weight_range(tensor: TensorProto, weights: Weights) -> Range:
    """Infinite values are left out: every format holds them."""
    low, high, total, count, nan, infinite = math.inf, -math.inf, 0.0, 0, False, False
    for values in weights.chunks(tensor):
        with np.errstate(over="ignore"):
            size = float(np.abs(values).sum())
        if not math.isfinite(size):
            nan |= bool(np.isnan(values).any())
            infinite |= bool(np.isinf(values).any())
            values = values[np.isfinite(values)].astype(np.float64)
            size = float(np.abs(values).sum())
        if values.size:
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            total, count = total + size, count + values.size
    bounds = (low, high, total / count) if count else (0.0, 0.0, 0.0)
    return Range(*bounds, nan, infinite=infinite)


def weight_ranges(graph: Graph, skip: Container[str] = ()) -> dict[str, Range]:
    tensors = graph.constants | graph.defaults
    for node in graph.nodes:
        if node.op == "ConstantOfShape":
            tensors[node.outputs[0]] = node.attribute("value") or TensorProto(data_type=FLOAT, dims=[0])
        elif node.op in operators.CASTS and (values := graph.small_constant(node.inputs[0])) is not None:
            tensors[node.outputs[0]] = numpy_helper.from_array(values.astype(np.float64))
    return {name: weight_range(tensors[name], graph.weights) for name in graph.floats(tensors) if name not in skip}


def complete(graph: Graph, known: Ranges, guess_for: Format | None = None) -> dict[str, Range]:
    """Add the ranges that follow from the known ones.

    Without measurements, ``guess_for`` takes a constant that the format cannot hold to carry its size
    through the arithmetic that reads it.
    """
    ranges = dict(known)
    for node in graph.nodes:
        if all(value in ranges for value in graph.floats(node.outputs)):
            continue
        sources = graph.floats(node.inputs)
        seen = [ranges[value] for value in sources if value in ranges]
        if node.op == "Softmax":
            found = [_PROBABILITY] if seen else []
        elif node.op in _RECTIFYING:
            found = [replace(r, min=max(r.min, 0), max=max(r.max, 0)) if node.op == "Relu" else r for r in seen]
        elif node.op in operators.REARRANGING or (
            guess_for is None and node.op in operators.MOVING and sources == sources[:1]
        ):
            # A source that was never seen with values adds none.
            found = seen if guess_for is None or len(seen) == len(sources) else _unfit(seen, guess_for, node)
        elif guess_for is not None and (node.op in operators.EXACT or node.op in (*_INHERITING, *operators.CASTS)):
            found = _unfit(seen, guess_for, node)
        else:
            found = []
        for value in graph.floats(node.outputs) if found else ():
            ranges.setdefault(value, reduce(Range.union, found))
    return ranges


def _unfit(seen: list[Range], low: Format, node: Node) -> list[Range]:
    keeps_small = node.op == "Mul" or len(node.inputs) == 1
    return [r for r in seen if r.peak > low.largest or (keeps_small and 0 < r.peak < low.smallest_normal / 16)]
