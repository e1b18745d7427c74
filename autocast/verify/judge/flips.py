"""Counts the choices that fall the other way, against the rarer outcome."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from autocast.ir.node import Node
from autocast.ir.weights import Array
from autocast.verify.judge.signal import FEW_VALUES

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
