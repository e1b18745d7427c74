"""Checks and opens the arguments of the public functions that name files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeGuard

from autocast.base.errors import UsageError, listing
from autocast.base.files import AnyPath
from autocast.base.log import warn
from autocast.calibration.statistics import Statistics
from autocast.data.readers.objects import data_files
from autocast.ir.graph import Graph
from autocast.report.report import check_suffix


def several(given: Any) -> list[Any]:
    """An argument that may be none, one or many, as a list."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [given]


def paths_among(*given: object) -> list[Path]:
    return [Path(item) for item in given if isinstance(item, str | os.PathLike)]


def file_path(given: object, noun: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"The path of {noun} cannot be {given!r:.60}.")
    if os.fspath(given).endswith(("/", os.sep)):
        raise UsageError(f"{given}: this names a folder. Give the name of a file.")
    return Path(given)


def is_folder(model: object) -> TypeGuard[AnyPath]:
    return isinstance(model, str | os.PathLike) and os.path.isdir(model)


def folder_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise UsageError(f"A folder of models needs an output_path that names a folder, not {given!r:.60}.")
    if Path(given).suffix.lower() == ".onnx":
        raise UsageError(
            f"{given}: a folder of models gives a folder. Name one, or give a single .onnx file as the model."
        )
    return Path(given)


def report_paths(given: Any) -> list[Path]:
    paths = [file_path(item, "a report") for item in several(given)]
    for path in paths:
        check_suffix(path)
    return paths


def merged_statistics(given: list[Any]) -> Statistics | None:
    parts = []
    for part in given:
        parts.append(part if isinstance(part, Statistics) else Statistics.load(file_path(part, "statistics")))
    if not parts:
        return None
    merged = Statistics.merge(*parts)
    if not merged.feeds:
        raise UsageError(f"{merged.origin} covers no feed. Give the statistics of the other shards too.")
    if merged.shards:
        shards = listing(f"{first}/{step}" for first, step in merged.shards)
        warn(f"The statistics are not of whole runs: {shards} is left over. Is a shard missing, or given twice?")
    return merged


def input_files(model: object, graph: Graph, data: Any = None) -> list[Path]:
    """Every file of a model and its data, none of which may be overwritten."""
    return [*paths_among(model), *graph.weights.files, *data_files(data)]
