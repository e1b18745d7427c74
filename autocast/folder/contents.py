"""What an export's folder holds, and writing its counterpart whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from autocast.base.errors import ModelError, OutputError, UsageError, brief, listing
from autocast.base.files import as_output_error, locked
from autocast.data.recordings import is_recording
from autocast.ir import save
from autocast.ir.graph import Graph
from autocast.transforms.settle import load_original


@dataclass(frozen=True)
class Contents:
    """Files go by their paths within the folder."""

    folder: Path
    models: Mapping[str, Graph]
    data_files: Mapping[str, str]  # for a model whose weights lie in one file of their own, that file
    others: Collection[str]

    @staticmethod
    def read(folder: Path) -> Contents:
        try:
            names = sorted(path.relative_to(folder).as_posix() for path in _files_in(folder))
        except OSError as error:
            raise ModelError(f"{error.filename}: cannot read: {brief(error)}.") from error
        models = {name: load_original(folder / name) for name in names if _is_model(name)}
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

    def check_output(self, output: Path, reports: Collection[Path] = ()) -> None:
        """Refuse an output that overlaps the export, or whose replacement would lose a file."""
        source, target = self.folder.resolve(), output.resolve()
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise UsageError(f"{output}: this overlaps the input {self.folder}. Choose a folder beside it.")
        if not target.parent.is_dir():
            raise OutputError(f"{output}: the folder {target.parent} does not exist. Create it first.")
        if not os.access(target.parent, os.W_OK):
            raise OutputError(f"{output}: cannot write in {target.parent}. Choose another place.")
        if not target.exists():
            return
        if not target.is_dir():
            raise OutputError(f"{output}: this is a file, but a folder of models needs a folder. Choose another name.")
        rewritten = {*self.models, *self.others, *self.data_files.values(), *(f"{name}.data" for name in self.models)}
        ours = {target / name for name in rewritten} | {path.resolve() for path in reports}
        strays = sorted(
            str(path.relative_to(target)) for path in target.rglob("*") if not path.is_dir() and path not in ours
        )
        if strays:
            raise UsageError(
                f"{output}: replacing this folder would lose {listing(strays, 3)}. Choose a new folder, or move that."
            )

    def write(self, models: Mapping[str, Graph], output: Path, external_data: bool) -> None:
        """Write the other files, with these models in place of the export's."""
        target = output.resolve()
        draft = target.with_name(f".{target.name}.partial")
        with locked(target), as_output_error(output):
            shutil.rmtree(draft, ignore_errors=True)  # that of a run that was killed
            try:
                for name in (*self.others, *models):
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                for name in self.others:
                    shutil.copyfile(self.folder / name, draft / name)
                for name, graph in models.items():
                    data_file = draft / self.data_files[name] if name in self.data_files else None
                    save.save(
                        graph.proto, graph.weights, draft / name, external_data=external_data, data_file=data_file
                    )
                _swap(draft, target)
            finally:
                shutil.rmtree(draft, ignore_errors=True)


def _is_model(name: str) -> bool:
    return name.lower().endswith(".onnx") and not os.path.basename(name).startswith(".")


def _files_in(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without hidden folders, such as .git, and without recordings."""
    if folder.resolve() in ancestors:
        return
    for path in folder.iterdir():
        if not path.is_dir():
            yield path
        elif not path.name.startswith(".") and not is_recording(path):
            yield from _files_in(path, (*ancestors, folder.resolve()))


def _swap(draft: Path, target: Path) -> None:
    """A folder cannot be renamed over another, so the older one steps aside until the new one stands."""
    older = draft.with_suffix(".older")
    try:
        if target.exists():
            shutil.rmtree(older, ignore_errors=True)
            target.rename(older)
        draft.rename(target)
    finally:
        if older.exists() and not target.exists():
            older.rename(target)
    shutil.rmtree(older, ignore_errors=True)
