"""Finds the first tensor at which a converted model leaves the original."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autocast.analysis.work import Work
from autocast.base.errors import ModelError, RunError
from autocast.base.precision import FLOAT_TYPES
from autocast.calibration.calibrate import calibrate
from autocast.calibration.sessions import on_runtime
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.weights import Array
from autocast.verify.verdict import Verdict, difference
from autocast.verify.verifier import Verifier

_ELEMENTS_AT_ONCE = 1 << 25
_MASKED = -1e8  # converters clamp values below this on purpose


@dataclass(frozen=True)
class Divergence:
    tensor: str
    node: str
    op_type: str
    overflows: bool
    error: float
    peak: float  # in the original


def first_divergence(verifier: Verifier, converted: Graph, verdict: Verdict) -> Divergence | None:
    """The first tensor of the main graph that overflows on the worst feed, or is as far off as the outputs."""
    (index,) = verdict.worst_feeds(1)
    threshold = max(verifier.criteria.tolerance, min(max(verdict.feed_errors), 1.0) / 4)
    reference = verifier.reference
    original, (candidate, replays) = reference.original.graph, verifier.replaying(converted)
    pairs = _pairs(reference.graph, candidate)
    try:
        work = Work(original, calibrate(reference.original, [index]).shapes)
        for batch in _batches(list(pairs), work):
            with on_runtime(_exposing(original, batch).proto, original.weights, reference.backend) as runner:
                expected = runner.run(reference.feeds[index])
            with verifier.load(_exposing(candidate, [pairs[v] for v in batch]), replays) as runner:
                actual = runner.run(verifier.feed(index, replays))
            for value in batch:
                error, peak = _error(expected[value], actual[pairs[value]])
                if error > threshold:
                    node = reference.graph.producers[value]
                    overflows = not np.isfinite(actual[pairs[value]]).all() and math.isinf(error)
                    return Divergence(value, node.name, node.op, overflows, error, peak)
    except (RunError, ModelError):
        pass  # the verdict already says that the run fails
    return None


def _pairs(original: Graph, candidate: Graph) -> dict[str, str]:
    """Each computed float tensor, and its name in the candidate, found by its node or its own name."""
    pairs = {}
    for node in original.nodes:
        counterpart = candidate.by_name.get(node.name)
        same_node = (
            counterpart is not None
            and counterpart.op == node.op != "Cast"
            and len(counterpart.outputs) == len(node.outputs)
        )
        for value, other in zip(
            node.outputs, counterpart.outputs if counterpart and same_node else node.outputs, strict=True
        ):
            is_float = original.types.get(value) in FLOAT_TYPES and candidate.types.get(other) in FLOAT_TYPES
            if is_float and value in original.writers and original.scope_of[value] == 0 == candidate.scope_of[other]:
                pairs[value] = other
    return pairs


def _batches(values: Sequence[str], work: Work) -> Iterator[list[str]]:
    batch, size = [], 0.0
    for value in values:
        batch.append(value)
        if (size := size + work.elements(value)) > _ELEMENTS_AT_ONCE or value == values[-1]:
            yield batch
            batch, size = [], 0.0


def _exposing(graph: Graph, values: Sequence[str]) -> Graph:
    editor = Editor(graph)
    for value in dict.fromkeys(values):
        if value not in graph.outputs:
            editor.add_output(value, graph.types[value])
    return editor.to_graph()


def _error(expected: Array, actual: Array) -> tuple[float, float]:
    """The relative error, apart from masks and a rescaling by a power of two; and the original's peak."""
    if expected.size != actual.size:
        return math.inf, 0.0
    actual = actual.reshape(expected.shape)  # raising the opset flattens a Softmax
    counts = np.isfinite(expected) & (expected > _MASKED)
    expected, actual = expected[counts].astype(np.float64), actual[counts].astype(np.float64)
    peak = float(np.abs(expected).max(initial=0))
    if peak and 0 < (ratio := float(np.abs(actual).max()) / peak) < math.inf:
        actual = actual / 2.0 ** round(math.log2(ratio))
    return difference(expected, actual).error, peak
