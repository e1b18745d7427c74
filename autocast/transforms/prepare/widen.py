"""Turns a model's 16-bit weights, type attributes and declarations into FP32."""

from __future__ import annotations

from collections.abc import Container

from onnx import AttributeProto

from autocast.base.log import logger
from autocast.base.precision import FLOAT, FORMATS, Format
from autocast.ir import protos
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.operators import HEAVY, type_attributes
from autocast.ir.weights import Retype

_TYPE_ATTRIBUTES = {*type_attributes(), "precision", "softmax_precision", "stash_type"}


def widen(editor: Editor, low_types: Container[int]) -> None:
    for tensor in protos.all_tensors(editor.proto):
        if tensor.data_type in low_types:
            editor.graph.weights.change(tensor, Retype(FLOAT))
    for node in editor.nodes.values():
        for attribute in node.attribute:
            if attribute.type == AttributeProto.INT and attribute.name in _TYPE_ATTRIBUTES and attribute.i in low_types:
                attribute.i = FLOAT
    for scope in editor.scopes:
        for declared in (*scope.input, *scope.value_info, *scope.output):
            tensor_type = protos.innermost(declared.type).tensor_type
            if tensor_type.elem_type in low_types:
                tensor_type.elem_type = FLOAT


def without_the_other_format(graph: Graph, wanted: Format) -> Graph:
    """The graph in FP32 where it has the other 16-bit format, if its heavy operators compute in that."""
    (other,) = (precision for precision in FORMATS.values() if precision != wanted)
    if not any(node.effect in HEAVY and graph.float_type(node) == other.onnx_type for node in graph.nodes):
        return graph
    logger.info("The model is in %s, so that is converted to %s too.", other.label, wanted.label)
    editor = Editor(graph)
    widen(editor, [other.onnx_type])
    return editor.to_graph()
