"""Makes random operators repeatable, so that two models can be compared on the same draws.

A seed is not enough: ONNX Runtime's generator moves on with each run, so the draws of a feed would
depend on the feeds before it. Each random operator reads a fixed table instead.
"""

from __future__ import annotations

import zlib
from contextlib import suppress

import numpy as np

from autocast.base.errors import ModelError
from autocast.base.precision import FLOAT
from autocast.emulation.tables import FIRST_OPSET, read_table
from autocast.ir import protos
from autocast.ir.builder import NodeBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.transforms.prepare import opset

_TABLE_SIZE = 65_521


def _is_random(node: Node) -> bool:
    return node.operator.is_random or (node.op == "Dropout" and any(node.inputs[2:]))


def with_fixed_draws(graph: Graph, seed: int) -> Graph:
    """The graph with random draws that depend only on ``seed``."""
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
            protos.set_attribute(editor.nodes[node.name], "seed", float(own_seed >> 8))
        else:
            _read_from_table(editor, node, np.random.default_rng(own_seed))
    return editor.to_graph()


def _read_from_table(editor: Editor, node: Node, generator: np.random.Generator) -> None:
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
