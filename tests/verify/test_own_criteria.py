"""The user's own criteria steer the search as well as the verdict."""

import numpy as np
import pytest

import autocast
from autocast import ToleranceError, UsageError
from tests.cases.kit import Draw
from tests.support.commands import cli
from tests.support.graphs import chain, inputs
from tests.support.models import dense, halved, low_nodes, outputs, parse, rows, split, types, write_dense

HEADS = parse(
    'g (float[1,16] x) => (float[1,16] boxes, float[1,16] "scores:0") { [box] boxes = MatMul (x, w)  [score] "scores:0" = MatMul (x, v) }',
    {"w": Draw().matrix(), "v": Draw(1).matrix()},
)


def largest_difference(expected, actual, feed):
    return max(np.abs(expected[name] - actual[name]).max() for name in expected)


@pytest.mark.parametrize("tolerance", [{"scores:0": 1e-5}, {"boxes": 0.01, "": 1e-5}, ["0.01", "scores:0:1e-5"]])
def test_a_tolerance_for_one_output_costs_only_that_output_its_16_bits(tolerance, tmp_path):
    result = autocast.convert(HEADS, rows(), tolerance=tolerance, save_plan=tmp_path / "p.json")
    assert result.report.passed and low_nodes(result) & {"box", "score"} == {"box"}
    assert autocast.compare(HEADS, halved(HEADS), rows(), tolerance=tolerance).passed is False
    assert autocast.Plan.load(tmp_path / "p.json").options.tolerance == result.plan.options.tolerance


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": {"box": 1e-3}}, "no output 'box'.*Did you mean 'boxes'"),
        ({"atol": "boxes:much"}, "--atol must be a number from 0 up"),
        ({"tolerance": "boxes=0.1"}, "--tolerance must be a number above 0"),
        ({"metric": "iou"}, "a function, or script.py:function"),
        ({"metric": "absent.py:iou"}, "no such script"),
        ({"metric": largest_difference, "tolerance": {"boxes": 1}}, "cannot name an output"),
        ({"force_io_types": True, "keep_io_types": True}, "contradict"),
    ],
)
def test_wrong_criteria_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        autocast.convert(HEADS, rows(), **options)


def test_an_element_fails_only_beyond_both_limits():
    def passes(**limits):
        return autocast.compare(dense(), halved(dense()), rows(), **limits).passed

    assert passes() and not passes(atol=1e-4) and not passes(rtol=1e-4) and not passes(atol=1e-4, rtol=1e-4)
    assert (
        passes(atol=0.01) and passes(atol=0.01, rtol=0) and passes(atol={"y": 0.01, "": 0}) and passes(atol=0, rtol=10)
    )


def test_the_search_meets_an_elementwise_limit():
    model, data = chain(), inputs(16, 1)
    result = autocast.convert(model, data, atol=0.004)
    pairs = zip(outputs(model, split(data)), outputs(result, split(data)), strict=True)
    assert max(np.abs(want[0] - got[0]).max() for want, got in pairs) <= 0.004
    assert 0 < result.report.to_dict()["totals"]["low_share"] < 1


def test_the_error_is_the_metrics_mean_and_the_search_follows_it():
    seen = []

    def scores_only(expected, actual, feed):
        seen.append(feed["x"].shape)
        return np.abs(expected["scores:0"] - actual["scores:0"]).mean()

    assert autocast.compare(
        HEADS, halved(HEADS), rows(), metric=lambda e, a, feed: feed["x"][0, 0] ** 2
    ).error == pytest.approx((rows()["x"][:, 0] ** 2).mean())
    result = autocast.convert(HEADS, rows(), metric=scores_only, tolerance=1e-6)
    assert result.report.passed and low_nodes(result) & {"box", "score"} == {"box"} and set(seen) == {(1, 16)}
    assert "metric scores_only" in str(result.report)


def test_a_metric_that_counts_answers_still_leads_to_the_cause():
    def wrong_answers(expected, actual, feed):
        return float(expected["x24"].argmax() != actual["x24"].argmax())

    result = autocast.convert(chain(culprit=13), inputs(64, 1), metric=wrong_answers, tolerance=0.02, target="tensorrt")
    assert (
        result.report.passed and result.report.to_dict()["totals"]["low_share"] == 1 and "up" not in low_nodes(result)
    )


def test_a_metric_sees_the_models_own_decisions():
    text = "g (float[N,16] x) => (int64[N] y) { h = MatMul (x, w)  y = ArgMax <axis = 1, keepdims = 0> (h) }"
    model = parse(text, {"w": Draw().matrix()})
    report = autocast.compare(model, halved(model), rows(40_000), metric=lambda e, a, _: (e["y"] != a["y"]).mean())
    assert 0 < report.error < 0.01


def test_a_plan_does_not_keep_a_metrics_limit():
    plan = autocast.convert(dense(), rows(), metric=largest_difference, tolerance=5).plan
    assert plan.to_dict()["options"]["tolerance"] is None
    assert autocast.convert(dense(), rows(), plan=plan).report.to_dict()["tolerance"] == 0.01


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda expected, actual, feed: expected["logits"], "raised KeyError on calibration_data, sample 0"),
        (lambda expected, actual: 0, "raised TypeError"),
        (lambda expected, actual, feed: None, "returned None"),
        (lambda expected, actual, feed: "0.1", "returned '0.1'"),
        (lambda expected, actual, feed: float("nan"), "returned nan"),
        (lambda expected, actual, feed: actual["y"], "must return one number"),
    ],
)
def test_a_faulty_metric_gives_one_clear_error(metric, message):
    with pytest.raises(UsageError, match=message):
        autocast.convert(dense(), rows(), metric=metric)


def test_criteria_on_the_command_line_and_in_a_job_file(here):
    write_dense(here)
    (here / "mine.py").write_text(
        "def gap(expected, actual, feed):\n    print('hello')\n    return abs(expected['y'] - actual['y']).max()\n"
    )
    ended = cli("--onnx_path", "m.onnx", "-d", "c.npz", "--metric", "mine.py:gap", "--tolerance", "0.1")
    assert ended.code == 0 and "metric mine.py:gap" in ended.out and "hello" not in ended.out
    assert (
        cli("compare", "m.onnx", "m.fp16.onnx", "-d", "c.npz", "--tolerance", "0.1", "--tolerance", "y:1e-6").code == 3
    )

    job = '[[job]]\nonnx_path = "m.onnx"\ncalibration_data = "c.npz"\n'
    (here / "jobs.toml").write_text(
        f'{job}metric = "mine.py:gap"\n{job}output_path = "b.onnx"\ntolerance = {{y = 1e-3}}\natol = 0.1\n'
    )
    assert "2 done" in cli("batch", "jobs.toml").out
    (here / "mine.py").write_text("def gap(expected, actual, feed):\n    return 0\n")
    assert "1 done, 1 skipped" in cli("batch", "jobs.toml").out


LARGE = parse(
    "g (float[1,16] x) => (float[1,16] y) <float c = {1e4}> { u = Div (x, c)  y = MatMul (u, w) }",
    {"w": Draw().matrix()},
)


def test_a_forced_interface_is_16_bit_where_a_rule_only_feared_for_it(caplog):
    assert types(autocast.convert(LARGE, rows(scale=1e4)).to_proto())["x"] == 1
    assert types(autocast.convert(LARGE, rows(scale=1e4), force_io_types=True).to_proto())["x"] == 10
    assert "--force_io_types makes 'input x' 16-bit" in caplog.text


@pytest.mark.parametrize("verify_samples", [None, 0])
def test_a_forced_interface_that_overflows_is_an_error(verify_samples):
    with pytest.raises(ToleranceError, match="force_io_types"):
        autocast.convert(LARGE, rows(scale=1e6), force_io_types=True, verify_samples=verify_samples)


def test_a_metric_with_the_wrong_sign_or_sense_is_pointed_out(caplog):
    autocast.convert(dense(), rows(), metric=lambda *_: -5.0)
    assert "check its sign" in caplog.text
    with pytest.raises(autocast.ToleranceError, match="0 for equal outputs"):
        autocast.convert(dense(), rows(), metric=lambda *_: 1.0)
