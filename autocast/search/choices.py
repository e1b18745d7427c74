"""Which of the plans that a search tried are worth showing to the user."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autocast.base.errors import rounded_up
from autocast.plan import Choice, Plan
from autocast.search.rounds import CLEAR_SAVING, MOST_COST_OF_A_MARGIN

_FEWEST_CHOICES, _MOST_CHOICES = 3, 6
_FP32_ERROR = 1e-6  # about what another order of sums gives


def choices_to_list(tried: Sequence[Choice], ours: Choice, rules_pass_at: float) -> list[Choice]:
    """Some plans from the rules' own, which was tried first, to ours, and beyond it where those are too few.

    From the tolerance ``rules_pass_at`` upwards, a conversion gives the rules' plan or one that costs little more.
    """
    credible = [choice for choice in tried if not _is_contradicted(choice, tried[1:])]
    typed = [replace(choice, tolerance=rounded_up(max(choice.tolerance, _FP32_ERROR))) for choice in credible]
    rules = typed[0]
    others = {_decisions(choice.plan): choice for choice in sorted(typed, key=lambda each: each.is_verified)}
    cheapest = others.pop(_decisions(ours.plan), ours).cost
    others.pop(_decisions(rules.plan), None)

    # One tolerance gives one plan: the cheapest.
    by_tolerance = {choice.tolerance: choice for choice in sorted(others.values(), key=lambda each: -each.cost)}
    usable = [by_tolerance[tolerance] for tolerance in sorted(by_tolerance)]
    usable = [each for each in usable if each.tolerance < rules_pass_at or each.cost <= MOST_COST_OF_A_MARGIN]

    between: list[Choice] = []
    for choice in usable:  # a larger tolerance is a choice only if it buys time
        if ours.tolerance < choice.tolerance < rules.tolerance and choice.cost < cheapest - CLEAR_SAVING:
            between.insert(0, choice)
            cheapest = choice.cost
    places = np.linspace(0, len(between) - 1, min(len(between), _MOST_CHOICES - 2)).round().astype(int)
    listed = [*[rules] * (ours.plan != rules.plan), *(between[place] for place in places), ours]

    # And a smaller one only if it buys accuracy.
    beyond = [choice for choice in reversed(usable) if choice.tolerance < ours.tolerance and choice.error < ours.error]
    return listed + beyond[: max(_FEWEST_CHOICES - len(listed), 0)]


def _is_contradicted(choice: Choice, others: Sequence[Choice]) -> bool:
    """Whether a few feeds promise more than all the feeds gave for a plan that costs at least as much."""
    costlier = [other for other in others if other.is_verified and other.cost >= choice.cost]
    return not choice.is_verified and any(other.tolerance > choice.tolerance for other in costlier)


def _decisions(plan: Plan) -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(plan.fp32), frozenset(plan.fp32_arithmetic)
