"""Builds an FP32 model that behaves on any CPU as a converted model does on its target.

ONNX Runtime's CPU provider computes FP16 nodes in FP32 and drops the rounding between them, so it passes models that
overflow on a GPU. The emulated model puts three things back:

- every tensor that the converted model holds in 16 bits is rounded;
- 16-bit kernels round their sums, as the target's ``Arithmetic`` says (``accumulation.py``);
- FP32 products round their operands to TF32 (``tf32.py``).

The search uses the same builder on the FP32 graph, and puts a switch on each of these roundings (``switches.py``).
"""

from __future__ import annotations

from collections.abc import Collection, Container
from contextlib import suppress
from typing import NamedTuple

from onnx import ModelProto

from autocast.base.errors import ModelError
from autocast.base.precision import FLOAT, FORMATS, FP16, LOW_TYPES, Format
from autocast.emulation.accumulation import Accumulation, has_a_float_sum
from autocast.emulation.rounding import add_rounding
from autocast.emulation.switches import Rounding, Switches
from autocast.emulation.tables import FIRST_OPSET
from autocast.emulation.tf32 import TF32, tf32_operands, uses_tf32
from autocast.ir.builder import NodeBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import EXACT
from autocast.targets.target import Arithmetic
from autocast.transforms.prepare import opset
from autocast.transforms.prepare.widen import widen

_EXACT_KERNELS = Arithmetic()
_FORMAT_OF = {precision.onnx_type: precision for precision in FORMATS.values()}
_FIRST_OPSET_WITH_BROADCASTING = 7


class Switched(NamedTuple):
    graph: Graph
    switches: Switches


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
    masks: Container[str],
) -> Switched:
    """Return the emulated model with a switch on each of these roundings, which the graph does not have yet."""
    builder = _Builder(graph, arithmetic, seed)
    switches = Switches(builder.editor, roundings, masks, precision, arithmetic.tf32)
    return Switched(Graph(builder.finish(switches), graph.weights), switches)


def rounds_inside(graph: Graph, node: Node, arithmetic: Arithmetic, precision: Format) -> bool:
    """Whether the node's kernel in this format would round more than its result. BF16 products sum in FP32."""
    if node.op in arithmetic.narrow_means:
        return True
    return precision == FP16 and arithmetic.terms_per_rounding is not None and has_a_float_sum(graph, node)


class _Builder:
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

    def finish(self, switches: Switches | None = None) -> ModelProto:
        self._round_low_tensors()
        if switches is not None:
            self._add_switches(switches)
        if self._arithmetic.tf32 and self._graph.opset >= _FIRST_OPSET_WITH_BROADCASTING:
            self._round_to_tf32(already_rounded=() if switches is None else switches.fed_weights)
        return self.editor.finish()

    def _round_low_tensors(self) -> None:
        graph, editor = self._graph, self.editor
        for value, node in graph.producers.items():
            if graph.types.get(value) not in LOW_TYPES or node.effect in EXACT:
                continue
            precision = _FORMAT_OF[graph.types[value]]
            gap = editor.intercept(value, "emulated")
            result = self._inside_kernel(node, gap.source, precision)
            add_rounding(self._add.within(editor.scope_of[result]), result, precision.onnx_type, gap.target)
            editor.set_type(gap.source, FLOAT)
            editor.set_type(gap.target, FLOAT)

    def _add_switches(self, switches: Switches) -> None:
        """Go through the graph in order, so that each kernel reads operands that are switched already."""
        for value in self._graph.floats(self._graph.constants):
            switches.switch_uses(value)
        for node in self._graph.nodes:
            if node.name in switches.roundings:
                exact = self.editor.detach(node.outputs[0], "unrounded")
                switches.switch_kernel(node, self._inside_kernel(node, exact, switches.precision), exact)
            for value in self._graph.floats(node.outputs):
                switches.switch_uses(value)

    def _inside_kernel(self, node: Node, exact: str, precision: Format) -> str:
        """Return the node's result as its 16-bit kernel computes it, before that result is rounded."""
        if not rounds_inside(self._graph, node, self._arithmetic, precision):
            return exact
        inputs = list(self.editor.nodes[node.name].input)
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
