"""Estimates how long a model takes on a runtime. It is a roofline model, and no measurement.

Each kernel costs a launch, plus the longer of moving its bytes and doing its multiply-adds.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from functools import cache

from autocast.analysis.cost.kernels import Kernel, compiled_kernels, separate_kernels
from autocast.analysis.cost.work import Work
from autocast.analysis.patterns.attention import attention_blocks, with_projections
from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import Effect
from autocast.ir.weights import numpy_type
from autocast.targets.target import Rates

LOW_BYTES, FP32_BYTES = 2, 4


@dataclass(frozen=True)
class Estimate:
    seconds: float
    kernels: int
    activation_bytes: float  # written in one run


def estimate(
    graph: Graph, work: Work, rates: Rates, with_fp32_arithmetic: Container[str] = (), as_if_fused: bool = False
) -> Estimate:
    """With ``as_if_fused``, each attention block and the reshaping around it is one kernel, as after ``--fuse``."""
    if rates.compiles:
        # Casts around a product, with 16-bit weights, compile to a 16-bit kernel.
        low = {node for node in graph.nodes if graph.float_type(node) in LOW_TYPES or node.name in with_fp32_arithmetic}
        blocks = [block for block in attention_blocks(graph) if _is_all_low(graph, block, low)]
        kernels = compiled_kernels(graph, blocks)
    else:
        low = {node for node in graph.nodes if graph.float_type(node) in LOW_TYPES}
        blocks = [with_projections(graph, block) for block in attention_blocks(graph)] if as_if_fused else []
        kernels = separate_kernels(graph, blocks)

    seconds = written = 0.0
    for kernel in kernels:
        is_low = kernel.nodes[0] in low
        read, wrote = _traffic(graph, work, kernel, is_low_product=is_low and kernel.is_heavy)
        seconds += rates.launch + rates.roofline(read + wrote, sum(map(work.multiply_adds, kernel.nodes)), is_low)
        written += wrote
    return Estimate(seconds, len(kernels), written)


def _is_all_low(graph: Graph, block: list[Node], low: Container[Node]) -> bool:
    return all(node in low or graph.float_type(node) != FLOAT or node.effect is Effect.CAST for node in block)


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
