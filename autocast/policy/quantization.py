"""Rules about quantized models. They need no data."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autocast.analysis import flow
from autocast.analysis import op_sets as operators
from autocast.analysis.facts import Facts
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.weights import numpy_type
from autocast.policy.pins import Pin, old_pin


def _quantizers(facts: Facts) -> Iterator[Node]:
    kinds = (operators.QUANTIZE, operators.DEQUANTIZE)
    return (node for node in facts.constraints if node.op in kinds and node.inputs[1] in facts.graph.constants)


def scales(facts: Facts) -> Iterator[Pin]:
    """A scale multiplies a whole tensor, so each one must keep all its digits."""
    graph, low = facts.graph, facts.options.precision
    for node in _quantizers(facts):
        for values in graph.weights.chunks(graph.constants[scale := node.inputs[1]]):
            sizes = np.abs(values[values != 0].astype(np.float64))
            if (unfit := sizes[(sizes < low.smallest_normal) | (sizes > low.largest)]).size:
                yield old_pin(node, f"quantization scale: {low.label} cannot hold the {unfit[0]:.3g} in '{scale}'")


def spans(facts: Facts) -> Iterator[Pin]:
    """A scale was chosen to span its tensor, so it tells the range that nothing else has measured."""
    for node in _quantizers(facts) if not facts.is_measured else ():
        if (scale := facts.seen.get(node.inputs[1])) is not None:
            peak = scale.peak * _largest_code(facts.graph, node)
            if peak > facts.activation_limit:
                yield old_pin(node, f"too large: the scale '{node.inputs[1]}' spans values up to {peak:.3g}")


def _largest_code(graph: Graph, node: Node) -> float:
    """The largest distance of an activation's 8-bit or 16-bit integer code from its zero point."""
    codes = node.outputs[0] if node.op == operators.QUANTIZE else node.inputs[0]
    if codes in graph.constants or not graph.types.get(codes):
        return 0.0
    dtype = numpy_type(graph.types[codes])
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        return 0.0
    zero = (graph.scalar(node.inputs[2]) if any(node.inputs[2:]) else 0) or 0
    return max(np.iinfo(dtype).max - zero, zero - np.iinfo(dtype).min)


def integer_sums(facts: Facts) -> Iterator[Pin]:
    """Sums of products of codes are huge, and the scale that brings them back is tiny."""
    graph = facts.graph
    for source in (node for node in graph.nodes if node.op in ("MatMulInteger", "ConvInteger")):
        integers = flow.downstream(graph, source.outputs, lambda node: not graph.floats(node.inputs))
        for cast in (node for node in integers if node.op in operators.CASTS):
            products = [node for node in graph.consumers(cast.outputs[0]) if node.op in ("Mul", "Div")]
            operands = [value for node in products for value in node.inputs]
            factors = flow.upstream(graph, operands, lambda node: node.op == "Mul", floats_only=True)
            reason = f"quantization scale: it scales the integer sums of '{source.name}'"
            yield from (old_pin(node, reason) for node in (cast, *products, *factors))
