"""ONNX's strict checker, for models whose weights are on disk."""

from __future__ import annotations

import onnx
from onnx import ModelProto

from autocast.base.errors import AutocastError, brief
from autocast.base.log import warn
from autocast.ir import protos

_UNCHECKED_DOMAIN = "autocast.unchecked"
_CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError)


def _checkable_copy(model: ModelProto) -> ModelProto:
    """A copy in which operators that only a runtime knows have a custom domain. The checker refuses them otherwise."""
    versions = protos.opsets(model)
    copy = protos.copy_of(model)
    copy.opset_import.add(domain=_UNCHECKED_DOMAIN, version=1)
    for node in protos.all_nodes(copy):
        if not onnx.defs.has(node.op_type, versions.get(node.domain, 1), node.domain):
            node.domain = _UNCHECKED_DOMAIN
    return copy


def _full_check_error(model: ModelProto) -> str | None:
    """The message of ONNX's full check, or ``None`` if the model passes."""
    copy = _checkable_copy(model)
    try:
        onnx.checker.check_model(copy, full_check=True)
    except _CHECKER_ERRORS as error:
        return brief(error)
    return None


def _type_check_error(model: ModelProto) -> str | None:
    """The message of strict type inference, which here ignores declared shapes, or ``None`` if the model passes."""
    copy = _checkable_copy(model)
    for scope in protos.scopes(copy.graph):
        for value in (*scope.value_info, *scope.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    try:
        onnx.shape_inference.infer_shapes(copy, check_type=True, strict_mode=True)
    except _CHECKER_ERRORS as error:
        return brief(error)
    return None


def new_fault(result: ModelProto, source: ModelProto) -> str | None:
    """What the strict checker finds in a result. An error that is only inherited from the source is a warning."""
    result_error = _full_check_error(result)
    if result_error is None:
        return None
    source_error = _full_check_error(source)
    if source_error is None:
        return result_error
    # Both fail, but the source's error may hide a new type error in the result.
    type_error = _type_check_error(result)
    if type_error and not _type_check_error(source):
        return type_error
    warn(f"The source fails ONNX's strict checker, and so does the result: {source_error}.")
    return None


def check(result: ModelProto, source: ModelProto) -> None:
    """Raise if the conversion made the model invalid."""
    fault = new_fault(result, source)
    if fault:
        raise AutocastError(f"The converted model is not valid, which is a fault in autocast: {fault}.")
