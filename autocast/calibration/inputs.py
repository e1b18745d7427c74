"""The part of the statistics that is about the model's inputs: their shapes, and the values of flags."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from autocast.base import stored
from autocast.base.arrays import Shape

Tallies = Mapping[str, Mapping[Shape, int]]
K = TypeVar("K")
T = TypeVar("T")


class TypicalFeed(NamedTuple):
    """One real feed, which stands for all of about its size. Inputs constrain each other, so it is kept whole."""

    feeds: int
    dimensions: Mapping[str, Shape]  # each input's shape, or a shape tensor's values

    def merged(self, other: TypicalFeed) -> TypicalFeed:
        first = min(self.dimensions, other.dimensions, key=lambda dimensions: sorted(dimensions.items()))
        return TypicalFeed(self.feeds + other.feeds, first)


@dataclass(frozen=True)
class InputStatistics:
    shapes: Tallies = field(default_factory=dict)  # how often each input had each shape
    shape_values: Tallies = field(default_factory=dict)  # the same for the values of inputs that set sizes
    flags: Mapping[str, tuple[bool, ...]] = field(default_factory=dict)  # the values of each input that is one bool
    batches: Mapping[str, Shape] = field(default_factory=dict)  # the largest sizes before batches were split
    typical: Mapping[int, TypicalFeed] = field(default_factory=dict)  # by class of size

    def usual_feed(self) -> Mapping[str, Shape]:
        """The dimensions of a feed of median size."""
        remaining = sum(example.feeds for example in self.typical.values()) / 2
        for _, example in sorted(self.typical.items()):
            remaining -= example.feeds
            if remaining <= 0:
                return example.dimensions
        return {}

    def merged(self, other: InputStatistics) -> InputStatistics:
        return InputStatistics(
            merge_tables(self.shapes, other.shapes, _add_counts),
            merge_tables(self.shape_values, other.shape_values, _add_counts),
            merge_tables(self.flags, other.flags, lambda first, second: tuple(sorted({*first, *second}))),
            merge_tables(self.batches, other.batches, lambda first, second: tuple(map(max, first, second))),
            merge_tables(self.typical, other.typical, TypicalFeed.merged),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "input_shapes": {name: sorted(counts.items()) for name, counts in sorted(self.shapes.items())},
            "shape_values": {name: sorted(counts.items()) for name, counts in sorted(self.shape_values.items())},
            "flags": dict(sorted(self.flags.items())),
            "batch_shapes": dict(sorted(self.batches.items())),
            "typical_feeds": [
                {"size_class": size_class, "feeds": example.feeds, "dimensions": example.dimensions}
                for size_class, example in sorted(self.typical.items())
            ],
        }

    @staticmethod
    def from_stored(root: stored.Entry) -> InputStatistics:
        shapes = _read_tallies(root["input_shapes"])
        shape_values = _read_tallies(root["shape_values"])
        if root["version"].value == 1:
            return InputStatistics(shapes, shape_values)
        flags = {name: tuple(value.of(bool) for value in entry.elements()) for name, entry in root["flags"].items()}
        typical = {}
        for entry in root["typical_feeds"].elements():
            typical[entry["size_class"].of(int)] = TypicalFeed(entry["feeds"].of(int), read_shapes(entry["dimensions"]))
        return InputStatistics(shapes, shape_values, flags, read_shapes(root["batch_shapes"]), typical)


def merge_tables(first: Mapping[K, T], second: Mapping[K, T], join: Callable[[T, T], T]) -> dict[K, T]:
    in_both = {key: join(first[key], second[key]) for key in first if key in second}
    return {**first, **second, **in_both}


def read_shapes(table: stored.Entry) -> dict[str, Shape]:
    return {name: entry.integers() for name, entry in table.items()}


def _add_counts(first: Mapping[Shape, int], second: Mapping[Shape, int]) -> Mapping[Shape, int]:
    return dict(Counter(first) + Counter(second))


def _read_tallies(table: stored.Entry) -> Tallies:
    tallies: dict[str, dict[Shape, int]] = {}
    for name, entries in table.items():
        tallies[name] = {}
        for entry in entries.elements():
            if len(entry.elements()) != 2:
                entry.refuse("must be a shape and a count.")
            shape, count = entry.elements()
            tallies[name][shape.integers()] = count.of(int)
    return tallies
