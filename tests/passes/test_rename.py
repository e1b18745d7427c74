"""A tensor that keeps its name keeps its meaning."""

import numpy as np
import onnx
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.blocks import BLOCK_TOKENS, encoder
from tests.support.graphs import IDS, PADDED, block, masked
from tests.support.models import dense, parse, rows

D = Draw()
FOLDABLE = parse(
    """g (float[1,16,8,8] x) => (float[1,16,8,8] y) {
        h = Conv (x, w, b)  n = BatchNormalization (h, gain, shift, mean, variance)  r = Relu (n)  y = Conv (r, v) }""",
    {name: D.kernel(16, 16, 1, 1) for name in "wv"}
    | {name: D.uniform(0.2, 0.5, 16) for name in ("b", "gain", "shift", "mean", "variance")},
)
REQUESTS = {
    "folded": (FOLDABLE, {"x": D.normal(4, 16, 8, 8)}, {}),
    "rescaled": (block(), IDS, {}),
    "clamped": (masked("times"), PADDED, {}),
    "fused": (encoder(), BLOCK_TOKENS, {"target": "cuda", "fuse": True}),
}


def weights(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize("request_name", REQUESTS)
def test_a_weight_under_its_old_name_is_only_rounded(request_name):
    model, data, options = REQUESTS[request_name]
    result = autocast.convert(model, data, **options)
    before, after = weights(model), weights(result.to_proto())
    assert before.keys() & after.keys()
    for name in before.keys() & after.keys():
        np.testing.assert_array_equal(before[name].astype(after[name].dtype), after[name])


def test_the_report_maps_a_folded_weight_and_its_bias_to_their_new_names():
    result = autocast.convert(*REQUESTS["folded"][:2])
    renamed, after = result.report.to_dict()["renamed"], weights(result.to_proto())
    assert renamed.keys() == {"w", "b"} and set(renamed.values()) <= after.keys() and "v" in after


def test_rescaled_weights_and_activations_are_renamed():
    result = autocast.convert(block(), IDS)
    report, converted = result.report.to_dict(), result.to_proto()
    before, after = weights(block()), weights(converted)
    factor = 2.0 ** report["rescaling"]["weights"]["w_down"]
    np.testing.assert_allclose(after[report["renamed"]["w_down"]], before["w_down"] * factor, rtol=1e-2, atol=1e-7)
    written = {name for node in converted.graph.node for name in node.output}
    assert "update" not in written and report["renamed"]["update"] in written


def test_a_plain_conversion_renames_nothing():
    assert autocast.convert(dense(64), rows(width=64)).report.to_dict()["renamed"] == {}
