"""Calibration data as Python programs hold it, and the scripts that make it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from autocast.base.errors import AutocastError, CalibrationDataError, brief
from autocast.base.scripts import SCRIPT_ERRORS, Script, importing_beside, load_function, script_failure, script_of
from autocast.data.columns import Column, InMemory, Source, spooled
from autocast.data.readers import paths
from autocast.data.readers.formats import Context
from autocast.ir.weights import Array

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
    return [file for text in named_paths(data) for file in paths.files_at(text)]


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
    yield from paths.read_paths(data_paths, context)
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
