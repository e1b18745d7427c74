"""Brings any valid model into the one form that all later stages assume.

It has no local functions and no sparse tensors; each Constant holds a tensor; nodes are in topological
order; no two nodes or values share a name, in any scope; and ``value_info`` is fresh.
"""

from __future__ import annotations

import graphlib
import heapq
import math
import os
from collections import ChainMap
from collections.abc import Iterator

import numpy as np
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper

from autocast.base.errors import ModelError, brief
from autocast.ir.graph import Graph
from autocast.ir.load import ModelSource, name_of, read_model
from autocast.ir.protos import (
    Names,
    all_nodes,
    all_value_names,
    attribute,
    bodies,
    defined_names,
    inputs_and_initializers,
    opsets,
    scopes,
    set_attribute,
)
from autocast.ir.weights import Array, Weights, is_on_disk
from autocast.transforms.prepare.infer_types import annotate

MAX_DENSE_ELEMENTS = 1 << 28
_ADDED_OPSET = 13
# The attributes with which a Constant can hold plain numbers, with the field and the type of those.
_PLAIN_CONSTANTS = {
    "value_float": ("f", np.float32),
    "value_floats": ("floats", np.float32),
    "value_int": ("i", np.int64),
    "value_ints": ("ints", np.int64),
}


def load_graph(source: ModelSource) -> Graph:
    """The normalized graph of a file or a proto."""
    if not isinstance(source, str | os.PathLike | ModelProto):
        raise ModelError(f"The model must be a path or an onnx.ModelProto, not {type(source).__name__}.")
    weights = Weights()
    try:
        model = read_model(source, weights)
        return Graph(normalize(model, weights), weights, source)
    except ModelError as error:
        raise type(error)(f"{name_of(source)}: {error}") from error


def normalize(model: ModelProto, weights: Weights) -> ModelProto:
    """The model in normal form. ``model`` itself may be changed."""
    if model.functions:
        model = _inline_functions(model)
    if "" not in opsets(model):
        # A model of ai.onnx.ml operators alone lacks the default opset, which Casts and probes need.
        model.opset_import.add(domain="", version=_ADDED_OPSET)
    model.graph.name = model.graph.name or "main"
    for scope in list(scopes(model.graph)):
        _make_constants_dense(scope, weights)
    for scope in reversed(list(scopes(model.graph))):
        _sort_nodes(scope)  # subgraphs first, because sorting a graph copies its nodes
    _name_nodes(model)
    _name_values(model.graph)
    annotate(model)
    return model


def _inline_functions(model: ModelProto) -> ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:  # the C++ inliner raises several unrelated types
        raise ModelError(f"its local functions cannot be inlined: {brief(error)}.") from error


def _to_array(tensor: TensorProto, weights: Weights) -> Array:
    """The tensor's values. If it is on disk, it is first read into the proto."""
    if is_on_disk(tensor):
        weights.load_into(tensor)
    return numpy_helper.to_array(tensor)


def _to_dense(sparse: SparseTensorProto, weights: Weights) -> TensorProto:
    name = sparse.values.name
    values = _to_array(sparse.values, weights)
    indices = _to_array(sparse.indices, weights)
    if math.prod(sparse.dims) > MAX_DENSE_ELEMENTS:
        raise ModelError(f"the sparse weight '{name}' has more than 2^28 elements, the limit.")
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:  # positions in the flattened tensor
            dense.reshape(-1)[indices] = values
        else:  # a row of coordinates for each value
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError) as error:
        raise ModelError(f"the sparse weight '{name}' is damaged: {brief(error)}.") from error
    return weights.tensor_of(dense, name)


def _make_constants_dense(scope: GraphProto, weights: Weights) -> None:
    """Store each constant as a dense tensor, and spell ONNX's own domain as ``""``."""
    scope.initializer.extend(_to_dense(sparse, weights) for sparse in scope.sparse_initializer)
    del scope.sparse_initializer[:]
    for node in scope.node:
        if node.domain == "ai.onnx":
            node.domain = ""
        if node.op_type != "Constant" or node.domain or len(node.attribute) != 1:
            continue
        form = node.attribute[0].name
        if form == "sparse_value":
            tensor = _to_dense(attribute(node, form), weights)
        elif form in _PLAIN_CONSTANTS:
            field, dtype = _PLAIN_CONSTANTS[form]
            tensor = weights.tensor_of(np.array(getattr(node.attribute[0], field), dtype))
        else:
            continue
        del node.attribute[:]
        set_attribute(node, "value", tensor)


def _consumed_names(node: NodeProto) -> Iterator[str]:
    """A node's inputs, and the values that its subgraphs take from outer scopes."""
    yield from node.input
    for body in bodies(node):
        local = set(inputs_and_initializers(body))
        consumed = [value.name for value in body.output]
        for inner in body.node:
            local.update(inner.output)
            consumed.extend(_consumed_names(inner))
        yield from (name for name in consumed if name not in local)


def _dependencies(nodes: list[NodeProto]) -> list[set[int]]:
    """For each node, the indices of the nodes whose outputs it consumes."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    dependencies = []
    for node in nodes:
        dependencies.append({producers[name] for name in _consumed_names(node) if name in producers})
    return dependencies


def _topological_order(dependencies: list[set[int]]) -> Iterator[int]:
    """Node indices, always taking the earliest node that is ready."""
    sorter = graphlib.TopologicalSorter(dict(enumerate(dependencies)))
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        earliest = heapq.heappop(ready)
        sorter.done(earliest)
        yield earliest


def _sort_nodes(scope: GraphProto) -> None:
    """Sort nodes topologically, moving as few as possible."""
    nodes = list(scope.node)
    dependencies = _dependencies(nodes)
    is_sorted = all(max(producers, default=-1) < index for index, producers in enumerate(dependencies))
    if is_sorted:
        return
    try:
        ordered = GraphProto(node=[nodes[index] for index in _topological_order(dependencies)])
    except graphlib.CycleError:
        raise ModelError(f"the graph '{scope.name}' has a cycle. Export the model again.") from None
    del scope.node[:]
    scope.node.extend(ordered.node)


def _name_nodes(model: ModelProto) -> None:
    """Give every node a name of its own. Unnamed nodes get ModelOpt's names, so that its users' patterns match."""
    nodes = list(all_nodes(model))
    taken = {node.name for node in nodes}
    number = len({node.name for node in model.graph.node})
    for node in nodes:
        if not node.name:
            while f"{node.op_type}_{number}" in taken:
                number += 1
            node.name = f"{node.op_type}_{number}"
            taken.add(node.name)

    names = Names(taken)
    seen = set()
    for node in nodes:
        # Protobuf gives bytes for text that is not UTF-8.
        if not isinstance(node.name, str) or not isinstance(node.op_type, str) or not isinstance(node.domain, str):
            raise ModelError("a node's name is not UTF-8 text. Export the model again.")
        if node.name in seen:
            node.name = names.fresh(node.name)
        seen.add(node.name)


def _name_values(main: GraphProto) -> None:
    """Rename the values in subgraphs that repeat a name, and check that every value has one source."""
    names = Names(all_value_names(main))
    seen: set[str] = set()

    def rename_scope(scope: GraphProto, outer: ChainMap[str, str]) -> None:
        local: dict[str, str] = {}  # from old name to new, as in ``outer``
        for name in defined_names(scope):
            if name in local or not isinstance(name, str):
                raise ModelError(f"the tensor '{name}' is written twice or misnamed. Export the model again.")
            local[name] = names.fresh(name) if name in seen else name
            seen.add(local[name])
        visible = outer.new_child(local)

        def new_name(name: str) -> str:
            if not name:  # an optional operand that is left out
                return name
            if name in local:  # much quicker than a look-up in ``visible``
                return local[name]
            if name in outer:
                return outer[name]
            raise ModelError(f"the tensor '{name}' is read, but nothing makes it. Export the model again.")

        for node in scope.node:
            for operands in (node.input, node.output):
                renamed = [new_name(name) for name in operands]
                if renamed != operands:
                    operands[:] = renamed
            for body in bodies(node):
                rename_scope(body, visible)
        for value in (*scope.input, *scope.output):
            value.name = new_name(value.name)
        for tensor in scope.initializer:
            tensor.name = new_name(tensor.name)
        for value in scope.value_info:
            value.name = local.get(value.name, value.name)

    rename_scope(main, ChainMap())
