"""Finds the outputs that callers feed back as inputs: key-value caches and recurrent states."""

from __future__ import annotations

import re

from autocast.analysis import flow
from autocast.analysis import op_sets as operators
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import CARRY, INPUT, OUTPUT

# Nothing in a graph says what its caller feeds back, so exporters' habits are evidence too.
_DIRECTION_WORDS = re.compile(r"past_key_values|present_key_values|past|present|prev|next|new|input|output|in|out")
# The positions of a state among an operator's inputs, and of its successor among the outputs.
_STATES = {
    "LSTM": {5: 1, 6: 2},
    "GRU": {5: 1},
    "RNN": {5: 1},
    "Attention": {4: 1, 5: 2},
    "MultiHeadAttention": {6: 1, 7: 2},
    "GroupQueryAttention": {3: 1, 4: 2},
    "TensorScatter": {0: 0},
    "ScatterND": {0: 0},
}


def fed_back(graph: Graph) -> list[tuple[str, str]]:
    inputs, outputs = graph.floats(graph.inputs), graph.floats(graph.outputs)
    by_stem = {_stem(name): name for name in outputs}
    pairs = []
    for name in inputs:
        partners = [by_stem[stem]] if (stem := _stem(name)) in by_stem else _successors(graph, name)
        pairs += [(name, other) for other in partners if other != name and _same_layout(graph, name, other)]
    return pairs


def _stem(name: str) -> str:
    """The name without the words that say which way it goes; the whole name if nothing else is in it."""
    words = re.split(r"[._/:-]", re.sub(r"(past|present)_key_values", r"\1", name.lower()))
    stem = ".".join(word for word in words if not _DIRECTION_WORDS.fullmatch(word))
    return stem if stem.strip(".0123456789") or re.search("past|present", name.lower()) else name


def _same_layout(graph: Graph, first: str, second: str) -> bool:
    a, b = graph.shape(first), graph.shape(second)
    return a is None or b is None or len(a) == len(b)


def _moves(node: Node) -> bool:
    return node.op in operators.MOVING or node.op in (CARRY, OUTPUT)


def _successors(graph: Graph, name: str) -> list[str]:
    """The outputs that hold this input with more appended, or the state that follows from it."""
    held = {name} | flow.outputs_of(flow.downstream(graph, [name], _moves))
    grown: list[str] = []
    for value in held:
        for node, position in graph.uses(value):
            if node.op == "Concat" and (shape := graph.shape(name)) and not all(isinstance(d, int) for d in shape[1:]):
                appended = (graph.producers.get(other) for other in node.inputs if other not in held)
                grown += node.outputs if any(source and source.op != INPUT for source in appended) else ()
            elif (successor := _STATES.get(node.op, {}).get(position)) is not None:
                grown += node.outputs[successor : successor + 1]
    reached = flow.downstream(graph, grown, _moves)
    return sorted(node.inputs[0] for node in reached if node.op == OUTPUT and graph.floats(node.inputs))
