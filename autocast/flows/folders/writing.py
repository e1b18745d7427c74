"""Writes the counterpart of an export's folder, whole or not at all."""

from __future__ import annotations

import filecmp
import hashlib
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from autocast.base import stored
from autocast.base.errors import ModelError, OutputError, UsageError, listing
from autocast.base.files import as_output_error, locked
from autocast.calibration.identity import attributes_fingerprint, model_fingerprint
from autocast.flows.folders.contents import MANIFEST, Contents
from autocast.ir import save
from autocast.ir.graph import Graph
from autocast.transforms.prepare.normalize import load_graph

_MANIFEST_VERSION = 1


def check_folder(contents: Contents, output: Path, documents: Collection[Path] = ()) -> None:
    """Refuse an output that overlaps the export, or whose replacement would lose a file."""
    source, target = contents.folder.resolve(), output.resolve()
    inputs = [source, *(file.resolve() for file in contents.files)]
    if target.is_relative_to(source) or any(path.is_relative_to(target) for path in inputs):
        raise UsageError(f"{output}: this overlaps the input {contents.folder}. Choose a new folder beside it.")
    if not target.parent.is_dir():
        raise OutputError(f"{output}: the folder {target.parent} does not exist. Create it first.")
    if not os.access(target.parent, os.W_OK):
        raise OutputError(f"{output}: cannot write in {target.parent}. Choose another place.")
    if target.exists() and not target.is_dir():
        raise OutputError(f"{output}: this is a file, but a folder of models needs a folder. Choose another name.")
    names = {MANIFEST, *contents.models, *contents.others, *contents.data_files.values()}
    taken = {target / name for name in (*names, *(f"{name}.data" for name in contents.models))}
    for document in documents:
        if document.resolve() in taken:
            raise UsageError(f"{document}: another output has this name too. Give each its own.")
        taken.add(document.resolve())
    lost = _files_that_would_be_lost(contents, target, documents)
    if lost:
        raise UsageError(
            f"{output}: replacing this folder would lose {listing(lost, 3)}. Choose a new folder, or move that."
        )


def _files_that_would_be_lost(contents: Contents, target: Path, documents: Collection[Path]) -> list[str]:
    """The files that are not as we wrote them, and that the export does not hold either."""
    replaced = {target / MANIFEST, *(path.resolve() for path in documents)}
    files = [path for path in target.rglob("*") if (path.is_symlink() or not path.is_dir()) and path not in replaced]
    names = sorted(path.relative_to(target).as_posix() for path in files)
    if stored.is_ours(target / MANIFEST):
        written = stored.read_json(target / MANIFEST, "folder", _MANIFEST_VERSION)["files"].of(dict)
        ours = {name for name in names if (target / name).is_file() and written.get(name) == _digest(target / name)}
    else:
        ours = _written_by_an_older_release(contents, target, names)
    copies = {name for name in names if name in contents.others and _is_a_copy(target / name, contents.folder / name)}
    return [name for name in names if name not in ours and name not in copies]


def _written_by_an_older_release(contents: Contents, target: Path, names: Collection[str]) -> set[str]:
    """0.2.0 left no manifest. It wrote the models last, and each is a result or computes what the export's does."""
    models = {name for name in names if name in contents.models and _is_a_result(target / name, contents, name)}
    if not models:
        return set()
    data_files = {*(f"{name}.data" for name in models), *(contents.data_files.get(name, "") for name in models)}
    finished = max((target / name).stat().st_mtime_ns for name in models)
    copies = [name for name in names if name in contents.others and (target / name).exists()]
    return {*models, *data_files, *(name for name in copies if (target / name).stat().st_mtime_ns <= finished)}


def _is_a_result(path: Path, contents: Contents, name: str) -> bool:
    with suppress(ModelError):
        graph, source = load_graph(path), contents.models[name]
        prints = (model_fingerprint, attributes_fingerprint)
        return graph.has_low_tensors or all(fingerprint(graph) == fingerprint(source) for fingerprint in prints)
    return False


def _is_a_copy(copy: Path, source: Path) -> bool:
    return copy.exists() and filecmp.cmp(copy, source, shallow=False)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_folder(contents: Contents, models: Mapping[str, Graph], output: Path, external_data: bool) -> None:
    """Write the export's other files, with these models in place of its own."""
    target = output.resolve()
    draft = target.with_name(f".{target.name}.partial")
    with locked(target), as_output_error(output):
        shutil.rmtree(draft, ignore_errors=True)  # that of a run that was killed
        try:
            _fill(draft, contents, models, external_data)
            _swap(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _fill(draft: Path, contents: Contents, models: Mapping[str, Graph], external_data: bool) -> None:
    for name in (*contents.others, *models):
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
    for name in contents.others:
        shutil.copy(contents.folder / name, draft / name)
    # Those whose data file has its name go first, so that the others find that name taken.
    for name in sorted(models, key=lambda name: name not in contents.data_files):
        data_file = draft / contents.data_files[name] if name in contents.data_files else None
        graph = models[name]
        save.save(graph.proto, graph.weights, draft / name, external_data=external_data, data_file=data_file)
    files = {path.relative_to(draft).as_posix(): _digest(path) for path in sorted(draft.rglob("*")) if path.is_file()}
    stored.write_json(draft / MANIFEST, {**stored.header("folder", _MANIFEST_VERSION), "files": files})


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
