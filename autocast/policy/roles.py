"""Rules about what a value is for. They read the graph alone, so they hold for inputs never seen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autocast.analysis import flow
from autocast.analysis import op_sets as operators
from autocast.analysis.facts import Facts
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import CARRY, OUTPUT
from autocast.policy.pins import Pin, old_pin

MOST_WORK_FOR_A_LENGTH = 0.25

_PERIODIC = ("Sin", "Cos", "Tan", "Mod")
_IN_A_TOTAL = operators.MOVING | operators.CASTS | {"Add", "Sub", "Sum", "Mul", "Clip", "Min", "Max", CARRY}
_IN_A_LIKELIHOOD = (_IN_A_TOTAL - {CARRY}) | operators.AVERAGING | {"Div"}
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
        if sink in facts.constraints and not set(values).isdisjoint(facts.following_operands(sink)):
            yield old_pin(sink, reason)
        for node in flow.upstream(graph, values, passes, floats_only=True):
            stops.add(node)
            yield old_pin(node, reason)
            consumers = (consumer for value in node.outputs for consumer in graph.consumers(value))
            yield from (old_pin(consumer, reason) for consumer in consumers if consumer.op == OUTPUT)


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
    conditions = [node.inputs[1] if node.op == "Compress" else value for node in filters for value in node.inputs]
    logic = flow.upstream(graph, conditions, lambda node: flow.carries_values(node) and node.op not in operators.HEAVY)
    setters = flow.size_setters(graph) | flow.outputs_of([*filters, *logic])
    pinned: set[Node] = set()
    too_dear: set[Node] = set()
    spent = 0.0
    for decision in decisions:
        if decision in too_dear or setters.isdisjoint(decision.outputs):
            continue
        feeding = flow.upstream(graph, decision.inputs, lambda node: flow.carries_values(node) and node not in pinned)
        if (share := spent + facts.work.share(feeding)) < MOST_WORK_FOR_A_LENGTH:
            spent = share
            pinned.update(feeding)
            yield from (
                old_pin(node, f"length: it leads to '{decision.name}', which sets a length") for node in feeding
            )
        else:
            too_dear.update(
                flow.downstream(graph, decision.inputs, lambda n: flow.carries_values(n) and n not in too_dear)
            )


def log_probabilities(facts: Facts) -> Iterator[Pin]:
    """A confident model's probabilities round to 0 and 1, and their logarithms are then infinite."""
    graph = facts.graph
    for log in (node for node in facts.constraints if node.op == "Log"):
        between = flow.upstream(graph, log.inputs, lambda node: node.op in _IN_A_LIKELIHOOD, floats_only=True)
        read = (graph.producers.get(value) for node in (log, *between) for value in node.inputs)
        if sources := [node for node in read if node is not None and node.op in ("Softmax", "Sigmoid")]:
            reason = f"guard: it takes a probability to the Log '{log.name}'"
            yield from (old_pin(node, reason) for node in (*sources, *between, log))


def running_sums(facts: Facts) -> Iterator[Pin]:
    """Small steps vanish in a 16-bit total."""
    for node in facts.constraints:
        if node.op in ("CumSum", "CumProd"):
            yield old_pin(node, f"running sum: {node.op} rounds each step")
        elif node.op in _SIXTEEN_BIT_INSIDE:
            yield old_pin(node, f"running sum: {node.op} would hold its exponentials or squares in 16 bits")
        elif node.op == CARRY and len(node.inputs) > 1:
            cycle = _cycle(facts.graph, node)
            if any(member.op in ("Add", "Sub", "Sum") for member in cycle):
                yield from (
                    old_pin(member, f"running sum: '{node.outputs[0]}' adds up over a loop") for member in cycle
                )


def _cycle(graph: Graph, carry: Node) -> Iterable[Node]:
    """The light nodes through which a loop's state comes back to itself."""
    if not carry.outputs or (body := graph.scope_of[carry.outputs[0]]) == carry.scope:
        return []

    def passes(node: Node) -> bool:
        return node.op in _IN_A_TOTAL and node.scope >= body

    onward = set(flow.downstream(graph, carry.outputs[:1], passes))
    return [carry, *(node for node in flow.upstream(graph, carry.inputs[1:], passes) if node in onward)]
