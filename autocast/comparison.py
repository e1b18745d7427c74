"""The flow of a comparison: judges any converter's result against its original."""

from __future__ import annotations

from dataclasses import replace

from autocast.base.errors import ModelError, listing
from autocast.base.log import warn
from autocast.base.precision import BF16, FP16, LOW_TYPES
from autocast.calibration.calibrate import calibrate
from autocast.ir.check import new_fault
from autocast.ir.graph import Graph
from autocast.pipeline import Request, open_device, open_feeds
from autocast.report import assemble, record
from autocast.report.report import Report
from autocast.runtime.providers import select
from autocast.verify.divergence import first_divergence
from autocast.verify.reference import Reference
from autocast.verify.verifier import Verifier, choose_feeds


def compare(request: Request, converted: Graph) -> Report:
    original, name = request.source, request.output_name
    _check_pair(original, converted, name)
    kinds = set(converted.types.values())
    if kinds.isdisjoint(LOW_TYPES):
        warn(f"{name} has no 16-bit tensor. Are the two models in the right order?")
    options = replace(request.options, low_precision_type=(BF16 if BF16.onnx_type in kinds else FP16).name)
    backend, device = select(options.reference_providers, options.trt_plugins), open_device(options)
    feeds = open_feeds(original, request.data, options)
    reference = Reference(original, feeds, backend, options.seed)
    statistics = calibrate(reference, range(len(feeds)), keep=len(feeds) <= options.verify_samples)
    verifier = Verifier(reference, choose_feeds(len(feeds), options.verify_samples, statistics), device)
    tolerance = options.allowed_error
    verdict, divergence = verifier.verify(converted, tolerance), None
    if verdict.needed_tolerance > tolerance:
        # Inner tensors are often a little off without harm, so look for one that is off like the output.
        threshold = max(tolerance, min(max(verdict.feed_errors), 1.0) / 4)
        divergence = first_divergence(verifier, converted, verdict.worst_feeds(1)[0], threshold)
    subject = assemble.Subject(original, request.source_name, name, options, statistics)
    return assemble.comparison(subject, record.verified(verdict, verifier, tolerance, divergence), converted)


def _check_pair(original: Graph, converted: Graph, name: str) -> None:
    def required(graph: Graph) -> list[str]:
        return [value for value in graph.inputs if value not in graph.defaults]

    for noun, ours, theirs in (
        ("inputs", required(original), required(converted)),
        ("outputs", original.outputs, converted.outputs),
    ):
        if set(ours) != set(theirs):
            raise ModelError(
                f"{name} has the {noun} {listing(theirs)}, but the original has {listing(ours)}. "
                "Compare a model with its own conversion."
            )
    # The twin is all FP32, and would hide operands that disagree in type.
    if fault := new_fault(converted.proto, original.proto):
        raise ModelError(f"{name} is not a valid model: {fault}. Convert the original again.")
