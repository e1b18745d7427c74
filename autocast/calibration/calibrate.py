"""Runs the original model on the calibration feeds, and gives the range of every FP32 tensor as ``Statistics``.

A *feed* is one run's inputs. The model runs with the probes of ``probes.py``, and the extremes over all feeds are kept.

Calibration data never covers all inputs, so the rules also need to know how each tensor would respond to others.
For that, four more feeds are *derived* from the feed with the largest activations, by changing its FP32 inputs:

    larger    times 4                                  shows what would overflow
    smaller   times 1/1024                             shows what would underflow
    alike     every row is moved close to the first    shows differences that would cancel
    flat      every value is moved close to its row's first

Each tensor's ``Response`` holds its magnitudes on these, as multiples of its magnitude on the user's feed. Derived
feeds change no range, and are never verified. Inputs that set a size or an index are not varied.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto

from autocast.arrays import Feed, Outputs, Shape
from autocast.calibration.probes import SHAPE_END, Probes, add_probes
from autocast.calibration.profile import InputTally
from autocast.calibration.statistics import NO_FEED, FeedSize, Statistics, larger
from autocast.data.columns import show
from autocast.data.feeds import Feeds
from autocast.errors import ModelError, RunError
from autocast.graph import protos
from autocast.graph.dataflow import downstream, reads_values, shape_or_index_inputs, unlabelled
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.ranges import HEADROOM, FeedId, Range, Response
from autocast.graph.sessions import LoadedModel, on_runtime
from autocast.graph.weights import Array
from autocast.log import progress
from autocast.runtime.providers import Backend

SMALLER = 1 / 1024  # the factor of the smaller derived feed. Chosen: 60 dB, from speech to a recording's noise floor
_ALIKE = 1 / 64  # chosen: the share of their differences that values keep in the two derived feeds with little contrast
_TINY_PEAK = float(np.finfo(np.float32).tiny)
_MAX_SHAPES_IN_A_MESSAGE = 8


class _ProbeError(RuntimeError):
    """The model runs as it is, but not with the nodes that autocast added. That is no fault of the user's."""


@dataclass(frozen=True)
class Original:
    """The original model, with the feeds and the providers that it runs on."""

    graph: Graph
    feeds: Feeds
    backend: Backend
    shape_inputs: Collection[str]  # the inputs whose values set sizes

    def load(self, model: ModelProto) -> AbstractContextManager[LoadedModel]:
        """Load a copy of the graph that has extra nodes and outputs."""
        # The session's options depend on the number of feeds, and change the results' last digit.
        # So a shard gives the number of all feeds, and its statistics equal those of a single run.
        return on_runtime(model, self.graph.weights, self.backend, len(self.feeds))

    def run(self, loaded: LoadedModel, indices: Sequence[int], title: str) -> Iterator[tuple[int, Outputs]]:
        """Yield each feed's index and outputs, under a progress bar with this title. A failed run raises an error."""
        with progress(title, len(indices), "feed") as step:
            runs = loaded.run_each(self.feeds[index] for index in indices)
            for index, outputs in zip(indices, runs, strict=True):
                if isinstance(outputs, RunError):
                    self._require_a_plain_run(index)
                    raise _ProbeError(f"the original runs on {self.feeds.label(index)}, but not with probes: {outputs}")
                yield index, outputs
                step()

    def _require_a_plain_run(self, index: int) -> None:
        """Blame the user's feed if the model fails on it without any added node too."""
        feed = self.feeds[index]
        with on_runtime(self.graph.proto, self.graph.weights, self.backend) as plain:
            (error,) = plain.run_each([feed])
        if not isinstance(error, RunError):
            return
        shapes = [f"'{name}' {show(array.shape)}" for name, array in feed.items() if isinstance(array, np.ndarray)]
        shown = ", ".join(shapes[:_MAX_SHAPES_IN_A_MESSAGE])
        if self.feeds.random:
            fix = "Set --input_shapes and --val_range, or give --calibration_data."
        else:
            fix = "Check its sizes and values. If the data's first axis does not count samples, add one that does."
        raise RunError(f"{self.feeds.label(index)}: the original model fails on {shown}: {error}. {fix}") from error


class Observer(Protocol):
    """Takes more outputs from calibration's runs. The verifier's ``Reference`` does, so that the original runs once."""

    def expose(self, editor: Editor) -> None:
        """Add the outputs that the observer needs to the model."""

    def store(self, index: int, outputs: Outputs) -> None:
        """Take one feed's outputs."""


def calibrate(original: Original, indices: Sequence[int], observer: Observer | None = None) -> Statistics:
    """Return the statistics of these feeds, without the fingerprints of the model and the data."""
    graph, feeds = original.graph, original.feeds
    inputs = InputTally(original.shape_inputs)
    variable = set(graph.inputs) - shape_or_index_inputs(graph)
    can_be_varied = []  # for each feed

    def inspect(feed: Feed) -> None:
        inputs.add(feed)
        can_be_varied.append(bool(_signals_in(feed, variable)))

    def measure(trusts_shapes: bool) -> Statistics:
        editor = Editor(graph)
        probes = add_probes(editor, trusts_shapes)
        if observer is not None:
            observer.expose(editor)
        extremes = _Extremes(probes)
        largest, index_of_largest = NO_FEED, None
        with original.load(editor.finish()) as loaded:
            runs = original.run(loaded, indices, "Calibrating")
            for (index, outputs), is_variable in zip(runs, can_be_varied, strict=True):
                fingerprint = feeds.fingerprint(index)
                extremes.add(outputs, FeedId(fingerprint, index))
                size = FeedSize(extremes.latest_mean_log_peak, fingerprint)
                if is_variable and size > largest:
                    largest, index_of_largest = size, index
                if observer is not None:
                    observer.store(index, outputs)
            responses = {}
            if index_of_largest is not None:
                responses = _responses(original, feeds[index_of_largest], variable, loaded, probes)
        return Statistics(
            model="",
            feeds=len(indices),
            samples=sum(map(feeds.samples_in, indices)),
            random=feeds.random,
            ranges={name: replace(seen, response=responses.get(name)) for name, seen in extremes.ranges().items()},
            shapes=extremes.shapes,
            inputs=inputs.result(),
            derived_from=largest,
        )

    feeds.check(indices, inspect)
    for shapes in feeds.batch_shapes():
        inputs.add_batches(shapes)
    try:
        with suppress(_ProbeError):  # a wrongly declared shape breaks the probes that small tensors share
            return measure(trusts_shapes=True)
        return measure(trusts_shapes=False)
    except ModelError:
        # If the model fails to load without its probes too, that error names the user's own nodes.
        with on_runtime(graph.proto, graph.weights, original.backend):
            raise


class _Extremes:
    """Keeps the extremes of the probes' readings over feeds, in vectors with an entry for each probed tensor."""

    def __init__(self, probes: Probes) -> None:
        self.shapes: dict[str, Shape] = {}  # the largest seen, of tensors without a static shape
        self._probes = probes
        self._last_shapes = b""
        count = len(probes.tensors)
        self._min = np.full(count, np.inf)
        self._max = np.full(count, -np.inf)
        self._peak = np.full(count, -1.0)
        self._mean = np.full(count, np.inf)  # the smallest mean magnitude that a feed gave, other than 0
        self._nan = np.zeros(count, bool)
        self._peak_feed = np.zeros((count, 2), np.uint64)  # a FeedId in each row
        self._smallest_feed = np.zeros((count, 2), np.uint64)
        self.latest_mean_log_peak = 0.0  # how large the latest feed's activations are: see FeedSize

    def add(self, outputs: Outputs, feed: FeedId) -> None:
        if self._probes.tensors:
            vectors = [outputs[name].astype(np.float64) for name in self._probes.vectors]
            self._add_readings(feed, *vectors)
        if self._probes.shapes is not None:
            self._add_shapes(outputs[self._probes.shapes])

    def ranges(self) -> dict[str, Range]:
        """Return the range of each tensor that had an element on some feed."""
        means = np.where(np.isfinite(self._mean), self._mean, 0.0)
        vectors = (self._min, self._max, means, self._nan, self._peak_feed, self._smallest_feed)
        rows = zip(self._probes.tensors, *(vector.tolist() for vector in vectors), strict=True)
        return {
            name: Range(least, most, mean, nan, FeedId(*peak_feed), FeedId(*smallest_feed))
            for name, least, most, mean, nan, peak_feed, smallest_feed in rows
            if least <= most
        }

    def _add_readings(self, feed: FeedId, least: Array, most: Array, magnitude_sum: Array, count: Array) -> None:
        has_values = count > 0
        is_ordered = least <= most  # with a NaN among its terms, a reduction may give anything
        self._nan |= has_values & (np.isnan(magnitude_sum) | ~is_ordered)
        least = np.where(is_ordered, least, 0.0)
        most = np.where(is_ordered, most, 0.0)
        np.minimum(self._min, least, out=self._min, where=has_values)
        np.maximum(self._max, most, out=self._max, where=has_values)
        row = np.array(feed, np.uint64)

        peak = np.maximum(np.abs(least), np.abs(most))
        # Ties go to the lower fingerprint, so that the order of the feeds does not matter.
        wins_tie = (peak == self._peak) & (row[0] < self._peak_feed[:, 0])
        is_larger = has_values & ((peak > self._peak) | wins_tie)
        self._peak[is_larger] = peak[is_larger]
        self._peak_feed[is_larger] = row
        # A tensor that is all zeros or infinite counts as tiny, so that a blank or broken feed is never the largest.
        usable_peak = np.where(np.isfinite(peak), peak, 0.0).clip(_TINY_PEAK)
        self.latest_mean_log_peak = float(np.log2(usable_peak).mean())

        mean = magnitude_sum / np.maximum(count, 1)
        wins_tie = (mean == self._mean) & (row[0] < self._smallest_feed[:, 0])
        is_smaller = has_values & (mean > 0) & ((mean < self._mean) | wins_tie)
        self._mean[is_smaller] = mean[is_smaller]
        self._smallest_feed[is_smaller] = row

    def _add_shapes(self, listed: Array) -> None:
        """Read the vector that lists the dynamic shapes. Most feeds repeat the previous one's, and are skipped."""
        if listed.tobytes() == self._last_shapes:
            return
        self._last_shapes = listed.tobytes()
        sizes = listed.tolist()
        start = 0
        for name in self._probes.dynamic:
            end = sizes.index(SHAPE_END, start)
            shape = tuple(sizes[start:end])
            if self.shapes.setdefault(name, shape) != shape:
                self.shapes[name] = larger(self.shapes[name], shape)
            start = end + 1


# Derived feeds


def _responses(
    original: Original, feed: Feed, variable: Container[str], loaded: LoadedModel, probes: Probes
) -> dict[str, Response]:
    """Measure how each tensor changes when the ``variable`` inputs of the feed are varied."""
    graph = original.graph
    signals = _signals_in(feed, variable)
    feeds = [feed, *_derived_feeds(feed, signals)]
    filters = _filters_after(graph, signals)
    if not filters:
        return _ratios(probes, loaded.run_each(feeds))

    # Larger inputs can let many more elements through a threshold, and the work after it would have no bound.
    # So one model gives the filters' results on the user's feed, and a second takes them as inputs in their place.
    results = []
    for name in (name for node in filters for name in node.output if name):
        results.append(ValueInfoProto(name=name, type=graph.declared.get(name)))
        protos.innermost(results[-1].type).tensor_type.ClearField("shape")  # a declared shape may be wrong
    giving = protos.copy_of(graph.proto)
    del giving.graph.output[:]
    giving.graph.output.extend(results)
    with on_runtime(giving, graph.weights, original.backend) as exposed:
        fixed_results = exposed.run(feed)

    taking = protos.copy_of(graph.proto)
    protos.remove_named(taking.graph.node, {node.name for node in filters})
    protos.remove_named(taking.graph.value_info, {value.name for value in results})
    taking.graph.input.extend(results)
    editor = Editor(Graph(taking, graph.weights))
    probes = add_probes(editor, trusts_shapes=False)
    with original.load(editor.finish()) as fixed:
        return _ratios(probes, fixed.run_each(each | fixed_results for each in feeds))


def _signals_in(feed: Feed, inputs: Container[str]) -> dict[str, Array]:
    """Return those of these inputs that hold a finite FP32 signal. Scalars and masks of 0 and 1 are no signals."""
    signals = {}
    for name, array in feed.items():
        is_fp32_tensor = isinstance(array, np.ndarray) and array.dtype == np.float32 and array.ndim > 0
        if name in inputs and is_fp32_tensor and np.isfinite(array).all() and not np.isin(array, (0, 1)).all():
            signals[name] = array
    return signals


def _derived_feeds(feed: Feed, signals: dict[str, Array]) -> list[Feed]:
    """Return the feed with its signals made larger, smaller, alike and flat, in that order."""
    # Inputs of one shape share a first row, so that they also become similar to each other.
    first_rows = {array.shape: array[(0,) * (array.ndim - 1)] for array in reversed(signals.values())}
    larger, smaller, alike, flat = (dict(feed) for _ in range(4))
    with np.errstate(all="ignore"):
        for name, array in signals.items():
            first_row, first_column = first_rows[array.shape], array[..., :1]
            larger[name] = array * np.float32(HEADROOM)
            smaller[name] = array * np.float32(SMALLER)
            alike[name] = first_row + (array - first_row) * np.float32(_ALIKE)
            flat[name] = first_column + (array - first_column) * np.float32(_ALIKE)
    return [larger, smaller, alike, flat]


def _filters_after(graph: Graph, inputs: Iterable[str]) -> list[NodeProto]:
    """Return the nodes of the main graph that are, or contain, a filter which depends on these inputs.

    A filter is an operator such as NonZero or NonMaxSuppression, whose output has a size that depends on the data.
    """
    names = set()
    for node in downstream(graph, unlabelled(inputs), reads_values).nodes:
        if node.operator.is_filter:
            outermost = [node, *graph.owners_of(node.scope)][-1]
            names.add(outermost.name)
    return [node for node in graph.proto.graph.node if node.name in names]


def _ratios(probes: Probes, runs: Iterable[Outputs | RunError]) -> dict[str, Response]:
    """Return each tensor's response, from the runs of the user's feed and of the four derived feeds."""
    usual_ranges, *derived_ranges = (_finite_ranges(probes, outputs) for outputs in runs)
    responses = {}
    for name, usual in usual_ranges.items():
        if usual.mean:
            larger, smaller, alike, flat = (ranges.get(name, usual) for ranges in derived_ranges)
            to_alike = min(alike.mean, flat.mean) / usual.mean
            responses[name] = Response(larger.peak / usual.peak, smaller.mean / usual.mean, to_alike)
    return responses


def _finite_ranges(probes: Probes, outputs: Outputs | RunError) -> dict[str, Range]:
    """Return the finite ranges of one run. A model need not accept a derived feed, so a failed run just has none."""
    extremes = _Extremes(probes)
    if not isinstance(outputs, RunError):
        extremes.add(outputs, FeedId())
    return {name: seen for name, seen in extremes.ranges().items() if not seen.nan and 0 <= seen.peak < math.inf}
