"""The two remedies that the search can give a node: FP32, or FP32 arithmetic between 16-bit tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from autocast.analysis.patterns.attention import with_projections
from autocast.base.reasons import Heading, Reason
from autocast.emulation.model import NOISE_GAINS, emulated_proto
from autocast.ir.node import Node
from autocast.ir.operators import HEAVY, QUANTIZING, Effect
from autocast.ir.running.sessions import on_runtime
from autocast.plan import Plan
from autocast.policy.groups import merge_groups
from autocast.policy.planner import Planner
from autocast.search.trials import Trial, cached, converted_trials, plan_with_only, switched_trials
from autocast.targets.target import Arithmetic
from autocast.transforms.apply import apply
from autocast.verify.verifier import Verifier

Bundle = Sequence[Node]  # nodes that get a remedy together
_LARGE_TABLE = 0.01  # of the file's size
_COST_OF_AN_FP32_INTERFACE = 0.02  # callers must adapt to it


class Remedy(Protocol):
    """A trial takes the nodes that go without the remedy."""

    @property
    def cause(self) -> str:
        """What makes the error, as a reason words it."""

    @property
    def forced(self) -> Collection[Node]:
        """The nodes that may not have the remedy."""

    @property
    def leaves_an_error(self) -> bool:
        """Whether some error remains when every node that may has the remedy."""

    def kinds(self) -> list[list[Bundle]]:
        """The groups that may have the remedy, in order, and sorted into kinds that differ widely in cost."""

    def cost(self, nodes: Collection[Node], treated: Set[Node]) -> float:
        """The cost of giving it to these nodes after those in ``treated``, as a share of the estimated time."""

    def size(self, nodes: Collection[Node]) -> float:
        """The share by which that makes the file larger."""

    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> AbstractContextManager[Trial]: ...

    def untreated(self, plan: Plan) -> list[Node]: ...

    def plan(self, treated: Mapping[Node, Reason]) -> Plan: ...


@dataclass(frozen=True)
class ToFp32:
    planner: Planner
    start: Plan
    cause: str = "in 16 bits"

    @property
    def forced(self) -> Collection[Node]:
        return self.planner.forced

    @property
    def leaves_an_error(self) -> bool:
        return bool(
            self.planner.forced or self.planner.facts.options.forces_nodes_low or self.planner.facts.options.metric
        )

    @cached_property
    def _low(self) -> set[Node]:
        return set(self.planner.low_nodes(self.start))

    def kinds(self) -> list[list[Bundle]]:
        """Where Casts fuse, light nodes cost next to nothing. Elsewhere only neighbours are cheap together."""
        facts = self.planner.facts
        free = [node for node in self.planner.nodes if node in self._low and node not in self.planner.forced]
        blocks = [with_projections(facts.graph, block.nodes) for block in facts.costs.blocks]
        in_blocks = {node for block in blocks for node in block}
        kinds: dict[str, list[Bundle]] = {}
        for group in merge_groups(free, [*self.planner.groups, *blocks]):
            if any(node.effect is Effect.INTERFACE for node in group):
                kind = "interface"
            elif not facts.target.includes_tensorrt:
                kind = "inner"
            elif not in_blocks.isdisjoint(group):
                kind = "attention"
            elif any(node.effect in HEAVY for node in group):
                kind = "heavy"
            else:
                kind = "table" if self.size(group) > _LARGE_TABLE else "light"
            kinds.setdefault(kind, []).append(group)
        return list(kinds.values())

    def cost(self, nodes: Collection[Node], treated: Set[Node]) -> float:
        changes_interface = any(node.effect is Effect.INTERFACE for node in nodes)
        cost = self.planner.facts.costs.total_of_promoting(set(nodes), self._low - treated)
        return cost + _COST_OF_AN_FP32_INTERFACE if changes_interface else cost

    def size(self, nodes: Collection[Node]) -> float:
        return self.planner.facts.costs.size_of_promoting(nodes)

    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> AbstractContextManager[Trial]:
        if not verifier.is_on_a_device:
            return cached(switched_trials(self.planner, self.start, verifier, feeds))

        def plan_for(low_nodes: Collection[Node]) -> Plan:
            return plan_with_only(self.planner, self.start, set(low_nodes))

        return cached(converted_trials(self.planner, plan_for, verifier, feeds))

    def untreated(self, plan: Plan) -> list[Node]:
        return self.planner.low_nodes(plan)

    def plan(self, treated: Mapping[Node, Reason]) -> Plan:
        return self.planner.with_fp32(self.start, treated)


@dataclass(frozen=True)
class ToFp32Arithmetic:
    planner: Planner
    start: Plan
    cause: str = "by summing in 16 bits"
    forced: Collection[Node] = ()

    leaves_an_error: bool = True

    @cached_property
    def products(self) -> list[Node]:
        """The MatMuls and Convs, but for those of Q/DQ groups, which a Cast would split."""
        quantized = [group for group in self.planner.groups if any(node.effect in QUANTIZING for node in group)]
        excluded = self.planner.forced.union(*quantized)
        low_nodes = self.planner.low_nodes(self.start)
        return [node for node in low_nodes if node.effect is Effect.LINEAR and node not in excluded]

    def kinds(self) -> list[list[Bundle]]:
        return [[[node] for node in self.products]]

    def cost(self, nodes: Collection[Node], treated: Set[Node]) -> float:
        costs = self.planner.facts.costs
        return sum(
            costs.of_node(node) + costs.of_cast(node.inputs[0]) + costs.of_cast(node.outputs[0]) for node in nodes
        )

    def size(self, nodes: Collection[Node]) -> float:
        return 0.0

    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> AbstractContextManager[Trial]:
        if verifier.runner.arithmetic is not None:
            return cached(self._noise_trials(verifier, verifier.runner.arithmetic, feeds))

        def plan_for(narrow: Collection[Node]) -> Plan:
            return self.plan({node: Reason(Heading.TOLERANCE) for node in self.products if node not in narrow})

        return cached(converted_trials(self.planner, plan_for, verifier, feeds))

    def untreated(self, plan: Plan) -> list[Node]:
        return [node for node in self.products if node.name not in plan.fp32_arithmetic]

    def plan(self, treated: Mapping[Node, Reason]) -> Plan:
        in_order = sorted(treated, key=lambda node: node.index)
        return replace(self.start, fp32_arithmetic={node.name: treated[node] for node in in_order})

    @contextmanager
    def _noise_trials(self, verifier: Verifier, arithmetic: Arithmetic, feeds: Sequence[int]) -> Iterator[Trial]:
        """One emulated model serves all trials, since an input switches each node's noise."""
        nodes = self.products
        graph, replays = verifier.replaying(apply(self.planner.graph, self.start).converted)
        emulated = emulated_proto(graph, arithmetic, verifier.reference.seed, [node.name for node in nodes])
        with on_runtime(emulated, graph.weights, verifier.reference.backend, len(feeds)) as loaded:

            def trial(narrow: Collection[Node]) -> float:
                gains = {NOISE_GAINS: np.array([node in narrow for node in nodes], np.float32)}
                return verifier.measure(loaded, replays, feeds, gains).needed_tolerance

            yield trial
