"""Adds nodes to a model that measure the range of every FP32 tensor while it runs.

Making each tensor an output would hold all activations in memory at once, and copy them off the GPU. So a *probe*
follows each producer instead: ReduceMin, ReduceMax and ReduceL1, and the number of elements. The readings are joined
into four vectors with an entry for each tensor, and only those leave the device.

ReduceL1 gives the mean magnitude, which shows an underflow. It also shows NaN, which ONNX Runtime's ReduceMin and
ReduceMax may lose (reported for 1.10 in https://github.com/microsoft/onnxruntime/issues/10514).

A fused attention node holds its scores in its operands' type, so they are computed again beside it and probed too.
Their number is the square of the sequence's length, so a Loop takes a block of queries at a time.

Probes inside an If, a Loop or a Scan reach the outputs through ``carry_out``. A tensor without readings shows that its
subgraph never ran, which ``unexercised`` reports along with other gaps in the data.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from autocast.arrays import FLOAT
from autocast.calibration.statistics import Statistics, scores_name
from autocast.errors import listing
from autocast.graph.dataflow import origins, unlabelled, upstream
from autocast.graph.editor import BranchBuilder, Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import PASSING, REARRANGING
from autocast.graph.weights import Array
from autocast.graph.work import ATTENTION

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

    in_main_graph = [value for value in graph.fp32_among(graph.producers) if graph.scope_of[value] == 0]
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
        self._attention_in: dict[int, list[Node]] = defaultdict(list)
        for node in self._graph.nodes:
            if has_scores(self._graph, node) and self._graph.fp32_among(node.outputs[:1]):
                self._attention_in[node.scope].append(node)
            if node.op == "If" or self._graph.is_loop(node):
                self._control_flow_in[node.scope].append(node)
            if _needs_probe(node):
                for value in self._graph.fp32_among(node.outputs):
                    self._tensors_in[self._graph.scope_of[value]].append(value)

    def probe_scope(self, scope: int) -> _Readings:
        """Probe a scope's tensors and those of the subgraphs under it, and join all their readings."""
        add = self._builder.within(scope)
        parts = []
        for node in self._attention_in[scope]:
            parts.append(_Readings([scores_name(node)], read_scores(add, score_factors(add, node, node.inputs))))
        parts += self._probe_tensors(scope)
        for owner in self._control_flow_in[scope]:
            parts += self._probe_subgraphs(owner)
        if len(parts) <= 1:
            return parts[0] if parts else _Readings([], [])
        tensors = [tensor for part in parts for tensor in part.tensors]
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


# The scores inside a fused attention node

_FIRST_OPSET_FOR_SCORES = 11
_QUERIES_IN_A_BLOCK = 128  # chosen: about a head's width, so that a block of scores is about as large as the keys
_SEQUENCE = 2  # the axis, in a tensor of [batch, heads, sequence, features]
_PACKED_BIAS, _MULTI_HEAD_BIAS = 2, 3  # inputs of ONNX Runtime's Attention, and of MultiHeadAttention
_LAST_KEY, _TOTAL_LENGTH, _COSINES, _SINES, _POSITIONS = range(5, 10)  # inputs of GroupQueryAttention
_SHARED_BUFFER_OF_ATTENTION, _SHARED_BUFFER_OF_MULTI_HEAD, _KEY_SCALE, _QUERY_NORM = 6, 8, 12, 14  # inputs


class ScoreFactors(NamedTuple):
    """The two tensors whose product is an attention node's scores. Query heads that share their keys are joined."""

    queries: str  # [batch, key heads, rows, features], and scaled already
    keys: str  # [batch, key heads, features, keys]
    shape: str  # of the scores in the operator's own layout: [batch, query heads, queries, keys]


def has_scores(graph: Graph, node: Node) -> bool:
    """Return whether this is a fused attention node whose scores ``score_factors`` can give.

    A soft cap or a norm of the queries keeps the scores small. The other forms left out pack or quantize their keys.
    """
    if node.op not in ATTENTION or graph.opset < _FIRST_OPSET_FOR_SCORES or node.attribute("softcap"):
        return False
    if node.op == "GroupQueryAttention":
        is_plain = not node.inputs_at((_KEY_SCALE, _QUERY_NORM)) and not node.attribute("sliding_window_cache")
        return is_plain and any(node.outputs[1:2])
    if node.op == "MultiHeadAttention":
        return all(map(node.input, range(3))) and not node.input(_SHARED_BUFFER_OF_MULTI_HEAD)
    return not (has_projections(node) and node.input(_SHARED_BUFFER_OF_ATTENTION))


def has_projections(node: Node) -> bool:
    """Return whether this is ONNX Runtime's Attention, which multiplies by the weights of Q, K and V itself."""
    return node.op == "Attention" and node.proto is not None and node.proto.domain == "com.microsoft"


def score_factors(add: NodeBuilder, node: Node, inputs: Sequence[str]) -> ScoreFactors:
    """Add the nodes that give the queries and all the keys as the node sees them, when it reads these ``inputs``."""
    if node.op == "GroupQueryAttention":
        queries, keys = _grouped_operands(add, node, inputs)
    else:
        queries, keys = _plain_operands(add, node, inputs)
    features = _sizes(add, queries, 3, 4)
    if node.attribute("scale"):
        queries = add("Mul", queries, add.constant(node.attribute("scale")))
    else:
        queries = add("Div", queries, add("Sqrt", add("Cast", features, to=FLOAT)))
    shape = add("Concat", _sizes(add, queries, 0, 3), _sizes(add, keys, 2, 3), axis=0)
    rows = add("Div", add.product(_sizes(add, queries, 1, 3)), _sizes(add, keys, 1, 2))
    joined = add("Reshape", queries, add("Concat", _sizes(add, keys, 0, 2), rows, features, axis=0))
    return ScoreFactors(joined, add("Transpose", keys, perm=[0, 1, 3, 2]), shape)


def read_scores(add: NodeBuilder, factors: ScoreFactors) -> list[str]:
    """Return the four quantities of the scores, each as a vector of one element, without holding all the scores."""
    body = BranchBuilder(add.editor, "scores")
    step, condition, block = body.name(), body.name(), add.integers([_QUERIES_IN_A_BLOCK])
    goes_on = body("Identity", condition)
    start = body("Mul", step, block)
    queries = body("Slice", factors.queries, start, body("Add", start, block), add.integers([_SEQUENCE]))
    scores = body.flatten(body("MatMul", queries, factors.keys))
    body("Concat", *(body(reduction, scores) for reduction in _REDUCTIONS), axis=0)
    proto = body.finish()
    proto.input.append(helper.make_tensor_value_info(step, TensorProto.INT64, []))
    proto.input.append(helper.make_tensor_value_info(condition, TensorProto.BOOL, []))
    proto.output.insert(0, helper.make_tensor_value_info(goes_on, TensorProto.BOOL, []))

    rows = add("Gather", add("Shape", factors.queries), add.integers(_SEQUENCE))
    steps = add("Div", add("Add", rows, add.integers(_QUERIES_IN_A_BLOCK - 1)), add.integers(_QUERIES_IN_A_BLOCK))
    by_block = add("Loop", steps, add.constant(True, bool), body=proto, after=factors)
    readings = []
    for column, reduction in enumerate(_REDUCTIONS):
        readings.append(add(reduction, add("Gather", by_block, add.integers(column), axis=1)))
    return [*readings, add("Cast", add.product(factors.shape), to=FLOAT)]


def _plain_operands(add: NodeBuilder, node: Node, inputs: Sequence[str]) -> tuple[str, str]:
    """Return the queries and the keys, head by head, of either Attention or of MultiHeadAttention."""
    queries, keys = inputs[:2]
    past_at = min(node.operator.states)
    past = node.input(past_at) and inputs[past_at]
    heads = node.attribute("num_heads") or node.attribute("q_num_heads")
    if has_projections(node):
        packed = add("MatMul", *inputs[:2])
        if node.input(_PACKED_BIAS):
            packed = add("Add", packed, inputs[_PACKED_BIAS])
        widths = node.attribute("qkv_hidden_sizes")
        width = add.integers(widths[:1]) if widths else add("Div", _sizes(add, packed, 2, 3), add.integers([3]))
        queries, keys = _first_two_parts(add, packed, width)
        past = past and add("Gather", past, add.integers(0))
    biases = None
    if node.op == "MultiHeadAttention" and node.input(_MULTI_HEAD_BIAS):
        biases = _first_two_parts(add, inputs[_MULTI_HEAD_BIAS], _sizes(add, queries, 2, 3))
    if heads:
        queries, keys = _by_head(add, queries, heads), _by_head(add, keys, node.attribute("kv_num_heads", heads))
    if biases:
        query_bias, key_bias = (add("Reshape", bias, add.integers([heads, 1, -1])) for bias in biases)
        queries, keys = add("Add", queries, query_bias), add("Add", keys, key_bias)
    return queries, add("Concat", past, keys, axis=_SEQUENCE) if past else keys


def _grouped_operands(add: NodeBuilder, node: Node, inputs: Sequence[str]) -> tuple[str, str]:
    """Return the queries and the keys of GroupQueryAttention. The cache that it writes holds the rotated keys."""
    editor, heads = add.editor, node.attribute("num_heads")
    cache = editor.detach(node.outputs[1], "keys")  # a name of its own, which later edits of the output leave alone
    editor.set_type(cache, FLOAT)
    add("Identity", cache, output=node.outputs[1])
    total = add.flatten(add("Cast", inputs[_TOTAL_LENGTH], to=TensorProto.INT64))
    keys = add("Slice", cache, add.integers([0]), total, add.integers([_SEQUENCE]))
    width = add("Mul", _sizes(add, keys, 3, 4), add.integers([heads]))
    queries = add("Slice", inputs[0], add.integers([0]), width, add.integers([-1]))  # K and V may be packed after Q
    queries = _by_head(add, queries, heads)
    return _rotated(add, node, inputs, queries) if node.attribute("do_rotary") else queries, keys


def _rotated(add: NodeBuilder, node: Node, inputs: Sequence[str], queries: str) -> str:
    """Return the queries after GroupQueryAttention's rotary embedding, which may turn only their first features."""
    length = add("Gather", add("Shape", queries), add.integers(_SEQUENCE))
    offsets = add("Range", add.integers(0), length, add.integers(1))
    if node.input(_POSITIONS):
        positions = add("Gather", inputs[_POSITIONS], offsets, axis=1)
    else:
        last = add("Reshape", add("Cast", inputs[_LAST_KEY], to=FLOAT), add.integers([-1, 1]))
        first = add("Relu", add("Sub", add("Add", last, add.constant(1)), add("Cast", length, to=FLOAT)))
        positions = add("Add", add("Cast", first, to=TensorProto.INT64), offsets)
    width, axis = add("Mul", _sizes(add, inputs[_COSINES], 1, 2), add.integers([2])), add.integers([-1])
    operands = [add("Slice", queries, add.integers([0]), width, axis), positions, inputs[_COSINES], inputs[_SINES]]
    turned = add("RotaryEmbedding", *operands, interleaved=node.attribute("rotary_interleaved", 0))
    add.editor.scopes[add.scope].node[-1].domain = "com.microsoft"
    return add("Concat", turned, add("Slice", queries, width, _sizes(add, queries, 3, 4), axis), axis=-1)


def _by_head(add: NodeBuilder, value: str, heads: int) -> str:
    """Return the value as [batch, heads, sequence, features]. Its rank may be 3 or 4, and known only in a run."""
    batch, length, count = _sizes(add, value, 0, 1), _sizes(add, value, -2, -1), add.integers([heads])
    outer = add.product(_sizes(add, value, 1, -2))
    inner = add("Div", count, outer)
    features = add("Div", _sizes(add, value, -1, 4), inner)
    split = add("Reshape", value, add("Concat", batch, outer, length, inner, features, axis=0))
    moved = add("Transpose", split, perm=[0, 1, 3, 2, 4])
    return add("Reshape", moved, add("Concat", batch, count, length, features, axis=0))


def _first_two_parts(add: NodeBuilder, packed: str, width: str) -> tuple[str, str]:
    """Return the parts for Q and for K of a tensor that has those of Q, K and V along its last axis."""
    start, end, axis = add.integers([0]), add("Add", width, width), add.integers([-1])
    return add("Slice", packed, start, width, axis), add("Slice", packed, width, end, axis)


def _sizes(add: NodeBuilder, value: str, start: int, end: int) -> str:
    return add("Slice", add("Shape", value), add.integers([start]), add.integers([end]))


# What the calibration data never exercised

_THRESHOLD = 0.5  # the usual one for a Sigmoid's score


def unexercised(graph: Graph, statistics: Statistics) -> list[str]:
    """Return phrases for what the data left untested, such as "'use_cache_branch' was never true"."""
    phrases = []
    for name, values in statistics.inputs.flags.items():
        if len(values) == 1:
            phrases.append(f"'{name}' was never {'false' if True in values else 'true'}")
    phrases += _subgraphs_never_run(graph, statistics)
    phrases += [f"no range can be measured inside '{node.name}'" for node in graph.nodes if node.has_custom_bodies]
    empty = [name for name, shapes in statistics.inputs.shapes.items() if not any(map(math.prod, shapes))]
    if empty:
        phrases.append(f"{listing(empty, 2)} {'was' if len(empty) == 1 else 'were'} always empty")
    return [*phrases, *_one_sided_scores(graph, statistics)]


def _one_sided_scores(graph: Graph, statistics: Statistics) -> Iterator[str]:
    """Yield a phrase for each Sigmoid output that stayed on one side of 0.5, as in a detector that never fired."""
    for name in graph.fp32_among(graph.outputs):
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
        for value in graph.fp32_among(node.outputs):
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
    causes = upstream(graph, unlabelled(owner.inputs[:1]), lambda node: not node.is_compute_bound).values
    deciding = [name for name in graph.inputs if name in causes]
    reason = f", which depends on {listing(deciding, 2)}," if deciding else ""
    return f"the If '{owner.name}'{reason} never took its {branch} branch"
