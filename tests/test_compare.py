import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import autocast
from tests.support.commands import cli, refusal
from tests.support.graphs import IDS, block
from tests.support.models import dense, parse, rows, write_dense


@pytest.fixture
def models(here):
    onnx.save(block(), "m.onnx")
    onnx.save(convert_float_to_float16(block(), keep_io_types=True), "theirs.onnx")
    np.savez("c.npz", **IDS)
    autocast.convert("m.onnx", "c.npz", output_path="ours.onnx")


def test_our_result_passes(models):
    ended = cli("compare", "-d", "c.npz", "m.onnx", "ours.onnx", "--report", "r.json", "--report", "r.html")
    assert ended.code == 0 and "passed" in ended.out
    assert autocast.Report.load("r.json").error == pytest.approx(
        autocast.convert("m.onnx", "c.npz").report.error, rel=0.01
    )


def test_another_converters_overflow_is_named(models):
    ended = cli("compare", "m.onnx", "theirs.onnx", "--calibration_data", "c.npz")
    assert ended.code == 3 and "no tolerance would pass" in ended.out
    assert "Breaks at 'both', from the Mul 'make_both', which overflows" in ended.out


def test_the_tolerance_that_is_offered_does_pass(models):
    ended = cli("compare", "m.onnx", "ours.onnx", "-d", "c.npz", "--tolerance", "1e-5")
    offered = ended.out.partition("--tolerance ")[2].split()[0]
    assert ended.code == 3 and cli("compare", "m.onnx", "ours.onnx", "-d", "c.npz", "--tolerance", offered).code == 0


def test_a_divergence_without_overflow_is_named():
    wrong = autocast.convert(dense(), rows()).to_proto()
    wrong.graph.node[1].op_type = "Sigmoid"
    report = autocast.compare(dense(), wrong, rows())
    found = report.to_dict()["verification"]["divergence"]
    assert report.passed is False and (found["node"], found["overflows"]) == ("bend", False)


def test_bf16_is_recognised_and_gets_its_own_default_tolerance():
    report = autocast.compare(dense(), autocast.convert(dense(), rows(), low_precision_type="bf16"), rows())
    assert report.passed and report.error > 1e-3 and report.to_dict()["tolerance"] == 0.05


def test_a_model_whose_types_disagree_does_not_pass_for_its_twin():
    broken = autocast.convert(dense(), rows()).to_proto()
    broken.graph.initializer[0].CopyFrom(dense().graph.initializer[0])
    with pytest.raises(autocast.ModelError, match="not a valid model"):
        autocast.compare(dense(), broken, rows())


def test_unrelated_models_are_refused(models):
    onnx.save(parse("g (float[1] a) => (float[1] b) { b = Neg (a) }"), "other.onnx")
    assert "has the inputs 'a'" in refusal("compare", "m.onnx", "other.onnx", "-d", "c.npz")


@pytest.mark.parametrize(
    "words",
    [
        "m.onnx o.onnx -d c.npz d.npz",
        "-d c.npz d.npz m.onnx o.onnx",
        "m.onnx -d c.npz d.npz o.onnx",
        "-d c.npz m.onnx o.onnx -d d.npz",
    ],
)
def test_several_data_files_may_stand_anywhere(here, words):
    write_dense(here)
    (here / "d.npz").write_bytes((here / "c.npz").read_bytes())
    autocast.convert("m.onnx", "c.npz", output_path="o.onnx")
    ended = cli("compare", *words.split())
    assert ended.code == 0 and "Compared m.onnx with o.onnx" in ended.out and "16 samples" in ended.out
    assert "give two models" in refusal("compare", "-d", "c.npz", "m.onnx")


def test_a_conv_with_a_folded_batch_norm_is_not_blamed_for_a_later_fault():
    text = """g (float[1,4,8,8] x) => (float[1,4,8,8] y) {
        [conv] c = Conv (x, w)  [norm] n = BatchNormalization (c, gain, shift, mean, variance)
        [again] d = Conv (n, w2)  [square] s = Mul (d, d)  [root] y = Sqrt (s) }"""
    draw = np.random.default_rng(0).normal
    weights = {"w": draw(size=(4, 4, 1, 1)), "w2": 300 * draw(size=(4, 4, 1, 1)), "gain": draw(size=4)}
    weights |= {"shift": draw(size=4), "mean": draw(size=4), "variance": np.ones(4)}
    model = parse(text, {name: np.float32(values) for name, values in weights.items()})
    data = {"x": np.float32(draw(size=(4, 4, 8, 8)))}
    result = autocast.convert(model, data, nodes_to_include=["square", "root"], data_max=np.inf, verify_samples=0)
    assert "norm" not in [node.name for node in result.to_proto().graph.node]
    assert autocast.compare(model, result, data).to_dict()["verification"]["divergence"]["node"] == "square"
