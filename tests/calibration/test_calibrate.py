import numpy as np
import pytest

import autocast
from autocast import Statistics
from autocast.calibration.probes import add_probes
from autocast.graph.editor import Editor
from autocast.passes.normalize import load_graph
from tests.cases.kit import Draw
from tests.support.models import dense, low_nodes, parse, reasons, rows, weight


def ranges(model, data):
    return autocast.calibrate(model, data).to_dict()["ranges"]


def test_ranges_are_those_of_the_tensors_themselves():
    data = rows(20)
    h = data["x"] @ weight(dense(), "w")
    found = ranges(dense(), data)["h"]
    assert (found["min"], found["max"]) == pytest.approx((h.min(), h.max()), rel=1e-5)
    assert found["mean"] == pytest.approx(np.abs(h).mean(axis=1).min(), rel=1e-5)
    assert found["loudest_feed"] == np.abs(h).max(axis=1).argmax()


def test_nan_inside_the_model_is_noticed_and_keeps_its_nodes_fp32():
    model = parse("g (float[1,16] x) => (float[1,16] y) { [root] y = Sqrt (x) }")
    assert ranges(model, rows())["y"]["nan"]
    assert "NaN" in reasons(autocast.convert(model, rows()))["root"]


def test_infinity_is_a_legitimate_input():
    model = parse("g (float[1,4] x) => (float[1,4] y) { y = Softmax (x) }")
    data = {"x": np.float32([[1, 2, -np.inf, 3]])}
    assert ranges(model, data)["x"]["min"] == "-Infinity"
    assert autocast.convert(model, data).report.passed


LOOP = """g (float[1,2] x, int64 trips) => (float[1,2] y) <bool go = {1}, float ten = {10}, int64 one = {1}> {
    y = Loop (trips, go, x) <body = b (int64 i, bool c, float[1,2] s) => (bool d, float[1,2] next) {
        d = Identity (c)
        second = Equal (i, one)
        next = If (second) <
            then_branch = t () => (float[1,2] big) { big = Mul (s, ten) },
            else_branch = e () => (float[1,2] flipped) { flipped = Neg (s) }>
    }> }"""


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_probes_come_out_of_nested_subgraphs(opset):
    model, x = parse(LOOP, opset=opset), np.float32([[1, 2]])
    found = ranges(model, [{"x": x, "trips": 0}, {"x": x, "trips": 3}])
    assert (found["big"]["min"], found["big"]["max"]) == (-20, -10)
    assert (found["flipped"]["min"], found["flipped"]["max"]) == (-2, 20)
    assert "big" not in ranges(model, {"x": x, "trips": 1})


def test_a_scan_with_output_attributes_is_probed():
    text = """g (float[3,16] x) => (float[16,3] y) {
        y = Scan (x) <num_scan_inputs = 1, scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[16] row) => (float[16] out) { [inner] out = MatMul (row, w) }> }"""
    model = parse(text, {"w": Draw().matrix()})
    assert ranges(model, rows(3))["out"]["max"] == pytest.approx((rows(3)["x"] @ weight(model, "w")).max(), rel=1e-5)
    assert "inner" in low_nodes(autocast.convert(model, rows(3)))


def test_what_was_never_seen_is_reported():
    report = autocast.convert(parse(LOOP), {"x": np.float32([[1, 2]]), "trips": 1}).report.to_dict()
    assert report["calibration"]["unobserved"] == ["big"]


@pytest.mark.parametrize("count", [3, 200])
def test_merged_shards_give_the_statistics_and_the_plan_of_one_run(tmp_path, count):
    model = parse(
        "g (float[N,T,16] x) => (float[N,T,16] y) { s = Mul (x, x)  y = MatMul (s, w) }", {"w": Draw().matrix()}
    )
    data = [{"x": Draw(i).normal(1, 1 + i % 5, 16, scale=1 + i)} for i in range(count)]
    for index in range(4):
        autocast.calibrate(model, data, shard=f"{index}/4").save(tmp_path / f"{index}.json")
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert Statistics.merge(*map(Statistics.load, files)).to_dict() == autocast.calibrate(model, data).to_dict()
    from_shards, whole = autocast.convert(model, data, statistics=files), autocast.convert(model, data)
    assert from_shards.plan.to_dict() == whole.plan.to_dict()
    assert from_shards.report.error == pytest.approx(whole.report.error, rel=1e-3)


def test_statistics_alone_convert_without_verifying():
    statistics = autocast.calibrate(dense(), rows())
    result = autocast.convert(dense(), statistics=statistics, data_max=1.5)
    assert result.report.passed is None and "nothing was verified" in result.report.to_dict()["not_verified"]
    assert "above 1.5" in reasons(result)["first"]


def test_statistics_of_other_weights_are_refused():
    ours, theirs = (autocast.calibrate(dense(seed=seed), rows()) for seed in (0, 1))
    with pytest.raises(ValueError, match="another model"):
        autocast.convert(dense(), statistics=theirs)
    with pytest.raises(ValueError, match="different models"):
        ours.merge(theirs)


def test_a_missing_shard_is_pointed_out(caplog):
    autocast.convert(dense(), rows(), statistics=autocast.calibrate(dense(), rows(), shard="0/2"))
    assert "'0/2' is left over" in caplog.text


@pytest.mark.parametrize(("shards", "left"), [([0, 1, 2], []), ([2, 0], ["0/3", "2/3"]), ([0, 0, 1, 2], ["0/3"])])
def test_statistics_know_which_shards_do_not_add_up(shards, left, tmp_path):
    parts = [autocast.calibrate(dense(), rows(), shard=f"{first}/3") for first in shards]
    autocast.Statistics.merge(parts).save(tmp_path / "s.json")
    assert autocast.Statistics.load(tmp_path / "s.json").to_dict()["shards"] == left


def test_the_probes_of_a_loop_never_reduce_over_its_trips():
    """CUDA refuses such a reduction when there are none."""
    text = """g (float[2] x, int64 n) => (float[2] y) { y = Loop (n, , x) <body = b (int64 i, bool go, float[2] s) => (bool on, float[2] next) {
        on = Identity (go)  next = Add (s, s) }> }"""
    editor = Editor(load_graph(parse(text)))
    add_probes(editor, trusts_shapes=True)
    (loop,) = [node for node in editor.finish().graph.node if node.op_type == "Loop"]
    assert len(loop.output) == len(loop.input) - 2  # all are states, and none is stacked

    feeds = [{"x": np.float32([1, -2]), "n": np.array(trips)} for trips in (0, 3)]
    assert autocast.calibrate(parse(text), feeds).to_dict()["ranges"]["next"]["min"] == -16


@pytest.mark.parametrize("opset", [13, 18])
def test_small_tensors_that_share_their_probes_keep_their_own_ranges(opset):
    body = " ".join(f"x{i + 1} = Add (x{i}, one)" for i in range(1100))
    model = parse(f"g (float[1,2] x0) => (float[1,2] x1100) <float one = {{1}}> {{ {body} }}", opset=opset)
    ranges = autocast.calibrate(model, np.float32([[0, 2]])).to_dict()["ranges"]
    assert all(
        (ranges[f"x{i}"]["min"], ranges[f"x{i}"]["max"], ranges[f"x{i}"]["mean"]) == (i, i + 2, i + 1)
        for i in range(1101)
    )
