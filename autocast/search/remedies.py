"""The two remedies that the search can give a node: FP32, or FP32 arithmetic between 16-bit tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from autocast.base.reasons import Heading, Reason
from autocast.calibration.sessions import on_runtime
from autocast.ir.node import Node
from autocast.ir.operators import QUANTIZING, Effect
from autocast.plan import Plan
from autocast.policy.planner import Planner
from autocast.search.trials import Trial, cached, converted_trials, plan_with_only, switched_trials
from autocast.transforms.apply import apply
from autocast.verify.emulation import NOISE_GAINS, emulate
from autocast.verify.runners import Emulator
from autocast.verify.verifier import Verifier


class Remedy(Protocol):
    """A trial takes the nodes that go without the remedy."""

    @property
    def cause(self) -> str:
        """What makes the error, as a reason words it."""

    @property
    def forced(self) -> Collection[Node]:
        """The nodes that may not have the remedy."""

    def groups(self) -> list[list[Node]]:
        """The nodes that may, in groups that get it together."""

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

    def groups(self) -> list[list[Node]]:
        free = set(self.planner.low_nodes(self.start)) - self.planner.forced
        groups = ([node for node in group if node in free] for group in self.planner.groups)
        return [group for group in groups if group]

    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> AbstractContextManager[Trial]:
        if isinstance(verifier.runner, Emulator):
            return cached(switched_trials(self.planner, self.start, verifier, feeds))

        def plan_for(low_nodes: Collection[Node]) -> Plan:
            return plan_with_only(self.planner, self.start, set(low_nodes))

        return cached(converted_trials(self.planner, plan_for, verifier, feeds))

    def untreated(self, plan: Plan) -> list[Node]:
        return self.planner.low_nodes(plan)

    def plan(self, treated: Mapping[Node, Reason]) -> Plan:
        plan = self.planner.plan(treated)
        still_low = {name: why for name, why in self.start.fp32_arithmetic.items() if name not in plan.fp32}
        return replace(plan, fp32_arithmetic=still_low)


@dataclass(frozen=True)
class ToFp32Arithmetic:
    planner: Planner
    start: Plan
    cause: str = "by summing in 16 bits"
    forced: Collection[Node] = ()

    def groups(self) -> list[list[Node]]:
        """The MatMuls and Convs, but for those of Q/DQ groups, which a Cast would split."""
        quantized = [group for group in self.planner.groups if any(node.effect in QUANTIZING for node in group)]
        excluded = self.planner.forced.union(*quantized)
        products = [node for node in self.planner.low_nodes(self.start) if node.effect is Effect.LINEAR]
        return [[node] for node in products if node not in excluded]

    def trials(self, verifier: Verifier, feeds: Sequence[int]) -> AbstractContextManager[Trial]:
        if isinstance(verifier.runner, Emulator):
            return cached(self._noise_trials(verifier, verifier.runner, feeds))

        def plan_for(narrow: Collection[Node]) -> Plan:
            return self.plan({node: Reason(Heading.TOLERANCE) for (node,) in self.groups() if node not in narrow})

        return cached(converted_trials(self.planner, plan_for, verifier, feeds))

    def untreated(self, plan: Plan) -> list[Node]:
        return [node for (node,) in self.groups() if node.name not in plan.fp32_arithmetic]

    def plan(self, treated: Mapping[Node, Reason]) -> Plan:
        in_order = sorted(treated, key=lambda node: node.index)
        return replace(self.start, fp32_arithmetic={node.name: treated[node] for node in in_order})

    @contextmanager
    def _noise_trials(self, verifier: Verifier, emulator: Emulator, feeds: Sequence[int]) -> Iterator[Trial]:
        """One emulated model serves all trials, since an input switches each node's noise."""
        nodes = [node for (node,) in self.groups()]
        graph, replays = verifier.replaying(apply(self.planner.graph, self.start).converted)
        graph = emulate(graph, emulator.arithmetic, emulator.seed, [node.name for node in nodes])
        with on_runtime(graph.proto, graph.weights, verifier.reference.backend, len(feeds)) as loaded:

            def trial(narrow: Collection[Node]) -> float:
                gains = {NOISE_GAINS: np.array([node in narrow for node in nodes], np.float32)}
                return verifier.measure(loaded, replays, feeds, gains).needed_tolerance

            yield trial
