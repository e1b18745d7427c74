"""The cheapest plans for each error, and the one among them that just reaches a target.

With a price on squared error, the cheapest plan is a minimum cut. The price at which two such plans cost the same
gives a third between them, if there is one. So a few cuts, each checked by a trial, close in on the target.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from autocast.ir.node import Node
from autocast.search.remedies import Remedy, Treated
from autocast.search.trials import Rounding, Trial

_LEAST_SAVING = 0.002  # of the estimated time. Chosen: less is not worth a trial
_MOST_STEPS = 12  # trials to close in, and as many to take moves back
_FAULT = 1e6  # the squared error that stands for a fault, against the sum of all the others


class Point(NamedTuple):
    treated: Treated
    cost: float
    squared_error: float  # what the sensitivities say is left


class Frontier:
    def __init__(self, remedy: Remedy, trial: Trial, errors: Mapping[Rounding, float]) -> None:
        self.remedy = remedy
        self._trial = trial
        finite = sum(error for error in errors.values() if error < math.inf) or 1.0
        self._errors = {rounding: min(error, _FAULT * finite) for rounding, error in errors.items()}
        self.start = self._point(frozenset())
        self.points = [self.start, self._point(remedy.cheapest(dict.fromkeys(errors, math.inf)))]

    def severity(self, point: Point) -> float:
        """The worst finding on the steering feeds, as a multiple of its limit."""
        return self._trial(self._left_by(point.treated)).worst.severity

    def reach(self, target: float, budget: float = math.inf) -> Point:
        """The cheapest point found whose severity is within the target. If that is over budget, the best within it."""

        def is_far_enough(point: Point) -> bool:
            return point.cost > budget or self.severity(point) <= target

        ordered = sorted(self.points, key=lambda point: -point.squared_error)
        place = bisect.bisect_left(ordered, True, lo=1, hi=len(ordered) - 1, key=is_far_enough)
        short, enough = ordered[place - 1], ordered[place]
        for _ in range(_MOST_STEPS):
            middle = self._between(short, enough)
            if middle is None:
                break
            short, enough = (short, middle) if is_far_enough(middle) else (middle, enough)
        return short if enough.cost > budget else self._taking_back(enough, short, target)

    def _between(self, short: Point, enough: Point) -> Point | None:
        if enough.cost - short.cost < _LEAST_SAVING or short.squared_error <= enough.squared_error:
            return None
        price = (enough.cost - short.cost) / (short.squared_error - enough.squared_error)
        # Beyond the cost of everything a penalty decides alone, and a larger one would only cost the cut its digits.
        most = 2 * max(point.cost for point in self.points)
        penalties = {rounding: min(price * error, most) for rounding, error in self._errors.items()}
        middle = self._point(self.remedy.cheapest(penalties))
        if middle.cost >= enough.cost or middle.squared_error >= short.squared_error:
            return None
        self.points.append(middle)
        return middle

    def _taking_back(self, point: Point, short: Point, target: float) -> Point:
        """The point without the moves that it does not need, the most expensive for their use first."""
        moves = [move for move in self.remedy.moves(point.treated) if self.remedy.cost(set(move)) > 0]
        error_of: dict[Node, float] = defaultdict(float)
        for rounding, error in self._errors.items():
            if point.treated.issuperset(rounding.nodes):
                error_of[rounding.nodes[0]] += error
        moves.sort(key=lambda move: sum(error_of[node] for node in move) / self.remedy.cost(set(move)))

        is_one_move = len(moves) == 1  # to split more would fit the plan to the steering feeds
        count = max(len(moves) // 2, 1)  # how many to try at once
        for _ in range(_MOST_STEPS):
            if not moves:
                break
            fewer = self._point(point.treated.difference(*moves[:count]))
            may_do = fewer.treated and fewer.treated != short.treated and fewer.cost < point.cost
            if may_do and self.severity(fewer) <= target:
                point, moves = fewer, moves[count:]
            elif count == 1:
                moves = moves[1:] + (self.remedy.halves(moves[0]) if is_one_move else [])
            else:
                count //= 2
        return point

    def _point(self, treated: Treated) -> Point:
        squared_error = sum(self._errors[rounding] for rounding in self._left_by(treated))
        return Point(treated, self.remedy.cost(treated), squared_error)

    def _left_by(self, treated: Treated) -> list[Rounding]:
        return [rounding for rounding in self._errors if not treated.issuperset(rounding.nodes)]
