"""The one statistic: the error of a part of a piece, against that part's own spread."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autocast.analysis.pieces import Piece
from autocast.base.precision import BF16
from autocast.ir.weights import Array
from autocast.verify.judge.flips import Flips
from autocast.verify.judge.signal import BOUNDED_FLOOR, FEW_VALUES, Signal, count_by_slice, sum_by_slice
from autocast.verify.judge.verdict import View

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
