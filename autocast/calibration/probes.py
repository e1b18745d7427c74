"""Reduces every FP32 tensor to a few numbers inside the graph, so that only those leave the device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.base.precision import FLOAT
from autocast.ir.editor import Editor
from autocast.ir.node import Node
from autocast.ir.operators import REARRANGING

SHAPE_END = -1

_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceL1")
_AXES_AS_AN_INPUT = 18  # the opset
_MOST_ELEMENTS_TO_STACK, _MOST_IN_A_STACK = 4096, 128
_FEWEST_NODES_TO_STACK = 1000


class _Quantity(NamedTuple):
    over_iterations: str  # the operator that combines a loop's readings
    blank: float  # the reading of a tensor that was not computed


# The least value, the largest, the sum of magnitudes and the number of elements.
# The sum also reveals NaN, which the first two lose.
_QUANTITIES = (
    _Quantity("Min", np.inf),
    _Quantity("Max", -np.inf),
    _Quantity("Add", 0.0),
    _Quantity("Add", 0.0),
)


@dataclass
class Readings:
    tensors: list[str] = field(default_factory=list)
    vectors: list[str] = field(default_factory=list)  # one graph value for each quantity, with an entry for each tensor


@dataclass(frozen=True)
class Probes:
    readings: Readings
    shaped: list[str]  # the tensors whose shapes are not static
    shapes: str | None  # the graph value that lists those shapes, each followed by SHAPE_END


def needs_probe(node: Node) -> bool:
    """Whether the range of the node's output says more than follows from its inputs' ranges."""
    return node.effect not in REARRANGING and node.op not in ("Relu", "MaxPool", "Softmax", "ConstantOfShape")


def add_probes(editor: Editor) -> Probes:
    """Add the probes, and their results as outputs of the model."""
    graph = editor.graph
    prober = _Prober(editor)
    readings = prober.probe_scope(0)
    for vector in readings.vectors:
        editor.add_output(vector, FLOAT)

    in_main_graph = [value for value in graph.floats(graph.producers) if graph.scope_of[value] == 0]
    shaped = [value for value in in_main_graph if graph.static_shape(value) is None]
    if not shaped:
        return Probes(readings, [], None)
    shapes = prober.list_shapes(shaped)
    editor.add_output(shapes, TensorProto.INT64)
    return Probes(readings, shaped, shapes)


class _Prober:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._graph = editor.graph
        self._flat_shape = editor.add_constant("probe_flat", np.array([-1], np.int64))
        # Stacking relies on declared shapes, which may be wrong, so it is kept for the graphs that gain from it.
        self._may_stack = len(self._graph.nodes) >= _FEWEST_NODES_TO_STACK and self._graph.opset >= 11
        self._count_constants: dict[int, str] = {}
        self._tensors_in: dict[int, list[str]] = defaultdict(list)
        self._control_flow_in: dict[int, list[Node]] = defaultdict(list)
        for node in self._graph.nodes:
            if node.bodies:
                self._control_flow_in[node.scope].append(node)
            if needs_probe(node):
                for value in self._graph.floats(node.outputs):
                    self._tensors_in[self._graph.scope_of[value]].append(value)

    def probe_scope(self, scope: int) -> Readings:
        """The readings of a scope's tensors, and of those in the subgraphs under it."""
        parts = list(self._probe_tensors(scope))
        for owner in self._control_flow_in[scope]:
            if owner.op == "If":
                parts += self._out_of_branches(owner)
            elif self._graph.is_loop(owner):
                parts += self._out_of_loop(owner)
        if len(parts) <= 1:
            return parts[0] if parts else Readings()
        tensors = [tensor for part in parts for tensor in part.tensors]
        by_quantity = zip(*(part.vectors for part in parts), strict=True)
        return Readings(tensors, [self._concat(scope, vectors) for vectors in by_quantity])

    def list_shapes(self, values: Sequence[str]) -> str:
        end = self._editor.add_constant("probe_end", np.array([SHAPE_END], np.int64))
        pieces = []
        for value in values:
            pieces += [self._add("Shape", 0, value), end]
        return self._concat(0, pieces)

    def _add(self, op: str, scope: int, *inputs: str, **attributes: Any) -> str:
        return self._editor.add(op, inputs, self._editor.name("probe"), scope=scope, **attributes)

    def _concat(self, scope: int, vectors: Sequence[str]) -> str:
        return self._add("Concat", scope, *vectors, axis=0)

    def _probe_tensors(self, scope: int) -> Iterator[Readings]:
        """A node costs more than a small tensor's arithmetic, so those of one shape share their probes."""
        alone: list[str] = []
        by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for value in self._tensors_in[scope]:
            shape = self._graph.static_shape(value)
            if shape and 0 < math.prod(shape) <= _MOST_ELEMENTS_TO_STACK and self._may_stack:
                by_shape[shape].append(value)
            else:
                alone.append(value)
        for shape, values in by_shape.items():
            for start in range(0, len(values), _MOST_IN_A_STACK):
                yield self._probe_stack(scope, values[start : start + _MOST_IN_A_STACK], math.prod(shape))
        if alone:
            yield self._probe_each(scope, alone)

    def _probe_stack(self, scope: int, tensors: list[str], elements: int) -> Readings:
        editor = self._editor
        shape = editor.add_constant("probe_rows", np.array([len(tensors), elements], np.int64))
        rows = self._add("Reshape", scope, self._concat(scope, tensors), shape)
        vectors = []
        for reduction in _REDUCTIONS:
            if self._graph.opset < _AXES_AS_AN_INPUT:
                vectors.append(self._add(reduction, scope, rows, axes=[-1], keepdims=0))
            else:
                vectors.append(self._add(reduction, scope, rows, self._flat_shape, keepdims=0))
        counts = editor.add_constant("probe_counts", np.full(len(tensors), elements, np.float32))
        return Readings(tensors, [*vectors, self._add("Identity", scope, counts)])

    def _probe_each(self, scope: int, tensors: list[str]) -> Readings:
        flats = [self._add("Reshape", scope, value, self._flat_shape) for value in tensors]
        vectors = []
        for reduction in _REDUCTIONS:
            vectors.append(self._concat(scope, [self._add(reduction, scope, flat) for flat in flats]))
        counts = [self._count(scope, value, flat) for value, flat in zip(tensors, flats, strict=True)]
        vectors.append(self._add("Cast", scope, self._concat(scope, counts), to=FLOAT))
        return Readings(tensors, vectors)

    def _count(self, scope: int, value: str, flat: str) -> str:
        shape = self._graph.static_shape(value)
        if shape is None:
            return self._add("Shape", scope, flat)
        count = math.prod(shape)
        if count not in self._count_constants:
            self._count_constants[count] = self._editor.add_constant("probe_count", np.array([count], np.int64))
        return self._count_constants[count]

    def _out_of_branches(self, owner: Node) -> Iterator[Readings]:
        """Each branch gives its own readings, and blank ones in place of the other's."""
        for branch in owner.bodies:
            inner = self.probe_scope(branch)
            length = len(inner.tensors)
            if not length:
                continue
            for other in owner.bodies:
                vectors = inner.vectors if other == branch else self._blank(other, length)
                for vector in vectors:
                    self._editor.add_output(vector, FLOAT, [length])
            yield Readings(inner.tensors, [self._editor.add_result(owner, "probe") for _ in _QUANTITIES])

    def _blank(self, scope: int, length: int) -> list[str]:
        vectors = []
        for quantity in _QUANTITIES:
            constant = self._editor.add_constant("probe", np.full(length, quantity.blank, np.float32))
            vectors.append(self._add("Identity", scope, constant))
        return vectors

    def _out_of_loop(self, owner: Node) -> Iterator[Readings]:
        """The readings so far are a state of the loop. That takes no memory for each trip, and allows zero trips."""
        (body,) = owner.bodies
        inner = self.probe_scope(body)
        length = len(inner.tensors)
        if not length:
            return
        vectors = []
        for vector, quantity in zip(inner.vectors, _QUANTITIES, strict=True):
            blank = self._editor.add_constant("probe", np.full(length, quantity.blank, np.float32))
            so_far = self._editor.add_state_input(owner, blank, FLOAT, [length])
            combined = self._add(quantity.over_iterations, body, so_far, vector)
            vectors.append(self._editor.add_state_output(owner, combined, FLOAT, [length]))
        yield Readings(inner.tensors, vectors)
