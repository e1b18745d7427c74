"""ONNX's strict checker, for models whose weights are on disk."""

from __future__ import annotations

import onnx
from onnx import ModelProto

from autocast.base.errors import AutocastError, brief
from autocast.base.log import warn
from autocast.ir import protos

_ELSEWHERE = "autocast.unchecked"
_FAULTS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError)


def _fault(model: ModelProto, *, shapes: bool = True) -> str | None:
    model, versions = protos.copy_of(model), protos.opsets(model)
    model.opset_import.add(domain=_ELSEWHERE, version=1)
    for node in protos.all_nodes(model):
        if not onnx.defs.has(node.op_type, versions.get(node.domain, 1), node.domain):
            node.domain = _ELSEWHERE  # the checker refuses operators that only a runtime knows
    try:
        if shapes:
            onnx.checker.check_model(model, full_check=True)
        else:
            for scope in protos.scopes(model.graph):
                for value in (*scope.value_info, *scope.output):
                    if value.type.HasField("tensor_type"):
                        value.type.tensor_type.ClearField("shape")
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except _FAULTS as error:
        return brief(error)
    return None


def new_fault(result: ModelProto, source: ModelProto) -> str | None:
    """What the strict checker finds in a result, unless that is only inherited from its source."""
    if (fault := _fault(result)) is None or (inherited := _fault(source)) is None:
        return fault
    if (fault := _fault(result, shapes=False)) and not _fault(source, shapes=False):
        return fault
    warn(f"The source fails ONNX's strict checker, and so does the result: {inherited}.")
    return None


def check(result: ModelProto, source: ModelProto) -> None:
    if fault := new_fault(result, source):
        raise AutocastError(f"The converted model is not valid, which is a fault in autocast: {fault}.")
