"""Brings any valid model into the one form that all later stages assume.

ONNX allows many ways to write one model, and exporters leave out or misstate much. After ``normalize``:

- Local functions are inlined, sparse tensors are dense, and each Constant holds a tensor.
- Nodes are in topological order.
- Every node has a name, and no two nodes or values share a name, even in different subgraphs.
- ``value_info`` is inferred afresh, and gives a type to every value for which one can be found.

ONNX's own inference stops at the first operator that it does not know, such as a contrib operator of ONNX Runtime or a
TensorRT plugin. The last part of this file carries element types on from there, one node at a time.

Stored plans refer to nodes by the names that are given here, so the naming must not change.
"""

from __future__ import annotations

import graphlib
import heapq
import math
import os
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from contextlib import suppress

import numpy as np
import onnx.defs
import onnx.inliner
import onnx.shape_inference
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    helper,
    numpy_helper,
)

from autocast.errors import ModelError, brief
from autocast.graph import protos
from autocast.graph.graph import Graph
from autocast.graph.load import ModelSource, name_of, read_model
from autocast.graph.operators import QUANTIZING, SCALE, Effect, operator
from autocast.graph.protos import Names, attribute, bodies, opsets, scopes
from autocast.graph.weights import Array, Weights, is_on_disk
from autocast.runtime.providers import Signature, signature

_MAX_DENSE_ELEMENTS = 1 << 28  # 1 GiB in FP32; a tiny sparse tensor may claim any shape
_ADDED_OPSET = 13
# The attributes with which a Constant can hold plain numbers, with the field and the type of those.
_PLAIN_CONSTANTS = {
    "value_float": ("f", np.float32),
    "value_floats": ("floats", np.float32),
    "value_int": ("i", np.int64),
    "value_ints": ("ints", np.int64),
}


def load_graph(source: ModelSource) -> Graph:
    """Read a file or a proto, and return its normalized graph."""
    if not isinstance(source, str | os.PathLike | ModelProto):
        raise ModelError(f"The model must be a path or an onnx.ModelProto, not {type(source).__name__}.")
    weights = Weights()
    try:
        model = read_model(source, weights)
        return Graph(normalize(model, weights), weights, source)
    except ModelError as error:
        raise type(error)(f"{name_of(source)}: {error}") from error


def normalize(model: ModelProto, weights: Weights) -> ModelProto:
    """Return the model in normal form. ``model`` itself may be changed."""
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        except Exception as error:  # the C++ inliner raises several unrelated types
            raise ModelError(f"its local functions cannot be inlined: {brief(error)}.") from error
    # A model of ai.onnx.ml operators alone lacks the default opset, which Casts and probes need.
    protos.import_domain(model, "", _ADDED_OPSET)
    model.graph.name = model.graph.name or "main"
    for scope in list(scopes(model.graph)):
        _make_constants_dense(scope, weights)
    for scope in reversed(list(scopes(model.graph))):
        _sort_nodes(scope)  # subgraphs first, because sorting a graph copies its nodes
    _name_nodes(model)
    _note_interface_names(model)
    _name_values(model.graph)
    _infer_types(model)
    return model


def _to_array(tensor: TensorProto, weights: Weights) -> Array:
    """Return the tensor's values. If it is on disk, it is first read into the proto."""
    if is_on_disk(tensor):
        weights.load_into(tensor)
    return numpy_helper.to_array(tensor)


def _to_dense(sparse: SparseTensorProto, weights: Weights) -> TensorProto:
    name = sparse.values.name
    values = _to_array(sparse.values, weights)
    indices = _to_array(sparse.indices, weights)
    if math.prod(sparse.dims) > _MAX_DENSE_ELEMENTS:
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
        protos.set_attribute(node, "value", tensor)


def _sort_nodes(scope: GraphProto) -> None:
    """Sort the nodes topologically. The earliest ready node always comes next, so few nodes move."""
    nodes = list(scope.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {}
    for index, node in enumerate(nodes):
        needs[index] = {producers[name] for name in protos.consumed_names(node) if name in producers}
    if all(max(needed, default=-1) < index for index, needed in needs.items()):
        return
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        raise ModelError(f"the graph '{scope.name}' has a cycle. Export the model again.") from None
    ordered = GraphProto()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        earliest = heapq.heappop(ready)
        sorter.done(earliest)
        ordered.node.append(nodes[earliest])
    del scope.node[:]
    scope.node.extend(ordered.node)


def _name_nodes(model: ModelProto) -> None:
    """Give every node a name of its own. Unnamed nodes get ModelOpt's names, so that its users' patterns match."""
    nodes = list(protos.all_nodes(model))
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


def _note_interface_names(model: ModelProto) -> None:
    """Note the names of the subgraphs' inputs and outputs on each custom operator, for ``save.py`` to restore."""
    for node in protos.all_nodes(model):
        if node.domain and bodies(node) and attribute(node, protos.INTERFACE_NAMES) is None:
            names = [value.name for body in bodies(node) for value in (*body.input, *body.output)]
            node.attribute.append(
                helper.make_attribute(protos.INTERFACE_NAMES, names, attr_type=AttributeProto.STRINGS)
            )


def _name_values(main: GraphProto) -> None:
    """Rename the values in subgraphs that repeat a name, and check that every value has one source."""
    names = Names(protos.all_value_names(main))
    seen: set[str] = set()

    def rename_scope(scope: GraphProto, outer: MutableMapping[str, str]) -> None:
        local: dict[str, str] = {}  # from old name to new, as in ``outer``
        for name in protos.defined_names(scope):
            if name in local or not isinstance(name, str):
                raise ModelError(f"the tensor '{name}' is written twice or misnamed. Export the model again.")
            local[name] = names.fresh(name) if name in seen else name
            seen.add(local[name])
        visible = ChainMap(local, outer) if outer else local  # a plain dict is much faster

        def new_name(name: str) -> str:
            if name and name not in visible:  # an optional operand that is left out has an empty name
                raise ModelError(f"the tensor '{name}' is read, but nothing makes it. Export the model again.")
            return name and visible[name]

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

    rename_scope(main, {})


# Type inference

_Types = dict[str, TypeProto]
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)
# Element types by the names that schemas give them, such as "tensor(float)".
_ELEMENT_TYPES = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}


def _infer_types(model: ModelProto) -> None:
    """Replace the model's ``value_info`` with inferred types and shapes.

    Of the old ``value_info`` only the types are used, and only where nothing can be inferred.
    """
    declared: _Types = {}
    for scope in scopes(model.graph):
        for value in scope.value_info:
            declared[value.name] = _without_shape(value.type)
        del scope.value_info[:]
    types = _infer_with_onnx(model)
    _fill_gaps(model.graph, types, declared, opsets(model))
    input_shapes = [protos.innermost(value.type).tensor_type.shape for value in model.graph.input]
    input_symbols = {dim.dim_param for shape in input_shapes for dim in shape.dim}  # inference makes up the others
    for scope in scopes(model.graph):
        _write_types(scope, types, input_symbols)


def _infer_with_onnx(model: ModelProto) -> _Types:
    """Return the types that ONNX's inference finds or, if it fails, those that the model declares."""
    inferred = model
    with suppress(*_INFERENCE_ERRORS):
        inferred = onnx.shape_inference.infer_shapes(model)
    types: _Types = {}
    for scope in scopes(inferred.graph):
        for value in (*scope.value_info, *scope.output, *scope.input):
            if _is_known(value.type):
                types[value.name] = value.type
        for tensor in scope.initializer:
            types[tensor.name] = _tensor_type(tensor.data_type)
    return types


def _write_types(scope: GraphProto, types: _Types, input_symbols: set[str]) -> None:
    """Give a type to the scope's untyped inputs and outputs, and list its other values in ``value_info``."""
    for value in (*scope.input, *scope.output):
        if not _is_known(value.type) and value.name in types:
            value.type.CopyFrom(types[value.name])
            protos.forget_symbols(value.type, keep=input_symbols)
    outputs = {value.name for value in scope.output}
    for node in scope.node:
        for name in node.output:
            if name in types and name not in outputs:
                value = scope.value_info.add(name=name, type=types[name])
                protos.forget_symbols(value.type, keep=input_symbols)


def _tensor_type(element_type: int) -> TypeProto:
    return helper.make_tensor_type_proto(element_type, shape=None)


def _is_known(declared: TypeProto) -> bool:
    """Whether this is a tensor with an element type, or another kind of value, such as a sequence."""
    return bool(declared.tensor_type.elem_type) or declared.WhichOneof("value") not in (None, "tensor_type")


def _without_shape(declared: TypeProto) -> TypeProto:
    copy = TypeProto()
    copy.CopyFrom(declared)
    protos.forget_shape(protos.innermost(copy))
    return copy


def _fill_gaps(scope: GraphProto, types: _Types, declared: _Types, versions: Mapping[str, int]) -> None:
    """Add to ``types`` the values that ONNX's inference left out, one node at a time and without shapes."""
    for node in scope.node:
        subgraphs = bodies(node)
        for body in subgraphs:
            if node.op_type in ("Loop", "Scan"):
                # The inputs of a node and of its body align at their ends, and so do their outputs.
                for inner, outer in zip(reversed(body.input), reversed(node.input), strict=False):
                    if outer in types:
                        types.setdefault(inner.name, _without_shape(types[outer]))
            _fill_gaps(body, types, declared, versions)
        if all(name in types or not name for name in node.output):
            continue
        if subgraphs and not node.domain:
            pairs = zip(reversed(node.output), reversed(subgraphs[0].output), strict=False)
            found = {outer: types[inner.name] for outer, inner in pairs if inner.name in types}
        else:
            found = _output_types(node, types, declared, versions.get(node.domain, 1))
        for name in filter(None, node.output):
            output_type = found.get(name) or declared.get(name)
            if output_type is not None and _is_known(output_type):
                types.setdefault(name, _without_shape(output_type))


def _output_types(node: NodeProto, types: _Types, declared: _Types, opset: int) -> _Types:
    """Return the output types of a node other than an If, Loop or Scan, as far as they can be found."""
    op_signature = signature(node.domain, node.op_type, opset)
    input_types = {name: _without_shape(types[name]) for name in node.input if name in types}
    if op_signature is None and node.domain == "trt":
        effect = operator(f"trt.{node.op_type}").effect
        if effect in QUANTIZING:
            return _types_of_tensorrt_quantizer(node, effect, input_types, declared)
    if op_signature is None:
        # A plugin's outputs are taken to have the type of its first input, unless the model says otherwise.
        first_type = next(iter(input_types.values()), TypeProto())
        return {name: first_type for name in node.output if not _is_known(declared.get(name, TypeProto()))}
    if op_signature.standard:
        with suppress(*_INFERENCE_ERRORS, KeyError):
            schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
            return onnx.shape_inference.infer_node_outputs(schema, node, input_types)
    return _types_from_signature(node, op_signature, input_types, declared)


def _types_of_tensorrt_quantizer(node: NodeProto, effect: Effect, input_types: _Types, declared: _Types) -> _Types:
    """Return the output types of one of TensorRT's Q/DQ operators, which have no schema.

    A dequantized value has its scale's type. A quantized value keeps its declared type, or is assumed to be UINT8.
    """
    if effect is Effect.QUANTIZE:
        return {name: _tensor_type(TensorProto.UINT8) for name in node.output if name not in declared}
    scale_type = input_types.get(node.input[SCALE], TypeProto()) if len(node.input) > SCALE else TypeProto()
    stated = attribute(node, "output_dtype")
    return dict.fromkeys(node.output, _tensor_type(stated) if stated else scale_type)


def _types_from_signature(node: NodeProto, op_signature: Signature, input_types: _Types, declared: _Types) -> _Types:
    """Return the node's output types, from its operator's type constraints."""
    bound: _Types = {}  # the type that the inputs give to each type variable
    for index, name in enumerate(node.input):
        if name in input_types:
            bound[op_signature.input(index)] = input_types[name]
    found = {}
    for index, name in enumerate(node.output):
        variable = op_signature.output(index)
        if variable in bound:
            found[name] = bound[variable]
            continue
        allowed = {_ELEMENT_TYPES.get(text, TensorProto.UNDEFINED) for text in op_signature.types(variable)}
        if len(allowed) == 1:
            found[name] = _tensor_type(allowed.pop())
            continue
        stash_type = attribute(node, "stash_type", TensorProto.FLOAT)
        if stash_type in allowed and index > 0:  # such as a normalization's mean and inverse deviation
            found[name] = _tensor_type(stash_type)
        elif name not in declared:
            candidates = (given for given in input_types.values() if given.tensor_type.elem_type in allowed)
            found[name] = next(candidates, TypeProto())
    return found
