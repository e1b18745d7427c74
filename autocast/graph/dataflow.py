"""The dataflow solver, on which every analysis runs.

An analysis gives some values a first fact, and says what a node makes of the facts around it. The solver
repeats that to a fixpoint, through subgraphs and around loops. It visits only the nodes that facts reach.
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
from autocast.graph.operators import COPYING, HEAVY, Effect

# The dataflow solver, on which every analysis runs.

T = TypeVar("T")

Transfer = Callable[[Node, Mapping[str, T]], Mapping[str, T]]  # new facts, from a node and the facts so far
Join = Callable[[T, T], T]  # a value's fact, from its old and its new one. Repeating it must end


class Direction(Enum):
    FORWARD = auto()  # from a node's inputs to its outputs
    BACKWARD = auto()


def keep_first(old: T, new: T) -> T:
    return old


def solve(
    graph: Graph,
    direction: Direction,
    seeds: Mapping[str, T],
    transfer: Transfer[T],
    join: Join[T] = keep_first,
    starts: Iterable[Node] = (),
) -> dict[str, T]:
    """The fact of each value that has one. The nodes next to ``seeds`` are visited first, as are ``starts``."""
    facts = dict(seeds)
    worklist = _Worklist(graph, direction)
    worklist.add(starts)
    for value in seeds:
        worklist.add_next_to(value)
    while worklist:
        for value, fact in transfer(worklist.pop(), facts).items():
            if value in facts:
                fact = join(facts[value], fact)
                if fact == facts[value]:
                    continue
            facts[value] = fact
            worklist.add_next_to(value)
    return facts


class _Worklist:
    """Hands out nodes in the graph's order or its reverse, so that only a loop makes a node come twice."""

    def __init__(self, graph: Graph, direction: Direction) -> None:
        self._graph = graph
        self._sign = 1 if direction is Direction.FORWARD else -1
        self._heap: list[int] = []
        self._waiting: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.index not in self._waiting:
                self._waiting.add(node.index)
                heapq.heappush(self._heap, self._sign * node.index)

    def add_next_to(self, value: str) -> None:
        if self._sign > 0:
            self.add(use.consumer for use in self._graph.uses(value))
        elif value in self._graph.producers:
            self.add([self._graph.producers[value]])

    def pop(self) -> Node:
        index = abs(heapq.heappop(self._heap))
        self._waiting.remove(index)
        return self._graph.nodes[index]


class Along(Enum):
    """Which of a node's inputs are connected to its outputs."""

    ALL = auto()
    FLOATS = auto()
    DATA = auto()  # not indices, shapes or conditions


@dataclass(frozen=True)
class Reach(Generic[T]):
    """The values that some sources reach, and the nodes on the way. Each has the label of the first to arrive."""

    values: dict[str, T]
    nodes: dict[Node, T]


def downstream(
    graph: Graph, sources: Mapping[str, T], passes: Callable[[Node], bool], along: Along = Along.ALL
) -> Reach[T]:
    """Where the sources go, through the nodes for which ``passes`` holds."""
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
    """Where the sinks come from, through the nodes for which ``passes`` holds."""
    nodes: dict[Node, T] = {}

    def transfer(node: Node, labels: Mapping[str, T]) -> dict[str, T]:
        if not passes(node):
            return {}
        label = nodes.setdefault(node, next(labels[value] for value in node.outputs if value in labels))
        return dict.fromkeys(_connected_inputs(graph, node, along), label)

    return Reach(solve(graph, Direction.BACKWARD, sinks, transfer), nodes)


def origins(graph: Graph, value: str, passes: Callable[[Node], bool]) -> list[str]:
    """The values at which this one's data begins, followed back through the nodes for which ``passes`` holds."""
    reach = upstream(graph, unlabelled([value]), passes, Along.DATA)
    return [source for source in reach.values if graph.producers.get(source) not in reach.nodes]


def destinations(graph: Graph, value: str, passes: Callable[[Node], bool]) -> list[Node]:
    """The nodes at which the value ends, followed on through the nodes for which ``passes`` holds."""
    reach = downstream(graph, unlabelled([value]), passes, Along.DATA)
    consumers = dict.fromkeys(node for copy in reach.values for node in graph.consumers(copy))
    return [node for node in consumers if node not in reach.nodes]


def outputs_of(nodes: Iterable[Node]) -> dict[str, Node]:
    """The nodes' outputs as sources, each labelled with its node."""
    return {value: node for node in nodes for value in node.outputs if value}


def float_inputs_of(graph: Graph, nodes: Iterable[Node]) -> dict[str, Node]:
    """The nodes' FP32 inputs as sinks, each labelled with the first node that reads it."""
    sinks: dict[str, Node] = {}
    for node in nodes:
        for value in graph.floats(node.inputs):
            sinks.setdefault(value, node)
    return sinks


def unlabelled(values: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(values)


def _connected_inputs(graph: Graph, node: Node, along: Along) -> Iterable[str]:
    if along is Along.FLOATS:
        return graph.floats(node.inputs)
    if along is Along.DATA:
        return node.data_inputs
    return filter(None, node.inputs)


def once_per_graph(analysis: Callable[[Graph], Iterable[T]]) -> Callable[[Graph], Sequence[T]]:
    """A graph never changes, so an analysis of it alone runs only once. Callers must not change its results."""
    results: weakref.WeakKeyDictionary[Graph, Sequence[T]] = weakref.WeakKeyDictionary()

    @functools.wraps(analysis)
    def remembered(graph: Graph) -> Sequence[T]:
        if graph not in results:
            results[graph] = tuple(analysis(graph))
        return results[graph]

    return remembered


# What a value depends on: heavy operators, learned weights, or only shapes and indices.


def reads_values(node: Node) -> bool:
    """Shape and Size read a tensor, but none of its values."""
    return node.effect is not Effect.SHAPE


def computed_values(graph: Graph) -> set[str]:
    """The values that depend on what some heavy operator gives."""
    heavy = [node for node in graph.nodes if node.effect in HEAVY]
    return set(downstream(graph, outputs_of(heavy), reads_values).values)


def feeding_heavy_operators(graph: Graph) -> set[Node]:
    """The nodes whose results go on into some heavy operator. The others are the graph's light end."""
    heavy = [node for node in graph.nodes if node.effect in HEAVY]
    return set(upstream(graph, float_inputs_of(graph, heavy), reads_values, Along.FLOATS).nodes)


def learned_values(graph: Graph) -> set[str]:
    """The values that are made of more than shapes, integers and vectors of constants."""
    matrices = [name for name, tensor in graph.constants.items() if sum(size > 1 for size in tensor.dims) > 1]
    sources = unlabelled([*graph.floats(graph.inputs), *matrices])
    return set(downstream(graph, sources, reads_values).values)


def size_setters(graph: Graph, ignored: Container[str] = ()) -> set[str]:
    """The values that set the size of some tensor, through light arithmetic alone."""
    sizes = [value for node in graph.nodes if node.operator.sizes for value in node.inputs_at(node.operator.sizes)]

    def is_light(node: Node) -> bool:
        return reads_values(node) and node.effect not in HEAVY and not node.operator.is_filter

    return set(upstream(graph, unlabelled(value for value in sizes if value not in ignored), is_light).values)


def inputs_that_steer(graph: Graph) -> set[str]:
    """The inputs whose values are indices, or may change how much work a run is, through a size or a loop's end."""
    if any(node.op == "Loop" for node in graph.nodes):
        return set(graph.inputs)
    sizes = [value for node in graph.nodes if node.operator.sizes for value in node.inputs_at(node.operator.sizes)]
    casts = [node for node in graph.nodes if node.effect is Effect.CAST and graph.is_decision(node)]
    indices = upstream(graph, float_inputs_of(graph, casts), lambda node: node.effect in COPYING, Along.DATA).values
    return {*indices, *upstream(graph, unlabelled(sizes), reads_values).values}.intersection(graph.inputs)


def shape_inputs(graph: Graph) -> set[str]:
    """The inputs whose values set a size that is known before any activation is."""
    return size_setters(graph, ignored=computed_values(graph)).intersection(graph.inputs)


@dataclass(frozen=True)
class InputHints:
    """What the graph says about the values that its integer inputs may take."""

    shape_inputs: Collection[str]  # their values set sizes
    table_rows: Mapping[str, int]  # the rows of the smallest table that each looks up


def input_hints(graph: Graph) -> InputHints:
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
