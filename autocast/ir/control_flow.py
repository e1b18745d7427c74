"""Describes an If, Loop or Scan as Carry nodes: one for each value that crosses into or out of its subgraphs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx import GraphProto

from autocast.ir.node import Node, Slot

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
