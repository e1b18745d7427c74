"""Random numbers inside a graph, read from a fixed table so that they are the same on every run and runtime."""

from __future__ import annotations

from onnx import TensorProto

from autocast.ir.builder import NodeBuilder
from autocast.ir.weights import Array

FIRST_OPSET = 11


def read_table(add: NodeBuilder, table: Array, shape: str, start: str, factor: str | None = None) -> str:
    """Add a tensor of this shape: the table from ``start`` on, repeated as needed, and times any ``factor``.

    Reshape reads a size of 0 as "as it is", so an empty axis gets one element here, which broadcasts.
    The table's length should be a prime, so that it does not line up with the tensor's rows.
    """
    shape = add("Where", add("Cast", shape, to=TensorProto.BOOL), shape, add.integers(1))
    length = add.integers([len(table)])
    end = add("Add", start, add.product(shape))
    repeats = add("Div", add("Add", end, length), length)
    values = add.constant(table) if factor is None else add("Mul", add.constant(table), factor)
    return add("Reshape", add("Slice", add("Tile", values, repeats), start, end), shape)
