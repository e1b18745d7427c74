"""The index of a recording: its models, their calls, and the links between them. ``docs/formats.md`` describes it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .calls import Call, Tensor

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
