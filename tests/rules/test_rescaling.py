import numpy as np
import onnx
import pytest

import autocast
from autocast.graph.save import to_proto
from autocast.passes.apply import apply
from autocast.passes.normalize import load_graph
from tests.cases.kit import Draw
from tests.support.graphs import IDS, NORMS, block
from tests.support.models import low_nodes, measure, parse, reasons, run, split, weight


@pytest.mark.parametrize("norm", ["spelled out", "fused"])
def test_a_stream_beyond_the_format_runs_in_fp16(norm):
    model = block(norm)
    result = autocast.convert(model, IDS)
    verdict = measure(model, result, split({"ids": Draw(2).integers(0, 40, 8, 6)}))
    assert verdict.low_macs == 1 and verdict.worst < 0.005
    assert set(result.report.to_dict()["rescaling"]["weights"]) - {"eps"} == {"w_up", "w_down"}


@pytest.mark.parametrize("norm", NORMS)
def test_rescaling_is_exact_in_fp32(norm):
    model, feed = block(norm), split(IDS)[0]
    graph, plan = load_graph(model), autocast.convert(model, IDS, tolerance=1).plan
    assert plan.to_dict()["rescaled"]
    np.testing.assert_array_equal(
        run(to_proto(apply(graph, plan).clamped.proto, graph.weights), feed), run(model, feed)
    )


def test_tied_weights_keep_their_values():
    converted = autocast.convert(block(), IDS).to_proto()
    np.testing.assert_array_equal(weight(converted, "table"), weight(block(), "table").astype(np.float16))


@pytest.mark.parametrize("options", [{"no_rescale": True}, {"data_max": 512}, {"op_types_to_exclude": "MatMul"}])
def test_the_user_can_keep_the_weights_as_they_are(options):
    result = autocast.convert(block(), IDS, **options)
    assert "down" in reasons(result)
    np.testing.assert_array_equal(weight(result.to_proto(), "w_down"), weight(block(), "w_down"))


def test_overridable_weights_keep_their_values():
    model = block()
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, [16, 16]) for name in ("w_up", "w_down"))
    converted = autocast.convert(model, IDS, keep_io_types=True).to_proto()
    for name in ("w_up", "w_down"):
        np.testing.assert_array_equal(weight(converted, name), weight(model, name))


def test_a_region_whose_small_values_would_vanish_is_left_alone():
    text = "g (float[1,16] x) => (float[1,16] y) { [loud] h = MatMul (x, w)  y = LayerNormalization <epsilon = 1e-12> (h, gain) }"
    model = parse(text, {"w": Draw().matrix(gain=100), "gain": np.ones(16, np.float32)})
    data = Draw().normal(2, 16) * np.float32([[3000], [2e-6]])
    assert "loud" in low_nodes(autocast.convert(model, data[:1]))
    assert not autocast.convert(model, data).plan.to_dict()["rescaled"]


def test_an_output_beyond_the_format_is_restored_by_one_mul():
    model = parse("g (float[1,16] x) => (float[1,16] y) { [loud] y = MatMul (x, w) }", {"w": Draw().matrix(gain=1000)})
    data = {"x": Draw(1).normal(4, 16, scale=200)}
    result = autocast.convert(model, data)
    assert "loud" in low_nodes(result) and measure(model, result, split(data)).worst < 0.002
    assert [node.op_type for node in result.to_proto().graph.node] == ["MatMul", "Cast", "Mul"]
