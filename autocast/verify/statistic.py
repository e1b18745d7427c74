"""The arithmetic of verification: how large the error in one piece of an output is, and relative to what.

One relative L2 error per output hides real damage. Temperatures of 290 +- 1 that are all rounded to 290 are off by
0.3%, and yet the whole signal is gone. One broken channel among a thousand hardly moves the total. So each piece of
an output (see ``pieces.py``) is also judged in *parts*, and always by the same formula:

    error of a part = sqrt(mean squared error in the part / variance of the original in that part)

A part is one slice (an entry of an axis, over all feeds), the variation along an axis, or the change from feed to feed.

``PieceScale`` holds the denominators. It is measured once, on the original and over all the verified feeds, so a
search's trial on four feeds has the same scale as the final verdict. ``PieceErrors`` holds the numerators of one
converted model. Integer outputs and decisions such as ArgMax have no variance, so their changed results are counted,
as ``Flips``. This file only measures: ``judge.py`` applies the limits, and ``docs/verdict.md`` lists them.

Axes are counted from the end, and the axis ``None`` stands for the whole tensor.
A ``valid`` argument is what ``valid_elements`` returns.
"""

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

# The smallest difference between probabilities that matters. Chosen: users set no threshold much finer than this.
_PROBABILITY_RESOLUTION = 0.02
# Chosen: the variance of fewer values than this is mostly chance.
_MIN_VALUES = 8
# The least scale of a part, as a share of its piece's root mean square.
# Measured: a pause or a dead channel below it holds only the error that spills over from the other parts.
_MIN_SHARE_OF_PIECE = 1 / 30
# A standard deviation below this share of the root mean square is FP32's own rounding, so the values are constant.
_CONSTANT_BELOW = 1e-5
# The quantile of the feeds' mean squares that counts as typical. Chosen: it ignores blank feeds and a few huge ones.
_TYPICAL_FEED = 0.75
# Among more slices than this, only the best 95% must pass. Measured: some of so many vary little by chance.
_MANY_SLICES, _SHARE_OF_SLICES = 32, 0.95
# Chosen: for a score of 0.8 to cross one half, its logit must move by 1.4, which no near tie explains.
_CONFIDENT_SCORE = 0.8
# How many of the highest scores are checked for ties. Chosen: about as many as a user looks at.
_TOP_SCORES = 100
# If a piece's mean square lies between this and its inverse, FP32 can hold the squares of its errors.
_FP32_SQUARES = 1e12
# Chosen: two FP32 kernels differ by this much in a score near 1.
_FP32_NOISE = 2 * float(np.finfo(np.float32).eps)
# The largest relative change that rounding to either 16-bit format makes.
_MAX_ROUNDING = 2.0 ** (1 - BF16.significant_bits)
# How many of an array's most frequent outcomes are counted. It bounds the memory that token ids take.
_MAX_OUTCOMES = 64


class FaultError(Exception):
    """A difference that no tolerance allows, such as a new NaN. The message becomes part of the finding."""


def relative(mean_squared_error: float, mean_square: float) -> float:
    """Return the root of the ratio of the two. It is 0 without an error, even if the signal is 0 too."""
    return math.sqrt(mean_squared_error / max(mean_square, sys.float_info.min)) if mean_squared_error else 0.0


def relative_error(expected: Array, actual: Array) -> float:
    """Return the relative L2 error where ``expected`` is finite. For integers, return the share that differs."""
    if expected.shape != actual.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return np.count_nonzero(expected != actual) / max(expected.size, 1)
    is_finite = np.isfinite(expected)
    wanted = expected[is_finite].astype(np.float64)
    squares = float(np.square(actual[is_finite] - wanted).sum())
    return relative(squares, float(np.square(wanted).sum())) if math.isfinite(squares) else math.inf


def valid_elements(unpacked: Unpacked) -> Array | None:
    """Mark the elements that belong to the piece and are neither inf, NaN nor a mask value.

    Return ``None`` if all elements are valid, which is the common case and spares the callers a pass over the array.
    """
    piece, values, selected = unpacked
    if piece is None:
        return np.zeros(values.shape, bool)
    lowest = MASK_LEVEL if piece.may_hold_masks else -np.inf
    if values.min(initial=0) > lowest and values.max(initial=0) < np.inf:
        return selected
    valid: Array = (values > lowest) & (values < np.inf)
    return valid if selected is None else valid & selected


def mask_error(expected: Array, actual: Array) -> float:
    """Return the largest relative change among masks and fill values. A NaN of the original may become anything."""
    is_infinite, is_finite = np.isinf(expected), np.isfinite(expected)
    if (actual[is_infinite] != expected[is_infinite]).any():
        raise FaultError("an infinity becomes NaN, changes its sign or becomes finite")
    wanted = expected[is_finite].astype(np.float64)
    changes = np.abs(actual[is_finite] - wanted) / np.maximum(np.abs(wanted), 1)
    return _require_finite(changes.max(initial=0))


def _require_finite(error: float) -> float:
    if not math.isfinite(error):
        raise FaultError("a finite value becomes inf or NaN")
    return float(error)


# The denominators: the magnitude and the variances of the original


class _SliceScales(NamedTuple):
    """Vectors with a denominator for each slice along one axis. An infinite entry turns that slice's check off."""

    mean_square: Array
    variance: Array  # but at least a share of the average slice's variance
    strict_variance: Array  # without that lower bound, if each slice has weights of its own


class PieceScale:
    """What the errors of one piece are divided by. Call ``add`` with the original's values, and then ``finish``.

    ``input_diversity`` is the share of the inputs' variance that lies between the feeds. Variances from feed to feed
    are divided by it. Otherwise the frames of a still camera, whose outputs hardly change, would fail a sound model.
    """

    def __init__(self, piece: Piece, input_diversity: float) -> None:
        self.piece = piece
        self.count = self.squares = 0.0  # the number of valid elements on all feeds, and the sum of their squares
        # Set by `finish`: the variance along each axis, and under None that of an element from feed to feed.
        self.variances: dict[int | None, float] = {}
        self._input_diversity = input_diversity or 1.0
        self._min_variance = _PROBABILITY_RESOLUTION**2 if piece.is_bounded else 0.0
        self._first_shape: Shape = ()
        self._feeds: dict[int, tuple[float, float]] = {}  # each feed's count and mean square
        self._probability_sums: dict[int, float] = {}  # by feed
        # By axis: the squared deviations of the rows along it from their own means, and their degrees of freedom.
        self._row_sums: dict[int, Array] = {}
        # By axis, for each slice: its count, sum and sum of squares, and the squares that each feed's mean explains.
        self._slice_sums: dict[int | None, Array] = {}
        # Each element's sum and count over the feeds, or None once two feeds differ in shape.
        self._element_sums: tuple[Array, Array | int] | None = None

    def add(self, feed: int, values: Array, valid: Array | None) -> None:
        """Add the original's values on one feed. At least one of them must be valid."""
        count = float(values.size if valid is None else np.count_nonzero(valid))
        values = values.astype(np.float64)
        if valid is not None:
            values = np.where(valid, values, 0)
        if not self._feeds:
            self._first_shape = values.shape
            axes = [axis for axis in range(-values.ndim, 0) if values.shape[axis] > 1]
            self._slice_sums = dict.fromkeys([None, *axes], np.zeros(()))
            self._element_sums = np.zeros(values.shape), 0
        squares = values * values
        total_squares = float(squares.sum())
        self._add_rows(values, valid, total_squares, count)
        self._add_slices(values, valid, squares)
        self._add_elements(values, valid)
        self._feeds[feed] = count, total_squares / count
        if self.piece.is_probability:
            # Where all scores are near zero, each counts as 0.02, but all together as no more than one detection.
            least_sum = min(_PROBABILITY_RESOLUTION * count, 1.0)
            self._probability_sums[feed] = max(float(np.abs(values).sum()), least_sum)
        self.count += count
        self.squares += total_squares

    def finish(self) -> None:
        """Compute ``variances`` after the last feed. Directions in which the piece is constant get none."""
        variances: dict[int | None, float] = {}
        for axis, (squares, degrees_of_freedom) in self._row_sums.items():
            variances[axis] = squares / degrees_of_freedom
        if self._element_sums is not None:
            total, count = self._element_sums
            degrees_of_freedom = self.count - np.count_nonzero(np.broadcast_to(count, total.shape))
            if degrees_of_freedom >= _MIN_VALUES - 1:
                variances[None] = (self.squares - _squares_of_means(total, count)) / degrees_of_freedom
            self._element_sums = None  # they are as large as the output
        fp32_noise = self.squares / self.count * _CONSTANT_BELOW**2
        for direction, variance in variances.items():
            if variance > fp32_noise:
                diversity = self._input_diversity if direction is None else 1
                self.variances[direction] = max(variance / diversity, self._min_variance)

    def mean_square_on(self, feed: int) -> float:
        """Return the denominator of one feed's error: its own mean square, but at least a share of a typical feed's.

        A single value may be near zero by chance, so it counts as at least half the typical magnitude. Many values are
        near zero only if the feed is blank, so that share falls with their number, down to 1/30.
        """
        count, mean_square = self._feeds[feed]
        least_share = max(1 / (4 * count), _MIN_SHARE_OF_PIECE**2)
        return max(mean_square, self._typical_mean_square * least_share)

    def probability_sum_on(self, feed: int) -> float:
        """Return the sum of one feed's probabilities, but at least the average feed's, since a feed may be blank."""
        return max(self._probability_sums[feed], self.mean_probability_sum)

    @cached_property
    def mean_probability_sum(self) -> float:
        return math.fsum(self._probability_sums.values()) / len(self._probability_sums)

    @cached_property
    def slices(self) -> dict[int | None, _SliceScales]:
        """The slices' denominators, for each axis that has the same length on all feeds."""
        return {axis: self._scales_along(axis) for axis in self._slice_sums}

    @cached_property
    def _typical_mean_square(self) -> float:
        nonzero = [mean_square for _, mean_square in self._feeds.values() if mean_square]
        return float(np.quantile(nonzero, _TYPICAL_FEED, method="lower")) if nonzero else 0.0

    def _add_rows(self, values: Array, valid: Array | None, squares: float, count: float) -> None:
        for axis in range(-values.ndim, 0):
            if values.shape[axis] < _MIN_VALUES:
                continue
            totals = values.sum(axis)
            counts = values.shape[axis] if valid is None else valid.sum(axis)
            degrees_of_freedom = count - np.count_nonzero(np.broadcast_to(counts, totals.shape))
            if degrees_of_freedom >= count / 2:  # masks may leave rows of one element, which have no variance
                deviations = squares - _squares_of_means(totals, counts)
                self._row_sums[axis] = self._row_sums.get(axis, 0) + np.array([deviations, degrees_of_freedom])

    def _add_slices(self, values: Array, valid: Array | None, squares: Array) -> None:
        first_shape = self._first_shape
        for axis, sums in list(self._slice_sums.items()):
            if axis is not None and (values.ndim != len(first_shape) or values.shape[axis] != first_shape[axis]):
                del self._slice_sums[axis]
                continue
            count, total = _count_by_slice(values.shape, valid, axis), _sum_by_slice(values, axis)
            squares_of_mean = total**2 / np.maximum(count, 1)
            self._slice_sums[axis] = sums + np.stack([count, total, _sum_by_slice(squares, axis), squares_of_mean])

    def _add_elements(self, values: Array, valid: Array | None) -> None:
        if self._element_sums is None or values.shape != self._first_shape:
            self._element_sums = None
            return
        total, count = self._element_sums
        total += values
        self._element_sums = total, count + (1 if valid is None else valid.astype(np.int32))

    def _scales_along(self, axis: int | None) -> _SliceScales:
        """Split each slice's variance into the shares within and between feeds, and correct the second."""
        count, total, squares, squares_of_means = self._slice_sums[axis]
        has_enough = count >= _MIN_VALUES
        count = np.maximum(count, 1)
        squared_mean = (total / count) ** 2
        within_feeds = np.maximum(squares - squares_of_means, 0) / count
        between_feeds = np.maximum(squares_of_means / count - squared_mean, 0)
        varies = has_enough & (within_feeds + between_feeds > squared_mean * _CONSTANT_BELOW**2)
        variance = within_feeds + between_feeds / self._input_diversity
        is_field = varies & (axis in self.piece.field_axes)

        def bounded_below(scales: Array, is_checked: Array, has_own_scale: Array | bool) -> Array:
            # A field may rightly be far smaller than its neighbours. It counts as dead only below FP16's normal range.
            shared_bound = scales.mean() * _MIN_SHARE_OF_PIECE**2
            bounds = np.where(has_own_scale, min(shared_bound, FP16.smallest_normal**2), shared_bound)
            bounded = np.maximum(scales, bounds).clip(self._min_variance)
            return np.where(is_checked & (scales + bounds > 0), bounded, np.inf)

        return _SliceScales(
            mean_square=bounded_below(squared_mean + variance, has_enough, is_field),
            variance=bounded_below(variance, varies, False),
            strict_variance=bounded_below(variance, varies, is_field),
        )


def _sum_by_slice(values: Array, axis: int | None) -> Array:
    """Return a sum for each entry of the axis."""
    others = tuple(other for other in range(-values.ndim, 0) if other != axis)
    return np.reshape(values.sum(others), -1).astype(np.float64)


def _count_by_slice(shape: Shape, valid: Array | None, axis: int | None) -> Array:
    """Return the number of valid elements for each entry of the axis."""
    if valid is not None:
        return _sum_by_slice(valid, axis)
    length = 1 if axis is None else shape[axis]
    return np.full(length, math.prod(shape) / length)


def _squares_of_means(totals: Array, counts: Array | int) -> float:
    """Return the sum of count * mean^2 over some groups. The rest of their sum of squares is variance within them."""
    return float((totals * totals / np.maximum(counts, 1)).sum())


# The numerators: the errors of a converted model


class PartError(NamedTuple):
    """The relative error of one part of a piece."""

    view: View
    error: float
    where: str  # such as "entry 3 of axis -1"


@dataclass
class PieceErrors:
    """The errors of one piece. ``of`` measures them on one feed, and ``add`` pools several feeds."""

    scale: PieceScale
    slices: dict[int | None, Array] = field(default_factory=dict)  # by axis: each slice's count and squared error
    top_scores: Array = field(default_factory=lambda: np.zeros((2, 0)))  # scores near 1: an expected and an actual row
    feeds: int = 0
    moved: float = 0.0  # for probabilities, the sum of their absolute changes
    # The remaining fields describe one feed, and are not pooled.
    error_dot_expected: float = 0.0
    expected_squares: float = 0.0
    crossing: tuple[float, float] | None = None  # a confident score that crossed one half: expected and actual

    @staticmethod
    def of(scale: PieceScale, expected: Array, actual: Array, valid: Array | None) -> PieceErrors:
        """Compare the piece's values on one feed. Raise ``FaultError`` for an overflow or a rounded index."""
        piece = scale.piece
        if valid is not None:
            expected, actual = np.where(valid, expected, 0), np.where(valid, actual, 0)
        fits_fp32 = 1 / _FP32_SQUARES < scale.squares / scale.count < _FP32_SQUARES
        expected = expected.astype(np.result_type(expected, np.float32 if fits_fp32 else np.float64), copy=False)
        error = np.asarray(actual - expected)
        if piece.is_whole and _rounds_whole_numbers(expected, error):
            raise FaultError("a whole number is rounded to another")
        errors = PieceErrors(scale, feeds=1)
        errors.error_dot_expected = _dot(expected, error)
        errors.expected_squares = _dot(expected, expected)
        if piece.is_probability:
            # In a Softmax one class gains what another loses, and the two changes count as one move.
            errors.moved = float(np.abs(error).sum(dtype=np.float64)) / (2 if piece.sums_to_one else 1)
            errors.crossing = _first_confident_crossing(expected, actual)
        error *= error
        for axis in scale.slices:
            errors.slices[axis] = np.stack([_count_by_slice(error.shape, valid, axis), _sum_by_slice(error, axis)])
        _require_finite(errors.squares)

        # Ties matter where users rank samples by a score. The scores of many classes are compared within a sample.
        has_many_classes = piece.sums_to_one and expected.shape[piece.class_axis or -1] >= _MIN_VALUES
        if piece.is_probability and not has_many_classes:
            is_near_one = expected > 1 - _PROBABILITY_RESOLUTION
            errors.top_scores = _highest_distinct(np.stack([expected[is_near_one], actual[is_near_one]]))
        return errors

    def add(self, other: PieceErrors) -> None:
        self.slices = {axis: self.slices.get(axis, 0) + sums for axis, sums in other.slices.items()}
        self.feeds += other.feeds
        self.moved += other.moved
        if other.top_scores.size:
            self.top_scores = _highest_distinct(np.concatenate([self.top_scores, other.top_scores], axis=1))

    @property
    def count(self) -> float:
        """The number of valid elements."""
        return float(self.slices[None][0, 0])

    @property
    def squares(self) -> float:
        """The sum of the squared errors."""
        return float(self.slices[None][1, 0])

    @property
    def moved_share(self) -> float:
        """The error of probabilities: the sum of their absolute changes, over the sum of the original's."""
        return self.moved / self.feeds / self.scale.mean_probability_sum

    def worst_parts(self, for_warnings: bool = False) -> Iterator[PartError]:
        """Yield the error of the worst part of each kind, along each axis.

        A warning fails no model, so with ``for_warnings`` a field is measured against its own variance, however small.
        """
        if not self.squares:
            return
        for axis, variance in self.scale.variances.items():
            error = relative(self.squares / self.count, variance)
            if axis is None:
                yield PartError(View.CHANGE, error, "")
            else:
                yield PartError(View.VARIATION, error, f"along axis {axis}")
        for axis, (count, squares) in self.slices.items():
            errors = squares / np.maximum(count, 1)
            scales = self.scale.slices[axis]
            if axis is None:
                yield PartError(View.VARIATION, relative(errors[0], scales.variance[0]), "around its mean")
                continue
            quantile = 1 if len(count) <= _MANY_SLICES else _SHARE_OF_SLICES
            variances = scales.strict_variance if for_warnings else scales.variance
            yield _slice_at_quantile(quantile, errors / variances, View.SLICE, axis)
            # A few positions may amplify every error, as in attention, so the worst of many are let off.
            # But check every field against its magnitude, since each has its own weights.
            if axis in self.scale.piece.field_axes and not for_warnings:
                quantile = 1
            yield _slice_at_quantile(quantile, errors / scales.mean_square, View.SCALE, axis)

    def ties(self) -> Flips:
        """Count how many of the highest distinct scores become equal to another, by more than FP32's own noise."""
        expected, actual = self.top_scores
        has_moved = np.abs(actual - expected) > _FP32_NOISE
        still_distinct = len(np.unique(np.where(has_moved, actual, expected)))
        return Flips(len(expected) - still_distinct, len(expected))


def _slice_at_quantile(quantile: float, squared_errors: Array, view: View, axis: int) -> PartError:
    rank = math.ceil(quantile * len(squared_errors)) - 1
    entry = np.argpartition(squared_errors, rank)[rank]
    return PartError(view, math.sqrt(squared_errors[entry]), f"entry {entry} of axis {axis}")


def _first_confident_crossing(expected: Array, actual: Array) -> tuple[float, float] | None:
    """Return both values of the first score that was far from one half, and is now on its other side."""
    has_fallen = (expected >= _CONFIDENT_SCORE) & (actual < 0.5)
    has_risen = (expected <= 1 - _CONFIDENT_SCORE) & (actual > 0.5)
    places = np.flatnonzero(has_fallen | has_risen)
    return (float(expected.flat[places[0]]), float(actual.flat[places[0]])) if places.size else None


def _highest_distinct(scores: Array) -> Array:
    """Keep the columns with the highest distinct values in the first row."""
    _, distinct = np.unique(scores[0], return_index=True)
    return scores[:, distinct[-_TOP_SCORES:]]


def _rounds_whole_numbers(expected: Array, error: Array) -> bool:
    """Return whether an index or a count is off by a rounding, as when 2049 becomes 2048 in FP16.

    A number that is further off comes from a changed decision, and counts as an ordinary error.
    """
    is_rounded = (np.abs(error) >= 1) & (np.abs(error) <= np.abs(expected) * _MAX_ROUNDING)
    return bool(is_rounded.any() and (expected == np.rint(expected)).all())


def _dot(first: Array, second: Array) -> float:
    """Return the dot product of two tensors without a temporary copy. The rows' sums are added in FP64."""
    axes = list(range(first.ndim))
    return float(np.einsum(first, axes, second, axes, axes[:-1]).sum(dtype=np.float64))


# Changed results of decisions, and changed integers


class Flips(NamedTuple):
    """How many of some discrete results differ from the original's."""

    flipped: float  # a fraction if a TopK's pick only changes its rank
    total: int

    def rate(self, minority_share: float) -> float:
        """Return a lower confidence bound of the flips, as a share of the results that are not the commonest outcome.

        An alarm that fires once in a thousand is lost if a thousandth of its results flip, so the total is the wrong
        base. The root of a count has a standard error of one half, so subtracting 1 from it takes off two of those.
        """
        lower_bound = max(math.sqrt(self.flipped) - 1, 0) ** 2
        return lower_bound / max(self.total * minority_share, _MIN_VALUES)


def minority_share(results: Iterable[Array]) -> float:
    """Return the share of all these elements that differ from the commonest one, or 1 if there are none."""
    counts: Counter[object] = Counter()
    total = 0
    for array in results:
        total += array.size
        if array.dtype == bool:  # np.unique would sort a whole segmentation mask
            true = int(np.count_nonzero(array))
            counts.update({True: true, False: array.size - true})
            continue
        outcomes, repeats = np.unique(array, return_counts=True)
        commonest = np.argsort(-repeats)[:_MAX_OUTCOMES]
        counts.update(dict(zip(outcomes[commonest].tolist(), repeats[commonest].tolist(), strict=True)))
    return 1 - max(counts.values()) / total if total else 1.0


def count_flips(decision: Node, expected: Array, actual: Array) -> Flips:
    """Count the results of a decision that differ. Those of NonZero and NonMaxSuppression are compared as sets."""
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
    """Count a TopK's flips. An index that drops out counts as 1, and one that moves from rank 4 to 5 as 1/5."""
    axis = top_k.attribute("axis", -1)
    length = expected.shape[axis]
    # When both lists are sorted together, an index that is in both lies beside itself, with the expected one first.
    picks = np.moveaxis(np.concatenate([expected, actual], axis), axis, -1)
    order = np.argsort(picks, kind="stable")
    is_in_both = np.diff(np.take_along_axis(picks, order, -1)) == 0
    old_rank = order[..., :-1][is_in_both] + 1
    new_rank = order[..., 1:][is_in_both] + 1 - length
    moves = np.abs(old_rank - new_rank) / np.maximum(old_rank, new_rank).clip(1)
    return float(expected.size - len(moves) + moves.sum() * top_k.attribute("sorted", 1))
