"""Error, 16-bit share, time and memory on real models, beside the peers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.converters import MODELOPT, ONNXRUNTIME, OURS, Run, convert
from benchmarks.process import succeed
from benchmarks.tables import gibibytes, table
from benchmarks.workspace import HERE, Workspace, data

HEADLINE = ("minilm", "resnet50", "flan_t5_encoder", "distilgpt2", "smollm2", "piper")
MODELS = (*HEADLINE, "minilm_unpadded", "whisper_encoder", "detr", "whisper_decoder", "smollm2_with_cache")
MORE_MODELS = ("vit", "gpt2_with_cache")  # only on request
_CONVERTERS = (OURS, MODELOPT, ONNXRUNTIME)

Runs = dict[str, dict[str, Run]]  # by model and converter


def run(space: Workspace, models: Sequence[str]) -> str:
    runs = {model: {converter: convert(space, converter, model) for converter in _CONVERTERS} for model in models}
    costs = _costs(space, runs)
    print("Judging the results", file=sys.stderr)
    return "\n\n".join([_defaults(runs), _errors(runs), _shares(runs), costs])


def _defaults(runs: Runs) -> str:
    """What autocast's own reports say."""
    rows = []
    for model, by_converter in runs.items():
        report = by_converter[OURS].report
        totals = report["totals"]
        gains = {speed["runtime"]: f"{speed['estimated_speedup']:.2f}x" for speed in report["speed"]}
        speedups = [gains.get(runtime, "") for runtime in ("TensorRT", "ONNX Runtime's CUDA provider")]
        size = totals["weight_bytes"]["after"] / totals["weight_bytes"]["before"]
        search = "yes" if report["choices"] else "no"
        rows.append([model, f"{report['error']:.2g}", *speedups, f"{totals['low_share']:.0%}", f"{size:.2f}", search])
    return table(["Model", "Error", "TensorRT", "CUDA provider", "Multiply-adds in FP16", "Size", "Search"], rows)


def _errors(runs: Runs) -> str:
    head = [text for name in _CONVERTERS for text in (f"{name}: FP32 sums", "FP16 sums")]
    rows = []
    for model, by_converter in runs.items():
        errors = [text for each in by_converter.values() for text in (each.error(), each.error_on_tensorrt())]
        rows.append([model, *errors])
    return table(["Model", *head], rows)


def _shares(runs: Runs) -> str:
    head = [text for name in (OURS, MODELOPT) for text in (f"{name}: task", "multiply-adds", "traffic", "size")]
    rows = [[model, *each[OURS].cells(), *each[MODELOPT].cells()] for model, each in runs.items()]
    return table(["Model", *head], rows)


def _costs(space: Workspace, runs: Runs) -> str:
    """Time and memory beside ModelOpt's, and the time beside that of two plain passes over the feeds."""
    rows, ratios = [], {}
    for model, by_converter in runs.items():
        home, own, peer = space.model(model), by_converter[OURS].cost, by_converter[MODELOPT].cost
        two_passes = [sys.executable, HERE / "floor.py", home / "model.onnx", data(home, "calib"), "2"]
        floor = succeed(two_passes, space.scratch("floor.log")).seconds
        row = [model, f"{own.seconds:.1f}", gibibytes(own.peak_bytes), f"{own.seconds / floor:.1f}"]
        if peer.failure:
            rows.append([*row, peer.failure, ""])
            continue
        ratios[model] = own.seconds / floor, peer.seconds / own.seconds, peer.peak_bytes / own.peak_bytes
        rows.append([*row, *(f"{ratio:.1f}" for ratio in ratios[model][1:])])
    if all(model in ratios for model in HEADLINE):
        means = map(geometric_mean, zip(*(ratios[model] for model in HEADLINE), strict=True))
        rows.append(["Geometric mean of the first six", "", "", *(f"**{mean:.1f}**" for mean in means)])
    peer_titles = [f"{MODELOPT}'s {measure} over ours" for measure in ("time", "memory")]
    return table(["Model", "Seconds", "Peak GiB", "Our time over two plain passes", *peer_titles], rows)
