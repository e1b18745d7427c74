"""The estimated time of each converter's result, from the graph that ONNX Runtime's CUDA provider makes of it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import stand_ins
from benchmarks.converters import ours
from benchmarks.tables import table
from benchmarks.workspace import HERE, Workspace, data

_MODELS = ("minilm", "flan_t5_encoder", "distilgpt2", "smollm2", "whisper_encoder", "resnet50")
_OURS = {"autocast": (), "In BF16": ("-t", "bf16"), "With `--fuse`": ("--fuse",)}
# The peers verify nothing, so their times count whether or not their results are right.
_PEER_SCRIPT = """
import sys, onnx, onnx_ir
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxruntime.transformers.optimizer import optimize_by_fusion
from onnxscript.rewriter.ort_fusions import optimize_for_ort
fuser, source, target = sys.argv[1:]
model = onnx.load(source)
if fuser == "onnxscript":
    model = onnx_ir.to_proto(optimize_for_ort(onnx_ir.from_proto(model))[0])
if fuser == "onnxruntime":
    model = optimize_by_fusion(model, "bert").model
    model.opset_import.add(domain="com.microsoft", version=1)
model = OnnxModel(model)
model.convert_float_to_float16(use_symbolic_shape_infer=fuser != "none", keep_io_types=True)
model.save_model_to_file(target)
"""


def run(space: Workspace, models: Sequence[str]) -> str:
    stand_ins.build(space.scratch("stand-ins"))
    rows = [_row(space, model) for model in _MODELS if model in models]
    return table(["Model", "FP32", "ORT float16", "The better fuser, then float16", *_OURS], rows)


def _row(space: Workspace, model: str) -> list[str]:
    home, output = space.model(model), space.scratch(f"{model}-cuda.onnx")
    original = _microseconds(space, home, home / "model.onnx")

    def time_after(command: Sequence[str | Path]) -> float:
        output.unlink(missing_ok=True)
        subprocess.run(command, capture_output=True)
        return _microseconds(space, home, output)

    fusers = ("none", "onnxscript", "onnxruntime")
    plain, *fused = (
        time_after([sys.executable, "-c", _PEER_SCRIPT, name, home / "model.onnx", output]) for name in fusers
    )
    cells = [f"{time:,.0f}" if time < float("inf") else "invalid" for time in (original, plain, min(fused))]
    for flags in _OURS.values():
        cells.append(f"{time_after(ours(home, output, '--target', 'cuda', *flags)):,.0f}")
    return [model, *cells]


def _microseconds(space: Workspace, home: Path, path: Path) -> float:
    """Infinite for a model that does not load."""
    command = [sys.executable, "-m", "benchmarks.cuda_graph", data(home, "eval"), path]
    environment = os.environ | {"LD_LIBRARY_PATH": str(space.scratch("stand-ins"))}
    ended = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent, env=environment)
    return float("inf") if ended.returncode else json.loads(ended.stdout.splitlines()[-1])["microseconds"]
