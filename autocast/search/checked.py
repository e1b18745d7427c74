"""Searches for a plan whose real model also loads in ONNX Runtime and, if asked, builds with TensorRT."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from autocast.base.reasons import Reason
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.plan import Choice, Plan
from autocast.policy.facts import Facts
from autocast.policy.planner import Planner
from autocast.runtime.builder import Build
from autocast.search.repair import Gate, Refusal, repair
from autocast.search.search import search
from autocast.transforms.apply import Applied, apply
from autocast.verify.gates.build import BuildCheck
from autocast.verify.judge.verdict import Verdict
from autocast.verify.last_checks import run_failure, with_last_checks
from autocast.verify.verifier import Verifier

_MOST_SEARCHES = 4


class CheckedPlan(NamedTuple):
    """A plan, its model, and all that was found out about that."""

    plan: Plan
    applied: Applied
    facts: Facts
    build: Build | None = None
    verdict: Verdict | None = None
    reachable_tolerance: float | None = None
    choices: Sequence[Choice] = ()
    overridden: Mapping[Node, Reason] = {}  # the forced nodes that a rule would keep in FP32

    def model_of(self, plan: Plan) -> Graph:
        return self.applied.converted if plan == self.plan else apply(self.applied.source, plan).converted


def checked_search(
    planner: Planner,
    verifier: Verifier | None,
    build_check: BuildCheck | None,
    original_seconds: Callable[[], Sequence[float]],
) -> CheckedPlan:
    """The best plan, or without a verifier the rules'. A node that a runtime refuses is pinned for a new search."""
    for searches_left in reversed(range(_MOST_SEARCHES)):
        outcome = _best(planner, verifier, original_seconds)._replace(overridden=planner.overridden)
        verdict = outcome.verdict
        if verifier is not None and verdict is not None and verdict.run_failure:
            gate = Gate("the runtime", partial(_run_refusal, verifier, verdict))
            refusal = Refusal(verdict.run_failure)
        elif build_check is not None:
            build = build_check.build(outcome.applied.converted)
            outcome = outcome._replace(build=build)
            if build.refusal is None or not build.original_builds:
                break
            gate = Gate(build_check.title, partial(_build_refusal, build_check))
            refusal = Refusal(build.refusal, build.refused_node)
        else:
            break
        if not searches_left or not repair(planner, outcome.plan, gate, refusal):
            break
    return outcome


def _best(planner: Planner, verifier: Verifier | None, original_seconds: Callable[[], Sequence[float]]) -> CheckedPlan:
    if verifier is None:
        plan = planner.plan()
        return CheckedPlan(plan, apply(planner.graph, plan), planner.facts)
    best = search(planner, verifier, original_seconds)
    verdict = with_last_checks(verifier, best.applied.converted, best.verdict)
    return CheckedPlan(best.plan, best.applied, planner.facts, None, verdict, best.reachable_tolerance, best.choices)


def _run_refusal(verifier: Verifier, failed: Verdict, converted: Graph) -> Refusal | None:
    words = run_failure(verifier, converted, failed)
    return None if words is None else Refusal(words)


def _build_refusal(check: BuildCheck, converted: Graph) -> Refusal | None:
    build = check.build(converted)
    return None if build.refusal is None else Refusal(build.refusal, build.refused_node)
