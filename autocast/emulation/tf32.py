"""Emulates TF32, which TensorRT and the CUDA provider use for FP32 products unless they are told not to.

From Ampere on, an FP32 MatMul or Conv rounds both operands to 11 significant bits, and sums in FP32. So moving a
product to FP32 removes the error of its sum and of its result, but not the error of its operands.
"""

from __future__ import annotations

import numpy as np

from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir.builder import NodeBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import HEAVY, REARRANGING, Effect
from autocast.ir.weights import RoundToTF32

_SPLITTER = 2**13 + 1  # FP32 has 13 more significant bits than TF32
_LARGEST = float(np.finfo(np.float32).max)


def tf32_operands(graph: Graph, node: Node) -> list[int]:
    """Return the positions of the node's inputs that TF32 would change.

    Grouped convolutions are assumed to run without tensor cores. A value that was cast from 16 bits is exact already.
    """
    if node.effect not in HEAVY or node.attribute("group", 1) > 1:
        return []
    factors = 3 if node.operator.states else 2  # attention and recurrent operators multiply a third input too
    positions = []
    for position, value in enumerate(node.inputs[:factors]):
        source = graph.producers.get(value)
        is_widened = (
            source is not None and source.effect is Effect.CAST and graph.types.get(source.inputs[0]) in LOW_TYPES
        )
        if graph.types.get(value) == FLOAT and not is_widened:
            positions.append(position)
    return positions


def uses_tf32(graph: Graph) -> bool:
    return any(tf32_operands(graph, node) for node in graph.nodes)


class TF32:
    """Adds TF32's rounding to a model."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._builder = NodeBuilder(editor, "tf32")
        self._rounded: dict[str, str] = {}

    def rounded(self, value: str) -> str:
        """Return the name of a tensor that holds the value in TF32. A weight is rounded once, and not on each run."""
        if value not in self._rounded:
            self._rounded[value] = self._round_weight(value) or self._round_activation(value)
        return self._rounded[value]

    def _round_weight(self, value: str) -> str | None:
        graph = self._editor.graph
        if value in graph.constants:
            copy = self._editor.add_tensor(self._builder.name(), graph.constants[value])
            graph.weights.change(copy, RoundToTF32())
            return copy.name
        node = graph.producers.get(value)
        if node is None or node.effect not in REARRANGING or node.op == "Concat" or not graph.is_foldable(value):
            return None
        # A transposed or reshaped weight, such as a tied embedding table, is rearranged again from a rounded copy.
        return self._builder.within(node.scope).repeat(node, [self.rounded(node.inputs[0]), *node.inputs[1:]])[0]

    def _round_activation(self, value: str) -> str:
        """Apply Veltkamp's splitting: with s = x * (2^13 + 1), the difference s - (s - x) is x in 11 bits."""
        add = self._builder.within(self._editor.scope_of[value])
        scaled = add("Mul", value, add.constant(_SPLITTER))
        finite = add("Clip", scaled, add.constant(-_LARGEST), add.constant(_LARGEST))
        return add("Sub", finite, add("Sub", finite, value))
