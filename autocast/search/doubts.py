"""The cheap remedy for a doubt: FP32 for the output, and for the light nodes after the last heavy operator."""

from __future__ import annotations

from collections.abc import Collection, Container

from autocast.analysis.dependence import feeding_heavy_operators
from autocast.base.errors import listing
from autocast.base.reasons import Heading, Reason
from autocast.ir.dataflow import Along, unlabelled, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import EXACT, HEAVY, INPUT, OUTPUT
from autocast.policy.planner import Planner
from autocast.search.candidates import Candidate, verified
from autocast.verify.verifier import Verifier

_CLEAR_HELP = 0.5  # chosen: the remedy is kept where it leaves at most this share of the doubt


def with_doubts_remedied(planner: Planner, verifier: Verifier, candidate: Candidate) -> Candidate:
    """The candidate with the remedy for each output where that helps. Later plans keep it."""
    graph = planner.facts.graph
    doubts = list(candidate.verdict.doubts)
    while doubts:
        outputs = [doubt.subject for doubt in doubts]
        low = set(planner.low_nodes(candidate.plan))
        end = _light_end(graph, outputs)
        tied = {node for group in planner.groups if not end.isdisjoint(group) for node in group}
        nodes = (tied & low) - planner.forced
        if not any(_rounds(graph, node, low) for node in nodes):
            break
        reason = Reason(Heading.TOLERANCE, f"rounding it would blur the fine differences in {listing(outputs, 2)}")
        remedied = verified(planner, verifier, planner.promoting(candidate.plan, dict.fromkeys(nodes, reason)))
        if candidate.verdict.passed and not remedied.verdict.passed:
            break
        left = {doubt.subject: doubt.severity for doubt in remedied.verdict.doubts}
        helped = [doubt for doubt in doubts if left.get(doubt.subject, 0) <= _CLEAR_HELP * doubt.severity]
        if helped == doubts:
            planner.pin(nodes, reason)
            return remedied
        doubts = helped
    return candidate


def _light_end(graph: Graph, outputs: Collection[str]) -> set[Node]:
    """These outputs, and the nodes on the way to them whose results reach no heavy operator."""
    trunk = feeding_heavy_operators(graph).union(node for node in graph.nodes if node.effect in HEAVY)
    end = upstream(graph, unlabelled(outputs), lambda node: node not in trunk and node.op != INPUT, Along.FLOATS)
    return {*end.nodes, *(node for name in outputs for node in graph.consumers(name) if node.op == OUTPUT)}


def _rounds(graph: Graph, node: Node, low: Container[Node]) -> bool:
    """Whether a 16-bit node loses digits, and does not only pass on those that are left."""
    only_passes_on = node.effect in EXACT or node.op == OUTPUT
    return not only_passes_on or any(graph.producers.get(value) not in low for value in graph.floats(node.inputs))
