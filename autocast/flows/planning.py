"""Prepares the graph, and finds or replays its plan. With ``--fuse`` it keeps the quickest fused one that holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from autocast.analysis.cost.speed import estimate
from autocast.analysis.cost.work import free_batch_axes
from autocast.base.errors import ModelError, RunError, UsageError, listing
from autocast.base.log import logger, warn
from autocast.base.precision import FP16
from autocast.calibration.profile import wanted_shapes
from autocast.calibration.statistics import Statistics
from autocast.flows.checked import CheckedPlan, checked_search, replay
from autocast.flows.measure import Measurements, Request
from autocast.ir.constraints import type_constraints
from autocast.ir.graph import Graph
from autocast.options import FUSERS
from autocast.plan import Plan
from autocast.policy import overrides
from autocast.policy.facts import Facts
from autocast.policy.planner import Planner
from autocast.runtime.fusers import require_fusers
from autocast.targets.target import target_of
from autocast.transforms.apply import apply
from autocast.transforms.prepare import opset
from autocast.transforms.prepare.fusion import fused_by
from autocast.transforms.prepare.steps import Prepared, prepare, prepare_as_planned
from autocast.transforms.spell_out import spell_out
from autocast.verify.gates.build import BuildCheck
from autocast.verify.gates.masks import error_on_other_masks
from autocast.verify.verifier import Verifier

_FEEDS_TO_SCREEN = 2
_MOST_ERROR_OF_A_FUSER = 0.25  # of the tolerance. In FP32 it should have none


class Planning:
    """Making one refuses what does not fit the model, before anything slow."""

    def __init__(self, request: Request, graph: Graph) -> None:
        options = request.options
        self._request = request
        self._graph = graph
        self._custom_rule = overrides.CustomRule(options)
        _check_options(graph, request)
        if request.plan is None:
            self._apart = overrides.chosen_by_the_user(graph, options, self._custom_rule.exclusions(graph))
            may_add_tensors = request.runs_the_original or request.statistics is None
            self._prepared = prepare(graph, options, self._apart, may_add_tensors)
        else:
            with _blaming_the_fuser(request.plan):
                self._prepared = prepare_as_planned(graph, replace(request.plan, options=options))
        overrides.warn_of_unmatched([request.source, self._prepared.graph], options)

    def run(self, measured: Measurements, build_check: BuildCheck | None) -> CheckedPlan:
        request, prepared = self._request, self._prepared
        statistics = measured.statistics_of(prepared.graph) if prepared.has_new_tensors else measured.statistics
        if request.plan is not None:
            plan = replace(request.plan, options=request.options)
            if plan.fuser is not None and measured.verifier is not None:
                with _blaming_the_fuser(plan):
                    _require_masks_to_work(measured.verifier, spell_out(prepared.graph))
            return replay(plan, prepared.graph, statistics, measured.verifier, build_check)

        planner = self._planner(prepared, None, statistics)
        fused = self._best_fused(planner, measured, build_check) if request.options.fuse else None
        outcome = fused or checked_search(planner, measured.verifier, build_check)
        has_failed = outcome.verdict is not None and not outcome.verdict.passed
        if not has_failed or not prepared.rewritten or request.options.forces_nodes_low:
            return outcome
        # Rewriting changes FP32's last digit, which some models amplify. So the last resort is the graph as it was.
        logger.info("The search starts again without folding or joining nodes, because even FP32 fails with that.")
        as_it_was = Prepared(opset.at_least(self._graph, prepared.graph.opset), (), has_new_tensors=False)
        return checked_search(self._planner(as_it_was, None, measured.statistics), measured.verifier, build_check)

    def _planner(self, prepared: Prepared, fuser: str | None, statistics: Statistics | None) -> Planner:
        request, graph = self._request, prepared.graph
        options = request.options
        if graph.opset != request.source.opset:
            options = replace(options, opset=graph.opset)  # so that a replay raises the opset too
        blank = Plan(request.source.fingerprint, options, {}, rewritten=prepared.rewritten, fuser=fuser)
        planner = Planner(graph, blank, statistics, self._custom_rule.exclusions(graph))
        for name, reason in request.fp32_interface.items():
            planner.pin([planner.facts.graph.by_name[name]], reason)
        return planner

    def _best_fused(
        self, unfused: Planner, measured: Measurements, build_check: BuildCheck | None
    ) -> CheckedPlan | None:
        """The first fused conversion that passes, from the most promising, if it beats the unfused rules' plan."""
        verifier = measured.verifier
        if verifier is None:
            warn(f"Nothing was fused, because a fuser's work must be verified: {measured.why_unverified}.")
            return None
        remarks = []
        candidates = {}
        for fuser in FUSERS:
            try:
                candidates[fuser] = self._screened(fuser, measured, verifier)
            except (ModelError, RunError) as error:
                remarks.append(f"{fuser} is not used, because {str(error).rstrip('.')}")
                logger.info("The fuser of %s.", remarks[-1])

        to_beat = seconds_on_each_runtime(unfused.facts, apply(unfused.graph, unfused.plan()).converted)
        for fuser, (prepared, _) in sorted(candidates.items(), key=lambda entry: entry[1].seconds):
            planner = self._planner(prepared, fuser, measured.statistics_of(prepared.graph))
            outcome = checked_search(planner, verifier, build_check)
            if outcome.verdict is None or not outcome.verdict.passed:
                remarks.append(f"with {fuser} the result fails verification")
            elif seconds_on_each_runtime(outcome.facts, outcome.applied.converted) >= to_beat:
                remarks.append(f"with {fuser} the result is no quicker")
            else:
                return outcome
        warn(f"Nothing was fused: {'; '.join(remarks)}.")
        return None

    def _screened(self, fuser: str, measured: Measurements, verifier: Verifier) -> _Fused:
        """The fuser's graph, if it gives the original's outputs in FP32. Otherwise a ``ModelError`` says why not."""
        options = self._request.options
        graph = fused_by(fuser, self._graph)
        lost = sorted(self._apart - graph.by_name.keys())
        if lost:
            raise ModelError(f"it fuses {listing(lost, 2)}, whose precision a flag sets")
        if _contrib_nodes(graph) <= _contrib_nodes(self._graph):
            raise ModelError("it finds nothing to fuse")
        exact = replace(verifier, runner=verifier.runner.without_tf32())
        verdict = exact.on(verifier.sample(_FEEDS_TO_SCREEN)).verify(graph)
        if verdict.run_failure:
            raise ModelError(f"its model does not run: {verdict.run_failure}")
        if verdict.worst.severity > _MOST_ERROR_OF_A_FUSER:
            raise ModelError(f"its model is off by {verdict.error:.2g} even in FP32")
        _require_masks_to_work(verifier, graph)
        prepared = prepare(graph, options, self._apart, may_add_tensors=True)
        facts = Facts.gather(prepared.graph, options, measured.statistics_of(prepared.graph, verifier.sample(1)))
        return _Fused(prepared, seconds_on_each_runtime(facts, prepared.graph))


class _Fused(NamedTuple):
    prepared: Prepared
    seconds: list[float]  # estimated, in FP32


def _require_masks_to_work(verifier: Verifier, fused: Graph) -> None:
    error = error_on_other_masks(verifier, fused)
    if error > _MOST_ERROR_OF_A_FUSER * FP16.default_tolerance:
        raise ModelError(f"its model is off by {error:.2g} when the attention mask pads on the left or has gaps")


def _contrib_nodes(graph: Graph) -> int:
    return sum(node.proto is not None and bool(node.proto.domain) for node in graph.nodes)


def _check_options(graph: Graph, request: Request) -> None:
    options = request.options
    target = target_of(options)
    if request.plan is not None and request.plan.graph != request.source.fingerprint:
        raise UsageError(
            f"{request.plan.origin} was made for another graph than {request.source_name}: their nodes or their "
            "weights' shapes differ. Convert this model with --save_plan to get a plan for it."
        )
    if options.fuse and target.includes_tensorrt:
        raise UsageError(
            "--fuse writes ONNX Runtime's own operators, which TensorRT lacks. Give --target cuda or webgpu."
        )
    if options.fuse and request.plan is None:
        require_fusers()
    wanted_shapes(graph, options.profile_shapes)
    if "batch_size" in options.given and not free_batch_axes(graph):
        warn(f"--batch_size is ignored: no input of {request.source_name} has a free batch axis.")
    if options.trt_plugins_precision:
        type_constraints(graph, options, target)


@contextmanager
def _blaming_the_fuser(plan: Plan) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if plan.fuser is None:
            raise
        raise ModelError(f"{plan.origin} needs the fuser of {plan.fuser}, but {error}. Make a new plan.") from error


def seconds_on_each_runtime(facts: Facts, converted: Graph) -> list[float]:
    """Return the estimated times of a form of the planned graph."""
    work = facts.work.of_converted(converted).at_batch_size(facts.options.batch_size)
    return [estimate(converted, work, runtime).seconds for runtime in facts.target.runtimes]
