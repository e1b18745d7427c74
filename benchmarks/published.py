"""Holds the estimated speed-up against times that others measured on GPUs.

The estimate's overheads were fitted to these rows, so the table shows how well it fits, and is no independent test.
Where the table of GPUs lacks a card, the nearest one stands for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

import autocast
from benchmarks.tables import table
from benchmarks.workspace import Workspace, data
from tests.support import judge


class Row(NamedTuple):
    runtime: str
    model: str
    batch_size: int
    tokens: int | None
    gpu: str
    measured_on: str
    milliseconds: tuple[float, float]  # in FP32 and in FP16
    source: str


_ART, _DEPLOY = "Juanx65/ArtTRT", "ELS-RD/transformer-deploy"
ROWS = [
    Row("tensorrt", "resnet50", 1, None, "rtx3060", "RTX 3060", (1.9, 0.8), _ART),
    Row("tensorrt", "resnet50", 32, None, "rtx3060", "RTX 3060", (27.7, 10.4), _ART),
    Row("tensorrt", "resnet50", 8, None, "rtx4090", "RTX 4090, timed from Python", (2.83, 2.02), "xhiroga/til"),
    Row("cuda", "minilm", 1, 16, "rtx3090", "RTX 3090", (1.32, 0.84), _DEPLOY),
    Row("cuda", "minilm", 1, 16, "t4", "T4", (1.31, 0.71), _DEPLOY),
    Row("cuda", "minilm", 1, 128, "rtx3090", "RTX 3090", (1.57, 0.90), _DEPLOY),
    Row("cuda", "minilm", 16, 384, "rtx3090", "RTX 3090", (16.9, 8.1), _DEPLOY),
    Row("cuda", "resnet50", 1, None, "rtx3060", "ResNet-101, RTX 2080 Super", (14.9, 19.8), "ONNX Runtime's tracker"),
    Row("cuda", "resnet50", 16, None, "rtx3060", "ResNet-101, RTX 2080 Super", (43.6, 24.1), "ONNX Runtime's tracker"),
]


def _feeds(space: Workspace, row: Row) -> list[dict[str, np.ndarray]]:
    feeds = judge.samples(data(space.model(row.model), "calib"))[:2]
    if row.tokens is None:
        return feeds
    return [{name: np.resize(array[:, :8], (1, row.tokens)) for name, array in feed.items()} for feed in feeds]


def estimated(space: Workspace, row: Row) -> dict:
    options = {"target": row.runtime, "gpu": row.gpu, "batch_size": row.batch_size, "fuse": row.tokens is not None}
    model = onnx.load(space.model(row.model) / "model.onnx")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch_size"  # ResNet-50 is exported for a batch of one
    result = autocast.convert(model, _feeds(space, row), tolerance=1, **options)
    return result.report.to_dict()["speed"][0]


def run(space: Workspace, _: Sequence[str]) -> str:
    lines = []
    for row in ROWS:
        speed = estimated(space, row)
        size = f"{row.batch_size} x {row.tokens}, fused" if row.tokens else row.batch_size
        before, after = row.milliseconds
        seconds = speed["estimated_seconds"]
        lines.append(
            [
                row.runtime,
                f"{row.model}, {size}",
                row.measured_on,
                f"{before:g}, {after:g}",
                f"{before / after:.2f}x",
                f"{seconds['before'] * 1e3:.2f}, {seconds['after'] * 1e3:.2f}",
                f"{speed['estimated_speedup']:.2f}x",
                row.source,
            ]
        )
    titles = ["Runtime", "Model and batch", "Measured on", "Measured ms", "Gain", "Estimated ms", "Gain", "Source"]
    return table(titles, lines)
