"""Writes the counterpart of an export's folder, whole or not at all."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from autocast.base.errors import ModelError, OutputError, UsageError, listing
from autocast.base.files import as_output_error, locked
from autocast.flows.folders.contents import Contents
from autocast.ir import save
from autocast.ir.graph import Graph
from autocast.transforms.prepare.normalize import load_graph


def check_folder(contents: Contents, output: Path, reports: Collection[Path] = ()) -> None:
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
    lost = _files_that_would_be_lost(contents, target, reports)
    if lost:
        raise UsageError(
            f"{output}: replacing this folder would lose {listing(lost, 3)}. Choose a new folder, or move that."
        )


def _files_that_would_be_lost(contents: Contents, target: Path, reports: Collection[Path]) -> list[str]:
    """The files that are not written again, copies that were edited, and models that are no results."""
    rewritten = {*contents.models, *contents.others, *contents.data_files.values()}
    rewritten |= {f"{name}.data" for name in contents.models}
    report_files = {path.resolve() for path in reports}
    files = [path for path in target.rglob("*") if not path.is_dir() and path not in report_files]
    names = sorted(path.relative_to(target).as_posix() for path in files)

    lost = [name for name in names if name not in rewritten]
    lost += [name for name in names if name in contents.others and _is_edited(target / name, contents.folder / name)]
    models = [name for name in names if name in contents.models]
    if all(_is_all_fp32(target / name) for name in models):
        lost += models
    return lost


def _is_edited(copy: Path, source: Path) -> bool:
    return copy.stat().st_mtime_ns > source.stat().st_mtime_ns and not filecmp.cmp(copy, source, shallow=False)


def _is_all_fp32(path: Path) -> bool:
    with suppress(ModelError):
        return not load_graph(path).has_low_tensors
    return False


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
