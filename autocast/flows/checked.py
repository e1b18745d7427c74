"""Finds or replays a plan, and checks that its real model loads in ONNX Runtime and, if asked, builds with TensorRT."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from autocast.base.log import logger
from autocast.calibration.statistics import Statistics
from autocast.flows.choices import other_targets, other_tolerances
from autocast.ir.graph import Graph
from autocast.plan import Plan
from autocast.policy.facts import Facts
from autocast.policy.planner import Planner
from autocast.report.assemble import Alternatives
from autocast.runtime.builder import Build
from autocast.search.search import Candidate, Search
from autocast.transforms.apply import Applied, apply
from autocast.verify.gates.build import BuildCheck
from autocast.verify.gates.repair import Gate, Refusal, repair
from autocast.verify.judge.verdict import Verdict
from autocast.verify.last_checks import run_failure, with_last_checks
from autocast.verify.settle import Settled, settle
from autocast.verify.verifier import Verifier

_MOST_SEARCHES = 4


class CheckedPlan(NamedTuple):
    """A plan, its model, and all that was found out about that model."""

    plan: Plan
    applied: Applied
    facts: Facts
    verdict: Verdict | None = None
    settled: Settled | None = None
    build: Build | None = None
    planner: Planner | None = None  # a replay has none
    search: Search | None = None

    @property
    def tf32(self) -> bool:
        """False if the model must run with TF32 off."""
        return self.settled is None or not self.settled.turns_tf32_off

    def alternatives(self) -> Alternatives:
        """Return the other conversions that the report shows."""
        plan, search = self.plan, self.search
        all_low = self.applied.converted
        if plan.fp32 or plan.fp32_arithmetic:
            all_low = apply(self.applied.source, replace(plan, fp32={}, fp32_arithmetic={})).converted
        if search is None or self.settled is None or self.verdict is None or plan == search.rules.plan:
            return Alternatives(all_low)
        chosen = Candidate(plan, self.applied, self.verdict)
        choices = other_tolerances(search, self.settled, chosen)
        return Alternatives(all_low, search.rules.applied.converted, choices, other_targets(search, chosen))


def replay(
    plan: Plan, graph: Graph, statistics: Statistics | None, verifier: Verifier | None, build_check: BuildCheck | None
) -> CheckedPlan:
    applied = apply(graph, plan)
    facts = Facts.gather(graph, plan.options, statistics).after_rescaling(applied.rescaled)
    verdict = settled = None
    if verifier is not None:
        settled = settle(verifier, applied.converted)
        verdict = with_last_checks(settled.final.verifier, applied.converted, settled.final.verdict)
    build = None if build_check is None else build_check.build(applied.converted)
    return CheckedPlan(plan, applied, facts, verdict, settled, build)


def checked_search(planner: Planner, verifier: Verifier | None, build_check: BuildCheck | None) -> CheckedPlan:
    """Return the best plan, or without a verifier the rules' plan. A node that a runtime refuses stays FP32."""
    for searches_left in reversed(range(_MOST_SEARCHES)):
        outcome = _search(planner, verifier)
        verdict = outcome.verdict
        if outcome.settled is not None and verdict is not None and verdict.run_failure:
            gate = Gate("the runtime", partial(_run_refusal, outcome.settled.final.verifier, verdict))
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
        logger.info("The search starts again, with the nodes that %s refuses in FP32.", gate.runtime)
    return outcome


def _search(planner: Planner, verifier: Verifier | None) -> CheckedPlan:
    plan = planner.plan()
    applied = apply(planner.graph, plan)
    if verifier is None:
        return CheckedPlan(plan, applied, planner.facts, planner=planner)
    settled = settle(verifier, applied.converted, will_search=True)
    verifier, verdict = settled.final
    search = Search(planner, verifier, Candidate(plan, applied, verdict))
    best = search.solve(verdict.tolerance)
    verdict = with_last_checks(verifier, best.applied.converted, best.verdict)
    return CheckedPlan(best.plan, best.applied, planner.facts, verdict, settled, None, planner, search)


def _run_refusal(verifier: Verifier, failed: Verdict, converted: Graph) -> Refusal | None:
    words = run_failure(verifier, converted, failed)
    return None if words is None else Refusal(words)


def _build_refusal(check: BuildCheck, converted: Graph) -> Refusal | None:
    build = check.build(converted)
    return None if build.refusal is None else Refusal(build.refusal, build.refused_node)
