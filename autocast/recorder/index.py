"""Defines what a recording holds: which model a call belongs to, which calls are kept, and the index that lists them.

A model is identified by a digest of its content, so that it is recognised under any name and in any folder. The digest
covers every byte of the model and of its external data files, because two fine-tuned models may differ in one layer.

An application may make millions of calls, so ``choose`` keeps only some: the first and the last, those with the largest
and longest inputs or the most extreme outputs, and a *spread*, which is an even sample of the whole run.

The index is the file ``recording.json``, which ``docs/formats.md`` describes. ``data/recordings.py`` reads it.
"""

from __future__ import annotations

import hashlib
import heapq
import json
import math
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The digest of a model

DIGEST_ATTRIBUTE = "_autocast_digest"  # set on the session itself, because a subclass may not be hashable
_DIGITS = 32
_BLOCK_BYTES = 1 << 20
_DATA_FOLDER_OPTION = "session.model_external_initializers_file_folder_path"

# The application may lack the onnx package, so the serialised model is searched instead of parsed. External data has
# an entry with the key "location" (field 1) and a path (field 2), whose length is a varint of one or two bytes.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")


def model_digest(source: str | os.PathLike[str] | bytes, session_options: Any = None) -> str:
    """Return the digest of a model, given as a path or as bytes, together with its external data files.

    ``session_options`` are the ONNX Runtime options that load the model. They may name the folder of the data files.
    """
    if isinstance(source, bytes):
        digest = hashlib.sha256(source)
        locations = _data_locations(source)
        folder = _data_folder(session_options)
    else:
        digest = hashlib.sha256()
        _add_file(digest, source)
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            locations = _data_locations(content)
        folder = os.path.dirname(source)
    for location in locations:
        path = os.path.join(folder, location)
        if os.path.isfile(path):  # the model's metadata may also have a key "location"
            _add_file(digest, path)
    return digest.hexdigest()[:_DIGITS]


def session_digest(session: Any) -> str:
    """Return the digest of the model that a session runs. The files are read only on the first request."""
    if DIGEST_ATTRIBUTE not in vars(session):
        try:
            digest = model_digest(session._model_path or session._model_bytes, session._sess_options)
        except (OSError, ValueError):  # the session is older than the recording, and its file is gone or emptied
            names = [value.name for value in (*session.get_inputs(), *session.get_outputs())]
            digest = model_digest(repr((session._model_path, names)).encode())
        vars(session)[DIGEST_ATTRIBUTE] = digest
    return str(vars(session)[DIGEST_ATTRIBUTE])


def _add_file(digest: Any, path: str | os.PathLike[str]) -> None:
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)


def _data_locations(model: bytes | mmap.mmap) -> list[str]:
    """Return the relative paths of the external data files that a serialised model names, in sorted order."""
    locations = set()
    for entry in _LOCATION.finditer(model):
        length = sum((byte & 0x7F) << (7 * position) for position, byte in enumerate(entry[1]))
        location = model[entry.end() : entry.end() + length]
        locations.add(location.decode("utf-8", "replace"))
    return sorted(location for location in locations if not os.path.isabs(location))


def _data_folder(session_options: Any) -> str:
    """Return the folder in which ONNX Runtime looks for the data files of a model that is given as bytes."""
    try:
        return str(session_options.get_session_config_entry(_DATA_FOLDER_OPTION))
    except (AttributeError, RuntimeError):  # there are no options, or they lack the entry
        return os.curdir


# The choice of calls. The limits are chosen to keep a recording small enough to calibrate on all of it.

_CALLS_IN_A_SPREAD = 32  # calls
_CALLS_OF_EACH_KIND = 4
_MOST_BYTES_OF_A_SPREAD = 256 << 20
_MOST_KINDS = 8
_MOST_VALUES_OF_A_FLAG = 8
_MOST_INPUTS_WITH_EXTREMES = 8
_MOST_OUTPUTS_WITH_EXTREMES = 2
_CALLS_PER_OUTPUT_EXTREME = 3  # a rare event, such as a detection, may show only in the extremes of an output
_OUTPUT = "output: "  # begins the names of the measures of outputs
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Tensor:
    """One array of a call. Until it is written, it holds its ``values``."""

    def __init__(self, size: int, values: Any = None, digest: str | None = None) -> None:
        self.size = size  # in bytes
        self.values = values
        if digest is not None:
            self.digest = digest

    @cached_property
    def digest(self) -> str:
        """A hash that names the array's file, so an array that repeats is stored once."""
        digest = hashlib.sha256(repr((self.values.dtype.str, self.values.shape)).encode())
        digest.update(self.values.reshape(-1).view(np.uint8))
        return digest.hexdigest()[:24]


@dataclass(eq=False)
class Call:
    """One run of a model. ``number`` counts the calls of that model, from 0."""

    number: int
    inputs: dict[str, Tensor | list[Tensor]]
    kind: str  # its bool flags, and whether an input is empty; this tells a decoder's first steps from later ones
    measures: dict[str, float]  # the recording keeps the call in which each is highest

    def tensors(self) -> Iterator[Tensor]:
        for value in self.inputs.values():
            yield from value if isinstance(value, list) else [value]


def call_of(number: int, feed: dict[str, Any], outputs: dict[str, Any], errors: dict[str, float]) -> Call:
    """Describe a call by its feed and its float outputs. ``errors`` are further measures of the outputs, by name."""
    inputs: dict[str, Tensor | list[Tensor]] = {}
    for name, value in feed.items():
        is_sequence = isinstance(value, list)
        inputs[name] = [Tensor(item.nbytes, item) for item in value] if is_sequence else Tensor(value.nbytes, value)
    arrays = {name: value for name, value in sorted(feed.items()) if not isinstance(value, list)}
    flags = {f"{name}={array.item()}": array for name, array in arrays.items() if _is_flag(array)}
    kind = [flag for flag, array in flags.items() if array.dtype.kind == "b"]
    if any(not array.size for array in arrays.values()):
        kind.append("empty")

    elements = sum(array.size for array in arrays.values())
    peaks = {name: _peak(array) for name, array in arrays.items()}
    measures = {"longest": elements, "shortest": -elements, "largest": max(peaks.values(), default=0.0)}
    for name in list(arrays)[:_MOST_INPUTS_WITH_EXTREMES]:
        measures.update({f"longest {name}": arrays[name].size, f"largest {name}": peaks[name]})
    measures.update(dict.fromkeys(flags, 1))
    for name, array in list(outputs.items())[:_MOST_OUTPUTS_WITH_EXTREMES]:
        if array.size:
            extremes = {f"{_OUTPUT}highest {name}": float(array.max()), f"{_OUTPUT}lowest {name}": -float(array.min())}
            measures.update({measure: value for measure, value in extremes.items() if math.isfinite(value)})
    measures.update({_OUTPUT + name: error for name, error in errors.items()})
    return Call(number, inputs, " ".join(kind), measures)


def _is_flag(array: Any) -> bool:
    """Return whether the array is one bool or one small integer, which may select a branch of the model."""
    return bool(array.size == 1 and array.dtype.kind in "biu" and 0 <= array.item() < _MOST_VALUES_OF_A_FLAG)


def _peak(array: Any) -> float:
    """Return the largest finite magnitude in the array."""
    if not array.size or array.dtype.kind not in "fiu":
        return 0.0
    peak = max(-float(array.min()), float(array.max()))
    return peak if math.isfinite(peak) else _peak(array[np.isfinite(array)])


def choose(calls: Sequence[Call]) -> list[Call]:
    """Return the calls that a recording keeps, given a model's calls in order.

    The choice depends on the calls alone, so the same run gives the same recording.
    """
    if not calls:
        return []
    kept = {calls[0], calls[-1]}
    for measure in {measure for call in calls for measure in call.measures}:
        count = _CALLS_PER_OUTPUT_EXTREME if measure.startswith(_OUTPUT) else 1
        measured = {call: call.measures[measure] for call in calls if measure in call.measures}
        kept.update(heapq.nlargest(count, measured, key=measured.__getitem__))

    by_rank = sorted(calls, key=_rank)
    kinds = list(dict.fromkeys(call.kind for call in calls))[:_MOST_KINDS]
    of_each_kind = [[call for call in by_rank if call.kind == kind][:_CALLS_OF_EACH_KIND] for kind in kinds]
    kept.update(group[0] for group in of_each_kind)
    spread = [call for group in of_each_kind for call in group] + by_rank[:_CALLS_IN_A_SPREAD]
    kept.update(_within_the_budget(spread))
    return [call for call in calls if call in kept]


def _rank(call: Call) -> float:
    """Rank a call so that the lowest ranks are spread evenly over the run, whatever period the application has."""
    return call.number * _GOLDEN_RATIO % 1


def _within_the_budget(calls: Sequence[Call]) -> Iterator[Call]:
    """Yield calls until their distinct arrays exceed the size limit. Arrays are hashed only if the limit is near."""
    if sum(tensor.size for call in calls for tensor in call.tensors()) <= _MOST_BYTES_OF_A_SPREAD:
        yield from calls
        return
    sizes: dict[str, int] = {}
    for call in calls:
        sizes.update({tensor.digest: tensor.size for tensor in call.tensors()})
        if sum(sizes.values()) > _MOST_BYTES_OF_A_SPREAD:
            return
        yield call


# The index

FORMAT, VERSION = "autocast-recording", 2
INDEX, ARRAYS, PROCESS_PREFIX = "recording.json", "arrays", "process-"


class Link(NamedTuple):
    """An output that the application passed on as an input. ``producer`` and ``consumer`` are model digests."""

    producer: str
    output: str
    consumer: str
    input: str


@dataclass
class Model:
    """One model of a recording, with the calls that were kept out of ``total_calls``."""

    name: str  # of its file; empty if the application loaded it from memory
    inputs: list[str]
    outputs: list[str]
    total_calls: int = 0
    calls: list[Call] = field(default_factory=list)


@dataclass
class Index:
    models: dict[str, Model] = field(default_factory=dict)  # by digest
    links: set[Link] = field(default_factory=set)

    def tensors(self) -> list[Tensor]:
        return [tensor for model in self.models.values() for call in model.calls for tensor in call.tensors()]

    def text(self) -> str:
        models = {}
        for digest, model in sorted(self.models.items()):
            models[digest] = {**vars(model), "calls": [_call_entry(call) for call in model.calls]}
        links = [link._asdict() for link in sorted(self.links)]
        return json.dumps({"format": FORMAT, "version": VERSION, "models": models, "links": links}) + "\n"

    def write(self, folder: Path) -> None:
        """Replace the folder's index atomically, and remove the arrays that it no longer names."""
        draft = folder / f".{INDEX}.{os.getpid()}"
        draft.write_text(self.text(), encoding="utf-8")
        os.replace(draft, folder / INDEX)
        named = {array_path(folder, tensor) for tensor in self.tensors()}
        for path in set((folder / ARRAYS).glob("*.npy")) - named:
            path.unlink()


def array_path(folder: Path, tensor: Tensor) -> Path:
    return folder / ARRAYS / f"{tensor.digest}.npy"


def _call_entry(call: Call) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for name, value in call.inputs.items():
        inputs[name] = [item.digest for item in value] if isinstance(value, list) else value.digest
    return {**vars(call), "inputs": inputs}
