"""Masks: huge negative constants or inputs on their way into a Softmax, which are not overflows."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import TensorProto

from autocast.analysis import flow
from autocast.analysis import op_sets as operators
from autocast.analysis.ranges import Ranges
from autocast.base.precision import Format
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import CARRY, INPUT

# A clamped mask may shrink by this much and still give a weight of exactly zero.
_MOST_SHRINKING = 128
_FIRST_OPSET_TO_CLAMP = 8  # before it, Max does not broadcast
_PASSING = operators.MOVING | operators.CASTS | {"Add", "Sum", "Min", "Max", "Clip", "ScatterND", CARRY}
_MASK_INPUTS = {"Attention": (3, 5), "MultiHeadAttention": (5,), "GroupQueryAttention": (10,)}


@dataclass(frozen=True)
class Mask:
    source: str
    signs: dict[str, int]  # each tensor that holds the huge value, and the sign that it has there
    nodes: list[Node]  # from the source to the Softmaxes; they share one type
    needs_clamp: bool


def find_masks(graph: Graph, ranges: Ranges, low: Format) -> list[Mask]:
    masks = [mask for name in graph.floats(graph.inputs) if (mask := _given_mask(graph, ranges, name, low))]
    for source in graph.literals():
        values = ranges[source]
        negative = values.min < -low.largest / 4 or values.infinite
        if negative != (values.max > low.largest / 4) and (
            traced := _trace(graph, ranges, source, -1 if negative else 1, low)
        ):
            masks.append(Mask(source, *traced, needs_clamp=values.peak > low.mask_limit))
    return masks


def _given_mask(graph: Graph, ranges: Ranges, name: str, low: Format) -> Mask | None:
    """An input that is added to attention's scores is a mask, even if calibration saw it mask nothing."""
    values = ranges.get(name)
    is_bias = values is not None and values.min < values.max and values.min >= -low.largest / 4
    if is_bias or graph.opset < _FIRST_OPSET_TO_CLAMP or name in graph.outputs:
        return None
    if (traced := _trace(graph, ranges, name, -1, low)) is None:
        return None
    signs, nodes = traced[0], [node for node in traced[1] if node.op != INPUT]
    added = {value for node in nodes if node.op == "Add" for value in node.inputs if value not in signs}
    meets_scores = any(node.op in _MASK_INPUTS for node in nodes) or not added.isdisjoint(flow.computed(graph))
    only_passes = not any(node.op in ("Mul", "Div", "Sub", "Neg") for node in nodes)
    return Mask(name, signs, nodes, needs_clamp=True) if meets_scores and only_passes else None


def _trace(
    graph: Graph, ranges: Ranges, source: str, sign: int, low: Format
) -> tuple[dict[str, int], list[Node]] | None:
    """Follow the huge value. It is a mask if every way ends in a Softmax, or in a harmless test."""
    signs, pending, ends = {source: sign}, [source], False
    nodes = dict.fromkeys([graph.producers[source]] if source in graph.producers else [])
    while pending:
        value = pending.pop()
        for node, position in graph.uses(value):
            if _only_tests(graph, node, position, low):
                continue
            nodes[node] = None
            if signs[value] < 0 and (node.op == "Softmax" or position in _MASK_INPUTS.get(node.op, ())):
                ends = True
            elif not (turn := _turn(graph, ranges, node, position)):
                return None
            else:
                # CastLike takes only the type of its second input.
                for output in graph.floats(node.outputs) if (node.op, position) != ("CastLike", 1) else ():
                    if output not in signs:
                        pending.append(output)
                    if signs.setdefault(output, signs[value] * turn) != signs[value] * turn:
                        return None
    return (signs, list(nodes)) if ends else None


def _only_tests(graph: Graph, node: Node, position: int, low: Format) -> bool:
    """Whether the node gives the same answer for a clamped mask."""
    if node.op in operators.COMPARING:
        other = graph.scalar(node.inputs[1 - position])
        return other is not None and (abs(other) < low.mask_limit / _MOST_SHRINKING or abs(other) == float("inf"))
    return node.op in operators.SHAPE_READERS or (node.op == "Cast" and node.attribute("to") == TensorProto.BOOL)


def _turn(graph: Graph, ranges: Ranges, node: Node, position: int) -> int:
    """1 if the node hands the huge value on, -1 if it negates it, and 0 if it does anything else."""
    if not graph.floats(node.outputs):
        return 0
    if node.op == "Neg" or (node.op, position) == ("Sub", 1):
        return -1
    if node.op in _PASSING or node.op == "Sub":
        return 1
    if node.op != "Mul" and (node.op, position) != ("Div", 0):
        return 0
    factor = ranges.get(node.inputs[1 - position])
    if node.op == "Div":
        return int(factor is not None and factor.min >= 1 and factor.max <= _MOST_SHRINKING)
    # A factor is a padding mask of zeros and ones, which calibration may have seen as all zeros.
    if factor is None or factor.peak == 0:
        is_positive = node.inputs[position] in graph.constants and ranges[node.inputs[position]].min > 0
        return -1 if is_positive and _is_negative(graph, node.inputs[1 - position]) else 1
    if not 1 / _MOST_SHRINKING <= factor.peak <= 1:
        return 0
    return 1 if factor.min >= 0 else -1 if factor.max <= 0 else 0


def _is_negative(graph: Graph, value: str) -> bool:
    """Whether the value is ``mask - 1``."""
    node = graph.producers.get(value)
    return node is not None and node.op == "Sub" and graph.scalar(node.inputs[1]) == 1
