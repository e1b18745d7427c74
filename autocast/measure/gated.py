"""A twin whose roundings are switched by its inputs, so that trying a plan costs one run, not a session."""

from __future__ import annotations

from collections.abc import Collection, Container
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from autocast.errors import ModelError
from autocast.graph import opset
from autocast.graph.edit import Edit
from autocast.graph.index import OUTPUT, Graph
from autocast.graph.weights import Array, Clamp, Retype, Step, is_on_disk
from autocast.measure.emulate import add_rounding
from autocast.precision import FLOAT, Format

_FIRST_OPSET_WITH_CLIP_INPUTS = 11


class GatedTwin:
    """An FP32 graph in which each of ``tensors`` may be rounded. ``masks`` are clamped when they are."""

    def __init__(self, graph: Graph, tensors: Collection[str], masks: Container[str], low: Format) -> None:
        with suppress(ModelError):
            graph = opset.at_least(graph, _FIRST_OPSET_WITH_CLIP_INPUTS)
        edit = Edit(graph)
        self._gates: dict[str, str] = {}
        fed = {}
        for value in tensors:
            if value not in graph.homes or not graph.uses(value):
                continue
            if value in graph.constants and is_on_disk(graph.constants[value]):
                clamp = [Clamp(low.mask_limit)] if value in masks else []
                fed[value] = self._feed_weight(edit, value, [*clamp, Retype(low.onnx_type), Retype(FLOAT)])
                continue
            source, target = edit.intercept(value, "gated")
            held = source
            if value in masks:
                bounds = [edit.add_constant("limit", np.float32(sign * low.mask_limit)) for sign in (-1, 1)]
                held = edit.add("Clip", [source, *bounds], edit.name(f"{value}_clamped"))
            rounded = add_rounding(edit, held, edit.name(f"{value}_rounded"), low.onnx_type)
            self._gates[value] = gate = edit.add_input(f"{value}_gate", TensorProto.BOOL, [])
            edit.add("Where", [gate, rounded, source], target, FLOAT)
        self.graph = edit.to_graph()
        mapped = graph.weights.mapped  # only now that the scratch file has stopped growing
        self._weights = {value: (name, mapped(exact), mapped(low)) for value, (name, exact, low) in fed.items()}

    def _feed_weight(self, edit: Edit, value: str, steps: list[Step]) -> tuple[str, TensorProto, TensorProto]:
        """Choosing inside the graph would copy the weight on each run, so it becomes an input."""
        graph, exact = edit.graph, edit.graph.constants[value]
        rounded = TensorProto()
        rounded.CopyFrom(exact)
        graph.weights.change(rounded, *steps)
        name = edit.add_input(f"{value}_fed", FLOAT, list(exact.dims))
        for reader, position in graph.uses(value):
            if reader.op != OUTPUT:
                edit.rewire(reader, position, name)
        for tensor in (exact, rounded):
            graph.weights.place(tensor)
        return name, exact, rounded

    def switches(self, rounded: Container[str]) -> dict[str, Array]:
        """The extra inputs that turn on the rounding of just these tensors."""
        on, off = np.array(True), np.array(False)
        gates = {gate: on if value in rounded else off for value, gate in self._gates.items()}
        return gates | {name: low if value in rounded else exact for value, (name, exact, low) in self._weights.items()}
