"""Rules about what a value is for. They read the graph alone, so they hold for inputs never seen."""

from __future__ import annotations

from collections.abc import Iterator

from autocast.analysis import outputs
from autocast.analysis.dependence import learned_values
from autocast.analysis.numerics import exactness
from autocast.analysis.numerics.lengths import growing_values
from autocast.base.reasons import Heading, Reason
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.policy.facts import Facts
from autocast.policy.pins import Pin, pin, pin_all

MOST_WORK_FOR_LENGTHS = 0.25
_LARGEST_ACTIVATION = 256


def exact_values(facts: Facts) -> Iterator[Pin]:
    """Where a small error is a wrong choice or a shifted position, the light arithmetic before it is FP32."""
    consumers = exactness.exact_consumers(facts.graph, _small_activations(facts))
    for consumer, inputs in consumers:
        if not set(inputs).isdisjoint(facts.convertible_operands_of(consumer)):
            yield Pin(consumer, _why_exact(facts, consumer))
    for node, consumer in exactness.light_arithmetic_before(facts.graph, consumers, facts.work, facts.in_masks).items():
        yield Pin(node, _why_exact(facts, consumer))


def lengths(facts: Facts) -> Iterator[Pin]:
    """Where a decision sets a tensor's length and all that feeds it is cheap, all of that is FP32."""
    decisions = exactness.length_decisions(facts.graph)
    causes = exactness.affordable_causes(facts.graph, decisions, facts.work, MOST_WORK_FOR_LENGTHS)
    for node, decision in causes.items():
        yield pin(node, Heading.LENGTH, f"it leads to '{decision.name}', which sets a length")


def whole_numbers(facts: Facts) -> Iterator[Pin]:
    """A class number or an index that leaves in a float output must not move to its neighbour."""
    precision = facts.options.precision
    leaving = outputs.large_whole_numbers_leaving(facts.graph, facts.ranges, precision.exact_integers)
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
