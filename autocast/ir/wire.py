"""Protobuf's wire format, as far as is needed to keep weights out of memory.

A parser reads a whole file, and a serialiser needs the whole model. Here a serialised model is split
into pieces around its tensors, so that their bytes can be left on disk or streamed from it.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import NamedTuple

MAX_SUBGRAPH_DEPTH = 24
LENGTH_DELIMITED = 2
Buffer = bytes | mmap.mmap

# For each kind of message, the fields that lead to tensors.
_ROUTES = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TooDeepError(WireError):
    """Subgraphs are nested beyond the limit."""


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    body: int
    end: int


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = 0
    for count in range(min(10, end - position)):
        byte = buffer[position + count]
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise WireError("a number is cut short")


def _varint(value: int) -> bytes:
    groups = [(value >> shift) & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def field_header(number: int, length: int) -> bytes:
    return _varint(number << 3 | LENGTH_DELIMITED) + _varint(length)


def fields(buffer: Buffer, start: int, end: int) -> Iterator[Field]:
    while start < end:
        tag, body = _read_varint(buffer, start, end)
        wire_type = tag & 7
        if wire_type == 0:
            stop = _read_varint(buffer, body, end)[1]
        elif wire_type == LENGTH_DELIMITED:
            length, body = _read_varint(buffer, body, end)
            stop = body + length
        elif wire_type in (1, 5):
            stop = body + (8 if wire_type == 1 else 4)
        else:
            raise WireError("a field has an unknown type")
        if stop > end or tag < 8:
            raise WireError("a field is cut short")
        yield Field(tag >> 3, wire_type, start, body, stop)
        start = stop


def replace_tensors(
    buffer: Buffer, matters: Callable[[Field], bool], replace: Callable[[Field], Sequence[Sized]]
) -> list[Sized]:
    """A model as pieces, with ``replace``'s for each tensor. Only fields that matter are entered."""

    def pieces(kind: str, start: int, end: int, depth: int) -> list[Sized]:
        if depth > MAX_SUBGRAPH_DEPTH + 1:
            raise TooDeepError
        result: list[Sized] = []
        copied = start
        for field in fields(buffer, start, end):
            child = _ROUTES[kind].get(field.number)
            if child is None or field.wire_type != LENGTH_DELIMITED or not matters(field):
                continue
            if child == "tensor":
                inner = replace(field)
            else:
                inner = pieces(child, field.body, field.end, depth + (child == "graph"))
            result += [buffer[copied : field.start], field_header(field.number, sum(map(len, inner))), *inner]
            copied = field.end
        return [*result, buffer[copied:end]]

    return pieces("model", 0, len(buffer), 0)
