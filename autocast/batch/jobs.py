"""Reads a job file, and checks all of it before any job runs."""

from __future__ import annotations

import inspect
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autocast import api
from autocast.base import stored
from autocast.base.errors import UsageError, brief
from autocast.base.files import default_output
from autocast.base.log import LEVELS
from autocast.options import OPTION_NAMES, Options
from autocast.plan import Plan
from autocast.report.report import check_suffix
from autocast.targets.target import check_target

VERSION = 1
MAX_BYTES = 16 << 20

KEYS = ({*inspect.signature(api.convert).parameters} - {"model", "custom_rule"}) | {"onnx_path", "log_level"}
_ONE_PATH = ("onnx_path", "output_path", "plan", "save_plan")
_SEVERAL_PATHS = ("calibration_data", "statistics", "trt_plugins", "report")
READ_KEYS = ("onnx_path", "plan", "calibration_data", "statistics", "trt_plugins")
WRITTEN_KEYS = ("output_path", "save_plan", "report")


@dataclass(frozen=True)
class Job:
    number: int  # from 1, in the order of the file
    arguments: Mapping[str, Any]  # plain values, with absolute paths
    needs_gpu: bool

    def paths(self, *keys: str) -> list[str]:
        values = [self.arguments.get(key, []) for key in keys]
        return [path for value in values for path in ([value] if isinstance(value, str) else value)]


def read_jobs(path: Path) -> list[Job]:
    text = stored.read_text(path, MAX_BYTES)
    try:
        root = stored.Entry(tomllib.loads(text), str(path))
    except (ValueError, RecursionError) as error:
        hint = " Write a Windows path in 'single quotes', or with forward slashes." if "\\" in text else ""
        raise UsageError(f"{path}: this is not valid TOML: {brief(error)}.{hint}") from error
    if stray := next((key for key in root.value if key.replace("-", "_") in KEYS), None):
        root.refuse(f"has the key '{stray}' outside any table. Put it under [defaults] or a [[job]].")
    root.check_keys(("version", "defaults", "job"))
    if "version" in root.value:
        root["version"].check_version(VERSION)
    if not isinstance(root.value.get("job"), list) or not root.value["job"]:
        root.refuse("has no jobs. Begin each with [[job]], in double brackets.")
    folder = Path(os.path.abspath(path)).parent
    defaults = _table(stored.Entry(root.value.get("defaults", {}), str(path), "defaults"), folder)
    jobs = []
    for number, table in enumerate(root.value["job"], 1):
        entry = stored.Entry(table, str(path), f"job {number}")
        jobs.append(_job(number, defaults | _table(entry, folder), entry))
    _check_outputs(jobs, path)
    return jobs


def _table(table: stored.Entry, folder: Path) -> dict[str, Any]:
    values = {key.lstrip("-").replace("-", "_"): value for key, value in table.of(dict).items()}
    if len(values) < len(table.value):
        table.refuse("has a key twice, with hyphens and with underscores.")
    table = stored.Entry(values, table.file, table.place)
    if "model" in values:
        table.refuse("has the unknown key 'model'. Did you mean 'onnx_path'?")
    table.check_keys(sorted(KEYS))

    def absolute(entry: stored.Entry) -> str:
        if not entry.of(str) or "\0" in entry.value:
            entry.refuse("is not a path.")
        return os.path.normpath(folder / os.path.expanduser(entry.of(str)))

    for key, entry in table.items():
        if key in _ONE_PATH:
            values[key] = absolute(entry)
        elif key in _SEVERAL_PATHS:
            values[key] = [absolute(item) for item in (entry.elements() if isinstance(entry.value, list) else [entry])]
        elif key == "log_level" and entry.of(str).upper() not in LEVELS:
            entry.refuse(f"must be one of {', '.join(LEVELS)}.")
        elif key not in OPTION_NAMES and key != "log_level":
            entry.of(bool)
    return values


def _job(number: int, arguments: dict[str, Any], entry: stored.Entry) -> Job:
    if "onnx_path" not in arguments:
        entry.refuse("lacks the key 'onnx_path'.")
    try:
        options = Options.of(**{key: value for key, value in arguments.items() if key in OPTION_NAMES})
        if "plan" in arguments:
            options = Plan.load(arguments["plan"]).applied_to(options)
        check_target(options.target)
        for report in arguments.get("report", ()):
            check_suffix(report)
    except UsageError as error:
        entry.refuse(f"is wrong: {error}")
    arguments.setdefault("output_path", str(default_output(arguments["onnx_path"], options.precision.name)))
    return Job(number, arguments, options.needs_gpu)


def _check_outputs(jobs: list[Job], path: Path) -> None:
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
