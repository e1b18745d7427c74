"""A model whose roundings are switched by its inputs, so that trying a plan costs one run and not a new session."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.base.precision import FLOAT, Format
from autocast.emulation.rounding import add_rounding, rounding_steps
from autocast.ir.builder import BranchBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import OUTPUT
from autocast.ir.weights import Array, Clamp, is_on_disk


class Edge(NamedTuple):
    """One node's reading of one tensor. It sees rounded values if either the producer or the consumer is 16-bit."""

    value: str
    consumer: str


class _FedWeight(NamedTuple):
    """A large weight as an input. Choosing its form inside the graph would copy it on each run."""

    input: str
    exact: TensorProto
    rounded: TensorProto


class SwitchedModel:
    """An FP32 graph in which each of ``edges`` may round. ``masks`` are clamped when they are rounded."""

    def __init__(self, graph: Graph, edges: Collection[Edge], masks: Container[str], precision: Format) -> None:
        self._editor = Editor(graph)
        self._edges = edges
        self._masks = masks
        self._precision = precision
        # One vector for all switches: ONNX Runtime checks a feed in time that is quadratic in its inputs.
        self._switches = self._editor.add_input("switches", TensorProto.BOOL)
        self._switched: list[Edge] = []
        self._fed: dict[Edge, _FedWeight] = {}

        for value in dict.fromkeys(edge.value for edge in edges):
            self._switch_uses(value)
        self.graph = self._editor.to_graph()

        exact = graph.weights.mapped([weight.exact for weight in self._fed.values()])
        rounded = graph.weights.mapped([weight.rounded for weight in self._fed.values()])
        self._exact_arrays = dict(zip(self._fed, exact, strict=True))
        self._rounded_arrays = dict(zip(self._fed, rounded, strict=True))

    def inputs_for(self, rounded: Container[Edge]) -> dict[str, Array]:
        """The extra inputs that turn on the rounding of just these edges."""
        inputs = {self._switches: np.array([edge in rounded for edge in self._switched], bool)}
        for edge, weight in self._fed.items():
            arrays = self._rounded_arrays if edge in rounded else self._exact_arrays
            inputs[weight.input] = arrays[edge]
        return inputs

    def _switch_uses(self, value: str) -> None:
        graph = self._editor.graph
        consumers = graph.consumers(value)
        source = value
        if any(consumer.op == OUTPUT and Edge(value, consumer.name) in self._edges for consumer in consumers):
            source = self._editor.detach(value, "exact")  # the switched output takes over the name
        for consumer in consumers:
            edge = Edge(value, consumer.name)
            if edge not in self._edges:
                self._rewire(consumer, value, source)
            elif consumer.op == OUTPUT:
                self._add_switch(edge, source, value)
            elif value in graph.constants and is_on_disk(graph.constants[value]):
                self._rewire(consumer, value, self._feed_weight(edge))
            else:
                target = self._editor.name(f"{value}_switched")
                self._add_switch(edge, source, target)
                self._rewire(consumer, value, target)

    def _rewire(self, consumer: Node, old: str, new: str) -> None:
        for position, value in enumerate(consumer.inputs):
            if value == old and consumer.op != OUTPUT:
                self._editor.rewire(consumer, position, new)

    def _feed_weight(self, edge: Edge) -> str:
        graph = self._editor.graph
        exact = graph.constants[edge.value]
        rounded = TensorProto()
        rounded.CopyFrom(exact)
        if edge.value in self._masks:
            graph.weights.change(rounded, Clamp(self._precision.mask_limit))
        graph.weights.change(rounded, *rounding_steps(self._precision.onnx_type))
        name = self._editor.add_input(f"{edge.value}_fed", FLOAT, list(exact.dims))
        self._fed[edge] = _FedWeight(name, exact, rounded)
        return name

    def _add_switch(self, edge: Edge, source: str, target: str) -> None:
        """Write ``source`` as ``target``, through an If that rounds it when the edge's switch is on."""
        editor = self._editor
        on = BranchBuilder(editor, f"{target}_on")
        clamped = source
        if edge.value in self._masks:
            limit = self._precision.mask_limit
            clamped = on("Min", on("Max", source, on.constant(-limit)), on.constant(limit))
        add_rounding(on, clamped, self._precision.onnx_type)
        off = BranchBuilder(editor, f"{target}_off")
        off("Identity", source)

        place = editor.add_constant(f"{target}_place", np.int64(len(self._switched)))
        self._switched.append(edge)
        is_on = editor.add("Gather", [self._switches, place], editor.name(f"{target}_is_on"))
        editor.add("If", [is_on], target, after=[source], then_branch=on.finish(), else_branch=off.finish())
        editor.set_type(target, FLOAT, like=source)
