"""Works out, from shapes alone, how the arrays of one source split into feeds."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from autocast.arrays import Shape
from autocast.data.columns import Input, show
from autocast.errors import CalibrationDataError
from autocast.graph.protos import DeclaredShape, Dimension

# Beyond this many tiny rows, several share a feed, because a run would cost more than its arithmetic.
_MAX_FEEDS_OF_ONE_ROW = 256
_MAX_ROWS_PER_FEED = 1024
_TINY_ROW_ELEMENTS = 256

_GENERATED_SYMBOL = re.compile(r"unk__\d+|.*_dynamic_axes_\d+|None|\?|-1")  # what exporters call an unnamed axis
_LENGTH_SYMBOL = re.compile(r"seq|time|len|frame|token|^[tl]$", re.IGNORECASE)


class Mode(Enum):
    WHOLE = auto()  # the same array serves every feed
    ROWS = auto()  # each feed takes `batch` rows along `axis`
    STACKED = auto()  # each feed takes one entry of an extra first axis


@dataclass(frozen=True)
class Reading:
    """How one input's array is split into feeds."""

    mode: Mode
    axis: int = 0  # the batch axis
    count: int = 1  # how many rows, or stacked entries, the array has
    batch: int | None = 1  # rows in a feed; None if the axis is dynamic and no size was chosen for it
    lacks_batch_axis: bool = False  # then the array is one sample

    @property
    def feeds(self) -> int:
        if self.mode is Mode.WHOLE:
            return 1
        return _divide_rounding_up(self.count, self.batch or 1)


@dataclass(frozen=True)
class Layout:
    """How one source is split into feeds."""

    readings: Mapping[str, Reading]  # by input name
    feeds: int
    samples: int
    samples_per_feed: int


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def fits(shape: Sequence[int], declared: DeclaredShape, except_axis: int | None = None) -> bool:
    """Whether a shape has the declared rank and static dimensions."""
    if len(shape) != len(declared):
        return False
    for axis, (size, wanted) in enumerate(zip(shape, declared, strict=True)):
        if axis != except_axis and isinstance(wanted, int) and size != wanted:
            return False
    return True


def _symbol(dimension: Dimension) -> str | None:
    """The name of a dynamic dimension, unless an exporter generated it."""
    if isinstance(dimension, str) and not _GENERATED_SYMBOL.fullmatch(dimension):
        return dimension
    return None


def _is_named_batch(dimension: Dimension) -> bool:
    return isinstance(dimension, str) and "batch" in dimension.lower()


def _find_batch_symbol(input_shapes: Sequence[DeclaredShape]) -> str | None:
    """The commonest dimension name with "batch" in it, or else the commonest name of a first axis."""
    candidates = [dim for shape in input_shapes for dim in shape if _is_named_batch(dim)]
    if not candidates:
        candidates = [shape[0] for shape in input_shapes if _symbol(shape[0])]
    if not candidates:
        return None
    commonest, _ = Counter(candidates).most_common(1)[0]
    return str(commonest)


def _may_count_samples(symbol: str | None, shapes: Sequence[DeclaredShape | None]) -> bool:
    """Whether the axis with this name may be a batch, judging by the name and the input and output shapes."""
    if symbol is None:
        return True
    # Rows that interact, as in an [N, N] output, are not independent samples.
    if any(shape.count(symbol) > 1 for shape in shapes if shape):
        return False
    # Nor are the steps of a sequence.
    return _is_named_batch(symbol) or not _LENGTH_SYMBOL.search(symbol)


def _implies_one_sample(declared: DeclaredShape) -> bool:
    """Whether an input without a dynamic batch axis shows that the source is one sample.

    It does if it has dynamic dimensions of its own, or a batch of one.
    """
    is_static = all(isinstance(dim, int) for dim in declared)
    has_batch_of_one = len(declared) > 1 and declared[0] == 1
    return not is_static or has_batch_of_one


def _batch_to_match(other: Reading, rows: int) -> int | None:
    """The batch size at which so many rows keep step with another input, which is already split."""
    # Beside stacked entries, which are whole feeds, a dynamic axis may hold a whole batch for each of them.
    if other.mode is Mode.STACKED and other.count and rows % other.count == 0:
        return max(rows // other.count, 1)
    return other.batch


def _transpose_advice(name: str, shape: Shape, declared: DeclaredShape) -> str | None:
    """A sentence that says how to transpose the array, if it would fit with its channels at the other end."""
    rank = len(shape)
    # The axes before those of one sample: none, the batch, or a stacking axis and the batch.
    leading = rank - len(declared) + 1
    if len(declared) <= 2 or not 0 <= leading <= 2:
        return None
    sample_axes = list(range(leading, rank))
    reorderings = {
        "channels-last": [sample_axes[-1], *sample_axes[:-1]],
        "channels-first": [*sample_axes[1:], sample_axes[0]],
    }
    for data_format, axes in reorderings.items():
        sample_shape = [shape[axis] for axis in axes]
        if fits(sample_shape, declared[1:]):
            permutation = (*range(leading), *axes)
            return f"The data looks {data_format}: save {name}.transpose{permutation}."
    return None


def _check_same_length(readings: Mapping[str, Reading], shapes: Mapping[str, Shape], label: str) -> None:
    """Refuse arrays that are split but disagree on the number of feeds or samples."""
    names = []
    for name, reading in readings.items():
        # One stacked entry is the input's exact shape, so it serves every feed, as a whole array does.
        if reading.mode is Mode.ROWS or (reading.mode is Mode.STACKED and reading.count > 1):
            names.append(name)
    for name, other in itertools.pairwise(names):
        first = readings[name]
        second = readings[other]
        samples_differ = first.batch == second.batch and first.count != second.count
        if first.feeds != second.feeds or samples_differ:
            raise CalibrationDataError(
                f"{label}: '{name}' holds {first.count} samples, with shape {show(shapes[name])}, but "
                f"'{other}' holds {second.count}, with shape {show(shapes[other])}. Save as many of each."
            )


class Splitter:
    """Splits sources for one model."""

    def __init__(
        self, inputs: Sequence[Input], output_shapes: Sequence[DeclaredShape | None] = (), are_steps: bool = False
    ) -> None:
        self._are_steps = are_steps  # then rows are consecutive, and may not share a feed
        self._declared = {spec.name: spec.shape for spec in inputs if not spec.is_sequence}
        self._non_floats = {spec.name for spec in inputs if spec.dtype.kind != "f"}
        required_shapes = [spec.shape for spec in inputs if spec.shape and spec.required]
        self._batch_symbol = _find_batch_symbol(required_shapes)
        self._symbol_may_count_samples = _may_count_samples(self._batch_symbol, [*required_shapes, *output_shapes])

    def batch_axis(self, declared: DeclaredShape) -> int:
        """The axis that has the model's batch symbol, or else the first."""
        if self._batch_symbol and self._batch_symbol in declared:
            return declared.index(self._batch_symbol)
        return 0

    def split(self, shapes: Mapping[str, Shape], label: str) -> Layout:
        """The layout of a source whose arrays have these shapes. ``label`` names the source in errors."""
        if not shapes:
            return Layout({}, feeds=1, samples=1, samples_per_feed=1)
        readings = {}
        unmatched = []
        for name, shape in shapes.items():
            reading = self._match_shape(name, shape)
            if reading is None:
                unmatched.append(name)
            else:
                readings[name] = reading
        if not readings:
            raise self._mismatch(unmatched[0], shapes[unmatched[0]], label)

        main_input = self._main_input(readings)
        for name in unmatched:
            reading = self._match_on_another_axis(name, shapes[name], readings[main_input])
            if reading is None:
                raise self._mismatch(name, shapes[name], label)
            readings[name] = reading

        readings = self._size_dynamic_batches(readings, shapes)
        self._check_batches(readings, shapes, main_input, label)
        _check_same_length(readings, shapes, label)
        return self._layout(readings, main_input)

    def _dimensions(self, name: str) -> DeclaredShape:
        """An input's declared dimensions. There are none if its rank is unknown."""
        return self._declared[name] or ()

    def _main_input(self, readings: Mapping[str, Reading]) -> str:
        """The input whose batch size is the model's: the first of rank 2 or more, else the first of the top rank."""
        return max(readings, key=lambda name: min(len(self._dimensions(name)), 2))

    def _match_shape(self, name: str, shape: Shape) -> Reading | None:
        """How to read an array as this input, with samples stacked or on the batch axis. ``None`` if neither fits."""
        declared = self._declared[name]
        if declared is None:
            return Reading(Mode.WHOLE)
        if len(shape) == len(declared) + 1:
            return Reading(Mode.STACKED, count=shape[0]) if fits(shape[1:], declared) else None
        if not declared:  # a scalar
            return None if shape else Reading(Mode.WHOLE)

        axis = self.batch_axis(declared)
        lacks_batch_axis = len(shape) == len(declared) - 1
        if lacks_batch_axis:
            shape = (*shape[:axis], 1, *shape[axis:])
        if not fits(shape, declared, except_axis=axis):
            return None
        rows = shape[axis]
        batch = declared[axis]
        if not isinstance(batch, int):
            return Reading(Mode.ROWS, axis, rows, None, lacks_batch_axis)
        if rows == batch:
            return Reading(Mode.WHOLE, axis, rows, batch, lacks_batch_axis)
        if batch == 0:
            return None
        return Reading(Mode.ROWS, axis, rows, batch, lacks_batch_axis)

    def _match_on_another_axis(self, name: str, shape: Shape, main: Reading) -> Reading | None:
        """How to read an array whose batch axis is not the usual one, such as a state of shape [2, 1, 8].

        That axis has the main input's batch size in the model, and the main input's number of samples in the data.
        """
        if main.mode is Mode.WHOLE:
            return None
        declared = self._dimensions(name)
        for axis, size in enumerate(declared):
            if size == main.batch and fits(shape, declared, except_axis=axis) and shape[axis] == main.count:
                return Reading(Mode.ROWS, axis, main.count, main.batch)
        return None

    def _mismatch(self, name: str, shape: Shape, label: str) -> CalibrationDataError:
        declared = self._dimensions(name)
        fix = _transpose_advice(name, shape, declared)
        if fix is None:
            fix = "Save one sample in that shape, or several stacked along its first axis."
        return CalibrationDataError(
            f"{label}: '{name}' has shape {show(shape)}, but the model takes {show(declared)}. {fix}"
        )

    def _size_dynamic_batches(self, readings: dict[str, Reading], shapes: Mapping[str, Shape]) -> dict[str, Reading]:
        """The readings, with each array that has a dynamic batch axis either given a batch size or fed whole."""
        dynamic = {name: reading for name, reading in readings.items() if reading.batch is None}
        if not dynamic:
            return readings
        fixed = [reading for reading in readings.values() if reading.batch is not None]
        already_split = [reading for reading in fixed if reading.mode is not Mode.WHOLE]
        most_rows = max(reading.count for reading in dynamic.values())

        if already_split:
            batch = _batch_to_match(already_split[0], most_rows)
        elif self._dynamic_axes_count_samples(readings, dynamic):
            batch = self._rows_per_feed(dynamic, shapes, most_rows)
        else:
            batch = None  # the source is one feed

        has_other_samples = bool(already_split) or most_rows > 1
        sized = dict(readings)
        for name, reading in dynamic.items():
            is_shared_row = reading.count == 1 and has_other_samples
            if batch is None or reading.count == 0 or is_shared_row:
                sized[name] = replace(reading, mode=Mode.WHOLE)
            else:
                sized[name] = replace(reading, batch=batch)
        return sized

    def _dynamic_axes_count_samples(self, readings: Mapping[str, Reading], dynamic: Mapping[str, Reading]) -> bool:
        """Whether the rows along the dynamic batch axes are independent samples, which may go in separate feeds.

        They could also be parts of one sample, such as the steps of a sequence, so every input has to agree.
        """
        if not self._symbol_may_count_samples:
            return False
        # Nothing is known about an input of unknown rank.
        if any(self._declared[name] is None for name in readings):
            return False

        # An array without rows holds no samples.
        row_counts = {reading.count for reading in dynamic.values()}
        if 0 in row_counts:
            return False

        # An axis with another name counts something else. An unnamed one is trusted only if all the lengths agree.
        symbols = {_symbol(self._dimensions(name)[reading.axis]) for name, reading in dynamic.items()}
        if not symbols <= {self._batch_symbol, None}:
            return False
        if None in symbols and len(row_counts) > 1:
            return False

        # Vectors alone may be one sample, unless their axis is called a batch.
        dynamic_shapes = [self._dimensions(name) for name in dynamic]
        if not any(len(shape) > 1 or _is_named_batch(shape[0]) for shape in dynamic_shapes):
            return False

        other_shapes = [self._dimensions(name) for name in readings if name not in dynamic]
        return not any(_implies_one_sample(shape) for shape in other_shapes)

    def _rows_per_feed(self, dynamic: Mapping[str, Reading], shapes: Mapping[str, Shape], rows: int) -> int:
        """The batch size for so many samples: 1, unless they are many and tiny."""
        if self._are_steps:
            return 1
        for name, reading in dynamic.items():
            if name in self._non_floats:  # a row of token ids is tiny, but its activations are not
                return 1
            shape = shapes[name]
            has_tiny_rows = len(shape) <= 2 and math.prod(shape) <= rows * _TINY_ROW_ELEMENTS
            if not has_tiny_rows or reading.count != rows:
                return 1
        return min(_divide_rounding_up(rows, _MAX_FEEDS_OF_ONE_ROW), _MAX_ROWS_PER_FEED)

    def _check_batches(
        self, readings: Mapping[str, Reading], shapes: Mapping[str, Shape], main_input: str, label: str
    ) -> None:
        """Refuse an array that is split but has no samples, or whose last batch is partial and cannot be padded."""
        for name, reading in readings.items():
            if reading.mode is Mode.WHOLE:
                continue
            if reading.count == 0:
                raise CalibrationDataError(
                    f"{label}: '{name}' has shape {show(shapes[name])}, which holds no samples. Save at least one."
                )
            # Only a batch is padded, and an axis of another size than the main input's batch is not one.
            ends_in_partial_batch = reading.count % (reading.batch or 1) != 0
            if ends_in_partial_batch and reading.batch != readings[main_input].batch:
                raise self._mismatch(name, shapes[name], label)

    def _layout(self, readings: Mapping[str, Reading], main_input: str) -> Layout:
        """The layout, with samples counted on an input that is split by rows, the main input if it is one."""
        feeds = max(reading.feeds for reading in readings.values())
        for reading in (readings[main_input], *readings.values()):
            if reading.mode is Mode.ROWS:
                return Layout(readings, feeds, samples=reading.count, samples_per_feed=reading.batch or 1)
        # No input is, so each feed holds one batch of the size that the main input declares.
        declared = self._dimensions(main_input)
        batch = 1
        if len(declared) > 1 and isinstance(declared[0], int):
            batch = declared[0] or 1
        return Layout(readings, feeds, samples=feeds * batch, samples_per_feed=batch)
