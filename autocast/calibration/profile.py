"""The shapes that a model's inputs had, which TensorRT needs as an optimization profile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from autocast.analysis import flow
from autocast.calibration.statistics import Shape
from autocast.data.inputs import Feed
from autocast.ir.graph import Graph
from autocast.runtime.tensorrt import ShapeRange

_MAX_RANK = 8
Tallies = Mapping[str, Mapping[Shape, int]]


class InputTally:
    """Counts the shapes of inputs, and the values of those that are shape tensors."""

    def __init__(self, graph: Graph) -> None:
        self.shapes: dict[str, Counter[Shape]] = {}
        self.values: dict[str, Counter[Shape]] = {}
        self._shape_tensors = flow.shape_tensors(graph)

    def add(self, feed: Feed) -> None:
        for name, array in feed.items():
            if not isinstance(array, np.ndarray):
                continue
            self.shapes.setdefault(name, Counter())[array.shape] += 1
            if name in self._shape_tensors and array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _MAX_RANK:
                self.values.setdefault(name, Counter())[tuple(array.reshape(-1).tolist())] += 1


def profile(graph: Graph, shapes: Tallies, values: Tallies) -> dict[str, ShapeRange]:
    """The least, the usual and the most, for each input that is not static."""
    found = {}
    for name in graph.inputs:
        seen = values.get(name) or (shapes.get(name) if graph.static_shape(name) is None else None)
        if seen and len({len(shape) for shape in seen}) == 1:
            # The median by size. Inputs that share a length then get theirs from the same feeds.
            ordered, middle = sorted(seen, key=lambda shape: (np.prod(shape), shape)), sum(seen.values()) / 2
            usual = ordered[int(np.searchsorted(np.cumsum([seen[shape] for shape in ordered]), middle))]
            axes = list(zip(*seen, strict=True))
            found[name] = (tuple(map(min, axes)), usual, tuple(map(max, axes)))
    return found
