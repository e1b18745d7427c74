import numpy as np
import onnx
import pytest

import autocast
from autocast.passes.normalize import load_graph
from tests.support.commands import cli
from tests.support.models import dense, halved, measure, parse, read_feeds, rows

TEXT = """g (int64[batch,seq] input_ids, int64[batch,seq] attention_mask, int64[batch,seq] position_ids,
            float[batch,3,H,W] image, float speed, bool flag, int64[2] size) => (float[batch,seq,16] y, float[A,B] z) {
    y = Gather (table, input_ids)  z = Expand (speed, size) }"""


def feeds(**options):
    made = read_feeds(load_graph(parse(TEXT, {"table": rows(50)["x"]})), None, **options)
    return [made[index] for index in range(len(made))]


def test_inputs_get_sensible_values(caplog):
    first, second, *_ = feeds()
    assert 1 < first["input_ids"].max() < 50 and first["input_ids"].min() >= 0
    assert first["attention_mask"].tolist() == [[1] * 32]
    assert first["position_ids"].tolist() == [list(range(32))]
    assert first["image"].shape == (1, 3, 224, 224) and -1 <= first["image"].min() < 0
    assert first["speed"].shape == () and first["speed"] > 0
    assert first["flag"] != second["flag"]
    assert (first["size"] > 0).all()
    assert "random inputs" in caplog.text and "32 for 'seq'" in caplog.text


def test_shapes_and_ranges_take_polygraphys_syntax():
    feed = feeds(input_shapes=["*_ids:[2,5]", "image:[2,3,8,8]", "size:[6,7]"], val_range=["[10,20]", "input_*:[3,4]"])[
        0
    ]
    assert feed["input_ids"].shape == feed["attention_mask"].shape == (2, 5)
    assert set(feed["input_ids"].flat) == {3, 4}
    assert 10 <= feed["image"].min() < feed["image"].max() <= 20
    assert feed["size"].tolist() == [6, 7]


def test_a_seed_repeats_and_neighbouring_seeds_share_nothing():
    def images(seed):
        return [feed["image"].tobytes() for feed in feeds(seed=seed, input_shapes={"image": [1, 3, 2, 2]})]

    assert images(1) == images(1)
    assert len({*images(1), *images(2)}) == 2 * len(images(1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input_shapes": "imag:[1,3,8,8]"}, "Did you mean 'image'"),
        ({"val_range": "nothing*:[0,1]"}, "matches no input"),
        ({"input_shapes": "image:[1,4,8,8]"}, r"the model takes \[batch, 3, H, W\]"),
        ({"input_shapes": "image:1x3x8x8"}, "Write 'name:"),
        ({"val_range": "[2,1]"}, "low first"),
        ({"val_range": "input_ids:[0.2,0.8]"}, "holds no value"),
    ],
)
def test_a_wrong_shape_or_range_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        feeds(**options)


def test_random_inputs_give_no_pass_unless_the_user_gave_their_range():
    report = autocast.convert(dense(batch=4)).report
    assert (report.passed, report.error) == (None, None) and "NOT VERIFIED" in str(report)
    assert report.to_dict()["verification"]["random_inputs"] and "random inputs" in report.to_dict()["warnings"][0]
    assert autocast.convert(dense(batch=4), val_range=(-1, 1)).report.passed


@pytest.mark.parametrize("shape", ["1,3,16,16", "N,16,16,3", "1,1,16,16", "3,16,16", "1,3,2,16,16"])
def test_a_model_without_data_is_right_on_raw_pixels(shape):
    text = (
        f"g (float[{shape}] x) => (float[{shape}] y) <float gain = {{900}}> {{ h = Mul (x, gain)  y = MatMul (h, w) }}"
    )
    model = parse(text, {"w": np.eye(int(shape.split(",")[-1]), dtype=np.float32) / 900})
    pixels = np.full([int(size) for size in shape.replace("N", "1").split(",")], 255, np.float32)
    assert measure(model, autocast.convert(model, keep_io_types=True), [{"x": pixels}]).worst < 0.01


def test_compare_without_data_exits_with_3_only_for_a_failure_or_a_tolerance(here):
    onnx.save(dense(), "m.onnx")
    onnx.save(halved(dense()), "good.onnx")
    onnx.save(halved(dense(), w=np.ones((16, 16))), "bad.onnx")
    assert [cli("compare", "m.onnx", name).code for name in ("good.onnx", "bad.onnx")] == [0, 3]
    assert cli("compare", "m.onnx", "good.onnx", "--tolerance", 0.1).code == 3
