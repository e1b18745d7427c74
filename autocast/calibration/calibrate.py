"""Runs every feed through the probed model, and keeps the extremes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from autocast.analysis.dependence import inputs_that_steer
from autocast.analysis.numerics.ranges import Range, Response
from autocast.base.arrays import Feed, Outputs, Shape
from autocast.base.errors import ModelError, RunError
from autocast.calibration.identity import DataFingerprint
from autocast.calibration.original import Original, ProbeError
from autocast.calibration.probes import SHAPE_END, Probes, add_probes
from autocast.calibration.profile import InputTally
from autocast.calibration.statistics import Statistics, larger
from autocast.data.derived import derived_feeds
from autocast.ir.editor import Editor
from autocast.ir.running.sessions import on_runtime
from autocast.ir.weights import Array


class Observer(Protocol):
    """Takes more from calibration's runs, which spares it runs of its own."""

    def expose(self, editor: Editor) -> None:
        """Add the outputs that it needs."""

    def store(self, index: int, outputs: Outputs) -> None:
        """Take one feed's outputs."""


def calibrate(
    original: Original,
    indices: Sequence[int],
    observer: Observer | None = None,
    fingerprint: DataFingerprint | None = None,
) -> Statistics:
    """The statistics of these feeds, without fingerprints. Each feed is also added to ``fingerprint``."""
    graph, feeds = original.graph, original.feeds
    inputs = InputTally(original.shape_inputs)

    def inspect(feed: Feed) -> None:
        inputs.add(feed)
        if fingerprint is not None:
            fingerprint.add(feed)

    feeds.check(indices, inspect)
    for shapes in feeds.batch_shapes():
        inputs.add_batches(shapes)

    try:
        try:
            ranges, largest_shapes = _probe(original, indices, observer, trusts_shapes=True)
        except ProbeError:
            ranges, largest_shapes = _probe(original, indices, observer, trusts_shapes=False)
    except ModelError:
        # If the model fails to load without its probes too, that error names the user's own nodes.
        with on_runtime(graph.proto, graph.weights, original.backend):
            raise
    return Statistics(
        model="",
        feeds=len(indices),
        samples=sum(map(feeds.samples_in, indices)),
        random=feeds.random,
        ranges=ranges,
        shapes=largest_shapes,
        inputs=inputs.result(),
    )


def _probe(
    original: Original, indices: Sequence[int], observer: Observer | None, trusts_shapes: bool
) -> tuple[dict[str, Range], dict[str, Shape]]:
    editor = Editor(original.graph)
    probes = add_probes(editor, trusts_shapes)
    if observer is not None:
        observer.expose(editor)
    extremes, of_the_first = _Extremes(probes), _Extremes(probes)
    with original.load(editor.finish()) as loaded:
        for index, outputs in original.run_on(loaded, indices, "Calibrating"):
            extremes.add(outputs, index)
            if index == 0:  # so that only one shard derives feeds, and from the same as a whole run
                of_the_first.add(outputs, index)
            if observer is not None:
                observer.store(index, outputs)
        ranges = extremes.ranges()
        derived = derived_feeds(original.feeds[0], inputs_that_steer(original.graph)) if 0 in indices else None
        if derived is not None:
            answers = [_ranges_of(probes, outputs) for outputs in loaded.run_each(derived)]
            for name, usual in of_the_first.ranges().items():
                ranges[name] = replace(ranges[name], response=_response(usual, *(each.get(name) for each in answers)))
    return ranges, extremes.shapes


def _ranges_of(probes: Probes, outputs: Outputs | RunError) -> dict[str, Range]:
    """The model need not accept a derived feed."""
    extremes = _Extremes(probes)
    if not isinstance(outputs, RunError):
        extremes.add(outputs, 0)
    return {name: seen for name, seen in extremes.ranges().items() if not seen.nan and math.isfinite(seen.peak)}


def _response(usual: Range, larger: Range | None, *others: Range | None) -> Response | None:
    if not usual.mean or not math.isfinite(usual.peak):
        return None
    smaller, alike, flat = ((seen or usual).mean / usual.mean for seen in others)
    return Response((larger or usual).peak / usual.peak, smaller, min(alike, flat))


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
        self._peak_feed = np.zeros(count, int)
        self._smallest_feed = np.zeros(count, int)

    def add(self, outputs: Outputs, index: int) -> None:
        if self._probes.readings.tensors:
            vectors = [outputs[name].astype(np.float64) for name in self._probes.readings.vectors]
            self._add_readings(index, *vectors)
        if self._probes.shapes is not None:
            self._add_shapes(outputs[self._probes.shapes])

    def ranges(self) -> dict[str, Range]:
        means = np.where(np.isfinite(self._mean), self._mean, 0.0)
        vectors = (self._min, self._max, means, self._nan, self._peak_feed, self._smallest_feed)
        rows = zip(*(vector.tolist() for vector in vectors), strict=True)
        ranges = {name: Range(*row) for name, row in zip(self._probes.readings.tensors, rows, strict=True)}
        return {name: seen for name, seen in ranges.items() if seen.min <= seen.max}

    def _add_readings(self, index: int, least: Array, most: Array, magnitude_sum: Array, count: Array) -> None:
        has_values = count > 0
        is_ordered = least <= most  # with a NaN among its terms, a reduction may give anything
        self._nan |= has_values & (np.isnan(magnitude_sum) | ~is_ordered)
        least = np.where(is_ordered, least, 0.0)
        most = np.where(is_ordered, most, 0.0)
        np.minimum(self._min, least, out=self._min, where=has_values)
        np.maximum(self._max, most, out=self._max, where=has_values)

        peak = np.maximum(np.abs(least), np.abs(most))
        is_larger = has_values & (peak > self._peak)
        self._peak[is_larger] = peak[is_larger]
        self._peak_feed[is_larger] = index

        mean = magnitude_sum / np.maximum(count, 1)
        is_smaller = has_values & (mean > 0) & (mean < self._mean)
        self._mean[is_smaller] = mean[is_smaller]
        self._smallest_feed[is_smaller] = index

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
