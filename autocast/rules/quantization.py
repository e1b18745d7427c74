"""Rules for models that are already quantized.

Converting a QuantizeLinear or DequantizeLinear node rounds its scale to 16 bits. A scale multiplies a whole tensor or
channel, so its error does not average out, and many scales lie below FP16's smallest normal number. These rules read
only the stored scales and the graph, so they need no calibration data.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from autocast.arrays import Format
from autocast.graph.dataflow import Along, downstream, outputs_of, upstream
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, PASSING, QUANTIZING, SCALE, SCALING, ZERO_POINT, Effect
from autocast.graph.patterns import nonzero_magnitudes
from autocast.graph.weights import KeepPositive, Retype, numpy_type
from autocast.plan import Heading
from autocast.rules.facts import Facts, Pin

_HARMLESS_ERROR = 2.0**-10  # a relative error: twice what rounding any tensor to FP16 may cause
_MIN_SCALE = 1 / 8  # times the smallest normal number. Below that, even the largest 8-bit code gives few digits
_GAIN_OF_A_NORM = 300  # about 1 / sqrt(1e-5), by which a norm multiplies a channel that has no variance
_NORMS_OF_CHANNELS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")


def scales(facts: Facts) -> Iterator[Pin]:
    """Pin a Q or DQ node whose scale would lose so much in 16 bits that the tensor would show it."""
    precision = facts.options.precision
    for node in _quantizers(facts):
        if node in facts.folded_biases:
            detail = f"{precision.label} cannot hold this bias's scale or codes, so it is dequantized beforehand"
            yield Pin(node, Heading.QUANTIZATION_SCALE, detail)
            continue
        unfit = _harmful_scale(facts.graph, node, precision)
        if unfit is not None:
            detail = f"{precision.label} cannot hold the {unfit:.3g} in '{node.inputs[SCALE]}'"
            yield Pin(node, Heading.QUANTIZATION_SCALE, detail)


def implied_ranges(facts: Facts) -> Iterator[Pin]:
    """Without calibration, pin a Q or DQ node whose tensor may be too large.

    The quantizer chose the scale so that the codes span the tensor. So the scale times the largest code is its peak.
    """
    if facts.is_measured:
        return
    for node in _quantizers(facts):
        scale = node.inputs[SCALE]
        if scale in facts.ranges_with_masks:
            peak = facts.ranges_with_masks[scale].peak * _largest_code(facts.graph, node)
            if peak > facts.activation_limit:
                yield Pin(node, Heading.TOO_LARGE, f"the scale '{scale}' spans values up to {peak:.3g}")


def integer_sums(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes that turn the result of a MatMulInteger or ConvInteger into floats.

    Dynamic quantization writes ``Cast(sums) * (input_scale * weight_scale)``. The 32-bit sums overflow FP16, and the
    product of the scales underflows it, although the result is ordinary.
    """
    graph = facts.graph
    sums = outputs_of(node for node in graph.nodes if node.effect is Effect.INTEGER_PRODUCT)
    integers = downstream(graph, sums, lambda node: not graph.fp32_among(node.inputs))
    casts = {node: source for node, source in integers.nodes.items() if node.effect is Effect.CAST}
    scalings: dict[Node, Node] = {}
    for cast, source in casts.items():
        scalings |= {node: source for node in graph.real_consumers(cast.outputs[0]) if node.effect in SCALING}
    sinks = {value: source for node, source in scalings.items() for value in graph.fp32_among(node.inputs)}
    factors = upstream(graph, sinks, lambda node: node.effect is Effect.MULTIPLY or graph.is_copy(node), Along.FLOATS)
    for node, source in (casts | scalings | factors.nodes).items():
        yield Pin(node, Heading.QUANTIZATION_SCALE, f"it scales the integer sums of '{source.name}'")


def _quantizers(facts: Facts) -> list[Node]:
    """Return the QuantizeLinear and DequantizeLinear nodes whose scale is a constant."""
    nodes = [node for node in facts.constraints if node.effect in QUANTIZING]
    return [node for node in nodes if facts.graph.is_foldable(node.input(SCALE))]


def _largest_code(graph: Graph, node: Node) -> float:
    """Return how far an activation's 8-bit or 16-bit code can lie from its zero point, or 0 for other tensors."""
    codes = node.outputs[0] if node.effect is Effect.QUANTIZE else node.inputs[0]
    if graph.skip_copies(codes) in graph.constants or not graph.types.get(codes):
        return 0.0
    dtype = numpy_type(graph.types[codes])
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        return 0.0
    zero = graph.scalar(node.input(ZERO_POINT)) or 0
    return max(np.iinfo(dtype).max - zero, zero - np.iinfo(dtype).min)


def _harmful_scale(graph: Graph, node: Node, precision: Format) -> float | None:
    """Return one of the node's scales that the format cannot hold without harm, or ``None`` if there is none.

    Per-channel scales often include a tiny one for a dead channel. Rounding that is harmless, because the channel adds
    almost nothing to the tensor. So the error is measured against all the scales together, and then multiplied by
    how much later nodes could amplify one channel.
    """
    scales = nonzero_magnitudes(graph, node.input(SCALE))
    if scales.max(initial=0) > precision.largest:
        return float(scales.max())
    tiny = scales[scales < precision.smallest_normal]
    if not tiny.size:
        return None
    # The conversion keeps a stored scale above zero, but a computed one could round to zero.
    is_stored = graph.skip_copies(node.inputs[SCALE]) in graph.constants
    if not is_stored or scales.max() < precision.smallest_normal * _MIN_SCALE:
        return float(tiny.min())

    rounded = Retype(precision.onnx_type)(KeepPositive(precision.onnx_type)(tiny.astype(np.float32)))
    error = np.linalg.norm(rounded.astype(np.float64) - tiny) / np.linalg.norm(scales)
    return float(tiny.min()) if error * _later_gain(graph, node) > _HARMLESS_ERROR else None


def _later_gain(graph: Graph, quantizer: Node) -> float:
    """Return by how much the nodes after the quantized operator may amplify one channel relative to the others."""

    def keeps_channels(node: Node) -> bool:
        return node.effect in PASSING | ADDING | QUANTIZING | {Effect.BOUND}

    before = downstream(graph, outputs_of([quantizer]), lambda node: node.effect in PASSING | QUANTIZING, Along.DATA)
    products = [node for value in before.values for node in graph.consumers(value) if node.effect is Effect.LINEAR]
    after = downstream(graph, outputs_of(products) | dict(before.values), keeps_channels, Along.DATA)
    return max((_gain(graph, node) for value in after.values for node in graph.consumers(value)), default=1.0)


def _gain(graph: Graph, node: Node) -> float:
    """Return the gain of a norm, or for a Mul or Div the ratio of its largest constant factor to a small one."""
    if node.op in _NORMS_OF_CHANNELS:
        return _GAIN_OF_A_NORM
    if node.effect not in SCALING:
        return 1.0
    gain = 1.0
    for value in filter(graph.is_foldable, node.inputs):
        factors = nonzero_magnitudes(graph, value)
        if factors.size:
            factors = 1 / factors if node.effect is Effect.DIVIDE else factors
            gain = max(gain, float(factors.max() / np.quantile(factors, 0.1)))
    return gain if math.isfinite(gain) else 1.0
