"""What a tighter tolerance costs in 16-bit work."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.converters import MODELOPT, ONNXRUNTIME, OURS, convert
from benchmarks.tables import table
from benchmarks.workspace import HERE, Workspace

_MODELS = ("minilm", "flan_t5_encoder", "smollm2")
_TOLERANCES = (0.01, 0.003, 0.0015, 0.001, 0.0005)


def run(space: Workspace, models: Sequence[str]) -> str:
    points, rows = {}, []
    for model in (model for model in _MODELS if model in models):
        own = {t: convert(space, OURS, model, "--tolerance", str(t)) for t in _TOLERANCES}
        peers = {peer: convert(space, peer, model) for peer in (MODELOPT, ONNXRUNTIME)}
        points[model] = {
            kind: {str(key): run.quality for key, run in runs.items() if not run.fault}
            for kind, runs in (("tolerances", own), ("peers", peers))
        }
        rows += [
            [model, str(t), *run.cells(), *_gains(run.output.with_suffix(".json")), f"{run.cost.seconds:.0f}"]
            for t, run in own.items()
        ]
    if points:
        (figures := space.scratch("tolerances.json")).write_text(json.dumps(points))
        subprocess.run([space.python("models"), HERE / "plot.py", figures, space.folder / "tolerances.png"], check=True)
    return table(
        ["Model", "Tolerance", "Error", "Task", "MACs", "Traffic", "Size", "TensorRT", "CUDA", "Seconds"], rows
    )


def _gains(report: Path) -> list[str]:
    return [f"{entry['estimated_speedup']:.2f}x" for entry in json.loads(report.read_bytes())["speed"]]
