"""The steps of one conversion, from the loaded model to its report.

``convert_model`` reads from top to bottom:

1. It checks the options against the model, and prepares the graph. Bad input fails here, before anything slow.
2. It runs the original on the feeds, for the range of every tensor and for the outputs to compare with.
3. It finds a plan, or replays the user's. The plan's model is verified, and a search changes it if it fails.
4. It renames the tensors whose values changed, and runs ONNX's checker.
5. It builds the report, and decides whether the result must be refused.

Nothing here writes a file. A refusal is returned and not raised, so that the caller can still write the report.
"""

from __future__ import annotations

from typing import NamedTuple

from autocast.calibration.profile import profile
from autocast.calibration.statistics import InputStatistics
from autocast.errors import AutocastError, ModelError, ToleranceError, listing
from autocast.graph.graph import Graph
from autocast.graph.operators import Effect
from autocast.graph.save import check
from autocast.log import warn, warnings_so_far
from autocast.measure import Request, measure
from autocast.passes.rescale import with_changed_tensors_renamed
from autocast.passes.retype import with_interface_of, without_the_other_format
from autocast.plan import Heading, Plan
from autocast.planning import Outcome, Planning
from autocast.report import advice
from autocast.report.build import add_trtexec, conversion_record
from autocast.report.schema import ConversionRecord
from autocast.report.speed import Estimator
from autocast.rules.partition import load_solver
from autocast.runtime.providers import plugin_paths
from autocast.runtime.tensorrt import EngineBuilder
from autocast.system import thread_pool
from autocast.verify.checks import BuildCheck
from autocast.verify.divergence import conclude
from autocast.verify.verdict import Criteria


class Conversion(NamedTuple):
    graph: Graph
    plan: Plan
    record: ConversionRecord
    refusal: AutocastError | None  # why the graph must not be given to the user


def convert_model(request: Request) -> Conversion:
    """Convert one model."""
    source, options = request.source, request.options

    # Check the options, and prepare the graph.
    criteria = Criteria.of(options, source)
    builder = EngineBuilder.find(plugin_paths(options.trt_plugins)) if options.check_build else None
    widened = without_the_other_format(source, options.precision)
    planning = Planning(request, widened)

    # Run the original. ONNX Runtime loads a model on one core, so another core imports SciPy meanwhile.
    with thread_pool() as meanwhile:
        meanwhile.submit(load_solver)
        measured = measure(request, criteria)
    seen = InputStatistics() if measured.statistics is None else measured.statistics.inputs
    shapes = profile(source, seen, options.profile_shapes, options.batch_size)

    # Find the plan, and verify its model.
    outcome = planning.run(measured, None if builder is None else BuildCheck(builder, source, shapes))
    source.weights.check_unchanged()  # a file that changed meanwhile must not be blamed on the result

    # Finish the model.
    converted = outcome.applied.converted
    if widened is not source and options.keep_io_types:
        converted = with_interface_of(converted, source)
    result, renamed = with_changed_tensors_renamed(converted, source, outcome.applied.rescaled.origins)
    check(result.proto, source.proto)
    conclusion = None
    if outcome.initial is not None and outcome.verdict is not None:
        conclusion = conclude(outcome.initial.adjusted.verifier, converted, outcome.verdict, options)
    source.weights.free_scratch()

    # Report.
    estimator = Estimator(source, measured.statistics, outcome.plan.options, outcome.facts.work)
    record = conversion_record(request, measured, outcome, conclusion, estimator)
    record.renamed = dict(renamed)
    why_refused = _why_refused(request, outcome, converted, record)
    if why_refused is None:
        add_trtexec(record, converted, options, shapes, outcome.tf32)
    if outcome.of_rules is not None:
        for warning in advice.costly_search(record, estimator.speeds(outcome.of_rules, outcome.tf32)):
            warn(warning)
    for warning in advice.warnings_about(record, request, measured):
        warn(warning)
    record.warnings = warnings_so_far()
    refusal = ToleranceError(why_refused) if why_refused else advice.too_slow(record, options.min_speedup)
    return Conversion(result, outcome.plan, record, refusal)


def _why_refused(request: Request, outcome: Outcome, converted: Graph, record: ConversionRecord) -> str | None:
    """Return the message for a result that is not accurate enough, or that is not known to be."""
    options, checked = request.options, record.verification
    if options.force_io_types and (why := _harm_of_forced_interface(outcome, converted)):
        return why
    if request.plan is not None and outcome.verdict is None and (why := _overflowing_weight(outcome)):
        return why
    if record.passed is False and checked is not None:
        why = advice.failure(record, checked)
        if checked.run_failure:
            raise ModelError(f"{record.original}: {why}. This is no matter of accuracy, so no tolerance would help.")
        return advice.failed_conversion(request, why)
    if record.passed is None and options.has_own_criteria and options.verify_samples != 0:
        return (
            f"{record.original}: the tolerance could not be checked: {record.not_verified}. "
            "Give --verify_samples 0 to write the result unverified."
        )
    return None


def _harm_of_forced_interface(outcome: Outcome, converted: Graph) -> str | None:
    """Warn of each rule that ``--force_io_types`` overrides, and return a message if the flag cannot be followed.

    Without a verdict, nothing would catch a value that is out of range, so such a value is refused.
    """
    for node, reason in ({} if outcome.planner is None else outcome.planner.overridden).items():
        if node.effect is not Effect.INTERFACE:
            continue
        if outcome.verdict is None and reason.heading in (Heading.TOO_LARGE, Heading.TOO_SMALL, Heading.WHOLE_NUMBER):
            return f"With --force_io_types, '{node.name}' would be wrong ({reason}). Drop that flag."
        warn(f"--force_io_types makes '{node.name}' 16-bit, which may do harm on other data ({reason}).")

    precision = outcome.plan.options.precision
    floats = filter(converted.is_float, [*converted.inputs, *converted.outputs])
    others = [name for name in floats if converted.types[name] != precision.onnx_type]
    if not others:
        return None
    return (
        f"--force_io_types: {listing(others)} cannot be {precision.label}, because it is a constant or of "
        "another float type, or a plan holds it. Drop that flag."
    )


def _overflowing_weight(outcome: Outcome) -> str | None:
    """Return a message if a replayed plan would make a weight infinite, as it may after the model was retrained."""
    plan, facts = outcome.plan, outcome.facts
    for node, value in facts.convertible_operands():
        if value not in facts.graph.constants or node.is_among(plan.fp32) or value in plan.masks:
            continue
        peak = facts.ranges_with_masks[value].peak
        if peak > plan.options.precision.largest:
            return (
                f"The weight '{value}' reaches {peak:.3g}, and {plan.origin} would make it "
                f"infinite. List '{node.name}' under \"fp32\" there, or verify with --calibration_data."
            )
    return None
