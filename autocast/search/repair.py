"""Finds the nodes for which a runtime refuses a converted model. That is no matter of accuracy."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autocast.base.errors import listing
from autocast.base.log import warn
from autocast.base.reasons import Heading, Reason
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.plan import Plan
from autocast.policy.planner import Planner
from autocast.search.trials import plan_with_only
from autocast.transforms.apply import apply


@dataclass(frozen=True)
class Gate:
    """Something that a result must get through."""

    runtime: str
    refusal: Callable[[Graph], str | None]  # the runtime's own words, if it refuses a model


def repair(planner: Planner, plan: Plan, gate: Gate, refusal: str) -> bool:
    """Pin to FP32 the first group of nodes that the gate refuses in 16 bits, and return whether there is one."""
    free = set(planner.low_nodes(plan)) - planner.forced
    groups = [[node for node in group if node in free] for group in planner.groups]
    groups = sorted(filter(None, groups), key=lambda group: group[0].index)

    def is_refused_with(count: int) -> bool:
        low_nodes = planner.forced.union(*groups[:count])
        return gate.refusal(apply(planner.graph, plan_with_only(planner, plan, low_nodes)).converted) is not None

    count = bisect.bisect_left(range(len(groups)), True, key=is_refused_with)
    if count == 0:
        return False  # it fails with all of them in FP32
    _pin(planner, groups[count - 1], gate, refusal)
    return True


def _pin(planner: Planner, nodes: Sequence[Node], gate: Gate, refusal: str) -> None:
    warn(f"{listing(node.name for node in nodes)} stays FP32, because {gate.runtime} fails otherwise: {refusal}.")
    planner.pin(nodes, Reason(Heading.UNSUPPORTED, f"{gate.runtime} fails with it in 16 bits: {refusal}"))
