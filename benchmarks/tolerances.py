"""What a tighter tolerance costs in 16-bit work."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence

from benchmarks.converters import OURS, convert
from benchmarks.tables import table
from benchmarks.workspace import Workspace

_MODELS = ("minilm", "flan_t5_encoder", "smollm2")
_TOLERANCES = (0.003, 0.0015, 0.001, 0.0005)


def run(space: Workspace, models: Sequence[str]) -> str:
    rows = []
    for model, tolerance in itertools.product((model for model in _MODELS if model in models), _TOLERANCES):
        rows.append(_row(space, model, tolerance, "any"))
    if "smollm2" in models:
        rows.append(_row(space, "smollm2", 0.001, "tensorrt"))
    head = ["Model", "Tolerance", "Target", "Error", "Task", "MACs", "Traffic", "Size", "Speed-ups", "Seconds"]
    return table(head, rows)


def _row(space: Workspace, model: str, tolerance: float, target: str) -> list[str]:
    own = convert(space, OURS, model, "--tolerance", str(tolerance), "--target", target)
    estimates = json.loads(own.output.with_suffix(".json").read_bytes())["speed"]
    gains = ", ".join(f"{entry['estimated_speedup']:.2f}x" for entry in estimates)
    return [model, str(tolerance), target, *own.cells(), gains, f"{own.cost.seconds:.0f}"]
