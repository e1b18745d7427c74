"""Writes the formula of each stand-in, in the one spelling that ONNX Runtime's optimiser fuses into a single kernel.

A norm computes in FP32 between Casts of its own. The fusion takes those in, and without it the result is still right.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from autocast.base.precision import FLOAT
from autocast.ir.builder import NodeBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.weights import numpy_type

_AXES_AS_AN_INPUT = 18  # the opset


def spell_out(graph: Graph) -> Graph:
    """The graph with ONNX's operators alone. Each formula's last node has the stand-in's name."""
    stand_ins = [node for node in graph.nodes if node.is_stand_in]
    if not stand_ins:
        return graph
    editor = Editor(graph)
    for node in stand_ins:
        formula = _Formula(editor, node)
        op, *inputs = formula.gelu() if node.op == "Gelu" else formula.norm()
        editor.replace(node, op, inputs)
    return editor.to_graph()


class _Formula:
    """Adds all but the last node of a formula, and returns that one's operator and inputs."""

    def __init__(self, editor: Editor, node: Node) -> None:
        self._editor = editor
        self._node = node
        self._type = editor.graph.types[node.outputs[0]]
        self._builder = NodeBuilder(editor, f"{node.outputs[0]}_step").within(node.scope)

    def norm(self) -> list[str]:
        node = self._node
        x = self._cast(node.inputs[0], self._type, FLOAT)
        if node.op == "LayerNormalization":
            x = self._add(FLOAT, "Sub", x, self._mean(x))
        variance = self._mean(self._add(FLOAT, "Pow", x, self._builder.constant(2)))
        guarded = self._add(FLOAT, "Add", variance, self._builder.constant(node.attribute("epsilon")))
        quotient = self._add(FLOAT, "Div", x, self._add(FLOAT, "Sqrt", guarded))
        normalised = self._cast(quotient, FLOAT, self._type)
        match node.inputs[1:]:
            case (gain, bias):
                return ["Add", self._add(self._type, "Mul", normalised, gain), bias]
            case (gain,):
                return ["Mul", normalised, gain]
        return ["Identity", normalised]

    def gelu(self) -> list[str]:
        (x,) = self._node.inputs
        add = partial(self._add, self._type)
        number = partial(self._builder.constant, dtype=numpy_type(self._type))
        if self._node.attribute("approximate") == b"none":
            gate = add("Add", add("Erf", add("Div", x, number(math.sqrt(2)))), number(1))
            return ["Mul", add("Mul", x, gate), number(0.5)]
        bent = add("Add", x, add("Mul", add("Pow", x, number(3)), number(0.044715)))
        gate = add("Add", add("Tanh", add("Mul", bent, number(math.sqrt(2 / math.pi)))), number(1))
        return ["Mul", add("Mul", x, number(0.5)), gate]

    def _mean(self, value: str) -> str:
        axes = list(range(self._node.attribute("axis"), 0))
        if self._editor.graph.opset < _AXES_AS_AN_INPUT:
            return self._add(FLOAT, "ReduceMean", value, axes=axes)
        return self._add(FLOAT, "ReduceMean", value, self._builder.integers(axes))

    def _cast(self, value: str, source: int, target: int) -> str:
        return value if source == target else self._add(target, "Cast", value, to=target)

    def _add(self, element_type: int, op: str, *inputs: str, **attributes: Any) -> str:
        value = self._builder(op, *inputs, **attributes)
        self._editor.set_type(value, element_type)
        return value
