"""Reads one data file into sources: .npz, .npy, safetensors, Polygraphy's JSON, or ONNX test data (.pb).

Data files may come from anywhere, so no reader unpickles anything, and the formats that must be parsed whole have a
size limit. The other formats are only indexed here, and their values are read on demand. ``read_file`` picks the
reader, and turns any library's error into a message that names the file. To add a format, add a reader to ``READERS``.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from autocast.config import Options
from autocast.data import recordings
from autocast.data.columns import (
    READ_ERRORS,
    Column,
    Header,
    Input,
    OnDisk,
    Source,
    inputs_of,
    spooled,
    spooled_feed,
)
from autocast.data.recordings import is_index, read_recording
from autocast.errors import AutocastError, CalibrationDataError, brief
from autocast.files import Spool
from autocast.graph.graph import Graph
from autocast.graph.weights import Array

_MAX_PARSED_BYTES = 512 << 20  # of a JSON or protobuf file, which is held in memory several times over
TEST_DATA_INPUT = re.compile(r"input_(\d+)\.pb")
OTHER_WAYS = "You can also give a script.py whose load_data() yields the inputs, or use 'autocast record'."
_FIRST_BYTES = 64  # enough to recognise a format
_SPECIAL_SAFETENSORS_TYPES: dict[str, type[np.generic]] = {"BF16": ml_dtypes.bfloat16, "BOOL": np.bool_}


@dataclass(frozen=True)
class Context:
    """What every reader needs: the model, the options, and scratch space."""

    graph: Graph
    options: Options = field(default_factory=Options)
    may_be_left_out: Collection[str] = ()  # the inputs that rollout.py can supply, such as the state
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
        """Return the name, or the position of an array that ``np.savez`` was given without a name."""
        unnamed = re.fullmatch(r"arr_([0-9]{1,9})", name)
        return int(unnamed[1]) if unnamed and name not in names else name

    def is_wanted(name: str) -> bool:
        return name in names or isinstance(key(name), int)

    columns = recordings.open_npz(path, context.spool, is_wanted)
    yield Source(str(path), {key(name): column for name, column in columns.items()})


def _safetensors_dtype(code: str, path: Path) -> np.dtype[Any]:
    """Return the NumPy type for a safetensors code such as ``F32``."""
    if code in _SPECIAL_SAFETENSORS_TYPES:
        return np.dtype(_SPECIAL_SAFETENSORS_TYPES[code])
    match = re.fullmatch(r"(?P<kind>[FIU])(?P<bits>8|16|32|64)", code)
    if match is None:
        raise CalibrationDataError(f"{path}: the type {code} is not supported. Save the data as float32.")
    item_bytes = int(match["bits"]) // 8
    return np.dtype(f"{match['kind'].lower()}{item_bytes}")


def _safetensors(path: Path, _: Context) -> Iterator[Source]:
    """Index a safetensors file, which holds the length of its header, a header in JSON, and the raw arrays.

    The library only validates the header. Its reader maps the whole file, whose pages would accumulate in memory.
    """
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except SafetensorError as error:
        raise ValueError(str(error)) from error
    columns: dict[str | int, Column] = {}
    for name in sorted(entries.keys() - {"__metadata__"}):
        header = Header(tuple(entries[name]["shape"]), _safetensors_dtype(entries[name]["dtype"], path))
        columns[name] = OnDisk(header, path, start + entries[name]["data_offsets"][0])
    yield Source(str(path), columns)


def _read_bounded(path: Path) -> bytes:
    if path.stat().st_size > _MAX_PARSED_BYTES:
        raise CalibrationDataError(
            f"{path}: the file is larger than the limit of {_MAX_PARSED_BYTES >> 20} MiB for this format. "
            "Save the data as .npz, or as a folder of smaller files."
        )
    return path.read_bytes()


def _json_array(entry: Any, subject: str) -> Array:
    """Decode one array of a Polygraphy feed. Polygraphy 0.53's own decoder may import PyTorch and unpickle tensors."""
    if not isinstance(entry, dict):
        return np.asarray(entry)
    if not isinstance(entry.get("array"), str):
        raise CalibrationDataError(
            f"{subject} is not a NumPy array (PyTorch tensors are pickles, which are never loaded). "
            "Save the inputs as NumPy arrays."
        )
    text = entry["array"]
    # Files that early releases of Polygraphy saved hold the bytes of the .npy file as Latin-1, and not as base64.
    is_latin_1 = text.startswith(recordings.NPY_MAGIC.decode("latin-1"))
    return recordings.from_bytes(text.encode("latin-1") if is_latin_1 else base64.b64decode(text), subject)


def _are_polygraphy_feeds(feeds: list[Any], inputs: Sequence[Input]) -> bool:
    """Return whether all items are dicts, and the first names an input or holds an array in Polygraphy's encoding."""
    if not feeds or not all(isinstance(feed, dict) for feed in feeds):
        return False
    input_names = {spec.name for spec in inputs}
    for name, entry in feeds[0].items():
        is_encoded_array = isinstance(entry, dict) and ("array" in entry or "tensor" in entry)
        if name in input_names or is_encoded_array:
            return True
    return False


def _json(path: Path, context: Context) -> Iterator[Source]:
    """Read the feeds in a file from Polygraphy's ``--save-inputs``."""
    document = json.loads(_read_bounded(path))
    if isinstance(document, dict) and "lst" in document:
        raise NotDataError(f"{path}: this holds Polygraphy's outputs. Give the file from --save-inputs.")
    feeds = document if isinstance(document, list) else [document]
    if not _are_polygraphy_feeds(feeds, context.inputs):
        raise NotDataError(
            f"{path}: this is not a list of Polygraphy feeds. Give the file from --save-inputs. {OTHER_WAYS}"
        )
    for number, feed in enumerate(feeds):
        label = f"{path}, feed {number}" if isinstance(document, list) else str(path)
        arrays = {name: _json_array(entry, f"{label}: '{name}'") for name, entry in feed.items()}
        yield Source(label, spooled_feed(arrays, context.spool))


def _tensor_column(tensor: onnx.TensorProto, spool: Spool) -> Column:
    if tensor.data_location == onnx.TensorProto.EXTERNAL or not tensor.data_type:
        raise ValueError("it holds no tensor of its own")
    return spooled(numpy_helper.to_array(tensor), spool)


def _pb(path: Path, context: Context) -> Iterator[Source]:
    """Read one ``input_N.pb`` of an ONNX test data set. It is input number N, unless it has an input's name."""
    numbered = TEST_DATA_INPUT.fullmatch(path.name)
    position = int(numbered[1]) if numbered else 0
    required = [spec for spec in context.inputs if spec.required]
    if position < len(required) and required[position].is_sequence:
        tensors = onnx.SequenceProto.FromString(_read_bounded(path)).tensor_values
        yield Source(str(path), {position: [_tensor_column(tensor, context.spool) for tensor in tensors]})
    else:
        tensor = onnx.TensorProto.FromString(_read_bounded(path))
        key = tensor.name if tensor.name in context.graph.inputs else position
        yield Source(str(path), {key: _tensor_column(tensor, context.spool)})


READERS: dict[str, Callable[[Path, Context], Iterator[Source]]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".safetensors": _safetensors,
    ".json": _json,
    ".pb": _pb,
}


def first_bytes(path: Path) -> bytes:
    """Return the start of a file, which must be neither empty nor a placeholder for the data."""
    with path.open("rb") as file:
        start = file.read(_FIRST_BYTES)
    if not start:
        raise CalibrationDataError(f"{path}: the file is empty. Save the data again.")
    if start.startswith(b"version https://git-lfs"):
        raise CalibrationDataError(f"{path}: this is a Git LFS pointer, not the data. Run 'git lfs pull'.")
    return start


def _detect_format(path: Path) -> str:
    """Return the file's key in ``READERS``. NumPy's formats are known by their first bytes, the others by suffix."""
    start = first_bytes(path)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":  # this format begins with a length, whose bytes may look like another format's
        return suffix
    if start.startswith(recordings.NPY_MAGIC):
        return ".npy"
    if start.startswith(recordings.ZIP_MAGIC):
        return ".npz"
    if suffix not in READERS:
        raise CalibrationDataError(
            f"{path}: this kind of file is not read (and pickles never are). Use one of {', '.join(READERS)}, "
            f".txt, .jsonl, audio, JPEG or PNG. {OTHER_WAYS}"
        )
    return suffix


def read_file(path: Path, context: Context) -> list[Source]:
    """Return the sources in a data file of any supported format, or in the recording whose index it is."""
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
