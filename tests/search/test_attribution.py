"""The attribution, on trials whose squared errors are known."""

import math

import pytest

from autocast.search.attribution import Source, attribute
from autocast.verify.verdict import Finding, Verdict, View

SOURCES = [Source((number,)) for number in range(64)]


def attributed(squared_error, kinds=(SOURCES,), cost=lambda span: len(span) / 64):
    """Return each source's error, and the sources that were on in each trial."""
    trials = []

    def trial(span):
        trials.append({source.nodes[0] for source in span})
        error = math.sqrt(squared_error(trials[-1]))
        return Verdict([0], 0.01, {}, {}, [error], [0], error, [Finding(View.OVERALL, "y", error, 0.01)])

    errors = attribute(kinds, cost, trial, 30).errors
    assert len(trials) <= 30
    return {source.nodes[0]: error for source, error in errors.items()}, trials


@pytest.mark.parametrize("place", [0, 17, 63])
def test_one_sensitive_source_is_found_among_many(place):
    errors, _ = attributed(lambda on: sum(50 if number == place else 0.01 for number in on))
    assert errors.pop(place) == pytest.approx(50, rel=0.05)
    assert sum(errors.values()) == pytest.approx(0.63, rel=0.3)


def test_only_the_source_that_overflows_is_blamed_for_it():
    errors, _ = attributed(lambda on: math.inf if 40 in on else 0.001 * len(on))
    assert [number for number, error in errors.items() if math.isinf(error)] == [40]


def test_no_trial_is_spent_on_sources_whose_remedy_costs_next_to_nothing():
    _, trials = attributed(
        lambda on: sum(1 if number < 32 else 0.1 for number in on),
        kinds=(SOURCES[:32], SOURCES[32:]),
        cost=lambda span: sum(1e-5 if source.nodes[0] < 32 else 0.03 for source in span),
    )
    assert len(trials) > 4 and all(min(on) >= 32 for on in trials[4:])


def test_an_overflow_that_takes_two_sources_together_is_not_forgotten():
    errors, _ = attributed(lambda on: math.inf if {3, 40} <= on else 0.001 * len(on))
    assert sum(errors.values()) > 0.1
