"""Carries out a plan: rescale, clamp the masks, rewrite."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from autocast.errors import UsageError, suggestion
from autocast.graph.casts import without_idle_casts
from autocast.graph.clamp import clamp_masks
from autocast.graph.index import Graph
from autocast.graph.ports import Solution, solve
from autocast.graph.rescale import Rescaled, rescale
from autocast.graph.rewrite import rewrite
from autocast.plan import Plan


@dataclass(frozen=True)
class Applied:
    rescaled: Rescaled
    prepared: Graph  # still FP32, and with every node that the plan speaks of
    ports: Solution
    converted: Graph


def apply(graph: Graph, plan: Plan) -> Applied:
    """``graph`` already has the plan's opset."""
    _require(plan, "rescaled", plan.exponents, set(graph.floats(graph.producers)), "FP32 activation")
    rescaled = rescale(graph, plan.exponents)
    graph = rescaled.graph
    _require(plan, "masks", plan.masks, {*graph.literals(), *graph.floats(graph.inputs)}, "FP32 constant or input")
    _require(plan, "fp32", plan.fp32, graph.by_name, "node")
    graph = clamp_masks(graph, plan.masks, plan.options.low.mask_limit)
    ports = solve(graph, plan.options)
    converted = Graph(rewrite(graph, ports, plan.fp32, plan.options), graph.weights)
    return Applied(rescaled, graph, ports, without_idle_casts(converted, plan.options.low.onnx_type))


def _require(plan: Plan, key: str, names: Iterable[str], known: Collection[str], noun: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(
                f"{plan.origin}: '{key}' lists '{name}', but the model has no {noun} of that name."
                + suggestion(name, known)
            )
