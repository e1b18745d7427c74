"""A twin whose roundings are switched by its inputs, so that trying a plan costs one run, not a session."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from autocast.base.precision import FLOAT, Format
from autocast.ir.editor import Editor
from autocast.ir.graph import OUTPUT, Graph
from autocast.ir.weights import Array, Clamp, Retype, is_on_disk


class Edge(NamedTuple):
    """One node's reading of one tensor. It sees rounded values if the tensor's writer is low, or it is."""

    value: str
    consumer: str


class GatedTwin:
    """An FP32 graph in which each of ``edges`` may round. ``masks`` are clamped when they are rounded."""

    def __init__(self, graph: Graph, edges: Collection[Edge], masks: Container[str], low: Format) -> None:
        self._edit, self._masks, self._low = Editor(graph), masks, low
        self._gated: list[Edge] = []
        # One vector for all gates: ONNX Runtime checks a feed in time that is quadratic in its inputs.
        self._gates = self._edit.add_input("gates", TensorProto.BOOL)
        fed: dict[Edge, tuple[str, TensorProto, TensorProto]] = {}
        for value in dict.fromkeys(edge.value for edge in edges):
            consumers = [consumer for consumer in graph.consumers(value) if Edge(value, consumer.name) in edges]
            source = self._edit.detach(value, "exact") if any(r.op == OUTPUT for r in consumers) else value
            for consumer in graph.consumers(value):
                if (edge := Edge(value, consumer.name)) not in edges:
                    name = source
                elif value in graph.constants and is_on_disk(graph.constants[value]):
                    name, _, _ = fed[edge] = self._as_input(value)
                else:
                    name = self._gate(
                        edge, source, value if consumer.op == OUTPUT else self._edit.name(f"{value}_gated")
                    )
                for position in (
                    i for i, read in enumerate(consumer.inputs) if read == value and consumer.op != OUTPUT
                ):
                    self._edit.rewire(consumer, position, name)
        self.graph = self._edit.to_graph()
        mapped = graph.weights.mapped([tensor for _, *pair in fed.values() for tensor in pair])
        self._weights = {edge: (fed[edge][0], mapped[2 * i], mapped[2 * i + 1]) for i, edge in enumerate(fed)}

    def switches(self, rounded: Container[Edge]) -> dict[str, Array]:
        """The extra inputs that turn on the rounding of just these edges."""
        gates = {self._gates: np.array([edge in rounded for edge in self._gated], bool)}
        return gates | {name: low if edge in rounded else exact for edge, (name, exact, low) in self._weights.items()}

    def _as_input(self, value: str) -> tuple[str, TensorProto, TensorProto]:
        """Choosing inside the graph would copy the weight on each run, so the caller feeds either form."""
        graph = self._edit.graph
        exact, rounded = graph.constants[value], TensorProto()
        rounded.CopyFrom(exact)
        clamp = [Clamp(self._low.mask_limit)] if value in self._masks else []
        graph.weights.change(rounded, *clamp, Retype(self._low.onnx_type), Retype(FLOAT))
        return self._edit.add_input(f"{value}_fed", FLOAT, list(exact.dims)), exact, rounded

    def _gate(self, edge: Edge, source: str, target: str) -> str:
        editor, held = self._edit, source
        if edge.value in self._masks:
            for op, sign in (("Max", -1), ("Min", 1)):
                limit = editor.add_constant("limit", np.float32(sign * self._low.mask_limit))
                held = editor.add(op, [held, limit], editor.name(f"{target}_clamped"))
        narrow, rounded, same = (editor.name(f"{target}_{step}") for step in ("narrow", "rounded", "same"))
        on = _branch(_node("Cast", held, narrow, to=self._low.onnx_type), _node("Cast", narrow, rounded, to=FLOAT))
        place = editor.add_constant(f"{target}_place", np.int64(len(self._gated)))
        gate = editor.add("Gather", [self._gates, place], editor.name(f"{target}_gate"))
        self._gated.append(edge)
        off = _branch(_node("Identity", source, same))
        editor.add("If", [gate], target, after=held, then_branch=on, else_branch=off)
        editor.set_type(target, FLOAT, like=source)
        return target


def _node(op: str, source: str, target: str, **attributes: int) -> NodeProto:
    node = helper.make_node(op, [source], [target], target)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    return node


def _branch(*nodes: NodeProto) -> GraphProto:
    result = nodes[-1].output[0]
    return helper.make_graph(nodes, result, [], [helper.make_tensor_value_info(result, FLOAT, None)])
