"""FP32 products are verified and priced with TF32, unless TF32 itself rules the tolerance out."""

import numpy as np
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.judge import relative_error
from tests.support.models import dense, halved, parse, rows

D = Draw()
W, X = D.matrix(64, 64), D.normal(32, 64)


def in_tf32(values):
    fraction, exponent = np.frexp(np.float64(values))
    return np.ldexp(np.round(fraction * 2048) / 2048, exponent)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e30])
@pytest.mark.parametrize(
    ("body", "weight"),
    [
        ("y = MatMul (x, w)", W),
        ("y = Gemm <transB = 1> (x, w)", W.T),
        ("t = Transpose (w)  y = MatMul (x, t)", W.T),
        ('y = Einsum <equation = "ik,kj->ij"> (x, w)', W),
    ],
)
def test_an_fp32_product_has_the_error_of_its_rounded_operands(body, weight, scale):
    model = parse(f"g (float[32,64] x) => (float[32,64] y) {{ {body} }}", {"w": np.ascontiguousarray(weight)})
    x = X * np.float32(scale)
    expected = relative_error(np.float64(x) @ np.float64(W), in_tf32(x) @ in_tf32(W))
    assert autocast.compare(model, model, {"x": x}).error == pytest.approx(expected, rel=0.05)
    assert autocast.compare(model, model, {"x": x}, gpu="t4").error == 0


def test_tf32_stays_on_where_it_is_harmless():
    report = autocast.convert(dense(), rows(), nodes_to_exclude="first").report.to_dict()
    assert report["verification"]["tf32"] is True and "--noTF32" not in report["trtexec"]


def offset_model():
    """Its weights cancel an offset of 300, which TF32 cannot hold any better than FP16 can."""
    centred = np.tile(W - W.mean(0), 8)
    model = parse("g (float[N,64] x) => (float[N,512] y) { y = MatMul (x, w) }", {"w": centred})
    return model, {"x": X + 300}


def test_tf32_is_turned_off_and_priced_where_the_original_fails_with_it():
    model, data = offset_model()
    report = autocast.convert(model, data, gpu="a100", batch_size=65536).report.to_dict()
    assert report["passed"] and report["verification"]["tf32"] is False and "--noTF32" in report["trtexec"]
    assert any("use_tf32=0" in warning and "--noTF32" in warning for warning in report["warnings"])
    assert all(entry["estimated_speedup"] < 0.8 for entry in report["speed"])


def test_no_tf32_setting_is_advised_where_it_would_change_nothing():
    model, data = offset_model()
    for report in (autocast.compare(model, halved(model), data), autocast.convert(model, data, gpu="t4").report):
        assert "TF32 must be off" not in str(report.to_dict()["warnings"]) and "--noTF32" not in str(report)
