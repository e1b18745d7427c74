"""The flow of a conversion: calibrate, plan, rewrite, verify, search, check, report."""

from __future__ import annotations

from typing import NamedTuple

from autocast.base.errors import ToleranceError
from autocast.base.threads import thread_pool
from autocast.calibration.inputs import InputStatistics
from autocast.calibration.profile import profile
from autocast.flows import refusals
from autocast.flows.checked import CheckedPlan
from autocast.flows.measure import Request, measure
from autocast.flows.planning import Planning
from autocast.ir.check import check
from autocast.ir.graph import Graph
from autocast.plan import Plan
from autocast.policy.min_cut import load_solver
from autocast.report import assemble, engine, verification
from autocast.report.record import Section
from autocast.report.report import Report
from autocast.runtime.builder import EngineBuilder
from autocast.runtime.providers import plugin_paths
from autocast.transforms.interface import with_interface_of
from autocast.transforms.prepare.widen import without_the_other_format
from autocast.transforms.rename import with_changed_tensors_renamed
from autocast.verify.conclusion import conclude
from autocast.verify.gates.build import BuildCheck
from autocast.verify.judge.criteria import Criteria


class Conversion(NamedTuple):
    graph: Graph
    plan: Plan
    report: Report


def convert_model(request: Request) -> Conversion:
    source, options = request.source, request.options
    criteria = Criteria.of(options, source)
    builder = EngineBuilder.find(plugin_paths(options.trt_plugins)) if options.check_build else None
    widened = without_the_other_format(source, options.precision)
    planning = Planning(request, widened)
    with thread_pool() as meanwhile:  # ONNX Runtime loads a model on one core
        meanwhile.submit(load_solver)
        measured = measure(request, criteria)
    seen = InputStatistics() if measured.statistics is None else measured.statistics.inputs
    shapes = profile(source, seen, options.profile_shapes, options.batch_size)
    build_check = None if builder is None else BuildCheck(builder, source, shapes)
    outcome = planning.run(measured, build_check)
    source.weights.check_unchanged()  # or its failures would be blamed on the result
    converted = outcome.applied.converted
    if widened is not source and options.keep_io_types:
        converted = with_interface_of(converted, source)
    result, renamed = with_changed_tensors_renamed(converted, source, outcome.applied.rescaled.origins)
    check(result.proto, source.proto)
    if outcome.settled is None or outcome.verdict is None:
        verdict = verification.unverified(measured.why_unverified, criteria.tolerance)
    else:
        conclusion = conclude(outcome.settled.final.verifier, converted, outcome.verdict, options)
        verdict = verification.verified(conclusion, options)
    alternatives = outcome.alternatives()
    source.weights.free_scratch()
    refusal = _refusal(request, outcome, converted, verdict)
    subject = assemble.Subject(
        source, request.source_name, request.output_name, options, measured.statistics, outcome.tf32
    )
    sections = verdict | engine.build_section(outcome.build)
    sections["renamed"] = renamed
    if refusal is None:
        sections |= engine.command_section(request.output_name, converted, options, shapes, outcome.build, outcome.tf32)
    report = assemble.conversion(subject, sections, outcome.plan, outcome.applied, outcome.facts, alternatives)
    if refusal is None and options.min_speedup is not None:
        refusal = refusals.too_slow(report, options.min_speedup)
    if refusal is not None:
        raise refusals.with_report(refusal, report)
    return Conversion(result, outcome.plan, report)


def _refusal(request: Request, outcome: CheckedPlan, converted: Graph, verdict: Section) -> Exception | None:
    """The error for a result that is not accurate enough. It is raised once the report stands."""
    try:
        if request.options.force_io_types:
            overridden = {} if outcome.planner is None else outcome.planner.overridden
            refusals.check_forced_interface(overridden, is_verified=outcome.verdict is not None)
            refusals.require_low_interface(converted, request.options)
        if request.plan is not None and outcome.verdict is None:
            refusals.refuse_overflowing_weights(outcome.plan, outcome.facts)
        if verdict["passed"] is False:
            refusals.refuse_failure(request, verdict)
        if verdict["passed"] is None:
            refusals.refuse_unchecked_criteria(request, verdict)
    except ToleranceError as refusal:
        return refusal
    return None
