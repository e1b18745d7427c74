"""Quantized groups: an operator with the Q and DQ nodes around it, and a bias that is stored as 32-bit integers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from autocast.ir.dataflow import Along, downstream, outputs_of, unlabelled, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import SCALE, ZERO_POINT, Effect
from autocast.ir.weights import Array


def integer_bias(graph: Graph, node: Node) -> Array | None:
    """The values, if the node dequantizes a stored vector of 32-bit integers."""
    if node.effect is not Effect.DEQUANTIZE or graph.types.get(node.inputs[0]) != TensorProto.INT32:
        return None
    stored = [graph.constants.get(graph.skip_copies(value)) for value in node.inputs if value]
    tensors = [tensor for tensor in stored if tensor is not None and len(tensor.dims) <= 1]
    if len(tensors) < len(stored) or node.attribute("block_size"):
        return None
    vectors = [graph.weights.values(tensor).reshape(-1).astype(np.float64) for tensor in tensors]
    if len({len(vector) for vector in vectors} - {1}) > 1:
        return None
    codes = vectors[0] - vectors[ZERO_POINT] if len(vectors) > ZERO_POINT else vectors[0]
    return np.reshape(codes * vectors[SCALE], tuple(tensors[0].dims))


def quantized_operators(graph: Graph) -> Iterator[list[Node]]:
    """An operator with its DequantizeLinears, bias, activation and QuantizeLinear, as overlapping groups."""

    def reshapes(node: Node) -> bool:
        return node.op in ("Transpose", "Reshape") or graph.is_copy(node)

    for node in graph.nodes:
        if node.effect is Effect.DEQUANTIZE:
            values = downstream(graph, outputs_of([node]), reshapes, Along.DATA).values
            consumers = [consumer for value in values for consumer in graph.consumers(value)]
            yield [node, *(consumer for consumer in consumers if not consumer.is_boundary)]
        elif node.effect is Effect.QUANTIZE:
            yield [node, *_quantized_producers(graph, node)]


def _quantized_producers(graph: Graph, quantize: Node) -> list[Node]:
    """The activation, the operator before it, and for a bias the product before that."""
    data = unlabelled(quantize.inputs[:1])
    activations = upstream(graph, data, lambda node: node.op in ("Relu", "Clip") or graph.is_copy(node), Along.FLOATS)
    computed = [value for value in activations.values if not graph.is_foldable(value) or value in data]
    producers = [graph.producers[value] for value in computed if value in graph.producers]
    nodes = [node for node in producers if not node.is_boundary]
    addends = [graph.real_producer(value) for node in nodes if node.effect is Effect.ADD for value in node.inputs]
    return nodes + [node for node in addends if node is not None and node.effect is Effect.LINEAR]
