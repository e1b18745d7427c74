"""Turns facts into plans. Precedence: cannot be low, plugin types, include, exclude, then our rules."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from autocast.analysis.facts import Facts, after_rescaling, gather
from autocast.analysis.masks import Mask
from autocast.base.errors import listing
from autocast.base.log import warn
from autocast.calibration.statistics import Statistics
from autocast.ir import operators
from autocast.ir.graph import INPUT, OUTPUT, Graph, Node
from autocast.options import Options
from autocast.plan import Plan
from autocast.policy import limits, overrides
from autocast.policy.groups import classes, find_ties, quantized_groups
from autocast.policy.partition import FP32, LOW, partition
from autocast.policy.rescaling import choose_exponents
from autocast.policy.rules import RULES
from autocast.transforms.rescale import rescale

_CHEAPER = "fewer bytes: the Casts around it would cost more than it saves"


class Planner:
    """``source`` is the fingerprint of the graph before its opset was raised."""

    def __init__(self, graph: Graph, source: str, options: Options, statistics: Statistics | None) -> None:
        self.graph, self._source = graph, source
        self.facts, self._exponents = _rescaled(gather(graph, options, statistics))
        facts = self.facts
        able = [node for node, constraints in facts.constraints.items() if constraints.is_convertible]
        wanted = overrides.included(facts)
        self.forced = wanted.intersection(able)
        self.unsupported = {
            node: f"cannot be low: {p.unsupported}" for node, p in facts.constraints.items() if p.unsupported
        }
        if refused := [node for node in self.unsupported if node in wanted]:
            why = facts.constraints[refused[0]].unsupported
            warn(f"{listing(n.name for n in refused)} stays FP32 although included: {why}.")
        self._pins: dict[Node, str] = {}
        for rule in RULES:
            for node, reason in rule(facts):
                if node in facts.constraints and facts.constraints[node].is_convertible:
                    self._pins.setdefault(node, reason)
        ties = find_ties(facts)
        self._tied_by = {node: tie.what for tie in ties for node in tie.nodes}
        self.nodes = [
            node
            for node, constraints in facts.constraints.items()
            if constraints.unsupported or constraints.is_convertible
        ]
        tied = classes(self.nodes, (tie.nodes for tie in ties))
        self.groups = list({group[0]: group for group in tied.values()}.values())

    def plan(self, promoted: Mapping[Node, str] | None = None) -> Plan:
        """The plan that the rules give, with the ``promoted`` nodes in FP32 too."""
        pins = {**(promoted or {}), **self._pins, **self.unsupported}
        reasons = {node: reason for node, reason in pins.items() if node not in self.forced}
        fixed = dict.fromkeys(self.forced, LOW)
        for group in self.groups:
            free = [node for node in group if node not in self.forced]
            if (cause := next((node for node in free if node in reasons), None)) is not None:
                fixed |= dict.fromkeys(free, FP32)
                for node in (node for node in free if node not in reasons):
                    reasons[node] = f"tied: it shares {self._tied_by[node]} with the FP32 '{cause.name}'"
            elif len(free) < len(group) or any(map(_belongs_low, free)):
                fixed |= dict.fromkeys(free, LOW)
        reasons |= dict.fromkeys(partition(self.facts, fixed, self.groups), _CHEAPER)
        masks = [m.source for m in self.facts.masks if m.needs_clamp and self._is_rounded(m, reasons)]
        # What no plan can change is not the plan's to list.
        fp32 = {node.name: reasons[node] for node in self.nodes if node in reasons and node not in self.unsupported}
        return Plan(self._source, self.facts.options, fp32, self._exponents, tuple(masks))

    def _is_rounded(self, mask: Mask, fp32: Container[Node]) -> bool:
        source = self.facts.graph.producers.get(mask.source)
        return any(node not in fp32 for node in (*mask.nodes, source) if node is not None)

    def untouched(self, reason: str) -> Plan:
        """The plan that leaves in FP32 all that the user did not force low."""
        plan = self.plan(dict.fromkeys(self.nodes, reason))
        if self.forced:
            return plan
        return replace(plan, fp32={k: v for k, v in plan.fp32.items() if k in self.graph.by_name}, exponents={})

    def low_nodes(self, plan: Plan) -> list[Node]:
        return [node for node in self.nodes if node.name not in plan.fp32 and node not in self.unsupported]


def _belongs_low(node: Node) -> bool:
    return node.op in operators.HEAVY or node.op in (INPUT, OUTPUT, operators.QUANTIZE, operators.DEQUANTIZE)


def _rescaled(facts: Facts) -> tuple[Facts, dict[str, int]]:
    """The facts after rescaling, if that lets more of the work go low."""
    options = facts.options
    if options.no_rescale or options.data_max is not None or not facts.measured:
        return facts, {}
    untouchable = {pin.node for rule in (overrides.excluded, overrides.deep_reductions) for pin in rule(facts)}
    untouchable |= {
        node
        for node, constraints in facts.constraints.items()
        if constraints.unsupported and node.op in operators.HEAVY
    }
    untouchable |= {node for mask in facts.masks for node in mask.nodes}
    untouchable |= {node for tie in quantized_groups(facts.graph) for node in tie.nodes}
    if not (exponents := choose_exponents(facts, untouchable)):
        return facts, {}
    after = after_rescaling(facts, rescale(facts.graph, exponents))

    def unfit(candidate: Facts) -> float:
        return candidate.work.share({p.node for rule in (limits.too_large, limits.too_small) for p in rule(candidate)})

    return (after, exponents) if unfit(after) < unfit(facts) - 1e-12 else (facts, {})
