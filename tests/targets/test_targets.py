import numpy as np
import onnx
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import dense, low_nodes, measure, parse, reasons, rows, split

IMAGES = {"x": Draw().normal(4, 2, 8, 8)}


def cnn(pool, opset=17):
    text = f"""g (float[1,2,8,8] x) => (float[1,2,4,4] y) {{
        [conv] h = Conv <pads = [1, 1, 1, 1]> (x, w)  [pool] y = {pool} <kernel_shape = [2, 2], strides = [2, 2]> (h) }}"""
    return parse(text, {"w": Draw().kernel(2, 2, 3, 3)}, opset=opset)


def opset_of(result):
    return result.to_proto().opset_import[0].version


@pytest.mark.parametrize(("target", "is_low"), [("any", False), ("cuda", False), ("tensorrt", True)])
def test_a_node_goes_low_only_where_the_target_has_a_kernel(target, is_low):
    model = parse("g (float[1,16] x) => (float[1,16] y) { [odd] y = Atan (x) }")
    result = autocast.convert(model, rows(), target=target, op_types_to_include="Atan")
    assert ("odd" in low_nodes(result)) == is_low
    assert is_low or "CUDA provider has no FP16 kernel for Atan" in reasons(result)["odd"]


def test_bf16_leaves_operators_that_the_schema_allows_but_cuda_lacks():
    text = "g (float[1,16] x) => (float[1,16] y) { [dense] h = MatMul (x, w)  [leak] y = LeakyRelu (h) }"
    result = autocast.convert(parse(text, {"w": Draw().matrix()}), rows(), low_precision_type="bf16")
    assert "dense" in low_nodes(result) and "no BF16 kernel" in reasons(result)["leak"]


def test_the_opset_rises_where_bf16_needs_it_and_nothing_is_lost():
    model = cnn("AveragePool", opset=11)
    model.metadata_props.add(key="k", value="v")
    result = autocast.convert(model, IMAGES, low_precision_type="bf16")
    assert opset_of(result) == 22 and "conv" in low_nodes(result)
    assert result.to_proto().metadata_props == model.metadata_props
    assert measure(model, result, split(IMAGES)).error < 0.05


def test_the_opset_stays_where_an_operator_would_lose_its_kernel(caplog):
    result = autocast.convert(cnn("MaxPool"), IMAGES, low_precision_type="bf16")
    assert opset_of(result) == 17 and "conv" in reasons(result)
    assert "'MaxPool' would have no kernel on ONNX Runtime's CUDA provider" in caplog.text
    for options in ({"opset": 22}, {"target": "tensorrt"}):
        assert "conv" in low_nodes(autocast.convert(cnn("MaxPool"), IMAGES, low_precision_type="bf16", **options))


def test_the_opset_flag_is_a_floor():
    assert [opset_of(autocast.convert(dense(), rows(), opset=opset)) for opset in (13, 21)] == [18, 21]


def test_raising_an_ir_3_model_does_not_make_its_weights_overridable():
    text = "g (float[1,16] x, float[16,16] w) => (float[1,16] y) { [dense] y = MatMul (x, w) }"
    model = parse(text, {"w": Draw().matrix()}, opset=9, ir_version=3)
    converted = autocast.convert(model, rows(), low_precision_type="bf16", keep_io_types=True).to_proto()
    assert [value.name for value in converted.graph.input] == ["x"]
    assert converted.graph.initializer[0].data_type == onnx.TensorProto.BFLOAT16


def test_bf16_keeps_large_values_that_fp16_cannot():
    result = autocast.convert(dense(), rows(scale=1e6), low_precision_type="bf16", tolerance=0.5)
    assert "first" in low_nodes(result)
    assert np.isfinite(result.report.error)


def test_an_unknown_target_is_refused_with_the_near_one():
    with pytest.raises(ValueError, match="Did you mean 'tensorrt'"):
        autocast.convert(dense(), rows(), target="tensorRT10")


@pytest.mark.parametrize("opset", [9, 11, 12])
def test_a_bf16_interface_brings_the_opset_that_can_cast_it(opset):
    result = autocast.convert(cnn("MaxPool", opset), IMAGES, low_precision_type="bf16")
    assert opset_of(result) == 13 and result.report.passed


def shrinking():
    text = 'g (float[1,2,8,8] x) => (float[1,2,2,2] y) { [conv] h = Conv (x, w)  y = Resize <mode = "nearest"> (h, scales) }'
    return parse(text, {"w": Draw().kernel(2, 2, 1, 1), "scales": np.float32([1, 1, 0.3, 0.3])}, opset=10)


def test_the_opset_stays_where_raising_it_would_change_the_model(caplog):
    result = autocast.convert(shrinking(), IMAGES, low_precision_type="bf16")
    assert opset_of(result) == 10 and result.report.error == 0
    assert "converter may change" in caplog.text


def test_a_forced_opset_that_changes_the_model_is_never_passed_off(caplog):
    autocast.convert(shrinking(), IMAGES, opset=13, verify_samples=0)
    assert "With --opset 13, ONNX's converter may change" in caplog.text
    with pytest.raises(autocast.ToleranceError, match="Even in FP32"):
        autocast.convert(shrinking(), IMAGES, opset=13)


@pytest.mark.parametrize(
    ("opset", "formula", "side"),
    [
        (9, 'Upsample <mode = "linear"> (h, scales)', 16),
        (10, 'Resize <mode = "linear"> (h, scales)', 16),
        (11, "Hardmax <axis = 1> (h)", 8),
    ],
)
def test_an_operator_that_later_opsets_redefine_keeps_its_meaning_without_verification(opset, formula, side):
    text = f"g (float[1,2,8,8] x) => (float[1,2,{side},{side}] y) {{ h = Conv (x, w)  y = {formula} }}"
    model = parse(text, {"w": Draw().kernel(2, 2, 1, 1), "scales": np.float32([1, 1, 2, 2])}, opset=opset)
    result = autocast.convert(model, IMAGES, low_precision_type="bf16", verify_samples=0)
    assert measure(model, result, [{"x": IMAGES["x"][:1]}]).error < 0.02


@pytest.mark.skipif(onnx.__version__.startswith(("1.21", "1.22", "1.23")), reason="onnx flattens it from 1.24")
def test_a_decision_that_the_new_opset_flattens_is_still_verified():
    text = "g (float[1,2,8,8] x) => (float[1,2,8,8] y) { h = Conv (x, w)  u = Hardmax <axis = 1> (h)  [last] y = Conv (u, w) }"
    result = autocast.convert(parse(text, {"w": Draw().kernel(2, 2, 1, 1)}, opset=11), IMAGES, opset=13)
    assert result.report.passed and "last" in low_nodes(result)


def test_a_model_without_the_default_opset_converts():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["ai.onnx.ml": 1]>
        g (float[B,2] x) => (float[B,2] y) { y = ai.onnx.ml.Scaler <offset = [1.0, 2.0], scale = [1.0, 2.0]> (x) }""")
    result = autocast.convert(model, rows(width=2))
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert result.report.passed


def test_a_scan_of_opset_8_converts_to_bf16(caplog):
    text = """g (float[1,2] start, float[1,3,2] x) => (float[1,2] y) {
        y = Scan ("", start, x) <num_scan_inputs = 1, body = b (float[2] s, float[2] row) => (float[2] next) { next = Add (s, row) }> }"""
    data = {"start": np.ones((1, 2)), "x": np.ones((1, 3, 2))}
    assert autocast.convert(parse(text, opset=8, ir_version=3), data, low_precision_type="bf16").report.passed
    assert "Export the model at opset 13" in caplog.text


def test_a_form_that_the_builder_refuses_stays_fp32_and_the_plain_form_does_not():
    weights = {
        "w": Draw().normal(1, 8, 2),
        "r": Draw().normal(1, 8, 2),
        "lengths": np.int32([3]),
        "p": Draw().normal(1, 6),
    }
    for inputs, is_low in (("x, w, r", True), ("x, w, r, , lengths, , , p", False)):
        model = parse(
            f"g (float[3,1,2] x) => (float[3,1,1,2] y) {{ [cell] y = LSTM <hidden_size = 2> ({inputs}) }}", weights
        )
        assert ("cell" in low_nodes(autocast.convert_to_f16(model, target="tensorrt"))) == is_low
