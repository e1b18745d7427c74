"""Measures a converted model's error with the arithmetic that TensorRT uses by default.

    python -m benchmarks.fp16_sums ORIGINAL CONVERTED SAMPLES FEEDS tf32|exact

It adds two things to ``tests/support/judge.py``. An FP16 MatMul, Gemm or Conv rounds its running sum to FP16 after
every eight terms, and with ``tf32`` an FP32 one rounds its operands to TF32. The sums are really computed, in a Loop.
So this is slow, and shares nothing with the product's noise model. It covers the main graph, and leaves grouped
convolutions exact.
"""

from __future__ import annotations

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tests.support import judge

_TERMS_PER_ROUNDING = 8
_PRODUCTS = ("MatMul", "Gemm", "Conv")
_SPLITTER = np.float32(2**13 + 1)  # FP32 has 13 more significant bits than TF32


class _Nodes(list[NodeProto]):
    """A list of nodes. Calling it adds a node, and an operand that is not a name becomes a constant."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def __call__(self, op: str, *operands: object, output: str = "", **attributes: Any) -> str:
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        output = output or f"{self.prefix}::{len(self)}"
        self.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def _constant(self, values: object) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(values)))


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _with_tf32_operands(node: NodeProto) -> list[NodeProto]:
    """Round both operands by Veltkamp's splitting, which keeps 11 significant bits and FP32's range."""
    add = _Nodes(node.output[0])
    for position in (0, 1):
        scaled = add("Mul", node.input[position], _SPLITTER)
        node.input[position] = add("Sub", scaled, add("Sub", scaled, node.input[position]))
    return [*add, node]


def _with_fp16_sums(node: NodeProto, kernel: tuple[int, ...]) -> list[NodeProto]:
    """Return a Loop that multiplies a few terms at a time, and rounds the running sum after each step."""
    add, body, attributes = _Nodes(node.output[0]), _Nodes(f"{node.output[0]}::body"), _attributes(node)
    first, second = node.input[:2]
    op, axes, step = "MatMul", (-1, -2), _TERMS_PER_ROUNDING
    if node.op_type == "Conv":
        op, axes, step = "Conv", (1, 1), max(_TERMS_PER_ROUNDING // math.prod(kernel[2:]), 1)
    if attributes.get("transA"):
        first = add("Transpose", first)
    if attributes.get("transB"):
        second = add("Transpose", second)

    index, go_on, total = (f"{body.prefix}::{name}" for name in ("index", "go_on", "total"))
    start = body("Mul", index, [step])
    end = body("Add", start, [step])
    parts = [body("Slice", operand, start, end, [axis]) for operand, axis in zip((first, second), axes, strict=True)]
    summed = body("Add", total, body(op, *parts, **(attributes if op == "Conv" else {})))
    rounded = body("Cast", body("Cast", summed, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    declare = helper.make_tensor_value_info
    inputs = [declare(index, TensorProto.INT64, []), declare(go_on, TensorProto.BOOL, [])]
    inputs.append(declare(total, TensorProto.FLOAT, None))
    outputs = [declare(body("Identity", go_on), TensorProto.BOOL, []), declare(rounded, TensorProto.FLOAT, None)]

    terms = add("Gather", add("Shape", first), np.int64(axes[0]))
    steps = add("Div", add("Add", terms, np.int64(step - 1)), np.int64(step))
    result = add("Loop", steps, np.True_, np.float32(0), body=helper.make_graph(body, "sum", inputs, outputs))
    result = add("Mul", result, np.float32(attributes.get("alpha", 1)))
    for bias in filter(None, node.input[2:]):
        if op == "Conv":
            bias = add("Reshape", bias, [-1] + [1] * (len(kernel) - 2))
        result = add("Add", result, add("Mul", bias, np.float32(attributes.get("beta", 1))))
    add("Identity", result, output=node.output[0])
    return add


def _emulated(path: Path, tf32: bool) -> onnx.ModelProto:
    model = judge.load(path)
    graph, types = model.graph, judge.element_types(model.graph)
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    product_types = iter([types.get(node.output[0]) for node in graph.node if node.op_type in _PRODUCTS])
    judge.emulate(model)
    nodes = []
    for node in graph.node:
        product_type = next(product_types) if node.op_type in _PRODUCTS else None
        is_grouped = _attributes(node).get("group", 1) > 1
        if product_type == TensorProto.FLOAT16 and not is_grouped:
            nodes += _with_fp16_sums(node, shapes.get(node.input[1], (1, 1, 1, 1)))
        elif product_type == TensorProto.FLOAT and tf32 and not is_grouped:
            nodes += _with_tf32_operands(node)
        else:
            nodes.append(node)
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewritten.node)
    return model


def error(original: Path, converted: Path, feeds: list[judge.Feed], tf32: bool) -> float:
    """Return the root mean square, over the feeds, of the worst output's relative L2 error.

    The converted model must take FP32 inputs.
    """
    expected, _ = judge.run(original, feeds)
    with tempfile.TemporaryDirectory() as folder:
        session = judge.session(_emulated(converted, tf32), folder)
        actual = [session.run(None, feed) for feed in feeds]
    errors = []
    for wanted, found in zip(expected, actual, strict=True):
        pairs = zip(wanted, found, strict=True)
        errors.append(max(judge.relative_error(a, b) if a.shape == b.shape else math.inf for a, b in pairs))
    return float(np.sqrt(np.mean(np.square(errors))))


if __name__ == "__main__":
    original, converted, samples = map(Path, sys.argv[1:4])
    feeds = judge.samples(samples)[: int(sys.argv[4])]
    print(json.dumps({"error": error(original, converted, feeds, tf32=sys.argv[5] == "tf32")}))
