from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import autocast
from autocast import ToleranceError
from autocast.verify.verdict import least_margin, margin
from tests.cases.kit import Draw, build
from tests.support.commands import cli
from tests.support.graphs import chain, inputs
from tests.support.models import dense, low_nodes, measure, parse, reasons, rows, split, write_dense


def test_the_search_promotes_the_culprit_and_nothing_heavy():
    model = chain(culprit=13)
    result = autocast.convert(model, inputs(16, 1), target="tensorrt")
    assert {name for name, why in reasons(result).items() if why.startswith("tolerance")} <= {"up", "down"}
    verdict = measure(model, result, split(inputs(16, 2)))
    assert verdict.low_macs == 1 and verdict.error < 0.01


def test_a_heavy_culprit_is_found_among_its_like():
    model = chain()
    onto_ones = np.linalg.qr(Draw(7).normal(64, 64))[0] + 40 * (Draw(8).normal(64, 1) @ np.ones((1, 64), np.float32))
    centring = np.eye(64, dtype=np.float32) - np.float32(1 / 64)
    for index, values in ((9, onto_ones), (10, centring)):
        model.graph.initializer[index + 1].CopyFrom(onnx.numpy_helper.from_array(values, f"w{index}"))
    result = autocast.convert(model, inputs(16, 1))
    assert {name for name in reasons(result) if name.startswith("layer")} == {"layer9", "layer10"}


def test_tighter_tolerances_hold_on_unseen_data_with_ever_less_in_16_bits():
    model, shares = chain(), []
    for tolerance in (2e-3, 1.2e-3, 8e-4):
        result = autocast.convert(model, inputs(32, 1), tolerance=tolerance, target="cuda", gpu="t4")
        verdict = measure(model, result, split(inputs(32, 2)))
        assert verdict.error <= tolerance
        shares.append(verdict.low_macs)
    assert shares[0] == 1 and shares[0] > shares[1] > 0.3 and shares[1] > shares[2] > 0.1


def test_a_tolerance_that_nothing_meets_gives_the_original_and_says_so(caplog):
    result = autocast.convert(dense(), rows(), tolerance=1e-9)
    assert result.report.passed and not low_nodes(result)
    assert "No node went to FP16" in caplog.text


def test_an_overflow_that_the_rules_were_told_to_ignore_is_still_caught():
    model = parse(
        "g (float[1,16] x) => (float[1,16] y) <float small = {0.001}> { [square] s = Mul (x, x)  y = Mul (s, small) }"
    )
    result = autocast.convert(model, rows(scale=400), data_max=float("inf"))
    assert "overflow" in reasons(result)["square"] and result.report.passed


def test_forced_nodes_that_rule_the_tolerance_out_are_an_error_unless_the_user_insists():
    model, data = chain(4, culprit=1), inputs(8, 1)
    with pytest.raises(ToleranceError, match=r"would pass.*--verify_samples 0"):
        autocast.convert(model, data, nodes_to_include="up")
    assert autocast.convert(model, data, nodes_to_include="up", verify_samples=0).report.passed is None


def test_a_missed_tolerance_gives_exit_3_and_no_file(tmp_path):
    model, data = write_dense(tmp_path)
    ended = cli("--onnx_path", model, "-d", data, "-opi", "MatMul", "--tolerance", "1e-6")
    assert ended.code == 3 and not list(tmp_path.glob("*.fp16.onnx"))


def test_the_same_request_gives_the_same_bytes():
    first, second = (autocast.convert(chain(), inputs(16, 1), tolerance=1e-3).to_proto() for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()


def test_a_margin_costs_at_most_a_twentieth_where_the_rules_plan_already_passes():
    model, data = chain(), inputs(16, 1)
    plain = autocast.convert(model, data).report.to_dict()
    near = autocast.convert(model, data, tolerance=1.02 * plain["verification"]["needed_tolerance"]).report.to_dict()
    assert near["passed"]
    assert near["totals"]["weight_bytes"]["after"] <= 1.05 * plain["totals"]["weight_bytes"]["after"]
    for before, after in zip(plain["speed"], near["speed"], strict=True):
        assert after["estimated_seconds"]["after"] <= 1.05 * before["estimated_seconds"]["after"]


def test_the_sine_of_a_snake_activation_is_no_angle():
    text = """g (float[1,16] x) => (float[1,16] y) <float two = {2}> {
        [first] h = MatMul (x, w)  a = Mul (h, alpha)  s = Sin (a)  p = Pow (s, two)  r = Div (p, alpha)  t = Add (h, r)
        [second] y = MatMul (t, w) }"""
    model = parse(text, {"w": Draw().matrix(), "alpha": Draw().uniform(0.5, 2, 16)})
    assert not reasons(autocast.convert(model, rows()))


def test_a_deep_stack_is_cured_by_its_stream_and_keeps_its_products():
    lines = [f"m{i} = MatMul (x{i}, w{i})  t{i} = Tanh (m{i})  x{i + 1} = Add (x{i}, t{i})" for i in range(200)]
    d = Draw()
    weights = {f"w{i}": d.matrix(gain=0.01) for i in range(200)}
    model = parse(f"g (float[1,16] x0) => (float[1,16] x200) {{ {' '.join(lines)} }}", weights)
    report = autocast.convert(model, {"x0": d.normal(16, 16)}, tolerance=1e-3, target="tensorrt").report.to_dict()
    assert report["passed"] and report["choices"] and report["totals"]["low_share"] > 0.95


def test_the_margin_grows_with_the_scatter_and_shrinks_with_the_number_of_feeds():
    def aim(errors):
        return margin(SimpleNamespace(feed_errors=errors))

    assert aim([1.0] * 8) == 1 > aim([1.0, 2.0] * 32) > aim([1.0, 2.0] * 4) > aim([0.0] * 7 + [1.0])
    assert aim([1.0]) == pytest.approx(aim([0.0] * 7 + [1.0]))


def test_a_lucky_plan_is_held_to_the_scatter_of_the_plans_near_it():
    def verdict(severity, errors):
        return SimpleNamespace(worst=SimpleNamespace(severity=severity), feed_errors=errors)

    faulty, scattered, lucky = verdict(50, [1, 1, 1, 99]), verdict(1.1, [1, 1, 2, 3]), verdict(0.8, [1, 1, 1, 1])
    assert margin(faulty) < margin(scattered) < margin(lucky)
    assert least_margin([faulty, scattered, lucky]) == margin(scattered)
    assert least_margin([faulty, lucky]) == margin(lucky)
    assert least_margin([faulty]) == margin(faulty)


def test_a_plan_without_margin_stands_where_every_rounding_touches_a_forced_node():
    model = build("g (float[1,16] x) => (float[1,16] y) { y = MatMul (x, w) }", {"w": Draw(0).matrix()})
    data = {"x": Draw(1).normal(8, 16)}
    error = autocast.convert(model, data, op_types_to_include="MatMul").report.error
    assert autocast.convert(model, data, op_types_to_include="MatMul", tolerance=error * 1.05).report.passed


def test_a_product_goes_to_fp32_with_its_bias_where_a_cast_would_split_their_kernel():
    result = autocast.convert(chain(culprit=13), inputs(16, 1), target="cuda")
    assert set(reasons(result)) == {"layer12", "up", "down"}


def test_one_plan_mends_a_long_sum_and_a_sensitive_add_and_moves_nothing_else():
    d = Draw()
    layers = " ".join(f"m{i} = MatMul (x{i}, w{i})  x{i + 1} = Tanh (m{i})" for i in range(8))
    text = f"""g (float[1,256,64] x0) => (float[1,256,64] y) <float big = {{300}}> {{ {layers}
        [up] u = Add (x8, big)  [down] s = Sub (u, big)  h = MatMul (s, wide)  r = Relu (h)
        [long] t = MatMul (r, narrow)  n = LayerNormalization (t, gain)  y = MatMul (n, w0) }}"""
    weights = {f"w{i}": d.matrix(64, 64, gain=1.3) for i in range(8)}
    weights |= {"wide": d.matrix(64, 4096), "narrow": d.normal(4096, 64, scale=0.01) + 0.003, "gain": np.ones(64, "f")}
    result = autocast.convert(parse(text, weights), {"x0": d.normal(4, 256, 64)})
    assert result.report.passed and set(result.plan.fp32_arithmetic) == {"long"}
    assert {"up", "down"} <= set(reasons(result)) <= {"up", "down", "make_x8"}


def test_a_search_that_costs_most_of_the_gain_names_what_would_be_faster():
    data = {"x0": Draw(1).normal(4, 4096, 256)}
    model = chain(8, width=256)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4096
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 4096
    report = autocast.convert(model, data, tolerance=0.0012).report.to_dict()
    (advice,) = [warning for warning in report["warnings"] if "over half of the gain" in warning]
    assert f"--tolerance {report['choices'][0]['tolerance']:g} gives" in advice and "--metric" in advice
    assert "--target cuda would give about" in advice
    said = next(entry["estimated_speedup"] for entry in report["other_targets"] if entry["target"] == "cuda")
    got = autocast.convert(model, data, tolerance=0.0012, target="cuda").report.to_dict()["speed"][0]
    assert got["estimated_speedup"] == pytest.approx(said, rel=0.1)


def test_the_progress_of_a_search_has_a_total(caplog, monkeypatch):
    monkeypatch.setattr("autocast.log.SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level("INFO", "autocast"):
        autocast.convert(chain(), inputs(16, 1), tolerance=0.002)
    lines = [line.split() for line in caplog.messages if line.startswith("Searching")]
    assert len({words[3] for words in lines}) == 1 and int(lines[-1][1]) == len(lines) <= int(lines[0][3])


def test_where_fp16_sums_flip_a_confident_score_the_report_names_the_target_that_has_none(caplog):
    caplog.set_level("INFO", "autocast")
    text = """g (float[64,512] x) => (float[64,256] y) {
        [up] h = MatMul (x, w)  [down] z = MatMul (h, w2)  y = Sigmoid (z) }"""
    draw = Draw()
    large = 2000 * draw.matrix(1024, 256)  # the second half of each sum cancels the first
    weights = {
        "w": np.tile(draw.matrix(512, 1024), 2),
        "w2": np.concatenate([large, 3 * draw.matrix(1024, 256) - large]),
    }
    model = parse(text, {name: np.float32(np.float16(values)) for name, values in weights.items()})
    report = autocast.convert(model, {"x": draw.normal(256, 512)}, keep_io_types=True, tolerance=0.1).report.to_dict()
    assert "a confident score changes side" in caplog.text
    assert "cuda" in [entry["target"] for entry in report["other_targets"]]
