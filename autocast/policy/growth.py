"""Rules about values that calibration may have seen only small."""

from __future__ import annotations

from collections.abc import Iterator

from autocast.analysis.numerics import lengths, levels
from autocast.analysis.numerics.growth import differences_of_long_sums, reaching_weights
from autocast.analysis.numerics.magnitude import HEADROOM
from autocast.base.reasons import Heading
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.policy.facts import Facts
from autocast.policy.pins import Pin, pin

_USUAL_MEAN = 16  # where none was measured


def positions(facts: Facts) -> Iterator[Pin]:
    """Positions lose their last digits beyond 2048, which matters in a difference or a Softmax; lengths overflow."""
    for node, consumer in lengths.positions_needing_digits(facts.graph).items():
        yield pin(
            node,
            Heading.POSITION,
            f"it takes a position, a length or a running total to the {consumer.op} '{consumer.name}'",
        )


def long_sums(facts: Facts) -> Iterator[Pin]:
    """A sum over a free axis is FP32 up to its division, unless its terms are too small to overflow."""
    sums = [node for node in facts.constraints if node.effect is Effect.SUM and _may_overflow_when_longer(facts, node)]
    nodes = {node: node for node in sums} | facts.divisors.paths_to_division(sums, as_numerator=True)
    for node, total in nodes.items():
        yield pin(node, Heading.RUNNING_SUM, f"'{total.name}' adds up a number of terms that depends on the input")


def large_means(facts: Facts) -> Iterator[Pin]:
    """Some 16-bit kernels hold a mean's sum and its count in 16 bits, so both must fit."""
    precision = facts.options.precision
    for node in facts.constraints:
        if node.effect is not Effect.AVERAGE:
            continue
        is_free = lengths.averages_a_free_axis(facts.graph, node)
        terms = lengths.LARGE_IMAGE if is_free else facts.work.depth(node) or 1
        mean = facts.ranges.get(node.outputs[0])
        largest_term = _USUAL_MEAN if mean is None else mean.peak * HEADROOM
        if terms * max(largest_term, 1) > precision.largest:
            count = "a number of values that depends on the input" if is_free else f"{terms:,.0f} values"
            yield pin(
                node, Heading.RUNNING_SUM, f"it averages {count}, and their sum or count may not fit {precision.label}"
            )


def possible_overflows(facts: Facts) -> Iterator[Pin]:
    """Powers and exponentials grow faster than the inputs do, and a mask may let a huge constant through."""
    if facts.options.data_max is not None:
        return
    for node, value in facts.convertible_operands():
        peak = facts.possible_peaks.get(value)
        may_overflow = peak is not None and peak.magnitude > facts.options.precision.largest
        if peak is not None and may_overflow and not facts.may_overflow_harmlessly(value):
            yield pin(node, Heading.TOO_LARGE, f"on other data '{value}' may overflow, through {peak.cause}")


def growing_products(facts: Facts) -> Iterator[Pin]:
    """A product of activations grows with both, and over a free axis with its length too."""
    if facts.options.data_max is not None or not facts.is_measured:
        return
    ranges, largest = facts.ranges, facts.options.precision.largest
    grown = {value: growth for value, growth in facts.growth.items() if value in ranges}
    overflowing = {value: growth for value, growth in grown.items() if ranges[value].peak * growth.factor > largest}
    feeds_a_weight_matmul = reaching_weights(facts.graph, overflowing)
    for node, value in facts.convertible_operands():
        if value in overflowing and node not in feeds_a_weight_matmul and not facts.may_overflow_harmlessly(value):
            detail = f"on larger or longer inputs '{value}' may overflow, through '{grown[value].cause}'"
            yield pin(node, Heading.TOO_LARGE, detail)


def cancelling_sums(facts: Facts) -> Iterator[Pin]:
    """The difference of two long sums lies in digits that they lose as they grow."""
    for node, subtraction in differences_of_long_sums(facts.graph, facts.growth).items():
        yield pin(node, Heading.RUNNING_SUM, f"it takes a sum that grows with the input to '{subtraction.name}'")


def shrinking_inverses(facts: Facts) -> Iterator[Pin]:
    """The inverse of a long sum falls below the smallest normal number."""
    for node, value in facts.convertible_operands():
        growth, seen = facts.growth.get(value), facts.ranges.get(value)
        if growth is None or seen is None or growth.with_length >= 1:
            continue
        if 0 < seen.mean * growth.with_length < facts.options.precision.smallest_normal:
            yield pin(node, Heading.TOO_SMALL, f"on longer inputs '{value}' may vanish, through '{growth.cause}'")


def shrinking_products(facts: Facts) -> Iterator[Pin]:
    """Pin a product that underflows on smaller inputs and then reaches a division."""
    graph, smallest = facts.graph, facts.options.precision.smallest_normal
    products = []
    for value, growth in facts.growth.items():
        node, seen = graph.producers[value], facts.ranges.get(value)
        is_light_cause = node.name == growth.cause and node.effect is Effect.MULTIPLY
        may_vanish = seen is not None and 0 < seen.mean / growth.with_size**2 < smallest
        if is_light_cause and may_vanish and facts.divisors.is_before_division(node):
            products.append(node)
    nodes = {node: node for node in products} | facts.divisors.paths_to_division(products, as_numerator=True)
    for node, product in nodes.items():
        yield pin(node, Heading.TOO_SMALL, f"on smaller inputs the product '{product.name}' may vanish, and it divides")


def flat_inputs(facts: Facts) -> Iterator[Pin]:
    """Where the model subtracts an input's own level, what remains may be far smaller than any that was seen."""
    in_masks = {mask.source for mask in facts.masks}
    for node, name in levels.cancelled_levels(facts.graph, facts.ranges, in_masks).items():
        yield pin(
            node, Heading.VARIANCE, f"it carries the level of '{name}', which the model subtracts to get its signal"
        )


def _may_overflow_when_longer(facts: Facts, node: Node) -> bool:
    if not lengths.sums_a_free_axis(facts.graph, node):
        return False
    total = facts.ranges.get(node.outputs[0])
    terms = facts.work.depth(node)
    return total is None or terms is None or total.peak / terms * lengths.LARGE_IMAGE > facts.options.precision.largest
