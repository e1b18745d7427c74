"""Prepares an FP32 graph for planning. The result computes the same, with fewer and larger nodes."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import cache, partial
from typing import NamedTuple

from autocast.analysis.patterns.activations import spelled_out_gelus
from autocast.base.precision import BF16
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.plan import Plan
from autocast.targets.target import target_of
from autocast.transforms.prepare import opset
from autocast.transforms.prepare.channels import channel_arithmetic
from autocast.transforms.prepare.constants import constant_subgraphs
from autocast.transforms.prepare.fusion import fused_by
from autocast.transforms.prepare.normalize import normalize
from autocast.transforms.prepare.one_node import norms_and_gelus
from autocast.transforms.prepare.rewrites import Rewrite, Rewriter
from autocast.transforms.prepare.take_apart import PLAIN_PRODUCTS, fused_products

_FIRST_OPSET_WITH_GELU = 20


class Prepared(NamedTuple):
    graph: Graph
    rewritten: tuple[str, ...]
    has_new_tensors: bool  # whose ranges the original's statistics do not hold


def prepare(graph: Graph, options: Options, apart: Container[str], may_add_tensors: bool) -> Prepared:
    """The graph for a new plan. The nodes in ``apart`` stay as they are."""
    rewriter = Rewriter(lambda rewrite: not any(node.name in apart for node in rewrite.nodes))
    taken_apart = graph
    if may_add_tensors:
        taken_apart = _take_apart(graph, rewriter, cache(partial(_pays_to_take_apart, graph, options)))
    raised = opset.raise_where_useful(taken_apart, options, _opset_for_gelus(taken_apart, options))
    result = _fold_and_join(raised, options, rewriter, changes_weights=not options.no_rescale)
    return Prepared(result, tuple(dict.fromkeys(rewriter.names)), taken_apart is not graph)


def prepare_as_planned(graph: Graph, plan: Plan) -> Prepared:
    """The graph that the plan speaks of. A rewrite is left out if the plan lists a node that it would remove."""
    planned = set(plan.rewritten)

    def is_wanted(rewrite: Rewrite) -> bool:
        removed = (node.name for node in rewrite.nodes if node.name != rewrite.name)
        return rewrite.name in planned and plan.fp32.keys().isdisjoint(removed)

    rewriter = Rewriter(is_wanted)
    fused = graph
    if plan.fuser is not None:
        fused = fused_by(plan.fuser, graph)
    taken_apart = _take_apart(fused, rewriter, lambda op: True)
    raised = opset.at_least(taken_apart, plan.options.opset)
    result = _fold_and_join(raised, plan.options, rewriter, changes_weights=True) if planned else raised
    return Prepared(result, plan.rewritten, taken_apart is not graph)


def _take_apart(graph: Graph, rewriter: Rewriter, pays: Callable[[str], bool]) -> Graph:
    result = rewriter.run(graph, partial(fused_products, pays))
    return graph if result is graph else Graph(normalize(result.proto, graph.weights), graph.weights)


def _fold_and_join(graph: Graph, options: Options, rewriter: Rewriter, changes_weights: bool) -> Graph:
    if changes_weights:
        graph = rewriter.run(rewriter.run(graph, constant_subgraphs), channel_arithmetic)
    return rewriter.run(graph, partial(norms_and_gelus, partial(_has_kernel, options)))


def _has_kernel(options: Options, op: str, version: int) -> bool:
    runtimes = target_of(options).runtimes
    return all(runtime.has_kernel(op, options.precision.name, version) for runtime in runtimes)


def _pays_to_take_apart(graph: Graph, options: Options, op: str) -> bool:
    """Whether the plain product can be 16-bit, where the fused one cannot."""
    versions = [max(graph.opset, options.opset or 0), *opset.harmless_milestones(graph, options)]
    has_plain = any(_has_kernel(options, PLAIN_PRODUCTS[op], version) for version in versions)
    return has_plain and not _has_kernel(options, f"com.microsoft.{op}", 1)


def _opset_for_gelus(graph: Graph, options: Options) -> int | None:
    """ONNX Runtime fuses no GELU in BF16, so there it needs the operator. TensorRT needs no opset for that."""
    is_needed = options.precision == BF16 and not target_of(options).includes_tensorrt
    return _FIRST_OPSET_WITH_GELU if is_needed and spelled_out_gelus(graph) else None
