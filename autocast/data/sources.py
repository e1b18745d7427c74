"""Turns whatever the user gives as calibration data into ``Source`` objects.

``_parse`` is the one place that tells the accepted forms apart:

- *Paths* of files, folders, globs and Python scripts. Folders are searched for data files in natural order, and
  ``formats.py`` reads each file of arrays. Text, audio and images go through the model's processor. A script is run,
  and its function returns data in any of these forms.
- One *item*: a dict from input names to arrays, or the array of a model's only input. PyTorch tensors count as arrays.
- An *iterable* of items, such as a list, a generator, a data loader or ONNX Runtime's ``CalibrationDataReader``.

An iterable other than a list or a tuple may be readable only once, and may reuse its buffers. So its arrays are copied
to scratch space as they arrive.
"""

from __future__ import annotations

import copy
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autocast import stored
from autocast.data.columns import Column, InMemory, Source, spooled
from autocast.data.formats import OTHER_WAYS, READERS, TEST_DATA_INPUT, Context, NotDataError, read_file
from autocast.data.images import read_images
from autocast.data.processors import AUDIO, IMAGES, TEXT, read_audio, read_texts
from autocast.data.recordings import NotRecordedError, is_index, is_recording
from autocast.errors import AutocastError, CalibrationDataError, brief, counted, listing
from autocast.graph.weights import Array
from autocast.log import logger, warn
from autocast.parsing import SCRIPT_ERRORS, Script, importing_beside, load_function, script_failure, script_of
from autocast.recorder.index import INDEX

_PICKLES = (".pt", ".pth", ".pkl", ".pickle")
_OTHER_MEDIA = (".bmp", ".gif", ".heic", ".tif", ".tiff", ".webp", ".aac", ".m4a", ".wma")
_MEDIA = ((IMAGES, read_images), (AUDIO, read_audio), (TEXT, read_texts))
# The names of the notes and settings that come with a model or a data set. In a folder of texts they are no samples.
_NOT_SAMPLES = re.compile("readme.*|licen[cs]e|labels|classes|vocab|merges|tokenizer|.*config|.*_tokens(_map)?", re.I)
_START_OF_JSON = 4096  # bytes that are searched for a sign of Polygraphy's arrays
_SORTED_DIGITS = 24  # numbers in names are padded to this width for sorting


def _is_hidden(path: Path) -> bool:
    """Return whether this is a dot file, or a folder that macOS or Python leaves behind."""
    return path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__")


def _natural_key(path: Path) -> list[str]:
    """Return a sort key by which 2 comes before 10."""
    return [part.zfill(_SORTED_DIGITS) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def _visible_in_order(paths: Iterable[Path]) -> list[Path]:
    visible = [path for path in paths if not _is_hidden(path)]
    return sorted(visible, key=_natural_key)


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield every visible file under a folder. Links are followed, except those that lead back to an ancestor."""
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
    """Return whether a file that was found in a folder, or by a glob, should be read."""
    suffix = path.suffix.lower()
    if suffix == ".pb":
        return TEST_DATA_INPUT.fullmatch(path.name) is not None
    if suffix == ".json" and stored.is_ours(path):  # such as a plan or a report
        return is_index(path)
    return suffix in READERS


def _candidates(text: str) -> list[Path]:
    """Return every file in the folder, or in the files and folders that the glob matches."""
    if os.path.isdir(text):
        matches = [Path(text)]
    else:
        matches = _visible_in_order(map(Path, glob.glob(text, recursive=True)))
    if not matches:
        raise CalibrationDataError(f"{text}: no such file or folder. Check the path of the calibration data.")
    files: list[Path] = []
    for match in matches:
        files += _walk(match) if match.is_dir() else [match]
    return list(dict.fromkeys(files))


def files_at(text: str) -> list[Path]:
    """Return the files that one path stands for. Callers protect them from being overwritten, and watch for changes."""
    script = script_of(text)
    if script is not None:
        return [script.path]
    if os.path.isfile(text):
        return [Path(text)]
    files = _candidates(text)
    return _texts_among(files) or [*filter(_is_data, files), *IMAGES.among(files), *AUDIO.among(files)]


def is_processed(path: Path) -> bool:
    """Return whether this is an image, audio or text, as opposed to a file of arrays."""
    return any(medium.among([path]) for medium, _ in _MEDIA)


def _texts_among(files: list[Path]) -> list[Path]:
    """Return a folder's text files, unless it has other data. Beside that they are notes, labels or transcripts."""
    if IMAGES.among(files) or AUDIO.among(files):
        return []
    is_note = {file: file.suffix.lower() in (".txt", ".json") and _NOT_SAMPLES.fullmatch(file.stem) for file in files}
    rest = [file for file in files if not is_note[file]]
    return [] if any(map(_is_data, rest)) else TEXT.among(rest)


def _find_data_files(text: str, prefers_media: bool) -> list[Path]:
    """Return the data files in a folder or glob, of which there must be at least one. Warn of any that are skipped.

    Images or audio are preferred to arrays beside them only with ``--preprocess`` (``prefers_media``).
    """
    files = _candidates(text)
    pickles = [file.name for file in files if file.suffix.lower() in _PICKLES]
    if pickles:
        warn(f"{text}: passing over {listing(pickles)}, because pickles are never loaded.")
    data_files = [file for file in files if _is_data(file)]
    media = max(IMAGES.among(files), AUDIO.among(files), key=len)  # an album's cover is not a sample
    arrays = [file for file in data_files if _may_hold_arrays(file)] if media else []
    if media and (prefers_media or not arrays):
        passed_over = [file.name for file in files if file.suffix.lower() in _OTHER_MEDIA or file in arrays]
        if passed_over:
            names = listing(dict.fromkeys(passed_over))
            warn(f"{text}: passing over {names}: --preprocess takes JPEG and PNG files, or audio such as WAV.")
        return media
    if media:
        noun = "image" if IMAGES.among(media) else "audio file"
        warn(f"{text}: passing over {counted(len(media), noun)}, since --preprocess is not given.")
    found = _texts_among(files) or data_files
    if not found:
        raise CalibrationDataError(
            f"{text}: there is no data file here. Looked for {', '.join(READERS)}, .txt, .jsonl, audio, JPEG and PNG. "
            f"{OTHER_WAYS}"
        )
    return found


def _may_hold_arrays(path: Path) -> bool:
    """Return whether a data file may hold inputs, as opposed to a JSON file of labels beside some images."""
    if path.suffix.lower() != ".json" or is_index(path):
        return True
    with path.open("rb") as file:
        return b"array" in file.read(_START_OF_JSON)


def _read_paths(texts: Iterable[str], context: Context) -> Iterator[Source]:
    """Yield the sources in these files, folders and globs. A file that is named twice is read once."""
    files = []
    named_directly = set()  # rather than through a folder or a glob
    for text in texts:
        if os.path.isfile(text):
            files.append(Path(text))
            named_directly.add(Path(text))
        else:
            files.extend(_find_data_files(text, prefers_media=context.options.preprocess is not None))
    unique_files = list(dict.fromkeys(files))
    for medium, read in _MEDIA:
        if samples := medium.among(unique_files):
            yield from read(samples, context)
    if context.options.preprocess is not None and not any(map(is_processed, unique_files)):
        warn("--preprocess is ignored: the data has no images, audio or text.")

    groups = _groups([file for file in unique_files if not is_processed(file)], context)
    not_recorded = []
    for group in groups:
        try:
            yield from _read_group(group, context)
        except NotRecordedError as error:
            not_recorded.append(error)
        except NotDataError:
            if group[0] in named_directly:
                raise
            logger.info("Passing over %s, which holds no inputs.", group[0])
    if not_recorded and len(not_recorded) == len(groups):
        raise not_recorded[0]


def _groups(files: list[Path], context: Context) -> list[list[Path]]:
    """Group the files that hold one input each, and so form a source together. Any other file is a group by itself.

    Such files are the ``input_N.pb`` of a test data set, and .npy files that are named after the inputs.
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
    """Return the sources in a single file, or the one source that several files make up."""
    if len(files) == 1:
        return read_file(files[0], context)
    columns: dict[str | int, Column | list[Column]] = {}
    for file in files:
        (source,) = read_file(file, context)
        for key, column in source.columns.items():
            name = file.stem if _is_npy(file) else key
            columns[name] = column
    return [Source(str(files[0].parent), columns)]


# The forms in which the user may give data

_LABEL = "calibration_data"
_MAX_PATHS_LISTED = 3


class _Data(NamedTuple):
    """The user's data, by its form. At most one field is set, and none if the object is not calibration data."""

    paths: Sequence[str] = ()
    item: Any = None
    items: Iterable[Any] | None = None


def _parse(data: Any) -> _Data:
    """Tell the forms of calibration data apart. This reads no file, and takes nothing from an iterator."""
    members = data if isinstance(data, list | tuple) else [data]
    if members and all(isinstance(member, str | os.PathLike) for member in members):
        return _Data(paths=list(map(os.fspath, members)))
    if isinstance(data, Mapping) or _is_array(data):
        return _Data(item=data)
    if hasattr(data, "get_next"):  # a CalibrationDataReader need not be iterable
        return _Data(items=_until_none(data))
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    return _Data(items=data) if is_iterable and not isinstance(data, bytes) else _Data()


def named_paths(data: Any) -> list[str]:
    """Return the paths that the data consists of, or an empty list if it is given as Python objects."""
    return list(_parse(data).paths)


def data_files(data: Any) -> list[Path]:
    """Return the files that reading the data would open."""
    return [file for text in named_paths(data) for file in files_at(text)]


def label_of(data: Any) -> str:
    """Return the name of the data in messages."""
    return ", ".join(named_paths(data)[:_MAX_PATHS_LISTED]) or _LABEL


def reusable(data: Any) -> Any:
    """Return the data in a form that several models can read, even if it is a generator or a reader."""
    items = _parse(data).items
    return [copy.deepcopy(item) for item in items] if isinstance(items, Iterator) else data


def read_sources(data: Any, context: Context, label: str = _LABEL) -> Iterator[Source]:
    """Yield the sources in anything that a user may give as calibration data. Files come before scripts."""
    paths, item, items = _parse(data)
    if paths:
        scripts = list(filter(None, map(script_of, paths)))
        yield from _read_paths([path for path in paths if not script_of(path)], context)
        for script in scripts:
            yield from _from_script(script, context)
    elif item is not None or _has_an_array_for_each_input(items, context):
        yield _from_item(data, label, context, must_copy=False)
    elif items is not None:
        for number, member in enumerate(items):
            if isinstance(member, Source):  # the caller has read it already, from a recording
                yield member
            elif isinstance(member, os.PathLike):  # as from Path.glob
                yield from read_sources(member, context)
            else:
                must_copy = not isinstance(items, list | tuple)
                yield _from_item(member, f"{label}, feed {number}", context, must_copy=must_copy)
    else:
        raise CalibrationDataError(
            f"{label} is a {type(data).__name__}. Give a path, a dict of arrays, or an iterable of such dicts."
        )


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
    """Return the source for a dict by input name, a list of arrays by position, or the array of the only input."""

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


def _has_an_array_for_each_input(items: Iterable[Any] | None, context: Context) -> bool:
    """Return whether a list of arrays is one feed for a model with several inputs, and not a list of feeds."""
    if not isinstance(items, list | tuple) or not items or not _is_array(items[0]):
        return False
    required = [spec.name for spec in context.inputs if spec.required]
    needed = [name for name in required if name not in context.may_be_left_out]
    return len(needed) > 1 or len(items) == len(required) > 1


def _until_none(reader: Any) -> Iterator[Any]:
    while (feed := reader.get_next()) is not None:
        yield feed


def _from_script(script: Script, context: Context) -> list[Source]:
    """Run a script, and return the sources in the data that its function returns or yields."""
    with importing_beside(script):
        load = load_function(script, CalibrationDataError, "the calibration data")
        try:
            return list(read_sources(load(), context, str(script.path)))
        except AutocastError:
            raise
        except SCRIPT_ERRORS as error:
            raise script_failure(script, error, CalibrationDataError) from error
