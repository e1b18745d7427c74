"""Gives a model an FP32 interface, and leaves its inside as it is. NumPy cannot carry BF16 to a runtime."""

from __future__ import annotations

from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.operators import OUTPUT
from autocast.ir.weights import Retype


def with_fp32_interface(graph: Graph) -> Graph:
    editor = Editor(graph)
    for value in dict.fromkeys([*graph.inputs, *graph.outputs]):
        if graph.types.get(value) not in LOW_TYPES or value in graph.constants:
            continue
        if value in graph.inputs:
            _narrow_input(editor, value)
        else:
            _widen_output(editor, value)
        editor.set_type(value, FLOAT)
    return editor.to_graph()


def _narrow_input(editor: Editor, value: str) -> None:
    low_type = editor.graph.types[value]
    gap = editor.intercept(value, "narrow")
    editor.add("Cast", [gap.source], gap.target, low_type, to=low_type)
    if value in editor.graph.defaults:
        editor.graph.weights.change(editor.tensor(value), Retype(FLOAT))


def _widen_output(editor: Editor, value: str) -> None:
    narrow = editor.detach(value, "narrow")
    editor.add("Cast", [narrow], value, to=FLOAT)
    for consumer, position in editor.graph.uses(value):
        if consumer.op != OUTPUT:
            editor.rewire(consumer, position, narrow)
