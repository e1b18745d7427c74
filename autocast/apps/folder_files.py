"""Reads the folder of an export, and writes its converted copy, whole or not at all.

Exporters such as Optimum write a folder: several .onnx models, their external weight files, and other files, such as a
tokenizer. ``Contents`` sorts the files into those three kinds. The converted folder has the same layout, with the other
files copied, so an application can load it in place of the original.

The new folder is filled as a hidden draft beside the output, and then renamed into its place. Its manifest,
``.autocast.json``, lists the digest of each file. A later run replaces the folder only if the manifest shows that no
file of the user's would be lost. "Documents" are the reports and the plan, which the user may ask for inside it.
"""

from __future__ import annotations

import filecmp
import hashlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from autocast import stored
from autocast.data.recordings import is_recording
from autocast.errors import ModelError, OutputError, UsageError, brief, listing
from autocast.files import as_output_error, copy_permissions, locked
from autocast.graph import save
from autocast.graph.graph import Graph
from autocast.passes.retype import load_original

MANIFEST = ".autocast.json"
_MANIFEST_VERSION = 1


class _Manifest(Struct):
    files: dict[str, str]  # the SHA-256 of each file that autocast wrote, by its path within the folder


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
        others = [name for name in names if name not in models and name not in users]
        return Contents(folder, models, data_files, others)

    @property
    def files(self) -> list[Path]:
        """Every file that the conversion reads, with any weight files that lie outside the folder."""
        weights = [file for graph in self.models.values() for file in graph.weights.files]
        return [*(self.folder / name for name in (*self.models, *self.others)), *weights]


def is_model(name: str) -> bool:
    return name.lower().endswith(".onnx") and not os.path.basename(name).startswith(".")


def files_in(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under the folder, without hidden folders such as .git, and without recordings."""
    if folder.resolve() in ancestors:  # a link leads back to a folder above
        return
    for path in folder.iterdir():
        if not path.exists():
            raise ModelError(f"{path}: this is a link to {os.readlink(path)}, which does not exist. Fix or remove it.")
        if not path.is_dir() and path.name != MANIFEST:
            yield path
        elif path.is_dir() and not path.name.startswith(".") and not is_recording(path):
            yield from files_in(path, (*ancestors, folder.resolve()))


# Writing the converted folder


def check_folder(contents: Contents, output: Path, documents: Collection[Path] = ()) -> None:
    """Refuse an output that overlaps the export, or whose replacement would lose a file."""
    source, target = contents.folder.resolve(), output.resolve()
    inputs = [source, *(file.resolve() for file in contents.files)]
    if target.is_relative_to(source) or any(path.is_relative_to(target) for path in inputs):
        raise UsageError(f"{output}: this overlaps the input {contents.folder}. Choose a new folder beside it.")
    if Path.cwd().is_relative_to(target):
        raise UsageError(
            f"{output}: the output folder is replaced as a whole, which would remove the current folder. "
            "Name a new folder, or run the command from outside this one."
        )
    with as_output_error(output):
        target.parent.mkdir(parents=True, exist_ok=True)
    if not all(os.access(path, os.W_OK) for path in (target.parent, target) if path.exists()):
        raise OutputError(f"{output}: cannot write this folder, or beside it. Choose another place.")
    if target.exists() and not target.is_dir():
        raise OutputError(f"{output}: this is a file, but a folder of models needs a folder. Choose another name.")
    names = {MANIFEST, *contents.models, *contents.others, *contents.data_files.values()}
    taken = {target / name for name in (*names, *(f"{name}.data" for name in contents.models))}
    for document in documents:
        if document.resolve() in taken:
            raise UsageError(f"{document}: another output has this name too. Give each its own.")
        taken.add(document.resolve())
    asked_for = {path.resolve() for path in documents}
    their_folders = {folder for path in asked_for for folder in path.parents}
    present = sorted(set(target.rglob("*")) - asked_for - their_folders)
    if present and not stored.is_ours(target / MANIFEST):
        found = listing((path.relative_to(target).as_posix() for path in present), 3)
        raise UsageError(
            f"{output}: this folder has no {MANIFEST}, so autocast cannot tell its own files from yours, and replacing "
            f"it would lose {found}. Choose a new or empty folder, or remove this one."
        )
    lost = _files_that_would_be_lost(contents, target, present) if present else []
    if lost:
        raise UsageError(
            f"{output}: replacing this folder would lose {listing(lost, 3)}. Choose a new folder, or move that."
        )


def documents_within(output: Path, documents: Collection[Path]) -> list[Path]:
    return [path for path in documents if output.resolve() in path.resolve().parents]


def _files_that_would_be_lost(contents: Contents, target: Path, present: Collection[Path]) -> list[str]:
    """Return the names of the files that are neither as autocast wrote them nor copies of the export's."""
    written = stored.load(target / MANIFEST, "folder", _MANIFEST_VERSION, _Manifest).files
    lost = []
    for path in present:
        name = path.relative_to(target).as_posix()
        if name == MANIFEST or (path.is_dir() and not path.is_symlink()):
            continue
        is_unchanged = name in written and path.is_file() and written[name] == _digest(path)
        is_a_copy = name in contents.others and path.exists() and filecmp.cmp(path, contents.folder / name, False)
        if not is_unchanged and not is_a_copy:
            lost.append(name)
    return lost


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_folder(
    contents: Contents, models: Mapping[str, Graph], output: Path, external_data: bool, documents: Collection[Path] = ()
) -> None:
    """Write the export's other files, with these models in place of its own. The caller saves the documents next."""
    target = output.resolve()
    check_folder(contents, output, documents)  # the folder may have changed during the conversion
    draft = target.with_name(f".{target.name}.partial")
    with locked(target), as_output_error(output):
        shutil.rmtree(draft, ignore_errors=True)  # a run that was killed leaves its draft
        try:
            draft.mkdir()
            usual_mode = draft.stat().st_mode
            draft.chmod(usual_mode & ~(stat.S_IRWXG | stat.S_IRWXO))  # private until its files have their permissions
            _fill(draft, contents, models, external_data)
            _carry_over(documents_within(output, documents), target, draft)
            if target.exists():
                _keep_permissions(target, draft)
            else:
                draft.chmod(usual_mode)
            _swap(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _fill(draft: Path, contents: Contents, models: Mapping[str, Graph], external_data: bool) -> None:
    """Write the copied files, the models and the manifest into the draft."""
    for name in (*contents.others, *models):
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
    for name in contents.others:
        shutil.copy(contents.folder / name, draft / name)
    # Models that keep the name of their weight file are saved first, so that no other model picks that name.
    for name in sorted(models, key=lambda name: name not in contents.data_files):
        data_file = draft / contents.data_files[name] if name in contents.data_files else None
        graph = models[name]
        save.save(graph.proto, graph.weights, draft / name, external_data=external_data, data_file=data_file)
    files = {path.relative_to(draft).as_posix(): _digest(path) for path in sorted(draft.rglob("*")) if path.is_file()}
    stored.write_json(draft / MANIFEST, stored.to_document("folder", _MANIFEST_VERSION, _Manifest(files)))


def _carry_over(documents: Collection[Path], target: Path, draft: Path) -> None:
    """Make each document's folder in the draft, and copy an older document there until the new one replaces it."""
    for document in documents:
        copy = draft / document.resolve().relative_to(target)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if document.is_file():
            shutil.copyfile(document, copy)


def _keep_permissions(target: Path, draft: Path) -> None:
    """Give everything in the draft the permissions of what it replaces, and the draft itself last."""
    for path in [*draft.rglob("*"), draft]:
        older = target / path.relative_to(draft)
        if not older.exists() and older.suffix == ".data":
            older = older.with_suffix("")  # a new weight file is as private as its model
        if older.exists() and older.is_dir() == path.is_dir():
            copy_permissions(older, path)


def _swap(draft: Path, target: Path) -> None:
    """Put the draft in the target's place. A folder cannot be renamed over another, so the older one moves first."""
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
