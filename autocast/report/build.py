"""Builds the record of a conversion, a comparison or a folder.

The functions here only read what the earlier steps found, and put it into the classes of ``schema.py``.
They run no model, convert nothing and issue no warning. The caller adds the warnings to the finished record.
"""

from __future__ import annotations

import os
import shlex
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import metadata
from typing import TypeVar

import numpy as np
import onnx

from autocast import __version__
from autocast.arrays import FLOAT, FP16, LOW_TYPES, TYPE_NAMES, Format
from autocast.calibration.probes import unexercised
from autocast.config import Options
from autocast.data.feeds import Feeds
from autocast.errors import counted, listing
from autocast.graph.constraints import Constraint, Constraints
from autocast.graph.dataflow import unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import Effect
from autocast.graph.ranges import Ranges, complete
from autocast.graph.save import weight_bytes
from autocast.graph.work import Work
from autocast.measure import Measurements, Request
from autocast.plan import Heading, Plan, Reason
from autocast.planning import Outcome
from autocast.recorder.index import Link
from autocast.report import schema
from autocast.report.schema import Change, ComparisonRecord, ConversionRecord, ModelRecord, NodeRow, PartRow
from autocast.report.speed import Estimator, low_share, missing_operators, reason_costs
from autocast.runtime.providers import onnxruntime
from autocast.runtime.tensorrt import Profile
from autocast.targets.target import target_of
from autocast.verify.divergence import Conclusion
from autocast.verify.verdict import Finding, SubjectErrors, Verdict, View

_MOST_FINDINGS = 50
_Kind = TypeVar("_Kind", ConversionRecord, ComparisonRecord)


def comparison_record(
    request: Request, measured: Measurements, converted: Graph, conclusion: Conclusion | None, tf32: bool
) -> ComparisonRecord:
    """Return the record of another converter's model, which gives no reasons for its FP32 nodes."""
    original = request.source
    ranges = complete(original, measured.statistics.ranges if measured.statistics else {})
    estimator = Estimator(original, measured.statistics, request.options)
    work = estimator.work_of(converted)
    record = _model_record(ComparisonRecord, request, measured, converted, work, conclusion)
    record.speed = estimator.speeds(converted, tf32)
    record.calibration = _calibration(original, measured, original, ranges)
    for node in converted.nodes:
        if any(converted.types.get(value) in TYPE_NAMES for value in node.outputs):
            record.nodes.append(_node_row(node, TYPE_NAMES[converted.float_type(node) or FLOAT], ranges, work))
    return record


def conversion_record(
    request: Request, measured: Measurements, outcome: Outcome, conclusion: Conclusion | None, estimator: Estimator
) -> ConversionRecord:
    """Return the record of one of our own conversions."""
    plan, facts, converted = outcome.plan, outcome.facts, outcome.applied.converted
    record = _model_record(ConversionRecord, request, measured, converted, estimator.work_of(converted), conclusion)
    record.calibration = _calibration(request.source, measured, facts.graph, facts.ranges_with_masks)
    record.nodes = _planned_nodes(outcome)
    record.totals.fp32_arithmetic_share = sum(node.work for node in record.nodes if node.fp32_arithmetic)
    exponents = {name: -exponent for name, exponent in plan.exponents.items()}
    record.rescaling = schema.Rescaling(exponents, dict(outcome.applied.rescaled.weights))
    record.masks = list(plan.masks)
    record.fuser = plan.fuser
    if (build := outcome.build) is not None:
        builds = build.refusal is None
        record.build = schema.EngineBuild(
            build.builder, builds, build.refusal, build.original_builds, build.kernels, build.fused_attention
        )

    record.speed = estimator.speeds(converted, outcome.tf32)
    record.choices = estimator.choice_rows(outcome.choices)
    record.other_targets = estimator.target_gains(outcome.by_target, outcome.tf32)
    at_best = record.speed if outcome.all_low is None else estimator.speeds(outcome.all_low, outcome.tf32)
    reasons = {node: _why_fp32(node, constraints, plan) for node, constraints in facts.constraints.items()}
    if facts.target.stores_only:  # every node is FP32, so only the reasons for FP32 weights say anything
        reasons = {node: reason for node, reason in reasons.items() if facts.constraints[node].is_convertible}
    headings = {node: reason.heading for node, reason in reasons.items() if reason is not None}
    record.reasons = reason_costs(facts, headings, record, at_best)
    return record


def folder_record(
    original: str, converted: str, parts: list[PartRow], links: Sequence[Link], warnings: Sequence[str]
) -> schema.FolderRecord:
    """Return the record of a folder, which passes only if every part does."""
    unverified = [part.name for part in parts if part.report.passed is None]
    passed = None if unverified else True
    if any(part.report.passed is False for part in parts):
        passed = False
    errors = [part.report.error for part in parts if part.report.error is not None]
    return schema.FolderRecord(
        original=original,
        converted=converted,
        speed=_gains_of_the_whole(parts),
        passed=passed,
        error=None if passed is None else max(errors),
        tolerance=parts[0].report.tolerance,
        not_verified=f"{', '.join(unverified)} could not be verified" if unverified else None,
        warnings=[*warnings, *(f"{part.name}: {text}" for part in parts for text in part.report.warnings)],
        links=[link._asdict() for link in links],
        parts=parts,
    )


def _gains_of_the_whole(parts: Sequence[PartRow]) -> list[schema.Gain]:
    """Return the speed-up on each runtime that can run every part. Without a recording, each part counts once."""
    is_recorded = any(part.calls for part in parts)
    gains = []
    for runtime in (speed.runtime for speed in parts[0].report.speed):
        times = [
            (part.calls if is_recorded else 1, speed.estimated_seconds)
            for part in parts
            for speed in part.report.speed
            if speed.runtime == runtime
        ]
        if len(times) == len(parts):
            before = sum(calls * seconds.before for calls, seconds in times)
            after = sum(calls * seconds.after for calls, seconds in times)
            gains.append(schema.Gain(runtime, before / after if after else 1.0))
    return gains


def _model_record(
    kind: type[_Kind], request: Request, measured: Measurements, converted: Graph, work: Work, found: Conclusion | None
) -> _Kind:
    """Return a record with the verdict and the totals, which conversions and comparisons share."""
    options, precision = request.options, request.options.precision
    record = kind(
        original=request.source_name,
        converted=request.output_name,
        passed=None,
        error=None,
        tolerance=measured.criteria.tolerance,
        not_verified=measured.why_unverified,
        verification=None,
        trtexec=None,
        warnings=[],
        format_limits=schema.FormatLimits(precision.name, precision.largest, precision.smallest_normal),
        options=options.to_dict(),
        versions=_versions(),
        totals=_totals(request.source, converted, work, precision),
        calibration=None,
        rescaling=None,
        masks=[],
        nodes=[],
    )
    if found is None:
        return record
    verdict = found.verdict
    record.verification, record.tolerance = _verification(found, options), verdict.tolerance
    # A failure on random inputs is a real one. A pass says nothing, unless the user gave the inputs' range.
    if verdict.passed and record.verification.random_inputs and not options.val_range:
        on_random_inputs = f"On random inputs the error is {verdict.error:.2g}"
        record.not_verified = f"no calibration data or --val_range was given. {on_random_inputs}"
    elif verdict.passed and (skipped := _skipped_nodes(request.source, measured)):
        record.not_verified = (
            f"nothing here can run {listing(measured.missing)}, so {counted(skipped, 'other node')} could not be "
            f"checked. Up to there the error is {verdict.error:.2g}"
        )
    else:
        record.passed, record.error, record.not_verified = verdict.passed, verdict.error, None
    return record


def _skipped_nodes(original: Graph, measured: Measurements) -> int:
    """Return how many float nodes no verified output depends on, because an operator cannot run here."""
    if measured.reference is None or not measured.missing:
        return 0
    part = measured.reference.graph
    checked = {node.name for node in upstream(part, unlabelled(part.outputs), lambda _: True).nodes}
    computing = [node for node in original.nodes if not node.is_boundary and not original.is_copy(node)]
    others = [node for node in computing if node.name not in checked and node.op not in measured.missing]
    return sum(original.float_type(node) is not None for node in others)


def _versions() -> dict[str, str]:
    return {
        "autocast": __version__,
        "onnx": onnx.__version__,
        "onnxruntime": onnxruntime().__version__,
        "polygraphy": metadata.version("polygraphy"),
        "numpy": np.__version__,
    }


def _calibration(original: Graph, measured: Measurements, planned: Graph, ranges: Ranges) -> schema.Calibration | None:
    """Return what the data covered. ``ranges`` belong to ``planned``, which is the original after preparing it."""
    seen = measured.statistics
    if seen is None:
        return None
    ran = original if measured.reference is None else measured.reference.graph
    unobserved = [value for value in planned.fp32_among(planned.producers) if value not in ranges]
    return schema.Calibration(seen.feeds, seen.samples, seen.random, unobserved, unexercised(ran, seen))


def _totals(original: Graph, converted: Graph, work: Work, precision: Format) -> schema.Totals:
    low_values = {value for value, element_type in converted.types.items() if element_type in LOW_TYPES}
    casts = [node for node in converted.nodes if node.effect is Effect.CAST]
    return schema.Totals(
        low_share=low_share(converted, work, precision),
        multiply_adds=work.total,
        casts=sum(not low_values.isdisjoint(node.operands) for node in casts),
        weight_bytes=Change(*(weight_bytes(graph.proto, graph.weights) for graph in (original, converted))),
        opset=Change(original.opset, converted.opset),
        inputs={name: TYPE_NAMES.get(converted.types[name]) for name in converted.inputs},
        outputs={name: TYPE_NAMES.get(converted.types.get(name, 0)) for name in converted.outputs},
    )


# The list of nodes.


def _planned_nodes(outcome: Outcome) -> list[NodeRow]:
    """Return a row for every node that has a float type to choose."""
    plan, applied = outcome.plan, outcome.applied
    ranges, work = _ranges_after_clamping(outcome), Work(applied.clamped, outcome.facts.shapes)
    rows = []
    for node, constraints in applied.constraints.items():
        if constraints.unsupported or constraints.is_convertible or Constraint.LOW in constraints.operands:
            row = _node_row(node, plan.options.precision.name, ranges, work)
            if (reason := _why_fp32(node, constraints, plan)) is not None:
                row.precision, row.reason = "fp32", str(reason)
            elif outcome.facts.target.stores_only:
                detail = (
                    f"--target cpu computes in FP32, from weights that are stored in {plan.options.precision.label}"
                )
                row.precision, row.reason = "fp32", str(Reason(Heading.UNSUPPORTED, detail))
            elif node.name in plan.fp32_arithmetic:
                row.fp32_arithmetic = str(plan.fp32_arithmetic[node.name]) or str(Heading.BY_PLAN)
            rows.append(row)
    return rows


def _ranges_after_clamping(outcome: Outcome) -> Ranges:
    """Return the measured ranges, with those of the masks cut to the size that the plan clamps them to."""
    limit = outcome.plan.options.precision.mask_limit
    ranges = dict(outcome.facts.ranges_with_masks)
    for mask in outcome.facts.masks:
        if mask.source in outcome.plan.masks:
            for value in mask.signs.keys() & ranges.keys():
                seen = ranges[value]
                ranges[value] = replace(seen, min=max(seen.min, -limit), max=min(seen.max, limit))
    return ranges


def _why_fp32(node: Node, constraints: Constraints, plan: Plan) -> Reason | None:
    if constraints.unsupported:
        heading = Heading.INTERFACE if node.effect is Effect.INTERFACE else Heading.UNSUPPORTED
        return Reason(heading, constraints.unsupported)
    if not constraints.is_convertible or not node.is_among(plan.fp32):
        return None
    reason = plan.fp32.get(node.name)
    if reason is None or not reason.heading:
        return Reason(Heading.BY_PLAN, "the plan lists it")
    return reason


def _node_row(node: Node, precision: str, ranges: Ranges, work: Work) -> NodeRow:
    def bounds(values: Sequence[str]) -> dict[str, list[float]]:
        return {value: [ranges[value].min, ranges[value].max] for value in values if value in ranges}

    return NodeRow(node.name, node.op, precision, None, work.share([node]), bounds(node.inputs), bounds(node.outputs))


# The measurements behind the verdict.


def _verification(conclusion: Conclusion, options: Options) -> schema.Verification:
    verdict, verifier = conclusion.verdict, conclusion.verifier
    feeds, metric = verifier.reference.feeds, verifier.criteria.metric
    sums = "fp16" if verifier.runner.arithmetic.terms_per_rounding and options.precision == FP16 else "fp32"
    runs = [] if feeds.runs is None else feeds.runs.leading_to(verdict.feeds, verdict.feeds)
    errors = zip(verdict.feeds, verdict.feed_errors, strict=True)
    return schema.Verification(
        method=verifier.runner.name,
        accumulation=None if verifier.is_on_a_device else sums,  # a device does not say how it sums
        tf32=verifier.runner.tf32,
        measured_seconds=Change(**conclusion.times) if conclusion.times else None,
        reference=str(verifier.reference.backend),
        random_inputs=feeds.random,
        total_feeds=len(feeds),
        repeats=verifier.repeats,
        metric=None if metric is None else metric.name,
        needed_tolerance=verdict.needed_tolerance,
        reachable_tolerance=verdict.needed_tolerance,
        run_failure=verdict.run_failure,
        not_loaded=verdict.why_not_loaded,
        findings=_finding_rows(verdict.findings),
        doubts=_finding_rows(verdict.accuracy_warnings),
        outputs=[_output_row(name, output, verdict, feeds) for name, output in verdict.outputs.items()],
        decisions=[
            schema.DecisionRow(name, round(each.flipped), each.total, each.error)
            for name, each in verdict.decisions.items()
        ],
        feeds=[schema.FeedRow(feed, feeds.label(feed), error) for feed, error in errors],
        state=[pair._asdict() for pair in conclusion.states],
        longest_run=max(map(len, runs), default=None),
        divergence=schema.FirstDivergence(**asdict(conclusion.divergence)) if conclusion.divergence else None,
    )


def _finding_rows(findings: Sequence[Finding]) -> list[schema.FindingRow]:
    """Return the worst finding of each check on each output or decision, worst first."""
    worst: dict[tuple[View, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.severity):
        worst.setdefault((finding.view, finding.subject), finding)
    return [schema.FindingRow(**asdict(each), severity=each.severity) for each in worst.values()][:_MOST_FINDINGS]


def _output_row(name: str, output: SubjectErrors, verdict: Verdict, feeds: Feeds) -> schema.OutputRow:
    worst_error = max(output.errors)
    worst_feed = verdict.feeds[output.errors.index(worst_error)]
    return schema.OutputRow(
        name=name,
        error=output.error,
        tolerance=output.tolerance,
        worst_error=worst_error,
        worst_feed=worst_feed,
        worst_sample=feeds.label(worst_feed),
        fault=output.faults.get(worst_feed),
        cosine_similarity=statistics.fmean(output.cosines) if output.cosines else None,
        top1_agreement=output.same_top / output.rows if output.rows else None,
    )


# The command that builds a TensorRT engine.


def add_trtexec(record: ModelRecord, converted: Graph, options: Options, profile: Profile, tf32: bool) -> None:
    """Give the record its ``trtexec`` command, and a note on what the command leaves open."""
    if not target_of(options).includes_tensorrt:
        return
    missing = [] if record.build and record.build.builds else missing_operators(converted)
    if missing:
        record.trtexec_note = f"TensorRT lacks {listing(missing)}, so there is no trtexec command"
        return

    record.trtexec = _trtexec(record.converted, profile, options.trt_plugins, tf32)
    unknown = [value for value in converted.inputs if converted.static_shape(value) is None and value not in profile]
    if unknown:
        names = listing(unknown, 3)
        record.trtexec_note = f"No shapes of {names} were seen, so trtexec will guess them. Give --profile_shapes"
    elif profile:
        given = " or given" if options.profile_shapes else ""
        record.trtexec_note = f"The profile covers only the shapes that were seen{given}. --profile_shapes widens it"


def _trtexec(model: str, profile: Profile, plugins: Sequence[str], tf32: bool) -> str:
    words = ["trtexec", f"--onnx={model}", f"--saveEngine={model.removesuffix('.onnx')}.engine", "--stronglyTyped"]
    if not tf32:
        words.append("--noTF32")
    if profile:
        for bound in ("min", "opt", "max"):
            shapes = [_shape_argument(name, getattr(shapes, bound)) for name, shapes in profile.items()]
            words.append(f"--{bound}Shapes={','.join(shapes)}")
    words += [f"--staticPlugins={path}" for path in plugins]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _shape_argument(name: str, shape: Sequence[int]) -> str:
    """Return ``NAME:1x3x224x224``. trtexec takes a name with a colon only in single quotes."""
    quoted = f"'{name}'" if ":" in name else name
    return f"{quoted}:{'x'.join(map(str, shape))}"
