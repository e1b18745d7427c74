"""Reads the job file of ``autocast batch``, and remembers which of its jobs are finished.

A job file is TOML. Each ``[[job]]`` table is one conversion, with the flags of ``convert`` as its keys, and the table
``[defaults]`` applies to every job. The whole file is checked before any job runs, so that a typo in the last job
does not show only after hours.

A job keeps its paths as the file gives them, and runs with the file's folder as its current folder. So its reports and
messages name files as the user did.

A finished job leaves a stamp, which is a hidden file beside its output. The stamp holds a digest of the job's arguments
and of the state of every file that the job read, and another of the files that it wrote. A rerun skips the job if both
digests still match. A job that runs the user's code gets no stamp, because a script or a plugin may read anything.
"""

from __future__ import annotations

import glob
import hashlib
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from autocast import __version__, parsing, stored
from autocast.apps.folder_files import files_in, is_model
from autocast.config import CONVERT, DECLARATIONS, FLAGS, Options, flags_of
from autocast.data.processors import settings_beside, settings_files
from autocast.data.recordings import is_index
from autocast.data.sources import files_at
from autocast.errors import AutocastError, UsageError, brief
from autocast.files import default_output
from autocast.graph.load import external_locations
from autocast.plan import FolderPlan, Plan
from autocast.report import check_suffix
from autocast.targets.target import target_of

_VERSION = 1
_STAMP_VERSION = 2
_MAX_BYTES = 16 << 20

KEYS = flags_of(CONVERT)
PATH_KEYS = [key for key in KEYS if FLAGS[key].kind.is_path]
_WRITTEN_KEYS = ("output_path", "save_plan", "report")
_READ_KEYS = [key for key in PATH_KEYS if key not in _WRITTEN_KEYS]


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
            if not _is_built_in(key, value):
                texts += [value] if isinstance(value, str) else value
        return texts

    def paths(self, *keys: str) -> list[Path]:
        """Return the absolute paths that the job gives under these keys."""
        return [self.folder / _without_function(text) for text in self.texts(*keys)]


def _is_built_in(key: str, value: object) -> bool:
    """Return whether this is the name of something built in, such as "imagenet" or "top1", in the place of a path."""
    names = {"preprocess": parsing.PREPROCESSINGS, "metric": parsing.METRIC_NAMES}
    return isinstance(value, str) and value.lower() in names.get(key, ())


def _without_function(path: str) -> str:
    """Return the file of ``script.py:function``, and any other path as it is."""
    script = parsing.script_of(path)
    return path if script is None else str(script.path)


def read_jobs(path: Path) -> list[Job]:
    """Read and check a job file."""
    text = stored.read_text(path, _MAX_BYTES)
    folder = Path(os.path.abspath(path)).parent
    with stored.naming(path):
        root = _parse_toml(text)
        defaults = _arguments(root.get("defaults", {}), "defaults")
        jobs = []
        for number, table in enumerate(root["job"], 1):
            arguments = defaults | _arguments(table, f"job {number}")
            if "onnx_path" not in arguments:
                raise UsageError(f"'job {number}' lacks the key 'onnx_path'.")
            with stored.naming(f"'job {number}' is wrong"):
                jobs.append(_job(number, folder, arguments))
        _check_outputs(jobs, path)
    return jobs


def _parse_toml(text: str) -> dict[str, Any]:
    """Parse a job file, and check its top level."""
    try:
        root = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " Write a Windows path in 'single quotes', or with forward slashes." if "\\" in text else ""
        raise UsageError(f"this is not valid TOML: {brief(error)}.{hint}") from error
    for key in root:
        if key.replace("-", "_") in KEYS:
            raise UsageError(f"the file has the key '{key}' outside any table. Put it under [defaults] or a [[job]].")
    stored.check_keys(root, ("version", "defaults", "job"))
    stored.check_version(root.get("version", _VERSION), _VERSION)
    if not isinstance(root.get("job"), list) or not root["job"]:
        raise UsageError("the file has no jobs. Begin each with [[job]], in double brackets.")
    return root


def _arguments(table: Any, place: str) -> dict[str, Any]:
    """Return a table's values, under keys that are spelled with underscores. ``_job`` checks the options among them."""
    given = stored.convert(table, dict[str, Any], place)
    values = {key.lstrip("-").replace("-", "_"): value for key, value in given.items()}
    if len(values) < len(given):
        raise UsageError(f"'{place}' has a key twice, with hyphens and with underscores.")
    if "model" in values:
        raise UsageError(f"'{place}' has the unknown key 'model'. Did you mean 'onnx_path'?")
    stored.check_keys(values, KEYS, place)

    for key, value in values.items():
        kind, subject = FLAGS[key].kind, f"'{place}.{key}'"
        if kind.is_path and (kind.nargs or kind.repeats):
            values[key] = [_path(item, subject) for item in parsing.texts(value, subject)]
        elif kind.is_path:
            values[key] = _path(value, subject)
        elif key not in DECLARATIONS:
            kind.check(value, subject)
    return values


def _path(value: Any, subject: str) -> str:
    text = parsing.text(value, subject)
    if not text or "\0" in text:
        raise UsageError(f"{subject} is not a path.")
    return os.path.expanduser(text)


def _job(number: int, folder: Path, arguments: dict[str, Any]) -> Job:
    """Check a job's options, against its plan too, and name its output if the file does not."""
    source = folder / arguments["onnx_path"]
    checked = dict(arguments)
    if "preprocess" in arguments and not _is_built_in("preprocess", arguments["preprocess"]):
        checked["preprocess"] = folder / arguments["preprocess"]  # this option's check looks for the file
    options = Options.among(checked)
    if "plan" in arguments and source.is_dir():
        parts = FolderPlan.load(folder / arguments["plan"]).parts.values()
        options = next(iter(parts)).applied_to(options)
    elif "plan" in arguments and source.exists():  # a missing model fails only its own job
        options = Plan.load(folder / arguments["plan"]).applied_to(options)
    target_of(options)  # refuses an unknown target or GPU
    for report in arguments.get("report", ()):
        check_suffix(report)
    if "output_path" not in arguments:
        output = default_output(source, options.precision.name)
        is_absolute = os.path.isabs(arguments["onnx_path"])
        arguments["output_path"] = str(output) if is_absolute else os.path.relpath(output, folder)
    return Job(number, folder, arguments, options.needs_gpu)


def _check_outputs(jobs: list[Job], path: Path) -> None:
    """Refuse a job that would write over an input, the job file, the current folder or another output."""

    def identity(file: str | Path) -> str:
        return os.path.normcase(os.path.realpath(file))

    owners = {identity(file): f"an input of job {job.number}" for job in jobs for file in job.paths(*_READ_KEYS)}
    owners[identity(path)] = "the job file"
    for folder in (Path.cwd(), *Path.cwd().parents):
        owners[identity(folder)] = "the current folder, or holds it"
    for job in jobs:
        for file in job.paths(*_WRITTEN_KEYS):
            if identity(file) in owners:
                raise UsageError(
                    f"job {job.number} would write {file}, which is also {owners[identity(file)]}. "
                    "Give each job outputs of its own."
                )
            owners[identity(file)] = f"an output of job {job.number}"


# Stamps

_UNREADABLE = (AutocastError, OSError, ValueError)


class Figures(Struct):
    """What the summary of a batch shows of a job's report. A job that failed before it had one has the defaults."""

    passed: bool | None = None
    error: float | None = None
    low_share: float | None = None
    warnings: list[str] = []
    estimated_speedups: dict[str, float] = {}  # by runtime
    weight_bytes: int | None = None


class _Stamp(Struct):
    inputs: str
    outputs: str
    figures: Figures


def inputs_digest(job: Job) -> str | None:
    """Return a digest of everything that the job's result depends on, or ``None`` if that cannot be known."""
    runs_scripts = any(parsing.script_of(text) for text in job.texts(*_READ_KEYS))
    if runs_scripts or job.texts("trt_plugins"):
        return None
    arguments = sorted((key, value) for key, value in job.arguments.items() if key != "log_level")
    return _digest(_input_files(job), repr((__version__, arguments)))


def write_stamp(job: Job, inputs: str | None, figures: Figures) -> None:
    """Stamp a job as finished. ``inputs`` is the digest from before it ran, so that a change meanwhile is noticed."""
    outputs = _digest(_output_files(job))
    if inputs and outputs and figures.passed is not False:
        stored.write_json(_stamp_path(job), stored.to_document("job", _STAMP_VERSION, _Stamp(inputs, outputs, figures)))


def figures_if_unchanged(job: Job) -> Figures | None:
    """Return the figures of the job's last run, or ``None`` if the job must run."""
    with suppress(*_UNREADABLE):
        stamp = stored.load(_stamp_path(job), "job", _STAMP_VERSION, _Stamp)
        if stamp.inputs == inputs_digest(job) and stamp.outputs == _digest(_output_files(job)):
            return stamp.figures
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
            real_path = os.path.realpath(file)
            states.append((real_path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
    except _UNREADABLE:  # the job itself reports what is wrong
        return None
    return hashlib.sha256(ascii((request, states)).encode()).hexdigest()


def _input_files(job: Job) -> Iterator[Path]:
    for key in _READ_KEYS:
        for text in job.texts(key):
            if key == "onnx_path":
                yield from _model_files(job.folder / text)
                yield from settings_beside(job.folder / text)
            elif key == "calibration_data":
                yield from _data_files(job.folder, text)
            elif key == "preprocess":
                yield from settings_files(str(job.folder / text))
            else:
                yield job.folder / text


def _output_files(job: Job) -> Iterator[Path]:
    for key in _WRITTEN_KEYS:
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
