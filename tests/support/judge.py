"""Measure a converted model against its FP32 original, as 16-bit hardware would run it.

ONNX Runtime's CPU provider computes most FP16 nodes in FP32 and drops the rounding between
them, so an overflow that ruins a model on a GPU is invisible there. The judge runs every node
in FP32 and rounds each tensor that the model declares as FP16 or BF16: 16-bit storage with
FP32 arithmetic inside a node. It is a yardstick, apart from the product on purpose.

low_macs and traffic count the main graph only. TASK names a figure of tasks.py, which sees what one
relative error is blind to.

    python -m tests.support.judge ORIGINAL CONVERTED SAMPLES [TASK]
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from benchmarks.tasks import TASKS

Feed = dict[str, np.ndarray]
LOW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOATS = (TensorProto.FLOAT, *LOW)
HEAVY = ("MatMul", "Gemm", "Conv", "ConvTranspose")
# These move no data on a GPU, or are folded away before a run.
FREE = ("Constant", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


@dataclass
class Verdict:
    error: float  # root mean square, over the feeds, of the worst float output's relative L2 error
    worst: float  # the same error on the worst feed
    mismatched: list[str]  # integer or boolean outputs that differ, and outputs of another shape
    inexact: list[str]  # outputs that differ at all
    low_macs: float  # share of MatMul, Gemm and Conv multiply-adds done in 16 bits
    traffic: float  # activation bytes written per run, casts included, over the original's
    casts: int  # Cast nodes to or from 16 bits
    size: float  # bytes of weights over the original's
    low_nodes: list[str]  # nodes with a 16-bit output
    task: str | None  # how well the model still does its job


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs(body)


def tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for graph in graphs(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def type_next_custom_output(model: onnx.ModelProto) -> bool:
    """ONNX cannot type a custom operator: assume its first output has its first input's type."""
    for graph in graphs(model.graph):
        types = element_types(graph)
        for node in graph.node:
            custom = node.domain not in ("", "ai.onnx", "ai.onnx.ml") and node.input
            if custom and not types.get(node.output[0]) and types.get(node.input[0]) in FLOATS:
                graph.value_info.append(helper.make_tensor_value_info(node.output[0], types[node.input[0]], None))
                return True
    return False


def forget_shapes(model: onnx.ModelProto) -> None:
    """Only element types are needed, and declared shapes may be stale."""
    for graph in graphs(model.graph):
        weights = {tensor.name for tensor in graph.initializer}
        for index, value in reversed(list(enumerate(graph.value_info))):
            if value.name in weights:
                del graph.value_info[index]
            elif value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")


def load(path: Path) -> onnx.ModelProto:
    """The model with functions inlined and types inferred."""
    model = onnx.load(path, load_external_data=False)
    forget_shapes(model)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    model = onnx.shape_inference.infer_shapes(model)
    while type_next_custom_output(model):
        model = onnx.shape_inference.infer_shapes(model)
    forget_shapes(model)
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def element_types(graph: onnx.GraphProto) -> dict[str, int]:
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
    return types | {t.name: t.data_type for t in graph.initializer}


def widen(type_: onnx.TypeProto) -> None:
    kind = type_.WhichOneof("value")
    if kind == "tensor_type" and type_.tensor_type.elem_type in LOW:
        type_.tensor_type.elem_type = TensorProto.FLOAT
    elif kind in ("sequence_type", "optional_type"):
        widen(getattr(type_, kind).elem_type)


def emulate(model: onnx.ModelProto) -> None:
    """Rewrite in place to FP32, with a rounding after each 16-bit tensor."""
    for tensor in tensors(model):
        if tensor.data_type in LOW:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for graph in reversed(list(graphs(model.graph))):  # bodies first: their parents copy them
        types, nodes = element_types(graph), []
        for node in graph.node:
            nodes.append(node)
            for attribute in node.attribute:
                if attribute.name in ("to", "dtype", "output_dtype", "output_datatype") and attribute.i in LOW:
                    attribute.i = TensorProto.FLOAT
            for index, name in enumerate(node.output):
                if types.get(name) in LOW and node.op_type != "Constant":
                    node.output[index] = f"{name}::exact"
                    nodes.append(helper.make_node("Cast", [f"{name}::exact"], [f"{name}::low"], to=types[name]))
                    nodes.append(helper.make_node("Cast", [f"{name}::low"], [name], to=TensorProto.FLOAT))
        rewritten = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(rewritten.node)
        for value in (*graph.input, *graph.value_info, *graph.output):
            widen(value.type)


def session(model: onnx.ModelProto, folder: str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    path = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=1 << 16)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def low_nodes(graph: onnx.GraphProto) -> list[str]:
    types = element_types(graph)
    return [node.name for node in graph.node if any(types.get(name) in LOW for name in node.output)]


def multiply_adds(op: str, a: np.ndarray, b: np.ndarray, y: np.ndarray) -> float:
    """From the shapes of a heavy operator's two inputs and its output."""
    if op == "MatMul":
        return float(y.prod() * a[-1])
    if op == "Gemm":
        return float(a.prod() * y[-1])
    return float((y if op == "Conv" else a).prod() * b[1:].prod())


def run(path: Path, feeds: list[Feed]) -> tuple[list[list[np.ndarray]], dict]:
    """Outputs per feed, and what one run costs."""
    model = load(path)
    graph = model.graph
    types = {name: t for body in graphs(graph) for name, t in element_types(body).items()}
    names = [value.name for value in graph.output]
    cost: dict = {
        "outputs": names,
        "size": sum(len(t.raw_data) or t.ByteSize() for t in tensors(model)),
        "low_nodes": [name for body in graphs(graph) for name in low_nodes(body)],
        "casts": sum(
            n.op_type == "Cast" and (types.get(n.input[0]) in LOW or types.get(n.output[0]) in LOW)
            for g in graphs(graph)
            for n in g.node
        ),
    }
    varying = {value.name for value in graph.input} - {t.name for t in graph.initializer}
    written, heavy = [], []
    for node in graph.node:
        if varying.intersection(node.input) or any(a.HasField("g") for a in node.attribute):
            varying.update(node.output)
            if node.op_type not in FREE:
                written += [name for name in node.output if types.get(name) in FLOATS]
        if node.op_type in HEAVY:
            heavy.append((node.op_type, node.input[0], node.input[1], node.output[0]))
    emulate(model)
    measured = sorted({*written, *(name for _, *used in heavy for name in used)})
    for name in measured:
        graph.node.append(helper.make_node("Shape", [name], [f"{name}::shape"]))
        graph.output.append(helper.make_tensor_value_info(f"{name}::shape", TensorProto.INT64, [None]))

    def rounded(name: str, array: np.ndarray) -> np.ndarray:
        if types.get(name) not in LOW:
            return array
        with np.errstate(over="ignore"):
            return array.astype(helper.tensor_dtype_to_np_dtype(types[name])).astype(np.float32)

    with tempfile.TemporaryDirectory() as folder:
        runner = session(model, folder)
        results = [runner.run(None, {k: rounded(k, v) for k, v in feed.items()}) for feed in feeds]
        del runner  # Windows removes no file that is mapped
    shape = dict(zip(measured, results[0][len(names) :], strict=True))
    cost["traffic"] = sum(float(shape[n].prod()) * (2 if types[n] in LOW else 4) for n in written)
    cost["macs"] = cost["low_macs"] = 0.0
    for op, a, b, y in heavy:
        macs = multiply_adds(op, shape[a], shape[b], shape[y])
        cost["macs"] += macs
        cost["low_macs"] += macs * (types.get(y) in LOW)
    return [result[: len(names)] for result in results], cost


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Infinite where a finite value became inf or NaN."""
    finite = np.isfinite(expected)
    if expected.size and not finite.any():
        raise ValueError("the original's output has no finite value to compare with")
    expected, actual = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    if not np.isfinite(actual).all():
        return float("inf")
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def judge(original: Path, converted: Path, feeds: list[Feed], task: str | None = None) -> Verdict:
    onnx.checker.check_model(converted, full_check=True)
    expected, before = run(original, feeds)
    actual, after = run(converted, feeds)
    if before["outputs"] != after["outputs"]:
        raise ValueError(f"outputs changed from {before['outputs']} to {after['outputs']}")
    errors, mismatched, inexact = np.zeros(len(feeds)), set(), set()
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        for name, a, b in zip(before["outputs"], want, got, strict=True):
            a, b = (np.concatenate([np.ravel(x) for x in v]) if isinstance(v, list) else v for v in (a, b))
            if np.array_equal(a, b):
                continue
            inexact.add(name)
            if a.shape != b.shape or a.dtype.kind != "f":
                mismatched.add(name)
            if a.dtype.kind == "f":
                errors[index] = max(errors[index], relative_error(a, b) if a.shape == b.shape else np.inf)
    return Verdict(
        float(np.sqrt(np.mean(errors**2))),
        float(errors.max()),
        sorted(mismatched),
        sorted(inexact),
        after["low_macs"] / max(after["macs"], 1),
        after["traffic"] / max(before["traffic"], 1),
        after["casts"],
        after["size"] / max(before["size"], 1),
        after["low_nodes"],
        TASKS[task](expected, actual) if task else None,
    )


def samples(path: Path) -> list[Feed]:
    if path.is_dir():
        return [dict(np.load(file)) for file in sorted(path.glob("*.npz"))]
    arrays = dict(np.load(path))
    return [{k: v[i : i + 1] for k, v in arrays.items()} for i in range(len(next(iter(arrays.values()))))]


if __name__ == "__main__":
    original, converted, evaluation = map(Path, sys.argv[1:4])
    print(json.dumps(asdict(judge(original, converted, samples(evaluation), *sys.argv[4:]))))
