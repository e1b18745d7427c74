"""Chooses the tensors to hold divided by a power of two, so that heavy operators around them fit the format."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from autocast.graph.node import Node
from autocast.graph.operators import HEAVY, MOVING, Effect
from autocast.graph.patterns import quantized_operators
from autocast.passes.rescale import (
    Scaling,
    absorbing_input,
    is_private_constant,
    natural_exponent,
    rescale,
    scalable_outputs,
    scaling_of,
)
from autocast.rules import limits, overrides
from autocast.rules.facts import Facts
from autocast.rules.partition import merge_groups

MAX_EXPONENT = 12
_MAX_DERIVED_EXPONENT = 3 * MAX_EXPONENT  # of the square or the cube of a rescaled tensor


class Rescaling(NamedTuple):
    facts: Facts  # of the rescaled graph
    exponents: dict[str, int]  # for each rescaled tensor, the k by which it is held as value / 2^k


def rescale_where_useful(facts: Facts, custom_exclusions: Container[str]) -> Rescaling:
    """Rescale, if that lets more of the work be 16-bit."""
    unchanged = Rescaling(facts, {})
    if facts.options.no_rescale or facts.options.data_max is not None or not facts.is_measured:
        return unchanged
    frozen = _frozen_nodes(facts, custom_exclusions)
    overflowing = _overflowing_operands(facts, frozen)
    exponents = _Chooser(facts, frozen).choose(overflowing) if overflowing else {}
    if not exponents:
        return unchanged
    rescaled = facts.after_rescaling(rescale(facts.graph, exponents))
    if _work_out_of_range(rescaled) < _work_out_of_range(facts) - 1e-12:
        return Rescaling(rescaled, exponents)
    return unchanged


def _frozen_nodes(facts: Facts, custom_exclusions: Container[str]) -> set[Node]:
    """The nodes whose operands must keep their true values."""
    frozen = {pin.node for pin in overrides.user_pins(facts, custom_exclusions)}
    frozen |= {node for node, allowed in facts.constraints.items() if allowed.unsupported and node.effect in HEAVY}
    frozen |= facts.in_masks
    frozen |= {node for group in quantized_operators(facts.graph) for node in group}
    return frozen


def _overflowing_operands(facts: Facts, frozen: Container[Node]) -> list[str]:
    products = [node for node in facts.constraints if node.effect is Effect.LINEAR and node not in frozen]
    operands = [value for node in products for value in facts.convertible_operands_of(node)]
    return [value for value in operands if value in facts.graph.producers and limits.is_too_large(facts, value)]


def _work_out_of_range(facts: Facts) -> float:
    pins = [*limits.too_large(facts), *limits.too_small(facts)]
    return facts.work.share({pin.node for pin in pins})


class _Chooser:
    """A region is a set of tensors between which a common factor passes unchanged. It is known by its first."""

    def __init__(self, facts: Facts, frozen: Container[Node]) -> None:
        self._facts = facts
        self._graph = facts.graph
        self._wanted: dict[str, int] = {}  # by region
        self._scalings: dict[Node, Scaling] = {}  # of the nodes that pass a factor on
        sharing: list[Sequence[str]] = []
        for node in self._graph.nodes:
            scaling = Scaling.NONE if node in frozen else self._scaling_of(node)
            if scaling is Scaling.SAME:
                sharing.append(node.operands)
            elif scaling is Scaling.SKIP_NORM:  # to a factor, it is the Add in it
                sharing.append([*node.inputs_at(node.operator.summands), *scalable_outputs(self._graph, node)])
                scaling = Scaling.SAME
            if scaling not in (Scaling.NONE, Scaling.NORM) and scalable_outputs(self._graph, node):
                self._scalings[node] = scaling

        values = [value for node in self._scalings for value in scalable_outputs(self._graph, node)]
        self._regions = {value: region for region in merge_groups(values, sharing) for value in region}

    def choose(self, overflowing: list[str]) -> dict[str, int]:
        regions = [self._regions[value][0] for value in overflowing if value in self._regions]
        for region in dict.fromkeys(regions):
            self._shrink(region)
        for node in reversed(self._scalings):
            if self._scalings[node] is Scaling.PRODUCT and not self._folds_into_weight(node):
                self._shrink_a_factor(node)
        return self._propagate()

    def _scaling_of(self, node: Node) -> Scaling:
        graph = self._graph
        weights = [value for value in graph.floats(node.inputs) if graph.is_weight(value)]
        if node.effect in MOVING and not all(is_private_constant(graph, weight) for weight in weights):
            return Scaling.NONE  # scaling what is read from a shared table would scale the whole table on each run
        return scaling_of(graph, node)

    def _folds_into_weight(self, node: Node) -> bool:
        """Whether the node can take up any factor in a weight of its own."""
        return self._scalings[node] is Scaling.PRODUCT and absorbing_input(self._graph, node) is not None

    def _producers(self, value: str) -> list[Node]:
        """The nodes that write the tensors of the value's region."""
        return [self._graph.producers[member] for member in self._regions.get(value, ())]

    def _shrink(self, region: str) -> None:
        """Ask for the exponent that makes a region fit, and one more if its small values allow."""
        ranges = self._facts.ranges
        peak = max(ranges[value].peak for value in self._regions[region] if value in ranges)
        if not math.isfinite(peak):
            return
        least = math.ceil(math.log2(peak / self._facts.activation_limit))
        for exponent in (least + 1, least):
            if self._keeps_digits(region, exponent):
                self._want(region, exponent)
                return

    def _shrink_a_factor(self, product: Node) -> None:
        """Scale a product of two activations through the larger of those that come from weights."""
        exponent = self._wanted.get(self._regions[product.outputs[0]][0])
        if not exponent:
            return
        ranges = self._facts.ranges
        factors = product.inputs[:1] if product.effect is Effect.DIVIDE else product.inputs[:2]
        scalable = [value for value in factors if value in ranges and self._is_scalable_for_free(value)]
        for value in sorted(scalable, key=lambda value: -ranges[value].peak):
            if self._keeps_digits(value, exponent):
                self._want(value, exponent)
                return

    def _is_scalable_for_free(self, value: str) -> bool:
        """Whether weights can take up the factor wherever values enter the value's region."""
        sources = [node for node in self._producers(value) if self._scalings[node] is not Scaling.SAME]
        return bool(sources) and all(map(self._folds_into_weight, sources))

    def _keeps_digits(self, value: str, exponent: int) -> bool:
        """Whether the tensors and the weights of the value's region stay clear of underflow at this exponent."""
        if exponent > MAX_EXPONENT:
            return False
        scaled = list(self._regions[value])
        for node in filter(self._folds_into_weight, self._producers(value)):
            scaled.append(node.inputs[absorbing_input(self._graph, node) or 0])
        ranges = self._facts.ranges
        least_mean = math.ldexp(self._facts.options.precision.smallest_normal, exponent - 1)
        return all(member in ranges and not 0 < ranges[member].mean < least_mean for member in scaled)

    def _want(self, value: str, exponent: int) -> None:
        region = self._regions[value][0]
        self._wanted[region] = max(self._wanted.get(region, 0), exponent)

    def _propagate(self) -> dict[str, int]:
        """Follow the factors forward: through squares and roots, until weights or a norm take them up."""
        exponents: dict[str, int] = {}
        settled: dict[str, int] = {}  # each region's exponent, which its first node decides
        for node, scaling in self._scalings.items():
            region = self._regions[scalable_outputs(self._graph, node)[0]][0]
            wanted = self._wanted.get(region, 0)
            if scaling is Scaling.SAME or self._folds_into_weight(node):
                exponent = settled.setdefault(region, wanted)
            else:
                exponent = self._inherited_exponent(node, exponents)
                # A region that must shrink may shrink further, if that spares a Mul here.
                settled.setdefault(region, max(wanted, exponent) if wanted else exponent)
            if exponent:
                exponents |= dict.fromkeys(scalable_outputs(self._graph, node), exponent)
        return exponents

    def _inherited_exponent(self, node: Node, exponents: dict[str, int]) -> int:
        """The exponent of a power, or of a product without weights; 0 if its inputs must be scaled back first."""
        natural = natural_exponent(self._graph, node, exponents)
        is_usable = natural % 1 == 0 and abs(natural) <= _MAX_DERIVED_EXPONENT
        return int(natural) if is_usable else 0
