"""Chooses the file for a model's external data, so that no other model loses its weights."""

from __future__ import annotations

import itertools
from contextlib import suppress
from pathlib import Path

from autocast.base.errors import ModelError, OutputError
from autocast.base.files import is_utf8, same_file
from autocast.base.log import warn
from autocast.ir.load import external_locations


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def free_data_path(path: Path) -> Path:
    """``data_path``, or a numbered one if another model points at that, as an older result does once renamed."""
    usual = data_path(path)
    if not is_utf8(usual.name):
        raise OutputError(f"{path}: ONNX can only name external data in UTF-8, which this name is not. Choose another.")
    if not usual.exists():
        return usual
    others = [file for file in path.parent.iterdir() if _may_be_a_model(file) and not _follows(file, path)]
    owners = {file: model for model in sorted(others) for file in _files_of(model)}
    if usual.resolve() not in owners:
        return usual

    own_files = _files_of(path)
    numbered = (path.with_name(f"{path.name}.{number}.data") for number in itertools.count(2))
    unused = (file for file in numbered if not file.exists() or file.resolve() in own_files)
    free = next(file for file in unused if file.resolve() not in owners)
    warn(f"{owners[usual.resolve()].name} needs {usual.name}, so the weights of {path.name} go to {free.name}.")
    return free


def _follows(file: Path, output: Path) -> bool:
    """Whether the file is the output, or a link that will lead to the new one."""
    return file == output or (file.is_symlink() and not output.is_symlink() and same_file(file, output))


def _may_be_a_model(file: Path) -> bool:
    """Whether the file may be a model. One that was put aside may have any name."""
    return file.is_file() and file.suffix not in (".data", ".partial")


def _files_of(model: Path) -> set[Path]:
    with suppress(ModelError, OSError, ValueError):
        return {(model.parent / location).resolve() for location in external_locations(model)}
    return set()
