"""The shapes that a model's inputs had, which TensorRT needs as an optimization profile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from autocast.calibration.statistics import Shape
from autocast.data.inputs import Feed
from autocast.ir.graph import Graph
from autocast.runtime.tensorrt import ShapeRange

_MAX_RANK = 8
Tallies = Mapping[str, Mapping[Shape, int]]


class InputTally:
    """Counts the shapes of inputs, and the values of those that are shape tensors or flags."""

    def __init__(self, shape_inputs: Collection[str]) -> None:
        self.shapes: dict[str, Counter[Shape]] = {}
        self.values: dict[str, Counter[Shape]] = {}
        self.flags: dict[str, tuple[bool, ...]] = {}
        self._shape_inputs = shape_inputs

    def add(self, feed: Feed) -> None:
        for name, array in feed.items():
            if not isinstance(array, np.ndarray):
                continue
            self.shapes.setdefault(name, Counter())[array.shape] += 1
            if array.dtype == bool and array.size == 1:
                self.flags[name] = tuple(sorted({*self.flags.get(name, ()), bool(array.item())}))
            looks_like_a_shape = array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _MAX_RANK
            if name in self._shape_inputs and looks_like_a_shape:
                self.values.setdefault(name, Counter())[tuple(array.reshape(-1).tolist())] += 1


def profile(graph: Graph, shapes: Tallies, values: Tallies) -> dict[str, ShapeRange]:
    """The least, the usual and the most, for each input that is not static."""
    found = {}
    for name in graph.inputs:
        seen = values.get(name)
        if not seen and graph.static_shape(name) is None:
            seen = shapes.get(name)
        if seen and len(set(map(len, seen))) == 1:
            axes = list(zip(*seen, strict=True))
            found[name] = (tuple(map(min, axes)), _median(seen), tuple(map(max, axes)))
    return found


def _median(counts: Mapping[Shape, int]) -> Shape:
    """The median by size. Inputs that share a length then get theirs from the same feeds."""
    ordered = sorted(counts, key=lambda shape: (np.prod(shape), shape))
    cumulative = np.cumsum([counts[shape] for shape in ordered])
    return ordered[int(np.searchsorted(cumulative, cumulative[-1] / 2))]
