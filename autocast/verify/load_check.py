"""Loads the real converted model as an application would, and runs one feed.

Emulation runs another graph, so it cannot see what ONNX Runtime's optimiser and memory planner make of this one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autocast.base.errors import ModelError, NoKernelError, RunError
from autocast.base.precision import BFLOAT16, FLOAT16
from autocast.calibration.sessions import Outputs
from autocast.data.inputs import Feed
from autocast.ir import protos, save
from autocast.ir.graph import Graph
from autocast.ir.load import read_as_written
from autocast.runtime.session import run_with_defaults
from autocast.transforms.interface import with_fp32_interface
from autocast.verify.members import members
from autocast.verify.reference import Reference
from autocast.verify.views import relative_error

_GROSS_ERROR = 0.1
_CLEARLY_WORSE = 4


@dataclass(frozen=True)
class LoadCheck:
    failure: str | None = None  # in ONNX Runtime's own words, if it has any
    why_skipped: str | None = None


def load_check(converted: Graph, reference: Reference, index: int, as_written: bool = False) -> LoadCheck:
    """On the feed at ``index``. ``as_written`` loads the user's own file, since normalizing mends some faults."""
    feed = reference.feeds[index]
    try:
        outputs = _run(converted, feed, as_written=as_written)
    except (ModelError, RunError) as error:
        if isinstance(error, NoKernelError) and _attempt(converted, feed, optimise=False) is None:
            return LoadCheck(why_skipped="the CPU provider has no kernels for its types")
        if _attempt(reference.graph, feed, optimise=True) is None:
            return LoadCheck(why_skipped="the original does not run with default options either")
        return LoadCheck(failure=str(error).rstrip("."))
    return LoadCheck(failure=_harm_by_optimising(converted, reference, index, outputs))


def _harm_by_optimising(converted: Graph, reference: Reference, index: int, outputs: Outputs) -> str | None:
    """A gross error that neither the model as it is written has, nor the optimised original."""
    if reference.decisions or any(node.operator.is_random for node in converted.nodes):
        return None  # nothing is replayed here, so the outputs may rightly differ
    error = _error(reference, index, outputs)
    if error <= _GROSS_ERROR:
        return None
    for graph, optimise in ((converted, False), (reference.graph, True)):
        others = _attempt(graph, reference.feeds[index], optimise)
        if others is None or _error(reference, index, others) * _CLEARLY_WORSE >= error:
            return None
    return f"ONNX Runtime's default optimisations put its outputs off by {error:.2g}"


def _error(reference: Reference, index: int, outputs: Outputs) -> float:
    errors = [0.0]
    for name in reference.graph.outputs:
        errors += map(relative_error, reference.members(index, name), members(outputs[name]))
    return max(errors)


def _attempt(graph: Graph, feed: Feed, optimise: bool) -> Outputs | None:
    try:
        return _run(graph, feed, optimise)
    except (ModelError, RunError):
        return None


def _run(graph: Graph, feed: Feed, optimise: bool = True, as_written: bool = False) -> Outputs:
    if any(graph.types.get(value) == BFLOAT16 for value in (*graph.inputs, *graph.outputs)):
        graph = with_fp32_interface(graph)
    model = read_as_written(graph.source, graph.weights) if as_written and graph.source is not None else graph.proto
    return run_with_defaults(*save.for_runtime(model, graph.weights), _narrowed(feed, graph), optimise)


def _narrowed(feed: Feed, graph: Graph) -> Feed:
    """The feed, in FP16 where the model takes that."""
    narrowed = dict(feed)
    for name, value in feed.items():
        if protos.innermost(graph.declared[name]).tensor_type.elem_type == FLOAT16:
            with np.errstate(over="ignore"):
                narrowed[name] = (
                    [item.astype(np.float16) for item in value] if isinstance(value, list) else value.astype(np.float16)
                )
    return narrowed
