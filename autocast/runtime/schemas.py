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
    standard: bool

    def input(self, index: int) -> str:
        """Operands past the last parameter repeat it, as variadic ones do."""
        return self.inputs[min(index, len(self.inputs) - 1)] if self.inputs else ""

    def output(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)] if self.outputs else ""

    def types(self, variable: str) -> frozenset[str]:
        return self.allowed.get(variable, frozenset([variable]))


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    by_name = defaultdict(list)
    # ONNX Runtime has no public way to list its own operators.
    for schema in onnxruntime().capi._pybind_state.get_all_operator_schema():
        by_name[schema.domain, schema.name].append(schema)
    return dict(by_name)


@cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    """``None`` for an operator that nothing here knows, such as a TensorRT plugin."""
    schema: Any
    if standard := onnx.defs.has(op_type, opset, domain):
        schema = onnx.defs.get_schema(op_type, opset, domain)
    else:
        known = [s for s in _runtime_schemas().get((domain, op_type), ()) if s.since_version <= opset]
        if not known:
            return None
        schema = max(known, key=lambda s: s.since_version)
    attribute = "type_str" if standard else "typeStr"
    return Signature(
        tuple(getattr(parameter, attribute) for parameter in schema.inputs),
        tuple(getattr(parameter, attribute) for parameter in schema.outputs),
        {c.type_param_str: frozenset(c.allowed_type_strs) for c in schema.type_constraints},
        standard,
    )
