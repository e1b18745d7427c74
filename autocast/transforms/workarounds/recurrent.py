"""Keeps a Cast to FP32 away from the sequence of a recurrent operator.

TensorRT-RTX 1.7 fails to build an LSTM, a GRU or an RNN whose sequence comes from such a Cast, with or without
reshaping between them. Any arithmetic there avoids that.
"""

from __future__ import annotations

from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir.dataflow import origins
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.operators import MOVING, Effect

_RECURRENT = ("LSTM", "GRU", "RNN")


def separate_casts_from_recurrences(graph: Graph) -> Graph:
    """The graph with ``Max(x, x)`` before each such operator, which is exact."""
    nodes = [node for node in graph.nodes if node.op in _RECURRENT and _is_widened(graph, node.inputs[0])]
    if not nodes:
        return graph
    editor = Editor(graph)
    for node in nodes:
        sequence = node.inputs[0]
        editor.rewire(node, 0, editor.add("Max", [sequence, sequence], editor.name(f"{sequence}_apart"), FLOAT))
    return editor.to_graph()


def _is_widened(graph: Graph, value: str) -> bool:
    sources = origins(graph, value, lambda node: node.effect in MOVING)
    casts = [node for node in map(graph.producers.get, sources) if node is not None and node.effect is Effect.CAST]
    return graph.types.get(value) == FLOAT and any(graph.types.get(cast.inputs[0]) in LOW_TYPES for cast in casts)
