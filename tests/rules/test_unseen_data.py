"""Graphs that pass on their calibration data, and break on other data unless a rule sees it coming."""

import numpy as np
import onnx
import pytest

import autocast
from tests.cases.kit import Draw
from tests.cases.unseen import attention_louder_in_late_steps
from tests.support.models import low_nodes, measure, parse, reasons, run
from tests.support.sequences import CONSTANTS, STEPS, model, tokens

LOWEST = np.finfo(np.float32).min
HIDDEN = "seen = Cast <to = 1> (mask)  hidden = Sub (one, seen)"


def attention(masking, more=""):
    scores = "k = MatMul (x, v)  kt = Transpose <perm = [0, 2, 1]> (k)  s = MatMul (h, kt)"
    return model(f"{scores}  {masking}  [mix] y = MatMul (p, k)", more)


def padded(kept):
    return {**tokens(), "mask": (np.arange(8) < kept).astype(np.int64).reshape(1, 1, 8)}


def assert_holds(source, calibration, unseen, *, without_data=True):
    results = [autocast.convert(source, calibration).to_proto()]
    for converted in [*results, autocast.convert_to_f16(source)] if without_data else results:
        verdict = measure(source, converted, [unseen])
        assert verdict.worst < 0.01 and "dense" in verdict.low_nodes


@pytest.mark.parametrize(
    ("body", "length"),
    [
        (
            f"{STEPS}  a = Unsqueeze (at, last)  d = Sub (a, at)  e = Abs (d)  n = Neg (e)  p = Softmax (n)  y = MatMul (p, h)",
            3000,
        ),
        (
            "r = Relu (h)  s = ReduceSum (r, time)  shape = Shape (x)  n = Gather (shape, i1)  f = Cast <to = 1> (n)  y = Div (s, f)",
            80_000,
        ),
        (
            "r = Add (h, offset)  s = ReduceSum (r, time)  t = Tanh (r)  c = Abs (t)  n = ReduceSum (c, time)  y = Div (s, n)",
            8192,
        ),
    ],
    ids=["distances", "a mean by length", "pooling"],
)
def test_a_longer_sequence(body, length):
    assert_holds(model(body), tokens(32), tokens(length))


def test_a_linear_position_bias_on_a_longer_sequence():
    assert_holds(
        attention(f"{STEPS}  bias = Mul (at, third)  m = Add (s, bias)  p = Softmax (m)"),
        tokens(32, 0.3),
        tokens(2500, 0.3),
    )


def test_the_root_of_a_head_size_is_no_pole():
    scale = "shape = Shape (h)  n = Gather (shape, last)  f = Cast <to = 1> (n)  r = Sqrt (f)  m = Div (s, r)  p = Softmax (m)"
    assert set(reasons(autocast.convert(attention(scale), tokens()))) <= {"make_f", "make_r"}


@pytest.mark.parametrize(
    "softmax",
    [
        "top = ReduceMax (m, last)  d = Sub (m, top)  e = Exp (d)  total = ReduceSum (e, last)  p = Div (e, total)",
        "l = LogSoftmax (m)  p = Exp (l)",
    ],
    ids=["spelled out", "logarithmic"],
)
@pytest.mark.parametrize("kept", [5, 0])
def test_padding_that_calibration_never_had(softmax, kept):
    source = attention(f"{HIDDEN}  b = Mul (hidden, huge)  m = Add (s, b)  {softmax}", ", int64[1,1,T] mask")
    assert_holds(source, padded(8), padded(kept))


def test_a_mask_value_that_is_stored_as_an_integer():
    masking = f"{HIDDEN}  c = Cast <to = 1> (i_huge)  b = Mul (hidden, c)  m = Add (s, b)  p = Softmax (m)"
    assert_holds(attention(masking, ", int64[1,1,T] mask"), padded(8), padded(5))


@pytest.mark.parametrize("keep_io_types", [False, True])
@pytest.mark.parametrize("calibration_masks", [False, True])
def test_a_mask_that_is_an_input_is_clamped_and_attention_goes_low(keep_io_types, calibration_masks, tmp_path):
    source = attention("[add] m = Add (s, mask)  [softmax] p = Softmax (m)", ", float[1,T,T] mask")
    causal = np.where(np.tri(8), 0, LOWEST).astype(np.float32)[None]
    result = autocast.convert(source, {**tokens(), "mask": causal * calibration_masks}, keep_io_types=keep_io_types)
    assert {"add", "softmax", "mix"} <= low_nodes(result)
    assert measure(source, result, [{**tokens(seed=1), "mask": causal}]).worst < 0.01
    assert np.isfinite(measure(source, result, [{**tokens(), "mask": np.full_like(causal, LOWEST)}]).worst)
    result.plan.save(tmp_path / "p.json")
    assert autocast.convert(source, plan=tmp_path / "p.json").to_proto() == result.to_proto()


@pytest.mark.parametrize(
    "body",
    [
        "n = ReduceL2 (h, last)  c = Clip (n, tiny)  g = Clip (n, tiny)  d = Mul (c, g)  y = Div (h, d)",
        "a = Abs (h)  n = ReduceMax (a, last)  c = Clip (n, tiny)  d = Div (c, three)  y = Div (h, d)",
        "r = Relu (h)  g = Add (r, tiny)  d = ReduceSum (g, last)  y = Div (g, d)",
    ],
    ids=["a product", "a quotient", "a sum"],
)
def test_a_row_of_zeros_with_arithmetic_between_the_guard_and_the_division(body):
    unseen = tokens()
    unseen["x"][:, 4:] = 0
    assert_holds(model(body), tokens(), unseen)


@pytest.mark.parametrize(
    ("body", "scale", "without_data"),
    [
        ("e = Exp (h)  a = Add (e, one)  y = Log (a)", 1.5, True),
        ("e = Exp (h)  total = ReduceSum (e, last)  y = Div (e, total)", 1.5, True),
        ("p = Softmax (h)  y = Log (p)", 1.5, True),
        ("p = Sigmoid (h)  q = Sub (one, p)  y = Log (q)", 1.0, True),
        ("s = Mul (h, h)  y = ReduceMean (s, last)", 30, False),
        ("r = Relu (h)  c = Pow (r, three)  m = ReduceMean (c, last)  y = Pow (m, third)", 6, False),
    ],
    ids=["softplus", "softmax", "log of softmax", "log of one less sigmoid", "mean square", "cubic mean"],
)
def test_inputs_that_are_a_few_times_louder(body, scale, without_data):
    assert_holds(model(body), tokens(scale=scale), tokens(scale=3.5 * scale), without_data=without_data)


def test_a_mean_that_dwarfs_its_deviation_is_taken_away_in_fp32():
    text = "g (float[1,8,16] x) => (float[1,8,16] y) <float year = {2010}, float s = {3}> { c = Sub (x, year)  n = Div (c, s)  [dense] y = MatMul (n, w) }"
    years = {"x": tokens(scale=3)["x"] + 2010}
    source = parse(text, {"w": CONSTANTS["w"]})
    assert_holds(source, years, years)
    assert measure(source, autocast.convert_to_f16(source, keep_io_types=False), [years]).worst < 0.01


def test_a_batch_norm_with_a_tiny_variance_stays_fp32_without_data():
    text = "g (float[1,2,4] x) => (float[1,2,4] y) { [norm] y = BatchNormalization <epsilon = 1e-9> (x, gain, zero, zero, variance) }"
    weights = {"gain": np.float32([1, 1]), "zero": np.float32([0, 0]), "variance": np.float32([1, 1e-8])}
    source, feed = parse(text, weights), {"x": Draw().normal(1, 2, 4) * np.sqrt(weights["variance"])[:, None]}
    assert measure(source, autocast.convert_to_f16(source), [feed]).worst < 0.01


@pytest.mark.parametrize("reduction", ["add", "max"])
def test_a_scatter_with_a_reduction_still_runs_on_the_cpu(reduction):
    text = f"""g (float[8,16] x) => (float[8,16] y) {{ [dense] h = MatMul (x, w)
        y = ScatterND <reduction = "{reduction}"> (x, rows, h) }}"""
    source, feed = parse(text, {"w": CONSTANTS["w"], "rows": Draw().integers(0, 8, 8, 1)}), {"x": Draw().normal(8, 16)}
    result = autocast.convert(source, feed)
    np.testing.assert_allclose(run(result.to_proto(), feed)[0], run(source, feed)[0], atol=0.02)
    assert "dense" in low_nodes(result)


@pytest.mark.parametrize("mean", ["ReduceMean <axes = [2, 3]> (a)", "GlobalAveragePool (a)"])
@pytest.mark.parametrize(
    ("declared", "side", "level", "is_low"),
    [(256, 256, 0, False), (80, 80, 20, False), ("S", 8, 0, False), (8, 8, 20, True)],
)
def test_a_mean_whose_sum_or_count_may_not_fit_stays_fp32(mean, declared, side, level, is_low):
    text = f"""g (float[1,2,{declared},{declared}] x) => (float[1,2,1,1] y) {{
        [dense] a = Conv (x, k, b)  [mean] m = {mean}  y = Conv (m, k) }}"""
    source = parse(text, {"k": Draw().kernel(2, 2, 1, 1), "b": np.float32([level, 1])}, opset=17)
    lowered = low_nodes(autocast.convert(source, {"x": Draw().normal(2, 2, side, side)}))
    assert "dense" in lowered and ("mean" in lowered) == is_low


def test_a_mean_over_an_image_with_more_pixels_than_fp16_can_count():
    text = """g (float[1,2,H,W] x) => (float[1,2,1,1] y) {
        [dense] a = Conv (x, k, b)  m = ReduceMean <axes = [2, 3]> (a)  y = Conv (m, k) }"""
    source = parse(text, {"k": Draw().kernel(2, 2, 1, 1), "b": np.float32([1, 1])}, opset=17)
    result = autocast.convert(source, {"x": Draw().normal(2, 2, 8, 8)}, target="cuda")
    # The yardstick sums in FP32, so only the product's emulation of the CUDA kernel can show this overflow.
    report = autocast.compare(source, result, {"x": Draw().normal(1, 2, 300, 300)}, target="cuda")
    assert report.passed and "dense" in low_nodes(result)


def test_a_decomposed_softmax_over_many_flat_scores():
    body = """top = ReduceMax (h, time)  d = Sub (h, top)  e = Exp (d)  total = ReduceSum (e, time)  p = Div (e, total)
        weighted = Mul (p, x)  pooled = ReduceSum (weighted, time)  head = MatMul (pooled, v)  y = Add (head, h)"""
    flat = {"x": np.ones((1, 100_000, 16), np.float32)}
    assert_holds(model(body), tokens(32, 3), flat)


def test_a_ratio_of_two_signals_that_both_fade():
    text = """g (float[1,8,16] x) => (float[1,8,16] y) { [dense] h = MatMul (x, same)  g = MatMul (x, shifted)
        a = Exp (h)  b = Exp (g)  both = Add (a, b)  share = Div (a, both)  y = MatMul (share, same) }"""
    same = np.eye(16, dtype=np.float32)
    source = parse(text, {"same": same, "shifted": np.roll(same, 1, 0)})
    assert_holds(source, tokens(), {"x": tokens()["x"] - 21})


def test_distances_that_go_on_into_the_network_hold_on_near_duplicates():
    text = """g (float[1,8,64] x) => (float[1,8,8] y) <int64[1] last = {-1}, float minus_two = {-2}> {
        [dense] a = MatMul (x, w)  t = Transpose <perm = [0,2,1]> (a)  ab = MatMul (a, t)  twice = Mul (ab, minus_two)
        aa = ReduceSumSquare (a, last)  bb = Transpose <perm = [0,2,1]> (aa)  both = Add (aa, bb)
        squared = Add (both, twice)  y = MatMul (squared, v) }"""
    d = Draw()
    source = parse(text, {"w": d.matrix(64, 64), "v": d.matrix(8, 8)})
    near = {"x": d.normal(1, 1, 64) + d.normal(1, 8, 64, scale=0.03)}
    assert_holds(source, {"x": d.normal(8, 8, 64)}, near, without_data=False)


def test_a_table_near_one_is_not_rounded_before_it_is_subtracted():
    text = """g (float[1,16] x, int64[1] step) => (float[1,16] y) <float one = {1}, float gain = {1000}> {
        kept = Gather (schedule, step)  lost = Sub (one, kept)  level = Mul (lost, gain)  [dense] h = MatMul (x, w)
        y = Mul (h, level) }"""
    source = parse(text, {"w": CONSTANTS["w"], "schedule": np.linspace(0.9999, 0.5, 100, dtype=np.float32)})
    late, first = ({"x": Draw().normal(1, 16), "step": np.array([step])} for step in (90, 0))
    assert_holds(source, late, first)


def test_an_input_stays_16_bit_although_the_arithmetic_behind_it_is_fp32():
    text = """g (float[1,8,16] x) => (float[1,8,16] y) <float s = {3}> {
        [scale] n = Div (x, s)  [dense] y = MatMul (n, w) }"""
    result = autocast.convert(parse(text, {"w": CONSTANTS["w"]}), tokens())
    assert set(reasons(result)) == {"scale"} and "risk" in reasons(result)["scale"]


def test_light_arithmetic_outside_the_backbone_is_16_bit_where_it_is_a_real_share_of_the_time():
    text = """g (float[1,16] x) => (float[1,16,1000,1000] y) <int64[4] shape = {1,16,1,1}> {
        h = MatMul (x, w)  r = Reshape (h, shape)  [paint] y = Mul (r, canvas) }"""
    source = parse(text, {"w": CONSTANTS["w"], "canvas": Draw().normal(1000, 1000)})
    assert "paint" in low_nodes(autocast.convert(source, {"x": Draw().normal(1, 16)}))


def test_what_derived_feeds_showed_survives_in_stored_statistics(tmp_path):
    case = attention_louder_in_late_steps()
    autocast.calibrate(case.model, case.calibration).save(tmp_path / "seen.json")
    result = autocast.convert(case.model, statistics=tmp_path / "seen.json")
    assert measure(case.model, result, case.evaluation).worst < 0.01


def test_wrong_declared_shapes_break_no_probe():
    steps = " ".join(f"t{i + 1} = Tanh (t{i})" for i in range(1000))
    source = parse(
        f"g (float[1,16] x) => (float[1,16] y) {{ shape = Shape (x)  same = Abs (shape)  t0 = Reshape (x, same)  {steps}"
        " [dense] y = MatMul (t1000, w) }",
        {"w": CONSTANTS["w"]},
    )
    source.graph.value_info.append(onnx.helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, [4, 16]))
    assert autocast.calibrate(source, {"x": Draw().normal(2, 16)}).feeds == 2
