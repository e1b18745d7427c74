"""Questions about where values come from and where they go."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from autocast.analysis import op_sets as operators
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import INPUT

Passes = Callable[[Node], bool]


def carries_values(node: Node) -> bool:
    """Shape and Size read a tensor, but none of its values."""
    return node.op not in operators.SHAPE_READERS


def _walk(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], passes: Passes) -> list[Node]:
    found: dict[Node, None] = {}
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node not in found and passes(node):
            found[node] = None
            pending += neighbours(node)
    return list(found)


def upstream(graph: Graph, values: Iterable[str], passes: Passes, *, floats_only: bool = False) -> list[Node]:
    """The nodes that the values come from, as far back as ``passes`` holds."""

    def producers(names: Iterable[str]) -> list[Node]:
        return [graph.producers[n] for n in (graph.floats(names) if floats_only else names) if n in graph.producers]

    return _walk(producers(values), lambda node: producers(node.inputs), passes)


def downstream(graph: Graph, values: Iterable[str], passes: Passes) -> list[Node]:
    """The nodes that the values go to, as far on as ``passes`` holds."""

    def consumers(names: Iterable[str]) -> list[Node]:
        return [node for name in names for node, _ in graph.uses(name)]

    return _walk(consumers(values), lambda node: consumers(node.outputs), passes)


def outputs_of(nodes: Iterable[Node]) -> set[str]:
    return {value for node in nodes for value in node.outputs if value}


def varying(graph: Graph) -> set[str]:
    """The values that a runtime cannot work out in advance."""
    sources = outputs_of(n for n in graph.nodes if n.op == INPUT or n.op in operators.RANDOM or n.bodies)
    return sources | outputs_of(downstream(graph, sources, lambda _: True))


def computed(graph: Graph) -> set[str]:
    """The values that depend on what some heavy operator gives."""
    heavy = outputs_of(node for node in graph.nodes if node.op in operators.HEAVY)
    return heavy | outputs_of(downstream(graph, heavy, carries_values))


def size_setters(graph: Graph, but: Container[str] = ()) -> set[str]:
    """The values that set the size of some tensor, through light arithmetic alone."""
    sizes = {
        value
        for node in graph.nodes
        for position, value in enumerate(node.inputs)
        if position in operators.SIZES.get(node.op, ()) and value not in but
    }

    def passes(node: Node) -> bool:
        return carries_values(node) and node.op not in operators.HEAVY and node.op not in operators.FILTERS

    return sizes | {value for node in upstream(graph, sizes, passes) for value in node.inputs}


def shape_tensors(graph: Graph) -> set[str]:
    """The inputs whose values set a size that is known before any activation is."""
    return size_setters(graph, but=computed(graph)).intersection(graph.inputs)
