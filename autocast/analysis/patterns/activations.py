"""Spelled-out activations, which a runtime fuses into one kernel unless a Cast stands among their nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from autocast.ir.dataflow import Direction, once_per_graph, solve
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.ir.weights import Array

_IN_AN_ACTIVATION = frozenset({Effect.ADD, Effect.MULTIPLY, Effect.DIVIDE, Effect.POWER, Effect.SATURATE})


_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
}
_POINTS = np.linspace(-6, 6, 25)
_GELUS = {  # by the attribute `approximate` of ONNX's operator
    "none": _POINTS * (1 + _ARITHMETIC["Erf"](_POINTS / math.sqrt(2))) / 2,
    "tanh": _POINTS * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))) / 2,
}
_SAME_FUNCTION = 5e-5  # a tenth of how far those two lie apart


class Gelu(NamedTuple):
    argument: str
    approximate: str
    nodes: list[Node]  # in order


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


@once_per_graph
def spelled_out_gelus(graph: Graph) -> Iterator[Gelu]:
    """The activations that give a GELU's numbers, however they are spelled."""
    for formula in gated_activations(graph):
        nodes = sorted(formula, key=lambda node: node.index)
        if any(node.op not in _ARITHMETIC for node in nodes):
            continue
        argument = next(graph.skip_copies(value) for value in nodes[0].inputs if graph.scalar(value) is None)
        values = {argument: _POINTS}
        for count, node in enumerate(nodes, 1):
            operands = [values.get(graph.skip_copies(name), graph.single_number(name)) for name in node.inputs]
            if any(operand is None for operand in operands):
                break
            with np.errstate(all="ignore"):
                result = values[node.outputs[0]] = _ARITHMETIC[node.op](*operands)
            for approximate, expected in _GELUS.items():
                if np.abs(result - expected).max() < _SAME_FUNCTION:
                    yield Gelu(argument, approximate, nodes[:count])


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
