"""Follows magnitudes through the graph for inputs that are larger, smaller or longer than calibration's.

Every activation is allowed some headroom. But a product of two activations grows with both, and a sum over a
free axis with that axis, so these can overflow long before anything else does.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property, reduce
from typing import NamedTuple

from autocast.analysis.cost.work import Work
from autocast.analysis.dependence import learned_values
from autocast.analysis.numerics.lengths import LARGE_IMAGE, LONG_SEQUENCE, most_positions, sums_a_free_axis
from autocast.analysis.numerics.magnitude import HEADROOM
from autocast.analysis.numerics.ranges import Ranges
from autocast.analysis.patterns.attention import around_softmaxes
from autocast.ir.dataflow import (
    Direction,
    destinations,
    float_inputs_of,
    solve,
    unlabelled,
    upstream,
)
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, BIAS, DIVISOR, HEAVY, NUMERATOR, PASSING, TOTALLING, Effect

_MOST_FACTORS = 3  # of a product, that are taken to be large at once
_AFTER_A_NORM = 2  # a norm fixes the size of a row, but not how that is spread over its elements
_LINEAR = PASSING | ADDING | TOTALLING | {Effect.BOUND, Effect.SIGN, Effect.EXTREME, Effect.ACTIVATE}
_IN_A_CACHE = PASSING | ADDING | {Effect.MULTIPLY}


class Growth(NamedTuple):
    """How many times larger than in calibration a value may be, and the node that makes it more than the headroom."""

    with_size: float  # of the inputs' values
    with_length: float = 1.0  # below 1 for the inverse of a long sum
    cause: str = ""

    @property
    def factor(self) -> float:
        """Inputs are not taken to be both as large and as long as can be."""
        return max(self.with_size, self.with_length)


_FIXED = Growth(1.0)
_USUAL = Growth(HEADROOM)


def growth_factors(graph: Graph, ranges: Ranges, work: Work, totals: Iterable[str]) -> dict[str, Growth]:
    """The growth of each value for which that is more than the headroom. It ends at a product with weights.

    ``totals`` are the states to which each step adds.
    """
    tracer = _Tracer(graph, ranges, work)
    seeds = {state: Growth(HEADROOM, LONG_SEQUENCE, state) for state in totals if tracer.may_grow(state)}
    found = solve(graph, Direction.FORWARD, seeds, tracer.transfer, starts=graph.nodes)
    caused = {value: growth for value, growth in found.items() if growth.cause}
    return {value: growth for value, growth in caused.items() if growth.factor > HEADROOM or growth.with_length < 1}


def differences_of_long_sums(graph: Graph, grown: Mapping[str, Growth]) -> dict[Node, Node]:
    """The nodes that take two values which grow with a length to their difference, each with that subtraction."""
    long = {value for value, growth in grown.items() if growth.with_length > HEADROOM}
    subtractions = [node for node in graph.nodes if node.effect is Effect.SUBTRACT and long.issuperset(node.inputs)]
    before = upstream(graph, float_inputs_of(graph, subtractions), lambda node: not long.isdisjoint(node.outputs))
    return {node: node for node in subtractions} | before.nodes


def reaching_weights(graph: Graph, grown: Mapping[str, Growth]) -> set[Node]:
    """The nodes through which grown values go on into a product with weights, which must take them in 16 bits."""
    products = [node for node in graph.nodes if node.effect in HEAVY and any(map(graph.is_foldable, node.inputs))]
    operands = [value for node in products for value in node.inputs if value in grown]
    before = upstream(graph, unlabelled(operands), lambda node: any(value in grown for value in node.outputs))
    return {*products, *before.nodes}


class _Tracer:
    def __init__(self, graph: Graph, ranges: Ranges, work: Work) -> None:
        self._graph = graph
        self._ranges = ranges
        self._work = work
        self._most_positions = most_positions(graph)
        # Attention's scores end in a Softmax, and its weights add up to 1, so neither product grows.
        self._scores, self._weights = around_softmaxes(graph)

    def transfer(self, node: Node, known: Mapping[str, Growth]) -> dict[str, Growth]:
        outputs = self._graph.floats(node.outputs)
        if not outputs or self._graph.is_foldable(outputs[0]):
            return {}
        return {value: self._growth(node, value, known) for value in outputs}

    def may_grow(self, total: str) -> bool:
        """Whether a total may grow: not in a loop of fixed length, nor as attention's cache, which only fills."""
        graph = self._graph
        loops = [owner for owner in graph.owners_of(graph.scope_of[total]) if graph.is_loop(owner)]
        if loops and all(loop.op == "Loop" and graph.is_foldable(loop.input(0)) for loop in loops):
            return False
        consumers = destinations(graph, total, lambda node: node.effect in _IN_A_CACHE)
        return not any(node.effect in HEAVY and self._is_attention(node) for node in consumers)

    def _is_attention(self, product: Node) -> bool:
        """Whether it applies attention's weights, or gives its scores from the features of a head."""
        if any(value in self._weights for value in product.inputs[:2]):
            return True
        if product.outputs[0] not in self._scores or not self._learned.issuperset(product.inputs):
            return False  # a matrix of ones only sums
        sides = (self._graph.shape(product.outputs[0]) or (None,))[-2:]
        is_between_channels = all(isinstance(side, int) for side in sides) and self._has_free_depth(product)
        return not is_between_channels

    def _has_free_depth(self, product: Node) -> bool:
        """Whether only calibration knows how many terms it sums."""
        return Work(self._graph, {}).depth(product) is None

    @cached_property
    def _learned(self) -> set[str]:
        return learned_values(self._graph)

    def _growth(self, node: Node, output: str, known: Mapping[str, Growth]) -> Growth:
        operands = {value: known.get(value, _FIXED) for value in self._graph.floats(node.data_inputs)}
        first, second = (known.get(node.input(position), _FIXED) for position in (0, 1))
        if node.effect is Effect.NORMALIZE:
            return Growth(_AFTER_A_NORM)
        if node.effect in (Effect.SATURATE, Effect.SOFTMAX, Effect.PERIODIC):
            return self._within(output, 1.0, _USUAL)
        if node.effect is Effect.MULTIPLY:
            return _product(node, first, second)
        if node.effect in (Effect.DIVIDE, Effect.POWER) and (inverted := self._inverted(node, known)).with_length > 1:
            return Growth(HEADROOM, 1 / inverted.with_length, inverted.cause)
        if node.op == "ReduceProd":
            return reduce(lambda so_far, _: _product(node, so_far, first), range(self._factors(node)), _FIXED)
        if node.effect is Effect.DIVIDE:
            return first if self._graph.is_foldable(node.inputs[DIVISOR]) else self._quotient(node, first)
        if node.effect in HEAVY:
            return self._of_heavy(node, [known.get(value, _FIXED) for value in node.inputs])
        if node.effect in _LINEAR and operands:
            return self._of_linear(node, output, operands)
        return _USUAL

    def _inverted(self, node: Node, known: Mapping[str, Growth]) -> Growth:
        """The growth of the value whose inverse the node gives, if it gives one."""
        if self._graph.power(node) == -1:
            return known.get(node.inputs[0], _FIXED)
        is_inverse = node.effect is Effect.DIVIDE and self._graph.is_foldable(node.inputs[NUMERATOR])
        return known.get(node.inputs[DIVISOR], _FIXED) if is_inverse else _FIXED

    def _factors(self, product: Node) -> int:
        return int(min(self._work.depth(product) or _MOST_FACTORS, _MOST_FACTORS))

    def _quotient(self, node: Node, numerator: Growth) -> Growth:
        """A varying divisor normalises, unless it is only a number such as the root of a size."""
        is_number = self._work.elements(node.inputs[DIVISOR]) == 1 < self._work.elements(node.inputs[NUMERATOR])
        return Growth(min(numerator.with_size, HEADROOM if is_number else _AFTER_A_NORM))

    def _of_heavy(self, node: Node, operands: list[Growth]) -> Growth:
        has_weights = any(map(self._graph.is_foldable, node.inputs))
        if node.op not in ("MatMul", "Gemm", "Einsum") or has_weights or self._is_attention(node):
            return Growth(min(max(*(operand.with_size for operand in operands[:2]), _AFTER_A_NORM), HEADROOM))
        factors = operands if node.op == "Einsum" else operands[:BIAS]
        product = reduce(lambda first, second: _product(node, first, second), factors)
        if len(factors) < len(operands) and operands[BIAS].with_length > product.with_length:
            return operands[BIAS]
        terms = self._work.depth(node)
        if terms and self._has_free_depth(node):
            return _lengthened(node, product, self._most_positions / terms)
        return product

    def _of_linear(self, node: Node, output: str, operands: Mapping[str, Growth]) -> Growth:
        """A slice or a difference may have been small by chance, but stays within what its operands allow."""
        largest = max(operands.values(), key=lambda growth: growth.factor)
        growth = Growth(max(largest.with_size, HEADROOM), largest.with_length, largest.cause)
        terms = self._work.depth(node)
        if node.effect is Effect.SUM and terms and sums_a_free_axis(self._graph, node):
            return _lengthened(node, growth, LARGE_IMAGE / terms)
        if node.effect is Effect.SUM or not all(value in self._ranges for value in operands):
            return growth
        bounds = [self._ranges[value].peak * own.with_size for value, own in operands.items()]
        return self._within(output, sum(bounds) if node.effect in ADDING else max(bounds), growth)

    def _within(self, value: str, bound: float, growth: Growth) -> Growth:
        seen = self._ranges.get(value)
        if seen is None or not seen.peak:
            return growth
        return growth._replace(with_size=max(min(growth.with_size, bound / seen.peak), 1.0))


def _product(node: Node, first: Growth, second: Growth) -> Growth:
    with_size = min(first.with_size * second.with_size, HEADROOM**_MOST_FACTORS)
    is_new_cause = min(first.with_size, second.with_size) > 1 and with_size > HEADROOM
    cause = first.cause or second.cause or (node.name if is_new_cause else "")
    shorter, longer = sorted((first.with_length, second.with_length))
    return Growth(with_size, longer if shorter >= 1 else longer * shorter, cause)


def _lengthened(node: Node, growth: Growth, factor: float) -> Growth:
    """The growth of a sum that may have ``factor`` times as many terms."""
    return Growth(growth.with_size, max(growth.with_length, factor), growth.cause or node.name)
