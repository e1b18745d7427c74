"""Feeds: all of a user's samples, as batches that the model takes, read on demand."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autocast.base.errors import AutocastError, CalibrationDataError, brief, listing, suggestion
from autocast.base.log import logger, progress
from autocast.data.columns import READ_ERRORS, Column, Source
from autocast.data.formats import Context
from autocast.data.inputs import Feed, Input, Misfit, coerce, inputs_of, show
from autocast.data.layout import Layout, Mode, Reading, Splitter
from autocast.data.objects import named_paths, read_sources
from autocast.ir.graph import Graph
from autocast.ir.weights import Array

MAX_FEED_BYTES = 2 << 30

Columns = dict[str, Column | list[Column]]


@dataclass(frozen=True)
class _Part:
    label: str
    columns: Columns
    layout: Layout


class Feeds:
    """Feeds are numbered from 0, across all sources."""

    def __init__(self, graph: Graph, sources: Iterable[Source], *, random: bool = False) -> None:
        self.random = random
        self._inputs = {spec.name: spec for spec in inputs_of(graph)}
        splitter = Splitter(list(self._inputs.values()), [graph.shape(name) for name in graph.outputs])
        self._parts: list[_Part] = []
        extra: dict[str, None] = {}
        for source in sources:
            columns = _match(source, list(self._inputs.values()))
            extra |= dict.fromkeys(key for key in source.columns if isinstance(key, str) and key not in columns)
            shapes = {name: column.shape for name, column in columns.items() if isinstance(column, Column)}
            self._parts.append(_Part(source.label, columns, splitter.split(shapes, source.label)))
            _check_size(self._parts[-1])
        if extra:
            logger.info("Ignoring %s in the calibration data: the model has no such input.", listing(extra))
        self._starts = [0, *itertools.accumulate(part.layout.feeds for part in self._parts)]
        self._open: _Part | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Feed:
        part, local = self._locate(index)
        if part is not self._open:
            self.close()
            self._open = part
        return {name: self._read(part, name, local) for name in part.columns}

    def samples_in(self, index: int) -> int:
        part, local = self._locate(index)
        each = part.layout.samples_per_feed
        return min(each, part.layout.samples - local * each)

    def label(self, index: int) -> str:
        """Where a feed comes from, in the user's terms."""
        part, local = self._locate(index)
        if part.layout.feeds == 1:
            return part.label
        first, count = local * part.layout.samples_per_feed, self.samples_in(index)
        return (
            f"{part.label}, sample {first}" if count == 1 else f"{part.label}, samples {first} to {first + count - 1}"
        )

    def check(self, indices: Sequence[int], visit: Callable[[Feed], object] = len) -> None:
        """Read every feed once, so that a bad sample is refused before anything slow starts."""
        with progress("Checking the data", len(indices), "feed") as step:
            for index in indices:
                visit(self[index])
                step()
        self.close()

    def refuse_if_empty(self, label: str) -> None:
        if not self._parts:
            raise CalibrationDataError(f"{label} holds no samples. Give at least one; a reader may be used up.")
        readings = [reading for part in self._parts for reading in part.layout.readings.values()]
        if readings and all(reading.batch is None and reading.count == 0 for reading in readings):
            raise CalibrationDataError(f"{label}: {listing(self._inputs)} holds no samples. Save at least one.")

    def close(self) -> None:
        for column in self._open.columns.values() if self._open else ():
            if isinstance(column, Column):
                column.close()
        self._open = None

    def _locate(self, index: int) -> tuple[_Part, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]

    def _read(self, part: _Part, name: str, local: int) -> Array | list[Array]:
        column, spec = part.columns[name], self._inputs[name]
        reading = part.layout.readings.get(name, Reading(Mode.WHOLE))
        try:
            if isinstance(column, list):
                return [coerce(item.read(), spec.dtype) for item in column]
            is_free = reading.mode is Mode.ROWS and not isinstance((spec.shape or ())[reading.axis], int)
            return coerce(_rows(column, reading, local, fill=not is_free or _is_filled(part, self._inputs)), spec.dtype)
        except Misfit as misfit:
            raise CalibrationDataError(f"{part.label}: '{name}'{_place(misfit, reading, local)} {misfit}") from None
        except AutocastError:
            raise
        except READ_ERRORS as error:
            message = f"{part.label}: '{name}' is truncated or damaged ({brief(error)}). Save or copy it again."
            raise CalibrationDataError(message) from error


def _is_filled(part: _Part, inputs: dict[str, Input]) -> bool:
    """Whether some input has a fixed batch, to which the last feed of every input is filled up."""
    return any(
        reading.mode is Mode.ROWS and isinstance((inputs[name].shape or ())[reading.axis], int)
        for name, reading in part.layout.readings.items()
    )


def _rows(column: Column, reading: Reading, local: int, *, fill: bool) -> Array:
    if reading.mode is Mode.STACKED:
        entry = min(local, reading.count - 1)
        return column.read(slice(entry, entry + 1))[0, ...]
    axis, batch = reading.axis, reading.batch or 1
    if reading.bare:
        values = np.expand_dims(column.read(), axis)
    elif reading.mode is Mode.WHOLE:
        values = column.read()
    else:
        values = column.read(slice(local * batch, min((local + 1) * batch, reading.count)), axis)
    if reading.mode is Mode.WHOLE or not fill or not (missing := batch - values.shape[axis]):
        return values
    earlier = column.read(slice(0, missing), axis) if local else values
    return np.concatenate([values, earlier.take(range(missing), axis, mode="wrap")], axis)


def _place(misfit: Misfit, reading: Reading, local: int) -> str:
    if misfit.where is None or (reading.mode is Mode.WHOLE and reading.count == 1):
        return ""
    if reading.mode is Mode.STACKED:
        return f", sample {local},"
    first = local * (reading.batch or 1) if reading.mode is Mode.ROWS else 0
    row = np.unravel_index(np.argmax(misfit.where), misfit.where.shape)[reading.axis]
    return f", sample {(first + row) % reading.count},"


def _match(source: Source, inputs: Sequence[Input]) -> Columns:
    """The source's arrays under the names of the model's inputs."""
    columns = {spec.name: source.columns[spec.name] for spec in inputs if spec.name in source.columns}
    required = [spec.name for spec in inputs if spec.required]
    missing = [name for name in required if name not in columns]
    unnamed = sorted(key for key in source.columns if isinstance(key, int))
    if missing and unnamed:
        wanted = [required[key] for key in unnamed if key < len(required)] if columns else missing
        if len(unnamed) != len(missing) or wanted != missing:
            raise CalibrationDataError(
                f"{source.label}: it holds {len(unnamed)} unnamed array(s), but the model takes "
                f"{listing(required, 20)}. Name them, as in np.savez(file, name=array)."
            )
        columns |= {name: source.columns[key] for name, key in zip(missing, unnamed, strict=True)}
    elif missing:
        spare = [key for key in source.columns if isinstance(key, str) and key not in columns]
        near = suggestion(missing[0], spare).replace("Did you mean", "Is it misspelt as")
        raise CalibrationDataError(
            f"{source.label}: the input {listing(missing)} is missing. The data has "
            f"{listing(map(str, source.columns), 20) or 'no arrays'}, and the model takes {listing(required, 20)}."
            f"{near} Save each array under its input's name."
        )
    for spec in inputs:
        if spec.is_sequence and isinstance(columns.get(spec.name), Column):
            raise CalibrationDataError(
                f"{source.label}: '{spec.name}' is a sequence. Give a list of arrays in Python, or ONNX test data."
            )
    return {spec.name: columns[spec.name] for spec in inputs if spec.name in columns}


def _check_size(part: _Part) -> None:
    for name, reading in part.layout.readings.items():
        column = part.columns[name]
        assert isinstance(column, Column)
        if (size := column.header.bytes // max(reading.feeds, 1)) > MAX_FEED_BYTES:
            raise CalibrationDataError(
                f"{part.label}: one feed of '{name}', whose shape is {show(column.shape)}, takes {size / 2**30:.1f} "
                f"GiB, above the limit of {MAX_FEED_BYTES >> 30} GiB. Save smaller samples."
            )


def read_feeds(graph: Graph, data: Any) -> Feeds:
    """Feeds from anything that a user may give as calibration data."""
    feeds = Feeds(graph, read_sources(data, Context(inputs_of(graph))))
    feeds.refuse_if_empty(", ".join(named_paths(data)[:3]) or "calibration_data")
    return feeds
