"""Rules about ranges: what the format cannot hold, now or on other inputs, and what calibration never saw."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autocast.arrays import Format
from autocast.graph.dataflow import unlabelled, upstream
from autocast.graph.operators import BIAS, HEAVY, QUANTIZING, SCALE, Effect
from autocast.graph.ranges import HEADROOM, Range
from autocast.plan import Heading
from autocast.rules import magnitude
from autocast.rules.facts import Facts, Pin, pin
from autocast.rules.magnitude import Extrapolation, Peak

_USUAL_MEAN = 16  # where none was measured
_MOST_FACTORS = 3  # of a product, that are taken to be large at once


def too_large(facts: Facts) -> Iterator[Pin]:
    """A tensor must fit the format, and an activation with room to spare."""
    for node, value in facts.convertible_operands():
        if is_too_large(facts, value):
            peak = facts.ranges[value].peak
            yield pin(node, Heading.TOO_LARGE, f"'{value}' reaches {peak:.3g}, above {_limit(facts, value):.5g}")
        elif value in facts.ranges and facts.ranges[value].nan:
            yield pin(node, Heading.RANGE_UNKNOWN, f"'{value}' holds NaN in the original")


def possible_overflows(facts: Facts) -> Iterator[Pin]:
    """A value must also fit on larger or longer inputs, as derived feeds measured and the graph implies."""
    if facts.options.data_max is not None:
        return
    graph, largest = facts.graph, facts.options.precision.largest
    peaks = Extrapolation(graph, facts.ranges, facts.work, largest).peaks(total.state for total in facts.accumulators)
    for value, seen in facts.ranges.items():
        if seen.response is not None and not (value in peaks and peaks[value].magnitude > largest):
            growth = min(seen.response.to_larger, HEADROOM**_MOST_FACTORS)
            peaks[value] = Peak(seen.peak * growth, f"inputs {HEADROOM} times as large", is_remote=True)
    overflowing = {value for value, peak in peaks.items() if peak.magnitude > largest}
    # A product with weights takes its operands in 16 bits, so nothing is gained by FP32 on the way there.
    remote = {value for value in overflowing if peaks[value].is_remote}
    weighted = [node for node in graph.nodes if node.effect in HEAVY and any(map(graph.is_foldable, node.inputs))]
    operands = unlabelled(value for node in weighted for value in node.inputs if value in remote)
    spared = {*weighted, *upstream(graph, operands, lambda node: not remote.isdisjoint(node.outputs)).nodes}
    for node, value in facts.convertible_operands():
        is_spared = value in remote and node in spared
        if value in overflowing and not is_spared and not facts.may_overflow_harmlessly(value):
            yield pin(node, Heading.TOO_LARGE, f"on other data '{value}' may overflow, through {peaks[value].cause}")


def large_means(facts: Facts) -> Iterator[Pin]:
    """Some 16-bit kernels hold a mean's sum and its count in 16 bits, so both must fit."""
    precision = facts.options.precision
    for node in facts.constraints:
        if node.effect is not Effect.AVERAGE:
            continue
        is_free = magnitude.averages_a_free_axis(facts.graph, node)
        terms = magnitude.LARGE_IMAGE if is_free else facts.work.depth(node) or 1
        mean = facts.ranges.get(node.outputs[0])
        largest_term = _USUAL_MEAN if mean is None else mean.peak * HEADROOM
        if terms * max(largest_term, 1) > precision.largest:
            count = "a number of values that depends on the input" if is_free else f"{terms:,.0f} values"
            detail = f"it averages {count}, and their sum or count may not fit {precision.label}"
            yield pin(node, Heading.RUNNING_SUM, detail)


def too_small(facts: Facts) -> Iterator[Pin]:
    """A tensor must keep some digits. A bias or a statistic that vanishes beside the result does no harm."""
    precision = facts.options.precision
    for node, value in facts.convertible_operands():
        seen = facts.ranges.get(value)
        if seen is None or not _keeps_few_digits(seen, precision):
            continue
        is_side_term = node.effect in (Effect.LINEAR, Effect.NORMALIZE) and value in node.inputs[BIAS:]
        is_scale = node.effect in QUANTIZING and value == node.input(SCALE) and facts.graph.is_foldable(value)
        if not is_side_term and not is_scale:  # a scale has a rule of its own
            detail = f"'{value}' is about {seen.mean:.2g}, where {precision.label} has few digits"
            yield pin(node, Heading.TOO_SMALL, detail)


def unobserved(facts: Facts) -> Iterator[Pin]:
    """A tensor that was always empty, or lies in a branch that was never taken, is not known to be safe."""
    if not facts.is_measured or facts.options.data_max == math.inf:
        return
    for node, value in facts.convertible_operands():
        if value not in facts.ranges:
            yield pin(node, Heading.RANGE_UNKNOWN, f"calibration never saw a value in '{value}'")


def is_too_large(facts: Facts, value: str) -> bool:
    seen = facts.ranges.get(value)
    if seen is None or seen.peak <= _limit(facts, value):
        return False
    return facts.options.data_max is not None or not facts.may_overflow_harmlessly(value)


def _limit(facts: Facts, value: str) -> float:
    if facts.graph.is_weight(value):
        return facts.options.init_max or facts.options.precision.largest
    return facts.activation_limit


def _keeps_few_digits(seen: Range, precision: Format) -> bool:
    """Subnormal numbers lose a digit with each halving. A sparse tensor has a small mean, but an ordinary peak."""
    return 0 < seen.mean < precision.smallest_normal / 16 and seen.peak < precision.smallest_normal * 16
