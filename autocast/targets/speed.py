"""Estimates how long a model takes on a runtime, and what each choice of precision adds to that time.

``estimate`` applies a roofline model to the kernels that ``kernels.py`` predicts. It measures nothing:

    seconds = cost of a run + sum over the kernels of (launch + max(bytes / bandwidth, multiply-adds / rate))

The costs of a run and of a launch were fitted to published times, which ``docs/benchmarks.md`` lists.

``Costs`` is the one objective that the partition and the search minimise: the estimated time, plus a price on the size
of the file. A minimum cut needs a sum of independent terms, so ``Costs`` splits the same model into one term for each
FP32 node, Cast, FP32 weight and attention block. Its unit is the time of a whole run: 0.01 means 1% slower.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Container
from functools import cache
from typing import NamedTuple

from autocast.arrays import FLOAT, LOW_TYPES, TYPE_NAMES
from autocast.config import Options
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import WEIGHT, Effect
from autocast.graph.patterns import attention_blocks, with_projections
from autocast.graph.weights import numpy_type
from autocast.graph.work import ATTENTION, Work
from autocast.targets.kernels import Kernel, compiled_kernels, has_fp32_arithmetic, separate_kernels, skip_norms
from autocast.targets.target import Rates, Runtime, Target

_LOW_BYTES, FP32_BYTES = 2, 4

# A node without a GPU kernel waits for the GPU, copies its operands to the host and back, and runs on the CPU.
# These are typical figures for PCIe 4 and a few cores. They were not fitted.
_SECONDS_TO_SYNCHRONIZE = 30e-6
_HOST_BYTES_PER_SECOND = 6e9  # a copy at 12 GB/s, and as long again for the CPU's own pass
_CPU_MULTIPLY_ADDS_PER_SECOND = 1e11


class Estimate(NamedTuple):
    """The estimate for one run of a model."""

    seconds: float
    kernels: int
    activation_bytes: float  # written in one run


def estimate(graph: Graph, work: Work, runtime: Runtime, as_if_fused: bool = False) -> Estimate:
    """Estimate one run. With ``as_if_fused``, attention blocks and skip norms count as after ``--fuse``."""
    rates = runtime.rates
    if rates.compiles:
        blocks = [block for block in attention_blocks(graph) if _can_fuse(graph, block)]
        kernels = compiled_kernels(graph, blocks)
    else:
        blocks = [with_projections(graph, block) for block in attention_blocks(graph)] if as_if_fused else []
        kernels = separate_kernels(graph, [*blocks, *(skip_norms(graph) if as_if_fused else [])])
    in_attention = {node for block in blocks for node in block}

    seconds, written = rates.run, 0.0
    for kernel in kernels:
        first = kernel.nodes[0]
        fp32_sums = rates.compiles and has_fp32_arithmetic(graph, first)
        element_type = graph.float_type(first) or FLOAT
        is_low_product = kernel.is_compute_bound and (fp32_sums or element_type in LOW_TYPES)
        read, wrote = _traffic(graph, work, kernel, is_low_product)
        multiply_adds = sum(map(work.multiply_adds, kernel.nodes))
        written += wrote
        if len(kernel.nodes) == 1 and _falls_back(graph, first, runtime):
            seconds += _seconds_on_the_cpu(read + wrote, multiply_adds)
            continue
        launches = 1
        if first.op in ATTENTION or first in in_attention:
            weights = [node.input(WEIGHT) for node in kernel.nodes if node.is_compute_bound]
            has_projections = any(map(graph.is_foldable, weights))
            launches = rates.launches_in_attention + has_projections * rates.launches_in_projections
        seconds += launches * rates.launch + rates.roofline(read + wrote, multiply_adds, element_type, fp32_sums)
    return Estimate(seconds, len(kernels), written)


def _seconds_on_the_cpu(bytes_moved: float, multiply_adds: float) -> float:
    """Return what a node costs when it falls back from the GPU to the CPU."""
    transfer = _SECONDS_TO_SYNCHRONIZE + bytes_moved / _HOST_BYTES_PER_SECOND
    return transfer + multiply_adds / _CPU_MULTIPLY_ADDS_PER_SECOND


def _falls_back(graph: Graph, node: Node, runtime: Runtime) -> bool:
    """Whether the runtime lacks a GPU kernel for the node's type, and so runs it on the CPU."""
    types = [graph.types[value] for value in node.operands if graph.types.get(value) in TYPE_NAMES]
    return bool(types) and runtime.runs_on_the_cpu(node, types[0], graph.opset)


def _can_fuse(graph: Graph, block: list[Node]) -> bool:
    """Whether TensorRT 11.4 fuses this attention block, which it does only if no node in it computes in FP32."""
    return all(graph.float_type(node) != FLOAT or node.effect is Effect.CAST for node in block)


@cache
def _bytes_of(element_type: int | None) -> int:
    return numpy_type(element_type).itemsize if element_type else FP32_BYTES


def _traffic(graph: Graph, work: Work, kernel: Kernel, is_low_product: bool) -> tuple[float, float]:
    """Return the bytes that a kernel reads, and the bytes that it writes. A 16-bit MatMul or Conv reads no FP32."""
    largest_output = max(map(work.elements, kernel.writes), default=0)
    tables = {node.inputs[0] for node in kernel.nodes if node.effect is Effect.SELECT}
    tables.update(value for node in kernel.nodes for value in node.inputs_at(node.operator.tables))
    read = 0.0
    for value in sorted(kernel.reads):  # a fixed order keeps the float sums the same on every run
        elements, width = work.elements(value), _bytes_of(graph.types.get(value))
        if value in tables:
            elements = min(elements, largest_output)  # a look-up reads no more of its table than it writes
        read += elements * (min(width, _LOW_BYTES) if is_low_product else width)
    return read, sum(work.elements(value) * _bytes_of(graph.types.get(value)) for value in sorted(kernel.writes))


# The cost of each choice

_EXTRA_BYTES = FP32_BYTES - _LOW_BYTES
_SIZE_AGAINST_TIME = 0.25  # a file that is twice as large costs as much as a quarter more time
_FOLDED = 1e-3  # the weight of a cost that is paid only once, when the runtime folds constants
_KERNELS_SAVED_BY_ATTENTION = 3  # the launches that a fused attention block saves
_PASSES_OVER_SCORES = 4  # unfused, they are written, read by the Softmax, written and read again
CLEARLY_FASTER = 1.05  # chosen: two estimates count as equal if their ratio is below this
_SHORTEST_RUN = 150e-6  # seconds. The caller's own overhead is about this, so a search gains nothing below it
_USUAL_BATCH_SIZES = (1, 32)  # without --batch_size, a plan must suit both a single request and a server


class _Block(NamedTuple):
    """An attention block, which fuses only if all its nodes are 16-bit and sum in 16 bits."""

    nodes: list[Node]
    cost: float  # of losing the fusion


class _Scenario(NamedTuple):
    """One runtime at one batch size."""

    runtime: Runtime
    work: Work
    per_second: float  # the cost of one second, which includes the weight of this scenario


class Costs:
    """What FP32 nodes, FP32 arithmetic, Casts and FP32 weights cost in one FP32 graph.

    Each cost is a weighted mean over the target's runtimes and over the batch sizes. It is a fraction of that graph's
    time, or of the time of ``converted`` if that is given. The search passes the model that the rules gave, so that a
    slowdown of 10% counts the same on each runtime, whatever 16 bits gained there.
    """

    def __init__(
        self, graph: Graph, work: Work, target: Target, options: Options, converted: Graph | None = None
    ) -> None:
        self._graph = graph
        self._work = work
        self._low_type = options.precision.onnx_type
        self._fp32: dict[Node, float] = defaultdict(float)
        self._fp32_sums: dict[Node, float] = defaultdict(float)
        self._splits: dict[str, float] = defaultdict(float)  # by tensor: the cost of a fusion that its Cast breaks
        self._per_byte: dict[Work, float] = defaultdict(float)  # by batch size: the cost of a byte that a Cast moves
        self._blocks: dict[Node, _Block] = {}  # by their first nodes
        self.launch = 0.0  # the cost of launching one Cast
        self._size_price = 1.0 if target.stores_only else _SIZE_AGAINST_TIME  # without a time, the size is the unit
        self._weight_elements = max(sum(map(work.elements, graph.fp32_among(graph.constants))), 1.0)

        sizes = [options.batch_size] if options.batch_size else _USUAL_BATCH_SIZES
        batches = list(dict.fromkeys(map(work.at_batch_size, sizes)))
        importance = sum(share for _, share in target.objective) * len(batches)
        self._scenarios = []
        basis, basis_work = (graph, work) if converted is None else (converted, work.of_converted(converted))
        for (runtime, share), batch in itertools.product(target.objective, batches):
            seconds = estimate(basis, basis_work.at_batch_size(batch.batch_size), runtime).seconds
            seconds = max(seconds, runtime.rates.launch if converted is None else _SHORTEST_RUN)
            self._scenarios.append(_Scenario(runtime, batch, share / importance / seconds))
            add_costs = self._add_compiled if runtime.rates.compiles else self._add_separate
            add_costs(self._scenarios[-1])
        self.blocks = list(self._blocks.values())
        self._block_of = {node: block for block in self.blocks for node in block.nodes}

    def of_node(self, node: Node) -> float:
        """Return the cost of having the node in FP32, apart from Casts and the size of its weights."""
        return self._fp32.get(node, 0.0)

    def of_cast(self, value: str) -> float:
        """Return the cost of one Cast of this tensor: its launch, its memory traffic and any fusion that it breaks."""
        per_width = sum(work.elements(value) * per_byte for work, per_byte in self._per_byte.items())
        cost = self.launch + (FP32_BYTES + _LOW_BYTES) * per_width + self._splits.get(value, 0.0)
        return cost * _FOLDED if self._graph.is_foldable(value) else cost

    def of_weight(self, weight: str) -> float:
        """Return the cost of the larger file, if this weight is FP32."""
        return self._size_price * self._work.elements(weight) / self._weight_elements

    def of_fp32_arithmetic(self, products: Collection[Node]) -> float:
        """Return the cost of computing these 16-bit products in FP32, with Casts around each."""
        casts = [value for node in products for value in self._graph.fp32_among(node.operands)]
        slowdown = sum(self._fp32_sums.get(node, 0.0) for node in products)
        return slowdown + sum(map(self.of_cast, casts)) + sum(block.cost for block in self._blocks_around(products))

    def of_promoting(self, nodes: Collection[Node], low: Container[Node]) -> float:
        """Return the time that it costs to move these nodes from ``low`` to FP32. Saved Casts can make it negative."""
        graph = self._graph
        cost = sum(map(self.of_node, nodes))
        cost += sum(block.cost for block in self._blocks_around(nodes) if all(node in low for node in block.nodes))
        operands = {value for node in nodes for value in graph.fp32_among(node.operands)}
        for value in sorted(operands & graph.producers.keys()):
            touching = [graph.producers[value], *graph.consumers(value)]
            touching = [node for node in touching if node.effect is not Effect.SHAPE]
            needed_cast = len({node in low for node in touching}) > 1
            needs_cast = len({node in low and node not in nodes for node in touching}) > 1
            cost += (needs_cast - needed_cast) * self.of_cast(value)
        return cost

    def of_model(self, converted: Graph) -> float:
        """Return the cost of a whole converted model, from its own estimate and not from the terms above."""
        work, cost = self._work.of_converted(converted), 0.0
        for runtime, batch, per_second in self._scenarios:
            cost += estimate(converted, work.at_batch_size(batch.batch_size), runtime).seconds * per_second
        fp32_elements = sum(map(work.elements, converted.fp32_among(converted.constants)))
        return cost + self._size_price * fp32_elements / self._weight_elements

    def _blocks_around(self, nodes: Collection[Node]) -> list[_Block]:
        """Return the attention blocks that hold any of these nodes, in the graph's order."""
        firsts = {self._block_of[node].nodes[0] for node in nodes if node in self._block_of}
        return [self._blocks[first] for first in sorted(firsts, key=lambda node: node.index)]

    def _add_separate(self, scenario: _Scenario) -> None:
        """Add the costs on ONNX Runtime, which launches a kernel for each node that it does not fuse, Casts too."""
        graph, (runtime, work, per_second) = self._graph, scenario
        per_byte = per_second / runtime.rates.bytes_per_second
        self.launch += runtime.rates.launch * per_second
        self._per_byte[work] += per_byte
        for node in graph.nodes:
            falls_back_in_fp32 = runtime.runs_on_the_cpu(node, FLOAT, graph.opset)
            if falls_back_in_fp32 and not runtime.runs_on_the_cpu(node, self._low_type, graph.opset):
                elements = sum(map(work.elements, graph.fp32_among(node.operands)))
                slowdown = _seconds_on_the_cpu(FP32_BYTES * elements, work.multiply_adds(node)) * per_second
                self._fp32[node] += slowdown
                self._fp32_sums[node] += slowdown
            elif node.is_compute_bound:
                slowdown = self._slowdown(work, node, runtime.rates) * per_second
                self._fp32[node] += slowdown
                self._fp32_sums[node] += slowdown  # between the Casts it is an ordinary FP32 product
            elif node.effect is not Effect.VIEW and not node.is_boundary:
                for value in graph.fp32_among(node.outputs):
                    self._charge_for_writing(work, node, value, per_byte)
        # A Cast inside a fused kernel, such as between a MatMul and its bias, makes two kernels of it.
        for kernel in separate_kernels(graph):
            written = {value for node in kernel.nodes for value in graph.fp32_among(node.outputs)}
            for value in written.intersection(value for node in kernel.nodes for value in node.inputs):
                traffic = 2 * _LOW_BYTES * work.elements(value)
                self._splits[value] += runtime.rates.launch * per_second + traffic * per_byte

    def _add_compiled(self, scenario: _Scenario) -> None:
        """Add the costs on TensorRT. Casts fuse, so an elementwise node costs only if its result goes to memory."""
        graph, (runtime, work, per_second) = self._graph, scenario
        rates = runtime.rates
        per_byte = per_second / rates.bytes_per_second
        blocks = list(attention_blocks(graph))
        for kernel in compiled_kernels(graph, blocks):
            for node in kernel.nodes:
                if node.is_compute_bound:
                    self._fp32[node] += self._slowdown(work, node, rates) * per_second
                    self._fp32_sums[node] += self._slowdown(work, node, rates, only_the_sums=True) * per_second
            for value in sorted(kernel.writes):
                is_read_by_elementwise = any(not node.is_compute_bound for node in graph.consumers(value))
                if is_read_by_elementwise and not graph.producers[value].is_compute_bound:
                    self._charge_for_writing(work, graph.producers[value], value, per_byte)
        for nodes in blocks:
            scores = work.elements(nodes[0].outputs[0]) * _LOW_BYTES * _PASSES_OVER_SCORES
            cost = _KERNELS_SAVED_BY_ATTENTION * rates.launch * per_second + scores * per_byte
            self._blocks[nodes[0]] = _Block(nodes, cost + self._blocks.get(nodes[0], _Block(nodes, 0)).cost)

    def _charge_for_writing(self, work: Work, node: Node, value: str, per_byte: float) -> None:
        """Add the cost of the extra memory traffic if the node writes this tensor in FP32."""
        cost = 2 * _EXTRA_BYTES * work.elements(value) * per_byte  # it is written, and read again
        self._fp32[node] += cost * _FOLDED if self._graph.is_foldable(value) else cost

    def _slowdown(self, work: Work, node: Node, rates: Rates, only_the_sums: bool = False) -> float:
        """Return how many seconds longer a compute-bound node takes in FP32, or with only its sums in FP32."""
        elements = sum(map(work.elements, self._graph.fp32_among(node.operands)))
        multiply_adds = work.multiply_adds(node)
        fast = rates.roofline(_LOW_BYTES * elements, multiply_adds, self._low_type)
        if only_the_sums:
            return max(rates.roofline(_LOW_BYTES * elements, multiply_adds, self._low_type, fp32_sums=True) - fast, 0)
        return rates.roofline(FP32_BYTES * elements, multiply_adds, FLOAT) - fast
