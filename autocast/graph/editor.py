"""Builds a changed copy of a graph. Every derived model is made this way: converted, probed or emulated.

Editing a ``ModelProto`` by hand must keep the nodes in topological order, names unique across subgraphs, and each
declared type in step with its tensor. ``Editor`` does that bookkeeping. The original ``Graph`` stays as it is, so a
pass can go on querying it while it edits:

    editor = Editor(graph)
    gap = editor.intercept("scores", "clamped")
    editor.add("Relu", [gap.source], gap.target)
    changed = editor.to_graph()

The copy shares the original's weights on disk, so it costs no more than the model's structure.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from autocast.arrays import FLOAT
from autocast.graph import protos
from autocast.graph.graph import FIRST_IR_WITH_OVERRIDES, Graph
from autocast.graph.node import Node
from autocast.graph.operators import OUTPUT
from autocast.graph.weights import Array

_BEFORE_ALL_NODES = -1


class Gap(NamedTuple):
    """An opening between a value's producer and its consumers. The caller computes ``target`` from ``source``."""

    source: str
    target: str


class Editor:
    """Collects changes in a copy of the graph's proto. Its methods take the original graph's nodes and names."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.proto = protos.copy_of(graph.proto)
        self.scopes = list(protos.scopes(self.proto.graph))
        self.nodes: dict[str, NodeProto] = {}
        self.scope_of = dict(graph.scope_of)
        # A new node takes the place of the last node that it needs, and a stable sort then puts it after that one.
        self._node_places: dict[str, int] = {}
        self._declarations: dict[str, list[ValueInfoProto]] = {}
        self._initializers = {tensor.name: tensor for scope in self.scopes for tensor in scope.initializer}
        for scope in self.scopes:
            for place, node in enumerate(scope.node):
                self.nodes[node.name] = node
                self._node_places[node.name] = place
            for value in (*scope.input, *scope.value_info, *scope.output):
                self._declarations.setdefault(value.name, []).append(value)
        self._writers = dict(graph.writers)
        self._value_names = protos.Names(graph.scope_of)
        self._node_names = protos.Names(graph.by_name.keys() | self.nodes.keys())

    def name(self, wanted: str) -> str:
        """Reserve and return an unused name for a new value."""
        return self._value_names.fresh(wanted)

    def add(
        self,
        op: str,
        inputs: Sequence[str],
        output: str,
        element_type: int | None = None,
        scope: int | None = None,
        after: Sequence[str] = (),
        **attributes: Any,
    ) -> str:
        """Add a node right after its inputs and the values in ``after``, and return the name of its output.

        The node goes into the innermost scope of those values, unless ``scope`` is given. With ``element_type``, the
        output is declared with that type and with the fixed sizes of the first input.
        """
        needed = [value for value in (*inputs, *after) if value]
        if scope is None:
            scope = max((self.scope_of[value] for value in needed), default=0)
        local = [value for value in needed if self.scope_of[value] == scope and value in self._writers]
        place = max((self._node_places[self._writers[value]] for value in local), default=_BEFORE_ALL_NODES)

        name = self._node_names.fresh(f"{output}_{op.lower()}")
        node = self.scopes[scope].node.add(op_type=op, input=inputs, output=[output], name=name)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self.nodes[name] = node
        self._node_places[name] = place
        self._define(output, scope, name)
        if element_type is not None:
            self.set_type(output, element_type, like=inputs[0] if inputs else None)
        return output

    def add_sibling(self, added: str, name: str) -> str:
        """Give one more output to the node that was added for the value ``added``."""
        scope = self.scope_of[added]
        self.nodes[self._writers[added]].output.append(name)
        self._define(name, scope, self._writers[added])
        return name

    def add_tensor(self, name: str, tensor: TensorProto) -> TensorProto:
        """Add a copy of ``tensor``, visible in every scope, and return the copy."""
        copy = self.proto.graph.initializer.add()
        copy.CopyFrom(tensor)
        copy.name = name
        self._initializers[name] = copy
        self.scope_of[name] = 0
        if self.proto.ir_version < FIRST_IR_WITH_OVERRIDES:
            self._declare(self.proto.graph.input, name, tensor.data_type, list(tensor.dims))
        return copy

    def add_constant(self, wanted: str, values: Array | np.generic) -> str:
        name = self.name(wanted)
        self.add_tensor(name, numpy_helper.from_array(np.asarray(values)))
        return name

    def add_input(self, wanted: str, element_type: int, shape: Sequence[int] | None = None) -> str:
        name = self.name(wanted)
        self._declare(self.proto.graph.input, name, element_type, shape)
        self.scope_of[name] = 0
        return name

    def add_output(self, name: str, element_type: int, shape: Sequence[int | None] | None = None) -> None:
        """Make a value an output of its own scope."""
        self._declare(self.scopes[self.scope_of[name]].output, name, element_type, shape)

    def add_result(self, owner: Node, wanted: str, *, first: bool = False) -> str:
        """Give an If, Loop or Scan one more output, for an output that was added to its subgraphs."""
        name = self.name(wanted)
        outputs = self.nodes[owner.name].output
        outputs.insert(0 if first else len(outputs), name)
        self._define(name, owner.scope, owner.name)
        return name

    def add_scan_output(self, loop: Node, value: str, element_type: int, shape: Sequence[int | None]) -> str:
        """Make a Loop or a Scan stack a value of its body over the iterations, and return the result's name."""
        (body,) = loop.bodies
        proto = self.nodes[loop.name]
        result_count = len(self.scopes[body].output) - (loop.op == "Loop")  # a Loop's body also gives a condition
        proto.output.extend([""] * (result_count - len(proto.output)))
        for attribute in ("scan_output_axes", "scan_output_directions"):
            given = protos.attribute(proto, attribute)
            if given is not None:
                protos.set_attribute(proto, attribute, [*given, 0])
        self.add_output(value, element_type, shape)
        return self.add_result(loop, f"{value}_stacked")

    def add_state_input(self, loop: Node, initial: str, element_type: int, shape: Sequence[int | None]) -> str:
        """Give a loop a new first state, and return its name in the body. ``add_state_output`` must follow."""
        (body,) = loop.bodies
        first = 2 if loop.op == "Loop" else 0  # after a Loop's counter and condition
        inputs = self.nodes[loop.name].input
        inputs.extend([""] * (first - len(inputs)))
        inputs.insert(first, initial)
        name = self.name(f"{initial}_state")
        self._declare(self.scopes[body].input, name, element_type, shape, first)
        self.scope_of[name] = body
        return name

    def add_state_output(self, loop: Node, updated: str, element_type: int, shape: Sequence[int | None]) -> str:
        """Make ``updated`` the next value of the loop's first state, and return the name of its last value."""
        (body,) = loop.bodies
        self._declare(self.scopes[body].output, updated, element_type, shape, 1 if loop.op == "Loop" else 0)
        return self.add_result(loop, f"{updated}_last", first=True)

    def tensor(self, value: str) -> TensorProto:
        """Return the tensor of an initializer, a Constant or a ConstantOfShape, to be changed in place."""
        if value in self._initializers:
            return self._initializers[value]
        node = self.nodes[self.graph.writers[value]]
        if not node.attribute:  # a ConstantOfShape that fills with its default
            protos.set_attribute(node, "value", numpy_helper.from_array(np.zeros(1, np.float32)))
        return node.attribute[0].t

    def set_type(self, value: str, element_type: int, like: str | None = None) -> None:
        """Declare a value's element type. A value that was not declared gets the fixed sizes of ``like``."""
        if value not in self._declarations and value not in self._initializers:
            declaration = self.scopes[self.scope_of[value]].value_info.add(name=value)
            self._declarations[value] = [declaration]
            if like in self._declarations:
                declaration.type.CopyFrom(self._declarations[like][0].type)
                protos.forget_symbols(declaration.type)
        for declaration in self._declarations.get(value, ()):
            declaration.type.tensor_type.elem_type = element_type

    def rewire(self, consumer: Node, position: int, value: str) -> None:
        """Make a node read another value at one input position."""
        slot = consumer.slot(position)
        if isinstance(slot.owner, str):
            self.nodes[slot.owner].input[slot.position] = value
        else:
            self._replace_output(slot.owner, slot.position, value)

    def replace(self, node: Node, op: str, inputs: Sequence[str], domain: str = "", **attributes: Any) -> None:
        """Change a node's operator, inputs and attributes. It keeps its name, its outputs and its place."""
        proto = self.nodes[node.name]
        proto.op_type = op
        if domain or proto.domain:
            proto.domain = domain
        proto.input[:] = inputs
        del proto.attribute[:]
        proto.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())

    def detach(self, value: str, suffix: str) -> str:
        """Rename the output ``value`` of its producer, and return the new name. The caller must write ``value``."""
        renamed = self.name(f"{value}_{suffix}")
        outputs = self.nodes[self._writers[value]].output
        outputs[list(outputs).index(value)] = renamed
        self._define(renamed, self.scope_of[value], self._writers[value])
        element_type = self.graph.types.get(value)
        if element_type:
            self.set_type(renamed, element_type, like=value)
        return renamed

    def intercept(self, value: str, suffix: str) -> Gap:
        """Open a gap between a value's producer and its consumers."""
        if value in self.graph.writers:
            return Gap(self.detach(value, suffix), value)
        # An input or an initializer keeps its name, so here it is the consumers that change.
        target = self.name(f"{value}_{suffix}")
        for consumer, position in self.graph.uses(value):
            if consumer.op != OUTPUT:
                self.rewire(consumer, position, target)
        return Gap(value, target)

    def remove_unread(self) -> None:
        """Drop the nodes and constants that the changes have left without a consumer."""
        graph = self.graph
        reads = Counter(value for proto in self.nodes.values() for value in proto.input if value)
        reads.update(value.name for scope in self.scopes for value in scope.output)
        names: set[str] = set()
        values: set[str] = set()
        for node in reversed(graph.nodes):
            if node.is_boundary or node.bodies or not any(map(graph.uses, node.outputs)):
                continue
            proto = self.nodes[node.name]
            if not any(reads[value] > 0 for value in proto.output):
                names.add(node.name)
                values.update(proto.output)
                reads.subtract(proto.input)
        constants = {value for value in graph.constants if graph.uses(value) and reads[value] <= 0}
        names.update(graph.writers[value] for value in constants if value in graph.writers)
        for scope in self.scopes:
            protos.remove_named(scope.node, names)
            for listed in (scope.initializer, scope.value_info, scope.input):
                protos.remove_named(listed, values | constants)

    def finish(self) -> ModelProto:
        """Return the changed model, in topological order and with each value declared once."""
        for scope in reversed(self.scopes):
            scope.node.sort(key=lambda node: self._node_places[node.name])
            listed = {value.name for value in (*scope.input, *scope.output)}
            listed |= {tensor.name for tensor in scope.initializer}
            protos.remove_named(scope.value_info, listed)
        return self.proto

    def to_graph(self) -> Graph:
        return Graph(self.finish(), self.graph.weights)

    def _define(self, value: str, scope: int, writer: str) -> None:
        self.scope_of[value] = scope
        self._writers[value] = writer

    def _declare(
        self, values: Any, name: str, element_type: int, shape: Sequence[int | None] | None, position: int | None = None
    ) -> None:
        position = len(values) if position is None else position
        values.insert(position, helper.make_tensor_value_info(name, element_type, shape))
        self._declarations.setdefault(name, []).append(values[position])

    def _replace_output(self, scope: int, position: int, value: str) -> None:
        """Make a subgraph return another value at one output position."""
        output = self.scopes[scope].output[position]
        if output.name == value:
            return
        # The declaration moves to the new value, so the old value needs one of its own.
        replacement = self.scopes[scope].value_info.add(name=output.name, type=output.type)
        protos.forget_symbols(replacement.type)
        others = [declaration for declaration in self._declarations[output.name] if declaration is not output]
        self._declarations[output.name] = [*others, replacement]

        output.name = value
        if value in self._declarations:
            output.type.tensor_type.elem_type = self._declarations[value][0].type.tensor_type.elem_type
        elif value in self._initializers:
            output.type.tensor_type.elem_type = self._initializers[value].data_type
        self._declarations.setdefault(value, []).append(output)


# Builders, for adding many nodes whose names do not matter

_FIRST_OPSET_WITH_SUM_AXES_INPUT = 13


class NodeBuilder:
    """Writes into one scope of an editor's model. Each method returns the name of the value that it adds."""

    def __init__(self, editor: Editor, prefix: str) -> None:
        self.editor = editor
        self.scope = 0
        self._prefix = prefix
        self._constants: dict[tuple[object, ...], str] = {}

    def within(self, scope: int) -> Self:
        """Return a builder for another scope, which shares this one's constants."""
        other = copy.copy(self)
        other.scope = scope
        return other

    def __call__(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        return self.editor.add(op, inputs, output or self.name(), scope=self.scope, **attributes)

    def repeat(self, node: Node, inputs: Sequence[str]) -> list[str]:
        """Add the node's operator once more, on other inputs, and return all its outputs."""
        first = self(node.op, *inputs, **node.attributes)
        return [first, *(self.editor.add_sibling(first, self.name()) for _ in node.outputs[1:])]

    def name(self) -> str:
        return self.editor.name(self._prefix)

    def constant(self, numbers: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        values = np.array(numbers, dtype)
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._constants:
            self._constants[key] = self.editor.add_constant(self._prefix, values)
        return self._constants[key]

    def integers(self, numbers: ArrayLike) -> str:
        return self.constant(numbers, np.int64)

    def flatten(self, value: str) -> str:
        return self("Reshape", value, self.integers([-1]))

    def sum_last_axis(self, value: str) -> str:
        """Sum along the last axis, which stays with a length of one."""
        if self.editor.graph.opset < _FIRST_OPSET_WITH_SUM_AXES_INPUT:
            return self("ReduceSum", value, axes=[-1])
        return self("ReduceSum", value, self.integers([-1]))

    def product(self, sizes: str) -> str:
        """Multiply a vector of sizes into a vector of one element. A scalar's empty shape gives 1."""
        return self("ReduceProd", self("Concat", sizes, self.integers([1]), axis=0))


class BranchBuilder(NodeBuilder):
    """Collects the nodes of a new branch of an If. The last node's output is the branch's FP32 result."""

    def __init__(self, editor: Editor, prefix: str) -> None:
        super().__init__(editor, prefix)
        self._nodes: list[NodeProto] = []

    def __call__(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or self.name()
        self._nodes.append(helper.make_node(op, inputs, [output], output, **attributes))
        return output

    def finish(self) -> GraphProto:
        result = self._nodes[-1].output[0]
        return helper.make_graph(self._nodes, result, [], [helper.make_tensor_value_info(result, FLOAT, None)])
