"""The flow of a conversion: calibrate, plan, rewrite, verify, search, check, report."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from autocast.base.errors import UsageError
from autocast.calibration.inputs import InputStatistics
from autocast.calibration.profile import profile, wanted_shapes
from autocast.flows import refusals
from autocast.flows.measure import Measurements, Request, measure
from autocast.ir import constraints
from autocast.ir.check import check
from autocast.ir.graph import Graph
from autocast.plan import Plan
from autocast.policy import overrides
from autocast.policy.facts import Facts
from autocast.policy.min_cut import load_solver
from autocast.policy.planner import Planner
from autocast.report import assemble, engine, verification
from autocast.report.report import Report
from autocast.runtime.builder import EngineBuilder
from autocast.runtime.providers import plugin_paths
from autocast.search.checked import CheckedPlan, checked_search
from autocast.targets.target import target_named
from autocast.transforms.apply import apply
from autocast.transforms.interface import with_interface_of
from autocast.transforms.prepare import opset
from autocast.transforms.prepare.widen import without_the_other_format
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
    graph = _at_final_opset(widened, request)
    _check_options(graph, request)

    with ThreadPoolExecutor(1) as meanwhile:  # ONNX Runtime loads a model on one core
        meanwhile.submit(load_solver)
        measured = measure(request, criteria)
    seen = InputStatistics() if measured.statistics is None else measured.statistics.inputs
    shapes = profile(source, seen, options.profile_shapes)
    build_check = None if builder is None else BuildCheck(builder, source, shapes)
    if request.plan is None:
        outcome = _make_plan(request, graph, measured, build_check)
    else:
        outcome = _replay_plan(replace(request.plan, options=options), graph, measured, build_check)

    source.weights.check_unchanged()  # or its failures would be blamed on the result
    converted = outcome.applied.converted
    if widened is not source and options.keep_io_types:
        converted = with_interface_of(converted, source)
    check(converted.proto, source.proto)
    if options.force_io_types:
        refusals.require_low_interface(converted, options)
    if measured.verifier is None or outcome.verdict is None:
        verdict = verification.unverified(measured.why_unverified, criteria.tolerance)
    else:
        conclusion = conclude(measured.verifier, converted, outcome.verdict, options.state)
        verdict = verification.verified(conclusion, outcome.reachable_tolerance)
    if verdict["passed"] is False:
        refusals.refuse_or_warn(request, verdict)

    subject = assemble.Subject(source, request.source_name, request.output_name, options, measured.statistics)
    sections = verdict | engine.build_section(outcome.build)
    if verdict["passed"] is not False:
        sections |= engine.command_section(request.output_name, converted, outcome.plan, shapes, outcome.build)
    report = assemble.conversion(subject, sections, outcome.plan, outcome.applied, outcome.facts)
    return Conversion(converted, outcome.plan, report)


def _at_final_opset(graph: Graph, request: Request) -> Graph:
    if request.plan is None:
        return opset.raise_where_useful(graph, request.options)
    if request.plan.graph != request.source.fingerprint:
        raise UsageError(
            f"{request.plan.origin} was made for another graph than {request.source_name}: their nodes or their "
            "weights' shapes differ. Convert this model with --save_plan to get a plan for it."
        )
    return opset.at_least(graph, request.options.opset)


def _check_options(graph: Graph, request: Request) -> None:
    """Refuse options that do not fit the model, before anything slow."""
    options = request.options
    target = target_named(options.target)
    overrides.warn_of_unmatched(request.source, options)
    wanted_shapes(graph, options.profile_shapes)
    if options.trt_plugins_precision:
        constraints.type_constraints(graph, options, target)


def _make_plan(request: Request, graph: Graph, measured: Measurements, build_check: BuildCheck | None) -> CheckedPlan:
    options = request.options
    if graph.opset != request.source.opset:
        options = replace(options, opset=graph.opset)  # so that a replay raises the opset too
    planner = Planner(graph, request.source.fingerprint, options, measured.statistics)
    for name, reason in request.fp32_interface.items():
        planner.pin([planner.facts.graph.by_name[name]], reason)
    if options.force_io_types:
        refusals.check_forced_interface(planner.overridden, is_verified=measured.verifier is not None)
    return checked_search(planner, measured.verifier, build_check)


def _replay_plan(plan: Plan, graph: Graph, measured: Measurements, build_check: BuildCheck | None) -> CheckedPlan:
    applied = apply(graph, plan)
    facts = Facts.gather(graph, plan.options, measured.statistics).after_rescaling(applied.rescaled)
    verifier, verdict = measured.verifier, None
    if verifier is None:
        refusals.refuse_overflowing_weights(plan, facts)
    else:
        verdict = verifier.with_load_check(applied.converted, verifier.verify(applied.converted))
    build = None if build_check is None else build_check.build(applied.converted)
    return CheckedPlan(plan, applied, facts, build, verdict)
