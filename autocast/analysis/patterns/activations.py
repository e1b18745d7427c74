"""Spelled-out activations, which a runtime fuses into one kernel unless a Cast stands among their nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from autocast.ir.dataflow import Direction, once_per_graph, solve
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect

_IN_AN_ACTIVATION = frozenset({Effect.ADD, Effect.MULTIPLY, Effect.DIVIDE, Effect.POWER, Effect.SATURATE})


class _Function(NamedTuple):
    """A value that is an elementwise function of one tensor, with only scalars beside it."""

    argument: str
    is_gate: bool  # it has passed through a saturating function, and has not yet multiplied the argument


@once_per_graph
def gated_activations(graph: Graph) -> Iterator[list[Node]]:
    """x times a saturating function of x: the GELUs, and SiLU."""
    functions = _elementwise_functions(graph)
    for product in graph.nodes:
        if product.effect is not Effect.MULTIPLY or product.outputs[0] not in functions:
            continue
        factors = [_function_of(graph, value, functions) for value in product.inputs if graph.scalar(value) is None]
        if {factor.is_gate for factor in factors} == {True, False}:
            halving = [node for node in graph.real_consumers(product.outputs[0]) if _halves(graph, node)]
            yield _formula_of(graph, product, functions) + halving


def _function_of(graph: Graph, value: str, functions: Mapping[str, _Function]) -> _Function:
    value = graph.skip_copies(value)
    return functions.get(value, _Function(value, False))


def _elementwise_functions(graph: Graph) -> dict[str, _Function]:
    def transfer(node: Node, functions: Mapping[str, _Function]) -> dict[str, _Function]:
        if node.effect not in _IN_AN_ACTIVATION:
            return {}
        operands = [_function_of(graph, value, functions) for value in node.inputs if graph.scalar(value) is None]
        if len({operand.argument for operand in operands}) != 1:
            return {}
        is_gate = node.effect is Effect.SATURATE or all(operand.is_gate for operand in operands)
        return {node.outputs[0]: _Function(operands[0].argument, is_gate)}

    if not any(node.effect is Effect.SATURATE for node in graph.nodes):
        return {}
    starts = [node for node in graph.nodes if node.effect in _IN_AN_ACTIVATION]
    return solve(graph, Direction.FORWARD, {}, transfer, starts=starts)


def _formula_of(graph: Graph, product: Node, functions: Mapping[str, _Function]) -> list[Node]:
    """The nodes from the point where the product's two factors part, up to the product.

    It steps back from the product, latest node first, until just one value is still open. Every value on the way
    is a function of the same argument, so at the latest that argument is the one.
    """
    open_values = {product.outputs[0]}
    formula: list[Node] = []
    while not formula or len(open_values) > 1:
        latest = max((value for value in open_values if value in functions), key=lambda v: graph.producers[v].index)
        node = graph.producers[latest]
        formula.append(node)
        open_values.remove(latest)
        open_values.update(graph.skip_copies(value) for value in node.inputs if graph.scalar(value) is None)
    return formula


def _halves(graph: Graph, node: Node) -> bool:
    return node.effect is Effect.MULTIPLY and 0.5 in map(graph.scalar, node.inputs)
