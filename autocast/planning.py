"""Finds the plan of a conversion, or replays the user's, and verifies the model that it gives.

``Planning`` is the entry point. It works in three steps:

1. It prepares the graph: it raises the opset if need be, folds constants, and makes one node of each norm.
   With ``--fuse``, each fuser's graph is a further candidate, and the fastest one that passes wins.
2. The rules propose a plan, and ``search/`` changes it until its model is within the tolerance.
   That model must then load in ONNX Runtime, and with ``--check_build`` it must build with TensorRT.
   If a runtime refuses it, the nodes to blame stay FP32, and the search starts again.
3. If the search changed the plan, it works out what other tolerances and other targets would have given.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from autocast.arrays import FP16
from autocast.calibration.profile import wanted_shapes
from autocast.calibration.statistics import Statistics
from autocast.config import FUSERS
from autocast.errors import ModelError, RunError, UsageError, listing, rounded_up
from autocast.graph.constraints import type_constraints
from autocast.graph.graph import Graph
from autocast.graph.work import ATTENTION, free_batch_axes
from autocast.log import logger, warn
from autocast.measure import Measurements, Request
from autocast.passes import opset
from autocast.passes.apply import Applied, apply
from autocast.passes.norms import decompose
from autocast.passes.prepare import Prepared, contrib_operators, fused_by, prepare, prepare_as_planned, promising_fusers
from autocast.plan import Plan
from autocast.rules import overrides
from autocast.rules.facts import Facts
from autocast.rules.planner import Planner
from autocast.runtime.fusers import Fuser, require_fusers
from autocast.runtime.tensorrt import Build
from autocast.search.search import Candidate, Moves, NotVerifiedError, Search, corrections
from autocast.targets.speed import CLEARLY_FASTER, estimate
from autocast.targets.target import target_named, target_of
from autocast.verify.checks import (
    BuildCheck,
    Gate,
    Refusal,
    error_on_other_masks,
    repair,
    run_failure,
    with_last_checks,
)
from autocast.verify.verdict import Verdict, margin
from autocast.verify.verifier import InitialVerdict, Verifier, initial_verdict

_MOST_SEARCHES = 4
_FEEDS_TO_SCREEN = 2  # enough to see that a fuser broke the model
_MOST_ERROR_OF_A_FUSER = 0.25  # as a share of the tolerance. In FP32 a fused model should have no error at all

_MOST_CHOICES = 6
_STEPS = 5  # tolerances from the user's to that of the rules' plan, evenly spaced on a logarithmic axis
_RUNS_FOR_CHOICES = 10  # how many more plans of a cheap model may be verified, only to list them
_CUTS_FOR_A_PREDICTION = 32
_COST_WORTH_A_PREDICTION = 0.025  # of the estimated time: 5% on one of two runtimes, the least that a summary mentions
_OTHER_TARGETS = {"any": ("tensorrt", "cuda"), "tensorrt": ("cuda",)}


class Choice(NamedTuple):
    """A verified result, and the tolerance that gives it."""

    tolerance: float
    error: float
    converted: Graph
    tf32: bool  # false if it must run with TF32 off


class Outcome(NamedTuple):
    """A plan, its model, and all that was found out about that model."""

    plan: Plan
    applied: Applied
    facts: Facts
    verdict: Verdict | None = None
    initial: InitialVerdict | None = None
    build: Build | None = None
    planner: Planner | None = None  # a replay has none
    search: Search | None = None

    # The report holds the result against these other conversions.
    all_low: Graph | None = None  # with every node in 16 bits that can be, unless that is the result
    of_rules: Graph | None = None  # the model of the rules' plan, if the search changed that plan
    choices: Sequence[Choice] = ()
    by_target: Mapping[str, Graph] = {}

    @property
    def tf32(self) -> bool:
        """False if the model must run with TF32 off."""
        return self.initial is None or not self.initial.turns_tf32_off


class Planning:
    """Plans one conversion. The constructor runs no feed, and raises an error for options that do not fit the model."""

    def __init__(self, request: Request, graph: Graph) -> None:
        options = request.options
        self._request = request
        self._graph = graph
        self._custom_rule = overrides.CustomRule(options)
        _check_options(graph, request)
        if request.plan is None:
            self._chosen_nodes = overrides.chosen_by_the_user(graph, options, self._custom_rule.exclusions(graph))
            may_add_tensors = request.runs_the_original or request.statistics is None
            self._prepared = prepare(graph, options, self._chosen_nodes, may_add_tensors)
        else:
            with _blaming_the_fuser(request.plan):
                self._prepared = prepare_as_planned(graph, replace(request.plan, options=options))
        overrides.warn_of_unmatched([request.source, self._prepared.graph], options)
        self._fusers = [Fuser(library) for library in FUSERS] if options.fuse and request.plan is None else []
        if self._fusers and request.runs_the_original and options.verify_samples != 0:
            self._fusers = [fuser for library in FUSERS for fuser in promising_fusers(library, graph)]
            if not self._fusers:
                warn("Nothing was fused: no fuser finds anything to fuse in the model's first layers.")

    def run(self, measured: Measurements, build_check: BuildCheck | None) -> Outcome:
        """Return the best plan, or the user's own. Its verdict may be a failure."""
        return _with_alternatives(self._best(measured, build_check))

    def _best(self, measured: Measurements, build_check: BuildCheck | None) -> Outcome:
        request, prepared = self._request, self._prepared
        statistics = measured.statistics_of(prepared.graph) if prepared.has_new_tensors else measured.statistics
        if request.plan is not None:
            plan = replace(request.plan, options=request.options)
            if plan.fuser is not None and measured.verifier is not None:
                with _blaming_the_fuser(plan):
                    _require_masks_to_work(measured.verifier, decompose(prepared.graph))
            return _replay(plan, prepared.graph, statistics, measured.verifier, build_check)

        planner = self._planner(prepared, None, statistics)
        fused = self._best_fused(planner, measured, build_check) if self._fusers else None
        outcome = fused or _checked_search(planner, measured.verifier, build_check)
        has_failed = outcome.verdict is not None and not outcome.verdict.passed
        if not has_failed or not prepared.rewritten or request.options.forces_nodes_low:
            return outcome
        # Folding changes the last digit of FP32 values, and some models amplify even that.
        logger.info("The search starts again without folding or joining nodes, because even FP32 fails with that.")
        as_it_was = Prepared(opset.at_least(self._graph, prepared.graph.opset), (), has_new_tensors=False)
        return _checked_search(self._planner(as_it_was, None, measured.statistics), measured.verifier, build_check)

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

    def _best_fused(self, unfused: Planner, measured: Measurements, build_check: BuildCheck | None) -> Outcome | None:
        """Try the fusers, the most promising first. Return the first result that passes and beats the unfused one."""
        verifier = measured.verifier
        if verifier is None:
            warn(f"Nothing was fused, because a fuser's work must be verified: {measured.why_unverified}.")
            return None
        remarks = []
        graphs, seconds = {}, {}
        for fuser in self._fusers:
            try:
                graphs[fuser], seconds[fuser] = self._screened(fuser, measured, verifier)
            except (ModelError, RunError) as error:
                remarks.append(f"{fuser} is not used, because {str(error).rstrip('.')}")
                logger.info("The fuser of %s.", remarks[-1])

        to_beat = _seconds_on_each_runtime(unfused.facts, apply(unfused.graph, unfused.plan()).converted)
        for fuser in sorted(graphs, key=lambda each: _rank(graphs[each].graph, seconds[each])):
            prepared = graphs[fuser]
            planner = self._planner(prepared, fuser.library, measured.statistics_of(prepared.graph))
            outcome = _checked_search(planner, verifier, build_check)
            if outcome.verdict is None or not outcome.verdict.passed:
                remarks.append(f"with {fuser} the result fails verification")
            elif _seconds_on_each_runtime(outcome.facts, outcome.applied.converted) >= to_beat:
                remarks.append(f"with {fuser} the result is no faster")
            else:
                return outcome
        warn(f"Nothing was fused: {'; '.join(remarks)}.")
        return None

    def _screened(self, fuser: Fuser, measured: Measurements, verifier: Verifier) -> tuple[Prepared, list[float]]:
        """Return the fuser's graph, and its estimated times in FP32.

        Raises a ``ModelError`` that says why, if the graph is of no use or does not give the original's outputs.
        """
        options = self._request.options
        logger.info("Trying the fuser of %s.", fuser)
        graph = fused_by(fuser, self._graph)
        lost = sorted(self._chosen_nodes - graph.by_name.keys())
        if lost:
            raise ModelError(f"it fuses {listing(lost, 2)}, whose precision a flag sets")
        if contrib_operators(graph.proto).total() <= contrib_operators(self._graph.proto).total():
            raise ModelError("it finds nothing to fuse")
        exact = replace(verifier, runner=verifier.runner.without_tf32())
        verdict = exact.on(verifier.sample(_FEEDS_TO_SCREEN)).verify(graph)
        if verdict.run_failure:
            raise ModelError(f"its model does not run: {verdict.run_failure}")
        if verdict.worst.severity > _MOST_ERROR_OF_A_FUSER:
            raise ModelError(f"its model is off by {verdict.error:.2g} even in FP32")
        _require_masks_to_work(verifier, graph)
        prepared = prepare(graph, options, self._chosen_nodes, may_add_tensors=True)
        if fuser.model_type is not None:  # a replay must use the same patterns
            prepared = prepared._replace(rewritten=(str(fuser), *prepared.rewritten))
        facts = Facts.gather(prepared.graph, options, measured.statistics_of(prepared.graph, verifier.sample(1)))
        return prepared, _seconds_on_each_runtime(facts, prepared.graph)


def _rank(fused: Graph, seconds: Sequence[float]) -> float:
    """Return the time by which a fuser's graph is ranked. The lowest time is tried first.

    If two graphs have about the same estimate, the one with fused attention ranks first. Fused attention writes no
    scores to memory, so its advantage grows on sequences that are longer than the samples.
    """
    has_fused_attention = not contrib_operators(fused.proto).keys().isdisjoint(ATTENTION)
    return sum(seconds) * (1 if has_fused_attention else CLEARLY_FASTER)


def _require_masks_to_work(verifier: Verifier, fused: Graph) -> None:
    """Raise a ``ModelError`` if fused attention only works for right padding, which is all that most data has."""
    error = error_on_other_masks(verifier, fused)
    if error > _MOST_ERROR_OF_A_FUSER * FP16.default_tolerance:
        raise ModelError(f"its model is off by {error:.2g} when the attention mask pads on the left or has gaps")


def _check_options(graph: Graph, request: Request) -> None:
    """Raise a ``UsageError`` for a plan or a flag that does not fit this model."""
    options = request.options
    target = target_of(options)
    if request.plan is not None and request.plan.graph != request.source.fingerprint:
        raise UsageError(
            f"{request.plan.origin} was made for another graph than {request.source_name}: their nodes or their "
            "weights' shapes differ. Convert this model with --save_plan to get a plan for it."
        )
    for flag in ("fuse", "force_io_types", "min_speedup", "trt_plugins_precision"):
        if target.stores_only and getattr(options, flag):
            raise UsageError(
                f"--{flag} does not go with --target cpu, which only makes the file smaller and computes in FP32. "
                "Drop the flag, or name another --target."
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
    """Add to an error that the plan needs a fuser, whose installed version may fuse differently today."""
    try:
        yield
    except ModelError as error:
        if plan.fuser is None:
            raise
        raise ModelError(f"{plan.origin} needs the fuser of {plan.fuser}, but {error}. Make a new plan.") from error


def _seconds_on_each_runtime(facts: Facts, converted: Graph) -> list[float]:
    """Return the estimated times of a form of the planned graph."""
    work = facts.work.of_converted(converted).at_batch_size(facts.options.batch_size)
    return [estimate(converted, work, runtime).seconds for runtime in facts.target.runtimes]


# One search, with the checks of its real model.


def _replay(
    plan: Plan, graph: Graph, statistics: Statistics | None, verifier: Verifier | None, build_check: BuildCheck | None
) -> Outcome:
    applied = apply(graph, plan)
    facts = Facts.gather(graph, plan.options, statistics).after_rescaling(applied.rescaled)
    verdict = initial = None
    if verifier is not None:
        initial = initial_verdict(verifier, applied.converted)
        verdict = with_last_checks(initial.adjusted.verifier, applied.converted, initial.adjusted.verdict)
    build = None if build_check is None else build_check.build(applied.converted)
    return Outcome(plan, applied, facts, verdict, initial, build)


def _checked_search(planner: Planner, verifier: Verifier | None, build_check: BuildCheck | None) -> Outcome:
    """Return the best plan, or without a verifier the rules' plan. A node that a runtime refuses stays FP32."""
    for searches_left in reversed(range(_MOST_SEARCHES)):
        outcome = _search(planner, verifier)
        verdict = outcome.verdict
        if outcome.initial is not None and verdict is not None and verdict.run_failure:
            gate = Gate("the runtime", partial(_run_refusal, outcome.initial.adjusted.verifier, verdict))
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


def _search(planner: Planner, verifier: Verifier | None) -> Outcome:
    """Verify the rules' plan, search from it, and load the real model of the best plan."""
    plan = planner.plan()
    applied = apply(planner.graph, plan)
    if verifier is None:
        return Outcome(plan, applied, planner.facts, planner=planner)
    initial = initial_verdict(verifier, applied.converted, will_search=True)
    verifier, verdict = initial.adjusted
    search = Search(planner, verifier, Candidate(plan, applied, verdict))
    best = search.solve(verdict.tolerance)
    verdict = with_last_checks(verifier, best.applied.converted, best.verdict)
    return Outcome(best.plan, best.applied, planner.facts, verdict, initial, None, planner, search)


def _run_refusal(verifier: Verifier, failed: Verdict, converted: Graph) -> Refusal | None:
    words = run_failure(verifier, converted, failed)
    return None if words is None else Refusal(words)


def _build_refusal(check: BuildCheck, converted: Graph) -> Refusal | None:
    build = check.build(converted)
    return None if build.refusal is None else Refusal(build.refusal, build.refused_node)


# What the user could have had instead.


def _with_alternatives(outcome: Outcome) -> Outcome:
    plan, search = outcome.plan, outcome.search
    if plan.fp32 or plan.fp32_arithmetic:
        all_low = apply(outcome.applied.source, replace(plan, fp32={}, fp32_arithmetic={}))
        outcome = outcome._replace(all_low=all_low.converted)
    if search is None or outcome.initial is None or outcome.verdict is None or plan == search.rules.plan:
        return outcome
    chosen = Candidate(plan, outcome.applied, outcome.verdict)
    return outcome._replace(
        of_rules=search.rules.applied.converted,
        choices=_other_tolerances(search, outcome.initial, chosen),
        by_target=_other_targets(search, chosen),
    )


def _other_tolerances(search: Search, initial: InitialVerdict, chosen: Candidate) -> list[Choice]:
    """Return the chosen plan and faster ones, the fastest first, each with a ``--tolerance`` that gives exactly it.

    Each row comes from running the search's own loop at that tolerance. A row that would need many more runs is left
    out. There are no rows without a search, or where several limits apply, which one number cannot scale.
    """
    options, tolerance = search.planner.facts.options, chosen.verdict.tolerance
    has_one_limit = options.atol is None and options.rtol is None and isinstance(options.tolerance, float | None)
    if _least_tolerance(initial.by_default.verdict) <= tolerance or not has_one_limit or not chosen.verdict.passed:
        return []
    first, tf32 = initial.by_default, not initial.turns_tf32_off
    by_default = search
    if initial.adjusted is not first:
        by_default = Search(search.planner, first.verifier, search.rules._replace(verdict=first.verdict))
    by_default.runs_left = 1

    # From the first of these tolerances on, there is no search. From the second on, no output's tail is FP32 either.
    rules_pass_at = _least_tolerance(first.verdict)
    no_warnings_at = max([rules_pass_at, *(part.severity * tolerance for part in first.verdict.weakest_parts)])
    without_a_search = [rounded_up(each) for each in (rules_pass_at, no_warnings_at) if each < math.inf]
    of_rules = list(_solutions(by_default, without_a_search, tf32=True))

    search.runs_left = _RUNS_FOR_CHOICES if search.is_cheap else 0
    end = min(rules_pass_at, initial.holds_below)
    tolerances = [_least_tolerance(each.verdict) for each in search.verified.values()]
    if end < math.inf:
        tolerances += np.geomspace(tolerance, end, _STEPS)[1:-1].tolist()
    typed = {rounded_up(each) for each in tolerances if each > tolerance}
    between = list(_solutions(search, sorted(each for each in typed if each < end), tf32))

    rows = [_choice(chosen, tf32)]
    for row in between:
        is_better = search.costs.of_model(row.converted) < search.costs.of_model(rows[-1].converted)
        if is_better and len(rows) + len(of_rules) < _MOST_CHOICES:
            rows.append(row)
    for row in of_rules:
        if row.converted is not rows[-1].converted:
            rows.append(row)
    return rows[::-1] if len(rows) > 1 else []


def _other_targets(search: Search, chosen: Candidate) -> dict[str, Graph]:
    """Return the model that the search predicts for each narrower ``--target``. These are not verified.

    Another target can regain only the speed that the search gave up. If it gave up little, the result is empty.
    """
    if not search.attributions or search.cost_of(chosen) - search.cost_of(search.rules) < _COST_WORTH_A_PREDICTION:
        return {}
    attribution, points = next(iter(search.attributions.values()))
    planner, rules, tolerance = search.planner, search.rules, chosen.verdict.tolerance
    predicted = corrections([(points[0], rules.verdict)], tolerance)
    models = {}
    for target in _OTHER_TARGETS.get(planner.facts.options.target, ()):
        sums_in_fp16 = target_named(target).arithmetic.terms_per_rounding is not None
        # An infinite error, as from a flipped confident score, gives no prediction. So verify the rules' plan instead.
        if math.isinf(rules.verdict.needed_tolerance) and not sums_in_fp16 and _passes_with_fp32_sums(search):
            models[target] = rules.applied.converted
            continue
        errors = {source: error for source, error in attribution.errors.items() if sums_in_fp16 or not source.is_sum}
        moves = Moves(planner, rules.plan, search.costs_on(target))
        frontier = moves.frontier(attribution._replace(errors=errors), _CUTS_FOR_A_PREDICTION)
        passing = [point for point in frontier if predicted(point) <= tolerance * margin(rules.verdict)]
        if passing:
            models[target] = apply(planner.graph, moves.plan(passing[0], errors)).converted
    return models


def _passes_with_fp32_sums(search: Search) -> bool:
    """Return whether the rules' plan would pass on a target whose MatMul and Conv sum in FP32."""
    runner = search.verifier.runner
    if search.verifier.is_on_a_device:
        return False  # a device's sums cannot be changed
    runner = replace(runner, arithmetic=replace(runner.arithmetic, terms_per_rounding=None))
    return replace(search.verifier, runner=runner).verify(search.rules.applied.converted).passed


def _solutions(search: Search, tolerances: list[float], tf32: bool) -> Iterator[Choice]:
    for tolerance in tolerances:
        with suppress(NotVerifiedError):
            candidate = search.solve(tolerance)
            if candidate.verdict.passed:
                yield _choice(candidate, tf32)


def _choice(candidate: Candidate, tf32: bool) -> Choice:
    return Choice(candidate.verdict.tolerance, candidate.verdict.error, candidate.applied.converted, tf32)


def _least_tolerance(verdict: Verdict) -> float:
    """Return the least tolerance at which the verdict would pass with its margin."""
    return verdict.needed_tolerance / margin(verdict)
