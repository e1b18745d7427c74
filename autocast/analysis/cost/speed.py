"""Estimates how long a model takes on a runtime. This is a roofline model, and not a measurement.

    seconds = cost of a run + sum over the kernels of (launch + max(bytes / bandwidth, multiply-adds / rate))

The costs of a run and of a launch were fitted to published times, which ``docs/benchmarks.md`` lists.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from autocast.analysis.cost.fusions import skip_norms
from autocast.analysis.cost.kernels import Kernel, compiled_kernels, has_fp32_arithmetic, separate_kernels
from autocast.analysis.cost.work import ATTENTION, Work
from autocast.analysis.patterns.attention import attention_blocks, with_projections
from autocast.base.precision import FLOAT, LOW_TYPES, TYPE_NAMES
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import HEAVY, WEIGHT, Effect
from autocast.ir.weights import numpy_type
from autocast.targets.target import Runtime

LOW_BYTES, FP32_BYTES = 2, 4

# A node without a GPU kernel waits for the GPU, copies its operands to the host and back, and runs on the CPU.
# These are typical figures for PCIe 4 and a few cores. They were not fitted.
_SECONDS_TO_SYNCHRONIZE = 30e-6
_HOST_BYTES_PER_SECOND = 6e9  # a copy at 12 GB/s, and as long again for the CPU's own pass
_CPU_MULTIPLY_ADDS_PER_SECOND = 1e11


@dataclass(frozen=True)
class Estimate:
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
        is_low_product = kernel.is_heavy and (fp32_sums or element_type in LOW_TYPES)
        read, wrote = _traffic(graph, work, kernel, is_low_product)
        multiply_adds = sum(map(work.multiply_adds, kernel.nodes))
        written += wrote
        if len(kernel.nodes) == 1 and _falls_back(graph, first, runtime):
            seconds += seconds_on_the_cpu(read + wrote, multiply_adds)
            continue
        launches = 1
        if first.op in ATTENTION or first in in_attention:
            has_projections = any(
                graph.is_foldable(node.input(WEIGHT)) for node in kernel.nodes if node.effect in HEAVY
            )
            launches = rates.launches_in_attention + has_projections * rates.launches_in_projections
        seconds += launches * rates.launch + rates.roofline(read + wrote, multiply_adds, element_type, fp32_sums)
    return Estimate(seconds, len(kernels), written)


def seconds_on_the_cpu(bytes_moved: float, multiply_adds: float) -> float:
    """Return what a node costs when it falls back from the GPU to the CPU."""
    return (
        _SECONDS_TO_SYNCHRONIZE + bytes_moved / _HOST_BYTES_PER_SECOND + multiply_adds / _CPU_MULTIPLY_ADDS_PER_SECOND
    )


def _falls_back(graph: Graph, node: Node, runtime: Runtime) -> bool:
    types = [graph.types[value] for value in node.operands if graph.types.get(value) in TYPE_NAMES]
    return bool(types) and runtime.runs_on_the_cpu(node, types[0], graph.opset)


def _can_fuse(graph: Graph, block: list[Node]) -> bool:
    """TensorRT 11.4 fuses an attention block only if all of it is 16-bit. FP32 arithmetic inside undoes that too."""
    return all(graph.float_type(node) != FLOAT or node.effect is Effect.CAST for node in block)


@cache
def _bytes_of(element_type: int | None) -> int:
    return numpy_type(element_type).itemsize if element_type else FP32_BYTES


def _traffic(graph: Graph, work: Work, kernel: Kernel, is_low_product: bool) -> tuple[float, float]:
    """The bytes that a kernel reads, and those that it writes."""

    def width(value: str) -> int:
        return _bytes_of(graph.types.get(value))

    largest_output = max(map(work.elements, kernel.writes), default=0)
    tables = {node.inputs[0] for node in kernel.nodes if node.effect is Effect.SELECT}
    tables.update(value for node in kernel.nodes for value in node.inputs_at(node.operator.tables))
    read = 0.0
    for value in kernel.reads:
        elements = work.elements(value)
        if value in tables:
            elements = min(elements, largest_output)  # a look-up reads no more of its table than it writes
        read += elements * (min(width(value), LOW_BYTES) if is_low_product else width(value))
    return read, sum(work.elements(value) * width(value) for value in kernel.writes)
