"""The flow of a comparison: judges any converter's result against its original."""

from __future__ import annotations

from dataclasses import replace

from autocast.base.errors import ModelError, listing
from autocast.base.log import warn
from autocast.base.precision import BF16, FP16, LOW_TYPES
from autocast.evidence import Request, run_original
from autocast.ir.check import new_fault
from autocast.ir.graph import Graph
from autocast.report import assemble, record
from autocast.report.report import Report
from autocast.verify.divergence import first_divergence


def compare(request: Request, converted: Graph) -> Report:
    original, name = request.source, request.output_name
    _check_pair(original, converted, name)
    element_types = set(converted.types.values())
    if element_types.isdisjoint(LOW_TYPES):
        warn(f"{name} has no 16-bit tensor. Are the two models in the right order?")
    precision = BF16 if BF16.onnx_type in element_types else FP16
    options = replace(request.options, low_precision_type=precision.name)

    evidence = run_original(replace(request, options=options))
    verifier = evidence.verifier
    assert verifier is not None
    verdict = verifier.verify(converted)
    divergence = None
    if not verifier.criteria.accept(verdict):
        divergence = first_divergence(verifier, converted, verdict)
    subject = assemble.Subject(original, request.source_name, name, options, evidence.statistics)
    return assemble.comparison(subject, record.verified(verdict, verifier, divergence), converted)


def _check_pair(original: Graph, converted: Graph, name: str) -> None:
    interfaces = (
        ("inputs", _required_inputs(original), _required_inputs(converted)),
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


def _required_inputs(graph: Graph) -> list[str]:
    return [value for value in graph.inputs if value not in graph.defaults]
