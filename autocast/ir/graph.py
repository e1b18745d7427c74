"""A read-only view of a prepared model, flat across all its subgraphs.

Boundaries appear as nodes of their own, so that one mechanism decides and casts everything:

- ``Input`` and ``Output`` stand for the model's interface;
- ``Carry`` stands for one value that crosses into or out of an If, Loop or Scan. It reads all that
  flows in (the first value and each iteration's, or both branches') and writes all that comes of it.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, numpy_helper

from autocast.base.errors import ModelError
from autocast.base.precision import FLOAT
from autocast.ir import protos
from autocast.ir.protos import DeclaredShape, Names
from autocast.ir.weights import Array, Weights, is_on_disk

INPUT, OUTPUT, CARRY = "Input", "Output", "Carry"
FIRST_IR_WITH_OVERRIDES = 4  # before it, every weight had to be listed as an input; since, that makes it overridable
_KEEP_VALUES = ("Identity", "Cast", "CastLike", "Reshape", "Unsqueeze", "Squeeze", "Expand")


class Slot(NamedTuple):
    """Where a name is read in the proto: an input of the named node, or an output of the numbered scope."""

    owner: str | int
    position: int


@dataclass(eq=False, slots=True)
class Node:
    name: str
    op: str  # the operator type, with its domain unless that is ONNX's or ONNX Runtime's
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    scope: int
    proto: NodeProto | None = None  # for a Carry, that of its If, Loop or Scan
    slots: tuple[Slot, ...] | None = None
    bodies: tuple[int, ...] = ()

    @property
    def is_boundary(self) -> bool:
        return self.op in (INPUT, OUTPUT, CARRY)

    @property
    def operands(self) -> tuple[str, ...]:
        return self.inputs + self.outputs

    def attribute(self, name: str, default: Any = None) -> Any:
        return default if self.proto is None else protos.attribute(self.proto, name, default)

    def is_among(self, names: Container[str]) -> bool:
        """A Carry also goes by the name of its If, Loop or Scan."""
        return self.name in names or (self.op == CARRY and self.proto is not None and self.proto.name in names)

    def slot(self, position: int) -> Slot:
        return Slot(self.name, position) if self.slots is None else self.slots[position]


class Graph:
    def __init__(self, proto: ModelProto, weights: Weights) -> None:
        self.proto = proto
        self.weights = weights
        self.opsets = protos.opsets(proto)
        self.opset = self.opsets.get("", 1)
        self.scopes: list[GraphProto] = []
        self.nodes: list[Node] = []  # in topological order, but for the values that loops feed back
        self.declared: dict[str, TypeProto] = {}
        self.types: dict[str, int] = {}  # element types; 0 for sequences, optionals and maps
        self.constants: dict[str, TensorProto] = {}  # initializers and Constant nodes, less the overridable
        self.scope_of: dict[str, int] = {}  # the scope in which each value is defined
        self.writers: dict[str, str] = {}  # the name of the proto node that writes each value
        self._shapes: dict[str, DeclaredShape | None] = {}
        self._names = Names(node.name for node in protos.all_nodes(proto))

        main = proto.graph
        defaults = {tensor.name: tensor for tensor in main.initializer}
        can_override = proto.ir_version >= FIRST_IR_WITH_OVERRIDES
        self.inputs = [v.name for v in main.input if can_override or v.name not in defaults]
        self.defaults = {name: defaults[name] for name in self.inputs if name in defaults}
        self.outputs = [value.name for value in main.output]
        for name in self.inputs:
            self.nodes.append(Node(self._names.fresh(f"input {name}"), INPUT, (), (name,), 0))
        self._add_scope(main)
        for name in dict.fromkeys(self.outputs):
            if name not in self.inputs:
                self.nodes.append(Node(self._names.fresh(f"output {name}"), OUTPUT, (name,), (), 0))
        for name in self.defaults:
            del self.constants[name]

        self.by_name = {node.name: node for node in self.nodes}
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self._uses: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        for node in self.nodes:
            for position, name in enumerate(node.inputs):
                self._uses[name].append((node, position))

    def uses(self, value: str) -> Sequence[tuple[Node, int]]:
        """Each node that reads the value, with the position at which it does."""
        return self._uses.get(value, ()) if value else ()

    def consumers(self, value: str) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses(value)))

    def floats(self, values: Iterable[str]) -> list[str]:
        """Those of the values that are FP32 tensors."""
        return [value for value in values if self.types.get(value) == FLOAT]

    def is_weight(self, value: str) -> bool:
        """Whether the model stores the value: a constant, or the default of an input."""
        return value in self.constants or value in self.defaults

    def literals(self) -> list[str]:
        """The FP32 values that the model spells out: its constants, and what ConstantOfShape fills in."""
        return self.floats([*self.constants, *(node.outputs[0] for node in self.nodes if node.op == "ConstantOfShape")])

    def is_loop(self, node: Node) -> bool:
        """Before opset 9 a Scan had another signature, and its values stay as they are."""
        return node.op == "Loop" or (node.op == "Scan" and self.opset >= 9)

    def shape(self, value: str) -> DeclaredShape | None:
        if value not in self._shapes:
            if value in self.constants:
                self._shapes[value] = tuple(self.constants[value].dims)
            else:
                self._shapes[value] = protos.declared_shape(self.declared[value]) if value in self.declared else None
        return self._shapes[value]

    def static_shape(self, value: str) -> tuple[int, ...] | None:
        shape = self.shape(value)
        return cast(tuple[int, ...], shape) if shape is not None and {int}.issuperset(map(type, shape)) else None

    def small_constant(self, value: str) -> Array | None:
        """The values of a small constant, seen through Casts and changes of shape."""
        while value not in self.constants:
            if (node := self.producers.get(value)) is None or node.op not in _KEEP_VALUES or not node.inputs:
                return None
            value = node.inputs[0]
        tensor = self.constants[value]
        if is_on_disk(tensor) or tensor.data_type == TensorProto.STRING or not math.prod(tensor.dims):
            return None
        return numpy_helper.to_array(tensor)

    def scalar(self, value: str) -> float | None:
        values = self.small_constant(value)
        return None if values is None or values.size != 1 else float(np.real(values.reshape(-1)[0]))

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the structure: retrained weights leave it the same."""
        digest = hashlib.sha256()
        for node in self.nodes:
            digest.update(repr((node.name, node.op, node.inputs, node.outputs)).encode())
        for name, tensor in sorted(self.constants.items()):
            digest.update(repr((name, tensor.data_type, list(tensor.dims))).encode())
        return digest.hexdigest()[:16]

    def _add_scope(self, scope: GraphProto) -> int:
        number = len(self.scopes)
        self.scopes.append(scope)
        for value in (*scope.value_info, *scope.output, *scope.input):
            self.declared[value.name] = value.type
            self.types[value.name] = value.type.tensor_type.elem_type
        for value in scope.input:
            self.scope_of[value.name] = number
        for tensor in scope.initializer:
            self._add_constant(tensor.name, tensor, number)
        for proto in scope.node:
            domain, op = proto.domain, proto.op_type
            if domain not in ("", "com.microsoft") or op in (INPUT, OUTPUT, CARRY):
                op = f"{domain}.{op}"
            node = Node(proto.name, op, tuple(proto.input), tuple(proto.output), number, proto)
            for name in filter(None, node.outputs):
                self.scope_of[name], self.writers[name] = number, node.name
            if op == "Constant" and proto.attribute and proto.attribute[0].type == AttributeProto.TENSOR:
                for name in node.outputs:
                    self._add_constant(name, proto.attribute[0].t, number)
            elif nested := protos.bodies(proto):
                self._add_control_flow(node, nested)
            else:
                self.nodes.append(node)
        return number

    def _add_constant(self, name: str, tensor: TensorProto, scope: int) -> None:
        self.constants[name], self.types[name], self.scope_of[name] = tensor, tensor.data_type, scope

    def _add_control_flow(self, node: Node, nested: list[GraphProto]) -> None:
        start = len(self.nodes)
        node.bodies = tuple(self._add_scope(body) for body in nested)
        try:
            carries = list(self._carries(node))
        except (IndexError, ValueError) as error:
            raise ModelError(f"the node '{node.name}' does not match its subgraph. Export it again.") from error
        # Whatever no Carry accounts for belongs to the node itself, and keeps its type.
        read = {slot for carry in carries for slot in carry.slots or ()}
        written = {name for carry in carries for name in carry.outputs}
        slots = [Slot(node.name, position) for position in range(len(node.inputs))]
        slots += [Slot(body, i) for body in node.bodies for i in range(len(self.scopes[body].output))]
        node.slots = tuple(slot for slot in slots if slot not in read)
        made = (*node.outputs, *(value.name for body in nested for value in body.input))
        node.inputs, node.outputs = (self._names_at(node, node.slots), tuple(n for n in made if n not in written))
        entering = [carry for carry in carries if carry.outputs and self.scope_of[carry.outputs[0]] != node.scope]
        self.nodes[start:start] = [node, *entering]
        self.nodes += [carry for carry in carries if carry not in entering]

    def _names_at(self, node: Node, slots: Iterable[Slot]) -> tuple[str, ...]:
        return tuple(
            node.inputs[position] if isinstance(owner, str) else self.scopes[owner].output[position].name
            for owner, position in slots
        )

    def _carries(self, node: Node) -> Iterator[Node]:
        def carry(slots: list[Slot], *outputs: str) -> Node:
            inputs, outputs = self._names_at(node, slots), tuple(filter(None, outputs))
            name = self._names.fresh(f"{node.name} carrying {(outputs or inputs)[0]}")
            return Node(name, CARRY, inputs, outputs, node.scope, node.proto, tuple(slots))

        if node.op == "If":
            for position, name in enumerate(node.outputs):
                yield carry([Slot(body, position) for body in node.bodies], name)
        elif self.is_loop(node):
            (body,) = node.bodies
            inner = [value.name for value in self.scopes[body].input]
            # A Loop's body takes a counter and a condition before its state, and gives a condition.
            first_in, first_out = (2, 1) if node.op == "Loop" else (0, 0)
            states = len(inner) - first_in - node.attribute("num_scan_inputs", 0)
            results = (*node.outputs, *[""] * len(self.scopes[body].output))
            for i in range(states):
                slots = [Slot(node.name, first_in + i), Slot(body, first_out + i)]
                yield carry(slots, inner[first_in + i], results[i])
            for i in range(first_in + states, len(inner)):
                yield carry([Slot(node.name, i)], inner[i])
            for i in range(states, len(self.scopes[body].output) - first_out):
                yield carry([Slot(body, first_out + i)], results[i])
