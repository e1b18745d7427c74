"""What rounding a quantization scale to 16 bits does to the tensor that it scales."""

from __future__ import annotations

import math

import numpy as np

from autocast.analysis.patterns.quantized import integer_bias
from autocast.base.precision import Format
from autocast.ir.dataflow import Along, downstream, outputs_of
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, PASSING, QUANTIZING, SCALE, SCALING, Effect
from autocast.ir.weights import Array, KeepPositive, Retype

_HARMLESS_ERROR = 2.0**-10  # twice what rounding any tensor to FP16 may do
_LEAST_PEAK = 1 / 8  # of the smallest normal number. Below it even 8-bit codes give a tensor with few digits
_GAIN_OF_A_NORM = 300  # it divides a channel that has no variance by the root of its epsilon
_NORMS_OF_CHANNELS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")


def harmful_scale(graph: Graph, node: Node, precision: Format) -> float | None:
    """A scale of a Q or DQ node that the format cannot hold without harm.

    A dead channel's scale is far below the format's range, but so is all that the channel adds to the tensor.
    """
    scales = _sizes(graph, node.input(SCALE))
    if scales is None or not scales.size:
        return None
    if scales.max() > precision.largest:
        return float(scales.max())
    tiny = scales[scales < precision.smallest_normal]
    if not tiny.size:
        return None
    is_stored = graph.skip_copies(node.inputs[SCALE]) in graph.constants  # only then is it kept above zero
    if not is_stored or scales.max() < precision.smallest_normal * _LEAST_PEAK:
        return float(tiny.min())

    rounded = Retype(precision.onnx_type)(KeepPositive(precision.onnx_type)(tiny.astype(np.float32)))
    error = np.linalg.norm(rounded.astype(np.float64) - tiny) / np.linalg.norm(scales)
    return float(tiny.min()) if error * _later_gain(graph, node) > _HARMLESS_ERROR else None


def is_folded_bias(graph: Graph, node: Node, precision: Format) -> bool:
    """Whether this is an integer bias that fits the format, although its scale or its codes do not."""
    values = integer_bias(graph, node)
    if values is None or not values.size or np.abs(values).max() > precision.largest:
        return False
    scales, codes = _sizes(graph, node.inputs[SCALE]), _sizes(graph, node.inputs[0])
    assert scales is not None and codes is not None
    return bool(scales.min(initial=1) < precision.smallest_normal or codes.max(initial=0) > precision.largest)


def _sizes(graph: Graph, value: str) -> Array | None:
    """The magnitudes in a constant, without its zeros."""
    values = graph.constant_values(value)
    return None if values is None else np.abs(values[values != 0].astype(np.float64))


def _later_gain(graph: Graph, quantizer: Node) -> float:
    """How much the light operators after the quantized one may enlarge one channel against the others."""

    def keeps_channels(node: Node) -> bool:
        return node.effect in PASSING | ADDING | QUANTIZING | {Effect.BOUND}

    before = downstream(graph, outputs_of([quantizer]), lambda node: node.effect in PASSING | QUANTIZING, Along.DATA)
    products = [node for value in before.values for node in graph.consumers(value) if node.effect is Effect.LINEAR]
    after = downstream(graph, outputs_of(products) | dict(before.values), keeps_channels, Along.DATA)
    return max((_gain(graph, node) for value in after.values for node in graph.consumers(value)), default=1.0)


def _gain(graph: Graph, node: Node) -> float:
    if node.op in _NORMS_OF_CHANNELS:
        return _GAIN_OF_A_NORM
    if node.effect not in SCALING:
        return 1.0
    gain = 1.0
    for value in filter(graph.is_foldable, node.inputs):
        factors = _sizes(graph, value)
        if factors is not None and factors.size:
            factors = 1 / factors if node.effect is Effect.DIVIDE else factors
            gain = max(gain, float(factors.max() / np.quantile(factors, 0.1)))
    return gain if math.isfinite(gain) else 1.0
