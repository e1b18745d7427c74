"""Rules about what a value is for. They read the graph alone, so they hold for inputs never seen."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import BF16, FLOAT_TYPES
from autocast.graph.dataflow import (
    Along,
    Direction,
    destinations,
    downstream,
    learned_values,
    origins,
    outputs_of,
    reads_values,
    size_setters,
    solve,
    unlabelled,
    upstream,
)
from autocast.graph.graph import WHOLE_TYPES, Graph
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, DIVISOR, EXACT, HEAVY, INPUT, NUMERATOR, OUTPUT, PASSING, SCALING, Effect
from autocast.graph.ranges import HEADROOM, Ranges
from autocast.graph.weights import numpy_type
from autocast.graph.work import Work
from autocast.plan import Heading, Reason
from autocast.rules.facts import Facts, Pin, pin, pin_all
from autocast.rules.magnitude import growing_values

# Which nodes make a value whose exact digits some consumer needs. Each answer maps a node to that consumer.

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


# What reaches a model's outputs: whole numbers, and the results of decisions.


class WholeNumbers(NamedTuple):
    """A float tensor holds whole numbers up to ``largest``, perhaps beside other values."""

    largest: float
    source: str


def whole_number_outputs(graph: Graph, ranges: Ranges) -> dict[str, WholeNumbers]:
    """The float tensors into which indices, counts or rounded values are copied."""
    seeds = {}
    for node in graph.nodes:
        largest = _largest_made_by(graph, node, ranges)
        if largest > 1:
            seeds[node.outputs[0]] = WholeNumbers(largest, node.name)

    def transfer(node: Node, found: Mapping[str, WholeNumbers]) -> dict[str, WholeNumbers]:
        held = [found[value] for value in node.data_inputs if value in found]
        if not held:
            return {}
        if node.effect in ADDING or node.effect is Effect.MULTIPLY:  # such as a label plus 1
            others = [graph.scalar(value) for value in node.inputs if value not in found]
            if not all(number is not None and number.is_integer() for number in others):
                return {}
            terms = [each.largest for each in held] + [abs(number or 0) for number in others]
            held = [held[0]._replace(largest=sum(terms) if node.effect in ADDING else math.prod(terms))]
        elif node.effect not in PASSING and node.effect is not Effect.SCATTER:
            return {}
        outputs = [value for value in node.outputs if graph.types.get(value) in FLOAT_TYPES]
        return dict.fromkeys(outputs, max(held))

    def join(old: WholeNumbers, new: WholeNumbers) -> WholeNumbers:
        return old if new.largest <= old.largest else new._replace(largest=math.inf)  # it grows around a loop

    return solve(graph, Direction.FORWARD, seeds, transfer, join)


def large_whole_numbers_leaving(graph: Graph, ranges: Ranges, exact_up_to: float) -> dict[Node, str]:
    """The nodes that take whole numbers above ``exact_up_to`` to an output, each with the numbers' source."""
    found = {value: held for value, held in whole_number_outputs(graph, ranges).items() if held.largest > exact_up_to}
    outputs = {
        node: found[node.inputs[0]].source for node in graph.nodes if node.op == OUTPUT and node.inputs[0] in found
    }
    sinks = {node.inputs[0]: source for node, source in outputs.items()}
    return (
        outputs | upstream(graph, sinks, lambda node: any(value in found for value in node.outputs), Along.DATA).nodes
    )


def _largest_made_by(graph: Graph, node: Node, ranges: Ranges) -> float:
    """The largest whole number that the node itself brings into a float tensor; 0 if it brings none."""
    if (
        node.effect not in (Effect.CAST, Effect.ROUND, Effect.SELECT)
        or graph.types.get(node.outputs[0]) not in FLOAT_TYPES
    ):
        return 0
    if node.effect is Effect.ROUND:
        seen = ranges.get(node.outputs[0])
        return math.inf if seen is None else seen.peak * HEADROOM
    if node.effect is Effect.SELECT:
        return _largest_in_table(graph, graph.skip_copies(node.inputs[0]))
    is_from_integers = graph.types.get(node.inputs[0]) in WHOLE_TYPES and graph.scalar(node.inputs[0]) is None
    return _largest_integer(graph, node.inputs[0]) if is_from_integers else 0


def _largest_integer(graph: Graph, value: str) -> float:
    """A bound from the type, or from the axis that an ArgMax or the divisor that a Mod counts up to."""
    dtype = numpy_type(graph.types[value])
    if dtype.kind not in "iu":  # bool, and the types of 4 bits or fewer
        return 1
    parts = origins(graph, value, lambda node: node.effect in PASSING)
    bounds = [_largest_from(graph, graph.producers.get(part), part) for part in parts]
    return min(max(bounds, default=math.inf), np.iinfo(dtype).max)


def _largest_from(graph: Graph, node: Node | None, value: str) -> float:
    numbers = graph.small_constant(value)
    if numbers is not None:
        return float(np.abs(numbers).max())
    if node is not None and node.op == "Mod":
        return graph.scalar(node.inputs[1]) or math.inf
    if node is not None and node.op in ("ArgMax", "ArgMin", "TopK"):
        shape = graph.shape(node.inputs[0])
        length = shape[node.attribute("axis", -1 if node.op == "TopK" else 0)] if shape else None
        if isinstance(length, int):
            return length - 1
    return math.inf


def _largest_in_table(graph: Graph, value: str) -> float:
    """For a float constant that lists whole numbers, such as class numbers, the largest; else 0."""
    if graph.types.get(value) not in FLOAT_TYPES or value not in graph.constants:
        return 0
    largest = 0.0
    for chunk in graph.weights.chunks(graph.constants[value]):
        if not (chunk == np.rint(chunk)).all() or not np.isfinite(chunk).all():
            return 0
        largest = max(largest, float(chunk.max(initial=0)))
    return largest if largest > BF16.exact_integers else 0


def tolerance_of_decisions(
    graph: Graph, decisions: Sequence[Node], tolerance_of: Callable[[str], float], default: float
) -> dict[Node, float]:
    """For each decision, the tightest tolerance of the outputs that follow from it."""
    by_output = {name: tolerance_of(name) for name in graph.outputs}
    found = dict.fromkeys(decisions, default)
    if not decisions or set(by_output.values()) == {default}:
        return found
    for tolerance in sorted(set(by_output.values()), reverse=True):
        outputs = [name for name, own in by_output.items() if own == tolerance]
        causes = upstream(graph, unlabelled(outputs), lambda node: True).nodes
        found |= {node: tolerance for node in decisions if node in causes}
    return found


def only_stores_an_output(graph: Graph, decision: Node) -> bool:
    """Whether the decision rounds numbers that then only leave the model, as 16-bit audio does. It chooses nothing."""

    def stores(node: Node) -> bool:
        return (
            node.effect in EXACT | {Effect.CAST, Effect.ROUND} and graph.types.get(node.outputs[0]) != TensorProto.BOOL
        )

    return stores(decision) and all(node.op == OUTPUT for node in destinations(graph, decision.outputs[0], stores))


# Rules about what a value is for. They read the graph alone, so they hold for inputs never seen.

MOST_WORK_FOR_LENGTHS = 0.25
_LARGEST_ACTIVATION = 256


def exact_values(facts: Facts) -> Iterator[Pin]:
    """Where a small error is a wrong choice or a shifted position, the light arithmetic before it is FP32."""
    consumers = exact_consumers(facts.graph, _small_activations(facts))
    for consumer, inputs in consumers:
        if not set(inputs).isdisjoint(facts.convertible_operands_of(consumer)):
            yield Pin(consumer, _why_exact(facts, consumer))
    for node, consumer in light_arithmetic_before(facts.graph, consumers, facts.work, facts.in_masks).items():
        yield Pin(node, _why_exact(facts, consumer))


def lengths(facts: Facts) -> Iterator[Pin]:
    """Where a decision sets a tensor's length and all that feeds it is cheap, all of that is FP32."""
    decisions = length_decisions(facts.graph)
    causes = affordable_causes(facts.graph, decisions, facts.work, MOST_WORK_FOR_LENGTHS)
    for node, decision in causes.items():
        yield pin(node, Heading.LENGTH, f"it leads to '{decision.name}', which sets a length")


def whole_numbers(facts: Facts) -> Iterator[Pin]:
    """A class number or an index that leaves in a float output must not move to its neighbour."""
    precision = facts.options.precision
    leaving = large_whole_numbers_leaving(facts.graph, facts.ranges, precision.exact_integers)
    for node, source in leaving.items():
        detail = f"it takes the whole numbers of '{source}' to an output, and they may pass {precision.exact_integers}"
        yield pin(node, Heading.WHOLE_NUMBER, detail)


def running_sums(facts: Facts) -> Iterator[Pin]:
    """Small steps vanish in a 16-bit total."""
    for node in facts.constraints:
        if node.effect is Effect.CUMULATE:
            yield pin(node, Heading.RUNNING_SUM, f"{node.op} rounds each step")
        elif node.operator.has_narrow_intermediates:
            yield pin(node, Heading.RUNNING_SUM, f"{node.op} would hold its exponentials or squares in 16 bits")
    for name, nodes in facts.accumulators:
        yield from pin_all(nodes, Heading.RUNNING_SUM, f"'{name}' adds up from step to step")


def _small_activations(facts: Facts) -> set[str]:
    """The values whose sine is an activation function, as in Snake: a network's own, and only a few turns large."""
    periodic = [node.inputs[0] for node in facts.graph.nodes if node.effect is Effect.PERIODIC and node.op != "Mod"]
    small = {value for value in periodic if value in facts.ranges and facts.ranges[value].peak <= _LARGEST_ACTIVATION}
    if not small:
        return set()
    return (small & facts.computed & learned_values(facts.graph)) - growing_values(facts.graph).keys()


def _why_exact(facts: Facts, consumer: Node) -> Reason:
    if facts.graph.is_decision(consumer):
        return Reason(Heading.DECISION, f"it leads to the {consumer.op} '{consumer.name}'")
    if consumer.effect is Effect.PERIODIC:
        return Reason(Heading.ANGLE, f"it leads to the {consumer.op} '{consumer.name}'")
    return Reason(Heading.COORDINATES, f"it gives positions to the {consumer.op} '{consumer.name}'")
