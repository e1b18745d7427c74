"""Calibration data as Python programs hold it, and the scripts that make it."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from autocast.base.errors import AutocastError, CalibrationDataError, brief
from autocast.data import paths
from autocast.data.columns import Column, InMemory, Source, spooled
from autocast.data.formats import Context
from autocast.ir.weights import Array

_LABEL = "calibration_data"


def named_paths(data: Any) -> list[str]:
    """The paths, if the data is given as one or several."""
    items = data if isinstance(data, list | tuple) else [data]
    return [os.fspath(item) for item in items] if all(isinstance(i, str | os.PathLike) for i in items) else []


def read_sources(data: Any, context: Context) -> Iterator[Source]:
    if not (texts := named_paths(data)):
        yield from _from_object(data, _LABEL, context)
        return
    yield from paths.read_paths((text for text in texts if not paths.script_of(text)), context)
    for script in filter(None, map(paths.script_of, texts)):
        yield from _from_script(*script, context)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or _is_torch(value)


def _is_torch(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def _to_array(value: Any, subject: str) -> Array:
    try:
        if _is_torch(value):
            value = value.detach().cpu()
            value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
        if isinstance(value, list | tuple) and any(map(_is_torch, value)):
            value = [_to_array(item, subject) for item in value]
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CalibrationDataError(
            f"{subject} is not one array ({brief(error)}). Give samples of different shapes as a list of feeds."
        ) from error


def _from_item(item: Any, label: str, context: Context, *, copy: bool) -> Source:
    def column(value: Any, key: str | int) -> Column:
        array = _to_array(value, f"{label}: '{key}'")
        return spooled(array, context.spool) if copy else InMemory(array)

    if isinstance(item, Mapping):
        specs = {spec.name: spec for spec in context.inputs}
        columns: dict[str | int, Column | list[Column]] = {}
        for key, value in item.items():
            if key not in specs:
                columns[str(key)] = []  # only its name is needed, for a note or a suggestion
            elif value is not None:
                columns[key] = [column(v, key) for v in value] if specs[key].is_sequence else column(value, key)
        return Source(label, columns)
    if isinstance(item, list | tuple) and item and all(map(_is_array, item)):
        return Source(label, {position: column(value, position) for position, value in enumerate(item)})
    if _is_array(item) or isinstance(item, list):
        return Source(label, {0: column(item, 0)})
    raise CalibrationDataError(f"{label} is a {type(item).__name__}. Give a dict from input names to arrays.")


def _from_object(data: Any, label: str, context: Context) -> Iterator[Source]:
    required = sum(spec.required for spec in context.inputs)
    in_memory = isinstance(data, list | tuple)
    if isinstance(data, Mapping) or _is_array(data) or (in_memory and required > 1 and data and _is_array(data[0])):
        yield _from_item(data, label, context, copy=False)
        return
    # A CalibrationDataReader need not be iterable, and may raise when asked for its length.
    items: Iterable[Any] = _until_none(data) if hasattr(data, "get_next") else data
    if isinstance(data, bytes) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        raise CalibrationDataError(
            f"{label} is a {type(data).__name__}. Give a path, a dict of arrays, or an iterable of such dicts."
        )
    for number, item in enumerate(items):
        if isinstance(item, os.PathLike):  # as from Path.glob
            yield from read_sources(item, context)
        else:
            yield _from_item(item, f"{label}, feed {number}", context, copy=not in_memory)


def _until_none(reader: Any) -> Iterator[Any]:
    while (feed := reader.get_next()) is not None:
        yield feed


def _from_script(path: Path, function: str, context: Context) -> list[Source]:
    if not path.is_file():
        raise CalibrationDataError(f"{path}: no such script. Check the path of the calibration data.")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # stdout is for the summary
            load = runpy.run_path(str(path), run_name=path.stem).get(function)
            if not callable(load):
                raise CalibrationDataError(f"{path}: it has no function '{function}'. Name one as {path}:FUNCTION.")
            return list(_from_object(load(), str(path), context))
    except AutocastError:
        raise
    except Exception as error:
        raise CalibrationDataError(f"{path}: the script raised {type(error).__name__}: {brief(error)}.") from error
    finally:
        sys.path.remove(folder)
