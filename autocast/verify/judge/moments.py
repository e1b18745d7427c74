"""Counts, sums and sums of squares of a tensor: in all, and for each slice along each axis. They add up over feeds."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from autocast.ir.weights import Array

_ELEMENTS_AT_ONCE = 1 << 17  # so that the copy stays in the cache
_LEAST_MEAN_SQUARE = 1e-16
_LONGEST_SLICED_AXIS = 1 << 18


@dataclass(frozen=True)
class Sums:
    """Vectors with an entry for each slice along one axis."""

    count: Array
    total: Array
    squares: Array

    def __add__(self, other: Sums) -> Sums:
        return Sums(self.count + other.count, self.total + other.total, self.squares + other.squares)

    @property
    def mean_square(self) -> Array:
        result: Array = self.squares / np.maximum(self.count, 1)
        return result

    @property
    def variance(self) -> Array:
        result: Array = np.maximum(self.mean_square - (self.total / np.maximum(self.count, 1)) ** 2, 0)
        return result


@dataclass(frozen=True)
class Moments:
    shape: tuple[int, ...]  # of the first tensor that was added
    count: float
    total: float
    squares: float
    row_squares: float  # of the deviations from the mean of each row, along the last axis
    slices: dict[int, Sums]  # by axis. Over several feeds, only the axes that keep their length

    def __add__(self, other: Moments) -> Moments:
        if not self.count or not other.count:
            return self if self.count else other
        slices = {}
        if len(self.shape) == len(other.shape):
            for axis in self.slices.keys() & other.slices.keys():
                if self.shape[axis] == other.shape[axis]:
                    slices[axis] = self.slices[axis] + other.slices[axis]
        return Moments(
            self.shape,
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            self.row_squares + other.row_squares,
            slices,
        )

    @property
    def mean_square(self) -> float:
        return self.squares / max(self.count, 1)

    @property
    def variance(self) -> float:
        return max(self.mean_square - (self.total / max(self.count, 1)) ** 2, 0.0)

    @property
    def row_variance(self) -> float:
        return self.row_squares / max(self.count, 1)


NOTHING = Moments((), 0.0, 0.0, 0.0, 0.0, {})


def moments(values: Array, minus: Array | None = None, counted: Array | None = None) -> Moments:
    """The moments of ``values - minus``, over the elements that ``counted`` marks."""
    if not values.size:
        return NOTHING
    # An error needs few digits, so a large one is summed in FP32, unless its squares leave that range.
    if minus is not None and values.size > _ELEMENTS_AT_ONCE and values.dtype == np.float32:
        quick = _moments_in(np.float32, values, minus, counted)
        if _LEAST_MEAN_SQUARE < quick.mean_square < math.inf:
            return quick
    return _moments_in(np.float64, values, minus, counted)


def _moments_in(dtype: type[np.floating], values: Array, minus: Array | None, counted: Array | None) -> Moments:
    shape = values.shape
    width = shape[-1] if shape else 1
    table = (values.size // width, width)
    values = values.reshape(table)
    minus = None if minus is None else minus.reshape(table)
    counted = None if counted is None else counted.reshape(table)

    rows = Sums(np.full(table[0], float(width)), np.empty(table[0]), np.empty(table[0]))
    columns = Sums(np.full(width, float(table[0])), np.zeros(width), np.zeros(width))
    if counted is not None:
        rows.count[:] = np.count_nonzero(counted, axis=1)
        columns.count[:] = np.count_nonzero(counted, axis=0)

    step = math.ceil(_ELEMENTS_AT_ONCE / width)
    with np.errstate(all="ignore"):
        for start in range(0, table[0], step):
            some = slice(start, start + step)
            block = values[some].astype(dtype) if minus is None else np.subtract(values[some], minus[some], dtype=dtype)
            if counted is not None:
                block[~counted[some]] = 0
            rows.total[some] = np.einsum("ij->i", block)
            columns.total[:] += np.einsum("ij->j", block)
            block *= block
            rows.squares[some] = np.einsum("ij->i", block)
            columns.squares[:] += np.einsum("ij->j", block)
        row_squares = float((rows.variance * rows.count).sum())
        count, total, squares = (float(vector.sum()) for vector in (rows.count, rows.total, rows.squares))
        return Moments(shape, count, total, squares, row_squares, _slices(shape, rows, columns))


def _slices(shape: tuple[int, ...], rows: Sums, columns: Sums) -> dict[int, Sums]:
    slices = {}
    last = len(shape) - 1
    for axis, length in enumerate(shape):
        if not 1 < length <= _LONGEST_SLICED_AXIS:
            continue
        if axis == last:
            slices[axis] = columns
            continue
        others = tuple(other for other in range(last) if other != axis)
        vectors = (rows.count, rows.total, rows.squares)
        slices[axis] = Sums(*(vector.reshape(shape[:-1]).sum(others) for vector in vectors))
    return slices
