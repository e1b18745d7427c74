"""Makes random operators repeatable, so that two models can be compared on the same noise.

A seed is not enough: ONNX Runtime's generator moves on with each run, so the noise of a feed would
depend on the feeds before it. Each random operator reads a fixed table instead.
"""

from __future__ import annotations

import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import TensorProto

from autocast.base.errors import ModelError
from autocast.base.precision import FLOAT
from autocast.ir import protos
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.transforms import opset

TABLE_SIZE = 65_521  # a prime, so that the noise does not line up with a tensor's rows
_FIRST_OPSET_WITH_RANGE = 11


def _is_random(node: Node) -> bool:
    return node.operator.is_random or (node.op == "Dropout" and any(node.inputs[2:]))


def fix_noise(graph: Graph, seed: int) -> Graph:
    """The graph with noise that depends only on ``seed``."""
    if not any(map(_is_random, graph.nodes)):
        return graph
    with suppress(ModelError):
        graph = opset.at_least(graph, _FIRST_OPSET_WITH_RANGE)
    editor = Editor(graph)
    for number, node in enumerate(filter(_is_random, graph.nodes)):
        # Converters rename nodes and tensors, but keep the order of the random ones.
        own_seed = zlib.crc32(f"{seed} {number}".encode())
        if node.op == "Dropout":
            del editor.nodes[node.name].input[2:]  # neither model drops anything
        elif node.op == "Multinomial" or graph.opset < _FIRST_OPSET_WITH_RANGE:
            protos.set_attribute(editor.nodes[node.name], "seed", float(own_seed >> 8))
        else:
            _read_from_table(editor, node, np.random.default_rng(own_seed))
    return editor.to_graph()


def _read_from_table(editor: Editor, node: Node, generator: np.random.Generator) -> None:
    if "Normal" in node.op:
        draws = generator.normal(node.attribute("mean", 0.0), node.attribute("scale", 1.0), TABLE_SIZE)
    else:
        draws = generator.uniform(node.attribute("low", 0.0), node.attribute("high", 1.0), TABLE_SIZE)
    (output,) = node.outputs

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        return editor.add(op, inputs, editor.name(f"{output}_noise"), scope=node.scope, **attributes)

    def constant(value: object, dtype: type = np.int64) -> str:
        return editor.add_constant(f"{output}_noise", np.array(value, dtype))

    shape = add("Shape", node.inputs[0]) if node.inputs else constant(node.attribute("shape"))
    count = add("ReduceProd", shape, keepdims=0)
    elements = add("Range", constant(0), count, constant(1))
    places = add("Mod", elements, constant(TABLE_SIZE))
    flat = add("Gather", constant(draws, np.float32), places)
    noise = add("Reshape", flat, shape)
    if node.op == "Bernoulli":
        noise = add("Less", noise, add("Cast", node.inputs[0], to=FLOAT))
    # The node itself becomes the last step, and so keeps its name and place.
    proto = editor.nodes[node.name]
    proto.op_type = "Cast"
    proto.input[:] = [noise]
    del proto.attribute[:]
    protos.set_attribute(proto, "to", editor.graph.types.get(output) or TensorProto.FLOAT)
