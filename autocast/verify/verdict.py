"""How far two models' outputs lie apart. Measuring is kept apart from judging against a tolerance."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from autocast.data.inputs import show
from autocast.ir.weights import Array

WORST_FEED_FACTOR = 10  # one feed's error, or the share of flipped decisions, may be this many tolerances
FORGIVEN_FLIPS = 2  # so that a near tie among a handful of samples proves nothing
_CHUNK = 1 << 16  # sums of this many FP32 products keep their digits, and the arrays stay in cache


@dataclass(frozen=True)
class Difference:
    """Of one tensor on one feed."""

    squared: float = 0.0  # of the difference; for integers, the number that differ
    energy: float = 0.0  # of the original; for integers, their number
    cosine: float | None = None
    same_top: tuple[int, int] | None = None  # rows whose largest entry stays in place, and all rows
    fault: str | None = None
    is_float: bool = True

    @property
    def error(self) -> float:
        if self.fault:
            return math.inf
        share = self.squared / max(self.energy, 1e-60)
        return math.sqrt(share) if self.is_float else share


def _sums(expected: Array, actual: Array) -> tuple[float, float, float]:
    """The squared lengths of the difference, the original and the result."""
    sums = [0.0, 0.0, 0.0]
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _CHUNK):
            a, b = expected[start : start + _CHUNK], actual[start : start + _CHUNK]
            for place, vector in enumerate((b - a, a, b)):
                sums[place] += float(np.einsum("i,i", vector, vector))
    return sums[0], sums[1], sums[2]


def difference(expected: Array, actual: Array, *, rank: bool = False) -> Difference:
    if expected.shape != actual.shape:
        return Difference(fault=f"its shape changes from {show(expected.shape)} to {show(actual.shape)}")
    if expected.dtype.kind != "f":
        return Difference(int(np.count_nonzero(expected != actual)), expected.size, is_float=False)
    a, b = expected.reshape(-1), actual.reshape(-1)
    squared, energy, result = _sums(a, b)
    if not math.isfinite(squared + energy + result) or energy < 1e-20:  # beyond what FP32 sums can tell
        finite = np.isfinite(a)
        a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
        if not np.isfinite(b).all():
            return Difference(fault="a finite value becomes inf or NaN")
        squared, energy, result = _sums(a, b)
    lengths = math.sqrt(energy) * math.sqrt(result)
    cosine = min((energy + result - squared) / (2 * lengths), 1.0) if lengths else None
    same_top = None
    if rank and expected.ndim in (2, 3) and expected.shape[-1] > 1 and expected.size:
        same = expected.argmax(-1) == actual.argmax(-1)
        same_top = (int(same.sum()), same.size)
    return Difference(squared, energy, cosine, same_top)


def root_mean_square(errors: Sequence[float]) -> float:
    return math.hypot(*errors) / math.sqrt(len(errors)) if errors else 0.0


@dataclass
class Flips:
    """Of one decision, over all feeds. Its evidence is pooled, because near a tie it may be near zero."""

    flipped: int = 0
    total: int = 0
    evidence: list[Difference] = field(default_factory=list)

    @property
    def evidence_error(self) -> float:
        if any(part.fault for part in self.evidence):
            return math.inf
        return Difference(sum(d.squared for d in self.evidence), sum(d.energy for d in self.evidence)).error

    @property
    def needed_tolerance(self) -> float:
        share = max(self.flipped - FORGIVEN_FLIPS, 0) / max(self.total, 1)
        return max(self.evidence_error, share / WORST_FEED_FACTOR)


@dataclass(frozen=True)
class Verdict:
    feeds: Sequence[int]
    outputs: Mapping[str, Sequence[Difference]]  # for each output, an entry for each feed
    decisions: Mapping[str, Flips]
    evidence_errors: Sequence[float]  # for each feed, the worst error going into a decision

    @property
    def feed_errors(self) -> list[float]:
        """For each feed, the error of its worst output."""
        return [max(entry.error for entry in entries) for entries in zip(*self.outputs.values(), strict=True)]

    @property
    def error(self) -> float:
        evidence = (flips.evidence_error for flips in self.decisions.values())
        return max([root_mean_square(self.feed_errors), *evidence])

    @property
    def needed_tolerance(self) -> float:
        """The least tolerance that passes."""
        decisions = (flips.needed_tolerance for flips in self.decisions.values())
        return max([self.error, max(self.feed_errors) / WORST_FEED_FACTOR, *decisions])

    def worst_feeds(self, count: int) -> list[int]:
        errors = dict(zip(self.feeds, map(max, self.feed_errors, self.evidence_errors), strict=True))
        return sorted(self.feeds, key=lambda feed: -errors[feed])[:count]
