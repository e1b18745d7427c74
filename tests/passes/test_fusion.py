"""Fusing into ONNX Runtime's own operators, and models that arrive with them."""

import json
import subprocess
import sys

import onnx
import pytest

import autocast
from autocast.runtime.child import Child
from autocast.runtime.fusers import run_fuser
from tests.cases.kit import Draw
from tests.support.blocks import BLOCK_TOKENS, encoder
from tests.support.models import low_nodes, measure, parse, reasons, rows, split

D = Draw()
FEEDS = split(BLOCK_TOKENS)


def ops(result):
    return {node.op_type for node in result.to_proto().graph.node}


def fuse(model=None, **options):
    return autocast.convert(model or encoder(), BLOCK_TOKENS, target="cuda", fuse=True, **options)


def speedup(result):
    return result.report.to_dict()["speed"][-1]["estimated_speedup"]


def test_a_fused_result_is_faster_and_true_to_the_unfused_original():
    plain, fused = autocast.convert(encoder(), BLOCK_TOKENS), fuse()
    assert "Fused " in str(fused.report)
    assert any("Attention" in op for op in ops(fused)) and speedup(fused) > 1.1 * speedup(plain)
    assert fused.report.passed and measure(encoder(), fused, FEEDS).worst < 0.01


def test_a_plan_replays_a_fused_conversion_in_another_process(here):
    onnx.save(encoder(), "m.onnx")
    fuse("m.onnx", save_plan="p.json", output_path="first.onnx")
    command = [
        sys.executable,
        "-m",
        "autocast",
        "--onnx_path",
        "m.onnx",
        "--plan",
        "p.json",
        "--output_path",
        "again.onnx",
    ]
    assert subprocess.run(command).returncode == 0 and json.loads((here / "p.json").read_text())["fuser"]
    assert (here / "again.onnx").read_bytes() == (here / "first.onnx").read_bytes()


def lose_an_input(model):
    model.graph.node[-1].input[0] = "nowhere"


def change_the_numbers(model):
    model.graph.node[-1].input[0] = "x"


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lose_an_input, "nothing makes it"), (change_the_numbers, "even in FP32")],
)
def test_a_fuser_that_goes_wrong_is_a_remark(damage, words, monkeypatch, caplog):
    def broken(name, path, model_type):
        fused = run_fuser("onnxruntime", path)
        damage(fused)
        return fused

    monkeypatch.setattr("autocast.passes.prepare.run_fuser", broken)
    result = fuse()
    assert result.report.passed and result.plan.fuser is None
    assert "Nothing was fused" in caplog.text and words in caplog.text


@pytest.mark.parametrize(
    ("library", "words"), [("raise KeyError('no pattern')", "KeyError"), ("import os; os._exit(9)", "exit code 9")]
)
def test_a_fuser_that_raises_or_crashes_is_a_model_error(here, monkeypatch, library, words):
    onnx.save(encoder(), "m.onnx")
    (here / "onnxscript.py").write_text(library)
    with Child(environment={"PYTHONPATH": str(here)}) as child, pytest.raises(autocast.ModelError, match=words):
        monkeypatch.setattr("autocast.runtime.fusers._child", child)
        run_fuser("onnxscript", here / "m.onnx")


def test_a_node_that_a_flag_names_is_not_fused_away():
    assert reasons(fuse(nodes_to_exclude="scores0"))["scores0"].startswith("excluded")


def test_nothing_is_fused_that_cannot_be_verified(caplog):
    assert fuse(verify_samples=0).plan.fuser is None and "must be verified" in caplog.text


def test_fusing_needs_a_target_that_is_onnx_runtime_and_its_extra(monkeypatch):
    with pytest.raises(autocast.UsageError, match="--target cuda or webgpu"):
        autocast.convert(encoder(), BLOCK_TOKENS, fuse=True)
    monkeypatch.setattr("autocast.runtime.fusers.find_spec", lambda name: None)
    with pytest.raises(autocast.UsageError, match="extra 'fuse'"):
        fuse()


@pytest.mark.parametrize("norm", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_rescaling_sees_through_skip_norms(norm):
    parameters = "gain, gain, bias" if norm == "SkipLayerNormalization" else "gain, bias"
    text = f"""g (float[1,8,32] x) => (float[1,8,32] y) {{ s0 = MatMul (x, w)  d0 = MatMul (x, v)
        n0, , , s1 = com.microsoft.{norm} (d0, s0, {parameters})  d1 = MatMul (n0, u)
        n1 = com.microsoft.{norm} (d1, s1, gain)  y = MatMul (n1, head) }}"""
    weights = {name: D.matrix(32, 32, 1e5) for name in "wvu"} | {
        "head": D.matrix(32, 32),
        "bias": D.normal(32, scale=3e4),
    }
    model = parse(text, weights | {"gain": D.uniform(0.5, 1.5, 32)}, domain="com.microsoft")
    result = autocast.convert(model, BLOCK_TOKENS, target="cuda")
    assert ops(result) == {"MatMul", norm} and not reasons(result) and measure(model, result, FEEDS).worst < 0.01


@pytest.mark.parametrize(
    "attributes",
    [
        'activation = "Relu"',
        'activation = "Clip", activation_params = [0.0, 0.7]',
        'activation = "LeakyRelu", activation_params = [0.3]',
        'activation = "HardSigmoid", activation_params = [0.3, 0.4]',
    ],
)
@pytest.mark.parametrize("summand", ["", ", x"])
def test_a_fused_conv_is_taken_apart(attributes, summand):
    text = f"g (float[1,4,3,3] x) => (float[1,4,3,3] y) {{ [dense] y = com.microsoft.FusedConv <{attributes}> (x, k, b{summand}) }}"
    model, data = (
        parse(text, {"k": D.kernel(4, 4, 1, 1), "b": D.normal(4)}, domain="com.microsoft"),
        {"x": D.normal(8, 4, 3, 3)},
    )
    result = autocast.convert(model, data)
    assert "dense" in low_nodes(result) and measure(model, result, split(data)).worst < 0.01
    assert (
        result.report.to_dict()["trtexec"] and autocast.convert(model, plan=result.plan).to_proto() == result.to_proto()
    )
    assert "FusedConv" in ops(autocast.convert(model, data, target="webgpu"))  # which has it in FP16


def test_a_fused_gemm_is_taken_apart():
    text = 'g (float[1,16] x) => (float[1,16] y) { [dense] y = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3> (x, w) }'
    model = parse(text, {"w": D.matrix()}, domain="com.microsoft")
    result = autocast.convert(model, rows())
    assert "dense" in low_nodes(result) and measure(model, result, split(rows())).worst < 0.01


def test_a_model_with_an_operator_that_tensorrt_lacks_gets_no_estimate_or_command_for_it():
    text = "g (float[1,16] x) => (float[1,16] y) { h = MatMul (x, w)  y = com.microsoft.QuickGelu (h) }"
    result = autocast.convert(parse(text, {"w": D.matrix()}, domain="com.microsoft"), rows(), low_precision_type="bf16")
    record = result.report.to_dict()
    assert ["CUDA" in entry["runtime"] for entry in record["speed"]] == [True] and record["trtexec"] is None
    assert not reasons(result)


def test_one_line_names_the_runtime_that_keeps_a_cnn_from_bf16(caplog):
    text = "g (float[1,4,4,4] x) => (float[1,4,3,3] y) { [dense] h = Conv (x, k)  y = MaxPool <kernel_shape = [2, 2]> (h) }"
    model, data = parse(text, {"k": D.kernel(4, 4, 1, 1)}, opset=13), {"x": D.normal(2, 4, 4, 4)}
    autocast.convert(model, data, low_precision_type="bf16")
    assert "'MaxPool' would have no kernel on ONNX Runtime's CUDA provider" in caplog.text
    assert "dense" in low_nodes(autocast.convert(model, data, low_precision_type="bf16", target="tensorrt"))


def test_the_summary_suggests_fusing_where_it_saves_much_time():
    model = encoder(layers=6)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert "--target cuda --fuse gains up to" in str(autocast.convert(model, BLOCK_TOKENS, batch_size=16384).report)
