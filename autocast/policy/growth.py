"""Rules about values that calibration may have seen only small: they grow with a length, or with a mask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from autocast.analysis import flow
from autocast.analysis import op_sets as operators
from autocast.analysis.facts import HEADROOM, Facts
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.policy.divisors import to_division
from autocast.policy.limits import only_saturates
from autocast.policy.pins import Pin, old_pin

LONG_SEQUENCE = 32_768
_HIGHEST_POWER = 16


def _grows_with(node: Node, position: int) -> bool:
    """Whether the node's output is large when this input is."""
    if node.op == "Where":
        return position > 0
    if node.op in ("Add", "Sub", "Sum", "Mul", "Concat"):
        return True
    return position == 0 and node.op in operators.MOVING | operators.CASTS | {"Div", "Neg", "Abs"}


def _counts(graph: Graph, node: Node) -> bool:
    """Whether the node gives a length or positions that are not known in advance."""
    if node.op == "Range":
        return graph.small_constant(node.inputs[1]) is None
    adds_integers = node.op in ("CumSum", "ReduceSum") and not graph.floats(node.inputs)
    return (adds_integers or node.op in operators.SHAPE_READERS) and graph.static_shape(node.inputs[0]) is None


def positions(facts: Facts) -> Iterator[Pin]:
    """Positions lose their last digits beyond 2048, which matters in a difference or a Softmax; lengths overflow."""
    graph = facts.graph
    growing: set[str] = set()
    pinned: set[Node] = set()
    for node in graph.nodes:
        grown = [position for position, value in enumerate(node.inputs) if value in growing]
        if _counts(graph, node) or any(_grows_with(node, position) for position in grown):
            growing.update(node.outputs)
        divides = (node.op == "Div" and 1 in grown) or node.op == "Reciprocal"
        if grown and (divides or node.op in operators.SOFTMAXES or (node.op == "Sub" and len(grown) == 2)):
            before = flow.upstream(
                graph, node.inputs, lambda n: n not in pinned and not growing.isdisjoint(n.outputs), floats_only=True
            )
            pinned.update(before)
            reason = f"position: it takes a position or a length to the {node.op} '{node.name}'"
            yield from (old_pin(member, reason) for member in (*before, node))


def long_sums(facts: Facts) -> Iterator[Pin]:
    """A sum over a free axis is FP32 up to its division, unless its terms are too small to overflow."""
    graph = facts.graph
    for node in facts.constraints:
        if node.op not in ("ReduceSum", "ReduceL1") or not _sums_a_free_axis(graph, node):
            continue
        total, terms = facts.ranges.get(node.outputs[0]), facts.work.depth(node)
        if total is None or terms is None or total.peak / terms * LONG_SEQUENCE > facts.options.precision.largest:
            reason = f"running sum: '{node.name}' adds up a free number of terms"
            yield from (old_pin(member, reason) for member in (node, *to_division(graph, node, as_numerator=True)))


def _sums_a_free_axis(graph: Graph, node: Node) -> bool:
    if (shape := graph.shape(node.inputs[0])) is None:
        return True
    axes = graph.small_constant(node.inputs[1]) if any(node.inputs[1:]) else node.attribute("axes")
    return not all(
        isinstance(size, int) for i, size in enumerate(shape) if axes is None or {i, i - len(shape)} & {*axes}
    )


class _Reach(NamedTuple):
    peak: float
    cause: str


def dormant_values(facts: Facts) -> Iterator[Pin]:
    """Follows powers and exponentials of louder inputs, and huge constants that calibration never let through."""
    if facts.options.data_max is not None:
        return
    reaches: dict[str, _Reach] = {}
    largest = facts.options.precision.largest
    for node in facts.constraints:
        passed = [_passed_on(facts, node, i, reaches[v]) for i, v in enumerate(node.inputs) if v in reaches]
        if found := max(filter(None, [_awakened(facts, node), *passed]), default=None):
            reaches |= dict.fromkeys(facts.graph.floats(node.outputs), found)
        for value in facts.following_operands(node):
            if value in reaches and reaches[value].peak > largest and not only_saturates(facts, value, largest):
                yield old_pin(node, f"too large: on other data '{value}' may overflow, through {reaches[value].cause}")


def _awakened(facts: Facts, node: Node) -> _Reach | None:
    graph, ranges, largest = facts.graph, facts.ranges, facts.options.precision.largest
    if node.op == "Exp":
        if (found := ranges.get(node.outputs[0])) is not None:
            peak = min(found.peak, largest) ** HEADROOM
        else:
            peak = 2 * largest if to_division(graph, node) else 0
        return _Reach(peak, f"the Exp '{node.name}'") if peak > 1 else None
    if 1 < (power := operators.power(graph, node) or 1) <= _HIGHEST_POWER and node.outputs[0] in ranges:
        return _Reach(ranges[node.outputs[0]].peak * HEADROOM**power, f"the power '{node.name}'")
    is_shut = node.op == "Mul" and any(value in ranges and ranges[value].peak == 0 for value in node.inputs)
    if not is_shut and node.op != "Where":
        return None
    huge = (value for value in node.inputs if value in ranges and ranges[value].peak > largest)
    return max((_Reach(ranges[value].peak, f"the huge '{value}'") for value in huge), default=None)


def _passed_on(facts: Facts, node: Node, position: int, reach: _Reach) -> _Reach | None:
    if node.op == "Mul":
        factor = facts.ranges.get(node.inputs[1 - position])
        return reach._replace(peak=reach.peak * (factor.peak if factor and factor.peak else 1))
    if node.op == "Div":
        divisor = facts.graph.scalar(node.inputs[1])
        return reach._replace(peak=reach.peak / abs(divisor)) if divisor else None
    reduces = node.op in operators.AVERAGING or node.op in ("ReduceMax", "ReduceMin", "LogSoftmax")
    return reach if reduces or _grows_with(node, position) else None
