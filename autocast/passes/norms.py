"""Fuses each decomposed LayerNorm, RMSNorm and GELU into one node for planning, and decomposes it again if need be.

Exporters write these functions as about ten primitive nodes. A Cast or a rescaling between those would stop a runtime
from fusing them into one kernel, and the squares inside a norm overflow in FP16. So ``norms_and_gelus`` makes one node
of each before planning.

That node is ONNX's own operator where the model's opset and the target have it. Otherwise it is a *composite operator*:
the same name in the private domain ``COMPOSITE``. After conversion, ``decompose`` rewrites each composite in the one
form that ONNX Runtime 1.32 fuses again. A decomposed norm computes in FP32 between Casts of its own. The fusion absorbs
those Casts, and without the fusion the result is still right. ONNX's operators normalize only the last axes, so a norm
over other axes is always a composite, which lists them in its attribute ``axes``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from autocast.arrays import FLOAT
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import COMPOSITE
from autocast.graph.patterns import Gelu, Norm, decomposed_gelus, decomposed_norms
from autocast.graph.weights import numpy_type
from autocast.passes.fold import Rewrite

# Fusing

_FIRST_OPSET = 9  # which the decomposed formulas need


def norms_and_gelus(has_kernel: Callable[[str, int], bool], graph: Graph) -> Iterator[Rewrite]:
    """Yield a rewrite for each decomposed norm and GELU. ``has_kernel`` takes an operator and an opset."""
    if graph.opset < _FIRST_OPSET:
        return

    def domain_of(op: str) -> str:
        return "" if onnx.defs.has(op, graph.opset) and has_kernel(op, graph.opset) else COMPOSITE

    for norm in decomposed_norms(graph):
        if _is_self_contained(graph, norm.nodes):
            op = "LayerNormalization" if norm.is_centred else "RMSNormalization"
            yield Rewrite(norm.nodes[-1].name, norm.nodes, partial(_write_norm, norm, op, domain_of(op)))
    for gelu in decomposed_gelus(graph):
        if _is_self_contained(graph, gelu.nodes):
            yield Rewrite(gelu.nodes[-1].name, gelu.nodes, partial(_write_gelu, gelu, domain_of("Gelu")))


def _write_gelu(gelu: Gelu, domain: str, editor: Editor) -> None:
    editor.replace(gelu.nodes[-1], "Gelu", [gelu.argument], domain, approximate=gelu.approximate)


def _is_self_contained(graph: Graph, nodes: Sequence[Node]) -> bool:
    """Whether the nodes are FP32, and only the last one's result is read elsewhere."""
    consumers = {consumer for node in nodes[:-1] for consumer in graph.real_consumers(node.outputs[0])}
    is_fp32 = all(graph.fp32_among(node.outputs) and node.scope == nodes[0].scope for node in nodes)
    return is_fp32 and consumers.issubset(nodes) and not any(map(graph.is_foldable, nodes[-1].outputs))


def _write_norm(norm: Norm, op: str, domain: str, editor: Editor) -> None:
    graph, last = editor.graph, norm.nodes[-1]
    x = graph.skip_copies(norm.inputs[0])
    axis = norm.axes[0]
    if not norm.is_over_last_axes:
        editor.replace(last, op, [x, *norm.parameters], COMPOSITE, axis=axis, axes=norm.axes, epsilon=norm.epsilon)
        return
    parameters = [_without_leading_axes(editor, value, axis) for value in norm.parameters]
    # ONNX Runtime fuses a norm only if it has all its parameters.
    shape = graph.shape(norm.parameters[0] if parameters else x) or ()
    sizes = [size for size in shape[axis:] if isinstance(size, int)]
    if len(sizes) == -axis:
        neutral = (1, 0) if norm.is_centred else (1,)
        for number in neutral[len(parameters) :]:
            parameters.append(editor.add_constant(f"{last.name}_{number}", np.full(sizes, number, np.float32)))
    editor.replace(last, op, [x, *parameters], domain if parameters else COMPOSITE, axis=axis, epsilon=norm.epsilon)


def _without_leading_axes(editor: Editor, value: str, axis: int) -> str:
    """Return a gain or bias with only the normalized axes, such as [C] for [1, 1, C]."""
    shape = editor.graph.static_shape(value) or ()
    if len(shape) == -axis:
        return value
    sizes = editor.add_constant(f"{value}_shape", np.array(shape[axis:], np.int64))
    reshaped = editor.add("Reshape", [value, sizes], editor.name(f"{value}_flat"))
    editor.set_type(reshaped, FLOAT)
    return reshaped


# Decomposing

_FIRST_OPSET_WITH_MEAN_AXES_INPUT = 18


def decompose(graph: Graph) -> Graph:
    """Return the graph with each composite decomposed. The last node of each formula keeps the composite's name."""
    composites = [node for node in graph.nodes if node.is_composite]
    if not composites:
        return graph
    editor = Editor(graph)
    for node in composites:
        formula = _Formula(editor, node)
        op, *inputs = formula.gelu() if node.op == "Gelu" else formula.norm()
        editor.replace(node, op, inputs)
    return editor.to_graph()


class _Formula:
    """Decomposes one composite operator.

    ``norm`` and ``gelu`` add all nodes but the last, and return the last node's operator and inputs.
    """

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
        cubic = add("Add", x, add("Mul", add("Pow", x, number(3)), number(0.044715)))
        gate = add("Add", add("Tanh", add("Mul", cubic, number(math.sqrt(2 / math.pi)))), number(1))
        return ["Mul", add("Mul", x, number(0.5)), gate]

    def _mean(self, value: str) -> str:
        axes = list(self._node.attribute("axes") or range(self._node.attribute("axis"), 0))
        if self._editor.graph.opset < _FIRST_OPSET_WITH_MEAN_AXES_INPUT:
            return self._add(FLOAT, "ReduceMean", value, axes=axes)
        return self._add(FLOAT, "ReduceMean", value, self._builder.integers(axes))

    def _cast(self, value: str, source: int, target: int) -> str:
        return value if source == target else self._add(target, "Cast", value, to=target)

    def _add(self, element_type: int, op: str, *inputs: str, **attributes: Any) -> str:
        value = self._builder(op, *inputs, **attributes)
        self._editor.set_type(value, element_type)
        return value
