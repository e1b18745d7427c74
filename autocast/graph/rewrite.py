"""Gives each node its type, and makes each Cast once, where it is needed. It decides nothing."""

from __future__ import annotations

import math
from collections.abc import Container

from onnx import ModelProto

from autocast.graph import operators, protos
from autocast.graph.edit import Edit
from autocast.graph.index import OUTPUT, Graph, Node
from autocast.graph.ports import Port, Solution, is_low
from autocast.graph.weights import MAX_ELEMENTS_TO_COPY, Retype
from autocast.options import Options
from autocast.precision import FLOAT

Use = tuple[Node, int]


def rewrite(graph: Graph, ports: Solution, fp32: Container[str], options: Options) -> ModelProto:
    """The model with every node low that can be, except those named in ``fp32``."""
    edit, low = Edit(graph), options.low.onnx_type
    lowered = {node for node, solved in ports.items() if solved.can_be_low and not node.is_among(fp32)}
    for node in ports:
        if node in lowered:
            _set_type_attribute(edit, node, low)
    for value in graph.floats(graph.homes):
        uses: dict[int | None, list[Use]] = {FLOAT: [], low: [], None: []}
        for reader, position in graph.uses(value):
            port = ports[reader].inputs[position]
            wanted = None if port is Port.ANY else low if is_low(port, reader in lowered) else FLOAT
            uses[wanted].append((reader, position))
        if value in graph.constants:
            limit = options.init_conversion_max_bytes
            fits = limit is None or graph.weights.length(graph.constants[value]) <= limit
            made = low if fits and uses[low] and not uses[FLOAT] else FLOAT
        else:
            producer = graph.producers[value]
            port = ports[producer].outputs[producer.outputs.index(value)]
            made = low if is_low(port, producer in lowered) else FLOAT
        _connect(edit, value, made, uses, options)
    return edit.finish()


def _set_type_attribute(edit: Edit, node: Node, low: int) -> None:
    if not edit.graph.floats(node.outputs):
        return
    if node.op == "ConstantOfShape":
        edit.graph.weights.change(edit.tensor(node.outputs[0]), Retype(low))
    # Without the attribute, DequantizeLinear follows its scale, and older opsets do not have it.
    elif (name := operators.TYPE_ATTRIBUTES.get(node.op)) and (node.op != operators.DEQUANTIZE or node.attribute(name)):
        protos.set_attribute(edit.nodes[node.name], name, low)


def _connect(edit: Edit, value: str, made: int, uses: dict[int | None, list[Use]], options: Options) -> None:
    """Give the value the type that it is made in, and its readers of the other type a copy."""
    graph, low = edit.graph, options.low.onnx_type
    other = FLOAT if made == low else low
    suffixes = {FLOAT: "fp32", low: options.low.name}
    if made == low:
        edit.set_type(value, low)
        if graph.is_weight(value):
            graph.weights.change(edit.tensor(value), Retype(low))
    if not uses[other]:
        return
    if any(reader.op == OUTPUT for reader, _ in uses[other]):
        # An output keeps its name, so here it is the source that gets a new one.
        source = edit.detach(value, suffixes[made])
        edit.set_type(source, made)
        edit.add("Cast", [source], value, other, to=other)
        moved, target = uses[made] + uses[None], source
    else:
        moved, target = uses[other], edit.name(f"{value}_{suffixes[other]}")
        if _is_worth_copying(graph, value, moved, options):
            graph.weights.change(edit.add_tensor(target, graph.constants[value]), Retype(other))
            edit.set_type(target, other)
        else:
            edit.add("Cast", [value], target, other, to=other)
    for reader, position in moved:
        edit.rewire(reader, position, target)


def _is_worth_copying(graph: Graph, value: str, uses: list[Use], options: Options) -> bool:
    if value not in graph.constants or any(isinstance(node.slot(position).owner, int) for node, position in uses):
        return False
    tensor, limit = graph.constants[value], options.init_conversion_max_bytes
    # TensorRT needs a Q/DQ scale to be a constant.
    if any(node.op in (operators.QUANTIZE, operators.DEQUANTIZE) and position == 1 for node, position in uses):
        return True
    return math.prod(tensor.dims) <= MAX_ELEMENTS_TO_COPY and (limit is None or graph.weights.length(tensor) <= limit)
