"""Reads a recording, and finds a model's feeds in it.

A recording lists its models by the digests of their bytes. Version 1 of the format used a shorter digest, of samples of
the bytes. Such an entry can only be renamed once its model is at hand, so that happens when the model is looked up.
"""

from __future__ import annotations

import hashlib
import io
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from autocast.base import stored
from autocast.base.errors import CalibrationDataError, UsageError, listing
from autocast.base.log import warn
from autocast.data.columns import Column, Source
from autocast.data.readers import npy
from autocast.ir.graph import Graph
from autocast.recorder.calls import Call, Tensor, choose
from autocast.recorder.digests import model_digest
from autocast.recorder.index import ARRAYS, INDEX, PROCESS_PREFIX, VERSION, Index, Link, Model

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
        return npy.open_npy(self.files[tensor.digest])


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
