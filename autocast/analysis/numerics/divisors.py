"""Divisors: the paths from squares to a root, and from there or from a guard to the division that they serve."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from autocast.ir.dataflow import Along, Direction, downstream, float_inputs_of, outputs_of, solve, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import DIVISOR, NUMERATOR, PASSING, SCALING, TOTALLING, Effect

_RESHAPING = frozenset({Effect.VIEW, Effect.REARRANGE, Effect.CAST, Effect.CARRY})
_IN_A_DIVISOR = PASSING | SCALING | TOTALLING | {Effect.ADD, Effect.BOUND}
_IN_A_VARIANCE = _IN_A_DIVISOR | {Effect.SUBTRACT, Effect.SIGN}


class _Tracked(NamedTuple):
    """A value on its way to a division."""

    cause: Node
    is_inverted: bool  # then a Mul completes the division


class _Guarded(NamedTuple):
    """A value that is ``x ** exponent``, where x is at least ``guard``."""

    guard: float
    exponent: float


class Divisors:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def variances(self) -> dict[Node, Node]:
        """The nodes from squares to a root, the root included, each with its root."""
        graph = self._graph
        squares = [node for node in graph.nodes if self._is_square(node)]
        squared = downstream(graph, outputs_of(squares), self._keeps_a_variance, Along.DATA)
        roots = [node for node in graph.nodes if node.input(0) in squared.values and graph.power(node) in (0.5, -0.5)]
        between = upstream(graph, {root.inputs[0]: root for root in roots}, squared.nodes.__contains__, Along.DATA)

        found = {root: root for root in roots} | between.nodes
        for square in squares:
            if square.outputs[0] in between.values:
                found[square] = between.values[square.outputs[0]]
        return found

    def arithmetic_before(self, nodes: Mapping[Node, Node]) -> dict[Node, Node]:
        """The sums, products and means that lead to these nodes, with their labels."""
        sinks = {value: label for node, label in nodes.items() for value in self._graph.floats(node.inputs)}
        return upstream(self._graph, sinks, lambda node: node.effect in _IN_A_VARIANCE, Along.FLOATS).nodes

    def paths_to_division(self, causes: Iterable[Node], *, as_numerator: bool = False) -> dict[Node, Node]:
        """The nodes from each cause's result to where it divides, or is logged or rooted, each with its cause.

        From the Add in ``x / sqrt(v + eps)`` these are the Sqrt and the Div. In ``x * (1 / sqrt(v + eps))`` the
        value is inverted on its way, and the Mul ends the path. With ``as_numerator``, so does being divided.
        """
        graph = self._graph
        leading_on = self._before_any_division if as_numerator else self._before_divisors
        found: dict[Node, Node] = {}

        def transfer(node: Node, tracked: Mapping[str, _Tracked]) -> dict[str, _Tracked]:
            positions = [position for position, value in enumerate(node.inputs) if value in tracked]
            cause, is_inverted = tracked[node.inputs[positions[-1]]]
            if any(self._is_root_or_inverse(node, position) for position in positions):
                found.setdefault(node, cause)
                return {node.outputs[0]: _Tracked(cause, is_inverted != self._inverts(node))}
            if self._ends_path(node, positions, is_inverted, as_numerator):
                found.setdefault(node, cause)
                return {}
            if node in (self._before_products if is_inverted else leading_on):
                found.setdefault(node, cause)
                return dict.fromkeys(graph.floats(node.outputs), _Tracked(cause, is_inverted))
            return {}

        seeds = {node.outputs[0]: _Tracked(node, self._inverts(node)) for node in causes}
        solve(graph, Direction.FORWARD, seeds, transfer)
        return found

    def is_before_division(self, node: Node) -> bool:
        """Whether the node's result goes on to divide, or to be logged or rooted."""
        return bool(self.paths_to_division([node]))

    def is_safe_product(self, node: Node, limit: float) -> bool:
        """Whether the node multiplies by an inverse that a guard keeps within ``limit``."""
        if node.effect is not Effect.MULTIPLY:
            return False
        factors = [self._guarded[value] for value in node.inputs if value in self._guarded]
        return any(-1 <= exponent < 0 and guard**exponent <= limit for guard, exponent in factors)

    def _is_square(self, node: Node) -> bool:
        if node.op == "Einsum" and len(node.inputs) == 2:
            return self._graph.skip_copies(node.inputs[0]) == self._graph.skip_copies(node.inputs[1])
        return node.operator.power == 2 or self._graph.power(node) == 2

    def _keeps_a_variance(self, node: Node) -> bool:
        return node.effect in _IN_A_VARIANCE and not self._is_square(node)

    def _keeps_a_divisor(self, node: Node) -> bool:
        return node.effect in _IN_A_DIVISOR and not self._is_square(node)

    def _is_inverse(self, node: Node) -> bool:
        """Whether the node is a constant over something."""
        return node.effect is Effect.DIVIDE and self._graph.scalar(node.inputs[NUMERATOR]) is not None

    def _inverts(self, node: Node) -> bool:
        return self._is_inverse(node) or (self._graph.power(node) or 1) < 0

    def _is_root_or_inverse(self, node: Node, position: int) -> bool:
        if position == DIVISOR:
            return self._is_inverse(node)
        return position == 0 and (self._graph.power(node) or 1) < 1

    def _ends_path(self, node: Node, positions: list[int], is_inverted: bool, as_numerator: bool) -> bool:
        if node.effect is Effect.DIVIDE:
            return DIVISOR in positions or as_numerator
        return node.effect is Effect.LOG or (is_inverted and node.effect is Effect.MULTIPLY)

    @cached_property
    def _divisor_sinks(self) -> dict[str, Node]:
        """The values that must not be zero."""
        sinks = {}
        for node in self._graph.nodes:
            if node.effect is Effect.DIVIDE:
                sinks[node.inputs[DIVISOR]] = node
            elif node.effect is Effect.LOG or self._is_root_or_inverse(node, 0):
                sinks[node.inputs[0]] = node
        return sinks

    @cached_property
    def _before_divisors(self) -> dict[Node, Node]:
        return upstream(self._graph, self._divisor_sinks, self._keeps_a_divisor, Along.FLOATS).nodes

    @cached_property
    def _before_any_division(self) -> dict[Node, Node]:
        divisions = [node for node in self._graph.nodes if node.effect is Effect.DIVIDE]
        sinks = self._divisor_sinks | float_inputs_of(self._graph, divisions)
        return upstream(self._graph, sinks, self._keeps_a_divisor, Along.FLOATS).nodes

    @cached_property
    def _before_products(self) -> dict[Node, Node]:
        products = [node for node in self._graph.nodes if node.effect is Effect.MULTIPLY]
        sinks = self._divisor_sinks | float_inputs_of(self._graph, products)
        return upstream(self._graph, sinks, lambda node: node.effect in _RESHAPING, Along.DATA).nodes

    @cached_property
    def _guarded(self) -> dict[str, _Guarded]:
        graph = self._graph
        seeds = {}
        for node in graph.nodes:
            if node.op in ("Add", "Max", "Clip"):
                guard = max((graph.scalar(value) or 0 for value in node.inputs[:2]), default=0)
                if guard > 0:
                    seeds[node.outputs[0]] = _Guarded(guard, 1)

        def transfer(node: Node, guarded: Mapping[str, _Guarded]) -> dict[str, _Guarded]:
            base, power = node.input(0), graph.power(node)
            if node.effect is Effect.DIVIDE and graph.scalar(node.inputs[NUMERATOR]) == 1:
                base, power = node.inputs[DIVISOR], -1
            elif node.effect in (Effect.VIEW, Effect.CAST):
                power = 1
            if power is None or base not in guarded:
                return {}
            return {node.outputs[0]: _Guarded(guarded[base].guard, guarded[base].exponent * power)}

        return solve(graph, Direction.FORWARD, seeds, transfer)
