"""One reader for each kind of data file. To add a format, add a reader to ``READERS``."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from autocast.base.errors import AutocastError, CalibrationDataError, brief
from autocast.base.files import Spool
from autocast.data import npy
from autocast.data.columns import READ_ERRORS, Column, Header, Source, select, spooled
from autocast.data.inputs import Input
from autocast.ir.weights import Array

MAX_JSON_BYTES = 512 << 20
MAX_PROTO_BYTES = 512 << 20
TEST_DATA_INPUT = re.compile(r"input_(\d+)\.pb")


@dataclass(frozen=True)
class Context:
    inputs: Sequence[Input]
    spool: Spool = field(default_factory=Spool)


class NotDataError(CalibrationDataError):
    """A sound file of another purpose. In a folder it is passed over."""


def _npy(path: Path, _: Context) -> Iterator[Source]:
    yield Source(str(path), {0: npy.open_npy(path)})


def _npz(path: Path, context: Context) -> Iterator[Source]:
    names = {spec.name for spec in context.inputs}

    def key(name: str) -> str | int:
        unnamed = re.fullmatch(r"arr_([0-9]{1,9})", name)
        return int(unnamed[1]) if unnamed and name not in names else name

    columns = npy.open_npz(path, context.spool, lambda name: name in names or isinstance(key(name), int))
    yield Source(str(path), {key(name): column for name, column in columns.items()})


class _Safetensor(Column):
    def __init__(self, header: Header, path: Path, name: str) -> None:
        super().__init__(header)
        self._path, self._name = path, name

    def read(self, rows: slice | None = None, axis: int = 0) -> Array:
        from safetensors import safe_open

        with safe_open(self._path, "numpy") as file:
            if rows is None or not self.header.bytes:
                return np.asarray(file.get_tensor(self._name)[select(rows, axis)])
            return np.asarray(file.get_slice(self._name)[select(rows, axis)])


def _safetensors(path: Path, _: Context) -> Iterator[Source]:
    from safetensors import SafetensorError, safe_open

    def dtype(code: str) -> np.dtype[Any]:
        special = {"BF16": ml_dtypes.bfloat16, "BOOL": np.bool_}
        if code not in special and not re.fullmatch(r"[FIU](8|16|32|64)", code):
            raise CalibrationDataError(f"{path}: the type {code} is not supported. Save the data as float32.")
        return np.dtype(special.get(code) or f"{code[0].lower()}{int(code[1:]) // 8}")

    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            headers = {name: Header(tuple(s.get_shape()), dtype(s.get_dtype())) for name, s in slices.items()}
    except SafetensorError as error:
        raise ValueError(str(error)) from error
    yield Source(str(path), {name: _Safetensor(header, path, name) for name, header in headers.items()})


def _within(path: Path, limit: int) -> bytes:
    if path.stat().st_size > limit:
        raise CalibrationDataError(
            f"{path}: the file is larger than the limit of {limit >> 20} MiB for this format. "
            "Save the data as .npz, or as a folder of smaller files."
        )
    return path.read_bytes()


def _json_array(entry: Any, subject: str) -> Array:
    """Polygraphy's own decoder would import PyTorch, and unpickle its tensors."""
    if not isinstance(entry, dict):
        return np.asarray(entry)
    if not isinstance(entry.get("array"), str):
        raise CalibrationDataError(
            f"{subject} is not a NumPy array (PyTorch tensors are pickles, which are never loaded). "
            "Save the inputs as NumPy arrays."
        )
    is_plain = entry["array"].startswith(npy.NPY_MAGIC.decode("latin-1"))  # as older releases wrote it
    return npy.from_bytes(entry["array"].encode("latin-1") if is_plain else base64.b64decode(entry["array"]), subject)


def _json(path: Path, context: Context) -> Iterator[Source]:
    document = json.loads(_within(path, MAX_JSON_BYTES))
    if isinstance(document, dict) and "lst" in document:
        raise NotDataError(f"{path}: this holds Polygraphy's outputs. Give the file from --save-inputs.")
    feeds = document if isinstance(document, list) else [document]
    names = {spec.name for spec in context.inputs}
    if not all(isinstance(feed, dict) for feed in feeds) or not any(
        name in names or (isinstance(entry, dict) and entry.keys() & {"array", "tensor"})
        for feed in feeds[:1]
        for name, entry in feed.items()
    ):
        raise NotDataError(f"{path}: this is not a list of Polygraphy feeds. Give the file from --save-inputs.")
    for number, feed in enumerate(feeds):
        label = f"{path}, feed {number}" if isinstance(document, list) else str(path)
        yield Source(label, {k: spooled(_json_array(v, f"{label}: '{k}'"), context.spool) for k, v in feed.items()})


def _proto_column(path: Path, spec: Input | None, spool: Spool) -> tuple[str, Column | list[Column]]:
    def column(tensor: onnx.TensorProto) -> Column:
        if tensor.data_location == onnx.TensorProto.EXTERNAL or not tensor.data_type:
            raise ValueError("it holds no tensor of its own")
        return spooled(numpy_helper.to_array(tensor), spool)

    raw = _within(path, MAX_PROTO_BYTES)
    if spec is not None and spec.is_sequence:
        return "", [column(tensor) for tensor in onnx.SequenceProto.FromString(raw).tensor_values]
    tensor = onnx.TensorProto.FromString(raw)
    return tensor.name, column(tensor)


def _pb(path: Path, context: Context) -> Iterator[Source]:
    """One input of an ONNX test data set. It is keyed by position, unless it bears an input's name."""
    numbered = TEST_DATA_INPUT.fullmatch(path.name)
    position = int(numbered[1]) if numbered else 0
    required = [spec for spec in context.inputs if spec.required]
    name, column = _proto_column(path, required[position] if position < len(required) else None, context.spool)
    yield Source(str(path), {name if any(spec.name == name for spec in context.inputs) else position: column})


READERS: dict[str, Callable[[Path, Context], Iterator[Source]]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".safetensors": _safetensors,
    ".json": _json,
    ".pb": _pb,
}


def read_file(path: Path, context: Context) -> list[Source]:
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if not start:
            raise CalibrationDataError(f"{path}: the file is empty. Save the data again.")
        if start.startswith(b"version https://git-lfs"):
            raise CalibrationDataError(f"{path}: this is a Git LFS pointer, not the data. Run 'git lfs pull'.")
        suffix = path.suffix.lower()
        if suffix != ".safetensors":  # which begins with a length, and so with any bytes
            suffix = ".npy" if start.startswith(npy.NPY_MAGIC) else ".npz" if start[:2] == npy.ZIP_MAGIC else suffix
        if suffix not in READERS:
            raise CalibrationDataError(
                f"{path}: this kind of file is not read (and pickles never are). Use one of {', '.join(READERS)}."
            )
        return list(READERS[suffix](path, context))
    except AutocastError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise CalibrationDataError(f"{path}: cannot read: {brief(error)}.") from error
    except (*READ_ERRORS, DecodeError, KeyError, TypeError) as error:
        raise CalibrationDataError(
            f"{path}: the file is truncated or damaged ({brief(error)}). Save or copy it again."
        ) from error
