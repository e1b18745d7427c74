"""Rules about divisors: a norm's variance, and the tiny constants that keep one from zero."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autocast.analysis import flow
from autocast.analysis import op_sets as operators
from autocast.analysis.facts import Facts
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import INPUT
from autocast.policy.pins import Pin, old_pin

_LONGEST_FORMULA = 8  # nodes, between a square and its root, or a guard and its division
_RESHAPING = operators.VIEWS | operators.CASTS | {"Expand", "Transpose"}
_GUARDING = frozenset({"Add", "Sum", "Max", "Clip", "Where"})
_IN_A_DIVISOR = _RESHAPING | _GUARDING | operators.AVERAGING | {"Mul", "Div"}
_IN_A_VARIANCE = _IN_A_DIVISOR | {"Sub", "Relu", "Abs"}
_FARTHEST_MEAN = 32  # in deviations; beyond it, rounding a value costs a hundredth of one


def variances(facts: Facts) -> Iterator[Pin]:
    """Squares leave the format's range long before their roots do, so a norm is FP32 from square to division."""
    graph = facts.graph
    for root in graph.nodes:
        if operators.power(graph, root) not in (0.5, -0.5) or not (before := _from_squares(graph, root.inputs[0])):
            continue
        after = [node for node in to_division(graph, root) if not _divides_safely(facts, node)]
        if any(node.op == "Sub" for node in before):
            # A difference of two near-equal means needs the digits of all that goes into either.
            operands = [value for node in (*before, *after) for value in node.inputs]
            before += flow.upstream(graph, operands, lambda n: n.op in _IN_A_VARIANCE, floats_only=True)
        yield from (
            old_pin(node, f"variance: it is part of the norm around '{root.name}'") for node in (*before, root, *after)
        )


def _from_squares(graph: Graph, value: str, steps: int = _LONGEST_FORMULA) -> list[Node]:
    """The nodes on the ways from squares to this value."""
    if (node := graph.producers.get(value)) is None or not steps:
        return []
    if operators.power(graph, node) == 2 or node.op == "ReduceSumSquare" or _is_self_product(node):
        return [node]
    if node.op not in _IN_A_VARIANCE:
        return []
    found = [earlier for source in graph.floats(node.inputs) for earlier in _from_squares(graph, source, steps - 1)]
    return [*found, node] if found else []


def _is_self_product(node: Node) -> bool:
    return node.op == "Einsum" and len(node.inputs) == 2 and node.inputs[0] == node.inputs[1]


def to_division(
    graph: Graph, node: Node, inverted: bool = False, steps: int = _LONGEST_FORMULA, *, as_numerator: bool = False
) -> list[Node]:
    """The nodes on the ways from this one to where its result divides, or is logged or rooted."""
    numerator = graph.scalar(node.inputs[0]) if node.op == "Div" else None
    inverted ^= (operators.power(graph, node) or 1) < 0 or numerator is not None
    found = []
    for consumer, position in graph.uses(node.outputs[0]) if steps else ():
        divides = consumer.op == "Div" and (position == 1 or as_numerator)
        is_inverse = divides and graph.scalar(consumer.inputs[0]) is not None
        if (divides and not is_inverse) or consumer.op == "Log" or (inverted and consumer.op == "Mul"):
            found.append(consumer)
        elif is_inverse or (position == 0 and (operators.power(graph, consumer) or 1) < 1):
            found += [consumer, *to_division(graph, consumer, inverted, steps - 1)]
        elif consumer.op in _IN_A_DIVISOR and (
            rest := to_division(graph, consumer, inverted, steps - 1, as_numerator=as_numerator)
        ):
            found += [consumer, *rest]
    return found


def guards(facts: Facts) -> Iterator[Pin]:
    """A tiny constant that keeps a division, a logarithm or a root from zero must not become zero."""
    graph, tiny = facts.graph, facts.options.precision.smallest_normal
    for node in facts.constraints:
        for value in graph.floats(node.inputs) if node.op in _GUARDING else ():
            guard = graph.small_constant(value)
            if guard is not None and 0 < (size := np.abs(guard).max()) < tiny and (after := to_division(graph, node)):
                reason = f"guard: the {size:.2g} in '{node.name}' keeps a value from zero"
                yield from (old_pin(member, reason) for member in (node, *after) if not _divides_safely(facts, member))


def standardizations(facts: Facts) -> Iterator[Pin]:
    """Fixed statistics that need FP32: a mean that dwarfs its deviation, or a variance with few digits."""
    graph = facts.graph
    for node in facts.constraints:
        if node.op == "BatchNormalization" and (variance := facts.seen.get(node.inputs[4])) is not None:
            if variance.min + node.attribute("epsilon", 1e-5) < facts.options.precision.smallest_normal / 16:
                yield old_pin(node, f"variance: '{node.inputs[4]}' holds {variance.min:.2g}, with hardly an epsilon")
        elif node.op == "Div" and (centring := graph.producers.get(node.inputs[0])) and centring.op == "Sub":
            mean, deviation = (graph.small_constant(member.inputs[1]) for member in (centring, node))
            if mean is None or deviation is None or len({mean.size, deviation.size} - {1}) > 1:
                continue
            if (np.abs(mean).reshape(-1) > _FARTHEST_MEAN * np.abs(deviation).reshape(-1)).any():
                before = flow.upstream(graph, centring.inputs, lambda n: n.op in operators.MOVING or n.op == INPUT)
                reason = f"variance: '{centring.name}' takes away a mean that dwarfs its deviation"
                yield from (old_pin(member, reason) for member in (*before, centring))


def _divides_safely(facts: Facts, node: Node) -> bool:
    """Whether the node multiplies by an inverse that a guard keeps within the format."""
    limit = facts.options.precision.largest
    return node.op == "Mul" and any(0 < _bound(facts.graph, value) <= limit for value in node.inputs)


def _bound(graph: Graph, value: str, exponent: float = 1) -> float:
    """The most that ``value ** exponent`` can be, where it is an inverse power of a guarded value; else 0."""
    if (node := graph.producers.get(value)) is None:
        return 0
    if (power := operators.power(graph, node)) is not None:
        return _bound(graph, node.inputs[0], exponent * power)
    if node.op == "Div" and graph.scalar(node.inputs[0]) == 1:
        return _bound(graph, node.inputs[1], -exponent)
    guard = max((graph.scalar(operand) or 0 for operand in node.inputs[:2]), default=0)
    return guard**exponent if node.op in ("Add", "Max", "Clip") and guard > 0 and -1 <= exponent < 0 else 0
