"""The emulation follows the target's arithmetic inside a node."""

import json
import shutil

import numpy as np
import onnx
import pytest

import autocast
from autocast.graph.save import to_proto
from autocast.passes.normalize import load_graph
from autocast.targets.target import Arithmetic
from autocast.verify.emulation import emulate
from tests.cases.kit import Draw
from tests.support.graphs import chain, inputs
from tests.support.judge import relative_error
from tests.support.models import SAMPLE, SAMPLE_DATA, STORED, halved, low_nodes, parse, reasons, run


def summed_in_fp16(rows, columns, step=1):
    """The product with its running sum rounded after every ``step`` terms."""
    total = np.zeros((len(rows), columns.shape[1]), np.float16)
    for k in range(0, rows.shape[1], step):
        total = (total + np.float32(rows[:, k : k + step]) @ np.float32(columns[k : k + step])).astype(np.float16)
    return total.astype(np.float64)


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("terms", [64, 1024])
@pytest.mark.parametrize("form", ["MatMul", "Gemm", "Conv", "ConvTranspose"])
def test_the_noise_is_that_of_rounding_every_partial_sum(form, terms, level):
    x, w = np.float16(Draw().normal(32, terms) + level), np.float16(Draw(1).matrix(terms, 48) + level / terms)
    exact = np.float64(x) @ np.float64(w)
    true_error = np.linalg.norm(summed_in_fp16(x, w) - exact)

    is_matrix = form in ("MatMul", "Gemm")
    weight = {"MatMul": w, "Gemm": w.T, "Conv": w.T[..., None], "ConvTranspose": w[..., None]}[form]
    shape, attributes = "A,B" if is_matrix else "A,B,1", "<transB = 1>" if form == "Gemm" else ""
    model = parse(
        f"g (float16[{shape}] x) => (float16[{shape.replace('B', 'C')}] y) {{ y = {form} {attributes} (x, w) }}",
        {"w": weight},
    )
    graph = emulate(load_graph(model), Arithmetic(terms_per_rounding=1))
    (result,) = run(to_proto(graph.proto, graph.weights), {"x": np.float32(x if is_matrix else x[..., None])})
    assert 0.75 < np.linalg.norm(result.reshape(exact.shape) - exact) / true_error < 1.3


def test_the_noise_is_repeatable_and_allows_empty_tensors():
    model = parse("g (float[1,T,16] x) => (float[1,T,16] y) { y = MatMul (x, w) }", {"w": Draw().matrix()}, opset=9)
    feeds = [{"x": Draw().normal(1, length, 16)} for length in (5, 0)]
    first, second, other = (
        autocast.convert(model, feeds, target="webgpu", seed=seed).report.error for seed in (0, 0, 1)
    )
    assert first == second != other


@pytest.mark.parametrize(
    ("target", "overflows"), [("webgpu", True), ("cuda", True), ("any", True), ("tensorrt", False)]
)
def test_compare_sees_a_mean_whose_sum_overflows_on_the_target(target, overflows):
    model = parse("g (float[1,6400] x) => (float[1,1] y) { y = ReduceMean <axes = [1]> (x) }", opset=17)
    assert autocast.compare(model, halved(model), {"x": Draw().normal(4, 6400) + 20}, target=target).passed != overflows


def test_the_search_gives_fp32_arithmetic_where_accumulation_is_the_cause(tmp_path):
    model = chain()
    result = autocast.convert(model, inputs(16, 1), target="tensorrt", tolerance=0.002, save_plan=tmp_path / "p.json")
    converted = result.to_proto()
    assert result.report.passed and not reasons(result) and 0 < len(result.plan.fp32_arithmetic) < 24
    assert {tensor.data_type for tensor in converted.graph.initializer if tensor.dims} == {onnx.TensorProto.FLOAT16}
    assert autocast.compare(model, converted, inputs(16, 2), target="tensorrt", tolerance=0.002).passed
    assert autocast.convert(model, plan=tmp_path / "p.json").to_proto() == converted
    assert "compute in FP32 on 16-bit tensors" in str(result.report)


def test_a_plan_may_be_edited_to_ask_for_fp32_arithmetic(tmp_path):
    plan = json.loads(shutil.copy(STORED / "plan-2.json", tmp_path / "p.json").read_text())
    (tmp_path / "p.json").write_text(json.dumps(plan | {"fp32_arithmetic": {"dense_0": "mine"}}))
    assert "dense_0" not in low_nodes(autocast.convert(SAMPLE, SAMPLE_DATA, plan=tmp_path / "p.json"))
    (tmp_path / "p.json").write_text(json.dumps(plan | {"fp32_arithmetic": {"dense0": ""}}))
    with pytest.raises(autocast.UsageError, match="Did you mean 'dense_0'"):
        autocast.convert(SAMPLE, plan=tmp_path / "p.json")


@pytest.mark.parametrize("terms_per_rounding", [8, 16])
def test_the_noise_follows_channels_of_very_different_sizes_and_ignores_the_bias(terms_per_rounding):
    sizes = np.where(np.arange(512) % 64 == 0, 30, 1)
    x, w = np.float16(Draw().normal(64, 512) * sizes), np.float16(Draw(1).matrix(512, 48) / sizes[:, None])
    exact = np.float64(x) @ np.float64(w)
    true_error = np.linalg.norm(summed_in_fp16(x, w, terms_per_rounding) - exact)
    text = "g (float16[64,512] x) => (float16[64,48] y) { y = Gemm (x, w, bias) }"
    graph = load_graph(parse(text, {"w": w, "bias": np.float16([2] * 48)}))
    emulated = emulate(graph, Arithmetic(terms_per_rounding))
    (result,) = run(to_proto(emulated.proto, emulated.weights), {"x": np.float32(x)})
    assert 0.75 < np.linalg.norm(result - 2 - exact) / true_error < 1.3


def test_peaked_attention_has_as_few_roundings_as_it_has_large_weights():
    scores = np.float32(-(((np.arange(1024)[None] - np.arange(0, 1024, 8)[:, None]) / 4) ** 2))
    values = np.float16(Draw().normal(1024, 16, scale=0.3) + 1)
    weights = np.float16(np.exp(scores) / np.exp(scores).sum(-1, keepdims=True))
    real = relative_error(np.float64(weights) @ np.float64(values), summed_in_fp16(weights, values, 8))
    text = "g (float[128,1024] x) => (float[128,16] y) { p = Softmax (x)  y = MatMul (p, v) }"
    model = parse(text, {"v": np.float32(values)})
    predicted = autocast.compare(model, halved(model), {"x": scores.clip(-100)}, target="tensorrt").error
    assert real < predicted < 3 * real


def test_the_sums_are_those_of_the_target_the_gpu_and_the_format():
    def error(**options):
        return autocast.convert(chain(), inputs(16, 1), tolerance=1, **options).report.error

    assert error(target="cuda") < error(gpu="h100") < error(target="tensorrt") == error() < error(target="webgpu")
    assert error(low_precision_type="bf16") == error(low_precision_type="bf16", target="cuda")


def test_attention_over_many_keys_loses_its_smallest_terms():
    text = "g (float[1,2000] x) => (float[1,16] y) { p = Softmax (x)  y = MatMul (p, v) }"
    values = Draw().normal(2000, 16, scale=0.3) + 1
    scores = np.zeros((1, 2000), np.float32)
    scores[0, 1000] = 10
    weights = np.exp(scores[0]) / np.exp(scores).sum()
    running_sums = np.add.accumulate((weights[:, None] * values).astype(np.float16))
    real = relative_error(weights @ values, running_sums[-1].astype(np.float32))

    model = parse(text, {"v": values})
    predicted = autocast.compare(model, halved(model), {"x": scores}, target="webgpu").error
    assert real > 0.02 and real / 1.5 < predicted < real * 1.5
