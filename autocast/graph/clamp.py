"""Limits masks to a size that the format holds."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from autocast.graph.edit import Edit
from autocast.graph.index import Graph
from autocast.graph.weights import Clamp
from autocast.precision import FLOAT


def clamp_masks(graph: Graph, masks: Collection[str], limit: float) -> Graph:
    """A constant is changed. An input gets a Max, which in 16 bits also mends the -inf that its Cast makes."""
    if not masks:
        return graph
    edit = Edit(graph)
    for value in masks:
        if value in graph.inputs:
            lowest = edit.add_constant(f"{value}_lowest", np.float32(-limit))
            edit.add("Max", [value, lowest], edit.intercept(value, "clamped")[1], FLOAT)
        else:
            graph.weights.change(edit.tensor(value), Clamp(limit))
    return edit.to_graph()
