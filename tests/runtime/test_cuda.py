"""What ONNX Runtime's real CUDA provider makes of results. It runs on stand-ins, so no value is computed."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import autocast
from autocast.plan import Reason
from benchmarks import cuda_graph, renew_targets
from tests.cases import field, flow, numeric, structure, unseen  # noqa: F401  (importing a theme registers its cases)
from tests.cases.kit import CASES, Draw, graphs
from tests.support.blocks import BLOCK_TOKENS, GELU_SPELLINGS, NORM_SPELLINGS, encoder, stack
from tests.support.graphs import chain, inputs
from tests.support.models import dense, halved, parse, rows, split

STAND_INS = Path(os.environ.get("LD_LIBRARY_PATH", ""))
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(STAND_INS.name != "stand-ins", reason="run make test-cuda")]
FORMATS = pytest.mark.parametrize("low", ["fp16", "bf16"])


def saved(model, path):
    onnx.save(model if isinstance(model, onnx.ModelProto) else model.to_proto(), path)
    return path


def placed(model, tmp_path):
    return cuda_graph.estimate(saved(model, tmp_path / "m.onnx"), split(BLOCK_TOKENS)[0])


def on_the_cpu(model, tmp_path):
    """The names of the nodes that the provider leaves to the CPU."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    loaded = ort.InferenceSession(
        saved(model, tmp_path / "m.onnx"), options, ["CUDAExecutionProvider"], enable_fallback=0
    )
    assert "CUDAExecutionProvider" in loaded.get_providers()
    parts = [part for part in loaded.get_provider_graph_assignment_info() if part.ep_name == "CPUExecutionProvider"]
    return {node.name for part in parts for node in part.get_nodes()}


@FORMATS
@pytest.mark.parametrize("name", CASES)
def test_every_result_loads_and_moves_no_node_to_the_cpu(name, low, tmp_path):
    case = CASES[name]()
    if any(node.op_type == "RNN" for node in case.model.graph.node):
        pytest.skip("its kernel takes a GPU's memory as it loads")
    result = autocast.convert(case.model, case.calibration, low_precision_type=low)
    originals = {node.name for graph in graphs(case.model.graph) for node in graph.node}
    assert on_the_cpu(result, tmp_path) & originals <= on_the_cpu(case.model, tmp_path)


@pytest.mark.parametrize(("low", "stream"), [("fp16", 1), ("fp16", 1e5), ("bf16", 1)])
@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(("norm", "gelu"), list(zip(NORM_SPELLINGS, itertools.cycle(GELU_SPELLINGS))))
def test_each_norm_and_gelu_is_one_kernel_with_no_cast_around_it(norm, gelu, opset, low, stream, tmp_path):
    model = stack(norm, gelu, stream, opset)
    result = autocast.convert(model, BLOCK_TOKENS, low_precision_type=low, target="cuda", keep_io_types=True)
    found = placed(result, tmp_path)
    assert result.report.passed and found.casts == 2 and found.kernels <= 15, found.operators


@FORMATS
@pytest.mark.parametrize("norm", ["rms by division", "rms by one over", "layer"])
def test_every_way_to_split_a_norm_or_keep_it_in_fp32_loads(norm, low, tmp_path):
    model = stack(norm, opset=13)
    plan = autocast.convert(model, BLOCK_TOKENS, low_precision_type=low).plan
    edits = [
        ["make_n0"],
        ["first"],
        ["first", "make_n0"],
        ["make_n0v"],
        ["make_n0p", "make_n0v", "make_n0e", "make_n0s"],
    ]
    edits += [[*edits[-1], "make_n0n"], [*edits[-1], "make_n0n", "make_n0"], [*edits[-1], "make_n0n", "first"]]
    for names in edits:
        result = autocast.convert(model, plan=replace(plan, fp32=dict.fromkeys(names, Reason("mine"))))
        assert not on_the_cpu(result, tmp_path), names


@pytest.mark.parametrize("options", [{}, {"low_precision_type": "bf16"}, {"fuse": True}], ids=str)
@pytest.mark.parametrize(
    "model", [stack("rms by reciprocal", "tanh"), stack(), encoder()], ids=["rms", "layer", "attention"]
)
def test_the_estimate_counts_the_kernels_of_the_providers_own_graph(model, options, tmp_path):
    result = autocast.convert(model, BLOCK_TOKENS, target="cuda", keep_io_types=True, **options)
    (said,) = result.report.to_dict()["speed"]
    kernels = {"before": placed(model, tmp_path).kernels, "after": placed(result, tmp_path).kernels}
    assert said["kernels"] == pytest.approx(kernels, abs=1)


@pytest.mark.parametrize(
    "after",
    [
        "n = BatchNormalization (c, vector, vector, vector, vector)",
        "m = Mul (c, channels) \n n = Add (m, channels)",
        "m = Mul (c, with_batch) \n n = BatchNormalization (m, vector, vector, vector, vector)",
        "n = Mul (c, scalar)",
        "n = Add (c, scalar)",
        "n = Mul (c, one_entry)",
        "n = Mul (channels, c)",
        "n = Mul (c, vector)",
        "m = Mul (c, channels) \n n = Add (m, c)",
    ],
)
def test_the_originals_estimate_leaves_out_what_the_provider_folds_into_a_conv(after, tmp_path):
    shapes = {"vector": [4], "channels": [4, 1, 1], "with_batch": [1, 4, 1, 1], "scalar": [], "one_entry": [1]}
    constants = {name: np.full(shape, 1.5, np.float32) for name, shape in shapes.items() if name in after}
    text = f"g (float[1,4,4,4] x) => (float[1,4,4,4] y) {{ c = Conv (x, k) \n {after} \n r = Relu (n) \n y = Conv (r, l) }}"
    model = parse(text, constants | {"k": Draw().kernel(4, 4, 1, 1), "l": Draw().kernel(4, 4, 1, 1) / 2})
    feed = {"x": np.random.default_rng(0).normal(size=(1, 4, 4, 4)).astype(np.float32)}
    (said,) = autocast.convert(model, feed, target="cuda").report.to_dict()["speed"]
    assert said["kernels"]["before"] == cuda_graph.estimate(saved(model, tmp_path / "m.onnx"), feed).kernels


def test_the_table_of_kernels_is_the_providers():
    stored = json.loads((renew_targets.FOLDER / "cuda.json").read_text())
    renewed = renew_targets.cuda_table()
    claimed, found = (table["kernels"] | table["added"] for table in (stored, renewed))
    if renewed["version"] == stored["version"]:
        assert claimed == {op: types for op, types in found.items() if types}
    assert [(op, name) for op, types in claimed.items() for name in types if name not in found[op]] == []


def test_a_device_verifies_and_times_with_an_applications_options(monkeypatch):
    created, create = [], autocast.runtime.session.create_session

    def spy(model, settings, backend):
        created.append((settings, create(model, settings, backend)))
        return created[-1][1]

    monkeypatch.setattr("autocast.runtime.session.create_session", spy)
    model = chain(layers=400)  # too many nodes for the emulation to optimise
    autocast.compare(model, halved(model), inputs(1, 0), verify_on="cuda", tolerance=1e9, metric=lambda *_: 0)
    on_cuda = [(settings, loaded) for settings, loaded in created if "CUDAExecutionProvider" in loaded.get_providers()]
    assert len(on_cuda) >= 3  # the verdict, and both times
    for settings, loaded in on_cuda:
        assert settings.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        assert loaded.get_provider_options()["CUDAExecutionProvider"]["use_tf32"] == "1"


def test_a_missing_cudnn_is_named_and_not_blamed_on_the_data(tmp_path):
    shutil.copytree(STAND_INS, tmp_path / "libraries", ignore=shutil.ignore_patterns("libcudnn*"))
    model = parse("g (float[1,2,4,4] x) => (float[1,2,4,4] y) { y = Conv (x, k) }", {"k": Draw().kernel(2, 2, 1, 1)})
    command = [
        sys.executable,
        "-m",
        "autocast",
        "--onnx_path",
        saved(model, tmp_path / "m.onnx"),
        "--providers",
        "cuda",
    ]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path / "libraries")}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 2 and "cannot load cuDNN 9" in ended.stderr, ended.stderr


def test_tensorrt_runs_on_the_gpu_that_is_named(monkeypatch):
    chosen = []
    runtime = SimpleNamespace(cudaSetDevice=lambda number: chosen.append(number) or 101)
    monkeypatch.setattr("polygraphy.cuda.wrapper", lambda: SimpleNamespace(handle=runtime))
    monkeypatch.setattr("autocast.verify.verifier.require_tensorrt", lambda: None)
    with pytest.raises(autocast.ProviderError, match="trt:1: there is no such GPU"):
        autocast.convert(dense(), rows(), verify_on="trt:1")
    assert chosen == [1]
