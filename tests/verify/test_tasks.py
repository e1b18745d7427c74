"""The verdict agrees with what a user does with the outputs, in both directions."""

import numpy as np
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import halved, low_nodes, outputs, parse, reasons, split, warnings, worst_finding

F = np.float32


def head(body, outputs="float[1,K] y", width=1, gain=1, bias=0, rows=1, seed=0, **more):
    """A small backbone, a last layer that gives ``z``, and the body after it."""
    d = Draw(seed)
    text = f"""g (float[{rows},32] x) => ({outputs}) {{
        [backbone] h = MatMul (x, w)  a = Tanh (h)  [last] p = MatMul (a, v)  z = Add (p, b)  {body} }}"""
    weights = {"w": d.matrix(32, 64), "v": d.matrix(64, width, gain), "b": np.zeros(width, F) + F(bias)}
    return parse(text.replace("[1,K]", f"[{rows},K]"), weights | more)


def samples(count=64, seed=1):
    return {"x": Draw(seed).normal(count, 32)}


def last_output(model, feeds):
    return np.concatenate([run[-1] for run in outputs(model, feeds)])


@pytest.mark.parametrize(
    "model",
    [
        head("y = Sigmoid (z)", width=80, bias=-17),
        head("y = Sigmoid (z)", bias=-12),
        head("y = Softmax (z)", width=2, gain=12, bias=[-35, 0]),
        head("s = Softmax (z)  y = Gather <axis = 1> (s, i)", width=2, bias=[-18, 0], i=np.int64([0])),
        head("s = Sigmoid (z)  y = Mul (s, s)", width=8, bias=-9),
        head("y = Tanh (z)", width=4, bias=[4, 4, -4, 4]),
        head("t = Tanh (z)  s = Mul (t, k)  y = Cast <to = 5> (s)", "int16[1,K] y", width=512, k=F(32767)),
        head(
            "s = Mul (z, k)  r = Round (s)  c = Max (r, r)  y = Cast <to = 6> (c)", "int32[1,K] y", width=64, k=F(900)
        ),
        head("s, y = TopK (z, k)", "int64[1,K] y", width=5000, bias=8, k=np.int64([300])),
    ],
    ids=[
        "empty scene",
        "rare event",
        "one class seen",
        "one score",
        "product",
        "policy",
        "audio",
        "pixels",
        "long list",
    ],
)
def test_a_sound_model_passes_and_keeps_its_products_in_16_bits(model):
    assert autocast.compare(model, halved(model), samples()).passed
    assert {"backbone", "last"} <= low_nodes(autocast.convert(model, samples()))


@pytest.mark.parametrize(
    "model",
    [
        head("s, y = TopK (z, k)", "int64[1,K] y", width=10, gain=0.05, bias=-200, k=np.int64([10])),
        head("y = Identity (z)", width=128, gain=0.002, bias=Draw().normal(128)),
        head("y = Identity (z)", bias=-20_000),
    ],
    ids=["order of a ranking", "narrow cone", "a level that is no mask"],
)
def test_a_broken_model_fails_and_is_mended_at_its_end(model):
    assert autocast.compare(model, halved(model), samples()).passed is False
    result = autocast.convert(model, samples())
    assert result.report.passed and "backbone" in low_nodes(result)


def test_a_ranking_in_the_wrong_order_fails_although_its_picks_and_scores_are_right():
    text = "g (float[1,32] x) => (int64[1,10] y) {{ z = MatMul (x, w)  s, y = TopK <largest = {}> (z, k) }}"
    right, wrong = (parse(text.format(way), {"w": Draw().matrix(32, 10), "k": np.int64([10])}) for way in (1, 0))
    assert worst_finding(autocast.compare(right, halved(wrong), samples()))["view"] == "flips"


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize(("body", "bias"), [("y = Sigmoid (z)", [7]), ("y = Softmax (z)", [0, 5])])
def test_the_riskiest_rows_stay_the_riskiest(body, bias, rows):
    model, data = head(body, width=len(bias), gain=3, bias=bias, rows=rows), samples(500)
    feeds = [{"x": batch} for batch in data["x"].reshape(-1, rows, 32)]

    def riskiest(each):
        return set(np.argsort(-last_output(each, feeds)[:, -1], kind="stable")[:20])

    assert len(riskiest(model) & riskiest(halved(model))) < 15
    assert "highest scores become ties" in warnings(autocast.compare(model, halved(model), data))
    result = autocast.convert(model, data)
    assert len(riskiest(model) & riskiest(result)) >= 19 and {"backbone", "last"} <= low_nodes(result)


def test_ties_from_the_last_digit_of_fp32_give_no_warning():
    model = head("y = Sigmoid (z)", gain=3, bias=13, rows=50)
    respelled = head("s = Sigmoid (z)  t = Add (s, k)  y = Sub (t, k)", gain=3, bias=13, rows=50, k=F(2))
    assert "ties" not in warnings(autocast.compare(model, respelled, samples(500)))
    assert "ties" in warnings(autocast.compare(model, halved(model), samples(500)))


def test_an_accuracy_warning_that_an_fp32_tail_cannot_remove_costs_no_speed():
    text = "g (float[1,32] x) => (float[1,8] y) { [dense] z = Gemm (x, w, b)  [end] y = Abs (z) }"
    model = parse(text, {"w": Draw().matrix(32, 8), "b": np.full(8, 200, F)})
    result = autocast.convert(model, samples())
    assert result.report.passed and not reasons(result)
    assert "The result passes, but" in warnings(result.report)


def test_indices_that_are_empty_on_some_feeds_are_verified():
    text = """g (float[1,16] x) => (float[2,K] y) <float zero = {0}> {
        h = MatMul (x, w)  above = Greater (h, zero)  i = NonZero (above)  y = Cast <to = 1> (i) }"""
    x = -np.ones((4, 16), F)
    x[1, [3, 5, 9]] = 1
    assert autocast.convert(parse(text, {"w": np.eye(16, dtype=F)}), {"x": x}).report.passed


def test_an_input_that_is_added_as_a_mask_hides_no_error():
    text = "g (float[1,32] x, float[1,8] mask) => (float[1,8] y) { z = MatMul (x, w)  s = Add (z, mask)  y = LogSoftmax (s) }"
    w, data = Draw().matrix(32, 8), {**samples(), "mask": F(-3e4) * (Draw().uniform(0, 1, 64, 8) < 0.3)}
    model = parse(text, {"w": w})
    assert autocast.compare(model, halved(model), data).passed
    assert autocast.compare(model, halved(model, w=1.05 * w), data).passed is False


@pytest.mark.parametrize(
    "body", ["y = Identity (z)", "y = Softmax (z)", "y = LogSoftmax (z)", "s = Softmax (z)  y = Transpose (s)"]
)
def test_the_summary_says_how_many_answers_stay(body):
    model, data = head(body, "float[A,B] y", width=50, gain=0.3, bias=2), samples(128)
    result = autocast.convert(model, data, low_precision_type="bf16", nodes_to_include=".*", force_io_types=True)
    answers = [[run[0].argmax() for run in outputs(each, split(data))] for each in (model, result)]
    share = np.mean(np.equal(*answers))
    assert share < 1 and f"the highest score stays the same for {np.floor(share * 1000) / 1000:.1%}" in str(
        result.report
    )
