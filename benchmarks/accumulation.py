"""The error that is predicted for WebGPU with no device, against WebGPU's own. It needs the extra 'webgpu'."""

from __future__ import annotations

from collections.abc import Sequence

import autocast
from benchmarks.tables import table
from benchmarks.workspace import Workspace, data
from tests.support.judge import samples

_MODELS = ("minilm", "flan_t5_encoder", "resnet50", "whisper_decoder")
_UNSEEN_SAMPLES = 4  # a software driver takes seconds for each
_TOLERANCE = 0.005


def run(space: Workspace, models: Sequence[str]) -> str:
    rows = []
    for model in (model for model in _MODELS if model in models):
        home = space.model(model)
        source, calibration = home / "model.onnx", data(home, "calib")
        unseen = samples(data(home, "eval"))[:_UNSEEN_SAMPLES]

        by_rules = autocast.convert(source, calibration, target="webgpu", keep_io_types=True, verify_samples=0)
        errors = [
            autocast.compare(source, by_rules, unseen, tolerance=1, **how).error
            for how in ({"target": "cuda"}, {"target": "webgpu"}, {"verify_on": "webgpu"})
        ]
        searched = autocast.convert(source, calibration, target="webgpu", keep_io_types=True, tolerance=_TOLERANCE)
        errors.append(autocast.compare(source, searched, unseen, tolerance=1, verify_on="webgpu").error)
        totals = searched.report.to_dict()["totals"]
        size = totals["weight_bytes"]["after"] / totals["weight_bytes"]["before"]
        rows.append(
            [model, *(f"{error:.2g}" for error in errors), f"{totals['fp32_arithmetic_share']:.0%}", f"{size:.2f}"]
        )
    head = ["Model", "FP32 sums", "Predicted", "WebGPU", f"WebGPU at {_TOLERANCE}", "MACs in FP32 arithmetic", "Size"]
    return table(head, rows)
