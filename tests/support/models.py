"""Shorthand for building small models, and for reading results."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from autocast.config import Options
from autocast.measure import open_feeds
from autocast.runtime.providers import Backend
from tests.cases.kit import Draw, build, graphs
from tests.support import judge as yardstick

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
SAMPLE, SAMPLE_DATA = ROOT / "calib_samples" / "digits.onnx", ROOT / "calib_samples" / "digits.npz"


def parse(text, weights=None, **options):
    return build(text, weights or {}, **options)


def dense(width=16, batch=1, seed=0):
    """Two MatMuls around a Tanh. From a width of 32 its weights stay on disk."""
    d = Draw(seed)
    text = f"""g (float[{batch},{width}] x) => (float[{batch},{width}] y) {{
        [first] h = MatMul (x, w)  [bend] t = Tanh (h)  [second] y = MatMul (t, v)
    }}"""
    return parse(text, {"w": d.matrix(width, width), "v": d.matrix(width, width)})


def rows(count=8, width=16, scale=1.0, seed=1):
    return {"x": Draw(seed).normal(count, width, scale=scale)}


def write_dense(folder, width=16, name="m.onnx", **saving):
    """A model and its data, as files."""
    onnx.save(dense(width), folder / name, **saving)
    np.savez(folder / "c.npz", **rows(width=width))
    return folder / name, folder / "c.npz"


def reasons(result):
    """Each FP32 node's reason."""
    return {node["name"]: node["reason"] for node in result.report.to_dict()["nodes"] if node["reason"]}


def types(model):
    found = {}
    for graph in graphs(model.graph):
        found |= {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
        found |= {t.name: t.data_type for t in graph.initializer}
    return found


def low_nodes(model):
    """The nodes that write a 16-bit tensor, read from the model itself."""
    model = model if isinstance(model, onnx.ModelProto) else model.to_proto()
    known = types(model)
    nodes = (node for graph in graphs(model.graph) for node in graph.node)
    return {n.name for n in nodes if any(known.get(name) in (10, 16) for name in n.output)}


def weight(model, name):
    return onnx.numpy_helper.to_array(next(t for t in model.graph.initializer if t.name == name))


def session(model, options=None):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feed):
    """On the plain CPU provider, with the feed narrowed where the model takes FP16."""
    runner = session(model)
    low = {v.name for v in (*runner.get_inputs(), *runner.get_overridable_initializers()) if "float16" in v.type}
    return runner.run(None, {name: a.astype(np.float16) if name in low else a for name, a in feed.items()})


def measure(original, converted, feeds):
    """The verdict of the yardstick, which shares no code with the product."""
    converted = converted if isinstance(converted, onnx.ModelProto) else converted.to_proto()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / name for name in ("original.onnx", "converted.onnx")]
        for model, path in zip((original, converted), paths, strict=True):
            onnx.save(model, path)
        return yardstick.judge(*paths, feeds)


def split(data):
    return [{name: array[i : i + 1] for name, array in data.items()} for i in range(len(next(iter(data.values()))))]


def outputs(model, feeds):
    """For each feed, the model's outputs with true 16-bit rounding, by the yardstick."""
    model = model if isinstance(model, onnx.ModelProto) else model.to_proto()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder) / "model.onnx")
        return yardstick.run(Path(folder) / "model.onnx", feeds)[0]


def halved(model, **replaced):
    """Another converter's all-FP16 model, with some weights replaced."""
    result = onnx.ModelProto.FromString(model.SerializeToString())
    for graph in graphs(result.graph):
        for tensor in graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT:
                values = np.asarray(replaced.get(tensor.name, onnx.numpy_helper.to_array(tensor)), np.float16)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        for value in (*graph.input, *graph.output):
            tensor_type = (
                value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
            ).tensor_type
            if tensor_type.elem_type == onnx.TensorProto.FLOAT:
                tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return result


def warnings(report):
    return "\n".join(report.to_dict()["warnings"])


def worst_finding(report):
    return report.to_dict()["verification"]["findings"][0]


def read_feeds(graph, data, **options):
    return open_feeds(graph, data, Options.of(**options), Backend())
