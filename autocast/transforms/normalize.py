"""Brings any valid model into the one form that all later stages assume.

It has no local functions and no sparse tensors; each Constant holds a tensor; nodes are in topological
order; no two nodes or values share a name, in any scope; and ``value_info`` is fresh.
"""

from __future__ import annotations

import heapq
import math
import os
from collections import ChainMap, defaultdict
from collections.abc import Iterator

import numpy as np
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper

from autocast.base.errors import ModelError, brief
from autocast.ir.graph import Graph
from autocast.ir.load import ModelSource, name_of, read_model
from autocast.ir.protos import Names, all_nodes, attribute, bodies, opsets, scopes, set_attribute
from autocast.ir.weights import SMALLEST_ON_DISK, Weights, embed, is_on_disk
from autocast.transforms.infer_types import annotate

MAX_DENSE_ELEMENTS = 1 << 28
_ADDED_OPSET = 13
_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def load_graph(source: ModelSource) -> Graph:
    """The normalized graph of a file or a proto."""
    if not isinstance(source, str | os.PathLike | ModelProto):
        raise ModelError(f"The model must be a path or an onnx.ModelProto, not {type(source).__name__}.")
    weights = Weights()
    try:
        model = read_model(source, weights)
        return Graph(normalize(model, weights), weights)
    except ModelError as error:
        raise ModelError(f"{name_of(source)}: {error}") from error


def normalize(model: ModelProto, weights: Weights) -> ModelProto:
    if model.functions:
        model = _inline_functions(model)
    if "" not in opsets(model):  # as in a model of ai.onnx.ml operators alone, which Casts and probes need
        model.opset_import.add(domain="", version=_ADDED_OPSET)
    model.graph.name = model.graph.name or "main"
    for scope in list(scopes(model.graph)):
        _make_constants_dense(scope, weights)
    for scope in reversed(list(scopes(model.graph))):
        _sort(scope)
    _name_nodes(model)
    _name_values(model.graph)
    annotate(model)
    return model


def _inline_functions(model: ModelProto) -> ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:  # the C++ inliner raises several unrelated types
        raise ModelError(f"its local functions cannot be inlined: {brief(error)}.") from error


def _dense(sparse: SparseTensorProto, weights: Weights) -> TensorProto:
    parts = []
    for part in (sparse.values, sparse.indices):
        if is_on_disk(part):
            embed(part, b"".join(weights.raw(part)))
        parts.append(numpy_helper.to_array(part))
    values, indices = parts
    if math.prod(sparse.dims) > MAX_DENSE_ELEMENTS:
        raise ModelError(f"the sparse weight '{sparse.values.name}' has more than 2^28 elements, the limit.")
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        (dense.reshape(-1) if indices.ndim == 1 else dense)[indices if indices.ndim == 1 else tuple(indices.T)] = values
    except (IndexError, ValueError) as error:
        raise ModelError(f"the sparse weight '{sparse.values.name}' is damaged: {brief(error)}.") from error
    tensor = numpy_helper.from_array(dense, sparse.values.name)
    if len(raw := tensor.raw_data) >= SMALLEST_ON_DISK:
        weights.spill(tensor, raw)
    return tensor


def _make_constants_dense(scope: GraphProto, weights: Weights) -> None:
    scope.initializer.extend(_dense(sparse, weights) for sparse in scope.sparse_initializer)
    del scope.sparse_initializer[:]
    for node in scope.node:
        if node.domain == "ai.onnx":
            node.domain = ""
        if node.op_type != "Constant" or node.domain or len(node.attribute) != 1:
            continue
        form = node.attribute[0].name
        if form == "sparse_value":
            tensor = _dense(attribute(node, form), weights)
        elif form in _PLAIN_CONSTANTS:
            tensor = numpy_helper.from_array(np.array(attribute(node, form), _PLAIN_CONSTANTS[form]))
        else:
            continue
        del node.attribute[:]
        set_attribute(node, "value", tensor)


def _given(scope: GraphProto) -> list[str]:
    return list(dict.fromkeys([value.name for value in scope.input] + [t.name for t in scope.initializer]))


def _reads(node: NodeProto) -> Iterator[str]:
    """A node's inputs, and what its subgraphs take from outside."""
    yield from node.input
    for body in bodies(node):
        local = {*_given(body), *(name for inner in body.node for name in inner.output)}
        used = [name for inner in body.node for name in _reads(inner)] + [value.name for value in body.output]
        yield from (name for name in used if name not in local)


def _sort(scope: GraphProto) -> None:
    """Sort nodes topologically, moving as few as possible."""
    nodes = list(scope.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{makers[name] for name in _reads(node) if name in makers} for node in nodes]
    if all(max(needed, default=-1) < index for index, needed in enumerate(needs)):
        return
    waiting = defaultdict(list)
    for index, needed in enumerate(needs):
        for maker in needed:
            waiting[maker].append(index)
    ready, order = [index for index, needed in enumerate(needs) if not needed], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for consumer in waiting[index]:
            needs[consumer].remove(index)
            if not needs[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        raise ModelError(f"the graph '{scope.name}' has a cycle. Export the model again.")
    ordered = GraphProto(node=[nodes[index] for index in order])
    del scope.node[:]
    scope.node.extend(ordered.node)


def _name_nodes(model: ModelProto) -> None:
    """Unnamed nodes get the names that ModelOpt gives them, so that its users' patterns match."""
    nodes = list(all_nodes(model))
    taken = {node.name for node in nodes}
    number = len({node.name for node in model.graph.node})
    for node in nodes:
        if not node.name:
            while f"{node.op_type}_{number}" in taken:
                number += 1
            node.name = f"{node.op_type}_{number}"
            taken.add(node.name)
    names, seen = Names(taken), set()
    for node in nodes:
        if not isinstance(node.name, str) or not isinstance(node.op_type, str) or not isinstance(node.domain, str):
            raise ModelError("a node's name is not UTF-8 text. Export the model again.")
        if node.name in seen:
            node.name = names.fresh(node.name)
        seen.add(node.name)


def _name_values(main: GraphProto) -> None:
    """Rename the values in subgraphs that repeat a name, and check that every value has one source."""

    def defined(scope: GraphProto) -> list[str]:
        return _given(scope) + [name for node in scope.node for name in node.output if name]

    names = Names(name for scope in scopes(main) for name in defined(scope))
    seen: set[str] = set()

    def visit(scope: GraphProto, outer: ChainMap[str, str]) -> None:
        local: dict[str, str] = {}
        for name in defined(scope):
            if name in local or not isinstance(name, str):
                raise ModelError(f"the tensor '{name}' is written twice or misnamed. Export the model again.")
            local[name] = names.fresh(name) if name in seen else name
            seen.add(local[name])
        visible = outer.new_child(local)

        def new_name(name: str) -> str:
            if name and name not in local and name not in outer:
                raise ModelError(f"the tensor '{name}' is read, but nothing makes it. Export the model again.")
            return name and (local.get(name) or outer[name])

        for node in scope.node:
            for operands in (node.input, node.output):
                if (renamed := [new_name(name) for name in operands]) != operands:
                    operands[:] = renamed
            for body in bodies(node):
                visit(body, visible)
        for value in (*scope.input, *scope.output):
            value.name = new_name(value.name)
        for tensor in scope.initializer:
            tensor.name = new_name(tensor.name)
        for value in scope.value_info:
            value.name = local.get(value.name, value.name)

    visit(main, ChainMap())
