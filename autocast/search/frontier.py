"""Lists the cheapest plans for each level of error, from the attribution alone. No model runs here.

With a price on squared error, the cheapest plan is a minimum cut. A 16-bit product has a third state, FP32 arithmetic
on 16-bit tensors, so it pays the lesser of its sum's priced error and the cost of that arithmetic.

The price at which two plans cost the same gives a cut between them, if there is one. Where there is none, half of the
step from one plan to the other is taken. Repeating that on the widest gap fills in the frontier.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from autocast.analysis.cost.costs import Costs
from autocast.base.reasons import Heading, Reason
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.plan import Plan
from autocast.policy.groups import merge_groups
from autocast.policy.planner import Planner
from autocast.search.attribution import Attribution
from autocast.search.sources import Source

_COST_OF_AN_FP32_INTERFACE = 0.02  # of the estimated time, as are the next two. Chosen: callers must adapt to it
_LEAST_GAP = 0.002  # between two plans, for another cut to be worth while
_CHEAP_END = 0.05  # gaps count relative to the cost plus this, because most searches end near the rules' plan
_ABOVE_ALL_COSTS = 100  # a penalty beyond this decides alone, and a larger one would cost the cut its digits
_FAULT = 1e6  # the squared error that stands for a fault, as a multiple of the sum of all the finite errors


class Point(NamedTuple):
    """The rules' plan with some moves, and what is predicted for it."""

    cost: float
    squared_error: float
    fp32: frozenset[Node]
    fp32_arithmetic: frozenset[Node]


class Moves:
    """Prices the moves that can be made from the rules' plan."""

    def __init__(self, planner: Planner, start: Plan, costs: Costs) -> None:
        self._planner, self._start, self._costs = planner, start, costs
        self._low = set(planner.low_nodes(start))
        self._surcharges = {node: _COST_OF_AN_FP32_INTERFACE for node in self._low if node.effect is Effect.INTERFACE}

    def cost(self, fp32: Collection[Node], fp32_arithmetic: Collection[Node] = ()) -> float:
        graph, costs = self._planner.facts.graph, self._costs
        weights = {value for node in fp32 for value in graph.floats(node.inputs) if value in graph.constants}
        terms = [*map(costs.of_weight, weights), *(self._surcharges.get(node, 0) for node in fp32)]
        terms += [costs.of_promoting(fp32, self._low), costs.of_fp32_arithmetic(fp32_arithmetic)]
        return round(math.fsum(terms), 9)  # sets have no fixed order, so sums over them vary in their last digits

    def cost_of_removing(self, sources: Sequence[Source]) -> float:
        nodes = {node for source in sources for node in source.nodes}
        return min(self.cost(nodes), self.cost((), nodes)) if sources[0].is_sum else self.cost(nodes)

    def frontier(self, attribution: Attribution, cuts: int) -> list[Point]:
        """Return the rules' plan, and then plans of rising cost and falling error."""
        finite_total = sum(error for error in attribution.errors.values() if error < math.inf) or 1.0
        errors = {source: min(error, _FAULT * finite_total) for source, error in attribution.errors.items()}
        arithmetic_costs = {source: self._costs.of_fp32_arithmetic(source.nodes) for source in errors if source.is_sum}
        partition = self._planner.promotion(self._start, self._costs, self._surcharges)

        def point(fp32: frozenset[Node], widened: frozenset[Node]) -> Point:
            widened -= fp32
            left = (error for source, error in errors.items() if not _is_removed(source, fp32, widened))
            return Point(self.cost(fp32, widened), attribution.floor + sum(left), fp32, widened)

        def cut(price: float) -> Point:
            penalties = {source: min(price * error, _ABOVE_ALL_COSTS) for source, error in errors.items()}
            widened = [source for source, cost in arithmetic_costs.items() if cost < penalties[source]]
            penalties |= {source: arithmetic_costs[source] for source in widened}
            fp32 = partition.fp32_nodes((source.nodes, penalty) for source, penalty in penalties.items())
            return point(frozenset(fp32), frozenset(source.nodes[0] for source in widened))

        def between(cheap: Point, costly: Point) -> Point | None:
            price = (costly.cost - cheap.cost) / (cheap.squared_error - costly.squared_error)
            found = [cut(price)]
            if not _lies_between(found[0], cheap, costly):
                halves = self._halves((costly.fp32 - cheap.fp32) | (costly.fp32_arithmetic - cheap.fp32_arithmetic))
                found = [
                    point(cheap.fp32 | (costly.fp32 & h), cheap.fp32_arithmetic | (h - costly.fp32)) for h in halves
                ]
            found = [each for each in found if _lies_between(each, cheap, costly)]
            return min(found, key=lambda each: each.cost + price * each.squared_error, default=None)

        rules, most_accurate = point(frozenset(), frozenset()), cut(math.inf)
        points = [most_accurate]
        gaps = [(0.0, 0, rules, most_accurate)]
        order = itertools.count(1)
        while gaps and len(points) < cuts:
            *_, cheap, costly = heapq.heappop(gaps)
            is_wide = costly.cost - cheap.cost > _LEAST_GAP and costly.squared_error < cheap.squared_error
            middle = between(cheap, costly) if is_wide else None
            if middle is not None:
                points.append(middle)
                for left, right in ((cheap, middle), (middle, costly)):
                    width = (right.cost - left.cost) / (abs(right.cost) + _CHEAP_END)
                    heapq.heappush(gaps, (-width, next(order), left, right))
        return [rules, *sorted(points, key=lambda each: -each.squared_error)]

    def plan(self, point: Point, errors: Mapping[Source, float]) -> Plan:
        """Return the point's plan. Neighbouring nodes share their Casts, so they get one reason together."""
        graph, label = self._planner.facts.graph, self._planner.facts.options.precision.label
        removed = dict.fromkeys(point.fp32 | point.fp32_arithmetic, 0.0)
        for source, error in errors.items():
            if _is_removed(source, point.fp32, point.fp32_arithmetic):
                removed[source.nodes[0]] += error

        def reason(subject: str, nodes: Sequence[Node]) -> Reason:
            error = math.sqrt(sum(removed[node] for node in nodes))
            effect = "an overflow or a change of shape" if math.isinf(error) else f"an error of about {error:.2g}"
            return Reason(Heading.TOLERANCE, f"in {label}, {subject} alone would give {effect}")

        promoted: dict[Node, Reason] = {}
        nodes = _in_order(point.fp32)
        neighbours = [[node, *graph.consumers(value)] for node in nodes for value in graph.floats(node.outputs)]
        for move in merge_groups(nodes, [*neighbours, *self._planner.groups]):
            promoted |= dict.fromkeys(move, reason("this node" if len(move) == 1 else f"these {len(move)} nodes", move))
        widened = {node.name: reason("its running sum", [node]) for node in _in_order(point.fp32_arithmetic)}
        return replace(self._planner.promoting(self._start, promoted), fp32_arithmetic=widened)

    def _halves(self, nodes: Collection[Node]) -> list[frozenset[Node]]:
        groups = merge_groups(_in_order(nodes), self._planner.groups)
        middle = len(groups) // 2
        return [frozenset(itertools.chain(*half)) for half in (groups[:middle], groups[middle:])]


def _is_removed(source: Source, fp32: frozenset[Node], fp32_arithmetic: frozenset[Node]) -> bool:
    return fp32.issuperset(source.nodes) or (source.is_sum and source.nodes[0] in fp32_arithmetic)


def _lies_between(point: Point, cheap: Point, costly: Point) -> bool:
    return point.cost < costly.cost and costly.squared_error < point.squared_error < cheap.squared_error


def _in_order(nodes: Collection[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.index)
