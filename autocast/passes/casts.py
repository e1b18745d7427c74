"""Limits masks to a size that the format holds."""

from __future__ import annotations

import math
from collections.abc import Collection, Container
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, numpy_helper

from autocast.arrays import FLOAT, Format
from autocast.config import Options
from autocast.graph import protos
from autocast.graph.constraints import Constraint, NodeConstraints, is_low
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.node import Node, Use
from autocast.graph.operators import OUTPUT, QUANTIZING, SCALE, Effect
from autocast.graph.patterns import integer_bias
from autocast.graph.weights import MAX_ELEMENTS_TO_COPY, Clamp, KeepPositive, Retype, numpy_type

# Gives each tensor its type, and makes each Cast once, where it is needed.


def insert_casts(graph: Graph, constraints: NodeConstraints, fp32: Container[str], options: Options) -> Graph:
    """The model with every node in 16 bits that can be, except those named in ``fp32``."""
    low_nodes = {node for node, allowed in constraints.items() if allowed.is_convertible and not node.is_among(fp32)}
    rewriter = _Rewriter(graph, constraints, low_nodes, options)
    for node in constraints:
        if node in low_nodes:
            rewriter.set_type_attribute(node)
    for value in graph.floats(graph.scope_of):
        rewriter.connect(value)
    return rewriter.editor.to_graph()


@dataclass
class _Uses:
    """The uses of one value, by the type that they need."""

    fp32: list[Use] = field(default_factory=list)
    low: list[Use] = field(default_factory=list)
    either: list[Use] = field(default_factory=list)


class _Rewriter:
    def __init__(
        self, graph: Graph, constraints: NodeConstraints, low_nodes: Collection[Node], options: Options
    ) -> None:
        self.editor = Editor(graph)
        self._graph = graph
        self._constraints = constraints
        self._low_nodes = low_nodes
        self._low_type = options.precision.onnx_type
        self._suffixes = {FLOAT: "fp32", self._low_type: options.precision.name}
        self._largest_weight = options.init_conversion_max_bytes
        self._scales = {graph.skip_copies(node.input(SCALE)) for node in low_nodes if node.effect in QUANTIZING}

    def set_type_attribute(self, node: Node) -> None:
        """Make a node write 16 bits, where an attribute and not an input sets its type."""
        if not self._graph.floats(node.outputs):
            return
        attribute = node.operator.type_attribute
        if node.op == "ConstantOfShape":
            self._retype_weight(node.outputs[0])
        elif attribute is not None:
            # Without the attribute, DequantizeLinear follows its scale, and older opsets do not have it.
            follows_scale = node.effect is Effect.DEQUANTIZE and not node.attribute(attribute)
            if not follows_scale:
                protos.set_attribute(self.editor.nodes[node.name], attribute, self._low_type)

    def connect(self, value: str) -> None:
        """Give a value the type that it is written in, and give its consumers of the other type a copy."""
        uses = self._sort_uses(value)
        if self._is_written_low(value, uses):
            self.editor.set_type(value, self._low_type)
            if self._graph.is_weight(value):
                self._retype_weight(value)
            own_type, other_type = self._low_type, FLOAT
            matching, mismatched = uses.low, uses.fp32
        else:
            own_type, other_type = FLOAT, self._low_type
            matching, mismatched = uses.fp32, uses.low

        if any(use.consumer.op == OUTPUT for use in mismatched):
            # An output keeps its name, so here it is the source that gets a new one.
            source = self.editor.detach(value, self._suffixes[own_type])
            self.editor.set_type(source, own_type)
            self.editor.add("Cast", [source], value, other_type, to=other_type)
            self._rewire(matching + uses.either, source)
        elif mismatched:
            self._rewire(mismatched, self._copy(value, other_type, mismatched))

    def _sort_uses(self, value: str) -> _Uses:
        uses = _Uses()
        for use in self._graph.uses(value):
            constraint = self._constraints[use.consumer].inputs[use.position]
            if constraint is Constraint.ANY:
                uses.either.append(use)
            elif is_low(constraint, use.consumer in self._low_nodes):
                uses.low.append(use)
            else:
                uses.fp32.append(use)
        return uses

    def _is_written_low(self, value: str, uses: _Uses) -> bool:
        if value in self._graph.constants:
            return bool(uses.low) and not uses.fp32 and self._may_be_stored_low(value)
        producer = self._graph.producers[value]
        constraint = self._constraints[producer].outputs[producer.outputs.index(value)]
        return is_low(constraint, producer in self._low_nodes)

    def _may_be_stored_low(self, constant: str) -> bool:
        if self._largest_weight is None:
            return True
        return self._graph.weights.length(self._graph.constants[constant]) <= self._largest_weight

    def _copy(self, value: str, element_type: int, uses: list[Use]) -> str:
        """The name of the value in another type: a second constant, or the result of a Cast."""
        name = self.editor.name(f"{value}_{self._suffixes[element_type]}")
        if self._is_worth_storing_twice(value, uses):
            tensor = self.editor.add_tensor(name, self._graph.constants[value])
            self._retype(value, tensor, element_type)
            self.editor.set_type(name, element_type)
        else:
            self.editor.add("Cast", [value], name, element_type, to=element_type)
        return name

    def _is_worth_storing_twice(self, value: str, uses: list[Use]) -> bool:
        if value not in self._graph.constants:
            return False
        if any(isinstance(consumer.slot(position).owner, int) for consumer, position in uses):
            return False  # the output of a subgraph must be made inside it
        if any(consumer.effect in QUANTIZING and position == SCALE for consumer, position in uses):
            return True  # TensorRT needs a Q/DQ scale to be a constant
        is_small = math.prod(self._graph.constants[value].dims) <= MAX_ELEMENTS_TO_COPY
        return is_small and self._may_be_stored_low(value)

    def _retype_weight(self, value: str) -> None:
        self._retype(value, self.editor.tensor(value), self._low_type)

    def _retype(self, value: str, tensor: TensorProto, element_type: int) -> None:
        if value in self._scales:
            self._graph.weights.change(tensor, KeepPositive(element_type))
        self._graph.weights.change(tensor, Retype(element_type))

    def _rewire(self, uses: list[Use], value: str) -> None:
        for consumer, position in uses:
            self.editor.rewire(consumer, position, value)


# The third precision: a node keeps its 16-bit tensors and weights, and computes in FP32 between Casts.
#
# The file is as small as in 16 bits, and the node's running sums lose no digits. TensorRT compiles it to one kernel.


def with_fp32_arithmetic(graph: Graph, names: Container[str], precision: Format) -> Graph:
    """The converted graph, with Casts around those of the named nodes that are 16-bit."""
    low_type = precision.onnx_type
    nodes = [node for node in graph.nodes if node.name in names and graph.float_type(node) == low_type]
    if not nodes:
        return graph
    editor = Editor(graph)
    for node in nodes:
        for value in node.outputs:
            if graph.types.get(value) == low_type:
                result = editor.detach(value, "exact")
                editor.set_type(result, FLOAT)
                editor.add("Cast", [result], value, to=low_type)
    for node in nodes:
        for position, value in enumerate(node.inputs):
            if graph.types.get(value) == low_type:
                widened = editor.add("Cast", [value], editor.name(f"{value}_wide"), FLOAT, node.scope, to=FLOAT)
                editor.rewire(node, position, widened)
    return editor.to_graph()


# Stores an integer bias as 16-bit values, where it had to be dequantized in FP32 and then cast.
#
# A quantizer gives a bias the product of two scales, which FP16 cannot hold. The bias itself fits well.


def fold_integer_biases(graph: Graph, low_type: int) -> Graph:
    folded = {}
    for cast in graph.nodes:
        if cast.op != "Cast" or graph.types.get(cast.outputs[0]) != low_type:
            continue
        source = graph.producers.get(cast.inputs[0])
        values = None if source is None else integer_bias(graph, source)
        if source is not None and values is not None and graph.consumers(cast.inputs[0]) == [cast]:
            folded[source] = (cast, values)
    if not folded:
        return graph

    editor = Editor(graph)
    for cast, values in folded.values():
        editor.replace(cast, "Constant", [], value=numpy_helper.from_array(values.astype(numpy_type(low_type))))
    editor.remove_unread()
    return editor.to_graph()


# Limits masks to a size that the format holds.


def clamp_masks(graph: Graph, masks: Collection[str], limit: float) -> Graph:
    """The graph with these masks limited to ``limit`` in size.

    A constant is changed. An input gets a Max, which in 16 bits also removes the -inf that its Cast makes.
    """
    if not masks:
        return graph
    editor = Editor(graph)
    for value in masks:
        if value in graph.inputs:
            lowest = editor.add_constant(f"{value}_lowest", np.float32(-limit))
            gap = editor.intercept(value, "clamped")
            editor.add("Max", [gap.source, lowest], gap.target, FLOAT)
        else:
            graph.weights.change(editor.tensor(value), Clamp(limit))
    return editor.to_graph()
