"""A node of the flat graph, and how an If, Loop or Scan is split into such nodes.

The tensors on both sides of a subgraph's border must have one type. Each such group becomes a ``Carry`` node, which
reads all that flows in and writes all that comes out. For ``y = Loop(n, go, x)``, whose body turns ``s`` into ``next``:

    s, y = Carry(x, next)

The Carry then gets a precision like any other node, and dataflow analyses follow values around the loop through it. A
Carry's inputs are scattered over the protos, so each has a ``Slot`` that tells the editor where to rewire it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import GraphProto, NodeProto, helper

from autocast.graph import protos
from autocast.graph.operators import (
    CARRY,
    COMPOSITE,
    COMPUTE_BOUND,
    INPUT,
    OUTPUT,
    QUANTIZING,
    Effect,
    Operator,
    operator,
)


class Slot(NamedTuple):
    """Where the proto reads a value: an input of the named node, or an output of the numbered scope."""

    owner: str | int
    position: int


@dataclass(eq=False, slots=True)
class Node:
    """An ONNX node, or an Input, Output or Carry. Nodes are compared and hashed by identity."""

    name: str
    op: str  # the operator type, with its domain unless that is ONNX's or ONNX Runtime's
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    scope: int
    proto: NodeProto | None = None  # for a Carry, that of its If, Loop or Scan
    slots: tuple[Slot, ...] | None = None  # where each input is read, if not simply in `proto`
    bodies: tuple[int, ...] = ()  # the scopes of its subgraphs
    index: int = 0  # its place in the graph's order
    operator: Operator = field(init=False)
    effect: Effect = field(init=False)

    def __post_init__(self) -> None:
        self.operator = operator(self.op, "" if self.proto is None else self.proto.domain)
        self.effect = self.operator.effect

    @property
    def is_boundary(self) -> bool:
        return self.op in (INPUT, OUTPUT, CARRY)

    @property
    def is_compute_bound(self) -> bool:
        """Whether the node's cost is its multiply-adds, as that of a MatMul, a Conv or an Attention is."""
        return self.effect in COMPUTE_BOUND

    @property
    def is_composite(self) -> bool:
        """Whether the node is a composite operator, which is decomposed after conversion (see ``passes/norms.py``)."""
        return self.proto is not None and self.proto.domain == COMPOSITE

    @property
    def has_custom_bodies(self) -> bool:
        """Whether the node has subgraphs and is not one of ONNX's own, as BeamSearch is not."""
        return bool(self.bodies and self.proto and self.proto.domain)

    @property
    def is_tensorrt_quantizer(self) -> bool:
        """Whether this is one of TensorRT's own Q/DQ operators.

        These have no schema. TensorRT takes any float type for them, if all float operands have the same one.
        """
        return self.effect in QUANTIZING and self.op.startswith("trt.")

    @property
    def operands(self) -> tuple[str, ...]:
        return self.inputs + self.outputs

    @property
    def data_inputs(self) -> list[str]:
        """The inputs whose values reach the output. Indices and shapes are not among them."""
        if self.operator.data is None:
            return [value for value in self.inputs if value]
        return self.inputs_at(self.operator.data)

    def input(self, position: int) -> str:
        """Return the name of an input, which is empty if that optional input is not given."""
        return self.inputs[position] if position < len(self.inputs) else ""

    def inputs_at(self, positions: tuple[int, ...]) -> list[str]:
        return [self.inputs[position] for position in positions if self.input(position)]

    def attribute(self, name: str, default: Any = None) -> Any:
        return default if self.proto is None else protos.attribute(self.proto, name, default)

    @property
    def attributes(self) -> dict[str, Any]:
        assert self.proto is not None
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}

    def is_among(self, names: Container[str]) -> bool:
        """Whether ``names`` holds the node's name or, for a Carry, the name of its If, Loop or Scan."""
        if self.name in names:
            return True
        return self.op == CARRY and self.proto is not None and self.proto.name in names

    def slot(self, position: int) -> Slot:
        return Slot(self.name, position) if self.slots is None else self.slots[position]


class Use(NamedTuple):
    """One input position at which a node reads a value."""

    consumer: Node
    position: int


# Control flow

_FIRST_OPSET_WITH_PLAIN_SCAN = 9


def is_loop(node: Node, opset: int) -> bool:
    """Whether the node is a Loop or a Scan. Opset 8's Scan has another signature, so its values keep their types."""
    return node.op == "Loop" or (node.op == "Scan" and opset >= _FIRST_OPSET_WITH_PLAIN_SCAN)


def split_off_carries(node: Node, scopes: Sequence[GraphProto], opset: int, names: protos.Names) -> list[Node]:
    """Return the Carries of a node with subgraphs, and leave the node only its other operands, such as a condition."""
    reads = {Slot(node.name, position): value for position, value in enumerate(node.inputs)}
    writes = list(node.outputs)
    for body in node.bodies:
        reads |= {Slot(body, position): value.name for position, value in enumerate(scopes[body].output)}
        writes += [value.name for value in scopes[body].input]

    carries = []

    def add_carry(slots: list[Slot], results: list[str]) -> None:
        inputs = tuple(reads.pop(slot) for slot in slots)
        outputs = tuple(filter(None, results))  # the model may omit a result
        name = names.fresh(f"{node.name} carrying {(outputs or inputs)[0]}")
        carries.append(Node(name, CARRY, inputs, outputs, node.scope, node.proto, tuple(slots)))

    if node.op == "If":
        for position, result in enumerate(node.outputs):
            add_carry([Slot(branch, position) for branch in node.bodies], [result])
    elif is_loop(node, opset):
        (body,) = node.bodies
        # Before its states, a Loop's body takes a counter and a condition, and gives a condition.
        first_input = 2 if node.op == "Loop" else 0
        first_output = 1 if node.op == "Loop" else 0
        body_inputs = [value.name for value in scopes[body].input]
        output_count = len(scopes[body].output)
        state_count = len(body_inputs) - first_input - node.attribute("num_scan_inputs", 0)
        results = [*node.outputs, *[""] * output_count]
        for state in range(state_count):
            initial = Slot(node.name, first_input + state)
            updated = Slot(body, first_output + state)
            add_carry([initial, updated], [body_inputs[first_input + state], results[state]])
        for scanned in range(first_input + state_count, len(body_inputs)):
            add_carry([Slot(node.name, scanned)], [body_inputs[scanned]])
        for stacked in range(state_count, output_count - first_output):
            add_carry([Slot(body, first_output + stacked)], [results[stacked]])

    carried = {value for carry in carries for value in carry.outputs}
    node.slots = tuple(reads)
    node.inputs = tuple(reads.values())
    node.outputs = tuple(value for value in writes if value not in carried)
    return carries
