"""Reads a recording, and finds a model's feeds in it.

A recording lists its models by the digests of their bytes. Version 1 of the format used a shorter digest, of samples of
the bytes. Such an entry can only be renamed once its model is at hand, so that happens when the model is looked up.
"""

from __future__ import annotations

import hashlib
import io
import os
import re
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
from typing import IO, NamedTuple

import numpy as np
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

# Finds the arrays in .npy and .npz files without reading or unpickling them.

MAX_HEADER_BYTES = 10_000
MAX_ARRAY_BYTES = 1 << 40
NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK"
_PREAMBLE_BYTES = 12  # before an .npy header: the magic string, the version and the header's length
_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's, ending in the lengths of its name and extras


class ParsedHeader(NamedTuple):
    header: Header
    values_offset: int


def read_header(stream: IO[bytes], size: int, subject: str) -> ParsedHeader:
    """The header of an .npy stream of ``size`` bytes, and the offset of its values."""
    # The read is bounded, so that a false header length costs nothing.
    start = io.BytesIO(stream.read(_PREAMBLE_BYTES + MAX_HEADER_BYTES))
    try:
        major, _ = np.lib.format.read_magic(start)
        parse = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, fortran, dtype = parse(start, max_header_size=MAX_HEADER_BYTES)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise CalibrationDataError(f"{subject} has a damaged or oversized .npy header. Save it again.") from error
    if dtype.hasobject:
        raise CalibrationDataError(
            f"{subject} holds pickled Python objects, which are never loaded. Save a dict of arrays with "
            "np.savez(file, **arrays), and samples of different shapes as a folder of .npz files."
        )
    header = Header(shape, dtype, fortran)
    is_negative = min(shape, default=0) < 0
    is_too_large = max((header.bytes, *shape)) > MAX_ARRAY_BYTES
    if is_negative or is_too_large or not dtype.itemsize:
        raise CalibrationDataError(f"{subject} claims the shape {list(shape)}, beyond the limit of 1 TiB.")
    values_offset = start.tell()
    available = size - values_offset
    if header.bytes > available:
        raise CalibrationDataError(
            f"{subject} is truncated: the shape {list(shape)} needs {header.bytes:,} bytes, but there are "
            f"{available:,}. Save or copy it again."
        )
    return ParsedHeader(header, values_offset)


def from_bytes(raw: bytes, subject: str) -> Array:
    """The array in the bytes of an .npy file."""
    header, offset = read_header(io.BytesIO(raw), len(raw), subject)
    values = np.frombuffer(memoryview(raw)[offset : offset + header.bytes], header.dtype)
    return values.reshape(header.shape, order=header.order)


def open_npy(path: Path) -> Column:
    with path.open("rb") as file:
        header, offset = read_header(file, path.stat().st_size, f"{path}: the array")
    return OnDisk(header, path, offset)


def open_npz(path: Path, spool: Spool, is_wanted: Callable[[str], bool]) -> dict[str, Column | list[Column]]:
    """The archive's arrays, by name.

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
                header, offset = read_header(stream, size, f"{path}: '{key}'")
            if is_compressed:
                columns[key] = Compressed(header, shared, name, offset, spool)
            else:
                columns[key] = OnDisk(header, path, _content_offset(file, member) + offset)
    return columns


def _is_macos_metadata(member_name: str) -> bool:
    return member_name.startswith("__MACOSX/") or PurePosixPath(member_name).name.startswith("._")


def _content_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where a member's content begins in the archive's file."""
    file.seek(member.header_offset)
    name_length, extras_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + int(name_length) + int(extras_length)


# Reads a recording, and finds a model's feeds in it.

_DIGEST = re.compile(r"[0-9a-f]{24}")
_VERSION_1_DIGITS = 16
_VERSION_1_BLOCKS = 64
_VERSION_1_BLOCK_BYTES = 1 << 20


def is_recording(path: Path) -> bool:
    """Return whether the path is a recording's folder."""
    return stored.is_ours(path / INDEX) or ((path / INDEX).is_file() and (path / ARRAYS).is_dir())


def is_index(path: Path) -> bool:
    """Return whether the path is the index file of a recording."""
    return path.name == INDEX and is_recording(path.parent)


class Match(NamedTuple):
    """The entry of a recording that holds a model's feeds."""

    digest: str
    is_exact: bool  # false if only the name and the interface agree


@dataclass
class Recording:
    folder: Path
    index: Index
    files: dict[str, Path]  # of the arrays, by digest

    @staticmethod
    def open(folder: Path, prefix: str = PROCESS_PREFIX) -> Recording:
        """Read a recording, merged with its subfolders that begin with ``prefix``, which processes have written."""
        homes = [folder, *(path.parent for path in folder.glob(f"{prefix}*/{INDEX}"))]
        files = {path.stem: path for home in reversed(homes) for path in (home / ARRAYS).glob("*.npy")}
        try:
            earlier, *processes = (_read_index(home / INDEX, files) for home in homes)
        except UsageError as error:
            raise CalibrationDataError(str(error)) from error
        # Processes start in no fixed order, so their content decides.
        return Recording(folder, _merged([earlier, *sorted(processes, key=Index.text)]), files)

    def find(self, models: Mapping[str, Graph]) -> dict[str, Match]:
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
                matches[name] = Match(digests[name], is_exact=True)
                continue
            alike = [digest for digest in unclaimed if _looks_like(self.index.models[digest], graph)]
            if len(alike) == 1:
                matches[name] = Match(alike[0], is_exact=False)
        return matches

    def find_parts(self, models: Mapping[str, Graph]) -> dict[str, str]:
        """Return the digest of each model of a folder that has usable calls in the recording."""
        return {name: match.digest for name, match in self.find(models).items() if self.usable_calls(match.digest)}

    def usable_calls(self, digest: str) -> list[Call]:
        """Return a model's calls without those whose inputs hold NaN, which a user cannot remove by hand."""
        model = self.index.models[digest]
        spoilt = [call for call in model.calls if any(_holds_nan(self.files[each.digest]) for each in call.tensors())]
        if spoilt:
            numbers = listing(str(call.number) for call in spoilt)
            warn(f"{self.folder}: skipping the calls of {model.name or 'the model'} that hold NaN: {numbers}.")
        return [call for call in model.calls if call not in spoilt]

    def sources(self, digest: str, label: str | None = None) -> Iterator[Source]:
        """Yield one feed for each usable call. Messages name the recording by ``label``, or else by its folder."""
        model = self.index.models[digest]
        for call in self.usable_calls(digest):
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


def _read_index(path: Path, files: dict[str, Path]) -> Index:
    root = stored.read_json(path, "recording", VERSION)
    index = Index()
    for digest, entry in root["models"].items():
        index.models[digest] = Model(
            name=entry["name"].of(str),
            inputs=[name.of(str) for name in entry["inputs"].elements()],
            outputs=[name.of(str) for name in entry["outputs"].elements()],
            total_calls=_count(entry["total_calls"]),
            calls=[_read_call(call, files) for call in entry["calls"].elements()],
        )
    for entry in root["links"].elements():
        index.links.add(Link(*(entry[key].of(str) for key in Link._fields)))
    return index


def _read_call(entry: stored.Entry, files: dict[str, Path]) -> Call:
    def tensor(digest: stored.Entry) -> Tensor:
        if not _DIGEST.fullmatch(digest.of(str)) or digest.value not in files:
            digest.refuse(f"names an array that is not in {ARRAYS}/. Copy the whole recording again.")
        return Tensor(files[digest.value].stat().st_size, digest=digest.value)

    inputs: dict[str, Tensor | list[Tensor]] = {}
    for name, value in entry["inputs"].items():
        inputs[name] = list(map(tensor, value.elements())) if isinstance(value.value, list) else tensor(value)
    measures = {name: value.number() for name, value in entry["measures"].items()}
    return Call(_count(entry["number"]), inputs, entry["kind"].of(str), measures)


def _count(entry: stored.Entry) -> int:
    if not 0 <= entry.of(int) < 1 << 62:
        entry.refuse("must be a count.")
    return entry.of(int)
