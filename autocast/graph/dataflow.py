"""The dataflow solver, and the analyses of reachability that are built on it.

Many questions about a model have one form: which tensors depend on this input, or which nodes feed this Softmax? An
analysis gives some values a first fact, and says what a node makes of the facts around it. ``solve`` repeats that to a
fixpoint, through subgraphs and around loops, and visits only the nodes that facts reach.

Most analyses need only ``downstream`` or ``upstream``, whose fact is a label that says where a path began. This finds
every tensor that is a copy of a part of the input ``ids``:

    downstream(graph, unlabelled(["ids"]), lambda node: node.effect in COPYING, Along.DATA).values
"""

from __future__ import annotations

import functools
import heapq
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import COPYING, Effect

T = TypeVar("T")


class Direction(Enum):
    FORWARD = auto()  # from a node's inputs to its outputs
    BACKWARD = auto()


def solve(
    graph: Graph,
    direction: Direction,
    seeds: Mapping[str, T],
    transfer: Callable[[Node, Mapping[str, T]], Mapping[str, T]],
    join: Callable[[T, T], T] = lambda old, new: old,
    starts: Iterable[Node] = (),
) -> dict[str, T]:
    """Propagate facts to a fixpoint, and return the fact of each value that has one.

    ``seeds`` holds the first facts. The nodes next to them are visited, and so are the nodes in ``starts``.
    ``transfer`` takes a node and the facts so far, and returns new facts.
    ``join`` merges a value's old fact with a new one. Repeated joins must converge, or a loop never ends.
    """
    # Nodes are visited in the graph's order or its reverse, so that only a loop makes a node come twice.
    sign = 1 if direction is Direction.FORWARD else -1
    heap: list[int] = []
    waiting: set[int] = set()

    def schedule(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.index not in waiting:
                waiting.add(node.index)
                heapq.heappush(heap, sign * node.index)

    def schedule_next_to(value: str) -> None:
        if direction is Direction.FORWARD:
            schedule(use.consumer for use in graph.uses(value))
        elif value in graph.producers:
            schedule([graph.producers[value]])

    facts = dict(seeds)
    schedule(starts)
    for value in seeds:
        schedule_next_to(value)
    while heap:
        node = graph.nodes[abs(heapq.heappop(heap))]
        waiting.remove(node.index)
        for value, fact in transfer(node, facts).items():
            if value in facts:
                fact = join(facts[value], fact)
                if fact == facts[value]:
                    continue
            facts[value] = fact
            schedule_next_to(value)
    return facts


class Along(Enum):
    """Which of a node's inputs are connected to its outputs."""

    ALL = auto()
    FLOATS = auto()
    DATA = auto()  # not indices, shapes or conditions


@dataclass(frozen=True)
class Reach(Generic[T]):
    """The values that the sources reach, and the nodes on the way, each labelled by the first source to arrive."""

    values: dict[str, T]
    nodes: dict[Node, T]


def downstream(
    graph: Graph, sources: Mapping[str, T], passes: Callable[[Node], bool], along: Along = Along.ALL
) -> Reach[T]:
    """Follow the sources forwards, through the nodes for which ``passes`` holds."""
    nodes: dict[Node, T] = {}

    def transfer(node: Node, labels: Mapping[str, T]) -> dict[str, T]:
        if not passes(node):
            return {}
        reached = [value for value in _connected_inputs(graph, node, along) if value in labels]
        if not reached:
            return {}
        label = nodes.setdefault(node, labels[reached[0]])
        return dict.fromkeys(filter(None, node.outputs), label)

    return Reach(solve(graph, Direction.FORWARD, sources, transfer), nodes)


def upstream(
    graph: Graph, sinks: Mapping[str, T], passes: Callable[[Node], bool], along: Along = Along.ALL
) -> Reach[T]:
    """Follow the sinks backwards, through the nodes for which ``passes`` holds."""
    nodes: dict[Node, T] = {}

    def transfer(node: Node, labels: Mapping[str, T]) -> dict[str, T]:
        if not passes(node):
            return {}
        label = nodes.setdefault(node, next(labels[value] for value in node.outputs if value in labels))
        return dict.fromkeys(_connected_inputs(graph, node, along), label)

    return Reach(solve(graph, Direction.BACKWARD, sinks, transfer), nodes)


def origins(graph: Graph, value: str, passes: Callable[[Node], bool]) -> list[str]:
    """Follow the value's data back through the nodes that pass, and return the values at which that stops."""
    reach = upstream(graph, unlabelled([value]), passes, Along.DATA)
    return [source for source in reach.values if graph.producers.get(source) not in reach.nodes]


def destinations(graph: Graph, value: str, passes: Callable[[Node], bool]) -> list[Node]:
    """Follow the value's data on through the nodes that pass, and return the nodes at which that stops."""
    reach = downstream(graph, unlabelled([value]), passes, Along.DATA)
    consumers = dict.fromkeys(node for copy in reach.values for node in graph.consumers(copy))
    return [node for node in consumers if node not in reach.nodes]


def outputs_of(nodes: Iterable[Node]) -> dict[str, Node]:
    """Return the nodes' outputs as sources, each labelled with its node."""
    return {value: node for node in nodes for value in node.outputs if value}


def float_inputs_of(graph: Graph, nodes: Iterable[Node]) -> dict[str, Node]:
    """Return the nodes' FP32 inputs as sinks, each labelled with the first node that reads it."""
    sinks: dict[str, Node] = {}
    for node in nodes:
        for value in graph.fp32_among(node.inputs):
            sinks.setdefault(value, node)
    return sinks


def unlabelled(values: Iterable[str]) -> dict[str, None]:
    """Return the values as sources or sinks, for an analysis that needs no labels."""
    return dict.fromkeys(values)


def _connected_inputs(graph: Graph, node: Node, along: Along) -> Iterable[str]:
    if along is Along.FLOATS:
        return graph.fp32_among(node.inputs)
    if along is Along.DATA:
        return node.data_inputs
    return filter(None, node.inputs)


def once_per_graph(analysis: Callable[[Graph], Iterable[T]]) -> Callable[[Graph], Sequence[T]]:
    """Cache an analysis for as long as its graph lives. Callers share the results, and must not change them."""
    results: weakref.WeakKeyDictionary[Graph, Sequence[T]] = weakref.WeakKeyDictionary()

    @functools.wraps(analysis)
    def cached(graph: Graph) -> Sequence[T]:
        if graph not in results:
            results[graph] = tuple(analysis(graph))
        return results[graph]

    return cached


# Analyses that several stages share


def reads_values(node: Node) -> bool:
    """Whether the node reads its input's elements. Shape and Size do not."""
    return node.effect is not Effect.SHAPE


def computed_values(graph: Graph) -> set[str]:
    """Return the values that depend on the output of a compute-bound operator, such as MatMul or Conv."""
    products = [node for node in graph.nodes if node.is_compute_bound]
    return set(downstream(graph, outputs_of(products), reads_values).values)


def backbone_nodes(graph: Graph) -> set[Node]:
    """Return the backbone: the nodes that feed a compute-bound operator. The rest is post-processing."""
    products = [node for node in graph.nodes if node.is_compute_bound]
    return set(upstream(graph, float_inputs_of(graph, products), reads_values, Along.FLOATS).nodes)


def learned_values(graph: Graph) -> set[str]:
    """Return the values that depend on a float input or a weight matrix, and not only on shapes and vectors."""
    matrices = [name for name, tensor in graph.constants.items() if sum(size > 1 for size in tensor.dims) > 1]
    sources = unlabelled([*graph.fp32_among(graph.inputs), *matrices])
    return set(downstream(graph, sources, reads_values).values)


def size_setters(graph: Graph, ignored: Container[str] = ()) -> set[str]:
    """Return the values that set some tensor's size, other than through a compute-bound or filtering operator."""
    sizes = [value for node in graph.nodes if node.operator.sizes for value in node.inputs_at(node.operator.sizes)]

    def is_shape_arithmetic(node: Node) -> bool:
        return reads_values(node) and not node.is_compute_bound and not node.operator.is_filter

    sinks = unlabelled(value for value in sizes if value not in ignored)
    return set(upstream(graph, sinks, is_shape_arithmetic).values)


def shape_or_index_inputs(graph: Graph) -> set[str]:
    """Return the inputs whose values act as indices or sizes, or may change a Loop's trip count."""
    if any(node.op == "Loop" for node in graph.nodes):
        return set(graph.inputs)
    sizes = [value for node in graph.nodes if node.operator.sizes for value in node.inputs_at(node.operator.sizes)]
    casts = [node for node in graph.nodes if node.effect is Effect.CAST and graph.is_decision(node)]
    indices = upstream(graph, float_inputs_of(graph, casts), lambda node: node.effect in COPYING, Along.DATA).values
    return {*indices, *upstream(graph, unlabelled(sizes), reads_values).values}.intersection(graph.inputs)


def shape_inputs(graph: Graph) -> set[str]:
    """Return the inputs whose values set a size that does not depend on any compute-bound operator."""
    return size_setters(graph, ignored=computed_values(graph)).intersection(graph.inputs)


@dataclass(frozen=True)
class InputHints:
    """What the graph says about the values that its integer inputs may take."""

    shape_inputs: Collection[str]  # the inputs whose values set sizes
    table_rows: Mapping[str, int]  # for each input, the rows of the smallest table that a Gather indexes with it


def input_hints(graph: Graph) -> InputHints:
    """Return the limits within which random integer inputs must stay."""
    sources = {name: name for name in graph.inputs}
    copies = downstream(graph, sources, lambda node: node.effect in COPYING, Along.DATA).values
    table_rows: dict[str, int] = {}
    for node in graph.nodes:
        if node.op != "Gather" or node.input(1) not in copies:
            continue
        table = graph.constants.get(graph.skip_copies(node.inputs[0]))
        if table is not None:
            name = copies[node.inputs[1]]
            rows = table.dims[node.attribute("axis", 0)]
            table_rows[name] = min(rows, table_rows.get(name, rows))
    return InputHints(shape_inputs(graph), table_rows)
