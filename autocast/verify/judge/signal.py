"""The signal in one float tensor of the original: what a user reads there, over all the verified feeds.

Each error is divided by a size that is measured here, so a trial on a few feeds has the same scale as the verdict.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autocast.base.precision import FP16
from autocast.ir.weights import Array
from autocast.verify.judge.fills import fill_threshold, real_values
from autocast.verify.judge.moments import NOTHING, Moments, Sums, moments

_SCALE_GAP = 8  # slices whose sizes differ by this factor, with none between, are of different scales
_COORDINATES_GAP, _MOST_COORDINATES = 32, 8
_LONGEST_FIELD_AXIS = 1024
_LONGEST_RECORD = 16  # along such an axis each scale is a quantity of its own, and its offset is no signal
_NEGLIGIBLE = 1e-3  # of a probability or a score
_FEWEST_VALUES = 8  # for a statistic that chance does not dominate
_FEWEST_FEEDS = 4
_CONSTANT_BELOW = 1e-5  # a variation this small beside the mean is FP32's own noise
_FINEST_VARIATION = 2.0**-10


class FeedSignal(NamedTuple):
    fill_threshold: float | None
    values: float  # the number of those that are not fills
    mean_square: float


@dataclass(frozen=True)
class AxisSignal:
    """The slices along one axis."""

    slice_sizes: Array  # for each slice, the mean square that its error is measured against
    scales: list[Array]  # the indices of the slices of each scale, if there are several scales
    scale_sizes: list[float]
    whole: Array  # marks the slices that hold only whole numbers


class _Pattern:
    """What all feeds share, such as a detector's anchors: each element's mean, while the shape stays the same."""

    def __init__(self) -> None:
        self._total: Array | None = None
        self._feeds = 0

    def add(self, tensor: Array, fill_threshold: float | None) -> None:
        real = real_values(tensor, fill_threshold)
        if real is not None:
            tensor = np.where(real, tensor, 0)
        if not self._feeds:
            self._total = tensor.astype(np.float64)
        elif self._total is not None and self._total.shape == tensor.shape:
            self._total += tensor
        else:
            self._total = None
        self._feeds += 1

    def change(self, pooled: Moments) -> float | None:
        """The variance around the pattern. ``None`` if the feeds are too few, or give the same within rounding."""
        if self._total is None or self._feeds < _FEWEST_FEEDS or pooled.count < _FEWEST_VALUES:
            return None
        flat = self._total.reshape(-1)
        shared = float(np.einsum("i,i", flat, flat)) / self._feeds
        variance = (pooled.squares - shared) / pooled.count * self._feeds / (self._feeds - 1)
        finest = pooled.mean_square * _FINEST_VARIATION**2
        return max(variance, 4 * finest) if variance > finest else None


class Signal:
    """``may_hold_whole_numbers`` says whether the graph passes indices or counts into the tensor.

    ``should_change`` says whether the feeds differ enough for the tensor to do so too.
    """

    def __init__(
        self, tensors: Iterable[tuple[int, Array]], may_hold_whole_numbers: bool = False, should_change: bool = False
    ) -> None:
        self.feeds: dict[int, FeedSignal] = {}
        self.pooled = NOTHING
        self.has_values = False
        self.may_hold_whole_numbers = may_hold_whole_numbers
        self._zeros = NOTHING  # the moments of flags: 1 where a value is zero
        self._fractions = NOTHING  # and where it is not whole
        pattern = _Pattern()
        for feed, tensor in tensors:
            self._add(feed, tensor)
            if should_change:
                pattern.add(tensor, self.feeds[feed].fill_threshold)
        self.change = pattern.change(self.pooled)  # the variance from feed to feed, if errors can be held against it

    def feed_size(self, feed: int, floor: float = 0.0) -> float:
        """The mean square that one feed's error is measured against: its own, unless that is near zero."""
        _, count, own = self.feeds[feed]
        # A few values may be near zero by chance. Many are so only if the feed holds nothing, as a blank page does.
        share = max(0.5 / math.sqrt(max(count, 1)), 1 / 32)
        blank = min(self.pooled.mean_square / 32**2, _NEGLIGIBLE**2)
        return max(own, self._usual * share**2, blank, floor)

    @property
    def is_all_whole(self) -> bool:
        return self.may_hold_whole_numbers and not self._fractions.total

    @cached_property
    def variation(self) -> float | None:
        """The variance to measure errors against; ``None`` if the values are too few, or constant."""
        return _usable_variance(self.pooled.variance, self.pooled.mean_square, self.pooled.count)

    @cached_property
    def row_variation(self) -> float | None:
        """The same, about the mean of each row along the last axis."""
        width = self.pooled.shape[-1] if self.pooled.shape else 1
        return _usable_variance(self.pooled.row_variance, self.pooled.mean_square, width)

    @cached_property
    def axes(self) -> dict[int, AxisSignal]:
        return {axis: self._axis(axis) for axis in self.pooled.slices if self.pooled.squares}

    @cached_property
    def _usual(self) -> float:
        """The mean square of a typical feed. The upper quartile ignores both blank feeds and a few huge ones."""
        sizes = [feed.mean_square for feed in self.feeds.values() if feed.values]
        return float(np.quantile(sizes, 0.75, method="lower")) if sizes else 0.0

    def _add(self, feed: int, tensor: Array) -> None:
        threshold = fill_threshold(tensor)
        real = real_values(tensor, threshold)
        own = moments(tensor, counted=real)
        self.feeds[feed] = FeedSignal(threshold, own.count, own.mean_square)
        self.pooled += own
        self.has_values |= bool(tensor.size)
        zeros = tensor == 0
        if zeros.any():
            self._zeros += moments(zeros)
        if self.may_hold_whole_numbers:
            self._fractions += moments(tensor != np.rint(tensor), counted=real)

    def _axis(self, axis: int) -> AxisSignal:
        sums = self.pooled.slices[axis]
        overall = self.pooled.mean_square
        non_zero = sums.count - _totals(self._zeros, axis)
        # A slice with few values, few that are not zero, or only repeats of one, may be small by chance.
        distinct = non_zero / len(self.feeds) if _only_repeats(sums) else non_zero
        by_chance = overall * 0.25 ** np.clip(distinct, 0, 64)
        varying = np.maximum(sums.variance, sums.mean_square / 64)
        whole = self.may_hold_whole_numbers & (_totals(self._fractions, axis) == 0) & (non_zero >= 1)

        floored = np.maximum(sums.mean_square, np.maximum(by_chance, min(overall / 64**2, _NEGLIGIBLE**2)))
        scales = _split_by_scale(floored)
        if _is_field_axis(self.pooled.shape, axis):
            sizes = np.maximum(varying, np.maximum(by_chance, min(overall / 64**2, FP16.smallest_normal**2)))
        else:
            sizes = np.where(sums.count < _FEWEST_VALUES, np.inf, np.maximum(varying, overall / 16))
            if not _has_coordinates(floored, scales):
                return AxisSignal(sizes, [], [], np.zeros_like(whole))
        return AxisSignal(sizes, scales, [self._scale_size(axis, scale, floored) for scale in scales], whole)

    def _scale_size(self, axis: int, scale: Array, floored: Array) -> float:
        sums = self.pooled.slices[axis]
        count = max(float(sums.count[scale].sum()), 1)
        size = float(floored[scale].mean())
        offset = (float(sums.total[scale].sum()) / count) ** 2
        if len(floored) > _LONGEST_RECORD:
            return size
        return _usable_variance(size - offset, size, count) or size


def _only_repeats(sums: Sums) -> bool:
    """Whether nine in ten of many slices hardly vary, as when all feeds are copies of one sample."""
    is_live = sums.squares > 0
    is_varying = sums.variance > sums.mean_square / 32**2
    return bool(is_live.sum() > _LONGEST_RECORD and is_varying.sum() < is_live.sum() / 10)


def _totals(flags: Moments, axis: int) -> Array | float:
    return flags.slices[axis].total if axis in flags.slices else 0.0


def _usable_variance(variance: float, mean_square: float, count: float) -> float | None:
    if count < _FEWEST_VALUES or variance <= mean_square * _CONSTANT_BELOW**2:
        return None
    return max(variance, mean_square * _FINEST_VARIATION**2)


def _is_field_axis(shape: tuple[int, ...], axis: int) -> bool:
    """Whether the slices along the axis may be different quantities, and not just places or moments.

    A dark row of an image or a pause in speech is small without being a quantity of its own.
    """
    if shape[axis] > _LONGEST_FIELD_AXIS:
        return False
    if len(shape) <= 3 or (axis == len(shape) - 1 and shape[axis] <= _FEWEST_VALUES):
        return True
    is_channels_last = len(shape) > 4 or shape[1] == shape[2] != shape[3] or shape[3] <= _FEWEST_VALUES < shape[1]
    if len(shape) > 4 and axis == 1:
        return True
    return axis == (len(shape) - 1 if is_channels_last else 1)


def _has_coordinates(mean_squares: Array, scales: list[Array]) -> bool:
    """Whether a few slices dwarf all the others, as a box in pixels does its scores, on whichever axis."""
    if not scales or len(mean_squares) > _LONGEST_FIELD_AXIS or len(scales[-1]) > _MOST_COORDINATES:
        return False
    return bool(mean_squares[scales[-1]].min() > mean_squares[scales[0]].max() * _COORDINATES_GAP**2)


def _split_by_scale(mean_squares: Array) -> list[Array]:
    order = np.argsort(mean_squares, kind="stable")
    ordered = mean_squares[order]
    starts = np.flatnonzero(ordered[1:] > ordered[:-1] * _SCALE_GAP**2) + 1
    return [np.sort(indices) for indices in np.split(order, starts)] if starts.size else []
