"""What NVIDIA's compiler makes of a model: its kernels, and a roofline estimate of their time.

    python -m benchmarks.compiled SAMPLES ORIGINAL.onnx MODEL.onnx

The kernels, their tensors and their types are TensorRT-RTX's own, read from its verbose log. The time is an estimate
and no measurement: each kernel costs a launch, plus the longer of moving its bytes and doing its multiply-adds, at the
data-sheet rates of a GeForce RTX 4090. It shares no code with the product's estimate, which it is there to check.
"""

from __future__ import annotations

import json
import math
import re
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from tests.support import judge

LAUNCH = 2e-6
BYTES_PER_SECOND = 1008e9
MACS_PER_SECOND = {"Half": 82.6e12, "BFloat16": 82.6e12, "Float": 41.3e12}  # FP32 at the rate of TF32
_WIDTHS = {"Half": 2, "BFloat16": 2, "Float": 4, "Int32": 4, "Int64": 8}
_NOT_KERNELS = ("noop", "signal", "wait", "shape_call")
_TENSOR = re.compile(r"Dimensions: \[([-\d,]*)\].*?Datatype: (\w+)")
_KERNEL = re.compile(
    r"Name: (?P<name>.*?), LayerType: (?P<kind>\w+), Inputs: (?P<inputs>.*?)(?:, Constants: (?P<weights>.*?))?, "
    r"Outputs: (?P<outputs>\[.*?\}\]|\[\])"
)


@dataclass
class Compiled:
    kernels: int = 0
    fused_attention: int = 0
    microseconds: float = 0.0


class _Tensor(NamedTuple):
    elements: int
    type: str


def estimate(log: list[str], multiply_adds: dict[str, float]) -> Compiled:
    total = Compiled()
    uncounted = dict(multiply_adds)
    for line in log:
        kernel = _KERNEL.match(line)
        if kernel is None or kernel["kind"].lower() in _NOT_KERNELS:
            continue
        work = sum(uncounted.pop(node, 0) for node in re.findall(r"\[ONNX Layer: (.*?)\]", line))
        total.kernels += 1
        total.fused_attention += "mha" in kernel["name"].lower()
        total.microseconds += 1e6 * _seconds(kernel, work)
    return total


def _seconds(kernel: re.Match[str], multiply_adds: float) -> float:
    inputs, weights, outputs = (_tensors(kernel[part]) for part in ("inputs", "weights", "outputs"))
    if not multiply_adds:  # a look-up reads no more of its table than it writes
        written = max((tensor.elements for tensor in outputs), default=0)
        weights = [_Tensor(min(tensor.elements, written), tensor.type) for tensor in weights]
    moved = sum(tensor.elements * _WIDTHS.get(tensor.type, 1) for tensor in (*inputs, *weights, *outputs))
    floats = [tensor for tensor in (*inputs, *weights) if tensor.type in MACS_PER_SECOND]
    largest = max(floats, default=_Tensor(0, "Float"))
    return LAUNCH + max(moved / BYTES_PER_SECOND, multiply_adds / MACS_PER_SECOND[largest.type])


def _tensors(text: str | None) -> list[_Tensor]:
    found = []
    for dimensions, kind in _TENSOR.findall(text or ""):
        found.append(_Tensor(math.prod(abs(int(size)) for size in dimensions.split(",") if size), kind))
    return found


def multiply_adds_by_node(original: Path, feed: judge.Feed) -> dict[str, float]:
    model = judge.load(original)
    heavy = [node for node in model.graph.node if node.op_type in judge.HEAVY]
    operands = {node.name: (node.op_type, *node.input[:2], node.output[0]) for node in heavy}
    names = sorted({name for _, *values in operands.values() for name in values})
    for name in names:
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}::shape"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(f"{name}::shape", onnx.TensorProto.INT64, [None]))
    with tempfile.TemporaryDirectory() as folder:
        found = judge.session(model, folder).run([f"{name}::shape" for name in names], feed)
    shapes = dict(zip(names, found, strict=True))
    return {node: judge.multiply_adds(op, shapes[a], shapes[b], shapes[y]) for node, (op, a, b, y) in operands.items()}


def compile_log(path: Path, feed: judge.Feed) -> list[str]:
    """The builder's log for the feed's shapes."""
    import tensorrt_rtx as trt

    lines: list[str] = []

    class Log(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            lines.extend(message.splitlines())

    log = Log()
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(path)):
        raise SystemExit(f"{path} does not parse: {parser.get_error(0).desc()}")
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        array = feed[tensor.name]
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[array.reshape(-1).tolist()] * 3)
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *[array.shape] * 3)
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        raise SystemExit(f"{path} does not build.")
    return lines


if __name__ == "__main__":
    samples, original, model = map(Path, sys.argv[1:])
    first = judge.samples(samples)[0]
    print(json.dumps(asdict(estimate(compile_log(model, first), multiply_adds_by_node(original, first)))))
