"""Rules about quantized models. They need no data."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import QUANTIZING, SCALE, ZERO_POINT, Effect
from autocast.graph.patterns import harmful_scale
from autocast.graph.weights import numpy_type
from autocast.plan import Heading
from autocast.rules import roles
from autocast.rules.facts import Facts, Pin, pin


def scales(facts: Facts) -> Iterator[Pin]:
    """A scale multiplies a whole tensor, so it stays exact where its rounding would show."""
    precision = facts.options.precision
    for node in _quantizers(facts):
        if node in facts.folded_biases:
            detail = f"{precision.label} cannot hold this bias's scale or codes, so it is dequantized beforehand"
            yield pin(node, Heading.QUANTIZATION_SCALE, detail)
            continue
        unfit = harmful_scale(facts.graph, node, precision)
        if unfit is not None:
            detail = f"{precision.label} cannot hold the {unfit:.3g} in '{node.inputs[SCALE]}'"
            yield pin(node, Heading.QUANTIZATION_SCALE, detail)


def implied_ranges(facts: Facts) -> Iterator[Pin]:
    """A scale was chosen to span its tensor, so it tells the range that nothing else has measured."""
    if facts.is_measured:
        return
    for node in _quantizers(facts):
        scale = node.inputs[SCALE]
        if scale in facts.ranges_with_masks:
            peak = facts.ranges_with_masks[scale].peak * _largest_code(facts.graph, node)
            if peak > facts.activation_limit:
                yield pin(node, Heading.TOO_LARGE, f"the scale '{scale}' spans values up to {peak:.3g}")


def integer_sums(facts: Facts) -> Iterator[Pin]:
    """Sums of products of integer codes are huge, and the scale that brings them back is tiny."""
    for node, source in roles.integer_sum_scalings(facts.graph).items():
        yield pin(node, Heading.QUANTIZATION_SCALE, f"it scales the integer sums of '{source.name}'")


def _quantizers(facts: Facts) -> list[Node]:
    """The QuantizeLinear and DequantizeLinear nodes whose scale is fixed."""
    nodes = [node for node in facts.constraints if node.effect in QUANTIZING]
    return [node for node in nodes if facts.graph.is_foldable(node.input(SCALE))]


def _largest_code(graph: Graph, node: Node) -> float:
    """The largest distance of an activation's 8-bit or 16-bit integer code from its zero point."""
    codes = node.outputs[0] if node.effect is Effect.QUANTIZE else node.inputs[0]
    if graph.skip_copies(codes) in graph.constants or not graph.types.get(codes):
        return 0.0
    dtype = numpy_type(graph.types[codes])
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        return 0.0
    zero = graph.scalar(node.input(ZERO_POINT)) or 0
    return max(np.iinfo(dtype).max - zero, zero - np.iinfo(dtype).min)
