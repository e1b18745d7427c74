import numpy as np
import onnx
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.graphs import MASKS, PADDED, W, masked
from tests.support.models import dense, low_nodes, measure, parse, reasons, rows, run, split, types, weight

FP32, FP16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def test_a_square_that_overflows_stays_fp32():
    model = parse("g (float[4] x) => (float[4] y) { [square] s = Mul (x, x)  y = Log (s) }")
    result = autocast.convert(model, {"x": np.full(4, 300, np.float32)})
    assert reasons(result)["square"] == "too large: 's' reaches 9e+04, above 16376"


def test_token_ids_never_count_as_large():
    text = "g (int64[1,2] ids) => (float[1,2,16] y) { e = Gather (table, ids)  y = MatMul (e, w) }"
    model = parse(text, {**W, "table": Draw().normal(70_000, 16)})
    converted = autocast.convert(model, {"ids": np.array([[69_999, 5]])}, data_max=512).to_proto()
    assert weight(converted, "table").dtype == np.float16


def test_an_input_that_does_not_fit_stays_fp32_with_a_warning(caplog):
    text = "g (float[1,16] x) => (float[1,16] y) <float c = {1e6}> { u = Div (x, c)  [dense] y = MatMul (u, w) }"
    converted = autocast.convert(parse(text, W), rows(scale=1e6)).to_proto()
    assert (types(converted)["x"], types(converted)["y"]) == (FP32, FP16)
    assert "'input x' stays FP32" in caplog.text


def test_a_cube_that_only_saturates_a_gelu_goes_low():
    text = """g (float[1,16] x) => (float[1,16] y) <float three = {3}, float c = {0.044715}, float k = {0.7978846}, float one = {1}> {
        h = MatMul (x, w)  [cube] p = Pow (h, three)  q = Mul (p, c)  r = Add (h, q)  s = Mul (r, k)
        t = Tanh (s)  u = Add (t, one)  g = Mul (h, u)  y = MatMul (g, w) }"""
    result = autocast.convert(parse(text, W), rows(scale=40))
    assert "cube" in low_nodes(result) and result.report.passed


@pytest.mark.parametrize("constant", ["-1e-9", "1e-12", "-1e9"])
def test_a_constant_that_the_format_cannot_hold_keeps_its_value_without_data(constant):
    text = f"""g (float[1,16] x) => (float[1,16] y) {{ [dense] h = MatMul (x, w)
        c = Constant <value = float {{{constant}}}> ()  s = Mul (h, c)  y = Neg (s) }}"""
    model = parse(text, W)
    verdict = measure(model, autocast.convert_to_f16(model), split(rows()))
    assert verdict.worst < 0.002 and "dense" in verdict.low_nodes


def test_a_layer_norm_without_bias_keeps_the_residual_add():
    text = """g (float[1,16] x) => (float[1,16] y) <float two = {2}, float eps = {1e-5}> {
        h = MatMul (x, w)  m = ReduceMean (h)  c = Sub (h, m)  p = Pow (c, two)  v = ReduceMean (p)
        g = Add (v, eps)  r = Sqrt (g)  n = Div (c, r)  s = Mul (n, two)  y = Add (s, x) }"""
    model = parse(text, W)
    assert measure(model, autocast.convert(model, rows()), split(rows(seed=4))).worst < 0.002


@pytest.mark.parametrize("low", ["fp16", "bf16"])
@pytest.mark.parametrize("seen", [0, 1])
@pytest.mark.parametrize("form", MASKS)
def test_a_mask_goes_low_and_works_on_padding_that_calibration_never_saw(form, seen, low):
    result = autocast.convert(masked(form), PADDED[seen], low_precision_type=low)
    assert {"add", "softmax"} <= low_nodes(result)
    assert measure(masked(form), result, PADDED).worst < (0.005 if low == "fp16" else 0.05)


def test_a_mask_that_stays_fp32_is_not_clamped():
    result = autocast.convert(masked("times"), PADDED, op_types_to_exclude="Softmax")
    assert weight(result.to_proto(), "lowest") < -3e38 and "add" not in low_nodes(result)


def test_a_huge_constant_that_also_reaches_an_output_is_no_mask():
    model = masked("times")
    model.graph.output.append(onnx.helper.make_tensor_value_info("m", FP32, [1, 16]))
    assert measure(model, autocast.convert(model, PADDED[1]), PADDED).worst < 0.005


def test_positions_times_frequencies_stay_fp32_even_as_a_matmul():
    text = """g (float[1,16] x, int64[1,T] positions) => (float[16,T] y) {
        [dense] h = MatMul (x, w)  real = Cast <to = 1> (positions)  [angles] a = MatMul (frequencies, real)
        c = Cos (a)  column = Transpose (h)  y = Mul (column, c) }"""
    model = parse(text, {**W, "frequencies": Draw().uniform(0, 1, 16, 1)})
    assert low_nodes(autocast.convert_to_f16(model)) & {"dense", "angles"} == {"dense"}


def test_a_network_on_integer_pixels_is_not_mistaken_for_index_arithmetic():
    text = "g (uint8[1,16] x) => (int64[1,1] y) { f = Cast <to = 1> (x)  [dense] h = MatMul (f, w)  y = ArgMax <axis = 1> (h) }"
    assert "dense" in low_nodes(autocast.convert_to_f16(parse(text, W)))


def test_all_that_feeds_a_length_stays_fp32_if_it_is_cheap():
    text = """g (float[1,16] x) => (float[L,256] y) <int64[1] one = {1}> {
        [duration] h = MatMul (x, w)  e = Exp (h)  frames = Ceil (e)  total = ReduceSum (frames, one)
        flat = Squeeze (total, one)  length = Cast <to = 7> (flat)  shape = Concat <axis = 0> (length, one)
        repeated = Expand (h, shape)  [vocoder] y = MatMul (repeated, wide) }"""
    model = parse(text, {**W, "wide": Draw().matrix(16, 256)})
    result = autocast.convert(model, rows())
    assert reasons(result)["duration"].startswith("length") and "vocoder" in low_nodes(result)
    assert low_nodes(autocast.convert_to_f16(model)) & {"duration", "vocoder"} == {"vocoder"}


@pytest.mark.parametrize(("scale", "kind"), [(1, FP16), (1e5, FP32)])
@pytest.mark.parametrize(("old", "new"), [("past_key_values.0.key", "present.0.key"), ("a", "b")])
def test_a_cache_has_one_type_on_both_sides(old, new, scale, kind):
    text = f"""g (float[1,1,16] x, float[1,P,16] "{old}") => (float[1,Q,16] "{new}") {{
        h = MatMul (x, w)  "{new}" = Concat <axis = 1> ("{old}", h) }}"""
    feed = {"x": Draw().normal(1, 1, 16, scale=scale), old: np.zeros((1, 0, 16))}
    found = types(autocast.convert(parse(text, W), feed).to_proto())
    assert found[old] == found[new] == kind


def test_a_state_that_is_fed_back_has_one_type_on_both_sides():
    text = """g (float[1,16] x, float[1,16] state_in) => (float[1,16] state_out) {
        h = MatMul (x, w)  state_out = Add (state_in, h) }"""
    found = types(autocast.convert(parse(text, W), {**rows(scale=1e5), "state_in": np.zeros((1, 16))}).to_proto())
    assert found["state_in"] == found["state_out"] == FP32


def test_include_beats_exclude_and_our_rules():
    options = {"op_types_to_exclude": ["MatMul"], "nodes_to_include": ["sec"], "data_max": 1e-3}
    result = autocast.convert(dense(), rows(), **options)
    assert "second" in low_nodes(result) and reasons(result)["first"] == "excluded: its type is MatMul"


def test_patterns_match_from_the_start_and_one_that_matches_nothing_warns(caplog):
    result = autocast.convert(dense(), rows(), nodes_to_exclude=["irst"], op_types_to_exclude=["Matmul"])
    assert "first" in low_nodes(result)
    assert "put .* before it" in caplog.text and "Did you mean 'MatMul'" in caplog.text


def test_data_max_and_init_max_replace_our_limits():
    loud = rows(scale=8000)
    assert "first" in reasons(autocast.convert(dense(), loud, no_rescale=True))
    assert "first" in low_nodes(autocast.convert(dense(), loud, data_max=float("inf"), tolerance=1))
    assert "'w' reaches" in reasons(autocast.convert(dense(), rows(), init_max=0.1))["first"]


@pytest.mark.parametrize(
    ("formula", "shape", "depth"),
    [
        ("MatMul (x, m)", "[1,2,5,4]", 6),
        ("Conv (x, k)", "[1,3,3,4]", 18),
        ("ReduceSum (x, axes)", "[1,2,1,1]", 30),
        ("GlobalAveragePool (x)", "[1,2,1,1]", 30),
        ('Einsum <equation = "...i,ij->...j"> (x, m)', "[1,2,5,4]", 6),
    ],
)
def test_the_depth_of_a_reduction_is_the_number_of_its_terms(formula, shape, depth):
    text = f"g (float[1,2,5,6] x) => (float{shape} y) <int64[2] axes = {{2, 3}}> {{ [sum] y = {formula} }}"
    model, data = (
        parse(text, {"m": Draw().matrix(6, 4), "k": Draw().kernel(3, 2, 3, 3)}),
        {"x": Draw().uniform(0, 1, 1, 2, 5, 6)},
    )
    results = [autocast.convert(model, data, max_depth_of_reduction=limit) for limit in (depth - 1, depth)]
    assert ["sum" in low_nodes(result) for result in results] == [False, True]


@pytest.mark.parametrize("epsilon", ["1e-6", "1e-12"])
def test_the_product_with_an_inverse_root_is_part_of_the_division(epsilon):
    text = f"""g (float[1,16] x) => (float[1,16] y) <float two = {{2}}, float eps = {{{epsilon}}}> {{
        h = MatMul (x, w)  p = Pow (h, two)  m = ReduceMean (p)  g = Add (m, eps)  r = Sqrt (g)
        i = Reciprocal (r)  [product] n = Mul (h, i)  y = MatMul (n, w) }}"""
    model = parse(text, W)
    result = autocast.convert(model, rows())
    assert reasons(result)["product"].startswith("guard")
    assert measure(model, result, [rows(1, scale=0), rows(1, scale=500)]).worst < 0.002


def test_a_custom_rule_is_asked_once_about_each_node():
    class Counting(autocast.NodeRuleBase):
        asked = ()

        def _check_inner(self, node):
            self.asked += (node.name,)
            return node.name == "bend"

    result = autocast.convert(dense(), rows(), custom_rule=(rule := Counting()))
    assert sorted(rule.asked) == ["bend", "first", "second"] and reasons(result)["bend"].startswith("excluded")


@pytest.mark.parametrize("gain", ["g = Add (g0, one)", "g = Identity (g0)", "g = Cast <to = 1> (g0)"])
@pytest.mark.parametrize("with_data", [True, False])
def test_a_norm_whose_gain_is_computed_loads(gain, with_data):
    text = f"""g (float[1,4,16] h) => (float[1,4,16] y) <float one = {{1}}, float two = {{2}}, float eps = {{1e-5}}> {{
        {gain}  m = ReduceMean <axes = [-1]> (h)  c = Sub (h, m)  p = Pow (c, two)  v = ReduceMean <axes = [-1]> (p)
        e = Add (v, eps)  s = Sqrt (e)  n = Div (c, s)  scaled = Mul (n, g)  shifted = Add (scaled, b)
        [dense] y = MatMul (shifted, w) }}"""
    model, feed = (
        parse(text, {**W, "g0": Draw().normal(16), "b": Draw().normal(16)}, opset=17),
        {"h": Draw().normal(1, 4, 16)},
    )
    converted = (
        autocast.convert(model, feed, keep_io_types=True).to_proto() if with_data else autocast.convert_to_f16(model)
    )
    np.testing.assert_allclose(run(converted, feed)[0], run(model, feed)[0], atol=0.02)
    assert "dense" in low_nodes(converted)


def test_an_input_that_is_tested_for_infinity_is_not_clamped():
    text = """g (float[1,16] x, float[1,16] m) => (float[1,16] y, bool[1,16] hidden) {
        h = MatMul (x, w)  s = Add (h, m)  y = Softmax (s)  hidden = Equal (m, lowest) }"""
    model, feed = (
        parse(text, {**W, "lowest": np.array(-np.inf, np.float32)}),
        {**rows(1), "m": np.zeros((1, 16), np.float32)},
    )
    converted = autocast.convert(model, feed).to_proto()
    feed["m"][0, :4] = -np.inf
    assert run(converted, feed)[1].sum() == 4


def test_each_part_of_a_split_constant_keeps_its_value_without_data():
    text = """g (float[1,16] x) => (float[1,16] y) <float[2] both = {1, 1e6}> {
        a, b = Split <num_outputs = 2> (both)  h = MatMul (x, w)  u = Div (h, a)  [shrink] y = Div (u, b) }"""
    assert "shrink" not in low_nodes(autocast.convert_to_f16(parse(text, W)))


def test_a_guard_in_an_attribute_of_an_old_clip_is_seen():
    text = "g (float[1,16] x) => (float[1,16] y) { h = MatMul (x, w)  n = ReduceL2 (h)  [clip] c = Clip <min = 1e-12> (n)  y = Div (h, c) }"
    assert reasons(autocast.convert(parse(text, W, opset=10), rows()))["clip"].startswith("guard")


def test_a_length_is_followed_through_a_lower_limit():
    text = """g (float[1,T] x) => (float[1,T] y) <float one = {1}> {
        s = Shape <start = 1> (x)  f = Cast <to = 1> (s)  n = Max (f, one)  [mean] y = Div (x, n) }"""
    assert reasons(autocast.convert(parse(text), rows()))["mean"].startswith("position")


def test_an_empty_cache_of_the_standard_attention_is_no_mask():
    text = """g (float[1,2,1,8] q, float[1,2,3,8] k0, float[1,2,3,8] v0) => (float[1,2,1,8] y, float[1,2,4,8] k1, float[1,2,4,8] v1) {
        y, k1, v1 = Attention (q, q, q, , k0, v0) }"""
    feed = {"q": Draw().normal(1, 2, 1, 8), "k0": np.zeros((1, 2, 3, 8)), "v0": np.zeros((1, 2, 3, 8))}
    assert autocast.convert(parse(text, opset=23, ir_version=11), feed).plan.to_dict()["masks"] == []
