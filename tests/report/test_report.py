import json
import os
import shlex

import numpy as np
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.graphs import PADDED, masked
from tests.support.models import SAMPLE, SAMPLE_DATA, STORED, parse


def test_a_report_records_the_verdict_and_each_node():
    record = autocast.convert(SAMPLE, SAMPLE_DATA, plan=STORED / "plan-2.json").report.to_dict()
    (output,) = record["verification"]["outputs"]
    assert output["worst_sample"] == f"{SAMPLE_DATA}, sample {output['worst_feed']}"
    assert output["top1_agreement"] == 1 and 0.9999 < output["cosine_similarity"] <= 1
    nodes = {node["name"]: node for node in record["nodes"]}
    assert (nodes["norm_square"]["precision"], nodes["norm_square"]["outputs"]) == ("fp32", {"squares": [0, 4080**2]})
    assert nodes["dense_0"]["reason"] is None and nodes["dense_0"]["work"] == pytest.approx(64 * 64 / 6464)
    assert (record["totals"]["low_share"], record["totals"]["casts"]) == (1, 2)
    assert record["options"]["seed"] == 0 and record["versions"]["autocast"] == autocast.__version__


def test_a_report_is_strict_json_even_with_infinite_values(tmp_path):
    feed = {**PADDED[1], "x": np.float32([[1e6] * 16])}
    options = {"op_types_to_include": "MatMul", "data_max": float("inf"), "report": tmp_path / "r.json"}
    with pytest.raises(autocast.ToleranceError):
        autocast.convert(masked("times"), feed, **options)
    record = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert record["error"] == record["options"]["data_max"] == "Infinity"
    assert autocast.Report.load(tmp_path / "r.json").error == np.inf


def test_the_trtexec_command_holds_the_shapes_and_the_shape_values_that_were_seen(tmp_path):
    text = """g (float[1,T,16] "x:0", int64[2] size, float[2] fixed) => (float[A,B] y, float[2] z) {
        h = MatMul ("x:0", w)  y = Reshape (h, size)  z = Neg (fixed) }"""
    feeds = [{"x:0": np.ones((1, n, 16)), "size": [2 * n, 8], "fixed": np.ones(2)} for n in (3, 9, 5, 5, 4)]
    report = autocast.convert(parse(text, {"w": Draw().matrix()}), feeds, output_path=tmp_path / "a b.onnx").report
    line = shlex.shlex(report.to_dict()["trtexec"], posix=True)
    line.whitespace_split = True
    if os.name == "nt":  # whose command lines know only double quotes
        line.quotes = '"'
    words = list(line)
    assert words[:2] == ["trtexec", f"--onnx={tmp_path / 'a b.onnx'}"]
    assert words[3:] == [
        "--stronglyTyped",
        "--minShapes='x:0':1x3x16,size:6x8",
        "--optShapes='x:0':1x5x16,size:10x8",
        "--maxShapes='x:0':1x9x16,size:18x8",
    ]
