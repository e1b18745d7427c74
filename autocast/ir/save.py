"""Writes a model one tensor at a time, so that the older output survives until the new one is whole."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, TensorProto

from autocast.base.files import Bytes, Drafts, write_whole
from autocast.ir import protos, wire
from autocast.ir.weights import CHUNK_BYTES, Weights, embed, is_on_disk, point_at

MAX_SINGLE_FILE = (1 << 31) - (1 << 20)  # protobuf's limit, less room for the tensors' headers
_ALIGNMENT = 4096
_SMALLEST_EXTERNAL = 1024
_RAW_DATA = 9
_ON_DISK_MARK = b"\x0a\x08location"


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def to_proto(model: ModelProto, weights: Weights) -> ModelProto:
    """A copy that holds its weights."""
    whole = protos.copy_of(model)
    for tensor in filter(is_on_disk, protos.all_tensors(whole)):
        embed(tensor, b"".join(weights.raw(tensor)))
    return whole


def bytes_on_disk(model: ModelProto, weights: Weights) -> int:
    return sum(map(weights.length, filter(is_on_disk, protos.all_tensors(model))))


def is_too_large(model: ModelProto, weights: Weights) -> bool:
    """Whether the model needs external data."""
    return model.ByteSize() + bytes_on_disk(model, weights) > MAX_SINGLE_FILE


def save(model: ModelProto, weights: Weights, path: Path, *, external_data: bool) -> None:
    if external_data or is_too_large(model, weights):
        _save_with_data_file(model, weights, path)
    else:
        write_whole(path, _single_file(model, weights))


def for_runtime(model: ModelProto, weights: Weights) -> tuple[bytes, Path | None]:
    """The serialised model, and the folder under which its external data lies."""
    model = protos.copy_of(model)
    placed = [(tensor, weights.place(tensor)) for tensor in filter(is_on_disk, protos.all_tensors(model))]
    if len({extent.path.anchor for _, extent in placed}) > 1:  # Windows drives share no folder
        placed = [(tensor, weights.place(tensor, in_scratch=True)) for tensor, _ in placed]
    files = {extent.path for _, extent in placed}
    folder = Path(os.path.commonpath([file.parent for file in files])) if files else None
    locations = {file: file.relative_to(folder or "").as_posix() for file in files}
    for tensor, extent in placed:
        point_at(tensor, locations[extent.path], (extent.offset, extent.length))
    return model.SerializeToString(), folder


@dataclass(frozen=True)
class _Payload:
    tensor: TensorProto
    length: int

    def __len__(self) -> int:
        return self.length


def _single_file(model: ModelProto, weights: Weights) -> Iterator[Bytes]:
    skeleton = model.SerializeToString()

    def with_payload(field: wire.Field) -> list[bytes | _Payload]:
        tensor, head = (TensorProto.FromString(skeleton[field.body : field.end]) for _ in range(2))
        if not is_on_disk(tensor):
            return [skeleton[field.body : field.end]]
        head.ClearField("external_data")
        head.ClearField("data_location")
        length = weights.length(tensor)
        return [head.SerializeToString(), wire.field_header(_RAW_DATA, length), _Payload(tensor, length)]

    for piece in wire.replace_tensors(
        skeleton, lambda f: skeleton.find(_ON_DISK_MARK, f.body, f.end) >= 0, with_payload
    ):
        if isinstance(piece, _Payload):
            yield from weights.raw(piece.tensor)
        else:
            assert isinstance(piece, bytes)
            yield piece


def _is_worth_moving(tensor: TensorProto) -> bool:
    """Small float weights go outside too; integers may be shapes, which inference must be able to read."""
    return is_on_disk(tensor) or (len(tensor.raw_data) >= _SMALLEST_EXTERNAL and tensor.data_type != TensorProto.INT64)


def _save_with_data_file(model: ModelProto, weights: Weights, path: Path) -> None:
    def movable(proto: ModelProto) -> list[TensorProto]:
        listed = [t for scope in protos.scopes(proto.graph) for t in scope.initializer if _is_worth_moving(t)]
        attached = (a.t for node in protos.all_nodes(proto) for a in node.attribute if is_on_disk(a.t))
        return [*listed, *attached]

    extents: list[tuple[int, int]] = []

    def data() -> Iterator[Bytes]:
        offset = 0
        for tensor in movable(model):
            yield bytes(padding := -offset % _ALIGNMENT)
            extents.append((offset + padding, weights.length(tensor)))
            yield from weights.raw(tensor) if is_on_disk(tensor) else [tensor.raw_data]
            offset = sum(extents[-1])

    def pointing_at(file: Path) -> list[bytes]:
        copy = protos.copy_of(model)
        for tensor, extent in zip(movable(copy), extents, strict=True):
            point_at(tensor, file.name, extent)
        return [copy.SerializeToString()]

    with Drafts(path) as drafts:
        new_data = drafts.write(data())
        new_model = drafts.write(pointing_at(data_path(path)))
        if path.exists() and data_path(path).exists():
            # Two files cannot be replaced at once, so an interim model points at a copy of the new data
            # meanwhile. A hard link would be quicker, but ONNX refuses to load one.
            with new_data.open("rb") as file:
                spare_data = drafts.write(iter(lambda: file.read(CHUNK_BYTES), b""))
            interim = drafts.write(pointing_at(spare_data))
            drafts.keep(spare_data)
            drafts.publish(interim, path)
        drafts.publish(new_data, data_path(path))
        drafts.publish(new_model, path)
        drafts.sweep()
