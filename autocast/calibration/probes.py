"""Reduces every FP32 tensor to a few numbers inside the graph, so that only those leave the device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from autocast.arrays import FLOAT
from autocast.calibration.statistics import Statistics
from autocast.errors import listing
from autocast.graph.dataflow import origins, unlabelled, upstream
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import HEAVY, PASSING, REARRANGING

# Reduces every FP32 tensor to a few numbers inside the graph, so that only those leave the device.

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


def add_probes(editor: Editor, trusts_shapes: bool) -> Probes:
    """Add the probes, and their results as outputs of the model."""
    graph = editor.graph
    prober = _Prober(editor, trusts_shapes)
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
    def __init__(self, editor: Editor, trusts_shapes: bool) -> None:
        self._editor = editor
        self._graph = editor.graph
        self._builder = NodeBuilder(editor, "probe")
        # Stacking relies on declared shapes, which may be wrong, so it is kept for the graphs that gain from it.
        self._may_stack = trusts_shapes and len(self._graph.nodes) >= _FEWEST_NODES_TO_STACK and self._graph.opset >= 11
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
        add = self._builder.within(scope)
        by_quantity = zip(*(part.vectors for part in parts), strict=True)
        return Readings(tensors, [add("Concat", *vectors, axis=0) for vectors in by_quantity])

    def list_shapes(self, values: Sequence[str]) -> str:
        add = self._builder
        pieces = []
        for value in values:
            pieces += [add("Shape", value), add.integers([SHAPE_END])]
        return add("Concat", *pieces, axis=0)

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
        add = self._builder.within(scope)
        rows = add("Reshape", add("Concat", *tensors, axis=0), add.integers([len(tensors), elements]))
        vectors = []
        for reduction in _REDUCTIONS:
            if self._graph.opset < _AXES_AS_AN_INPUT:
                vectors.append(add(reduction, rows, axes=[-1], keepdims=0))
            else:
                vectors.append(add(reduction, rows, add.integers([-1]), keepdims=0))
        return Readings(tensors, [*vectors, add("Identity", add.constant(np.full(len(tensors), elements)))])

    def _probe_each(self, scope: int, tensors: list[str]) -> Readings:
        add = self._builder.within(scope)
        flats = [add.flatten(value) for value in tensors]
        vectors = []
        for reduction in _REDUCTIONS:
            vectors.append(add("Concat", *(add(reduction, flat) for flat in flats), axis=0))
        counts = []
        for value, flat in zip(tensors, flats, strict=True):
            shape = self._graph.static_shape(value)
            counts.append(add("Shape", flat) if shape is None else add.integers([math.prod(shape)]))
        vectors.append(add("Cast", add("Concat", *counts, axis=0), to=FLOAT))
        return Readings(tensors, vectors)

    def _blank(self, scope: int, length: int) -> list[str]:
        add = self._builder.within(scope)
        return [add("Identity", add.constant(np.full(length, quantity.blank))) for quantity in _QUANTITIES]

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

    def _out_of_loop(self, owner: Node) -> Iterator[Readings]:
        """The readings so far are a state of the loop. That takes no memory for each trip, and allows zero trips."""
        (body,) = owner.bodies
        inner = self.probe_scope(body)
        length = len(inner.tensors)
        if not length:
            return
        vectors = []
        for vector, quantity in zip(inner.vectors, _QUANTITIES, strict=True):
            blank = self._builder.constant(np.full(length, quantity.blank))
            so_far = self._editor.add_state_input(owner, blank, FLOAT, [length])
            combined = self._builder.within(body)(quantity.over_iterations, so_far, vector)
            vectors.append(self._editor.add_state_output(owner, combined, FLOAT, [length]))
        yield Readings(inner.tensors, vectors)


# What the calibration data never exercised.

_NEAR_AN_END = 0.5  # the usual threshold


def unexercised(graph: Graph, statistics: Statistics) -> list[str]:
    """Phrases such as "'use_cache_branch' was never true"."""
    of_the_inputs = [*_fixed_flags(statistics), *_subgraphs_never_run(graph, statistics), *_empty_inputs(statistics)]
    return [*of_the_inputs, *_one_sided_scores(graph, statistics)]


def _one_sided_scores(graph: Graph, statistics: Statistics) -> Iterator[str]:
    """A detector that never fired was verified only on saying no."""
    for name in graph.floats(graph.outputs):
        sources = origins(graph, name, lambda node: node.effect in PASSING)
        scores = [value for value in sources if value in graph.producers and graph.producers[value].op == "Sigmoid"]
        seen = [statistics.ranges[value] for value in scores if value in statistics.ranges]
        if seen and (highest := max(each.max for each in seen)) < _NEAR_AN_END:
            yield f"the score '{name}' never rose above {highest:.2g}"
        elif seen and (lowest := min(each.min for each in seen)) > 1 - _NEAR_AN_END:
            yield f"the score '{name}' never fell below {lowest:.2g}"


def _fixed_flags(statistics: Statistics) -> Iterator[str]:
    for name, values in statistics.inputs.flags.items():
        if len(values) == 1:
            yield f"'{name}' was never {'false' if True in values else 'true'}"


def _empty_inputs(statistics: Statistics) -> Iterator[str]:
    empty = [name for name, shapes in statistics.inputs.shapes.items() if not any(map(math.prod, shapes))]
    if empty:
        yield f"{listing(empty, 2)} {'was' if len(empty) == 1 else 'were'} always empty"


def _subgraphs_never_run(graph: Graph, statistics: Statistics) -> Iterator[str]:
    probed: set[int] = set()
    ran = {0}
    for node in graph.nodes:
        for value in graph.floats(node.outputs):
            if needs_probe(node) and not node.is_boundary:
                probed.add(node.scope)
            if value in statistics.ranges:
                ran.add(graph.scope_of[value])
    for scope in sorted(ran):
        ran.update(owner.scope for owner in graph.owners_of(scope))

    for node in graph.nodes:
        if node.scope not in ran or not (node.op == "If" or graph.is_loop(node)):
            continue
        for scope in node.bodies:
            if scope in probed and scope not in ran:
                yield _describe(graph, node, scope)


def _describe(graph: Graph, owner: Node, scope: int) -> str:
    if owner.op != "If":
        return f"the body of the {owner.op} '{owner.name}' never ran"
    assert owner.proto is not None
    branches = [attribute.name for attribute in owner.proto.attribute if attribute.HasField("g")]
    branch = branches[owner.bodies.index(scope)].removesuffix("_branch")
    causes = upstream(graph, unlabelled(owner.inputs[:1]), lambda node: node.effect not in HEAVY).values
    deciding = [name for name in graph.inputs if name in causes]
    reason = f", which depends on {listing(deciding, 2)}," if deciding else ""
    return f"the If '{owner.name}'{reason} never took its {branch} branch"
