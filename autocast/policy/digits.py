"""Rules about digits that calibration never missed: does a value cancel, or does it reach a pole?"""

from __future__ import annotations

from collections.abc import Iterator

from autocast.analysis.dependence import reads_values
from autocast.analysis.numerics import exactness, lengths, levels, poles
from autocast.analysis.numerics.ranges import Response
from autocast.base.reasons import Heading
from autocast.data.derived import SMALLER
from autocast.ir.dataflow import float_inputs_of, upstream
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, HEAVY, Effect
from autocast.policy.facts import Facts
from autocast.policy.pins import Pin, pin, pin_all

_MOST_DEVIATIONS = 32  # for a mean beyond this, rounding a value costs a hundredth of a deviation
_MOST_CANCELLATION = 16  # chosen: four of FP16's eleven bits
_MOST_TIME_FOR_A_FRONT_END = 0.05
_BATCH_NORM_VARIANCE = 4


def near_poles(facts: Facts) -> Iterator[Pin]:
    """A division, a logarithm or a root is FP32, with the light arithmetic that serves it."""
    graph = facts.graph
    found = poles.poles(graph)
    paths = poles.paths_to(
        graph, {node: node for node in found} | poles.completing_divisions(graph, found), facts.in_masks
    )
    for node, (pole, _) in paths.items():
        heading = Heading.VARIANCE if graph.power(pole) in (0.5, -0.5) else Heading.GUARD
        yield pin(node, heading, f"it serves the {pole.op} '{pole.name}', which needs every digit of a small value")
    logged = [node for node, path in paths.items() if path.keeps_scale and path.consumer.effect is Effect.LOG]
    for product in dict.fromkeys(filter(None, map(graph.producers.get, float_inputs_of(graph, logged)))):
        if product.effect in HEAVY and product not in paths:
            yield from _front_end(facts, product)


def cancellations(facts: Facts) -> Iterator[Pin]:
    """Where a sum falls far below its terms on inputs that are alike, its digits are those that the terms lose."""
    graph = facts.graph
    sums = {}
    for node in facts.constraints:
        terms = [value for value in graph.floats(node.inputs) if not graph.is_foldable(value)]
        if node.effect in ADDING and len(terms) > 1:
            least = min(_response(facts, value).to_alike for value in terms)
            if _response(facts, node.outputs[0]).to_alike * _MOST_CANCELLATION < min(least, 1):
                sums[node] = node
    for node, (total, _) in poles.paths_to(graph, sums, facts.in_masks).items():
        yield pin(node, Heading.VARIANCE, f"it serves '{total.name}', whose terms cancel on inputs that are alike")


def positions(facts: Facts) -> Iterator[Pin]:
    """Positions lose their last digits beyond 2048, which matters in a difference or a Softmax; lengths overflow."""
    for node, consumer in lengths.positions_needing_digits(facts.graph).items():
        detail = f"it takes a position, a length or a running total to the {consumer.op} '{consumer.name}'"
        yield pin(node, Heading.POSITION, detail)


def flat_inputs(facts: Facts) -> Iterator[Pin]:
    """Where the model subtracts an input's own level, what remains may be far smaller than any that was seen."""
    in_masks = {mask.source for mask in facts.masks}
    for node, name in levels.cancelled_levels(facts.graph, facts.ranges, in_masks).items():
        detail = f"it carries the level of '{name}', which the model subtracts to get its signal"
        yield pin(node, Heading.VARIANCE, detail)


def standardizations(facts: Facts) -> Iterator[Pin]:
    """Subtracting a fixed mean leaves few digits, if the mean is far larger than the deviation."""
    for subtraction, feeding in exactness.distant_standardizations(facts.graph, _MOST_DEVIATIONS):
        detail = (
            f"'{subtraction.name}' subtracts a mean over {_MOST_DEVIATIONS} times the standard deviation, "
            f"so {facts.options.precision.label} would lose the signal"
        )
        yield from pin_all([*feeding, subtraction], Heading.VARIANCE, detail)


def batch_norms(facts: Facts) -> Iterator[Pin]:
    """A stored variance that is tiny, with a tiny epsilon, keeps too few digits to divide by."""
    for node in facts.constraints:
        name = node.input(_BATCH_NORM_VARIANCE)
        if node.op == "BatchNormalization" and name in facts.ranges_with_masks:
            least = facts.ranges_with_masks[name].min
            if least + node.attribute("epsilon", 1e-5) < facts.options.precision.smallest_normal / 16:
                yield pin(node, Heading.VARIANCE, f"'{name}' holds {least:.2g}, and its epsilon is tiny too")


def _front_end(facts: Facts, product: Node) -> Iterator[Pin]:
    """A logarithm shows the faintest part of an energy that fades with the input. All before it is FP32, if cheap."""
    graph = facts.graph
    before = upstream(graph, float_inputs_of(graph, [product]), reads_values)
    fades = _response(facts, product.outputs[0]).to_smaller < SMALLER * _MOST_CANCELLATION
    has_squares = any(_response(facts, value).to_smaller < SMALLER / _MOST_CANCELLATION for value in before.values)
    nodes = [product, *before.nodes]
    if fades and has_squares and sum(map(facts.costs.of_node, nodes)) <= _MOST_TIME_FOR_A_FRONT_END:
        detail = f"on quieter inputs the energy in '{product.name}' fades, and its logarithm is taken"
        yield from pin_all(nodes, Heading.TOO_SMALL, detail)


def _response(facts: Facts, value: str) -> Response:
    seen = facts.ranges.get(value)
    return (seen and seen.response) or Response()
