"""Measures a float tensor's error, and looks at it in the ways that one relative error is blind to."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autocast.data.inputs import show
from autocast.ir.weights import Array
from autocast.verify.judge.fills import real_values
from autocast.verify.judge.moments import NOTHING, Moments, moments
from autocast.verify.judge.signal import AxisSignal, Signal
from autocast.verify.judge.verdict import View

# The multiple of the tolerance that each view allows. Finer views show larger errors in sound models too.
ALLOWANCE = {
    View.OVERALL: 1,
    View.VARIATION: 1.5,
    View.SCALE: 2,
    View.FILLS: 2,
    View.WORST_FEED: 10,
    View.FLIPS: 10,
    View.CHANGE: 10,
    View.SLICE: 16,
}
_SLIGHT_AND_CLEAR = (0.005, 0.015)
_ALLOWANCE_IF_SLIGHT = 8
_GROSS = 0.4  # such an error hides the change between feeds
_ROUNDING = 2.0**-7  # the largest relative change that rounding to either format makes
_MOST_RANGES_SHOWN = 4


class Difference(NamedTuple):
    """Of one tensor on one feed."""

    errors: Moments = NOTHING  # of the differences, without the fill values
    fill_error: float = 0.0  # the largest relative change of a fill value
    fault: str | None = None


def allowance(view: View, error: float) -> float:
    """The multiple of the tolerance that this view of an error is held to.

    Sound models with an offset, as in logits, have several times their overall error against their variation.
    That misleads nobody while it is a fraction of a percent, so such an error is held to a looser multiple.
    How much an output changes between feeds depends on how alike they are, so only a gross error counts there.
    """
    if view is View.CHANGE:
        return ALLOWANCE[view] * max(_GROSS / max(error, 1e-3), 1) ** 3
    if view is View.VARIATION:
        return float(np.interp(error, _SLIGHT_AND_CLEAR, [_ALLOWANCE_IF_SLIGHT, ALLOWANCE[view]]))
    return ALLOWANCE[view]


class Sighting(NamedTuple):
    view: View
    error: float
    detail: str


def difference(expected: Array, actual: Array, signal: Signal, feed: int) -> Difference:
    if expected.shape != actual.shape:
        return Difference(fault=f"its shape changes from {show(expected.shape)} to {show(actual.shape)}")
    real = real_values(expected, signal.feeds[feed].fill_threshold)
    errors = moments(actual, minus=expected, counted=real)
    if not math.isfinite(errors.squares):
        return Difference(fault="a finite value becomes inf or NaN")
    if signal.may_hold_whole_numbers and _rounds_whole_numbers(expected, actual, signal):
        return Difference(fault="a whole number is rounded to another")
    if real is None:
        return Difference(errors)
    return _with_fills(errors, expected[~real].astype(np.float64), actual[~real].astype(np.float64))


def relative(mean_square: float, size: float) -> float:
    """A root mean square error, relative to a signal with the mean square ``size``."""
    return math.sqrt(mean_square / max(size, 1e-300)) if mean_square else 0.0


def finer_views(errors: Moments, signal: Signal, has_classes: bool) -> Iterator[Sighting]:
    """What the errors of one or several feeds look like against the signal's variation, scales and slices."""
    if not errors.squares:
        return
    if signal.variation is not None:
        yield Sighting(View.VARIATION, relative(errors.mean_square, signal.variation), "around its mean")
    if has_classes and signal.row_variation is not None:
        yield Sighting(View.VARIATION, relative(errors.row_variance, signal.row_variation), "within each row")
    if signal.change is not None:
        yield Sighting(View.CHANGE, relative(errors.mean_square, signal.change), "")
    for axis, axis_signal in signal.axes.items():
        if axis in errors.slices:
            yield from _axis_views(errors, axis, axis_signal)


def _axis_views(errors: Moments, axis: int, signal: AxisSignal) -> Iterator[Sighting]:
    sums = errors.slices[axis]
    by_slice = sums.mean_square / signal.slice_sizes
    worst = int(by_slice.argmax())
    yield Sighting(View.SLICE, math.sqrt(by_slice[worst]), f"entry {worst} of axis {axis}")
    for indices, size in zip(signal.scales, signal.scale_sizes, strict=True):
        mean_square = sums.squares[indices].sum() / max(sums.count[indices].sum(), 1)
        yield Sighting(View.SCALE, relative(mean_square, size), f"{_describe(indices)} of axis {axis}")


def _describe(indices: Array) -> str:
    """Sorted indices as text, such as "entries 0 to 3, 7"."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs[:_MOST_RANGES_SHOWN]]
    more = " and more" if len(runs) > _MOST_RANGES_SHOWN else ""
    return f"{'entry' if len(indices) == 1 else 'entries'} {', '.join(texts)}{more}"


def _with_fills(errors: Moments, expected: Array, actual: Array) -> Difference:
    """Add what became of the fill values. Where the original has NaN, nothing is required."""
    infinite = np.isinf(expected)
    if (actual[infinite] != expected[infinite]).any():
        return Difference(fault="an infinity becomes NaN, changes its sign or becomes finite")
    masks = np.isfinite(expected)
    if not np.isfinite(actual[masks]).all():
        return Difference(fault="a finite value becomes inf or NaN")
    return Difference(errors, float(np.abs(actual[masks] / expected[masks] - 1).max(initial=0)))


def _rounds_whole_numbers(expected: Array, actual: Array, signal: Signal) -> bool:
    """Whether an index or a count is slightly off. One that is far off comes from a decision, and is an error."""
    pairs = [(expected, actual)] if signal.is_all_whole else []
    for axis, axis_signal in signal.axes.items():
        if axis_signal.whole.any():
            pairs.append((expected.compress(axis_signal.whole, axis), actual.compress(axis_signal.whole, axis)))
    for whole, changed in pairs:
        with np.errstate(invalid="ignore"):
            change = np.abs(changed - whole)
        if ((change >= 1) & (change <= np.abs(whole) * _ROUNDING)).any():
            return True
    return False


def relative_error(expected: Array, actual: Array) -> float:
    """The overall error of one tensor on its own; for integers, the share that differs."""
    if expected.shape != actual.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return np.count_nonzero(expected != actual) / max(expected.size, 1)
    signal = Signal([(0, expected)])
    found = difference(expected, actual, signal, 0)
    return math.inf if found.fault else relative(found.errors.mean_square, signal.feed_size(0))
