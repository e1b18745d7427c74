"""Error, 16-bit share, time and memory on real models, beside the peers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import geometric_mean

from benchmarks.converters import MODELOPT, ONNXRUNTIME, OURS, Run, convert
from benchmarks.tables import gibibytes, table
from benchmarks.workspace import Workspace

HEADLINE = ("minilm", "resnet50", "flan_t5_encoder", "distilgpt2", "smollm2", "piper")
MODELS = (*HEADLINE, "minilm_unpadded", "whisper_encoder", "detr", "whisper_decoder", "smollm2_with_cache")
MORE_MODELS = ("vit", "gpt2_with_cache")  # only on request
_CONVERTERS = (OURS, MODELOPT, ONNXRUNTIME)


def run(space: Workspace, models: Sequence[str]) -> str:
    runs = {model: [convert(space, converter, model) for converter in _CONVERTERS] for model in models}
    return f"{_quality(runs)}\n\n{_costs(runs)}"


def _quality(runs: dict[str, list[Run]]) -> str:
    head = [text for name in (OURS, MODELOPT) for text in (f"{name}: error", "task", "MACs", "traffic", "size")]
    rows = ([model, *own.cells(), *peer.cells(), plain.cells()[0]] for model, (own, peer, plain) in runs.items())
    return table(["Model", *head, f"{ONNXRUNTIME}: error"], rows)


def _costs(runs: dict[str, list[Run]]) -> str:
    def ratio(model: str, of: Callable[[Run], float]) -> float:
        return of(runs[model][1]) / of(runs[model][0])

    measures = (
        (lambda run: run.cost.seconds, lambda seconds: f"{seconds:.1f}"),
        (lambda run: run.cost.peak_bytes, gibibytes),
    )
    rows = []
    for model, (own, peer, _) in runs.items():
        rows.append(row := [model])
        for of, show in measures:
            failure = own.cost.failure or peer.cost.failure
            row += [own.cost.failure or show(of(own)), peer.cost.failure or show(of(peer))]
            row.append("" if failure else f"{ratio(model, of):.1f}")
    if all(model in runs and not any(run.cost.failure for run in runs[model][:2]) for model in HEADLINE):
        means = (geometric_mean(ratio(model, of) for model in HEADLINE) for of, _ in measures)
        rows.append(["Geometric mean of the first six", *(text for m in means for text in ("", "", f"**{m:.1f}**"))])
    return table(["Model", f"{OURS}: seconds", MODELOPT, "ratio", f"{OURS}: peak GiB", MODELOPT, "ratio"], rows)
