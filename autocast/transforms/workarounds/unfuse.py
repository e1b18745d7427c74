"""Keeps ONNX Runtime 1.30 to 1.32 from making fusions that it then fails to load.

It fuses ``(x - mean(x)) / sqrt(...) * gain + bias`` across Casts, though ``x``, the gain and the bias must agree. The
planner keeps them alike, but flags and edited plans may not. And its QLinearConcat takes only FP32 scales.
"""

from __future__ import annotations

from autocast.analysis.patterns.norms import Norm, before_casts, spelled_out_norms
from autocast.base.precision import FLOAT16
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect


def block_broken_fusions(graph: Graph) -> Graph:
    """The graph with ``Max(n, n)`` after each such division or Concat. That is exact, and no optimiser removes it."""
    divisions = [norm.division for norm in spelled_out_norms(graph) if norm.is_layer_norm and _mixes_types(graph, norm)]
    concats = [node for node in graph.nodes if node.op == "Concat" and _is_quantized_in_fp16(graph, node)]
    if not divisions and not concats:
        return graph
    editor = Editor(graph)
    for node in (*divisions, *concats):
        gap = editor.intercept(node.outputs[0], "unfused")
        editor.add("Max", [gap.source, gap.source], gap.target)
    return editor.to_graph()


def _is_quantized_in_fp16(graph: Graph, node: Node) -> bool:
    """Whether the node is FP16, and stands between DequantizeLinear nodes and a QuantizeLinear."""
    sources = [graph.real_producer(value) for value in node.inputs]
    is_dequantized = all(source is not None and source.effect is Effect.DEQUANTIZE for source in sources)
    is_quantized = any(later.effect is Effect.QUANTIZE for later in graph.real_consumers(node.outputs[0]))
    return is_dequantized and is_quantized and graph.types.get(node.outputs[0]) == FLOAT16


def _mixes_types(graph: Graph, norm: Norm) -> bool:
    """Whether the norm's input, gain and bias differ in type."""
    inputs = [node.inputs[0] for node in norm.centring]
    uncast = [before_casts(graph, value) for value in inputs]
    parameters = [consumer.inputs[position] for consumer, position in norm.parameters]
    return len({graph.types.get(value) for value in (*inputs, *uncast, *parameters)}) > 1
