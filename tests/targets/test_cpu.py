import numpy as np
import onnx
import pytest
from onnx import TensorProto

import autocast
from tests.cases.kit import Draw
from tests.support.models import dense, parse, reasons, rows, run, split

FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16


def convert(model, data=None, **options):
    return autocast.convert(model, data, target="cpu", **options)


def fp32_weights(result):
    tensors = result.to_proto().graph.initializer
    return {tensor.name for tensor in tensors if tensor.data_type == FLOAT and np.prod(tensor.dims) > 1}


def error(model, result, data):
    """The plain CPU provider is the real target, so no emulation is needed."""
    both = [[run(each, feed)[0] for feed in split(data)] for each in (model, result.to_proto())]
    return np.linalg.norm(np.subtract(*both)) / np.linalg.norm(both[0])


def two_layers(between="g = Identity (h)", scale=1.0, opset=17, **weights):
    text = f"""g (float[1,64] x) => (float[1,64] y) {{
        [first] h = MatMul (x, a)  [between] {between}  [second] y = MatMul (g, b) }}"""
    return parse(text, {"a": Draw(1).normal(64, 64, scale=scale), "b": Draw(2).normal(64, 64), **weights}, opset=opset)


@pytest.mark.parametrize(("precision", "opset"), [("fp16", 11), ("fp16", 17), ("bf16", 11), ("bf16", 17)])
def test_only_casts_read_the_16_bit_weights(precision, opset):
    model, data = two_layers(opset=opset), rows(width=64)
    result = convert(model, data, low_precision_type=precision)
    graph = onnx.shape_inference.infer_shapes(result.to_proto(), strict_mode=True).graph
    assert not fp32_weights(result)
    assert [node.op_type for node in graph.node if {"a", "b"} & set(node.input)] == ["Cast", "Cast"]
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)} == {FLOAT}
    assert 0 < error(model, result, data) < 0.01


def test_the_report_claims_no_speed_and_no_16_bit_node():
    report = convert(dense(64), rows(width=64)).report.to_dict()
    assert report["passed"] and report["speed"] == [] and report["warnings"] == [] and report["trtexec"] is None
    assert (report["verification"]["tf32"], report["verification"]["accumulation"]) == (False, "fp32")
    assert {node["precision"] for node in report["nodes"]} == {"fp32"}
    assert report["reasons"] == []


def test_activations_beyond_fp16_keep_no_weight_in_fp32():
    model, data = two_layers(scale=1000), rows(width=64, scale=1000)
    result = convert(model, data)
    assert not fp32_weights(result) and error(model, result, data) < 0.001


@pytest.mark.parametrize(("scale", "heading"), [(1e6, "too large"), (1e-8, "too small")])
@pytest.mark.parametrize("data", [None, rows(width=64)])
def test_a_weight_that_does_not_fit_stays_fp32(scale, heading, data):
    result = convert(two_layers(scale=scale), data)
    assert fp32_weights(result) == {"a"} and reasons(result)["first"].startswith(heading)


def test_a_mask_that_hides_a_whole_row_is_neither_clamped_nor_infinite():
    model = two_layers("m = Add (h, mask)  g = Softmax (m)", mask=np.full(64, -1e30, np.float32))
    result = convert(model, rows(width=64))
    assert fp32_weights(result) == {"mask"} and error(model, result, rows(width=64)) < 0.001


def test_frequencies_keep_their_digits():
    between = "n = ReduceMax (x)  angle = Mul (n, frequencies)  s = Sin (angle)  g = Mul (h, s)"
    model = two_layers(between, frequencies=np.geomspace(1, 1e-3, 64).astype(np.float32))
    assert fp32_weights(convert(model, rows(width=64))) == {"frequencies"}


def test_a_shared_weight_is_stored_once_and_follows_an_excluded_reader():
    model = two_layers("g = MatMul (h, a)")
    assert [node.op_type for node in convert(model).to_proto().graph.node].count("Cast") == 2
    result = convert(model, nodes_to_exclude="between")
    assert fp32_weights(result) == {"a"} and reasons(result)["first"].startswith("tied")


def test_a_branch_reads_a_16_bit_weight_of_the_main_graph():
    between = """n = ReduceMax <keepdims = 0> (x)  c = IsNaN (n)  g = If (c) <
        then_branch = t () => (float[1,64] u) { u = Identity (row) },
        else_branch = e () => (float[1,64] v) { v = MatMul (h, inner) }>"""
    model = two_layers(between, inner=Draw(3).normal(64, 64), row=Draw(4).normal(1, 64))
    result = convert(model, rows(width=64))
    assert not fp32_weights(result) and error(model, result, rows(width=64)) < 0.001


@pytest.mark.parametrize("reader", ["MatMul (x, w)", "Gather (w, i)"])
def test_the_search_keeps_the_sensitive_weight_and_a_plan_replays_that(reader, tmp_path):
    """The weight's common offset cancels in the next layer, so only its last digits count."""
    text = f"""g (float[1,64] x, int64[1] i) => (float[1,64] y) {{
        [sensitive] h = {reader}  k = MatMul (h, differences)  l = MatMul (k, a)  y = MatMul (l, b) }}"""
    differences = np.eye(64, dtype=np.float32) - np.roll(np.eye(64, dtype=np.float32), 1, 0)
    weights = {"w": Draw(0).normal(64, 64) + 500, "a": Draw(1).normal(64, 64), "b": Draw(2).normal(64, 64)}
    model = parse(text, weights | {"differences": differences})
    data = rows(16, width=64) | {"i": np.arange(16)}
    result = convert(model, data)
    assert fp32_weights(result) == {"w"} and reasons(result)["sensitive"].startswith("tolerance")
    assert error(model, result, data) < 0.01
    assert str(result.report)

    result.plan.save(tmp_path / "plan.json")
    assert autocast.convert(model, plan=tmp_path / "plan.json").to_proto() == result.to_proto()


def test_a_tolerance_that_no_rounding_meets_gives_fp32_and_a_warning():
    result = convert(two_layers(), rows(width=64), tolerance=1e-5)
    assert fp32_weights(result) == {"a", "b"} and "Few weights" in result.report.to_dict()["warnings"][0]


@pytest.mark.parametrize("option", [{"fuse": True}, {"force_io_types": True}, {"min_speedup": 1.2}])
def test_a_flag_about_16_bit_arithmetic_is_refused(option):
    with pytest.raises(autocast.UsageError, match="does not go with --target cpu"):
        convert(dense(), rows(), **option)
