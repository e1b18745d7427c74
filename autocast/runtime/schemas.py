"""Operator signatures, from ONNX or, for operators that only it knows, from ONNX Runtime."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx.defs

from autocast.runtime.library import onnxruntime


@dataclass(frozen=True)
class Signature:
    """The type variable of each operand, and the types that each variable allows."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: Mapping[str, frozenset[str]]
    standard: bool  # whether ONNX defines the operator, rather than ONNX Runtime

    def input(self, index: int) -> str:
        return _variable_at(self.inputs, index)

    def output(self, index: int) -> str:
        return _variable_at(self.outputs, index)

    def types(self, variable: str) -> frozenset[str]:
        """The types that a variable allows. A fixed type, such as ``tensor(int64)``, allows only itself."""
        return self.allowed.get(variable, frozenset([variable]))


def _variable_at(variables: tuple[str, ...], index: int) -> str:
    """The type variable of an operand. Operands past the last parameter repeat it, as variadic ones do."""
    if not variables:
        return ""
    return variables[min(index, len(variables) - 1)]


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    by_name = defaultdict(list)
    # ONNX Runtime has no public way to list its own operators.
    for schema in onnxruntime().capi._pybind_state.get_all_operator_schema():
        by_name[schema.domain, schema.name].append(schema)
    return dict(by_name)


def _runtime_schema(domain: str, op_type: str, opset: int) -> Any:
    """ONNX Runtime's newest schema of the operator that this opset has, or ``None``."""
    versions = _runtime_schemas().get((domain, op_type), ())
    available = [schema for schema in versions if schema.since_version <= opset]
    return max(available, key=lambda schema: schema.since_version, default=None)


@cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    """The operator's signature, or ``None`` if neither library knows it, as with a TensorRT plugin."""
    schema: Any
    standard = onnx.defs.has(op_type, opset, domain)
    if standard:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    else:
        schema = _runtime_schema(domain, op_type, opset)
    if schema is None:
        return None
    type_field = "type_str" if standard else "typeStr"  # the two libraries spell it differently
    inputs = tuple(getattr(parameter, type_field) for parameter in schema.inputs)
    outputs = tuple(getattr(parameter, type_field) for parameter in schema.outputs)
    allowed = {rule.type_param_str: frozenset(rule.allowed_type_strs) for rule in schema.type_constraints}
    return Signature(inputs, outputs, allowed, standard)
