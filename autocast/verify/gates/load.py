"""Loads the real converted model as an application would, and runs one feed.

Emulation runs another graph, so it cannot see what ONNX Runtime's optimiser and memory planner make of this one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autocast.base.arrays import Feed, Outputs
from autocast.base.errors import ModelError, NoKernelError, RunError
from autocast.base.precision import BFLOAT16, FLOAT16
from autocast.ir import protos, save
from autocast.ir.graph import Graph
from autocast.ir.load import read_as_written
from autocast.runtime.isolated import run_isolated
from autocast.transforms.interface import with_fp32_interface
from autocast.verify.gates.large_weights import with_large_weights_unread


@dataclass(frozen=True)
class LoadCheck:
    failure: str | None = None  # in ONNX Runtime's own words
    why_skipped: str | None = None
    outputs: Outputs | None = None


def load_check(converted: Graph, original: Graph, feed: Feed, as_written: bool = False) -> LoadCheck:
    """``as_written`` loads the user's own file, because normalizing mends faults such as stale types."""
    try:
        return LoadCheck(outputs=_run(converted, feed, as_written=as_written))
    except (ModelError, RunError) as error:
        if isinstance(error, NoKernelError) and try_to_run(converted, feed, optimise=False) is None:
            return LoadCheck(why_skipped="the CPU provider has no kernels for its types")
        if try_to_run(original, feed, optimise=True) is None:
            return LoadCheck(why_skipped="the original does not run with default options either")
        return LoadCheck(failure=str(error).rstrip("."))


def try_to_run(graph: Graph, feed: Feed, optimise: bool) -> Outputs | None:
    """The real model's outputs, unless it fails."""
    try:
        return _run(graph, feed, optimise)
    except (ModelError, RunError):
        return None


def _run(graph: Graph, feed: Feed, optimise: bool = True, as_written: bool = False) -> Outputs:
    if any(graph.types.get(value) == BFLOAT16 for value in (*graph.inputs, *graph.outputs)):
        graph = with_fp32_interface(graph)
    model = read_as_written(graph.source, graph.weights) if as_written and graph.source is not None else graph.proto
    model = with_large_weights_unread(model, graph.weights)
    return run_isolated(*save.for_runtime(model, graph.weights), _narrowed(feed, graph), optimise)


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
