"""How time and memory grow with samples, nodes and weights."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.converters import ours
from benchmarks.process import Cost, succeed
from benchmarks.tables import gibibytes, table
from benchmarks.workspace import HERE, Workspace

_NO_VERIFICATION = ("--verify_samples", "0")
_SAMPLE_COUNTS = {"resnet50": (16, 272), "whisper_encoder": (8, 56)}
_REPEATS = 3
_HEAVY_GIB = 3
_RESIZING_SCRIPT = """
import sys, numpy
arrays = numpy.load(sys.argv[1]).items()
numpy.savez(sys.argv[2], **{name: numpy.resize(a, (int(sys.argv[3]), *a.shape[1:])) for name, a in arrays})
"""


def run(space: Workspace, models: Sequence[str]) -> str:
    def cost(kind: str, size: int, *more: str) -> Cost:
        print(f"Running autocast on {kind} {size}", file=sys.stderr)
        command = ours(space.stress_model(kind, size), space.scratch("converted.onnx"), *more)
        return succeed(command, space.scratch(f"{kind}{size}.log"))

    rows = [_one_more_sample(space, model) for model in _SAMPLE_COUNTS if model in models]
    few, many = (cost("samples", count).peak_bytes for count in (100, 1000))
    rows.append(_row("Peak GiB for 1,000 samples, against 100", gibibytes(many), gibibytes(few), many / few))
    small, large = (cost("deep", nodes, *_NO_VERIFICATION).seconds for nodes in (5000, 50_000))
    rows.append(_row("Seconds for 50,000 nodes, against 5,000", f"{large:.1f}", f"{small:.1f}", large / small))
    peak = cost("heavy", _HEAVY_GIB).peak_bytes
    rows.append(_row("Peak GiB, against the weights'", gibibytes(peak), f"{_HEAVY_GIB:.2f}", peak / (_HEAVY_GIB << 30)))
    return table(["Measure", "Figure", "Against", "Ratio"], rows)


def _row(measure: str, figure: str, against: str, ratio: float) -> list[str]:
    return [measure, figure, against, f"{ratio:.2f}"]


def _one_more_sample(space: Workspace, model: str) -> list[str]:
    """The slope between few and many samples, from the fastest of some runs of each."""
    print(f"Timing one more sample of {model}", file=sys.stderr)
    home, (few, many), log = space.model(model), _SAMPLE_COUNTS[model], space.scratch("samples.log")

    def seconds(count: int) -> list[float]:
        samples = space.scratch("samples.npz")
        subprocess.run([sys.executable, "-c", _RESIZING_SCRIPT, home / "calib.npz", samples, str(count)], check=True)
        floor: list[str | Path] = [sys.executable, HERE / "floor.py", home / "model.onnx", samples]
        commands = (ours(home, space.scratch("converted.onnx"), *_NO_VERIFICATION, samples=samples), floor)
        timings = [[succeed(command, log).seconds for command in commands] for _ in range(_REPEATS)]
        return [min(column) for column in zip(*timings, strict=True)]

    own, floor = ((b - a) / (many - few) for a, b in zip(seconds(few), seconds(many), strict=True))
    measure = f"Milliseconds for one more sample of {model}, against a plain run"
    return _row(measure, f"{own * 1000:.0f}", f"{floor * 1000:.0f}", own / floor)
