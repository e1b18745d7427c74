"""Rules that keep a node in FP32 where a later operator would magnify its rounding error.

FP16 keeps about three significant digits. That is enough while errors stay small relative to the signal. Two things
break that assumption:

- **A singularity.** A division, a logarithm or a root is steep near zero. In ``log(1 - p + 1e-8)``, FP16 rounds a p of
  0.9999 to 1 and the guard to 0, which gives -inf.
- **Cancellation.** Subtracting two nearly equal numbers leaves only their rounding errors. A price near 10,000 moves in
  steps of 8 in FP16, so a daily change of 1 is lost.

Calibration data rarely holds the input that shows either: the row of zeros, the calm series, the near duplicate. So
each rule finds the sensitive operator from the graph's structure, and pins it with the cheap arithmetic that feeds it.
One rule also uses the ``Response`` of a tensor, which calibration measures on more uniform inputs.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import BF16
from autocast.graph.dataflow import (
    Along,
    Direction,
    downstream,
    float_inputs_of,
    origins,
    outputs_of,
    reads_values,
    solve,
    unlabelled,
    upstream,
)
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import (
    ADDING,
    BIAS,
    COMPUTE_BOUND,
    COPYING,
    DIVISOR,
    INPUT,
    NUMERATOR,
    OUTPUT,
    PASSING,
    QUANTIZING,
    SCALING,
    TOTALLING,
    Effect,
)
from autocast.graph.ranges import Ranges, Response
from autocast.plan import Heading
from autocast.rules.facts import Facts, Pin
from autocast.rules.magnitude import growing_values, unnormalized_matmuls

# Singularities

_ENDING_A_PATH = QUANTIZING | {Effect.NORMALIZE, Effect.INTERFACE, Effect.SHAPE}
_CHANGING_SCALE = (Effect.EXP, Effect.SATURATE, Effect.SOFTMAX)  # a tiny input gives an ordinary output


class _Path(NamedTuple):
    """Says that a node feeds a consumer which is sensitive to its rounding."""

    consumer: Node
    keeps_scale: bool  # whether a tiny result of the node is still tiny when it reaches the consumer


def near_singularities(facts: Facts) -> Iterator[Pin]:
    """Pin each division, logarithm and root of a value that depends on the data, with the arithmetic that feeds it."""
    graph = facts.graph
    operands = {node: value for node in graph.nodes for value in graph.fp32_among(_singular_operand(graph, node))}
    if not operands:
        return
    from_data = downstream(graph, unlabelled(graph.inputs), reads_values).values
    singular = {node: node for node, value in operands.items() if value in from_data}
    consumers = singular | _products_with_inverses(graph, singular)
    for node, (consumer, _) in _paths_to(facts, consumers).items():
        heading = Heading.VARIANCE if graph.power(consumer) in (0.5, -0.5) else Heading.GUARD
        detail = f"it feeds the {consumer.op} '{consumer.name}', which needs every digit of a small value"
        yield Pin(node, heading, detail)

    # A square root only undoes a square. The others magnify a small operand without limit.
    steep = {operands[node]: node for node in singular if (graph.power(node) or 0) < 0.5}
    yield from _front_ends(facts, steep)
    if facts.options.precision != BF16:  # which underflows no sooner than FP32
        yield from _fading_sums(facts, steep, consumers)


def _singular_operand(graph: Graph, node: Node) -> list[str]:
    """Return a list of the input at which the node has a singularity, or an empty list."""
    if node.effect is Effect.DIVIDE:
        return [node.inputs[DIVISOR]]
    return [node.inputs[0]] if node.effect is Effect.LOG or (graph.power(node) or 1) < 1 else []


def _products_with_inverses(graph: Graph, singular: Iterable[Node]) -> dict[Node, Node]:
    """Return the Muls and MatMuls that complete a division written as ``a * (1 / b)``, each with its inverse.

    The inverse alone may overflow where the quotient does not, so it must not be rounded before the product.
    """

    def inverts(node: Node) -> bool:
        is_quotient = node.effect is Effect.DIVIDE and graph.is_foldable(node.inputs[NUMERATOR])
        return is_quotient or (graph.power(node) or 1) < 0

    def transforms_the_inverse(node: Node) -> bool:
        varying = [value for value in graph.fp32_among(node.inputs) if not graph.is_foldable(value)]
        return len(varying) == 1 and node.effect not in _ENDING_A_PATH | COMPUTE_BOUND | ADDING

    inverses = downstream(graph, outputs_of(filter(inverts, singular)), transforms_the_inverse, Along.FLOATS)
    users = {node: inverse for value, inverse in inverses.values.items() for node in graph.consumers(value)}
    matmuls = set(unnormalized_matmuls(graph))
    return {node: inverse for node, inverse in users.items() if node.effect is Effect.MULTIPLY or node in matmuls}


def _paths_to(facts: Facts, consumers: Mapping[Node, Node]) -> dict[Node, _Path]:
    """Return the keys of ``consumers`` and the nodes that feed them, back to the last layer, norm or residual stream.

    A MatMul of two activations is included as long as a tiny result of it would still be tiny at the consumer.
    """
    graph = facts.graph
    matmuls = set(unnormalized_matmuls(graph))
    found = {node: _Path(consumer, keeps_scale=True) for node, consumer in consumers.items()}
    for node in reversed(graph.nodes if found else ()):
        if node in found or node in facts.in_masks or node.effect in _ENDING_A_PATH:
            continue
        readers = [reader for value in graph.fp32_among(node.outputs) for reader in graph.consumers(value)]
        paths = [found[reader] for reader in readers if reader in found]
        if not paths:
            continue
        path = max(paths, key=lambda path: path.keeps_scale)
        others = [each for each in readers if each not in found and each.effect is not Effect.SHAPE]
        if (node in matmuls and path.keeps_scale) or not _belongs_to_a_layer(graph, node, others):
            found[node] = _Path(path.consumer, path.keeps_scale and node.effect not in _CHANGING_SCALE)
    return found


def _belongs_to_a_layer(graph: Graph, node: Node, other_readers: list[Node]) -> bool:
    """Whether the node is compute-bound, feeds a compute-bound node too, adds a bias, or adds to a residual stream."""
    if node.is_compute_bound or any(reader.is_compute_bound for reader in other_readers):
        return True
    if node.effect is not Effect.ADD or any(graph.scalar(value) is not None for value in node.inputs):
        return False
    producers = [graph.producers[value] for value in node.inputs if not graph.is_foldable(value)]
    is_bias = len(producers) == 1 and producers[0].is_compute_bound
    return is_bias or any(reader.op != OUTPUT for reader in other_readers)


# Singularities behind a MatMul or Conv

_AVERAGING = (
    PASSING | TOTALLING | COMPUTE_BOUND | {Effect.ADD, Effect.MULTIPLY, Effect.BOUND, Effect.EXTREME, Effect.REDUCE}
)
_ENDING_A_LAYER = frozenset({*_CHANGING_SCALE, Effect.ACTIVATE, Effect.BOUND, Effect.NORMALIZE, Effect.LOG})
_SUBTRACTING_A_MAXIMUM = COPYING | {Effect.SUBTRACT, Effect.BOUND}
_MIN_TAPS = 32  # chosen: shorter filters separate no bands, and the kernels of image models are shorter
_MAX_LEAKAGE = 1e-3  # a filter's median power over its peak. Random weights give 0.1, and Fourier bases under 1e-4
_SAMPLED_FILTERS = 64  # chosen: enough for a majority


def _front_ends(facts: Facts, steep: Mapping[str, Node]) -> Iterator[Pin]:
    """Pin each front end, such as a log-mel spectrum, from the model's input on and whatever it costs.

    A front end squares the results of a Fourier transform, and takes that energy to one of the ``steep`` operands. The
    rounding of strong bands leaks into the empty ones, such as those above 4 kHz in a telephone call, and a logarithm
    makes that noise as large as the signal. Energy that a filter bank takes to a Log counts too, whatever its source.
    Nothing behind a layer's activation is a front end, since its input is rounded already.
    """
    graph = facts.graph
    activations = [node for node in graph.nodes if node.effect in _ENDING_A_LAYER]
    activations = [node for node in activations if not facts.computed.isdisjoint(node.inputs)]
    in_network = downstream(graph, outputs_of(activations), reads_values).nodes
    squares = [node for node in graph.nodes if _gives_energy(graph, node) and node not in in_network]

    def carries_energy(node: Node) -> bool:
        if node.is_compute_bound:
            return all(_is_never_negative(facts, value) for value in node.inputs if graph.is_foldable(value))
        return node.effect in _AVERAGING | SCALING | {Effect.POWER}

    energy = downstream(graph, outputs_of(squares), carries_energy, Along.DATA)
    for operand, consumer in steep.items():
        if operand not in energy.values:
            continue
        before = upstream(graph, unlabelled([operand]), reads_values).nodes
        products = [node for node in before if node.is_compute_bound or node.op in ("STFT", "DFT")]
        layers = [node for node in products if node not in energy.nodes]
        if any(node in in_network for node in layers):
            continue
        is_filter_bank = consumer.effect is Effect.LOG and len(products) > len(layers)
        if is_filter_bank or (layers and _separates_bands(graph, max(layers, key=lambda node: node.index))):
            detail = f"it is part of a front end, whose faintest bands the {consumer.op} '{consumer.name}' magnifies"
            yield from (Pin(node, Heading.TOO_SMALL, detail) for node in before)


def _gives_energy(graph: Graph, node: Node) -> bool:
    """Whether the node takes the squares or the magnitudes of a signal."""
    is_energy = graph.power(node) == 2 or node.op in ("ReduceSumSquare", "ReduceL2", "Abs")
    return is_energy and graph.is_float(node.inputs[0]) and not graph.is_foldable(node.inputs[0])


def _is_never_negative(facts: Facts, value: str) -> bool:
    """Whether the tensor holds no negative number. Of an activation that was not measured, that is assumed."""
    return facts.ranges[value].min >= 0 if value in facts.ranges else not facts.graph.is_foldable(value)


def _separates_bands(graph: Graph, product: Node) -> bool:
    """Whether most of the node's filters pass a narrow band, as a Fourier basis does and a learned layer does not."""
    if not product.is_compute_bound:
        return True
    constants = [value for value in product.inputs[:BIAS] if graph.is_foldable(value)]
    for name in (name for value in constants for name in origins(graph, value, lambda node: node.effect in COPYING)):
        weights = graph.constant_values(name)
        if weights is None or weights.ndim < 2 or not weights.size:
            continue
        for axis in np.flatnonzero(np.array(weights.shape) >= _MIN_TAPS):
            filters = np.moveaxis(weights, axis, -1).reshape(-1, weights.shape[axis])
            power = np.abs(np.fft.rfft(filters[:: 1 + len(filters) // _SAMPLED_FILTERS].astype(np.float64))) ** 2
            if np.mean(np.median(power, axis=1) < _MAX_LEAKAGE * power.max(axis=1)) > 0.5:
                return True
    return False


def _fading_sums(facts: Facts, steep: Mapping[str, Node], consumers: Mapping[Node, Node]) -> Iterator[Pin]:
    """Pin the way from energies or positive weights to a ``steep`` operand that sums them, even through a MatMul.

    In ``x / sqrt(Conv(x * x))`` the squares underflow when x fades, and in ``(w @ v) / sum(w)`` with ``w = exp(-d)``
    all weights do when every d is large. FP32 still has the quotient, where FP16 gives infinity or NaN. So the
    numerator's way from the same weights is pinned too. ``consumers`` holds the nodes that divide.
    """
    graph = facts.graph

    def is_source(node: Node) -> bool:
        if node.effect is Effect.EXP:  # with the maximum subtracted, one weight is always 1
            terms = origins(graph, node.inputs[0], lambda each: each.effect in _SUBTRACTING_A_MAXIMUM)
            return not any(graph.producers[term].op == "ReduceMax" for term in terms if term in graph.producers)
        return node.op in ("Sigmoid", "Softplus", "Softmax") or _gives_energy(graph, node)

    def transfer(node: Node, fading: Mapping[str, None]) -> dict[str, None]:
        if fading.keys().isdisjoint(node.data_inputs):
            return {}
        others = [value for value in graph.fp32_among(node.data_inputs) if value not in fading]
        if node.is_compute_bound:  # a weighted mean does not fade, and nor does a layer with a bias or with signs
            are_weights = all(graph.is_foldable(value) and _is_never_negative(facts, value) for value in others)
            takes_mean = any(graph.producers[value].op == "Softmax" for value in node.inputs if value in fading)
            fades = are_weights and not takes_mean and not node.input(BIAS)
        elif node.effect is Effect.MULTIPLY:
            fades = all(_is_never_negative(facts, value) for value in others)
        elif node.effect in (Effect.ADD, Effect.BOUND):  # a guard that the format holds ends the danger
            guards = [graph.scalar(value) for value in (others[:1] if node.op == "Clip" else others)]
            fades = all(guard is not None and abs(guard) < facts.options.precision.smallest_normal for guard in guards)
        else:
            is_scaled = node.effect is Effect.DIVIDE and node.inputs[DIVISOR] not in fading
            fades = node.effect in _AVERAGING or is_scaled or (graph.power(node) or 0) > 0
        return unlabelled(graph.fp32_among(node.outputs)) if fades else {}

    sources = outputs_of(node for node in graph.nodes if node not in facts.in_masks and is_source(node))
    fading = solve(graph, Direction.FORWARD, unlabelled(sources), transfer)

    def is_summed(node: Node) -> bool:
        return any(value in fading for value in node.outputs)

    def is_weighted(node: Node) -> bool:
        return node.effect in _AVERAGING - _ENDING_A_LAYER and node not in consumers

    for operand, consumer in steep.items():
        if operand not in fading:
            continue
        summed = upstream(graph, unlabelled([operand]), is_summed, Along.DATA).nodes
        weighted = downstream(graph, outputs_of(summed), is_weighted, Along.DATA).nodes
        quotients = [node for node, inverse in consumers.items() if inverse is consumer]
        numerator = upstream(graph, float_inputs_of(graph, quotients), weighted.__contains__, Along.DATA).nodes
        detail = f"its values may all underflow before the {consumer.op} '{consumer.name}'"
        yield from (Pin(node, Heading.TOO_SMALL, detail) for node in summed | numerator)


# Cancellation

_LARGE_FACTOR = 16  # a change in magnitude that counts as large. It is chosen: four of FP16's eleven bits
_MAX_DEVIATIONS = 32  # with a mean of more standard deviations than this, FP16's rounding exceeds 1% of a deviation
_BATCH_NORM_VARIANCE = 4  # the position of that input


def cancellations(facts: Facts) -> Iterator[Pin]:
    """Pin a sum that shrinks far more than its terms when the inputs become similar, and the arithmetic before it.

    The distance ``|a|^2 + |b|^2 - 2ab`` is the usual case. For near duplicates, it is a small difference of large
    terms.
    """
    graph = facts.graph
    sums = {}
    for node in facts.constraints:
        terms = [value for value in graph.fp32_among(node.inputs) if not graph.is_foldable(value)]
        if node.effect in ADDING and len(terms) > 1:
            least = min(_response(facts, value).to_alike for value in terms)
            if _response(facts, node.outputs[0]).to_alike * _LARGE_FACTOR < min(least, 1):
                sums[node] = node
    for node, (total, _) in _paths_to(facts, sums).items():
        yield Pin(node, Heading.VARIANCE, f"it feeds '{total.name}', whose terms cancel on similar inputs")


def _response(facts: Facts, value: str) -> Response:
    seen = facts.ranges.get(value)
    return (seen and seen.response) or Response()


def standardizations(facts: Facts) -> Iterator[Pin]:
    """Pin the Sub in ``(x - mean) / deviation``, and the copies of x before it, if the constant mean is far the larger.

    A year with a mean of 2010 and a deviation of 3 moves in steps of a third of a deviation in FP16.
    """
    graph = facts.graph
    for division in graph.nodes:
        subtraction = graph.real_producer(division.inputs[NUMERATOR]) if division.effect is Effect.DIVIDE else None
        if subtraction is None or subtraction.effect is not Effect.SUBTRACT:
            continue
        mean = graph.small_constant(subtraction.inputs[1])
        deviation = graph.small_constant(division.inputs[DIVISOR])
        if mean is None or deviation is None or len({mean.size, deviation.size} - {1}) > 1:
            continue
        if (np.abs(mean).reshape(-1) > _MAX_DEVIATIONS * np.abs(deviation).reshape(-1)).any():
            inputs = unlabelled(subtraction.inputs)
            copies = upstream(graph, inputs, lambda node: node.effect in PASSING or node.op == INPUT, Along.FLOATS)
            detail = (
                f"'{subtraction.name}' subtracts a mean over {_MAX_DEVIATIONS} times the standard deviation, "
                f"so {facts.options.precision.label} would lose the signal"
            )
            yield from (Pin(node, Heading.VARIANCE, detail) for node in (*copies.nodes, subtraction))


def batch_norms(facts: Facts) -> Iterator[Pin]:
    """Pin a BatchNormalization that divides by a variance and an epsilon which both underflow the format.

    The rule for underflow misses this, because it looks at a whole tensor and just one channel may be that small.
    """
    for node in facts.constraints:
        name = node.input(_BATCH_NORM_VARIANCE)
        if node.op == "BatchNormalization" and name in facts.ranges_with_masks:
            least = facts.ranges_with_masks[name].min
            if least + node.attribute("epsilon", 1e-5) < facts.options.precision.smallest_normal / 16:
                yield Pin(node, Heading.VARIANCE, f"'{name}' holds {least:.2g}, and its epsilon is tiny too")


def positions(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes that take positions, a length or a long sum to a difference, a divisor or a Softmax.

    FP16 rounds whole numbers beyond 2048, which ruins the distance ``i - j`` between neighbours and a position bias in
    a Softmax. A length beyond 65,504 overflows, and a division by it gives zero.
    """
    graph = facts.graph
    growing = growing_values(graph)

    def needs_every_digit(node: Node) -> bool:
        if node.effect is Effect.DIVIDE:
            return node.inputs[DIVISOR] in growing
        if node.effect is Effect.SUBTRACT:
            return all(value in growing for value in node.inputs)
        return (node.effect is Effect.SOFTMAX or node.operator.power == -1) and node.inputs[0] in growing

    consumers = {node: node for node in graph.nodes if needs_every_digit(node)}
    sinks = float_inputs_of(graph, consumers)
    before = upstream(graph, sinks, lambda node: any(value in growing for value in node.outputs), Along.FLOATS)
    for node, consumer in (consumers | before.nodes).items():
        detail = f"it takes a position, a length or a running total to the {consumer.op} '{consumer.name}'"
        yield Pin(node, Heading.POSITION, detail)


# Cancellation of an input's offset

_ONE_SIDED = 0.1  # an input may have an offset if it reaches at most this fraction of its peak on the other side of 0
_KEEPING_AN_OFFSET = PASSING | ADDING | {Effect.AVERAGE, Effect.EXTREME, Effect.BOUND, Effect.POWER}
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.UINT32, TensorProto.INT64, TensorProto.UINT64)
_CENTRING_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization")


def input_offsets(facts: Facts) -> Iterator[Pin]:
    """Pin the nodes between an input with an offset and the point where the model removes that offset.

    Prices, timestamps and box corners lie on one side of zero, and a model gets its signal from their differences. In
    use, a series may be flatter or a box further from the origin than any in calibration. If the model adds the offset
    back to make an output, the path to that output is pinned as well.
    """
    graph = facts.graph
    sources = _inputs_with_offsets(facts)

    def keeps_offset(node: Node) -> bool:
        if node.effect in SCALING:
            return any(map(graph.is_foldable, node.inputs)) or graph.power(node) is not None
        return node.effect in _KEEPING_AN_OFFSET

    # The first walk finds the candidates. The second stops at them, because what they give has no offset any more.
    carried = downstream(graph, sources, keeps_offset, Along.DATA)
    removers = [node for node in graph.nodes if _removes_offset(graph, node, carried.values)]
    candidates = {node: carried.values[node.inputs[0]] for node in removers}
    if not candidates:
        return
    carried = downstream(graph, sources, lambda node: keeps_offset(node) and node not in candidates, Along.DATA)
    removing = {node: name for node, name in candidates.items() if _removes_offset(graph, node, carried.values)}
    outputs = {node: carried.values.get(node.inputs[0], "") for node in graph.nodes if node.op == OUTPUT}
    ends = removing | {node: name for node, name in outputs.items() if name in removing.values()}

    def carries_offset(node: Node) -> bool:
        return node in carried.nodes or any(value in sources for value in node.outputs)

    sinks = {value: name for node, name in ends.items() for value in node.inputs if value in carried.values}
    before = upstream(graph, sinks, carries_offset, Along.DATA).nodes
    # A ratio of two such values is close to 1, and that offset is removed by the next node.
    ratios = {node: name for node, name in removing.items() if node.effect is Effect.DIVIDE}
    after = {later: name for node, name in ratios.items() for later in _relative_changes(graph, node)}
    for node, name in (ends | after | before).items():
        detail = f"it carries the offset of '{name}', which the model subtracts to get its signal"
        yield Pin(node, Heading.VARIANCE, detail)


def _inputs_with_offsets(facts: Facts) -> dict[str, str]:
    """Return the float tensors at which an offset enters the model, each with the name of its input.

    Those are float inputs, and the Casts of integer inputs such as timestamps. Masks are neither.
    """
    graph, ranges = facts.graph, facts.ranges

    def copies_integers(node: Node) -> bool:
        return node.effect in COPYING and not graph.fp32_among(node.inputs)

    floats = [
        name for name in graph.fp32_among(graph.inputs) if _is_one_sided(ranges, name) and not facts.is_mask(name)
    ]
    integers = {name: name for name in graph.inputs if graph.types.get(name) in _WIDE_INTEGERS}
    copies = downstream(graph, integers, copies_integers, Along.DATA).values
    casts = [value for value in graph.fp32_among(copies) if _is_one_sided(ranges, value) and ranges[value].peak > 1]
    return {name: name for name in floats} | {value: copies[value] for value in casts}


def _is_one_sided(ranges: Ranges, name: str) -> bool:
    seen = ranges.get(name)
    return seen is not None and min(-seen.min, seen.max) <= _ONE_SIDED * seen.peak and seen.min < seen.max


def _removes_offset(graph: Graph, node: Node, with_offset: Container[str]) -> bool:
    """Whether the node subtracts two tensors with offsets, takes their relative change, or centres one in a norm."""
    if node.effect is Effect.SUBTRACT or (node.effect is Effect.DIVIDE and _relative_changes(graph, node)):
        return all(value in with_offset for value in node.inputs)
    return node.op in _CENTRING_NORMS and node.inputs[0] in with_offset


def _relative_changes(graph: Graph, ratio: Node) -> list[Node]:
    """Return the consumers of a Div that compute something like ``ratio - 1`` or ``log(ratio)``."""
    consumers = graph.real_consumers(ratio.outputs[0])
    shifts = [node for node in consumers if node.effect in ADDING and any(map(graph.is_foldable, node.inputs))]
    return shifts + [node for node in consumers if node.effect is Effect.LOG]
