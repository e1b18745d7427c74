"""Protobuf's wire format, as far as is needed to keep weights out of memory.

A parser reads a whole file, and a serialiser needs the whole model. Here a serialised model is split
into pieces around its tensors, so that their bytes can be left on disk or streamed from it.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import NamedTuple

MAX_SUBGRAPH_DEPTH = 24
Buffer = bytes | mmap.mmap

# A field begins with a tag: the field's number, followed by three bits of wire type.
_WIRE_TYPE_BITS = 3
_WIRE_TYPE_MASK = 0b111
_VARINT = 0
_FIXED_64 = 1
LENGTH_DELIMITED = 2
_FIXED_32 = 5

# A varint has seven bits in each byte, the lowest first. The top bit says that another byte follows.
_MAX_VARINT_BYTES = 10
_VALUE_MASK = 0x7F
_CONTINUES = 0x80

# Field numbers of TensorProto.
FLOAT_DATA = 4
RAW_DATA = 9

# For each kind of message, the numbers of the fields that lead to tensors, and the kind that each holds.
_CHILDREN = {
    "model": {7: "graph"},  # graph
    "graph": {1: "node", 5: "tensor"},  # node, initializer
    "node": {5: "attribute"},  # attribute
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},  # t, g, graphs
}
# An attribute with floats, ints or strings holds no tensor, and may have millions of them, each a field.
_LISTS_OF_AN_ATTRIBUTE = (7, 8, 9)


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TooDeepError(WireError):
    """Subgraphs are nested beyond the limit."""


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int  # the offset of its tag
    body: int  # the offset of its content, after the tag and any length
    end: int


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    """The number at ``position``, and the position after it. A NamedTuple would be too slow for this inner loop."""
    value = 0
    for count in range(min(_MAX_VARINT_BYTES, end - position)):
        byte = buffer[position + count]
        value |= (byte & _VALUE_MASK) << (7 * count)
        if byte < _CONTINUES:
            return value, position + count + 1
    raise WireError("a number is cut short")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > _VALUE_MASK:
        encoded.append((value & _VALUE_MASK) | _CONTINUES)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def field_header(number: int, length: int) -> bytes:
    """The bytes that come before the content of a length-delimited field."""
    tag = (number << _WIRE_TYPE_BITS) | LENGTH_DELIMITED
    return _varint(tag) + _varint(length)


def fields(buffer: Buffer, start: int, end: int) -> Iterator[Field]:
    """The fields of the message in ``buffer[start:end]``, without reading their content."""
    while start < end:
        tag, body = _read_varint(buffer, start, end)
        number = tag >> _WIRE_TYPE_BITS
        wire_type = tag & _WIRE_TYPE_MASK
        if wire_type == _VARINT:
            _, field_end = _read_varint(buffer, body, end)
        elif wire_type == LENGTH_DELIMITED:
            length, body = _read_varint(buffer, body, end)
            field_end = body + length
        elif wire_type == _FIXED_64:
            field_end = body + 8
        elif wire_type == _FIXED_32:
            field_end = body + 4
        else:
            raise WireError("a field has an unknown type")
        if field_end > end or number == 0:
            raise WireError("a field is cut short")
        yield Field(number, wire_type, start, body, field_end)
        start = field_end


def replace_tensors(
    buffer: Buffer, matters: Callable[[Field], bool], replace: Callable[[Field], Sequence[Sized]]
) -> list[Sized]:
    """A serialised model as a list of pieces, in which ``replace`` gives the pieces of each tensor.

    A field for which ``matters`` is false is copied as it is, with all the tensors in it. The others get a new
    header, because their length may have changed.
    """

    def split(kind: str, start: int, end: int, depth: int) -> list[Sized]:
        if depth > MAX_SUBGRAPH_DEPTH + 1:  # the main graph is at depth 1
            raise TooDeepError
        pieces: list[Sized] = []
        copied_up_to = start
        for field in fields(buffer, start, end):
            if kind == "attribute" and field.number in _LISTS_OF_AN_ATTRIBUTE:
                break
            child = _CHILDREN[kind].get(field.number)
            if child is None or field.wire_type != LENGTH_DELIMITED or not matters(field):
                continue
            if child == "tensor":
                content = replace(field)
            else:
                child_depth = depth + 1 if child == "graph" else depth
                content = split(child, field.body, field.end, child_depth)
            pieces.append(buffer[copied_up_to : field.start])
            pieces.append(field_header(field.number, sum(map(len, content))))
            pieces.extend(content)
            copied_up_to = field.end
        pieces.append(buffer[copied_up_to:end])
        return pieces

    return split("model", 0, len(buffer), 0)
