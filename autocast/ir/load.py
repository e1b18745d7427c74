"""Reads a model's structure, and leaves its weights where they are."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import cast

from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import AttributeProto, ModelProto, TensorProto

from autocast.base.errors import ModelError, brief
from autocast.base.files import AnyPath
from autocast.ir import wire
from autocast.ir.protos import all_nodes
from autocast.ir.weights import SMALLEST_ON_DISK, Extent, Weights, embed, is_on_disk, numpy_type

ModelSource = AnyPath | ModelProto

_TOO_DEEP = f"its subgraphs are nested more than {wire.MAX_SUBGRAPH_DEPTH} deep, which is the limit."
_RAW_DATA, _FLOAT_DATA = 9, 4
_HAS_WHOLE_BYTES = {*range(1, 8), *range(9, 21)}  # the element types that are not strings or packed
_KNOWN_TYPES = frozenset(TensorProto.DataType.values())
_LEFT_IN_PLACE = "autocast:offset"


def read_model(source: ModelSource, weights: Weights) -> ModelProto:
    """A copy of the model whose large tensors are lazy ones of ``weights``. The caller's proto is left as it was."""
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
                embed(attribute.t, b"".join(weights.raw(attribute.t)))
    return model


def name_of(source: ModelSource) -> str:
    return "the model" if isinstance(source, ModelProto) else os.fspath(source)


def _tensors_in(message: Message, depth: int = 0) -> Iterator[TensorProto]:
    """Every tensor, those in functions and sparse tensors too."""
    if depth > 3 * wire.MAX_SUBGRAPH_DEPTH + 5:
        raise ModelError(_TOO_DEEP)
    for name in _HOLDERS[message.DESCRIPTOR.name]:
        held = getattr(message, name)
        for child in ([held] if message.HasField(name) else []) if isinstance(held, Message) else held:
            if isinstance(child, TensorProto):
                yield child
            else:
                yield from _tensors_in(child, depth + 1)


_HOLDERS = {
    "ModelProto": ("graph", "functions"),
    "FunctionProto": ("node",),
    "GraphProto": ("initializer", "sparse_initializer", "node"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "g", "graphs", "sparse_tensor"),
    "SparseTensorProto": ("values", "indices"),
}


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
        if len(raw := tensor.raw_data) >= SMALLEST_ON_DISK:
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
        if path.is_dir():
            raise ModelError("this is a folder. Give the .onnx file in it.")
        with path.open("rb") as file:
            if not (start := file.read(64)):
                raise ModelError("the file is empty. Copy or export it again.")
            _refuse_pointer(start, "the file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
                model, extents = _scan(buffer)
        locate = _locator(path)
        for tensor in _tensors_in(model):
            _check_header(tensor)
            if is_on_disk(tensor):
                entries = {entry.key: entry.value for entry in tensor.external_data}
                if entries.get(_LEFT_IN_PLACE) in extents:
                    extent = Extent(path.resolve(), *extents[entries[_LEFT_IN_PLACE]])
                else:
                    extent = _external_extent(tensor, entries, locate)
                _check_length(tensor, extent.length)
                weights.refer(tensor, extent)
                if extent.length < SMALLEST_ON_DISK:
                    embed(tensor, b"".join(weights.raw(tensor)))
    except OSError as error:
        raise ModelError(f"cannot read: {brief(error)}. Check the path.") from error
    return model


def _refuse_pointer(start: bytes, subject: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{subject} is a Git LFS pointer, not the data itself. Run 'git lfs pull'.")


def _scan(buffer: wire.Buffer) -> tuple[ModelProto, dict[str, tuple[int, int]]]:
    """The model without its large tensors' bytes, and the offset and length of each of those."""
    extents = {}

    def leave_in_place(whole: wire.Field) -> list[bytes]:
        payloads = [f for f in wire.fields(buffer, whole.body, whole.end) if f.number in (_RAW_DATA, _FLOAT_DATA)]
        if len(payloads) != 1 or payloads[0].wire_type != wire.LENGTH_DELIMITED:
            return [buffer[whole.body : whole.end]]
        payload = payloads[0]  # packed floats have the same bytes as raw data
        extents[str(payload.body)] = (payload.body, payload.end - payload.body)
        mark = TensorProto(data_location=TensorProto.EXTERNAL)
        mark.external_data.add(key=_LEFT_IN_PLACE, value=str(payload.body))
        return [buffer[whole.body : payload.start], buffer[payload.end : whole.end], mark.SerializeToString()]

    try:
        pieces = wire.replace_tensors(buffer, lambda f: f.end - f.body >= SMALLEST_ON_DISK, leave_in_place)
    except wire.TooDeepError:
        raise ModelError(_TOO_DEEP) from None
    except wire.WireError as error:
        raise ModelError("the file is truncated, or is not an ONNX model. Copy or export it again.") from error
    return _parse(b"".join(cast(list[bytes], pieces))), extents


def _locator(model_path: Path) -> Callable[[str], Path]:
    """Finds data files. A link may lead to where the model's own link does, as in Hugging Face's cache."""
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    found: dict[str, Path] = {}

    def locate(location: str) -> Path:
        if location in found:
            return found[location]
        outside = ModelError(
            f"its external data '{location}' lies outside the model's folder, which is refused. "
            "Put the data file beside the model."
        )
        if not isinstance(location, str) or "\0" in location:
            raise ModelError("the name of its external data file is damaged. Export it again.")
        if PureWindowsPath(location).anchor or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise outside
        path = next((home / location for home in homes if (home / location).is_file()), None)
        if path is None:
            raise ModelError(f"its external data file '{location}' is missing. Put it beside the model.")
        if not any(path.resolve().is_relative_to(home) for home in homes):
            raise outside
        with path.open("rb") as file:
            _refuse_pointer(file.read(64), f"its external data file '{location}'")
        return found.setdefault(location, path.resolve())

    return locate


def _external_extent(tensor: TensorProto, entries: dict[str, str], locate: Callable[[str], Path]) -> Extent:
    path = locate(entries.get("location", ""))
    size = path.stat().st_size
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or _expected_length(tensor)
        length = size - offset if length is None else length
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
    if tensor.data_type not in _HAS_WHOLE_BYTES:
        return None
    return math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize


def _check_header(tensor: TensorProto) -> None:
    if not tensor.data_type or tensor.data_type not in _KNOWN_TYPES or min(tensor.dims, default=0) < 0:
        raise ModelError(f"the weight '{tensor.name}' has an unknown type or shape. Export the model again.")
    if tensor.HasField("raw_data"):
        _check_length(tensor, len(tensor.raw_data))
    elif tensor.data_type == TensorProto.FLOAT and not is_on_disk(tensor):
        _check_length(tensor, 4 * len(tensor.float_data))


def _check_length(tensor: TensorProto, length: int) -> None:
    if _expected_length(tensor) not in (None, length):
        raise ModelError(
            f"the weight '{tensor.name}' has {length:,} bytes, which does not fit its shape "
            f"{list(tensor.dims)}. Export the model again."
        )
