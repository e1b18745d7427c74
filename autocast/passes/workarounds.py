"""Exact changes to a converted model that avoid bugs in the runtimes.

A valid mixed-precision model can still fail to load, or give wrong results, because of what a runtime's optimiser does
to it. Each public function here finds one such pattern, and changes it without changing any value. Its docstring names
the runtime, the versions in which the bug was seen, and what is known upstream. A workaround can go once the oldest
supported version has the fix.

To stop a fusion, we insert ``Max(v, v)``. It returns ``v`` exactly, and unlike an Identity no optimiser removes it.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from autocast.arrays import BFLOAT16, FLOAT, FLOAT16, LOW_TYPES
from autocast.graph.dataflow import destinations, origins
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.node import Node, Use
from autocast.graph.operators import BIAS, MOVING, SCALE, WEIGHT, Effect
from autocast.graph.patterns import Norm, decomposed_norms
from autocast.graph.weights import Array

# ONNX Runtime: overflow of a quantized bias

_PASSING_QDQ = MOVING | {Effect.BOUND, Effect.EXTREME}  # ONNX Runtime first moves Q and DQ across these


def protect_biases(graph: Graph) -> Graph:
    """Return the graph with each FP16 bias that would overflow when quantized moved out of the optimiser's reach.

    Runtime: ONNX Runtime 1.30 to 1.32. No upstream report is known.

    When it loads a Conv or Gemm between DequantizeLinear and QuantizeLinear nodes, it quantizes the bias as ``bias /
    (input_scale * weight_scale)``. It computes that in the scales' type, and in FP16 the quotient overflows. It takes
    only a 1-D bias, so we give the bias more axes and add it with a separate Add.
    """
    if not any(node.effect is Effect.DEQUANTIZE for node in graph.nodes):
        return graph
    uses = {node: use for node in graph.nodes if (use := _bias_of(graph, node)) and _would_overflow(graph, node, use)}
    if not uses:
        return graph
    editor = Editor(graph)
    for product, (reader, position) in uses.items():
        values = graph.constant_values(reader.inputs[position])
        assert values is not None
        spatial_axes = len(graph.shape(product.inputs[WEIGHT]) or ()) - 2
        by_channel = values.reshape(1, -1, *[1] * spatial_axes) * np.float16(product.attribute("beta", 1))
        bias = editor.add_constant(f"{product.name}_bias", by_channel)
        if reader is product:
            gap = editor.intercept(product.outputs[0], "unbiased")
            del editor.nodes[product.name].input[BIAS:]
            editor.add("Add", [gap.source, bias], gap.target)
        else:
            editor.rewire(reader, position, bias)
    editor.remove_unread()
    return editor.to_graph()


def _bias_of(graph: Graph, node: Node) -> Use | None:
    """Return where a layer's bias is read. ONNX Runtime makes one Gemm of a MatMul and the Add after it."""
    if node.effect is not Effect.LINEAR or graph.shape(node.inputs[WEIGHT]) is None:
        return None
    if node.op != "MatMul":
        return Use(node, BIAS) if node.input(BIAS) else None
    is_of_matrices = len(graph.shape(node.inputs[WEIGHT]) or ()) == 2 and len(graph.shape(node.outputs[0]) or ()) >= 2
    adds = [use for use in graph.uses(node.outputs[0]) if use.consumer.op == "Add"]
    return Use(adds[0].consumer, 1 - adds[0].position) if is_of_matrices and adds else None


def _would_overflow(graph: Graph, product: Node, use: Use) -> bool:
    name = use.consumer.inputs[use.position]
    if graph.types.get(name) != FLOAT16 or not _is_quantized_again(graph, use.consumer.outputs[0]):
        return False
    bias = graph.constant_values(name)
    input_scale, weight_scale = (_scale(graph, value) for value in product.inputs[:BIAS])
    if bias is None or input_scale is None or weight_scale is None:
        return False
    if bias.ndim != 1 or input_scale.size != 1 or weight_scale.size not in (1, bias.size):
        return False
    with np.errstate(all="ignore"):
        quantized = bias / (input_scale.reshape(-1) * weight_scale.reshape(-1))
    return not np.isfinite(quantized).all()


def _passes_qdq(graph: Graph, node: Node) -> bool:
    return node.effect in _PASSING_QDQ or node.op == "Dropout" or graph.is_copy(node)


def _is_quantized_again(graph: Graph, value: str) -> bool:
    return any(node.effect is Effect.QUANTIZE for node in destinations(graph, value, partial(_passes_qdq, graph)))


def _scale(graph: Graph, operand: str) -> Array | None:
    """Return the scale of the DequantizeLinear from which the operand comes."""
    for value in origins(graph, operand, partial(_passes_qdq, graph)):
        source = graph.producers.get(value)
        if source is not None and source.effect is Effect.DEQUANTIZE:
            return graph.constant_values(source.inputs[SCALE])
    return None


# TensorRT: a Cast before a recurrent operator

_RECURRENT = ("LSTM", "GRU", "RNN")


def separate_casts_from_recurrences(graph: Graph) -> Graph:
    """Return the graph with ``Max(x, x)`` between a Cast to FP32 and a recurrent operator.

    Runtime: TensorRT-RTX 1.7. No upstream report is known.

    It fails to build an LSTM, GRU or RNN whose sequence comes from such a Cast, with or without reshaping between them.
    Any arithmetic there avoids that.
    """
    nodes = [node for node in graph.nodes if node.op in _RECURRENT and _is_widened(graph, node.inputs[0])]
    if not nodes:
        return graph
    editor = Editor(graph)
    for node in nodes:
        sequence = node.inputs[0]
        editor.rewire(node, 0, editor.add("Max", [sequence, sequence], editor.name(f"{sequence}_apart"), FLOAT))
    return editor.to_graph()


def _is_widened(graph: Graph, value: str) -> bool:
    """Whether the value comes from a Cast from 16 bits to FP32, through nothing but data movement."""
    sources = origins(graph, value, lambda node: node.effect in MOVING)
    casts = [node for node in map(graph.producers.get, sources) if node is not None and node.effect is Effect.CAST]
    return graph.types.get(value) == FLOAT and any(graph.types.get(cast.inputs[0]) in LOW_TYPES for cast in casts)


# ONNX Runtime: redundant Casts


def without_redundant_casts(graph: Graph, low_type: int) -> Graph:
    """Return the graph with an Identity for each Cast to 16 bits whose source already has that type.

    Runtime: the CPU provider of ONNX Runtime 1.30 to 1.32. No upstream report of these two failures is known. That it
    removes pairs of Casts even with optimisation off is https://github.com/microsoft/onnxruntime/issues/8787.

    It drops a round trip through FP32 without updating the subgraphs that read the result. And 1.30 does not load some
    CastLike nodes between equal types.
    """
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
    """Return the value that reaches a Cast through nothing but Casts to FP32 and Identity nodes."""

    def copies_to_fp32(node: Node) -> bool:
        return (node.effect is Effect.CAST or node.op == "Identity") and bool(graph.fp32_among(node.outputs))

    return origins(graph, cast.inputs[0], copies_to_fp32)[0]


# ONNX Runtime: fusions that do not load


def block_broken_fusions(graph: Graph) -> Graph:
    """Return the graph with ``Max(v, v)`` inside each pattern that would be fused into an invalid node.

    Runtime: ONNX Runtime 1.30 to 1.32, which then fails to load the model. There are two such fusions:

    - It fuses a norm across Casts, although a LayerNorm's input, gain and bias must have one type, and so must an
      RMSNorm's if one of them is BF16. No report of these cases is known. The same fault for an RMSNorm that mixes FP16
      and FP32 was fixed in https://github.com/microsoft/onnxruntime/pull/12975.
    - It fuses a Concat between Q/DQ nodes into QLinearConcat, which takes only FP32 scales. No report is known.
    """
    values = [_value_to_block(graph, norm) for norm in decomposed_norms(graph) if _mixes_types(graph, norm)]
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
    return norm.is_plain and norm.gain is not None and len(types) > 1 and (norm.is_centred or BFLOAT16 in types)


def _value_to_block(graph: Graph, norm: Norm) -> str:
    """Return the value after which the Max goes. If only the Cast before it is at fault, the norm may still fuse."""
    types = {graph.types.get(value) for node in norm.nodes for value in node.operands if graph.is_float(value)}
    return norm.inputs[0] if len(types) == len(set(norm.inputs)) == 1 else norm.core[-1].outputs[0]
