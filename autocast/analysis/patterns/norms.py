"""Spelled-out norms: ``(x - mean(x)) / sqrt(...) * gain + bias``, where all but the division may be missing.

ONNX Runtime fuses such a norm even across Casts, so the recogniser looks through them too.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from autocast.ir.dataflow import destinations, once_per_graph, origins
from autocast.ir.graph import Graph
from autocast.ir.node import Node, Use
from autocast.ir.operators import DIVISOR, NUMERATOR, Effect


class Norm(NamedTuple):
    """The nodes on either side of a norm's variance."""

    division: Node
    centring: list[Node]  # the mean, then its subtractions
    parameters: list[Use]  # where the gain is read, and the bias

    @property
    def border(self) -> list[Node]:
        return self.centring + [use.consumer for use in self.parameters]

    @property
    def is_layer_norm(self) -> bool:
        return bool(self.centring and self.parameters)


@once_per_graph
def spelled_out_norms(graph: Graph) -> Iterator[Norm]:
    for division in graph.nodes:
        if division.effect is Effect.DIVIDE and _producer(graph, division.inputs[DIVISOR], "Sqrt"):
            gains = _parameters(graph, division, Effect.MULTIPLY)
            biases = [bias for gain in gains for bias in _parameters(graph, gain.consumer, Effect.ADD)]
            yield Norm(division, _centring(graph, division), gains + biases)


def before_casts(graph: Graph, value: str) -> str:
    """The value of which this one is a copy, in the same float type or in another."""
    return origins(graph, value, partial(_keeps_floats, graph))[0]


def _keeps_floats(graph: Graph, node: Node) -> bool:
    is_copy = node.effect is Effect.CAST or node.op == "Identity"
    return is_copy and graph.is_float(node.inputs[0]) and graph.is_float(node.outputs[0])


def _producer(graph: Graph, value: str, op: str) -> Node | None:
    node = graph.producers.get(before_casts(graph, value))
    return node if node is not None and node.op == op else None


def _centring(graph: Graph, division: Node) -> list[Node]:
    subtraction = _producer(graph, division.inputs[NUMERATOR], "Sub")
    mean = None if subtraction is None else _producer(graph, subtraction.inputs[1], "ReduceMean")
    if mean is None:
        return []
    consumers = destinations(graph, mean.outputs[0], partial(_keeps_floats, graph))
    return [mean, *(node for node in consumers if node.effect is Effect.SUBTRACT)]


def _parameters(graph: Graph, node: Node, effect: Effect) -> list[Use]:
    """The constants and vectors that meet the node's result in an operator with this effect."""
    found = []
    for consumer in destinations(graph, node.outputs[0], partial(_keeps_floats, graph)):
        for position, operand in enumerate(consumer.inputs):
            is_parameter = graph.is_foldable(operand) or len(graph.shape(operand) or ()) == 1
            if consumer.effect is effect and is_parameter and before_casts(graph, operand) != node.outputs[0]:
                found.append(Use(consumer, position))
    return found
