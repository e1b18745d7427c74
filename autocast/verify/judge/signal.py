"""The signal in one piece of the original, over all the verified feeds: the denominator of each of its errors.

They are measured once, so a trial on a few feeds has the same scale as the verdict. All of them are mean squares.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autocast.analysis.patterns.masks import MASK_LEVEL
from autocast.analysis.pieces import Piece
from autocast.base.arrays import Shape
from autocast.base.precision import FP16
from autocast.ir.weights import Array
from autocast.verify.judge.unpacking import Unpacked

BOUNDED_FLOOR = 0.02  # chosen: no threshold on a probability is set much finer than this
FEW_VALUES = 8  # chosen: the spread of fewer values is mostly chance
_PIECE_FLOOR = 1 / 30  # measured: a pause or a dead channel below this share of its piece holds only the others' error
_CONSTANT_BELOW = 1e-5  # derived: a variation this small beside the size is FP32's own rounding
_USUAL_FEED = 0.75  # chosen: this quantile of the feeds' sizes ignores both blank feeds and a few huge ones


class SliceSignal(NamedTuple):
    """For each slice along one axis. It is infinite where there is nothing to measure against."""

    size: Array
    spread: Array  # the variance, but at least a share of the piece's
    fine_spread: Array  # the same without that floor, where the slices are fields


def real_elements(unpacked: Unpacked) -> Array | None:
    """Marks the piece's elements that are neither inf, NaN nor a mask; ``None`` if all are."""
    piece, values, own = unpacked
    if piece is None:
        return np.zeros(values.shape, bool)
    lowest = MASK_LEVEL if piece.may_hold_masks else -np.inf
    if values.min(initial=0) > lowest and values.max(initial=0) < np.inf:
        return own
    is_real: Array = (values > lowest) & (values < np.inf)
    return is_real if own is None else is_real & own


def sum_by_slice(values: Array, axis: int | None) -> Array:
    """A sum for each entry of the axis. Without an axis, the whole tensor is one slice."""
    others = tuple(other for other in range(-values.ndim, 0) if other != axis)
    return np.reshape(values.sum(others), -1).astype(np.float64)


def count_by_slice(shape: Shape, real: Array | None, axis: int | None) -> Array:
    if real is not None:
        return sum_by_slice(real, axis)
    length = 1 if axis is None else shape[axis]
    return np.full(length, math.prod(shape) / length)


class Signal:
    """``diversity`` is the share of the inputs' variance that lies between the feeds.

    What changes from feed to feed is divided by it, since alike inputs rightly give alike outputs.
    """

    def __init__(self, piece: Piece, diversity: float) -> None:
        self.piece = piece
        self.count = self.squares = 0.0
        self._masses: dict[int, float] = {}  # for probabilities, their sum on each feed
        self.spreads: dict[int | None, float] = {}  # variances: along each axis, and under None from feed to feed
        self._diversity = diversity or 1.0
        self._shape: Shape = ()  # on the first feed
        self._feeds: dict[int, tuple[float, float]] = {}  # each one's count and mean square
        self._rows: dict[int, Array] = {}  # by axis: the squares about each row's mean, and their degrees of freedom
        self._slices: dict[int | None, Array] = {}  # by axis: count, total, squares, and the squares of feeds' means
        self._elements: tuple[Array, Array | int] | None = None  # each one's total and count, while the shape stays

    def add(self, feed: int, values: Array, real: Array | None) -> None:
        count = float(values.size if real is None else np.count_nonzero(real))
        if not count:
            return
        values = values.astype(np.float64) if real is None else np.where(real, values.astype(np.float64), 0)
        if not self._feeds:
            self._shape = values.shape
            axes = [axis for axis in range(-values.ndim, 0) if values.shape[axis] > 1]
            self._slices = dict.fromkeys([None, *axes], np.zeros(()))
            self._elements = np.zeros(values.shape), 0
        squares = values * values
        total_squares = float(squares.sum())
        self._add_rows(values, real, total_squares, count)
        self._add_slices(values, real, squares)
        self._add_elements(values, real)
        self._feeds[feed] = count, total_squares / count
        if self.piece.is_probability:
            # Scores that are all near zero count as one hit at most, and never as less than 0.02 each.
            self._masses[feed] = max(float(np.abs(values).sum()), min(BOUNDED_FLOOR * count, 1.0))
        self.count += count
        self.squares += total_squares

    def size_on(self, feed: int) -> float:
        """The size of one feed: its own, unless that is near zero."""
        count, own = self._feeds[feed]
        # A few values may be near zero by chance. Many are so only if the feed holds nothing, as a blank page does.
        floor = self._usual_size * max(1 / (4 * count), _PIECE_FLOOR**2)
        return max(own, floor)

    @cached_property
    def mean_mass(self) -> float:
        """The sum of a feed's probabilities, on average over the feeds."""
        return math.fsum(self._masses.values()) / len(self._masses)

    def mass_on(self, feed: int) -> float:
        """Return the sum of one feed's probabilities, but at least the average. A feed may hold next to nothing."""
        return max(self._masses[feed], self.mean_mass)

    def finish(self) -> None:
        """Set ``spreads`` after the last feed, and drop the sums for each element."""
        variances: dict[int | None, float] = {
            axis: squares / freedom for axis, (squares, freedom) in self._rows.items()
        }
        if self._elements is not None:
            total, count = self._elements
            freedom = self.count - np.count_nonzero(np.broadcast_to(count, total.shape))
            if freedom >= FEW_VALUES - 1:
                variances[None] = (self.squares - _explained(total, count)) / freedom
            self._elements = None
        least = self.squares / max(self.count, 1) * _CONSTANT_BELOW**2
        varying = {axis: variance for axis, variance in variances.items() if variance > least}
        if None in varying:
            varying[None] /= self._diversity
        self.spreads = {axis: max(variance, self._bounded_floor) for axis, variance in varying.items()}

    @cached_property
    def slices(self) -> dict[int | None, SliceSignal]:
        """By axis, for the axes that keep their length over all feeds."""
        return {axis: self._slice_signal(axis) for axis in self._slices}

    @cached_property
    def _usual_size(self) -> float:
        sizes = [size for _, size in self._feeds.values() if size]
        return float(np.quantile(sizes, _USUAL_FEED, method="lower")) if sizes else 0.0

    @property
    def _bounded_floor(self) -> float:
        return BOUNDED_FLOOR**2 if self.piece.is_bounded else 0.0

    def _add_rows(self, values: Array, real: Array | None, squares: float, count: float) -> None:
        for axis in range(-values.ndim, 0):
            if values.shape[axis] < FEW_VALUES:
                continue
            totals = values.sum(axis)
            counts = values.shape[axis] if real is None else real.sum(axis)
            freedom = count - np.count_nonzero(np.broadcast_to(counts, totals.shape))
            if freedom >= count / 2:  # masks may leave rows of one element
                self._rows[axis] = self._rows.get(axis, 0) + np.array([squares - _explained(totals, counts), freedom])

    def _add_slices(self, values: Array, real: Array | None, squares: Array) -> None:
        for axis, sums in list(self._slices.items()):
            if axis is not None and (values.ndim != len(self._shape) or values.shape[axis] != self._shape[axis]):
                del self._slices[axis]
                continue
            count, total = count_by_slice(values.shape, real, axis), sum_by_slice(values, axis)
            of_the_mean = total**2 / np.maximum(count, 1)
            self._slices[axis] = sums + np.stack([count, total, sum_by_slice(squares, axis), of_the_mean])

    def _add_elements(self, values: Array, real: Array | None) -> None:
        if self._elements is None or values.shape != self._shape:
            self._elements = None
            return
        total, count = self._elements
        total += values
        self._elements = total, count + (1 if real is None else real.astype(np.int32))

    def _slice_signal(self, axis: int | None) -> SliceSignal:
        count, total, squares, of_the_means = self._slices[axis]
        has_enough = count >= FEW_VALUES
        count = np.maximum(count, 1)
        level = (total / count) ** 2
        within_feeds = np.maximum(squares - of_the_means, 0) / count
        between_feeds = np.maximum(of_the_means / count - level, 0)
        varies = has_enough & (within_feeds + between_feeds > level * _CONSTANT_BELOW**2)
        variance = within_feeds + between_feeds / self._diversity
        size = level + variance
        is_field = varies & (axis in self.piece.field_axes)

        def floored(own: Array, is_measurable: Array, is_fine: Array | bool) -> Array:
            floor = own.mean() * _PIECE_FLOOR**2
            floors = np.where(is_fine, min(floor, FP16.smallest_normal**2), floor)  # below that, a field is dead
            return np.where(
                is_measurable & (own + floors > 0), np.maximum(own, floors).clip(self._bounded_floor), np.inf
            )

        return SliceSignal(
            floored(size, has_enough, is_field), floored(variance, varies, False), floored(variance, varies, is_field)
        )


def _explained(totals: Array, counts: Array | int) -> float:
    """The part of a sum of squares that the groups' means account for."""
    return float((totals * totals / np.maximum(counts, 1)).sum())
