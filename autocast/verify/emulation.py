"""16-bit emulation: an FP32 model that rounds every tensor that the converted model holds in 16 bits.

ONNX Runtime's CPU provider computes FP16 nodes in FP32 and drops the rounding between them, so it passes
models that overflow on a GPU. The emulated model keeps FP32 arithmetic inside each node, as ONNX Runtime's
CUDA kernels do.
"""

from __future__ import annotations

from onnx import AttributeProto

from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir import protos
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.operators import EXACT, type_attributes
from autocast.ir.weights import Retype
from autocast.verify.lowering import add_rounding

_TYPE_ATTRIBUTES = {*type_attributes(), "precision", "softmax_precision", "stash_type"}


def emulate(graph: Graph) -> Graph:
    """The emulated form of any converter's model. One without 16-bit tensors is returned as it is."""
    low_values = [value for value, element_type in graph.types.items() if element_type in LOW_TYPES]
    if not low_values:
        return graph
    editor = Editor(graph)
    _widen_everything(editor)
    for value in low_values:
        producer = graph.producers.get(value)
        if producer is not None and producer.effect not in EXACT:
            gap = editor.intercept(value, "emulated")
            add_rounding(editor, gap.source, gap.target, graph.types[value])
            editor.set_type(gap.source, FLOAT)
            editor.set_type(gap.target, FLOAT)
    return editor.to_graph()


def _widen_everything(editor: Editor) -> None:
    """Turn each 16-bit weight, type attribute and declaration into FP32."""
    for tensor in protos.all_tensors(editor.proto):
        if tensor.data_type in LOW_TYPES:
            editor.graph.weights.change(tensor, Retype(FLOAT))
    for node in editor.nodes.values():
        for attribute in node.attribute:
            if attribute.type == AttributeProto.INT and attribute.name in _TYPE_ATTRIBUTES and attribute.i in LOW_TYPES:
                attribute.i = FLOAT
    for scope in editor.scopes:
        for declared in (*scope.input, *scope.value_info, *scope.output):
            tensor_type = protos.innermost(declared.type).tensor_type
            if tensor_type.elem_type in LOW_TYPES:
                tensor_type.elem_type = FLOAT
