"""Builds the sections of a report."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import numpy as np
import onnx

from autocast.analysis.cost.work import Work
from autocast.analysis.numerics.ranges import Ranges
from autocast.base.precision import LOW_TYPES, TYPE_NAMES, Format
from autocast.base.version import VERSION
from autocast.calibration.coverage import unexercised
from autocast.calibration.statistics import Statistics
from autocast.ir import save
from autocast.ir.graph import Graph
from autocast.ir.operators import Effect
from autocast.plan import Plan
from autocast.runtime.library import onnxruntime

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
