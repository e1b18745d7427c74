"""Levels: inputs that sit on a large offset, which the model itself takes away.

A series may be flatter than any that calibration saw, and boxes may lie further from the origin. The signal is then
in digits that 16 bits do not have.
"""

from __future__ import annotations

from collections.abc import Container

from onnx import TensorProto

from autocast.analysis.numerics.ranges import Ranges
from autocast.ir.dataflow import Along, downstream, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, COPYING, OUTPUT, PASSING, SCALING, Effect

_ONE_SIDED = 0.1  # an input has a level if it reaches at most this share of its peak on the other side of zero
_KEEPING_A_LEVEL = PASSING | ADDING | {Effect.AVERAGE, Effect.EXTREME, Effect.BOUND, Effect.POWER}
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.UINT32, TensorProto.INT64, TensorProto.UINT64)
_CENTRING_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization")


def cancelled_levels(graph: Graph, ranges: Ranges, ignored: Container[str]) -> dict[Node, str]:
    """The nodes that carry an input's level to where it cancels, or back into an output, each with that input."""
    inputs = {name: name for name in graph.floats(graph.inputs) if name not in ignored and _has_level(ranges, name)}
    inputs |= _counters(graph, ranges)

    def keeps_level(node: Node) -> bool:
        if node.effect in SCALING:
            return any(map(graph.is_foldable, node.inputs)) or graph.power(node) is not None
        return node.effect in _KEEPING_A_LEVEL

    carried = downstream(graph, inputs, keeps_level, Along.DATA)
    cancelling = {node: carried.values[node.inputs[0]] for node in graph.nodes if _cancels(graph, node, carried.values)}
    if not cancelling:
        return {}
    # What remains after a subtraction has no level.
    carried = downstream(graph, inputs, lambda node: keeps_level(node) and node not in cancelling, Along.DATA)
    cancelling = {node: name for node, name in cancelling.items() if _cancels(graph, node, carried.values)}
    outputs = {node: carried.values.get(node.inputs[0], "") for node in graph.nodes if node.op == OUTPUT}
    ends = cancelling | {node: name for node, name in outputs.items() if name in cancelling.values()}

    sinks = {value: name for node, name in ends.items() for value in node.inputs if value in carried.values}
    before = upstream(graph, sinks, lambda node: node in carried.nodes or _is_source(node, inputs), Along.DATA)
    # A ratio of two such values has a level of 1, which the next node takes away.
    ratios = {node: name for node, name in cancelling.items() if node.effect is Effect.DIVIDE}
    after = {later: name for node, name in ratios.items() for later in _taking_a_level(graph, node)}
    return ends | after | before.nodes


def _counters(graph: Graph, ranges: Ranges) -> dict[str, str]:
    """The floats that are cast from an integer input such as timestamps, each with that input. A mask is none."""
    integers = {name: name for name in graph.inputs if graph.types.get(name) in _WIDE_INTEGERS}
    copies = downstream(
        graph, integers, lambda node: node.effect in COPYING and not graph.floats(node.inputs), Along.DATA
    )
    casts = graph.floats(copies.values)
    return {value: copies.values[value] for value in casts if _has_level(ranges, value) and ranges[value].peak > 1}


def _has_level(ranges: Ranges, name: str) -> bool:
    seen = ranges.get(name)
    return seen is not None and min(-seen.min, seen.max) <= _ONE_SIDED * seen.peak and seen.min < seen.max


def _is_source(node: Node, sources: Container[str]) -> bool:
    return any(value in sources for value in node.outputs)


def _cancels(graph: Graph, node: Node, levelled: Container[str]) -> bool:
    if node.effect is Effect.SUBTRACT or (node.effect is Effect.DIVIDE and _taking_a_level(graph, node)):
        return all(value in levelled for value in node.inputs)
    return node.op in _CENTRING_NORMS and node.inputs[0] in levelled


def _taking_a_level(graph: Graph, ratio: Node) -> list[Node]:
    """The consumers that make a relative change of a ratio: they subtract a constant, or take its logarithm."""
    consumers = graph.real_consumers(ratio.outputs[0])
    shifts = [node for node in consumers if node.effect in ADDING and any(map(graph.is_foldable, node.inputs))]
    return shifts + [node for node in consumers if node.effect is Effect.LOG]
