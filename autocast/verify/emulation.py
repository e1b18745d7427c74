"""16-bit emulation: an FP32 twin that rounds every tensor that the model holds in 16 bits.

ONNX Runtime's CPU provider computes FP16 nodes in FP32 and drops the rounding between them, so it
passes models that overflow on a GPU. It does honour an adjacent pair of Casts, down and up. The twin
keeps FP32 arithmetic inside each node, as ONNX Runtime's CUDA kernels do.
"""

from __future__ import annotations

from onnx import AttributeProto

from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir import operators, protos
from autocast.ir.editor import Editor
from autocast.ir.graph import OUTPUT, Graph
from autocast.ir.weights import Retype

_TYPE_ATTRIBUTES = {*operators.TYPE_ATTRIBUTES.values(), "precision", "softmax_precision", "stash_type"}


def emulate(graph: Graph) -> Graph:
    """The twin of any model. One without 16-bit tensors is its own twin."""
    low = {value: kind for value, kind in graph.types.items() if kind in LOW_TYPES}
    if not low:
        return graph
    editor = Editor(graph)
    for tensor in protos.all_tensors(editor.proto):
        if tensor.data_type in LOW_TYPES:
            graph.weights.change(tensor, Retype(FLOAT))
    for node in editor.nodes.values():
        for attribute in node.attribute:
            if attribute.type == AttributeProto.INT and attribute.name in _TYPE_ATTRIBUTES and attribute.i in LOW_TYPES:
                attribute.i = FLOAT
    for scope in editor.scopes:
        for declared in (*scope.input, *scope.value_info, *scope.output):
            if (tensor_type := protos.innermost(declared.type).tensor_type).elem_type in LOW_TYPES:
                tensor_type.elem_type = FLOAT
    for value, kind in low.items():
        producer = graph.producers.get(value)
        if producer is not None and producer.op not in operators.EXACT:
            source, target = editor.intercept(value, "emulated")
            editor.set_type(source, FLOAT)
            narrow = editor.add("Cast", [source], editor.name(f"{value}_narrow"), to=kind)
            editor.add("Cast", [narrow], target, FLOAT, to=FLOAT)
    return editor.to_graph()


def with_fp32_interface(graph: Graph) -> Graph:
    """The model as it is, for a real device, but taking and giving FP32: NumPy cannot carry BF16."""
    editor = Editor(graph)
    for value in dict.fromkeys([*graph.inputs, *graph.outputs]):
        if (kind := graph.types.get(value)) not in LOW_TYPES or value in graph.constants:
            continue
        if value in graph.inputs:
            editor.add("Cast", [value], editor.intercept(value, "narrow")[1], kind, to=kind)
            if value in graph.defaults:
                graph.weights.change(editor.tensor(value), Retype(FLOAT))
        else:
            inner = editor.detach(value, "narrow")
            editor.add("Cast", [inner], value, to=FLOAT)
            for consumer, position in graph.uses(value):
                if consumer.op != OUTPUT:
                    editor.rewire(consumer, position, inner)
        editor.set_type(value, FLOAT)
    return editor.to_graph()
