"""Trials: the error on a few feeds when just the given nodes are low."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from autocast.analysis import flow
from autocast.analysis.facts import Facts
from autocast.base.log import progress
from autocast.calibration.sessions import on_runtime
from autocast.ir import operators
from autocast.ir.constraints import Constraint
from autocast.ir.graph import Node
from autocast.plan import Plan
from autocast.policy.planner import Planner
from autocast.search.switched import Edge, GatedTwin
from autocast.transforms.apply import apply
from autocast.verify.emulation import emulate
from autocast.verify.verifier import Verifier

Trial = Callable[[Collection[Node]], float]


@contextmanager
def trials(planner: Planner, plan: Plan, verifier: Verifier, feeds: Sequence[int]) -> Iterator[Trial]:
    """A trial may lower any of the nodes that are low in ``plan``."""
    start = _emulated if verifier.device is None else _on_device
    with contextmanager(start)(planner, plan, verifier, feeds) as run, progress("Searching", None, "trial") as step:

        @cache
        def once(low: frozenset[Node]) -> float:
            step()
            return run(low)

        yield lambda low: once(frozenset(low))


def _emulated(planner: Planner, plan: Plan, verifier: Verifier, feeds: Sequence[int]) -> Iterator[Trial]:
    facts = planner.facts
    rounds = {node: _edges(facts, node, Constraint.FOLLOWS) for node in planner.low_nodes(plan)}
    always = [edge for node in facts.constraints for edge in _edges(facts, node, Constraint.LOW)]
    edges = dict.fromkeys(itertools.chain(always, *rounds.values()))
    counterpart = GatedTwin(emulate(facts.graph), edges, plan.masks, facts.options.precision)
    graph, replays = verifier.replaying(counterpart.graph)
    with on_runtime(graph.proto, graph.weights, verifier.reference.backend, len(feeds)) as runner:

        def trial(low: Collection[Node]) -> float:
            rounded = set(itertools.chain(always, *(rounds[node] for node in low)))
            return verifier.measure(runner, replays, feeds, counterpart.switches(rounded)).needed_tolerance

        yield trial


def _edges(facts: Facts, node: Node, kind: Constraint) -> list[Edge]:
    """The readings that round when the node's ports of this kind are low."""
    constraints = facts.constraints[node]
    read = [
        Edge(value, node.name)
        for value, constraint in zip(node.inputs, constraints.inputs, strict=True)
        if constraint is kind
    ]
    if node.op in operators.MOVING:
        # Rounding what comes out of a weight is the same as rounding the weight, and far cheaper.
        masks = [mask.source for mask in facts.masks]
        read = [edge for edge in read if edge.value not in facts.graph.constants or edge.value in masks]
    written = [value for value, constraint in zip(node.outputs, constraints.outputs, strict=True) if constraint is kind]
    consumers = ((value, consumer) for value in written for consumer in facts.graph.consumers(value))
    return read + [Edge(value, consumer.name) for value, consumer in consumers if flow.carries_values(consumer)]


def _on_device(planner: Planner, plan: Plan, verifier: Verifier, feeds: Sequence[int]) -> Iterator[Trial]:
    """A device's error arises inside its kernels too, so each trial is a real conversion."""

    def trial(low: Collection[Node]) -> float:
        lowered = set(low)
        fp32 = {node.name: "" for node in planner.nodes if node not in lowered}
        masks = [m.source for m in planner.facts.masks if m.source in plan.masks and not lowered.isdisjoint(m.nodes)]
        converted = apply(planner.graph, replace(plan, fp32=fp32, masks=tuple(masks))).converted
        with verifier.open(converted) as (runner, replays):
            return verifier.measure(runner, replays, feeds).needed_tolerance

    yield trial
