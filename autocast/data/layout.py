"""Decides how the arrays of one source, such as an .npz file, are split into feeds for the model.

Users save many samples in one array, but a model takes a batch at a time, and nothing in the file says which axis
counts the samples. So the array's shape is compared with the shape that the model declares:

    The model takes    The array has     It is read as
    [1, 3, 8]          [10, 3, 8]        10 feeds of one row each                       Mode.ROWS
    [4, 3, 8]          [10, 3, 8]        3 feeds of four rows; the last one is padded   Mode.ROWS
    [batch, 3, 8]      [10, 3, 8]        10 feeds of one row each                       Mode.ROWS
    [4, 3, 8]          [10, 4, 3, 8]     10 feeds, one for each entry of the first axis Mode.STACKED
    [1, 3, 8]          [1, 3, 8]         the same value in every feed                   Mode.WHOLE
    [sequence, 8]      [10, 8]           one feed, because its rows form one sample     Mode.WHOLE

A *row* is one index of the batch axis. ``Splitter.split`` works in three steps. It matches each array to its input. It
then chooses a batch size for the dynamic batch axes, or leaves them whole. Last, it checks that all arrays give the
same number of feeds. Only shapes are used here; ``feeds.py`` reads the values.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from autocast.arrays import Shape
from autocast.data.columns import Input, show
from autocast.errors import CalibrationDataError
from autocast.graph.protos import DeclaredShape, Dimension

# A dynamic batch axis normally gets one row a feed. For many tiny rows, as in tabular data, the overhead of a run
# exceeds its arithmetic, so rows are grouped to give about _TARGET_FEEDS feeds. The three values are chosen.
_TARGET_FEEDS = 256
_MAX_ROWS_PER_FEED = 1024
_TINY_ROW_ELEMENTS = 256

_GENERATED_NAME = re.compile(r"unk__\d+|.*_dynamic_axes_\d+|None|\?|-1")  # what exporters call an unnamed axis
_LENGTH_NAME = re.compile("past|seq|len|time|cache|frame|token|total", re.IGNORECASE)


class Mode(Enum):
    """How an array is shared out among the feeds."""

    WHOLE = auto()  # every feed gets the whole array
    ROWS = auto()  # each feed gets the next `batch` rows along `axis`
    STACKED = auto()  # the array has an extra first axis, and each feed gets one entry of that axis


@dataclass(frozen=True)
class Split:
    """How the array of one input is split into feeds."""

    spec: Input
    shape: Shape  # the array's shape, as the user saved it
    mode: Mode = Mode.WHOLE
    axis: int = 0  # the batch axis
    count: int = 1  # how many rows, or stacked entries, the array has
    batch: int | None = 1  # rows in a feed; None if the batch axis is dynamic and no size was chosen for it
    lacks_batch_axis: bool = False  # the array is one sample, to which the batch axis must be added

    @property
    def feeds(self) -> int:
        return 1 if self.mode is Mode.WHOLE else math.ceil(self.count / (self.batch or 1))

    @property
    def needs_full_batches(self) -> bool:
        """Whether the array is split along an axis whose size is static in the model."""
        return self.mode is Mode.ROWS and isinstance(self.spec.dims[self.axis], int)


@dataclass(frozen=True)
class Layout:
    """How all the arrays of one source are split into feeds."""

    splits: Mapping[str, Split]  # by input name
    feeds: int = 1
    samples: int = 1  # not counting padding
    samples_per_feed: int = 1


def fits(shape: Sequence[int], declared: DeclaredShape, except_axis: int | None = None) -> bool:
    """Return whether ``shape`` has the declared rank, and the declared size on each static axis but ``except_axis``."""
    if len(shape) != len(declared):
        return False
    static_axes = [axis for axis, size in enumerate(declared) if isinstance(size, int) and axis != except_axis]
    return all(shape[axis] == declared[axis] for axis in static_axes)


def is_batch_name(dimension: Dimension) -> bool:
    return isinstance(dimension, str) and "batch" in dimension.lower()


def is_length_name(dimension: Dimension) -> bool:
    """Return whether the name of a dimension suggests the length of a sequence, as ``past_sequence_length`` does."""
    return isinstance(dimension, str) and _LENGTH_NAME.search(dimension) is not None


def main_input(inputs: Iterable[Input]) -> Input:
    """Return the input that shows the model's batch size: the first of rank 2 or more, else the first of top rank."""
    return max(inputs, key=lambda spec: min(len(spec.dims), 2))


class Splitter:
    """Splits the sources of one model into feeds.

    Args:
        inputs: The inputs that the data may hold.
        output_shapes: The shapes of the model's outputs, which can show that rows are not independent.
        rows_are_steps: Whether rows are consecutive steps of a stateful model, and so must not share a feed.
    """

    def __init__(
        self, inputs: Sequence[Input], output_shapes: Sequence[DeclaredShape | None] = (), rows_are_steps: bool = False
    ) -> None:
        self._inputs = {spec.name: spec for spec in inputs}
        self._rows_are_steps = rows_are_steps
        input_shapes = [spec.shape for spec in inputs if spec.shape and spec.required]
        self._batch_name = _find_batch_name(input_shapes)
        self._batch_name_is_plausible = _may_count_samples(self._batch_name, [*input_shapes, *output_shapes])

    def batch_axis(self, spec: Input) -> int:
        """Return the axis of an input that has the name of the model's batch dimension, or else the first axis."""
        if self._batch_name and self._batch_name in spec.dims:
            return spec.dims.index(self._batch_name)
        return 0

    def split(self, shapes: Mapping[str, Shape], label: str) -> Layout:
        """Return the layout of a source whose arrays have these shapes. ``label`` names the source in errors."""
        if not shapes:
            return Layout({})
        matches = {name: self._match(self._inputs[name], shape) for name, shape in shapes.items()}
        splits = {name: split for name, split in matches.items() if split is not None}
        unmatched = [name for name in shapes if name not in splits]
        if not splits:
            raise _shape_error(self._inputs[unmatched[0]], shapes[unmatched[0]], label)

        main = main_input(split.spec for split in splits.values()).name
        for name in unmatched:
            splits[name] = _match_on_another_axis(self._inputs[name], shapes[name], splits[main], label)
        splits |= self._size_dynamic_batches(list(splits.values()))
        _check_sample_counts(list(splits.values()), splits[main], label)
        return _count_samples(splits, splits[main])

    def _match(self, spec: Input, shape: Shape) -> Split | None:
        """Match an array whose samples are stacked or lie along the batch axis. Return ``None`` if neither fits."""
        declared = spec.shape
        if declared is None:
            return Split(spec, shape)
        if len(shape) == len(declared) + 1:
            return Split(spec, shape, Mode.STACKED, count=shape[0]) if fits(shape[1:], declared) else None
        if not declared:  # the input is a scalar
            return None if shape else Split(spec, shape)

        axis = self.batch_axis(spec)
        lacks_batch_axis = len(shape) == len(declared) - 1
        batched = (*shape[:axis], 1, *shape[axis:]) if lacks_batch_axis else shape
        if not fits(batched, declared, except_axis=axis):
            return None
        rows, size = batched[axis], declared[axis]
        if size == 0 and rows:
            return None
        batch = size if isinstance(size, int) else None
        mode = Mode.WHOLE if rows == batch else Mode.ROWS
        return Split(spec, shape, mode, axis, rows, batch, lacks_batch_axis)

    def _size_dynamic_batches(self, splits: Sequence[Split]) -> dict[str, Split]:
        """Return a new split for each array with a dynamic batch axis: it gets a batch size, or is fed whole."""
        dynamic = [split for split in splits if split.batch is None]
        if not dynamic:
            return {}
        static = [split for split in splits if split.batch is not None]
        leader = next((split for split in static if split.mode is not Mode.WHOLE), None)
        rows = max(split.count for split in dynamic)

        if leader is None:
            batch = self._rows_per_feed(dynamic, rows) if self._rows_are_samples(dynamic, static) else None
        elif leader.mode is Mode.STACKED and leader.count and rows % leader.count == 0:
            batch = max(rows // leader.count, 1)  # each stacked entry is a feed, and gets an equal share of the rows
        else:
            batch = leader.batch  # another array is split already, and these must keep in step with it

        has_several_samples = leader is not None or rows > 1
        sized = {}
        for split in dynamic:
            is_shared_by_all_samples = split.count == 1 and has_several_samples
            if batch is None or split.count == 0 or is_shared_by_all_samples:
                sized[split.spec.name] = replace(split, mode=Mode.WHOLE)
            else:
                sized[split.spec.name] = replace(split, batch=batch)
        return sized

    def _rows_are_samples(self, dynamic: Sequence[Split], static: Sequence[Split]) -> bool:
        """Return whether the rows along the dynamic batch axes are independent, and so may go into separate feeds.

        The rows could also be parts of one sample, such as the nodes of a graph. Splitting those would calibrate the
        model on inputs that it never gets, so any evidence against independence decides.
        """
        row_counts = {split.count for split in dynamic}
        if not self._batch_name_is_plausible or 0 in row_counts:
            return False

        # An axis with another name counts something else. Unnamed axes are trusted only if all the sizes agree.
        names = {_given_name(split.spec.dims[split.axis]) for split in dynamic}
        if not names <= {self._batch_name, None} or (None in names and len(row_counts) > 1):
            return False

        # A vector may be one sample, such as a waveform, unless its axis is called a batch.
        if not any(len(split.spec.dims) > 1 or is_batch_name(split.spec.dims[0]) for split in dynamic):
            return False
        return not any(_suggests_one_sample(split.spec) for split in static)

    def _rows_per_feed(self, dynamic: Sequence[Split], rows: int) -> int:
        """Return the batch size for ``rows`` independent samples: 1, unless they are many and tiny."""
        for split in dynamic:
            is_float = split.spec.dtype.kind == "f"  # a row of token ids is tiny, but its activations are not
            is_tiny = is_float and len(split.shape) <= 2 and math.prod(split.shape) <= rows * _TINY_ROW_ELEMENTS
            if self._rows_are_steps or not is_tiny or split.count != rows:
                return 1
        return min(math.ceil(rows / _TARGET_FEEDS), _MAX_ROWS_PER_FEED)


def _given_name(dimension: Dimension) -> str | None:
    """Return the name of a dynamic dimension, unless an exporter generated that name."""
    if isinstance(dimension, str) and not _GENERATED_NAME.fullmatch(dimension):
        return dimension
    return None


def _find_batch_name(input_shapes: Sequence[DeclaredShape]) -> str | None:
    """Return the commonest dimension name that contains "batch", or else the commonest name of a first axis."""
    names = [str(dim) for shape in input_shapes for dim in shape if is_batch_name(dim)]
    if not names:
        names = [str(shape[0]) for shape in input_shapes if _given_name(shape[0])]
    return Counter(names).most_common(1)[0][0] if names else None


def _may_count_samples(name: str | None, shapes: Sequence[DeclaredShape | None]) -> bool:
    """Return whether the dimension ``name`` may be a batch, given the shapes of the model's inputs and outputs."""
    if name is None:
        return True
    if any(shape.count(name) > 1 for shape in shapes if shape):
        return False  # the rows interact, as in an [N, N] output
    # A single letter is weak evidence of a length, but enough here, because an array that stays whole is always valid.
    may_be_length = is_length_name(name) or name.upper() in ("T", "L")
    return is_batch_name(name) or not may_be_length


def _suggests_one_sample(spec: Input) -> bool:
    """Return whether an input that has no dynamic batch axis is evidence that its source is a single sample.

    That is so if the input has an unknown rank, dynamic dimensions of its own, or a static batch of one.
    """
    is_static = spec.shape is not None and all(isinstance(dim, int) for dim in spec.shape)
    has_batch_of_one = len(spec.dims) > 1 and spec.dims[0] == 1
    return not is_static or has_batch_of_one


def _match_on_another_axis(spec: Input, shape: Shape, main: Split, label: str) -> Split:
    """Match an array whose batch axis is static and not the first, such as an LSTM's state of shape [2, 1, 8].

    The batch axis is the one with the main input's batch size in the model, and its number of rows in the data.
    """
    if main.mode is not Mode.WHOLE:
        for axis, size in enumerate(spec.dims):
            if size == main.batch and fits(shape, spec.dims, except_axis=axis) and shape[axis] == main.count:
                return Split(spec, shape, Mode.ROWS, axis, main.count, main.batch)
    raise _shape_error(spec, shape, label)


def _check_sample_counts(splits: Sequence[Split], main: Split, label: str) -> None:
    """Refuse arrays that are split but are empty, cannot be padded, or disagree on the number of samples."""
    divided = [split for split in splits if split.mode is not Mode.WHOLE]
    for split in divided:
        if split.count == 0:
            raise CalibrationDataError(
                f"{label}: '{split.spec.name}' has shape {show(split.shape)}, which holds no samples. "
                "Save at least one."
            )
        # Only a batch may be padded, and an axis of another size than the main input's batch is not a batch.
        ends_in_partial_batch = split.count % (split.batch or 1) != 0
        if ends_in_partial_batch and split.batch != main.batch:
            raise _shape_error(split.spec, split.shape, label)

    # A stack of one entry goes into every feed, as a whole array does.
    varying = [split for split in divided if split.mode is Mode.ROWS or split.count > 1]
    for first, second in itertools.pairwise(varying):
        samples_differ = first.batch == second.batch and first.count != second.count
        if first.feeds != second.feeds or samples_differ:
            raise CalibrationDataError(
                f"{label}: '{first.spec.name}' holds {first.count} samples, with shape {show(first.shape)}, but "
                f"'{second.spec.name}' holds {second.count}, with shape {show(second.shape)}. Save as many of each."
            )


def _count_samples(splits: Mapping[str, Split], main: Split) -> Layout:
    """Return the layout, with the samples counted on an array that is split by rows, preferably the main input's."""
    feeds = max(split.feeds for split in splits.values())
    for split in (main, *splits.values()):
        if split.mode is Mode.ROWS:
            return Layout(splits, feeds, samples=split.count, samples_per_feed=split.batch or 1)
    # No array is split by rows, so each feed holds one batch of the size that the main input declares.
    declared = main.spec.dims
    batch = 1
    if len(declared) > 1 and isinstance(declared[0], int):
        batch = declared[0] or 1
    return Layout(splits, feeds, samples=feeds * batch, samples_per_feed=batch)


def _shape_error(spec: Input, shape: Shape, label: str) -> CalibrationDataError:
    fix = _transpose_advice(spec, shape) or "Save one sample in that shape, or several stacked along its first axis."
    return CalibrationDataError(
        f"{label}: '{spec.name}' has shape {show(shape)}, but the model takes {show(spec.dims)}. {fix}"
    )


def _transpose_advice(spec: Input, shape: Shape) -> str | None:
    """Return a sentence that says how to transpose the array, if it would fit with its channels at the other end."""
    # The axes before those of one sample are none, the batch axis, or a stacking axis and the batch axis.
    leading = len(shape) - len(spec.dims) + 1
    if len(spec.dims) <= 2 or not 0 <= leading <= 2:
        return None
    first, *middle, last = range(leading, len(shape))
    for data_format, axes in (("channels-last", [last, first, *middle]), ("channels-first", [*middle, last, first])):
        if fits([shape[axis] for axis in axes], spec.dims[1:]):
            return f"The data looks {data_format}: save {spec.name}.transpose{(*range(leading), *axes)}."
    return None
