"""Keeps ONNX Runtime 1.30 to 1.32 from making fusions that it then fails to load.

It fuses a norm across Casts, though a LayerNorm's input, gain and bias must agree, and so must an RMSNorm's if one is
BF16. And its QLinearConcat takes only FP32 scales.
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
from autocast.graph.patterns import Norm, spelled_out_norms
from autocast.graph.weights import Array

# Keeps a quantized operator's bias from ONNX Runtime 1.30 to 1.32, where that would ruin it.
#
# When it loads a model, it quantizes such an operator's bias with the product of the operands' scales. It does that
# arithmetic in the scales' type, and in FP16 the codes overflow. It takes only a vector that is the operator's own
# input.

_KEEPING_CODES = MOVING | {Effect.BOUND, Effect.EXTREME}  # ONNX Runtime first moves Q and DQ nodes across these


def protect_biases(graph: Graph) -> Graph:
    """Each such bias is added by an Add node, and has more than one axis."""
    if not any(node.effect is Effect.DEQUANTIZE for node in graph.nodes):
        return graph
    uses = {node: use for node in graph.nodes if (use := _bias_of(graph, node)) and _is_endangered(graph, node, use)}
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
    """Where a product's bias is read. ONNX Runtime makes one Gemm of a MatMul and the Add after it."""
    if node.effect is not Effect.LINEAR or graph.shape(node.inputs[WEIGHT]) is None:
        return None
    if node.op != "MatMul":
        return Use(node, BIAS) if node.input(BIAS) else None
    is_of_matrices = len(graph.shape(node.inputs[WEIGHT]) or ()) == 2 and len(graph.shape(node.outputs[0]) or ()) >= 2
    adds = [use for use in graph.uses(node.outputs[0]) if use.consumer.op == "Add"]
    return Use(adds[0].consumer, 1 - adds[0].position) if is_of_matrices and adds else None


def _is_endangered(graph: Graph, product: Node, use: Use) -> bool:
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
        codes = bias / (input_scale.reshape(-1) * weight_scale.reshape(-1))
    return not np.isfinite(codes).all()


def _keeps_codes(graph: Graph, node: Node) -> bool:
    return node.effect in _KEEPING_CODES or node.op == "Dropout" or graph.is_copy(node)


def _is_quantized_again(graph: Graph, value: str) -> bool:
    return any(node.effect is Effect.QUANTIZE for node in destinations(graph, value, partial(_keeps_codes, graph)))


def _scale(graph: Graph, operand: str) -> Array | None:
    """The scale of the DequantizeLinear from which the operand comes."""
    for value in origins(graph, operand, partial(_keeps_codes, graph)):
        source = graph.producers.get(value)
        if source is not None and source.effect is Effect.DEQUANTIZE:
            return graph.constant_values(source.inputs[SCALE])
    return None


# Keeps a Cast to FP32 away from the sequence of a recurrent operator.
#
# TensorRT-RTX 1.7 fails to build an LSTM, a GRU or an RNN whose sequence comes from such a Cast, with or without
# reshaping between them. Any arithmetic there avoids that.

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


# Turns each Cast that conversion has left with nothing to do into an Identity.
#
# The CPU provider of ONNX Runtime 1.30 to 1.32 mishandles such Casts. It drops a round trip through FP32 without
# telling the subgraphs that read it, and 1.30 does not load some CastLike nodes between equal types.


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


# Keeps ONNX Runtime 1.30 to 1.32 from making fusions that it then fails to load.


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
