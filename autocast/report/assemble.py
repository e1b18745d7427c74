"""Puts the sections of a conversion's or a comparison's report together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from autocast.calibration.statistics import Statistics
from autocast.config import Options
from autocast.errors import listing
from autocast.graph.graph import Graph
from autocast.graph.ranges import Ranges, complete
from autocast.graph.work import Work
from autocast.log import warn, warnings_so_far
from autocast.passes.apply import Applied
from autocast.plan import Plan
from autocast.recorder.index import Link
from autocast.report import speed
from autocast.report.report import Report
from autocast.report.sections import (
    Section,
    calibration,
    found_nodes,
    fp32_reasons,
    planned_nodes,
    rescaling,
    totals,
    versions,
)
from autocast.report.speed import Choice, choices_section, targets_section, warn_of_a_costly_search
from autocast.rules.facts import Facts

# Puts the sections of a conversion's or a comparison's report together.

_LITTLE = 0.5


@dataclass(frozen=True)
class Subject:
    """What a report is about."""

    original: Graph
    original_name: str
    converted_name: str
    options: Options
    statistics: Statistics | None
    tf32: bool = True  # false if the result must run with TF32 off

    @property
    def work(self) -> Work:
        return Work(self.original, {} if self.statistics is None else self.statistics.shapes)


class Alternatives(NamedTuple):
    """Other conversions of the same model, which the report holds the result against."""

    all_low: Graph  # with every node 16-bit that can be
    of_rules: Graph | None = None  # the rules' plan, if a search changed it
    choices: Sequence[Choice] = ()
    by_target: Mapping[str, Graph] = {}


def conversion(
    subject: Subject,
    verdict: Section,
    plan: Plan,
    applied: Applied,
    facts: Facts,
    others: Alternatives,
) -> Report:
    converted = applied.converted
    work = facts.work.of_converted(converted)
    nodes = planned_nodes(applied, plan, _after_clamping(facts, plan), Work(applied.clamped, facts.shapes))
    sums = totals(subject.original, converted, work, plan.options.precision)
    sums["fp32_arithmetic_share"] = sum(node["work"] for node in nodes if node["fp32_arithmetic"])
    original = (subject.original, subject.work)
    estimates = speed.speed_section(original, (converted, work), plan.options, subject.tf32)

    def speed_of(other: Graph) -> list[Section]:
        if other is converted:
            return estimates
        other_work = facts.work.of_converted(other)
        return speed.speed_section(original, (other, other_work), plan.options, subject.tf32)

    at_best = speed_of(others.all_low)
    choices = choices_section(original, others.choices, facts)
    other_targets = targets_section(original, others.by_target, facts, subject.tf32)
    if others.of_rules is not None:
        warn_of_a_costly_search(estimates, speed_of(others.of_rules), choices, other_targets)
    headings = {node: why.heading for node, why in fp32_reasons(facts.constraints, plan).items()}
    reasons = speed.reason_costs(facts, headings, speed.time_lost(estimates, at_best), choices)
    _warn_of_the_interface_and_data(subject, nodes)
    if not _warn_of_little_converted(subject, sums, nodes, reasons) and subject.statistics is not None:
        speed.warn_of_little_gain(estimates, reasons)
    if subject.statistics is not None:
        speed.warn_of_a_loss(estimates)
    return _report(
        subject,
        "conversion",
        estimates,
        verdict,
        totals=sums,
        calibration=calibration(subject.original, subject.statistics, facts.graph, facts.ranges_with_masks),
        rescaling=rescaling(plan, applied.rescaled.weights),
        masks=list(plan.masks),
        fuser=plan.fuser,
        choices=choices,
        other_targets=other_targets,
        reasons=reasons,
        nodes=nodes,
    )


def comparison(subject: Subject, verdict: Section, converted: Graph) -> Report:
    """Return the report of a comparison. A part of a folder that no data fits has no statistics."""
    statistics = subject.statistics
    ranges = complete(subject.original, statistics.ranges if statistics else {})
    work = subject.work.of_converted(converted)
    return _report(
        subject,
        "comparison",
        speed.speed_section((subject.original, subject.work), (converted, work), subject.options, subject.tf32),
        verdict,
        totals=totals(subject.original, converted, work, subject.options.precision),
        calibration=calibration(subject.original, subject.statistics, subject.original, ranges),
        rescaling=None,
        masks=[],
        fuser=None,
        choices=[],
        other_targets=[],
        reasons=[],
        nodes=found_nodes(converted, ranges, work),
    )


def _report(subject: Subject, kind: str, estimates: list[Section], verdict: Section, **sections: Any) -> Report:
    precision = subject.options.precision
    limits = {"name": precision.name, "largest": precision.largest, "smallest_normal": precision.smallest_normal}
    return Report(
        {
            "kind": kind,
            "original": subject.original_name,
            "converted": subject.converted_name,
            "speed": estimates,
            **verdict,
            **{key: verdict.get(key) for key in ("build", "trtexec", "trtexec_note")},
            "renamed": verdict.get("renamed", {}),
            "warnings": warnings_so_far(),
            "format_limits": limits,
            "options": subject.options.to_dict(),
            "versions": versions(),
            **sections,
        }
    )


def _after_clamping(facts: Facts, plan: Plan) -> Ranges:
    limit = plan.options.precision.mask_limit
    ranges = dict(facts.ranges_with_masks)
    for mask in facts.masks:
        if mask.source in plan.masks:
            for value in mask.signs.keys() & ranges.keys():
                seen = ranges[value]
                ranges[value] = replace(seen, min=max(seen.min, -limit), max=min(seen.max, limit))
    return ranges


def _warn_of_the_interface_and_data(subject: Subject, nodes: list[Section]) -> None:
    graph = subject.original
    kept = [node for node in nodes if node["op_type"] in ("Input", "Output") and node["reason"]]
    if kept and not subject.options.keep_io_types:
        warn(f"{listing(node['name'] for node in kept)} stays FP32 ({kept[0]['reason']}).")
    defaults = graph.floats(graph.defaults)
    if subject.options.keep_io_types and len(defaults) > 1:
        warn(f"The weights {listing(defaults, 3)} are also inputs, so --keep_io_types stores them in FP32.")
    ranges = subject.statistics.ranges if subject.statistics else {}
    if graph.inputs and all(name in ranges and ranges[name].peak == 0 for name in graph.inputs):
        warn("The calibration data is all zeros, so it says little about real inputs.")


def _warn_of_little_converted(subject: Subject, totals: Section, nodes: list[Section], reasons: list[Section]) -> bool:
    """Warn if less than half the work is 16-bit, and return whether that is so."""
    label = subject.options.precision.label
    advice = speed.advice(reasons, "work")
    if not nodes and totals["low_share"]:
        warn("The model has no FP32 node, so it is converted already. Give the original.")
        return True
    if all(node["precision"] == "fp32" for node in nodes) and not totals["low_share"]:
        warn(f"No node went to {label}: the result computes what the original does.{advice}")
        return True
    share = 1.0 if totals["low_share"] is None else totals["low_share"] + totals["fp32_arithmetic_share"]
    if share < _LITTLE:
        warn(f"Only {share:.0%} of the multiply-adds went to {label}, so expect little gain.{advice}")
    return share < _LITTLE


# The report of a folder: one verdict, and each part's own report.


def folder_record(
    original: str, converted: str, parts: Sequence[Section], links: Sequence[Link], warnings: Sequence[str]
) -> Section:
    """A folder passes only if every part does."""
    reports = [part["report"] for part in parts]
    unverified = [part["name"] for part in parts if part["report"]["passed"] is None]
    errors = [float(report["error"]) for report in reports if report["error"] is not None]
    passed = None if unverified else True
    if any(report["passed"] is False for report in reports):
        passed = False
    own_warnings = [f"{part['name']}: {text}" for part in parts for text in part["report"]["warnings"]]
    return {
        "kind": "folder",
        "original": original,
        "converted": converted,
        "speed": _speed(parts),
        "passed": passed,
        "error": None if passed is None else max(errors),
        "tolerance": reports[0]["tolerance"],
        "not_verified": f"{', '.join(unverified)} could not be verified" if unverified else None,
        "warnings": [*warnings, *own_warnings],
        "links": [link._asdict() for link in links],
        "parts": parts,
    }


def _speed(parts: Sequence[Section]) -> list[Section]:
    """The whole application's, on the runtimes that have every part. Without a recording each part counts once."""
    is_recorded = any(part["calls"] for part in parts)
    counts = [part["calls"] if is_recorded else 1 for part in parts]
    seconds = [{entry["runtime"]: entry["estimated_seconds"] for entry in part["report"]["speed"]} for part in parts]
    entries = []
    for runtime in (name for name in seconds[0] if all(name in own for own in seconds)):
        before, after = (
            sum(count * own[runtime][side] for count, own in zip(counts, seconds, strict=True))
            for side in ("before", "after")
        )
        entries.append({"runtime": runtime, "estimated_speedup": before / after if after else 1.0})
    return entries
