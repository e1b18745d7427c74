"""Spares the CPU provider a transposed copy of a large weight, as language models with tied embeddings have."""

from __future__ import annotations

import math

from onnx import GraphProto, ModelProto, NodeProto, helper

from autocast.base.precision import FLOAT
from autocast.ir import protos

LARGE_WEIGHT = 1 << 20  # elements
_DOMAIN = "com.microsoft"


def with_fused_transposes(model: ModelProto) -> ModelProto:
    """The model with ``FusedMatMul(x, W, transB=1)`` for each ``MatMul(x, Transpose(W))`` of a large weight."""
    weight_of = _transposed_weights(model.graph)
    if not any(_is_fusable(node, weight_of) for node in model.graph.node):
        return model
    model = protos.copy_of(model)
    for node in model.graph.node:
        if _is_fusable(node, weight_of):
            node.op_type = "FusedMatMul"
            node.domain = _DOMAIN
            node.input[1] = weight_of[node.input[1]]
            node.attribute.append(helper.make_attribute("transB", 1))
    _remove_unread(model, set(weight_of))
    if _DOMAIN not in protos.opsets(model):
        model.opset_import.add(domain=_DOMAIN, version=1)
    return model


def _transposed_weights(graph: GraphProto) -> dict[str, str]:
    """For each tensor that is the transpose of a large FP32 matrix, that matrix."""
    matrices = [tensor for tensor in graph.initializer if len(tensor.dims) == 2 and tensor.data_type == FLOAT]
    large = {tensor.name for tensor in matrices if math.prod(tensor.dims) >= LARGE_WEIGHT}
    transposes = [node for node in graph.node if node.op_type == "Transpose" and not node.domain]
    swaps = [node for node in transposes if protos.attribute(node, "perm", [1, 0]) == [1, 0]]
    return {node.output[0]: node.input[0] for node in swaps if node.input[0] in large}


def _is_fusable(node: NodeProto, weight_of: dict[str, str]) -> bool:
    return node.op_type == "MatMul" and not node.domain and node.input[1] in weight_of


def _remove_unread(model: ModelProto, values: set[str]) -> None:
    """Remove the producers of those of ``values`` that nothing reads."""
    read = {value for node in protos.all_nodes(model) for value in node.input}
    read |= {output.name for scope in protos.scopes(model.graph) for output in scope.output}
    unread = values - read
    protos.remove_named(model.graph.node, {node.name for node in model.graph.node if unread.intersection(node.output)})
