"""The disk and the private memory that a model of billions of weights takes."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.converters import ours
from benchmarks.tables import gibibytes, table
from benchmarks.workspace import Workspace

_GIB = 6


def run(space: Workspace, models: Sequence[str]) -> str:
    homes = {f"{_GIB} GiB of MatMuls": space.stress_model("heavy", _GIB)}
    homes["SmolLM2 1.7B"] = space.model("smollm2_large")
    rows = [[name, *_cells(space, home)] for name, home in homes.items()]
    return table(["Model", "Weights, GiB", "Seconds", "Peak disk", "Peak private memory"], rows)


def _cells(space: Workspace, home: Path) -> list[str]:
    """The result and the scratch files share one folder. Both peaks are given over the size of the weights."""
    folder = space.scratch("large")
    folder.mkdir(exist_ok=True)
    weights = sum(file.stat().st_size for file in home.glob("model.onnx*"))
    started, disk, memory = time.perf_counter(), 0, 0
    environment = os.environ | {"TMPDIR": str(folder)}
    with psutil.Popen(ours(home, folder / "result.onnx"), env=environment, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            with suppress(psutil.Error, OSError):
                disk = max(disk, sum(file.stat().st_size for file in folder.rglob("*")))
                usages = [each.memory_info() for each in (child, *child.children(recursive=True))]
                memory = max(memory, sum(usage.rss - usage.shared for usage in usages))
            time.sleep(0.1)
    for file in folder.iterdir():
        file.unlink()
    if child.returncode:
        raise RuntimeError(f"Converting {home} failed with exit code {child.returncode}.")
    seconds = time.perf_counter() - started
    return [gibibytes(weights), f"{seconds:.0f}", f"{disk / weights:.2f}", f"{memory / weights:.2f}"]
