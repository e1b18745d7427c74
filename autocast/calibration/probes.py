"""Adds nodes to a model that measure the range of every FP32 tensor while it runs.

Making each tensor an output would hold all activations in memory at once, and copy them off the GPU. So a *probe*
follows each producer instead: ReduceMin, ReduceMax and ReduceL1, and the number of elements. The readings are joined
into four vectors with an entry for each tensor, and only those leave the device.

ReduceL1 gives the mean magnitude, which shows an underflow. It also shows NaN, which ONNX Runtime's ReduceMin and
ReduceMax may lose (reported for 1.10 in https://github.com/microsoft/onnxruntime/issues/10514).

Probes inside an If, a Loop or a Scan reach the outputs through ``carry_out``. A tensor without readings shows that its
subgraph never ran, which ``unexercised`` reports along with other gaps in the data.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from autocast.arrays import FLOAT
from autocast.calibration.statistics import Statistics
from autocast.errors import listing
from autocast.graph.dataflow import origins, unlabelled, upstream
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import HEAVY, PASSING, REARRANGING
from autocast.graph.weights import Array

SHAPE_END = -1  # ends each shape in the vector that lists them all

_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceL1")
_AXES_AS_AN_INPUT = 18  # the opset
# Small tensors of one shape are stacked and share their probes, but only in graphs with very many nodes.
_MAX_ELEMENTS_TO_STACK, _MAX_TENSORS_IN_A_STACK = 4096, 128
_MIN_NODES_TO_STACK = 1000


# The four quantities: minimum, maximum, sum of magnitudes and number of elements. Each has the operator that merges
# the readings of two iterations, and that operator's neutral element, which is read where a subgraph did not run.
_MERGES = (("Min", np.inf), ("Max", -np.inf), ("Add", 0.0), ("Add", 0.0))


class _Readings(NamedTuple):
    tensors: list[str]
    vectors: list[str]  # one graph value for each quantity, with an entry for each tensor


class Probes(NamedTuple):
    """The outputs that ``add_probes`` added, and the tensors that they describe."""

    tensors: list[str]
    vectors: list[str]  # one output for each of the four quantities, with an entry for each tensor
    dynamic: list[str]  # the tensors whose shapes are not static
    shapes: str | None  # the output that lists those shapes


def carry_out(add: NodeBuilder, owner: Node, vector: str, merge: str, neutral: Array, length: int | None) -> str:
    """Carry a vector out of a subgraph of the If, Loop or Scan ``owner``, and return its name in the outer graph.

    ONNX has no way to make an inner value an output of the model, so it must pass through each owner in turn.
    In a loop, the operator ``merge`` combines the iterations' vectors in a new state that starts at ``neutral``.
    An If gives ``neutral`` when it takes the other branch. ``length`` is ``None`` if it is not fixed.
    """
    editor = add.editor
    element_type = helper.np_dtype_to_tensor_dtype(neutral.dtype)
    initial = add.constant(neutral, neutral.dtype)
    if owner.op == "If":
        return out_of_branch(add, owner, vector, initial, element_type, length)
    so_far = editor.add_state_input(owner, initial, element_type, [length])
    attributes: dict[str, Any] = {"axis": 0} if merge == "Concat" else {}
    merged = add.within(editor.scope_of[vector])(merge, so_far, vector, **attributes)
    return editor.add_state_output(owner, merged, element_type, [length])


def out_of_branch(add: NodeBuilder, owner: Node, vector: str, other: str, element_type: int, length: int | None) -> str:
    """Give an If one more result, and return its name: ``vector`` in its own branch, and ``other`` in the other."""
    editor = add.editor
    for branch in owner.bodies:
        result = vector if branch == editor.scope_of[vector] else add.within(branch)("Identity", other)
        editor.add_output(result, element_type, [length])
    return editor.add_result(owner, "carried")


def _needs_probe(node: Node) -> bool:
    """Return whether the range of the node's output says more than follows from its inputs' ranges."""
    return node.effect not in REARRANGING and node.op not in ("Relu", "MaxPool", "Softmax", "ConstantOfShape")


def add_probes(editor: Editor, trusts_shapes: bool) -> Probes:
    """Add the probes, and their results as outputs. Stacking needs ``trusts_shapes``: declared shapes may be wrong."""
    graph = editor.graph
    add = NodeBuilder(editor, "probe")
    tensors, vectors = _Prober(add, trusts_shapes).probe_scope(0)
    for vector in vectors:
        editor.add_output(vector, FLOAT)

    in_main_graph = [value for value in graph.floats(graph.producers) if graph.scope_of[value] == 0]
    dynamic = [value for value in in_main_graph if graph.static_shape(value) is None]
    if not dynamic:
        return Probes(tensors, vectors, [], None)
    sizes = []
    for value in dynamic:
        sizes += [add("Shape", value), add.integers([SHAPE_END])]
    shapes = add("Concat", *sizes, axis=0)
    editor.add_output(shapes, TensorProto.INT64)
    return Probes(tensors, vectors, dynamic, shapes)


class _Prober:
    """Adds the probes of one graph, scope by scope. Scope 0 is the main graph."""

    def __init__(self, builder: NodeBuilder, trusts_shapes: bool) -> None:
        self._builder = builder
        self._graph = builder.editor.graph
        self._may_stack = trusts_shapes and len(self._graph.nodes) >= _MIN_NODES_TO_STACK and self._graph.opset >= 11
        self._tensors_in: dict[int, list[str]] = defaultdict(list)
        self._control_flow_in: dict[int, list[Node]] = defaultdict(list)
        for node in self._graph.nodes:
            if node.op == "If" or self._graph.is_loop(node):
                self._control_flow_in[node.scope].append(node)
            if _needs_probe(node):
                for value in self._graph.floats(node.outputs):
                    self._tensors_in[self._graph.scope_of[value]].append(value)

    def probe_scope(self, scope: int) -> _Readings:
        """Probe a scope's tensors and those of the subgraphs under it, and join all their readings."""
        parts = list(self._probe_tensors(scope))
        for owner in self._control_flow_in[scope]:
            parts += self._probe_subgraphs(owner)
        if len(parts) <= 1:
            return parts[0] if parts else _Readings([], [])
        tensors = [tensor for part in parts for tensor in part.tensors]
        add = self._builder.within(scope)
        by_quantity = zip(*(part.vectors for part in parts), strict=True)
        return _Readings(tensors, [add("Concat", *vectors, axis=0) for vectors in by_quantity])

    def _probe_tensors(self, scope: int) -> Iterator[_Readings]:
        """Probe the scope's own tensors. A node costs more than reducing a small tensor, so those are stacked."""
        alone: list[str] = []
        by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for value in self._tensors_in[scope]:
            shape = self._graph.static_shape(value)
            if shape and 0 < math.prod(shape) <= _MAX_ELEMENTS_TO_STACK and self._may_stack:
                by_shape[shape].append(value)
            else:
                alone.append(value)
        for shape, values in by_shape.items():
            for start in range(0, len(values), _MAX_TENSORS_IN_A_STACK):
                yield self._probe_stack(scope, values[start : start + _MAX_TENSORS_IN_A_STACK], math.prod(shape))
        if alone:
            yield self._probe_each(scope, alone)

    def _probe_stack(self, scope: int, tensors: list[str], elements: int) -> _Readings:
        """Probe tensors of one shape as the rows of a matrix, with one node for each reduction."""
        add = self._builder.within(scope)
        rows = add("Reshape", add("Concat", *tensors, axis=0), add.integers([len(tensors), elements]))
        vectors = []
        for reduction in _REDUCTIONS:
            if self._graph.opset < _AXES_AS_AN_INPUT:
                vectors.append(add(reduction, rows, axes=[-1], keepdims=0))
            else:
                vectors.append(add(reduction, rows, add.integers([-1]), keepdims=0))
        return _Readings(tensors, [*vectors, add("Identity", add.constant(np.full(len(tensors), elements)))])

    def _probe_each(self, scope: int, tensors: list[str]) -> _Readings:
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
        return _Readings(tensors, vectors)

    def _probe_subgraphs(self, owner: Node) -> Iterator[_Readings]:
        """Yield the readings of each subgraph of an If, a Loop or a Scan, as values of the graph around it."""
        for body in owner.bodies:
            tensors, vectors = self.probe_scope(body)
            if not tensors:
                continue
            carried = []
            for vector, (merge, neutral) in zip(vectors, _MERGES, strict=True):
                neutrals = np.full(len(tensors), neutral, np.float32)
                carried.append(carry_out(self._builder, owner, vector, merge, neutrals, len(tensors)))
            yield _Readings(tensors, carried)


# What the calibration data never exercised

_THRESHOLD = 0.5  # the usual one for a Sigmoid's score


def unexercised(graph: Graph, statistics: Statistics) -> list[str]:
    """Return phrases for what the data left untested, such as "'use_cache_branch' was never true"."""
    phrases = []
    for name, values in statistics.inputs.flags.items():
        if len(values) == 1:
            phrases.append(f"'{name}' was never {'false' if True in values else 'true'}")
    phrases += _subgraphs_never_run(graph, statistics)
    empty = [name for name, shapes in statistics.inputs.shapes.items() if not any(map(math.prod, shapes))]
    if empty:
        phrases.append(f"{listing(empty, 2)} {'was' if len(empty) == 1 else 'were'} always empty")
    return [*phrases, *_one_sided_scores(graph, statistics)]


def _one_sided_scores(graph: Graph, statistics: Statistics) -> Iterator[str]:
    """Yield a phrase for each Sigmoid output that stayed on one side of 0.5, as in a detector that never fired."""
    for name in graph.floats(graph.outputs):
        sources = origins(graph, name, lambda node: node.effect in PASSING)
        scores = [value for value in sources if value in graph.producers and graph.producers[value].op == "Sigmoid"]
        seen = [statistics.ranges[value] for value in scores if value in statistics.ranges]
        if seen and (highest := max(each.max for each in seen)) < _THRESHOLD:
            yield f"the score '{name}' never rose above {highest:.2g}"
        elif seen and (lowest := min(each.min for each in seen)) > _THRESHOLD:
            yield f"the score '{name}' never fell below {lowest:.2g}"


def _subgraphs_never_run(graph: Graph, statistics: Statistics) -> Iterator[str]:
    """Yield a phrase for each outermost subgraph that has probes, but gave no reading."""
    probed: set[int] = set()
    ran = {0}
    for node in graph.nodes:
        for value in graph.floats(node.outputs):
            if _needs_probe(node) and not node.is_boundary:
                probed.add(node.scope)
            if value in statistics.ranges:
                ran.add(graph.scope_of[value])
    for scope in sorted(ran):
        ran.update(owner.scope for owner in graph.owners_of(scope))

    never_run = probed - ran
    for node in graph.nodes:
        if node.scope in ran and (node.op == "If" or graph.is_loop(node)):
            yield from (_describe_unrun(graph, node, scope) for scope in node.bodies if scope in never_run)


def _describe_unrun(graph: Graph, owner: Node, scope: int) -> str:
    """Name the subgraph that never ran. For a branch, also name the model's inputs that its condition depends on."""
    if owner.op != "If":
        return f"the body of the {owner.op} '{owner.name}' never ran"
    assert owner.proto is not None
    branches = [attribute.name for attribute in owner.proto.attribute if attribute.HasField("g")]
    branch = branches[owner.bodies.index(scope)].removesuffix("_branch")
    causes = upstream(graph, unlabelled(owner.inputs[:1]), lambda node: node.effect not in HEAVY).values
    deciding = [name for name in graph.inputs if name in causes]
    reason = f", which depends on {listing(deciding, 2)}," if deciding else ""
    return f"the If '{owner.name}'{reason} never took its {branch} branch"
