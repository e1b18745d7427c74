"""Rebuilds ``value_info`` from nothing, and carries types past the operators where ONNX stops."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import onnx.defs
import onnx.shape_inference
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from autocast.ir.protos import attribute, bodies, innermost, opsets, scopes
from autocast.runtime.schemas import signature

Types = dict[str, TypeProto]
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)
_BY_SCHEMA_NAME = {f"tensor({name.lower()})": number for name, number in TensorProto.DataType.items()}


def annotate(model: ModelProto) -> None:
    declared = {v.name: _without_shape(v.type) for scope in scopes(model.graph) for v in scope.value_info}
    for scope in scopes(model.graph):
        del scope.value_info[:]
    inferred = model
    with suppress(*_INFERENCE_ERRORS):
        inferred = onnx.shape_inference.infer_shapes(model)
    types: Types = {}
    for scope in scopes(inferred.graph):
        types |= {v.name: v.type for v in (*scope.value_info, *scope.output, *scope.input) if _is_known(v.type)}
        types |= {t.name: helper.make_tensor_type_proto(t.data_type, None) for t in scope.initializer}
    _fill_gaps(model.graph, types, declared, opsets(model))
    symbols = {dim.dim_param for v in model.graph.input for dim in innermost(v.type).tensor_type.shape.dim}
    for scope in scopes(model.graph):
        listed = {value.name for value in scope.output}
        for value in (*scope.input, *scope.output):
            if not _is_known(value.type) and value.name in types:
                value.type.CopyFrom(types[value.name])
                _keep_only(symbols, value.type)
        for name in (name for node in scope.node for name in node.output):
            if name in types and name not in listed:
                _keep_only(symbols, scope.value_info.add(name=name, type=types[name]).type)


def _is_known(declared: TypeProto) -> bool:
    return bool(declared.tensor_type.elem_type) or declared.WhichOneof("value") not in (None, "tensor_type")


def _without_shape(declared: TypeProto) -> TypeProto:
    copy = TypeProto()
    copy.CopyFrom(declared)
    if innermost(copy).HasField("tensor_type"):
        innermost(copy).tensor_type.ClearField("shape")
    return copy


def _keep_only(symbols: set[str], declared: TypeProto) -> None:
    """Drop the dimension names that inference made up."""
    for dim in declared.tensor_type.shape.dim:
        if dim.dim_param and dim.dim_param not in symbols:
            dim.ClearField("dim_param")


def _fill_gaps(scope: GraphProto, types: Types, declared: Types, versions: Mapping[str, int]) -> None:
    for node in scope.node:
        for body in (nested := bodies(node)):
            if node.op_type in ("Loop", "Scan"):
                for value, source in zip(reversed(body.input), reversed(node.input), strict=False):
                    if source in types:
                        types.setdefault(value.name, _without_shape(types[source]))
            _fill_gaps(body, types, declared, versions)
        if all(name in types or not name for name in node.output):
            continue
        if nested:
            pairs = zip(reversed(node.output), reversed(nested[0].output), strict=False)
            found = {name: types[value.name] for name, value in pairs if value.name in types}
        else:
            found = _output_types(node, types, declared, versions.get(node.domain, 1))
        for name in filter(None, node.output):
            if (output := found.get(name) or declared.get(name)) is not None and _is_known(output):
                types.setdefault(name, _without_shape(output))


def _output_types(node: NodeProto, types: Types, declared: Types, opset: int) -> Types:
    known = signature(node.domain, node.op_type, opset)
    inputs = {name: _without_shape(types[name]) for name in node.input if name in types}
    if known is None:
        # A plugin's outputs are taken to have the type of its first input, unless the model says otherwise.
        guess = next(iter(inputs.values()), TypeProto())
        return {name: guess for name in node.output if not _is_known(declared.get(name, TypeProto()))}
    if known.standard:
        with suppress(*_INFERENCE_ERRORS, KeyError):
            schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
            return onnx.shape_inference.infer_node_outputs(schema, node, inputs)
    bound = {known.input(index): inputs[name] for index, name in enumerate(node.input) if name in inputs}
    found = {}
    for index, name in enumerate(node.output):
        allowed = known.types(variable := known.output(index))
        numbers = {_BY_SCHEMA_NAME.get(text, 0) for text in allowed}
        if variable in bound:
            found[name] = bound[variable]
        elif len(numbers) == 1:
            found[name] = helper.make_tensor_type_proto(numbers.pop(), None)
        elif attribute(node, "stash_type", TensorProto.FLOAT) in numbers and index > 0:
            found[name] = helper.make_tensor_type_proto(attribute(node, "stash_type", TensorProto.FLOAT), None)
        elif name not in declared:
            like = (t for t in inputs.values() if t.tensor_type.elem_type in numbers)
            found[name] = next(like, TypeProto())
    return found
