"""Trials: the error on a few feeds when just the given nodes are low."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from autocast.decide.facts import Facts
from autocast.decide.planner import Planner
from autocast.graph import flow, operators
from autocast.graph.apply import apply
from autocast.graph.index import Node
from autocast.graph.ports import Port
from autocast.log import progress
from autocast.measure.emulate import emulate
from autocast.measure.gated import Edge, GatedTwin
from autocast.measure.runner import on_runtime
from autocast.measure.verify import Verifier
from autocast.plan import Plan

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
    rounds = {node: _edges(facts, node, Port.FOLLOWS) for node in planner.low_nodes(plan)}
    always = [edge for node in facts.ports for edge in _edges(facts, node, Port.LOW)]
    edges = dict.fromkeys(itertools.chain(always, *rounds.values()))
    twin = GatedTwin(emulate(facts.graph), edges, plan.masks, facts.options.low)
    graph, replays = verifier.replaying(twin.graph)
    with on_runtime(graph.proto, graph.weights, verifier.reference.backend, len(feeds)) as runner:

        def trial(low: Collection[Node]) -> float:
            rounded = set(itertools.chain(always, *(rounds[node] for node in low)))
            return verifier.measure(runner, replays, feeds, twin.switches(rounded)).needed_tolerance

        yield trial


def _edges(facts: Facts, node: Node, kind: Port) -> list[Edge]:
    """The readings that round when the node's ports of this kind are low."""
    ports = facts.ports[node]
    read = [Edge(value, node.name) for value, port in zip(node.inputs, ports.inputs, strict=True) if port is kind]
    if node.op in operators.MOVING:
        # Rounding what comes out of a weight is the same as rounding the weight, and far cheaper.
        masks = [mask.source for mask in facts.masks]
        read = [edge for edge in read if edge.value not in facts.graph.constants or edge.value in masks]
    written = [value for value, port in zip(node.outputs, ports.outputs, strict=True) if port is kind]
    readers = ((value, reader) for value in written for reader in facts.graph.readers(value))
    return read + [Edge(value, reader.name) for value, reader in readers if flow.carries_values(reader)]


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
