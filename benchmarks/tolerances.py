"""What a tighter tolerance costs in 16-bit work."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from benchmarks.converters import OURS, convert
from benchmarks.tables import table
from benchmarks.workspace import Workspace

_MODELS = ("minilm", "flan_t5_encoder", "smollm2")
_TOLERANCES = (0.003, 0.0015)


def run(space: Workspace, models: Sequence[str]) -> str:
    chosen = [model for model in _MODELS if model in models]
    rows = [_row(space, *case) for case in itertools.product(chosen, _TOLERANCES, ("tensorrt", "cuda"))]
    head = ["Model", "Tolerance", "Target", "Error", "Task", "Multiply-adds in FP16", "Size", "Speed-up"]
    return table(head, rows)


def _row(space: Workspace, model: str, tolerance: float, target: str) -> list[str]:
    own = convert(space, OURS, model, "--tolerance", str(tolerance), "--target", target)
    estimates = own.report["speed"]
    gains = ", ".join(f"{entry['estimated_speedup']:.2f}x" for entry in estimates)
    task, multiply_adds, _, size = own.cells()
    error = own.error_on_tensorrt() if target == "tensorrt" else own.error()
    return [model, str(tolerance), target, error, task, multiply_adds, size, gains]
