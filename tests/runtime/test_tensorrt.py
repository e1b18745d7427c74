"""NVIDIA's own parser and builder, which TensorRT-RTX runs without a GPU. `make test-tensorrt` sets it up."""

import shlex
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import autocast
from autocast.runtime.tensorrt import EngineBuilder, ShapeRange
from autocast.targets.target import Runtime
from tests.cases.kit import Draw
from tests.support.commands import cli
from tests.support.models import SAMPLE, SAMPLE_DATA, dense, low_nodes, parse, reasons, rows
from tests.support.profiles import DECODER, LENGTHS, STEPS, flags_of

pytestmark = [
    pytest.mark.tensorrt,
    pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs the extra 'tensorrt'"),
]

MOBILE = parse(
    "g (float[1,16] x) => (float[1,16] y) { [dense] h = MatMul (x, w)  [swish] a = HardSwish (h)  [head] y = MatMul (a, w) }",
    {"w": Draw().matrix()},
    opset=22,
    ir_version=10,
)
BF16 = {"low_precision_type": "bf16", "target": "tensorrt", "check_build": True}


def build_of(result):
    return result.report.to_dict()["build"]


def test_the_sample_builds_and_its_kernels_are_counted(tmp_path):
    ended = cli("--onnx_path", SAMPLE, "-d", SAMPLE_DATA, "--check_build", "--output_path", tmp_path / "o.onnx")
    assert (
        ended.code == 0 and "TensorRT" in ended.out and "builds it: " in ended.out and " kernels, 0 fused" in ended.out
    )


def test_attention_is_reported_as_fused():
    text = """g (float[1,4,64,64] q, float[1,4,64,64] k, float[1,4,64,64] v) => (float[1,4,64,64] y) <float c = {0.125}> {
        t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul (q, t)  u = Mul (s, c)  p = Softmax (u)  y = MatMul (p, v) }"""
    data = {name: Draw(seed).normal(1, 4, 64, 64) for seed, name in enumerate("qkv")}
    assert build_of(autocast.convert(parse(text), data, check_build=True))["fused_attention"] == 1


def test_the_table_keeps_a_bf16_hard_swish_from_the_builder(caplog):
    result = autocast.convert(MOBILE, rows(), **BF16)
    assert (
        build_of(result)["builds"]
        and "no BF16 kernel" in reasons(result)["swish"]
        and "fails otherwise" not in caplog.text
    )


@pytest.mark.parametrize("names_the_node", [True, False])
@pytest.mark.parametrize("verify_samples", [None, 0])
def test_a_node_that_the_builder_refuses_goes_back_to_fp32(names_the_node, verify_samples, monkeypatch):
    monkeypatch.setattr(Runtime, "refuses", lambda *_: False)
    if not names_the_node:
        build = EngineBuilder.build
        monkeypatch.setattr(EngineBuilder, "build", lambda *arguments: replace(build(*arguments), refused_node=None))
    result = autocast.convert(MOBILE, rows(), verify_samples=verify_samples, op_types_to_include="HardSwish", **BF16)
    assert build_of(result)["builds"] and low_nodes(result) >= {"dense", "head"}
    assert "TensorRT" in reasons(result)["swish"] and "HardSwish" in reasons(result)["swish"]


def test_an_original_that_does_not_build_blames_nobody():
    text = "g (float[1,16] x) => (float[1] y) <int64[3] s = {1, 4, 4}> { [dense] h = MatMul (x, w)  m = Reshape (h, s)  y = Det (m) }"
    result = autocast.convert(parse(text, {"w": Draw().matrix()}), rows(), check_build=True)
    assert result.report.passed and "dense" in low_nodes(result) and build_of(result)["original_builds"] is False
    assert "does not build the original either" in str(result.report)


@pytest.mark.parametrize(("model", "feeds"), [(DECODER, STEPS), LENGTHS], ids=["decoder", "lengths"])
def test_the_printed_profile_builds(model, feeds, tmp_path):
    result = autocast.convert(model, feeds, output_path=tmp_path / "o.onnx", check_build=True)
    flags = flags_of(result)
    profile = {
        name: ShapeRange(*(flags[f"--{bound}Shapes"][name] for bound in ShapeRange._fields))
        for name in flags["--minShapes"]
    }
    assert build_of(result)["builds"] and EngineBuilder.find().build(tmp_path / "o.onnx", profile).refusal is None
    assert shlex.split(result.report.to_dict()["trtexec"])[1] == f"--onnx={tmp_path / 'o.onnx'}"


def test_fp32_arithmetic_costs_no_kernel(tmp_path):
    model, data = dense(256, batch=64), rows(64, 256)
    plain = autocast.convert(model, data, check_build=True)
    plan = replace(plain.plan, fp32_arithmetic=dict.fromkeys(["first", "second"], ""))
    widened = autocast.convert(model, plan=plan, check_build=True)
    assert "first" not in low_nodes(widened) and build_of(widened)["kernels"] == build_of(plain)["kernels"]
    assert {tensor.data_type for tensor in widened.to_proto().graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert np.isfinite(autocast.compare(model, widened, data).error)


def test_an_fp32_recurrence_after_a_16_bit_product_builds():
    text = """g (float[2,3,16] x) => (float[1,3,5] y) {
        [project] h = MatMul (x, m)  [recur] all, y = GRU <hidden_size = 5> (h, w, r) }"""
    d = Draw()
    model = parse(text, {"m": d.matrix(), "w": d.normal(1, 15, 16, scale=0.2), "r": d.normal(1, 15, 5, scale=0.2)})
    result = autocast.convert(model, d.normal(4, 2, 3, 16), nodes_to_exclude="recur", check_build=True)
    assert result.report.to_dict()["build"]["builds"] and "project" in low_nodes(result)
