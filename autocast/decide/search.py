"""Promotes nodes to FP32 until a plan is within the tolerance, with a margin for unseen data."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autocast.decide.culprits import Span, Suspects
from autocast.decide.planner import Planner
from autocast.decide.trials import trials
from autocast.errors import counted
from autocast.graph.apply import Applied, apply
from autocast.graph.index import Node
from autocast.log import logger
from autocast.measure.verdict import Verdict
from autocast.measure.verify import Verifier
from autocast.plan import Plan

STEERING_FEEDS = 4
MOST_TRIALS, MOST_TRIALS_ON_A_DEVICE = 64, 24  # to rank the suspects; choosing among them takes some more
MOST_ROUNDS = 6
_LEAST_SHARE, _SHARE_WITH_FEW_FEEDS, _MOST_SHARE = 0.3, 0.7, 0.95  # of the tolerance, as a goal


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    applied: Applied
    verdict: Verdict


def goal(verdict: Verdict, tolerance: float) -> float:
    """The tolerance, less a margin for feeds that calibration never saw.

    The margin is two standard errors of the difference to as many other feeds, plus a term for heavy
    tails: where the feeds' errors scatter widely, a few unseen feeds can outweigh all the rest.
    """
    errors = verdict.feed_errors
    if len(errors) < STEERING_FEEDS or not 0 < sum(errors) < math.inf:
        return tolerance * _SHARE_WITH_FEW_FEEDS
    scatter = statistics.stdev(errors) / statistics.fmean(errors)
    share = math.exp(-2 * scatter * math.sqrt(2 / len(errors)) - 3 * scatter**2)
    return tolerance * min(max(share, _LEAST_SHARE), _MOST_SHARE)


def search(planner: Planner, verifier: Verifier) -> Candidate:
    """The most 16-bit plan found. It misses the tolerance only if the user's options rule that out."""
    tolerance = planner.facts.options.allowed_error

    def judge(plan: Plan) -> Candidate:
        applied = apply(planner.graph, plan)
        return Candidate(plan, applied, verifier.verify(applied.converted, tolerance))

    first = judge(planner.plan())
    if _is_good(first, tolerance) or set(planner.low_nodes(first.plan)) <= planner.forced:
        return first
    logger.info(
        "The error of %.3g is too near or above the tolerance. Looking for its causes.", first.verdict.needed_tolerance
    )
    untouched = planner.untouched("tolerance: no mixed plan that was tried is accurate enough")
    last = judge(untouched) if planner.forced else None
    if last is not None and last.verdict.needed_tolerance > tolerance:
        return first
    tried = _promote(planner, verifier, first, judge)
    passing = [c for c in (*reversed(tried), first) if c.verdict.needed_tolerance <= tolerance]
    return passing[0] if passing else last or judge(untouched)


def _is_good(candidate: Candidate, tolerance: float) -> bool:
    return candidate.verdict.needed_tolerance <= goal(candidate.verdict, tolerance)


def _promote(
    planner: Planner, verifier: Verifier, first: Candidate, judge: Callable[[Plan], Candidate]
) -> list[Candidate]:
    """Ever more careful candidates. A few feeds steer, and all the feeds confirm."""
    tolerance, tried = planner.facts.options.allowed_error, [first]
    most_trials = MOST_TRIALS if verifier.device is None else MOST_TRIALS_ON_A_DEVICE
    steering = first.verdict.worst_feeds(min(STEERING_FEEDS, -(-len(verifier.indices) // 2)))
    ranking: list[Span] = []
    target, reach = math.inf, 0
    for _ in range(MOST_ROUNDS):
        verdict = tried[-1].verdict
        with trials(planner, first.plan, verifier, steering) as trial:
            suspects = Suspects(planner, first.plan, trial, coarseness=tolerance / goal(first.verdict, tolerance))
            # The steering feeds are not typical, so aim at the share of their error that all feeds must lose.
            steered, wanted = trial(planner.low_nodes(tried[-1].plan)), 0.97 * goal(verdict, tolerance)
            ratio = steered / verdict.needed_tolerance
            target = min(0.95 * target, wanted * ratio if 0 < ratio < math.inf else wanted)
            ranking = ranking or suspects.rank(target, most_trials)
            chosen, reach = suspects.choose(ranking, target, max(reach, 1))
        tried.append(judge(planner.plan(_reasons(chosen))))
        verdict = tried[-1].verdict
        logger.info(
            "With %s more in FP32 the error is %.3g.",
            counted(sum(len(s.nodes) for s in chosen), "node"),
            verdict.needed_tolerance,
        )
        if _is_good(tried[-1], tolerance) or len(chosen) == len(ranking):
            break
        if (worst := verdict.worst_feeds(1)[0]) not in steering and verdict.needed_tolerance > 2 * tolerance:
            steering, ranking, target, reach = ([*steering, worst], [], math.inf, 0)  # a fault that they did not show
    return tried[1:]


def _reasons(spans: Sequence[Span]) -> dict[Node, str]:
    reasons: dict[Node, str] = {}
    for span in spans:
        who = "it causes" if len(span.nodes) == 1 else f"it is one of {len(span.nodes)} nodes that cause"
        error = math.sqrt(span.squared_error)
        what = "an overflow or a change of shape" if math.isinf(error) else f"an error of {error:.2g}"
        reasons |= dict.fromkeys(span.nodes, f"tolerance: in 16 bits {who} {what}")
    return reasons
