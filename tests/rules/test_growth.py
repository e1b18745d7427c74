"""Sums, products and levels in their many spellings, on inputs that are longer, larger or flatter than calibration's."""

import numpy as np
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import low_nodes, measure, parse

NUMBERS = "float one = {1}, float zero = {0}, int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] last = {-1}"


def holds(interface, body, weights, calibration, unseen, constants=""):
    """Whether the result is accurate on the unseen feed, with the node 'dense' in 16 bits."""
    source = parse(f"g {interface} <{NUMBERS}{constants}> {{ {body} }}", weights, opset=17)
    verdict = measure(source, autocast.convert(source, calibration), [unseen])
    return verdict.worst < 0.01 and "dense" in verdict.low_nodes


def image(side):
    return {"x": Draw(side).normal(1, 4, side, side) + 0.5}


def tokens(length, scale=1.0):
    return {"x": Draw(length).normal(1, length, 16, scale=scale)}


def matrices(names):
    return {name: Draw(seed).matrix() for seed, name in enumerate(names)}


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceSum (rows, last)",
        "t = Transpose <perm = [0, 2, 1]> (rows)  shared = MatMul (rows, t)  area = ReduceSum (rows, last)  y = Div (shared, area)",
        """t = Transpose <perm = [0, 2, 1]> (rows)  kv = MatMul (rows, t)  top = MatMul (kv, rows)
        keys = ReduceSum (t, i1)  bottom = MatMul (keys, rows)  y = Div (top, bottom)""",
        "t = Transpose <perm = [0, 2, 1]> (rows)  s = MatMul (rows, t)  a = Softmax (s)  y = MatMul (a, rows)",
        'area = Einsum <equation = "bcn->bc"> (rows)  y = Unsqueeze (area, last)',
    ],
    ids=["a mask's area", "masks' overlap", "linear attention", "attention between channels", "a sum as an Einsum"],
)
def test_a_sum_over_the_pixels_of_a_larger_image(body):
    start = "[dense] h = Conv (x, k)  p = Sigmoid (h)  rows = Reshape (p, flat)"
    interface = "(float[1,4,H,W] x) => (float[1,4,?] y)"
    weights = {"k": Draw().kernel(4, 4, 1, 1)}
    assert holds(interface, f"{start}  {body}", weights, [image(16)], image(512), ", int64[3] flat = {1, 4, -1}")


@pytest.mark.parametrize("inverse", ["Reciprocal (bottom)", "Div (one, bottom)"])
def test_linear_attention_that_multiplies_by_an_inverse(inverse):
    body = f"""[dense] h = MatMul (x, w)  q = Softplus (h)  v = MatMul (x, u)
        kv = Einsum <equation = "nsd,nsv->ndv"> (q, v)  keys = ReduceSum <keepdims = 0> (q, i1)
        bottom = Einsum <equation = "nld,nd->nl"> (q, keys)  z = {inverse}
        mixed = Einsum <equation = "nld,ndv,nl->nlv"> (q, kv, z)  y = MatMul (mixed, w)"""
    assert holds("(float[1,T,16] x) => (float[1,T,16] y)", body, matrices("wu"), tokens(32), tokens(30_000))


@pytest.mark.parametrize(
    "names", [("past_kv", "past_z", "present_kv", "present_z"), ("kv_in", "z_in", "kv_out", "z_out")]
)
@pytest.mark.parametrize("update", ["new = MatMul (kt, v)  {2} = Add ({0}, new)", "{2} = Gemm (kt, v, {0})"])
def test_linear_attention_on_a_state_that_has_grown(update, names):
    interface = (
        "(float[1,16] x, float[16,16] {0}, float[16,1] {1}) => (float[1,16] y, float[16,16] {2}, float[16,1] {3})"
    )
    body = f"""[dense] h = MatMul (x, w)  k = Softplus (h)  v = MatMul (x, u)  kt = Transpose (k)  {update}
        {{3}} = Add ({{1}}, kt)  top = MatMul (k, {{2}})  bottom = MatMul (k, {{3}})  y = Div (top, bottom)"""

    def after(steps):
        d = Draw(steps)
        return {"x": d.normal(1, 16), names[0]: d.uniform(0, steps, 16, 16), names[1]: d.uniform(1, steps, 16, 1)}

    assert holds(interface.format(*names), body.format(*names), matrices("wu"), [after(8)], after(30_000))


def test_a_cache_whose_slots_are_written_by_adding_keeps_attention_in_16_bits():
    text = """g (float[1,16] x, float[32,16] past_k, float[32,1] slot) => (float[1,16] y, float[32,16] present_k) {
        h = MatMul (x, w)  new = Mul (slot, h)  present_k = Add (past_k, new)  kt = Transpose (present_k)
        [scores] s = MatMul (h, kt)  p = Softmax (s)  [mix] y = MatMul (p, present_k) }"""
    feed = {"x": Draw().normal(1, 16), "past_k": Draw(1).normal(32, 16), "slot": np.eye(32, 1, dtype=np.float32)}
    assert {"scores", "mix"} <= low_nodes(autocast.convert(parse(text, matrices("w")), [feed]))


def test_differences_of_running_sums_that_a_triangle_of_ones_makes():
    body = """[dense] h = MatMul (x, w)  s = MatMul (h, column)  steps = Softplus (s)
        length = Shape <start = 1, end = 2> (x)  square = Concat <axis = 0> (length, length)
        ones = ConstantOfShape <value = float[1] {1}> (square)  triangle = Trilu <upper = 0> (ones)
        totals = MatMul (triangle, steps)  across = Transpose <perm = [0, 2, 1]> (totals)  gaps = Sub (across, totals)
        past = Min (gaps, zero)  decay = Exp (past)  causal = Mul (decay, triangle)  y = MatMul (causal, h)"""
    weights = matrices("w") | {"column": Draw().matrix(16, 1)}
    assert holds("(float[1,T,16] x) => (float[1,T,16] y)", body, weights, tokens(32), tokens(1500))


def test_an_area_that_is_a_reduction():
    body = "[dense] h = MatMul (x, w)  e = Sigmoid (h)  sides = Mul (e, prior)  y = ReduceProd <axes = [2]> (sides)"
    small, large = ({**tokens(8), "prior": np.full((1, 8, 2), side, np.float32)} for side in (140, 540))
    interface = "(float[1,8,16] x, float[1,8,2] prior) => (float[1,8,1] y)"
    assert holds(interface, body, {"w": Draw().matrix(16, 2)}, small, large)


def test_integer_timestamps_that_are_later():
    body = """at = Cast <to = 1> (times)  latest = Gather <axis = 1> (at, last)  age = Sub (latest, at)
        more = Add (age, one)  weight = Reciprocal (more)  [dense] h = MatMul (x, w)  y = Mul (h, weight)"""
    early, late = ({**tokens(8), "times": start + 7 * np.arange(8).reshape(1, 8, 1)} for start in (0, 80_000))
    assert holds("(float[1,8,16] x, int64[1,8,1] times) => (float[1,8,16] y)", body, matrices("w"), early, late)


@pytest.mark.parametrize("change", ["Sub (ratio, one)", "Log (ratio)"])
def test_relative_changes_of_a_calmer_series(change):
    body = f"""before = Slice (x, i0, last, last)  after = Slice (x, i1, end, last)  ratio = Div (after, before)
        change = {change}  [dense] y = MatMul (change, w)"""
    wild, calm = ({"x": 100 * np.exp(Draw().normal(1, 8, 17, scale=scale).cumsum(-1))} for scale in (0.2, 0.002))
    assert holds("(float[1,8,17] x) => (float[1,8,16] y)", body, matrices("w"), wild, calm, ", int64[1] end = {17}")


def test_the_odds_of_a_more_confident_model():
    body = "[dense] h = MatMul (x, w)  p = Sigmoid (h)  q = Sub (one, p)  y = Div (p, q)"
    assert holds("(float[1,T,16] x) => (float[1,T,16] y)", body, matrices("w"), tokens(32), tokens(32, 2.8))
