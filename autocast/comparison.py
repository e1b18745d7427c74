"""Judges any converter's 16-bit model against its FP32 original, and emulates such a model for the user's own tests.

A comparison uses the verifier of a conversion, but it changes nothing and searches for nothing.
If the model fails, the comparison also looks for the first tensor that goes wrong.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from autocast.arrays import BF16, FP16, LOW_TYPES, Format
from autocast.config import Options
from autocast.errors import ModelError, listing
from autocast.graph.graph import Graph
from autocast.graph.save import check, new_fault
from autocast.graph.work import Work
from autocast.log import warn, warnings_so_far
from autocast.measure import Measurements, Request, run_original
from autocast.passes.retype import with_interface_of
from autocast.report.advice import accuracy_warnings
from autocast.report.build import comparison_record
from autocast.report.schema import ComparisonRecord
from autocast.targets.target import target_of
from autocast.verify.checks import with_last_checks
from autocast.verify.divergence import conclude, first_divergence
from autocast.verify.emulation import emulate
from autocast.verify.verdict import Criteria
from autocast.verify.verifier import initial_verdict


def compare_models(request: Request, converted: Graph) -> ComparisonRecord:
    """Return the record of ``converted``, which the request names as its output."""
    original, name = request.source, request.output_name
    check_pair(original, converted, name)
    options = replace(request.options, low_precision_type=main_format(converted, name).name)
    request = replace(request, options=options)
    criteria = Criteria.of(options, original)
    measured = Measurements(criteria, None, why_unverified=request.why_no_run)
    if request.may_run:
        measured = run_original(request, criteria)

    conclusion, tf32 = None, True
    if measured.verifier is not None:
        initial = initial_verdict(measured.verifier, converted)
        verifier, tf32 = initial.adjusted.verifier, not initial.turns_tf32_off
        verdict = with_last_checks(verifier, converted, initial.adjusted.verdict, as_written=True)
        for graph in (original, converted):
            graph.weights.check_unchanged()
        conclusion = conclude(verifier, converted, verdict, options)
        if not verdict.passed and not verdict.run_failure:
            conclusion = replace(conclusion, divergence=first_divergence(verifier, converted, verdict))

    record = comparison_record(request, measured, converted, conclusion, tf32)
    for warning in accuracy_warnings(record):
        warn(warning)
    record.warnings = warnings_so_far()
    return record


def main_format(converted: Graph, name: str) -> Format:
    """Return the 16-bit format that does the most work, or else has the most tensors. It sets the tolerance."""
    tensors = Counter(converted.types.values())
    if not any(tensors[element_type] for element_type in LOW_TYPES):
        warn(f"{name} has no 16-bit tensor. Are the two models in the right order?")
    work = Work(converted, {})

    def use_of(precision: Format) -> tuple[float, int]:
        nodes = [node for node in converted.nodes if converted.float_type(node) == precision.onnx_type]
        return work.share(nodes), tensors[precision.onnx_type]

    return max(FP16, BF16, key=use_of)


def check_pair(original: Graph, converted: Graph, name: str) -> None:
    """Raise a ``ModelError`` unless ``converted`` is valid and has the original's inputs and outputs."""
    interfaces = (
        ("inputs", original.required_inputs, converted.required_inputs),
        ("outputs", original.outputs, converted.outputs),
    )
    for noun, expected, actual in interfaces:
        if set(expected) != set(actual):
            raise ModelError(
                f"{name} has the {noun} {listing(actual)}, but the original has {listing(expected)}. "
                "Compare a model with its own conversion."
            )
    # The emulated model is all FP32, and would hide operands that disagree in type.
    fault = new_fault(converted.proto, original.proto)
    if fault:
        raise ModelError(f"{name} is not a valid model: {fault}. Convert the original again.")


def emulated_model(converted: Graph, name: str, options: Options) -> Graph:
    """Return an FP32 model with the interface of ``converted``, which rounds on any CPU as the target does."""
    arithmetic = target_of(options).arithmetic
    if not converted.has_low_tensors:
        warn(f"{name} has no 16-bit tensor, so there is nothing to round. Give the converted model, not the original.")
        return converted
    emulated = with_interface_of(emulate(converted, arithmetic, options.seed), converted)
    check(emulated.proto, converted.proto)
    return emulated
