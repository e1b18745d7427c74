"""Changes the float types of a model that already has 16-bit tensors. No plan is involved.

There are three occasions for that:

- An exporter left the model half converted and invalid, such as with an FP16 Conv that has an FP32 bias.
  ``load_original`` casts such operands to FP32, and the conversion then treats the node like any FP32 node.
- The model is in the other 16-bit format, or is to be emulated on the CPU. ``widen`` makes it FP32.
- A model must be run from NumPy, which cannot pass BF16 to a runtime. ``with_fp32_interface`` puts Casts at its inputs
  and outputs, and leaves its inside as it is.
"""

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
from autocast.graph.operators import CARRY, OUTPUT, type_attributes
from autocast.graph.weights import Retype
from autocast.log import logger, warn
from autocast.passes.normalize import load_graph, normalize

# Repairing mixed types

_REPAIRED_TYPES = (FLOAT, *LOW_TYPES)


def load_original(source: ModelSource) -> Graph:
    """Load a model that is to be converted, and repair the nodes that mix 16-bit and FP32 operands."""
    graph = load_graph(source)
    if not graph.has_low_tensors:
        return graph
    repairer = _TypeRepairer(graph)
    for node in graph.nodes:
        if node.op == CARRY:
            repairer.restore_operands(node)
        elif node.proto is not None and not node.bodies:
            repairer.repair(node)
    if not repairer.mixed:
        return graph
    warn(f"The model is not valid: {listing(repairer.mixed, 3)} mixes 16-bit and FP32 operands. Casts were added.")
    repairer.restore_outputs()
    return Graph(normalize(repairer.editor.finish(), graph.weights), graph.weights, source)


class _TypeRepairer:
    """Visits the nodes in order, since a repair changes the types that later nodes read."""

    def __init__(self, graph: Graph) -> None:
        self.editor = Editor(graph)
        self.mixed: list[str] = []
        self._graph = graph
        self._types = dict(graph.types)  # as they are after the repairs so far
        self._widened: dict[str, str] = {}

    def repair(self, node: Node) -> None:
        """Cast to FP32 the inputs that share a type variable and differ in type."""
        schema = signature_of(self._graph, node)
        if schema is None:
            return
        positions_of = defaultdict(list)
        for position, value in enumerate(node.inputs):
            if self._types.get(value) in _REPAIRED_TYPES:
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
        """Cast each value that crosses a subgraph's border back to the type on the other side."""
        declared = self._graph.types.get(carry.outputs[-1]) if carry.outputs else None
        for position, value in enumerate(carry.inputs):
            if declared in _REPAIRED_TYPES and self._types.get(value) not in (declared, None):
                owner = carry.slot(position).owner
                scope = owner if isinstance(owner, int) else carry.scope
                name = self.editor.name(f"{value}_repaired")
                self.editor.add("Cast", [value], name, declared, scope, to=declared)
                self.editor.rewire(carry, position, name)

    def restore_outputs(self) -> None:
        """Cast each output of the model back to its declared type."""
        for value in dict.fromkeys(self._graph.outputs):
            declared = self._graph.types.get(value)
            if declared in _REPAIRED_TYPES and self._types[value] != declared:
                inner = self.editor.detach(value, "repaired")
                for node in self.editor.nodes.values():
                    node.input[:] = [inner if name == value else name for name in node.input]
                self.editor.add("Cast", [inner], value, to=declared)

    def _in_fp32(self, value: str) -> str:
        if self._types[value] == FLOAT:
            return value
        if value not in self._widened:
            self._widened[value] = self.editor.add("Cast", [value], self.editor.name(f"{value}_fp32"), to=FLOAT)
        return self._widened[value]


# Widening to FP32

_TYPE_ATTRIBUTES = {*type_attributes(), "precision", "softmax_precision", "stash_type"}


def widen(editor: Editor, low_types: Container[int]) -> None:
    """Change every weight, type attribute and declaration that has one of these types to FP32."""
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
    """Return the graph widened to FP32, if its compute-bound operators use the other 16-bit format."""
    (other,) = (precision for precision in FORMATS.values() if precision != wanted)
    if not any(node.is_compute_bound and graph.float_type(node) == other.onnx_type for node in graph.nodes):
        return graph
    logger.info("The model is in %s, so that is converted to %s too.", other.label, wanted.label)
    editor = Editor(graph)
    widen(editor, [other.onnx_type])
    return editor.to_graph()


# Retyping the interface


def with_fp32_interface(graph: Graph) -> Graph:
    """Return the graph with FP32 in place of its 16-bit inputs and outputs."""
    return _retyped(graph, dict.fromkeys(_low_interface(graph), FLOAT))


def with_interface_of(graph: Graph, model: Graph) -> Graph:
    """Return a graph that has an FP32 interface with 16-bit inputs and outputs where ``model`` has them."""
    return _retyped(graph, _low_interface(model))


def _low_interface(graph: Graph) -> dict[str, int]:
    values = [value for value in (*graph.inputs, *graph.outputs) if value not in graph.constants]
    return {value: graph.types[value] for value in values if graph.types.get(value) in LOW_TYPES}


def _retyped(graph: Graph, types: Mapping[str, int]) -> Graph:
    """Return the graph with these types for its inputs and outputs, and a Cast to or from the type inside."""
    editor = Editor(graph)
    for value, outer_type in types.items():
        inner_type = graph.types[value]
        if inner_type == outer_type:
            continue
        if value in graph.inputs:
            gap = editor.intercept(value, "inner")
            editor.add("Cast", [gap.source], gap.target, inner_type, to=inner_type)
            if value in graph.defaults:
                graph.weights.change(editor.tensor(value), Retype(outer_type))
        else:
            inner = editor.detach(value, "inner")
            editor.add("Cast", [inner], value, to=outer_type)
            for consumer, position in graph.uses(value):
                if consumer.op != OUTPUT:
                    editor.rewire(consumer, position, inner)
        editor.set_type(value, outer_type)
    return editor.to_graph()
