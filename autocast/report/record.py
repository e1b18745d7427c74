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
from autocast.base.precision import LOW_TYPES, TYPE_NAMES
from autocast.base.version import VERSION
from autocast.calibration.statistics import Statistics
from autocast.data.feeds import Feeds
from autocast.ir import protos
from autocast.ir.graph import Graph
from autocast.ir.operators import Effect
from autocast.plan import Plan
from autocast.runtime.library import onnxruntime
from autocast.verify.criteria import Criteria
from autocast.verify.divergence import Divergence
from autocast.verify.verdict import Difference, Verdict, root_mean_square
from autocast.verify.verifier import Verifier

Section = dict[str, Any]


def versions() -> Section:
    return {
        "autocast": VERSION,
        "onnx": onnx.__version__,
        "onnxruntime": onnxruntime().__version__,
        "polygraphy": metadata.version("polygraphy"),
        "numpy": np.__version__,
    }


def unverified(why: str, criteria: Criteria) -> Section:
    tolerance = criteria.tolerance
    return {"passed": None, "error": None, "tolerance": tolerance, "not_verified": why, "verification": None}


def verified(verdict: Verdict, verifier: Verifier, divergence: Divergence | None = None) -> Section:
    feeds = verifier.reference.feeds
    return {
        "passed": verifier.criteria.accept(verdict),
        "error": verdict.error,
        "tolerance": verifier.criteria.tolerance,
        "not_verified": None,
        "verification": {
            "method": verifier.runner.name,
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


def totals(original: Graph, converted: Graph, work: Work) -> Section:
    """``work`` is that of the converted graph."""
    low_nodes = [node for node in converted.nodes if converted.is_low(node)]
    low_values = {value for value, element_type in converted.types.items() if element_type in LOW_TYPES}
    casts = [node for node in converted.nodes if node.effect is Effect.CAST]
    return {
        "low_share": work.share(low_nodes) if work.total else None,
        "multiply_adds": work.total,
        "casts": sum(not low_values.isdisjoint(node.operands) for node in casts),
        "weight_bytes": {"before": _weight_bytes(original), "after": _weight_bytes(converted)},
        "opset": {"before": original.opset, "after": converted.opset},
        "inputs": {name: TYPE_NAMES.get(converted.types[name]) for name in converted.inputs},
        "outputs": {name: TYPE_NAMES.get(converted.types.get(name, 0)) for name in converted.outputs},
    }


def rescaling(plan: Plan, weights: Mapping[str, int]) -> Section:
    return {"tensors": {name: -exponent for name, exponent in plan.exponents.items()}, "weights": dict(weights)}
