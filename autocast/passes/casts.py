"""Gives each tensor its precision, and inserts the Casts between FP32 and 16-bit nodes.

The plan says which nodes stay FP32, and the constraints say which operands follow a node's precision. That fixes the
type in which each value is written, and the type in which each consumer reads it. ``insert_casts`` visits each value
once: if some consumers need the other type, they share one copy. So no Cast is ever inserted only to be removed again.
A weight that only 16-bit nodes read is stored in 16 bits, and needs no Cast.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container

import numpy as np
from onnx import TensorProto, numpy_helper

from autocast.arrays import FLOAT, Format
from autocast.config import Options
from autocast.graph import protos
from autocast.graph.constraints import Constraint, NodeConstraints, is_low
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.masks import infinite_masks
from autocast.graph.node import Node, Use
from autocast.graph.operators import OUTPUT, QUANTIZING, SCALE, Effect
from autocast.graph.patterns import integer_bias
from autocast.graph.weights import MAX_ELEMENTS_TO_COPY, Clamp, KeepPositive, Retype, numpy_type


def insert_casts(graph: Graph, constraints: NodeConstraints, fp32: Container[str], options: Options) -> Graph:
    """Return the graph with every convertible node in 16 bits, except those named in ``fp32``."""
    low_nodes = {node for node, allowed in constraints.items() if allowed.is_convertible and not node.is_among(fp32)}
    inserter = _CastInserter(graph, constraints, low_nodes, options)
    for node in constraints:
        if node in low_nodes:
            inserter.set_type_attribute(node)
    for value in graph.fp32_among(graph.scope_of):
        inserter.connect(value)
    return inserter.editor.to_graph()


class _CastInserter:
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
        if not self._graph.fp32_among(node.outputs):
            return
        attribute = node.operator.type_attribute
        if node.op == "ConstantOfShape":
            self._make_low(node.outputs[0], self.editor.tensor(node.outputs[0]))
        elif attribute is not None:
            # Without the attribute, DequantizeLinear follows its scale, and older opsets do not have it.
            follows_scale = node.effect is Effect.DEQUANTIZE and not node.attribute(attribute)
            if not follows_scale:
                protos.set_attribute(self.editor.nodes[node.name], attribute, self._low_type)

    def connect(self, value: str) -> None:
        """Give a value the type that its producer writes, and give a copy to consumers that need the other type."""
        uses: dict[int | None, list[Use]] = {FLOAT: [], self._low_type: [], None: []}  # None is for either type
        for use in self._graph.uses(value):
            constraint = self._constraints[use.consumer].inputs[use.position]
            needed = self._low_type if is_low(constraint, use.consumer in self._low_nodes) else FLOAT
            uses[None if constraint is Constraint.ANY else needed].append(use)

        own_type, other_type = FLOAT, self._low_type
        if self._is_written_low(value, is_only_read_low=bool(uses[self._low_type]) and not uses[FLOAT]):
            own_type, other_type = self._low_type, FLOAT
            self.editor.set_type(value, own_type)
            if self._graph.is_weight(value):
                self._make_low(value, self.editor.tensor(value))

        rewired = uses[other_type]
        if not rewired:
            return
        if any(use.consumer.op == OUTPUT for use in rewired):
            # A model's output keeps its name, so here the Cast's input gets the new one.
            replacement = self.editor.detach(value, self._suffixes[own_type])
            self.editor.set_type(replacement, own_type)
            self.editor.add("Cast", [replacement], value, other_type, to=other_type)
            rewired = uses[own_type] + uses[None]
        else:
            replacement = self._copy(value, other_type, rewired)
        for consumer, position in rewired:
            self.editor.rewire(consumer, position, replacement)

    def _is_written_low(self, value: str, is_only_read_low: bool) -> bool:
        if value in self._graph.constants:
            return is_only_read_low and self._may_be_stored_low(value)
        producer = self._graph.producers[value]
        constraint = self._constraints[producer].outputs[producer.outputs.index(value)]
        return is_low(constraint, producer in self._low_nodes)

    def _may_be_stored_low(self, constant: str) -> bool:
        """Whether the constant is within the user's ``init_conversion_max_bytes``."""
        if self._largest_weight is None:
            return True
        return self._graph.weights.length(self._graph.constants[constant]) <= self._largest_weight

    def _copy(self, value: str, element_type: int, uses: list[Use]) -> str:
        """Add the value in the other type, as a second constant or as a Cast, and return its name."""
        name = self.editor.name(f"{value}_{self._suffixes[element_type]}")
        if self._is_worth_storing_twice(value, uses):
            tensor = self.editor.add_tensor(name, self._graph.constants[value])
            self._make_low(value, tensor)  # a constant with any FP32 reader is FP32, so its copy is the 16-bit one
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

    def _make_low(self, value: str, tensor: TensorProto) -> None:
        """Round the tensor of a weight to 16 bits, in place."""
        if value in self._scales:
            self._graph.weights.change(tensor, KeepPositive(self._low_type))
        self._graph.weights.change(tensor, Retype(self._low_type))


def store_weights_low(graph: Graph, constraints: NodeConstraints, fp32: Container[str], precision: Format) -> Graph:
    """Return the graph with its weights in 16 bits, each followed by a Cast to FP32. No node changes its type.

    A weight stays FP32 if a node that is named in ``fp32`` reads it.
    """
    editor = Editor(graph)
    for value in graph.fp32_among(graph.constants):
        uses = graph.uses(value)
        if uses and all(is_low(constraints[node].inputs[at], not node.is_among(fp32)) for node, at in uses):
            graph.weights.change(editor.tensor(value), Retype(precision.onnx_type))
            editor.set_type(value, precision.onnx_type)
            widened = editor.add("Cast", [value], editor.name(f"{value}_fp32"), FLOAT, to=FLOAT)
            for consumer, position in uses:
                editor.rewire(consumer, position, widened)
    return editor.to_graph()


# Smaller passes that run before or after the Casts are inserted


def with_fp32_arithmetic(graph: Graph, names: Container[str], precision: Format) -> Graph:
    """Return the converted graph with Casts to and from FP32 around the named nodes, if they are 16-bit.

    This is a third precision, between the other two. The node's tensors and weights stay 16-bit, so the file stays
    small, but its running sums are FP32. TensorRT-RTX 1.7 compiles such a node and its Casts into one kernel.
    """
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


def fold_integer_biases(graph: Graph, low_type: int) -> Graph:
    """Replace each ``Cast(DequantizeLinear(integer bias))`` by a 16-bit constant.

    A quantizer gives a bias the product of two scales, which is too small for FP16, so its DequantizeLinear had to stay
    FP32. The dequantized bias itself fits well.
    """
    folded = {}
    for cast in graph.nodes:
        if cast.op != "Cast" or graph.types.get(cast.outputs[0]) != low_type:
            continue
        source = graph.producers.get(cast.inputs[0])
        values = None if source is None else integer_bias(graph, source)
        if source is not None and values is not None and graph.consumers(cast.inputs[0]) == [cast]:
            folded[cast] = values
    if not folded:
        return graph

    editor = Editor(graph)
    for cast, values in folded.items():
        editor.replace(cast, "Constant", [], value=numpy_helper.from_array(values.astype(numpy_type(low_type))))
    editor.remove_unread()
    return editor.to_graph()


def clamp_masks(graph: Graph, masks: Collection[str], limit: float) -> Graph:
    """Return the graph with these additive masks limited to ``limit`` in size, so that they stay finite in 16 bits.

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


def restore_infinities(graph: Graph, masks: Collection[str], limit: float) -> Graph:
    """Return the graph with -inf in place of these masks, for the nodes that give zeros on a row of -inf.

    The constant itself cannot be -inf, because exporters multiply it by zero. This must run before the clamping.
    """
    uses = infinite_masks(graph, masks)
    if not uses:
        return graph
    editor = Editor(graph)
    add = NodeBuilder(editor, "mask")
    restored: dict[str, str] = {}
    for node, position in uses:
        value = node.inputs[position]
        if value not in restored:
            # The threshold leaves room for a bias that was added to the mask.
            is_hidden = editor.add("Less", [value, add.constant(-limit / 2)], add.name(), TensorProto.BOOL)
            restored[value] = editor.add("Where", [is_hidden, add.constant(-np.inf), value], add.name())
            editor.set_type(restored[value], FLOAT, like=value)
        editor.rewire(node, position, restored[value])
    return editor.to_graph()
