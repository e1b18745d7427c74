"""What a model takes, and turning a user's array into exactly that type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir import protos
from autocast.ir.graph import Graph
from autocast.ir.protos import DeclaredShape, Dimension
from autocast.ir.weights import Array, numpy_type

# Values of NumPy's dtype.kind.
_TEXT_KINDS = "OSU"  # objects, bytes and Unicode
_NUMBER_KINDS = "biuf"  # booleans, signed and unsigned integers, and floats


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: DeclaredShape | None  # None where the rank is unknown
    required: bool = True
    is_sequence: bool = False


def inputs_of(graph: Graph) -> list[Input]:
    return [_describe_input(graph, name) for name in graph.inputs]


def _describe_input(graph: Graph, name: str) -> Input:
    declared = graph.declared[name]
    is_optional = declared.HasField("optional_type")
    unwrapped = declared.optional_type.elem_type if is_optional else declared
    tensor = protos.innermost(declared)
    element_type = tensor.tensor_type.elem_type
    # The models that are run for measuring take FP32 in place of 16-bit inputs, and round it themselves.
    if element_type in LOW_TYPES or not element_type:
        element_type = FLOAT
    return Input(
        name,
        numpy_type(element_type),
        protos.declared_shape(tensor),
        required=not is_optional and name not in graph.defaults,
        is_sequence=unwrapped.HasField("sequence_type"),
    )


def show(shape: Sequence[Dimension] | None) -> str:
    """A shape as messages write it, such as ``[batch, 3, ?]``."""
    if shape is None:
        return "any shape"
    return f"[{', '.join(map(_show_dimension, shape))}]"


def _show_dimension(dimension: Dimension) -> str:
    return "?" if dimension is None else str(dimension)


class Misfit(ValueError):
    """Values that the input's type cannot hold. ``where`` marks them, if only some are at fault."""

    def __init__(self, complaint: str, where: Array | None = None) -> None:
        super().__init__(complaint)
        self.where = where


def coerce(values: Array, dtype: np.dtype[Any]) -> Array:
    """The values in this type, in native byte order and C order. Raises ``Misfit`` if the type cannot hold them."""
    is_bf16 = values.dtype.kind == "V" and values.dtype.names is None and values.itemsize == 2
    if is_bf16:  # NumPy saves BF16 as anonymous bytes
        values = values.view(ml_dtypes.bfloat16).astype(np.float32)
    takes_strings = dtype.kind == "O"
    if takes_strings and values.dtype.kind in _TEXT_KINDS:
        texts = [_to_text(item) for item in values.flat]
        return np.array(texts, object).reshape(values.shape)
    if values.dtype != dtype and (takes_strings or values.dtype.kind not in _NUMBER_KINDS):
        wanted = "strings" if takes_strings else dtype.name
        raise Misfit(f"has the type {values.dtype}, but the model takes {wanted}. Save it as {wanted}.")
    if values.dtype.kind == "f":
        is_nan = np.isnan(values)
        if is_nan.any():
            raise Misfit("contains NaN. Remove or fix that sample.", is_nan)
    return _cast(values, dtype)


def _to_text(item: object) -> str:
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """The values in this type. A float type may round them but not overflow; any other must hold them exactly."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = np.require(values, dtype, ("C_CONTIGUOUS", "ALIGNED"))
        if values.dtype == dtype:
            return converted
        if dtype.kind == "f":
            lost = np.isinf(converted) & ~np.isinf(values)
        else:
            lost = converted != values
    if lost.any():
        raise Misfit(
            f"holds {values[lost].flat[0]}, which the model's type {dtype.name} cannot. Save it as {dtype.name}.",
            np.asarray(lost),
        )
    return converted
