"""Folds what scales or shifts each channel of a product into its weights: a batch norm, or a constant."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from autocast.analysis.dependence import feeding_heavy_operators
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import BIAS, WEIGHT
from autocast.ir.weights import Array
from autocast.transforms.prepare.rewrites import Rewrite

_BATCH_NORM_EPSILON = 1e-5
_MOST_FACTOR = 16  # chosen: a larger one, or its inverse, could take the weights out of FP16's range


class _Affine(NamedTuple):
    """``x * factors + shifts``, for each channel or for all."""

    factors: Array
    shifts: Array


def channel_arithmetic(graph: Graph) -> Iterator[Rewrite]:
    """Each Conv or Gemm with a weight of its own, together with the nodes after it that the weight can take up."""
    products = [node for node in graph.nodes if _can_take_up(graph, node)]
    trunk = feeding_heavy_operators(graph) if products else set()
    for product in products:
        chain, total = [product], _Affine(np.ones(1), np.zeros(1))
        while len(consumers := graph.consumers(chain[-1].outputs[0])) == 1 and consumers[0].scope == product.scope:
            (node,) = consumers
            step = _batch_norm(graph, node)
            # After the last product, such arithmetic sets an output's level, and may need to be FP32.
            if step is None and node in trunk and product.op != "Gemm":
                step = _arithmetic(graph, product, node, chain[-1].outputs[0])
            if step is None:
                break
            chain.append(node)
            total = _Affine(total.factors * step.factors, total.shifts * step.factors + step.shifts)
        if len(chain) > 1:
            yield Rewrite(product.name, chain, partial(_fold, chain, total))


def _can_take_up(graph: Graph, node: Node) -> bool:
    if _channel_axis(node) is None or not graph.floats(node.outputs):
        return False
    weight, bias = node.inputs[WEIGHT], node.input(BIAS)
    has_plain_bias = not bias or (graph.skip_copies(bias) in graph.constants and len(graph.shape(bias) or ()) == 1)
    return weight in graph.constants and len(graph.uses(weight)) == 1 and has_plain_bias


def _channel_axis(product: Node) -> int | None:
    """The axis of the weight that runs along the output's channels."""
    if product.op == "Gemm":
        return 1 - int(product.attribute("transB", 0)) if product.attribute("beta", 1) == 1 else None
    if product.op == "ConvTranspose":
        return 1 if product.attribute("group", 1) == 1 else None
    return 0 if product.op == "Conv" else None


def _batch_norm(graph: Graph, node: Node) -> _Affine | None:
    if node.op != "BatchNormalization" or any(node.outputs[1:]) or node.attribute("training_mode"):
        return None
    arrays = [graph.constant_values(value) for value in node.inputs[1:]]
    vectors = [array.astype(np.float64) for array in arrays if array is not None and array.ndim == 1]
    if len(vectors) < len(arrays):
        return None
    gain, shift, mean, variance = vectors
    factors = gain / np.sqrt(variance + node.attribute("epsilon", _BATCH_NORM_EPSILON))
    return _Affine(factors, shift - mean * factors)


def _arithmetic(graph: Graph, product: Node, node: Node, value: str) -> _Affine | None:
    """What the node does to the value, if it multiplies by or adds one number, or one for each channel."""
    constants = [name for name in node.inputs if name != value]
    if node.op not in ("Mul", "Add") or len(constants) != 1 or constants[0] not in graph.constants:
        return None
    numbers = graph.weights.values(graph.constants[constants[0]]).astype(np.float64)
    kernel = graph.constants[product.inputs[WEIGHT]].dims
    shape = (1,) * (len(kernel) - numbers.ndim) + numbers.shape
    channels = kernel[_channel_axis(product) or 0]
    if len(shape) != len(kernel) or numbers.size != shape[1] or numbers.size not in (1, channels):
        return None
    if node.op == "Add":
        return _Affine(np.ones(1), numbers.reshape(-1))
    is_moderate = 1 / _MOST_FACTOR <= np.abs(numbers).max() <= _MOST_FACTOR
    return _Affine(numbers.reshape(-1), np.zeros(1)) if is_moderate else None


def _fold(chain: Sequence[Node], total: _Affine, editor: Editor) -> None:
    graph, product, last = editor.graph, chain[0], chain[-1]
    stored = editor.tensor(product.inputs[WEIGHT])
    channel_axis = _channel_axis(product) or 0
    bias = graph.constant_values(product.inputs[BIAS]) if product.input(BIAS) else None
    new_bias = np.zeros(stored.dims[channel_axis]) + (0 if bias is None else bias * total.factors) + total.shifts
    other_axes = [axis for axis in range(len(stored.dims)) if axis != channel_axis]
    scaled = graph.weights.values(stored) * np.expand_dims(total.factors, other_axes)
    stored.CopyFrom(graph.weights.tensor_of(scaled.astype(np.float32), stored.name))

    folded = editor.nodes[product.name]
    folded.input[BIAS:] = [editor.add_constant(f"{product.name}_bias", new_bias.astype(np.float32))]
    # The product writes the chain's result. The last node takes the name that is left over, which nothing reads.
    folded.output[0], editor.nodes[last.name].output[0] = last.outputs[0], product.outputs[0]
    for node in chain[1:]:
        del editor.nodes[node.name].input[:]
