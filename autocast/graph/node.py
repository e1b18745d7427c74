"""A node of the flat graph."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import GraphProto, NodeProto, helper

from autocast.graph import protos
from autocast.graph.operators import CARRY, INPUT, OUTPUT, QUANTIZING, STAND_IN, Effect, Operator, operator

# A node of the flat graph.


class Slot(NamedTuple):
    """Where the proto reads a value: an input of the named node, or an output of the numbered scope."""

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
    def is_stand_in(self) -> bool:
        return self.proto is not None and self.proto.domain == STAND_IN

    @property
    def is_tensorrt_quantizer(self) -> bool:
        """These have no schema. TensorRT takes any one float type for all their float operands."""
        return self.effect in QUANTIZING and self.op.startswith("trt.")

    @property
    def operands(self) -> tuple[str, ...]:
        return self.inputs + self.outputs

    @property
    def data_inputs(self) -> list[str]:
        """The inputs whose values reach the output, as indices and shapes do not."""
        if self.operator.data is None:
            return [value for value in self.inputs if value]
        return self.inputs_at(self.operator.data)

    def input(self, position: int) -> str:
        """The name of an optional input, which is empty if it is not given."""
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
        """Whether the node is named. A Carry also goes by the name of its If, Loop or Scan."""
        if self.name in names:
            return True
        return self.op == CARRY and self.proto is not None and self.proto.name in names

    def slot(self, position: int) -> Slot:
        return Slot(self.name, position) if self.slots is None else self.slots[position]


class Use(NamedTuple):
    """One reading of a value."""

    consumer: Node
    position: int


# Describes an If, Loop or Scan as Carry nodes: one for each value that crosses into or out of its subgraphs.

_FIRST_OPSET_WITH_PLAIN_SCAN = 9


class Crossing(NamedTuple):
    """One value that crosses a subgraph's border."""

    sources: list[Slot]  # all that flows in: the first value and each iteration's, or both branches'
    outputs: list[str]  # all that comes of it; a result that the model omits has an empty name


def is_loop(node: Node, opset: int) -> bool:
    """Whether the node is a Loop or a Scan. An older Scan has another signature, and its values keep their types."""
    return node.op == "Loop" or (node.op == "Scan" and opset >= _FIRST_OPSET_WITH_PLAIN_SCAN)


def crossings(node: Node, scopes: Sequence[GraphProto], opset: int) -> Iterator[Crossing]:
    if node.op == "If":
        for position, result in enumerate(node.outputs):
            yield Crossing([Slot(branch, position) for branch in node.bodies], [result])
    elif is_loop(node, opset):
        (body,) = node.bodies
        yield from _loop_crossings(node, body, scopes[body])


def _loop_crossings(node: Node, scope: int, body: GraphProto) -> Iterator[Crossing]:
    # Before its states, a Loop's body takes a counter and a condition, and gives a condition.
    first_input = 2 if node.op == "Loop" else 0
    first_output = 1 if node.op == "Loop" else 0
    body_inputs = [value.name for value in body.input]
    state_count = len(body_inputs) - first_input - node.attribute("num_scan_inputs", 0)
    results = [*node.outputs, *[""] * len(body.output)]

    for state in range(state_count):
        initial = Slot(node.name, first_input + state)
        updated = Slot(scope, first_output + state)
        yield Crossing([initial, updated], [body_inputs[first_input + state], results[state]])
    for scanned in range(first_input + state_count, len(body_inputs)):
        yield Crossing([Slot(node.name, scanned)], [body_inputs[scanned]])
    for stacked in range(state_count, len(body.output) - first_output):
        yield Crossing([Slot(scope, first_output + stacked)], [results[stacked]])


def names_at(slots: Sequence[Slot], node: Node, scopes: Sequence[GraphProto]) -> tuple[str, ...]:
    """The values that are read at slots of this node and of its subgraphs."""
    names = []
    for owner, position in slots:
        if isinstance(owner, str):
            names.append(node.inputs[position])
        else:
            names.append(scopes[owner].output[position].name)
    return tuple(names)


def keep_uncarried_operands(node: Node, carries: Sequence[Node], scopes: Sequence[GraphProto]) -> None:
    """Leave to an If, Loop or Scan only the operands that no Carry accounts for, such as its condition."""
    carried_slots = {slot for carry in carries for slot in carry.slots or ()}
    carried_outputs = {name for carry in carries for name in carry.outputs}

    slots = [Slot(node.name, position) for position in range(len(node.inputs))]
    outputs = list(node.outputs)
    for body in node.bodies:
        slots += [Slot(body, position) for position in range(len(scopes[body].output))]
        outputs += [value.name for value in scopes[body].input]

    node.slots = tuple(slot for slot in slots if slot not in carried_slots)
    node.inputs = names_at(node.slots, node, scopes)
    node.outputs = tuple(name for name in outputs if name not in carried_outputs)
