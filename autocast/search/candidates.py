"""Plans that were tried, with their models and what those cost."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from autocast.analysis.cost.speed import estimate
from autocast.analysis.cost.work import work_of_converted
from autocast.ir.graph import Graph
from autocast.plan import Choice, Plan
from autocast.policy.facts import Facts
from autocast.policy.planner import Planner
from autocast.transforms.apply import Applied, apply
from autocast.verify.judge.verdict import Verdict
from autocast.verify.verifier import Verifier


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    applied: Applied
    verdict: Verdict
    reachable_tolerance: float | None = None  # that of the most accurate plan, where none passes
    choices: Sequence[Choice] = ()


def verified(planner: Planner, verifier: Verifier, plan: Plan) -> Candidate:
    applied = apply(planner.graph, plan)
    return Candidate(plan, applied, verifier.verify(applied.converted))


def seconds_on_each_runtime(facts: Facts, converted: Graph, with_fp32_arithmetic: Container[str] = ()) -> list[float]:
    """The estimated time of a form of the planned graph."""
    work = work_of_converted(converted, facts.graph, facts.shapes)
    return [estimate(converted, work, each.rates, with_fp32_arithmetic).seconds for each in facts.target.runtimes]
