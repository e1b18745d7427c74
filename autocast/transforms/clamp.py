"""Limits masks to a size that the format holds."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from autocast.base.precision import FLOAT
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.weights import Clamp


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
