"""Arithmetic on weights is done in FP32, before they are rounded."""

import numpy as np
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import low_nodes, measure, parse, rows, weight

D = Draw()


def ops(result):
    return [node.op_type for node in result.to_proto().graph.node]


@pytest.mark.parametrize("width", [16, 64])
def test_a_weight_norm_is_folded_and_rounded_once(width):
    text = f"g (float[1,{width}] x) => (float[1,{width}] y) {{ n = ReduceL2 (v, axis)  d = Div (v, n)  w = Mul (d, g)  y = MatMul (x, w) }}"
    v, g = D.matrix(width, width), D.uniform(1, 2, width)
    model = parse(text, {"v": v, "g": g, "axis": np.int64([0])})
    result = autocast.convert(model, rows(width=width))
    assert ops(result) == ["MatMul"] and len(result.to_proto().graph.initializer) == 1
    np.testing.assert_allclose(
        weight(result.to_proto(), "w"), v / np.linalg.norm(v, axis=0) * g, rtol=2**-11, atol=1e-7
    )
    assert autocast.convert(model, plan=result.plan).to_proto() == result.to_proto()
    assert "Div" in ops(autocast.convert(model, rows(width=width), no_rescale=True))


def test_a_table_that_is_resized_to_a_fixed_input_is_folded():
    text = """g (float[1,4,8,8] x) => (float[1,4,8,8] y) {
        sizes = Shape (x)  places = Resize <mode = "cubic"> (table, , , sizes)  s = Add (x, places)  y = Conv (s, k) }"""
    model = parse(text, {"table": D.normal(1, 4, 37, 37), "k": D.kernel(4, 4, 1, 1)})
    result = autocast.convert(model, {"x": D.normal(4, 4, 8, 8)})
    assert result.report.passed and [op for op in ops(result) if op != "Cast"] == ["Add", "Conv"]


def test_the_shape_of_a_constant_is_folded_although_inference_does_not_know_it():
    text = """g (float[1,16] x) => (float[1,16] y) {
        sizes = Abs (negated)  ones = Expand (one, sizes)  again = Shape (ones)
        halves = Expand (half, again)  bias = Add (halves, ones)  h = MatMul (x, w)  y = Add (h, bias) }"""
    model = parse(
        text, {"negated": np.int64([-1, -16]), "one": np.float32([1]), "half": np.float32([0.5]), "w": D.matrix()}
    )
    result = autocast.convert(model, rows())
    assert result.report.passed and weight(result.to_proto(), "bias").tolist() == [[1.5] * 16]


def test_nothing_is_folded_that_would_make_the_file_larger():
    text = "g (float[1,64] x) => (float[1,64] y) { w = Mul (column, row)  t = Mul (tied, two)  h = MatMul (x, w)  i = MatMul (h, t)  y = MatMul (i, tied) }"
    model = parse(
        text,
        {"column": D.matrix(64, 1), "row": D.matrix(1, 64), "tied": D.matrix(64, 64), "two": np.array(2, np.float32)},
    )
    assert ops(autocast.convert(model, rows(width=64))).count("Mul") == 2


@pytest.mark.parametrize(
    ("product", "shape", "kernel"),
    [
        ("Conv (x, k)", (4, 4, 3, 3), (4, 4, 1, 1)),
        ("Conv <group = 2> (x, k, b)", (4, 4, 3, 3), (4, 2, 1, 1)),
        ("ConvTranspose (x, k, b)", (4, 4, 3, 3), (4, 4, 1, 1)),
        ("Gemm (x, k, b)", (4, 4), (4, 4)),
        ("Gemm <transB = 1, alpha = 2.0> (x, k)", (4, 4), (4, 4)),
    ],
)
def test_a_batch_norm_goes_into_the_weights_before_it(product, shape, kernel):
    sizes = ",".join(map(str, shape))
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {{ [dense] h = {product}  y = BatchNormalization (h, g, s, m, v) }}"
    weights = {"k": D.kernel(*kernel), "g": D.normal(4), "s": D.normal(4), "m": D.normal(4), "v": D.uniform(0.1, 2, 4)}
    model, feed = parse(text, weights | ({"b": D.normal(4)} if "b)" in product else {})), {"x": D.normal(*shape)}
    result = autocast.convert(model, feed)
    assert len(ops(result)) == 1 and "dense" in low_nodes(result) and measure(model, result, [feed]).worst < 0.002
    assert "BatchNormalization" in ops(autocast.convert(model, feed, op_types_to_exclude="BatchNormalization"))


def test_constant_factors_and_shifts_between_convolutions_go_into_the_weights():
    text = """g (float[1,4,6] x) => (float[1,4,6] y) {
        h = Conv (x, k)  a = Mul (h, gain)  b = Add (a, shift)  r = Relu (b)  y = Conv (r, k2) }"""
    weights = {"k": D.kernel(4, 4, 1), "k2": D.kernel(4, 4, 1), "gain": D.uniform(1, 2, 4, 1), "shift": D.normal(1)}
    model, feed = parse(text, weights), {"x": D.normal(1, 4, 6)}
    result = autocast.convert(model, feed)
    assert sorted(ops(result)) == ["Conv", "Conv", "Relu"] and measure(model, result, [feed]).worst < 0.002
    assert "Mul" in ops(autocast.convert(model, feed, no_rescale=True))
