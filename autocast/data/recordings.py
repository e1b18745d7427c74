"""Reads NumPy's array files, and the recordings of ``autocast record``, which consist of such files.

**Array files.** Calibration data may be larger than memory, and may be damaged or hold pickles. So ``np.load`` is not
used on it. Only the header of each .npy file or .npz member is read and checked, which gives the offset of its values.
The values are read later, one feed at a time, and nothing is ever unpickled.

**Recordings.** A recording is a folder that holds the feeds that an application gave to its ONNX Runtime sessions: an
index in ``recording.json``, and one .npy file for each distinct array. ``recorder/`` writes it, and
``docs/formats.md`` describes it. Each process of the application writes a subfolder, and reading merges them.

The index lists its models by the digests of their bytes. A model that was exported again has other bytes, so it is then
looked up by its file name and its interface. Version 1 of the format used a shorter digest, of samples of the bytes.
Such an entry can only be migrated once its model is at hand, so that happens when the model is looked up.
"""

from __future__ import annotations

import hashlib
import io
import os
import struct
import tokenize
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import asdict
from onnx import ModelProto

from autocast import stored
from autocast.data.columns import Column, Compressed, Header, OnDisk, SharedFile, Source
from autocast.errors import CalibrationDataError, UsageError, listing
from autocast.files import Spool
from autocast.graph.graph import Graph
from autocast.graph.weights import Array
from autocast.log import warn
from autocast.recorder.index import (
    ARRAYS,
    INDEX,
    PROCESS_PREFIX,
    VERSION,
    Call,
    Index,
    Link,
    Model,
    Tensor,
    choose,
    model_digest,
)

# Array files

_MAX_HEADER_BYTES = 10_000  # NumPy's own limit
_MAX_ARRAY_BYTES = 1 << 40
NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK"
_PREAMBLE_BYTES = 12  # before an .npy header: the magic string, the version and the header's length
_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's, ending in the lengths of its name and extras


def _read_header(stream: IO[bytes], size: int, subject: str) -> tuple[Header, int]:
    """Return the header of an .npy stream of ``size`` bytes, and the offset of its values."""
    # The read is bounded, so that a false header length costs nothing.
    start = io.BytesIO(stream.read(_PREAMBLE_BYTES + _MAX_HEADER_BYTES))
    try:
        major, _ = np.lib.format.read_magic(start)
        parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, fortran, dtype = parse(start, max_header_size=_MAX_HEADER_BYTES)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise CalibrationDataError(f"{subject} has a damaged or oversized .npy header. Save it again.") from error
    if dtype.hasobject:
        raise CalibrationDataError(
            f"{subject} holds pickled Python objects, which are never loaded. Save a dict of arrays with "
            "np.savez(file, **arrays), and samples of different shapes as a folder of .npz files."
        )
    header = Header(shape, dtype, fortran)
    is_negative = min(shape, default=0) < 0
    is_too_large = max((header.bytes, *shape)) > _MAX_ARRAY_BYTES
    if is_negative or is_too_large or not dtype.itemsize:
        raise CalibrationDataError(f"{subject} claims the shape {list(shape)}, beyond the limit of 1 TiB.")
    values_offset = start.tell()
    available = size - values_offset
    if header.bytes > available:
        raise CalibrationDataError(
            f"{subject} is truncated: the shape {list(shape)} needs {header.bytes:,} bytes, but there are "
            f"{available:,}. Save or copy it again."
        )
    return header, values_offset


def from_bytes(raw: bytes, subject: str) -> Array:
    """Return the array in the bytes of an .npy file."""
    header, offset = _read_header(io.BytesIO(raw), len(raw), subject)
    values = np.frombuffer(memoryview(raw)[offset : offset + header.bytes], header.dtype)
    return values.reshape(header.shape, order=header.order)


def open_npy(path: Path) -> Column:
    with path.open("rb") as file:
        header, offset = _read_header(file, path.stat().st_size, f"{path}: the array")
    return OnDisk(header, path, offset)


def open_npz(path: Path, spool: Spool, is_wanted: Callable[[str], bool]) -> dict[str, Column | list[Column]]:
    """Return the archive's arrays by name, without reading their values.

    A member that is not wanted may hold anything. Only its name is kept, for a note or a suggestion.
    """
    columns: dict[str, Column | list[Column]] = {}
    shared = SharedFile(lambda: zipfile.ZipFile(path))
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename
            if name.endswith("data.pkl"):
                raise CalibrationDataError(
                    f"{path}: this is a PyTorch pickle, which is never loaded. Save the tensors with np.savez."
                )
            if not name.endswith(".npy") or _is_macos_metadata(name):
                continue
            key = name.removesuffix(".npy")
            if not is_wanted(key):
                columns[key] = []
                continue
            is_compressed = member.compress_type != zipfile.ZIP_STORED
            size = member.file_size if is_compressed else min(member.file_size, member.compress_size)
            with archive.open(member) as stream:
                header, offset = _read_header(stream, size, f"{path}: '{key}'")
            if is_compressed:
                columns[key] = Compressed(header, shared, name, offset, spool)
            else:
                columns[key] = OnDisk(header, path, _content_offset(file, member) + offset)
    return columns


def _is_macos_metadata(member_name: str) -> bool:
    return member_name.startswith("__MACOSX/") or PurePosixPath(member_name).name.startswith("._")


def _content_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Return the offset of a member's content in the archive's file, which ``zipfile`` does not tell."""
    file.seek(member.header_offset)
    name_length, extras_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + int(name_length) + int(extras_length)


# Recordings

_VERSION_1_DIGITS = 16
_VERSION_1_BLOCKS = 64
_VERSION_1_BLOCK_BYTES = 1 << 20


def is_recording(path: Path) -> bool:
    """Return whether the path is a recording's folder."""
    return stored.is_ours(path / INDEX) or ((path / INDEX).is_file() and (path / ARRAYS).is_dir())


def is_index(path: Path) -> bool:
    """Return whether the path is the index file of a recording."""
    return path.name == INDEX and is_recording(path.parent)


class _Match(NamedTuple):
    """The entry of a recording that holds a model's feeds."""

    digest: str
    is_exact: bool  # false if only the name and the interface agree


@dataclass
class Recording:
    """An open recording. Its arrays stay on disk."""

    folder: Path
    index: Index
    files: dict[str, Path]  # of the arrays, by digest

    @staticmethod
    def open(folder: Path, prefix: str = PROCESS_PREFIX) -> Recording:
        """Read a recording, merged with its subfolders that begin with ``prefix``, which processes have written."""
        folders = [folder, *(path.parent for path in folder.glob(f"{prefix}*/{INDEX}"))]
        files = {path.stem: path for each in reversed(folders) for path in (each / ARRAYS).glob("*.npy")}
        try:
            earlier, *processes = (_read_index(each / INDEX, files) for each in folders)
        except UsageError as error:
            raise CalibrationDataError(str(error)) from error
        # Processes start in no fixed order, so they are sorted by their content to make the result reproducible.
        return Recording(folder, _merged([earlier, *sorted(processes, key=Index.text)]), files)

    def find(self, models: Mapping[str, Graph]) -> dict[str, _Match]:
        """Return the entry of each model that was recorded: by its bytes, or else by its name and its interface.

        An entry that has the bytes of one of the models is never matched to another by its name.
        """
        sources = {name: _source_of(graph) for name, graph in models.items()}
        digests = {name: model_digest(source) for name, source in sources.items()}
        if any(len(digest) == _VERSION_1_DIGITS for digest in self.index.models):
            old_digests = {digests[name]: _version_1_digest(source) for name, source in sources.items()}
            self.index = _renamed(self.index, old_digests)

        unclaimed = self.index.models.keys() - digests.values()
        matches = {}
        for name, graph in models.items():
            if digests[name] in self.index.models:
                matches[name] = _Match(digests[name], is_exact=True)
                continue
            alike = [digest for digest in unclaimed if _looks_like(self.index.models[digest], graph)]
            if len(alike) == 1:
                matches[name] = _Match(alike[0], is_exact=False)
        return matches

    def find_parts(self, models: Mapping[str, Graph]) -> dict[str, str]:
        """Return the digest of each model of a folder that has usable calls in the recording."""
        return {name: match.digest for name, match in self.find(models).items() if self._usable_calls(match.digest)}

    def _usable_calls(self, digest: str) -> list[Call]:
        """Return a model's calls without those whose inputs hold NaN, which a user cannot remove by hand."""
        model = self.index.models[digest]
        with_nan = [call for call in model.calls if any(_holds_nan(self.files[each.digest]) for each in call.tensors())]
        if with_nan:
            numbers = listing(str(call.number) for call in with_nan)
            warn(f"{self.folder}: skipping the calls of {model.name or 'the model'} that hold NaN: {numbers}.")
        return [call for call in model.calls if call not in with_nan]

    def sources(self, digest: str, label: str | None = None) -> Iterator[Source]:
        """Yield one feed for each usable call. Messages name the recording by ``label``, or else by its folder."""
        model = self.index.models[digest]
        for call in self._usable_calls(digest):
            columns: dict[str | int, Column | list[Column]] = {}
            for name, value in call.inputs.items():
                columns[name] = list(map(self._column, value)) if isinstance(value, list) else self._column(value)
            where = f"{label or self.folder}, call {call.number} of {model.name or 'the model'}"
            yield Source(where, columns, is_one_feed=True)

    def _column(self, tensor: Tensor) -> Column:
        return open_npy(self.files[tensor.digest])


class NotRecordedError(CalibrationDataError):
    """A recording has no feeds of this model."""


def read_recording(folder: Path, graph: Graph) -> Iterator[Source]:
    """Return the feeds that a recording holds for one model."""
    recording = Recording.open(folder)
    name = _file_name(graph)
    match = recording.find({name: graph}).get(name)
    if match is None:
        names = listing(model.name or "one from memory" for model in recording.index.models.values())
        raise NotRecordedError(
            f"{folder}: this model did not run while that was recorded. It has the feeds of {names or 'no model'}. "
            "Record a run that uses it, or convert the whole folder, whose parts share their feeds."
        )
    if not match.is_exact:
        warn(f"{folder} was recorded from other bytes than {name or 'this model'}, but has its interface. It is used.")
    return recording.sources(match.digest)


@lru_cache(maxsize=1 << 14)
def _holds_nan(path: Path) -> bool:
    """Return whether an array file holds NaN. Its name is a digest of its content, so the answer can be cached."""
    with suppress(OSError, ValueError, EOFError):  # a damaged file gets its message when it is read as data
        values = np.load(path, mmap_mode="r")
        return values.dtype.kind == "f" and bool(np.isnan(values).any())
    return False


def _source_of(graph: Graph) -> str | bytes:
    """Return the path of the model, or its bytes if it was given in memory."""
    assert graph.source is not None
    if isinstance(graph.source, ModelProto):
        return graph.source.SerializeToString()
    return os.fspath(graph.source)


def _file_name(graph: Graph) -> str:
    assert graph.source is not None
    return "" if isinstance(graph.source, ModelProto) else os.path.basename(graph.source)


def _looks_like(model: Model, graph: Graph) -> bool:
    """Return whether a recorded model has the graph's interface, and its file name if both have one."""
    name = _file_name(graph)
    has_the_interface = model.outputs == graph.outputs and set(model.inputs) <= set(graph.inputs)
    return has_the_interface and (model.name == name or not model.name or not name)


def _version_1_digest(source: str | bytes) -> str:
    """Return the digest of version 1: the size and evenly spaced blocks of the model and of its usual data files."""
    parts = [source]
    if isinstance(source, str):
        parts += filter(os.path.isfile, [f"{source}_data", f"{source}.data"])
    digest = hashlib.sha256()
    for part in parts:
        with io.BytesIO(part) if isinstance(part, bytes) else open(part, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            digest.update(str(size).encode())
            for start in range(0, size, max(_VERSION_1_BLOCK_BYTES, size // _VERSION_1_BLOCKS)):
                file.seek(start)
                digest.update(file.read(_VERSION_1_BLOCK_BYTES))
    return digest.hexdigest()[:_VERSION_1_DIGITS]


def _renamed(index: Index, old_digests: Mapping[str, str]) -> Index:
    """Return the index with version 1 entries moved to today's digests, which are the keys of ``old_digests``.

    Models that shared an old digest each get its calls. A model that was recorded again since gets both entries.
    """
    renamed = Index()
    new_digests = defaultdict(list)
    for new, old in old_digests.items():
        if old in index.models:
            renamed.models[new] = index.models[old]
            new_digests[old].append(new)
    for link in index.links:
        for producer in new_digests.get(link.producer, [link.producer]):
            for consumer in new_digests.get(link.consumer, [link.consumer]):
                renamed.links.add(link._replace(producer=producer, consumer=consumer))
    others = {digest: model for digest, model in index.models.items() if digest not in new_digests}
    return _merged([renamed, Index(others)])


def _merged(indexes: Sequence[Index]) -> Index:
    """Join indexes. A model's calls are numbered on from one index to the next, and equal feeds are kept once."""
    merged = Index()
    for index in indexes:
        merged.links |= index.links
        for digest, model in index.models.items():
            whole = merged.models.setdefault(digest, replace(model, total_calls=0, calls=[]))
            whole.calls += [replace(call, number=whole.total_calls + call.number) for call in model.calls]
            whole.total_calls += model.total_calls
    writers = Counter(digest for index in indexes for digest in index.models)
    for digest, model in merged.models.items():
        distinct: dict[tuple[str, ...], Call] = {}
        for call in model.calls:
            distinct.setdefault((*call.inputs, *(tensor.digest for tensor in call.tensors())), call)
        model.calls = list(distinct.values())
        if writers[digest] > 1:
            model.calls = choose(model.calls)
    return merged


# The index file

_Count = Annotated[int, Meta(ge=0, lt=1 << 62)]


class _StoredCall(Struct):
    number: _Count
    inputs: dict[str, str | list[str]]  # the digests of arrays; a list for a sequence
    kind: str
    measures: dict[str, float]


class _StoredModel(Struct):
    name: str
    inputs: list[str]
    outputs: list[str]
    total_calls: _Count
    calls: list[_StoredCall]


class _StoredLink(Struct):
    producer: str
    output: str
    consumer: str
    input: str


class _StoredIndex(Struct):
    models: dict[str, _StoredModel]
    links: list[_StoredLink]


def _read_index(path: Path, files: dict[str, Path]) -> Index:
    """Read an index into the recorder's own classes, and check that ``files`` has every array that it names."""

    def tensor(digest: str) -> Tensor:
        if digest not in files:
            raise UsageError(f"{path}: the array {digest!r:.60} is not in {ARRAYS}/. Copy the whole recording again.")
        return Tensor(files[digest].stat().st_size, digest=digest)

    def call(entry: _StoredCall) -> Call:
        inputs: dict[str, Tensor | list[Tensor]] = {}
        for name, digests in entry.inputs.items():
            inputs[name] = list(map(tensor, digests)) if isinstance(digests, list) else tensor(digests)
        return Call(entry.number, inputs, entry.kind, entry.measures)

    content = stored.load(path, "recording", VERSION, _StoredIndex)
    index = Index(links={Link(**asdict(link)) for link in content.links})
    for digest, model in content.models.items():
        calls = list(map(call, model.calls))
        index.models[digest] = Model(model.name, model.inputs, model.outputs, model.total_calls, calls)
    return index
