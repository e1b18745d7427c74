"""Calibration data as Python programs hold it, and the scripts that make it."""

from __future__ import annotations

import copy
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from autocast import stored
from autocast.data.columns import Column, InMemory, Source, spooled
from autocast.data.formats import READERS, TEST_DATA_INPUT, Context, NotDataError, read_file
from autocast.data.images import is_image, read_images, unprepared_images_error
from autocast.data.recordings import NotRecordedError, is_index, is_recording
from autocast.errors import AutocastError, CalibrationDataError, brief, counted, listing
from autocast.graph.weights import Array
from autocast.log import logger, warn
from autocast.parsing import SCRIPT_ERRORS, Script, importing_beside, load_function, script_failure, script_of
from autocast.recorder.index import INDEX

# Finds the data files that a path, a folder or a glob stands for.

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


# Calibration data as Python programs hold it, and the scripts that make it.

_LABEL = "calibration_data"
_MAX_PATHS_LISTED = 3


def named_paths(data: Any) -> list[str]:
    """The paths, if the data is given as one or several. Otherwise an empty list."""
    items = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return []
    return [os.fspath(item) for item in items]


def data_files(data: Any) -> list[Path]:
    """The files that would be read."""
    return [file for text in named_paths(data) for file in files_at(text)]


def label_of(data: Any) -> str:
    return ", ".join(named_paths(data)[:_MAX_PATHS_LISTED]) or _LABEL


def reusable(data: Any) -> Any:
    """The data in a form that several models can read, even if it is a generator or a reader."""
    if hasattr(data, "get_next"):
        data = _until_none(data)
    return [copy.deepcopy(item) for item in data] if isinstance(data, Iterator) else data


def read_sources(data: Any, context: Context) -> Iterator[Source]:
    """The sources in anything that a user may give as calibration data. Files come before scripts."""
    texts = named_paths(data)
    if isinstance(data, list) and data and isinstance(data[0], Source):  # already read
        yield from data
        return
    if not texts:
        yield from _from_object(data, _LABEL, context)
        return
    data_paths = [text for text in texts if not script_of(text)]
    yield from read_paths(data_paths, context)
    for text in texts:
        script = script_of(text)
        if script is not None:
            yield from _from_script(script, context)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or _is_torch(value)


def _is_torch(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def _to_array(value: Any, subject: str) -> Array:
    try:
        if _is_torch(value):
            value = value.detach().cpu()
            if "bfloat16" in str(value.dtype):  # NumPy has no such type
                value = value.float()
            value = value.numpy()
        if isinstance(value, list | tuple) and any(map(_is_torch, value)):
            value = [_to_array(item, subject) for item in value]
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CalibrationDataError(
            f"{subject} is not one array ({brief(error)}). Give samples of different shapes as a list of feeds."
        ) from error


def _from_item(item: Any, label: str, context: Context, *, must_copy: bool) -> Source:
    """One source, from a dict by input name, a list of arrays by position, or the array of a single input."""

    def column(value: Any, key: str | int) -> Column:
        array = _to_array(value, f"{label}: '{key}'")
        return spooled(array, context.spool) if must_copy else InMemory(array)

    if isinstance(item, Mapping):
        specs = {spec.name: spec for spec in context.inputs}
        columns: dict[str | int, Column | list[Column]] = {}
        for key, value in item.items():
            if key not in specs:
                columns[str(key)] = []  # only its name is needed, for a note or a suggestion
            elif value is None:
                continue
            elif specs[key].is_sequence:
                columns[key] = [column(tensor, key) for tensor in value]
            else:
                columns[key] = column(value, key)
        return Source(label, columns)
    if isinstance(item, list | tuple) and item and all(map(_is_array, item)):
        return Source(label, {position: column(value, position) for position, value in enumerate(item)})
    if _is_array(item) or isinstance(item, list):
        return Source(label, {0: column(item, 0)})
    raise CalibrationDataError(
        f"{label} is a {type(item).__name__}. Give a dict from input names to arrays, or the paths of files."
    )


def _is_one_source(data: Any, context: Context) -> bool:
    """Whether the data is a single item, rather than an iterable of items."""
    if isinstance(data, Mapping) or _is_array(data):
        return True
    # For a model with several inputs, a list of arrays holds one for each input. Otherwise it holds feeds.
    if not isinstance(data, list | tuple) or not data or not _is_array(data[0]):
        return False
    required = [spec.name for spec in context.inputs if spec.required]
    needed = [name for name in required if name not in context.may_be_left_out]
    has_one_for_each = len(data) == len(required) > 1
    return len(needed) > 1 or has_one_for_each


def _from_object(data: Any, label: str, context: Context) -> Iterator[Source]:
    if _is_one_source(data, context):
        yield _from_item(data, label, context, must_copy=False)
        return
    # A CalibrationDataReader need not be iterable, and may raise when asked for its length.
    items: Iterable[Any] = _until_none(data) if hasattr(data, "get_next") else data
    is_iterable = isinstance(items, Iterable) or hasattr(items, "__getitem__")
    if isinstance(data, bytes) or not is_iterable:
        raise CalibrationDataError(
            f"{label} is a {type(data).__name__}. Give a path, a dict of arrays, or an iterable of such dicts."
        )
    in_memory = isinstance(data, list | tuple)
    for number, item in enumerate(items):
        if isinstance(item, os.PathLike):  # as from Path.glob
            yield from read_sources(item, context)
        else:
            yield _from_item(item, f"{label}, feed {number}", context, must_copy=not in_memory)


def _until_none(reader: Any) -> Iterator[Any]:
    while (feed := reader.get_next()) is not None:
        yield feed


def _from_script(script: Script, context: Context) -> list[Source]:
    """Run a script, and return the sources in what its function gives."""
    with importing_beside(script):
        load = load_function(script, CalibrationDataError, "the calibration data")
        try:
            return list(_from_object(load(), str(script.path), context))
        except AutocastError:
            raise
        except SCRIPT_ERRORS as error:
            raise script_failure(script, error, CalibrationDataError) from error
