"""Models as quantizers and exporters really write them."""

import numpy as np
import onnx
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.judge import relative_error
from tests.support.models import dense, halved, low_nodes, measure, outputs, parse, rows, run, types, weight

FP32, FP16, BF16 = 1, 10, 16
IMAGE = {"x": Draw(1).normal(1, 8, 16, 16)}


def conv(scale=1e-3, dead=(), bias=False, after="y = Relu (h)", **more):
    text = f"""g (float[1,8,16,16] x) => (float[1,16,14,14] y) <float x_scale = {{0.03}}, int8 zero = {{0}}> {{
        q = QuantizeLinear (x, x_scale, zero)  xf = DequantizeLinear (q, x_scale, zero)
        wf = DequantizeLinear <axis = 0> (codes, w_scale)  {"b = DequantizeLinear <axis = 0> (b_codes, b_scale)" * bias}
        [dense] h = Conv (xf, wf {", b" * bias})  {after} }}"""
    d = Draw()
    weights = {
        "codes": d.integers(-127, 128, 16, 8, 3, 3).astype(np.int8),
        "w_scale": d.uniform(0.5, 2, 16) * np.float32(scale),
    }
    weights["w_scale"][: len(dead)] = dead
    if bias:
        weights |= {
            "b_scale": weights["w_scale"] * np.float32(0.03),
            "b_codes": d.integers(-90_000, 90_000, 16).astype(np.int32),
        }
    return parse(text, weights | more, opset=19, ir_version=9)


def whole(model, **options):
    """The result, which must be valid, with its quantized operator in 16 bits and no Cast before it."""
    converted = autocast.convert_to_f16(model, **options)
    onnx.checker.check_model(converted, full_check=True)
    makers = {name: node.op_type for node in converted.graph.node for name in node.output}
    (operator,) = (node for node in converted.graph.node if node.name == "dense")
    assert "dense" in low_nodes(converted) and "Cast" not in [makers.get(name) for name in operator.input]
    return converted


def test_dead_channels_keep_a_positive_scale_and_their_group_in_16_bits():
    model = conv(dead=[7e-15, 3e-7])
    converted = whole(model)
    assert weight(converted, "w_scale").min() > 0 and measure(model, converted, [IMAGE]).error < 0.01


def test_a_tiny_channel_that_is_enlarged_later_stays_exact_and_the_warning_says_why(caplog):
    gain = np.ones((16, 1, 1), np.float32)
    gain[0] = 1e4
    converted = autocast.convert_to_f16(conv(dead=[9e-8], after="y = Mul (h, gain)", gain=gain))
    assert "dense" not in low_nodes(converted) and weight(converted, "w_scale")[0] == np.float32(9e-8)
    assert "'quantization scale'. --low_precision_type bf16" in caplog.text


def test_an_integer_bias_with_a_small_scale_is_stored_as_it_is_used():
    model = conv(2e-4, bias=True)
    converted = whole(model)
    assert "b_codes" not in types(converted) and measure(model, converted, [IMAGE]).error < 0.01
    assert autocast.convert(model, IMAGE, tolerance=0.02).report.to_dict()["totals"]["low_share"] == 1


REQUANTIZED = "r = QuantizeLinear ({}, y_scale, zero)  y = DequantizeLinear (r, y_scale, zero)"
ENDINGS = [
    REQUANTIZED.format("h"),
    "p = Relu (h)  " + REQUANTIZED.format("p"),
    "p = Clip (h, zero_float)  p2 = Identity (p)  " + REQUANTIZED.format("p2"),
    "p = Sigmoid (h)  " + REQUANTIZED.format("p"),
    "p = Relu (h)  m = MaxPool <kernel_shape = [1, 1]> (p)  " + REQUANTIZED.format("m"),
    "t = Transpose <perm = [0, 1, 3, 2]> (h)  " + REQUANTIZED.format("t"),
    "y = Relu (h)",
]


def requantized(after):
    return conv(2e-4, bias=True, after=after, y_scale=np.float32(0.02), zero_float=np.float32(0))


def as_written(model, feed):
    """The output without ONNX Runtime's integer kernels, whose sums saturate on x86 processors that lack VNNI."""
    return outputs(model, [feed])[0][0]


@pytest.mark.parametrize("after", ENDINGS)
def test_a_bias_survives_onnx_runtimes_default_optimisations(after):
    model = requantized(after)
    assert relative_error(as_written(model, IMAGE), run(whole(model), IMAGE)[0]) < 0.02


def test_the_bias_after_a_matmul_survives_them_too():
    text = f"""g (float[4,16] x) => (float[4,16] y) <float s = {{0.03}}, float ws = {{2e-4}}, float y_scale = {{0.02}}, int8 zero = {{0}}> {{
        q = QuantizeLinear (x, s, zero)  xf = DequantizeLinear (q, s, zero)  wf = DequantizeLinear (codes, ws, zero)
        [dense] p = MatMul (xf, wf)  h = Add (p, bias)  {ENDINGS[0]} }}"""
    weights = {"codes": Draw().integers(-127, 128, 16, 16).astype(np.int8), "bias": Draw().normal(16, scale=0.8)}
    model = parse(text, weights, opset=19, ir_version=9)
    assert relative_error(as_written(model, rows(4)), run(whole(model), rows(4))[0]) < 0.02


@pytest.mark.parametrize("codes", ["uint8", "int8"])
@pytest.mark.parametrize(
    "operation",
    [
        "Concat <axis = 1> (a, b)",
        "Add (a, b)",
        "Mul (a, b)",
        "Sigmoid (a)",
        "LeakyRelu (a)",
        "Softmax (a)",
        "GlobalAveragePool (a)",
        "AveragePool <kernel_shape = [2, 2]> (a)",
        "MatMul (a, b)",
    ],
)
def test_a_quantized_operator_loads_with_the_default_optimisations(operation, codes):
    text = f"""g (float[1,8,16,16] x) => (float[1,?,?,?] y) <float s = {{0.03}}, float t = {{0.05}}, float y_scale = {{0.04}}, {codes} zero = {{3}}> {{
        q = QuantizeLinear (x, s, zero)  a = DequantizeLinear (q, s, zero)
        u = QuantizeLinear (x, t, zero)  b = DequantizeLinear (u, t, zero)  [dense] h = {operation}  {ENDINGS[0]} }}"""
    model = parse(text, opset=19, ir_version=9)
    converted = autocast.convert_to_f16(model, keep_io_types=False)
    assert relative_error(run(model, IMAGE)[0], run(converted, IMAGE)[0]) < 0.05


@pytest.mark.parametrize("has_a_decision", [False, True])
def test_compare_fails_a_model_whose_bias_the_default_optimisations_ruin(has_a_decision):
    model = requantized(ENDINGS[0])
    if has_a_decision:
        model.graph.node.append(onnx.helper.make_node("ArgMax", ["y"], ["label"], axis=1))
        model.graph.output[0].CopyFrom(
            onnx.helper.make_tensor_value_info("label", onnx.TensorProto.INT64, [1, 1, 14, 14])
        )
    converted = whole(model)
    (product,), (add,) = ([node for node in converted.graph.node if node.op_type == op] for op in ("Conv", "Add"))
    product.input.append("plain_bias")
    converted.graph.initializer.append(
        onnx.numpy_helper.from_array(weight(converted, add.input[1]).ravel(), "plain_bias")
    )
    add.op_type, add.input[:] = "Identity", add.input[:1]
    report = autocast.compare(model, converted, IMAGE, tolerance=0.05)
    assert report.passed is False and "default optimisations put its outputs off" in str(report)


def test_bf16_goes_by_tensorrts_kernels_unless_a_target_is_given(caplog):
    assert types(whole(conv(), low_precision_type="bf16"))["h"] == BF16 and "TensorRT" in caplog.text
    assert "dense" not in low_nodes(autocast.convert_to_f16(conv(), "bf16", target="any"))


@pytest.mark.parametrize(
    "body",
    [
        """xq = trt.TRT_FP8QuantizeLinear (x, s)  xf = trt.TRT_FP8DequantizeLinear (xq, s)
           wq = trt.TRT_FP8QuantizeLinear (w, s)  wf = trt.TRT_FP8DequantizeLinear (wq, s)""",
        "xf = Relu (x)  wq = trt.QuantizeLinear <block_size = 16> (w, blocks)  wf = trt.DequantizeLinear <block_size = 16> (wq, blocks)",
        """x4, s8 = trt.TRT_FP4DynamicQuantize <block_size = 16> (x, s)  sf = trt.DequantizeLinear (s8, s)
           xf = trt.DequantizeLinear <block_size = 16> (x4, sf)  wf = Identity (w)""",
    ],
)
@pytest.mark.parametrize("kind", ["fp16", "bf16"])
def test_tensorrts_own_quantizers_follow_their_product(body, kind):
    text = f"g (float[4,16] x) => (float[4,16] y) <float s = {{0.01}}> {{ {body}  [dense] y = MatMul (xf, wf) }}"
    model = parse(
        text, {"w": Draw().matrix(), "blocks": Draw().uniform(0.01, 0.1, 16, 1)}, opset=20, ir_version=9, domain="trt"
    )
    converted = whole(model, low_precision_type=kind, keep_io_types=False)
    assert not [node for node in converted.graph.node if node.op_type == "Cast"]


@pytest.mark.parametrize("kind", ["fp16", "bf16"])
@pytest.mark.parametrize("keep_io_types", [False, True])
def test_a_half_converted_model_is_repaired(kind, keep_io_types):
    text = """g (float[4,16] x) => (float[4,16] y) {
        xh = Cast <to = 10> (x)  [dense] p = MatMul (xh, w)  a = Add (p, bias)  r = Relu (a)  [next] q = MatMul (r, w)  y = Add (q, bias) }"""
    model = parse(text, {"w": Draw().matrix().astype(np.float16), "bias": Draw().normal(16)})
    converted = autocast.convert_to_f16(model, kind, keep_io_types)
    onnx.checker.check_model(converted, full_check=True)
    assert {"dense", "next"} <= low_nodes(converted) and (types(converted)["y"] == FP32) == keep_io_types
    assert autocast.convert(model, rows(), low_precision_type=kind).report.passed


@pytest.mark.parametrize(("keep_io_types", "interface"), [(False, BF16), (True, FP16)])
def test_an_fp16_model_goes_to_bf16(keep_io_types, interface):
    result = autocast.convert(halved(dense()), rows(), low_precision_type="bf16", keep_io_types=keep_io_types)
    found = types(result.to_proto())
    assert result.report.passed and (found["x"], found["w"], found["h"], found["y"]) == (
        interface,
        BF16,
        BF16,
        interface,
    )


@pytest.mark.parametrize(
    "rest",
    [
        "a = Add (p, bias)  y = com.microsoft.Gelu (a)",
        """a = Add (p, bias)  y = If (c) <then_branch = t () => (float[4,16] u) { u = Relu (a) },
            else_branch = e () => (float[4,16] v) { v = Add (p, bias) }>""",
    ],
)
def test_settling_reaches_branches_and_contrib_operators(rest):
    text = f"g (float[4,16] x, bool c) => (float[4,16] y) {{ xh = Cast <to = 10> (x)  p = MatMul (xh, w)  {rest} }}"
    model = parse(text, {"w": Draw().matrix().astype(np.float16), "bias": Draw().normal(16)}, domain="com.microsoft")
    converted = autocast.convert_to_f16(model)
    onnx.checker.check_model(converted, full_check=True)
    assert run(converted, {**rows(4), "c": np.array(False)})[0].dtype == np.float32
