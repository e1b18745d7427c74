"""Probabilities are judged by how much of them moves."""

import numpy as np
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import halved, outputs, parse, split

D = Draw()


def scores(op, width=12, bias=0.0):
    text = f"g (float[1,50,{width}] x) => (float[1,50,{width}] y) {{ h = MatMul (x, w)  z = Add (h, b)  y = {op} (z) }}"
    return parse(text, {"w": np.eye(width, dtype="f"), "b": np.full(width, bias, "f")})


@pytest.mark.parametrize(("op", "share"), [("Softmax", 0.5), ("Sigmoid", 1)])
def test_the_error_is_the_share_that_moves_over_all_feeds(op, share):
    model, data = scores(op), {"x": D.normal(6, 50, 12) * np.float32([0.1, 1, 3, 5, 8, 20])[:, None, None] - 2}
    want, got = (np.array(outputs(each, split(data))) for each in (model, halved(model)))
    report = autocast.compare(model, halved(model), data, target="cuda")
    assert report.error == pytest.approx(share * np.abs(want - got).sum() / want.sum(), rel=0.01)


def test_a_faint_response_on_an_empty_picture_fails_nothing():
    logits = np.where(D.uniform(0, 1, 8, 50, 12) < 0.2, 8, -8).astype("f")
    logits[3] = np.where(logits[3] > 0, -2, -8)
    assert autocast.compare(scores("Sigmoid"), scores("Sigmoid", bias=0.08), {"x": logits}).passed


@pytest.mark.parametrize(("logit", "passes"), [(0.1, True), (4, False), (-4, False)])
def test_one_confident_score_that_changes_side_fails_and_a_near_tie_does_not(logit, passes):
    model = scores("Sigmoid")
    flipping = parse(
        f"""g (float[1,50,12] x) => (float[1,50,12] y) <float odd = {{{logit}}}> {{
        is_odd = Equal (x, odd)  n = Neg (x)  z = Where (is_odd, n, x)  y = Sigmoid (z) }}"""
    )
    logits = np.where(D.uniform(0, 1, 64, 50, 12) < 0.5, 8, -8).astype("f")
    logits[20, 7, 3] = logit
    assert autocast.compare(model, flipping, {"x": logits}).passed is passes
