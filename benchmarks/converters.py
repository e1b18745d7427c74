"""Runs one converter on one model, and judges the result on data that it never saw."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.process import Cost, measure
from benchmarks.workspace import HERE, Workspace, data

OURS, MODELOPT, ONNXRUNTIME = "autocast", "ModelOpt", "ORT float16"
_TASKS = {
    **dict.fromkeys(("resnet50", "vit", "distilgpt2", "smollm2", "gpt2_with_cache", "whisper_decoder"), "top1"),
    **dict.fromkeys(("minilm", "minilm_unpadded", "flan_t5_encoder", "whisper_encoder"), "cosine"),
    "smollm2_with_cache": "top1",
    "detr": "iou",
    "piper": "log_mel",
}
# The converter leaves its Casts out of order, and ONNX Runtime's own way to save sorts them.
_FLOAT16_SCRIPT = """
import sys, onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
OnnxModel(convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True)).save_model_to_file(sys.argv[2])
"""


@dataclass(frozen=True)
class Run:
    """``quality`` holds the judge's figures, and ``fault`` says why there are none."""

    converter: str
    model: str
    output: Path
    cost: Cost
    quality: dict[str, float]
    fault: str | None
    task: str = ""

    def cells(self) -> list[str]:
        """Error, task-level figure, multiply-adds, traffic and size, for a table."""
        error, figures = self.fault or f"{self.quality['error']:.2g}", self.quality
        if not figures:
            return [error, "", "", "", ""]
        return [error, self.task, f"{figures['low_macs']:.1%}", f"{figures['traffic']:.2f}", f"{figures['size']:.2f}"]


def flags(home: Path, output: Path, samples: Path | None = None) -> list[str | Path]:
    """The command line that ModelOpt and autocast share."""
    source = ["--onnx_path", home / "model.onnx", "--calibration_data", samples or data(home, "calib")]
    return [*source, "--output_path", output, "--keep_io_types"]


def ours(home: Path, output: Path, *more: str, samples: Path | None = None) -> list[str | Path]:
    return [sys.executable, "-m", "autocast", *flags(home, output, samples), *more]


@cache  # two parts of the benchmark need the same runs of the peers
def convert(space: Workspace, converter: str, model: str, *more: str) -> Run:
    home, output = space.model(model), space.scratch("-".join([model, converter, *more]) + ".onnx")
    if converter == OURS:
        command = ours(home, output, "--report", str(output.with_suffix(".json")), *more)
    elif converter == MODELOPT:
        command = [space.python("modelopt"), "-m", "modelopt.onnx.autocast", *flags(home, output)]
    else:
        command = [space.python("onnxruntime"), "-c", _FLOAT16_SCRIPT, home / "model.onnx", output]
    print(f"Running {converter} on {model}", *more, file=sys.stderr)
    output.unlink(missing_ok=True)
    cost = measure(command, space.scratch(f"{model}.{converter}.log"))
    if cost.failure:
        return Run(converter, model, output, cost, {}, cost.failure)
    return Run(converter, model, output, cost, *_judge(home, output))


def _judge(home: Path, converted: Path) -> tuple[dict[str, float], str | None, str]:
    command = [sys.executable, "-m", "tests.support.judge", home / "model.onnx", converted, data(home, "eval")]
    judged = subprocess.run([*command, _TASKS[home.name]], capture_output=True, text=True, cwd=HERE.parent)
    if judged.returncode:
        return {}, "invalid model", ""
    verdict = json.loads(judged.stdout)
    quality = {key: verdict[key] for key in ("error", "low_macs", "traffic", "size")}
    if verdict["mismatched"]:
        return quality, "wrong length", ""
    if verdict["error"] == float("inf"):
        return quality, "not finite", ""
    return quality, None, verdict["task"]
