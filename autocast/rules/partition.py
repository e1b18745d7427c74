"""Gives each node that no rule decides the type that makes the model fastest.

A 16-bit Add moves half the bytes, but between two FP32 nodes it needs Casts that cost more than it saves. Since a
node's best type depends on its neighbours' types, all are chosen together, as a minimum cut in a flow network:

- the source stands for 16 bits and the sink for FP32, and every undecided node is a vertex;
- an edge from the source to a node holds the time that the node loses in FP32;
- an edge from a node to the sink holds a price for the risk of rounding it;
- edges between a tensor's producer and its consumers hold the cost of a Cast.

A cut assigns each vertex to one side, and its capacity is the total cost of that assignment. SciPy's maximum flow finds
the cheapest cut exactly. Nodes that must share one type share one vertex. ``targets/speed.py`` gives the costs.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import NamedTuple, TypeVar

import numpy as np

from autocast.graph.constraints import Constraint
from autocast.graph.dataflow import Along, backbone_nodes, downstream, learned_values, outputs_of, reads_values
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import EXACT, OUTPUT, QUANTIZING, Effect
from autocast.graph.patterns import attention_blocks, gated_activations, quantized_operators
from autocast.rules.facts import Facts
from autocast.targets.speed import Costs

# Nodes that must share one type

T = TypeVar("T", bound=Hashable)


class _SameTypeGroup(NamedTuple):
    nodes: Sequence[Node]
    name: str  # completes the reason "it shares ... with the FP32 'x'"


def same_type_groups(facts: Facts) -> list[_SameTypeGroup]:
    """Return the groups of nodes that a Cast must not separate. The groups may overlap.

    A Cast would break the fusion of an activation or of a quantized operator, and could turn a mask into -inf. A cache
    needs one type so that the caller can feed it back. Where only weights become 16-bit, the groups are their readers.
    """
    graph = facts.graph
    if facts.target.stores_only:
        weights = dict.fromkeys(value for _, value in facts.convertible_operands())
        return [_SameTypeGroup(graph.consumers(weight), "a weight") for weight in weights]
    # One mask feeds many attention blocks, and each block may take its own type.
    in_attention = {node for block in attention_blocks(graph) for node in block}
    groups = [
        _SameTypeGroup([node for node in mask.nodes if node not in in_attention], "a mask") for mask in facts.masks
    ]
    for pair in facts.states:
        outputs = [node for node in graph.consumers(pair.output) if node.op == OUTPUT]
        groups.append(_SameTypeGroup([graph.producers[pair.input], *outputs], "a cache"))
    for nodes in quantized_operators(graph):
        groups.append(_SameTypeGroup([node for node in nodes if node not in facts.folded_biases], "a Q/DQ group"))
    groups += [_SameTypeGroup(nodes, "a fused activation") for nodes in gated_activations(graph)]
    return groups


def merge_groups(items: Iterable[T], groups: Iterable[Iterable[T]]) -> list[list[T]]:
    """Merge the groups that overlap, and give each other item its own. Members that are not items are ignored."""
    group_of = {item: [item] for item in items}
    for group in groups:
        members = [item for item in group if item in group_of]
        for item in members[1:]:
            smaller, larger = sorted((group_of[item], group_of[members[0]]), key=len)
            if smaller is not larger:
                larger += smaller
                group_of.update(dict.fromkeys(smaller, larger))
    return list({group[0]: group for group in group_of.values()}.values())


# The minimum cut

_LOW, _FP32 = 0, 1  # the source, which stands for 16 bits, and the sink

# SciPy's capacities are 32-bit integers.
_TOTAL_CAPACITY = 1 << 28
_UNCUTTABLE = 1 << 30


def load_solver() -> None:
    """Import SciPy. That is slow, so a conversion does it in a thread while other work goes on."""
    import_module("scipy.sparse.csgraph")


class _Network:
    """A flow network. An edge's cost is paid if its tail is on the 16-bit side and its head on the FP32 side."""

    def __init__(self) -> None:
        self._count = 2
        self._costs: dict[tuple[int, int], float] = defaultdict(float)

    def copy(self) -> _Network:
        other = copy.copy(self)
        other._costs = self._costs.copy()
        return other

    def add_vertex(self) -> int:
        self._count += 1
        return self._count - 1

    def add_edge(self, tail: int, head: int, cost: float) -> None:
        is_never_paid = tail in (head, _FP32) or head == _LOW
        is_always_paid = tail == _LOW and head == _FP32
        if cost > 0 and not is_never_paid and not is_always_paid:
            self._costs[tail, head] += cost

    def charge_if_any_fp32(self, tail: int, heads: Sequence[int], cost: float) -> None:
        """Add a cost that is paid once if ``tail`` is 16-bit and any of ``heads`` is FP32."""
        if _FP32 in heads:
            self.add_edge(tail, _FP32, cost)
        elif len(heads) == 1:
            self.add_edge(tail, heads[0], cost)
        elif heads:
            any_fp32 = self.add_vertex()
            self.add_edge(tail, any_fp32, cost)
            for head in heads:
                self.add_edge(any_fp32, head, np.inf)

    def charge_if_any_low(self, head: int, tails: Sequence[int], cost: float) -> None:
        """Add a cost that is paid once if ``head`` is FP32 and any of ``tails`` is 16-bit."""
        if _LOW in tails:
            self.add_edge(_LOW, head, cost)
        elif len(tails) == 1:
            self.add_edge(tails[0], head, cost)
        elif tails:
            any_low = self.add_vertex()
            self.add_edge(any_low, head, cost)
            for tail in tails:
                self.add_edge(tail, any_low, np.inf)

    def fp32_side(self) -> set[int]:
        """Return the vertices on the FP32 side of a minimum cut. Among equal cuts, this is the smallest such side."""
        if not self._costs:
            return {_FP32}
        from scipy.sparse import csgraph, csr_array  # see load_solver

        tails, heads = np.array(list(self._costs), np.int32).T
        network = csr_array((self._capacities(), (tails, heads)), shape=(self._count, self._count))
        residual = network - csgraph.maximum_flow(network, _LOW, _FP32).flow
        residual.eliminate_zeros()
        reaching_the_sink = csgraph.breadth_first_order(residual.T.tocsr(), _FP32, return_predecessors=False)
        return set(reaching_the_sink.tolist())

    def _capacities(self) -> np.typing.NDArray[np.int32]:
        """Return the costs as integers. They are scaled by a power of two, so that equal sums stay equal."""
        costs = np.array(list(self._costs.values()))
        total = max(costs[np.isfinite(costs)].sum(), 1e-30)
        scale = 2.0 ** np.floor(np.log2(_TOTAL_CAPACITY / total))
        capacities: np.typing.NDArray[np.int32] = np.clip(np.round(costs * scale), 1, _UNCUTTABLE).astype(np.int32)
        return capacities


# The partition

# Each rounding is a small risk on inputs that calibration never saw, so it must gain this fraction of a kernel launch.
_MIN_GAIN = 0.005
# Outside the backbone it must also gain this many launches plus this fraction of the model's time. Both are chosen
# so that saving the Casts around a node is not enough, while any noticeable gain in speed is.
_LAUNCHES_FOR_A_RISK, _TIME_FOR_A_RISK = 3, 0.002

_SAFE_ANYWHERE = EXACT | QUANTIZING | {Effect.INTERFACE, Effect.CAST, Effect.SHAPE, Effect.NORMALIZE}
_ENDING_A_LAYER = _SAFE_ANYWHERE | {Effect.ADD, Effect.ACTIVATE, Effect.SATURATE, Effect.SOFTMAX}


class Partition:
    """The flow network that chooses a type for each node that is in neither ``low`` nor ``fp32``.

    ``risky`` is the result of ``outside_the_backbone``. ``groups`` holds every node, in disjoint groups that share a
    type. ``surcharges`` add to the cost of some nodes in FP32.
    """

    def __init__(
        self,
        facts: Facts,
        risky: Container[Node],
        groups: Sequence[Sequence[Node]],
        low: Collection[Node],
        fp32: Collection[Node],
        costs: Costs,
        surcharges: Mapping[Node, float],
    ) -> None:
        self._network = network = _Network()
        self._vertices = vertices = dict.fromkeys(low, _LOW) | dict.fromkeys(fp32, _FP32)
        self._free: list[Node] = []
        for group in groups:
            if group[0] not in vertices:
                vertices |= dict.fromkeys(group, network.add_vertex())
                self._free += group
        for node in self._free:
            network.add_edge(_LOW, vertices[node], costs.of_node(node) + surcharges.get(node, 0))
            risk = _LAUNCHES_FOR_A_RISK * costs.launch + _TIME_FOR_A_RISK if node in risky else 0.0
            network.add_edge(vertices[node], _FP32, risk + _cost_of_rounding(facts.graph, node, costs.launch))
        for block in costs.blocks:
            members = {vertices[node] for node in block.nodes if node in vertices}
            network.charge_if_any_fp32(_LOW, sorted(members), block.cost)
        for value in facts.graph.fp32_among(facts.graph.scope_of):
            _charge_for(value, facts, costs, vertices, network)

    def fp32_nodes(self, penalties: Iterable[tuple[Sequence[Node], float]] = ()) -> list[Node]:
        """Return the undecided nodes that are better in FP32.

        Each penalty is paid if any of its nodes is 16-bit. The search uses penalties to put a price on rounding errors.
        """
        network = self._network.copy()
        for nodes, penalty in penalties:
            network.charge_if_any_low(_FP32, sorted({self._vertices[node] for node in nodes}), penalty)
        fp32_side = network.fp32_side()
        return [node for node in self._free if self._vertices[node] in fp32_side]


def outside_the_backbone(facts: Facts) -> set[Node]:
    """Return the arithmetic that is not part of the network's layers, and the nodes that pass its results on.

    The *backbone* is the compute-bound nodes, the embedding look-ups, everything between them, and the bias, norm and
    activation that end the last layer. Its values are activations, which tolerate rounding. The arithmetic outside it
    is pre-processing, post-processing and side branches, such as box decoding or a noise schedule. Those values may be
    anything, and no list of rules covers all their idioms. But 16 bits gain little there, so FP32 is the default.
    """
    graph = facts.graph
    compute_bound = [node for node in graph.nodes if node.is_compute_bound]
    if not compute_bound or facts.target.stores_only:
        return set()
    learned = learned_values(graph)
    lookups = [node for node in graph.nodes if node.effect is Effect.SELECT and graph.is_weight(node.inputs[0])]
    sources = [*compute_bound, *(node for node in lookups if node.inputs[0] in learned)]
    computed = downstream(graph, outputs_of(sources), reads_values)
    backbone = {*sources, *backbone_nodes(graph).intersection(computed.nodes)}
    for node in graph.nodes:
        varying = [value for value in graph.fp32_among(node.data_inputs) if not graph.is_foldable(value)]
        if node.effect in _ENDING_A_LAYER and varying and all(graph.producers[value] in backbone for value in varying):
            backbone.add(node)

    # Rounding does not change which values are NaN. PyTorch's attention tests each Softmax for that.
    backbone.update(node for node in graph.nodes if node.op == "IsNaN")

    # Masks belong to attention. So does a node that only feeds masks, since it holds zeros and ones.
    backbone.update(facts.in_masks)
    for node in graph.nodes:
        readers = [reader for value in graph.fp32_among(node.outputs) for reader in graph.consumers(value)]
        if readers and facts.in_masks.issuperset(readers):
            backbone.add(node)

    outside = {node for node in graph.nodes if node not in backbone and not all(map(graph.is_foldable, node.outputs))}
    # A look-up rounds nothing itself, but in 16 bits its table would be rounded.
    risky = {node for node in outside if node.effect not in _SAFE_ANYWHERE} | outside.intersection(lookups)
    copies = downstream(graph, outputs_of(risky), lambda node: node.effect in EXACT and node in outside, Along.DATA)
    return risky.union(copies.nodes)


def _cost_of_rounding(graph: Graph, node: Node, launch: float) -> float:
    """Return the small cost of 16 bits for any node that rounds, which keeps it FP32 where nothing is gained."""
    if node.effect in EXACT:
        return 0.0
    if not all(map(graph.is_foldable, node.outputs)):
        return _MIN_GAIN * launch
    return (
        launch if graph.fp32_among(node.inputs) else 0.0
    )  # the runtime folds on the CPU, which lacks most 16-bit kernels


def _charge_for(value: str, facts: Facts, costs: Costs, vertices: Mapping[Node, int], network: _Network) -> None:
    """Add the edges for one tensor: the cost of storing a weight in FP32, or of casting an activation."""
    graph = facts.graph

    def vertex(node: Node, constraint: Constraint | None) -> int:
        if constraint is Constraint.FOLLOWS:
            return vertices[node]
        return _LOW if constraint is Constraint.LOW else _FP32

    consumer_vertices = set()
    for consumer, position in graph.uses(value):
        constraint = facts.constraints[consumer].inputs[position]
        if constraint is not Constraint.ANY:
            consumer_vertices.add(vertex(consumer, constraint))
    consumers = sorted(consumer_vertices)
    if value in graph.constants:
        network.charge_if_any_fp32(_LOW, consumers, costs.of_weight(value))  # a single FP32 consumer suffices
        return

    node = graph.producers[value]
    producer = vertex(node, facts.constraints[node].outputs[node.outputs.index(value)])
    cast = costs.of_cast(value)  # all consumers share one Cast
    # An FP32 consumer needs its operands' digits, so a computed constant must not be rounded on its way there.
    is_kept_exact = graph.is_foldable(value) and producer != _LOW
    network.charge_if_any_fp32(producer, consumers, math.inf if is_kept_exact else cast)
    network.charge_if_any_low(producer, consumers, cast)
