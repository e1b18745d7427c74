"""autocast's ``convert_to_f16`` inside ModelOpt's ``quantize``, beside ModelOpt's own."""

from __future__ import annotations

import itertools
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import onnx

from benchmarks.converters import MODELOPT, OURS, judged_by
from benchmarks.engines import compile_model
from benchmarks.tables import table
from benchmarks.workspace import HERE, Workspace, data
from tests.support import judge

_MODELS = ("resnet50", "minilm")
_FIGURES = ("groups in 16 bits", "MB", "kernels", "error")


def run(space: Workspace, models: Sequence[str]) -> str:
    rows = []
    for model, mode, precision in itertools.product(_MODELS, ("int8", "fp8"), ("fp16", "bf16")):
        if model in models:
            ours, theirs = (_figures(space, model, mode, precision, converter) for converter in (OURS, MODELOPT))
            pairs = [f"{own} / {peer}" for own, peer in zip(ours, theirs, strict=True)]
            rows.append([model, mode.upper(), precision.upper(), *pairs])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    return table(
        ["Model", "Codes", "Floats", *(name.capitalize() if name.islower() else name for name in _FIGURES)], rows
    )


def _figures(space: Workspace, model: str, mode: str, precision: str, converter: str) -> list[str]:
    home, output = space.model(model), space.scratch(f"{model}-{mode}-{precision}-{converter}.onnx")
    arguments = [home / "model.onnx", data(home, "calib"), output, mode, precision, converter]
    with output.with_suffix(".log").open("wb") as log:
        command = [space.python("modelopt"), "-m", "benchmarks.quantize", *arguments]
        if subprocess.run(command, stdout=log, stderr=log, cwd=HERE.parent).returncode:
            return ["failed"] * len(_FIGURES)
    engine = compile_model(home, output)
    kernels = "no engine" if engine is None else str(engine.kernels)
    return [_groups(output), f"{output.stat().st_size / 1e6:.1f}", kernels, _error(home, output)]


def _groups(path: Path) -> str:
    """Of the products that read a DequantizeLinear."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return "invalid"
    graph = judge.load(path).graph
    dequantized = {node.output[0] for node in graph.node if node.op_type.endswith("DequantizeLinear")}
    groups = {node.name for node in graph.node if node.op_type in judge.HEAVY and dequantized.intersection(node.input)}
    return f"{len(groups.intersection(judge.low_nodes(graph)))} of {len(groups)}"


def _error(home: Path, path: Path) -> str:
    verdict = judged_by("tests.support.judge", home, path)
    return "does not run" if verdict is None else f"{verdict['error']:.3g}"
