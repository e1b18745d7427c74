"""Counts the elements of each tensor and the multiply-adds of each node.

The speed estimate and several rules need these counts, but most models have dynamic shapes. A tensor's shape comes from
the first of three sources that has it:

1. the static shape that the model declares or that shape inference finds;
2. the largest shape that calibration saw;
3. a guess, in which each free axis has size 1, times the strides of the ConvTranspose nodes before the tensor.

A compute-bound node's multiply-adds are the elements of its output times its *depth*, the number of terms in each sum.
A MatMul of [M, K] by [K, N] has depth K, and so M * N * K multiply-adds.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from autocast.arrays import Shape
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import WEIGHT, Effect

_GUESSED_CHANNELS = 64  # the elements assumed for a tensor of unknown rank
_MAX_UPSAMPLING = 1e6  # bounds the guess for a long chain of ConvTranspose nodes
ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_LINEAR_ATTENTION = ("LinearAttention", "GatedDeltaNet")
_EXPERT_WEIGHTS = {"MoE": (2, 4, 6), "QMoE": (2, 5, 8), "MoEPacked": (2, 3, 4)}  # positions of inputs

_Sizes = Sequence[int | None]  # None for a size that is not known


class Work:
    """The counts for one graph. ``shapes`` holds the largest shapes that calibration saw, and may be empty."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], batch_factor: float = 1) -> None:
        self._graph = graph
        self._batch_factor = batch_factor  # multiplies the size of every activation
        self._shapes = shapes
        self._elements: dict[str, float] = {}
        self._multiply_adds: dict[Node, float] = {}

    def known_shape(self, value: str) -> Shape | None:
        """Return the static shape, or else the measured one, or else ``None``."""
        static = self._graph.static_shape(value)
        return self._shapes.get(value) if static is None else static

    @property
    def batch_size(self) -> int | None:
        """The size of the model's free batch axis in this work, or ``None`` if the model has no such axis."""
        axes = free_batch_axes(self._graph)
        if not axes:
            return None
        name, axis = next(iter(axes.items()))
        shape = self.known_shape(name)
        measured = shape[axis] if shape and len(shape) > axis else 1
        return max(round(max(measured, 1) * self._batch_factor), 1)

    def at_batch_size(self, size: int | None) -> Work:
        """Return the work at another size of the free batch axis. Every activation is taken to grow with it."""
        if size is None or self.batch_size is None:
            return self
        return Work(self._graph, self._shapes, self._batch_factor * size / self.batch_size)

    def of_converted(self, converted: Graph) -> Work:
        """Return the work of a converted form of this graph. Its nodes have the same names, and so the same shapes."""
        known = dict(self._shapes)
        for node in converted.nodes:
            counterpart = self._graph.by_name.get(node.name)
            if counterpart is not None and len(counterpart.operands) == len(node.operands):
                for value, original in zip(node.operands, counterpart.operands, strict=True):
                    shape = self.known_shape(original)
                    if shape is not None:
                        known[value] = shape
            elif node.inputs and node.outputs and node.inputs[0] in known:  # a new node, which keeps its input's shape
                known.setdefault(node.outputs[0], known[node.inputs[0]])
        return Work(converted, known)

    def elements(self, value: str) -> float:
        """Return the tensor's number of elements, which is a guess if its shape is unknown."""
        if value not in self._elements:
            shape = self.known_shape(value)
            if shape is not None:
                count: float = math.prod(shape)
            else:
                declared = self._graph.shape(value) or (_GUESSED_CHANNELS,)
                count = math.prod(size for size in declared if isinstance(size, int)) * self._upsampling.get(value, 1.0)
            self._elements[value] = count if self._graph.is_foldable(value) else count * self._batch_factor
        return self._elements[value]

    def depth(self, node: Node) -> float | None:
        """Return how many terms the node sums into one result, or ``None`` if it sums none or an unknown number."""
        return math.prod(size or 0 for size in self._summed_sizes(node)) or None

    def multiply_adds(self, node: Node) -> float:
        """Return the multiply-adds of a compute-bound node, and 0 for any other."""
        if not node.is_compute_bound:
            return 0.0
        if node not in self._multiply_adds:
            self._multiply_adds[node] = self._count_multiply_adds(node)
        return self._multiply_adds[node]

    def _count_multiply_adds(self, node: Node) -> float:
        if node.op in _EXPERT_WEIGHTS:
            return self._multiply_adds_of_experts(node)
        if node.op in _LINEAR_ATTENTION:  # each token updates a state, and reads its result from that
            return 2 * self.elements(node.outputs[0]) * (self.depth(node) or 1)
        if node.op.endswith("Attention") and self.known_shape(node.outputs[0]):
            return self._multiply_adds_of_attention(node)
        is_transposed = node.op == "ConvTranspose"  # it applies its kernel once for each input element
        counted = node.inputs[0] if is_transposed else next(filter(None, node.outputs), "")
        weight = self.known_shape(node.input(WEIGHT) or node.inputs[0])
        if self.known_shape(counted) is None and weight is not None:
            return math.prod(weight) * self._upsampling.get(counted, 1.0) * self._batch_factor
        if is_transposed:
            return self.elements(counted) * math.prod((weight or ())[1:])
        return self.elements(counted) * (self.depth(node) or 1)

    def _multiply_adds_of_attention(self, node: Node) -> float:
        """Count the two products of attention, and the projections too if the second input is their weight matrix."""
        result, second = self._sizes(node.outputs[0]), self._sizes(node.input(1))
        has_projections = len(second) == 2 and self._graph.is_foldable(node.input(1))
        keys = _at(result if has_projections or not second else second, -2) or 1
        projections = self.elements(node.inputs[0]) * (second[-1] or 1) if has_projections else 0
        return 2 * self.elements(node.outputs[0]) * keys + projections

    def _multiply_adds_of_experts(self, node: Node) -> float:
        """Count one multiply-add for each token and each weight of the ``k`` experts that it is routed to."""
        matrices = node.inputs_at(_EXPERT_WEIGHTS[node.op])
        experts = _at(self._sizes(node.input(2)), 0) or 1
        weights = sum(math.prod(self.known_shape(value) or ()) for value in matrices)
        if node.op == "QMoE":  # several weights share a byte
            weights *= 8 // node.attribute("expert_weight_bits", 4)
        routes = self.known_shape(node.inputs[1]) or (experts,)  # a score for each token and expert
        tokens = math.prod(routes) / experts * self._batch_factor
        return float(tokens * node.attribute("k", 1) * weights / experts)

    @cached_property
    def total(self) -> float:
        """The multiply-adds of the whole graph."""
        return sum(map(self.multiply_adds, self._graph.nodes))

    def share(self, nodes: Iterable[Node]) -> float:
        """Return the fraction of the graph's multiply-adds that these nodes do."""
        return sum(map(self.multiply_adds, nodes)) / (self.total or 1.0)

    @cached_property
    def _upsampling(self) -> dict[str, float]:
        """For each tensor, the product of the ConvTranspose strides before it.

        Without this factor, the last layers of a vocoder with unknown shapes would look as cheap as its first.
        """
        factors: dict[str, float] = {}
        for node in self._graph.nodes:
            factor = max((factors.get(value, 1.0) for value in node.inputs), default=1.0)
            if node.op == "ConvTranspose":
                factor *= math.prod(node.attribute("strides", ()))
            factors |= dict.fromkeys(node.outputs, min(factor, _MAX_UPSAMPLING))
        return factors

    def _sizes(self, value: str) -> _Sizes:
        shape = self.known_shape(value) or self._graph.shape(value) or ()
        return [size if isinstance(size, int) else None for size in shape]

    def _summed_sizes(self, node: Node) -> _Sizes:
        """Return the sizes of the axes that the node sums over."""
        first = self._sizes(node.input(0))
        second = self._sizes(node.input(1))
        match node.op:
            case op if "MatMul" in op and node.is_compute_bound:
                return [node.attribute("K") or _at(first, -1) or _at(second, -2)]
            case "Gemm" | "FusedGemm" | "GemmFloat8":
                return [_at(first, -1 - node.attribute("transA", 0)) or _at(second, node.attribute("transB", 0))]
            case "Conv" | "FusedConv" | "NhwcConv" | "DeformConv" | "CausalConvWithState" | "VarlenCausalConvWithState":
                return second[1:] or [None]
            case "ConvTranspose":
                return [(_at(second, 0) or 0) // node.attribute("group", 1), *second[2:]]
            case "CumSum":
                axis = self._graph.scalar(node.inputs[1])
                return [None if axis is None else _at(first, int(axis))]
            case "Attention" | "MultiHeadAttention" | "GroupQueryAttention":
                return [max(_at(first, -1) or 0, _at(second, -2) or 0)]
            case "LinearAttention" | "GatedDeltaNet":  # the size of one head's key
                return [(_at(first, -1) or 0) // node.attribute("q_num_heads", 1)]
            case "LSTM" | "GRU" | "RNN":
                return [(_at(second, -1) or 0) + node.attribute("hidden_size", 0)]
            case "Einsum":
                return self._contracted_sizes(node)
            case "AveragePool":
                return list(node.attribute("kernel_shape", [None]))
        if node.effect in (Effect.SUM, Effect.AVERAGE, Effect.REDUCE):
            return self._reduced_sizes(node, first)
        return [None]

    def _reduced_sizes(self, node: Node, sizes: _Sizes) -> _Sizes:
        before = self.known_shape(node.inputs[0])
        after = self.known_shape(node.outputs[0])
        if before is not None and after is not None:
            return [math.prod(before) // max(math.prod(after), 1)]
        if node.op == "GlobalAveragePool":
            return sizes[2:] or [None]
        axes = reduced_axes(self._graph, node)
        return [None] if axes is None else [_at(sizes, axis) for axis in axes]

    def _contracted_sizes(self, einsum: Node) -> _Sizes:
        """Return the sizes of the axes that an Einsum sums over. Without an arrow, those are the repeated letters."""
        terms, arrow, result = einsum.attribute("equation").decode().replace(" ", "").partition("->")
        by_letter: dict[str, int | None] = {}
        for term, value in zip(terms.split(","), einsum.inputs, strict=False):
            sizes = self._sizes(value)
            leading, _, trailing = term.partition("...")
            by_letter.update(zip(leading, sizes, strict=False))
            by_letter.update(zip(reversed(trailing), reversed(sizes), strict=False))
        summed = [letter for letter in by_letter if letter not in result and (arrow or terms.count(letter) > 1)]
        return [by_letter[letter] for letter in summed]


def free_batch_axes(graph: Graph) -> dict[str, int]:
    """Return the free batch axis of each input that has one.

    Axes with "batch" in their name come first. Without any, the batch axis is the free first axis of the first input
    of rank 2 or more, and every axis that has the same name.
    """
    shapes = {name: graph.shape(name) or () for name in graph.required_inputs}
    symbols = [size for shape in shapes.values() for size in shape if isinstance(size, str) and "batch" in size.lower()]
    symbols += [shape[0] for shape in shapes.values() if len(shape) > 1 and isinstance(shape[0], str)]
    axes = {}
    for name, shape in shapes.items():
        if symbols and symbols[0] in shape:
            axes[name] = shape.index(symbols[0])
        elif len(shape) > 1 and shape[0] is None:
            axes[name] = 0
    return axes


def reduced_axes(graph: Graph, reduction: Node) -> list[int] | None:
    """Return the axes that a Reduce operator names, or ``None`` if it names none or they are not constant."""
    axes = graph.small_constant(reduction.input(1)) if reduction.input(1) else reduction.attribute("axes")
    return None if axes is None else [int(axis) for axis in axes]


def _at(sizes: _Sizes, axis: int) -> int | None:
    return sizes[axis] if -len(sizes) <= axis < len(sizes) else None
