"""The two remedies that the search can give a node: FP32, or FP32 arithmetic between 16-bit tensors."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from autocast.analysis.cost.costs import Costs
from autocast.base.reasons import Heading, Reason
from autocast.emulation.model import NOISE_GAINS, emulated_proto
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, EXACT, HEAVY, QUANTIZING, Effect
from autocast.ir.running.sessions import on_runtime
from autocast.plan import Plan
from autocast.policy.groups import merge_groups
from autocast.policy.partition import Partition
from autocast.policy.planner import Planner
from autocast.search.trials import Rounding, SwitchedRoundings, Trial, cached, converted_trials, plan_with_only
from autocast.targets.target import Arithmetic
from autocast.transforms.apply import apply
from autocast.verify.judge.verdict import Verdict
from autocast.verify.verifier import Verifier

Treated = frozenset[Node]  # the nodes that get a remedy
Penalties = Mapping[Rounding, float]  # what it costs to leave each rounding, as a share of the estimated time

_COST_OF_AN_FP32_INTERFACE = 0.02  # chosen: callers must adapt to it


class Remedy(Protocol):
    @property
    def cause(self) -> str:
        """What makes the error, as a reason words it."""

    def kinds(self) -> list[list[Rounding]]:
        """The roundings in the graph's order, sorted into kinds that differ widely in error and in cost."""

    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> AbstractContextManager[Trial]: ...

    def cost(self, treated: Collection[Node]) -> float:
        """The cost of giving it to these nodes, as a share of the estimated time."""

    def cheapest(self, penalties: Penalties) -> Treated:
        """The nodes to treat for the least cost and penalties together."""

    def moves(self, treated: Treated) -> list[list[Node]]:
        """The treated nodes, in sets that can be taken back on their own."""

    def halves(self, nodes: Collection[Node]) -> list[list[Node]]:
        """The first and the second half of these nodes; none if they cannot be split."""

    def plan(self, treated: Mapping[Node, Reason]) -> Plan: ...


@dataclass(frozen=True)
class ToFp32:
    """With ``keeps_products`` a heavy operator moves only for its error, and never to spare Casts."""

    planner: Planner
    start: Plan
    costs: Costs
    is_on_a_device: bool
    keeps_products: bool
    cause: str = "in 16 bits"

    def kinds(self) -> list[list[Rounding]]:
        if self.is_on_a_device:
            groups = [tuple(node for node in group if node in self._low) for group in self.planner.groups]
            roundings = [Rounding(nodes) for nodes in groups if nodes and self.planner.forced.isdisjoint(nodes)]
        else:
            roundings = self._switched.roundings
        kinds: dict[object, list[Rounding]] = defaultdict(list)
        for rounding in sorted(roundings, key=lambda rounding: min(node.index for node in rounding.nodes)):
            kinds[self._kind_of(rounding)].append(rounding)
        return list(kinds.values())

    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> AbstractContextManager[Trial]:
        if not self.is_on_a_device:
            return cached(self._switched.trials(verifier, feeds))

        def plan_for(low_nodes: set[Node]) -> Plan:
            return plan_with_only(self.planner, self.start, low_nodes | self.planner.forced)

        return cached(converted_trials(self.planner, plan_for, verifier, feeds))

    def cost(self, treated: Collection[Node]) -> float:
        graph = self.planner.facts.graph
        weights = {value for node in treated for value in graph.floats(node.inputs) if value in graph.constants}
        surcharges = sum(self._surcharges.get(node, 0) for node in treated)
        return self.costs.of_promoting(treated, self._low) + sum(map(self.costs.of_weight, weights)) + surcharges

    def cheapest(self, penalties: Penalties) -> Treated:
        return frozenset(self._partition.fp32_nodes((rounding.nodes, each) for rounding, each in penalties.items()))

    def moves(self, treated: Treated) -> list[list[Node]]:
        """Neighbours share their Casts, so they move together."""
        graph = self.planner.facts.graph
        in_order = sorted(treated, key=lambda node: node.index)
        neighbours = [[node, *graph.consumers(value)] for node in in_order for value in graph.floats(node.outputs)]
        return merge_groups(in_order, [*neighbours, *self.planner.groups])

    def halves(self, nodes: Collection[Node]) -> list[list[Node]]:
        groups = merge_groups(sorted(nodes, key=lambda node: node.index), self.planner.groups)
        middle = len(groups) // 2
        return [list(itertools.chain(*half)) for half in (groups[:middle], groups[middle:])] if middle else []

    def plan(self, treated: Mapping[Node, Reason]) -> Plan:
        return self.planner.promoting(self.start, treated)

    @cached_property
    def _low(self) -> set[Node]:
        return set(self.planner.low_nodes(self.start))

    @cached_property
    def _partition(self) -> Partition:
        return self.planner.promotion(self.start, self.costs, self._surcharges)

    @cached_property
    def _switched(self) -> SwitchedRoundings:
        return SwitchedRoundings(self.planner, self.start)

    @cached_property
    def _surcharges(self) -> dict[Node, float]:
        surcharges = {node: _COST_OF_AN_FP32_INTERFACE for node in self._low if node.effect is Effect.INTERFACE}
        if self.keeps_products:
            work = self.planner.facts.work
            surcharges |= {node: work.share([node]) for node in self._low if node.effect in HEAVY}
        return surcharges

    def _kind_of(self, rounding: Rounding) -> str:
        graph = self.planner.facts.graph
        effects = {node.effect for node in rounding.nodes}
        if Effect.INTERFACE in effects:
            return "interface"
        if not effects.isdisjoint(HEAVY) and any(graph.is_foldable(edge.value) for edge in rounding.edges):
            return "weight"
        return "stream" if effects <= ADDING | EXACT and len(rounding.nodes) > 1 else "layer"


@dataclass(frozen=True)
class ToFp32Arithmetic:
    planner: Planner
    start: Plan
    cause: str = "by summing in 16 bits"

    @cached_property
    def products(self) -> list[Node]:
        """The MatMuls and Convs, but for those of Q/DQ groups, which a Cast would split."""
        quantized = [group for group in self.planner.groups if any(node.effect in QUANTIZING for node in group)]
        excluded = self.planner.forced.union(*quantized)
        low_nodes = self.planner.low_nodes(self.start)
        return [node for node in low_nodes if node.effect is Effect.LINEAR and node not in excluded]

    def kinds(self) -> list[list[Rounding]]:
        return [[Rounding((node,)) for node in self.products]]

    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> AbstractContextManager[Trial]:
        if verifier.runner.arithmetic is not None:
            return cached(self._noise_trials(verifier, verifier.runner.arithmetic, feeds))

        def plan_for(narrow: set[Node]) -> Plan:
            return self.plan({node: Reason(Heading.TOLERANCE) for node in self.products if node not in narrow})

        return cached(converted_trials(self.planner, plan_for, verifier, feeds))

    def cost(self, treated: Collection[Node]) -> float:
        costs = self.planner.facts.costs
        casts = [value for node in treated for value in (node.inputs[0], node.outputs[0])]
        return sum(map(costs.of_node, treated)) + sum(map(costs.of_cast, casts))

    def cheapest(self, penalties: Penalties) -> Treated:
        return frozenset(
            rounding.nodes[0] for rounding, penalty in penalties.items() if penalty > self.cost(rounding.nodes)
        )

    def moves(self, treated: Treated) -> list[list[Node]]:
        return [[node] for node in self.products if node in treated]

    def halves(self, nodes: Collection[Node]) -> list[list[Node]]:
        return []

    def plan(self, treated: Mapping[Node, Reason]) -> Plan:
        return replace(
            self.start, fp32_arithmetic={node.name: treated[node] for node in self.products if node in treated}
        )

    @contextmanager
    def _noise_trials(self, verifier: Verifier, arithmetic: Arithmetic, feeds: Sequence[int]) -> Iterator[Trial]:
        """One emulated model serves all trials, since an input switches each node's noise."""
        nodes = self.products
        graph, replays = verifier.replaying(apply(self.planner.graph, self.start).converted)
        emulated = emulated_proto(graph, arithmetic, verifier.reference.seed, [node.name for node in nodes])
        with on_runtime(emulated, graph.weights, verifier.reference.backend, len(feeds)) as loaded:

            def trial(roundings: Collection[Rounding]) -> Verdict:
                gains = np.array([Rounding((node,)) in roundings for node in nodes], np.float32)
                return verifier.measure(loaded, replays, feeds, {NOISE_GAINS: gains})

            yield trial
