"""Puts the sections of a conversion's or a comparison's report together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from autocast.analysis.facts import Facts
from autocast.analysis.ranges import Ranges, complete
from autocast.analysis.work import Work
from autocast.base.errors import listing
from autocast.base.log import warn, warnings_so_far
from autocast.calibration.inputs import Shape
from autocast.calibration.statistics import Statistics
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.plan import Plan
from autocast.report import record
from autocast.report.nodes import found_nodes, planned_nodes
from autocast.report.report import Report
from autocast.transforms.apply import Applied

_LITTLE = 0.5


@dataclass(frozen=True)
class Subject:
    """What a report is about."""

    original: Graph
    original_name: str
    converted_name: str
    options: Options
    statistics: Statistics | None


def _work_of(converted: Graph, graph: Graph, shapes: Mapping[str, Shape]) -> Work:
    """The work of a converted graph, from the shapes of the graph whose node names it shares."""
    original_work = Work(graph, shapes)
    renamed = dict(shapes)
    for node in converted.nodes:
        counterpart = graph.by_name.get(node.name)
        if counterpart is None or len(counterpart.operands) != len(node.operands):
            continue
        for value, original in zip(node.operands, counterpart.operands, strict=True):
            shape = original_work.known_shape(original)
            if shape is not None:
                renamed[value] = shape
    return Work(converted, renamed)


def _report(subject: Subject, kind: str, verdict: record.Section, **sections: Any) -> Report:
    precision = subject.options.precision
    limits = {"name": precision.name, "largest": precision.largest, "smallest_normal": precision.smallest_normal}
    return Report(
        {
            "kind": kind,
            "original": subject.original_name,
            "converted": subject.converted_name,
            "build": None,
            "trtexec": None,
            "trtexec_note": None,
            **verdict,
            "warnings": warnings_so_far(),
            "format_limits": limits,
            "options": subject.options.to_dict(),
            "versions": record.versions(),
            **sections,
        }
    )


def conversion(subject: Subject, verdict: record.Section, plan: Plan, applied: Applied, facts: Facts) -> Report:
    totals = record.totals(
        subject.original,
        applied.converted,
        _work_of(applied.converted, facts.graph, facts.shapes),
        plan.options.precision,
    )
    nodes = planned_nodes(applied, plan, _after_clamping(facts, plan), Work(applied.prepared, facts.shapes))
    totals["fp32_arithmetic_share"] = sum(node["work"] for node in nodes if node["fp32_arithmetic"])
    _warn_of_surprises(subject, totals, nodes)
    return _report(
        subject,
        "conversion",
        verdict,
        totals=totals,
        calibration=record.calibration(subject.original, subject.statistics, facts.ranges_with_masks),
        rescaling=record.rescaling(plan, applied.rescaled.weights),
        masks=list(plan.masks),
        nodes=nodes,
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


def _warn_of_surprises(subject: Subject, totals: record.Section, nodes: list[record.Section]) -> None:
    low, graph = subject.options.precision, subject.original
    kept = [node for node in nodes if node["op_type"] in ("Input", "Output") and node["reason"]]
    if kept and not subject.options.keep_io_types:
        warn(f"{listing(node['name'] for node in kept)} stays FP32 ({kept[0]['reason']}).")
    ranges = subject.statistics.ranges if subject.statistics else {}
    if graph.inputs and all(name in ranges and ranges[name].peak == 0 for name in graph.inputs):
        warn("The calibration data is all zeros, so it says little about real inputs.")
    defaults = graph.floats(graph.defaults)
    if subject.options.keep_io_types and len(defaults) > 1:
        warn(f"The weights {listing(defaults, 3)} are also inputs, so --keep_io_types stores them in FP32.")
    if not any(node["precision"] != "fp32" for node in nodes) and not totals["low_share"]:
        warn(f"No node went to {low.label}: the result computes what the original does.")
    elif totals["low_share"] is not None and totals["low_share"] + totals["fp32_arithmetic_share"] < _LITTLE:
        share = totals["low_share"] + totals["fp32_arithmetic_share"]
        warn(f"Only {share:.0%} of the multiply-adds went to {low.label}, so expect little gain.")


def comparison(subject: Subject, verdict: record.Section, converted: Graph) -> Report:
    assert subject.statistics is not None
    ranges = complete(subject.original, subject.statistics.ranges)
    work = _work_of(converted, subject.original, subject.statistics.shapes)
    return _report(
        subject,
        "comparison",
        verdict,
        totals=record.totals(subject.original, converted, work, subject.options.precision),
        calibration=record.calibration(subject.original, subject.statistics, ranges),
        rescaling=None,
        masks=[],
        nodes=found_nodes(converted, ranges, work),
    )
