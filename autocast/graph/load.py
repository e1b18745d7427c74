"""Reads a model's structure, and leaves its weights on disk.

``onnx.load`` holds a single-file model in memory at twice its size. This module instead walks protobuf's wire format to
find where each large tensor's bytes lie in the file, cuts those bytes out, and parses only the remaining skeleton. Each
such tensor, and each one in an external data file, becomes a lazy tensor of ``Weights``. ``save.py`` uses the same walk
in reverse, to splice the bytes back in as it writes.

A model file is untrusted input. Every length is checked against its shape and its file, external data must lie in the
model's folder, and nesting is limited. A failed check raises a ``ModelError`` whose text follows the model's name, as
in "model.onnx: the file is empty".
"""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, cast

from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, TensorProto

from autocast.errors import MissingModelError, ModelError, brief
from autocast.files import AnyPath
from autocast.graph.protos import all_nodes, all_tensors
from autocast.graph.weights import SMALLEST_ON_DISK, Extent, Weights, is_on_disk, numpy_type

# Protobuf's wire format

_MAX_SUBGRAPH_DEPTH = 24  # protobuf parses 100 levels of messages, and each subgraph takes three
_TOO_DEEP = f"its subgraphs are nested more than {_MAX_SUBGRAPH_DEPTH} deep, which is the limit."
_NOT_PROTOBUF = "the file is truncated, or is not an ONNX model. Copy or export it again."
_Buffer = bytes | mmap.mmap

# A field begins with a tag: the field's number, followed by three bits of wire type.
_WIRE_TYPE_BITS = 3
_WIRE_TYPE_MASK = 0b111
_VARINT = 0
_FIXED_64 = 1
_LENGTH_DELIMITED = 2
_FIXED_32 = 5

# A varint has seven bits in each byte, the lowest first. The top bit says that another byte follows.
_MAX_VARINT_BYTES = 10
_VALUE_MASK = 0x7F
_CONTINUES = 0x80

# Field numbers of TensorProto.
_FLOAT_DATA = 4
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


class Field(NamedTuple):
    """The position of one field in a serialised protobuf message."""

    number: int
    wire_type: int
    start: int  # the offset of its tag
    body: int  # the offset of its content, after the tag and any length
    end: int


def _read_varint(buffer: _Buffer, position: int, end: int) -> tuple[int, int]:
    """Return the number at ``position``, and the position after it. A NamedTuple would be too slow here."""
    value = 0
    for count in range(min(_MAX_VARINT_BYTES, end - position)):
        byte = buffer[position + count]
        value |= (byte & _VALUE_MASK) << (7 * count)
        if byte < _CONTINUES:
            return value, position + count + 1
    raise ModelError(_NOT_PROTOBUF)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > _VALUE_MASK:
        encoded.append((value & _VALUE_MASK) | _CONTINUES)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def field_header(number: int, length: int) -> bytes:
    """Return the bytes that precede the content of a length-delimited field."""
    tag = (number << _WIRE_TYPE_BITS) | _LENGTH_DELIMITED
    return _varint(tag) + _varint(length)


def _fields(buffer: _Buffer, start: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message in ``buffer[start:end]``, without reading their content."""
    while start < end:
        tag, body = _read_varint(buffer, start, end)
        number = tag >> _WIRE_TYPE_BITS
        wire_type = tag & _WIRE_TYPE_MASK
        if wire_type == _VARINT:
            _, field_end = _read_varint(buffer, body, end)
        elif wire_type == _LENGTH_DELIMITED:
            length, body = _read_varint(buffer, body, end)
            field_end = body + length
        elif wire_type == _FIXED_64:
            field_end = body + 8
        elif wire_type == _FIXED_32:
            field_end = body + 4
        else:
            raise ModelError(_NOT_PROTOBUF)
        if field_end > end or number == 0:
            raise ModelError(_NOT_PROTOBUF)
        yield Field(number, wire_type, start, body, field_end)
        start = field_end


def replace_tensors(
    buffer: _Buffer, should_enter: Callable[[Field], bool], replace: Callable[[Field], Sequence[Sized]]
) -> list[Sized]:
    """Split a serialised model into pieces, of which ``replace`` supplies those for each tensor.

    A field for which ``should_enter`` is false is copied as it is, with all the tensors in it. The other fields get a
    new header, because their length may have changed.
    """

    def split(kind: str, start: int, end: int, depth: int) -> list[Sized]:
        if depth > _MAX_SUBGRAPH_DEPTH + 1:  # the main graph is at depth 1
            raise ModelError(_TOO_DEEP)
        pieces: list[Sized] = []
        copied_up_to = start
        for field in _fields(buffer, start, end):
            if kind == "attribute" and field.number in _LISTS_OF_AN_ATTRIBUTE:
                break
            child = _CHILDREN[kind].get(field.number)
            if child is None or field.wire_type != _LENGTH_DELIMITED or not should_enter(field):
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


# Reading a model

ModelSource = AnyPath | ModelProto

_LFS_POINTER = b"version https://git-lfs"  # the start of the stub that a clone without Git LFS leaves
_IS_LFS_POINTER = "is a Git LFS pointer, not the data itself. Run 'git lfs pull'."
_FLOAT_BYTES = 4
_KNOWN_TYPES = frozenset(TensorProto.DataType.values())
# The element types that are neither strings nor packed into less than a byte.
_WHOLE_BYTE_TYPES = set(range(TensorProto.FLOAT, TensorProto.FLOAT8E5M2FNUZ + 1)) - {TensorProto.STRING}
_LEFT_IN_PLACE = "autocast:offset"  # the external data key that marks a tensor whose bytes stay in the model's file

# For each kind of message, the fields that can hold tensors.
_TENSOR_FIELDS = {
    "ModelProto": ("graph", "functions"),
    "FunctionProto": ("node",),
    "GraphProto": ("initializer", "sparse_initializer", "node"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "g", "graphs", "sparse_tensor"),
    "SparseTensorProto": ("values", "indices"),
}


class _Skeleton(NamedTuple):
    """A model without the bytes of its large tensors, and where in the model's file those bytes lie."""

    model: ModelProto
    extents: dict[str, Extent]  # by the value of each tensor's _LEFT_IN_PLACE entry


def read_model(source: ModelSource, weights: Weights) -> ModelProto:
    """Return a copy of the model whose large tensors are lazy tensors of ``weights``. The source is not changed."""
    if isinstance(source, ModelProto):
        model = _from_proto(source, weights)
    else:
        model = _from_file(Path(source), weights)
    if not model.graph.output or not model.opset_import:
        raise ModelError("this is not a whole ONNX model: it has no outputs or no opset. Export it again.")
    for node in all_nodes(model):
        for attribute in node.attribute:
            # Of all attributes, only a Constant's value may be external data.
            if node.op_type != "Constant" and attribute.type == AttributeProto.TENSOR and is_on_disk(attribute.t):
                weights.load_into(attribute.t)
    return model


def read_as_written(source: ModelSource, weights: Weights) -> ModelProto:
    """Return the model for a runtime, not normalized. Its sparse tensors and functions hold their own values."""
    model = read_model(source, weights)
    mappable = {tensor.external_data[0].value for tensor in all_tensors(model) if is_on_disk(tensor)}
    for tensor in _tensors_in(model):
        if is_on_disk(tensor) and tensor.external_data[0].value not in mappable:
            weights.load_into(tensor)
    return model


def external_locations(path: Path) -> set[str]:
    """Return the files that the model at this path names as its external data."""
    tensors = _tensors_in(_read_skeleton(path).model)
    entries = [entry for tensor in tensors for entry in tensor.external_data]
    return {entry.value for entry in entries if entry.key == "location" and isinstance(entry.value, str)}


def name_of(source: ModelSource) -> str:
    return "the model" if isinstance(source, ModelProto) else os.fspath(source)


def _tensors_in(message: Message, depth: int = 0) -> Iterator[TensorProto]:
    """Yield every tensor, including those in functions and sparse tensors, and refuse too deep a nesting."""
    if depth > _MAX_SUBGRAPH_DEPTH + 1:  # the main graph and the functions are at depth 1
        raise ModelError(_TOO_DEEP)
    for name in _TENSOR_FIELDS[message.DESCRIPTOR.name]:
        children = getattr(message, name)
        if isinstance(children, Message):  # the field is not a repeated one
            children = [children] if message.HasField(name) else []
        for child in children:
            if isinstance(child, TensorProto):
                yield child
            else:
                yield from _tensors_in(child, depth + isinstance(child, GraphProto | FunctionProto))


def _from_proto(source: ModelProto, weights: Weights) -> ModelProto:
    model = ModelProto()
    try:
        model.CopyFrom(source)
    except (DecodeError, EncodeError) as error:
        raise ModelError(f"it cannot be copied ({brief(error)}). Save it, and pass its path.") from error
    for tensor in _tensors_in(model):
        if is_on_disk(tensor):
            raise ModelError(f"the weight '{tensor.name}' is external data that was not loaded. Pass the model's path.")
        _check_header(tensor)
        raw = tensor.raw_data
        if len(raw) >= SMALLEST_ON_DISK:
            weights.spill(tensor, raw)
    return _parse(model.SerializeToString())  # only a new message gives the weights' memory back


def _parse(serialised: bytes) -> ModelProto:
    try:
        return ModelProto.FromString(serialised)
    except (DecodeError, UnicodeError) as error:
        raise ModelError(f"it is damaged, or is not an ONNX model, or {_TOO_DEEP} Copy or export it again.") from error


def _from_file(path: Path, weights: Weights) -> ModelProto:
    try:
        model, left_in_place = _read_skeleton(path)
        find_data_file = cache(partial(_find_data_file, path))
        for tensor in _tensors_in(model):
            _check_header(tensor)
            if not is_on_disk(tensor):
                continue
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if entries.get(_LEFT_IN_PLACE) in left_in_place:
                extent = left_in_place[entries[_LEFT_IN_PLACE]]
            else:
                extent = _external_extent(tensor, entries, find_data_file(entries.get("location", "")))
            _check_length(tensor, extent.length)
            weights.refer(tensor, extent)
            if extent.length < SMALLEST_ON_DISK:
                weights.load_into(tensor)
    except OSError as error:
        error_type = MissingModelError if isinstance(error, FileNotFoundError) else ModelError
        raise error_type(f"cannot read: {brief(error)}. Check the path.") from error
    return model


def _read_skeleton(path: Path) -> _Skeleton:
    if path.is_dir():
        raise ModelError("this is a folder. Give the .onnx file in it.")
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
        if not start:
            raise ModelError("the file is empty. Copy or export it again.")
        if start == _LFS_POINTER:
            raise ModelError(f"the file {_IS_LFS_POINTER}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
            return _parse_skeleton(buffer, path.resolve())


def _parse_skeleton(buffer: _Buffer, path: Path) -> _Skeleton:
    """Parse ``buffer``, the content of ``path``, with the bytes of each large tensor cut out and marked instead."""
    extents = {}

    def is_large(field: Field) -> bool:
        return field.end - field.body >= SMALLEST_ON_DISK

    def leave_in_place(tensor: Field) -> list[bytes]:
        own_fields = _fields(buffer, tensor.body, tensor.end)
        # Packed floats have the same bytes as raw data.
        payloads = [field for field in own_fields if field.number in (RAW_DATA, _FLOAT_DATA)]
        if len(payloads) != 1 or payloads[0].wire_type != _LENGTH_DELIMITED:
            return [buffer[tensor.body : tensor.end]]
        payload = payloads[0]
        key = str(payload.body)
        extents[key] = Extent(path, payload.body, payload.end - payload.body)
        marker = TensorProto(data_location=TensorProto.EXTERNAL)
        marker.external_data.add(key=_LEFT_IN_PLACE, value=key)
        before = buffer[tensor.body : payload.start]
        after = buffer[payload.end : tensor.end]
        return [before, after, marker.SerializeToString()]  # protobuf merges messages that are concatenated

    pieces = replace_tensors(buffer, is_large, leave_in_place)
    return _Skeleton(_parse(b"".join(cast(list[bytes], pieces))), extents)


def _find_data_file(model_path: Path, location: str) -> Path:
    """Return the resolved path of an external data file, and refuse one outside the model's folder.

    If the model is a symbolic link, as in Hugging Face's cache, the folder that it leads to is allowed as well.
    """
    if not isinstance(location, str) or "\0" in location:  # protobuf gives bytes for text that is not UTF-8
        raise ModelError("the name of its external data file is damaged. Export it again.")
    outside = ModelError(
        f"its external data '{location}' lies outside the model's folder, which is refused. "
        "Put the data file beside the model."
    )
    is_absolute = bool(PureWindowsPath(location).anchor)
    leads_upwards = os.path.normpath(location).split(os.sep)[0] == os.pardir
    if is_absolute or leads_upwards:
        raise outside
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    path = next(filter(Path.is_file, (folder / location for folder in folders)), None)
    if path is None:
        raise ModelError(f"its external data file '{location}' is missing. Put it beside the model.")
    if not any(map(path.resolve().is_relative_to, folders)):
        raise outside
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"its external data file '{location}' {_IS_LFS_POINTER}")
    return path.resolve()


def _external_extent(tensor: TensorProto, entries: dict[str, str], path: Path) -> Extent:
    """Return where in ``path`` a tensor lies. Without a stated length, its shape or the file's end sets it."""
    size = path.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or _expected_length(tensor)
        if length is None:
            length = size - offset
        if offset < 0 or length < 0:
            raise ValueError(entries)
    except ValueError:
        raise ModelError(f"the weight '{tensor.name}' has a damaged offset or length. Export it again.") from None
    if offset + length > size:
        raise ModelError(
            f"its external data file '{entries['location']}' is too short: it has {size:,} bytes, and "
            f"'{tensor.name}' ends at {offset + length:,}. Copy it again."
        )
    return Extent(path, offset, length)


def _expected_length(tensor: TensorProto) -> int | None:
    """Return the bytes that the tensor's shape needs, or ``None`` for strings and packed types."""
    if tensor.data_type not in _WHOLE_BYTE_TYPES:
        return None
    return math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize


def _check_header(tensor: TensorProto) -> None:
    """Refuse a tensor whose type or shape is invalid, or does not fit the values that it holds."""
    has_known_type = tensor.data_type != TensorProto.UNDEFINED and tensor.data_type in _KNOWN_TYPES
    if not has_known_type or min(tensor.dims, default=0) < 0:
        raise ModelError(f"the weight '{tensor.name}' has an unknown type or shape. Export the model again.")
    if tensor.HasField("raw_data"):
        _check_length(tensor, len(tensor.raw_data))
    elif tensor.data_type == TensorProto.FLOAT and not is_on_disk(tensor):
        _check_length(tensor, _FLOAT_BYTES * len(tensor.float_data))


def _check_length(tensor: TensorProto, length: int) -> None:
    if _expected_length(tensor) not in (None, length):
        raise ModelError(
            f"the weight '{tensor.name}' has {length:,} bytes, which does not fit its shape "
            f"{list(tensor.dims)}. Export the model again."
        )
