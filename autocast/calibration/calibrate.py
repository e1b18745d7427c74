"""Runs every feed through the probed model, and keeps the extremes."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from autocast.base.errors import ModelError
from autocast.calibration.probes import SHAPE_END, Probes, add_probes
from autocast.calibration.profile import InputTally
from autocast.calibration.sessions import Outputs, on_runtime
from autocast.calibration.statistics import Range, Shape, Statistics, larger
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.weights import Array, as_bytes, is_on_disk
from autocast.verify.reference import Reference


def fingerprint(graph: Graph) -> str:
    """Identifies the graph with its weights, however they are stored."""
    digest = hashlib.sha256(graph.fingerprint.encode())
    for _, tensor in sorted((graph.constants | graph.defaults).items()):
        if is_on_disk(tensor):
            for raw in graph.weights.raw(tensor):
                digest.update(raw)
            continue
        for values in graph.weights.chunks(tensor):
            digest.update(repr(values.tolist()).encode() if values.dtype.hasobject else as_bytes(values))
    return digest.hexdigest()[:16]


def calibrate(reference: Reference, indices: Sequence[int], *, keep: bool = False, model: str = "") -> Statistics:
    """Statistics of these feeds. With ``keep``, their outputs are stored, which spares verification a run."""
    graph, feeds = reference.runnable, reference.feeds
    editor = Editor(graph)
    probes = add_probes(editor)
    if keep:
        reference.expose(editor)
    extremes, inputs = _Extremes(probes), InputTally(graph)
    feeds.check(indices, inputs.add)
    try:
        for index, outputs in reference.run(editor.finish(), indices, "Calibrating"):
            extremes.add(outputs, index)
            if keep:
                reference.store(index, outputs)
    except ModelError:
        # If the model fails without its probes too, that message names the user's own nodes.
        with on_runtime(graph.proto, graph.weights, reference.backend):
            raise
    samples = sum(map(feeds.samples_in, indices))
    return Statistics(
        model, len(indices), samples, feeds.random, extremes.ranges(), extremes.shapes, inputs.shapes, inputs.values
    )


class _Extremes:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        count = len(probes.lanes.tensors)
        self._low, self._high = np.full(count, np.inf), np.full(count, -np.inf)
        self._peak, self._mean = np.full(count, -1.0), np.full(count, np.inf)
        self._loudest, self._quietest = np.zeros(count, int), np.zeros(count, int)
        self._nan = np.zeros(count, bool)
        self.shapes: dict[str, Shape] = {}
        self._last_shapes = b""

    def add(self, outputs: Outputs, index: int) -> None:
        if self._probes.lanes.tensors:
            self._add_lanes(index, *(outputs[name].astype(np.float64) for name in self._probes.lanes.vectors))
        if self._probes.shapes is not None:
            self._add_shapes(outputs[self._probes.shapes])

    def _add_lanes(self, index: int, low: Array, high: Array, total: Array, count: Array) -> None:
        seen = count > 0
        nan = seen & (np.isnan(total) | ~(low <= high))
        # With a NaN about, a reduction may give anything.
        low, high = (np.where(low <= high, bound, 0.0) for bound in (low, high))
        peak, mean = np.maximum(np.abs(low), np.abs(high)), total / np.maximum(count, 1)
        louder, quieter = seen & (peak > self._peak), seen & (mean > 0) & (mean < self._mean)
        self._nan |= nan
        np.minimum(self._low, low, out=self._low, where=seen)
        np.maximum(self._high, high, out=self._high, where=seen)
        self._peak[louder], self._loudest[louder] = peak[louder], index
        self._mean[quieter], self._quietest[quieter] = mean[quieter], index

    def _add_shapes(self, listed: Array) -> None:
        if (raw := listed.tobytes()) == self._last_shapes:
            return
        self._last_shapes, sizes, start = raw, listed.tolist(), 0
        for name in self._probes.shaped:
            end = sizes.index(SHAPE_END, start)
            shape, start = tuple(sizes[start:end]), end + 1
            if (known := self.shapes.get(name)) != shape:
                self.shapes[name] = shape if known is None else larger(known, shape)

    def ranges(self) -> dict[str, Range]:
        mean = np.where(np.isfinite(self._mean), self._mean, 0.0)
        columns = (self._low, self._high, mean, self._nan, self._loudest, self._quietest)
        rows = zip(self._probes.lanes.tensors, *(column.tolist() for column in columns), strict=True)
        return {name: Range(*values) for name, *values in rows if values[0] <= values[1]}
