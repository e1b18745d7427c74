"""Makes seeded random feeds, for when the user gives no calibration data.

Uniform noise in every input would crash many models, or measure ranges that mean nothing. So the feeds are made
plausible in two steps, and ``--input_shapes`` and ``--val_range`` override both:

1. Each dynamic dimension gets a size from its name and position: 1 for a batch, 224 for an image's side, and so on.
2. Each input gets values from its name, type and use: ones for a mask, 0, 1, 2, ... for positions, valid indices for
   an embedding table, and otherwise uniform noise from Polygraphy's ``DataLoader``.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader

from autocast import parsing
from autocast.arrays import Feed, Shape
from autocast.config import Options
from autocast.data.columns import Input, Source, inputs_of, show, spooled_feed
from autocast.data.feeds import MAX_FEED_BYTES, Feeds
from autocast.data.layout import Splitter, fits, is_batch_name
from autocast.errors import UsageError
from autocast.files import Spool
from autocast.graph.dataflow import InputHints
from autocast.graph.graph import Graph
from autocast.graph.weights import Array
from autocast.log import warn

# The sizes of dynamic dimensions that the user does not set

_DEFAULT_LENGTH = 32
_IMAGE_SIDE = 224
_WAVEFORM_LENGTH = 16_000  # one second of speech
_LARGEST_ELEMENT_BYTES = 8
_MOST_GUESSES_SHOWN = 12


def _choose_shapes(inputs: Sequence[Input], given: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shape of each input: the given one, or a guess. A named dimension has one size in all inputs."""
    sizes: dict[str, int] = {}  # by the name of the dimension
    for spec in (spec for spec in inputs if spec.name in given):
        shape = given[spec.name]
        if spec.shape is not None and not fits(shape, spec.shape):
            raise UsageError(
                f"--input_shapes gives '{spec.name}' the shape {show(shape)}, but the model takes {show(spec.shape)}."
            )
        sizes |= {dim: shape[axis] for axis, dim in enumerate(spec.dims) if isinstance(dim, str)}

    splitter = Splitter(inputs)
    shapes = dict(given)
    guesses = []
    for spec in (spec for spec in inputs if spec.name not in given):
        if spec.shape is None:
            raise UsageError(f"The model does not declare the rank of '{spec.name}'. Give --input_shapes.")
        shapes[spec.name] = ()
        for axis, dim in enumerate(spec.shape):
            size = sizes.get(dim) if isinstance(dim, str) else dim
            if size is None:
                size = _plausible_size(spec, axis, splitter.batch_axis(spec), sizes)
                guesses.append(f"{size} for '{dim or f'axis {axis}'}' of '{spec.name}'")
            if isinstance(dim, str):
                sizes[dim] = size
            shapes[spec.name] += (size,)

    if guesses:
        warn(f"Using default sizes: {', '.join(guesses[:_MOST_GUESSES_SHOWN])}. Set them with --input_shapes.")
    for name, shape in shapes.items():
        if math.prod(shape) * _LARGEST_ELEMENT_BYTES > MAX_FEED_BYTES:
            raise UsageError(f"'{name}' would have the shape {show(shape)}, which is too large to make up.")
    return shapes


def _plausible_size(spec: Input, axis: int, batch_axis: int, sizes: Mapping[str, int]) -> int:
    """Guess the size of one dynamic axis. ``sizes`` holds the named dimensions that have a size already."""
    shape = spec.dims
    name = str(shape[axis]).lower()
    is_float = spec.dtype.kind == "f"
    may_be_image = is_float and len(shape) == 4
    if is_batch_name(name) or (axis == batch_axis and len(shape) > 1):
        return 1
    if name.startswith("past") and "+" not in name:
        return 0  # with an empty KV cache, the attention mask is as long as the tokens
    if "channel" in name or (may_be_image and axis == 1 and not isinstance(shape[3], int)):
        return 3
    if may_be_image and not any(isinstance(size, int) and size > 4 for size in shape[1:]):
        return _IMAGE_SIDE
    if is_float and len(shape) <= 2 and axis == len(shape) - 1 and "mask" not in spec.name:
        return _WAVEFORM_LENGTH
    if "+" in name or "total" in name:  # such as "past_length + length"
        lengths = {other: size for other, size in sizes.items() if not is_batch_name(other)}
        past = max((size for other, size in lengths.items() if "past" in other), default=0)
        new = next((size for other, size in lengths.items() if "past" not in other), _DEFAULT_LENGTH)
        return past + new
    return _DEFAULT_LENGTH


# The values of the inputs

_FEEDS = 8
_PIXEL_FEEDS = 4  # extra feeds in 0 to 255, because many vision models take raw pixels and normalize them themselves
_PIXELS = (0, 255)
_IMAGE_CHANNELS = (1, 3, 4)
_LEAST_IMAGE_SIDE = 8
_LARGEST_DRAW = 1 << 62  # integers are drawn as int64, whose limit this stays clear of

_Bounds = tuple[float, float]
_T = TypeVar("_T")


def random_feeds(graph: Graph, options: Options, hints: InputHints) -> Feeds:
    """Return random feeds for the required inputs. ``hints`` says which inputs are shapes or indices of a table."""
    inputs = [spec for spec in inputs_of(graph) if spec.required]
    return Feeds(graph, _Generator(inputs, options, hints).sources(options.seed), random=True)


def _by_input(given: Mapping[str, _T], inputs: Sequence[Input], flag: str) -> dict[str, _T]:
    """Expand the wildcards in a flag's settings. A name beats a wildcard, and an earlier wildcard a later one."""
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
        self._shapes = _choose_shapes(inputs, shapes)

    def sources(self, seed: int) -> Iterator[Source]:
        spool = Spool()
        has_images = any(map(self._may_hold_pixels, self._inputs))
        for number in range(_FEEDS + _PIXEL_FEEDS if has_images else _FEEDS):
            feed: Feed = {}
            for position, spec in enumerate(self._inputs):
                # DataLoader counts up from its seed, so neighbouring seeds would share their data.
                own_seed = int(np.random.SeedSequence([seed, number, position]).generate_state(1)[0]) or 1
                values = self._values(spec, number, own_seed)
                if spec.is_sequence:
                    feed[spec.name] = [values]
                else:  # a stack of one entry is never split along its batch axis
                    feed[spec.name] = values if spec.shape is None else values[None]
            yield Source(f"random feed {number}", spooled_feed(feed, spool))

    def _may_hold_pixels(self, spec: Input) -> bool:
        """Return whether a float input has no given range, and the shape of images with channels first or last."""
        shape = self._shapes[spec.name]
        has_range = spec.name in self._bounds or self._default_bounds is not None
        if has_range or spec.dtype.kind != "f" or len(shape) < 3:
            return False
        layouts = [(shape[-3], shape[-2:]), (shape[-1], shape[-3:-1])]
        if len(shape) == 5:  # a video, with its channels before its frames
            layouts.append((shape[1], shape[-2:]))
        return any(channels in _IMAGE_CHANNELS and min(sides) >= _LEAST_IMAGE_SIDE for channels, sides in layouts)

    def _is_shape_tensor(self, spec: Input, given: Shape) -> bool:
        """Return whether ``--input_shapes`` gives the values of an input that holds a shape, and not its own shape."""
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
        if feed_number >= _FEEDS and self._may_hold_pixels(spec):
            return _draw(spec, shape, _PIXELS, seed)
        is_setting = math.prod(shape) == 1  # such as a speed or a temperature
        usual = (0.5, 1.5) if is_setting else (-1, 1)
        return _draw(spec, shape, self._default_bounds or usual, seed)

    def _integers(self, spec: Input, shape: Shape, seed: int) -> Array:
        name = spec.name.lower()
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1], dtype=spec.dtype), shape)
        # An input that holds a length must say so. Words such as "time" suffice for an axis, but not for "timestep".
        if re.search(r"len(gth)?s?($|_)", name) and len(shape) <= 1:
            return np.full(shape, self._sequence_length(), spec.dtype)
        if spec.name in self._hints.shape_inputs and len(shape) <= 1:
            warn(f"'{spec.name}' sets a size, and is filled with {_DEFAULT_LENGTH}. Set it with --input_shapes.")
            return np.full(shape, _DEFAULT_LENGTH, spec.dtype)
        usual_count = 256 if spec.dtype == np.uint8 else 2  # pixels, or else flags
        count = self._hints.table_rows.get(spec.name, usual_count)
        return _draw(spec, shape, self._default_bounds or (0, count - 1), seed)

    def _sequence_length(self) -> int:
        """Return the size of the first dynamic axis that is not an input's first axis."""
        for spec in self._inputs:
            for axis, declared in enumerate(spec.dims):
                if axis and not isinstance(declared, int):
                    return self._shapes[spec.name][axis]
        return _DEFAULT_LENGTH


def _draw(spec: Input, shape: Shape, bounds: _Bounds, seed: int) -> Array:
    """Return uniform random values within the bounds."""
    is_integer = spec.dtype.kind in "iub"
    count = math.prod(shape)
    # Polygraphy 0.53's DataLoader mishandles booleans and guesses at shape tensors, so it only draws flat vectors.
    loader = DataLoader(seed=seed, val_range=_integer_bounds(spec, bounds) if is_integer else bounds)
    loader.input_metadata = TensorMetadata().add("x", np.int64 if is_integer else np.float32, [max(count, 1)])
    values: Array = loader[0]["x"]
    return values[:count].reshape(shape).astype(spec.dtype)


def _integer_bounds(spec: Input, bounds: _Bounds) -> _Bounds:
    """Narrow the bounds to the integers that the input's type can hold."""
    if spec.dtype.kind == "b":
        type_min, type_max = 0, 1
    else:
        type_min, type_max = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    least = max(math.ceil(bounds[0]), type_min)
    most = min(math.floor(bounds[1]), type_max, _LARGEST_DRAW)
    if least > most:
        raise UsageError(f"--val_range: {list(bounds)} holds no value of '{spec.name}', which is {spec.dtype}.")
    return least, most
