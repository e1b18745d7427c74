"""Holds what calibration measured: the range of each tensor, the shapes that occurred, and the feeds behind them.

The rules choose each node's precision from these statistics alone. So ``autocast calibrate`` can save them on one
machine, and a conversion on another can use them without the data.

Statistics merge exactly. Every field is a minimum, a maximum, a sum or a union, and ties are broken by content, never
by order. So shards of the data, calibrated apart and merged in any order, give the result of a single run.

Three fingerprints tie a saved file to what was measured: one of the graph with its weights, one of the nodes'
attributes, and one of the feeds. ``docs/formats.md`` describes the file.
"""

from __future__ import annotations

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import astuple
from onnx import AttributeProto

from autocast import stored
from autocast.arrays import Shape
from autocast.data.feeds import Feeds
from autocast.errors import UsageError
from autocast.files import AnyPath
from autocast.graph import protos
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.ranges import FeedId, Range, Response
from autocast.graph.weights import as_bytes, is_on_disk
from autocast.log import warn
from autocast.parsing import parse_shard

VERSION = 2
_DIGITS = 16  # of a fingerprint, which is hexadecimal

_K = TypeVar("_K")
_T = TypeVar("_T")
_ShapeCounts = Mapping[str, Mapping[Shape, int]]  # by input, how many feeds had each shape

# Fingerprints


def model_fingerprint(graph: Graph) -> str:
    """Identify the graph and the values of its weights, however they are stored."""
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
    """Identify what ``model_fingerprint`` leaves out: the opsets, and the nodes' attributes."""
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


def _as_text(total: int) -> str:
    return f"{total % 16**_DIGITS:0{_DIGITS}x}"


# The statistics


def scores_name(attention: Node) -> str:
    """Return the key in ``Statistics.ranges`` of the scores inside a fused attention node."""
    return f"scores in {attention.name}"


class TypicalFeed(NamedTuple):
    """The shapes of one real feed, which represents all feeds of about its size.

    The inputs' shapes constrain each other, as a mask must be as long as its tokens, so they are kept together.
    """

    feeds: int  # how many it represents
    dimensions: Mapping[str, Shape]  # each input's shape, or a shape tensor's values

    def merged(self, other: TypicalFeed) -> TypicalFeed:
        first = min(self.dimensions, other.dimensions, key=lambda dimensions: sorted(dimensions.items()))
        return TypicalFeed(self.feeds + other.feeds, first)


@dataclass(frozen=True)
class InputStatistics:
    """What the model's inputs looked like. TensorRT's optimization profile is derived from this."""

    shapes: _ShapeCounts = field(default_factory=dict)  # how often each input had each shape
    shape_values: _ShapeCounts = field(default_factory=dict)  # the same for the values of inputs that set sizes
    flags: Mapping[str, tuple[bool, ...]] = field(default_factory=dict)  # the values of each input that is one bool
    batches: Mapping[str, Shape] = field(default_factory=dict)  # the largest sizes before batches were split
    typical: Mapping[int, TypicalFeed] = field(default_factory=dict)  # by class of size

    def usual_feed(self) -> Mapping[str, Shape]:
        """Return the dimensions of a feed of median size."""
        remaining = sum(example.feeds for example in self.typical.values()) / 2
        for _, example in sorted(self.typical.items()):
            remaining -= example.feeds
            if remaining <= 0:
                return example.dimensions
        return {}

    def merged(self, other: InputStatistics) -> InputStatistics:
        return InputStatistics(
            _merge_tables(self.shapes, other.shapes, _add_counts),
            _merge_tables(self.shape_values, other.shape_values, _add_counts),
            _merge_tables(self.flags, other.flags, lambda first, second: tuple(sorted({*first, *second}))),
            _merge_tables(self.batches, other.batches, lambda first, second: tuple(map(max, first, second))),
            _merge_tables(self.typical, other.typical, TypicalFeed.merged),
        )


def _merge_tables(first: Mapping[_K, _T], second: Mapping[_K, _T], join: Callable[[_T, _T], _T]) -> dict[_K, _T]:
    in_both = {key: join(first[key], second[key]) for key in first if key in second}
    return {**first, **second, **in_both}


def _add_counts(first: Mapping[Shape, int], second: Mapping[Shape, int]) -> Mapping[Shape, int]:
    return dict(Counter(first) + Counter(second))


def larger(first: Shape, second: Shape) -> Shape:
    """Return the shape with more elements."""
    return max(first, second, key=lambda shape: (math.prod(shape), shape))


class FeedSize(Struct, frozen=True, order=True):
    """How large one feed's activations are. Calibration derives its extra feeds from the largest one."""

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
    data: str | None = None  # a fingerprint of the feeds; version 1 has none
    shards: tuple[tuple[int, int], ...] = ()  # I and N of the shards that do not yet add up to a whole run
    derived_from: FeedSize = NO_FEED  # the feed on which the ranges' responses were measured
    origin: str = field(default="the statistics", compare=False)  # what error messages call them

    def merge(self, *others: Statistics | Iterable[Statistics]) -> Statistics:
        """Return the statistics of these feeds and those of ``others``. Also works as ``Statistics.merge([a, b])``."""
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
        """Return the statistics as they are saved."""
        return stored.to_document("statistics", VERSION, _to_stored(self))

    def save(self, path: AnyPath) -> None:
        """Write the statistics as JSON to ``path``."""
        stored.write_json(path, self.to_dict())

    @staticmethod
    def load(path: AnyPath) -> Statistics:
        """Read the statistics at ``path``, which this release or an earlier one wrote."""
        content = stored.load(path, "statistics", VERSION, _StoredStatistics)
        with stored.naming(path):
            return _from_stored(content, str(path))

    def is_of(self, model: str, attributes: str | None) -> bool:
        """Return whether these are the statistics of the model with these fingerprints."""
        return self.model == model and (None in (self.attributes, attributes) or self.attributes == attributes)


def incomplete_shards(shards: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Return the shards that remain when each complete set, from 0/N to (N-1)/N, is taken away."""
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
        ranges=_merge_tables(larger_part.ranges, without_responses, Range.union),
        shapes=_merge_tables(first.shapes, second.shapes, larger),
        inputs=first.inputs.merged(second.inputs),
        attributes=first.attributes or second.attributes,
        data=_as_text(int(first.data, 16) + int(second.data, 16)) if first.data and second.data else None,
        shards=incomplete_shards(first.shards + second.shards),
        derived_from=larger_part.derived_from,
        origin=first.origin,
    )


# The file. A key with a default is missing from older files.

_Fingerprint = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}$")]


class _StoredResponse(Struct):
    to_larger: float
    to_smaller: float
    to_alike: float


class _StoredRange(Struct):
    min: float
    max: float
    mean: Annotated[float, Meta(ge=0)]
    nan: bool
    loudest_feed: int
    quietest_feed: int
    fingerprints: tuple[int, int] = (0, 0)  # of those two feeds
    response: _StoredResponse | UnsetType = UNSET


class _StoredFeed(Struct):
    size_class: int
    feeds: int
    dimensions: dict[str, Shape]


class _StoredStatistics(Struct, kw_only=True):
    model: str
    attributes: _Fingerprint | None = None
    data: _Fingerprint | None = None
    feeds: int
    samples: int
    random: bool
    shards: list[str]
    derived_from: FeedSize | None = None
    ranges: dict[str, _StoredRange]
    shapes: dict[str, Shape]
    input_shapes: dict[str, list[tuple[Shape, int]]]
    shape_values: dict[str, list[tuple[Shape, int]]]
    flags: dict[str, tuple[bool, ...]] = {}
    batch_shapes: dict[str, Shape] = {}
    typical_feeds: list[_StoredFeed] = []


def _to_stored(statistics: Statistics) -> _StoredStatistics:
    """Sort every table, so that equal statistics give equal bytes."""
    ranges = {}
    for name, seen in sorted(statistics.ranges.items()):
        fingerprints, numbers = zip(seen.peak_feed, seen.smallest_feed, strict=True)
        response = _StoredResponse(*seen.response) if seen.response else UNSET
        ranges[name] = _StoredRange(seen.min, seen.max, seen.mean, seen.nan, *numbers, fingerprints, response)
    inputs = statistics.inputs
    typical = sorted(inputs.typical.items())
    return _StoredStatistics(
        model=statistics.model,
        attributes=statistics.attributes,
        data=statistics.data,
        feeds=statistics.feeds,
        samples=statistics.samples,
        random=statistics.random,
        shards=[f"{first}/{step}" for first, step in statistics.shards],
        derived_from=statistics.derived_from,
        ranges=ranges,
        shapes=dict(sorted(statistics.shapes.items())),
        input_shapes={name: sorted(counts.items()) for name, counts in sorted(inputs.shapes.items())},
        shape_values={name: sorted(counts.items()) for name, counts in sorted(inputs.shape_values.items())},
        flags=dict(sorted(inputs.flags.items())),
        batch_shapes=dict(sorted(inputs.batches.items())),
        typical_feeds=[_StoredFeed(size, feed.feeds, dict(feed.dimensions)) for size, feed in typical],
    )


def _from_stored(content: _StoredStatistics, origin: str) -> Statistics:
    ranges = {}
    for name, seen in content.ranges.items():
        if not seen.min <= seen.max:
            raise UsageError(f"'ranges.{name}' must have a min that is at most its max, not {seen.min} and {seen.max}.")
        peak_feed, smallest_feed = map(FeedId, seen.fingerprints, (seen.loudest_feed, seen.quietest_feed))
        response = None if seen.response is UNSET else Response(*astuple(seen.response))
        ranges[name] = Range(seen.min, seen.max, seen.mean, seen.nan, peak_feed, smallest_feed, response=response)
    has_responses = any(seen.response for seen in ranges.values())
    inputs = InputStatistics(
        shapes={name: dict(counts) for name, counts in content.input_shapes.items()},
        shape_values={name: dict(counts) for name, counts in content.shape_values.items()},
        flags=content.flags,
        batches=content.batch_shapes,
        typical={feed.size_class: TypicalFeed(feed.feeds, feed.dimensions) for feed in content.typical_feeds},
    )
    return Statistics(
        model=content.model,
        feeds=content.feeds,
        samples=content.samples,
        random=content.random,
        ranges=ranges,
        shapes=content.shapes,
        inputs=inputs,
        attributes=content.attributes,
        data=content.data,
        shards=tuple(parse_shard(text, "'shards'") for text in content.shards),
        derived_from=content.derived_from or (_UNKNOWN_FEED if has_responses else NO_FEED),
        origin=origin,
    )
