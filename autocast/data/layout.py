"""Works out, from shapes alone, how the arrays of one source split into feeds."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from autocast.base.errors import CalibrationDataError
from autocast.data.inputs import Input, show
from autocast.ir.protos import DeclaredShape, Dimension

Shape = tuple[int, ...]

# Beyond this many tiny rows, several share a feed, because a run would cost more than its arithmetic.
_MOST_FEEDS_OF_ONE_ROW = 256
_MOST_SHARED_ROWS = 1024
_TINY_ROW_ELEMENTS = 256
_MADE_UP_SYMBOL = re.compile(r"unk__\d+|.*_dynamic_axes_\d+|None|\?|-1")
_LENGTH_SYMBOL = re.compile(r"seq|time|len|frame|token|^[tl]$", re.IGNORECASE)


class Mode(Enum):
    WHOLE = auto()  # the same array serves every feed
    ROWS = auto()  # each feed takes `batch` rows along `axis`
    STACKED = auto()  # each feed takes one entry of an extra first axis


@dataclass(frozen=True)
class Reading:
    mode: Mode
    axis: int = 0
    count: int = 1  # rows, or entries
    batch: int | None = 1  # None while it is free
    bare: bool = False  # the array lacks the batch axis, and is one sample

    @property
    def feeds(self) -> int:
        return 1 if self.mode is Mode.WHOLE else -(-self.count // (self.batch or 1))


@dataclass(frozen=True)
class Layout:
    readings: Mapping[str, Reading]
    feeds: int
    samples: int
    samples_per_feed: int


def _fits(shape: Sequence[int], declared: DeclaredShape, but: int | None = None) -> bool:
    return len(shape) == len(declared) and all(
        axis == but or not isinstance(wanted, int) or size == wanted
        for axis, (size, wanted) in enumerate(zip(shape, declared, strict=True))
    )


def _symbol(dimension: Dimension) -> str | None:
    return dimension if isinstance(dimension, str) and not _MADE_UP_SYMBOL.fullmatch(dimension) else None


class Splitter:
    """Splits sources for one model."""

    def __init__(self, inputs: Sequence[Input], output_shapes: Sequence[DeclaredShape | None] = ()) -> None:
        self._shapes = {spec.name: spec.shape for spec in inputs if not spec.is_sequence}
        self._integers = {spec.name for spec in inputs if spec.dtype.kind != "f"}
        shapes = [spec.shape for spec in inputs if spec.shape and spec.required]
        named = [d for shape in shapes for d in shape if isinstance(d, str) and "batch" in d.lower()]
        leading = [symbol for shape in shapes if (symbol := _symbol(shape[0]))]
        self._batch_symbol = next(iter(Counter(named or leading).most_common(1)), (None, 0))[0]
        # Rows that meet each other, as in an [N, N] output, are not samples; nor are the steps of a sequence.
        self._symbol_counts_samples = self._batch_symbol is None or not (
            any(shape.count(self._batch_symbol) > 1 for shape in (*shapes, *output_shapes) if shape)
            or (not named and _LENGTH_SYMBOL.search(self._batch_symbol))
        )

    def batch_axis(self, declared: DeclaredShape) -> int:
        return declared.index(self._batch_symbol) if self._batch_symbol and self._batch_symbol in declared else 0

    def split(self, shapes: Mapping[str, Shape], label: str) -> Layout:
        readings = {name: self._read(name, shape) for name, shape in shapes.items()}
        known = {name: reading for name, reading in readings.items() if reading is not None}
        lead = self._lead(known)
        for name in (name for name in readings if name not in known):
            known[name] = self._on_another_axis(name, shapes[name], known.get(lead or ""), label)
        known = self._settle_free(known, shapes)
        self._check_counts(known, shapes, lead, label)
        feeds = max((reading.feeds for reading in known.values()), default=1)
        rows = [r for name in (lead or "", *known) if (r := known.get(name)) and r.mode is Mode.ROWS]
        if rows:
            return Layout(known, feeds, rows[0].count, rows[0].batch or 1)
        declared = self._shapes.get(lead or "") or ()
        batch = declared[0] if len(declared) > 1 and isinstance(declared[0], int) and declared[0] else 1
        return Layout(known, feeds, feeds * batch, batch)

    def _lead(self, readings: Mapping[str, Reading]) -> str | None:
        """The input whose batch size is the model's: the first one that is more than a vector, if any is."""
        return max(readings, key=lambda name: min(len(self._shapes[name] or ()), 2), default=None)

    def _read(self, name: str, shape: Shape) -> Reading | None:
        declared = self._shapes[name]
        if declared is None:
            return Reading(Mode.WHOLE)
        if len(shape) == len(declared) + 1:
            return Reading(Mode.STACKED, count=shape[0]) if _fits(shape[1:], declared) else None
        if not declared:
            return None if shape else Reading(Mode.WHOLE)
        axis = self.batch_axis(declared)
        if bare := len(shape) == len(declared) - 1:
            shape = (*shape[:axis], 1, *shape[axis:])
        if not _fits(shape, declared, but=axis):
            return None
        batch = declared[axis]
        if not isinstance(batch, int):
            return Reading(Mode.ROWS, axis, shape[axis], None, bare)
        if shape[axis] == batch:
            return Reading(Mode.WHOLE, axis, batch, batch, bare)
        return Reading(Mode.ROWS, axis, shape[axis], batch, bare) if batch else None

    def _on_another_axis(self, name: str, shape: Shape, lead: Reading | None, label: str) -> Reading:
        """A state such as [2, 1, 8] has its batch where it holds as many samples as the other inputs."""
        declared = self._shapes[name] or ()
        if lead is not None and lead.mode is not Mode.WHOLE:
            for axis, size in enumerate(declared):
                if size == lead.batch and _fits(shape, declared, but=axis) and shape[axis] == lead.count:
                    return Reading(Mode.ROWS, axis, lead.count, lead.batch)
        raise self._mismatch(name, shape, label)

    def _mismatch(self, name: str, shape: Shape, label: str) -> CalibrationDataError:
        declared = self._shapes[name] or ()
        fix = "Save one sample in that shape, or several stacked along its first axis."
        rank, first = len(shape), 1 + len(shape) - len(declared)
        if len(declared) > 2 and 0 <= first <= 2:
            moves = {
                "channels-last": (*range(first), rank - 1, *range(first, rank - 1)),
                "channels-first": (*range(first), *range(first + 1, rank), first),
            }
            for kind, order in moves.items():
                if _fits([shape[axis] for axis in order[first:]], declared[1:]):
                    fix = f"The data looks {kind}: save {name}.transpose{order}."
                    break
        return CalibrationDataError(
            f"{label}: '{name}' has shape {show(shape)}, but the model takes {show(declared)}. {fix}"
        )

    def _settle_free(self, readings: dict[str, Reading], shapes: Mapping[str, Shape]) -> dict[str, Reading]:
        """Give each free batch axis a size."""
        free = {name: reading for name, reading in readings.items() if reading.batch is None}
        if not free:
            return readings
        splitting = [r for r in readings.values() if r.batch is not None and r.mode is not Mode.WHOLE]
        most = max(reading.count for reading in free.values())
        if splitting:
            other = splitting[0]
            # Beside entries that are whole feeds, a free axis may hold a whole batch for each of them.
            whole_batches = other.mode is Mode.STACKED and other.count and most % other.count == 0
            batch = max(most // other.count, 1) if whole_batches else other.batch
        elif most and self._counts_samples(readings, free):
            batch = self._rows_per_feed(free, shapes, most)
        else:
            batch = None
        return readings | {
            name: replace(reading, mode=Mode.WHOLE)
            if batch is None or reading.count == 0 or (reading.count == 1 and (splitting or most > 1))
            else replace(reading, batch=batch)
            for name, reading in free.items()
        }

    def _counts_samples(self, readings: Mapping[str, Reading], free: Mapping[str, Reading]) -> bool:
        """Whether all inputs agree that their free axis counts samples."""
        declared = {name: self._shapes[name] or () for name in readings}
        symbols = {_symbol(declared[name][reading.axis]) for name, reading in free.items()}
        counts = {reading.count for reading in free.values()}
        others = [declared[name] for name in readings if name not in free]
        return (
            self._symbol_counts_samples
            and symbols <= {self._batch_symbol, None}
            and 0 not in counts
            and (None not in symbols or len(counts) == 1)
            and any(len(declared[name]) > 1 or "batch" in str(declared[name][0]).lower() for name in free)
            # Another input with free sizes of its own, or with a batch of one, says that this is one sample.
            and all(all(isinstance(d, int) for d in shape) and (len(shape) < 2 or shape[0] != 1) for shape in others)
            and all(self._shapes[name] is not None for name in readings)
        )

    def _rows_per_feed(self, free: Mapping[str, Reading], shapes: Mapping[str, Shape], rows: int) -> int:
        # A row of token ids is tiny, but its activations are not.
        tiny = all(
            name not in self._integers
            and len(shapes[name]) <= 2
            and reading.count == rows
            and math.prod(shapes[name]) <= rows * _TINY_ROW_ELEMENTS
            for name, reading in free.items()
        )
        return min(-(-rows // _MOST_FEEDS_OF_ONE_ROW), _MOST_SHARED_ROWS) if tiny else 1

    def _check_counts(
        self, readings: Mapping[str, Reading], shapes: Mapping[str, Shape], lead: str | None, label: str
    ) -> None:
        split = {name: r for name, r in readings.items() if r.mode is not Mode.WHOLE}
        for name, reading in split.items():
            if reading.count == 0:
                raise CalibrationDataError(
                    f"{label}: '{name}' has shape {show(shapes[name])}, which holds no samples. Save at least one."
                )
            # Only a batch is filled up, and a side input of another size is not one.
            leading = readings[lead or name]
            if reading.count % (reading.batch or 1) and reading.batch != leading.batch:
                raise self._mismatch(name, shapes[name], label)
        # One stacked entry is the input's exact shape, so it serves every feed too.
        counted = {name: r for name, r in split.items() if r.mode is Mode.ROWS or r.count > 1}
        for (name, first), (other, second) in zip(counted.items(), list(counted.items())[1:], strict=False):
            if first.feeds != second.feeds or (first.batch == second.batch and first.count != second.count):
                raise CalibrationDataError(
                    f"{label}: '{name}' holds {first.count} samples, with shape {show(shapes[name])}, but "
                    f"'{other}' holds {second.count}, with shape {show(shapes[other])}. Save as many of each."
                )
