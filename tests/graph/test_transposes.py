import numpy as np
import onnxruntime as ort
import pytest

import autocast
from autocast.graph.sessions import with_fused_transposes
from tests.cases.kit import Draw
from tests.support.models import parse

WEIGHTS = {"w": Draw(0).matrix(2048, 512)}


def run(model, x):
    return ort.InferenceSession(model.SerializeToString()).run(None, {"x": x})


def operators(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("shape", [(512,), (3, 512), (2, 3, 512), (2, 0, 512)])
@pytest.mark.parametrize("perm", ["", "<perm = [1, 0]>"])
def test_a_tied_weight_is_multiplied_where_it_lies(shape, perm):
    leading = "".join(f"{size}," for size in shape[:-1])
    text = f"g (float[{leading}512] x) => (float[{leading}2048] y) {{ t = Transpose {perm} (w)  y = MatMul (x, t) }}"
    fused = with_fused_transposes(parse(text, WEIGHTS))
    x = Draw(1).normal(*shape)
    assert operators(fused) == ["FusedMatMul"]
    np.testing.assert_allclose(run(fused, x)[0], x @ WEIGHTS["w"].T, atol=1e-5)


def test_a_transpose_that_is_read_elsewhere_stays():
    text = "g (float[1,512] x) => (float[1,2048] y, float[512,2048] t) { t = Transpose (w)  y = MatMul (x, t) }"
    fused = with_fused_transposes(parse(text, WEIGHTS))
    assert operators(fused) == ["Transpose", "FusedMatMul"]
    np.testing.assert_array_equal(run(fused, Draw(1).normal(1, 512))[1], WEIGHTS["w"].T)


def test_a_transpose_that_moves_nothing_is_left_alone():
    text = "g (float[1,2048] x) => (float[1,512] y) { t = Transpose <perm = [0, 1]> (w)  y = MatMul (x, t) }"
    assert operators(with_fused_transposes(parse(text, WEIGHTS))) == ["Transpose", "MatMul"]


def test_the_result_keeps_its_standard_operators():
    text = "g (float[1,512] x) => (float[1,2048] y) { t = Transpose (w)  y = MatMul (x, t) }"
    result = autocast.convert(parse(text, WEIGHTS), {"x": Draw(1).normal(4, 512)})
    assert result.report.passed
    assert 1e-4 < result.report.to_dict()["error"] < 2e-3
    assert operators(result.to_proto()) == ["Transpose", "MatMul"]
