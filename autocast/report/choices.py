"""The report's lists of what other tolerances and other targets give, and the advice that follows from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from autocast.analysis.cost.work import Work
from autocast.base.log import warn
from autocast.ir.graph import Graph
from autocast.policy.facts import Facts
from autocast.report import record
from autocast.report.record import Section
from autocast.report.speed import speed_section

_CLEARLY_FASTER = 1.05
_BUILD_ROUTE = '--setBuildRoute="-cask:fp16_acc=off -cask_fusion:fp16_acc=off"'


class Choice(NamedTuple):
    """A verified result, and the tolerance that gives it."""

    tolerance: float
    error: float
    converted: Graph
    tf32: bool  # false if it must run with TF32 off


def choices_section(original: tuple[Graph, Work], choices: Sequence[Choice], facts: Facts) -> list[Section]:
    """Return a row for each choice. The last one is the result itself."""
    entries = []
    for choice in choices:
        work = facts.work.of_converted(choice.converted)
        totals = record.totals(original[0], choice.converted, work, facts.options.precision)
        entries.append(
            {
                "tolerance": choice.tolerance,
                "error": choice.error,
                "is_verified": True,
                "is_chosen": choice is choices[-1],
                "low_share": totals["low_share"],
                "weight_bytes": totals["weight_bytes"]["after"],
                "speed": speed_section(original, (choice.converted, work), facts.options, choice.tf32),
            }
        )
    return entries


def targets_section(
    original: tuple[Graph, Work], models: Mapping[str, Graph], facts: Facts, tf32: bool
) -> list[Section]:
    """Return the speed-up that is predicted for each other ``--target``."""
    entries = []
    for target, converted in models.items():
        work = facts.work.of_converted(converted)
        for speed in speed_section(original, (converted, work), replace(facts.options, target=target), tf32):
            entries.append({"target": target, **{key: speed[key] for key in ("runtime", "estimated_speedup")}})
    return entries


def warn_of_a_costly_search(
    ours: Sequence[Section], of_rules: Sequence[Section], choices: Sequence[Section], targets: Sequence[Section]
) -> None:
    """Name what would be faster, if the search cost over half of the gain that the rules' plan has on some runtime."""
    gains = {entry["runtime"]: entry["estimated_speedup"] for entry in ours}
    at_best = {entry["runtime"]: entry["estimated_speedup"] for entry in of_rules}
    halved = [name for name, best in at_best.items() if best > _CLEARLY_FASTER and gains[name] - 1 < (best - 1) / 2]
    if not halved:
        return
    sentences = [f"The tolerance costs over half of the gain on {halved[0]}."]
    for entry in targets:
        if entry["estimated_speedup"] > _CLEARLY_FASTER * gains.get(entry["runtime"], 1):
            gain = f"about {entry['estimated_speedup']:.2f}x on {entry['runtime']}"
            sentences.append(f"--target {entry['target']} would give {gain}.")
            if entry["target"] == "cuda" and "TensorRT" in halved:
                sentences.append(f"From TensorRT 11.1 on, trtexec {_BUILD_ROUTE} asks for the same FP32 sums.")
    if choices:
        gain = next(entry["estimated_speedup"] for entry in choices[0]["speed"] if entry["runtime"] == halved[0])
        sentences.append(f"--tolerance {choices[0]['tolerance']:g} gives {gain:.2f}x.")
    warn(" ".join([*sentences, "A --metric that fits your task may allow more too."]))
