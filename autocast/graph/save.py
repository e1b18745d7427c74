"""Writes a model one tensor at a time, so that the older output survives until the new one is whole."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import ModelProto, TensorProto

from autocast.errors import AutocastError, ModelError, OutputError, brief
from autocast.files import Bytes, Drafts, is_utf8, same_file, write_whole
from autocast.graph import load, protos
from autocast.graph.load import external_locations
from autocast.graph.weights import CHUNK_BYTES, Extent, Weights, is_on_disk, point_at
from autocast.log import warn

# Chooses the file for a model's external data, so that no other model loses its weights.


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def free_data_path(path: Path) -> Path:
    """``data_path``, or a numbered one if another model points at that, as an older result does once renamed."""
    usual = data_path(path)
    if not is_utf8(usual.name):
        raise OutputError(f"{path}: ONNX can only name external data in UTF-8, which this name is not. Choose another.")
    if not usual.exists():
        return usual
    others = [file for file in path.parent.iterdir() if _may_be_a_model(file) and not _follows(file, path)]
    owners = {file: model for model in sorted(others) for file in _files_of(model)}
    if usual.resolve() not in owners:
        return usual

    own_files = _files_of(path)
    numbered = (path.with_name(f"{path.name}.{number}.data") for number in itertools.count(2))
    unused = (file for file in numbered if not file.exists() or file.resolve() in own_files)
    free = next(file for file in unused if file.resolve() not in owners)
    warn(f"{owners[usual.resolve()].name} needs {usual.name}, so the weights of {path.name} go to {free.name}.")
    return free


def _follows(file: Path, output: Path) -> bool:
    """Whether the file is the output, or a link that will lead to the new one."""
    return file == output or (file.is_symlink() and not output.is_symlink() and same_file(file, output))


def _may_be_a_model(file: Path) -> bool:
    """Whether the file may be a model. One that was put aside may have any name."""
    return file.is_file() and file.suffix not in (".data", ".partial")


def _files_of(model: Path) -> set[Path]:
    with suppress(ModelError, OSError, ValueError):
        return {(model.parent / location).resolve() for location in external_locations(model)}
    return set()


# Writes a model one tensor at a time, so that the older output survives until the new one is whole.

MAX_SINGLE_FILE = (1 << 31) - (1 << 20)  # protobuf's limit, less room for the tensors' headers
_ALIGNMENT = 4096
_MOST_BYTES_TO_EMBED = 256 << 20  # chosen: they are held in memory twice
_SMALLEST_EXTERNAL = 1024
_LOCATION_KEY = b"\x0a\x08location"  # the serialised key "location", which every tensor on disk has


class RuntimeModel(NamedTuple):
    serialised: bytes
    folder: Path | None  # under which all its external data lies; None if it has none


class _Span(NamedTuple):
    """Where a tensor lies in the data file."""

    offset: int
    length: int


def _tensors_on_disk(model: ModelProto) -> Iterator[TensorProto]:
    return filter(is_on_disk, protos.all_tensors(model))


def to_proto(model: ModelProto, weights: Weights) -> ModelProto:
    """A copy that holds its weights."""
    whole = protos.copy_of(model)
    for tensor in _tensors_on_disk(whole):
        weights.load_into(tensor)
    return whole


def bytes_on_disk(model: ModelProto, weights: Weights) -> int:
    return sum(weights.length(tensor) for tensor in _tensors_on_disk(model))


def weight_bytes(model: ModelProto, weights: Weights) -> int:
    return sum(weights.length(tensor) for tensor in protos.all_tensors(model) if tensor.data_type != TensorProto.STRING)


def is_too_large(model: ModelProto, weights: Weights) -> bool:
    """Whether the model needs external data."""
    return model.ByteSize() + bytes_on_disk(model, weights) > MAX_SINGLE_FILE


def save(
    model: ModelProto, weights: Weights, path: Path, *, external_data: bool, data_file: Path | None = None
) -> None:
    """Write the model. With ``data_file``, the weights go there, and not to ``data_path``."""
    if external_data or data_file or is_too_large(model, weights):
        _save_with_data_file(model, weights, path, data_file)
    else:
        write_whole(path, _single_file(model, weights))


def for_runtime(model: ModelProto, weights: Weights) -> RuntimeModel:
    """The model as ONNX Runtime loads it, with its weights as external data in the files where they already lie."""
    weights.check_unchanged()
    model = protos.copy_of(model)
    tensors = list(_tensors_on_disk(model))
    if not tensors:
        return RuntimeModel(model.SerializeToString(), None)
    _embed_those_on_other_drives(tensors, weights)
    tensors = list(filter(is_on_disk, tensors))
    extents = weights.place(tensors)
    if len(set(map(_drive, extents))) > 1 or not all(is_utf8(extent.path) for extent in extents):
        extents = weights.place(tensors, in_scratch=True)  # ONNX takes only UTF-8 names
    files = {extent.path for extent in extents}
    folder = Path(os.path.commonpath([file.parent for file in files]))
    locations = {file: file.relative_to(folder).as_posix() for file in files}
    for tensor, extent in zip(tensors, extents, strict=True):
        point_at(tensor, locations[extent.path], (extent.offset, extent.length))
    return RuntimeModel(model.SerializeToString(), folder)


def _drive(extent: Extent) -> str:
    return extent.path.anchor


def _embed_those_on_other_drives(tensors: list[TensorProto], weights: Weights) -> None:
    """External data needs one folder, which Windows drives do not share. A few strays need not move all the rest."""
    extents = weights.place(tensors)
    sizes: Counter[str] = Counter()
    for extent in extents:
        sizes[_drive(extent)] += extent.length
    strays = dict(sizes.most_common()[1:])
    if sum(strays.values()) <= _MOST_BYTES_TO_EMBED:
        for tensor, extent in zip(tensors, extents, strict=True):
            if _drive(extent) in strays:
                weights.load_into(tensor)


@dataclass(frozen=True)
class _Payload:
    """Stands for a tensor's bytes among the pieces of a model, until they are written."""

    tensor: TensorProto
    length: int

    def __len__(self) -> int:
        return self.length


def _single_file(model: ModelProto, weights: Weights) -> Iterator[Bytes]:
    """The serialised model in chunks, with the bytes of each tensor on disk spliced in as its ``raw_data``."""
    skeleton = model.SerializeToString()

    def may_hold_tensor_on_disk(field: load.Field) -> bool:
        return skeleton.find(_LOCATION_KEY, field.body, field.end) >= 0

    def with_payload(field: load.Field) -> list[bytes | _Payload]:
        serialised = skeleton[field.body : field.end]
        tensor = TensorProto.FromString(serialised)
        if not is_on_disk(tensor):
            return [serialised]
        header = TensorProto.FromString(serialised)
        header.ClearField("external_data")
        header.ClearField("data_location")
        length = weights.length(tensor)
        return [header.SerializeToString(), load.field_header(load.RAW_DATA, length), _Payload(tensor, length)]

    for piece in load.replace_tensors(skeleton, may_hold_tensor_on_disk, with_payload):
        if isinstance(piece, _Payload):
            yield from weights.raw(piece.tensor)
        else:
            assert isinstance(piece, bytes)
            yield piece


def _belongs_in_data_file(initializer: TensorProto) -> bool:
    """Whether to store an initializer as external data.

    Small float weights go there too. Integers may be shapes, which inference must be able to read.
    """
    if is_on_disk(initializer):
        return True
    return len(initializer.raw_data) >= _SMALLEST_EXTERNAL and initializer.data_type != TensorProto.INT64


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    """The tensors that go in the data file, in the file's order."""
    tensors: list[TensorProto] = []
    for scope in protos.scopes(model.graph):
        tensors.extend(filter(_belongs_in_data_file, scope.initializer))
    for node in protos.all_nodes(model):
        tensors.extend(attribute.t for attribute in node.attribute if is_on_disk(attribute.t))
    return tensors


def _aligned_spans(tensors: list[TensorProto], weights: Weights) -> list[_Span]:
    spans = []
    end = 0
    for tensor in tensors:
        padding = -end % _ALIGNMENT
        span = _Span(end + padding, weights.length(tensor))
        spans.append(span)
        end = span.offset + span.length
    return spans


def _data_file(tensors: list[TensorProto], spans: list[_Span], weights: Weights) -> Iterator[Bytes]:
    """The content of the data file, in chunks."""
    end = 0
    for tensor, span in zip(tensors, spans, strict=True):
        yield bytes(span.offset - end)  # padding
        if is_on_disk(tensor):
            yield from weights.raw(tensor)
        else:
            yield tensor.raw_data
        end = span.offset + span.length


def _pointing_at(data_file: Path, model: ModelProto, spans: list[_Span]) -> bytes:
    """The serialised model, with its external data in ``data_file``."""
    copy = protos.copy_of(model)
    for tensor, span in zip(_external_tensors(copy), spans, strict=True):
        point_at(tensor, data_file.name, span)
    return copy.SerializeToString()


def _save_with_data_file(model: ModelProto, weights: Weights, path: Path, data_file: Path | None) -> None:
    tensors = _external_tensors(model)
    spans = _aligned_spans(tensors, weights)
    with Drafts(path) as drafts:
        data_file = data_file or free_data_path(path)
        new_data = drafts.write(_data_file(tensors, spans, weights))
        new_model = drafts.write([_pointing_at(data_file, model, spans)])
        if path.exists() and data_file.exists():
            # Two files cannot be replaced at once, so an interim model points at a copy of the new data
            # meanwhile. A hard link would be quicker, but ONNX refuses to load one.
            with new_data.open("rb") as file:
                interim_data = drafts.write(iter(lambda: file.read(CHUNK_BYTES), b""))
            interim_model = drafts.write([_pointing_at(interim_data, model, spans)])
            drafts.keep(interim_data)
            drafts.publish(interim_model, path)
        drafts.publish(new_data, data_file)
        drafts.publish(new_model, path)
        drafts.sweep()


# ONNX's strict checker, for models whose weights are on disk.

_UNCHECKED_DOMAIN = "autocast.unchecked"
_CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError)


def _checkable_copy(model: ModelProto) -> ModelProto:
    """A copy in which operators that only a runtime knows have a custom domain. The checker refuses them otherwise."""
    versions = protos.opsets(model)
    copy = protos.copy_of(model)
    copy.opset_import.add(domain=_UNCHECKED_DOMAIN, version=1)
    for node in protos.all_nodes(copy):
        if not onnx.defs.has(node.op_type, versions.get(node.domain, 1), node.domain):
            node.domain = _UNCHECKED_DOMAIN
    return copy


def _full_check_error(model: ModelProto) -> str | None:
    """The message of ONNX's full check, or ``None`` if the model passes."""
    copy = _checkable_copy(model)
    try:
        onnx.checker.check_model(copy, full_check=True)
    except _CHECKER_ERRORS as error:
        return brief(error)
    return None


def _type_check_error(model: ModelProto) -> str | None:
    """The message of strict type inference, which here ignores declared shapes, or ``None`` if the model passes."""
    copy = _checkable_copy(model)
    for scope in protos.scopes(copy.graph):
        for value in (*scope.value_info, *scope.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    try:
        onnx.shape_inference.infer_shapes(copy, check_type=True, strict_mode=True)
    except _CHECKER_ERRORS as error:
        return brief(error)
    return None


def new_fault(result: ModelProto, source: ModelProto) -> str | None:
    """What the strict checker finds in a result. An error that is only inherited from the source is a warning."""
    result_error = _full_check_error(result)
    if result_error is None:
        return None
    source_error = _full_check_error(source)
    if source_error is None:
        return result_error
    # Both fail, but the source's error may hide a new type error in the result.
    type_error = _type_check_error(result)
    if type_error and not _type_check_error(source):
        return type_error
    warn(f"The source fails ONNX's strict checker, and so does the result: {source_error}.")
    return None


def check(result: ModelProto, source: ModelProto) -> None:
    """Raise if the conversion made the model invalid."""
    fault = new_fault(result, source)
    if fault:
        raise AutocastError(f"The converted model is not valid, which is a fault in autocast: {fault}.")
