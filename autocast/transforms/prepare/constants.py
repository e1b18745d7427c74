"""Folds arithmetic on weights in FP32, so that each weight is rounded once.

A runtime folds it too, but only where its CPU provider has kernels. In 16 bits it may else run on every call.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from autocast.analysis.cost.speed import FP32_BYTES
from autocast.base.errors import ModelError, RunError
from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir.dataflow import Direction, outputs_of, solve, unlabelled, upstream
from autocast.ir.editor import Editor
from autocast.ir.graph import FIRST_IR_WITH_OVERRIDES, Graph
from autocast.ir.node import Node
from autocast.ir.operators import EXACT, QUANTIZING, Effect
from autocast.ir.running.sessions import on_runtime
from autocast.ir.weights import SMALLEST_ON_DISK, Array
from autocast.runtime.providers import Backend
from autocast.transforms.prepare.rewrites import Rewrite

_NOT_ROUNDING = EXACT | {Effect.CAST, Effect.SHAPE}


def constant_subgraphs(graph: Graph) -> Iterator[Rewrite]:
    """Each value that arithmetic makes of constants alone, where storing it does not make the file larger."""
    formulas = _formulas(graph)
    sharing = Counter(value for nodes in formulas.values() for value in _constants_of(graph, nodes))
    inside = {node for nodes in formulas.values() for node in nodes}
    room = {}
    for value, nodes in formulas.items():
        freed = [name for name in _constants_of(graph, nodes) if inside.issuperset(graph.consumers(name))]
        room[value] = SMALLEST_ON_DISK + sum(
            graph.weights.length(graph.constants[name]) / sharing[name] for name in freed
        )
    fitting = [value for value in formulas if FP32_BYTES * math.prod(graph.static_shape(value) or ()) <= room[value]]
    for value, array in _evaluate(graph, {value: formulas[value] for value in fitting}).items():
        if array.nbytes <= room[value]:
            yield Rewrite(graph.producers[value].name, formulas[value], partial(_store, value, array))


def _formulas(graph: Graph) -> dict[str, list[Node]]:
    """The nodes behind each constant FP32 value that a varying node reads, if some of them round."""

    def is_known_shape(node: Node) -> bool:
        return node.effect is Effect.SHAPE and graph.static_shape(node.inputs[0]) is not None

    def transfer(node: Node, known: Mapping[str, None]) -> dict[str, None]:
        if node.is_boundary or node.bodies or node.operator.is_random or node.effect in QUANTIZING:
            return {}
        is_constant = is_known_shape(node) or all(value in known for value in node.inputs if value)
        is_plain = all(graph.types.get(value) not in (0, None, *LOW_TYPES) for value in node.operands if value)
        return unlabelled(filter(None, node.outputs)) if is_constant and is_plain else {}

    known = solve(
        graph, Direction.FORWARD, unlabelled(graph.constants), transfer, starts=filter(is_known_shape, graph.nodes)
    )
    formulas = {}
    for value in graph.floats(known):
        readers = [node for node in graph.consumers(value) if not any(name in known for name in node.outputs)]
        if value in graph.constants or not readers or any(node.is_boundary or node.bodies for node in readers):
            continue
        nodes = list(upstream(graph, unlabelled([value]), lambda node: not is_known_shape(node)).nodes)
        if any(_rounds(graph, node) for node in nodes):
            formulas[value] = nodes
    return formulas


def _rounds(graph: Graph, node: Node) -> bool:
    return node.effect not in _NOT_ROUNDING and bool(graph.floats(node.inputs))


def _constants_of(graph: Graph, nodes: Iterable[Node]) -> set[str]:
    return {value for node in nodes for value in node.inputs if value in graph.constants}


def _evaluate(graph: Graph, formulas: Mapping[str, list[Node]]) -> Mapping[str, Array]:
    """The values, or none of them if ONNX Runtime cannot compute one."""
    if not formulas:
        return {}
    nodes = sorted({node for formula in formulas.values() for node in formula}, key=lambda node: node.index)
    model = ModelProto(
        ir_version=max(graph.proto.ir_version, FIRST_IR_WITH_OVERRIDES), opset_import=graph.proto.opset_import
    )
    model.graph.node.extend(node.proto for node in nodes if node.proto is not None)
    model.graph.output.extend(helper.make_tensor_value_info(value, FLOAT, None) for value in formulas)
    written = outputs_of(nodes)
    for value in {value for node in nodes for value in node.inputs if value and value not in written}:
        tensor = model.graph.initializer.add()
        tensor.CopyFrom(graph.constants[value] if value in graph.constants else _sizes(graph, graph.producers[value]))
        tensor.name = value
    try:
        with on_runtime(model, graph.weights, Backend(unoptimised=True)) as loaded:
            return loaded.run({})
    except (ModelError, RunError):
        return {}


def _sizes(graph: Graph, node: Node) -> TensorProto:
    """What a Shape or a Size gives for a tensor of a fixed shape."""
    shape = np.array(graph.static_shape(node.inputs[0]), np.int64)
    sizes = shape.prod() if node.op == "Size" else shape[node.attribute("start") : node.attribute("end")]
    return numpy_helper.from_array(np.asarray(sizes))


def _store(value: str, array: Array, editor: Editor) -> None:
    editor.detach(value, "unfolded")
    editor.add_tensor(value, editor.graph.weights.tensor_of(array))
