"""Remembers finished jobs, so that a rerun of the batch can skip them.

A job's stamp is a hidden file beside its output. It holds a digest of the job's arguments and of the state of every
file that the job read, and another of the files that it wrote. A job that runs the user's code gets no stamp, because
a script or a plugin may read anything.
"""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from autocast.base import stored
from autocast.base.errors import AutocastError
from autocast.base.scripts import script_of
from autocast.base.version import VERSION as RELEASE
from autocast.batch.jobs import READ_KEYS, WRITTEN_KEYS, Job
from autocast.data.readers.paths import files_at
from autocast.data.readers.preprocessing import settings_files
from autocast.data.readers.recordings import is_index
from autocast.flows.folders.contents import files_in, is_model
from autocast.ir.load import external_locations

VERSION = 2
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
        stored.write_json(_stamp_path(job), {**stored.header("job", VERSION), **stamp})


def figures_if_unchanged(job: Job) -> dict[str, Any] | None:
    """Return the figures of the job's last run, or ``None`` if the job must run."""
    try:
        stamp = stored.read_json(_stamp_path(job), "job", VERSION)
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
