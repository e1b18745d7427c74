"""Keeps a quantized operator's bias from ONNX Runtime 1.30 to 1.32, where that would ruin it.

When it loads a model, it quantizes such an operator's bias with the product of the operands' scales. It does that
arithmetic in the scales' type, and in FP16 the codes overflow. It takes only a vector that is the operator's own input.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from autocast.base.precision import FLOAT16
from autocast.ir.dataflow import destinations, origins
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node, Use
from autocast.ir.operators import BIAS, MOVING, SCALE, WEIGHT, Effect
from autocast.ir.weights import Array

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
