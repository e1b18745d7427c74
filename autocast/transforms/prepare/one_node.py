"""Makes one node of each spelled-out norm and GELU, so that no Cast and no rescaling can come between its parts.

That is ONNX's own operator where the model's opset and the target have it, and otherwise a stand-in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import onnx

from autocast.analysis.patterns.activations import Gelu, spelled_out_gelus
from autocast.analysis.patterns.norms import Norm, spelled_out_norms
from autocast.base.precision import FLOAT
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import STAND_IN
from autocast.transforms.prepare.rewrites import Rewrite

_FIRST_OPSET = 9  # which the formulas of the stand-ins need
HasKernel = Callable[[str, int], bool]  # for an operator at an opset


def norms_and_gelus(has_kernel: HasKernel, graph: Graph) -> Iterator[Rewrite]:
    if graph.opset < _FIRST_OPSET:
        return

    def domain_of(op: str) -> str:
        return "" if onnx.defs.has(op, graph.opset) and has_kernel(op, graph.opset) else STAND_IN

    for norm in spelled_out_norms(graph):
        if _is_self_contained(graph, norm.nodes):
            op = "LayerNormalization" if norm.is_centred else "RMSNormalization"
            yield Rewrite(norm.nodes[-1].name, norm.nodes, partial(_write_norm, norm, op, domain_of(op)))
    for gelu in spelled_out_gelus(graph):
        if _is_self_contained(graph, gelu.nodes):
            yield Rewrite(gelu.nodes[-1].name, gelu.nodes, partial(_write_gelu, gelu, domain_of("Gelu")))


def _is_self_contained(graph: Graph, nodes: Sequence[Node]) -> bool:
    """Whether the nodes are FP32, and only the last one's result is read elsewhere."""
    consumers = {consumer for node in nodes[:-1] for consumer in graph.real_consumers(node.outputs[0])}
    is_fp32 = all(graph.floats(node.outputs) and node.scope == nodes[0].scope for node in nodes)
    return is_fp32 and consumers.issubset(nodes) and not any(map(graph.is_foldable, nodes[-1].outputs))


def _write_norm(norm: Norm, op: str, domain: str, editor: Editor) -> None:
    graph, last = editor.graph, norm.nodes[-1]
    x = graph.skip_copies(norm.inputs[0])
    parameters = [_without_leading_axes(editor, value, norm.axis) for value in norm.parameters]
    # ONNX Runtime fuses a norm only if it has all its parameters.
    shape = graph.shape(norm.parameters[0] if parameters else x) or ()
    sizes = [size for size in shape[norm.axis :] if isinstance(size, int)]
    if len(sizes) == -norm.axis:
        neutral = (1, 0) if norm.is_centred else (1,)
        for number in neutral[len(parameters) :]:
            parameters.append(editor.add_constant(f"{last.name}_{number}", np.full(sizes, number, np.float32)))
    editor.replace(last, op, [x, *parameters], domain if parameters else STAND_IN, axis=norm.axis, epsilon=norm.epsilon)


def _without_leading_axes(editor: Editor, value: str, axis: int) -> str:
    shape = editor.graph.static_shape(value) or ()
    if len(shape) == -axis:
        return value
    sizes = editor.add_constant(f"{value}_shape", np.array(shape[axis:], np.int64))
    reshaped = editor.add("Reshape", [value, sizes], editor.name(f"{value}_flat"))
    editor.set_type(reshaped, FLOAT)
    return reshaped


def _write_gelu(gelu: Gelu, domain: str, editor: Editor) -> None:
    editor.replace(gelu.nodes[-1], "Gelu", [gelu.argument], domain, approximate=gelu.approximate)
