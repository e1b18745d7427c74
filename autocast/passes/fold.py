"""Folds constant arithmetic into the weights, in FP32, so that each weight is rounded to 16 bits only once.

There are two kinds of folding:

- A subgraph of constants, such as the weight norm ``g * v / ReduceL2(v)``, becomes one initializer. ONNX Runtime 1.32
  folds these too, but only where its CPU provider has kernels. In 16 bits it often has none, and the subgraph would run
  on every call.
- A BatchNormalization, or a Mul or Add by a constant for each channel, goes into the Conv or Gemm before it: ``(W x +
  b) * f + s`` becomes ``(f W) x + (f b + s)``.

Each change is offered as a ``Rewrite``, so that the caller can decline it, and a plan can list and replay it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from autocast.arrays import LOW_TYPES
from autocast.graph.dataflow import backbone_nodes, outputs_of, unlabelled, upstream
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import BIAS, EXACT, QUANTIZING, WEIGHT, Effect
from autocast.graph.weights import SMALLEST_ON_DISK, Array
from autocast.targets.speed import FP32_BYTES


class Rewrite(NamedTuple):
    """A replacement of some nodes by others that compute the same in FP32."""

    name: str  # of the node that remains, or that the result is known by
    nodes: Sequence[Node]  # all that it changes or removes
    apply: Callable[[Editor], None]


class Rewriter:
    """Applies the rewrites that ``is_wanted`` accepts, and records their names for the plan."""

    def __init__(self, is_wanted: Callable[[Rewrite], bool]) -> None:
        self._is_wanted = is_wanted
        self.names: list[str] = []

    def run(self, graph: Graph, find: Callable[[Graph], Iterable[Rewrite]]) -> Graph:
        rewrites = list(filter(self._is_wanted, find(graph)))
        if not rewrites:
            return graph
        editor = Editor(graph)
        for rewrite in rewrites:
            rewrite.apply(editor)
            self.names.append(rewrite.name)
        editor.remove_unread()
        return editor.to_graph()


# Constant subgraphs

_NOT_ROUNDING = EXACT | {Effect.CAST, Effect.SHAPE}


def constant_subgraphs(graph: Graph) -> Iterator[Rewrite]:
    """Yield a rewrite for each value that is computed from constants alone, unless storing it enlarges the file."""
    subgraphs = _rounding_subgraphs(graph)
    sharing = Counter(value for nodes in subgraphs.values() for value in _constants_of(graph, nodes))
    inside = {node for nodes in subgraphs.values() for node in nodes}
    budgets = {}  # in bytes: the value's share of the constants that folding frees, and a small allowance
    for value, nodes in subgraphs.items():
        freed = [name for name in _constants_of(graph, nodes) if inside.issuperset(graph.consumers(name))]
        freed_bytes = sum(graph.weights.length(graph.constants[name]) / sharing[name] for name in freed)
        if FP32_BYTES * math.prod(graph.static_shape(value) or ()) <= SMALLEST_ON_DISK + freed_bytes:
            budgets[value] = SMALLEST_ON_DISK + freed_bytes
    if not budgets:
        return

    nodes = sorted({node for value in budgets for node in subgraphs[value]}, key=lambda node: node.index)
    written = outputs_of(nodes)
    read = [value for node in nodes for value in node.inputs if value and value not in written]
    arrays = graph.evaluate(nodes, {value: _known_tensor(graph, value) for value in read}, budgets)
    for value, array in zip(budgets, arrays, strict=False):  # there are no arrays if the evaluation failed
        if array.nbytes <= budgets[value]:  # inference may not have known the shape
            yield Rewrite(graph.producers[value].name, subgraphs[value], partial(_store, value, array))


def _rounding_subgraphs(graph: Graph) -> dict[str, list[Node]]:
    """Map each foldable FP32 value that the rest of the graph reads to its subgraph, if a node in that rounds."""

    def is_known_shape(node: Node) -> bool:
        return node.effect is Effect.SHAPE and graph.static_shape(node.inputs[0]) is not None

    def needed_inputs(node: Node) -> list[str] | None:
        # Quantization and 16-bit tensors are the model's own choice, which folding would undo.
        is_plain = all(graph.types.get(value) not in (0, None, *LOW_TYPES) for value in node.operands if value)
        if not is_plain or node.effect in QUANTIZING or not any(node.inputs):
            return None
        return [] if is_known_shape(node) else [value for value in node.inputs if value]

    known = graph.foldable_values(needed_inputs)
    subgraphs = {}
    for value in graph.fp32_among(known):
        readers = [node for node in graph.consumers(value) if not any(name in known for name in node.outputs)]
        if value in graph.constants or not readers or any(node.is_boundary or node.bodies for node in readers):
            continue
        nodes = list(upstream(graph, unlabelled([value]), lambda node: not is_known_shape(node)).nodes)
        if any(node.effect not in _NOT_ROUNDING and graph.fp32_among(node.inputs) for node in nodes):
            subgraphs[value] = nodes
    return subgraphs


def _constants_of(graph: Graph, nodes: Iterable[Node]) -> set[str]:
    return {value for node in nodes for value in node.inputs if value in graph.constants}


def _known_tensor(graph: Graph, value: str) -> TensorProto:
    """Return a constant, or the output of a Shape or Size whose input has a fixed shape."""
    if value in graph.constants:
        return graph.constants[value]
    node = graph.producers[value]
    shape = np.array(graph.static_shape(node.inputs[0]), np.int64)
    sizes = shape.prod() if node.op == "Size" else shape[node.attribute("start") : node.attribute("end")]
    return numpy_helper.from_array(np.asarray(sizes))


def _store(value: str, array: Array, editor: Editor) -> None:
    editor.detach(value, "unfolded")
    editor.add_tensor(value, editor.graph.weights.tensor_of(array))


# Per-channel arithmetic after a Conv or Gemm

_BATCH_NORM_EPSILON = 1e-5  # ONNX's default
_MAX_FACTOR = 16  # chosen: a larger one, or its inverse, could take the weights out of FP16's range


class _Affine(NamedTuple):
    """The map ``x * factors + shifts``. Each array has one number for each channel, or one for all."""

    factors: Array
    shifts: Array


def channel_arithmetic(graph: Graph) -> Iterator[Rewrite]:
    """Yield a rewrite for each Conv or Gemm that is followed by arithmetic that folds into its weights."""
    layers = [node for node in graph.nodes if _has_foldable_weights(graph, node)]
    backbone = backbone_nodes(graph) if layers else set()
    for layer in layers:
        chain, total = [layer], _Affine(np.ones(1), np.zeros(1))
        while len(consumers := graph.consumers(chain[-1].outputs[0])) == 1 and consumers[0].scope == layer.scope:
            (node,) = consumers
            step = _batch_norm(graph, node)
            # After the backbone, such arithmetic sets an output's scale or offset, and may need to be FP32.
            if step is None and node in backbone and layer.op != "Gemm":
                step = _arithmetic(graph, layer, node, chain[-1].outputs[0])
            if step is None:
                break
            chain.append(node)
            total = _Affine(total.factors * step.factors, total.shifts * step.factors + step.shifts)
        if len(chain) > 1:
            yield Rewrite(layer.name, chain, partial(_fold, chain, total))


def _has_foldable_weights(graph: Graph, node: Node) -> bool:
    """Whether the node is an FP32 Conv or Gemm with an unshared weight, and at most a constant bias."""
    if _channel_axis(node) is None or not graph.fp32_among(node.outputs):
        return False
    weight, bias = node.inputs[WEIGHT], node.input(BIAS)
    has_plain_bias = not bias or (graph.skip_copies(bias) in graph.constants and len(graph.shape(bias) or ()) == 1)
    return weight in graph.constants and len(graph.uses(weight)) == 1 and has_plain_bias


def _channel_axis(layer: Node) -> int | None:
    """Return the axis of the weight that runs along the output's channels, if there is one."""
    if layer.op == "Gemm":
        return 1 - int(layer.attribute("transB", 0)) if layer.attribute("beta", 1) == 1 else None
    if layer.op == "ConvTranspose":
        return 1 if layer.attribute("group", 1) == 1 else None
    return 0 if layer.op == "Conv" else None


def _batch_norm(graph: Graph, node: Node) -> _Affine | None:
    """Return the node's map, if it is a BatchNormalization with constant statistics."""
    if node.op != "BatchNormalization" or any(node.outputs[1:]) or node.attribute("training_mode"):
        return None
    arrays = [graph.constant_values(value) for value in node.inputs[1:]]
    vectors = [array.astype(np.float64) for array in arrays if array is not None and array.ndim == 1]
    if len(vectors) < len(arrays):
        return None
    gain, shift, mean, variance = vectors
    factors = gain / np.sqrt(variance + node.attribute("epsilon", _BATCH_NORM_EPSILON))
    return _Affine(factors, shift - mean * factors)


def _arithmetic(graph: Graph, layer: Node, node: Node, value: str) -> _Affine | None:
    """Return the node's map of ``value``, if it multiplies by or adds one number, or one for each channel."""
    constants = [name for name in node.inputs if name != value]
    if node.op not in ("Mul", "Add") or len(constants) != 1 or constants[0] not in graph.constants:
        return None
    numbers = graph.weights.values(graph.constants[constants[0]]).astype(np.float64)
    kernel = graph.constants[layer.inputs[WEIGHT]].dims
    shape = (1,) * (len(kernel) - numbers.ndim) + numbers.shape
    channels = kernel[_channel_axis(layer) or 0]
    if len(shape) != len(kernel) or numbers.size != shape[1] or numbers.size not in (1, channels):
        return None
    if node.op == "Add":
        return _Affine(np.ones(1), numbers.reshape(-1))
    is_moderate = 1 / _MAX_FACTOR <= np.abs(numbers).max() <= _MAX_FACTOR
    return _Affine(numbers.reshape(-1), np.zeros(1)) if is_moderate else None


def _fold(chain: Sequence[Node], total: _Affine, editor: Editor) -> None:
    """Fold ``total`` into the weight and bias of the chain's first node, and disconnect the other nodes."""
    graph, layer, last = editor.graph, chain[0], chain[-1]
    stored = editor.tensor(layer.inputs[WEIGHT])
    channel_axis = _channel_axis(layer) or 0
    bias = graph.constant_values(layer.inputs[BIAS]) if layer.input(BIAS) else None
    new_bias = np.zeros(stored.dims[channel_axis]) + (0 if bias is None else bias * total.factors) + total.shifts
    other_axes = [axis for axis in range(len(stored.dims)) if axis != channel_axis]
    scaled = graph.weights.values(stored) * np.expand_dims(total.factors, other_axes)
    stored.CopyFrom(graph.weights.tensor_of(scaled.astype(np.float32), stored.name))

    folded = editor.nodes[layer.name]
    folded.input[BIAS:] = [editor.add_constant(f"{layer.name}_bias", new_bias.astype(np.float32))]
    # The layer writes the chain's result. The last node takes the name that is left over, which nothing reads.
    folded.output[0], editor.nodes[last.name].output[0] = last.outputs[0], layer.outputs[0]
    for node in chain[1:]:
        del editor.nodes[node.name].input[:]
