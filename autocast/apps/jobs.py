"""Reads a job file, and checks all of it before any job runs.

A job keeps its paths as the file gives them, and runs with the file's folder as its current folder. So its reports and
messages name files as the user did.
"""

from __future__ import annotations

import glob
import hashlib
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autocast import stored
from autocast.apps.folder_files import files_in, is_model
from autocast.config import DECLARATIONS, Options
from autocast.data.images import settings_files
from autocast.data.recordings import is_index
from autocast.data.sources import files_at
from autocast.errors import AutocastError, UsageError, brief
from autocast.files import default_output
from autocast.graph.load import external_locations
from autocast.log import LEVELS
from autocast.parsing import PREPROCESSINGS, script_of
from autocast.plan import FolderPlan, Plan
from autocast.report.report import check_suffix
from autocast.stored import VERSION as RELEASE
from autocast.targets.target import target_of

# Reads a job file, and checks all of it before any job runs.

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
    folder: Path  # that of the job file, as an absolute path
    arguments: Mapping[str, Any]  # plain values; relative paths start at the folder
    needs_gpu: bool

    def texts(self, *keys: str) -> list[str]:
        """Return the paths that the job gives under these keys, as they are written."""
        texts: list[str] = []
        for key in keys:
            value = self.arguments.get(key, [])
            if not _names_a_recipe(key, value):
                texts += [value] if isinstance(value, str) else value
        return texts

    def paths(self, *keys: str) -> list[Path]:
        """Return the absolute paths that the job gives under these keys."""
        return [self.folder / _without_function(text) for text in self.texts(*keys)]


def _names_a_recipe(key: str, value: object) -> bool:
    """Return whether this is a built-in preprocessing, such as "imagenet", in the place of a path."""
    return key == "preprocess" and isinstance(value, str) and value.lower() in PREPROCESSINGS


def _without_function(path: str) -> str:
    script = script_of(path)
    return path if script is None else str(script.path)


def read_jobs(path: Path) -> list[Job]:
    root = _read_toml(path)
    _check_top_level(root)
    folder = Path(os.path.abspath(path)).parent
    defaults = _arguments(stored.Entry(root.value.get("defaults", {}), str(path), "defaults"))
    jobs = []
    for number, table in enumerate(root.value["job"], 1):
        entry = stored.Entry(table, str(path), f"job {number}")
        jobs.append(_job(number, folder, defaults | _arguments(entry), entry))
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


def _arguments(table: stored.Entry) -> dict[str, Any]:
    """Return a table's values, under keys that are spelled with underscores."""
    values = {key.lstrip("-").replace("-", "_"): value for key, value in table.of(dict).items()}
    if len(values) < len(table.value):
        table.refuse("has a key twice, with hyphens and with underscores.")
    if "model" in values:
        table.refuse("has the unknown key 'model'. Did you mean 'onnx_path'?")
    table = stored.Entry(values, table.file, table.place)
    table.check_keys(sorted(KEYS))

    for key, entry in table.items():
        if key in _ONE_PATH:
            values[key] = _path_text(entry)
        elif key == "preprocess" and _names_a_recipe(key, entry.of(str)):
            continue
        elif key in _SEVERAL_PATHS:
            items = entry.elements() if isinstance(entry.value, list) else [entry]
            values[key] = [_path_text(item) for item in items]
        elif key == "log_level" and entry.of(str).upper() not in LEVELS:
            entry.refuse(f"must be one of {', '.join(LEVELS)}.")
        elif key in _MODELOPT_SWITCHES:
            entry.of(bool)
    return values


def _path_text(entry: stored.Entry) -> str:
    text = entry.of(str)
    if not text or "\0" in text:
        entry.refuse("is not a path.")
    return os.path.expanduser(text)


def _job(number: int, folder: Path, arguments: dict[str, Any], entry: stored.Entry) -> Job:
    if "onnx_path" not in arguments:
        entry.refuse("lacks the key 'onnx_path'.")
    source = folder / arguments["onnx_path"]
    checked = dict(arguments)
    if isinstance(arguments.get("preprocess"), list):  # its check looks for the file
        checked["preprocess"] = [str(folder / text) for text in arguments["preprocess"]]
    try:
        options = Options.among(checked)
        if "plan" in arguments and source.is_dir():
            parts = FolderPlan.load(folder / arguments["plan"]).parts.values()
            options = next(iter(parts)).applied_to(options)
        elif "plan" in arguments and source.exists():  # a missing model fails only its own job
            options = Plan.load(folder / arguments["plan"]).applied_to(options)
        target_of(options)
        for report in arguments.get("report", ()):
            check_suffix(report)
    except UsageError as error:
        entry.refuse(f"is wrong: {error}")
    if "output_path" not in arguments:
        output = default_output(source, options.precision.name)
        is_absolute = os.path.isabs(arguments["onnx_path"])
        arguments["output_path"] = str(output) if is_absolute else os.path.relpath(output, folder)
    return Job(number, folder, arguments, options.needs_gpu)


def _check_outputs(jobs: list[Job], path: Path) -> None:
    """Refuse a job that would write over an input, the job file, the current folder or another output."""

    def identity(file: str | Path) -> str:
        return os.path.normcase(os.path.realpath(file))

    owners = {identity(file): f"an input of job {job.number}" for job in jobs for file in job.paths(*READ_KEYS)}
    owners[identity(path)] = "the job file"
    for folder in (Path.cwd(), *Path.cwd().parents):
        owners[identity(folder)] = "the current folder, or holds it"
    for job in jobs:
        for file in job.paths(*WRITTEN_KEYS):
            if identity(file) in owners:
                raise UsageError(
                    f"{path}: job {job.number} would write {file}, which is also {owners[identity(file)]}. "
                    "Give each job outputs of its own."
                )
            owners[identity(file)] = f"an output of job {job.number}"


# Remembers finished jobs, so that a rerun of the batch can skip them.
#
# A job's stamp is a hidden file beside its output. It holds a digest of the job's arguments and of the state of every
# file that the job read, and another of the files that it wrote. A job that runs the user's code gets no stamp, because
# a script or a plugin may read anything.

STAMP_VERSION = 2
_UNREADABLE = (AutocastError, OSError, ValueError)


def inputs_digest(job: Job) -> str | None:
    """Return a digest of everything that the job's result depends on, or ``None`` if that cannot be known."""
    runs_scripts = any(script_of(text) for text in job.texts(*READ_KEYS))
    if runs_scripts or job.texts("trt_plugins"):
        return None
    arguments = sorted((key, value) for key, value in job.arguments.items() if key != "log_level")
    return _digest(_input_files(job), repr((RELEASE, arguments)))


def write(job: Job, inputs: str | None, figures: dict[str, Any]) -> None:
    """Stamp a job as finished. ``inputs`` is the digest from before it ran, so that a change meanwhile is noticed."""
    if inputs is not None and figures["passed"] is not False:
        stamp = {"inputs": inputs, "outputs": _digest(_output_files(job)), "figures": figures}
        stored.write_json(_stamp_path(job), {**stored.header("job", STAMP_VERSION), **stamp})


def figures_if_unchanged(job: Job) -> dict[str, Any] | None:
    """Return the figures of the job's last run, or ``None`` if the job must run."""
    try:
        stamp = stored.read_json(_stamp_path(job), "job", STAMP_VERSION)
        if stamp["inputs"].of(str) == inputs_digest(job) and stamp["outputs"].of(str) == _digest(_output_files(job)):
            return stamp["figures"].of(dict)
    except _UNREADABLE:
        pass
    return None


def _stamp_path(job: Job) -> Path:
    (output,) = job.paths("output_path")
    return output.with_name(f".{output.name}.job.json")


def _digest(files: Iterable[Path], request: str = "") -> str | None:
    """Return a digest of the files' states, or ``None`` if any of them is not a regular file.

    The inode and the time of the last status change show a replacement that kept the size and the modification time.
    """
    states = []
    try:
        for file in files:
            if not file.is_file():
                return None
            status = file.stat()
            states.append(
                (os.path.realpath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            )
    except _UNREADABLE:  # the job itself reports what is wrong
        return None
    return hashlib.sha256(ascii((request, states)).encode()).hexdigest()


def _input_files(job: Job) -> Iterator[Path]:
    for key in READ_KEYS:
        for text in job.texts(key):
            if key == "onnx_path":
                yield from _model_files(job.folder / text)
            elif key == "calibration_data":
                yield from _data_files(job.folder, text)
            elif key == "preprocess":
                yield from settings_files(str(job.folder / text))
            else:
                yield job.folder / text


def _output_files(job: Job) -> Iterator[Path]:
    for key in WRITTEN_KEYS:
        for path in job.paths(key):
            yield from _model_files(path) if key == "output_path" else [path]


def _model_files(path: Path) -> Iterator[Path]:
    """Yield a model and its weight files, or those of every model in a folder with the folder's other files."""
    if path.is_dir():
        for file in sorted(files_in(path)):
            yield from _model_files(file) if is_model(file.name) else [file]
        return
    yield path
    for location in sorted(external_locations(path)):
        beside = path.parent / location
        yield beside if beside.exists() else path.resolve().parent / location


def _data_files(folder: Path, text: str) -> Iterator[Path]:
    """Yield the files that a path or a glob of calibration data stands for, with the arrays of any recording."""
    path = folder / text
    pattern = str(path) if path.exists() else os.path.join(glob.escape(str(folder)), text)
    for file in files_at(pattern):
        yield from sorted(files_in(file.parent)) if is_index(file) else [file]
