"""Keeps ONNX Runtime from making fusions that it then fails to load.

It fuses ``(x - mean(x)) / sqrt(...) * gain + bias`` across Casts, though ``x``, the gain and the bias must agree. The
planner keeps them alike, but flags and edited plans may not. And its QLinearConcat takes only FP32 scales.
"""

from __future__ import annotations

from autocast.base.precision import FLOAT16
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import DIVISOR, NUMERATOR, Effect


def block_broken_fusions(graph: Graph) -> Graph:
    """The graph with ``Max(n, n)`` after each such division or Concat. That is exact, and no optimiser removes it."""
    divisions = [node for node in graph.nodes if node.effect is Effect.DIVIDE and len(_border_types(graph, node)) > 1]
    concats = [node for node in graph.nodes if node.op == "Concat" and _is_quantized_in_fp16(graph, node)]
    if not divisions and not concats:
        return graph
    editor = Editor(graph)
    for node in (*divisions, *concats):
        gap = editor.intercept(node.outputs[0], "unfused")
        editor.add("Max", [gap.source, gap.source], gap.target)
    return editor.to_graph()


def _is_quantized_in_fp16(graph: Graph, node: Node) -> bool:
    """Whether the node is FP16, and stands between DequantizeLinear nodes and a QuantizeLinear."""
    sources = [graph.real_producer(value) for value in node.inputs]
    is_dequantized = all(source is not None and source.effect is Effect.DEQUANTIZE for source in sources)
    is_quantized = any(later.effect is Effect.QUANTIZE for later in graph.real_consumers(node.outputs[0]))
    return is_dequantized and is_quantized and graph.types.get(node.outputs[0]) == FLOAT16


def _border_types(graph: Graph, division: Node) -> set[int | None]:
    """The types of the norm's input, gain and bias; none if the division is not that of a norm."""
    root = _producer(graph, division.inputs[DIVISOR])
    centring = _producer(graph, division.inputs[NUMERATOR])
    if root is None or root.op != "Sqrt" or centring is None or centring.op != "Sub":
        return set()
    mean = _producer(graph, centring.inputs[1])
    gains = _consumers(graph, division.outputs[0], "Mul")
    if mean is None or mean.op != "ReduceMean" or not gains:
        return set()
    biases = [node for gain in gains for node in _consumers(graph, gain.outputs[0], "Add")]
    parameters = [value for node in (*gains, *biases) for value in node.inputs if _is_parameter(graph, value)]
    if not parameters:
        return set()
    inputs = [centring.inputs[0], mean.inputs[0]]
    return {graph.types.get(value) for value in (*inputs, *parameters, *(_before_casts(graph, v) for v in inputs))}


def _is_parameter(graph: Graph, value: str) -> bool:
    return graph.is_foldable(value) or len(graph.shape(value) or ()) == 1


def _before_casts(graph: Graph, value: str) -> str:
    node = graph.real_producer(value)
    if node is not None and node.effect is Effect.CAST and graph.is_float(node.inputs[0]):
        return _before_casts(graph, node.inputs[0])
    return value


def _producer(graph: Graph, value: str) -> Node | None:
    return graph.real_producer(_before_casts(graph, value))


def _consumers(graph: Graph, value: str, op: str) -> list[Node]:
    found = []
    for node in graph.real_consumers(value):
        if node.op == op:
            found.append(node)
        elif node.effect is Effect.CAST and node.inputs[0] == value:
            found += _consumers(graph, node.outputs[0], op)
    return found
