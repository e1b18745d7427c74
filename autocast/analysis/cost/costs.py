"""The one objective of the partition and the search: what FP32 nodes and Casts cost, as shares of the estimated time.

It is the roofline model of ``speed.py``, taken apart so that a plan's cost is a sum over nodes and tensors.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from autocast.analysis.cost.kernels import compiled_kernels
from autocast.analysis.cost.speed import FP32_BYTES, LOW_BYTES, estimate
from autocast.analysis.cost.work import Work
from autocast.analysis.patterns.attention import attention_blocks
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import HEAVY, Effect
from autocast.targets.target import Rates, Runtime

_EXTRA_BYTES = FP32_BYTES - LOW_BYTES
_SIZE_AGAINST_TIME = 0.25  # a file that is twice as large costs as much as a quarter more time
_FOLDED = 1e-3  # what is computed once, when the model is loaded, hardly counts
_KERNELS_SAVED_BY_ATTENTION = 3
_PASSES_OVER_SCORES = 4  # unfused, they are written, read by the Softmax, written and read again


class Block(NamedTuple):
    """Nodes that fuse only if all are 16-bit."""

    nodes: list[Node]
    cost: float


class Costs:
    def __init__(self, graph: Graph, work: Work, objective: Sequence[tuple[Runtime, float]]) -> None:
        self._graph = graph
        self._work = work
        self._fp32: dict[Node, float] = defaultdict(float)
        self.launch = 0.0  # of a Cast
        self._per_byte: dict[Work, float] = defaultdict(float)  # that a Cast moves, at each batch size
        self._blocks: dict[Node, Block] = {}  # by their first nodes
        weights = graph.floats(graph.constants)
        self._weight_elements = max(sum(map(work.elements, weights)), 1.0)

        batches = work.batch_sizes()
        importance = sum(share for _, share in objective) * len(batches)
        for (runtime, share), batch in itertools.product(objective, batches):
            rates = runtime.rates
            per_second = share / importance / max(estimate(graph, batch, rates).seconds, rates.launch)
            if rates.compiles:
                self._add_compiled(batch, rates, per_second)
            else:
                self._add_separate(batch, rates, per_second)
        self.blocks = list(self._blocks.values())
        self._block_of = {node: block for block in self.blocks for node in block.nodes}

    def of_node(self, node: Node) -> float:
        """The cost of having the node in FP32, apart from Casts and the size of its weights."""
        return self._fp32.get(node, 0.0)

    def of_cast(self, value: str) -> float:
        per_width = sum(work.elements(value) * per_byte for work, per_byte in self._per_byte.items())
        cost = self.launch + (FP32_BYTES + LOW_BYTES) * per_width
        return cost * _FOLDED if self._graph.is_foldable(value) else cost

    def of_weight(self, weight: str) -> float:
        """The cost of the larger file, if this weight is FP32."""
        return _SIZE_AGAINST_TIME * self._work.elements(weight) / self._weight_elements

    def of_promoting(self, nodes: Collection[Node], low: Container[Node]) -> float:
        """The time that it costs to move these nodes from among ``low`` to FP32. Sparing Casts can make it negative."""
        graph = self._graph
        cost = sum(map(self.of_node, nodes))
        blocks = {id(block): block for node in nodes if (block := self._block_of.get(node)) is not None}
        cost += sum(block.cost for block in blocks.values() if all(node in low for node in block.nodes))

        for value in {value for node in nodes for value in graph.floats(node.operands) if value in graph.producers}:
            touching = [graph.producers[value], *graph.consumers(value)]
            touching = [node for node in touching if node.effect is not Effect.SHAPE]
            needed_cast = len({node in low for node in touching}) > 1
            needs_cast = len({node in low and node not in nodes for node in touching}) > 1
            cost += (needs_cast - needed_cast) * self.of_cast(value)
        return cost

    def _add_separate(self, work: Work, rates: Rates, per_second: float) -> None:
        per_byte = per_second / rates.bytes_per_second
        self.launch += rates.launch * per_second
        self._per_byte[work] += per_byte
        for node in self._graph.nodes:
            if node.effect in HEAVY:
                self._fp32[node] += self._slowdown(work, node, rates) * per_second
            elif node.effect is not Effect.VIEW and not node.is_boundary:
                for value in self._graph.floats(node.outputs):
                    self._charge_for_writing(work, node, value, per_byte)

    def _add_compiled(self, work: Work, rates: Rates, per_second: float) -> None:
        """Casts fuse, so a light node costs only if another light kernel reads its FP32 result from memory."""
        graph = self._graph
        per_byte = per_second / rates.bytes_per_second
        blocks = list(attention_blocks(graph))
        for kernel in compiled_kernels(graph, blocks):
            for node in kernel.nodes:
                if node.effect in HEAVY:
                    self._fp32[node] += self._slowdown(work, node, rates) * per_second
            for value in kernel.writes:
                is_read_by_light = any(node.effect not in HEAVY for node in graph.consumers(value))
                if is_read_by_light and graph.producers[value].effect not in HEAVY:
                    self._charge_for_writing(work, graph.producers[value], value, per_byte)
        for nodes in blocks:
            scores = work.elements(nodes[0].outputs[0]) * LOW_BYTES * _PASSES_OVER_SCORES
            cost = _KERNELS_SAVED_BY_ATTENTION * rates.launch * per_second + scores * per_byte
            self._blocks[nodes[0]] = Block(nodes, cost + self._blocks.get(nodes[0], Block(nodes, 0)).cost)

    def _charge_for_writing(self, work: Work, node: Node, value: str, per_byte: float) -> None:
        cost = 2 * _EXTRA_BYTES * work.elements(value) * per_byte  # it is written, and read again
        self._fp32[node] += cost * _FOLDED if self._graph.is_foldable(value) else cost

    def _slowdown(self, work: Work, node: Node, rates: Rates) -> float:
        """How many seconds longer a heavy operator takes in FP32."""
        elements = sum(map(work.elements, self._graph.floats(node.operands)))
        multiply_adds = work.multiply_adds(node)
        slow = rates.roofline(FP32_BYTES * elements, multiply_adds, is_low=False)
        return slow - rates.roofline(LOW_BYTES * elements, multiply_adds, is_low=True)
