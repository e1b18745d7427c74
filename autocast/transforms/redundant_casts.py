"""Turns each Cast that conversion has left with nothing to do into an Identity.

ONNX Runtime's CPU provider stumbles on such Casts. It drops a round trip through FP32 without telling
the subgraphs that read it, and 1.30 does not load some CastLike nodes between equal types.
"""

from __future__ import annotations

from autocast.base.precision import FLOAT
from autocast.ir import operators
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph, Node


def without_idle_casts(graph: Graph, low: int) -> Graph:
    casts = (node for node in graph.nodes if node.op in operators.CASTS and graph.types.get(node.outputs[0]) == low)
    origins = {node: origin for node in casts if (origin := _origin(graph, node, low))}
    if not origins:
        return graph
    editor = Editor(graph)
    for node, origin in origins.items():
        idle = editor.nodes[node.name]
        idle.op_type, idle.input[:] = "Identity", [origin]
        idle.ClearField("attribute")
    return editor.to_graph()


def _origin(graph: Graph, cast: Node, low: int) -> str | None:
    """The 16-bit value that reaches a Cast unchanged, if there is one."""
    value = cast.inputs[0]
    while graph.types.get(value) == FLOAT:
        node = graph.producers.get(value)
        if node is None or node.op not in (*operators.CASTS, "Identity"):
            return None
        value = node.inputs[0]
    return value if graph.types.get(value) == low else None
