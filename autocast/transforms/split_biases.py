"""Adds a quantized operator's bias in a node of its own, where ONNX Runtime would otherwise ruin it.

When it loads a model, it quantizes the stored bias of such an operator with the product of the operands' scales. It
does that arithmetic in the scales' type, and in FP16 the codes overflow.
"""

from __future__ import annotations

import numpy as np

from autocast.base.precision import FLOAT16
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import BIAS, SCALE, WEIGHT, Effect
from autocast.ir.weights import Array


def split_endangered_biases(graph: Graph) -> Graph:
    biases = {node: bias for node in graph.nodes if (bias := _endangered_bias(graph, node)) is not None}
    if not biases:
        return graph
    editor = Editor(graph)
    for node, bias in biases.items():
        gap = editor.intercept(node.outputs[0], "unbiased")
        del editor.nodes[node.name].input[BIAS:]
        spatial_axes = len(graph.shape(node.inputs[WEIGHT]) or ()) - 2
        by_channel = bias.reshape(-1, *[1] * spatial_axes) * np.float16(node.attribute("beta", 1))
        editor.add("Add", [gap.source, editor.add_constant(f"{node.name}_bias", by_channel)], gap.target)
    stored = {node.inputs[BIAS] for node in biases} & graph.constants.keys()
    editor.remove((), {value for value in stored if biases.keys() >= set(graph.consumers(value))})
    return editor.to_graph()


def _endangered_bias(graph: Graph, node: Node) -> Array | None:
    if node.effect is not Effect.LINEAR or graph.types.get(node.input(BIAS)) != FLOAT16:
        return None
    if graph.shape(node.inputs[WEIGHT]) is None or not _is_quantized_again(graph, node.outputs[0]):
        return None
    bias = _values(graph, node.inputs[BIAS])
    input_scale, weight_scale = (_scale(graph, value) for value in node.inputs[:BIAS])
    if bias is None or input_scale is None or weight_scale is None:
        return None
    if bias.ndim != 1 or input_scale.size != 1 or weight_scale.size not in (1, bias.size):
        return None
    with np.errstate(all="ignore"):
        codes = bias / (input_scale.reshape(-1) * weight_scale.reshape(-1))
    return None if np.isfinite(codes).all() else bias


def _is_quantized_again(graph: Graph, value: str) -> bool:
    """Whether a QuantizeLinear reads the value, perhaps after a Relu or a Clip."""
    consumers = graph.real_consumers(value)
    bounded = [node.outputs[0] for node in consumers if node.effect is Effect.BOUND]
    consumers += [node for output in bounded for node in graph.real_consumers(output)]
    return any(node.effect is Effect.QUANTIZE for node in consumers)


def _scale(graph: Graph, operand: str) -> Array | None:
    source = graph.real_producer(operand)
    return None if source is None or source.effect is not Effect.DEQUANTIZE else _values(graph, source.inputs[SCALE])


def _values(graph: Graph, value: str) -> Array | None:
    stored = graph.constants.get(graph.skip_copies(value))
    if stored is None:
        return graph.small_constant(value)
    return np.concatenate(list(graph.weights.chunks(stored))).reshape(tuple(stored.dims))
