"""Gathers what the report adds to a verdict: where a failing model first goes wrong, its time, and warnings.

A wrong output does not say which node is at fault. So ``first_divergence`` runs both models on the worst feed with
their inner tensors as outputs, a batch of tensors at a time to bound the memory, and compares them in graph order.
The converted model may come from any converter: tensors are paired by their node's name or their own, and tensors
that a converter rescaled or clamped on purpose are not blamed for that.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from autocast.arrays import FLOAT, FLOAT_TYPES, Feed
from autocast.calibration.calibrate import calibrate
from autocast.config import Options
from autocast.errors import ModelError, RunError
from autocast.graph.dataflow import computed_values
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.masks import MASK_LEVEL, may_hold_masks
from autocast.graph.sessions import LoadedModel, on_runtime
from autocast.graph.state import StatePair, state_pairs
from autocast.graph.weights import Array
from autocast.graph.work import Work
from autocast.log import warn
from autocast.verify.decisions import can_tape, read_tape, record_tape
from autocast.verify.reference import runnable_part
from autocast.verify.statistic import relative_error
from autocast.verify.verdict import Verdict
from autocast.verify.verifier import Verifier

_ELEMENTS_AT_ONCE = 1 << 25  # of the tensors that one run exposes: 128 MiB in FP32


@dataclass(frozen=True)
class Divergence:
    """A tensor that is wrong in the converted model, by its names in the original."""

    tensor: str
    node: str
    op_type: str
    overflows: bool
    error: float
    peak: float  # in the original
    iteration: int = 0  # how often the tensor had been computed before, inside a loop


def first_divergence(verifier: Verifier, converted: Graph, verdict: Verdict) -> Divergence | None:
    """Return the first tensor that overflows on the worst feed, or is about as far off as the outputs are."""
    index = verdict.worst_first[0]
    # Inner tensors are often a little off without harm, so the error must be at least a quarter of the outputs'.
    threshold = max(verdict.tolerance, min(max(verdict.feed_errors), 1.0) / 4)
    reference = verifier.reference
    original = reference.original.graph
    candidate, replays = verifier.replaying(converted)
    counterparts = _counterparts(reference.graph, candidate)

    def load_original(graph: Graph) -> AbstractContextManager[LoadedModel]:
        return on_runtime(graph.proto, graph.weights, reference.backend)

    load_candidate = partial(verifier.load, replays=replays)
    with suppress(RunError, ModelError):  # the verdict stands even if its cause cannot be located
        work = Work(original, calibrate(reference.original, [index]).shapes)
        for batch in _batches(list(counterparts), work):
            names = [counterparts[value] for value in batch]
            expected = _run_exposing(original, batch, load_original, reference.feeds[index])
            actual = _run_exposing(candidate, names, load_candidate, reference.feed(index, replays))
            found: list[Divergence] = []
            for value, name in zip(batch, names, strict=True):
                found += islice(_divergences(reference.graph, value, expected[value], actual[name], threshold), 1)
            if found:
                # In a loop, an error reaches the body's first nodes in the next iteration, so the earliest one counts.
                scope_of = reference.graph.scope_of
                in_first_scope = [each for each in found if scope_of[each.tensor] == scope_of[found[0].tensor]]
                return min(in_first_scope, key=lambda each: each.iteration)
    return None


def _run_exposing(
    graph: Graph, values: Sequence[str], load: Callable[[Graph], AbstractContextManager[LoadedModel]], feed: Feed
) -> dict[str, list[Array]]:
    """Run the graph on one feed, and return each of these values, once for each time that it was computed."""
    editor = Editor(graph)
    tapes = {}
    for value in dict.fromkeys(values):
        if graph.scope_of[value] != 0:
            tapes[value] = record_tape(editor, value, graph.scope_of[value], FLOAT)
        elif value not in graph.outputs:
            editor.add_output(value, graph.types[value])
    with load(editor.to_graph()) as loaded:
        outputs = loaded.run(feed)
    return {value: read_tape(outputs[tapes[value]]) if value in tapes else [outputs[value]] for value in values}


def _counterparts(original: Graph, candidate: Graph) -> dict[str, str]:
    """Map each computed float tensor to its name in the candidate, found by its node's name or by its own.

    A Conv keeps its name when the batch norm after it is folded in, but its output is then another tensor. So a node's
    name counts only if the node's consumers are still there.
    """
    pairs = {}
    for node in original.nodes:
        if node.is_boundary or node.bodies:
            continue
        other = candidate.by_name.get(node.name)
        names = node.outputs
        if other is not None and other.op == node.op != "Cast" and len(other.outputs) == len(node.outputs):
            consumers = [consumer for value in node.outputs for consumer in original.consumers(value)]
            if all(consumer.name in candidate.by_name for consumer in consumers):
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
    """Split the values into runs whose tensors fit in memory together."""
    batch: list[str] = []
    elements = 0.0
    for value in values:
        batch.append(value)
        elements += work.elements(value)
        if elements > _ELEMENTS_AT_ONCE or value == values[-1]:
            yield batch
            batch, elements = [], 0.0


def _divergences(
    graph: Graph, value: str, expected: Sequence[Array], actual: Sequence[Array], threshold: float
) -> Iterator[Divergence]:
    """Yield a divergence for each time that the tensor was computed with a relative error above the threshold."""
    for iteration, (wanted, found) in enumerate(zip(expected, actual, strict=False)):
        if wanted.size != found.size:
            error, peak, overflows = math.inf, 0.0, False
        else:
            # Converters clamp masks on purpose, so those are left out. Raising the opset may flatten a Softmax.
            is_compared = np.isfinite(wanted)
            if wanted.min(initial=0) <= MASK_LEVEL and may_hold_masks(graph, value, computed_values(graph)):
                is_compared &= wanted > MASK_LEVEL
            wanted, found = wanted[is_compared], found.reshape(wanted.shape)[is_compared]
            peak = float(np.abs(wanted).max(initial=0))
            error = relative_error(wanted, _without_rescaling(found, peak))
            overflows = not np.isfinite(found).all()
        if error > threshold:
            node = graph.producers[value]
            yield Divergence(value, node.name, node.op, overflows, error, peak, iteration)


def _without_rescaling(values: Array, original_peak: float) -> Array:
    """Divide the values by the power of two that brings their peak closest to the original's."""
    ratio = float(np.abs(values).max(initial=0)) / original_peak if original_peak else 0
    if not 0 < ratio < math.inf:
        return values
    unscaled: Array = values.astype(np.float64) / 2.0 ** round(math.log2(ratio))
    return unscaled


# The last measurements on the final model

_TIMED_RUNS = 5


@dataclass(frozen=True)
class Conclusion:
    """The final verdict, with all else that the report's section on verification needs."""

    verdict: Verdict
    verifier: Verifier
    states: Sequence[StatePair]
    times: Mapping[str, float] | None  # seconds for one feed, with the copies to and from the device
    divergence: Divergence | None = None


def conclude(verifier: Verifier, converted: Graph, verdict: Verdict, options: Options) -> Conclusion:
    """Warn about a verdict that says little, and time both models if they run on a device."""
    for warning in verifier.baseline.warnings():
        warn(warning)
    metric = verifier.criteria.metric
    if metric is not None and verdict.feed_errors and statistics.fmean(verdict.feed_errors) < -verdict.tolerance:
        warn(
            f"The metric {metric.name} is negative, which passes. It must be larger for worse outputs: check its sign."
        )
    times = None
    if verifier.is_on_a_device and not verdict.run_failure:  # the time of an emulated run says nothing
        with suppress(ModelError, RunError):  # the original may not run on the device
            before = _median_time(verifier, verifier.reference.graph)
            times = {
                "before": before,
                "after": _median_time(verifier, converted),
            }
    return Conclusion(verdict, verifier, state_pairs(verifier.reference.graph, options.state), times)


def _median_time(verifier: Verifier, graph: Graph) -> float:
    """Return the median seconds of a few runs on the first feed."""
    feed = verifier.reference.feed(verifier.indices[0], [])
    seconds = []
    with verifier.load(runnable_part(graph, verifier.reference.missing), []) as loaded:
        loaded.run(feed)  # the first run compiles kernels
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            loaded.run(feed)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
