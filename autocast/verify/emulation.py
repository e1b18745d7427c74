"""Builds an FP32 model that behaves on any CPU as a converted model does on its target.

ONNX Runtime's CPU provider (1.32) computes most FP16 nodes in FP32 and drops the rounding between them, so it passes
models that overflow on a GPU (https://github.com/microsoft/onnxruntime/pull/8018). The emulated model is all FP32,
and puts three things back:

- Every tensor that the converted model holds in 16 bits goes through a pair of Casts, down and up.
- 16-bit kernels round their sums, as the target's ``Arithmetic`` says, and attention's scores (see ``arithmetic.py``).
- FP32 products round their operands to TF32.

The search needs the error of many different sets of roundings, and loading a session for each would be slow. So
``switched`` emulates the FP32 graph once, with a switch on every rounding that a plan could make.

``with_fixed_draws`` gives random operators the same draws in two models, so that the models can be compared.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from autocast.arrays import FLOAT, FORMATS, FP16, LOW_TYPES, Feed, Format
from autocast.calibration.probes import has_scores
from autocast.errors import ModelError
from autocast.graph import protos
from autocast.graph.editor import BranchBuilder, Editor, NodeBuilder
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import EXACT, OUTPUT
from autocast.graph.weights import Array, Clamp, Retype, RoundToTF32, Step, is_on_disk
from autocast.passes import opset
from autocast.passes.casts import restore_infinities
from autocast.passes.retype import widen
from autocast.targets.target import Arithmetic
from autocast.verify.arithmetic import (
    FIRST_OPSET,
    TF32,
    Accumulation,
    add_rounding,
    has_a_float_sum,
    read_table,
    tf32_operands,
    uses_tf32,
    with_rounded_scores,
)

_EXACT_KERNELS = Arithmetic()
_FORMAT_OF = {precision.onnx_type: precision for precision in FORMATS.values()}
_FIRST_OPSET_WITH_BROADCASTING = 7


class Switched(NamedTuple):
    """An emulated model whose roundings are turned on and off by extra inputs."""

    graph: Graph
    inputs_for: Callable[[Container[Rounding]], Feed]  # gives the extra inputs that turn on just these roundings


def emulate(graph: Graph, arithmetic: Arithmetic = _EXACT_KERNELS, seed: int = 0) -> Graph:
    """Return the emulated form of any converter's model, or the graph itself if nothing in it rounds."""
    model = emulated_proto(graph, arithmetic, seed)
    return graph if model is graph.proto else Graph(model, graph.weights)


def emulated_proto(graph: Graph, arithmetic: Arithmetic, seed: int) -> ModelProto:
    """Return the emulated model as a proto, which is all that running it takes."""
    if not graph.has_low_tensors and not (arithmetic.tf32 and uses_tf32(graph)):
        return graph.proto
    return _Builder(graph, arithmetic, seed).finish()


def switched(
    graph: Graph,
    arithmetic: Arithmetic,
    seed: int,
    precision: Format,
    roundings: Collection[Rounding],
    masks: Collection[str],
) -> Switched:
    """Emulate the FP32 graph, with a switch on each of these roundings. ``masks`` are clamped when they are rounded."""
    builder = _Builder(restore_infinities(graph, masks, precision.mask_limit), arithmetic, seed)
    switches = _Switches(builder.editor, roundings, masks, precision, arithmetic.tf32)
    return Switched(Graph(builder.finish(switches), graph.weights), switches.inputs_for)


def rounds_inside(graph: Graph, node: Node, arithmetic: Arithmetic, precision: Format) -> bool:
    """Return whether the node's kernel in this format would round more than its result. BF16 products sum in FP32."""
    if node.op in arithmetic.narrow_means or has_scores(graph, node):
        return True
    return precision == FP16 and arithmetic.terms_per_rounding is not None and has_a_float_sum(graph, node)


class _Builder:
    """Widens all 16-bit tensors of a graph to FP32. ``finish`` then adds the nodes that round."""

    def __init__(self, graph: Graph, arithmetic: Arithmetic, seed: int) -> None:
        if arithmetic.terms_per_rounding or arithmetic.tf32:
            with suppress(ModelError):
                graph = opset.at_least(graph, FIRST_OPSET)
        self.editor = Editor(graph)
        self._graph = graph
        self._arithmetic = arithmetic
        self._add = NodeBuilder(self.editor, "narrow")
        self._accumulation = Accumulation(self.editor, seed)
        widen(self.editor, LOW_TYPES)

    def finish(self, switches: _Switches | None = None) -> ModelProto:
        self._round_low_tensors()
        if switches is not None:
            self._add_switches(switches)
        if self._arithmetic.tf32 and self._graph.opset >= _FIRST_OPSET_WITH_BROADCASTING:
            self._round_to_tf32(already_rounded=() if switches is None else switches.fed_weights)
        return self.editor.finish()

    def _round_low_tensors(self) -> None:
        """Round each tensor that was 16-bit, unless its node only moves values that are rounded already."""
        graph, editor = self._graph, self.editor
        for value, node in graph.producers.items():
            if graph.types.get(value) not in LOW_TYPES or node.effect in EXACT:
                continue
            precision = _FORMAT_OF[graph.types[value]]
            gap = editor.intercept(value, "emulated")
            result = self._inside_kernel(node, gap.source, precision) if value == node.outputs[0] else gap.source
            add_rounding(self._add.within(editor.scope_of[result]), result, precision.onnx_type, gap.target)
            editor.set_type(gap.source, FLOAT)
            editor.set_type(gap.target, FLOAT)

    def _add_switches(self, switches: _Switches) -> None:
        """Add the switches in the graph's order, so that each kernel reads operands that are switched already."""
        for value in self._graph.fp32_among(self._graph.constants):
            switches.switch_uses(value)
        for node in self._graph.nodes:
            if node.name in switches.roundings:
                exact = self.editor.detach(node.outputs[0], "unrounded")
                switches.switch_kernel(node, self._inside_kernel(node, exact, switches.precision), exact)
            for value in self._graph.fp32_among(node.outputs):
                switches.switch_uses(value)

    def _inside_kernel(self, node: Node, exact: str, precision: Format) -> str:
        """Return the node's result as its 16-bit kernel computes it, before that result is rounded."""
        if not rounds_inside(self._graph, node, self._arithmetic, precision):
            return exact
        inputs = list(self.editor.nodes[node.name].input)
        if has_scores(self._graph, node):
            return with_rounded_scores(self._add.within(node.scope), node, inputs, exact, precision)
        terms_per_rounding = self._arithmetic.terms_per_rounding
        if node.op in self._arithmetic.narrow_means:
            can_be_written = self._graph.opset >= _FIRST_OPSET_WITH_BROADCASTING
            return self._accumulation.narrow_mean(node, inputs[0], exact, precision) if can_be_written else exact
        if terms_per_rounding is None or self._graph.opset < FIRST_OPSET:
            return exact
        error = self._accumulation.error_of_sum(node, inputs, exact, terms_per_rounding)
        return self._add.within(node.scope)("Add", exact, error)

    def _round_to_tf32(self, already_rounded: Container[str]) -> None:
        tf32 = TF32(self.editor)
        for node in self._graph.nodes:
            for position in tf32_operands(self._graph, node):
                operand = self.editor.nodes[node.name].input[position]
                if operand not in already_rounded:
                    self.editor.rewire(node, position, tf32.rounded(operand))


# Switches for the search's trials


class Edge(NamedTuple):
    """One node's reading of one tensor. It sees rounded values if either the producer or the consumer is 16-bit."""

    value: str
    consumer: str


Rounding = Edge | str  # a node's name stands for the rounding inside its kernel


class _FedWeight(NamedTuple):
    """A large weight that is fed as an input, in the form for its switch being off or on."""

    edge: Edge
    off: TensorProto
    on: TensorProto


class _Switches:
    """Adds the switches for these ``roundings`` to an editor's model.

    The switches are one extra input, a vector of booleans. Each controls an If node that rounds a tensor or passes it
    on. A large weight becomes an input of its own instead, because an If would copy it on each run.
    """

    def __init__(
        self, editor: Editor, roundings: Collection[Rounding], masks: Container[str], precision: Format, tf32: bool
    ) -> None:
        self.precision = precision
        self.roundings = set(roundings)
        self.fed_weights: dict[str, _FedWeight] = {}  # by the name of the input
        self._editor = editor
        self._masks = masks
        self._tf32 = tf32
        # All switches share one vector, because ONNX Runtime 1.32 checks a feed in time quadratic in its inputs.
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
        """The two forms of each fed weight, mapped from disk."""
        weights = self._editor.graph.weights
        arrays = weights.mapped([tensor for fed in self.fed_weights.values() for tensor in (fed.off, fed.on)])
        return list(zip(arrays[::2], arrays[1::2], strict=True))

    def _rewire(self, consumer: Node, old: str, new: str) -> None:
        for position, value in enumerate(consumer.inputs):
            if value == old and new != old and consumer.op != OUTPUT:
                self._editor.rewire(consumer, position, new)

    def _feed_weight(self, edge: Edge, consumer: Node) -> str:
        """Add an input that takes the place of a large weight on this edge, and return its name."""
        graph = self._editor.graph
        exact = graph.constants[edge.value]
        is_a_tf32_operand = self._tf32 and edge.value in consumer.inputs_at(tuple(tf32_operands(graph, consumer)))
        off_steps: list[Step] = [RoundToTF32()] if is_a_tf32_operand else []
        on_steps: list[Step] = [Clamp(self.precision.mask_limit)] if edge.value in self._masks else []
        on_steps += [Retype(self.precision.onnx_type), Retype(FLOAT)]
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


# Repeatable random operators

_TABLE_SIZE = 65_521  # the number of draws, a prime


def _is_random(node: Node) -> bool:
    return node.operator.is_random or (node.op == "Dropout" and any(node.inputs[2:]))


def with_fixed_draws(graph: Graph, seed: int) -> Graph:
    """Return the graph with random draws that depend only on ``seed``.

    A seed attribute is not enough: ONNX Runtime's generator moves on with each run, so a feed's draws would depend on
    the feeds before it (https://github.com/microsoft/onnxruntime/issues/20054). So random operators read a fixed table.
    """
    if not any(map(_is_random, graph.nodes)):
        return graph
    with suppress(ModelError):
        graph = opset.at_least(graph, FIRST_OPSET)
    editor = Editor(graph)
    for number, node in enumerate(filter(_is_random, graph.nodes)):
        # Converters rename nodes and tensors, but keep the order of the random ones.
        own_seed = zlib.crc32(f"{seed} {number}".encode())
        if node.op == "Dropout":
            del editor.nodes[node.name].input[2:]  # neither model drops anything
        elif node.op == "Multinomial" or graph.opset < FIRST_OPSET:
            # A table cannot replace these, so they get a seed, of the 24 bits that a float attribute holds.
            protos.set_attribute(editor.nodes[node.name], "seed", float(own_seed >> 8))
        else:
            _read_from_table(editor, node, np.random.default_rng(own_seed))
    return editor.to_graph()


def _read_from_table(editor: Editor, node: Node, generator: np.random.Generator) -> None:
    """Replace a random operator by nodes that read draws from its distribution out of a constant."""
    if "Normal" in node.op:
        draws = generator.normal(node.attribute("mean", 0.0), node.attribute("scale", 1.0), _TABLE_SIZE)
    else:
        draws = generator.uniform(node.attribute("low", 0.0), node.attribute("high", 1.0), _TABLE_SIZE)
    (output,) = node.outputs

    add = NodeBuilder(editor, f"{output}_draws").within(node.scope)
    shape = add("Shape", node.inputs[0]) if node.inputs else add.integers(node.attribute("shape"))
    drawn = add("Expand", read_table(add, draws, shape, add.integers([0])), shape)
    if node.op == "Bernoulli":
        drawn = add("Less", drawn, add("Cast", node.inputs[0], to=FLOAT))

    editor.replace(node, "Cast", [drawn], to=editor.graph.types.get(output) or FLOAT)
