"""Presents all of the user's samples as one numbered list of feeds that the model accepts.

``Feeds`` matches the arrays of each source to the model's inputs, and asks ``layout.py`` how they split into batches.
That needs only shapes, so most mistakes in the data are reported before any value is read. ``feeds[i]`` then reads the
rows of one feed, pads a last partial batch if the model's batch size is static, and converts the element types.

The feeds of a stateful model form ``Runs``, in which each feed takes its state from the outputs of the one before.
"""

from __future__ import annotations

import bisect
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autocast.arrays import Feed
from autocast.data.columns import READ_ERRORS, BadValuesError, Column, Input, Source, coerce, inputs_of, show
from autocast.data.layout import Layout, Mode, Split, Splitter
from autocast.errors import AutocastError, CalibrationDataError, brief, listing, suggestion
from autocast.graph.graph import Graph
from autocast.graph.weights import Array, as_bytes
from autocast.log import logger, progress

_StatePairs = Sequence[tuple[str, str]]  # each state input, with the output that is fed back into it


@dataclass(frozen=True)
class Runs:
    """The division of a stateful model's feeds into runs of consecutive steps, such as one run for each prompt."""

    pairs: _StatePairs
    starts: Sequence[int]  # the first feed of each run
    total: int  # the number of feeds in all runs

    def each(self) -> list[range]:
        """Return the feeds of each run."""
        return [range(start, stop) for start, stop in zip(self.starts, [*self.starts[1:], self.total], strict=True)]

    def start_of(self, feed: int) -> int:
        """Return the first feed of the run that contains ``feed``."""
        return self.starts[bisect.bisect_right(self.starts, feed) - 1]

    def leading_to(self, feeds: Iterable[int], verified: Iterable[int]) -> list[range]:
        """Return the longest ranges of consecutive ``verified`` feeds that lie within one run and end in ``feeds``."""
        first_of: dict[int, int] = {}
        for feed in sorted(verified):
            continues = feed - 1 in first_of and feed != self.start_of(feed)
            first_of[feed] = first_of[feed - 1] if continues else feed
        last_of = {first_of[feed]: feed for feed in sorted(feeds)}
        return [range(first, last + 1) for first, last in last_of.items()]


def next_state(pairs: _StatePairs, previous: Feed, outputs: Mapping[str, Any]) -> Feed:
    """Return the state inputs of the next step, given the outputs of this one.

    An empty output leaves its state unchanged, because a merged decoder returns its encoder's cache only once.
    """
    return {name: outputs[output] if outputs[output].size else previous[name] for name, output in pairs}


# A source with more rows than this is taken for a data set, and says nothing about the batch size in deployment.
# The limit is lower if there is only one source, because that is usually the whole data set. Both values are chosen.
_MAX_BATCH_ROWS, _MAX_BATCH_ROWS_OF_ONLY_SOURCE = 1024, 32
MAX_FEED_BYTES = 2 << 30
_MAX_NAMES_LISTED = 20


_Columns = dict[str, Column | list[Column]]


@dataclass(frozen=True)
class _MatchedSource:
    """One source, matched to the model's inputs and split into feeds."""

    label: str
    columns: _Columns
    layout: Layout
    first_feed: int  # the index of this source's first feed among all feeds


class Feeds:
    """The feeds of several sources, numbered from 0 across all of them.

    Args:
        graph: The model that takes the feeds.
        sources: The user's arrays.
        random: Whether the sources were made up because there is no calibration data.
        runs: For a stateful model, how the feeds follow each other.
        step_inputs: The inputs to read in place of the graph's, for data whose rows are steps that lack their state.
    """

    def __init__(
        self,
        graph: Graph,
        sources: Iterable[Source],
        *,
        random: bool = False,
        runs: Runs | None = None,
        step_inputs: Sequence[Input] | None = None,
    ) -> None:
        self.random = random
        self.runs = runs
        inputs = inputs_of(graph) if step_inputs is None else step_inputs
        self._inputs = {spec.name: spec for spec in inputs}
        splitter = Splitter(inputs, [graph.shape(name) for name in graph.outputs], step_inputs is not None)
        self._sources: list[_MatchedSource] = []
        self._length = 0
        ignored: dict[str, None] = {}  # as an ordered set
        for source in sources:
            columns = _match_inputs(source, inputs)
            ignored |= dict.fromkeys(_unused_names(source, columns))
            shapes = {name: column.shape for name, column in columns.items() if isinstance(column, Column)}
            if source.is_one_feed:
                layout = Layout({}, 1, source.samples, source.samples)
            else:
                layout = splitter.split(shapes, source.label)
            self._sources.append(_MatchedSource(source.label, columns, layout, self._length))
            _check_feed_size(self._sources[-1])
            self._length += layout.feeds
        if ignored:
            logger.info("Ignoring %s in the calibration data: the model has no such input.", listing(ignored))
        self._open: _MatchedSource | None = None  # the one source that may have files open
        self._lock = threading.Lock()
        self._fingerprints = np.zeros(len(self), np.uint64)  # 0 until the feed has been hashed

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Feed:
        source = self._source_of(index)
        with self._lock:
            if source is not self._open:
                self.close()
                self._open = source
            return {name: _read(source, self._inputs[name], index - source.first_feed) for name in source.columns}

    def fingerprint(self, index: int) -> int:
        """Return a 64-bit hash of one feed's content.

        Any choice among feeds breaks its ties by this hash and never by position. The order in which the user
        saved the samples therefore cannot change a plan.
        """
        if not self._fingerprints[index]:
            self._fingerprints[index] = _hash_of(self[index])
        return int(self._fingerprints[index])

    def samples_in(self, index: int) -> int:
        """Return how many samples a feed holds, not counting padding."""
        source = self._source_of(index)
        per_feed = source.layout.samples_per_feed
        remaining = source.layout.samples - (index - source.first_feed) * per_feed
        return min(per_feed, remaining)

    def feeds_of_each_source(self) -> list[int]:
        return [source.layout.feeds for source in self._sources]

    def batch_shapes(self) -> Iterator[dict[str, tuple[int, ...]]]:
        """Yield, for each source, the saved shapes of the arrays that look like real batches on a dynamic axis.

        Such a batch is split for calibration, but the deployed model must accept it whole.
        """
        max_rows = _MAX_BATCH_ROWS if len(self._sources) > 1 else _MAX_BATCH_ROWS_OF_ONLY_SOURCE
        for source in self._sources:
            shapes = {}
            for name, split in source.layout.splits.items():
                is_dynamic = split.mode is Mode.ROWS and not split.needs_full_batches
                if is_dynamic and not split.lacks_batch_axis and split.count <= max_rows:
                    shapes[name] = split.shape
            yield shapes

    def label(self, index: int) -> str:
        """Return where a feed comes from, for a message, as in "calib.npz, samples 4 to 7"."""
        source = self._source_of(index)
        if source.layout.feeds == 1:
            return source.label
        first = (index - source.first_feed) * source.layout.samples_per_feed
        count = self.samples_in(index)
        if count == 1:
            return f"{source.label}, sample {first}"
        return f"{source.label}, samples {first} to {first + count - 1}"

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
        """Raise if there is no source, or if every array has a dynamic batch axis of size 0."""
        if not self._sources:
            raise no_samples_error(label)
        splits = [split for source in self._sources for split in source.layout.splits.values()]
        has_whole_feeds = any(not source.layout.splits for source in self._sources)
        if not has_whole_feeds and all(split.batch is None and split.count == 0 for split in splits):
            raise CalibrationDataError(f"{label}: {listing(self._inputs)} holds no samples. Save at least one.")

    def close(self) -> None:
        """Close any open files. The next read opens them again."""
        if self._open is None:
            return
        for column in self._open.columns.values():
            if isinstance(column, Column):
                column.close()
        self._open = None

    def _source_of(self, index: int) -> _MatchedSource:
        if not 0 <= index < self._length:
            raise IndexError(index)
        return self._sources[bisect.bisect_right(self._sources, index, key=lambda source: source.first_feed) - 1]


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


def _read(source: _MatchedSource, spec: Input, feed: int) -> Array | list[Array]:
    """Return one input's value in the model's element type. ``feed`` counts from the start of the source."""
    column = source.columns[spec.name]
    split = source.layout.splits.get(spec.name) or Split(spec, ())  # an array without a split is read whole
    try:
        if isinstance(column, list):
            return [coerce(tensor.read(), spec.dtype) for tensor in column]
        values = _read_rows(column, split, feed)
        missing = (split.batch or 1) - values.shape[split.axis] if split.mode is Mode.ROWS else 0
        # If one input has a static batch size, all inputs are padded to it, with their first rows.
        if missing and any(other.needs_full_batches for other in source.layout.splits.values()):
            first_rows = values if feed == 0 else column.read(slice(0, missing), split.axis)
            padding = first_rows.take(range(missing), split.axis, mode="wrap")
            values = np.concatenate([values, padding], split.axis)
        return coerce(values, spec.dtype)
    except BadValuesError as error:
        sample = _first_bad_sample(error.where, split, feed)
        where = "" if sample is None else f", sample {sample},"
        raise CalibrationDataError(f"{source.label}: '{spec.name}'{where} {error}") from None
    except AutocastError:
        raise
    except READ_ERRORS as error:
        message = f"{source.label}: '{spec.name}' is truncated or damaged ({brief(error)}). Save or copy it again."
        raise CalibrationDataError(message) from error


def _read_rows(column: Column, split: Split, feed: int) -> Array:
    """Return the part of the column that belongs to one feed. The last feed may get less than a full batch."""
    if split.mode is Mode.STACKED:
        entry = min(feed, split.count - 1)  # a stack of one entry goes into every feed
        return column.read(slice(entry, entry + 1))[0, ...]
    if split.lacks_batch_axis:
        return np.expand_dims(column.read(), split.axis)
    if split.mode is Mode.WHOLE:
        return column.read()
    batch = split.batch or 1
    start = feed * batch
    stop = min(start + batch, split.count)
    return column.read(slice(start, stop), split.axis)


def _first_bad_sample(is_bad: Array | None, split: Split, feed: int) -> int | None:
    """Return the number of the sample with the first value that ``is_bad`` marks, if there is a sample to name."""
    is_only_sample = split.mode is Mode.WHOLE and split.count == 1
    if is_bad is None or is_only_sample:
        return None
    if split.mode is Mode.STACKED:
        return feed
    first_row = feed * (split.batch or 1) if split.mode is Mode.ROWS else 0
    position = np.unravel_index(np.argmax(is_bad), is_bad.shape)
    row = first_row + int(position[split.axis])
    return row % split.count  # padding repeats the first rows


def _unused_names(source: Source, columns: _Columns) -> list[str]:
    """Return the names in the source that matched no input."""
    return [key for key in source.columns if isinstance(key, str) and key not in columns]


def _match_inputs(source: Source, inputs: Sequence[Input]) -> _Columns:
    """Return the source's columns under the names of the model's inputs, in the model's order.

    Unnamed arrays go to the required inputs that no name has matched, in order.
    """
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
    source: Source, columns: _Columns, required: list[str], missing: list[str]
) -> CalibrationDataError:
    given = listing(map(str, source.columns), _MAX_NAMES_LISTED) or "no arrays"
    taken = listing(required, _MAX_NAMES_LISTED)
    hint = suggestion(missing[0], _unused_names(source, columns)).replace("Did you mean", "Is it misspelt as")
    return CalibrationDataError(
        f"{source.label}: the input {listing(missing)} is missing. The data has {given}, and the model takes "
        f"{taken}.{hint} Save each array under its input's name. If it is a state, name its output with --state."
    )


def _check_feed_size(source: _MatchedSource) -> None:
    for name, column in source.columns.items():
        if isinstance(column, list):
            continue
        split = source.layout.splits.get(name)
        size = column.header.bytes // (split.feeds if split else 1)
        if size > MAX_FEED_BYTES:
            raise CalibrationDataError(
                f"{source.label}: one feed of '{name}', whose shape is {show(column.shape)}, takes {size / 2**30:.1f} "
                f"GiB, above the limit of {MAX_FEED_BYTES >> 30} GiB. Save smaller samples."
            )
