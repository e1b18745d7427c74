"""Builds a changed copy of a graph. Every derived model is made this way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from autocast.ir import protos
from autocast.ir.graph import FIRST_IR_WITH_OVERRIDES, OUTPUT, Graph, Node
from autocast.ir.weights import Array


class Editor:
    """Changes refer to the original graph's names, and take effect in a copy."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.proto = protos.copy_of(graph.proto)
        self.scopes = list(protos.scopes(self.proto.graph))
        self.nodes: dict[str, NodeProto] = {}
        self.scope_of = dict(graph.scope_of)
        self._ranks: dict[str, float] = {}  # a node's place in its scope; ties keep their order
        self._declarations: dict[str, list[ValueInfoProto]] = {}
        self._initializers = {t.name: t for scope in self.scopes for t in scope.initializer}
        for scope in self.scopes:
            for rank, node in enumerate(scope.node):
                self.nodes[node.name], self._ranks[node.name] = node, rank
            for value in (*scope.input, *scope.value_info, *scope.output):
                self._declarations.setdefault(value.name, []).append(value)
        self._made_at = {value: self._ranks[writer] for value, writer in graph.writers.items()}
        self._value_names = protos.Names(graph.scope_of)
        self._node_names = protos.Names(graph.by_name.keys() | self.nodes.keys())

    def name(self, wanted: str) -> str:
        """A name for a new value."""
        return self._value_names.fresh(wanted)

    def add(
        self,
        op: str,
        inputs: Sequence[str],
        output: str,
        element_type: int | None = None,
        scope: int | None = None,
        after: str | None = None,
        **attributes: Any,
    ) -> str:
        """Add a node right after the last of its inputs and ``after``, in their innermost scope by default."""
        needs = [*inputs, after] if after else inputs
        home = max((self.scope_of[name] for name in needs), default=0) if scope is None else scope
        rank = max((self._made_at.get(name, -1) for name in needs if self.scope_of[name] == home), default=-1)
        name = self._node_names.fresh(f"{output}_{op.lower()}")
        node = self.scopes[home].node.add(op_type=op, input=inputs, output=[output], name=name)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self.nodes[name], self._ranks[name] = node, rank
        self.scope_of[output], self._made_at[output] = home, rank
        if element_type is not None:
            self.set_type(output, element_type, like=inputs[0] if inputs else None)
        return output

    def add_tensor(self, name: str, tensor: TensorProto) -> TensorProto:
        """Add a copy of ``tensor``, visible in every scope. Returns the copy."""
        copy = self._initializers[name] = self.proto.graph.initializer.add()
        copy.CopyFrom(tensor)
        copy.name, self.scope_of[name] = name, 0
        if self.proto.ir_version < FIRST_IR_WITH_OVERRIDES:
            self._declare(self.proto.graph.input, name, tensor.data_type, list(tensor.dims))
        return copy

    def add_constant(self, wanted: str, values: Array | np.generic) -> str:
        self.add_tensor(name := self.name(wanted), numpy_helper.from_array(np.asarray(values)))
        return name

    def add_input(self, wanted: str, element_type: int, shape: Sequence[int] | None = None) -> str:
        self._declare(self.proto.graph.input, name := self.name(wanted), element_type, shape)
        self.scope_of[name] = 0
        return name

    def add_output(self, name: str, element_type: int, shape: Sequence[int | None] | None = None) -> None:
        """Make a value an output of its own scope."""
        self._declare(self.scopes[self.scope_of[name]].output, name, element_type, shape)

    def add_result(self, owner: Node, wanted: str) -> str:
        """Give an If, Loop or Scan one more output, for an output that was added to its subgraphs."""
        self.nodes[owner.name].output.append(name := self.name(wanted))
        self.scope_of[name], self._made_at[name] = owner.scope, self._ranks[owner.name]
        return name

    def tensor(self, value: str) -> TensorProto:
        """The tensor of an initializer, a Constant or a ConstantOfShape, to be changed in place."""
        if value in self._initializers:
            return self._initializers[value]
        node = self.nodes[self.graph.writers[value]]
        if not node.attribute:
            protos.set_attribute(node, "value", numpy_helper.from_array(np.zeros(1, np.float32)))
        return node.attribute[0].t

    def set_type(self, value: str, element_type: int, like: str | None = None) -> None:
        """Declare a value's element type. A value that was not declared gets the shape of ``like``."""
        if value not in self._declarations and value not in self._initializers:
            declaration = self.scopes[self.scope_of[value]].value_info.add(name=value)
            self._declarations[value] = [declaration]
            if like in self._declarations:
                declaration.type.CopyFrom(self._declarations[like][0].type)
        for declaration in self._declarations.get(value, ()):
            declaration.type.tensor_type.elem_type = element_type

    def rewire(self, consumer: Node, position: int, value: str) -> None:
        """Let a node read another value."""
        owner, place = consumer.slot(position)
        if isinstance(owner, str):
            self.nodes[owner].input[place] = value
            return
        output = self.scopes[owner].output[place]
        if output.name != value:
            # The declaration moves to the new value, so the old one needs one of its own.
            old = self.scopes[owner].value_info.add(name=output.name, type=output.type)
            self._declarations[output.name] = [d for d in self._declarations[output.name] if d is not output] + [old]
            output.name = value
            if value in self._declarations:
                output.type.tensor_type.elem_type = self._declarations[value][0].type.tensor_type.elem_type
            elif value in self._initializers:
                output.type.tensor_type.elem_type = self._initializers[value].data_type
            self._declarations.setdefault(value, []).append(output)

    def detach(self, value: str, suffix: str) -> str:
        """Give what a node writes a new name, which is returned. The caller then makes ``value`` from it."""
        outputs = self.nodes[self.graph.writers[value]].output
        outputs[list(outputs).index(value)] = inner = self.name(f"{value}_{suffix}")
        self.scope_of[inner], self._made_at[inner] = self.scope_of[value], self._made_at[value]
        if element_type := self.graph.types.get(value):
            self.set_type(inner, element_type, like=value)
        return inner

    def intercept(self, value: str, suffix: str) -> tuple[str, str]:
        """Open a gap between a value's source and its readers. Returns the names on either side of it."""
        if value in self.graph.writers:
            return self.detach(value, suffix), value
        changed = self.name(f"{value}_{suffix}")
        for consumer, position in self.graph.uses(value):
            if consumer.op != OUTPUT:
                self.rewire(consumer, position, changed)
        return value, changed

    def finish(self) -> ModelProto:
        for scope in reversed(self.scopes):
            scope.node.sort(key=self._rank)
            listed = {value.name for value in (*scope.input, *scope.output)} | {t.name for t in scope.initializer}
            for position in reversed(range(len(scope.value_info))):
                if scope.value_info[position].name in listed:
                    del scope.value_info[position]
        return self.proto

    def to_graph(self) -> Graph:
        return Graph(self.finish(), self.graph.weights)

    def _rank(self, node: Any) -> float:
        return self._ranks[node.name]

    def _declare(self, values: Any, name: str, element_type: int, shape: Sequence[int | None] | None) -> None:
        values.append(helper.make_tensor_value_info(name, element_type, shape))
        self._declarations.setdefault(name, []).append(values[-1])
