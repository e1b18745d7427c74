"""Turns facts into plans. Precedence: unsupported nodes, plugin types, include, exclude, then the rules."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Mapping
from dataclasses import replace

from autocast.calibration.statistics import Statistics
from autocast.errors import listing
from autocast.graph.dataflow import Along, feeding_heavy_operators, unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.masks import Mask
from autocast.graph.node import Node
from autocast.graph.operators import EXACT, HEAVY, INPUT, OUTPUT, QUANTIZING, Effect
from autocast.log import warn
from autocast.plan import Heading, Plan, Reason
from autocast.rules import digits, limits, overrides, quantization, roles
from autocast.rules.facts import Facts, Rule
from autocast.rules.partition import Partition, merge_groups, same_type_groups
from autocast.rules.rescaling import rescale_where_useful
from autocast.targets.speed import Costs

# Every rule, in order of precedence: a node's reason is that of the first rule that pins it.

RULES: tuple[Rule, ...] = (
    quantization.scales,
    quantization.integer_sums,
    quantization.implied_ranges,
    roles.running_sums,
    roles.exact_values,
    roles.lengths,
    roles.whole_numbers,
    digits.positions,
    limits.too_large,
    digits.near_poles,
    digits.standardizations,
    digits.batch_norms,
    digits.flat_inputs,
    digits.cancellations,
    limits.large_means,
    limits.possible_overflows,
    limits.too_small,
    limits.unobserved,
)


# Turns facts into plans. Precedence: unsupported nodes, plugin types, include, exclude, then the rules.

_ALWAYS_WORTH_LOWERING = HEAVY | QUANTIZING | {Effect.INTERFACE}
_FEWER_BYTES = Reason(Heading.FEWER_BYTES, "with the Casts around it, 16 bits would gain no time")
_NOT_WORTH_THE_RISK = Reason(
    Heading.FEWER_BYTES, "outside the network's layers, 16 bits gain too little for their risk"
)


class Planner:
    """Makes plans for a prepared graph. ``blank`` is the plan that holds the options, and says how it was prepared."""

    def __init__(
        self, graph: Graph, blank: Plan, statistics: Statistics | None, custom_exclusions: Container[str] = ()
    ) -> None:
        self.graph = graph
        self._blank = blank
        unscaled = Facts.gather(graph, blank.options, statistics)
        self.facts, self._exponents = rescale_where_useful(unscaled, custom_exclusions)

        constraints = self.facts.constraints
        self.nodes = [node for node, allowed in constraints.items() if allowed.unsupported or allowed.is_convertible]
        self._unsupported = {node for node in self.nodes if constraints[node].unsupported}
        self.forced = self._forced_nodes()
        self._pins = self._run_rules(custom_exclusions)
        self.overridden = {node: reason for node, reason in self._pins.items() if node in self.forced}

        groups = same_type_groups(self.facts)
        self._group_names = {node: group.name for group in groups for node in group.nodes}
        self.groups = merge_groups(self.nodes, [group.nodes for group in groups])

    def plan(self, promoted: Mapping[Node, Reason] | None = None) -> Plan:
        """The plan that the rules give, with the ``promoted`` nodes in FP32 too."""
        pins = {**(promoted or {}), **self._pins}
        reasons = {node: reason for node, reason in pins.items() if node not in self.forced}
        reasons |= self._tied_to(reasons)
        fp32 = self._unsupported.union(reasons)
        for node in Partition(self.facts, self.groups, self._surely_low(fp32), fp32, self.facts.costs, {}).fp32_nodes():
            reasons[node] = _NOT_WORTH_THE_RISK if node in self.facts.risky else _FEWER_BYTES

        return self._listing(reasons)

    def promotion(self, start: Plan, costs: Costs, surcharges: Mapping[Node, float]) -> Partition:
        """The choice for the 16-bit nodes of a plan, heavy ones too."""
        low = set(self.low_nodes(start))
        held = [group for group in self.groups if any(node in self.forced or node not in low for node in group)]
        fp32 = set(self.nodes) - low
        return Partition(self.facts, self.groups, low.intersection(itertools.chain(*held)), fp32, costs, surcharges)

    def promoting(self, start: Plan, promoted: Mapping[Node, Reason]) -> Plan:
        """The plan with just these nodes in FP32 too."""
        by_name = self.facts.graph.by_name
        plan = self._listing({by_name[name]: why for name, why in start.fp32.items()} | dict(promoted))
        still_low = {name: why for name, why in start.fp32_arithmetic.items() if name not in plan.fp32}
        return replace(plan, fp32_arithmetic=still_low)

    def with_only(self, plan: Plan, low_nodes: Collection[Node]) -> Plan:
        """Return the plan in which just these nodes are 16-bit."""
        fp32 = {node.name: Reason(Heading.TOLERANCE) for node in self.nodes if node not in low_nodes}
        rounded_masks = [mask.source for mask in self.facts.masks if any(node in low_nodes for node in mask.nodes)]
        return replace(plan, fp32=fp32, masks=tuple(mask for mask in plan.masks if mask in rounded_masks))

    def _listing(self, reasons: Mapping[Node, Reason]) -> Plan:
        fp32 = self._unsupported.union(reasons)
        masks = [mask.source for mask in self.facts.masks if mask.needs_clamp and self._is_rounded(mask, fp32)]
        # Unsupported nodes are always FP32, so the plan omits them.
        listed = {node.name: reasons[node] for node in self.nodes if node in fp32 and node not in self._unsupported}
        return replace(self._blank, fp32=listed, exponents=self._exponents, masks=tuple(masks))

    def output_tail(self, plan: Plan, outputs: Collection[str]) -> set[Node]:
        """Return the 16-bit nodes between the last compute-bound node and these outputs, if any of them rounds.

        Moving them to FP32 costs next to nothing, and keeps the outputs' fine differences.
        """
        graph = self.facts.graph
        backbone = feeding_heavy_operators(graph).union(node for node in graph.nodes if node.effect in HEAVY)
        reach = upstream(
            graph, unlabelled(outputs), lambda node: node not in backbone and node.op != INPUT, Along.FLOATS
        )
        tail = {*reach.nodes, *(node for name in outputs for node in graph.consumers(name) if node.op == OUTPUT)}
        low = set(self.low_nodes(plan))
        nodes = {node for group in self.groups if not tail.isdisjoint(group) for node in group} & (low - self.forced)

        def rounds(node: Node) -> bool:
            only_passes_on = node.effect in EXACT or node.op == OUTPUT
            return not only_passes_on or any(graph.producers.get(name) not in low for name in graph.floats(node.inputs))

        return nodes if any(map(rounds, nodes)) else set()

    def safest_plan(self, reason: Reason) -> Plan:
        """The plan that leaves in FP32 all that the user did not force to 16 bits."""
        plan = self.plan(dict.fromkeys(self.nodes, reason))
        if self.forced:
            return plan
        # With nothing in 16 bits there is no need to rescale, and the nodes that rescaling added are gone.
        fp32 = {name: why for name, why in plan.fp32.items() if name in self.graph.by_name}
        return replace(plan, fp32=fp32, exponents={})

    def pin(self, nodes: Collection[Node], reason: Reason) -> None:
        """Keep these nodes in FP32 in all later plans, even if the user forced them."""
        self.forced.difference_update(nodes)
        self._pins |= dict.fromkeys(nodes, reason)

    def low_nodes(self, plan: Plan) -> list[Node]:
        return [node for node in self.nodes if node.name not in plan.fp32 and node not in self._unsupported]

    def _forced_nodes(self) -> set[Node]:
        included = overrides.included(self.facts)
        refused = [node for node in self.nodes if node in included and node in self._unsupported]
        if refused:
            why = self.facts.constraints[refused[0]].unsupported
            warn(f"{listing(node.name for node in refused)} stays FP32 although included: {why}.")
        if self.facts.options.force_io_types:
            included |= {node for node in self.nodes if node.effect is Effect.INTERFACE}
        return {node for node in included if self.facts.constraints[node].is_convertible}

    def _run_rules(self, custom_exclusions: Container[str]) -> dict[Node, Reason]:
        """The nodes that must be FP32, each with the reason of the first rule that says so."""
        pins = list(overrides.user_pins(self.facts, custom_exclusions))
        for rule in RULES:
            pins += rule(self.facts)
        reasons: dict[Node, Reason] = {}
        for node, reason in pins:
            if node in self.facts.constraints and self.facts.constraints[node].is_convertible:
                reasons.setdefault(node, reason)
        return reasons

    def _tied_to(self, pinned: Container[Node]) -> dict[Node, Reason]:
        """The nodes that are FP32 because another node of their group is."""
        reasons = {}
        for group in self.groups:
            causes = [node for node in group if node in pinned or node in self._unsupported]
            if not causes:
                continue
            for node in group:
                if node not in pinned and node not in self._unsupported and node not in self.forced:
                    detail = f"it shares {self._group_names[node]} with the FP32 '{causes[0].name}'"
                    reasons[node] = Reason(Heading.TIED, detail)
        return reasons

    def _surely_low(self, fp32: Container[Node]) -> set[Node]:
        """The nodes that are 16-bit whatever the Casts around them cost."""
        low: set[Node] = set()
        for group in self.groups:
            if any(node in self.forced or node.effect in _ALWAYS_WORTH_LOWERING for node in group):
                low.update(node for node in group if node not in fp32)
        return low

    def _is_rounded(self, mask: Mask, fp32: Container[Node]) -> bool:
        producer = self.facts.graph.producers.get(mask.source)
        return any(node not in fp32 for node in (*mask.nodes, producer) if node is not None)
