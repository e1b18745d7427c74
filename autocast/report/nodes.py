"""The report's list of nodes."""

from __future__ import annotations

from collections.abc import Sequence

from autocast.analysis.cost.work import Work
from autocast.analysis.numerics.ranges import Ranges
from autocast.base.precision import FLOAT, TYPE_NAMES
from autocast.base.reasons import Heading, Reason
from autocast.ir.constraints import Constraint, Constraints, NodeConstraints
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.plan import Plan
from autocast.report.record import Section
from autocast.transforms.apply import Applied


def planned_nodes(applied: Applied, plan: Plan, ranges: Ranges, work: Work) -> list[Section]:
    """Every node that has a float type to choose."""
    entries = []
    for node, constraints in applied.constraints.items():
        if constraints.unsupported or constraints.is_convertible or Constraint.LOW in constraints.operands:
            reason = _why_fp32(node, constraints, plan)
            precision = plan.options.precision.name if reason is None else "fp32"
            entry = _entry(node, precision, reason, ranges, work)
            if reason is None and node.name in plan.fp32_arithmetic:
                entry["fp32_arithmetic"] = str(plan.fp32_arithmetic[node.name]) or str(Heading.BY_PLAN)
            entries.append(entry)
    return entries


def found_nodes(graph: Graph, ranges: Ranges, work: Work) -> list[Section]:
    """The float nodes of another converter's model, which gives no reasons."""
    entries = []
    for node in graph.nodes:
        if any(graph.types.get(value) in TYPE_NAMES for value in node.outputs):
            precision = TYPE_NAMES[graph.float_type(node) or FLOAT]
            entries.append(_entry(node, precision, None, ranges, work))
    return entries


def fp32_reasons(solution: NodeConstraints, plan: Plan) -> dict[Node, Reason]:
    reasons = {node: _why_fp32(node, constraints, plan) for node, constraints in solution.items()}
    return {node: reason for node, reason in reasons.items() if reason is not None}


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


def _entry(node: Node, precision: str, reason: Reason | None, ranges: Ranges, work: Work) -> Section:
    return {
        "name": node.name,
        "op_type": node.op,
        "precision": precision,
        "reason": None if reason is None else str(reason),
        "fp32_arithmetic": None,
        "work": work.share([node]),
        "inputs": _bounds(node.inputs, ranges),
        "outputs": _bounds(node.outputs, ranges),
    }


def _bounds(values: Sequence[str], ranges: Ranges) -> Section:
    return {value: [ranges[value].min, ranges[value].max] for value in values if value in ranges}
