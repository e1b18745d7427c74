"""The flow of a conversion: calibrate, plan, rewrite, verify, search, check, report."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from autocast.analysis.facts import Facts
from autocast.base.errors import ToleranceError, UsageError
from autocast.base.log import warn
from autocast.evidence import Evidence, Request, gather_evidence
from autocast.ir import constraints
from autocast.ir.check import check
from autocast.ir.graph import Graph
from autocast.plan import Plan
from autocast.policy import overrides
from autocast.policy.planner import Planner
from autocast.report import assemble, record, summary
from autocast.report.report import Report
from autocast.search.search import search
from autocast.targets.target import target_named
from autocast.transforms import opset
from autocast.transforms.apply import Applied, apply
from autocast.verify.criteria import Criteria
from autocast.verify.verdict import Verdict


class Conversion(NamedTuple):
    graph: Graph
    plan: Plan
    report: Report


@dataclass(frozen=True)
class _Outcome:
    plan: Plan
    applied: Applied
    facts: Facts
    verdict: Verdict | None


def convert(request: Request) -> Conversion:
    source, options = request.source, request.options
    target = target_named(options.target)
    overrides.warn_of_unmatched(source, options)
    graph = _at_final_opset(request)
    if options.trt_plugins_precision:
        constraints.solve(graph, options, target)  # refuses a wrong number of types before anything slow

    evidence = gather_evidence(request)
    if request.plan is None:
        outcome = _make_plan(request, graph, evidence)
    else:
        outcome = _replay_plan(replace(request.plan, options=options), graph, evidence)
    check(outcome.applied.converted.proto, source.proto)

    verdict = _verdict_section(request, evidence, outcome.verdict)
    if verdict["passed"] is False:
        _refuse_or_warn(request, summary.failure(verdict))
    subject = assemble.Subject(source, request.source_name, request.output_name, options, evidence.statistics)
    report = assemble.conversion(subject, verdict, outcome.plan, outcome.applied, outcome.facts)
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


def _make_plan(request: Request, graph: Graph, evidence: Evidence) -> _Outcome:
    options = request.options
    if graph is not request.source:
        options = replace(options, opset=graph.opset)  # so that a replay raises the opset too
    planner = Planner(graph, request.source.fingerprint, options, evidence.statistics)
    if evidence.verifier is None:
        plan = planner.plan()
        return _Outcome(plan, apply(graph, plan), planner.facts, None)
    best = search(planner, evidence.verifier)
    return _Outcome(best.plan, best.applied, planner.facts, best.verdict)


def _replay_plan(plan: Plan, graph: Graph, evidence: Evidence) -> _Outcome:
    applied = apply(graph, plan)
    facts = Facts.gather(graph, plan.options, evidence.statistics).after_rescaling(applied.rescaled)
    if evidence.verifier is None:
        _refuse_overflowing_weights(plan, facts)
        return _Outcome(plan, applied, facts, None)
    return _Outcome(plan, applied, facts, evidence.verifier.verify(applied.converted))


def _refuse_overflowing_weights(plan: Plan, facts: Facts) -> None:
    """Retrained weights may have left the format, which must not go unnoticed for lack of data."""
    for node, value in facts.convertible_operands():
        is_low_weight = value in facts.graph.constants and not node.is_among(plan.fp32) and value not in plan.masks
        peak = facts.ranges_with_masks[value].peak if is_low_weight else 0
        if peak > plan.options.precision.largest:
            raise ToleranceError(
                f"The weight '{value}' reaches {peak:.3g}, and {plan.origin} would make it "
                f"infinite. List '{node.name}' under \"fp32\" there, or verify with --calibration_data."
            )


def _verdict_section(request: Request, evidence: Evidence, verdict: Verdict | None) -> record.Section:
    if verdict is None or evidence.verifier is None:
        return record.unverified(evidence.why_unverified, Criteria.of(request.options))
    return record.verified(verdict, evidence.verifier)


def _refuse_or_warn(request: Request, failure: str) -> None:
    """A missed tolerance is an error, unless the user forced the nodes and asked for no tolerance."""
    if request.plan is not None:
        raise ToleranceError(f"With {request.plan.origin}, {failure}. Or convert without the plan.")
    if not request.options.forces_nodes_low:
        raise ToleranceError(
            f"Even in FP32, {failure}. The cause is not precision, but a change of opset, "
            "the device, or a model that does not repeat itself."
        )
    message = f"With the nodes that are forced to 16 bits, {failure}. Or include fewer nodes."
    if request.options.tolerance is not None:
        raise ToleranceError(message)
    warn(message)
