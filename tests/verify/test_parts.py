""" "Passed" must mean what a user takes it to mean. Broken models fail, and sound ones keep their 16 bits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autocast
from tests.cases.kit import Draw
from tests.support.judge import relative_error
from tests.support.models import halved, low_nodes, outputs, parse, reasons, split, worst_finding

F = np.float32


def convert(model, data, **options):
    """The first output of the original and of the result, which must pass with 'dense' in 16 bits."""
    result = autocast.convert(model, data, **options)
    assert result.report.passed and "dense" in low_nodes(result)
    return (np.concatenate([run[0] for run in outputs(each, split(data))]) for each in (model, result))


def broken(model, data, **replaced):
    """The report on the all-FP16 model with these weights replaced. Without that, the model passes."""
    assert autocast.compare(model, halved(model), data).passed
    report = autocast.compare(model, halved(model, **replaced), data)
    assert report.passed is False
    return report


@pytest.mark.parametrize("fill", ["-1e9", "-1e4", "-300", "-3.4e38", "9999"])
def test_masked_logits_are_judged_without_their_mask(fill):
    d = Draw()
    text = f"""g (float[1,32] x, bool[1,20] legal) => (float[1,20] y) <float fill = {{{fill}}}> {{
        centred = Sub (x, mean)  [dense] h = MatMul (centred, w)  a = Relu (h)  z = MatMul (a, v)  y = Where (legal, z, fill) }}"""
    data = {"x": d.normal(64, 32) + 3000, "legal": d.uniform(0, 1, 64, 20) < 0.7}
    want, got = convert(parse(text, {"mean": np.full(32, 3000, F), "w": d.matrix(32, 64), "v": d.matrix(64, 20)}), data)
    assert relative_error(want[data["legal"]], got[data["legal"]]) <= 0.01


@pytest.mark.parametrize("offset", [300, 3000])
def test_scores_beside_boxes_are_judged_apart(offset):
    d = Draw()
    text = f"""g (float[1,50,32] x) => (float[1,50,7] y) <float side = {{640}}, float offset = {{{offset}}}> {{
        [dense] h = MatMul (x, w)  a = Relu (h)  b = MatMul (a, wb)  unit = Sigmoid (b)  boxes = Mul (unit, side)
        c = MatMul (a, wc)  up = Add (c, offset)  z = Sub (up, offset)  scores = Sigmoid (z)
        y = Concat <axis = -1> (boxes, scores) }}"""
    model = parse(text, {"w": d.matrix(32, 64), "wb": d.matrix(64, 4), "wc": d.matrix(64, 3, 2)})
    want, got = convert(model, {"x": d.normal(32, 50, 32)})
    assert relative_error(want[..., 4:], got[..., 4:]) <= 0.02


def test_logits_far_from_zero_keep_their_answers():
    d = Draw()
    text = "g (float[1,16,64] x) => (float[1,16,500] y) { [dense] h = MatMul (x, w)  a = Relu (h)  z = MatMul (a, v)  y = Add (z, b) }"
    model = parse(text, {"w": d.matrix(64, 64), "v": d.matrix(64, 500, 2), "b": np.full(500, -100, F)})
    want, got = convert(model, {"x": d.normal(32, 16, 64)}, low_precision_type="bf16")
    assert (want.argmax(-1) == got.argmax(-1)).mean() >= 0.95


@pytest.mark.parametrize("level", [[1013], [1013, 0]])
def test_a_forecast_with_a_large_level_keeps_its_swing(level):
    d = Draw()
    text = f"g (float[1,16] x) => (float[1,{len(level)}] y) {{ [dense] h = MatMul (x, w)  y = Add (h, level) }}"
    want, got = convert(parse(text, {"w": d.matrix(16, len(level)), "level": F(level)}), {"x": d.normal(32, 16)})
    assert relative_error(want[:, 0] - 1013, got[:, 0] - 1013) <= 0.02


@pytest.mark.parametrize("shape", [(1, 1, 50, 7), (1, 3, 40, 6), (1, 6, 10, 85), (1, 8, 17, 5), (1, 3, 4, 4, 85)])
def test_zeroed_scores_fail_in_any_layout(shape):
    d, leading, fields = Draw(), ",".join(map(str, shape[:-1])), shape[-1]
    text = f"g (float[{leading},16] x) => (float[{leading},{fields}] y) {{ h = MatMul (x, w)  s = Sigmoid (h)  y = Mul (s, k) }}"
    is_box = np.arange(fields) < 4
    model = parse(text, {"w": d.matrix(16, fields), "k": np.where(is_box, 640, 1).astype(F)})
    assert worst_finding(broken(model, {"x": d.normal(8, *shape[1:-1], 16)}, k=640 * is_box))["view"] == "scale"


@pytest.mark.parametrize("fields", [2, 3, 12])
@pytest.mark.parametrize("longitude", [-157.8, 157.8])
def test_a_large_negative_field_is_no_mask(longitude, fields):
    d = Draw()
    text = f"g (float[1,16] x) => (float[1,{fields}] y) {{ [dense] h = MatMul (x, w)  y = Add (h, place) }}"
    is_longitude = np.arange(fields) == 1
    model = parse(
        text, {"w": d.matrix(16, fields) * F(np.where(is_longitude, 0.1, 1)), "place": F(is_longitude * longitude)}
    )
    want, got = convert(model, {"x": d.normal(32, 16)})
    assert relative_error(want[:, 1] - longitude, got[:, 1] - longitude) <= 0.02


def anchored(side):
    """Boxes of 12 pixels that move by a few around fixed anchors."""
    d = Draw()
    text = "g (float[1,200,16] x) => (float[1,200,4] y) { [dense] h = MatMul (x, w)  y = Add (h, anchors) }"
    corners = d.uniform(0, side, 1, 200, 2)
    weights = {"w": d.matrix(16, 4, 2), "anchors": np.concatenate([corners, corners + 12], -1)}
    return parse(text, weights), {"x": d.normal(8, 200, 16)}, weights["anchors"]


def test_a_model_that_gives_only_its_anchors_fails():
    model, data, _ = anchored(640)
    report = broken(model, data, w=np.zeros((16, 4)))
    assert worst_finding(report)["view"] == "change" and "from feed to feed" in str(report)


def test_small_boxes_in_a_large_frame_keep_their_movement():
    model, data, anchors = anchored(1280)
    want, got = convert(model, data, low_precision_type="bf16", target="tensorrt")
    assert relative_error(want - anchors, got - anchors) < 0.1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("jitter", [0, 1e-6, 1e-4, 1e-3, 1e-2, 0.1])
def test_feeds_that_are_nearly_alike_do_not_cost_a_sound_model_its_16_bits(jitter, precision):
    d = Draw()
    text = "g (float[1,64] x) => (float[1,64] y) { [dense] h = MatMul (x, w)  a = Relu (h)  [last] y = MatMul (a, v) }"
    model = parse(text, {"w": d.matrix(64, 64), "v": d.matrix(64, 64)})
    assert {"dense", "last"} <= low_nodes(
        autocast.convert(model, {"x": d.normal(1, 64) + d.normal(16, 64, scale=jitter)}, low_precision_type=precision)
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_regression_that_passes_through_zero_stays_in_16_bits(seed):
    d = Draw(seed)
    text = """g (float[1,64] x) => (float[1,1] y) {
        [dense] h = MatMul (x, w)  a = Tanh (h)  [second] i = MatMul (a, u)  b = Tanh (i)  y = MatMul (b, v) }"""
    model = parse(text, {"w": d.matrix(64, 64), "u": d.matrix(64, 64), "v": d.matrix(64, 1)})
    assert {"dense", "second"} <= low_nodes(autocast.convert(model, {"x": d.normal(64, 64)}))


@pytest.mark.parametrize("feeds", [1, 3, 40])
@pytest.mark.parametrize("ending", ["Softmax (h)", "Sigmoid (h)", "Relu (h)", "LogSoftmax (h)"])
def test_a_sound_model_with_slices_that_are_tiny_or_dead_needs_no_search(ending, feeds):
    d = Draw()
    text = f"g (float[1,64] x) => (float[1,200] y) {{ [dense] z = MatMul (x, w)  h = Add (z, b)  y = {ending} }}"
    model = parse(text, {"w": d.matrix(64, 200), "b": d.normal(200, scale=4) - 6})
    result = autocast.convert(model, {"x": d.normal(feeds, 64)})
    assert "dense" in low_nodes(result) and not any("allowed error" in why for why in reasons(result).values())


MASKED = "g (float[1,16] x) => (float[1,16] y) { h = MatMul (x, w)  y = Add (h, mask) }"


def test_compare_sees_past_a_mask():
    w = Draw().matrix()
    model = parse(MASKED, {"w": w, "mask": F([-1e4] + [0] * 15)})
    assert broken(model, {"x": Draw(1).normal(64, 16)}, w=-w).error > 1


def test_a_mask_must_stay_a_mask():
    model = parse(MASKED, {"w": Draw().matrix(), "mask": F([-1e4] + [0] * 15)})
    assert worst_finding(broken(model, {"x": Draw(1).normal(8, 16)}, mask=[0] * 16))["view"] == "fill values"


@pytest.mark.parametrize("changed", [np.nan, np.inf, 0])
def test_an_infinity_must_stay_what_it_is(changed):
    model = parse(MASKED, {"w": Draw().matrix(), "mask": F([0, -np.inf] * 8)})
    assert "an infinity becomes" in str(broken(model, {"x": Draw(1).normal(8, 16)}, mask=[0, changed] * 8))


def test_compare_sees_lost_scores_and_says_where():
    d = Draw()
    text = """g (float[1,400,32] x) => (float[1,400,12] y) {
        b = MatMul (x, wb)  unit = Sigmoid (b)  cell = Add (unit, grid)  boxes = Mul (cell, stride)
        c = MatMul (x, wc)  z = Sub (c, bias)  scores = Sigmoid (z)  y = Concat <axis = -1> (boxes, scores) }"""
    weights = {"wb": d.matrix(32, 4), "wc": d.matrix(32, 8, 3), "grid": d.uniform(0, 20, 400, 4).round()}
    model = parse(text, {**weights, "stride": np.array(32, F), "bias": np.array(6, F)})
    report = broken(model, {"x": d.normal(8, 400, 32)}, bias=1000)
    findings = report.to_dict()["verification"]["findings"]
    assert any(each["view"] == "scale" and each["detail"] == "'scores'" and each["error"] > 0.9 for each in findings)
    assert "a confident score changes side" in str(report)


def test_the_members_of_a_sequence_are_judged_apart():
    text = "g (float[1,16] x) => (seq(float[1,16]) y) { a = MatMul (x, w)  b = MatMul (x, v)  y = SequenceConstruct (a, b) }"
    v = Draw(1).matrix(gain=0.01)
    assert broken(parse(text, {"w": Draw().matrix(gain=100), "v": v}), {"x": Draw(2).normal(8, 16)}, v=-v).error > 1


def test_compare_sees_an_alarm_that_never_fires():
    d = Draw()
    text = "g (float[1,1000,16] x) => (bool[1,1000,1] y) { z = MatMul (x, w)  y = Greater (z, threshold) }"
    w, x = d.matrix(16, 1), d.normal(8, 1000, 16)
    model = parse(text, {"w": w, "threshold": np.array(np.quantile(x @ w, 0.995), F)})
    assert worst_finding(broken(model, {"x": x}, threshold=np.inf))["view"] == "flips"


def test_compare_sees_class_numbers_that_are_rounded():
    text = "g (float[1,16] x) => (float[1,1] y) { h = MatMul (x, w)  i = ArgMax <axis = 1> (h)  y = Cast <to = 1> (i) }"
    model, data = parse(text, {"w": Draw().matrix(16, 5000)}), {"x": Draw(1).normal(32, 16)}
    rounding = halved(parse(text.replace("to = 1", "to = 10"), {"w": Draw().matrix(16, 5000)}))
    assert "a whole number is rounded" in str(autocast.compare(model, rounding, data))


@pytest.mark.parametrize(
    ("classes", "low", "is_kept"), [(80, "fp16", False), (1000, "fp16", False), (1000, "bf16", True)]
)
def test_class_numbers_leave_in_fp32_only_if_the_format_cannot_hold_them(classes, low, is_kept):
    text = """g (float[1,16] x) => (float[1,1] y) <float one = {1}> {
        h = MatMul (x, w)  i = ArgMax <axis = 1> (h)  f = Cast <to = 1> (i)  y = Add (f, one) }"""
    result = autocast.convert(
        parse(text, {"w": Draw().matrix(16, classes)}), {"x": Draw(1).normal(4, 16)}, low_precision_type=low
    )
    assert (result.report.to_dict()["totals"]["outputs"]["y"] == "fp32") == is_kept


def test_an_original_that_gives_nothing_finite_is_not_verified():
    text = "g (float[1,16] x) => (float[1,16] y) <float far = {100}> { h = MatMul (x, w)  below = Sub (h, far)  y = Sqrt (below) }"
    model, data = parse(text, {"w": Draw().matrix()}), {"x": Draw(1).normal(8, 16)}
    for report in (autocast.convert(model, data).report, autocast.compare(model, halved(model), data)):
        assert report.passed is None and "no finite value" in str(report)


def test_an_original_that_gives_only_zeros_gets_a_warning(caplog):
    text = "g (float[1,16] x) => (float[1,16] y) <float far = {100}> { h = MatMul (x, w)  below = Sub (h, far)  y = Relu (below) }"
    assert autocast.convert(parse(text, {"w": Draw().matrix()}), {"x": Draw(1).normal(8, 16)}).report.passed
    assert "only zeros in 'y'" in caplog.text


@settings(max_examples=60)
@given(
    shape=st.sampled_from([(12, 7), (40, 84), (6, 300), (3, 3000), (5, 9, 10), (16, 6, 6)]),
    damage=st.sampled_from(["zero", "negate", "shuffle"]),
    orders_of_magnitude=st.sampled_from([0, 1, 3, 6]),
    seed=st.integers(0, 1000),
    data=st.data(),
)
def test_damage_to_any_one_slice_fails(shape, damage, orders_of_magnitude, seed, data):
    d, size = Draw(seed), int(np.prod(shape))
    # The quantities of an output lie along a short last axis, or along the channels of an image.
    fields = 0 if len(shape) == 3 or shape[-1] > 1000 else len(shape) - 1
    scales = 10 ** d.uniform(-orders_of_magnitude / 2, orders_of_magnitude / 2, shape[fields])
    scale = np.broadcast_to(np.expand_dims(scales, [a for a in range(len(shape)) if a != fields]), shape)
    w = d.matrix(16, size) * scale.reshape(-1)
    text = (
        f"g (float[1,16] x) => (float[1,{','.join(map(str, shape))}] y) {{ h = MatMul (x, w)  y = Reshape (h, sizes) }}"
    )
    model, feeds = parse(text, {"w": w, "sizes": np.int64([1, *shape])}), {"x": d.normal(8, 16)}

    axis = data.draw(st.integers(0, len(shape) - 1))
    place = (slice(None),) * (axis + 1) + (data.draw(st.integers(0, shape[axis] - 1)),)
    damaged = w.reshape(16, *shape).copy()
    damaged[place] = {"zero": 0 * damaged[place], "negate": -damaged[place], "shuffle": np.roll(damaged[place], 1, 0)}[
        damage
    ]
    broken(model, feeds, w=damaged.reshape(16, size))
