"""Reads a job file, and checks all of it before any job runs."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autocast.base import stored
from autocast.base.checks import PREPROCESSINGS
from autocast.base.errors import UsageError, brief
from autocast.base.files import default_output
from autocast.base.log import LEVELS
from autocast.base.scripts import script_of
from autocast.options import DECLARATIONS, Options
from autocast.plan import Plan
from autocast.report.report import check_suffix
from autocast.targets.target import target_named

VERSION = 1
MAX_BYTES = 16 << 20

_OPTIONS = [name for name, option in DECLARATIONS.items() if option.flag is not None]
_PATH_OPTIONS = [name for name in _OPTIONS if DECLARATIONS[name].holds_paths]
_MODELOPT_SWITCHES = ("calibrate_per_node", "use_standalone_type_inference")
_ONE_PATH = ("onnx_path", "output_path", "plan", "save_plan")
_SEVERAL_PATHS = ("calibration_data", "statistics", "report", *_PATH_OPTIONS)

READ_KEYS = ("onnx_path", "plan", "calibration_data", "statistics", *_PATH_OPTIONS)
WRITTEN_KEYS = ("output_path", "save_plan", "report")
KEYS = {*_OPTIONS, *READ_KEYS, *WRITTEN_KEYS, *_MODELOPT_SWITCHES, "log_level"}


@dataclass(frozen=True)
class Job:
    number: int  # from 1, in the order of the file
    arguments: Mapping[str, Any]  # plain values, with absolute paths
    needs_gpu: bool

    def paths(self, *keys: str) -> list[str]:
        """All the paths that the job gives under these keys."""
        paths: list[str] = []
        for key in keys:
            value = self.arguments.get(key, [])
            paths += [value] if isinstance(value, str) else value
        return [_without_function(path) for path in paths]


def _without_function(path: str) -> str:
    script = script_of(path)
    return path if script is None else str(script.path)


def read_jobs(path: Path) -> list[Job]:
    root = _read_toml(path)
    _check_top_level(root)
    folder = Path(os.path.abspath(path)).parent
    defaults = _arguments(stored.Entry(root.value.get("defaults", {}), str(path), "defaults"), folder)
    jobs = []
    for number, table in enumerate(root.value["job"], 1):
        entry = stored.Entry(table, str(path), f"job {number}")
        jobs.append(_job(number, defaults | _arguments(entry, folder), entry))
    _check_outputs(jobs, path)
    return jobs


def _read_toml(path: Path) -> stored.Entry:
    text = stored.read_text(path, MAX_BYTES)
    try:
        return stored.Entry(tomllib.loads(text), str(path))
    except (ValueError, RecursionError) as error:
        hint = " Write a Windows path in 'single quotes', or with forward slashes." if "\\" in text else ""
        raise UsageError(f"{path}: this is not valid TOML: {brief(error)}.{hint}") from error


def _check_top_level(root: stored.Entry) -> None:
    for key in root.value:
        if key.replace("-", "_") in KEYS:
            root.refuse(f"has the key '{key}' outside any table. Put it under [defaults] or a [[job]].")
    root.check_keys(("version", "defaults", "job"))
    if "version" in root.value:
        root["version"].check_version(VERSION)
    if not isinstance(root.value.get("job"), list) or not root.value["job"]:
        root.refuse("has no jobs. Begin each with [[job]], in double brackets.")


def _arguments(table: stored.Entry, folder: Path) -> dict[str, Any]:
    """A table's values, under keys with underscores, and with its paths resolved against ``folder``."""
    values = {key.lstrip("-").replace("-", "_"): value for key, value in table.of(dict).items()}
    if len(values) < len(table.value):
        table.refuse("has a key twice, with hyphens and with underscores.")
    if "model" in values:
        table.refuse("has the unknown key 'model'. Did you mean 'onnx_path'?")
    table = stored.Entry(values, table.file, table.place)
    table.check_keys(sorted(KEYS))

    for key, entry in table.items():
        if key in _ONE_PATH:
            values[key] = _absolute(entry, folder)
        elif key == "preprocess" and entry.of(str).lower() in PREPROCESSINGS:
            continue
        elif key in _SEVERAL_PATHS:
            items = entry.elements() if isinstance(entry.value, list) else [entry]
            values[key] = [_absolute(item, folder) for item in items]
        elif key == "log_level" and entry.of(str).upper() not in LEVELS:
            entry.refuse(f"must be one of {', '.join(LEVELS)}.")
        elif key in _MODELOPT_SWITCHES:
            entry.of(bool)
    return values


def _absolute(entry: stored.Entry, folder: Path) -> str:
    text = entry.of(str)
    if not text or "\0" in text:
        entry.refuse("is not a path.")
    return os.path.normpath(folder / os.path.expanduser(text))


def _job(number: int, arguments: dict[str, Any], entry: stored.Entry) -> Job:
    if "onnx_path" not in arguments:
        entry.refuse("lacks the key 'onnx_path'.")
    try:
        options = Options.among(arguments)
        if "plan" in arguments:
            options = Plan.load(arguments["plan"]).applied_to(options)
        target_named(options.target)
        for report in arguments.get("report", ()):
            check_suffix(report)
    except UsageError as error:
        entry.refuse(f"is wrong: {error}")
    arguments.setdefault("output_path", str(default_output(arguments["onnx_path"], options.precision.name)))
    return Job(number, arguments, options.needs_gpu)


def _check_outputs(jobs: list[Job], path: Path) -> None:
    """Refuse a job that would write over an input, the job file, or another output."""

    def identity(file: str | Path) -> str:
        return os.path.normcase(os.path.realpath(file))

    owners = {identity(file): f"an input of job {job.number}" for job in jobs for file in job.paths(*READ_KEYS)}
    owners[identity(path)] = "the job file"
    for job in jobs:
        for file in job.paths(*WRITTEN_KEYS):
            if identity(file) in owners:
                raise UsageError(
                    f"{path}: job {job.number} would write {file}, which is also {owners[identity(file)]}. "
                    "Give each job outputs of its own."
                )
            owners[identity(file)] = f"an output of job {job.number}"
