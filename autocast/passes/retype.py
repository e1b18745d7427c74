"""Changes the types of a model's inputs and outputs, and leaves its inside as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping

from onnx import AttributeProto

from autocast.arrays import FLOAT, FORMATS, LOW_TYPES, Format
from autocast.errors import listing
from autocast.graph import protos
from autocast.graph.constraints import signature_of
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.load import ModelSource
from autocast.graph.node import Node
from autocast.graph.operators import CARRY, HEAVY, OUTPUT, type_attributes
from autocast.graph.weights import Retype
from autocast.log import logger, warn
from autocast.passes.normalize import load_graph, normalize

# Makes a valid model of one that an exporter left half converted, such as an FP16 product beside an FP32 bias.
#
# Where a node's operands disagree, the 16-bit ones are cast to FP32. Conversion then decides, as for any FP32 node.

_SETTLED_TYPES = (FLOAT, *LOW_TYPES)


def load_original(source: ModelSource) -> Graph:
    """The graph of a model that is to be converted."""
    graph = load_graph(source)
    if not graph.has_low_tensors:
        return graph
    settler = _Settler(graph)
    for node in graph.nodes:
        if node.op == CARRY:
            settler.restore_operands(node)
        elif node.proto is not None and not node.bodies:
            settler.settle(node)
    if not settler.mixed:
        return graph
    warn(f"The model is not valid: {listing(settler.mixed, 3)} mixes 16-bit and FP32 operands. Casts settle that.")
    settler.restore_outputs()
    return Graph(normalize(settler.editor.finish(), graph.weights), graph.weights, source)


class _Settler:
    def __init__(self, graph: Graph) -> None:
        self.editor = Editor(graph)
        self.mixed: list[str] = []
        self._graph = graph
        self._types = dict(graph.types)  # as they follow from the nodes that are settled
        self._widened: dict[str, str] = {}

    def settle(self, node: Node) -> None:
        schema = signature_of(self._graph, node)
        if schema is None:
            return
        positions_of = defaultdict(list)
        for position, value in enumerate(node.inputs):
            if self._types.get(value) in _SETTLED_TYPES:
                positions_of[schema.input(position)].append(position)

        for variable, positions in positions_of.items():
            types = {self._types[node.inputs[position]] for position in positions}
            if len(types) > 1:
                self.mixed.append(node.name)
                for position in positions:
                    self.editor.rewire(node, position, self._in_fp32(node.inputs[position]))
            for position, value in enumerate(node.outputs):
                if value and schema.output(position) == variable:
                    self._types[value] = FLOAT if len(types) > 1 else min(types)

    def restore_operands(self, carry: Node) -> None:
        """What crosses the border of a subgraph keeps the type that it has on the other side."""
        declared = self._graph.types.get(carry.outputs[-1]) if carry.outputs else None
        for position, value in enumerate(carry.inputs):
            if declared in _SETTLED_TYPES and self._types.get(value) not in (declared, None):
                owner = carry.slot(position).owner
                scope = owner if isinstance(owner, int) else carry.scope
                name = self.editor.name(f"{value}_settled")
                self.editor.rewire(
                    carry, position, self.editor.add("Cast", [value], name, declared, scope, to=declared)
                )

    def restore_outputs(self) -> None:
        """Each output keeps the type that the model declares."""
        for value in dict.fromkeys(self._graph.outputs):
            declared = self._graph.types.get(value)
            if declared in _SETTLED_TYPES and self._types[value] != declared:
                inner = self.editor.detach(value, "settled")
                for node in self.editor.nodes.values():
                    node.input[:] = [inner if name == value else name for name in node.input]
                self.editor.add("Cast", [inner], value, to=declared)

    def _in_fp32(self, value: str) -> str:
        if self._types[value] == FLOAT:
            return value
        if value not in self._widened:
            self._widened[value] = self.editor.add("Cast", [value], self.editor.name(f"{value}_fp32"), to=FLOAT)
        return self._widened[value]


# Turns a model's 16-bit weights, type attributes and declarations into FP32.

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


# Changes the types of a model's inputs and outputs, and leaves its inside as it is.


def with_fp32_interface(graph: Graph) -> Graph:
    """NumPy cannot carry BF16 to a runtime."""
    return _retyped(graph, dict.fromkeys(_low_interface(graph), FLOAT))


def with_interface_of(graph: Graph, model: Graph) -> Graph:
    """A graph with an FP32 interface, with 16 bits where ``model`` has them."""
    return _retyped(graph, _low_interface(model))


def _low_interface(graph: Graph) -> dict[str, int]:
    values = [value for value in (*graph.inputs, *graph.outputs) if value not in graph.constants]
    return {value: graph.types[value] for value in values if graph.types.get(value) in LOW_TYPES}


def _retyped(graph: Graph, types: Mapping[str, int]) -> Graph:
    editor = Editor(graph)
    for value, element_type in types.items():
        if graph.types[value] == element_type:
            continue
        if value in graph.inputs:
            _cast_input(editor, value, element_type)
        else:
            _cast_output(editor, value, element_type)
        editor.set_type(value, element_type)
    return editor.to_graph()


def _cast_input(editor: Editor, value: str, outer_type: int) -> None:
    inner_type = editor.graph.types[value]
    gap = editor.intercept(value, "inner")
    editor.add("Cast", [gap.source], gap.target, inner_type, to=inner_type)
    if value in editor.graph.defaults:
        editor.graph.weights.change(editor.tensor(value), Retype(outer_type))


def _cast_output(editor: Editor, value: str, outer_type: int) -> None:
    inner = editor.detach(value, "inner")
    editor.add("Cast", [inner], value, to=outer_type)
    for consumer, position in editor.graph.uses(value):
        if consumer.op != OUTPUT:
            editor.rewire(consumer, position, inner)
