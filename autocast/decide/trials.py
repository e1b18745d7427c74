"""Trials: the error on a few feeds when just the given nodes are low."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from autocast.decide.planner import Planner
from autocast.graph.apply import apply
from autocast.graph.index import Node
from autocast.graph.ports import Port
from autocast.measure.emulate import emulate
from autocast.measure.gated import GatedTwin
from autocast.measure.runner import on_runtime
from autocast.measure.verify import Verifier
from autocast.plan import Plan

Trial = Callable[[Collection[Node]], float]


@contextmanager
def trials(planner: Planner, plan: Plan, verifier: Verifier, feeds: Sequence[int]) -> Iterator[Trial]:
    """A trial may lower any of the nodes that are low in ``plan``."""
    start = _emulated if verifier.device is None else _on_device
    with contextmanager(start)(planner, plan, verifier, feeds) as trial:
        yield trial


def _emulated(planner: Planner, plan: Plan, verifier: Verifier, feeds: Sequence[int]) -> Iterator[Trial]:
    facts = planner.facts
    touched = {node: facts.changing(node) for node in planner.low_nodes(plan)}
    always = [
        value
        for node, ports in facts.ports.items()
        for value, port in zip(node.operands, ports.inputs + ports.outputs, strict=True)
        if port is Port.LOW
    ]
    graph, replays = verifier.replaying(facts.graph)
    tensors = dict.fromkeys([*always, *(value for values in touched.values() for value in values)])
    twin = GatedTwin(emulate(graph), tensors, plan.masks, facts.options.low)
    with on_runtime(twin.graph.proto, graph.weights, verifier.reference.backend) as runner:

        def trial(low: Collection[Node]) -> float:
            rounded = {*always, *(value for node in low for value in touched[node])}
            return verifier.measure(runner, replays, feeds, twin.switches(rounded)).needed_tolerance

        yield trial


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
