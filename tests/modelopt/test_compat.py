"""What ModelOpt's users rely on: quantized models, plugins and custom rules."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, quantize_dynamic, quantize_static

import autocast
from tests.cases.kit import Draw
from tests.support.commands import cli
from tests.support.models import SAMPLE, SAMPLE_DATA, dense, low_nodes, measure, parse, rows, run, split, types, weight
from tests.support.readers import Reader

FP32, FP16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
IMAGES = {"x": Draw(1).normal(16, 3, 8, 8)}


@pytest.fixture(params=[False, True], ids=["per tensor", "per channel"])
def quantized(request, tmp_path):
    d = Draw()
    text = """g (float[1,3,8,8] x) => (float[1,10] y) {
        [conv1] a = Conv (x, k1, b1)  r = Relu (a)  [conv2] b = Conv (r, k2, b2)  f = Flatten (b)  [head] y = Gemm (f, w) }"""
    weights = {"k1": d.kernel(8, 3, 3, 3), "k2": d.kernel(4, 8, 3, 3), "b1": d.normal(8), "b2": d.normal(4)}
    onnx.save(parse(text, {**weights, "w": d.matrix(64, 10)}, opset=17), tmp_path / "m.onnx")
    options = {"quant_format": QuantFormat.QDQ, "per_channel": request.param, "nodes_to_exclude": ["head"]}
    quantize_static(tmp_path / "m.onnx", tmp_path / "q.onnx", Reader(split(IMAGES)), **options)
    return onnx.load(tmp_path / "q.onnx")


def casts_inside_groups(model):
    makers = {name: node for node in model.graph.node for name in node.output}
    pairs = [(makers[name], node) for node in model.graph.node for name in node.input if name in makers]
    outer = {value.name for value in (*model.graph.input, *model.graph.output)}
    return [
        (a.name, b.name)
        for a, b in pairs
        if (a.op_type, b.op_type) in (("DequantizeLinear", "Cast"), ("Cast", "QuantizeLinear"))
        and not outer & {*a.input, *b.output}
    ]


def test_a_statically_quantized_model_converts_with_its_groups_whole(quantized):
    converted = autocast.convert_to_f16(quantized)
    assert converted.opset_import[0].version == 19 and {"conv1", "head"} <= low_nodes(converted)
    assert casts_inside_groups(converted) == []
    assert run(converted, split(IMAGES)[0])[0].dtype == np.float32
    assert measure(quantized, converted, split(IMAGES)).error < 0.02  # some codes move by one step


def test_a_quantized_model_is_held_to_the_tolerance_by_convert(quantized):
    result = autocast.convert(quantized, IMAGES, tolerance=2e-3)
    assert measure(quantized, result, split(IMAGES)).error <= 2e-3
    assert "head" in low_nodes(result) and casts_inside_groups(result.to_proto()) == []


@pytest.mark.parametrize("scale", [1e-8, 3e-6])
def test_a_scale_that_the_format_cannot_hold_stays_exact(scale):
    text = """g (float[1,16] x) => (float[1,16] y) {
        w = DequantizeLinear (codes, scale)  [faint] h = MatMul (x, w)  n = LpNormalization (h)  [head] y = MatMul (n, v) }"""
    weights = {"codes": Draw().integers(-127, 127, 16, 16).astype(np.int8), "scale": np.array(scale, np.float32)}
    converted = autocast.convert_to_f16(parse(text, {**weights, "v": Draw().matrix()}, opset=19))
    assert weight(converted, "scale") == np.float32(scale)
    assert low_nodes(converted) & {"faint", "head"} == {"head"} and casts_inside_groups(converted) == []


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_what_a_quantized_graph_shows_of_its_ranges_is_heeded_without_data(kind, tmp_path):
    feeds = split(dict(np.load(SAMPLE_DATA)))[:20]
    if kind == "static":
        quantize_static(SAMPLE, tmp_path / "q.onnx", Reader(feeds))
    else:
        quantize_dynamic(SAMPLE, tmp_path / "q.onnx")
    source = onnx.load(tmp_path / "q.onnx")
    assert measure(source, autocast.convert_to_f16(source), feeds).error < 0.05


def test_a_model_that_amplifies_the_last_digit_is_still_equal_to_itself(caplog):
    # Fusing the Mul into a MatMul changes the last digit, and the Sin makes that the first.
    text = """g (float[1,16] x) => (float[1,16] y) <float a = {1.2345e6}> {
        h = MatMul (x, w)  m = Mul (h, a)  p = MatMul (m, w)  s = Sin (p)  [head] y = MatMul (s, v) }"""
    model = parse(text, {"w": Draw().matrix(), "v": Draw(1).matrix()})
    assert autocast.compare(model, model, rows()).error == 0
    result = autocast.convert(model, rows())
    assert result.report.passed and "head" in low_nodes(result)
    assert "amplifies the smallest rounding" in caplog.text


def test_it_is_equal_to_itself_where_the_probes_of_calibration_prevent_a_fusion():
    text = """g (float[1,16] x) => (float[1,16] y) <float two = {2}, float tiny = {1e-5}, float a = {1.2345e6}> {
        mean = ReduceMean <axes = [-1]> (x)  d = Sub (x, mean)  p = Pow (d, two)  v = ReduceMean <axes = [-1]> (p)
        e = Add (v, tiny)  r = Sqrt (e)  n = Div (d, r)  g = Mul (n, gain)  b = Add (g, gain)
        m = Mul (b, a)  y = Sin (m) }"""
    model = parse(text, {"gain": Draw().uniform(0.5, 1, 16)}, opset=17)
    assert autocast.compare(model, model, rows()).error == 0
    assert autocast.convert(model, rows()).report.passed


def with_plugins():
    text = """g (float[1,16] x) => (float[1,16] y) {
        [before] h = MatMul (x, w)  [one] a = trt.plugins.One (h, x)  [two] b = trt.plugins.Two (a)  [after] y = MatMul (b, w) }"""
    return parse(text, {"w": Draw().matrix()}, domain="trt.plugins")


def operand_types(model, name):
    node = next(node for node in model.graph.node if node.name == name)
    return [types(model)[value] for value in (*node.input, *node.output)]


def test_a_model_with_a_plugin_converts_around_it_and_says_what_was_not_possible(tmp_path):
    onnx.save(with_plugins(), tmp_path / "m.onnx")
    ended = cli("--onnx_path", tmp_path / "m.onnx")
    assert (
        ended.code == 0
        and "NOT VERIFIED" in ended.out
        and "covered only the nodes that do not depend on that" in ended.err
    )
    converted = onnx.load(tmp_path / "m.fp16.onnx")
    onnx.checker.check_model(converted, full_check=True)
    assert {"before", "after"} <= low_nodes(converted) and operand_types(converted, "one") == [FP32] * 3


def test_every_plugin_precision_counts_and_beats_the_exclusions():
    precision = ["One:[fp16,fp32]:[fp16]", "Two:fp16"]
    converted = autocast.convert(
        with_plugins(), rows(), trt_plugins_precision=precision, nodes_to_exclude="two"
    ).to_proto()
    assert operand_types(converted, "one") == [FP16, FP32, FP16] and operand_types(converted, "two") == [FP16] * 2


@pytest.mark.parametrize(
    ("entry", "words"),
    [("One:[fp16,fp16,fp16]:[fp16]", "2 inputs"), ("One:half", "cannot read"), ("One:bf16", "one 16-bit type")],
)
def test_a_wrong_plugin_precision_is_refused(entry, words):
    with pytest.raises(ValueError, match=words):
        autocast.convert(with_plugins(), rows(), trt_plugins_precision=entry)


def test_blocked_tensors_and_operators_stay_fp32():
    converted = autocast.convert_to_f16(with_plugins(), tensor_block_dict={"One": {"inp": [1], "out": [0]}})
    assert operand_types(converted, "one") == [FP16, FP32, FP32]
    for options in (
        {"tensor_block_dict": {"Tanh": {"inp": [0]}}},
        {"op_block_list": ["Tanh"]},
        {"nodes_to_exclude": ["be"]},
    ):
        assert operand_types(autocast.convert_to_f16(dense(), **options), "bend") == [FP32] * 2


def test_a_custom_rule_sees_node_protos():
    class KeepTanh(autocast.NodeRuleBase):
        def _check_inner(self, node):
            node.name = "a rule cannot change the model"
            return isinstance(node, onnx.NodeProto) and node.op_type == "Tanh"

    converted = autocast.convert_to_mixed_precision(dense(), calibration_data=rows(), custom_rule=KeepTanh())
    assert low_nodes(converted) & {"first", "bend", "second"} == {"first", "second"}


def test_the_two_functions_differ_in_their_default_interface():
    assert types(autocast.convert_to_mixed_precision(dense(), calibration_data=rows()))["x"] == FP16
    assert types(autocast.convert_to_f16(dense()))["x"] == FP32


def test_logs_can_go_to_a_file(tmp_path):
    autocast.configure_logging("warning", tmp_path / "logs" / "run.log")
    autocast.convert(dense(), rows(), nodes_to_exclude="absent")
    assert "matches no node" in (tmp_path / "logs" / "run.log").read_text()
