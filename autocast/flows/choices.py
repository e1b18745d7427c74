"""Works out what a user could have had instead: the results of other tolerances, and of other targets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from autocast.base.errors import rounded_up
from autocast.ir.graph import Graph
from autocast.report.choices import Choice
from autocast.search.frontier import Moves
from autocast.search.search import Candidate, NotVerifiedError, Search, corrections
from autocast.targets.target import target_named
from autocast.transforms.apply import apply
from autocast.verify.judge.margin import margin
from autocast.verify.judge.verdict import Verdict
from autocast.verify.settle import Settled

_MOST_CHOICES = 6
_STEPS = 5  # tolerances from the user's to that of the rules' plan, evenly spaced on a logarithmic axis
_RUNS_FOR_CHOICES = 10  # how many more plans of a cheap model may be verified, only to list them
_CUTS_FOR_A_PREDICTION = 32
_OTHER_TARGETS = {"any": ("tensorrt", "cuda"), "tensorrt": ("cuda",)}


def other_tolerances(search: Search, settled: Settled, chosen: Candidate) -> list[Choice]:
    """Return the chosen plan and faster ones, the fastest first, each with a ``--tolerance`` that gives exactly it.

    Each row comes from running the search's own loop at that tolerance. A row that would need many more runs is left
    out. There are no rows without a search, or where several limits apply, which one number cannot scale.
    """
    options, tolerance = search.planner.facts.options, chosen.verdict.tolerance
    has_one_limit = options.atol is None and options.rtol is None and isinstance(options.tolerance, float | None)
    if _least_tolerance(settled.by_default.verdict) <= tolerance or not has_one_limit or not chosen.verdict.passed:
        return []
    first, tf32 = settled.by_default, not settled.turns_tf32_off
    by_default = search
    if settled.final is not first:
        by_default = Search(search.planner, first.verifier, search.rules._replace(verdict=first.verdict))
    by_default.runs_left = 1

    # From the first of these tolerances on, there is no search. From the second on, no output's tail is FP32 either.
    rules_pass_at = _least_tolerance(first.verdict)
    no_doubts_at = max([rules_pass_at, *(part.severity * tolerance for part in first.verdict.weakest_parts)])
    without_a_search = [rounded_up(each) for each in (rules_pass_at, no_doubts_at) if each < math.inf]
    of_rules = list(_solutions(by_default, without_a_search, tf32=True))

    search.runs_left = _RUNS_FOR_CHOICES if search.is_cheap else 0
    end = min(rules_pass_at, settled.holds_below)
    tolerances = [_least_tolerance(each.verdict) for each in search.verified.values()]
    if end < math.inf:
        tolerances += np.geomspace(tolerance, end, _STEPS)[1:-1].tolist()
    typed = {rounded_up(each) for each in tolerances if each > tolerance}
    between = list(_solutions(search, sorted(each for each in typed if each < end), tf32))

    rows = [_choice(chosen, tf32)]
    for row in between:
        is_better = search.costs.of_model(row.converted) < search.costs.of_model(rows[-1].converted)
        if is_better and len(rows) + len(of_rules) < _MOST_CHOICES:
            rows.append(row)
    for row in of_rules:
        if row.converted is not rows[-1].converted:
            rows.append(row)
    return rows[::-1] if len(rows) > 1 else []


def other_targets(search: Search, chosen: Candidate) -> dict[str, Graph]:
    """Return the model that the search predicts for each narrower ``--target``. These are not verified."""
    if not search.attributions:
        return {}
    attribution, points = next(iter(search.attributions.values()))
    planner, rules, tolerance = search.planner, search.rules, chosen.verdict.tolerance
    predicted = corrections([(points[0], rules.verdict)], tolerance)
    models = {}
    for target in _OTHER_TARGETS.get(planner.facts.options.target, ()):
        sums_in_fp16 = target_named(target).arithmetic.terms_per_rounding is not None
        errors = {source: error for source, error in attribution.errors.items() if sums_in_fp16 or not source.is_sum}
        moves = Moves(planner, rules.plan, search.costs_on(target))
        frontier = moves.frontier(attribution._replace(errors=errors), _CUTS_FOR_A_PREDICTION)
        passing = [point for point in frontier if predicted(point) <= tolerance * margin(rules.verdict)]
        if passing:
            models[target] = apply(planner.graph, moves.plan(passing[0], errors)).converted
    return models


def _solutions(search: Search, tolerances: list[float], tf32: bool) -> Iterator[Choice]:
    for tolerance in tolerances:
        with suppress(NotVerifiedError):
            candidate = search.solve(tolerance)
            if candidate.verdict.passed:
                yield _choice(candidate, tf32)


def _choice(candidate: Candidate, tf32: bool) -> Choice:
    return Choice(candidate.verdict.tolerance, candidate.verdict.error, candidate.applied.converted, tf32)


def _least_tolerance(verdict: Verdict) -> float:
    """Return the least tolerance at which the verdict would pass with its margin."""
    return verdict.needed_tolerance / margin(verdict)
