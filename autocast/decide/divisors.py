"""Rules about divisors: a norm's variance, and the tiny constants that keep one from zero."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autocast.decide.facts import Facts, Pin
from autocast.graph import flow, operators
from autocast.graph.index import Graph, Node

_LONGEST_FORMULA = 8  # nodes, between a square and its root, or a guard and its division
_RESHAPING = operators.VIEWS | operators.CASTS | {"Expand", "Transpose"}
_GUARDING = frozenset({"Add", "Sum", "Max", "Clip", "Where"})
_IN_A_VARIANCE = _RESHAPING | _GUARDING | operators.AVERAGING | {"Sub", "Mul", "Div", "Relu", "Abs"}


def variances(facts: Facts) -> Iterator[Pin]:
    """Squares leave the format's range long before their roots do, so a norm is FP32 from square to division."""
    graph = facts.graph
    for root in graph.nodes:
        if operators.power(graph, root) not in (0.5, -0.5) or not (before := _from_squares(graph, root.inputs[0])):
            continue
        after = [node for node in _to_division(graph, root) if not _divides_safely(facts, node)]
        if any(node.op == "Sub" for node in before):
            # A difference of two near-equal means needs the digits of all that goes into either.
            operands = [value for node in (*before, *after) for value in node.inputs]
            before += flow.upstream(graph, operands, lambda n: n.op in _IN_A_VARIANCE, floats_only=True)
        yield from (
            Pin(node, f"variance: it is part of the norm around '{root.name}'") for node in (*before, root, *after)
        )


def _from_squares(graph: Graph, value: str, steps: int = _LONGEST_FORMULA) -> list[Node]:
    """The nodes on the ways from squares to this value."""
    if (node := graph.producers.get(value)) is None or not steps:
        return []
    if operators.power(graph, node) == 2 or node.op == "ReduceSumSquare":
        return [node]
    if node.op not in _IN_A_VARIANCE:
        return []
    found = [earlier for source in graph.floats(node.inputs) for earlier in _from_squares(graph, source, steps - 1)]
    return [*found, node] if found else []


def _to_division(graph: Graph, node: Node, inverted: bool = False, steps: int = _LONGEST_FORMULA) -> list[Node]:
    """The nodes on the ways from this one to where its result divides, or is logged or rooted."""
    numerator = graph.scalar(node.inputs[0]) if node.op == "Div" else None
    inverted ^= (operators.power(graph, node) or 1) < 0 or numerator is not None
    found = []
    for reader, position in graph.uses(node.outputs[0]) if steps else ():
        divides = (reader.op, position) == ("Div", 1)
        if (
            (divides and graph.scalar(reader.inputs[0]) is None)
            or reader.op == "Log"
            or (inverted and reader.op == "Mul")
        ):
            found.append(reader)
        elif divides or (position == 0 and (operators.power(graph, reader) or 1) < 1):
            found += [reader, *_to_division(graph, reader, inverted, steps - 1)]
        elif reader.op in _RESHAPING | _GUARDING and (rest := _to_division(graph, reader, inverted, steps - 1)):
            found += [reader, *rest]
    return found


def guards(facts: Facts) -> Iterator[Pin]:
    """A tiny constant that keeps a division, a logarithm or a root from zero must not become zero."""
    graph, tiny = facts.graph, facts.options.low.smallest_normal
    for node in facts.ports:
        for value in graph.floats(node.inputs) if node.op in _GUARDING else ():
            guard = graph.small_constant(value)
            if guard is not None and 0 < (size := np.abs(guard).max()) < tiny and (after := _to_division(graph, node)):
                reason = f"guard: the {size:.2g} in '{node.name}' keeps a value from zero"
                yield from (Pin(member, reason) for member in (node, *after) if not _divides_safely(facts, member))


def _divides_safely(facts: Facts, node: Node) -> bool:
    """Whether the node multiplies by an inverse that a guard keeps within the format."""
    limit = facts.options.low.largest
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
