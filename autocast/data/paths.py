"""Finds the data files that a path, a folder or a glob stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from autocast.base import stored
from autocast.base.errors import CalibrationDataError, brief, listing
from autocast.base.log import logger, warn
from autocast.data.columns import Source
from autocast.data.formats import READERS, TEST_DATA_INPUT, Context, NotDataError, read_file

_PICKLES = (".pt", ".pth", ".pkl", ".pickle")


def script_of(text: str) -> tuple[Path, str] | None:
    """The script and the function, if the text is ``script.py[:function]``."""
    match = re.fullmatch(r"(.*\.py)(?::(\w+))?", text, re.DOTALL)
    return (Path(match[1]), match[2] or "load_data") if match and not os.path.isdir(text) else None


def _is_litter(path: Path) -> bool:
    return path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__")


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted as people count: 2 comes before 10."""

    def key(path: Path) -> list[str]:
        return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]

    return sorted((path for path in paths if not _is_litter(path)), key=key)


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    try:
        entries = _in_order(folder.iterdir())
    except OSError as error:
        raise CalibrationDataError(f"{folder}: cannot read: {brief(error)}.") from error
    for entry in entries:
        yield from _walk(entry, (*above, folder.resolve())) if entry.is_dir() else [entry]


def _is_data(path: Path) -> bool:
    if path.suffix.lower() == ".pb":
        return TEST_DATA_INPUT.fullmatch(path.name) is not None
    return path.suffix.lower() in READERS and not (path.suffix.lower() == ".json" and stored.is_ours(path))


def _candidates(text: str) -> list[Path]:
    """Every file in the folder, or in all that the glob matches."""
    matches = [Path(text)] if os.path.isdir(text) else _in_order(map(Path, glob.glob(text, recursive=True)))
    if not matches:
        raise CalibrationDataError(f"{text}: no such file or folder. Check the path of the calibration data.")
    return list(dict.fromkeys(file for match in matches for file in (_walk(match) if match.is_dir() else [match])))


def files_at(text: str) -> list[Path]:
    """The files that would be read, so that none of them is overwritten, and a change is noticed."""
    if script := script_of(text):
        return [script[0]]
    return [Path(text)] if os.path.isfile(text) else list(filter(_is_data, _candidates(text)))


def read_paths(texts: Iterable[str], context: Context) -> Iterator[Source]:
    named: dict[Path, bool] = {}  # file -> whether the user named it, rather than its folder
    for text in texts:
        if os.path.isfile(text):
            named[Path(text)] = True
            continue
        files = _candidates(text)
        if pickles := [file.name for file in files if file.suffix.lower() in _PICKLES]:
            warn(f"{text}: passing over {listing(pickles)}, because pickles are never loaded.")
        if not any(map(_is_data, files)):
            raise CalibrationDataError(f"{text}: there is no data file here. Looked for {', '.join(READERS)}.")
        named |= {file: False for file in files if _is_data(file) and file not in named}
    for files in _groups(named, context):
        try:
            sources = [read_file(file, context) for file in files]
        except NotDataError:
            if named[files[0]]:
                raise
            logger.info("Passing over %s, which holds no inputs.", files[0])
            continue
        if len(files) == 1:
            yield from sources[0]
            continue
        columns = {
            file.stem if file.suffix.lower() == ".npy" else key: column
            for file, (source,) in zip(files, sources, strict=True)
            for key, column in source.columns.items()
        }
        yield Source(str(files[0].parent), columns)


def _groups(files: Iterable[Path], context: Context) -> list[list[Path]]:
    """Files that hold one input each go together: a test data set, or .npy files named after the inputs."""
    files = list(files)
    names = {spec.name for spec in context.inputs}
    by_input = {file.parent for file in files if file.suffix.lower() == ".npy" and file.stem in names}
    if sum(spec.required for spec in context.inputs) == 1:  # then the other arrays may be samples too
        by_input = set()
    groups: dict[Path, list[Path]] = {}
    for file in files:
        joins = TEST_DATA_INPUT.fullmatch(file.name) or (file.suffix.lower() == ".npy" and file.parent in by_input)
        groups.setdefault(file.parent / f"*{file.suffix}" if joins else file, []).append(file)
    return list(groups.values())
