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
from autocast.data.paths import files_at
from autocast.ir.save import data_path

VERSION = 1
States = dict[str, list[int] | None]


def _path(job: Job) -> Path:
    output = Path(job.arguments["output_path"])
    return output.with_name(f".{output.name}.job.json")


def states(files: Iterable[str | Path]) -> States:
    """The size and the time of change of each file."""
    found: States = {}
    for file in map(str, files):
        status = os.stat(file) if os.path.exists(file) else None
        found[file] = status and [status.st_size, status.st_mtime_ns]
    return found


def input_states(job: Job) -> States:
    data = [file for text in job.paths("calibration_data") for file in files_at(text)]
    return states([*job.paths(*(key for key in READ_KEYS if key != "calibration_data")), *data])


def _output_states(job: Job) -> States:
    return states([*job.paths(*WRITTEN_KEYS), data_path(Path(job.arguments["output_path"]))])


def _request(job: Job) -> Any:
    return stored.strict({"release": RELEASE, **{k: v for k, v in job.arguments.items() if k != "log_level"}})


def write(job: Job, inputs: States, weights: States, figures: dict[str, Any]) -> None:
    """``inputs`` is from before the job ran, so that a change made meanwhile is noticed."""
    stamp = {"request": _request(job), "inputs": inputs, "weights": weights, "outputs": _output_states(job)}
    stored.write_json(_path(job), {**stored.header("job", VERSION), **stamp, "figures": figures})


def figures_if_unchanged(job: Job) -> dict[str, Any] | None:
    try:
        stamp = stored.read_json(_path(job), "job", VERSION)
        now = {
            "request": _request(job),
            "inputs": input_states(job),
            "weights": states(stamp["weights"].of(dict)),
            "outputs": _output_states(job),
        }
        return stamp["figures"].of(dict) if all(stamp[key].value == value for key, value in now.items()) else None
    except (AutocastError, OSError):
        return None
