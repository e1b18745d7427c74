"""The report's verdict, and the measurements behind it."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

import numpy as np
import onnx

from autocast.arrays import FLOAT, FP16, LOW_TYPES, TYPE_NAMES, Format
from autocast.calibration.probes import unexercised
from autocast.calibration.statistics import Statistics
from autocast.config import Options
from autocast.data.feeds import Feeds
from autocast.graph import save
from autocast.graph.constraints import Constraint, Constraints, NodeConstraints
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import Effect
from autocast.graph.ranges import Ranges
from autocast.graph.work import Work
from autocast.passes.apply import Applied
from autocast.plan import Heading, Plan, Reason
from autocast.runtime.providers import onnxruntime
from autocast.stored import VERSION
from autocast.verify.divergence import Conclusion
from autocast.verify.verdict import Finding, SubjectErrors, Verdict, View
from autocast.verify.verifier import Verifier

# Builds the sections of a report.

Section = dict[str, Any]


def versions() -> Section:
    return {
        "autocast": VERSION,
        "onnx": onnx.__version__,
        "onnxruntime": onnxruntime().__version__,
        "polygraphy": metadata.version("polygraphy"),
        "numpy": np.__version__,
    }


def calibration(original: Graph, statistics: Statistics | None, graph: Graph, ranges: Ranges) -> Section | None:
    """``ranges`` are those of ``graph``, which is the original as it was planned."""
    if statistics is None:
        return None
    return {
        "feeds": statistics.feeds,
        "samples": statistics.samples,
        "random_inputs": statistics.random,
        "unobserved": [value for value in graph.floats(graph.producers) if value not in ranges],
        "unexercised": unexercised(original, statistics),
    }


def totals(original: Graph, converted: Graph, work: Work, precision: Format) -> Section:
    """``work`` is that of the converted graph."""
    low_nodes = [node for node in converted.nodes if converted.float_type(node) == precision.onnx_type]
    low_values = {value for value, element_type in converted.types.items() if element_type in LOW_TYPES}
    casts = [node for node in converted.nodes if node.effect is Effect.CAST]
    return {
        "low_share": work.share(low_nodes) if work.total else None,
        "multiply_adds": work.total,
        "casts": sum(not low_values.isdisjoint(node.operands) for node in casts),
        "weight_bytes": {
            "before": save.weight_bytes(original.proto, original.weights),
            "after": save.weight_bytes(converted.proto, converted.weights),
        },
        "opset": {"before": original.opset, "after": converted.opset},
        "inputs": {name: TYPE_NAMES.get(converted.types[name]) for name in converted.inputs},
        "outputs": {name: TYPE_NAMES.get(converted.types.get(name, 0)) for name in converted.outputs},
    }


def rescaling(plan: Plan, weights: Mapping[str, int]) -> Section:
    return {"tensors": {name: -exponent for name, exponent in plan.exponents.items()}, "weights": dict(weights)}


# The report's list of nodes.


def planned_nodes(applied: Applied, plan: Plan, ranges: Ranges, work: Work) -> list[Section]:
    """Every node that has a float type to choose."""
    entries = []
    for node, constraints in applied.constraints.items():
        if constraints.unsupported or constraints.is_convertible or Constraint.LOW in constraints.operands:
            reason = _why_fp32(node, constraints, plan)
            precision = plan.options.precision.name if reason is None else "fp32"
            entry = _entry(node, precision, reason, ranges, work)
            if reason is None and node.name in plan.fp32_arithmetic:
                entry["fp32_arithmetic"] = str(plan.fp32_arithmetic[node.name]) or str(Heading.BY_PLAN)
            entries.append(entry)
    return entries


def found_nodes(graph: Graph, ranges: Ranges, work: Work) -> list[Section]:
    """The float nodes of another converter's model, which gives no reasons."""
    entries = []
    for node in graph.nodes:
        if any(graph.types.get(value) in TYPE_NAMES for value in node.outputs):
            precision = TYPE_NAMES[graph.float_type(node) or FLOAT]
            entries.append(_entry(node, precision, None, ranges, work))
    return entries


def fp32_reasons(solution: NodeConstraints, plan: Plan) -> dict[Node, Reason]:
    reasons = {node: _why_fp32(node, constraints, plan) for node, constraints in solution.items()}
    return {node: reason for node, reason in reasons.items() if reason is not None}


def _why_fp32(node: Node, constraints: Constraints, plan: Plan) -> Reason | None:
    if constraints.unsupported:
        heading = Heading.INTERFACE if node.effect is Effect.INTERFACE else Heading.UNSUPPORTED
        return Reason(heading, constraints.unsupported)
    if not constraints.is_convertible or not node.is_among(plan.fp32):
        return None
    reason = plan.fp32.get(node.name)
    if reason is None or not reason.heading:
        return Reason(Heading.BY_PLAN, "the plan lists it")
    return reason


def _entry(node: Node, precision: str, reason: Reason | None, ranges: Ranges, work: Work) -> Section:
    return {
        "name": node.name,
        "op_type": node.op,
        "precision": precision,
        "reason": None if reason is None else str(reason),
        "fp32_arithmetic": None,
        "work": work.share([node]),
        "inputs": _bounds(node.inputs, ranges),
        "outputs": _bounds(node.outputs, ranges),
    }


def _bounds(values: Sequence[str], ranges: Ranges) -> Section:
    return {value: [ranges[value].min, ranges[value].max] for value in values if value in ranges}


# The report's verdict, and the measurements behind it.

_MOST_FINDINGS = 50


def unverified(why: str, tolerance: float) -> Section:
    return {"passed": None, "error": None, "tolerance": tolerance, "not_verified": why, "verification": None}


def verified(conclusion: Conclusion, options: Options) -> Section:
    verdict, verifier, times = conclusion.verdict, conclusion.verifier, conclusion.times
    feeds = verifier.reference.feeds
    metric = verifier.criteria.metric
    details = {
        "method": verifier.runner.name,
        "accumulation": _accumulation(verifier, options),
        "tf32": verifier.runner.tf32,
        "measured_seconds": times,
        "reference": str(verifier.reference.backend),
        "random_inputs": feeds.random,
        "total_feeds": len(feeds),
        "repeats": verifier.repeats,
        "metric": None if metric is None else metric.name,
        "needed_tolerance": verdict.needed_tolerance,
        "reachable_tolerance": verdict.needed_tolerance,
        "run_failure": verdict.run_failure,
        "not_loaded": verdict.why_not_loaded,
        "findings": _findings(verdict.findings),
        "doubts": _findings(verdict.doubts),
        "outputs": [_output(name, errors, verdict, feeds) for name, errors in verdict.outputs.items()],
        "decisions": [_decision(name, each) for name, each in verdict.decisions.items()],
        "feeds": [
            {"feed": feed, "source": feeds.label(feed), "error": error}
            for feed, error in zip(verdict.feeds, verdict.feed_errors, strict=True)
        ],
        "state": [pair._asdict() for pair in conclusion.states],
        "longest_run": None
        if feeds.runs is None
        else max(map(len, feeds.runs.leading_to(verdict.feeds, verdict.feeds))),
        "divergence": None if conclusion.divergence is None else asdict(conclusion.divergence),
    }
    # A failure on made-up inputs is a real one. A pass says nothing, unless the user gave the inputs' range.
    if verdict.passed and feeds.random and not options.val_range:
        why = f"no calibration data or --val_range was given. On random inputs the error is {verdict.error:.2g}"
        return unverified(why, verdict.tolerance) | {"verification": details}
    return {
        "passed": verdict.passed,
        "error": verdict.error,
        "tolerance": verdict.tolerance,
        "not_verified": None,
        "verification": details,
    }


def _accumulation(verifier: Verifier, options: Options) -> str | None:
    """Return the emulated type of the sums inside a 16-bit product. That of a device is not known."""
    if verifier.is_on_a_device:
        return None
    return "fp16" if verifier.runner.arithmetic.terms_per_rounding and options.precision == FP16 else "fp32"


def _findings(findings: Sequence[Finding]) -> list[Section]:
    """The worst finding of each view of each subject, worst first."""
    worst: dict[tuple[View, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.severity):
        worst.setdefault((finding.view, finding.subject), finding)
    listed = list(worst.values())[:_MOST_FINDINGS]
    return [{**asdict(finding), "view": str(finding.view), "severity": finding.severity} for finding in listed]


def _output(name: str, output: SubjectErrors, verdict: Verdict, feeds: Feeds) -> Section:
    worst_error = max(output.errors)
    worst_feed = verdict.feeds[output.errors.index(worst_error)]
    return {
        "name": name,
        "error": output.error,
        "tolerance": output.tolerance,
        "worst_error": worst_error,
        "worst_feed": worst_feed,
        "worst_sample": feeds.label(worst_feed),
        "fault": output.faults.get(worst_feed),
        "cosine_similarity": statistics.fmean(output.cosines) if output.cosines else None,
        "top1_agreement": output.same_top / output.rows if output.rows else None,
    }


def _decision(name: str, found: SubjectErrors) -> Section:
    return {"node": name, "flipped": round(found.flipped), "total": found.total, "input_error": found.error}
