"""Remembers finished jobs, in a hidden file beside each output, so that a rerun can skip them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from autocast.base import stored
from autocast.base.errors import AutocastError
from autocast.base.version import VERSION as RELEASE
from autocast.batch.jobs import READ_KEYS, WRITTEN_KEYS, Job
from autocast.data.readers.paths import files_at
from autocast.ir.data_files import data_path

VERSION = 1
States = dict[str, list[int] | None]


def _path(job: Job) -> Path:
    output = Path(job.arguments["output_path"])
    return output.with_name(f".{output.name}.job.json")


def states(files: Iterable[str | Path]) -> States:
    """The size and the modification time of each file, or ``None`` for one that does not exist."""
    found: States = {}
    for file in map(str, files):
        if os.path.isdir(file):
            found |= states(path for path in sorted(Path(file).rglob("*")) if path.is_file())
        elif os.path.exists(file):
            status = os.stat(file)
            found[file] = [status.st_size, status.st_mtime_ns]
        else:
            found[file] = None
    return found


def input_states(job: Job) -> States:
    # Calibration data may be given as folders and globs; every other input is a file.
    data_files = [file for text in job.paths("calibration_data") for file in files_at(text)]
    other_keys = [key for key in READ_KEYS if key != "calibration_data"]
    return states([*job.paths(*other_keys), *data_files])


def _output_states(job: Job) -> States:
    external_data = data_path(Path(job.arguments["output_path"]))
    return states([*job.paths(*WRITTEN_KEYS), external_data])


def _request(job: Job) -> Any:
    """The release of autocast and the arguments that affect the result, as they are stored."""
    arguments = {key: value for key, value in job.arguments.items() if key != "log_level"}
    return stored.strict({"release": RELEASE, **arguments})


def write(job: Job, inputs: States, weights: States, figures: dict[str, Any]) -> None:
    """Record a job as finished. ``inputs`` is from before it ran, so that a change made meanwhile is noticed."""
    stamp = {
        **stored.header("job", VERSION),
        "request": _request(job),
        "inputs": inputs,
        "weights": weights,
        "outputs": _output_states(job),
        "figures": figures,
    }
    stored.write_json(_path(job), stamp)


def figures_if_unchanged(job: Job) -> dict[str, Any] | None:
    """The figures of the job's last run, or ``None`` if there was none or anything has changed since."""
    try:
        stamp = stored.read_json(_path(job), "job", VERSION)
        now = {
            "request": _request(job),
            "inputs": input_states(job),
            "weights": states(stamp["weights"].of(dict)),
            "outputs": _output_states(job),
        }
        if any(stamp[key].value != value for key, value in now.items()):
            return None
        return stamp["figures"].of(dict)
    except (AutocastError, OSError):
        return None
