"""Carries out a plan: rescale, clamp the masks, rewrite."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from autocast.base.errors import UsageError, suggestion
from autocast.ir.constraints import Solution, solve
from autocast.ir.graph import Graph
from autocast.plan import Plan
from autocast.transforms.clamp import clamp_masks
from autocast.transforms.insert_casts import rewrite
from autocast.transforms.redundant_casts import without_idle_casts
from autocast.transforms.rescale import Rescaled, rescale


@dataclass(frozen=True)
class Applied:
    rescaled: Rescaled
    prepared: Graph  # still FP32, and with every node that the plan speaks of
    constraints: Solution
    converted: Graph


def apply(graph: Graph, plan: Plan) -> Applied:
    """``graph`` already has the plan's opset."""
    _require(plan, "rescaled", plan.exponents, set(graph.floats(graph.producers)), "FP32 activation")
    rescaled = rescale(graph, plan.exponents)
    graph = rescaled.graph
    _require(plan, "masks", plan.masks, {*graph.literals(), *graph.floats(graph.inputs)}, "FP32 constant or input")
    _require(plan, "fp32", plan.fp32, graph.by_name, "node")
    graph = clamp_masks(graph, plan.masks, plan.options.precision.mask_limit)
    constraints = solve(graph, plan.options)
    converted = Graph(rewrite(graph, constraints, plan.fp32, plan.options), graph.weights)
    return Applied(rescaled, graph, constraints, without_idle_casts(converted, plan.options.precision.onnx_type))


def _require(plan: Plan, key: str, names: Iterable[str], known: Collection[str], noun: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(
                f"{plan.origin}: '{key}' lists '{name}', but the model has no {noun} of that name."
                + suggestion(name, known)
            )
