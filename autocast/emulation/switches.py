"""Puts a switch on each rounding of an emulated model, so that a trial costs one run and not a new session.

The switches are one extra input, a vector of booleans. Each controls an If node that rounds a tensor or passes it on.
A large weight is an input of its own instead, because choosing its form inside the graph would copy it on each run.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.base.precision import FLOAT, Format
from autocast.emulation.rounding import add_rounding, rounding_steps
from autocast.emulation.tf32 import tf32_operands
from autocast.ir.builder import BranchBuilder
from autocast.ir.editor import Editor
from autocast.ir.node import Node
from autocast.ir.operators import OUTPUT
from autocast.ir.weights import Array, Clamp, RoundToTF32, Step, is_on_disk


class Edge(NamedTuple):
    """One node's reading of one tensor. It sees rounded values if either the producer or the consumer is 16-bit."""

    value: str
    consumer: str


Rounding = Edge | str  # a node's name stands for the rounding inside its kernel


class _FedWeight(NamedTuple):
    edge: Edge
    off: TensorProto
    on: TensorProto


class Switches:
    """Adds switches for these ``roundings`` to an editor's model. ``masks`` are clamped when they are rounded."""

    def __init__(
        self, editor: Editor, roundings: Collection[Rounding], masks: Container[str], precision: Format, tf32: bool
    ) -> None:
        self.precision = precision
        self.roundings = set(roundings)
        self.fed_weights: dict[str, _FedWeight] = {}  # by the name of the input
        self._editor = editor
        self._masks = masks
        self._tf32 = tf32
        # There is one vector for all switches, because ONNX Runtime checks a feed in time quadratic in its inputs.
        self._vector = editor.add_input("switches", TensorProto.BOOL)
        self._in_vector: list[Rounding] = []

    def inputs_for(self, on: Container[Rounding]) -> dict[str, Array]:
        """Return the extra inputs that turn on just these roundings."""
        inputs = {self._vector: np.array([rounding in on for rounding in self._in_vector], bool)}
        for (name, weight), (off_values, on_values) in zip(self.fed_weights.items(), self._arrays, strict=True):
            inputs[name] = on_values if weight.edge in on else off_values
        return inputs

    def switch_kernel(self, node: Node, narrow: str, exact: str) -> None:
        """Let the node's output be its ``narrow`` result when its switch is on, and else its ``exact`` result."""
        on = BranchBuilder(self._editor, f"{node.outputs[0]}_on")
        on("Identity", narrow)
        self._add_if(node.name, on, exact, node.outputs[0], after=narrow)

    def switch_uses(self, value: str) -> None:
        """Put a switch before each consumer of the value that has an edge among the roundings."""
        editor = self._editor
        graph = editor.graph
        consumers = graph.consumers(value)
        source = value
        if any(consumer.op == OUTPUT and Edge(value, consumer.name) in self.roundings for consumer in consumers):
            source = editor.detach(value, "exact")  # the switched output takes over the name
        for consumer in consumers:
            edge = Edge(value, consumer.name)
            if edge not in self.roundings:
                self._rewire(consumer, value, source)
            elif consumer.op == OUTPUT:
                self._add_rounding(edge, source, value)
            elif value in graph.constants and is_on_disk(graph.constants[value]):
                self._rewire(consumer, value, self._feed_weight(edge, consumer))
            else:
                target = editor.name(f"{value}_switched")
                self._add_rounding(edge, source, target)
                self._rewire(consumer, value, target)

    @cached_property
    def _arrays(self) -> list[tuple[Array, Array]]:
        weights = self._editor.graph.weights
        arrays = weights.mapped([tensor for fed in self.fed_weights.values() for tensor in (fed.off, fed.on)])
        return list(zip(arrays[::2], arrays[1::2], strict=True))

    def _rewire(self, consumer: Node, old: str, new: str) -> None:
        for position, value in enumerate(consumer.inputs):
            if value == old and new != old and consumer.op != OUTPUT:
                self._editor.rewire(consumer, position, new)

    def _feed_weight(self, edge: Edge, consumer: Node) -> str:
        graph = self._editor.graph
        exact = graph.constants[edge.value]
        is_a_tf32_operand = self._tf32 and edge.value in consumer.inputs_at(tuple(tf32_operands(graph, consumer)))
        off_steps: list[Step] = [RoundToTF32()] if is_a_tf32_operand else []
        on_steps: list[Step] = [Clamp(self.precision.mask_limit)] if edge.value in self._masks else []
        on_steps += rounding_steps(self.precision.onnx_type)
        off, on = TensorProto(), TensorProto()
        for tensor, steps in ((off, off_steps), (on, on_steps)):
            tensor.CopyFrom(exact)
            graph.weights.change(tensor, *steps)
        name = self._editor.add_input(f"{edge.value}_fed", FLOAT, list(exact.dims))
        self.fed_weights[name] = _FedWeight(edge, off, on)
        return name

    def _add_rounding(self, edge: Edge, source: str, target: str) -> None:
        on = BranchBuilder(self._editor, f"{target}_on")
        clamped = source
        if edge.value in self._masks:
            limit = self.precision.mask_limit
            clamped = on("Min", on("Max", source, on.constant(-limit)), on.constant(limit))
        add_rounding(on, clamped, self.precision.onnx_type)
        self._add_if(edge, on, source, target, after=source)

    def _add_if(self, rounding: Rounding, on: BranchBuilder, source: str, target: str, after: str) -> None:
        """Write ``target`` by the branch ``on`` when the rounding's switch is on, and else as a copy of ``source``."""
        editor = self._editor
        off = BranchBuilder(editor, f"{target}_off")
        off("Identity", source)
        place = editor.add_constant(f"{target}_place", np.int64(len(self._in_vector)))
        self._in_vector.append(rounding)
        is_on = editor.add("Gather", [self._vector, place], editor.name(f"{target}_is_on"))
        editor.add("If", [is_on], target, after=[after], then_branch=on.finish(), else_branch=off.finish())
        editor.set_type(target, FLOAT, like=source)
