"""16-bit emulation: an FP32 model that rounds every tensor that the converted model holds in 16 bits.

ONNX Runtime's CPU provider computes FP16 nodes in FP32 and drops the rounding between them, so it passes
models that overflow on a GPU. Inside a node the emulated model rounds as the target's arithmetic says.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from onnx import ModelProto

from autocast.base.errors import ModelError
from autocast.base.precision import FLOAT, FORMATS, LOW_TYPES
from autocast.emulation.accumulation import Accumulation
from autocast.emulation.rounding import add_rounding
from autocast.emulation.tables import FIRST_OPSET
from autocast.ir.builder import NodeBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import EXACT, Effect
from autocast.targets.target import Arithmetic
from autocast.transforms.prepare import opset
from autocast.transforms.prepare.widen import widen

NOISE_GAINS = "autocast_noise_gains"
FP32_INSIDE = Arithmetic()

_FORMAT_OF = {precision.onnx_type: precision for precision in FORMATS.values()}


def emulate(graph: Graph, arithmetic: Arithmetic = FP32_INSIDE, seed: int = 0) -> Graph:
    """The emulated form of any converter's model. One without 16-bit tensors is returned as it is."""
    if not graph.has_low_tensors:
        return graph
    return Graph(emulated_proto(graph, arithmetic, seed), graph.weights)


def emulated_proto(graph: Graph, arithmetic: Arithmetic, seed: int, switched: Sequence[str] = ()) -> ModelProto:
    """The emulated model as a proto, which is all that running it takes.

    If ``switched`` names nodes, the model takes a vector ``NOISE_GAINS`` that scales the noise of each.
    """
    if not graph.has_low_tensors:
        return graph.proto
    if arithmetic.terms_per_rounding:
        with suppress(ModelError):
            graph = opset.at_least(graph, FIRST_OPSET)
    editor = Editor(graph)
    widen(editor, LOW_TYPES)
    add = NodeBuilder(editor, "narrow")
    inside = _Inside(editor, arithmetic, seed, switched)

    rounded = [value for value in graph.producers if graph.types.get(value) in LOW_TYPES]
    rounded = [value for value in rounded if graph.producers[value].effect not in EXACT]
    for value in rounded:
        gap = editor.intercept(value, "emulated")
        result = inside.result_of(graph.producers[value], gap.source)
        add_rounding(add.within(editor.scope_of[result]), result, graph.types[value], gap.target)
        editor.set_type(gap.source, FLOAT)
        editor.set_type(gap.target, FLOAT)
    return editor.finish()


class _Inside:
    """Applies the target's arithmetic to the nodes that it concerns."""

    def __init__(self, editor: Editor, arithmetic: Arithmetic, seed: int, switched: Sequence[str]) -> None:
        self._editor = editor
        self._arithmetic = arithmetic
        self._accumulation = Accumulation(editor, seed)
        self._places = {name: place for place, name in enumerate(switched)}
        self._gains = editor.add_input(NOISE_GAINS, FLOAT) if switched else ""

    def result_of(self, node: Node, exact: str) -> str:
        graph = self._editor.graph
        step = self._arithmetic.terms_per_rounding
        is_noisy = node.effect is Effect.LINEAR and graph.opset >= FIRST_OPSET
        is_narrow_mean = node.op in self._arithmetic.narrow_means and graph.opset >= 7  # it needs broadcasting
        if not is_narrow_mean and not (is_noisy and step):
            return exact
        inputs = list(self._editor.nodes[node.name].input)
        precision = _FORMAT_OF[graph.types[node.outputs[0]]]
        if is_noisy and step:
            return self._accumulation.add_noise(node, inputs, exact, precision, step, self._gain(node))
        return self._accumulation.narrow_mean(node, inputs[0], exact, precision)

    def _gain(self, node: Node) -> str | None:
        if node.name not in self._places:
            return None
        place = self._editor.add_constant("noise_place", np.int64(self._places[node.name]))
        return self._editor.add("Gather", [self._gains, place], self._editor.name("noise_gain"))
