"""The flow of a conversion: calibrate, plan, rewrite, verify, search, check, report."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from autocast import refusals
from autocast.analysis.facts import Facts
from autocast.base.errors import UsageError
from autocast.evidence import Evidence, Request, gather_evidence
from autocast.ir import constraints
from autocast.ir.check import check
from autocast.ir.graph import Graph
from autocast.plan import Plan
from autocast.policy import overrides
from autocast.policy.planner import Planner
from autocast.report import assemble, record, verification
from autocast.report.report import Report
from autocast.search.repair import Gate, repair
from autocast.search.search import search
from autocast.targets.target import target_named
from autocast.transforms import opset
from autocast.transforms.apply import Applied, apply
from autocast.verify.criteria import Criteria

_MOST_REPAIRS = 32


class Conversion(NamedTuple):
    graph: Graph
    plan: Plan
    report: Report


@dataclass(frozen=True)
class _Outcome:
    plan: Plan
    applied: Applied
    facts: Facts
    verdict: record.Section


def convert(request: Request) -> Conversion:
    source, options = request.source, request.options
    target = target_named(options.target)
    criteria = Criteria.of(options, source)
    overrides.warn_of_unmatched(source, options)
    graph = _at_final_opset(request)
    if options.trt_plugins_precision:
        constraints.solve(graph, options, target)  # refuses a wrong number of types before anything slow

    evidence = gather_evidence(request, criteria)
    not_verified = verification.unverified(evidence.why_unverified, criteria.tolerance)
    if request.plan is None:
        outcome = _make_plan(request, graph, evidence, not_verified)
    else:
        outcome = _replay_plan(replace(request.plan, options=options), graph, evidence, not_verified)
    check(outcome.applied.converted.proto, source.proto)
    if options.force_io_types:
        refusals.require_low_interface(outcome.applied.converted, options)
    if outcome.verdict["passed"] is False:
        refusals.refuse_or_warn(request, outcome.verdict)

    subject = assemble.Subject(source, request.source_name, request.output_name, options, evidence.statistics)
    report = assemble.conversion(subject, outcome.verdict, outcome.plan, outcome.applied, outcome.facts)
    return Conversion(outcome.applied.converted, outcome.plan, report)


def _at_final_opset(request: Request) -> Graph:
    if request.plan is None:
        return opset.raise_where_useful(request.source, request.options)
    if request.plan.graph != request.source.fingerprint:
        raise UsageError(
            f"{request.plan.origin} was made for another graph than {request.source_name}: their nodes or their "
            "weights' shapes differ. Convert this model with --save_plan to get a plan for it."
        )
    return opset.at_least(request.source, request.options.opset)


def _make_plan(request: Request, graph: Graph, evidence: Evidence, not_verified: record.Section) -> _Outcome:
    options = request.options
    if graph is not request.source:
        options = replace(options, opset=graph.opset)  # so that a replay raises the opset too
    planner = Planner(graph, request.source.fingerprint, options, evidence.statistics)
    if options.force_io_types:
        refusals.check_forced_interface(planner.overridden, is_verified=evidence.verifier is not None)
    verifier = evidence.verifier
    if verifier is None:
        plan = planner.plan()
        return _Outcome(plan, apply(graph, plan), planner.facts, not_verified)

    for _ in range(_MOST_REPAIRS):
        best = search(planner, verifier)
        verdict = verifier.with_load_check(best.applied.converted, best.verdict)
        if verdict.run_failure is None:
            break
        gate = Gate("the runtime", verifier.run_failure)
        if not repair(planner, best.plan, gate, verdict.run_failure):
            break
    section = verification.verified(verdict, verifier, best.reachable_tolerance)
    return _Outcome(best.plan, best.applied, planner.facts, section)


def _replay_plan(plan: Plan, graph: Graph, evidence: Evidence, not_verified: record.Section) -> _Outcome:
    applied = apply(graph, plan)
    facts = Facts.gather(graph, plan.options, evidence.statistics).after_rescaling(applied.rescaled)
    verifier = evidence.verifier
    if verifier is None:
        refusals.refuse_overflowing_weights(plan, facts)
        return _Outcome(plan, applied, facts, not_verified)
    verdict = verifier.with_load_check(applied.converted, verifier.verify(applied.converted))
    return _Outcome(plan, applied, facts, verification.verified(verdict, verifier))
