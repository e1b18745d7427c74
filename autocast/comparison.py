"""The flow of ``emulate``: a model with a result's interface, which rounds as the target does on any CPU."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from autocast.arrays import BF16, FP16, LOW_TYPES, Format
from autocast.config import Options
from autocast.errors import ModelError, listing
from autocast.graph.graph import Graph
from autocast.graph.save import check, new_fault
from autocast.graph.work import Work
from autocast.log import warn
from autocast.measure import Measurements, Request, run_original
from autocast.passes.retype import with_interface_of
from autocast.report import assemble, sections
from autocast.report.report import Report
from autocast.targets.target import target_of
from autocast.verify.checks import with_last_checks
from autocast.verify.divergence import conclude, first_divergence
from autocast.verify.emulation import emulate
from autocast.verify.verdict import Criteria
from autocast.verify.verifier import settle

# The flow of a comparison: judges any converter's result against its original.


def compare_models(request: Request, converted: Graph) -> Report:
    original, name = request.source, request.output_name
    check_pair(original, converted, name)
    options = replace(request.options, low_precision_type=main_format(converted, name).name)
    criteria = Criteria.of(options, original)
    measured = Measurements(None, why_unverified=request.why_no_run)
    if request.may_run:
        measured = run_original(replace(request, options=options), criteria)
    subject = assemble.Subject(original, request.source_name, name, options, measured.statistics)
    verifier = measured.verifier
    if verifier is None:
        return assemble.comparison(subject, sections.unverified(measured.why_unverified, criteria.tolerance), converted)

    settled = settle(verifier, converted)
    verifier, verdict = settled.final
    subject = replace(subject, tf32=not settled.turns_tf32_off)
    verdict = with_last_checks(verifier, converted, verdict, as_written=True)
    for graph in (original, converted):
        graph.weights.check_unchanged()
    conclusion = conclude(verifier, converted, verdict, options)
    if not verdict.passed and not verdict.run_failure:
        conclusion = replace(conclusion, divergence=first_divergence(verifier, converted, verdict))
    return assemble.comparison(subject, sections.verified(conclusion, options), converted)


def main_format(converted: Graph, name: str) -> Format:
    """The 16-bit format that does the most work, or else has the most tensors. It sets the default tolerance."""
    tensors = Counter(converted.types.values())
    if not any(tensors[element_type] for element_type in LOW_TYPES):
        warn(f"{name} has no 16-bit tensor. Are the two models in the right order?")
    work = Work(converted, {})

    def use_of(precision: Format) -> tuple[float, int]:
        nodes = [node for node in converted.nodes if converted.float_type(node) == precision.onnx_type]
        return work.share(nodes), tensors[precision.onnx_type]

    return max(FP16, BF16, key=use_of)


def check_pair(original: Graph, converted: Graph, name: str) -> None:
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


# The flow of ``emulate``: a model with a result's interface, which rounds as the target does on any CPU.


def emulated_model(converted: Graph, name: str, options: Options) -> Graph:
    arithmetic = target_of(options).arithmetic
    if not converted.has_low_tensors:
        warn(f"{name} has no 16-bit tensor, so there is nothing to round. Give the converted model, not the original.")
        return converted
    emulated = with_interface_of(emulate(converted, arithmetic, options.seed), converted)
    check(emulated.proto, converted.proto)
    return emulated
