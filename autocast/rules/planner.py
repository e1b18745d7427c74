"""Makes a ``Plan``, which lists the nodes that stay FP32 and says why. Every other node becomes 16-bit.

The first of these that applies decides a node's type:

1. A node without a 16-bit form on the target is FP32, and a plugin has the types that the user declared.
2. A node that the user includes is 16-bit.
3. A node that the user excludes, or that a rule pins, is FP32.
4. A node that must share its type with an FP32 node is FP32.
5. A compute-bound node, a Q or DQ node, and an input or output of the model is 16-bit. With ``--target cpu``,
   where a node's type is only that of its weights, every node is.
6. The partition gives each remaining node the faster type.

The rules run once, when the ``Planner`` is made. If their plan misses the tolerance, the search asks the same planner
for further plans in which it *promotes* more nodes to FP32. In names, "low" means 16-bit.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Mapping
from dataclasses import replace

from autocast.arrays import FLOAT
from autocast.calibration.statistics import Statistics
from autocast.errors import listing
from autocast.graph.dataflow import Along, backbone_nodes, unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import COMPUTE_BOUND, EXACT, INPUT, OUTPUT, QUANTIZING, Effect
from autocast.log import warn
from autocast.plan import Heading, Plan, Reason
from autocast.rules import digits, limits, overrides, quantization, roles
from autocast.rules.facts import Facts
from autocast.rules.partition import Partition, merge_groups, outside_the_backbone, same_type_groups
from autocast.rules.rescaling import rescale_where_useful
from autocast.targets.speed import Costs

# Every rule. The order changes no type, but a node's reason is that of the first rule that pins it.
_RULES = (
    quantization.scales,
    quantization.integer_sums,
    quantization.implied_ranges,
    roles.running_sums,
    roles.exact_values,
    roles.lengths,
    roles.whole_numbers,
    digits.positions,
    limits.too_large,
    limits.large_scores,
    digits.near_singularities,
    digits.standardizations,
    digits.batch_norms,
    digits.input_offsets,
    digits.cancellations,
    limits.large_means,
    limits.possible_overflows,
    limits.too_small,
    limits.unobserved,
)

_ALWAYS_WORTH_LOWERING = COMPUTE_BOUND | QUANTIZING | {Effect.INTERFACE}
_NO_GAIN = Reason(Heading.NO_GAIN, "the Casts would cost more than 16 bits save")
_TOO_RISKY = Reason(Heading.NO_GAIN, "outside the network's layers, 16 bits gain too little for their risk")


class Planner:
    """Makes plans for one prepared graph. Each is a copy of ``blank``, a plan with the options but no FP32 nodes.

    Attributes:
        graph: The prepared graph, before any rescaling.
        facts: The facts of the rescaled graph, to which all the nodes below belong.
        nodes: The nodes that have a float type to choose, and those that cannot be 16-bit.
        groups: The same nodes, in disjoint groups that share one type.
        forced: The nodes that the user forces to 16 bits.
        overridden: The forced nodes that would otherwise be FP32, each with the reason.
    """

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
        self._risky = outside_the_backbone(self.facts)

        pins = list(overrides.user_pins(self.facts, custom_exclusions))
        pins += [pin for rule in _RULES for pin in rule(self.facts)]
        self._pins: dict[Node, Reason] = {}
        for node, heading, detail in pins:
            if node in constraints and constraints[node].is_convertible:
                self._pins.setdefault(node, Reason(heading, detail))
        self.overridden = {node: reason for node, reason in self._pins.items() if node in self.forced}

        groups = same_type_groups(self.facts)
        self._group_names = {node: group.name for group in groups for node in group.nodes}
        self.groups = merge_groups(self.nodes, [group.nodes for group in groups])

    def plan(self, promoted: Mapping[Node, Reason] | None = None) -> Plan:
        """Return the plan that the rules and the partition give, with the ``promoted`` nodes in FP32 too."""
        pins = {**(promoted or {}), **self._pins}
        reasons = {node: reason for node, reason in pins.items() if node not in self.forced}
        reasons |= self._tied_to(reasons)
        fp32 = self._unsupported.union(reasons)
        low: set[Node] = set()  # these are 16-bit whatever the Casts around them cost
        stores_only = self.facts.target.stores_only
        for group in self.groups:
            if stores_only or any(node in self.forced or node.effect in _ALWAYS_WORTH_LOWERING for node in group):
                low.update(node for node in group if node not in fp32)
        for node in Partition(self.facts, self._risky, self.groups, low, fp32, self.facts.costs, {}).fp32_nodes():
            reasons[node] = _TOO_RISKY if node in self._risky else _NO_GAIN
        return self._plan_with(reasons)

    def promotion(self, start: Plan, costs: Costs, surcharges: Mapping[Node, float]) -> Partition:
        """Return a partition that may promote any 16-bit node of ``start``, even a compute-bound one, unless forced."""
        low = set(self.low_nodes(start))
        movable = {node for node in low - self.forced if not self._lacks_fp32_kernel(node)}
        fixed = [group for group in self.groups if not movable.issuperset(group)]
        held = low.intersection(itertools.chain(*fixed))
        fp32 = set(self.nodes) - low
        return Partition(self.facts, self._risky, self.groups, held, fp32, costs, surcharges)

    def promoting(self, start: Plan, promoted: Mapping[Node, Reason]) -> Plan:
        """Return ``start`` with exactly these nodes in FP32 too. The partition does not run again."""
        by_name = self.facts.graph.by_name
        plan = self._plan_with({by_name[name]: why for name, why in start.fp32.items()} | dict(promoted))
        still_low = {name: why for name, why in start.fp32_arithmetic.items() if name not in plan.fp32}
        return replace(plan, fp32_arithmetic=still_low)

    def with_only(self, plan: Plan, low_nodes: Collection[Node]) -> Plan:
        """Return the plan in which just these nodes are 16-bit."""
        fp32 = {node.name: Reason(Heading.TOLERANCE) for node in self.nodes if node not in low_nodes}
        rounded_masks = [mask.source for mask in self.facts.masks if any(node in low_nodes for node in mask.nodes)]
        return replace(plan, fp32=fp32, masks=tuple(mask for mask in plan.masks if mask in rounded_masks))

    def _plan_with(self, reasons: Mapping[Node, Reason]) -> Plan:
        """Return the plan in which these nodes are FP32."""
        fp32 = self._unsupported.union(reasons)
        masks = []  # those to clamp, because some node would round their huge value
        for mask in self.facts.masks:
            producer = self.facts.graph.producers.get(mask.source)
            if mask.needs_clamp and not fp32.issuperset(filter(None, (*mask.nodes, producer))):
                masks.append(mask.source)
        # Unsupported nodes are always FP32, so the plan omits them.
        listed = {node.name: reasons[node] for node in self.nodes if node in fp32 and node not in self._unsupported}
        return replace(self._blank, fp32=listed, exponents=self._exponents, masks=tuple(masks))

    def output_tail(self, plan: Plan, outputs: Collection[str]) -> set[Node]:
        """Return the 16-bit nodes between the last compute-bound node and these outputs, if any of them rounds.

        Moving them to FP32 costs next to nothing, and keeps the outputs' fine differences.
        """
        graph = self.facts.graph
        stops = backbone_nodes(graph)
        stops.update(node for node in graph.nodes if node.is_compute_bound or node.op == INPUT)
        reach = upstream(graph, unlabelled(outputs), lambda node: node not in stops, Along.FLOATS)
        tail = {*reach.nodes, *(node for name in outputs for node in graph.consumers(name) if node.op == OUTPUT)}
        low = set(self.low_nodes(plan))
        nodes = {node for group in self.groups if not tail.isdisjoint(group) for node in group} & (low - self.forced)

        def rounds(node: Node) -> bool:
            only_passes_on = node.effect in EXACT or node.op == OUTPUT
            return not only_passes_on or any(
                graph.producers.get(name) not in low for name in graph.fp32_among(node.inputs)
            )

        return nodes if any(map(rounds, nodes)) else set()

    def safest_plan(self, reason: Reason) -> Plan:
        """Return the plan in which every node is FP32, except those that the user forced to 16 bits."""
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
        """Return the nodes that are 16-bit in the plan."""
        return [node for node in self.nodes if node.name not in plan.fp32 and node not in self._unsupported]

    def _lacks_fp32_kernel(self, node: Node) -> bool:
        """Whether the node would leave the GPU in FP32, as GroupQueryAttention does on CUDA."""
        return any(runtime.runs_on_the_cpu(node, FLOAT, self.graph.opset) for runtime in self.facts.target.runtimes)

    def _forced_nodes(self) -> set[Node]:
        """Return the nodes that the user forces to 16 bits, and warn about those that have no 16-bit form."""
        included = overrides.included(self.facts)
        refused = [node for node in self.nodes if node in included and node in self._unsupported]
        if refused:
            why = self.facts.constraints[refused[0]].unsupported
            warn(f"{listing(node.name for node in refused)} stays FP32 although included: {why}.")
        if self.facts.options.force_io_types:
            included |= {node for node in self.nodes if node.effect is Effect.INTERFACE}
        return {node for node in included if self.facts.constraints[node].is_convertible}

    def _tied_to(self, pinned: Container[Node]) -> dict[Node, Reason]:
        """Return the nodes that must be FP32 because another node of their group is, each with that reason."""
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
