"""The estimated time of each converter's result, from the kernels that NVIDIA's compiler makes of it."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.compiled import Compiled
from benchmarks.converters import MODELOPT, ONNXRUNTIME, OURS, convert
from benchmarks.tables import table
from benchmarks.workspace import HERE, Workspace, data

_MODELS = ("minilm", "flan_t5_encoder", "resnet50", "distilgpt2", "smollm2", "whisper_encoder", "detr")


def run(space: Workspace, models: Sequence[str]) -> str:
    rows = [_row(space, model) for model in _MODELS if model in models]
    return table(["Model", "FP32", ONNXRUNTIME, MODELOPT, OURS], rows)


def _row(space: Workspace, model: str) -> list[str]:
    home = space.model(model)
    runs = [convert(space, converter, model) for converter in (ONNXRUNTIME, MODELOPT, OURS)]
    engines = [compile_model(home, path) for path in (home / "model.onnx", *(run.output for run in runs))]
    return [model, *map(_cell, engines)]


def compile_model(home: Path, path: Path) -> Compiled | None:
    """In a process of its own, because the builder may crash."""
    command = [sys.executable, "-m", "benchmarks.compiled", data(home, "calib"), home / "model.onnx", path]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent)
    return None if ended.returncode else Compiled(**json.loads(ended.stdout.splitlines()[-1]))


def _cell(engine: Compiled | None) -> str:
    if engine is None:
        return "no engine"
    attention = f" ({engine.fused_attention})" if engine.fused_attention else ""
    return f"{engine.microseconds:,.0f}{attention}"
