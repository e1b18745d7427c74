"""Turns facts into plans. Precedence: cannot be low, plugin types, include, exclude, then our rules."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from autocast.decide import limits, wishes
from autocast.decide.facts import Facts, after_rescaling, gather
from autocast.decide.masks import Mask
from autocast.decide.partition import FP32, LOW, partition
from autocast.decide.rescaling import choose_exponents
from autocast.decide.rules import RULES
from autocast.decide.ties import classes, find_ties, quantized_groups
from autocast.errors import listing
from autocast.graph import operators
from autocast.graph.index import INPUT, OUTPUT, Graph, Node
from autocast.graph.rescale import rescale
from autocast.log import warn
from autocast.measure.statistics import Statistics
from autocast.options import Options
from autocast.plan import Plan

_CHEAPER = "fewer bytes: the Casts around it would cost more than it saves"


class Planner:
    """``source`` is the fingerprint of the graph before its opset was raised."""

    def __init__(self, graph: Graph, source: str, options: Options, statistics: Statistics | None) -> None:
        self.graph, self._source = graph, source
        self.facts, self._exponents = _rescaled(gather(graph, options, statistics))
        facts = self.facts
        able = [node for node, ports in facts.ports.items() if ports.can_be_low]
        wanted = wishes.included(facts)
        self.forced = wanted.intersection(able)
        self.obstacles = {node: f"cannot be low: {p.obstacle}" for node, p in facts.ports.items() if p.obstacle}
        if refused := [node for node in self.obstacles if node in wanted]:
            warn(
                f"{listing(n.name for n in refused)} stays FP32 although included: {facts.ports[refused[0]].obstacle}."
            )
        self._pins: dict[Node, str] = {}
        for rule in RULES:
            for node, reason in rule(facts):
                if node in facts.ports and facts.ports[node].can_be_low:
                    self._pins.setdefault(node, reason)
        ties = find_ties(facts)
        self._tied_by = {node: tie.what for tie in ties for node in tie.nodes}
        self.nodes = [node for node, ports in facts.ports.items() if ports.obstacle or ports.can_be_low]
        tied = classes(self.nodes, (tie.nodes for tie in ties))
        self.groups = list({group[0]: group for group in tied.values()}.values())

    def plan(self, promoted: Mapping[Node, str] | None = None) -> Plan:
        """The plan that the rules give, with the ``promoted`` nodes in FP32 too."""
        pins = {**(promoted or {}), **self._pins, **self.obstacles}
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
        fp32 = {node.name: reasons[node] for node in self.nodes if node in reasons and node not in self.obstacles}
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
        return [node for node in self.nodes if node.name not in plan.fp32 and node not in self.obstacles]


def _belongs_low(node: Node) -> bool:
    return node.op in operators.HEAVY or node.op in (INPUT, OUTPUT, operators.QUANTIZE, operators.DEQUANTIZE)


def _rescaled(facts: Facts) -> tuple[Facts, dict[str, int]]:
    """The facts after rescaling, if that lets more of the work go low."""
    options = facts.options
    if options.no_rescale or options.data_max is not None or not facts.measured:
        return facts, {}
    untouchable = {pin.node for rule in (wishes.excluded, wishes.deep_reductions) for pin in rule(facts)}
    untouchable |= {node for node, ports in facts.ports.items() if ports.obstacle and node.op in operators.HEAVY}
    untouchable |= {node for mask in facts.masks for node in mask.nodes}
    untouchable |= {node for tie in quantized_groups(facts.graph) for node in tie.nodes}
    if not (exponents := choose_exponents(facts, untouchable)):
        return facts, {}
    after = after_rescaling(facts, rescale(facts.graph, exponents))

    def unfit(candidate: Facts) -> float:
        return candidate.work.share({p.node for rule in (limits.too_large, limits.too_small) for p in rule(candidate)})

    return (after, exponents) if unfit(after) < unfit(facts) - 1e-12 else (facts, {})
