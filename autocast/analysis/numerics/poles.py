"""Poles: divisions, logarithms and roots of what the data decides. Near one, every digit of the operand counts."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from autocast.analysis.dependence import reads_values
from autocast.analysis.trunk import bare_products
from autocast.ir.dataflow import Along, downstream, outputs_of, unlabelled
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, DIVISOR, HEAVY, NUMERATOR, OUTPUT, QUANTIZING, Effect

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
