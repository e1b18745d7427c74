"""One reader for each kind of data file. To add a format, add a reader to ``READERS``."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from autocast.config import Options
from autocast.data import recordings
from autocast.data.columns import READ_ERRORS, Column, Header, Input, SharedFile, Source, inputs_of, select, spooled
from autocast.data.recordings import is_index, read_recording
from autocast.errors import AutocastError, CalibrationDataError, brief
from autocast.files import Spool
from autocast.graph.graph import Graph
from autocast.graph.weights import CHUNK_BYTES, Array

MAX_JSON_BYTES = 512 << 20
MAX_PROTO_BYTES = 512 << 20
TEST_DATA_INPUT = re.compile(r"input_(\d+)\.pb")
_FIRST_BYTES = 64  # enough to recognise a format
_SPECIAL_SAFETENSORS_TYPES: dict[str, type[np.generic]] = {"BF16": ml_dtypes.bfloat16, "BOOL": np.bool_}


@dataclass(frozen=True)
class Context:
    """What every reader needs: the model, and scratch space."""

    graph: Graph
    options: Options = field(default_factory=Options)
    may_be_left_out: Collection[str] = ()  # the state, and what else a rollout supplies
    spool: Spool = field(default_factory=Spool)

    @cached_property
    def inputs(self) -> Sequence[Input]:
        return inputs_of(self.graph)


class NotDataError(CalibrationDataError):
    """A valid file that is not calibration data. In a folder it is skipped."""


def _npy(path: Path, _: Context) -> Iterator[Source]:
    yield Source(str(path), {0: recordings.open_npy(path)})


def _npz(path: Path, context: Context) -> Iterator[Source]:
    names = {spec.name for spec in context.inputs}

    def key(name: str) -> str | int:
        """The name, or the position of an array that ``np.savez`` was given without a name."""
        unnamed = re.fullmatch(r"arr_([0-9]{1,9})", name)
        return int(unnamed[1]) if unnamed and name not in names else name

    def is_wanted(name: str) -> bool:
        return name in names or isinstance(key(name), int)

    columns = recordings.open_npz(path, context.spool, is_wanted)
    yield Source(str(path), {key(name): column for name, column in columns.items()})


class _Safetensor(Column):
    def __init__(self, header: Header, file: SharedFile, name: str) -> None:
        super().__init__(header)
        self._file = file
        self._name = name

    def read(self, rows: slice | None = None, axis: int = 0) -> Array:
        file = self._file.get()
        if rows is None or not self.header.bytes:
            values = file.get_tensor(self._name)[select(rows, axis)]
        else:
            values = file.get_slice(self._name)[select(rows, axis)]
        if self.header.bytes > CHUNK_BYTES:
            self.close()  # the file is mapped, and the pages that were read must not add up
        return np.asarray(values)

    def close(self) -> None:
        self._file.close()


def _safetensors_dtype(code: str, path: Path) -> np.dtype[Any]:
    """The NumPy type for a code such as ``F32``."""
    if code in _SPECIAL_SAFETENSORS_TYPES:
        return np.dtype(_SPECIAL_SAFETENSORS_TYPES[code])
    match = re.fullmatch(r"(?P<kind>[FIU])(?P<bits>8|16|32|64)", code)
    if match is None:
        raise CalibrationDataError(f"{path}: the type {code} is not supported. Save the data as float32.")
    item_bytes = int(match["bits"]) // 8
    return np.dtype(f"{match['kind'].lower()}{item_bytes}")


def _safetensors(path: Path, _: Context) -> Iterator[Source]:
    from safetensors import SafetensorError, safe_open

    columns: dict[str | int, Column] = {}
    shared = SharedFile(lambda: safe_open(path, "numpy"))
    try:
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                dtype = _safetensors_dtype(tensor.get_dtype(), path)
                header = Header(tuple(tensor.get_shape()), dtype)
                columns[name] = _Safetensor(header, shared, name)
    except SafetensorError as error:
        raise ValueError(str(error)) from error
    yield Source(str(path), columns)


def _read_bounded(path: Path, limit: int) -> bytes:
    """The file's bytes. A file of more than ``limit`` bytes is refused."""
    if path.stat().st_size > limit:
        raise CalibrationDataError(
            f"{path}: the file is larger than the limit of {limit >> 20} MiB for this format. "
            "Save the data as .npz, or as a folder of smaller files."
        )
    return path.read_bytes()


def _json_array(entry: Any, subject: str) -> Array:
    """One array of a Polygraphy feed. Polygraphy's own decoder would import PyTorch, and unpickle its tensors."""
    if not isinstance(entry, dict):
        return np.asarray(entry)
    if not isinstance(entry.get("array"), str):
        raise CalibrationDataError(
            f"{subject} is not a NumPy array (PyTorch tensors are pickles, which are never loaded). "
            "Save the inputs as NumPy arrays."
        )
    text = entry["array"]
    if text.startswith(recordings.NPY_MAGIC.decode("latin-1")):  # older releases wrote the bytes without base64
        raw = text.encode("latin-1")
    else:
        raw = base64.b64decode(text)
    return recordings.from_bytes(raw, subject)


def _are_polygraphy_feeds(feeds: list[Any], inputs: Sequence[Input]) -> bool:
    """Whether all are dicts, and the first names one of the inputs or holds an array in Polygraphy's encoding."""
    if not feeds or not all(isinstance(feed, dict) for feed in feeds):
        return False
    input_names = {spec.name for spec in inputs}
    for name, entry in feeds[0].items():
        is_encoded_array = isinstance(entry, dict) and ("array" in entry or "tensor" in entry)
        if name in input_names or is_encoded_array:
            return True
    return False


def _json(path: Path, context: Context) -> Iterator[Source]:
    """The feeds in a file from Polygraphy's ``--save-inputs``."""
    document = json.loads(_read_bounded(path, MAX_JSON_BYTES))
    if isinstance(document, dict) and "lst" in document:
        raise NotDataError(f"{path}: this holds Polygraphy's outputs. Give the file from --save-inputs.")
    feeds = document if isinstance(document, list) else [document]
    if not _are_polygraphy_feeds(feeds, context.inputs):
        raise NotDataError(f"{path}: this is not a list of Polygraphy feeds. Give the file from --save-inputs.")
    for number, feed in enumerate(feeds):
        label = f"{path}, feed {number}" if isinstance(document, list) else str(path)
        columns = {}
        for name, entry in feed.items():
            values = _json_array(entry, f"{label}: '{name}'")
            columns[name] = spooled(values, context.spool)
        yield Source(label, columns)


class _ProtoInput(NamedTuple):
    name: str  # empty if the file gives none
    column: Column | list[Column]


def _tensor_column(tensor: onnx.TensorProto, spool: Spool) -> Column:
    if tensor.data_location == onnx.TensorProto.EXTERNAL or not tensor.data_type:
        raise ValueError("it holds no tensor of its own")
    return spooled(numpy_helper.to_array(tensor), spool)


def _read_proto(path: Path, spool: Spool, *, is_sequence: bool) -> _ProtoInput:
    raw = _read_bounded(path, MAX_PROTO_BYTES)
    if is_sequence:
        sequence = onnx.SequenceProto.FromString(raw)
        return _ProtoInput("", [_tensor_column(tensor, spool) for tensor in sequence.tensor_values])
    tensor = onnx.TensorProto.FromString(raw)
    return _ProtoInput(tensor.name, _tensor_column(tensor, spool))


def _pb(path: Path, context: Context) -> Iterator[Source]:
    """One input of an ONNX test data set. It is keyed by position, unless it bears an input's name."""
    numbered = TEST_DATA_INPUT.fullmatch(path.name)
    position = int(numbered[1]) if numbered else 0
    required = [spec for spec in context.inputs if spec.required]
    is_sequence = position < len(required) and required[position].is_sequence
    name, column = _read_proto(path, context.spool, is_sequence=is_sequence)
    names_an_input = any(spec.name == name for spec in context.inputs)
    key = name if names_an_input else position
    yield Source(str(path), {key: column})


READERS: dict[str, Callable[[Path, Context], Iterator[Source]]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".safetensors": _safetensors,
    ".json": _json,
    ".pb": _pb,
}


def _detect_format(path: Path) -> str:
    """The file's key in ``READERS``. NumPy's formats are known by their first bytes, and the others by suffix."""
    with path.open("rb") as file:
        start = file.read(_FIRST_BYTES)
    if not start:
        raise CalibrationDataError(f"{path}: the file is empty. Save the data again.")
    if start.startswith(b"version https://git-lfs"):
        raise CalibrationDataError(f"{path}: this is a Git LFS pointer, not the data. Run 'git lfs pull'.")
    suffix = path.suffix.lower()
    if suffix == ".safetensors":  # it begins with a length, and so with any bytes
        return suffix
    if start.startswith(recordings.NPY_MAGIC):
        return ".npy"
    if start.startswith(recordings.ZIP_MAGIC):
        return ".npz"
    if suffix not in READERS:
        raise CalibrationDataError(
            f"{path}: this kind of file is not read (and pickles never are). Use one of {', '.join(READERS)}, "
            "JPEG or PNG."
        )
    return suffix


def read_file(path: Path, context: Context) -> list[Source]:
    """The sources in a data file of any supported format."""
    try:
        if is_index(path):
            return list(read_recording(path.parent, context.graph))
        reader = READERS[_detect_format(path)]
        return list(reader(path, context))
    except AutocastError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise CalibrationDataError(f"{path}: cannot read: {brief(error)}.") from error
    except (*READ_ERRORS, DecodeError, KeyError, TypeError) as error:
        raise CalibrationDataError(
            f"{path}: the file is truncated or damaged ({brief(error)}). Save or copy it again."
        ) from error
