"""Seeded random feeds, for when there is no calibration data."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader

from autocast import parsing
from autocast.arrays import Shape
from autocast.config import Options
from autocast.data.columns import Column, Input, Source, inputs_of, show, spooled
from autocast.data.feeds import MAX_FEED_BYTES, Feeds
from autocast.data.layout import Splitter, fits
from autocast.errors import UsageError
from autocast.files import Spool
from autocast.graph.dataflow import InputHints
from autocast.graph.graph import Graph
from autocast.graph.protos import Dimension
from autocast.graph.weights import Array
from autocast.log import warn

# Chooses the shapes of random inputs: those that the user gives, and plausible sizes for the other free axes.

DEFAULT_LENGTH = 32
IMAGE_SIDE = 224
WAVEFORM_LENGTH = 16_000
_LARGEST_ELEMENT_BYTES = 8
_MOST_GUESSES_SHOWN = 12


def choose_shapes(inputs: Sequence[Input], given: Mapping[str, Shape]) -> dict[str, Shape]:
    sizes = _Sizes(inputs)
    for spec in inputs:
        if spec.name in given:
            sizes.learn_from(spec, given[spec.name])
    shapes = {}
    for spec in inputs:
        shapes[spec.name] = given[spec.name] if spec.name in given else sizes.guess_shape(spec)

    if sizes.guesses:
        warn(f"Using default sizes: {', '.join(sizes.guesses[:_MOST_GUESSES_SHOWN])}. Set them with --input_shapes.")
    for name, shape in shapes.items():
        if math.prod(shape) * _LARGEST_ELEMENT_BYTES > MAX_FEED_BYTES:
            raise UsageError(f"'{name}' would have the shape {show(shape)}, which is too large to make up.")
    return shapes


class _Sizes:
    """Gives a symbolic dimension the same size wherever it appears."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.guesses: list[str] = []
        self._splitter = Splitter(inputs)
        self._by_symbol: dict[Dimension, int] = {}

    def learn_from(self, spec: Input, shape: Shape) -> None:
        declared = shape if spec.shape is None else spec.shape
        if not fits(shape, declared):
            raise UsageError(
                f"--input_shapes gives '{spec.name}' the shape {show(shape)}, but the model takes {show(declared)}."
            )
        pairs = zip(declared, shape, strict=True)
        self._by_symbol |= {symbol: size for symbol, size in pairs if isinstance(symbol, str)}

    def guess_shape(self, spec: Input) -> Shape:
        if spec.shape is None:
            raise UsageError(f"The model does not declare the rank of '{spec.name}'. Give --input_shapes.")
        shape = []
        for axis, dimension in enumerate(spec.shape):
            if isinstance(dimension, int):
                size = dimension
            elif dimension in self._by_symbol:
                size = self._by_symbol[dimension]
            else:
                size = self._plausible_size(spec, axis)
                self.guesses.append(f"{size} for '{dimension or f'axis {axis}'}' of '{spec.name}'")
                if dimension is not None:
                    self._by_symbol[dimension] = size
            shape.append(size)
        return tuple(shape)

    def _plausible_size(self, spec: Input, axis: int) -> int:
        shape = spec.shape or ()
        symbol = str(shape[axis]).lower()
        is_float = spec.dtype.kind == "f"
        may_be_image = is_float and len(shape) == 4
        if "batch" in symbol or (axis == self._splitter.batch_axis(shape) and len(shape) > 1):
            return 1
        if symbol.startswith("past") and "+" not in symbol:
            return 0  # an empty cache, so that a mask has the length of the tokens
        if "channel" in symbol or (may_be_image and axis == 1 and not isinstance(shape[3], int)):
            return 3
        if may_be_image and not any(isinstance(size, int) and size > 4 for size in shape[1:]):
            return IMAGE_SIDE
        if is_float and len(shape) <= 2 and axis == len(shape) - 1 and "mask" not in spec.name:
            return WAVEFORM_LENGTH
        if "+" in symbol or "total" in symbol:
            return self._total_length()
        return DEFAULT_LENGTH

    def _total_length(self) -> int:
        """The size of a dimension such as ``past_length + length``."""
        lengths = {str(symbol): size for symbol, size in self._by_symbol.items() if "batch" not in str(symbol).lower()}
        past = max((size for symbol, size in lengths.items() if "past" in symbol), default=0)
        new = next((size for symbol, size in lengths.items() if "past" not in symbol), DEFAULT_LENGTH)
        return past + new


# Seeded random feeds, for when there is no calibration data.

FEEDS = 8
_PIXEL_FEEDS = 4  # these come on top, because many vision models take raw pixels and normalize them themselves
_PIXELS = (0, 255)
_IMAGE_CHANNELS = (1, 3, 4)
_LEAST_IMAGE_SIDE = 8
_LARGEST_DRAW = 1 << 62

Bounds = tuple[float, float]
T = TypeVar("T")


def random_feeds(graph: Graph, options: Options, hints: InputHints) -> Feeds:
    inputs = [spec for spec in inputs_of(graph) if spec.required]
    generator = _Generator(inputs, options, hints)
    return Feeds(graph, generator.sources(options.seed), random=True)


def _by_input(given: Mapping[str, T], inputs: Sequence[Input], flag: str) -> dict[str, T]:
    """The settings by input name. A name beats a wildcard, and an earlier wildcard a later one."""
    names = [spec.name for spec in inputs]
    found = {name: given[name] for name in names if name in given}
    for pattern, setting in given.items():
        found = dict.fromkeys(parsing.inputs_matching(pattern, names, flag), setting) | found
    return found


class _Generator:
    def __init__(self, inputs: Sequence[Input], options: Options, hints: InputHints) -> None:
        self._inputs = inputs
        self._hints = hints
        shapes = _by_input(parsing.parse_shapes(options.input_shapes), inputs, "--input_shapes")
        ranges = parsing.parse_ranges(options.val_range)
        self._default_bounds = ranges.pop("", None)
        self._bounds = _by_input(ranges, inputs, "--val_range")
        warn(
            "There is no calibration data, so the ranges were measured on random inputs, and real inputs may overflow. "
            "Give --calibration_data."
        )
        # As in Polygraphy, the "shape" that is given for a shape tensor is its values.
        self._fixed_values: dict[str, Shape] = {}
        for spec in inputs:
            if spec.name in shapes and self._is_shape_tensor(spec, shapes[spec.name]):
                self._fixed_values[spec.name] = shapes.pop(spec.name)
        self._shapes = choose_shapes(inputs, shapes)

    def sources(self, seed: int) -> Iterator[Source]:
        spool = Spool()
        has_images = any(map(self._may_hold_pixels, self._inputs))
        for number in range(FEEDS + _PIXEL_FEEDS if has_images else FEEDS):
            columns: dict[str | int, Column | list[Column]] = {}
            for position, spec in enumerate(self._inputs):
                # DataLoader counts up from its seed, so neighbouring seeds would share their data.
                own_seed = int(np.random.SeedSequence([seed, number, position]).generate_state(1)[0]) or 1
                values = self._values(spec, number, own_seed)
                if spec.is_sequence:
                    columns[spec.name] = [spooled(values, spool)]
                elif spec.shape is None:
                    columns[spec.name] = spooled(values, spool)
                else:
                    columns[spec.name] = spooled(values[None], spool)  # the extra axis marks one whole feed
            yield Source(f"random feed {number}", columns)

    def _may_hold_pixels(self, spec: Input) -> bool:
        """Whether a float input has no given range and the shape of images, with its channels first or last."""
        shape = self._shapes[spec.name]
        has_range = spec.name in self._bounds or self._default_bounds is not None
        if has_range or spec.dtype.kind != "f" or len(shape) < 3:
            return False
        layouts = [(shape[-3], shape[-2:]), (shape[-1], shape[-3:-1])]
        if len(shape) == 5:  # a video, with its channels before its frames
            layouts.append((shape[1], shape[-2:]))
        return any(channels in _IMAGE_CHANNELS and min(sides) >= _LEAST_IMAGE_SIDE for channels, sides in layouts)

    def _is_shape_tensor(self, spec: Input, given: Shape) -> bool:
        fits_as_values = spec.dtype.kind in "iu" and spec.shape == (len(given),)
        return fits_as_values and spec.name in self._hints.shape_inputs and given != spec.shape

    def _values(self, spec: Input, feed_number: int, seed: int) -> Array:
        shape = self._shapes[spec.name]
        if spec.name in self._fixed_values:
            return np.array(self._fixed_values[spec.name], spec.dtype)
        if spec.dtype.kind == "O":
            raise UsageError(
                f"The input '{spec.name}' holds strings, which cannot be made up. Give --calibration_data."
            )
        if spec.name in self._bounds:
            return _draw(spec, shape, self._bounds[spec.name], seed)
        if "mask" in spec.name.lower():
            return np.ones(shape, spec.dtype)
        if spec.dtype.kind == "b" and math.prod(shape) <= 1:
            return np.full(shape, feed_number % 2 == 1)  # a flag alternates, so that both branches of an If are seen
        if spec.dtype.kind == "b":
            return _draw(spec, shape, (0, 1), seed)
        if spec.dtype.kind in "iu":
            return self._integers(spec, shape, seed)
        if feed_number >= FEEDS and self._may_hold_pixels(spec):
            return _draw(spec, shape, _PIXELS, seed)
        is_setting = math.prod(shape) == 1  # such as a speed or a temperature
        usual = (0.5, 1.5) if is_setting else (-1, 1)
        return _draw(spec, shape, self._default_bounds or usual, seed)

    def _integers(self, spec: Input, shape: Shape, seed: int) -> Array:
        name = spec.name.lower()
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1], dtype=spec.dtype), shape)
        if re.search(r"len(gth)?s?($|_)", name) and len(shape) <= 1:
            return np.full(shape, self._sequence_length(), spec.dtype)
        if spec.name in self._hints.shape_inputs and len(shape) <= 1:
            warn(f"'{spec.name}' sets a size, and is filled with {DEFAULT_LENGTH}. Set it with --input_shapes.")
            return np.full(shape, DEFAULT_LENGTH, spec.dtype)
        usual_count = 256 if spec.dtype == np.uint8 else 2  # pixels, or else flags
        count = self._hints.table_rows.get(spec.name, usual_count)
        return _draw(spec, shape, self._default_bounds or (0, count - 1), seed)

    def _sequence_length(self) -> int:
        """The size of the first free axis that is not the batch."""
        for spec in self._inputs:
            for axis, declared in enumerate(spec.shape or ()):
                if axis and not isinstance(declared, int):
                    return self._shapes[spec.name][axis]
        return DEFAULT_LENGTH


def _draw(spec: Input, shape: Shape, bounds: Bounds, seed: int) -> Array:
    is_whole = spec.dtype.kind in "iub"
    count = math.prod(shape)
    # DataLoader is only asked for flat vectors: it mishandles booleans, and guesses at shape tensors.
    loader = DataLoader(seed=seed, val_range=_whole_bounds(spec, bounds) if is_whole else bounds)
    loader.input_metadata = TensorMetadata().add("x", np.int64 if is_whole else np.float32, [max(count, 1)])
    values: Array = loader[0]["x"]
    return values[:count].reshape(shape).astype(spec.dtype)


def _whole_bounds(spec: Input, bounds: Bounds) -> Bounds:
    """The bounds, narrowed to the whole numbers that the input's type holds."""
    if spec.dtype.kind == "b":
        type_min, type_max = 0, 1
    else:
        type_min, type_max = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    least = max(math.ceil(bounds[0]), type_min)
    most = min(math.floor(bounds[1]), type_max, _LARGEST_DRAW)
    if least > most:
        raise UsageError(f"--val_range: {list(bounds)} holds no value of '{spec.name}', which is {spec.dtype}.")
    return least, most
