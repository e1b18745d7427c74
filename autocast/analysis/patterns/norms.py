"""Spelled-out norms: ``(x - mean(x)) / sqrt(mean(square(...)) + epsilon) * gain + bias``.

The centring, the gain and the bias may be missing. ONNX Runtime fuses a norm even across Casts, so the recogniser looks
through them too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from autocast.analysis.cost.work import reduced_axes
from autocast.ir.dataflow import destinations, once_per_graph, origins
from autocast.ir.graph import Graph
from autocast.ir.node import Node, Use
from autocast.ir.operators import NUMERATOR, Effect


@dataclass(frozen=True)
class Norm:
    inputs: list[str]  # what its first nodes read: all are x, but for Casts
    axis: int  # the first of the trailing axes that it covers, from the end
    epsilon: float
    is_centred: bool
    core: list[Node]  # up to the node that divides, which is the last
    gain: Use | None
    bias: Use | None

    @property
    def parameters(self) -> list[str]:
        return [use.consumer.inputs[use.position] for use in (self.gain, self.bias) if use is not None]

    @property
    def nodes(self) -> list[Node]:
        return self.core + [use.consumer for use in (self.gain, self.bias) if use is not None]

    @property
    def is_fused_by_onnx_runtime(self) -> bool:
        """Whether it is spelled as that optimiser expects."""
        ops = {node.op for node in self.core}
        divides = self.core[-1].op == "Div" or (not self.is_centred and "Div" in ops)
        return {"Pow", "Sqrt"} <= ops and divides and self.gain is not None


@once_per_graph
def spelled_out_norms(graph: Graph) -> Iterator[Norm]:
    for node in graph.nodes:
        if node.effect is Effect.POWER and graph.power(node) in (0.5, -0.5):
            norm = _norm_around(graph, node)
            if norm is not None:
                yield norm


def before_casts(graph: Graph, value: str) -> str:
    """The value of which this one is a copy, in the same float type or in another."""
    return origins(graph, value, partial(_keeps_floats, graph))[0] if value else value


def _norm_around(graph: Graph, root: Node) -> Norm | None:
    guard = _producer(graph, root.inputs[0], "Add")
    if guard is None:
        return None
    operand, epsilon = sorted(guard.inputs, key=graph.is_foldable)
    variance = _producer(graph, operand, "ReduceMean")
    number = graph.single_number(epsilon)
    if variance is None or number is None:
        return None
    axis = _first_trailing_axis(graph, variance)
    square = graph.producers.get(before_casts(graph, variance.inputs[0]))
    dividing = _division_by(graph, root)
    if axis is None or square is None or graph.power(square) != 2 or dividing is None:
        return None

    squared, numerator = square.inputs[0], dividing.numerator
    centring = _centring(graph, squared, numerator, axis)
    if not centring and before_casts(graph, squared) != before_casts(graph, numerator):
        return None
    inputs = [node.inputs[0] for node in centring] or [squared, numerator]
    core = [*centring, square, variance, guard, root, *dividing.nodes]
    gain = _parameter(graph, core[-1], "Mul", inputs[0], axis)
    bias = _parameter(graph, gain.consumer, "Add", inputs[0], axis) if gain and centring else None
    return Norm(inputs, axis, number, bool(centring), core, gain, bias)


class _Division(NamedTuple):
    nodes: list[Node]
    numerator: str


def _division_by(graph: Graph, root: Node) -> _Division | None:
    """The nodes that divide by the root: a Div, or a Mul after whatever inverts it."""
    nodes = []
    is_inverted = graph.power(root) == -0.5
    use = _only_use(graph, root)
    if use is not None and not is_inverted and _inverts(graph, use):
        nodes.append(use.consumer)
        is_inverted = True
        use = _only_use(graph, use.consumer)
    if use is None or use.consumer.op != ("Mul" if is_inverted else "Div") or not (is_inverted or use.position):
        return None
    return _Division([*nodes, use.consumer], use.consumer.inputs[1 - use.position])


def _inverts(graph: Graph, use: Use) -> bool:
    node = use.consumer
    return graph.power(node) == -1 or (node.op == "Div" and graph.single_number(node.inputs[NUMERATOR]) == 1)


def _centring(graph: Graph, squared: str, numerator: str, axis: int) -> list[Node]:
    """The mean and its subtractions, if both values are ``x - mean(x)``. Exporters may subtract twice."""
    subtractions = dict.fromkeys(_producer(graph, value, "Sub") for value in (squared, numerator))
    found = [node for node in subtractions if node is not None]
    means = {_producer(graph, node.inputs[1], "ReduceMean") for node in found}
    mean = means.pop() if len(means) == 1 and None not in subtractions else None
    if mean is None or _first_trailing_axis(graph, mean) != axis:
        return []
    sources = {before_casts(graph, node.inputs[0]) for node in (mean, *found)}
    return [mean, *found] if len(sources) == 1 else []


def _first_trailing_axis(graph: Graph, mean: Node) -> int | None:
    """From the end; ``None`` unless the mean keeps its axes, and they are the last ones."""
    rank = len(graph.shape(mean.inputs[0]) or ())
    axes = sorted(axis if axis < 0 else axis - rank for axis in reduced_axes(graph, mean) or ())
    return axes[0] if axes and mean.attribute("keepdims", 1) and axes == list(range(-len(axes), 0)) else None


def _parameter(graph: Graph, node: Node, op: str, x: str, axis: int) -> Use | None:
    """Where the node's only consumer, if it has this operator, reads a tensor with the shape of the norm's axes."""
    use = _only_use(graph, node)
    if use is None or use.consumer.op != op:
        return None
    shape = graph.static_shape(use.consumer.inputs[1 - use.position]) or ()
    has_axes = len(shape) >= -axis and min(shape[axis:]) > 1 and math.prod(shape[:axis]) == 1
    keeps_rank = len(shape) <= len(graph.shape(x) or shape[axis:])
    return Use(use.consumer, 1 - use.position) if has_axes and keeps_rank else None


def _only_use(graph: Graph, node: Node) -> Use | None:
    value = node.outputs[0]
    consumers = destinations(graph, value, partial(_keeps_floats, graph))
    if len(consumers) != 1:
        return None
    positions = [place for place, name in enumerate(consumers[0].inputs) if before_casts(graph, name) == value]
    return Use(consumers[0], positions[0]) if len(positions) == 1 else None


def _keeps_floats(graph: Graph, node: Node) -> bool:
    is_copy = node.effect is Effect.CAST or node.op == "Identity"
    return is_copy and graph.is_float(node.inputs[0]) and graph.is_float(node.outputs[0])


def _producer(graph: Graph, value: str, op: str) -> Node | None:
    node = graph.producers.get(before_casts(graph, value))
    return node if node is not None and node.op == op else None
