"""Rules about divisors: a norm's variance, and the tiny constants that keep a divisor from zero."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autocast.analysis.numerics import exactness
from autocast.base.reasons import Heading
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.policy.facts import Facts
from autocast.policy.pins import Pin, pin, pin_all

_MOST_DEVIATIONS = 32  # for a mean beyond this, rounding a value costs a hundredth of a deviation
_BATCH_NORM_VARIANCE = 4


def variances(facts: Facts) -> Iterator[Pin]:
    """Squares leave the format's range long before their roots do, so a norm is FP32 from square to division."""
    up_to_roots = facts.divisors.variances()
    roots = dict.fromkeys(up_to_roots.values())
    norms = up_to_roots | _without_safe_products(facts, facts.divisors.paths_to_division(roots))
    # E[x^2] - E[x]^2 is a difference of two near-equal means, and needs the digits of all that goes into either.
    by_subtraction = {root for node, root in up_to_roots.items() if node.effect is Effect.SUBTRACT}
    operands = facts.divisors.arithmetic_before({node: root for node, root in norms.items() if root in by_subtraction})
    for node, root in (*norms.items(), *operands.items()):
        yield pin(node, Heading.VARIANCE, f"it is part of the norm around '{root.name}'")


def guards(facts: Facts) -> Iterator[Pin]:
    """A tiny constant that keeps a division, a logarithm or a root from zero must not become zero."""
    sizes = {node: _tiny_operand(facts, node) for node in facts.constraints}
    guarding = [node for node, size in sizes.items() if size and facts.divisors.is_before_division(node)]
    nodes = {guard: guard for guard in guarding} | facts.divisors.paths_to_division(guarding)
    for node, guard in _without_safe_products(facts, nodes).items():
        yield pin(node, Heading.GUARD, f"the {sizes[guard]:.2g} in '{guard.name}' keeps a value from zero")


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


def _tiny_operand(facts: Facts, node: Node) -> float:
    """The size of a constant that the node adds or bounds by, if the format holds it only as a subnormal; else 0."""
    if node.effect not in (Effect.ADD, Effect.BOUND) and node.op != "Where":
        return 0.0
    constants = [facts.graph.small_constant(value) for value in facts.graph.floats(node.inputs)]
    if node.op == "Clip":
        constants.append(node.attribute("min"))  # before opset 11
    sizes = [float(np.abs(numbers).max()) for numbers in constants if numbers is not None]
    return next((size for size in sizes if 0 < size < facts.options.precision.smallest_normal), 0.0)


def _without_safe_products(facts: Facts, nodes: dict[Node, Node]) -> dict[Node, Node]:
    limit = facts.options.precision.largest
    return {node: cause for node, cause in nodes.items() if not facts.divisors.is_safe_product(node, limit)}
