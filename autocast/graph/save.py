"""Turns a model whose weights are on disk into a file, a whole proto, or the input of an ONNX Runtime session.

``onnx.save`` needs the whole model in memory. Here only the structure is serialised, and each weight is streamed into
its place a chunk at a time, either in the model's own file or in an external data file.

Saving never damages an existing model. Files are written as drafts and then renamed, in an order that leaves a loadable
model at the output path at every moment. A data file that another model points at is never overwritten.

The end of this file runs ONNX's strict checker on a result, and tells new faults from those of the source.
"""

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
from onnx import ModelProto, NodeProto, TensorProto, helper

from autocast.errors import AutocastError, ModelError, OutputError, brief
from autocast.files import Bytes, Drafts, is_utf8, same_file, write_whole
from autocast.graph import load, protos
from autocast.graph.weights import CHUNK_BYTES, Extent, Weights, is_on_disk, point_at
from autocast.log import warn

# The name of the external data file


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _free_data_path(path: Path) -> Path:
    """Return ``data_path``, or a numbered name if another model uses that, as a renamed older result does."""
    usual = data_path(path)
    if not is_utf8(usual.name):
        raise OutputError(f"{path}: ONNX can only name external data in UTF-8, which this name is not. Choose another.")
    if not usual.exists():
        return usual
    # A model that was put aside may have any name.
    files = [file for file in path.parent.iterdir() if file.is_file() and file.suffix not in (".data", ".partial")]
    others = [file for file in files if not _follows(file, path)]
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


def _files_of(model: Path) -> set[Path]:
    """Return the external data files of a model. A file that is no model has none."""
    with suppress(ModelError, OSError, ValueError):
        return {(model.parent / location).resolve() for location in load.external_locations(model)}
    return set()


# Writing

MAX_SINGLE_FILE = (1 << 31) - (1 << 20)  # protobuf's limit, less room for the tensors' headers
_ALIGNMENT = 4096  # bytes: a page, so that a runtime can map each tensor
_MOST_BYTES_TO_EMBED = 256 << 20  # chosen: they are held in memory twice
_SMALLEST_EXTERNAL = 1024  # bytes, which is the default of onnx.save too
_LOCATION_KEY = b"\x0a\x08location"  # the serialised key "location", which every tensor on disk has


class RuntimeModel(NamedTuple):
    """What ONNX Runtime needs to load a model."""

    serialised: bytes
    folder: Path | None  # under which all its external data lies; None if it has none


def _for_others(model: ModelProto) -> ModelProto:
    """Return a copy in the form that other programs get.

    A custom operator's subgraphs get back the names of their inputs and outputs. An inner tensor with an unnamed free
    axis is declared without a shape, because onnxslim 0.1.99 takes two such axes for equal, and drops an Expand.
    """
    model = protos.copy_of(model)
    for scope in protos.scopes(model.graph):
        for value in scope.value_info:
            if None in (protos.declared_shape(value.type) or ()):
                protos.forget_shape(value.type)
        for node in scope.node:
            if node.domain and protos.bodies(node):
                names = protos.Names(protos.all_value_names(model.graph))
                _share_outer_values(node, names)
                _restore_interface_names(node, names)
    return model


def _share_outer_values(node: NodeProto, names: protos.Names) -> None:
    """Make both decoders of a generation operator read the same outer values, as ONNX Runtime 1.32 requires.

    If they differ, each reads them all with a Reshape to [1, -1], which moves no data. That shape is computed from an
    input, so that these readers remain when the optimiser folds constants.
    """
    decoders = [attribute.g for attribute in node.attribute if attribute.name in ("decoder", "init_decoder")]
    reads = {frozenset(filter(None, protos.outer_names(body))) for body in decoders}
    if len(reads) < 2:
        return
    for body in decoders:
        row, sizes, shape = (names.fresh("shared") for _ in range(3))
        body.initializer.append(helper.make_tensor(row, TensorProto.INT64, [2], [1, -1]))
        body.node.add(op_type="Shape", input=[body.input[0].name], output=[sizes])
        body.node.add(op_type="Min", input=[sizes, row], output=[shape])
        for value in sorted(frozenset.union(*reads)):
            body.node.add(op_type="Reshape", input=[value, shape], output=[names.fresh("shared")])


def _restore_interface_names(node: NodeProto, names: protos.Names) -> None:
    noted = iter(protos.attribute(node, protos.INTERFACE_NAMES, ()))
    protos.remove_named(node.attribute, [protos.INTERFACE_NAMES])
    for body in protos.bodies(node):
        wanted = {value.name: name.decode() for value, name in zip((*body.input, *body.output), noted, strict=False)}
        # Where a Cast now writes an output, the Cast's input still has that output's name.
        displaced = {name: names.fresh(name) for name in protos.all_value_names(body) if name in wanted.values()}
        protos.rename_values(body, displaced | wanted)


def _tensors_on_disk(model: ModelProto) -> Iterator[TensorProto]:
    return filter(is_on_disk, protos.all_tensors(model))


def to_proto(model: ModelProto, weights: Weights) -> ModelProto:
    """Return a copy of the model that holds its weights in memory."""
    whole = _for_others(model)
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
    """Write the model, with external data if that is asked for or needed. ``data_file`` overrides ``data_path``."""
    model = _for_others(model)
    if external_data or data_file or is_too_large(model, weights):
        _save_with_data_file(model, weights, path, data_file)
    else:
        write_whole(path, _single_file(model, weights))


def for_runtime(model: ModelProto, weights: Weights) -> RuntimeModel:
    """Return the model for ONNX Runtime, which maps the weights from the files where they already lie."""
    weights.check_unchanged()
    model = _for_others(model)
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
    """Load into the proto the few tensors that lie on another Windows drive than the rest.

    All external data must lie under one folder, which two drives do not have. The alternative is to copy every weight
    to scratch space.
    """
    extents = weights.place(tensors)
    sizes: Counter[str] = Counter()
    for extent in extents:
        sizes[_drive(extent)] += extent.length
    minority = dict(sizes.most_common()[1:])
    if sum(minority.values()) <= _MOST_BYTES_TO_EMBED:
        for tensor, extent in zip(tensors, extents, strict=True):
            if _drive(extent) in minority:
                weights.load_into(tensor)


@dataclass(frozen=True)
class _Payload:
    """Stands for a tensor's bytes among the pieces of a model, until they are written."""

    tensor: TensorProto
    length: int

    def __len__(self) -> int:
        return self.length


def _single_file(model: ModelProto, weights: Weights) -> Iterator[Bytes]:
    """Yield the serialised model in chunks, with the bytes of each tensor on disk spliced in as its ``raw_data``."""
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


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    """Return the tensors that go in the data file, in the file's order."""
    tensors = []
    for scope in protos.scopes(model.graph):
        for tensor in scope.initializer:
            # Small weights go there too, except INT64 ones: those may be shapes, which inference must read.
            is_small_weight = len(tensor.raw_data) >= _SMALLEST_EXTERNAL and tensor.data_type != TensorProto.INT64
            if is_on_disk(tensor) or is_small_weight:
                tensors.append(tensor)
    for node in protos.all_nodes(model):
        tensors.extend(attribute.t for attribute in node.attribute if is_on_disk(attribute.t))
    return tensors


def _data_file(model: ModelProto, weights: Weights) -> Iterator[Bytes]:
    """Yield the content of the data file in chunks. Padding puts each tensor at an aligned offset."""
    padding = 0
    for tensor in _external_tensors(model):
        yield bytes(padding)
        yield from weights.raw(tensor) if is_on_disk(tensor) else [tensor.raw_data]
        padding = -weights.length(tensor) % _ALIGNMENT


def _pointing_at(data_file: Path, model: ModelProto, weights: Weights) -> bytes:
    """Return the serialised model, with its external data in ``data_file`` as ``_data_file`` lays it out."""
    copy = protos.copy_of(model)
    offset = 0
    for tensor in _external_tensors(copy):
        length = weights.length(tensor)
        point_at(tensor, data_file.name, (offset, length))
        offset += length + -length % _ALIGNMENT
    return copy.SerializeToString()


def _save_with_data_file(model: ModelProto, weights: Weights, path: Path, data_file: Path | None) -> None:
    with Drafts(path) as drafts:
        data_file = data_file or _free_data_path(path)
        new_data = drafts.write(_data_file(model, weights))
        new_model = drafts.write([_pointing_at(data_file, model, weights)])
        if path.exists() and data_file.exists():
            # Two files cannot be replaced at once, so an interim model points at a copy of the new data
            # meanwhile. A hard link would be faster, but ONNX refuses to load one.
            with new_data.open("rb") as file:
                interim_data = drafts.write(iter(lambda: file.read(CHUNK_BYTES), b""))
            interim_model = drafts.write([_pointing_at(interim_data, model, weights)])
            drafts.keep(interim_data)
            drafts.publish(interim_model, path)
        drafts.publish(new_data, data_file)
        drafts.publish(new_model, path)
        drafts.sweep()


# ONNX's strict checker

_UNCHECKED_DOMAIN = "autocast.unchecked"
_CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError)


def _checker_error(model: ModelProto, *, types_only: bool = False) -> str | None:
    """Return the message of ONNX's full check, or of strict type inference alone, or ``None`` if the model passes."""
    # The checker refuses operators that only a runtime knows, unless they have a custom domain.
    copy = protos.with_unknown_operators_in(_UNCHECKED_DOMAIN, model, onnx.defs.has)
    try:
        if types_only:
            for scope in protos.scopes(copy.graph):
                for value in (*scope.value_info, *scope.output):
                    protos.forget_shape(value.type)
            onnx.shape_inference.infer_shapes(copy, check_type=True, strict_mode=True)
        else:
            onnx.checker.check_model(copy, full_check=True)
    except _CHECKER_ERRORS as error:
        return brief(error)
    return None


def new_fault(result: ModelProto, source: ModelProto) -> str | None:
    """Return what the strict checker finds wrong in a result. An error that the source has too is only a warning."""
    result_error = _checker_error(result)
    if result_error is None:
        return None
    source_error = _checker_error(source)
    if source_error is None:
        return result_error
    # Both fail, but the source's error may hide a new type error in the result.
    type_error = _checker_error(result, types_only=True)
    if type_error and not _checker_error(source, types_only=True):
        return type_error
    warn(f"The source fails ONNX's strict checker, and so does the result: {source_error}.")
    return None


def check(result: ModelProto, source: ModelProto) -> None:
    """Raise if the conversion made the model invalid."""
    fault = new_fault(result, source)
    if fault:
        raise AutocastError(f"The converted model is not valid, which is a fault in autocast: {fault}.")
