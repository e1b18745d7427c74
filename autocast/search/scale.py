"""The steering feeds are not typical. This relates a severity on them to that on all the feeds."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from autocast.search.frontier import Frontier, Point


class Scale:
    """It interpolates between the points that have run on all the feeds. Beyond them the nearest ratio holds."""

    def __init__(self, frontier: Frontier) -> None:
        self._frontier = frontier
        self._on_all: list[tuple[Point, float]] = []

    def add(self, point: Point, severity_on_all: float) -> None:
        self._on_all.append((point, severity_on_all))

    def to_steering(self, severity_on_all: float) -> float:
        pairs = ((on_all, self._frontier.severity(point)) for point, on_all in self._on_all)
        return _interpolated(severity_on_all, pairs)

    def to_all(self, severity_on_steering: float) -> float:
        pairs = ((self._frontier.severity(point), on_all) for point, on_all in self._on_all)
        return _interpolated(severity_on_steering, pairs)


def _interpolated(severity: float, pairs: Iterable[tuple[float, float]]) -> float:
    """The second of a pair whose first is this severity, on logarithmic axes. A fault has no ratio."""
    usable = sorted(pair for pair in pairs if min(pair) > 0 and max(pair) < math.inf)
    if not usable or not severity:
        return severity
    firsts, seconds = np.log(usable).T
    return severity * math.exp(np.interp(math.log(severity), firsts, seconds - firsts))
