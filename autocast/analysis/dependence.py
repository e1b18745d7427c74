"""What a value depends on: heavy operators, learned weights, or only shapes and indices."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass

from autocast.ir.dataflow import Along, downstream, float_inputs_of, outputs_of, unlabelled, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import COPYING, HEAVY, Effect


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
