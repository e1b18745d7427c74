"""Finds the data files that a path, a folder or a glob stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from autocast.base import stored
from autocast.base.errors import CalibrationDataError, brief, counted, listing
from autocast.base.log import logger, warn
from autocast.base.scripts import script_of
from autocast.data.columns import Column, Source
from autocast.data.readers.formats import READERS, TEST_DATA_INPUT, Context, NotDataError, read_file
from autocast.data.readers.images import is_image, read_images, unprepared_images_error
from autocast.data.readers.recordings import NotRecordedError, is_index, is_recording
from autocast.recorder.index import INDEX

_PICKLES = (".pt", ".pth", ".pkl", ".pickle")
_OTHER_IMAGES = (".bmp", ".gif", ".heic", ".tif", ".tiff", ".webp")
_START_OF_JSON = 4096
_SORTED_DIGITS = 24  # numbers in names are padded to this width for sorting


def _is_hidden(path: Path) -> bool:
    """Whether this is a dot file, or a folder that macOS or Python leaves behind."""
    return path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__")


def _natural_key(path: Path) -> list[str]:
    """A sort key by which 2 comes before 10."""
    key = []
    for part in re.split(r"(\d+)", str(path)):
        key.append(part.zfill(_SORTED_DIGITS) if part.isdigit() else part)
    return key


def _visible_in_order(paths: Iterable[Path]) -> list[Path]:
    visible = [path for path in paths if not _is_hidden(path)]
    return sorted(visible, key=_natural_key)


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every visible file under a folder. Links are followed, except those that lead back to an ancestor."""
    resolved = folder.resolve()
    if resolved in ancestors:
        return
    if is_recording(folder):
        yield folder / INDEX
        return
    try:
        entries = _visible_in_order(folder.iterdir())
    except OSError as error:
        raise CalibrationDataError(f"{folder}: cannot read: {brief(error)}.") from error
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry, (*ancestors, resolved))
        else:
            yield entry


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _is_data(path: Path) -> bool:
    """Whether a file that was found in a folder, or by a glob, should be read."""
    suffix = path.suffix.lower()
    if suffix == ".pb":
        return TEST_DATA_INPUT.fullmatch(path.name) is not None
    if suffix == ".json" and stored.is_ours(path):  # such as a plan or a report
        return is_index(path)
    return suffix in READERS


def _candidates(text: str) -> list[Path]:
    """Every file in the folder, or in all that the glob matches."""
    if os.path.isdir(text):
        matches = [Path(text)]
    else:
        matches = _visible_in_order(map(Path, glob.glob(text, recursive=True)))
    if not matches:
        raise CalibrationDataError(f"{text}: no such file or folder. Check the path of the calibration data.")
    files: list[Path] = []
    for match in matches:
        if match.is_dir():
            files.extend(_walk(match))
        else:
            files.append(match)
    return list(dict.fromkeys(files))


def files_at(text: str) -> list[Path]:
    """The files that would be read, so that none of them is overwritten, and a change is noticed."""
    script = script_of(text)
    if script is not None:
        return [script.path]
    if os.path.isfile(text):
        return [Path(text)]
    return [file for file in _candidates(text) if _is_data(file) or is_image(file)]


def _find_data_files(text: str, takes_images: bool) -> list[Path]:
    """The data files in a folder or glob, of which there must be one. Warns about any pickles there."""
    files = _candidates(text)
    pickles = [file.name for file in files if file.suffix.lower() in _PICKLES]
    if pickles:
        warn(f"{text}: passing over {listing(pickles)}, because pickles are never loaded.")
    data_files = [file for file in files if _is_data(file)]
    images = [file for file in files if is_image(file)]
    arrays = [file for file in data_files if _may_hold_arrays(file)] if images else []
    if takes_images:
        passed_over = [file.name for file in files if file.suffix.lower() in _OTHER_IMAGES or file in arrays]
        if passed_over:
            warn(f"{text}: passing over {listing(dict.fromkeys(passed_over))}: --preprocess takes JPEG and PNG files.")
    if images and takes_images:
        return images
    if images and not arrays:
        raise unprepared_images_error(text)
    if images:
        warn(f"{text}: passing over {counted(len(images), 'image')}, since --preprocess is not given.")
    if not data_files:
        raise CalibrationDataError(
            f"{text}: there is no data file here. Looked for {', '.join(READERS)}, JPEG and PNG."
        )
    return data_files


def _may_hold_arrays(path: Path) -> bool:
    """Whether a data file is more than labels beside some images."""
    if path.suffix.lower() != ".json" or is_index(path):
        return True
    with path.open("rb") as file:
        return b"array" in file.read(_START_OF_JSON)


def read_paths(texts: Iterable[str], context: Context) -> Iterator[Source]:
    """The sources in these files, folders and globs. Each file is read once."""
    files = []
    named_directly = set()  # rather than through a folder or a glob
    for text in texts:
        if os.path.isfile(text):
            files.append(Path(text))
            named_directly.add(Path(text))
        else:
            files.extend(_find_data_files(text, takes_images=context.options.preprocess is not None))
    unique_files = list(dict.fromkeys(files))
    images = [file for file in unique_files if is_image(file)]
    if images:
        yield from read_images(images, context)
    elif context.options.preprocess is not None:
        warn("--preprocess is ignored: the data has no JPEG or PNG file.")

    groups = _groups([file for file in unique_files if not is_image(file)], context)
    not_recorded = []
    for group in groups:
        try:
            sources = _read_group(group, context)
        except NotRecordedError as error:
            not_recorded.append(error)
            continue
        except NotDataError:
            if group[0] in named_directly:
                raise
            logger.info("Passing over %s, which holds no inputs.", group[0])
            continue
        yield from sources
    if not_recorded and len(not_recorded) == len(groups):
        raise not_recorded[0]


def _groups(files: list[Path], context: Context) -> list[list[Path]]:
    """The files, in groups that are read together.

    Files that hold one input each go together: a test data set, or .npy files named after the inputs.
    """
    input_names = {spec.name for spec in context.inputs}
    required_inputs = sum(spec.required for spec in context.inputs)
    folders_by_input = set()  # those with an .npy file for each input
    if required_inputs != 1:  # with one input, the other arrays may be samples too
        folders_by_input = {file.parent for file in files if _is_npy(file) and file.stem in input_names}
    groups: dict[Path, list[Path]] = {}
    for file in files:
        holds_one_input = TEST_DATA_INPUT.fullmatch(file.name) or (_is_npy(file) and file.parent in folders_by_input)
        key = file.parent / f"*{file.suffix}" if holds_one_input else file
        groups.setdefault(key, []).append(file)
    return list(groups.values())


def _read_group(files: list[Path], context: Context) -> list[Source]:
    """The sources of a lone file, or the one source that several files make up."""
    if len(files) == 1:
        return read_file(files[0], context)
    columns: dict[str | int, Column | list[Column]] = {}
    for file in files:
        (source,) = read_file(file, context)
        for key, column in source.columns.items():
            name = file.stem if _is_npy(file) else key
            columns[name] = column
    return [Source(str(files[0].parent), columns)]
