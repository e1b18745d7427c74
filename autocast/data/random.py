"""Seeded random feeds, for when there is no calibration data."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader

from autocast.analysis import flow
from autocast.base import syntax
from autocast.base.errors import UsageError, listing, suggestion
from autocast.base.files import Spool
from autocast.base.log import warn
from autocast.data.columns import Column, Source, spooled
from autocast.data.feeds import MAX_FEED_BYTES, Feeds
from autocast.data.inputs import Input, inputs_of, show
from autocast.data.layout import Splitter
from autocast.ir import operators
from autocast.ir.graph import Graph
from autocast.ir.protos import Dimension
from autocast.ir.weights import Array
from autocast.options import Options

FEEDS = 8
DEFAULT_LENGTH = 32
IMAGE_SIDE = 224
WAVEFORM_LENGTH = 16_000
_LARGEST_DRAW = 1 << 62

Shape = tuple[int, ...]
Bounds = tuple[float, float]
T = TypeVar("T")


def random_feeds(graph: Graph, options: Options) -> Feeds:
    inputs = [spec for spec in inputs_of(graph) if spec.required]
    shapes = _by_input(syntax.parse_shapes(options.input_shapes), inputs, "--input_shapes")
    ranges = syntax.parse_ranges(options.val_range)
    default = ranges.pop("", None)
    bounds = _by_input(ranges, inputs, "--val_range")
    warn(
        "There is no calibration data, so the ranges and the verdict rest on random inputs, and real ones "
        "may overflow. Give --calibration_data."
    )
    maker = _Maker(graph, inputs, shapes, bounds, default)
    return Feeds(graph, maker.sources(options.seed), random=True)


def _by_input(given: Mapping[str, T], inputs: Sequence[Input], flag: str) -> dict[str, T]:
    """A name beats a wildcard, and an earlier wildcard a later one."""
    names = [spec.name for spec in inputs]
    found = {name: given[name] for name in names if name in given}
    for pattern in (pattern for pattern in given if pattern not in names):
        if not (matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            raise UsageError(
                f"{flag}: '{pattern}' matches no input. The model takes {listing(names, 20)}."
                + suggestion(pattern, names)
            )
        found = dict.fromkeys(matches, given[pattern]) | found
    return found


class _Maker:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Input],
        shapes: Mapping[str, Shape],
        bounds: Mapping[str, Bounds],
        default: Bounds | None,
    ) -> None:
        self._graph, self._inputs, self._bounds, self._default = graph, inputs, bounds, default
        self._splitter = Splitter(inputs)
        self._setters = flow.shape_tensors(graph)
        self._symbols: dict[Dimension, int] = {}
        self._guesses: list[str] = []
        # As in Polygraphy, the "shape" that is given for a shape tensor is its values.
        self._values = {s.name: shapes[s.name] for s in inputs if self._holds_a_shape(s, shapes.get(s.name))}
        given = {s.name: self._checked(s, shapes[s.name]) for s in inputs if s.name in shapes.keys() - self._values}
        self._shapes = {spec.name: given[spec.name] if spec.name in given else self._shape(spec) for spec in inputs}
        if self._guesses:
            warn(f"Using default sizes: {', '.join(self._guesses[:12])}. Set them with --input_shapes.")
        for name, shape in self._shapes.items():
            if math.prod(shape) * 8 > MAX_FEED_BYTES:
                raise UsageError(f"'{name}' would have the shape {show(shape)}, which is too large to make up.")

    def sources(self, seed: int) -> Iterator[Source]:
        spool = Spool()
        for number in range(FEEDS):
            columns: dict[str | int, Column | list[Column]] = {}
            for position, spec in enumerate(self._inputs):
                # DataLoader counts up from its seed, so neighbouring seeds would share their data.
                own_seed = int(np.random.SeedSequence([seed, number, position]).generate_state(1)[0]) or 1
                values = self._make(spec, number, own_seed)
                # The extra axis marks the array as one whole feed.
                is_whole = spec.is_sequence or spec.shape is None
                column = spooled(values if is_whole else values[None], spool)
                columns[spec.name] = [column] if spec.is_sequence else column
            yield Source(f"random feed {number}", columns)

    def _holds_a_shape(self, spec: Input, given: Shape | None) -> bool:
        if given is None or spec.dtype.kind not in "iu" or spec.shape != (len(given),):
            return False
        return spec.name in self._setters and given != spec.shape

    def _checked(self, spec: Input, shape: Shape) -> Shape:
        declared = shape if spec.shape is None else spec.shape
        if len(shape) != len(declared) or any(
            isinstance(d, int) and d != s for d, s in zip(declared, shape, strict=True)
        ):
            raise UsageError(
                f"--input_shapes gives '{spec.name}' the shape {show(shape)}, but the model takes {show(declared)}."
            )
        self._symbols |= {d: size for d, size in zip(declared, shape, strict=True) if isinstance(d, str)}
        return shape

    def _shape(self, spec: Input) -> Shape:
        if spec.shape is None:
            raise UsageError(f"The model does not declare the rank of '{spec.name}'. Give --input_shapes.")
        return tuple(d if isinstance(d, int) else self._size(spec, axis) for axis, d in enumerate(spec.shape))

    def _size(self, spec: Input, axis: int) -> int:
        shape = spec.shape or ()
        symbol = shape[axis]
        if symbol in self._symbols:
            return self._symbols[symbol]
        word, is_float = str(symbol).lower(), spec.dtype.kind == "f"
        if "batch" in word or (axis == self._splitter.batch_axis(shape) and len(shape) > 1):
            size = 1
        elif word.startswith("past") and "+" not in word:
            size = 0  # an empty cache, so that a mask has the length of the tokens
        elif "channel" in word or (is_float and len(shape) == 4 and axis == 1 and not isinstance(shape[3], int)):
            size = 3
        elif is_float and len(shape) == 4 and not any(isinstance(d, int) and d > 4 for d in shape[1:]):
            size = IMAGE_SIDE
        elif is_float and axis == len(shape) - 1 <= 1 and "mask" not in spec.name:
            size = WAVEFORM_LENGTH
        elif "+" in word or "total" in word:  # such as past_length + length
            lengths = {key: value for key, value in self._symbols.items() if "batch" not in str(key).lower()}
            past = max((value for key, value in lengths.items() if "past" in str(key)), default=0)
            size = past + next((value for key, value in lengths.items() if "past" not in str(key)), DEFAULT_LENGTH)
        else:
            size = DEFAULT_LENGTH
        if symbol is not None:
            self._symbols[symbol] = size
        self._guesses.append(f"{size} for '{symbol or f'axis {axis}'}' of '{spec.name}'")
        return size

    def _make(self, spec: Input, number: int, seed: int) -> Array:
        shape, name = self._shapes[spec.name], spec.name.lower()
        if spec.name in self._values:
            return np.array(self._values[spec.name], spec.dtype)
        if spec.dtype.kind == "O":
            raise UsageError(
                f"The input '{spec.name}' holds strings, which cannot be made up. Give --calibration_data."
            )
        if spec.name in self._bounds:
            return _draw(spec, shape, self._bounds[spec.name], seed)
        if "mask" in name:
            return np.ones(shape, spec.dtype)
        if spec.dtype.kind == "b":  # a lone flag alternates, so that both branches of an If are seen
            return _draw(spec, shape, (0, 1), seed) if math.prod(shape) > 1 else np.full(shape, number % 2 == 1)
        if spec.dtype.kind not in "iu":
            is_knob = math.prod(shape) == 1  # such as a speed or a temperature
            return _draw(spec, shape, self._default or ((0.5, 1.5) if is_knob else (-1, 1)), seed)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1], dtype=spec.dtype), shape)
        if re.search(r"len(gth)?s?($|_)", name) and len(shape) <= 1:
            return np.full(shape, self._length(), spec.dtype)
        if spec.name in self._setters and len(shape) <= 1:
            warn(f"'{spec.name}' sets a size, and is filled with {DEFAULT_LENGTH}. Set it with --input_shapes.")
            return np.full(shape, DEFAULT_LENGTH, spec.dtype)
        return _draw(spec, shape, self._default or (0, self._largest_index(spec)), seed)

    def _length(self) -> int:
        """The size of the first free axis that is not the batch."""
        free = (
            self._shapes[spec.name][axis]
            for spec in self._inputs
            for axis, declared in enumerate(spec.shape or ())
            if axis and not isinstance(declared, int)
        )
        return next(free, DEFAULT_LENGTH)

    def _largest_index(self, spec: Input) -> int:
        """The last row of the smallest table that the input looks up; for pixels 255; else 1."""
        graph = self._graph
        keeps = operators.MOVING - operators.LOOKUPS | operators.CASTS
        values = {spec.name} | flow.outputs_of(flow.downstream(graph, [spec.name], lambda node: node.op in keeps))
        rows = [
            graph.constants[node.inputs[0]].dims[node.attribute("axis", 0)]
            for value in values
            for node, position in graph.uses(value)
            if node.op == "Gather" and position == 1 and node.inputs[0] in graph.constants
        ]
        return min(rows, default=256 if spec.dtype == np.uint8 else 2) - 1


def _draw(spec: Input, shape: Shape, bounds: Bounds, seed: int) -> Array:
    is_whole = spec.dtype.kind in "iub"
    low, high = bounds
    if is_whole:
        limits = (0, 1) if spec.dtype.kind == "b" else (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
        low, high = max(math.ceil(low), limits[0]), min(math.floor(high), limits[1], _LARGEST_DRAW)
        if low > high:
            raise UsageError(f"--val_range: {list(bounds)} holds no value of '{spec.name}', which is {spec.dtype}.")
    # DataLoader is only asked for flat vectors: it mishandles booleans, and guesses at shape tensors.
    loader = DataLoader(seed=seed, val_range=(low, high))
    loader.input_metadata = TensorMetadata().add("x", np.int64 if is_whole else np.float32, [max(math.prod(shape), 1)])
    values: Array = loader[0]["x"]
    return values[: math.prod(shape)].reshape(shape).astype(spec.dtype)
