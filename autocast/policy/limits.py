"""Rules about ranges: what the format cannot hold, and what calibration never saw."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autocast.analysis.numerics.ranges import Range
from autocast.base.precision import Format
from autocast.base.reasons import Heading
from autocast.ir.operators import BIAS, QUANTIZING, SCALE, Effect
from autocast.policy.facts import Facts
from autocast.policy.pins import Pin, pin


def too_large(facts: Facts) -> Iterator[Pin]:
    """A tensor must fit the format, and an activation with room to spare."""
    for node, value in facts.convertible_operands():
        if is_too_large(facts, value):
            peak = facts.ranges[value].peak
            yield pin(node, Heading.TOO_LARGE, f"'{value}' reaches {peak:.3g}, above {_limit(facts, value):.5g}")
        elif value in facts.ranges and facts.ranges[value].nan:
            yield pin(node, Heading.RANGE_UNKNOWN, f"'{value}' holds NaN in the original")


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
