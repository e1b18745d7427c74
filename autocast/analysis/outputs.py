"""What reaches a model's outputs: whole numbers, and the results of decisions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.analysis.numerics.magnitude import HEADROOM
from autocast.analysis.numerics.ranges import Ranges
from autocast.base.precision import BF16, FLOAT_TYPES
from autocast.ir.dataflow import Along, Direction, destinations, origins, solve, unlabelled, upstream
from autocast.ir.graph import WHOLE_TYPES, Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, EXACT, OUTPUT, PASSING, Effect
from autocast.ir.weights import numpy_type


class WholeNumbers(NamedTuple):
    """A float tensor holds whole numbers up to ``largest``, perhaps beside other values."""

    largest: float
    source: str


def whole_numbers(graph: Graph, ranges: Ranges) -> dict[str, WholeNumbers]:
    """The float tensors into which indices, counts or rounded values are copied."""
    seeds = {}
    for node in graph.nodes:
        largest = _largest_made_by(graph, node, ranges)
        if largest > 1:
            seeds[node.outputs[0]] = WholeNumbers(largest, node.name)

    def transfer(node: Node, found: Mapping[str, WholeNumbers]) -> dict[str, WholeNumbers]:
        held = [found[value] for value in node.data_inputs if value in found]
        if not held:
            return {}
        if node.effect in ADDING or node.effect is Effect.MULTIPLY:  # such as a label plus 1
            others = [graph.scalar(value) for value in node.inputs if value not in found]
            if not all(number is not None and number.is_integer() for number in others):
                return {}
            terms = [each.largest for each in held] + [abs(number or 0) for number in others]
            held = [held[0]._replace(largest=sum(terms) if node.effect in ADDING else math.prod(terms))]
        elif node.effect not in PASSING and node.effect is not Effect.SCATTER:
            return {}
        outputs = [value for value in node.outputs if graph.types.get(value) in FLOAT_TYPES]
        return dict.fromkeys(outputs, max(held))

    def join(old: WholeNumbers, new: WholeNumbers) -> WholeNumbers:
        return old if new.largest <= old.largest else new._replace(largest=math.inf)  # it grows around a loop

    return solve(graph, Direction.FORWARD, seeds, transfer, join)


def large_whole_numbers_leaving(graph: Graph, ranges: Ranges, exact_up_to: float) -> dict[Node, str]:
    """The nodes that take whole numbers above ``exact_up_to`` to an output, each with the numbers' source."""
    found = {value: held for value, held in whole_numbers(graph, ranges).items() if held.largest > exact_up_to}
    outputs = {
        node: found[node.inputs[0]].source for node in graph.nodes if node.op == OUTPUT and node.inputs[0] in found
    }
    sinks = {node.inputs[0]: source for node, source in outputs.items()}
    return (
        outputs | upstream(graph, sinks, lambda node: any(value in found for value in node.outputs), Along.DATA).nodes
    )


def _largest_made_by(graph: Graph, node: Node, ranges: Ranges) -> float:
    """The largest whole number that the node itself brings into a float tensor; 0 if it brings none."""
    if (
        node.effect not in (Effect.CAST, Effect.ROUND, Effect.SELECT)
        or graph.types.get(node.outputs[0]) not in FLOAT_TYPES
    ):
        return 0
    if node.effect is Effect.ROUND:
        seen = ranges.get(node.outputs[0])
        return math.inf if seen is None else seen.peak * HEADROOM
    if node.effect is Effect.SELECT:
        return _largest_in_table(graph, graph.skip_copies(node.inputs[0]))
    is_from_integers = graph.types.get(node.inputs[0]) in WHOLE_TYPES and graph.scalar(node.inputs[0]) is None
    return _largest_integer(graph, node.inputs[0]) if is_from_integers else 0


def _largest_integer(graph: Graph, value: str) -> float:
    """A bound from the type, or from the axis that an ArgMax or the divisor that a Mod counts up to."""
    dtype = numpy_type(graph.types[value])
    if dtype.kind not in "iu":  # bool, and the types of 4 bits or fewer
        return 1
    parts = origins(graph, value, lambda node: node.effect in PASSING)
    bounds = [_largest_from(graph, graph.producers.get(part), part) for part in parts]
    return min(max(bounds, default=math.inf), np.iinfo(dtype).max)


def _largest_from(graph: Graph, node: Node | None, value: str) -> float:
    numbers = graph.small_constant(value)
    if numbers is not None:
        return float(np.abs(numbers).max())
    if node is not None and node.op == "Mod":
        return graph.scalar(node.inputs[1]) or math.inf
    if node is not None and node.op in ("ArgMax", "ArgMin", "TopK"):
        shape = graph.shape(node.inputs[0])
        length = shape[node.attribute("axis", -1 if node.op == "TopK" else 0)] if shape else None
        if isinstance(length, int):
            return length - 1
    return math.inf


def _largest_in_table(graph: Graph, value: str) -> float:
    """For a float constant that lists whole numbers, such as class numbers, the largest; else 0."""
    if graph.types.get(value) not in FLOAT_TYPES or value not in graph.constants:
        return 0
    largest = 0.0
    for chunk in graph.weights.chunks(graph.constants[value]):
        if not (chunk == np.rint(chunk)).all() or not np.isfinite(chunk).all():
            return 0
        largest = max(largest, float(chunk.max(initial=0)))
    return largest if largest > BF16.exact_integers else 0


def tolerance_of_decisions(
    graph: Graph, decisions: Sequence[Node], tolerance_of: Callable[[str], float], default: float
) -> dict[Node, float]:
    """For each decision, the tightest tolerance of the outputs that follow from it."""
    by_output = {name: tolerance_of(name) for name in graph.outputs}
    found = dict.fromkeys(decisions, default)
    if not decisions or set(by_output.values()) == {default}:
        return found
    for tolerance in sorted(set(by_output.values()), reverse=True):
        outputs = [name for name, own in by_output.items() if own == tolerance]
        causes = upstream(graph, unlabelled(outputs), lambda node: True).nodes
        found |= {node: tolerance for node in decisions if node in causes}
    return found


def only_stores_an_output(graph: Graph, decision: Node) -> bool:
    """Whether the decision rounds numbers that then only leave the model, as 16-bit audio does. It chooses nothing."""

    def stores(node: Node) -> bool:
        return (
            node.effect in EXACT | {Effect.CAST, Effect.ROUND} and graph.types.get(node.outputs[0]) != TensorProto.BOOL
        )

    return stores(decision) and all(node.op == OUTPUT for node in destinations(graph, decision.outputs[0], stores))
