"""Rules that keep a value in FP32 because of what the model uses it for.

FP16's relative error of 0.05% is harmless in a feature map, but not in an index, an angle, a coordinate, a length or a
running total. Such a value can look ordinary in calibration: position 100 is exact in FP16, and position 3001 is not.
So these rules read the value's role from the operators that consume it, and walk back to pin the nodes that compute it.
That needs no data, and holds for inputs that calibration never saw.

A *decision* is a node that turns floats into a discrete result: a comparison, a rounding, an ArgMax, a TopK or a Cast
to an integer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import BF16
from autocast.graph.dataflow import (
    Along,
    Direction,
    destinations,
    downstream,
    learned_values,
    origins,
    outputs_of,
    reads_values,
    size_setters,
    solve,
    unlabelled,
    upstream,
)
from autocast.graph.graph import WHOLE_TYPES, Graph
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, EXACT, OUTPUT, PASSING, Effect
from autocast.graph.ranges import HEADROOM, Ranges
from autocast.graph.state import accumulators
from autocast.graph.weights import numpy_type
from autocast.plan import Heading
from autocast.rules.facts import Facts, Pin
from autocast.rules.magnitude import growing_values

# Decisions, angles and coordinates

_MAX_ACTIVATION_ANGLE = 256  # radians. Snake's arguments stay below this, and rotary positions grow far beyond it


def exact_values(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes that need exact inputs, and the arithmetic before them, back to the last layer or norm.

    Those nodes are decisions such as ArgMax, Floor or Less, periodic functions, and readers of coordinates such as
    GridSample. A small error there is a different choice, another phase or a shifted pixel.
    """
    graph = facts.graph
    activations = _activation_angles(facts)
    sinks: dict[str, Node] = {}  # each tensor that must be exact, with the first node that needs it
    for node in reversed(graph.nodes):
        if graph.is_decision(node) or (node.effect is Effect.PERIODIC and node.inputs[0] not in activations):
            inputs = graph.fp32_among(node.inputs)
        else:
            inputs = graph.fp32_among(node.inputs_at(node.operator.coordinates))
        sinks |= dict.fromkeys(inputs, node)
        if inputs and not set(inputs).isdisjoint(facts.convertible_operands_of(node)):
            yield _pin_for(graph, node, consumer=node)
    learned = learned_values(graph) if sinks else set()

    def is_cheap_arithmetic(node: Node) -> bool:
        if node in facts.in_masks or node.effect is Effect.NORMALIZE:
            return False
        # Positions times frequencies may be written as a MatMul, but that is not a layer.
        return not node.is_compute_bound or facts.work.depth(node) == 1 or learned.isdisjoint(node.inputs)

    before = upstream(graph, sinks, is_cheap_arithmetic, Along.FLOATS).nodes
    for node, consumer in (before | _outputs_of_the_same_values(graph, before)).items():
        yield _pin_for(graph, node, consumer)


def _activation_angles(facts: Facts) -> set[str]:
    """Return the arguments of Sin, Cos and Tan that are activations, as in Snake's ``x + sin(x)**2``, and not angles.

    Such an argument comes from a layer, was small in calibration, and does not grow with the length of the input.
    """
    periodic = [node.inputs[0] for node in facts.graph.nodes if node.effect is Effect.PERIODIC and node.op != "Mod"]
    measured = facts.ranges.keys() & periodic
    small = {value for value in measured if facts.ranges[value].peak <= _MAX_ACTIVATION_ANGLE}
    if not small:
        return set()
    return (small & facts.computed & learned_values(facts.graph)) - growing_values(facts.graph).keys()


def _outputs_of_the_same_values(graph: Graph, pinned: dict[Node, Node]) -> dict[Node, Node]:
    """Return the Output nodes that show a pinned node's result, and the copies on the way, each with its consumer.

    A model that gives both its scores and their ArgMax must not round the scores, or the two could disagree.
    """
    found: dict[Node, Node] = {}
    for output in graph.nodes:
        producer = graph.real_producer(output.inputs[0]) if output.op == OUTPUT else None
        if producer is not None and producer in pinned:
            copies = upstream(graph, unlabelled(output.inputs), graph.is_copy).nodes
            found |= dict.fromkeys([output, *copies], pinned[producer])
    return found


def _pin_for(graph: Graph, node: Node, consumer: Node) -> Pin:
    if graph.is_decision(consumer):
        return Pin(node, Heading.DECISION, f"it leads to the {consumer.op} '{consumer.name}'")
    if consumer.effect is Effect.PERIODIC:
        return Pin(node, Heading.ANGLE, f"it leads to the {consumer.op} '{consumer.name}'")
    return Pin(node, Heading.COORDINATES, f"it gives positions to the {consumer.op} '{consumer.name}'")


# Lengths

_MAX_WORK_FOR_LENGTHS = 0.25  # the fraction of all multiply-adds that may stay FP32 to keep lengths exact
_COMPRESS_CONDITION = 1


def lengths(facts: Facts) -> Iterator[Pin]:
    """Pin everything that feeds a decision which sets a tensor's length, layers included, if that is cheap.

    A speech model rounds each phoneme's predicted duration. One frame more or less shifts all the audio after it.
    The decisions are taken in the graph's order, and each is protected if the budget still allows.
    """
    graph = facts.graph
    pinned: set[Node] = set()
    too_expensive: set[Node] = set()
    spent = 0.0
    for decision in _length_decisions(graph):
        if decision in too_expensive:
            continue
        inputs = unlabelled(decision.inputs)
        causes = upstream(graph, inputs, lambda node: reads_values(node) and node not in pinned).nodes
        share = facts.work.share(causes)
        if spent + share < _MAX_WORK_FOR_LENGTHS:
            spent += share
            pinned.update(causes)
            for node in causes:
                yield Pin(node, Heading.LENGTH, f"it leads to '{decision.name}', which sets a length")
        else:
            # Any decision that depends on these inputs costs at least as much, so it need not be traced.
            later = downstream(graph, inputs, lambda node: reads_values(node) and node not in too_expensive)
            too_expensive.update(later.nodes)


def _length_decisions(graph: Graph) -> list[Node]:
    """Return the decisions whose result sets a size, or says which elements a filter such as NonZero keeps."""
    decisions = [node for node in graph.nodes if graph.is_decision(node)]
    if not decisions:
        return []
    filters = [node for node in graph.nodes if node.operator.is_filter]
    conditions: list[str] = []
    for node in filters:
        conditions += [node.inputs[_COMPRESS_CONDITION]] if node.op == "Compress" else node.inputs
    logic = upstream(graph, unlabelled(conditions), lambda node: reads_values(node) and not node.is_compute_bound)
    setters = size_setters(graph).union(outputs_of([*filters, *logic.nodes]))
    return [node for node in decisions if not setters.isdisjoint(node.outputs)]


# Running sums


def running_sums(facts: Facts) -> Iterator[Pin]:
    """Pin the totals that are built step by step. In FP16, a total of 2048 no longer changes when 1 is added.

    This also covers the operators whose kernels store exponentials or squares in 16 bits before they sum them, as
    ReduceLogSumExp does in the CUDA provider of ONNX Runtime 1.32.
    """
    for node in facts.constraints:
        if node.effect is Effect.CUMULATE:
            yield Pin(node, Heading.RUNNING_SUM, f"{node.op} rounds each step")
        elif node.operator.has_narrow_intermediates:
            yield Pin(node, Heading.RUNNING_SUM, f"{node.op} would hold its exponentials or squares in 16 bits")
    for name, nodes in accumulators(facts.graph, facts.states):
        for node in nodes:
            yield Pin(node, Heading.RUNNING_SUM, f"'{name}' adds up from step to step")


# Whole numbers in float tensors


def whole_numbers(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes that take large whole numbers to a float output.

    Detectors often give class numbers or indices in one tensor with their boxes. FP16 holds whole numbers exactly only
    up to 2048, and BF16 up to 256. Beyond that, rounding gives a neighbouring class.
    """
    graph, limit = facts.graph, facts.options.precision.exact_integers
    held = whole_number_outputs(graph, facts.ranges)
    large = {value: numbers.source for value, numbers in held.items() if numbers.largest > limit}
    outputs = {node: large[node.inputs[0]] for node in graph.nodes if node.op == OUTPUT and node.inputs[0] in large}
    sinks = {node.inputs[0]: source for node, source in outputs.items()}
    before = upstream(graph, sinks, lambda node: any(value in large for value in node.outputs), Along.DATA)
    for node, source in (outputs | before.nodes).items():
        detail = f"it takes the whole numbers of '{source}' to an output, and they may pass {limit}"
        yield Pin(node, Heading.WHOLE_NUMBER, detail)


class WholeNumbers(NamedTuple):
    """Says that a float tensor holds whole numbers up to ``largest``, perhaps beside other values."""

    largest: float
    source: str  # the name of the node that made them


def whole_number_outputs(graph: Graph, ranges: Ranges) -> dict[str, WholeNumbers]:
    """Return all the float tensors, inner ones too, into which indices, counts or rounded values are copied."""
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
        return dict.fromkeys(filter(graph.is_float, node.outputs), max(held))

    def join(old: WholeNumbers, new: WholeNumbers) -> WholeNumbers:
        return old if new.largest <= old.largest else new._replace(largest=math.inf)  # it grows around a loop

    return solve(graph, Direction.FORWARD, seeds, transfer, join)


def _largest_made_by(graph: Graph, node: Node, ranges: Ranges) -> float:
    """Return the largest whole number that the node itself brings into a float tensor, or 0 if it brings none."""
    if node.effect not in (Effect.CAST, Effect.ROUND, Effect.SELECT) or not graph.is_float(node.outputs[0]):
        return 0
    if node.effect is Effect.ROUND:
        seen = ranges.get(node.outputs[0])
        return math.inf if seen is None else seen.peak * HEADROOM
    if node.effect is Effect.SELECT:
        return _largest_in_table(graph, graph.skip_copies(node.inputs[0]))
    is_from_integers = graph.types.get(node.inputs[0]) in WHOLE_TYPES and graph.scalar(node.inputs[0]) is None
    return _largest_integer(graph, node.inputs[0]) if is_from_integers else 0


def _largest_integer(graph: Graph, value: str) -> float:
    """Return a bound on an integer tensor, from its type and from the tensors that are copied into it."""
    dtype = numpy_type(graph.types[value])
    if dtype.kind not in "iu":  # bool, and the types of 4 bits or fewer
        return 1
    parts = origins(graph, value, lambda node: node.effect in PASSING)
    bounds = [_largest_from(graph, part) for part in parts]
    return min(max(bounds, default=math.inf), np.iinfo(dtype).max)


def _largest_from(graph: Graph, value: str) -> float:
    """Return the bound of a constant, of a Mod's result or of an index along a fixed axis, and otherwise infinity."""
    numbers = graph.small_constant(value)
    if numbers is not None:
        return float(np.abs(numbers).max())
    node = graph.producers.get(value)
    if node is not None and node.op == "Mod":
        return graph.scalar(node.inputs[1]) or math.inf
    if node is not None and node.op in ("ArgMax", "ArgMin", "TopK"):
        shape = graph.shape(node.inputs[0])
        length = shape[node.attribute("axis", -1 if node.op == "TopK" else 0)] if shape else None
        if isinstance(length, int):
            return length - 1
    return math.inf


def _largest_in_table(graph: Graph, value: str) -> float:
    """Return the largest entry of a float constant that lists only whole numbers, if BF16 could round it, or else 0."""
    if not graph.is_float(value) or value not in graph.constants:
        return 0
    largest = 0.0
    for chunk in graph.weights.chunks(graph.constants[value]):
        if not (chunk == np.rint(chunk)).all() or not np.isfinite(chunk).all():
            return 0
        largest = max(largest, float(chunk.max(initial=0)))
    return largest if largest > BF16.exact_integers else 0


# What verification asks about decisions


def tolerance_of_decisions(
    graph: Graph, decisions: Sequence[Node], tolerance_of: Callable[[str], float], default: float
) -> dict[Node, float]:
    """Return, for each decision, the tightest tolerance among the outputs that depend on it."""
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
    """Whether the decision only rounds numbers on their way out of the model, as a Cast to 16-bit audio samples does.

    A result that is off by one is then a small error, and not a different choice.
    """

    def stores(node: Node) -> bool:
        keeps_numbers = node.effect in EXACT | {Effect.CAST, Effect.ROUND}
        return keeps_numbers and graph.types.get(node.outputs[0]) != TensorProto.BOOL

    return stores(decision) and all(node.op == OUTPUT for node in destinations(graph, decision.outputs[0], stores))
