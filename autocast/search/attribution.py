"""Attributes a plan's squared error to its sources, by bisection.

The squared errors of separate roundings roughly add up, so a trial measures the sum over the sources that are on.
Each kind of source is measured as a whole. Then the span with the most at stake is halved, again and again, which
finds k sensitive sources among n in about k log n trials. One estimate is fitted to all the trials.

The tolerance plays no part here, so one attribution serves every tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from autocast.ir.weights import Array
from autocast.search.sources import Source, Trial

_RELIABLE_REMAINDER = 1 / 4  # measured: a smaller difference of two measured errors is mostly chance
_LEAST_COST = 0.004  # of the estimated time. A span that costs less to remedy as a whole is not worth a trial
_FITTING_STEPS = 50  # chosen: many more would fit the trials' own scatter
_GROSS = 1e4  # stands for a fault that takes several sources together, as a multiple of the largest finite error
_TINY = 1e-30


class Attribution(NamedTuple):
    """Squared errors, in units of the tolerance that they would need."""

    floor: float  # of what is always on, such as TF32 and forced nodes
    errors: dict[Source, float]  # infinite for a source that may cause a fault


def attribute(
    kinds: Sequence[Sequence[Source]], cost_of: Callable[[Sequence[Source]], float], trial: Trial, trials: int
) -> Attribution:
    """Spend at most so many trials. ``cost_of`` gives the cost of removing some sources."""
    sources = [source for kind in kinds for source in kind]
    places = {source: place for place, source in enumerate(sources, 1)}  # place 0 is the floor
    rows: list[Array] = []  # for each observation, which places were on
    sums: list[float] = []
    units = [(0.0, 1.0)]  # for each trial, its squared error and how that converts to a needed tolerance

    def note(span: Sequence[Source], squared_error: float) -> float:
        rows.append(np.zeros(len(places) + 1, bool))
        rows[-1][[0, *(places[source] for source in span)]] = True
        sums.append(float(f"{squared_error:.6g}"))  # so that the last digits, which vary with the tolerance, are gone
        return sums[-1]

    def measure(span: Sequence[Source]) -> float:
        nonlocal trials
        trials -= 1
        verdict = trial(span).at(1.0)
        if 0 < verdict.squared_error < math.inf and verdict.needed_tolerance < math.inf:
            units.append((verdict.squared_error, verdict.needed_tolerance**2 / verdict.squared_error))
        return note(span, verdict.squared_error)

    for span in ([], *kinds, sources):
        measure(span)
    spans = [(span, cost_of(span)) for span in kinds]
    while trials > 1:
        fitted = _fit(np.array(rows), np.array(sums))
        errors = [fitted[[places[source] for source in span]].sum() for span, _ in spans]
        # A span's stake is its error at a loose tolerance and its cost at a tight one. Loose ones are commoner.
        costs = [cost if len(span) > 1 and cost > _LEAST_COST else 0 for span, cost in spans]
        stakes = [error * math.sqrt(cost) if cost else 0 for error, cost in zip(errors, costs, strict=True)]
        place = int(np.argmax(stakes))
        if not stakes[place]:
            break
        whole, _ = spans[place]
        first, second = whole[: len(whole) // 2], whole[len(whole) // 2 :]
        remainder = float(errors[place]) - (measure(first) - float(fitted[0]))
        if _RELIABLE_REMAINDER * errors[place] < remainder < errors[place]:
            note(second, fitted[0] + remainder)
        else:
            measure(second)
        spans[place : place + 1] = [(half, cost_of(half)) for half in (first, second)]

    floor, *errors = (_fit(np.array(rows), np.array(sums)) * float(f"{max(units)[1]:.6g}")).tolist()
    return Attribution(floor, dict(zip(sources, errors, strict=True)))


def _fit(switches: Array, sums: Array) -> Array:
    """Return non-negative errors whose sums match the trials, by the multiplicative updates of factorisation."""
    # A fault is blamed on the sources that no sound trial had on.
    is_finite = sums < math.inf
    is_cleared = switches[is_finite].any(axis=0)
    is_usable = ~switches[:, ~is_cleared].any(axis=1)
    gross = _GROSS * sums[is_finite].max(initial=_TINY)
    switches, sums = switches[is_usable], np.nan_to_num(sums[is_usable], posinf=gross).clip(_TINY)

    # A cell holds the sources that no trial tells apart. Their errors lie on a slope, so that a part of them can move.
    cells, cell_of = np.unique(switches, axis=1, return_inverse=True)
    slope = np.linspace(1, 2, switches.shape[1])
    sizes = np.bincount(cell_of.reshape(-1), slope)
    is_known = cells.any(axis=0)
    cells, fitted = cells[:, is_known].astype(float), sizes[is_known] * gross / _GROSS
    for _ in range(_FITTING_STEPS):
        predicted = cells @ fitted
        fitted = fitted * ((sums / predicted**2) @ cells) / ((1 / predicted) @ cells)
    factors = np.full(len(sizes), math.inf)
    factors[is_known] = fitted.clip(_TINY) / sizes[is_known]
    errors: Array = slope * factors[cell_of.reshape(-1)]
    return errors
