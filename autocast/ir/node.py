"""A node of the flat graph."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import NodeProto, helper

from autocast.ir import protos
from autocast.ir.operators import CARRY, INPUT, OUTPUT, QUANTIZING, STAND_IN, Effect, Operator, operator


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
