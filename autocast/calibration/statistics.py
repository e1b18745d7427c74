"""What calibration saw. Statistics merge exactly, so shards give the result of a single run."""

from __future__ import annotations

import hashlib
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, TypeVar

from onnx import AttributeProto

from autocast import stored
from autocast.arrays import Shape
from autocast.data.feeds import Feeds
from autocast.errors import UsageError
from autocast.files import AnyPath
from autocast.graph import protos
from autocast.graph.graph import Graph
from autocast.graph.ranges import FeedId, Range, Response
from autocast.graph.weights import as_bytes, is_on_disk
from autocast.log import warn
from autocast.parsing import parse_shard

# Fingerprints that tie stored statistics to what they were measured on.

_DIGITS = 16
_DATA_MODULUS = 16**_DIGITS


def model_fingerprint(graph: Graph) -> str:
    """Identifies the graph with its weights, however they are stored."""
    digest = hashlib.sha256(graph.fingerprint.encode())
    for _, tensor in sorted((graph.constants | graph.defaults).items()):
        if is_on_disk(tensor):
            for raw in graph.weights.raw(tensor):
                digest.update(raw)
        else:
            for values in graph.weights.chunks(tensor):
                digest.update(as_bytes(values))
    return digest.hexdigest()[:_DIGITS]


def attributes_fingerprint(graph: Graph) -> str:
    """Identifies what ``model_fingerprint`` leaves out: the opsets, and the nodes' attributes."""
    digest = hashlib.sha256(repr(sorted(graph.opsets.items())).encode())
    for node in protos.all_nodes(graph.proto):
        if node.op_type == "Constant":
            continue
        for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
            if attribute.type not in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                digest.update(node.name.encode() + attribute.SerializeToString())
    return digest.hexdigest()[:_DIGITS]


def data_fingerprint(feeds: Feeds, indices: Iterable[int]) -> str:
    """Identify a set of feeds by the sum of their hashes, which ignores their order and adds up over shards."""
    return _as_text(sum(map(feeds.fingerprint, indices)))


def add_data_fingerprints(first: str, second: str) -> str:
    return _as_text(int(first, 16) + int(second, 16))


def _as_text(total: int) -> str:
    return f"{total % _DATA_MODULUS:0{_DIGITS}x}"


# The part of the statistics that is about the model's inputs: their shapes, and the values of flags.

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


# What calibration saw. Statistics merge exactly, so shards give the result of a single run.

VERSION = 2


def larger(first: Shape, second: Shape) -> Shape:
    return max(first, second, key=lambda shape: (math.prod(shape), shape))


class FeedSize(NamedTuple):
    """How large one feed's activations are. The largest feed is the one that other feeds are derived from."""

    mean_log_peak: float  # the mean over all probed tensors of log2 of their peaks
    fingerprint: int = 0


NO_FEED = FeedSize(-math.inf)
_UNKNOWN_FEED = FeedSize(-sys.float_info.max)  # older files hold responses, but do not say from which feed


@dataclass(frozen=True)
class Statistics:
    """Ranges of a model's tensors. Only ``save``, ``load``, ``merge`` and ``to_dict`` are public."""

    model: str  # a fingerprint of the graph and its weights
    feeds: int
    samples: int
    random: bool
    ranges: Mapping[str, Range]  # a tensor that was never seen with values has none
    shapes: Mapping[str, Shape]  # the largest seen, for tensors whose shape is not static
    inputs: InputStatistics
    attributes: str | None = None  # a fingerprint of the nodes' attributes; format version 1 has none
    data: str | None = None  # and one of the feeds
    shards: tuple[tuple[int, int], ...] = ()  # I and N of the shards that do not yet add up to a whole run
    derived_from: FeedSize = NO_FEED  # the feed on which the ranges' responses were measured
    origin: str = field(default="the statistics", compare=False)

    def merge(self, *others: Statistics | Iterable[Statistics]) -> Statistics:
        """The statistics of these feeds and of those of ``others``. Also works as ``Statistics.merge([a, b])``."""
        parts: list[Statistics] = []
        for given in (self, *others):
            parts += given if isinstance(given, Iterable) else [given]
        if not parts or not all(isinstance(part, Statistics) for part in parts):
            raise UsageError("Statistics.merge takes one or more Statistics. Open files with Statistics.load.")
        merged = reduce(_merge_two, parts)
        if merged.random and not all(part.random for part in parts):
            warn("Some of the merged statistics come from random inputs.")
        return merged

    def to_dict(self) -> dict[str, Any]:
        """The statistics as they are saved."""
        document: dict[str, Any] = stored.strict(
            {
                **stored.header("statistics", VERSION),
                "model": self.model,
                "attributes": self.attributes,
                "data": self.data,
                "feeds": self.feeds,
                "samples": self.samples,
                "random": self.random,
                "shards": [f"{first}/{step}" for first, step in self.shards],
                "derived_from": self.derived_from._asdict(),
                "ranges": {name: _stored_range(seen) for name, seen in sorted(self.ranges.items())},
                "shapes": dict(sorted(self.shapes.items())),
                **self.inputs.to_dict(),
            }
        )
        return document

    def save(self, path: AnyPath) -> None:
        """Write the statistics as JSON to ``path``."""
        stored.write_json(path, self.to_dict())

    @staticmethod
    def load(path: AnyPath) -> Statistics:
        """Read the statistics at ``path``, which this release or an earlier one wrote."""
        root = stored.read_json(path, "statistics", VERSION)
        statistics = Statistics(
            model=root["model"].of(str),
            feeds=root["feeds"].of(int),
            samples=root["samples"].of(int),
            random=root["random"].of(bool),
            ranges={name: _read_range(entry) for name, entry in root["ranges"].items()},
            shapes=read_shapes(root["shapes"]),
            inputs=InputStatistics.from_stored(root),
            shards=tuple(map(_read_shard, root["shards"].elements())),
            derived_from=_read_derived_from(root),
            origin=str(path),
        )
        if root["version"].value == 1:
            return statistics
        return replace(
            statistics, attributes=_read_fingerprint(root["attributes"]), data=_read_fingerprint(root["data"])
        )

    def is_of(self, model: str, attributes: str | None) -> bool:
        """Whether these are the statistics of the model with these fingerprints."""
        return self.model == model and (None in (self.attributes, attributes) or self.attributes == attributes)


def _read_fingerprint(entry: stored.Entry) -> str | None:
    if entry.value is not None and not re.fullmatch("[0-9a-f]{16}", entry.of(str)):
        entry.refuse("must be 16 hexadecimal digits, or null.")
    return None if entry.value is None else entry.of(str)


def _stored_range(seen: Range) -> dict[str, Any]:
    return {
        "min": seen.min,
        "max": seen.max,
        "mean": seen.mean,
        "nan": seen.nan,
        "loudest_feed": seen.peak_feed.number,
        "quietest_feed": seen.smallest_feed.number,
        "fingerprints": [seen.peak_feed.fingerprint, seen.smallest_feed.fingerprint],
        **({"response": seen.response._asdict()} if seen.response else {}),
    }


def _read_derived_from(root: stored.Entry) -> FeedSize:
    if "derived_from" in root.value:
        entry = root["derived_from"]
        return FeedSize(entry["mean_log_peak"].number(), entry["fingerprint"].of(int))
    has_responses = any("response" in entry.of(dict) for _, entry in root["ranges"].items())
    return _UNKNOWN_FEED if has_responses else NO_FEED


def _read_range(entry: stored.Entry) -> Range:
    fingerprints = entry["fingerprints"].integers() if "fingerprints" in entry.of(dict) else (0, 0)
    if len(fingerprints) != 2:
        entry["fingerprints"].refuse("must hold two numbers.")
    seen = Range(
        min=entry["min"].number(),
        max=entry["max"].number(),
        mean=entry["mean"].number(),
        nan=entry["nan"].of(bool),
        peak_feed=FeedId(fingerprints[0], entry["loudest_feed"].of(int)),
        smallest_feed=FeedId(fingerprints[1], entry["quietest_feed"].of(int)),
    )
    if "response" in entry.of(dict):
        seen = replace(seen, response=Response(*(entry["response"][name].number() for name in Response._fields)))
    if not (seen.min <= seen.max and seen.mean >= 0):
        entry.refuse("must have a min that is at most its max, and a mean of 0 or more.")
    return seen


def _read_shard(entry: stored.Entry) -> tuple[int, int]:
    text = entry.of(str)
    try:
        return parse_shard(text)
    except UsageError:
        entry.refuse("must be of the form I/N.")


def incomplete_shards(shards: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """The shards that remain when each complete set is taken away."""
    counts = Counter(shards)
    distinct_by_step = Counter(step for _, step in counts)
    for step, distinct in distinct_by_step.items():
        if distinct == step:
            whole_set = [(first, step) for first in range(step)]
            repeats = min(counts[shard] for shard in whole_set)
            counts -= Counter(dict.fromkeys(whole_set, repeats))
    return tuple(sorted(counts.elements()))


def _merge_two(first: Statistics, second: Statistics) -> Statistics:
    if not first.is_of(second.model, second.attributes):
        raise UsageError(f"{first.origin} and {second.origin} are of different models, so they cannot be merged.")
    # A single run would have derived its feeds from the larger of the two, so only those responses are kept.
    smaller_part, larger_part = sorted((first, second), key=lambda part: part.derived_from)
    without_responses = {name: replace(seen, response=None) for name, seen in smaller_part.ranges.items()}
    return Statistics(
        model=first.model,
        feeds=first.feeds + second.feeds,
        samples=first.samples + second.samples,
        random=first.random or second.random,
        ranges=merge_tables(larger_part.ranges, without_responses, Range.union),
        shapes=merge_tables(first.shapes, second.shapes, larger),
        inputs=first.inputs.merged(second.inputs),
        attributes=first.attributes or second.attributes,
        data=add_data_fingerprints(first.data, second.data) if first.data and second.data else None,
        shards=incomplete_shards(first.shards + second.shards),
        derived_from=larger_part.derived_from,
        origin=first.origin,
    )
