"""Rules about digits that calibration never missed: does a value cancel, or does it reach a pole?"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from onnx import TensorProto

from autocast.calibration.calibrate import SMALLER
from autocast.graph.dataflow import Along, downstream, float_inputs_of, outputs_of, reads_values, unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import (
    ADDING,
    COPYING,
    DIVISOR,
    HEAVY,
    NUMERATOR,
    OUTPUT,
    PASSING,
    QUANTIZING,
    SCALING,
    Effect,
)
from autocast.graph.ranges import Ranges, Response
from autocast.plan import Heading
from autocast.rules import magnitude, roles
from autocast.rules.facts import Facts, Pin, pin, pin_all
from autocast.rules.magnitude import bare_products

# Levels: inputs that sit on a large offset, which the model itself takes away.
#
# A series may be flatter than any that calibration saw, and boxes may lie further from the origin. The signal is then
# in digits that 16 bits do not have.

_ONE_SIDED = 0.1  # an input has a level if it reaches at most this share of its peak on the other side of zero
_KEEPING_A_LEVEL = PASSING | ADDING | {Effect.AVERAGE, Effect.EXTREME, Effect.BOUND, Effect.POWER}
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.UINT32, TensorProto.INT64, TensorProto.UINT64)
_CENTRING_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization")


def cancelled_levels(graph: Graph, ranges: Ranges, ignored: Container[str]) -> dict[Node, str]:
    """The nodes that carry an input's level to where it cancels, or back into an output, each with that input."""
    inputs = {name: name for name in graph.floats(graph.inputs) if name not in ignored and _has_level(ranges, name)}
    inputs |= _counters(graph, ranges)

    def keeps_level(node: Node) -> bool:
        if node.effect in SCALING:
            return any(map(graph.is_foldable, node.inputs)) or graph.power(node) is not None
        return node.effect in _KEEPING_A_LEVEL

    carried = downstream(graph, inputs, keeps_level, Along.DATA)
    cancelling = {node: carried.values[node.inputs[0]] for node in graph.nodes if _cancels(graph, node, carried.values)}
    if not cancelling:
        return {}
    # What remains after a subtraction has no level.
    carried = downstream(graph, inputs, lambda node: keeps_level(node) and node not in cancelling, Along.DATA)
    cancelling = {node: name for node, name in cancelling.items() if _cancels(graph, node, carried.values)}
    outputs = {node: carried.values.get(node.inputs[0], "") for node in graph.nodes if node.op == OUTPUT}
    ends = cancelling | {node: name for node, name in outputs.items() if name in cancelling.values()}

    sinks = {value: name for node, name in ends.items() for value in node.inputs if value in carried.values}
    before = upstream(graph, sinks, lambda node: node in carried.nodes or _is_source(node, inputs), Along.DATA)
    # A ratio of two such values has a level of 1, which the next node takes away.
    ratios = {node: name for node, name in cancelling.items() if node.effect is Effect.DIVIDE}
    after = {later: name for node, name in ratios.items() for later in _taking_a_level(graph, node)}
    return ends | after | before.nodes


def _counters(graph: Graph, ranges: Ranges) -> dict[str, str]:
    """The floats that are cast from an integer input such as timestamps, each with that input. A mask is none."""
    integers = {name: name for name in graph.inputs if graph.types.get(name) in _WIDE_INTEGERS}
    copies = downstream(
        graph, integers, lambda node: node.effect in COPYING and not graph.floats(node.inputs), Along.DATA
    )
    casts = graph.floats(copies.values)
    return {value: copies.values[value] for value in casts if _has_level(ranges, value) and ranges[value].peak > 1}


def _has_level(ranges: Ranges, name: str) -> bool:
    seen = ranges.get(name)
    return seen is not None and min(-seen.min, seen.max) <= _ONE_SIDED * seen.peak and seen.min < seen.max


def _is_source(node: Node, sources: Container[str]) -> bool:
    return any(value in sources for value in node.outputs)


def _cancels(graph: Graph, node: Node, levelled: Container[str]) -> bool:
    if node.effect is Effect.SUBTRACT or (node.effect is Effect.DIVIDE and _taking_a_level(graph, node)):
        return all(value in levelled for value in node.inputs)
    return node.op in _CENTRING_NORMS and node.inputs[0] in levelled


def _taking_a_level(graph: Graph, ratio: Node) -> list[Node]:
    """The consumers that make a relative change of a ratio: they subtract a constant, or take its logarithm."""
    consumers = graph.real_consumers(ratio.outputs[0])
    shifts = [node for node in consumers if node.effect in ADDING and any(map(graph.is_foldable, node.inputs))]
    return shifts + [node for node in consumers if node.effect is Effect.LOG]


# Poles: divisions, logarithms and roots of what the data decides. Near one, every digit of the operand counts.

_NEVER_PASSED = QUANTIZING | {Effect.NORMALIZE, Effect.INTERFACE, Effect.SHAPE}
_FORGETTING_SCALE = (Effect.EXP, Effect.SATURATE, Effect.SOFTMAX)


class Path(NamedTuple):
    """A node's place on the way to a consumer that needs its digits."""

    consumer: Node
    keeps_scale: bool  # whether a tiny result here is still tiny there


def operand_at_a_pole(graph: Graph, node: Node) -> str | None:
    if node.effect is Effect.DIVIDE:
        return node.inputs[DIVISOR]
    return node.inputs[0] if node.effect is Effect.LOG or (graph.power(node) or 1) < 1 else None


def poles(graph: Graph) -> list[Node]:
    found = [node for node in graph.nodes if graph.floats([operand_at_a_pole(graph, node) or ""])]
    of_the_data = downstream(graph, unlabelled(graph.inputs), reads_values).values if found else {}
    return [node for node in found if operand_at_a_pole(graph, node) in of_the_data]


def completing_divisions(graph: Graph, found: Iterable[Node]) -> dict[Node, Node]:
    """The nodes from each inverse among the poles to the product that uses it, each with that inverse."""
    products = set(bare_products(graph))

    def is_alone(node: Node) -> bool:
        varying = [value for value in graph.floats(node.inputs) if not graph.is_foldable(value)]
        return len(varying) == 1 and node.effect not in _NEVER_PASSED | HEAVY | ADDING

    inverses = downstream(graph, outputs_of(node for node in found if _inverts(graph, node)), is_alone, Along.FLOATS)
    users = {node: inverse for value, inverse in inverses.values.items() for node in graph.consumers(value)}
    return {node: inverse for node, inverse in users.items() if node.effect is Effect.MULTIPLY or node in products}


def paths_to(graph: Graph, consumers: dict[Node, Node], stops: Container[Node]) -> dict[Node, Path]:
    """The consumers, and the arithmetic that serves them, back to the last weights, norm or residual stream."""
    products = set(bare_products(graph)) if consumers else set()
    found = {node: Path(label, keeps_scale=True) for node, label in consumers.items()}
    for node in reversed(graph.nodes if found else ()):
        if node in found or node in stops or node.effect in _NEVER_PASSED:
            continue
        readers = [reader for value in graph.floats(node.outputs) for reader in graph.consumers(value)]
        paths = [found[reader] for reader in readers if reader in found]
        if not paths:
            continue
        path = max(paths, key=lambda path: path.keeps_scale)
        others = [each for each in readers if each not in found and each.effect is not Effect.SHAPE]
        if (node in products and path.keeps_scale) or _is_light_step(graph, node, others):
            found[node] = Path(path.consumer, path.keeps_scale and node.effect not in _FORGETTING_SCALE)
    return found


def _inverts(graph: Graph, node: Node) -> bool:
    is_quotient = node.effect is Effect.DIVIDE and graph.is_foldable(node.inputs[NUMERATOR])
    return is_quotient or (graph.power(node) or 1) < 0


def _is_light_step(graph: Graph, node: Node, other_readers: list[Node]) -> bool:
    """Whether the node is light, and no part of a layer: neither a bias, nor a stream that goes on elsewhere."""
    if node.effect in HEAVY or any(reader.effect in HEAVY for reader in other_readers):
        return False
    if node.effect is not Effect.ADD or any(graph.scalar(value) is not None for value in node.inputs):
        return True
    producers = [graph.producers[value] for value in node.inputs if not graph.is_foldable(value)]
    is_bias = len(producers) == 1 and producers[0].effect in HEAVY
    return not is_bias and all(reader.op == OUTPUT for reader in other_readers)


# Rules about digits that calibration never missed: does a value cancel, or does it reach a pole?

_MOST_DEVIATIONS = 32  # for a mean beyond this, rounding a value costs a hundredth of a deviation
_MOST_CANCELLATION = 16  # chosen: four of FP16's eleven bits
_MOST_TIME_FOR_A_FRONT_END = 0.05
_BATCH_NORM_VARIANCE = 4


def near_poles(facts: Facts) -> Iterator[Pin]:
    """A division, a logarithm or a root is FP32, with the light arithmetic that serves it."""
    graph = facts.graph
    found = poles(graph)
    paths = paths_to(graph, {node: node for node in found} | completing_divisions(graph, found), facts.in_masks)
    for node, (pole, _) in paths.items():
        heading = Heading.VARIANCE if graph.power(pole) in (0.5, -0.5) else Heading.GUARD
        yield pin(node, heading, f"it serves the {pole.op} '{pole.name}', which needs every digit of a small value")
    logged = [node for node, path in paths.items() if path.keeps_scale and path.consumer.effect is Effect.LOG]
    for product in dict.fromkeys(filter(None, map(graph.producers.get, float_inputs_of(graph, logged)))):
        if product.effect in HEAVY and product not in paths:
            yield from _front_end(facts, product)


def cancellations(facts: Facts) -> Iterator[Pin]:
    """Where a sum falls far below its terms on inputs that are alike, its digits are those that the terms lose."""
    graph = facts.graph
    sums = {}
    for node in facts.constraints:
        terms = [value for value in graph.floats(node.inputs) if not graph.is_foldable(value)]
        if node.effect in ADDING and len(terms) > 1:
            least = min(_response(facts, value).to_alike for value in terms)
            if _response(facts, node.outputs[0]).to_alike * _MOST_CANCELLATION < min(least, 1):
                sums[node] = node
    for node, (total, _) in paths_to(graph, sums, facts.in_masks).items():
        yield pin(node, Heading.VARIANCE, f"it serves '{total.name}', whose terms cancel on inputs that are alike")


def positions(facts: Facts) -> Iterator[Pin]:
    """Positions lose their last digits beyond 2048, which matters in a difference or a Softmax; lengths overflow."""
    for node, consumer in magnitude.positions_needing_digits(facts.graph).items():
        detail = f"it takes a position, a length or a running total to the {consumer.op} '{consumer.name}'"
        yield pin(node, Heading.POSITION, detail)


def flat_inputs(facts: Facts) -> Iterator[Pin]:
    """Where the model subtracts an input's own level, what remains may be far smaller than any that was seen."""
    in_masks = {mask.source for mask in facts.masks}
    for node, name in cancelled_levels(facts.graph, facts.ranges, in_masks).items():
        detail = f"it carries the level of '{name}', which the model subtracts to get its signal"
        yield pin(node, Heading.VARIANCE, detail)


def standardizations(facts: Facts) -> Iterator[Pin]:
    """Subtracting a fixed mean leaves few digits, if the mean is far larger than the deviation."""
    for subtraction, feeding in roles.distant_standardizations(facts.graph, _MOST_DEVIATIONS):
        detail = (
            f"'{subtraction.name}' subtracts a mean over {_MOST_DEVIATIONS} times the standard deviation, "
            f"so {facts.options.precision.label} would lose the signal"
        )
        yield from pin_all([*feeding, subtraction], Heading.VARIANCE, detail)


def batch_norms(facts: Facts) -> Iterator[Pin]:
    """A stored variance that is tiny, with a tiny epsilon, keeps too few digits to divide by."""
    for node in facts.constraints:
        name = node.input(_BATCH_NORM_VARIANCE)
        if node.op == "BatchNormalization" and name in facts.ranges_with_masks:
            least = facts.ranges_with_masks[name].min
            if least + node.attribute("epsilon", 1e-5) < facts.options.precision.smallest_normal / 16:
                yield pin(node, Heading.VARIANCE, f"'{name}' holds {least:.2g}, and its epsilon is tiny too")


def _front_end(facts: Facts, product: Node) -> Iterator[Pin]:
    """A logarithm shows the faintest part of an energy that fades with the input. All before it is FP32, if cheap."""
    graph = facts.graph
    before = upstream(graph, float_inputs_of(graph, [product]), reads_values)
    fades = _response(facts, product.outputs[0]).to_smaller < SMALLER * _MOST_CANCELLATION
    has_squares = any(_response(facts, value).to_smaller < SMALLER / _MOST_CANCELLATION for value in before.values)
    nodes = [product, *before.nodes]
    if fades and has_squares and sum(map(facts.costs.of_node, nodes)) <= _MOST_TIME_FOR_A_FRONT_END:
        detail = f"on quieter inputs the energy in '{product.name}' fades, and its logarithm is taken"
        yield from pin_all(nodes, Heading.TOO_SMALL, detail)


def _response(facts: Facts, value: str) -> Response:
    seen = facts.ranges.get(value)
    return (seen and seen.response) or Response()
