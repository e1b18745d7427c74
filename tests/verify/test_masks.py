"""A fused model must honour masks of other patterns than the calibration data has."""

import numpy as np
import pytest

import autocast
from autocast import planning
from autocast.passes.retype import load_original
from tests.cases.kit import Draw
from tests.support.models import parse, run

MASKS = {
    "ones and zeros": ("int64", "keep = Cast <to = 9> (mask)", np.ones((4, 12), np.int64)),
    "booleans": ("bool", "keep = Identity (mask)", np.ones((4, 12), bool)),
    "additive": ("float", "keep = Equal (mask, zero)", np.zeros((4, 12), np.float32)),
}
FUSINGS = {
    "honoured": "m = Where (keep, s, low)",
    "dropped": "m = Identity (s)",
    "as a length": """f = Cast <to = 1> (keep)  length = ReduceSum (f)  places = Range (zero, twelve, one)
        first = Less (places, length)  m = Where (first, s, low)""",
}


def attention(kind, keep, masking, activation):
    text = f"""g (float[1,12,16] x, {kind}[1,12] mask) => (float[1,12,16] y)
        <float zero = {{0}}, float one = {{1}}, float twelve = {{12}}, float low = {{-10000}}> {{
        {keep}  q = MatMul (x, w)  k = Transpose <perm = [0,2,1]> (x)  s = MatMul (q, k)  {masking}
        p = Softmax (m)  c = MatMul (p, x)  {activation} }}"""
    model = parse(text, {"w": Draw().matrix(gain=0.2)})
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("fusing", FUSINGS)
@pytest.mark.parametrize("form", MASKS)
def test_a_fuser_is_used_only_if_its_model_honours_any_mask(form, fusing, monkeypatch):
    kind, keep, unpadded = MASKS[form]
    original = attention(kind, keep, FUSINGS["honoured"], "g = Sigmoid (c)  y = Mul (c, g)")
    fused = attention(kind, keep, FUSINGS[fusing], "y = com.microsoft.QuickGelu <alpha = 1.0> (c)")
    monkeypatch.setattr(planning, "fused_by", lambda fuser, graph: load_original(fused))
    data = {"x": Draw(1).normal(4, 12, 16), "mask": unpadded}
    result = autocast.convert(original, data, target="cuda", fuse=True, keep_io_types=True)

    warnings = " ".join(result.report.to_dict()["warnings"])
    assert ("pads on the left" in warnings) == (fusing != "honoured")
    left = unpadded[:1].copy()
    left[0, :5] = -10000 if kind == "float" else 0
    feed = {"x": data["x"][:1], "mask": left}
    np.testing.assert_allclose(run(result.to_proto(), feed)[0], run(original, feed)[0], atol=0.02)
