"""A model with an operator that nothing here can run is calibrated and verified up to that operator."""

import numpy as np
import pytest

import autocast
from tests.support.models import Draw, low_nodes, parse

D = Draw()
WEIGHTS = {"large": D.matrix(16, 16) * 3e4, "w": D.matrix(16, 16), "gain": np.ones(16, np.float32)}
DATA = {"x": D.uniform(0, 255, 8, 16)}
STEM = "[stem] a = MatMul (x, large)  n = LayerNormalization (a, gain)  [dense] h = MatMul (n, w)"


def model_with(ending, outputs="float[1,16] y"):
    return parse(f"g (float[1,16] x) => ({outputs}) {{ {STEM}  {ending} }}", WEIGHTS, domain="plugins")


def verified_outputs(report):
    return [output["name"] for output in report.to_dict()["verification"]["outputs"]]


def test_the_layers_before_a_final_plugin_are_calibrated_and_verified(caplog):
    result = autocast.convert(model_with("[last] y = plugins.Suppress (h, x)"), DATA, no_rescale=True)
    assert result.report.passed and verified_outputs(result.report) == ["input 0 of last"]
    assert "dense" in low_nodes(result) and "stem" not in low_nodes(result)
    assert "Nothing here can run 'plugins.Suppress'" in caplog.text


def test_a_plugin_whose_schema_onnx_runtime_knows_is_cut_off_too():
    ending = """boxes = Reshape (h, as_boxes)  scores = Sigmoid (boxes)
        [nms] count, kept, best, classes = EfficientNMS_TRT <background_class = -1, box_coding = 0, iou_threshold = 0.5,
            max_output_boxes = 2, plugin_version = "1", score_activation = 0, score_threshold = 0.1> (boxes, scores)"""
    outputs = "int32[1,1] count, float[1,2,4] kept, float[1,2] best, int32[1,2] classes"
    model = parse(
        f"g (float[1,16] x) => ({outputs}) {{ {STEM}  {ending} }}", WEIGHTS | {"as_boxes": np.int64([1, 4, 4])}
    )
    report = autocast.convert(model, DATA).report
    assert report.passed and verified_outputs(report) == ["input 0 of nms", "input 1 of nms"]


def test_the_layers_after_a_plugin_are_converted_but_never_called_verified():
    result = autocast.convert(model_with("p = plugins.Pool (h)  [after] y = MatMul (p, w)"), DATA, no_rescale=True)
    assert result.report.passed is None and "1 other node could not be checked" in str(result.report)
    assert {"dense", "after"} <= low_nodes(result) and "stem" not in low_nodes(result)


def test_an_output_that_needs_no_plugin_is_verified_beside_the_plugins_inputs():
    model = model_with("[last] y = plugins.Suppress (h)  z = Relu (h)", "float[1,16] y, float[1,16] z")
    assert verified_outputs(autocast.convert(model, DATA).report) == ["z", "input 0 of last"]


def test_a_search_mends_the_part_that_can_run():
    report = autocast.convert(model_with("y = plugins.Suppress (h)"), DATA, tolerance=1e-4, gpu="t4").report
    assert report.passed and report.error <= 1e-4


def test_an_overflow_before_a_plugin_fails_the_verdict():
    with pytest.raises(autocast.ToleranceError, match="inf or NaN"):
        autocast.convert(model_with("y = plugins.Suppress (h)"), DATA, nodes_to_include=".*", no_rescale=True)


def test_stored_statistics_cover_the_layers_before_a_plugin():
    model = model_with("y = plugins.Suppress (h)")
    result = autocast.convert(model, statistics=autocast.calibrate(model, DATA), no_rescale=True)
    assert "dense" in low_nodes(result) and "stem" not in low_nodes(result)
