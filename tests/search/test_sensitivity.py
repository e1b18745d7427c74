"""The attribution, on trials whose squared errors are known."""

import math
from types import SimpleNamespace

import pytest

from autocast.search.sensitivity import Sensitivities
from autocast.search.trials import Effort, Rounding

ROUNDINGS = [Rounding((number,)) for number in range(64)]


def attributed(error_of, kinds=(ROUNDINGS,), cost=lambda nodes: len(nodes) / 64):
    trials = []

    def trial(roundings):
        trials.append(roundings)
        return SimpleNamespace(squared_error=sum(error_of(rounding.nodes[0]) for rounding in roundings))

    sensitivities = Sensitivities(ROUNDINGS)
    sensitivities.refine(SimpleNamespace(kinds=lambda: kinds, cost=cost), trial, 1.0, Effort(32, 0.005, 0))
    return {rounding.nodes[0]: error for rounding, error in sensitivities.errors.items()}, trials


@pytest.mark.parametrize("place", [0, 17, 63])
def test_one_sensitive_rounding_is_found_among_many(place):
    errors, _ = attributed(lambda number: 50 if number == place else 0.01)
    assert errors.pop(place) == pytest.approx(50, rel=0.05)
    assert sum(errors.values()) == pytest.approx(0.63, rel=0.3)


def test_only_the_rounding_that_overflows_is_blamed_for_it():
    errors, _ = attributed(lambda number: math.inf if number == 40 else 0.001)
    assert [number for number, error in errors.items() if math.isinf(error)] == [40]


def test_no_trial_is_spent_on_roundings_whose_remedy_costs_next_to_nothing():
    cheap, costly = ROUNDINGS[:32], ROUNDINGS[32:]
    _, trials = attributed(
        lambda number: 1 if number < 32 else 0.1,
        kinds=(cheap, costly),
        cost=lambda nodes: sum(1e-5 if number < 32 else 0.03 for number in nodes),
    )
    assert len(trials) > 3
    assert all(set(roundings) <= set(costly) for roundings in trials[3:])


def test_an_overflow_that_takes_two_roundings_together_is_not_forgotten():
    sensitivities = Sensitivities(ROUNDINGS)

    def trial(roundings):
        overflows = ROUNDINGS[3] in roundings and ROUNDINGS[40] in roundings
        return SimpleNamespace(squared_error=math.inf if overflows else 0.001 * len(roundings))

    for roundings in ([], ROUNDINGS, ROUNDINGS[:32], ROUNDINGS[32:]):
        sensitivities.measure(trial, roundings)
    assert sensitivities.of(ROUNDINGS) > 1
