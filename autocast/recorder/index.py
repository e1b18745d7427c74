"""The index of a recording: its models, their calls, and the links between them. ``docs/formats.md`` describes it."""

from __future__ import annotations

import hashlib
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .calls import Call, Tensor

FORMAT, VERSION = "autocast-recording", 1
INDEX, ARRAYS, PROCESS_PREFIX = "recording.json", "arrays", "process-"

_BLOCK_BYTES = 1 << 20
_MOST_BLOCKS = 64
_DATA_FILE_ENDINGS = ("_data", ".data")


class Link(NamedTuple):
    """An output that the application passed on as an input. Models go by their digests."""

    producer: str
    output: str
    consumer: str
    input: str


@dataclass
class Model:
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


def model_digest(source: str | os.PathLike[str] | bytes) -> str:
    """Identifies a model by its bytes, wherever it lies, and by those of a data file with one of the usual names."""
    parts = [source]
    if not isinstance(source, bytes):
        data_files = (os.fspath(source) + ending for ending in _DATA_FILE_ENDINGS)
        parts += filter(os.path.isfile, data_files)
    digest = hashlib.sha256()
    for part in parts:
        for block in _blocks(part):
            digest.update(block)
    return digest.hexdigest()[:16]


def _blocks(source: str | os.PathLike[str] | bytes) -> Iterator[bytes]:
    """Its size, then its content. Of a large file, evenly spaced blocks are read."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        yield str(size).encode()
        for start in range(0, size, max(_BLOCK_BYTES, size // _MOST_BLOCKS)):
            file.seek(start)
            yield file.read(_BLOCK_BYTES)
