"""Chooses the light operators' types by a minimum cut over the estimated time, Casts included."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import NamedTuple, TypeVar

import numpy as np

from autocast.graph.constraints import Constraint
from autocast.graph.node import Node
from autocast.graph.operators import EXACT, OUTPUT
from autocast.graph.patterns import attention_blocks, gated_activations, quantized_operators
from autocast.rules.facts import Facts
from autocast.targets.speed import Costs

# Same-type groups: nodes that must share one type, because a Cast between them would do harm.

T = TypeVar("T", bound=Hashable)


class SameTypeGroup(NamedTuple):
    nodes: Sequence[Node]
    name: str  # as in "it shares a mask with ..."


def same_type_groups(facts: Facts) -> list[SameTypeGroup]:
    """The groups, which may overlap."""
    graph = facts.graph
    # One mask serves many attention blocks, each of which may take its own type.
    in_attention = {node for block in attention_blocks(graph) for node in block}
    groups = [
        SameTypeGroup([node for node in mask.nodes if node not in in_attention], "a mask") for mask in facts.masks
    ]
    for pair in facts.states:
        outputs = [node for node in graph.consumers(pair.output) if node.op == OUTPUT]
        groups.append(SameTypeGroup([graph.producers[pair.input], *outputs], "a cache"))
    for nodes in quantized_operators(graph):
        groups.append(SameTypeGroup([node for node in nodes if node not in facts.folded_biases], "a Q/DQ group"))
    groups += [SameTypeGroup(nodes, "a fused activation") for nodes in gated_activations(graph)]
    return groups


def merge_groups(items: Iterable[T], groups: Iterable[Iterable[T]]) -> list[list[T]]:
    """The items in disjoint groups, where overlapping groups are one. Members that are not items are ignored."""
    group_of = {item: [item] for item in items}
    for group in groups:
        members = [item for item in group if item in group_of]
        for item in members[1:]:
            smaller, larger = sorted((group_of[item], group_of[members[0]]), key=len)
            if smaller is not larger:
                larger += smaller
                group_of.update(dict.fromkeys(smaller, larger))
    return list({group[0]: group for group in group_of.values()}.values())


# A minimum cut between a 16-bit side and an FP32 side.

LOW, FP32 = 0, 1  # the source and the sink

# SciPy's capacities are 32-bit integers.
_TOTAL_CAPACITY = 1 << 28
_UNCUTTABLE = 1 << 30


def load_solver() -> None:
    """Import SciPy, which takes long enough to be worth doing while something else goes on."""
    import_module("scipy.sparse.csgraph")


class Network:
    """An edge's cost is paid when its tail is 16-bit and its head is FP32."""

    def __init__(self) -> None:
        self._count = 2
        self._costs: dict[tuple[int, int], float] = defaultdict(float)

    def copy(self) -> Network:
        other = copy.copy(self)
        other._costs = self._costs.copy()
        return other

    def add_vertex(self) -> int:
        self._count += 1
        return self._count - 1

    def add_edge(self, tail: int, head: int, cost: float) -> None:
        is_never_paid = tail in (head, FP32) or head == LOW
        is_always_paid = tail == LOW and head == FP32
        if cost > 0 and not is_never_paid and not is_always_paid:
            self._costs[tail, head] += cost

    def charge_if_any_fp32(self, tail: int, heads: Sequence[int], cost: float) -> None:
        """Add a cost that is paid once if ``tail`` is 16-bit and any of ``heads`` is FP32."""
        if FP32 in heads:
            self.add_edge(tail, FP32, cost)
        elif len(heads) == 1:
            self.add_edge(tail, heads[0], cost)
        elif heads:
            any_fp32 = self.add_vertex()
            self.add_edge(tail, any_fp32, cost)
            for head in heads:
                self.add_edge(any_fp32, head, np.inf)

    def charge_if_any_low(self, head: int, tails: Sequence[int], cost: float) -> None:
        """Add a cost that is paid once if ``head`` is FP32 and any of ``tails`` is 16-bit."""
        if LOW in tails:
            self.add_edge(LOW, head, cost)
        elif len(tails) == 1:
            self.add_edge(tails[0], head, cost)
        elif tails:
            any_low = self.add_vertex()
            self.add_edge(any_low, head, cost)
            for tail in tails:
                self.add_edge(tail, any_low, np.inf)

    def fp32_side(self) -> set[int]:
        """The smallest FP32 side of a minimum cut."""
        if not self._costs:
            return {FP32}
        from scipy.sparse import csgraph, csr_array  # see load_solver

        tails, heads = np.array(list(self._costs), np.int32).T
        network = csr_array((self._capacities(), (tails, heads)), shape=(self._count, self._count))
        residual = network - csgraph.maximum_flow(network, LOW, FP32).flow
        residual.eliminate_zeros()
        reaching_the_sink = csgraph.breadth_first_order(residual.T.tocsr(), FP32, return_predecessors=False)
        return set(reaching_the_sink.tolist())

    def _capacities(self) -> np.typing.NDArray[np.int32]:
        """The costs as integers. They are scaled by a power of two, so that equal sums stay equal."""
        costs = np.array(list(self._costs.values()))
        total = max(costs[np.isfinite(costs)].sum(), 1e-30)
        scale = 2.0 ** np.floor(np.log2(_TOTAL_CAPACITY / total))
        capacities: np.typing.NDArray[np.int32] = np.clip(np.round(costs * scale), 1, _UNCUTTABLE).astype(np.int32)
        return capacities


# Chooses the light operators' types by a minimum cut over the estimated time, Casts included.

# Each rounding is a small risk on inputs that calibration never saw, so it must gain this share of a kernel launch.
_LEAST_GAIN = 0.005
# Outside the trunk the risk is real. Chosen: it outweighs the Casts around a node, but no real share of the time.
_LAUNCHES_FOR_A_RISK, _TIME_FOR_A_RISK = 3, 0.002


class Partition:
    """The choice for the nodes that are in neither ``low`` nor ``fp32``. ``surcharges`` add to their cost in FP32."""

    def __init__(
        self,
        facts: Facts,
        groups: Sequence[Sequence[Node]],
        low: Collection[Node],
        fp32: Collection[Node],
        costs: Costs,
        surcharges: Mapping[Node, float],
    ) -> None:
        self._network = network = Network()
        self._vertices = vertices = dict.fromkeys(low, LOW) | dict.fromkeys(fp32, FP32)
        self._free: list[Node] = []
        for group in groups:
            if group[0] not in vertices:
                vertices |= dict.fromkeys(group, network.add_vertex())
                self._free += group
        for node in self._free:
            network.add_edge(LOW, vertices[node], costs.of_node(node) + surcharges.get(node, 0))
            network.add_edge(vertices[node], FP32, _risk_of_rounding(facts, node, costs.launch))
        for block in costs.blocks:
            members = {vertices[node] for node in block.nodes if node in vertices}
            network.charge_if_any_fp32(LOW, sorted(members), block.cost)
        for value in facts.graph.floats(facts.graph.scope_of):
            _charge_for(value, facts, costs, vertices, network)

    def fp32_nodes(self, penalties: Iterable[tuple[Sequence[Node], float]] = ()) -> list[Node]:
        """Those that are better in FP32. Each penalty is paid if any of its nodes is 16-bit."""
        network = self._network.copy()
        for nodes, penalty in penalties:
            network.charge_if_any_low(FP32, sorted({self._vertices[node] for node in nodes}), penalty)
        fp32_side = network.fp32_side()
        return [node for node in self._free if self._vertices[node] in fp32_side]


def _risk_of_rounding(facts: Facts, node: Node, launch: float) -> float:
    risk = _LAUNCHES_FOR_A_RISK * launch + _TIME_FOR_A_RISK if node in facts.risky else 0.0
    if node.effect in EXACT:
        return risk
    if not all(map(facts.graph.is_foldable, node.outputs)):
        return risk + _LEAST_GAIN * launch
    return risk + launch if facts.graph.floats(node.inputs) else risk  # in 16 bits, the runtime may fail to fold it


def _charge_for(value: str, facts: Facts, costs: Costs, vertices: Mapping[Node, int], network: Network) -> None:
    """Add what storing a weight in FP32 would cost, or casting an activation."""
    graph = facts.graph

    def vertex(node: Node, constraint: Constraint | None) -> int:
        if constraint is Constraint.FOLLOWS:
            return vertices[node]
        return LOW if constraint is Constraint.LOW else FP32

    consumer_vertices = set()
    for consumer, position in graph.uses(value):
        constraint = facts.constraints[consumer].inputs[position]
        if constraint is not Constraint.ANY:
            consumer_vertices.add(vertex(consumer, constraint))
    consumers = sorted(consumer_vertices)
    if value in graph.constants:
        network.charge_if_any_fp32(LOW, consumers, costs.of_weight(value))  # one FP32 consumer keeps it FP32
        return

    node = graph.producers[value]
    producer = vertex(node, facts.constraints[node].outputs[node.outputs.index(value)])
    cast = costs.of_cast(value)  # one Cast serves all consumers
    # A consumer is FP32 for the sake of its operands' digits, so a constant that it reads must not be rounded first.
    is_kept_exact = graph.is_foldable(value) and producer != LOW
    network.charge_if_any_fp32(producer, consumers, math.inf if is_kept_exact else cast)
    network.charge_if_any_low(producer, consumers, cast)
