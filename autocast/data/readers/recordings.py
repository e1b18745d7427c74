"""Reads a recording, and finds a model's feeds in it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from onnx import ModelProto

from autocast.base import stored
from autocast.base.errors import CalibrationDataError, UsageError, listing
from autocast.base.log import warn
from autocast.data.columns import Column, Source
from autocast.data.readers import npy
from autocast.ir.graph import Graph
from autocast.recorder.calls import Call, Tensor, choose
from autocast.recorder.index import ARRAYS, INDEX, PROCESS_PREFIX, VERSION, Index, Link, Model, model_digest

_DIGEST = re.compile(r"[0-9a-f]{24}")


def is_recording(path: Path) -> bool:
    """Whether this is a recording's folder."""
    return stored.is_ours(path / INDEX) or ((path / INDEX).is_file() and (path / ARRAYS).is_dir())


def is_index(path: Path) -> bool:
    """Whether this is the file that stands for a recording."""
    return path.name == INDEX and is_recording(path.parent)


@dataclass(frozen=True)
class Recording:
    folder: Path
    index: Index
    files: dict[str, Path]  # of the arrays, by digest

    @staticmethod
    def open(folder: Path, prefix: str = PROCESS_PREFIX) -> Recording:
        """The recording, with the calls in the folders of processes that have this prefix, as a kill leaves."""
        homes = [folder, *(path.parent for path in folder.glob(f"{prefix}*/{INDEX}"))]
        files = {path.stem: path for home in reversed(homes) for path in (home / ARRAYS).glob("*.npy")}
        try:
            earlier, *processes = (_read_index(home / INDEX, files) for home in homes)
        except UsageError as error:
            raise CalibrationDataError(str(error)) from error
        # Processes start in no fixed order, so their content decides.
        return Recording(folder, _merged([earlier, *sorted(processes, key=Index.text)]), files)

    def find(self, graph: Graph) -> str | None:
        """The digest under which the model was recorded: by its bytes, or else by its name and its interface."""
        name, digest = _identity(graph)
        if digest in self.index.models:
            return digest
        alike = []
        for digest, model in self.index.models.items():
            has_the_interface = model.outputs == graph.outputs and set(model.inputs) <= set(graph.inputs)
            if has_the_interface and (model.name == name or not model.name or not name):
                alike.append(digest)
        return alike[0] if len(alike) == 1 else None

    def find_parts(self, models: Mapping[str, Graph]) -> dict[str, str]:
        """The digest of each part that ran. A part whose bytes were recorded is no other part's stand-in."""
        own = {name: _identity(graph)[1] for name, graph in models.items()}
        found = {name: digest for name, graph in models.items() if (digest := self.find(graph))}
        found = {name: digest for name, digest in found.items() if self.usable_calls(digest)}
        return {name: digest for name, digest in found.items() if digest == own[name] or digest not in own.values()}

    def usable_calls(self, digest: str) -> list[Call]:
        """An application may well feed NaN once, and nobody can edit a recording."""
        model = self.index.models[digest]
        spoilt = [call for call in model.calls if any(_holds_nan(self.files[each.digest]) for each in call.tensors())]
        if spoilt:
            numbers = listing(str(call.number) for call in spoilt)
            warn(f"{self.folder}: skipping the calls of {model.name or 'the model'} that hold NaN: {numbers}.")
        return [call for call in model.calls if call not in spoilt]

    def sources(self, digest: str) -> Iterator[Source]:
        model = self.index.models[digest]
        for call in self.usable_calls(digest):
            columns: dict[str | int, Column | list[Column]] = {}
            for name, value in call.inputs.items():
                columns[name] = list(map(self._column, value)) if isinstance(value, list) else self._column(value)
            yield Source(f"{self.folder}, call {call.number} of {model.name or 'the model'}", columns, is_one_feed=True)

    def _column(self, tensor: Tensor) -> Column:
        return npy.open_npy(self.files[tensor.digest])


class NotRecordedError(CalibrationDataError):
    """A recording has no feeds of this model."""


def read_recording(folder: Path, graph: Graph) -> Iterator[Source]:
    recording = Recording.open(folder)
    digest = recording.find(graph)
    if digest is None:
        names = listing(model.name or "one from memory" for model in recording.index.models.values())
        raise NotRecordedError(
            f"{folder}: this model did not run while that was recorded. It has the feeds of {names or 'no model'}. "
            "Record a run that uses it, or convert the whole folder, whose parts share their feeds."
        )
    name, own_digest = _identity(graph)
    if digest != own_digest:
        warn(f"{folder} was recorded from other bytes than {name or 'this model'}, but has its interface. It is used.")
    return recording.sources(digest)


@lru_cache(maxsize=1 << 14)
def _holds_nan(path: Path) -> bool:
    """A file is named by its content, so the answer holds."""
    with suppress(OSError, ValueError, EOFError):  # a damaged file gets its message when it is read as data
        values = np.load(path, mmap_mode="r")
        return values.dtype.kind == "f" and bool(np.isnan(values).any())
    return False


def _identity(graph: Graph) -> tuple[str, str]:
    """The name of the model's file, if it has one, and its digest."""
    assert graph.source is not None
    if isinstance(graph.source, ModelProto):
        return "", model_digest(graph.source.SerializeToString())
    return os.path.basename(graph.source), model_digest(graph.source)


def _merged(indexes: Sequence[Index]) -> Index:
    merged = Index()
    for index in indexes:
        merged.links |= index.links
        for digest, model in index.models.items():
            whole = merged.models.setdefault(digest, replace(model, total_calls=0, calls=[]))
            whole.calls += [replace(call, number=whole.total_calls + call.number) for call in model.calls]
            whole.total_calls += model.total_calls
    for model in merged.models.values():
        distinct: dict[tuple[str, ...], Call] = {}
        for call in model.calls:
            distinct.setdefault((*call.inputs, *(tensor.digest for tensor in call.tensors())), call)
        has_several_writers = sum(bool(index.models) for index in indexes) > 1
        model.calls = choose(list(distinct.values())) if has_several_writers else list(distinct.values())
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
