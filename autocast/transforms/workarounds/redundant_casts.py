"""Turns each Cast that conversion has left with nothing to do into an Identity.

The CPU provider of ONNX Runtime 1.30 to 1.32 mishandles such Casts. It drops a round trip through FP32 without
telling the subgraphs that read it, and 1.30 does not load some CastLike nodes between equal types.
"""

from __future__ import annotations

from autocast.ir.dataflow import origins
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect


def without_redundant_casts(graph: Graph, low_type: int) -> Graph:
    sources = {}
    for node in graph.nodes:
        if node.effect is Effect.CAST and graph.types.get(node.outputs[0]) == low_type:
            source = _unchanged_source(graph, node)
            if graph.types.get(source) == low_type:
                sources[node] = source
    if not sources:
        return graph

    editor = Editor(graph)
    for node, source in sources.items():
        editor.replace(node, "Identity", [source])
    return editor.to_graph()


def _unchanged_source(graph: Graph, cast: Node) -> str:
    """The value that reaches a Cast through nothing but Casts to FP32 and Identity nodes."""

    def copies_to_fp32(node: Node) -> bool:
        return (node.effect is Effect.CAST or node.op == "Identity") and bool(graph.floats(node.outputs))

    return origins(graph, cast.inputs[0], copies_to_fp32)[0]
