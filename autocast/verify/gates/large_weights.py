"""Keeps a large model's weights out of memory while it runs with ONNX Runtime's default options."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, helper

from autocast.base.precision import FLOAT, FLOAT16
from autocast.ir import protos
from autocast.ir.operators import HEAVY, operator
from autocast.ir.weights import Weights

_MOST_BYTES_TO_READ = 32 << 20


def with_large_weights_unread(model: ModelProto, weights: Weights) -> ModelProto:
    """A copy whose largest weights are the defaults of inputs, so that the runtime leaves them in their files.

    With its default options it would copy each weight into memory, widened and packed.
    """
    model = protos.copy_of(model)
    listed = {value.name for value in model.graph.input}
    total = 0
    narrow = set()
    for tensor in sorted(model.graph.initializer, key=weights.length):
        total += weights.length(tensor)
        if total > _MOST_BYTES_TO_READ and tensor.name not in listed:
            model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            if tensor.data_type == FLOAT16:
                narrow.add(tensor.name)
    if narrow:
        _widen_just_in_time(model, narrow)
    return model


def _widen_just_in_time(model: ModelProto, narrow: set[str]) -> None:
    """The CPU provider multiplies in FP32. Left alone, it widens many weights before it uses the first.

    Of a node's inputs it computes first the one whose producer comes last, and its own Casts come after all nodes.
    So each weight is widened by nodes at the very start, and these run right before its reader.
    """
    graph = model.graph
    names = protos.Names(protos.all_value_names(graph))
    detours: list[NodeProto] = []
    for node in graph.node:
        for position, weight in enumerate(node.input):
            if weight in narrow and operator(node.op_type).effect in HEAVY:
                wide, kept, narrowed = (names.fresh(weight) for _ in range(3))
                detours.append(helper.make_node("Cast", [weight], [wide], to=FLOAT))
                detours.append(helper.make_node("Sum", [wide], [kept]))  # or the two Casts would cancel
                detours.append(helper.make_node("Cast", [kept], [narrowed], to=FLOAT16))
                node.input[position] = narrowed
    nodes = [*detours, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
