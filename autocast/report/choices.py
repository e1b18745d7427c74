"""The report's list of the plans that other tolerances give."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autocast.analysis.cost.work import Work, work_of_converted
from autocast.ir.graph import Graph
from autocast.plan import Choice, Plan
from autocast.policy.facts import Facts
from autocast.report import record
from autocast.report.record import Section
from autocast.report.speed import speed_section


def choices_section(
    original: tuple[Graph, Work], choices: Sequence[Choice], plan: Plan, model_of: Callable[[Plan], Graph], facts: Facts
) -> list[Section]:
    entries = []
    for choice in choices:
        converted = model_of(choice.plan)
        work = work_of_converted(converted, facts.graph, facts.shapes)
        totals = record.totals(original[0], converted, work, plan.options.precision)
        entries.append(
            {
                "tolerance": choice.tolerance,
                "error": choice.error,
                "is_verified": choice.is_verified,
                "is_chosen": choice.plan == plan,
                "low_share": totals["low_share"],
                "weight_bytes": totals["weight_bytes"]["after"],
                "speed": speed_section(original, (converted, work), facts.target, choice.plan.fp32_arithmetic),
            }
        )
    return entries
