"""What calibration saw. Statistics merge exactly, so shards give the result of a single run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from autocast.base import stored
from autocast.base.errors import UsageError
from autocast.base.files import AnyPath
from autocast.base.log import warn
from autocast.base.syntax import parse_shard

VERSION = 1
Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Range:
    low: float
    high: float
    mean: float = 0.0  # the mean size in the quietest feed that was not all zeros; 0 if there was none
    nan: bool = False
    peak_feed: int = 0  # the numbers of the feeds that set the peak and the mean
    smallest_feed: int = 0
    infinite: bool = False  # whether a weight holds infinities, which its bounds leave out

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))

    def scaled(self, exponent: int) -> Range:
        factor = 2.0**exponent
        return replace(self, low=self.low * factor, high=self.high * factor, mean=self.mean * factor)

    def union(self, other: Range) -> Range:
        loud = min(self, other, key=lambda r: (-r.peak, r.peak_feed))
        quiet = min(self, other, key=lambda r: (r.mean or math.inf, r.smallest_feed))
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Range(low, high, quiet.mean, self.nan or other.nan, loud.peak_feed, quiet.smallest_feed)


def larger(first: Shape, second: Shape) -> Shape:
    return max(first, second, key=lambda shape: (math.prod(shape), shape))


@dataclass(frozen=True)
class Statistics:
    """Ranges of a model's tensors. Only ``save``, ``load``, ``merge`` and ``to_dict`` are public."""

    model: str  # a fingerprint of the graph and its weights
    feeds: int
    samples: int
    random: bool
    ranges: Mapping[str, Range]  # a tensor that was never seen with values has none
    shapes: Mapping[str, Shape]  # the largest seen, for tensors whose shape is not static
    inputs: Mapping[str, Mapping[Shape, int]]  # how often each input had each shape
    shape_values: Mapping[str, Mapping[Shape, int]]  # the same for the values of inputs that set sizes
    shards: tuple[tuple[int, int], ...] = ()  # I and N of the shards that do not yet add up to a whole run
    origin: str = field(default="the statistics", compare=False)

    def merge(self, *others: Statistics | Iterable[Statistics]) -> Statistics:
        """The statistics of all the feeds together. Also works as ``Statistics.merge([a, b])``."""
        parts = [p for part in (self, *others) for p in (part if isinstance(part, Iterable) else [part])]
        if not parts or not all(isinstance(part, Statistics) for part in parts):
            raise UsageError("Statistics.merge takes one or more Statistics. Open files with Statistics.load.")
        merged = reduce(_merge_two, parts)
        if any(part.random for part in parts) and not all(part.random for part in parts):
            warn("Some of the merged statistics come from random inputs.")
        return merged

    def to_dict(self) -> dict[str, Any]:
        def tallies(table: Mapping[str, Mapping[Shape, int]]) -> dict[str, Any]:
            return {name: sorted(table[name].items()) for name in sorted(table)}

        document: dict[str, Any] = stored.strict(
            {
                **stored.header("statistics", VERSION),
                "model": self.model,
                "feeds": self.feeds,
                "samples": self.samples,
                "random": self.random,
                "shards": [f"{first}/{step}" for first, step in self.shards],
                "ranges": {
                    name: {
                        "min": r.low,
                        "max": r.high,
                        "mean": r.mean,
                        "nan": r.nan,
                        "loudest_feed": r.peak_feed,
                        "quietest_feed": r.smallest_feed,
                    }
                    for name, r in sorted(self.ranges.items())
                },
                "shapes": dict(sorted(self.shapes.items())),
                "input_shapes": tallies(self.inputs),
                "shape_values": tallies(self.shape_values),
            }
        )
        return document

    def save(self, path: AnyPath) -> None:
        stored.write_json(path, self.to_dict())

    @staticmethod
    def load(path: AnyPath) -> Statistics:
        root = stored.read_json(path, "statistics", VERSION)
        return Statistics(
            root["model"].of(str),
            root["feeds"].of(int),
            root["samples"].of(int),
            root["random"].of(bool),
            {name: _read_range(entry) for name, entry in root["ranges"].items()},
            {name: entry.integers() for name, entry in root["shapes"].items()},
            _read_tallies(root["input_shapes"]),
            _read_tallies(root["shape_values"]),
            tuple(map(_read_shard, root["shards"].elements())),
            str(path),
        )


def _read_range(entry: stored.Entry) -> Range:
    low, high, mean = (entry[key].number() for key in ("min", "max", "mean"))
    if not (low <= high and mean >= 0):
        entry.refuse("must have a min that is at most its max, and a mean of 0 or more.")
    return Range(low, high, mean, entry["nan"].of(bool), entry["loudest_feed"].of(int), entry["quietest_feed"].of(int))


def _read_shard(entry: stored.Entry) -> tuple[int, int]:
    text = entry.of(str)
    try:
        return parse_shard(text)
    except UsageError:
        entry.refuse("must be of the form I/N.")


def left_over(shards: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """The shards that remain when each complete set is taken away."""
    counts = Counter(shards)
    for step, present in Counter(step for _, step in counts).items():
        if present == step:
            whole = [(first, step) for first in range(step)]
            counts -= Counter(dict.fromkeys(whole, min(counts[shard] for shard in whole)))
    return tuple(sorted(counts.elements()))


def _read_tallies(table: stored.Entry) -> dict[str, dict[Shape, int]]:
    def pair(entry: stored.Entry) -> tuple[Shape, int]:
        if len(parts := entry.elements()) != 2:
            entry.refuse("must be a shape and a count.")
        return parts[0].integers(), parts[1].of(int)

    return {name: dict(map(pair, entry.elements())) for name, entry in table.items()}


def _merge_two(first: Statistics, second: Statistics) -> Statistics:
    if first.model != second.model:
        raise UsageError(f"{first.origin} and {second.origin} are of different models, so they cannot be merged.")

    def combined(a: Mapping[str, Any], b: Mapping[str, Any], join: Any) -> dict[str, Any]:
        return {**a, **b, **{name: join(a[name], b[name]) for name in a if name in b}}

    def add(a: Mapping[Shape, int], b: Mapping[Shape, int]) -> dict[Shape, int]:
        return dict(Counter(a) + Counter(b))

    return Statistics(
        first.model,
        first.feeds + second.feeds,
        first.samples + second.samples,
        first.random or second.random,
        combined(first.ranges, second.ranges, Range.union),
        combined(first.shapes, second.shapes, larger),
        combined(first.inputs, second.inputs, add),
        combined(first.shape_values, second.shape_values, add),
        left_over(first.shards + second.shards),
        first.origin,
    )
