"""Chooses the shapes of random inputs: those that the user gives, and plausible sizes for the other free axes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from autocast.base.arrays import Shape
from autocast.base.errors import UsageError
from autocast.base.log import warn
from autocast.data.feeds import MAX_FEED_BYTES
from autocast.data.inputs import Input, show
from autocast.data.layout import Splitter, fits
from autocast.ir.protos import Dimension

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
