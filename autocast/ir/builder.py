"""Adds formulas to a model: nodes and constants whose names do not matter."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, NodeProto, helper

from autocast.base.precision import FLOAT
from autocast.ir.editor import Editor
from autocast.ir.node import Node

_REDUCE_SUM_TAKES_AXES = 13  # the opset


class NodeBuilder:
    """Writes into one scope of an editor's model. Each method returns the name of the value that it adds."""

    def __init__(self, editor: Editor, prefix: str) -> None:
        self.editor = editor
        self.scope = 0
        self._prefix = prefix
        self._constants: dict[tuple[object, ...], str] = {}

    def within(self, scope: int) -> Self:
        """A builder for another scope, which shares this one's constants."""
        other = copy.copy(self)
        other.scope = scope
        return other

    def __call__(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        return self.editor.add(op, inputs, output or self.name(), scope=self.scope, **attributes)

    def repeat(self, node: Node, inputs: Sequence[str]) -> list[str]:
        """Add the node's operator once more, on other inputs, and return all its outputs."""
        first = self(node.op, *inputs, **node.attributes)
        return [first, *(self.editor.add_sibling(first, self.name()) for _ in node.outputs[1:])]

    def name(self) -> str:
        return self.editor.name(self._prefix)

    def constant(self, numbers: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        values = np.array(numbers, dtype)
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._constants:
            self._constants[key] = self.editor.add_constant(self._prefix, values)
        return self._constants[key]

    def integers(self, numbers: ArrayLike) -> str:
        return self.constant(numbers, np.int64)

    def flatten(self, value: str) -> str:
        return self("Reshape", value, self.integers([-1]))

    def sum_last_axis(self, value: str) -> str:
        """Sum along the last axis, which stays with a length of one."""
        if self.editor.graph.opset < _REDUCE_SUM_TAKES_AXES:
            return self("ReduceSum", value, axes=[-1])
        return self("ReduceSum", value, self.integers([-1]))

    def product(self, sizes: str) -> str:
        """The product of a vector of sizes, as a vector of one element. That of a scalar's empty shape is 1."""
        return self("ReduceProd", self("Concat", sizes, self.integers([1]), axis=0))


class BranchBuilder(NodeBuilder):
    """Collects the nodes of a new branch of an If. The last one gives its result."""

    def __init__(self, editor: Editor, prefix: str) -> None:
        super().__init__(editor, prefix)
        self._nodes: list[NodeProto] = []

    def __call__(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or self.name()
        self._nodes.append(helper.make_node(op, inputs, [output], output, **attributes))
        return output

    def finish(self) -> GraphProto:
        result = self._nodes[-1].output[0]
        return helper.make_graph(self._nodes, result, [], [helper.make_tensor_value_info(result, FLOAT, None)])
