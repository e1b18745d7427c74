"""Rules about values: what the format cannot hold, and what calibration never saw."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autocast.analysis import op_sets as operators
from autocast.analysis.facts import Facts
from autocast.base.precision import Format
from autocast.calibration.statistics import Range
from autocast.ir.node import Node
from autocast.policy.pins import Pin, old_pin

_SATURATED = 20  # Tanh, Sigmoid and Erf are flat beyond this
_LONGEST_WAY_TO_SATURATION = 6


def _limit(facts: Facts, value: str) -> float:
    if facts.graph.is_weight(value):
        return facts.options.init_max or facts.options.precision.largest
    return facts.activation_limit


def is_too_large(facts: Facts, value: str) -> bool:
    if (found := facts.ranges.get(value)) is None or found.peak <= _limit(facts, value):
        return False
    if facts.graph.is_weight(value):
        return True
    return facts.options.data_max is not None or not only_saturates(facts, value, facts.options.precision.largest)


def only_saturates(facts: Facts, value: str, least: float, steps: int = _LONGEST_WAY_TO_SATURATION) -> bool:
    """Whether any size from ``least`` up, infinity too, has the same effect, as with x^3 in a GELU."""

    def saturates(node: Node, position: int) -> bool:
        if node.op in operators.SATURATING:
            return least >= _SATURATED
        if node.op not in ("Mul", "Add") or not steps:
            return False
        other = node.inputs[1 - position]
        if node.op == "Mul":
            left = least * abs(facts.graph.scalar(other) or 0)
        else:
            left = least - (facts.ranges[other].peak if other in facts.ranges else math.inf)
        return left >= _SATURATED and only_saturates(facts, node.outputs[0], left, steps - 1)

    # A sum that overflows on its way may end at the wrong infinity, or NaN.
    is_sum = facts.graph.producers[value].op in operators.HEAVY
    return not is_sum and bool(uses := facts.graph.uses(value)) and all(saturates(*use) for use in uses)


def too_large(facts: Facts) -> Iterator[Pin]:
    """A tensor must fit the format, an activation with room to spare."""
    for node, value in facts.operands():
        if is_too_large(facts, value):
            peak, limit = facts.ranges[value].peak, _limit(facts, value)
            yield old_pin(node, f"too large: '{value}' reaches {peak:.3g}, above {limit:.5g}")
        elif value in facts.ranges and facts.ranges[value].nan:
            yield old_pin(node, f"range unknown: '{value}' holds NaN in the original")


def keeps_no_digits(found: Range, low: Format) -> bool:
    """Subnormal numbers lose a digit with each halving. A sparse tensor has a small mean, but a fair peak."""
    return 0 < found.mean < low.smallest_normal / 16 and found.peak < low.smallest_normal * 16


def too_small(facts: Facts) -> Iterator[Pin]:
    for node, value in facts.operands():
        # A bias or a statistic that vanishes beside the result does no harm.
        is_side_term = node.op in operators.LINEAR | operators.NORMS and value in node.inputs[2:]
        if not is_side_term and (found := facts.ranges.get(value)) and keeps_no_digits(found, facts.options.precision):
            yield old_pin(
                node,
                f"too small: '{value}' is about {found.mean:.2g}, where {facts.options.precision.label} has few digits",
            )


def unobserved(facts: Facts) -> Iterator[Pin]:
    """A tensor that was always empty, or lies in a branch that was never taken, is not known to be safe."""
    if facts.is_measured and facts.options.data_max != math.inf:
        for node, value in facts.operands():
            if value not in facts.ranges:
                yield old_pin(node, f"range unknown: calibration never saw a value in '{value}'")
