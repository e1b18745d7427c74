"""Sorts the files of an export's folder into models, their weight files, and other files that are only copied."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from autocast.base.errors import ModelError, brief
from autocast.data.readers.recordings import is_recording
from autocast.ir.graph import Graph
from autocast.transforms.prepare.settle import load_original

MANIFEST = ".autocast.json"  # in a folder that we wrote, the digest of each file


@dataclass(frozen=True)
class Contents:
    """The files of an export. Each is named by its path within the folder."""

    folder: Path
    models: Mapping[str, Graph]
    data_files: Mapping[str, str]  # for a model whose weights lie in one file of their own, that file
    others: Collection[str]

    @staticmethod
    def read(folder: Path) -> Contents:
        try:
            names = sorted(path.relative_to(folder).as_posix() for path in files_in(folder))
        except OSError as error:
            raise ModelError(f"{error.filename}: cannot read: {brief(error)}.") from error
        models = {name: load_original(folder / name) for name in names if is_model(name)}
        if not models:
            raise ModelError(
                f"{folder}: this is a folder with no .onnx file. Give a model, or the folder of an export."
            )

        by_real_path = {(folder / name).resolve(): name for name in names if name not in models}
        external = {
            name: [by_real_path[file] for file in graph.weights.files if file in by_real_path]
            for name, graph in models.items()
        }
        users = Counter(file for files in external.values() for file in files)
        data_files = {}
        for name, files in external.items():
            if len(files) == 1 and users[files[0]] == 1 and os.path.dirname(files[0]) == os.path.dirname(name):
                data_files[name] = files[0]
        return Contents(
            folder, models, data_files, [name for name in names if name not in models and name not in users]
        )

    @property
    def files(self) -> list[Path]:
        weights = [file for graph in self.models.values() for file in graph.weights.files]
        return [*(self.folder / name for name in (*self.models, *self.others)), *weights]


def is_model(name: str) -> bool:
    return name.lower().endswith(".onnx") and not os.path.basename(name).startswith(".")


def files_in(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under the folder, without hidden folders such as .git, and without recordings."""
    if folder.resolve() in ancestors:
        return
    for path in folder.iterdir():
        if not path.exists():
            raise ModelError(f"{path}: this is a link to {os.readlink(path)}, which does not exist. Mend or remove it.")
        if not path.is_dir():
            yield from [path] if path.name != MANIFEST else []
        elif not path.name.startswith(".") and not is_recording(path):
            yield from files_in(path, (*ancestors, folder.resolve()))
