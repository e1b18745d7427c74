"""Feeds that are derived from one of the user's, to see how the model answers inputs that calibration lacks."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from autocast.analysis.numerics.magnitude import HEADROOM
from autocast.base.arrays import Feed
from autocast.ir.weights import Array

SMALLER = 1 / 1024  # chosen: 60 dB, from speech to the noise floor of a recording
_ALIKE = 1 / 64  # chosen: the share of their differences that rows keep


class DerivedFeeds(NamedTuple):
    larger: Feed
    smaller: Feed
    alike: Feed  # each row is near the first, and inputs of one shape are near each other
    flat: Feed  # each value is near the first of its row


def signals_in(feed: Feed, inputs: Container[str]) -> dict[str, Array]:
    """Return those of these inputs that hold a float signal. Masks of zeros and ones are not signals."""
    return {name: array for name, array in feed.items() if name in inputs and _is_a_signal(array)}


def derived_feeds(feed: Feed, signals: dict[str, Array]) -> DerivedFeeds:
    """Return four copies of the feed, each with its ``signals`` varied in one way."""
    first_rows = {array.shape: array[(0,) * (array.ndim - 1)] for array in reversed(signals.values())}
    with np.errstate(all="ignore"):
        return DerivedFeeds(
            larger=feed | {name: array * np.float32(HEADROOM) for name, array in signals.items()},
            smaller=feed | {name: array * np.float32(SMALLER) for name, array in signals.items()},
            alike=feed | {name: _towards(first_rows[array.shape], array) for name, array in signals.items()},
            flat=feed | {name: _towards(array[..., :1], array) for name, array in signals.items()},
        )


def _is_a_signal(array: object) -> bool:
    if not isinstance(array, np.ndarray) or array.dtype != np.float32 or not array.ndim:
        return False
    return bool(np.isfinite(array).all() and not np.isin(array, (0, 1)).all())


def _towards(goal: Array, array: Array) -> Array:
    nearer: Array = goal + (array - goal) * np.float32(_ALIKE)
    return nearer
