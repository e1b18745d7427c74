"""Finds the nodes for which a runtime refuses a converted model. That is no matter of accuracy."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autocast.base.errors import listing
from autocast.base.log import warn
from autocast.base.reasons import Heading, Reason
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.plan import Plan
from autocast.policy.planner import Planner
from autocast.transforms.apply import apply


class Refusal(NamedTuple):
    words: str  # the runtime's own
    node: str | None = None  # if it names one


@dataclass(frozen=True)
class Gate:
    """Something that a result must get through."""

    runtime: str
    refusal: Callable[[Graph], Refusal | None]


def repair(planner: Planner, plan: Plan, gate: Gate, refusal: Refusal | None) -> bool:
    """Pin nodes to FP32 until the gate takes the plan's model, and return whether it then does."""
    while refusal is not None:
        nodes = _refused_nodes(planner, plan, gate, refusal)
        if not nodes:
            return False
        names = listing(node.name for node in nodes)
        warn(f"{names} stays FP32, because {gate.runtime} fails otherwise: {refusal.words}.")
        reason = Reason(Heading.UNSUPPORTED, f"{gate.runtime} fails with it in 16 bits: {refusal.words}")
        planner.pin(nodes, reason)
        plan = replace(plan, fp32={**plan.fp32, **{node.name: reason for node in nodes}})
        refusal = gate.refusal(apply(planner.graph, plan).converted)
    return True


def _refused_nodes(planner: Planner, plan: Plan, gate: Gate, refusal: Refusal) -> Sequence[Node]:
    """The group of the node that the runtime names, or else the first group whose 16 bits make it fail."""
    low_nodes = set(planner.low_nodes(plan))
    groups = [[node for node in group if node in low_nodes] for group in planner.groups]
    groups = sorted(filter(None, groups), key=lambda group: group[0].index)
    for group in groups:
        if any(node.name == refusal.node for node in group):
            return group

    def is_refused_with(count: int) -> bool:
        fewer = planner.with_only(plan, {node for group in groups[:count] for node in group})
        return gate.refusal(apply(planner.graph, fewer).converted) is not None

    count = bisect.bisect_left(range(len(groups)), True, key=is_refused_with)
    return groups[count - 1] if count else []
