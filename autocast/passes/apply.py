"""Applies a plan to a prepared graph, which gives the converted model.

Nothing is measured or decided here, so a stored plan always gives the same bytes. The steps are:

1. Divide the tensors that would overflow by powers of two, still in FP32 (``rescale.py``).
2. Clamp the masks, and insert the Casts (``casts.py``).
3. Decompose the composite norms and GELUs into standard operators (``norms.py``).
4. Avoid known bugs of the runtimes, before and after that step (``workarounds.py``).
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from autocast.arrays import BF16
from autocast.errors import UsageError, suggestion
from autocast.graph.constraints import NodeConstraints, type_constraints
from autocast.graph.graph import Graph
from autocast.graph.operators import TOTALLING
from autocast.passes.casts import (
    clamp_masks,
    fold_integer_biases,
    insert_casts,
    restore_infinities,
    store_weights_low,
    with_fp32_arithmetic,
)
from autocast.passes.norms import decompose
from autocast.passes.opset import with_an_ir_for_bf16
from autocast.passes.rescale import Rescaled, rescale
from autocast.passes.workarounds import (
    block_broken_fusions,
    protect_biases,
    separate_casts_from_recurrences,
    without_redundant_casts,
)
from autocast.plan import Plan
from autocast.targets.target import target_of


@dataclass(frozen=True)
class Applied:
    """The converted graph, and the intermediate graphs that verification and the report need."""

    source: Graph  # as it was prepared for the plan
    rescaled: Rescaled
    clamped: Graph  # still FP32, and holds every node that the plan names
    constraints: NodeConstraints  # of the clamped graph
    converted: Graph


def apply(source: Graph, plan: Plan) -> Applied:
    """Convert a graph that was prepared for the plan."""
    options = plan.options
    _require_names(plan, "rescaled", plan.exponents, set(source.fp32_among(source.producers)), "FP32 activation")
    rescaled = rescale(source, plan.exponents)

    graph = rescaled.graph
    _require_names(
        plan, "masks", plan.masks, {*graph.literals(), *graph.fp32_among(graph.inputs)}, "FP32 constant or input"
    )
    _require_names(plan, "fp32", plan.fp32, graph.by_name, "node")
    accumulating = [node.name for node in graph.nodes if node.is_compute_bound or node.effect in TOTALLING]
    _require_names(plan, "fp32_arithmetic", plan.fp32_arithmetic, accumulating, "product or sum")
    limit = options.precision.mask_limit
    clamped = clamp_masks(restore_infinities(graph, plan.masks, limit), plan.masks, limit)

    target = target_of(options)
    constraints = type_constraints(clamped, options, target)
    if target.stores_only:
        converted = store_weights_low(clamped, constraints, plan.fp32, options.precision)
    else:
        converted = insert_casts(clamped, constraints, plan.fp32, options)
    converted = fold_integer_biases(converted, options.precision.onnx_type)
    converted = without_redundant_casts(converted, options.precision.onnx_type)
    converted = protect_biases(converted)
    converted = with_fp32_arithmetic(converted, plan.fp32_arithmetic, options.precision)
    if target.includes_tensorrt:
        converted = separate_casts_from_recurrences(converted)
    if options.precision is BF16:
        converted = with_an_ir_for_bf16(converted)
    return Applied(source, rescaled, clamped, constraints, block_broken_fusions(decompose(converted)))


def _require_names(plan: Plan, key: str, names: Iterable[str], known: Collection[str], noun: str) -> None:
    """Refuse a name that the model lacks. Users edit plans, so a name may be misspelt."""
    for name in names:
        if name not in known:
            raise UsageError(
                f"{plan.origin}: '{key}' lists '{name}', but the model has no {noun} of that name."
                + suggestion(name, known)
            )
