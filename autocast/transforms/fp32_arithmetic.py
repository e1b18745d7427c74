"""The third precision: a node keeps its 16-bit tensors and weights, and computes in FP32 between Casts.

The file is as small as in 16 bits, and the node's running sums lose no digits. TensorRT compiles it to one kernel.
"""

from __future__ import annotations

from collections.abc import Container

from autocast.base.precision import FLOAT, Format
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph


def with_fp32_arithmetic(graph: Graph, names: Container[str], precision: Format) -> Graph:
    """The converted graph, with Casts around those of the named nodes that are 16-bit."""
    low_type = precision.onnx_type
    nodes = [node for node in graph.nodes if node.name in names and graph.float_type(node) == low_type]
    if not nodes:
        return graph
    editor = Editor(graph)
    for node in nodes:
        for value in node.outputs:
            if graph.types.get(value) == low_type:
                result = editor.detach(value, "exact")
                editor.set_type(result, FLOAT)
                editor.add("Cast", [result], value, to=low_type)
    for node in nodes:
        for position, value in enumerate(node.inputs):
            if graph.types.get(value) == low_type:
                widened = editor.add("Cast", [value], editor.name(f"{value}_wide"), FLOAT, node.scope, to=FLOAT)
                editor.rewire(node, position, widened)
    return editor.to_graph()
