"""Runs a command as a whole process, and measures its time and peak memory."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MEMORY_LIMIT = 16 << 30  # a process that passes it is stopped, before it takes the machine with it
_PEAK_UNIT = 1 if psutil.MACOS else 1024


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    failure: str | None


def measure(command: Sequence[str | Path], log: Path, folder: Path | None = None) -> Cost:
    """The caller must be small: a child's peak starts at its parent's size."""
    started, failure = time.perf_counter(), None
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, cwd=folder) as child:
        watched = psutil.Process(child.pid)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with suppress(psutil.NoSuchProcess):
                if watched.memory_info().rss > MEMORY_LIMIT:
                    failure = f"over {MEMORY_LIMIT >> 30} GiB"
                    watched.kill()
            time.sleep(0.02)
        child.returncode = os.waitstatus_to_exitcode(ended[1])
    if child.returncode and not failure:
        failure = f"exit {child.returncode}"
    return Cost(time.perf_counter() - started, ended[2].ru_maxrss * _PEAK_UNIT, failure)


def succeed(command: Sequence[str | Path], log: Path, folder: Path | None = None) -> Cost:
    if (cost := measure(command, log, folder)).failure:
        raise RuntimeError(f"{' '.join(map(str, command))} failed ({cost.failure}). See {log}.")
    return cost
