"""Rules about what a value is for. They read the graph alone, so they hold for inputs never seen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from autocast.decide.facts import Facts, Pin
from autocast.graph import flow, operators
from autocast.graph.index import CARRY, OUTPUT, Graph, Node

MOST_WORK_FOR_A_LENGTH = 0.25
_LONGEST_FORMULA = 8  # nodes, between a square and its root, or a guard and its division

_PERIODIC = ("Sin", "Cos", "Tan", "Mod")
_RESHAPING = operators.VIEWS | operators.CASTS | {"Expand", "Transpose"}
_GUARDING = frozenset({"Add", "Sum", "Max", "Clip", "Where"})
_IN_A_VARIANCE = _RESHAPING | _GUARDING | operators.AVERAGING | {"Sub", "Mul", "Div", "Relu", "Abs"}
_IN_A_TOTAL = operators.MOVING | operators.CASTS | {"Add", "Sub", "Sum", "Mul", "Clip", "Min", "Max", CARRY}
_SIXTEEN_BIT_INSIDE = ("ReduceLogSumExp", "MeanVarianceNormalization")


def exact_values(facts: Facts) -> Iterator[Pin]:
    """Where a small error is a wrong choice or a shifted position, the light arithmetic before it is FP32."""
    graph = facts.graph
    stops = {node for mask in facts.masks for node in mask.nodes}
    learned = _learned_values(graph)

    def passes(node: Node) -> bool:
        if node in stops or node.op in operators.NORMS:
            return False
        # Positions times frequencies may be written as a MatMul.
        return node.op not in operators.HEAVY or facts.work.depth(node) == 1 or learned.isdisjoint(node.inputs)

    for sink, values, reason in _sinks(graph):
        if sink in facts.ports and not set(values).isdisjoint(facts.changing(sink)):
            yield Pin(sink, reason)
        for node in flow.upstream(graph, values, passes, floats_only=True):
            stops.add(node)
            yield Pin(node, reason)
            readers = (reader for value in node.outputs for reader in graph.readers(value))
            yield from (Pin(reader, reason) for reader in readers if reader.op == OUTPUT)


def _sinks(graph: Graph) -> Iterator[tuple[Node, list[str], str]]:
    for node in graph.nodes:
        if operators.is_decision(graph, node):
            values, reason = node.inputs, f"decision: it leads to the {node.op} '{node.name}'"
        elif node.op in _PERIODIC:
            values, reason = node.inputs, f"angle: it leads to the {node.op} '{node.name}'"
        elif node.op in operators.COORDINATES:
            values = tuple(value for i, value in enumerate(node.inputs) if i in operators.COORDINATES[node.op])
            reason = f"coordinates: it gives positions to the {node.op} '{node.name}'"
        else:
            continue
        if graph.floats(values):
            yield node, graph.floats(values), reason


def _learned_values(graph: Graph) -> set[str]:
    """All that is made of more than shapes, integers and vectors of constants."""
    matrices = [name for name, t in graph.constants.items() if sum(size > 1 for size in t.dims) > 1]
    sources = [*graph.floats(graph.inputs), *matrices]
    return {*sources, *flow.outputs_of(flow.downstream(graph, sources, flow.carries_values))}


def lengths(facts: Facts) -> Iterator[Pin]:
    """Where a decision sets a tensor's length and all that feeds it is cheap, all of that is FP32."""
    graph = facts.graph
    if not (decisions := [node for node in graph.nodes if operators.is_decision(graph, node)]):
        return
    filters = [node for node in graph.nodes if node.op in operators.FILTERS]
    conditions = [value for node in filters for value in node.inputs[node.op == "Compress" :]]
    logic = flow.upstream(graph, conditions, lambda node: flow.carries_values(node) and node.op not in operators.HEAVY)
    setters = flow.size_setters(graph) | flow.outputs_of([*filters, *logic])
    pinned: set[Node] = set()
    for decision in reversed(decisions):
        if decision not in pinned and not setters.isdisjoint(decision.outputs):
            feeding = flow.upstream(graph, decision.inputs, flow.carries_values)
            if facts.work.share(feeding) < MOST_WORK_FOR_A_LENGTH:
                pinned.update(feeding)
                yield from (
                    Pin(node, f"length: it leads to '{decision.name}', which sets a length") for node in feeding
                )


def variances(facts: Facts) -> Iterator[Pin]:
    """Squares leave the format's range long before their roots do, so a norm is FP32 from square to division."""
    graph = facts.graph
    for root in graph.nodes:
        if operators.power(graph, root) not in (0.5, -0.5) or not (before := _from_squares(graph, root.inputs[0])):
            continue
        after = _to_division(graph, root)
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
                yield from (Pin(member, reason) for member in (node, *after))


def running_sums(facts: Facts) -> Iterator[Pin]:
    """Small steps vanish in a 16-bit total."""
    for node in facts.ports:
        if node.op in ("CumSum", "CumProd"):
            yield Pin(node, f"running sum: {node.op} rounds each step")
        elif node.op in _SIXTEEN_BIT_INSIDE:
            yield Pin(node, f"running sum: {node.op} would hold its exponentials or squares in 16 bits")
        elif node.op == CARRY and len(node.inputs) > 1:
            cycle = _cycle(facts.graph, node)
            if any(member.op in ("Add", "Sub", "Sum") for member in cycle):
                yield from (Pin(member, f"running sum: '{node.outputs[0]}' adds up over a loop") for member in cycle)


def _cycle(graph: Graph, carry: Node) -> Iterable[Node]:
    """The light nodes through which a loop's state comes back to itself."""
    if not carry.outputs or (body := graph.homes[carry.outputs[0]]) == carry.scope:
        return []

    def passes(node: Node) -> bool:
        return node.op in _IN_A_TOTAL and node.scope >= body

    onward = set(flow.downstream(graph, carry.outputs[:1], passes))
    return [carry, *(node for node in flow.upstream(graph, carry.inputs[1:], passes) if node in onward)]
