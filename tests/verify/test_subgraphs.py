"""Decisions and divergences inside If, Loop and Scan."""

import numpy as np
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import halved, low_nodes, parse

D = Draw()
WEIGHTS = {"w": D.matrix(gain=2), "v": D.matrix(16, 100), "table": D.normal(100, 16)}
STEP = """z = MatMul (s, w)  [dense] logits = MatMul (z, v)  [pick] t = ArgMax <axis = 1, keepdims = 0> (logits)
    word = Gather (table, t)  both = Add (z, word)  next = Tanh (both)"""
LOOP = f"""Loop (steps, , {{start}}) <body = step (int64 i, bool go, float[1,16] s) => (bool on, float[1,16] next, int64[1] t) {{{{
    on = Identity (go)  {STEP} }}}}>"""
GREEDY = {
    "loop": f"last, tokens = {LOOP.format(start='x')}",
    "scan": f"""last, tokens = Scan (x, ticks) <num_scan_inputs = 1,
        body = step (float[1,16] s, int64 tick) => (float[1,16] next, int64[1] t) {{ {STEP} }}>""",
    "loop in an if": f"""tokens = If (yes) <
        then_branch = a () => (int64[30,1] inner) {{ last, inner = {LOOP.format(start="x")} }},
        else_branch = b () => (int64[30,1] none) {{ none = Identity (zeros) }}>""",
    "loop in a loop": f"""end, rows = Loop (two, , x) <body = outer (int64 j, bool more, float[1,16] r) => (bool again, float[1,16] last, int64[30,1] inner) {{
        again = Identity (more)  last, inner = {LOOP.format(start="r")} }}>  tokens = Gather (rows, one)""",
}
CONSTANTS = {"steps": 30, "two": 2, "one": 1, "yes": True, "ticks": np.arange(30), "zeros": np.zeros((30, 1), int)}


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("form", GREEDY)
def test_a_greedy_decoder_goes_on_with_the_originals_tokens(form, opset):
    constants = {name: np.array(value) for name, value in CONSTANTS.items() if name in GREEDY[form]}
    model = parse(f"g (float[1,16] x) => (int64[30,1] tokens) {{ {GREEDY[form]} }}", WEIGHTS | constants, opset=opset)
    result = autocast.convert(model, {"x": Draw(1).normal(32, 16)})
    (decision,) = result.report.to_dict()["verification"]["decisions"]
    assert result.report.passed and "dense" in low_nodes(result)
    assert decision["total"] == 32 * 30 * (2 if form == "loop in a loop" else 1) and decision["input_error"] > 0


def test_a_decoder_that_chooses_other_tokens_fails():
    model = parse(
        f"g (float[1,16] x) => (int64[30,1] tokens) {{ {GREEDY['loop']} }}", WEIGHTS | {"steps": np.array(30)}
    )
    assert autocast.compare(model, halved(model, v=WEIGHTS["v"][:, ::-1]), {"x": Draw(1).normal(8, 16)}).passed is False


@pytest.mark.parametrize("opset", [13, 18])
def test_a_filter_in_a_branch_is_replayed_also_when_it_finds_nothing(opset):
    text = """g (float[1,200,16] x, bool[1] flag) => (int64[3,K] found) <float limit = {2.7}, int64[3,1] nothing = {0, 0, 0}> {
        [dense] h = MatMul (x, w)
        found = If (flag) <then_branch = a () => (int64[3,K] some) { above = Greater (h, limit)  f = Cast <to = 1> (above)  some = NonZero (f) },
            else_branch = b () => (int64[3,1] none) { none = Identity (nothing) }> }"""
    data = {"x": Draw(1).normal(60, 200, 16), "flag": np.arange(60) % 6 != 0}
    data["x"][1] = 0
    result = autocast.convert(parse(text, {"w": Draw().matrix()}, opset=opset), data)
    assert result.report.passed and "dense" in low_nodes(result)
    comparison, filtering = result.report.to_dict()["verification"]["decisions"]
    assert comparison["total"] == 50 * 200 * 16 and 0 < filtering["total"] < comparison["total"] / 100


def test_a_divergence_is_located_inside_a_loop_at_its_first_iteration():
    text = """g (float[1,16] x) => (float[1,16] y) <int64 steps = {8}, float gain = {3}> {
        y = Loop (steps, , x) <body = step (int64 i, bool go, float[1,16] s) => (bool on, float[1,16] next) {
            on = Identity (go)  [first] grown = Mul (s, gain)  [square] p = Mul (grown, grown)  next = Sqrt (p) }> }"""
    model = parse(text)
    report = autocast.compare(model, halved(model), {"x": Draw().uniform(1, 2, 4, 16)})
    found = report.to_dict()["verification"]["divergence"]
    assert (found["node"], found["overflows"], found["iteration"]) == ("square", True, 4)
