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

Feed = dict[str, Any]  # arrays, and lists of arrays for sequences


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: DeclaredShape | None  # None where the rank is unknown
    required: bool = True
    is_sequence: bool = False


def inputs_of(graph: Graph) -> list[Input]:
    found = []
    for name in graph.inputs:
        declared = graph.declared[name]
        optional = declared.HasField("optional_type")
        held = declared.optional_type.elem_type if optional else declared
        tensor = protos.innermost(declared)
        element = tensor.tensor_type.elem_type
        # Measured models take FP32 in place of 16-bit inputs, and round it themselves.
        dtype = numpy_type(FLOAT if element in LOW_TYPES or not element else element)
        required = not optional and name not in graph.defaults
        found.append(Input(name, dtype, protos.declared_shape(tensor), required, held.HasField("sequence_type")))
    return found


def show(shape: Sequence[Dimension] | None) -> str:
    return "any shape" if shape is None else f"[{', '.join('?' if d is None else str(d) for d in shape)}]"


class Misfit(ValueError):
    """Values that the input's type cannot hold. ``where`` marks them, if only some are at fault."""

    def __init__(self, complaint: str, where: Array | None = None) -> None:
        super().__init__(complaint)
        self.where = where


def coerce(values: Array, dtype: np.dtype[Any]) -> Array:
    """The values in this type, in native byte order and C order, or a ``Misfit``."""
    if values.dtype.kind == "V" and values.dtype.names is None and values.itemsize == 2:
        values = values.view(ml_dtypes.bfloat16).astype(np.float32)  # NumPy saves BF16 as anonymous bytes
    if dtype.kind == "O" and values.dtype.kind in "OSU":
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in values.flat]
        return np.array(texts, object).reshape(values.shape)
    if values.dtype != dtype and (values.dtype.kind not in "biuf" or dtype.kind == "O"):
        wanted = "strings" if dtype.kind == "O" else dtype.name
        raise Misfit(f"has the type {values.dtype}, but the model takes {wanted}. Save it as {wanted}.")
    if values.dtype.kind == "f" and (nan := np.isnan(values)).any():
        raise Misfit("contains NaN. Remove or mend that sample.", nan)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = np.require(values, dtype, ("C", "A"))
        if values.dtype == dtype:
            return converted
        lost = np.isinf(converted) & ~np.isinf(values) if dtype.kind == "f" else converted != values
    if lost.any():
        raise Misfit(
            f"holds {values[lost].flat[0]}, which the model's type {dtype.name} cannot. Save it as {dtype.name}.",
            np.asarray(lost),
        )
    return converted
