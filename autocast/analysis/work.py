"""How large each tensor is and how much each node computes, at the largest shapes that were seen."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cached_property

from autocast.calibration.statistics import Shape
from autocast.ir import operators
from autocast.ir.graph import Graph, Node

_CHANNELS = 64  # a guess, for a tensor of which not even the rank is known


class Work:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        self._graph, self._shapes = graph, shapes

    def known_shape(self, value: str) -> Shape | None:
        static = self._graph.static_shape(value)
        return self._shapes.get(value) if static is None else static

    def elements(self, value: str) -> float:
        if (shape := self.known_shape(value)) is not None:
            return math.prod(shape)
        declared = self._graph.shape(value) or (_CHANNELS,)
        return math.prod(size for size in declared if isinstance(size, int)) * self._positions.get(value, 1.0)

    def depth(self, node: Node) -> float | None:
        """How many terms the node sums into one result; ``None`` if it sums none, or an unknown number."""
        first, second = (*map(self._partial_shape, node.inputs[:2]), (), ())[:2]
        sizes: Iterable[int | None]
        if node.op in ("MatMul", "FusedMatMul", "MatMulNBits", "MatMulBnb4"):
            sizes = [node.attribute("K") or _at(first, -1) or _at(second, -2)]
        elif node.op == "Gemm":
            sizes = [_at(first, -1 - node.attribute("transA", 0)) or _at(second, node.attribute("transB", 0))]
        elif node.op in ("Conv", "FusedConv", "NhwcConv", "DeformConv"):
            sizes = second[1:] or [None]
        elif node.op == "ConvTranspose":
            sizes = [(_at(second, 0) or 0) // node.attribute("group", 1), *second[2:]]
        elif node.op == "CumSum":
            axis = self._graph.scalar(node.inputs[1])
            sizes = [None if axis is None else _at(first, int(axis))]
        elif node.op in operators.ATTENTION:
            sizes = [max(_at(first, -1) or 0, _at(second, -2) or 0)]
        elif node.op in operators.RECURRENT:
            sizes = [(_at(second, -1) or 0) + node.attribute("hidden_size", 0)]
        elif node.op == "Einsum":
            sizes = self._contracted(node)
        elif _is_summing_reduction(node):
            sizes = self._reduced(node, first)
        else:
            return None
        return math.prod(size or 0 for size in sizes) or None

    def multiply_adds(self, node: Node) -> float:
        if node.op not in operators.HEAVY:
            return 0.0
        first, result = node.inputs[0], next(filter(None, node.outputs), "")
        counted, weight = (
            first if node.op == "ConvTranspose" else result,
            self.known_shape(node.inputs[-1 if len(node.inputs) < 2 else 1]),
        )
        if self.known_shape(counted) is None and weight is not None:
            return math.prod(weight) * self._positions.get(counted, 1.0)
        if node.op == "ConvTranspose":
            return self.elements(first) * math.prod((weight or ())[1:])
        return self.elements(result) * (self.depth(node) or 1)

    @cached_property
    def total(self) -> float:
        return sum(map(self.multiply_adds, self._graph.nodes))

    def share(self, nodes: Iterable[Node]) -> float:
        """Their part of all multiply-adds."""
        return sum(map(self.multiply_adds, nodes)) / (self.total or 1.0)

    @cached_property
    def _positions(self) -> dict[str, float]:
        """For shapes that nothing tells: how many positions a tensor has for each one of the inputs."""
        positions: dict[str, float] = {}
        for node in self._graph.nodes:
            count = max((positions.get(value, 1.0) for value in node.inputs if value in positions), default=1.0)
            if node.op == "ConvTranspose":
                count *= math.prod(node.attribute("strides", ()))
            positions |= dict.fromkeys(node.outputs, min(count, 1e6))
        return positions

    def _partial_shape(self, value: str) -> tuple[int | None, ...]:
        shape = self.known_shape(value) or self._graph.shape(value) or ()
        return tuple(size if isinstance(size, int) else None for size in shape)

    def _reduced(self, node: Node, shape: tuple[int | None, ...]) -> list[int | None]:
        before, after = self.known_shape(node.inputs[0]), self.known_shape(node.outputs[0])
        if before is not None and after is not None:
            return [math.prod(before) // max(math.prod(after), 1)]
        if node.op == "GlobalAveragePool":
            return list(shape[2:]) or [None]
        given = self._graph.small_constant(node.inputs[1]) if len(node.inputs) > 1 else node.attribute("axes")
        return [None] if given is None else [_at(shape, int(axis)) for axis in given]

    def _contracted(self, node: Node) -> list[int | None]:
        terms, _, result = node.attribute("equation").decode().replace(" ", "").partition("->")
        sizes: dict[str, int | None] = {}
        for term, value in zip(terms.split(","), node.inputs, strict=False):
            shape, (head, _, tail) = self._partial_shape(value), term.partition("...")
            sizes |= dict(zip(head, shape, strict=False)) | dict(zip(tail[::-1], shape[::-1], strict=False))
        return [size for letter, size in sizes.items() if letter not in result and terms.count(letter) > 1]


def _is_summing_reduction(node: Node) -> bool:
    return node.op == "GlobalAveragePool" or (node.op.startswith("Reduce") and node.op not in operators.EXACT)


def _at(shape: tuple[int | None, ...], axis: int) -> int | None:
    return shape[axis] if -len(shape) <= axis < len(shape) else None
