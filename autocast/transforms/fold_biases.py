"""Stores an integer bias as 16-bit values, where it had to be dequantized in FP32 and then cast.

A quantizer gives a bias the product of two scales, which FP16 cannot hold. The bias itself fits well.
"""

from __future__ import annotations

from onnx import numpy_helper

from autocast.analysis.patterns.quantized import integer_bias
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.weights import numpy_type


def fold_integer_biases(graph: Graph, low_type: int) -> Graph:
    folded = {}
    for cast in graph.nodes:
        if cast.op != "Cast" or graph.types.get(cast.outputs[0]) != low_type:
            continue
        source = graph.producers.get(cast.inputs[0])
        values = None if source is None else integer_bias(graph, source)
        if source is not None and values is not None and graph.consumers(cast.inputs[0]) == [cast]:
            folded[source] = (cast, values)
    if not folded:
        return graph

    editor = Editor(graph)
    for cast, values in folded.values():
        editor.replace(cast, "Constant", [], value=numpy_helper.from_array(values.astype(numpy_type(low_type))))
    editor.remove_unread()
    return editor.to_graph()
