"""Replays the original's decisions in a converted model.

A near tie may rightly fall the other way: a box on the threshold, two equal logits. So the converted
model goes on with the original's choice, and is judged on the floats that go into the choice, on the
outputs that follow from it, and on how often it would have chosen otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autocast.analysis.dependence import computed_values, size_setters
from autocast.base.precision import FLOAT, FLOAT_TYPES
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.weights import Array


@dataclass(frozen=True)
class Decision:
    node: Node
    choice: str  # the output that holds it
    rank: int | None
    evidence: tuple[int, ...]  # the positions of the inputs that the model computed

    @property
    def values(self) -> list[str]:
        return [self.choice, *self.node.inputs_at(self.evidence)]


@dataclass(frozen=True)
class Replay:
    """A decision, and the names that it has in a replaying model."""

    decision: Decision
    given: str
    own: str
    evidence: tuple[str, ...]


def find_decisions(graph: Graph) -> list[Decision]:
    """The decisions of the main graph that depend on heavy operators."""
    candidates = [node for node in graph.nodes if node.scope == 0 and graph.is_decision(node)]
    if not candidates:
        return []
    computed, sizes = computed_values(graph), size_setters(graph)
    found = []
    for node in candidates:
        choice = node.outputs[-1]
        evidence = tuple(i for i, v in enumerate(node.inputs) if v in computed and graph.types.get(v) in FLOAT_TYPES)
        # A rounded length is never a near tie, and a choice between two floats shows in the result.
        sets_a_length = choice in sizes and not node.operator.is_filter
        only_selects = graph.uses(choice) and all(n.op == "Where" and i == 0 for n, i in graph.uses(choice))
        if (
            evidence
            and graph.types.get(choice)
            and not sets_a_length
            and not (only_selects and _is_piecewise(graph, node))
        ):
            found.append(Decision(node, choice, _rank(graph, choice), evidence))
    return found


def _rank(graph: Graph, value: str) -> int | None:
    return None if (shape := graph.shape(value)) is None else len(shape)


def _is_piecewise(graph: Graph, node: Node) -> bool:
    """Whether a comparison picks between a tensor and a function of it, as a spelled-out activation does."""
    return all(
        set(where.inputs[1:]) & set(node.inputs) and not any(value in graph.constants for value in where.inputs[1:])
        for where in graph.consumers(node.outputs[-1])
    )


def add_replays(graph: Graph, decisions: Sequence[Decision]) -> tuple[Graph, list[Replay]]:
    """The model with each choice as an input, and with its own choice and the evidence as outputs."""
    pairs = [(d, node) for d in decisions if (node := _counterpart(graph, d)) is not None]
    if not pairs:
        return graph, []
    editor, replays = Editor(graph), []
    for decision, node in pairs:
        choice = node.outputs[-1]
        kind = graph.types[choice]
        own, given = editor.detach(choice, "own"), editor.add_input(f"{choice}_given", kind)
        editor.add("Identity", [given], choice)
        editor.add_output(own, kind)
        evidence = []
        for position in decision.evidence:
            evidence.append(editor.add("Cast", [node.inputs[position]], editor.name("evidence"), to=FLOAT))
            editor.add_output(evidence[-1], FLOAT)
        replays.append(Replay(decision, given, own, tuple(evidence)))
    return editor.to_graph(), replays


def _counterpart(graph: Graph, decision: Decision) -> Node | None:
    for node in (graph.producers.get(decision.choice), graph.by_name.get(decision.node.name)):
        if node is not None and node.op == decision.node.op and node.scope == 0 and graph.is_decision(node):
            # Raising the opset may flatten a node's operands.
            ranks = {_rank(graph, node.outputs[-1]), decision.rank} - {None}
            return node if graph.types.get(node.outputs[-1]) and len(ranks) <= 1 else None
    return None


def count_flips(decision: Decision, expected: Array, actual: Array) -> tuple[int, int]:
    """How many choices differ, and of how many. The order of near-equal picks does not count."""
    if decision.node.operator.is_filter:
        picks = [set(map(tuple, (a.T if decision.node.op == "NonZero" else a).tolist())) for a in (expected, actual)]
        return len(picks[0] ^ picks[1]), len(picks[0] | picks[1])
    if expected.shape != actual.shape:
        return expected.size, expected.size
    if decision.node.op == "TopK" and expected.size:
        both = np.sort(np.concatenate([expected, actual], axis := decision.node.attribute("axis", -1)), axis)
        return expected.size - int(np.count_nonzero(np.diff(both, axis=axis) == 0)), expected.size
    return int(np.count_nonzero(expected != actual)), expected.size
