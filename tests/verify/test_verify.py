import numpy as np
import pytest

import autocast
from autocast.passes.normalize import load_graph
from autocast.verify.emulation import emulate
from autocast.verify.statistic import relative_error
from tests.cases.kit import Draw
from tests.support.models import dense, low_nodes, measure, parse, rows, run, split

W = {"w": Draw().matrix()}


def test_the_emulation_overflows_where_the_cpu_provider_does_not():
    text = """g (float[1] x) => (float[1] y) {
        h = Cast <to = 10> (x)  square = Mul (h, h)  back = Div (square, h)  y = Cast <to = 1> (back) }"""
    model, feed = parse(text), {"x": np.float32([300])}
    assert run(model, feed)[0] == 300
    assert run(emulate(load_graph(model)).proto, feed)[0] == np.inf


def test_the_emulation_rounds_bf16_and_inside_subgraphs():
    text = """g (float[1] x, bool c) => (float[1] y) { y = If (c) <
        then_branch = t () => (float[1] a) { h = Cast <to = 16> (x)  s = Add (h, h)  a = Cast <to = 1> (s) },
        else_branch = e () => (float[1] b) { b = Neg (x) }> }"""
    assert run(emulate(load_graph(parse(text))).proto, {"x": np.float32([1.001]), "c": np.array(True)})[0] == 2


@pytest.mark.parametrize("low", ["fp16", "bf16"])
@pytest.mark.parametrize("keep_io_types", [True, False])
def test_the_reported_error_is_the_yardsticks(low, keep_io_types):
    data = rows(16, 64)
    result = autocast.convert(dense(64), data, low_precision_type=low, keep_io_types=keep_io_types, target="cuda")
    assert result.report.error == pytest.approx(measure(dense(64), result, split(data)).error, rel=0.05)


def test_the_feeds_that_set_the_extremes_are_among_those_verified():
    data = rows(300)
    data["x"][137] *= 50
    data["x"][211] /= 50
    checked = autocast.convert(dense(), data, verify_samples=10).report.to_dict()["verification"]["feeds"]
    numbers = [entry["feed"] for entry in checked]
    assert len(set(numbers)) == 10 and {137, 211} <= set(numbers)


def test_no_verification_is_not_a_pass():
    report = autocast.convert(dense(), rows(), verify_samples=0).report
    assert (report.passed, report.error) == (None, None)


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize("noise", ["RandomNormalLike (h)", "RandomUniform <shape = [1, 16]> ()"])
def test_random_operators_get_the_same_noise_in_both_models(noise, opset):
    text = f"g (float[1,16] x) => (float[1,16] y) {{ [a] h = MatMul (x, w)  n = {noise}  s = Add (h, n)  [b] y = MatMul (s, w) }}"
    first, second = (autocast.convert(parse(text, W, opset=opset), rows(100)) for _ in range(2))
    assert 0 < first.report.error == second.report.error < 0.002
    assert {"a", "b"} <= low_nodes(first)
    assert noise.split()[0] in {node.op_type for node in first.to_proto().graph.node}


def test_near_ties_are_counted_and_do_not_send_a_classifier_to_fp32():
    model = parse(
        "g (float[N,16] x) => (int64[N] y) { [dense] h = MatMul (x, w)  y = ArgMax <axis = 1, keepdims = 0> (h) }", W
    )
    result = autocast.convert(model, rows(40_000))
    (decision,) = result.report.to_dict()["verification"]["decisions"]
    assert "dense" in low_nodes(result) and result.report.passed
    assert 0 < decision["flipped"] < decision["total"] / 100 and 0 < decision["input_error"] < 0.001


def test_suppression_and_top_k_are_replayed():
    text = """g (float[1,300,16] x) => (int64[K,3] kept, float[1,1,20] best)
    <int64[1] k = {20}, float[1] overlap = {0.5}> {
        [box] boxes = MatMul (x, to_box)  [score] s = MatMul (x, to_score)  t = Transpose <perm = [0, 2, 1]> (s)
        scores = Sigmoid (t)  best, places = TopK (scores, k)  kept = NonMaxSuppression (boxes, scores, k, overlap) }"""
    model = parse(text, {"to_box": Draw().matrix(16, 4), "to_score": Draw(1).matrix(16, 1)})
    result = autocast.convert(model, {"x": Draw(2).normal(40, 300, 16)})
    assert {"box", "score"} <= low_nodes(result) and len(result.report.to_dict()["verification"]["decisions"]) == 2


def test_decisions_that_flip_all_the_time_are_not_near_ties():
    text = """g (float[1,16] x) => (int64[1,16] y) <float steps = {3000}, int64 two = {2}> {
        [dense] h = MatMul (x, w)  s = Mul (h, steps)  i = Cast <to = 7> (s)  y = Mod (i, two) }"""
    assert "dense" not in low_nodes(autocast.convert(parse(text, W), rows()))


def test_a_failure_by_flips_names_the_decision():
    text = """g (float[1,16] x) => (int64[1,16] y) <float steps = {3000}, int64 two = {2}> {
        [dense] h = MatMul (x, w)  s = Mul (h, steps)  [whole] i = Cast <to = 7> (s)  y = Mod (i, two) }"""
    with pytest.raises(autocast.ToleranceError, match=r"'whole' makes \d+ of its \d+ choices differently"):
        autocast.convert(parse(text, W), rows(), nodes_to_include=["dense"], tolerance=0.01)


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([3.0, 4.0], [3.0, 4.5], 0.1),
        ([3.0, 4.0, -np.inf], [3.0, 4.5, -np.inf], 0.1),
        ([3e30, 4e30], [3e30, 4.5e30], 0.1),
        ([3e-25, 4e-25], [3e-25, 4.5e-25], 0.1),
        ([1.0, 2.0], [1.0, np.nan], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([0.0], [0.0], 0),
        ([], [], 0),
    ],
)
def test_the_error_of_a_float_tensor(expected, actual, error):
    assert relative_error(np.float32(expected), np.float32(actual)) == pytest.approx(error, rel=1e-5)


def test_the_error_of_integers_is_the_share_that_differs():
    assert relative_error(np.array([1, 2, 3, 4]), np.array([1, 2, 3, 9])) == 0.25
