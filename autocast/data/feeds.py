"""Feeds: all of a user's samples, as batches that the model takes, read on demand."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from autocast.arrays import Feed
from autocast.data.columns import READ_ERRORS, Column, Input, Misfit, Source, coerce, inputs_of, show
from autocast.data.layout import Layout, Mode, Reading, Splitter
from autocast.errors import AutocastError, CalibrationDataError, brief, listing, suggestion
from autocast.graph.graph import Graph
from autocast.graph.weights import Array, as_bytes
from autocast.log import logger, progress

# Runs: stretches of consecutive feeds, each of which takes its state from the outputs of the one before.

Pairs = Sequence[tuple[str, str]]  # each input, with the output that it takes


@dataclass(frozen=True)
class Runs:
    pairs: Pairs
    starts: Sequence[int]  # the first feed of each run
    total: int  # of the feeds

    def each(self) -> list[range]:
        return [range(start, stop) for start, stop in zip(self.starts, [*self.starts[1:], self.total], strict=True)]

    def start_of(self, feed: int) -> int:
        return self.starts[bisect.bisect_right(self.starts, feed) - 1]

    def leading_to(self, feeds: Iterable[int], verified: Iterable[int]) -> list[range]:
        """The stretches of consecutive ``verified`` steps that end in these feeds."""
        first_of: dict[int, int] = {}
        for feed in sorted(verified):
            continues = feed - 1 in first_of and feed != self.start_of(feed)
            first_of[feed] = first_of[feed - 1] if continues else feed
        last_of = {first_of[feed]: feed for feed in sorted(feeds)}
        return [range(first, last + 1) for first, last in last_of.items()]


def next_state(pairs: Pairs, previous: Feed, outputs: Mapping[str, Any]) -> Feed:
    """An empty output leaves its state as it was: a merged decoder gives its encoder's cache only once."""
    return {name: outputs[output] if outputs[output].size else previous[name] for name, output in pairs}


# Feeds: all of a user's samples, as batches that the model takes, read on demand.

# More rows than this are a data set, and no batch. A lone source is usually one.
_LARGEST_BATCH, _LARGEST_LONE_BATCH = 1024, 32
MAX_FEED_BYTES = 2 << 30
_MAX_NAMES_LISTED = 20
_READ_WHOLE = Reading(Mode.WHOLE)  # for what is never split

Columns = dict[str, Column | list[Column]]


@dataclass(frozen=True)
class _Part:
    """One source, matched to the model's inputs and split into feeds."""

    label: str
    columns: Columns
    layout: Layout
    pads_last_feed: bool  # if some input has a fixed batch size, the last feed of every input is padded to it


class _Location(NamedTuple):
    part: _Part
    feed: int  # counted from the start of the part


class Feeds:
    """The feeds of several sources, numbered from 0 across all of them."""

    def __init__(
        self,
        graph: Graph,
        sources: Iterable[Source],
        *,
        random: bool = False,
        runs: Runs | None = None,
        left_out: Collection[str] = (),
        optional: Collection[str] = (),
    ) -> None:
        """A rollout reads feeds without the states that are ``left_out``, and makes ones that form ``runs``."""
        self.random = random
        self.runs = runs
        inputs = [spec for spec in inputs_of(graph) if spec.name not in left_out]
        inputs = [replace(spec, required=False) if spec.name in optional else spec for spec in inputs]
        self._inputs = {spec.name: spec for spec in inputs}
        splitter = Splitter(inputs, [graph.shape(name) for name in graph.outputs], are_steps=bool(left_out))
        self._parts: list[_Part] = []
        ignored: dict[str, None] = {}  # as an ordered set
        for source in sources:
            columns = _match_inputs(source, inputs)
            ignored |= dict.fromkeys(_unused_names(source, columns))
            shapes = {name: column.shape for name, column in columns.items() if isinstance(column, Column)}
            if source.is_one_feed:
                layout = Layout(dict.fromkeys(shapes, _READ_WHOLE), 1, source.samples, source.samples)
            else:
                layout = splitter.split(shapes, source.label)
            part = _Part(source.label, columns, layout, pads_last_feed=_has_fixed_batch(layout, self._inputs))
            _check_size(part)
            self._parts.append(part)
        if ignored:
            logger.info("Ignoring %s in the calibration data: the model has no such input.", listing(ignored))
        # The index of each part's first feed, and then the total.
        self._starts = [0, *itertools.accumulate(part.layout.feeds for part in self._parts)]
        self._open: _Part | None = None  # the one part that may have files open
        self._lock = threading.Lock()
        self._fingerprints = np.zeros(len(self), np.uint64)  # 0 until the feed has been hashed

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Feed:
        part, feed = self._locate(index)
        with self._lock:
            if part is not self._open:
                self.close()
                self._open = part
            return {name: self._read(part, name, feed) for name in part.columns}

    def fingerprint(self, index: int) -> int:
        """Return a 64-bit hash of one feed's content.

        Any choice among feeds breaks its ties by this hash and never by position. The order in which the user
        saved the samples therefore cannot change a plan.
        """
        if not self._fingerprints[index]:
            self._fingerprints[index] = _hash_of(self[index])
        return int(self._fingerprints[index])

    def samples_in(self, index: int) -> int:
        """How many samples a feed holds, not counting padding."""
        part, feed = self._locate(index)
        per_feed = part.layout.samples_per_feed
        remaining = part.layout.samples - feed * per_feed
        return min(per_feed, remaining)

    def feeds_of_each_source(self) -> list[int]:
        return [part.layout.feeds for part in self._parts]

    def batch_shapes(self) -> Iterator[dict[str, tuple[int, ...]]]:
        """For each source that looks like a real batch, the shapes of the arrays that were split."""
        most_rows = _LARGEST_BATCH if len(self._parts) > 1 else _LARGEST_LONE_BATCH
        for part in self._parts:
            shapes = {}
            for name, reading in part.layout.readings.items():
                column = part.columns[name]
                is_split = reading.mode is Mode.ROWS and not reading.lacks_batch_axis and reading.count <= most_rows
                if is_split and isinstance(column, Column):
                    declared = self._inputs[name].shape or ()
                    if not isinstance(declared[reading.axis], int):
                        shapes[name] = column.shape
            yield shapes

    def label(self, index: int) -> str:
        """Where a feed comes from, in the user's terms."""
        part, feed = self._locate(index)
        if part.layout.feeds == 1:
            return part.label
        first = feed * part.layout.samples_per_feed
        count = self.samples_in(index)
        if count == 1:
            return f"{part.label}, sample {first}"
        return f"{part.label}, samples {first} to {first + count - 1}"

    def check(self, indices: Sequence[int], visit: Callable[[Feed], object] = len) -> None:
        """Read every feed once, so that a bad sample is refused before anything slow starts."""
        with progress("Checking the data", len(indices), "feed") as step:
            for index in indices:
                feed = self[index]
                self._fingerprints[index] = _hash_of(feed)
                visit(feed)
                step()
        self.close()

    def refuse_if_empty(self, label: str) -> None:
        if not self._parts:
            raise no_samples_error(label)
        readings = [reading for part in self._parts for reading in part.layout.readings.values()]
        if readings and all(reading.batch is None and reading.count == 0 for reading in readings):
            raise CalibrationDataError(f"{label}: {listing(self._inputs)} holds no samples. Save at least one.")

    def close(self) -> None:
        """Close any open files. The next read opens them again."""
        if self._open is None:
            return
        for column in self._open.columns.values():
            if isinstance(column, Column):
                column.close()
        self._open = None

    def _locate(self, index: int) -> _Location:
        number = bisect.bisect_right(self._starts, index) - 1
        return _Location(self._parts[number], index - self._starts[number])

    def _read(self, part: _Part, name: str, feed: int) -> Array | list[Array]:
        """One input's value in one of the part's feeds, in the model's type."""
        column = part.columns[name]
        dtype = self._inputs[name].dtype
        reading = part.layout.readings.get(name, _READ_WHOLE)
        try:
            if isinstance(column, list):
                return [coerce(item.read(), dtype) for item in column]
            values = _read_feed(column, reading, feed)
            if reading.mode is Mode.ROWS and part.pads_last_feed:
                values = _pad_to_batch(values, column, reading, feed)
            return coerce(values, dtype)
        except Misfit as misfit:
            sample = _sample_at_fault(misfit, reading, feed)
            where = "" if sample is None else f", sample {sample},"
            raise CalibrationDataError(f"{part.label}: '{name}'{where} {misfit}") from None
        except AutocastError:
            raise
        except READ_ERRORS as error:
            message = f"{part.label}: '{name}' is truncated or damaged ({brief(error)}). Save or copy it again."
            raise CalibrationDataError(message) from error


def _hash_of(feed: Feed) -> int:
    """Hash a feed. Stored statistics hold the sum of these hashes, so the recipe must not change."""
    digest = hashlib.sha256()
    for name, value in sorted(feed.items()):
        for array in value if isinstance(value, list) else [value]:
            digest.update(repr((name, array.shape)).encode())
            digest.update(as_bytes(array))
    return int.from_bytes(digest.digest()[:8], "big")


def no_samples_error(label: str) -> CalibrationDataError:
    return CalibrationDataError(f"{label} holds no samples. Give at least one; a reader may be used up.")


def _has_fixed_batch(layout: Layout, inputs: dict[str, Input]) -> bool:
    """Whether some input is split by rows along an axis whose size is static in the model."""
    for name, reading in layout.readings.items():
        declared = inputs[name].shape or ()
        if reading.mode is Mode.ROWS and isinstance(declared[reading.axis], int):
            return True
    return False


def _read_feed(column: Column, reading: Reading, feed: int) -> Array:
    """The column's share of one feed. The last feed may have less than a batch of rows."""
    if reading.mode is Mode.STACKED:
        entry = min(feed, reading.count - 1)  # a lone entry serves every feed
        return column.read(slice(entry, entry + 1))[0, ...]
    if reading.lacks_batch_axis:
        return np.expand_dims(column.read(), reading.axis)
    if reading.mode is Mode.WHOLE:
        return column.read()
    batch = reading.batch or 1
    start = feed * batch
    stop = min(start + batch, reading.count)
    return column.read(slice(start, stop), reading.axis)


def _pad_to_batch(values: Array, column: Column, reading: Reading, feed: int) -> Array:
    """The values as a full batch, padded with the column's first rows, repeated if there are too few."""
    axis = reading.axis
    missing = (reading.batch or 1) - values.shape[axis]
    if not missing:
        return values
    first_rows = values if feed == 0 else column.read(slice(0, missing), axis)
    padding = first_rows.take(range(missing), axis, mode="wrap")
    return np.concatenate([values, padding], axis)


def _sample_at_fault(misfit: Misfit, reading: Reading, feed: int) -> int | None:
    """The number of the sample with the first bad value, or ``None`` if there is no one sample to name."""
    is_only_sample = reading.mode is Mode.WHOLE and reading.count == 1
    if misfit.where is None or is_only_sample:
        return None
    if reading.mode is Mode.STACKED:
        return feed
    first_row = feed * (reading.batch or 1) if reading.mode is Mode.ROWS else 0
    position = np.unravel_index(np.argmax(misfit.where), misfit.where.shape)
    row = first_row + int(position[reading.axis])
    return row % reading.count  # padding repeats the first rows


def _unused_names(source: Source, columns: Columns) -> list[str]:
    """The names in the source that matched no input."""
    return [key for key in source.columns if isinstance(key, str) and key not in columns]


def _match_inputs(source: Source, inputs: Sequence[Input]) -> Columns:
    """The source's arrays under the names of the model's inputs, in the model's order."""
    columns = {spec.name: source.columns[spec.name] for spec in inputs if spec.name in source.columns}
    required = [spec.name for spec in inputs if spec.required]
    missing = [name for name in required if name not in columns]
    if missing:
        positions = sorted(key for key in source.columns if isinstance(key, int))
        if not positions:
            raise _missing_input_error(source, columns, required, missing)
        fits = len(positions) == len(missing)
        if fits and columns:  # beside named arrays, each unnamed one must be at the position of a missing input
            fits = [required[position] for position in positions if position < len(required)] == missing
        if not fits:
            raise CalibrationDataError(
                f"{source.label}: it holds {len(positions)} unnamed array(s), but the model takes "
                f"{listing(required, _MAX_NAMES_LISTED)}. Name them, as in np.savez(file, name=array). "
                "If an input is a state, name its output with --state."
            )
        for name, position in zip(missing, positions, strict=True):
            columns[name] = source.columns[position]
    for spec in inputs:
        if spec.is_sequence and isinstance(columns.get(spec.name), Column):
            raise CalibrationDataError(
                f"{source.label}: '{spec.name}' is a sequence. Give a list of arrays in Python, or ONNX test data."
            )
    return {spec.name: columns[spec.name] for spec in inputs if spec.name in columns}


def _missing_input_error(
    source: Source, columns: Columns, required: list[str], missing: list[str]
) -> CalibrationDataError:
    given = listing(map(str, source.columns), _MAX_NAMES_LISTED) or "no arrays"
    taken = listing(required, _MAX_NAMES_LISTED)
    hint = suggestion(missing[0], _unused_names(source, columns)).replace("Did you mean", "Is it misspelt as")
    return CalibrationDataError(
        f"{source.label}: the input {listing(missing)} is missing. The data has {given}, and the model takes "
        f"{taken}.{hint} Save each array under its input's name. If it is a state, name its output with --state."
    )


def _check_size(part: _Part) -> None:
    for name, reading in part.layout.readings.items():
        column = part.columns[name]
        assert isinstance(column, Column)
        size = column.header.bytes // max(reading.feeds, 1)
        if size > MAX_FEED_BYTES:
            raise CalibrationDataError(
                f"{part.label}: one feed of '{name}', whose shape is {show(column.shape)}, takes {size / 2**30:.1f} "
                f"GiB, above the limit of {MAX_FEED_BYTES >> 30} GiB. Save smaller samples."
            )
