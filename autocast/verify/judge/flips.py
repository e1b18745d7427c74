"""Counts the choices that fall the other way, against the rarer outcome."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from autocast.ir.node import Node
from autocast.ir.weights import Array

_FORGIVEN_FLIPS = 2  # so that a near tie among a handful of samples proves nothing
_FEWEST_RARE_CHOICES = 5
_RAREST_SHARE = 1e-4
_MOST_OUTCOMES = 64  # only the commonest outcomes of each feed can be the commonest of all


class Flips(NamedTuple):
    flipped: int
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
    """An alarm that fires once in a thousand is lost by flipping a thousandth, so the rarer outcome is the base."""
    base = max(flips.total * max(rare_share, _RAREST_SHARE), min(flips.total, _FEWEST_RARE_CHOICES), 1)
    return max(flips.flipped - _FORGIVEN_FLIPS, 0) / base


def picks_a_set(decision: Node) -> bool:
    """Whether the decision gives the indices of its picks, which are all rare outcomes already."""
    return decision.operator.is_filter or decision.op == "TopK"


def count_flips(decision: Node, expected: Array, actual: Array) -> Flips:
    """The order of near-equal picks does not count."""
    if decision.operator.is_filter:
        if decision.op == "NonZero":
            expected, actual = expected.T, actual.T
        expected_picks = set(map(tuple, expected.tolist()))
        actual_picks = set(map(tuple, actual.tolist()))
        return Flips(len(expected_picks ^ actual_picks), len(expected_picks | actual_picks))
    if expected.shape != actual.shape:
        return Flips(expected.size, expected.size)
    if decision.op == "TopK" and expected.size:
        axis = decision.attribute("axis", -1)
        together = np.sort(np.concatenate([expected, actual], axis), axis)
        in_both = int(np.count_nonzero(np.diff(together, axis=axis) == 0))
        return Flips(expected.size - in_both, expected.size)
    return Flips(int(np.count_nonzero(expected != actual)), expected.size)
