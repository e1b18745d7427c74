"""Turns each Cast that conversion has left with nothing to do into an Identity.

ONNX Runtime's CPU provider mishandles such Casts. It drops a round trip through FP32 without telling
the subgraphs that read it, and 1.30 does not load some CastLike nodes between equal types.
"""

from __future__ import annotations

from autocast.base.precision import FLOAT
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
        proto = editor.nodes[node.name]
        proto.op_type = "Identity"
        proto.input[:] = [source]
        proto.ClearField("attribute")
    return editor.to_graph()


def _unchanged_source(graph: Graph, cast: Node) -> str:
    """The value that reaches a Cast through nothing but Casts to FP32 and Identity nodes."""
    value = cast.inputs[0]
    while graph.types.get(value) == FLOAT and value in graph.producers:
        producer = graph.producers[value]
        if producer.effect is not Effect.CAST and producer.op != "Identity":
            break
        value = producer.inputs[0]
    return value
