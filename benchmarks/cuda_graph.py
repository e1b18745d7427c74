"""What ONNX Runtime's CUDA provider makes of a model: its fused kernels, and a roofline estimate of their time.

    python -m benchmarks.cuda_graph SAMPLES MODEL.onnx      # with benchmarks.stand_ins in LD_LIBRARY_PATH

The kernels and their types are the provider's own. The time is an estimate, at the rates of compiled.py.
It shares no code with the product's estimate, which it is there to check.
"""

from __future__ import annotations

import json
import math
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import onnx

from benchmarks.compiled import BYTES_PER_SECOND, LAUNCH, MACS_PER_SECOND
from tests.support import judge
from tests.support.judge import Feed, ort

VIEWS = ("Constant", "Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze")
ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention")


@dataclass
class Placed:
    kernels: int
    casts: int
    copies: int  # of floats to the host, as for a node that falls back to the CPU
    megabytes: float
    microseconds: float
    operators: dict[str, int]


def optimised(path: Path) -> onnx.ModelProto:
    """The graph that would run with the default options, without its weights."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath = f"{folder}/model.onnx"
        options.log_severity_level = 3
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        session = ort.InferenceSession(path, options, providers=["CUDAExecutionProvider"], enable_fallback=False)
        if "CUDAExecutionProvider" not in session.get_providers():
            raise SystemExit("The CUDA provider does not load. Put the stand-ins in LD_LIBRARY_PATH.")
        return onnx.load(f"{folder}/model.onnx", load_external_data=False)


def _shapes(path: Path, feed: Feed) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """Each tensor's shape and type in the model as written."""
    model = judge.load(path)
    types = judge.element_types(model.graph)
    sequences = {v.name for v in model.graph.value_info if v.type.HasField("sequence_type")}
    names = sorted({name for node in model.graph.node for name in (*node.input, *node.output) if name} - sequences)
    judge.emulate(model)
    for name in names:
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}::shape"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"{name}::shape", onnx.TensorProto.INT64, [None]))
    with tempfile.TemporaryDirectory() as folder:
        found = judge.session(model, folder).run([f"{name}::shape" for name in names], feed)
    return {name: tuple(map(int, shape)) for name, shape in zip(names, found, strict=True)}, types


def _multiply_adds(node: onnx.NodeProto, shape: dict[str, tuple[int, ...]]) -> float:
    kind = node.op_type.removeprefix("Fused").removeprefix("Nhwc")
    first, result = shape[node.input[0]], shape[node.output[0]]
    if kind in ("MatMul", "Gemm"):
        return math.sqrt(math.prod(first) * math.prod(shape[node.input[1]]) * math.prod(result) / _batch(node, shape))
    if kind in ("Conv", "ConvTranspose"):
        return math.prod(result if kind == "Conv" else first) * math.prod(shape[node.input[1]][1:])
    if kind in ATTENTION:  # over its own tokens; Microsoft's Attention also holds the three projections
        tokens = result[-2]
        projections = math.prod(first) * shape[node.input[1]][-1] if len(shape[node.input[1]]) == 2 else 0
        return 2 * math.prod(result) * tokens + projections
    return 0


def _batch(node: onnx.NodeProto, shape: dict[str, tuple[int, ...]]) -> int:
    """[b,m,k] x [b,k,n] -> [b,m,n] multiplies to b * (bmkn)^2, however they are transposed."""
    return min(math.prod(shape[name][:-2]) for name in node.input[:2])


def estimate(path: Path, feed: Feed) -> Placed:
    graph = optimised(path).graph
    shape, types = _shapes(path, feed)
    types |= {name: kind for name, kind in judge.element_types(graph).items() if kind}
    shape |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    total, operators = Placed(0, 0, 0, 0.0, 0.0, {}), Counter()
    for node in graph.node:
        inputs, outputs = [name for name in node.input if name], [name for name in node.output if name]
        if node.op_type == "Gemm" and outputs[0] not in shape:  # made of a MatMul, between two Reshapes
            shape[outputs[0]] = (*shape[inputs[0]][:-1], shape[inputs[1]][-1])
        for name in outputs:  # any other tensor that the optimiser made is like the node's first input
            shape.setdefault(name, shape.get(inputs[0], ()) if inputs else ())
            cast_to = [attribute.i for attribute in node.attribute if attribute.name == "to"]
            types.setdefault(name, [*cast_to, *map(types.get, inputs), 0][0])
        if node.op_type in VIEWS or not any(types.get(name) in judge.FLOATS for name in (*inputs, *outputs)):
            continue
        sizes = [math.prod(shape[name]) for name in (*inputs, *outputs)]
        if "Gather" in node.op_type or "Embed" in node.op_type or node.op_type == "Slice":  # these read what they write
            sizes = [min(size, math.prod(shape[outputs[0]])) for size in sizes]
        widths = [2 if types.get(name) in judge.LOW else 4 for name in (*inputs, *outputs)]
        moved = sum(size * width for size, width in zip(sizes, widths, strict=True))
        operators[node.op_type] += 1
        total.megabytes += moved / 1e6
        arithmetic = _multiply_adds(node, shape) / MACS_PER_SECOND["Half" if widths[0] == 2 else "Float"]
        total.microseconds += 1e6 * (LAUNCH + max(moved / BYTES_PER_SECOND, arithmetic))
    total.kernels, total.casts, total.copies = operators.total(), operators["Cast"], operators["MemcpyToHost"]
    total.operators = dict(operators.most_common())
    return total


if __name__ == "__main__":
    samples, model = map(Path, sys.argv[1:])
    print(json.dumps(asdict(estimate(model, judge.samples(samples)[0]))))
