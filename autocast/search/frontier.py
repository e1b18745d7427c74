"""The cheapest plans for each error, and the one among them that just reaches a target.

With a price on squared error, the cheapest plan is a minimum cut. The price at which two such plans cost the same
gives a third between them, if there is one. So a few cuts close in on the target by the sensitivities alone. A trial
checks that plan, and corrects the sensitivities for the next.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from autocast.ir.node import Node
from autocast.search.remedies import Remedy, Treated
from autocast.search.sensitivity import Sensitivities
from autocast.search.trials import Rounding, Trial

_LEAST_SAVING = 0.002  # of the estimated time. Chosen: less is not worth another cut
_MOST_CUTS = 12  # for one plan
_FAULT = 1e6  # the squared error that stands for a fault, against the sum of all the others


class Point(NamedTuple):
    treated: Treated
    cost: float
    left: list[Rounding]


class Frontier:
    """``checks`` is how many trials may close in on a target, and how many may take moves back."""

    def __init__(self, remedy: Remedy, trial: Trial, sensitivities: Sensitivities, checks: int) -> None:
        self.remedy = remedy
        self._trial = trial
        self._sensitivities = sensitivities
        self._checks = checks
        self._errors: dict[Rounding, float] = {}
        self._severities: dict[Treated, float] = {}  # of the points that had a trial
        self._severity_per_error = 1.0  # in the latest trial
        self._learn()
        self.start = self._point(frozenset())
        self.points = [self.start, self._point(remedy.cheapest(dict.fromkeys(self._errors, math.inf)))]
        self.measure(self.start)

    def measure(self, point: Point) -> float:
        """The worst finding on the steering feeds, as a multiple of its limit."""
        if point.treated not in self._severities:
            verdict = self._sensitivities.measure(self._trial, point.left)
            self._severities[point.treated] = verdict.worst.severity
            if 0 < verdict.squared_error < math.inf:
                self._severity_per_error = verdict.worst.severity / math.sqrt(verdict.squared_error)
            self._learn()
        return self._severities[point.treated]

    def severity(self, point: Point) -> float:
        """As it was measured, or else as the sensitivities predict it."""
        if point.treated in self._severities:
            return self._severities[point.treated]
        return self._severity_per_error * math.sqrt(self._sensitivities.floor + self._squared_error(point))

    def reach(self, target: float, budget: float = math.inf) -> Point:
        """The cheapest point found whose severity is within the target. If that is over budget, the best within it."""
        point = self._best(target, budget)
        for _ in range(self._checks):
            if point.treated in self._severities:
                break
            self.measure(point)
            point = self._best(target, budget)
        return self._taking_back(point, target) if self.severity(point) <= target else point

    def _best(self, target: float, budget: float) -> Point:
        """The best point by what is known so far, once those around the target have been added."""

        def is_far_enough(point: Point) -> bool:
            return point.cost > budget or self.severity(point) <= target

        enough = min(filter(is_far_enough, self.points), key=lambda point: point.cost, default=self.points[1])
        short = max(self.points, key=lambda point: self._price(point, enough))
        for _ in range(_MOST_CUTS):
            middle = self._between(short, enough)
            if middle is None:
                break
            if middle not in self.points:
                self.points.append(middle)
            short, enough = (short, middle) if is_far_enough(middle) else (middle, enough)
        affordable = [point for point in self.points if point.cost <= budget]
        return min(affordable, key=lambda point: (max(self.severity(point), target), point.cost))

    def _between(self, short: Point, enough: Point) -> Point | None:
        """The cut at the price of the step from one to the other. If that is no new plan, half of the step."""
        price = self._price(short, enough)
        if not price or enough.cost - short.cost < _LEAST_SAVING:
            return None
        # Beyond the cost of everything a penalty decides alone, and a larger one would cost the cut its digits.
        most = 2 * max(point.cost for point in self.points)
        penalties = {rounding: min(price * error, most) for rounding, error in self._errors.items()}
        cut = self._point(self.remedy.cheapest(penalties))
        if short.cost < cut.cost < enough.cost:
            return cut
        halves = [self._point(short.treated.union(half)) for half in self.remedy.halves(enough.treated - short.treated)]
        cheaper = [half for half in halves if short.cost < half.cost < enough.cost]
        return min(cheaper, key=lambda half: half.cost + price * self._squared_error(half), default=None)

    def _price(self, cheaper: Point, costlier: Point) -> float:
        """What the step from one to the other costs for each unit of squared error; 0 unless it buys some."""
        gain = self._squared_error(cheaper) - self._squared_error(costlier)
        return max(costlier.cost - cheaper.cost, 0) / gain if gain > 0 else 0.0

    def _taking_back(self, point: Point, target: float) -> Point:
        """The point without the moves that it does not need, the most expensive for their use first."""
        moves = [move for move in self.remedy.moves(point.treated) if self.remedy.cost(set(move)) > _LEAST_SAVING]
        removed = removed_errors(point.treated, self._errors)
        moves.sort(key=lambda move: sum(removed[node] for node in move) / self.remedy.cost(set(move)))
        count = max(len(moves) // 2, 1)  # how many to try at once
        for _ in range(self._checks):
            if not moves:
                break
            fewer = self._point(point.treated.difference(*moves[:count]))
            if fewer.treated and fewer.cost < point.cost and self.measure(fewer) <= target:
                point, moves = fewer, moves[count:]
                self.points.append(fewer)
            elif count == 1:
                moves = moves[1:]
            else:
                count //= 2
        return point

    def _learn(self) -> None:
        errors = self._sensitivities.errors
        finite = max(sum(error for error in errors.values() if error < math.inf), 1.0)
        self._errors = {rounding: min(error, _FAULT * finite) for rounding, error in errors.items()}

    def _point(self, treated: Treated) -> Point:
        left = [rounding for rounding in self._errors if not treated.issuperset(rounding.nodes)]
        return Point(treated, self.remedy.cost(treated), left)

    def _squared_error(self, point: Point) -> float:
        return sum(map(self._errors.__getitem__, point.left))


def removed_errors(treated: Treated, errors: Mapping[Rounding, float]) -> dict[Node, float]:
    """The squared errors of the roundings that these nodes spare, each under its first node."""
    removed: dict[Node, float] = defaultdict(float)
    for rounding, error in errors.items():
        if treated.issuperset(rounding.nodes):
            removed[rounding.nodes[0]] += error
    return removed
