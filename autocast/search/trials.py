"""Trials: the verdict on a few feeds when just the given roundings happen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from autocast.base.log import progress
from autocast.base.reasons import Heading, Reason
from autocast.emulation.model import emulate
from autocast.emulation.switched import Edge, SwitchedModel
from autocast.ir.constraints import Constraint
from autocast.ir.node import Node
from autocast.ir.operators import EXACT, MOVING, Effect
from autocast.ir.running.sessions import on_runtime
from autocast.plan import Plan
from autocast.policy.facts import Facts
from autocast.policy.groups import merge_groups
from autocast.policy.planner import Planner
from autocast.transforms.apply import apply
from autocast.transforms.spell_out import spell_out
from autocast.verify.judge.verdict import Verdict
from autocast.verify.verifier import Verifier


class Rounding(NamedTuple):
    """One rounding. It happens unless all of its nodes have the remedy."""

    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...] = ()  # where the switched model makes it


class Effort(NamedTuple):
    """How many trials a search may spend."""

    splits: int  # of the roundings, to attribute the error. Each takes one or two trials
    least_stake: float  # the share of the estimated time that is worth a split
    checks: int  # of whole plans: to close in on the goal, and as many to take moves back


Trial = Callable[[Collection[Rounding]], Verdict]


@contextmanager
def cached(trials: AbstractContextManager[Trial]) -> Iterator[Trial]:
    """The same trials, each run only once, and counted as progress."""
    with trials as run, progress("Searching", None, "trial") as step:

        @cache
        def run_once(roundings: frozenset[Rounding]) -> Verdict:
            step()
            return run(roundings)

        yield lambda roundings: run_once(frozenset(roundings))


class SwitchedRoundings:
    """The roundings of a plan's 16-bit nodes, each with its switches."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        self._facts = facts = planner.facts
        self._masks = plan.masks
        owners: dict[Edge, list[Node]] = defaultdict(list)
        chains = []
        for node in planner.low_nodes(plan):
            edges = _rounded_edges(facts, node, Constraint.FOLLOWS)
            for edge in edges:
                owners[edge].append(node)
            if node.effect in EXACT and len(edges) == 2:  # it only hands a rounded value on
                chains.append(edges)
        self._fixed = [edge for node in facts.constraints for edge in _rounded_edges(facts, node, Constraint.LOW)]
        self.roundings = []
        for edges in merge_groups(owners, chains):
            nodes = tuple(dict.fromkeys(node for edge in edges for node in owners[edge]))
            if planner.forced.isdisjoint(nodes):
                self.roundings.append(Rounding(nodes, tuple(edges)))
            else:
                self._fixed += edges

    @contextmanager
    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> Iterator[Trial]:
        facts = self._facts
        edges = dict.fromkeys([*self._fixed, *(edge for rounding in self.roundings for edge in rounding.edges)])
        model = SwitchedModel(emulate(facts.graph), edges, self._masks, facts.options.precision)
        graph, replays = verifier.replaying(spell_out(model.graph))
        with on_runtime(graph.proto, graph.weights, verifier.reference.backend, len(feeds)) as loaded:

            def trial(roundings: Collection[Rounding]) -> Verdict:
                rounded = set(self._fixed).union(*(rounding.edges for rounding in roundings))
                return verifier.measure(loaded, replays, feeds, model.inputs_for(rounded))

            yield trial


def _rounded_edges(facts: Facts, node: Node, kind: Constraint) -> list[Edge]:
    """The edges that round when the node's operands with this constraint are 16-bit."""
    graph = facts.graph
    constraints = facts.constraints[node]
    edges = []
    for value, constraint in zip(node.inputs, constraints.inputs, strict=True):
        # Rounding what is taken from a weight is the same as rounding the weight, and far cheaper.
        is_rounded_later = node.effect in MOVING and value in graph.constants and not facts.is_mask(value)
        if constraint is kind and not is_rounded_later:
            edges.append(Edge(value, node.name))
    for value, constraint in zip(node.outputs, constraints.outputs, strict=True):
        if constraint is kind:
            edges += [Edge(value, other.name) for other in graph.consumers(value) if other.effect is not Effect.SHAPE]
    return edges


@contextmanager
def converted_trials(
    planner: Planner, plan_for: Callable[[set[Node]], Plan], verifier: Verifier, feeds: Sequence[int]
) -> Iterator[Trial]:
    """A device's error arises inside its kernels too, so each trial is a real conversion."""

    def trial(roundings: Collection[Rounding]) -> Verdict:
        converted = apply(
            planner.graph, plan_for({node for rounding in roundings for node in rounding.nodes})
        ).converted
        graph, replays = verifier.replaying(converted)
        with verifier.load(graph, replays) as loaded:
            return verifier.measure(loaded, replays, feeds)

    yield trial


def plan_with_only(planner: Planner, plan: Plan, low_nodes: set[Node]) -> Plan:
    """The plan that a trial stands for."""
    fp32 = {node.name: Reason(Heading.TOLERANCE) for node in planner.nodes if node not in low_nodes}
    rounded_masks = [mask.source for mask in planner.facts.masks if not low_nodes.isdisjoint(mask.nodes)]
    return replace(plan, fp32=fp32, masks=tuple(mask for mask in plan.masks if mask in rounded_masks))
