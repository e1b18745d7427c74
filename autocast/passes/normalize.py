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
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import onnx.defs
import onnx.inliner
import onnx.shape_inference
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, TypeProto, helper, numpy_helper

from autocast.errors import ModelError, brief
from autocast.graph.graph import Graph
from autocast.graph.load import ModelSource, name_of, read_model
from autocast.graph.operators import QUANTIZING, SCALE, Effect, operator
from autocast.graph.protos import (
    Names,
    all_nodes,
    all_value_names,
    attribute,
    bodies,
    defined_names,
    innermost,
    inputs_and_initializers,
    opsets,
    scopes,
    set_attribute,
)
from autocast.graph.weights import Array, Weights, is_on_disk
from autocast.runtime.providers import Signature, signature

# Rebuilds ``value_info`` from nothing, and carries types past the operators where ONNX stops.

Types = dict[str, TypeProto]
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)
# Element types by the names that schemas give them, such as "tensor(float)".
_ELEMENT_TYPES = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}


def annotate(model: ModelProto) -> None:
    """Replace the model's ``value_info`` with inferred types and shapes.

    Of the old ``value_info`` only the types are used, and only where nothing can be inferred.
    """
    declared: Types = {}
    for scope in scopes(model.graph):
        for value in scope.value_info:
            declared[value.name] = _without_shape(value.type)
        del scope.value_info[:]
    types = _infer_with_onnx(model)
    _fill_gaps(model.graph, types, declared, opsets(model))
    input_symbols = _input_symbols(model.graph)
    for scope in scopes(model.graph):
        _write_types(scope, types, input_symbols)


def _infer_with_onnx(model: ModelProto) -> Types:
    """The types that ONNX's inference finds. If it fails, those of the inputs, outputs and initializers."""
    inferred = model
    with suppress(*_INFERENCE_ERRORS):
        inferred = onnx.shape_inference.infer_shapes(model)
    types: Types = {}
    for scope in scopes(inferred.graph):
        for value in (*scope.value_info, *scope.output, *scope.input):
            if _is_known(value.type):
                types[value.name] = value.type
        for tensor in scope.initializer:
            types[tensor.name] = _tensor_type(tensor.data_type)
    return types


def _input_symbols(main: GraphProto) -> set[str]:
    """The dimension names of the model's inputs."""
    symbols: set[str] = set()
    for value in main.input:
        shape = innermost(value.type).tensor_type.shape
        symbols.update(dim.dim_param for dim in shape.dim)
    return symbols


def _write_types(scope: GraphProto, types: Types, input_symbols: set[str]) -> None:
    """Give a type to the scope's untyped inputs and outputs, and list its other values in ``value_info``."""
    for value in (*scope.input, *scope.output):
        if not _is_known(value.type) and value.name in types:
            value.type.CopyFrom(types[value.name])
            _drop_generated_symbols(value.type, input_symbols)
    outputs = {value.name for value in scope.output}
    for node in scope.node:
        for name in node.output:
            if name in types and name not in outputs:
                value = scope.value_info.add(name=name, type=types[name])
                _drop_generated_symbols(value.type, input_symbols)


def _tensor_type(element_type: int) -> TypeProto:
    return helper.make_tensor_type_proto(element_type, shape=None)


def _is_known(declared: TypeProto) -> bool:
    """Whether this is a tensor with an element type, or another kind of value, such as a sequence."""
    return bool(declared.tensor_type.elem_type) or declared.WhichOneof("value") not in (None, "tensor_type")


def _without_shape(declared: TypeProto) -> TypeProto:
    copy = TypeProto()
    copy.CopyFrom(declared)
    inner = innermost(copy)
    if inner.HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return copy


def _drop_generated_symbols(declared: TypeProto, input_symbols: set[str]) -> None:
    """Drop the dimension names that inference made up."""
    for dim in declared.tensor_type.shape.dim:
        if dim.dim_param and dim.dim_param not in input_symbols:
            dim.ClearField("dim_param")


def _fill_gaps(scope: GraphProto, types: Types, declared: Types, versions: Mapping[str, int]) -> None:
    """Add to ``types`` the values that ONNX's inference left out, one node at a time and without shapes."""
    for node in scope.node:
        subgraphs = bodies(node)
        for body in subgraphs:
            if node.op_type in ("Loop", "Scan"):
                _fill_body_inputs(node, body, types)
            _fill_gaps(body, types, declared, versions)
        if all(name in types or not name for name in node.output):
            continue
        if subgraphs:
            found = _types_from_body(node, subgraphs[0], types)
        else:
            found = _output_types(node, types, declared, versions.get(node.domain, 1))
        for name in filter(None, node.output):
            output_type = found.get(name) or declared.get(name)
            if output_type is not None and _is_known(output_type):
                types.setdefault(name, _without_shape(output_type))


def _fill_body_inputs(loop: NodeProto, body: GraphProto, types: Types) -> None:
    """Give the inputs of a Loop's or Scan's body the types of the node's inputs. The two lists align at their ends."""
    for body_input, node_input in zip(reversed(body.input), reversed(loop.input), strict=False):
        if node_input in types:
            types.setdefault(body_input.name, _without_shape(types[node_input]))


def _types_from_body(node: NodeProto, body: GraphProto, types: Types) -> Types:
    """The node's output types, taken from the outputs of its subgraph. The two lists align at their ends."""
    pairs = zip(reversed(node.output), reversed(body.output), strict=False)
    return {name: types[body_output.name] for name, body_output in pairs if body_output.name in types}


def _output_types(node: NodeProto, types: Types, declared: Types, opset: int) -> Types:
    """The output types of a node without subgraphs, as far as they can be found."""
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


def _types_of_tensorrt_quantizer(node: NodeProto, effect: Effect, input_types: Types, declared: Types) -> Types:
    """Dequantized values have their scale's type. Codes have the declared one, and are else taken for bytes."""
    if effect is Effect.QUANTIZE:
        return {name: _tensor_type(TensorProto.UINT8) for name in node.output if name not in declared}
    scale_type = input_types.get(node.input[SCALE], TypeProto()) if len(node.input) > SCALE else TypeProto()
    stated = attribute(node, "output_dtype")
    return dict.fromkeys(node.output, _tensor_type(stated) if stated else scale_type)


def _types_from_signature(node: NodeProto, op_signature: Signature, input_types: Types, declared: Types) -> Types:
    """The node's output types, from its operator's type constraints."""
    bound: Types = {}  # the type that the inputs give to each type variable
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


# Brings any valid model into the one form that all later stages assume.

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
