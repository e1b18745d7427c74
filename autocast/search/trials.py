"""Trials: the error on a few feeds when just the given nodes are 16-bit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache

from autocast.base.log import progress
from autocast.base.reasons import Heading, Reason
from autocast.emulation.model import emulate
from autocast.emulation.switched import Edge, SwitchedModel
from autocast.ir.constraints import Constraint
from autocast.ir.node import Node
from autocast.ir.operators import MOVING, Effect
from autocast.ir.running.sessions import on_runtime
from autocast.plan import Plan
from autocast.policy.facts import Facts
from autocast.policy.planner import Planner
from autocast.transforms.apply import apply
from autocast.transforms.spell_out import spell_out
from autocast.verify.verifier import Verifier

Trial = Callable[[Collection[Node]], float]


@contextmanager
def cached(trials: AbstractContextManager[Trial]) -> Iterator[Trial]:
    """The same trials, each run only once, and counted as progress."""
    with trials as run, progress("Searching", None, "trial") as step:

        @cache
        def run_once(low_nodes: frozenset[Node]) -> float:
            step()
            return run(low_nodes)

        yield lambda low_nodes: run_once(frozenset(low_nodes))


@contextmanager
def switched_trials(planner: Planner, plan: Plan, verifier: Verifier, feeds: Sequence[int]) -> Iterator[Trial]:
    """A trial may take any of the nodes that are 16-bit in ``plan``."""
    facts = planner.facts
    edges_of = {node: _rounded_edges(facts, node, Constraint.FOLLOWS) for node in planner.low_nodes(plan)}
    always_rounded = [edge for node in facts.constraints for edge in _rounded_edges(facts, node, Constraint.LOW)]
    edges = dict.fromkeys(itertools.chain(always_rounded, *edges_of.values()))
    model = SwitchedModel(emulate(facts.graph), edges, plan.masks, facts.options.precision)
    graph, replays = verifier.replaying(spell_out(model.graph))
    with on_runtime(graph.proto, graph.weights, verifier.reference.backend, len(feeds)) as loaded:

        def trial(low_nodes: Collection[Node]) -> float:
            rounded = set(always_rounded).union(*(edges_of[node] for node in low_nodes))
            return verifier.measure(loaded, replays, feeds, model.inputs_for(rounded)).needed_tolerance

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
    planner: Planner, plan_for: Callable[[Collection[Node]], Plan], verifier: Verifier, feeds: Sequence[int]
) -> Iterator[Trial]:
    """A device's error arises inside its kernels too, so each trial is a real conversion."""

    def trial(nodes: Collection[Node]) -> float:
        converted = apply(planner.graph, plan_for(nodes)).converted
        graph, replays = verifier.replaying(converted)
        with verifier.load(graph, replays) as loaded:
            return verifier.measure(loaded, replays, feeds).needed_tolerance

    yield trial


def plan_with_only(planner: Planner, plan: Plan, low_nodes: set[Node]) -> Plan:
    """The plan that a trial stands for."""
    fp32 = {node.name: Reason(Heading.TOLERANCE) for node in planner.nodes if node not in low_nodes}
    rounded_masks = [mask.source for mask in planner.facts.masks if not low_nodes.isdisjoint(mask.nodes)]
    return replace(plan, fp32=fp32, masks=tuple(mask for mask in plan.masks if mask in rounded_masks))
