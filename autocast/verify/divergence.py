"""Finds the first tensor at which a converted model leaves the original."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autocast.arrays import FLOAT, FLOAT_TYPES, Outputs
from autocast.calibration.calibrate import calibrate
from autocast.config import Options
from autocast.errors import ModelError, RunError
from autocast.graph.dataflow import computed_values
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.masks import MASK_LEVEL, may_hold_masks
from autocast.graph.sessions import on_runtime
from autocast.graph.state import StatePair, state_pairs
from autocast.graph.weights import Array
from autocast.graph.work import Work
from autocast.log import warn
from autocast.verify.decisions import Tapes, can_tape, entries
from autocast.verify.statistic import relative_error
from autocast.verify.verdict import Verdict
from autocast.verify.verifier import Verifier

# Finds the first tensor at which a converted model leaves the original.

_ELEMENTS_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Divergence:
    tensor: str
    node: str
    op_type: str
    overflows: bool
    error: float
    peak: float  # in the original
    iteration: int = 0  # how often the tensor had been computed before, inside a loop


def first_divergence(verifier: Verifier, converted: Graph, verdict: Verdict) -> Divergence | None:
    """The first tensor that overflows on the worst feed, or is as far off as the outputs are."""
    index = verdict.worst_first[0]
    # Inner tensors are often a little off without harm.
    threshold = max(verdict.tolerance, min(max(verdict.feed_errors), 1.0) / 4)
    reference = verifier.reference
    original = reference.original.graph
    candidate, replays = verifier.replaying(converted)
    counterparts = _counterparts(reference.graph, candidate)
    try:
        work = Work(original, calibrate(reference.original, [index]).shapes)
        for batch in _batches(list(counterparts), work):
            exposed_original = _Exposed(original, batch)
            with on_runtime(exposed_original.graph.proto, original.weights, reference.backend) as loaded:
                expected = exposed_original.read(loaded.run(reference.feeds[index]))
            exposed_candidate = _Exposed(candidate, [counterparts[value] for value in batch])
            with verifier.load(exposed_candidate.graph, replays) as loaded:
                actual = exposed_candidate.read(loaded.run(verifier.reference.feed(index, replays)))
            found = [_diverging(reference.graph, v, expected[v], actual[counterparts[v]], threshold) for v in batch]
            if any(found):
                return _earliest(reference.graph, [divergence for divergence in found if divergence])
    except (RunError, ModelError):
        pass  # the verdict stands without a place
    return None


class _Exposed:
    """A graph with more outputs, which show these values each time that they are computed."""

    def __init__(self, graph: Graph, values: Sequence[str]) -> None:
        editor = Editor(graph)
        self._plain = [value for value in dict.fromkeys(values) if graph.scope_of[value] == 0]
        for value in self._plain:
            if value not in graph.outputs:
                editor.add_output(value, graph.types[value])
        inner = [value for value in values if graph.scope_of[value] != 0]
        self._tapes = {value: Tapes(editor, FLOAT).record(value, graph.scope_of[value]) for value in inner}
        self.graph = editor.to_graph()

    def read(self, outputs: Outputs) -> Mapping[str, list[Array]]:
        found = {value: [outputs[value]] for value in self._plain}
        return found | {value: list(entries(outputs[tape])) for value, tape in self._tapes.items()}


def _counterparts(original: Graph, candidate: Graph) -> dict[str, str]:
    """Each computed float tensor, and its name in the candidate, found by its node or by its own name."""
    pairs = {}
    for node in original.nodes:
        if node.is_boundary or node.bodies:
            continue
        other = candidate.by_name.get(node.name)
        names = node.outputs
        if other is not None and other.op == node.op != "Cast" and len(other.outputs) == len(node.outputs):
            names = other.outputs
        for value, name in zip(node.outputs, names, strict=True):
            if _can_expose(original, value) and _can_expose(candidate, name):
                pairs[value] = name
    return pairs


def _can_expose(graph: Graph, value: str) -> bool:
    if graph.types.get(value) not in FLOAT_TYPES or value not in graph.producers:
        return False
    return graph.scope_of[value] == 0 or can_tape(graph, graph.producers[value])


def _batches(values: Sequence[str], work: Work) -> Iterator[list[str]]:
    batch: list[str] = []
    elements = 0.0
    for value in values:
        batch.append(value)
        elements += work.elements(value)
        if elements > _ELEMENTS_AT_ONCE or value == values[-1]:
            yield batch
            batch, elements = [], 0.0


def _earliest(graph: Graph, found: Sequence[Divergence]) -> Divergence:
    """In a loop, an error comes back to the first nodes in the next iteration, so there the iteration decides."""
    scope = graph.scope_of[found[0].tensor]
    return min((each for each in found if graph.scope_of[each.tensor] == scope), key=lambda each: each.iteration)


def _diverging(
    graph: Graph, value: str, expected: Sequence[Array], actual: Sequence[Array], threshold: float
) -> Divergence | None:
    for iteration, (wanted, found) in enumerate(zip(expected, actual, strict=False)):
        if wanted.size != found.size:
            error, peak, overflows = math.inf, 0.0, False
        else:
            # Converters clamp masks on purpose, and raising the opset flattens a Softmax.
            is_compared = np.isfinite(wanted)
            if wanted.min(initial=0) <= MASK_LEVEL and may_hold_masks(graph, value, computed_values(graph)):
                is_compared &= wanted > MASK_LEVEL
            wanted, found = wanted[is_compared], found.reshape(wanted.shape)[is_compared]
            peak = float(np.abs(wanted).max(initial=0))
            error = relative_error(wanted, _without_rescaling(found, peak))
            overflows = not np.isfinite(found).all()
        if error > threshold:
            node = graph.producers[value]
            return Divergence(value, node.name, node.op, overflows, error, peak, iteration)
    return None


def _without_rescaling(values: Array, original_peak: float) -> Array:
    """The values, with any factor that is a power of two taken out."""
    ratio = float(np.abs(values).max(initial=0)) / original_peak if original_peak else 0
    if not 0 < ratio < math.inf:
        return values
    unscaled: Array = values.astype(np.float64) / 2.0 ** round(math.log2(ratio))
    return unscaled


# What is measured once, on the final model, beside its verdict.

_TIMED_RUNS = 5


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    verifier: Verifier
    states: Sequence[StatePair]
    times: Mapping[str, float] | None  # seconds for one feed, with the copies to and from the device
    divergence: Divergence | None = None


def conclude(verifier: Verifier, converted: Graph, verdict: Verdict, options: Options) -> Conclusion:
    for warning in verifier.baseline.warnings():
        warn(warning)
    metric = verifier.criteria.metric
    if metric is not None and verdict.feed_errors and statistics.fmean(verdict.feed_errors) < -verdict.tolerance:
        warn(
            f"The metric {metric.name} is negative, which passes. It must be larger for worse outputs: check its sign."
        )
    times = None if verdict.run_failure else _measure_times(verifier, converted)
    return Conclusion(verdict, verifier, state_pairs(verifier.reference.graph, options.state), times)


def _measure_times(verifier: Verifier, converted: Graph) -> dict[str, float] | None:
    """``None`` under emulation, whose time says nothing, or if the original does not run on the device."""
    if not verifier.is_on_a_device:
        return None
    try:
        return {"before": _median_time(verifier, verifier.reference.graph), "after": _median_time(verifier, converted)}
    except (ModelError, RunError):
        return None


def _median_time(verifier: Verifier, graph: Graph) -> float:
    feed = verifier.reference.feed(verifier.indices[0], [])
    seconds = []
    with verifier.load(graph, []) as loaded:
        loaded.run(feed)  # the first run compiles kernels
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            loaded.run(feed)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
