"""Takes apart the operators in which ONNX Runtime's optimiser has joined a product and its activation.

A model that was saved after optimising has them, and most runtimes have no 16-bit kernel for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import onnx

from autocast.ir.builder import NodeBuilder
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.transforms.prepare.rewrites import Rewrite

PLAIN_PRODUCTS = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
_SUMMAND = 3  # FusedConv adds this input before the activation
_FIRST_OPSET_WITH_CLIP_INPUTS = 11
# Each activation, with the names of its parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def fused_products(pays: Callable[[str], bool], graph: Graph) -> Iterator[Rewrite]:
    for node in graph.nodes:
        if node.op in PLAIN_PRODUCTS and graph.floats(node.outputs) and pays(node.op):
            activation = node.attribute("activation", b"").decode()
            if not activation or (activation in _ACTIVATIONS and onnx.defs.has(activation, graph.opset)):
                yield Rewrite(node.name, [node], partial(_take_apart, node, activation))


def _take_apart(node: Node, activation: str, editor: Editor) -> None:
    own = {name: value for name, value in node.attributes.items() if not name.startswith("activation")}
    editor.replace(node, PLAIN_PRODUCTS[node.op], node.inputs[:_SUMMAND], **own)
    add = NodeBuilder(editor, f"{node.outputs[0]}_step").within(node.scope)
    result = editor.detach(node.outputs[0], "product")
    if node.input(_SUMMAND):
        result = add("Add", result, node.inputs[_SUMMAND])

    names = _ACTIVATIONS.get(activation, ())
    parameters = dict(zip(names, node.attribute("activation_params", ()), strict=False))
    parameters |= {
        name: node.attribute(f"activation_{name}") for name in names if f"activation_{name}" in node.attributes
    }
    if activation == "Clip" and editor.graph.opset >= _FIRST_OPSET_WITH_CLIP_INPUTS:
        add("Clip", result, *map(add.constant, parameters.values()), output=node.outputs[0])
    else:
        add(activation or "Identity", result, output=node.outputs[0], **parameters)
