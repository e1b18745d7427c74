"""Records the shapes of a model's inputs, and turns them into a TensorRT optimization profile.

TensorRT builds an engine for a minimal, an optimal and a maximal shape of each dynamic input. The minimum and the
maximum cover every *feed*, which is the inputs of one run. They also cover the user's own batches, from which the feeds
were split, and any ``--profile_shapes``.
The optimal shapes all come from one real feed of median size, because inputs constrain each other: a mask must be as
long as its tokens. For a *shape tensor*, an input whose values set sizes, TensorRT wants those values instead.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from autocast import parsing
from autocast.arrays import Feed, Shape
from autocast.calibration.statistics import InputStatistics, TypicalFeed
from autocast.data.columns import show
from autocast.data.layout import fits
from autocast.errors import UsageError
from autocast.graph.graph import Graph
from autocast.graph.work import free_batch_axes
from autocast.runtime.tensorrt import ShapeRange

_MAX_RANK = 8  # TensorRT's limit, so a longer vector is no shape
_SIZE_CLASSES_PER_OCTAVE = 8  # feeds whose sizes differ by less than 9% count as alike


class InputTally:
    """Counts the inputs' shapes over feeds, and the values of shape tensors and of boolean flags."""

    def __init__(self, shape_inputs: Collection[str]) -> None:
        self._shape_inputs = shape_inputs
        self._shapes: dict[str, Counter[Shape]] = {}
        self._values: dict[str, Counter[Shape]] = {}
        self._flags: dict[str, set[bool]] = {}
        self._batches: dict[str, Shape] = {}
        self._typical: dict[int, TypicalFeed] = {}

    def add(self, feed: Feed) -> None:
        arrays = {name: array for name, array in feed.items() if isinstance(array, np.ndarray)}
        dimensions = {}  # what a profile holds for each input: its shape, or for a shape tensor its values
        for name, array in arrays.items():
            self._shapes.setdefault(name, Counter())[array.shape] += 1
            dimensions[name] = array.shape
            if array.dtype == bool and array.size == 1:
                self._flags.setdefault(name, set()).add(bool(array.item()))
            if name in self._shape_inputs and array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _MAX_RANK:
                dimensions[name] = tuple(array.reshape(-1).tolist())
                self._values.setdefault(name, Counter())[dimensions[name]] += 1

        # Feeds are counted in classes of similar size, and each class keeps one feed as its example.
        elements = sum(array.size for array in arrays.values())
        size_class = round(math.log2(elements + 1) * _SIZE_CLASSES_PER_OCTAVE)
        example = TypicalFeed(1, dimensions)
        self._typical[size_class] = self._typical.get(size_class, example._replace(feeds=0)).merged(example)

    def add_batches(self, shapes: Mapping[str, Shape]) -> None:
        """Note the shapes of the user's batches, before they were split into feeds."""
        for name, shape in shapes.items():
            self._batches[name] = tuple(map(max, shape, self._batches.get(name, shape)))

    def result(self) -> InputStatistics:
        flags = {name: tuple(sorted(values)) for name, values in self._flags.items()}
        return InputStatistics(self._shapes, self._values, flags, self._batches, self._typical)


def profile(
    graph: Graph, seen: InputStatistics, wanted: Sequence[str] = (), batch_size: int | None = None
) -> dict[str, ShapeRange]:
    """Return the range of each dynamic input and shape tensor. An input whose rank varies gets none.

    ``wanted`` holds the entries of ``--profile_shapes``. ``batch_size`` is the optimum of a dynamic batch axis.
    """
    median_feed = seen.usual_feed()
    extra = wanted_shapes(graph, wanted)
    found = {}
    for name in graph.inputs:
        is_static = graph.static_shape(name) is not None
        is_shape_tensor = is_static and name in seen.shape_values
        counts = seen.shape_values[name] if is_shape_tensor else seen.shapes.get(name, {})
        shapes = [*counts, *(shape for other, shape in extra if other == name)]
        if name in seen.batches:
            shapes.append(seen.batches[name])
        if (is_static and not is_shape_tensor) or len(set(map(len, shapes))) != 1:
            continue
        axes = list(zip(*shapes, strict=True))
        optimal = median_feed[name] if median_feed.get(name) in counts else _median(counts or Counter(shapes))
        found[name] = ShapeRange(tuple(map(min, axes)), optimal, tuple(map(max, axes)))
    ranges = _with_shared_dimensions(graph, found, extra)
    for name, axis in free_batch_axes(graph).items():
        if batch_size is not None and name in ranges:
            least, opt, most = map(list, ranges[name])
            least[axis] = min(least[axis], batch_size)
            opt[axis] = batch_size
            most[axis] = max(most[axis], batch_size)
            ranges[name] = ShapeRange(tuple(least), tuple(opt), tuple(most))
    return ranges


def wanted_shapes(graph: Graph, entries: Iterable[str]) -> list[tuple[str, Shape]]:
    """Return each input that the entries of ``--profile_shapes`` name, with its shape. Refuse one that does not fit."""
    found = []
    for entry in entries:
        for pattern, shape in parsing.parse_shapes([entry], "--profile_shapes").items():
            for name in parsing.inputs_matching(pattern, graph.inputs, "--profile_shapes"):
                _require_fit(graph, name, shape)
                found.append((name, shape))
    return found


def _require_fit(graph: Graph, name: str, shape: Shape) -> None:
    declared = graph.shape(name)
    # For a shape tensor, --profile_shapes gives the values and not the shape.
    are_values = declared == (len(shape),) and not graph.is_float(name)
    if declared is not None and not are_values and not fits(shape, declared):
        raise UsageError(
            f"--profile_shapes gives '{name}' the shape {show(shape)}, but the model takes {show(declared)}."
        )


def _with_shared_dimensions(
    graph: Graph, ranges: dict[str, ShapeRange], extra: Sequence[tuple[str, Shape]]
) -> dict[str, ShapeRange]:
    """Apply the ``extra`` shapes to all axes with the same symbolic name, so that longer tokens get a longer mask."""
    sizes: dict[str, list[int]] = {}
    for name, shape in extra:
        for symbol, size in _named_sizes(graph, name, shape):
            sizes.setdefault(symbol, []).append(size)
    _add_sums(graph, ranges, sizes)
    widened = {}
    for name, own in ranges.items():
        least, most = list(own.min), list(own.max)
        for axis, dimension in enumerate(graph.shape(name) or ()):
            if isinstance(dimension, str) and dimension in sizes:
                least[axis] = min(least[axis], *sizes[dimension])
                most[axis] = max(most[axis], *sizes[dimension])
        widened[name] = ShapeRange(tuple(least), own.opt, tuple(most))
    return widened


def _add_sums(graph: Graph, ranges: Mapping[str, ShapeRange], sizes: dict[str, list[int]]) -> None:
    """Add to ``sizes`` the axes with names such as "past_length + length", if one of the terms is in ``sizes``."""
    largest: dict[str, int] = {}
    for name, own in ranges.items():
        for symbol, size in _named_sizes(graph, name, own.max):
            largest[symbol] = max(size, largest.get(symbol, 0), *sizes.get(symbol, ()))
    for symbol in largest:
        terms = [term.strip() for term in symbol.split("+")]
        is_known = all(term in largest or term.isdecimal() for term in terms)
        if len(terms) > 1 and is_known and any(term in sizes for term in terms):
            total = sum(int(term) if term.isdecimal() else largest[term] for term in terms)
            sizes.setdefault(symbol, []).append(total)


def _named_sizes(graph: Graph, name: str, shape: Shape) -> Iterator[tuple[str, int]]:
    """Yield the symbolic name of each of the input's axes that has one, with its size in ``shape``."""
    for symbol, size in zip(graph.shape(name) or (), shape, strict=False):
        if isinstance(symbol, str):
            yield symbol, size


def _median(counts: Mapping[Shape, int]) -> Shape:
    """Return the median shape by number of elements, for statistics that hold no typical feed."""
    ordered = sorted(counts, key=lambda shape: (math.prod(shape), shape))
    cumulative = np.cumsum([counts[shape] for shape in ordered])
    return ordered[int(np.searchsorted(cumulative, cumulative[-1] / 2))]
