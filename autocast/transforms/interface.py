"""Changes the types of a model's inputs and outputs, and leaves its inside as it is."""

from __future__ import annotations

from collections.abc import Mapping

from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.operators import OUTPUT
from autocast.ir.weights import Retype


def with_fp32_interface(graph: Graph) -> Graph:
    """NumPy cannot carry BF16 to a runtime."""
    return _retyped(graph, dict.fromkeys(_low_interface(graph), FLOAT))


def with_interface_of(graph: Graph, model: Graph) -> Graph:
    """A graph with an FP32 interface, with 16 bits where ``model`` has them."""
    return _retyped(graph, _low_interface(model))


def _low_interface(graph: Graph) -> dict[str, int]:
    values = [value for value in (*graph.inputs, *graph.outputs) if value not in graph.constants]
    return {value: graph.types[value] for value in values if graph.types.get(value) in LOW_TYPES}


def _retyped(graph: Graph, types: Mapping[str, int]) -> Graph:
    editor = Editor(graph)
    for value, element_type in types.items():
        if graph.types[value] == element_type:
            continue
        if value in graph.inputs:
            _cast_input(editor, value, element_type)
        else:
            _cast_output(editor, value, element_type)
        editor.set_type(value, element_type)
    return editor.to_graph()


def _cast_input(editor: Editor, value: str, outer_type: int) -> None:
    inner_type = editor.graph.types[value]
    gap = editor.intercept(value, "inner")
    editor.add("Cast", [gap.source], gap.target, inner_type, to=inner_type)
    if value in editor.graph.defaults:
        editor.graph.weights.change(editor.tensor(value), Retype(outer_type))


def _cast_output(editor: Editor, value: str, outer_type: int) -> None:
    inner = editor.detach(value, "inner")
    editor.add("Cast", [inner], value, to=outer_type)
    for consumer, position in editor.graph.uses(value):
        if consumer.op != OUTPUT:
            editor.rewire(consumer, position, inner)
