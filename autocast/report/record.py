"""Builds the sections of a report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from importlib import metadata
from typing import Any

import numpy as np
import onnx

from autocast.analysis.ranges import Ranges
from autocast.analysis.work import Work
from autocast.base.precision import FLOAT, FORMATS, LOW_TYPES
from autocast.base.version import VERSION
from autocast.calibration.statistics import Statistics
from autocast.data.feeds import Feeds
from autocast.ir import operators, protos
from autocast.ir.constraints import Constraint
from autocast.ir.graph import Graph, Node
from autocast.plan import Plan
from autocast.runtime.library import onnxruntime
from autocast.transforms.apply import Applied
from autocast.verify.divergence import Divergence
from autocast.verify.verdict import Difference, Verdict, root_mean_square
from autocast.verify.verifier import Verifier

Section = dict[str, Any]
_TYPE_NAMES = {FLOAT: "fp32", **{low.onnx_type: low.name for low in FORMATS.values()}}


def versions() -> Section:
    return {
        "autocast": VERSION,
        "onnx": onnx.__version__,
        "onnxruntime": onnxruntime().__version__,
        "polygraphy": metadata.version("polygraphy"),
        "numpy": np.__version__,
    }


def unverified(why: str, tolerance: float) -> Section:
    return {"passed": None, "error": None, "tolerance": tolerance, "not_verified": why, "verification": None}


def verified(verdict: Verdict, verifier: Verifier, tolerance: float, divergence: Divergence | None = None) -> Section:
    feeds = verifier.reference.feeds
    return {
        "passed": verdict.needed_tolerance <= tolerance,
        "error": verdict.error,
        "tolerance": tolerance,
        "not_verified": None,
        "verification": {
            "method": "emulation" if verifier.device is None else str(verifier.device),
            "reference": str(verifier.reference.backend),
            "random_inputs": feeds.random,
            "needed_tolerance": verdict.needed_tolerance,
            "outputs": [_output(name, list(entries), verdict, feeds) for name, entries in verdict.outputs.items()],
            "decisions": [
                {"node": name, "flipped": flips.flipped, "total": flips.total, "input_error": flips.evidence_error}
                for name, flips in verdict.decisions.items()
            ],
            "feeds": [
                {"feed": feed, "source": feeds.label(feed), "error": error}
                for feed, error in zip(verdict.feeds, verdict.feed_errors, strict=True)
            ],
            "divergence": None if divergence is None else asdict(divergence),
        },
    }


def _output(name: str, entries: list[Difference], verdict: Verdict, feeds: Feeds) -> Section:
    errors = [entry.error for entry in entries]
    worst = errors.index(max(errors))
    cosines = [entry.cosine for entry in entries if entry.cosine is not None]
    tops = [entry.same_top for entry in entries if entry.same_top is not None]
    return {
        "name": name,
        "error": root_mean_square(errors),
        "worst_error": errors[worst],
        "worst_feed": verdict.feeds[worst],
        "worst_sample": feeds.label(verdict.feeds[worst]),
        "fault": entries[worst].fault,
        "cosine_similarity": sum(cosines) / len(cosines) if cosines else None,
        "top1_agreement": sum(same for same, _ in tops) / sum(rows for _, rows in tops) if tops else None,
    }


def calibration(graph: Graph, statistics: Statistics | None, ranges: Ranges) -> Section | None:
    if statistics is None:
        return None
    return {
        "feeds": statistics.feeds,
        "samples": statistics.samples,
        "random_inputs": statistics.random,
        "unobserved": [value for value in graph.floats(graph.producers) if value not in ranges],
    }


def _weight_bytes(graph: Graph) -> int:
    tensors = (t for t in protos.all_tensors(graph.proto) if t.data_type != onnx.TensorProto.STRING)
    return sum(map(graph.weights.length, tensors))


def _is_low(graph: Graph, node: Node) -> bool:
    return any(graph.types.get(value) in LOW_TYPES for value in node.outputs or node.inputs)


def totals(original: Graph, converted: Graph, work: Work) -> Section:
    """``work`` is that of the converted graph."""
    casts = (node for node in converted.nodes if node.op in operators.CASTS)
    return {
        "low_share": work.share(n for n in converted.nodes if _is_low(converted, n)) if work.total else None,
        "multiply_adds": work.total,
        "casts": sum(any(converted.types.get(value) in LOW_TYPES for value in node.operands) for node in casts),
        "weight_bytes": {"before": _weight_bytes(original), "after": _weight_bytes(converted)},
        "opset": {"before": original.opset, "after": converted.opset},
        "inputs": {name: _TYPE_NAMES.get(converted.types[name]) for name in converted.inputs},
        "outputs": {name: _TYPE_NAMES.get(converted.types.get(name, 0)) for name in converted.outputs},
    }


def _node(graph: Graph, node: Node, precision: str, reason: str | None, ranges: Ranges, work: Work) -> Section:
    def listed(values: tuple[str, ...]) -> Section:
        return {value: [ranges[value].low, ranges[value].high] for value in values if value in ranges}

    return {
        "name": node.name,
        "op_type": node.op,
        "precision": precision,
        "reason": reason,
        "work": work.share([node]),
        "inputs": listed(node.inputs),
        "outputs": listed(node.outputs),
    }


def planned_nodes(applied: Applied, plan: Plan, ranges: Ranges, work: Work) -> list[Section]:
    """Every node that has a float type to choose."""
    nodes = []
    for node, constraints in applied.constraints.items():
        if constraints.unsupported:
            reason = f"{'interface' if node.proto is None else 'cannot be low'}: {constraints.unsupported}"
        elif constraints.is_convertible:
            reason = (plan.fp32.get(node.name) or "by plan: the plan lists it") if node.is_among(plan.fp32) else ""
        elif Constraint.LOW in constraints.inputs + constraints.outputs:
            reason = ""
        else:
            continue
        nodes.append(
            _node(
                applied.prepared, node, "fp32" if reason else plan.options.precision.name, reason or None, ranges, work
            )
        )
    return nodes


def found_nodes(graph: Graph, low_name: str, ranges: Ranges, work: Work) -> list[Section]:
    """The float nodes of another converter's model, which gives no reasons."""
    return [
        _node(graph, node, low_name if _is_low(graph, node) else "fp32", None, ranges, work)
        for node in graph.nodes
        if any(graph.types.get(value) in _TYPE_NAMES for value in node.outputs)
    ]


def rescaling(plan: Plan, weights: Mapping[str, int]) -> Section:
    return {"tensors": {name: -exponent for name, exponent in plan.exponents.items()}, "weights": dict(weights)}
