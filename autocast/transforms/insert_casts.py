"""Gives each node its type, and makes each Cast once, where it is needed. It decides nothing."""

from __future__ import annotations

import math
from collections.abc import Container

from onnx import ModelProto

from autocast.base.precision import FLOAT
from autocast.ir import operators, protos
from autocast.ir.constraints import Constraint, Solution, is_low
from autocast.ir.editor import Editor
from autocast.ir.graph import OUTPUT, Graph, Node
from autocast.ir.weights import MAX_ELEMENTS_TO_COPY, Retype
from autocast.options import Options

Use = tuple[Node, int]


def rewrite(graph: Graph, constraints: Solution, fp32: Container[str], options: Options) -> ModelProto:
    """The model with every node low that can be, except those named in ``fp32``."""
    editor, low = Editor(graph), options.precision.onnx_type
    lowered = {node for node, solved in constraints.items() if solved.is_convertible and not node.is_among(fp32)}
    for node in constraints:
        if node in lowered:
            _set_type_attribute(editor, node, low)
    for value in graph.floats(graph.scope_of):
        uses: dict[int | None, list[Use]] = {FLOAT: [], low: [], None: []}
        for consumer, position in graph.uses(value):
            constraint = constraints[consumer].inputs[position]
            wanted = None if constraint is Constraint.ANY else low if is_low(constraint, consumer in lowered) else FLOAT
            uses[wanted].append((consumer, position))
        if value in graph.constants:
            limit = options.init_conversion_max_bytes
            fits = limit is None or graph.weights.length(graph.constants[value]) <= limit
            made = low if fits and uses[low] and not uses[FLOAT] else FLOAT
        else:
            producer = graph.producers[value]
            constraint = constraints[producer].outputs[producer.outputs.index(value)]
            made = low if is_low(constraint, producer in lowered) else FLOAT
        _connect(editor, value, made, uses, options)
    return editor.finish()


def _set_type_attribute(editor: Editor, node: Node, low: int) -> None:
    if not editor.graph.floats(node.outputs):
        return
    if node.op == "ConstantOfShape":
        editor.graph.weights.change(editor.tensor(node.outputs[0]), Retype(low))
    # Without the attribute, DequantizeLinear follows its scale, and older opsets do not have it.
    elif (name := operators.TYPE_ATTRIBUTES.get(node.op)) and (node.op != operators.DEQUANTIZE or node.attribute(name)):
        protos.set_attribute(editor.nodes[node.name], name, low)


def _connect(editor: Editor, value: str, made: int, uses: dict[int | None, list[Use]], options: Options) -> None:
    """Give the value the type that it is made in, and its readers of the other type a copy."""
    graph, low = editor.graph, options.precision.onnx_type
    other = FLOAT if made == low else low
    suffixes = {FLOAT: "fp32", low: options.precision.name}
    if made == low:
        editor.set_type(value, low)
        if graph.is_weight(value):
            graph.weights.change(editor.tensor(value), Retype(low))
    if not uses[other]:
        return
    if any(consumer.op == OUTPUT for consumer, _ in uses[other]):
        # An output keeps its name, so here it is the source that gets a new one.
        source = editor.detach(value, suffixes[made])
        editor.set_type(source, made)
        editor.add("Cast", [source], value, other, to=other)
        moved, target = uses[made] + uses[None], source
    else:
        moved, target = uses[other], editor.name(f"{value}_{suffixes[other]}")
        if _is_worth_copying(graph, value, moved, options):
            graph.weights.change(editor.add_tensor(target, graph.constants[value]), Retype(other))
            editor.set_type(target, other)
        else:
            editor.add("Cast", [value], target, other, to=other)
    for consumer, position in moved:
        editor.rewire(consumer, position, target)


def _is_worth_copying(graph: Graph, value: str, uses: list[Use], options: Options) -> bool:
    if value not in graph.constants or any(isinstance(node.slot(position).owner, int) for node, position in uses):
        return False
    tensor, limit = graph.constants[value], options.init_conversion_max_bytes
    # TensorRT needs a Q/DQ scale to be a constant.
    if any(node.op in (operators.QUANTIZE, operators.DEQUANTIZE) and position == 1 for node, position in uses):
        return True
    return math.prod(tensor.dims) <= MAX_ELEMENTS_TO_COPY and (limit is None or graph.weights.length(tensor) <= limit)
