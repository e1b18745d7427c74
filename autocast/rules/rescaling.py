"""Chooses which tensors to divide by a power of two, so that the MatMuls and Convs around them fit the 16-bit format.

The residual stream of T5 and of many language models goes far beyond 65,504, which would keep every MatMul that writes
to it in FP32. But dividing by 2**k changes no digits, and often costs no time either:

    h = h + MatMul(x, W)   becomes   h / 2**k = h / 2**k + MatMul(x, W / 2**k)

The factor is folded into the weights that feed the stream, and the next norm removes it again. This module only chooses
the exponents, and ``passes/rescale.py`` rewrites the graph. There are three steps:

1. Group the tensors into *regions* that must share one factor, such as the inputs and the output of an Add.
2. For each region with an overflowing operand, choose an exponent that makes it fit and does not make it underflow.
3. Follow the factors forward. The square of a rescaled tensor, for example, has twice its exponent.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from autocast.graph.node import Node
from autocast.graph.operators import COPYING, Effect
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

_MAX_EXPONENT = 12  # a region is divided by at most 2 ** 12
_MAX_DERIVED_EXPONENT = 3 * _MAX_EXPONENT  # of the square or the cube of a rescaled tensor


def rescale_where_useful(facts: Facts, custom_exclusions: Container[str]) -> tuple[Facts, dict[str, int]]:
    """Return the facts of the rescaled graph, and the exponent k of each tensor that it holds as ``value / 2**k``.

    The graph stays as it is unless rescaling brings more of the multiply-adds into the format's range.
    """
    if facts.options.no_rescale or facts.options.data_max is not None or not facts.is_measured:
        return facts, {}
    frozen = _frozen_nodes(facts, custom_exclusions)
    products = [node for node in facts.constraints if node.effect is Effect.LINEAR and node not in frozen]
    operands = [value for node in products for value in facts.convertible_operands_of(node)]
    overflowing = [value for value in operands if value in facts.graph.producers and limits.is_too_large(facts, value)]
    exponents = _Chooser(facts, frozen).choose(overflowing) if overflowing else {}
    if exponents:
        rescaled = facts.after_rescaling(rescale(facts.graph, exponents))
        if _work_out_of_range(rescaled) < _work_out_of_range(facts) - 1e-12:
            return rescaled, exponents
    return facts, {}


def _frozen_nodes(facts: Facts, custom_exclusions: Container[str]) -> set[Node]:
    """Return the nodes whose operands must keep their true values."""
    frozen = {pin.node for pin in overrides.user_pins(facts, custom_exclusions)}
    frozen |= {node for node, allowed in facts.constraints.items() if allowed.unsupported and node.is_compute_bound}
    frozen |= facts.in_masks
    frozen |= {node for group in quantized_operators(facts.graph) for node in group}
    return frozen


def _work_out_of_range(facts: Facts) -> float:
    """Return the fraction of all multiply-adds that stay FP32 because a tensor is too large or too small."""
    pins = [*limits.too_large(facts), *limits.too_small(facts)]
    return facts.work.share({pin.node for pin in pins})


class _Chooser:
    """Chooses the exponents for one graph. The constructor finds the regions."""

    def __init__(self, facts: Facts, frozen: Container[Node]) -> None:
        self._facts = facts
        self._graph = facts.graph
        self._wanted: dict[str, int] = {}  # the exponent for each region, under the name of its first tensor
        self._scalings: dict[Node, Scaling] = {}  # how each node passes a factor on, if it can
        sharing: list[Sequence[str]] = []
        for node in self._graph.nodes:
            scaling = Scaling.NONE if node in frozen else self._scaling_of(node)
            if scaling is Scaling.SAME:
                sharing.append([*node.data_inputs, *node.outputs])
            elif scaling is Scaling.SKIP_NORM:  # its summands and their sum share a factor, as for an Add
                sharing.append([*node.inputs_at(node.operator.summands), *scalable_outputs(self._graph, node)])
                scaling = Scaling.SAME
            if scaling not in (Scaling.NONE, Scaling.NORM) and scalable_outputs(self._graph, node):
                self._scalings[node] = scaling

        values = [value for node in self._scalings for value in scalable_outputs(self._graph, node)]
        self._regions = {value: region for region in merge_groups(values, sharing) for value in region}

    def choose(self, overflowing: list[str]) -> dict[str, int]:
        """Return the exponent of each tensor that must be rescaled for these tensors to fit."""
        regions = [self._regions[value][0] for value in overflowing if value in self._regions]
        for region in dict.fromkeys(regions):
            self._shrink(region)
        for node in reversed(self._scalings):
            if self._scalings[node] is Scaling.PRODUCT and not self._folds_into_weight(node):
                self._shrink_a_factor(node)
        return self._propagate()

    def _scaling_of(self, node: Node) -> Scaling:
        graph = self._graph
        weights = [value for value in graph.fp32_among(node.data_inputs) if graph.is_weight(value)]
        if node.effect in COPYING and not all(is_private_constant(graph, weight) for weight in weights):
            return Scaling.NONE  # scaling what is read from a shared table would scale the whole table on each run
        return scaling_of(graph, node)

    def _folds_into_weight(self, node: Node) -> bool:
        """Whether the node can scale its result by any factor at no cost, by scaling a weight of its own."""
        return self._scalings[node] is Scaling.PRODUCT and absorbing_input(self._graph, node) is not None

    def _producers(self, value: str) -> list[Node]:
        """Return the nodes that write the tensors of this tensor's region."""
        return [self._graph.producers[member] for member in self._regions.get(value, ())]

    def _shrink(self, region: str) -> None:
        """Request the smallest exponent that makes the region fit, plus one for a margin if its small values allow."""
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
        """Pass the exponent of a product of two activations on to one of them, trying the larger first."""
        exponent = self._wanted.get(self._regions[product.outputs[0]][0])
        if not exponent:
            return
        ranges = self._facts.ranges
        factors = product.inputs[:1] if product.effect is Effect.DIVIDE else product.inputs[:2]
        for value in sorted(filter(ranges.__contains__, factors), key=lambda value: -ranges[value].peak):
            # Scaling is free if every node through which values enter the region has a weight to fold it into.
            sources = [node for node in self._producers(value) if self._scalings[node] is not Scaling.SAME]
            if sources and all(map(self._folds_into_weight, sources)) and self._keeps_digits(value, exponent):
                self._want(value, exponent)
                return

    def _keeps_digits(self, value: str, exponent: int) -> bool:
        """Whether this tensor's region, and the weights that feed it, stay clear of underflow at this exponent."""
        if exponent > _MAX_EXPONENT:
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
        """Return each tensor's exponent, by following the factors forward until a weight or a norm removes them."""
        exponents: dict[str, int] = {}
        by_region: dict[str, int] = {}  # each region's exponent, which its first node decides
        for node, scaling in self._scalings.items():
            region = self._regions[scalable_outputs(self._graph, node)[0]][0]
            wanted = self._wanted.get(region, 0)
            if scaling is Scaling.SAME or self._folds_into_weight(node):
                exponent = by_region.setdefault(region, wanted)
            else:
                # A power, or a product of activations, inherits its exponent. If that is fractional or huge,
                # the node's inputs are scaled back first, and its result holds the true values.
                natural = natural_exponent(self._graph, node, exponents)
                exponent = int(natural) if natural % 1 == 0 and abs(natural) <= _MAX_DERIVED_EXPONENT else 0
                # A region that must shrink anyway may shrink further, which saves a Mul after this node.
                by_region.setdefault(region, max(wanted, exponent) if wanted else exponent)
            if exponent:
                exponents |= dict.fromkeys(scalable_outputs(self._graph, node), exponent)
        return exponents
