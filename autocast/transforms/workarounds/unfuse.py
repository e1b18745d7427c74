"""Keeps ONNX Runtime 1.30 to 1.32 from making fusions that it then fails to load.

It fuses a norm across Casts, though a LayerNorm's input, gain and bias must agree, and so must an RMSNorm's if one is
BF16. And its QLinearConcat takes only FP32 scales.
"""

from __future__ import annotations

from autocast.analysis.patterns.norms import Norm, spelled_out_norms
from autocast.base.precision import BFLOAT16, FLOAT16
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect


def block_broken_fusions(graph: Graph) -> Graph:
    """The graph with ``Max(v, v)`` on the way to each such fusion. That is exact, and no optimiser removes it."""
    values = [_value_to_block(graph, norm) for norm in spelled_out_norms(graph) if _mixes_types(graph, norm)]
    values += [node.outputs[0] for node in graph.nodes if node.op == "Concat" and _is_quantized_in_fp16(graph, node)]
    if not values:
        return graph
    editor = Editor(graph)
    for value in dict.fromkeys(values):
        gap = editor.intercept(value, "unfused")
        editor.add("Max", [gap.source, gap.source], gap.target)
    return editor.to_graph()


def _is_quantized_in_fp16(graph: Graph, node: Node) -> bool:
    """Whether the node is FP16, and stands between DequantizeLinear nodes and a QuantizeLinear."""
    sources = [graph.real_producer(value) for value in node.inputs]
    is_dequantized = all(source is not None and source.effect is Effect.DEQUANTIZE for source in sources)
    is_quantized = any(later.effect is Effect.QUANTIZE for later in graph.real_consumers(node.outputs[0]))
    return is_dequantized and is_quantized and graph.types.get(node.outputs[0]) == FLOAT16


def _mixes_types(graph: Graph, norm: Norm) -> bool:
    """Whether the fused norm would have operands of types that no kernel takes together."""
    types = {graph.types.get(value) for value in norm.parameters}
    for value in norm.inputs:
        cast = graph.real_producer(value)
        is_cast = cast is not None and cast.effect is Effect.CAST
        if cast is not None and is_cast:
            types.add(graph.types.get(cast.inputs[0]))
        if not is_cast or len(set(norm.inputs)) > 1 or not set(graph.consumers(value)).issubset(norm.core):
            types.add(graph.types.get(value))  # the fusion takes in only a Cast that is the norm's own
    return norm.gain is not None and len(types) > 1 and (norm.is_centred or BFLOAT16 in types)


def _value_to_block(graph: Graph, norm: Norm) -> str:
    """Where only the Cast before the norm is at fault, the norm itself may still fuse."""
    types = {graph.types.get(value) for node in norm.nodes for value in node.operands if graph.is_float(value)}
    return norm.inputs[0] if len(types) == len(set(norm.inputs)) == 1 else norm.core[-1].outputs[0]
