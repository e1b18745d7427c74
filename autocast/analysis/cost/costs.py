"""The one objective of the partition and the search: what FP32 nodes and Casts cost, as shares of the estimated time.

It is the roofline model of ``speed.py``, taken apart so that a plan's cost is a sum over nodes and tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container
from typing import NamedTuple

from autocast.analysis.cost.kernels import compiled_kernels
from autocast.analysis.cost.speed import FP32_BYTES, LOW_BYTES, estimate
from autocast.analysis.cost.work import Work
from autocast.analysis.patterns.attention import attention_blocks
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import HEAVY, Effect
from autocast.targets.target import Rates, Target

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
    def __init__(self, graph: Graph, work: Work, target: Target) -> None:
        self._graph = graph
        self._work = work
        self._fp32: dict[Node, float] = defaultdict(float)
        self.launch = 0.0  # of a Cast
        self._byte = 0.0  # that a Cast moves
        self.blocks: list[Block] = []
        weights = graph.floats(graph.constants)
        self._weight_elements = max(sum(map(work.elements, weights)), 1.0)

        importance = sum(share for _, share in target.objective)
        for runtime, share in target.objective:
            rates = runtime.rates
            per_second = share / importance / max(estimate(graph, work, rates).seconds, rates.launch)
            if rates.compiles:
                self._add_compiled(rates, per_second)
            else:
                self._add_separate(rates, per_second)
        self._block_of = {node: block for block in self.blocks for node in block.nodes}

    def of_node(self, node: Node) -> float:
        """The cost of having the node in FP32, apart from Casts and the size of its weights."""
        return self._fp32.get(node, 0.0)

    def of_cast(self, value: str) -> float:
        cost = self.launch + (FP32_BYTES + LOW_BYTES) * self._work.elements(value) * self._byte
        return cost * _FOLDED if self._graph.is_foldable(value) else cost

    def size_of(self, weight: str) -> float:
        """The share by which the file grows if this weight is FP32."""
        return self._work.elements(weight) / self._weight_elements

    def of_weight(self, weight: str) -> float:
        return _SIZE_AGAINST_TIME * self.size_of(weight)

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

    def size_of_promoting(self, nodes: Collection[Node]) -> float:
        operands = {self._graph.skip_copies(value) for node in nodes for value in self._graph.floats(node.inputs)}
        return sum(self.size_of(value) for value in operands if self._graph.is_foldable(value))

    def total_of_promoting(self, nodes: Collection[Node], low: Container[Node]) -> float:
        """The cost of promoting, with the size of look-up tables. A product's time already counts its weights."""
        light = [node for node in nodes if node.effect not in HEAVY]
        return self.of_promoting(nodes, low) + _SIZE_AGAINST_TIME * self.size_of_promoting(light)

    def _add_separate(self, rates: Rates, per_second: float) -> None:
        per_byte = per_second / rates.bytes_per_second
        self.launch += rates.launch * per_second
        self._byte += per_byte
        for node in self._graph.nodes:
            if node.effect in HEAVY:
                self._fp32[node] += self._slowdown(node, rates) * per_second
            elif node.effect is not Effect.VIEW and not node.is_boundary:
                for value in self._graph.floats(node.outputs):
                    self._charge_for_writing(node, value, per_byte)

    def _add_compiled(self, rates: Rates, per_second: float) -> None:
        """Casts fuse, so a light node costs only if another light kernel reads its FP32 result from memory."""
        graph = self._graph
        per_byte = per_second / rates.bytes_per_second
        blocks = list(attention_blocks(graph))
        for kernel in compiled_kernels(graph, blocks):
            for node in kernel.nodes:
                if node.effect in HEAVY:
                    self._fp32[node] += self._slowdown(node, rates) * per_second
            for value in kernel.writes:
                is_read_by_light = any(node.effect not in HEAVY for node in graph.consumers(value))
                if is_read_by_light and graph.producers[value].effect not in HEAVY:
                    self._charge_for_writing(graph.producers[value], value, per_byte)
        for nodes in blocks:
            scores = self._work.elements(nodes[0].outputs[0]) * LOW_BYTES * _PASSES_OVER_SCORES
            self.blocks.append(
                Block(nodes, _KERNELS_SAVED_BY_ATTENTION * rates.launch * per_second + scores * per_byte)
            )

    def _charge_for_writing(self, node: Node, value: str, per_byte: float) -> None:
        cost = 2 * _EXTRA_BYTES * self._work.elements(value) * per_byte  # it is written, and read again
        self._fp32[node] += cost * _FOLDED if self._graph.is_foldable(value) else cost

    def _slowdown(self, node: Node, rates: Rates) -> float:
        """How many seconds longer a heavy operator takes in FP32."""
        elements = sum(map(self._work.elements, self._graph.floats(node.operands)))
        multiply_adds = self._work.multiply_adds(node)
        slow = rates.roofline(FP32_BYTES * elements, multiply_adds, is_low=False)
        return slow - rates.roofline(LOW_BYTES * elements, multiply_adds, is_low=True)
