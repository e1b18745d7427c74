"""Stores chosen tensors divided by powers of two, so that they fit in FP16. This runs while the graph is still FP32.

A tensor with the exponent k holds its true value times ``2 ** -k``, which changes no significant bit. Any choice of
exponents gives a graph with the same outputs; ``rules/rescaling.py`` makes the choice. For example, if ``h`` has the
exponent 3:

    h = MatMul(x, W)       becomes    h = MatMul(x, W / 8)
    y = LayerNorm(h)                  y = LayerNorm(h), with epsilon / 64

``Scaling`` says how a factor passes through each kind of node. From that follow the exponents at which a node must read
its inputs. Where an input has another exponent, a weight absorbs the difference if the node has one of its own, and
otherwise a Mul is added.

The end of this file renames the tensors whose values have changed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from autocast.arrays import FLOAT, LOW_TYPES
from autocast.graph import protos
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import BIAS, DIVISOR, OUTPUT, SCALING, SKIP_SUM, Effect
from autocast.graph.weights import MAX_ELEMENTS_TO_COPY, Array, Scale, Weights, as_bytes


class Scaling(Enum):
    """How a factor on a node's inputs affects its output."""

    SAME = auto()  # the output has the factor that all inputs share
    PRODUCT = auto()  # the factors of the first two inputs multiply, or for Div divide
    POWER = auto()
    NORM = auto()  # the factor vanishes
    SKIP_NORM = auto()  # the summands share a factor, which their sum keeps and the norm drops
    NONE = auto()  # the node needs its true inputs


class Origin(NamedTuple):
    """What a tensor of the rescaled graph holds: an original value times ``2 ** -exponent``."""

    value: str  # the name in the original graph
    exponent: int


@dataclass
class Rescaled:
    """The rescaled graph, with the origin of each tensor that is new or scaled."""

    graph: Graph
    origins: dict[str, Origin] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)  # original weight -> exponent of its factor


def rescale(graph: Graph, exponents: Mapping[str, int]) -> Rescaled:
    """Return the graph in which each tensor in ``exponents`` holds its value times ``2 ** -exponent``."""
    if not exponents:
        return Rescaled(graph)
    return _Rescaler(graph, exponents).run()


def scaling_of(graph: Graph, node: Node) -> Scaling:
    if not graph.fp32_among(node.outputs[:1]):
        return Scaling.NONE
    if graph.power(node) is not None:
        return Scaling.POWER
    if node.effect is Effect.LINEAR or node.effect in SCALING:
        return Scaling.PRODUCT
    if node.operator.epsilon is not None and not any(map(graph.uses, node.outputs[1:SKIP_SUM])):  # its statistics
        return Scaling.SKIP_NORM if node.operator.summands else Scaling.NORM
    has_fixed_fill = node.attribute("value")  # as an old Pad may
    # PyTorch's exporter leaves Casts from FP32 to FP32 in the residual stream, one before each RMSNorm.
    if graph.is_copy(node) or (node.operator.is_homogeneous and not has_fixed_fill):
        return Scaling.SAME
    return Scaling.NONE


def scalable_outputs(graph: Graph, node: Node) -> list[str]:
    """Return the outputs that can hold a factor. Of a skip norm's outputs, only the sum can."""
    return graph.fp32_among(node.outputs[SKIP_SUM:] if node.operator.summands else node.outputs)


def is_private_constant(graph: Graph, value: str) -> bool:
    """Whether one consumer may scale this constant: it has no other consumer, or is small enough to copy."""
    if value not in graph.constants:
        return False
    return len(graph.uses(value)) == 1 or math.prod(graph.constants[value].dims) <= MAX_ELEMENTS_TO_COPY


def absorbing_input(graph: Graph, node: Node) -> int | None:
    """Return the position of the weight into which a MatMul, Conv, Mul or Div can fold any factor."""
    for position in (1, 0):
        if is_private_constant(graph, node.inputs[position]):
            return position
    return None


def natural_exponent(graph: Graph, node: Node, exponents: Mapping[str, int]) -> float:
    """Return the exponent of the output of a product or a power, if none of its weights is changed."""
    first = exponents.get(node.inputs[0], 0)
    power = graph.power(node)
    if power is not None:
        return first * power if first else 0  # the power may be infinite
    second = exponents.get(node.inputs[1], 0)
    return first - second if node.effect is Effect.DIVIDE else first + second


class _Scales(NamedTuple):
    """The exponents at which a node reads its float inputs, by position, and at which it then writes."""

    inputs: dict[int, int]
    output: int


def _scales(graph: Graph, node: Node, exponents: Mapping[str, int]) -> _Scales:
    positions = [position for position, value in enumerate(node.inputs) if graph.types.get(value) == FLOAT]
    current = {position: exponents.get(node.inputs[position], 0) for position in positions}
    unscaled = dict.fromkeys(positions, 0)
    outputs = scalable_outputs(graph, node)
    target = exponents.get(outputs[0], 0) if outputs else 0
    if node.effect is Effect.SHAPE or not (target or any(current.values())):
        return _Scales(current, 0)

    scaling = scaling_of(graph, node)
    if scaling is Scaling.NONE:
        return _Scales(unscaled, 0)
    if scaling is Scaling.SAME:
        return _Scales(dict.fromkeys(filter(node.operator.reads_data_at, positions), target), target)
    if scaling is Scaling.SKIP_NORM:
        shared = target if outputs else max(current[0], current[1])
        return _Scales(unscaled | {place: shared for place in node.operator.summands if place in current}, shared)
    if scaling is Scaling.NORM:
        return _Scales(unscaled | {0: current[0]}, 0)

    natural = natural_exponent(graph, node, exponents)
    if natural % 1:  # such as the root of an odd exponent
        return _Scales(unscaled, 0)
    if scaling is Scaling.PRODUCT:
        return _product_scales(graph, node, current, int(natural), target)
    if node.effect is Effect.MULTIPLY:  # a square, which reads its base twice
        return _Scales(dict.fromkeys(positions, current[0]), int(natural))
    return _Scales(unscaled | {0: current[0]}, int(natural))


def _product_scales(graph: Graph, node: Node, current: dict[int, int], natural: int, target: int) -> _Scales:
    inputs, output = dict(current), natural
    weight = absorbing_input(graph, node)
    if weight is not None:
        is_divisor = node.effect is Effect.DIVIDE and weight == DIVISOR
        inputs[weight] = natural - target if is_divisor else target - natural
        output = target
    if BIAS in inputs:
        inputs[BIAS] = output  # the bias is added to the product, so it needs the same scale
    return _Scales(inputs, output)


class _Rescaler:
    def __init__(self, graph: Graph, exponents: Mapping[str, int]) -> None:
        self._graph = graph
        self._exponents = exponents
        self._editor = Editor(graph)
        self._result = Rescaled(graph)
        self._names: dict[Origin, str] = {}  # the tensor that holds a value at an exponent
        self._written: dict[str, str] = {}  # value -> the tensor that its own producer writes

    def run(self) -> Rescaled:
        graph = self._graph
        scales = {node: _scales(graph, node, self._exponents) for node in graph.nodes}
        # Loops read values that are made later, so all outputs are named before any input is connected.
        for node in graph.nodes:
            for value in graph.fp32_among(node.outputs):
                self._name_output(value, scales[node].output if value in scalable_outputs(graph, node) else 0)
        for node in graph.nodes:
            if node.op == OUTPUT or node.effect is Effect.SHAPE:
                continue
            for position, exponent in scales[node].inputs.items():
                self._connect_input(node, position, exponent)
            if node.operator.epsilon is not None and any(scales[node].inputs.values()):
                self._scale_epsilon(node, scales[node].inputs[0])
        self._result.graph = self._editor.to_graph()
        return self._result

    def _name_output(self, value: str, exponent: int) -> None:
        """Record which tensor holds a value. A value that leaves its scope stays unscaled under its own name."""
        consumers = self._graph.consumers(value)
        leaves_scope = any(consumer.op == OUTPUT or consumer.slots is not None for consumer in consumers)
        name = self._editor.detach(value, "scaled") if exponent and leaves_scope else value
        self._record(Origin(value, exponent), name)
        self._written[value] = name
        if name != value:
            self._add_mul(Origin(value, 0), value)

    def _connect_input(self, node: Node, position: int, exponent: int) -> None:
        """Make the node read one input at this exponent."""
        value = node.inputs[position]
        wanted = Origin(value, exponent)
        if value in self._graph.constants and not exponent:
            return
        if is_private_constant(self._graph, value):
            name = self._scale_constant(wanted)
        elif wanted in self._names:
            name = self._names[wanted]
        else:
            name = self._add_mul(wanted, self._editor.name(f"{value}_scaled"))
        if name != value:
            self._editor.rewire(node, position, name)

    def _scale_constant(self, wanted: Origin) -> str:
        name = wanted.value
        if len(self._graph.uses(wanted.value)) > 1:
            name = self._editor.name(f"{wanted.value}_scaled")
            self._editor.add_tensor(name, self._graph.constants[wanted.value])
        self._graph.weights.change(self._editor.tensor(name), Scale(-wanted.exponent))
        self._result.origins[name] = wanted
        self._result.weights[wanted.value] = -wanted.exponent
        return name

    def _scale_epsilon(self, norm: Node, exponent: int) -> None:
        """Scale a norm's epsilon like the variance to which it is added: by the square of the factor."""
        epsilon = norm.attribute("epsilon", norm.operator.epsilon)
        protos.set_attribute(self._editor.nodes[norm.name], "epsilon", math.ldexp(epsilon, -2 * exponent))

    def _add_mul(self, wanted: Origin, name: str) -> str:
        """Add the Mul that writes ``wanted`` under this name, from the tensor that the value's producer writes."""
        source = self._written.get(wanted.value, wanted.value)
        held = self._result.origins.get(source, Origin(wanted.value, 0))
        factor = self._editor.add_constant(f"{name}_factor", np.float32(2.0 ** (held.exponent - wanted.exponent)))
        self._editor.add("Mul", [source, factor], name, FLOAT, scope=self._graph.scope_of[wanted.value])
        self._record(wanted, name)
        return name

    def _record(self, origin: Origin, name: str) -> None:
        self._names[origin] = name
        if origin.exponent or name != origin.value:
            self._result.origins[name] = origin


# Renaming


class Renamed(NamedTuple):
    graph: Graph
    names: dict[str, str]  # from the original's name to the result's


def with_changed_tensors_renamed(converted: Graph, original: Graph, origins: Mapping[str, Origin]) -> Renamed:
    """Rename the weights whose values differ from the original's, and the rescaled activations.

    Tools find weights by name: TensorRT's refit, a LoRA merge, a quantizer's table of ranges. If a rescaled or folded
    weight kept its name, such a tool would put the original values back, and the model would be silently wrong. Under a
    new name the tool reports a missing weight, and the report's ``renamed`` table says where it went.

    This is the last step of a conversion, so plans and statistics go on using the original's names.
    """
    changed = [name for name, origin in origins.items() if origin.exponent and name == origin.value]
    for name, tensor in converted.constants.items():
        if name in original.constants and not _has_same_values(original.weights, original.constants[name], tensor):
            changed.append(name)
    changed = [name for name in dict.fromkeys(changed) if name in converted.scope_of and name not in converted.outputs]

    free_names = protos.Names([*original.scope_of, *converted.scope_of])
    new_names = {name: free_names.fresh(f"{name}_modified") for name in changed}
    names = _replaced_weights(converted, original) | new_names
    if not new_names:
        return Renamed(converted, names)
    return Renamed(Graph(_renamed_copy(converted.proto, new_names), converted.weights), names)


def _has_same_values(weights: Weights, original: TensorProto, converted: TensorProto) -> bool:
    """Whether the converted weight is the original one, apart from rounding to its type."""
    if original.dims != converted.dims:
        return False
    if weights.is_only_retyped(original, converted):
        return True
    # Rescaling or folding usually changes the first values too, so the first chunk often gives the answer.
    exact, actual = next(weights.chunks(original)), next(weights.chunks(converted))
    if not _is_rounded_form(exact[: len(actual)], actual[: len(exact)], converted.data_type):
        return False
    if len(exact) == len(actual) == math.prod(original.dims):
        return True  # that chunk was the whole weight
    return _is_rounded_form(weights.values(original), weights.values(converted), converted.data_type)


def _is_rounded_form(exact: Array, actual: Array, onnx_type: int) -> bool:
    with np.errstate(over="ignore"):
        expected = exact.astype(actual.dtype)
    if onnx_type in LOW_TYPES:
        # A tiny quantization scale is rounded up to the least positive number, and not to zero.
        least = np.uint16(1).view(actual.dtype)
        actual = np.where((expected == 0) & (actual == least), expected, actual)
    return as_bytes(actual) == as_bytes(expected)


def _replaced_weights(converted: Graph, original: Graph) -> dict[str, str]:
    """Map each weight that is gone to the weight that its consumer reads instead, as after folding into a bias."""
    names = {}
    for name in original.fp32_among(original.constants.keys() - converted.scope_of.keys()):
        for consumer, position in original.uses(name):
            counterpart = converted.by_name.get(consumer.name)
            if counterpart is not None and counterpart.op == consumer.op:
                replacement = counterpart.input(position)
                if replacement in converted.constants and replacement not in original.scope_of:
                    names[name] = replacement
    return dict(sorted(names.items()))


def _renamed_copy(model: ModelProto, names: Mapping[str, str]) -> ModelProto:
    model = protos.copy_of(model)
    protos.rename_values(model.graph, names)
    return model
