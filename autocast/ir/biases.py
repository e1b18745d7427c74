"""Reads the bias that a quantizer stored as 32-bit integers."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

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
