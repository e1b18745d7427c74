"""Runs every feed through the probed model, and keeps the extremes."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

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
from autocast.graph.dataflow import downstream, inputs_that_steer, reads_values, unlabelled
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.ranges import HEADROOM, FeedId, Range, Response
from autocast.graph.sessions import LoadedModel, on_runtime
from autocast.graph.weights import Array
from autocast.log import progress
from autocast.runtime.providers import Backend

# The original model, ready to run on the user's feeds.

_MOST_SHAPES_IN_A_MESSAGE = 8


class ProbeError(RuntimeError):
    """A failure of what autocast added to the model, and so no fault of the user's."""


@dataclass(frozen=True)
class Original:
    graph: Graph
    feeds: Feeds
    backend: Backend
    shape_inputs: Collection[str]  # the inputs whose values set sizes

    def run(self, model: ModelProto, indices: Sequence[int], title: str) -> Iterator[tuple[int, Outputs]]:
        """The outputs of ``model``, an instrumented copy of the graph, for each feed. A failed run is an error."""
        with self.load(model) as loaded:
            yield from self.run_on(loaded, indices, title)

    def load(self, model: ModelProto) -> AbstractContextManager[LoadedModel]:
        # Tuning changes the last digit, so a shard is tuned as the whole run would be.
        return on_runtime(model, self.graph.weights, self.backend, len(self.feeds))

    def run_on(self, loaded: LoadedModel, indices: Sequence[int], title: str) -> Iterator[tuple[int, Outputs]]:
        with progress(title, len(indices), "feed") as step:
            runs = loaded.run_each(self.feeds[index] for index in indices)
            for index, outputs in zip(indices, runs, strict=True):
                if isinstance(outputs, RunError):
                    self._require_a_plain_run(index)
                    raise ProbeError(f"the original runs on {self.feeds.label(index)}, but not with probes: {outputs}")
                yield index, outputs
                step()

    def _require_a_plain_run(self, index: int) -> None:
        with on_runtime(self.graph.proto, self.graph.weights, self.backend) as plain:
            try:
                plain.run(self.feeds[index])
            except RunError as error:
                raise self._failure(index, error) from error

    def _failure(self, index: int, error: RunError) -> RunError:
        feed = self.feeds[index]
        shapes = [f"'{name}' {show(array.shape)}" for name, array in feed.items() if isinstance(array, np.ndarray)]
        shown = ", ".join(shapes[:_MOST_SHAPES_IN_A_MESSAGE])
        if self.feeds.random:
            fix = "Set --input_shapes and --val_range, or give --calibration_data."
        else:
            fix = "Check its sizes and values. If the data's first axis does not count samples, add one that does."
        return RunError(f"{self.feeds.label(index)}: the original model fails on {shown}: {error}. {fix}")


# Feeds that are derived from one of the user's, to see how the model answers inputs that calibration lacks.

SMALLER = 1 / 1024  # chosen: 60 dB, from speech to the noise floor of a recording
_ALIKE = 1 / 64  # chosen: the share of their differences that rows keep


class DerivedFeeds(NamedTuple):
    larger: Feed
    smaller: Feed
    alike: Feed  # each row is near the first, and inputs of one shape are near each other
    flat: Feed  # each value is near the first of its row


def signals_in(feed: Feed, inputs: Container[str]) -> dict[str, Array]:
    """Return those of these inputs that hold a float signal. Masks of zeros and ones are not signals."""
    return {name: array for name, array in feed.items() if name in inputs and _is_a_signal(array)}


def derived_feeds(feed: Feed, signals: dict[str, Array]) -> DerivedFeeds:
    """Return four copies of the feed, each with its ``signals`` varied in one way."""
    first_rows = {array.shape: array[(0,) * (array.ndim - 1)] for array in reversed(signals.values())}
    with np.errstate(all="ignore"):
        return DerivedFeeds(
            larger=feed | {name: array * np.float32(HEADROOM) for name, array in signals.items()},
            smaller=feed | {name: array * np.float32(SMALLER) for name, array in signals.items()},
            alike=feed | {name: _towards(first_rows[array.shape], array) for name, array in signals.items()},
            flat=feed | {name: _towards(array[..., :1], array) for name, array in signals.items()},
        )


def _is_a_signal(array: object) -> bool:
    if not isinstance(array, np.ndarray) or array.dtype != np.float32 or not array.ndim:
        return False
    return bool(np.isfinite(array).all() and not np.isin(array, (0, 1)).all())


def _towards(goal: Array, array: Array) -> Array:
    nearer: Array = goal + (array - goal) * np.float32(_ALIKE)
    return nearer


# Holds the results of a model's filters fixed, so that a derived feed costs no more than the user's own.
#
# A filter is an operator such as NonZero or NonMaxSuppression, whose output has a size that depends on the data. One
# model gives the filters' results as outputs. A second model takes them as inputs, in place of the filters.


def filters_after(graph: Graph, inputs: Iterable[str]) -> list[NodeProto]:
    """Return the nodes of the main graph that are, or contain, a filter which depends on these inputs."""
    names = set()
    for node in downstream(graph, unlabelled(inputs), reads_values).nodes:
        if node.operator.is_filter:
            outermost = [node, *graph.owners_of(node.scope)][-1]
            names.add(outermost.name)
    return [node for node in graph.proto.graph.node if node.name in names]


def with_results_as_outputs(graph: Graph, nodes: Sequence[NodeProto]) -> ModelProto:
    """Return a copy of the model whose only outputs are the results of these nodes."""
    model = protos.copy_of(graph.proto)
    del model.graph.output[:]
    model.graph.output.extend(_results(graph, nodes))
    return model


def with_results_as_inputs(graph: Graph, nodes: Sequence[NodeProto]) -> Graph:
    """Return a copy of the graph that lacks these nodes, and takes their results as inputs."""
    model = protos.copy_of(graph.proto)
    results = _results(graph, nodes)
    protos.remove_named(model.graph.node, {node.name for node in nodes})
    protos.remove_named(model.graph.value_info, {value.name for value in results})
    model.graph.input.extend(results)
    return Graph(model, graph.weights)


def _results(graph: Graph, nodes: Sequence[NodeProto]) -> list[ValueInfoProto]:
    """Declare the nodes' outputs by type alone, because a declared shape may be wrong."""
    results = []
    for node in nodes:
        for name in filter(None, node.output):
            result = ValueInfoProto(name=name, type=graph.declared.get(name))
            protos.innermost(result.type).tensor_type.ClearField("shape")
            results.append(result)
    return results


# Runs every feed through the probed model, and keeps the extremes.

_TINY_PEAK = float(np.finfo(np.float32).tiny)


class Observer(Protocol):
    """Takes more from calibration's runs, which spares it runs of its own."""

    def expose(self, editor: Editor) -> None:
        """Add the outputs that it needs."""

    def store(self, index: int, outputs: Outputs) -> None:
        """Take one feed's outputs."""


def calibrate(original: Original, indices: Sequence[int], observer: Observer | None = None) -> Statistics:
    """Return the statistics of these feeds, without the fingerprints of the model and the data."""
    graph, feeds = original.graph, original.feeds
    inputs = InputTally(original.shape_inputs)
    variable = set(graph.inputs) - inputs_that_steer(graph)
    can_be_varied = []

    def inspect(feed: Feed) -> None:
        inputs.add(feed)
        can_be_varied.append(bool(signals_in(feed, variable)))

    feeds.check(indices, inspect)
    for shapes in feeds.batch_shapes():
        inputs.add_batches(shapes)
    try:
        try:
            measured = _probe(original, indices, can_be_varied, observer, trusts_shapes=True)
        except ProbeError:
            measured = _probe(original, indices, can_be_varied, observer, trusts_shapes=False)
    except ModelError:
        # If the model fails to load without its probes too, that error names the user's own nodes.
        with on_runtime(graph.proto, graph.weights, original.backend):
            raise
    return Statistics(
        model="",
        feeds=len(indices),
        samples=sum(map(feeds.samples_in, indices)),
        random=feeds.random,
        ranges=measured.ranges,
        shapes=measured.shapes,
        inputs=inputs.result(),
        derived_from=measured.derived_from,
    )


class _Measured(NamedTuple):
    ranges: dict[str, Range]
    shapes: dict[str, Shape]
    derived_from: FeedSize


def _probe(
    original: Original,
    indices: Sequence[int],
    can_be_varied: Sequence[bool],
    observer: Observer | None,
    trusts_shapes: bool,
) -> _Measured:
    """Run the feeds through the probed model, and then the feeds that are derived from the largest of them."""
    editor = Editor(original.graph)
    probes = add_probes(editor, trusts_shapes)
    if observer is not None:
        observer.expose(editor)
    extremes = _Extremes(probes)
    largest, index_of_largest = NO_FEED, None
    with original.load(editor.finish()) as loaded:
        runs = original.run_on(loaded, indices, "Calibrating")
        for (index, outputs), is_variable in zip(runs, can_be_varied, strict=True):
            fingerprint = original.feeds.fingerprint(index)
            extremes.add(outputs, FeedId(fingerprint, index))
            size = FeedSize(extremes.latest_mean_log_peak, fingerprint)
            if is_variable and size > largest:
                largest, index_of_largest = size, index
            if observer is not None:
                observer.store(index, outputs)
        responses = {}
        if index_of_largest is not None:
            responses = _responses(original, original.feeds[index_of_largest], loaded, probes)
    ranges = {name: replace(seen, response=responses.get(name)) for name, seen in extremes.ranges().items()}
    return _Measured(ranges, extremes.shapes, largest)


def _responses(original: Original, feed: Feed, loaded: LoadedModel, probes: Probes) -> dict[str, Response]:
    """Measure how each tensor changes on the feeds that are derived from ``feed``."""
    graph = original.graph
    signals = signals_in(feed, set(graph.inputs) - inputs_that_steer(graph))
    feeds = [feed, *derived_feeds(feed, signals)]
    filters = filters_after(graph, signals)
    if not filters:
        return _ratios(probes, loaded.run_each(feeds))
    # Larger inputs can let many more elements through a threshold, and the work after it would have no bound.
    # So the filters give the results that they had on the user's own feed.
    with on_runtime(with_results_as_outputs(graph, filters), graph.weights, original.backend) as exposed:
        outputs = exposed.run(feed)
    results = {value: outputs[value] for node in filters for value in node.output if value}
    editor = Editor(with_results_as_inputs(graph, filters))
    probes = add_probes(editor, trusts_shapes=False)
    with original.load(editor.finish()) as fixed:
        return _ratios(probes, fixed.run_each(each | results for each in feeds))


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
    """Return the ranges of one run. A model need not accept a derived feed, so a failed run has none."""
    extremes = _Extremes(probes)
    if not isinstance(outputs, RunError):
        extremes.add(outputs, FeedId())
    return {name: seen for name, seen in extremes.ranges().items() if not seen.nan and 0 <= seen.peak < math.inf}


class _Extremes:
    """The fields of each tensor's ``Range``, as vectors with an entry for each probed tensor."""

    def __init__(self, probes: Probes) -> None:
        self.shapes: dict[str, Shape] = {}
        self._probes = probes
        self._last_shapes = b""
        count = len(probes.readings.tensors)
        self._min = np.full(count, np.inf)
        self._max = np.full(count, -np.inf)
        self._peak = np.full(count, -1.0)
        self._mean = np.full(count, np.inf)
        self._nan = np.zeros(count, bool)
        self._peak_feed = np.zeros((count, 2), np.uint64)  # a FeedId in each row
        self._smallest_feed = np.zeros((count, 2), np.uint64)
        self.latest_mean_log_peak = 0.0

    def add(self, outputs: Outputs, feed: FeedId) -> None:
        if self._probes.readings.tensors:
            vectors = [outputs[name].astype(np.float64) for name in self._probes.readings.vectors]
            self._add_readings(feed, *vectors)
        if self._probes.shapes is not None:
            self._add_shapes(outputs[self._probes.shapes])

    def ranges(self) -> dict[str, Range]:
        means = np.where(np.isfinite(self._mean), self._mean, 0.0)
        vectors = (self._min, self._max, means, self._nan, self._peak_feed, self._smallest_feed)
        rows = zip(self._probes.readings.tensors, *(vector.tolist() for vector in vectors), strict=True)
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
        if listed.tobytes() == self._last_shapes:
            return
        self._last_shapes = listed.tobytes()
        sizes = listed.tolist()
        start = 0
        for name in self._probes.shaped:
            end = sizes.index(SHAPE_END, start)
            shape = tuple(sizes[start:end])
            if self.shapes.setdefault(name, shape) != shape:
                self.shapes[name] = larger(self.shapes[name], shape)
            start = end + 1
