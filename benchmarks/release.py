"""Time and memory beside release 0.2.0."""

from __future__ import annotations

import io
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.converters import ours
from benchmarks.peers import HEADLINE
from benchmarks.process import Cost, succeed
from benchmarks.tables import gibibytes, table
from benchmarks.workspace import HERE, Workspace

_RELEASE = "3ff16a3"
_REPEATS = 2


def run(space: Workspace, models: Sequence[str]) -> str:
    sources = (_checked_out(space), HERE.parent)
    for source in sources:
        subprocess.run([sys.executable, "-m", "compileall", "-q", source / "autocast"], check=True)
    costs = {model: _costs(space, model, sources) for model in HEADLINE if model in models}
    ratios = {
        model: (old.seconds / new.seconds, new.peak_bytes / old.peak_bytes) for model, (old, new) in costs.items()
    }
    rows = []
    for model, (old, new) in costs.items():
        speed, memory = ratios[model]
        seconds = [f"{old.seconds:.1f}", f"{new.seconds:.1f}", f"{speed:.2f}"]
        rows.append([model, *seconds, gibibytes(old.peak_bytes), gibibytes(new.peak_bytes), f"{memory:.2f}"])
    speed, memory = map(geometric_mean, zip(*ratios.values(), strict=True))
    rows.append(["Geometric mean", "", "", f"**{speed:.2f}**", "", "", f"**{memory:.2f}**"])
    return table(["Model", "0.2.0: seconds", "now", "speed", "0.2.0: peak GiB", "now", "memory"], rows)


def _checked_out(space: Workspace) -> Path:
    archive = subprocess.run(["git", "archive", _RELEASE, "autocast"], cwd=HERE.parent, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(space.scratch(_RELEASE), filter="data")
    return space.scratch(_RELEASE)


def _costs(space: Workspace, model: str, sources: Sequence[Path]) -> list[Cost]:
    """For each source, the quickest of some runs. They take turns, because the machine's speed drifts."""
    command, log = ours(space.model(model), space.scratch("converted.onnx")), space.scratch("release.log")
    turns = [[succeed(command, log, folder=source) for source in sources] for _ in range(_REPEATS)]
    return [min(runs, key=lambda cost: cost.seconds) for runs in zip(*turns, strict=True)]
