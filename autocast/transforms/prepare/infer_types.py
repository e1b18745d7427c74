"""Rebuilds ``value_info`` from nothing, and carries types past the operators where ONNX stops."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import onnx.defs
import onnx.shape_inference
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from autocast.ir.operators import QUANTIZING, SCALE, Effect, operator
from autocast.ir.protos import attribute, bodies, innermost, opsets, scopes
from autocast.runtime.schemas import Signature, signature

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
