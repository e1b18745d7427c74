"""Whether ONNX Runtime's graph optimiser saves more time than it takes.

Its time grows faster than the graph, and the probes and Casts between the nodes prevent most of its fusions.
"""

from __future__ import annotations

import math

from onnx import ModelProto, NodeProto

from autocast.ir import protos
from autocast.ir.operators import HEAVY, QUANTIZING, Effect, operator
from autocast.ir.running.transposes import LARGE_WEIGHT

_FEW_NODES, _MANY_NODES, _MOST_NODES = 300, 2500, 20_000
_MANY_RUNS = 200
_RANK_OF_AN_IMAGE_KERNEL = 4


def is_worth_optimising(model: ModelProto, runs: int) -> bool:
    nodes = list(protos.all_nodes(model))
    if len(nodes) > _MOST_NODES:
        return False
    if len(nodes) <= _FEW_NODES or runs >= _MANY_RUNS:
        return True
    shapes = {tensor.name: tuple(tensor.dims) for scope in protos.scopes(model.graph) for tensor in scope.initializer}
    if len(nodes) <= _MANY_NODES and any(_gets_a_quicker_form(node, shapes) for node in nodes):
        return True
    large = {name for name, shape in shapes.items() if math.prod(shape) >= LARGE_WEIGHT}
    return any(_would_be_folded(node) for node in nodes if not large.isdisjoint(node.input))


def _gets_a_quicker_form(node: NodeProto, shapes: dict[str, tuple[int, ...]]) -> bool:
    """An image's Conv gets a blocked layout, and a quantized weight is dequantized only once."""
    if node.op_type == "Conv":
        return len(shapes.get(node.input[1], ())) == _RANK_OF_AN_IMAGE_KERNEL
    return operator(node.op_type).effect in QUANTIZING


def _would_be_folded(reader_of_a_weight: NodeProto) -> bool:
    return operator(reader_of_a_weight.op_type).effect not in {*HEAVY, Effect.SELECT}
