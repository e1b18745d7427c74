"""The one statistic: the error of a part of a piece, against that part's own spread."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autocast.arrays import BF16, FP16, Shape
from autocast.graph.masks import MASK_LEVEL
from autocast.graph.node import Node
from autocast.graph.weights import Array
from autocast.verify.pieces import Piece, Unpacked
from autocast.verify.verdict import View

# The signal in one piece of the original, over all the verified feeds: the denominator of each of its errors.
#
# They are measured once, so a trial on a few feeds has the same scale as the verdict. All of them are mean squares.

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


# Counts the choices that fall the other way, against the rarer outcome.

_MOST_OUTCOMES = 64  # only the commonest outcomes of each feed can be the commonest of all


class Flips(NamedTuple):
    flipped: float
    total: int


def rarer_share(choices: Iterable[Array]) -> float:
    """The share of the choices that are not the commonest outcome."""
    counts: Counter[object] = Counter()
    total = 0
    for array in choices:
        total += array.size
        if array.dtype == bool:
            true = int(np.count_nonzero(array))
            counts.update({True: true, False: array.size - true})
            continue
        outcomes, repeats = np.unique(array, return_counts=True)
        commonest = np.argsort(-repeats)[:_MOST_OUTCOMES]
        counts.update(dict(zip(outcomes[commonest].tolist(), repeats[commonest].tolist(), strict=True)))
    return 1 - max(counts.values()) / total if total else 1.0


def flip_rate(flips: Flips, rare_share: float) -> float:
    """The least rate that the flips prove, at two standard errors: the root of a count has one of a half.

    An alarm that fires once in a thousand is lost by flipping a thousandth, so the rarer outcome is the base.
    """
    proven = max(math.sqrt(flips.flipped) - 1, 0) ** 2
    return proven / max(flips.total * rare_share, FEW_VALUES)


def picks_a_set(decision: Node) -> bool:
    """Whether the decision gives the indices of its picks, which are all rare outcomes already."""
    return decision.operator.is_filter or decision.op == "TopK"


def count_flips(decision: Node, expected: Array, actual: Array) -> Flips:
    """How many of the decision's choices differ."""
    if decision.operator.is_filter:
        if decision.op == "NonZero":
            expected, actual = expected.T, actual.T
        expected_picks = set(map(tuple, expected.tolist()))
        actual_picks = set(map(tuple, actual.tolist()))
        return Flips(len(expected_picks ^ actual_picks), len(expected_picks | actual_picks))
    if expected.shape != actual.shape:
        return Flips(expected.size, expected.size)
    if decision.op == "TopK" and expected.size:
        return Flips(_changes_of_rank(decision, expected, actual), expected.size)
    return Flips(int(np.count_nonzero(expected != actual)), expected.size)


def _changes_of_rank(top_k: Node, expected: Array, actual: Array) -> float:
    """A pick that drops out counts as one. A pick that moves counts by how far, as a share of its rank."""
    axis = top_k.attribute("axis", -1)
    length = expected.shape[axis]
    picks = np.moveaxis(np.concatenate([expected, actual], axis), axis, -1)
    order = np.argsort(picks, kind="stable")
    is_in_both = np.diff(np.take_along_axis(picks, order, -1)) == 0
    old_rank, new_rank = order[..., :-1][is_in_both] + 1, order[..., 1:][is_in_both] + 1 - length
    moves = np.abs(old_rank - new_rank) / np.maximum(old_rank, new_rank).clip(1)
    return float(expected.size - len(moves) + moves.sum() * top_k.attribute("sorted", 1))


# The one statistic: the error of a part of a piece, against that part's own spread.

_MANY_PARTS, _SHARE_OF_PARTS = 32, 0.95  # measured: among more parts, the least spread is small by chance
_CONFIDENT = 0.8  # chosen: to cross one half, such a score's logit must move by 1.4, which no near tie does
_TOP_SCORES = 100  # chosen: about as many as a user looks at
_FP32_SQUARES = 1e12  # derived: between this mean square and its inverse, FP32 holds the squares of errors
_FP32_NOISE = 2 * float(np.finfo(np.float32).eps)  # chosen: two FP32 kernels differ by this much in a score near 1
_ROUNDING = 2.0 ** (1 - BF16.significant_bits)  # the largest relative change that rounding to either format makes


class PartError(NamedTuple):
    view: View
    error: float
    where: str


def relative(mean_square: float, size: float) -> float:
    """A root mean square error, relative to a signal with the mean square ``size``."""
    return math.sqrt(mean_square / max(size, sys.float_info.min)) if mean_square else 0.0


def relative_error(expected: Array, actual: Array) -> float:
    """The relative L2 error of one tensor's finite values; for integers, the share that differs."""
    if expected.shape != actual.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return np.count_nonzero(expected != actual) / max(expected.size, 1)
    is_finite = np.isfinite(expected)
    wanted = expected[is_finite].astype(np.float64)
    squares = float(np.square(actual[is_finite] - wanted).sum())
    return relative(squares, float(np.square(wanted).sum())) if math.isfinite(squares) else math.inf


def change_of_fills(expected: Array, actual: Array) -> float:
    """The largest relative change of a mask or a filled-in constant. Where the original has NaN, anything will do."""
    is_infinite, is_finite = np.isinf(expected), np.isfinite(expected)
    if (actual[is_infinite] != expected[is_infinite]).any():
        raise Fault("an infinity becomes NaN, changes its sign or becomes finite")
    wanted = expected[is_finite].astype(np.float64)
    return _finite((np.abs(actual[is_finite] - wanted) / np.maximum(np.abs(wanted), 1)).max(initial=0))


class Fault(Exception):
    """A difference that no tolerance allows."""


@dataclass
class Errors:
    """The errors of one piece, on one feed or added up over several."""

    signal: Signal
    slices: dict[int | None, Array] = field(default_factory=dict)  # by axis: each slice's count, and its squares
    top_scores: Array = field(default_factory=lambda: np.zeros((2, 0)))  # those near 1: the original's, and these
    overlap: float = 0.0  # the sum of each error times the original's value
    squares_of_original: float = 0.0
    feeds: int = 0
    moved: float = 0.0  # for probabilities, the sum of their absolute changes
    changed_side: tuple[float, float] | None = None  # a confident score that crossed one half, before and after

    @staticmethod
    def of(signal: Signal, expected: Array, actual: Array, real: Array | None) -> Errors:
        if real is not None:
            expected, actual = np.where(real, expected, 0), np.where(real, actual, 0)
        fits_fp32 = 1 / _FP32_SQUARES < signal.squares / signal.count < _FP32_SQUARES
        expected = expected.astype(np.result_type(expected, np.float32 if fits_fp32 else np.float64), copy=False)
        error = np.asarray(actual - expected)
        if signal.piece.is_whole and _rounds_whole_numbers(expected, error):
            raise Fault("a whole number is rounded to another")
        errors = Errors(signal, overlap=_dot(expected, error), squares_of_original=_dot(expected, expected), feeds=1)
        if signal.piece.is_probability:
            # In a Softmax, what one class loses another gains, and that is one move.
            errors.moved = float(np.abs(error).sum(dtype=np.float64)) / (2 if signal.piece.sums_to_one else 1)
            errors.changed_side = _change_of_side(expected, actual)
        error *= error
        for axis in signal.slices:
            errors.slices[axis] = np.stack([count_by_slice(error.shape, real, axis), sum_by_slice(error, axis)])
        _finite(errors.squares)
        if _is_ranked(signal.piece, expected):
            is_near_one = expected > 1 - BOUNDED_FLOOR
            errors.top_scores = _highest(np.stack([expected[is_near_one], actual[is_near_one]]))
        return errors

    def add(self, other: Errors) -> None:
        self.slices = {axis: self.slices.get(axis, 0) + sums for axis, sums in other.slices.items()}
        self.feeds += other.feeds
        self.moved += other.moved
        if other.top_scores.size:
            self.top_scores = _highest(np.concatenate([self.top_scores, other.top_scores], axis=1))

    @property
    def count(self) -> float:
        return float(self.slices[None][0, 0])

    @property
    def squares(self) -> float:
        return float(self.slices[None][1, 0])

    @property
    def moved_share(self) -> float:
        """The share of the probability that moves, pooled over the feeds."""
        return self.moved / self.feeds / self.signal.mean_mass

    def parts(self, for_doubts: bool = False) -> Iterator[PartError]:
        """The error of the worst part of each kind. A doubt is cheap, so it also looks at a field's finest spread."""
        if not self.squares:
            return
        for axis, variance in self.signal.spreads.items():
            error = relative(self.squares / self.count, variance)
            if axis is None:
                yield PartError(View.CHANGE, error, "")
            else:
                yield PartError(View.VARIATION, error, f"along axis {axis}")
        for axis, (count, squares) in self.slices.items():
            mean_squares = squares / np.maximum(count, 1)
            size, spread, fine_spread = self.signal.slices[axis]
            if axis is None:
                yield PartError(View.VARIATION, relative(mean_squares[0], spread[0]), "around its mean")
                continue
            share = 1 if len(count) <= _MANY_PARTS else _SHARE_OF_PARTS
            yield _slice_at(share, mean_squares / (fine_spread if for_doubts else spread), View.SLICE, axis)
            # One position may amplify every error, as in attention. A field has no such excuse for a gross one.
            checks_each = axis in self.signal.piece.field_axes and not for_doubts
            yield _slice_at(1 if checks_each else share, mean_squares / size, View.SCALE, axis)

    def ties(self) -> Flips:
        """How many of the highest distinct scores are no longer distinct."""
        expected, actual = self.top_scores
        has_moved = np.abs(actual - expected) > _FP32_NOISE
        before, after = len(expected), len(np.unique(np.where(has_moved, actual, expected)))
        return Flips(before - after, before)


def _slice_at(quantile: float, ratios: Array, view: View, axis: int) -> PartError:
    rank = math.ceil(quantile * len(ratios)) - 1
    entry = np.argpartition(ratios, rank)[rank]
    return PartError(view, math.sqrt(ratios[entry]), f"entry {entry} of axis {axis}")


def _change_of_side(expected: Array, actual: Array) -> tuple[float, float] | None:
    has_fallen = (expected >= _CONFIDENT) & (actual < 0.5)
    has_risen = (expected <= 1 - _CONFIDENT) & (actual > 0.5)
    places = np.flatnonzero(has_fallen | has_risen)
    return (float(expected.flat[places[0]]), float(actual.flat[places[0]])) if places.size else None


def _is_ranked(piece: Piece, values: Array) -> bool:
    """Whether users compare these scores between samples. Those of many classes are compared within a sample."""
    has_many_classes = piece.sums_to_one and values.shape[piece.class_axis or -1] >= FEW_VALUES
    return piece.is_probability and not has_many_classes


def _highest(scores: Array) -> Array:
    _, distinct = np.unique(scores[0], return_index=True)
    return scores[:, distinct[-_TOP_SCORES:]]


def _rounds_whole_numbers(expected: Array, error: Array) -> bool:
    """Whether an index or a count is slightly off. One that is far off comes from a decision, and is an error."""
    is_rounded = (np.abs(error) >= 1) & (np.abs(error) <= np.abs(expected) * _ROUNDING)
    return bool(is_rounded.any() and (expected == np.rint(expected)).all())


def _dot(first: Array, second: Array) -> float:
    axes = list(range(first.ndim))
    return float(np.einsum(first, axes, second, axes, axes[:-1]).sum(dtype=np.float64))


def _finite(error: float) -> float:
    if not math.isfinite(error):
        raise Fault("a finite value becomes inf or NaN")
    return float(error)
