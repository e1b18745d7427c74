"""Which nodes make a value whose exact digits some consumer needs. Each answer maps a node to that consumer."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from autocast.analysis.cost.work import Work
from autocast.analysis.dependence import learned_values, reads_values, size_setters
from autocast.ir.dataflow import Along, downstream, outputs_of, unlabelled, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import DIVISOR, HEAVY, INPUT, NUMERATOR, OUTPUT, PASSING, SCALING, Effect

_COMPRESS_CONDITION = 1


class ExactConsumer(NamedTuple):
    consumer: Node
    inputs: list[str]  # those that it needs exactly


def exact_consumers(graph: Graph, not_angles: Container[str]) -> list[ExactConsumer]:
    """Decisions, periodic functions and readers of coordinates."""
    found = []
    for node in graph.nodes:
        if graph.is_decision(node) or (node.effect is Effect.PERIODIC and node.inputs[0] not in not_angles):
            found.append(ExactConsumer(node, graph.floats(node.inputs)))
        elif node.operator.coordinates:
            found.append(ExactConsumer(node, graph.floats(node.inputs_at(node.operator.coordinates))))
    return [entry for entry in found if entry.inputs]


def light_arithmetic_before(
    graph: Graph, consumers: list[ExactConsumer], work: Work, stops: Container[Node]
) -> dict[Node, Node]:
    """The nodes between these consumers and the last heavy operators or norms, and the outputs that show them."""
    learned = learned_values(graph) if consumers else set()

    def is_light(node: Node) -> bool:
        if node in stops or node.effect is Effect.NORMALIZE:
            return False
        # Positions times frequencies may be written as a MatMul.
        return node.effect not in HEAVY or work.depth(node) == 1 or learned.isdisjoint(node.inputs)

    sinks = {value: consumer for consumer, inputs in reversed(consumers) for value in inputs}
    found = upstream(graph, sinks, is_light, Along.FLOATS).nodes
    return found | _outputs_showing(graph, found)


def _outputs_showing(graph: Graph, producers: dict[Node, Node]) -> dict[Node, Node]:
    """The model's outputs that these nodes compute, and any copies on the way, with the nodes' labels."""
    found: dict[Node, Node] = {}
    for output in graph.nodes:
        producer = graph.real_producer(output.inputs[0]) if output.op == OUTPUT else None
        if producer is not None and producer in producers:
            copies = upstream(graph, unlabelled(output.inputs), graph.is_copy).nodes
            found |= dict.fromkeys([output, *copies], producers[producer])
    return found


def length_decisions(graph: Graph) -> list[Node]:
    """The decisions that set the length of some tensor."""
    decisions = [node for node in graph.nodes if graph.is_decision(node)]
    if not decisions:
        return []
    filters = [node for node in graph.nodes if node.operator.is_filter]
    conditions: list[str] = []
    for node in filters:
        conditions += [node.inputs[_COMPRESS_CONDITION]] if node.op == "Compress" else node.inputs
    logic = upstream(graph, unlabelled(conditions), lambda node: reads_values(node) and node.effect not in HEAVY)
    setters = size_setters(graph).union(outputs_of([*filters, *logic.nodes]))
    return [node for node in decisions if not setters.isdisjoint(node.outputs)]


def affordable_causes(graph: Graph, decisions: list[Node], work: Work, budget: float) -> dict[Node, Node]:
    """All the nodes that feed each decision in turn, while their share of the work stays within ``budget``."""
    found: dict[Node, Node] = {}
    too_expensive: set[Node] = set()
    spent = 0.0

    def is_new_cause(node: Node) -> bool:
        return reads_values(node) and node not in found

    for decision in decisions:
        if decision in too_expensive:
            continue
        inputs = dict.fromkeys(decision.inputs, decision)
        causes = upstream(graph, inputs, is_new_cause).nodes
        share = work.share(causes)
        if spent + share < budget:
            spent += share
            found.update(causes)
        else:
            later = downstream(graph, inputs, lambda node: reads_values(node) and node not in too_expensive)
            too_expensive.update(later.nodes)
    return found


def distant_standardizations(graph: Graph, most_deviations: float) -> Iterator[tuple[Node, list[Node]]]:
    """Each subtraction of a fixed mean that lies far outside its fixed deviation, with the nodes that feed it."""
    for division in graph.nodes:
        if division.effect is not Effect.DIVIDE:
            continue
        centring = graph.real_producer(division.inputs[NUMERATOR])
        if centring is None or centring.effect is not Effect.SUBTRACT:
            continue
        mean = graph.small_constant(centring.inputs[1])
        deviation = graph.small_constant(division.inputs[DIVISOR])
        if mean is None or deviation is None or len({mean.size, deviation.size} - {1}) > 1:
            continue
        if (np.abs(mean).reshape(-1) > most_deviations * np.abs(deviation).reshape(-1)).any():
            inputs = unlabelled(centring.inputs)
            feeding = upstream(graph, inputs, lambda node: node.effect in PASSING or node.op == INPUT, Along.FLOATS)
            yield centring, list(feeding.nodes)


def integer_sum_scalings(graph: Graph) -> dict[Node, Node]:
    """The Casts and products that turn the sums of MatMulInteger or ConvInteger into floats."""
    sums = outputs_of(node for node in graph.nodes if node.effect is Effect.INTEGER_PRODUCT)
    integers = downstream(graph, sums, lambda node: not graph.floats(node.inputs))
    casts = {node: source for node, source in integers.nodes.items() if node.effect is Effect.CAST}
    products: dict[Node, Node] = {}
    for cast, source in casts.items():
        products |= {node: source for node in graph.real_consumers(cast.outputs[0]) if node.effect in SCALING}
    operands = {value: source for node, source in products.items() for value in graph.floats(node.inputs)}
    factors = upstream(
        graph, operands, lambda node: node.effect is Effect.MULTIPLY or graph.is_copy(node), Along.FLOATS
    )
    return casts | products | factors.nodes
