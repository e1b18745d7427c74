"""Runs one converter on one model, and judges the result on data that it never saw."""

from __future__ import annotations

import json
import math
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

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


_FEEDS_WITH_FP16_SUMS = 4  # really rounding every partial sum takes seconds for each feed
_RUINED = 0.1  # FP16 sums cannot help a model with this error, so they are not tried


@dataclass(frozen=True)
class Run:
    """One converter's run on one model. The result is judged only when a table asks, so that timing comes first."""

    home: Path
    output: Path
    cost: Cost

    @cached_property
    def verdict(self) -> dict[str, Any] | None:
        """The figures of ``tests/support/judge.py``, or ``None`` if there is no valid model to judge."""
        if self.cost.failure:
            return None
        return judged_by("tests.support.judge", self.home, self.output, _TASKS[self.home.name])

    @property
    def fault(self) -> str | None:
        """Why the result has no error to show."""
        if self.verdict is None:
            return self.cost.failure or "invalid model"
        if self.verdict["mismatched"]:
            return "wrong length"
        return "not finite" if self.verdict["error"] == math.inf else None

    @property
    def report(self) -> dict[str, Any]:
        """autocast's own report."""
        return json.loads(self.output.with_suffix(".json").read_bytes())

    def error(self) -> str:
        """The error with FP32 sums and exact FP32 products."""
        return self.fault or f"{self.verdict['error']:.2g}"

    def error_on_tensorrt(self) -> str:
        """The error with TensorRT's FP16 sums, and with TF32 unless autocast's report says to turn that off."""
        if self.fault or self.verdict["error"] > _RUINED:
            return ""
        has_tf32 = not self.output.with_suffix(".json").exists() or self.report["verification"]["tf32"]
        fp32_products = "tf32" if has_tf32 else "exact"
        found = judged_by("benchmarks.fp16_sums", self.home, self.output, str(_FEEDS_WITH_FP16_SUMS), fp32_products)
        return "not judged" if found is None else f"{found['error']:.2g}"

    def cells(self) -> list[str]:
        """The task's figure, the multiply-adds, the traffic and the size, for a table."""
        figures = self.verdict
        if figures is None:
            return ["", "", "", ""]
        task = "" if self.fault else figures["task"]
        return [task, f"{figures['low_macs']:.1%}", f"{figures['traffic']:.2f}", f"{figures['size']:.2f}"]


def judged_by(module: str, home: Path, converted: Path, *arguments: str) -> dict[str, Any] | None:
    """Run a judge on the model's unseen samples, and return its figures. Return ``None`` if the judge fails."""
    command = [sys.executable, "-m", module, home / "model.onnx", converted, data(home, "eval"), *arguments]
    judged = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent)
    return None if judged.returncode else json.loads(judged.stdout)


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
    return Run(home, output, measure(command, space.scratch(f"{model}.{converter}.log")))
