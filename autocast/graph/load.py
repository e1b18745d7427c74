"""Reads a model's structure, and leaves its weights where they are."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence, Sized
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, cast

from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto

from autocast.errors import MissingModelError, ModelError, brief
from autocast.files import AnyPath
from autocast.graph.protos import all_nodes, all_tensors, bodies
from autocast.graph.weights import SMALLEST_ON_DISK, Extent, Weights, is_on_disk, numpy_type

# Protobuf's wire format, as far as is needed to keep weights out of memory.
#
# A parser reads a whole file, and a serialiser needs the whole model. Here a serialised model is split into pieces
# around its tensors, so that their bytes can be left on disk or streamed from it.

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


# Reads a model's structure, and leaves its weights where they are.

ModelSource = AnyPath | ModelProto

_TOO_DEEP = f"its subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep, which is the limit."
# A subgraph lies three messages below its parent (node, attribute, graph). The rest is room for the two ends.
_MAX_MESSAGE_DEPTH = 3 * MAX_SUBGRAPH_DEPTH + 5
_FIRST_BYTES = 64  # enough to recognise a Git LFS pointer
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
    """A copy of the model whose large tensors are lazy ones of ``weights``. The caller's proto is left as it was."""
    if isinstance(source, ModelProto):
        model = _from_proto(source, weights)
    else:
        model = _from_file(Path(source), weights)
    if not model.graph.output or not model.opset_import:
        raise ModelError("this is not a whole ONNX model: it has no outputs or no opset. Export it again.")
    if _depth_of(model.graph) > MAX_SUBGRAPH_DEPTH:
        raise ModelError(_TOO_DEEP)
    for node in all_nodes(model):
        for attribute in node.attribute:
            # Of all attributes, only a Constant's value may be external data.
            if node.op_type != "Constant" and attribute.type == AttributeProto.TENSOR and is_on_disk(attribute.t):
                weights.load_into(attribute.t)
    return model


def read_as_written(source: ModelSource, weights: Weights) -> ModelProto:
    """The model, ready for a runtime but not normalized: sparse tensors and functions hold their own values."""
    model = read_model(source, weights)
    mappable = {tensor.external_data[0].value for tensor in all_tensors(model) if is_on_disk(tensor)}
    for tensor in _tensors_in(model):
        if is_on_disk(tensor) and tensor.external_data[0].value not in mappable:
            weights.load_into(tensor)
    return model


def external_locations(path: Path) -> set[str]:
    """The files that the model at this path names as its external data."""
    tensors = _tensors_in(_read_skeleton(path).model)
    entries = [entry for tensor in tensors for entry in tensor.external_data]
    return {entry.value for entry in entries if entry.key == "location" and isinstance(entry.value, str)}


def name_of(source: ModelSource) -> str:
    return "the model" if isinstance(source, ModelProto) else os.fspath(source)


def _depth_of(graph: GraphProto) -> int:
    return max((1 + _depth_of(body) for node in graph.node for body in bodies(node)), default=0)


def _tensors_in(message: Message, depth: int = 0) -> Iterator[TensorProto]:
    """Every tensor, those in functions and sparse tensors too."""
    if depth > _MAX_MESSAGE_DEPTH:
        raise ModelError(_TOO_DEEP)
    for name in _TENSOR_FIELDS[message.DESCRIPTOR.name]:
        children = getattr(message, name)
        if isinstance(children, Message):  # the field is not a repeated one
            children = [children] if message.HasField(name) else []
        for child in children:
            if isinstance(child, TensorProto):
                yield child
            else:
                yield from _tensors_in(child, depth + 1)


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
            _check_length(tensor, len(raw))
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
        data_files = _DataFiles(path)
        for tensor in _tensors_in(model):
            _check_header(tensor)
            if not is_on_disk(tensor):
                continue
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if entries.get(_LEFT_IN_PLACE) in left_in_place:
                extent = left_in_place[entries[_LEFT_IN_PLACE]]
            else:
                extent = _external_extent(tensor, entries, data_files)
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
        start = file.read(_FIRST_BYTES)
        if not start:
            raise ModelError("the file is empty. Copy or export it again.")
        _refuse_lfs_pointer(start, "the file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
            return _parse_skeleton(buffer, path.resolve())


def _refuse_lfs_pointer(start: bytes, subject: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{subject} is a Git LFS pointer, not the data itself. Run 'git lfs pull'.")


def _parse_skeleton(buffer: Buffer, path: Path) -> _Skeleton:
    """Parse ``buffer``, the content of ``path``, with the bytes of each large tensor cut out and marked instead."""
    extents = {}

    def is_large(field: Field) -> bool:
        return field.end - field.body >= SMALLEST_ON_DISK

    def leave_in_place(tensor: Field) -> list[bytes]:
        own_fields = fields(buffer, tensor.body, tensor.end)
        # Packed floats have the same bytes as raw data.
        payloads = [field for field in own_fields if field.number in (RAW_DATA, FLOAT_DATA)]
        if len(payloads) != 1 or payloads[0].wire_type != LENGTH_DELIMITED:
            return [buffer[tensor.body : tensor.end]]
        payload = payloads[0]
        key = str(payload.body)
        extents[key] = Extent(path, payload.body, payload.end - payload.body)
        marker = TensorProto(data_location=TensorProto.EXTERNAL)
        marker.external_data.add(key=_LEFT_IN_PLACE, value=key)
        before = buffer[tensor.body : payload.start]
        after = buffer[payload.end : tensor.end]
        return [before, after, marker.SerializeToString()]  # protobuf merges messages that are concatenated

    try:
        pieces = replace_tensors(buffer, is_large, leave_in_place)
    except TooDeepError:
        raise ModelError(_TOO_DEEP) from None
    except WireError as error:
        raise ModelError("the file is truncated, or is not an ONNX model. Copy or export it again.") from error
    model = _parse(b"".join(cast(list[bytes], pieces)))
    return _Skeleton(model, extents)


class _DataFiles:
    """Finds a model's external data files, and refuses those outside its folder.

    If the model is a link, as in Hugging Face's cache, the folder that it leads to is allowed as well.
    """

    def __init__(self, model_path: Path) -> None:
        self._folders = (model_path.parent.resolve(), model_path.resolve().parent)
        self._found: dict[str, Path] = {}

    def find(self, location: str) -> Path:
        """The resolved path for a tensor's ``location`` entry."""
        if location not in self._found:
            self._found[location] = self._search(location)
        return self._found[location]

    def _search(self, location: str) -> Path:
        if not isinstance(location, str) or "\0" in location:  # protobuf gives bytes for text that is not UTF-8
            raise ModelError("the name of its external data file is damaged. Export it again.")
        is_absolute = bool(PureWindowsPath(location).anchor)
        leads_upwards = os.path.normpath(location).split(os.sep)[0] == os.pardir
        if is_absolute or leads_upwards:
            raise _outside_folder(location)
        candidates = [folder / location for folder in self._folders]
        path = next(filter(Path.is_file, candidates), None)
        if path is None:
            raise ModelError(f"its external data file '{location}' is missing. Put it beside the model.")
        resolved = path.resolve()
        if not any(resolved.is_relative_to(folder) for folder in self._folders):
            raise _outside_folder(location)
        with path.open("rb") as file:
            _refuse_lfs_pointer(file.read(_FIRST_BYTES), f"its external data file '{location}'")
        return resolved


def _outside_folder(location: str) -> ModelError:
    return ModelError(
        f"its external data '{location}' lies outside the model's folder, which is refused. "
        "Put the data file beside the model."
    )


def _external_extent(tensor: TensorProto, entries: dict[str, str], data_files: _DataFiles) -> Extent:
    """Where a tensor's external data lies. Without a length, it is as long as its shape needs, or as the file."""
    path = data_files.find(entries.get("location", ""))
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
    """The bytes that the tensor's shape needs, or ``None`` for strings and packed types."""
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
