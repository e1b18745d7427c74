import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import autocast
from tests.cases.kit import Draw
from tests.support.models import dense, low_nodes, measure, parse, reasons, rows, run, split, types

W = {"w": Draw().matrix()}


def test_sparse_initializers_and_constants_keep_their_values():
    model = parse("g (float[1,16] x) => (float[1,16] y) { [dense] h = MatMul (x, w)  y = Add (h, c) }")
    values = numpy_helper.from_array(np.arange(1, 17, dtype=np.float32), "w")
    diagonal = numpy_helper.from_array(np.stack([np.arange(16)] * 2, axis=1))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, diagonal, [16, 16]))
    one = helper.make_sparse_tensor(
        numpy_helper.from_array(np.float32([5])), numpy_helper.from_array(np.int64([3])), [16]
    )
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=one))
    converted, feed = autocast.convert(model, rows()).to_proto(), rows(1)
    assert "dense" in low_nodes(converted)
    np.testing.assert_allclose(run(converted, feed)[0], run(model, feed)[0], rtol=5e-3, atol=5e-3)


def test_nodes_out_of_order_are_sorted():
    model = dense()
    model.graph.node.reverse()
    assert [node.name for node in autocast.convert(model, rows()).to_proto().graph.node] == ["first", "bend", "second"]


def test_nodes_that_share_a_name_are_told_apart():
    model = dense()
    model.graph.node[2].name = "first"
    assert {"first", "first_1"} <= low_nodes(autocast.convert(model, rows()))


def test_unnamed_nodes_can_be_excluded_by_the_names_that_modelopt_gives_them():
    model = dense()
    for node in model.graph.node:
        node.name = ""
    low = low_nodes(autocast.convert(model, rows(), nodes_to_exclude=["MatMul_2"]))
    assert "MatMul_1" in low and "MatMul_2" not in low


def test_the_default_domain_norm_of_language_model_exports_goes_low():
    text = """g (float[1,16] x) => (float[1,16] y) {
        h = MatMul (x, w)  [norm] n = SimplifiedLayerNormalization <epsilon = 1e-6> (h, gain)  [head] y = MatMul (n, w) }"""
    model = parse(text, {**W, "gain": np.ones(16, np.float32)})
    result = autocast.convert(model, rows())
    assert result.report.passed
    assert {"norm", "head"} <= low_nodes(result)
    assert run(result.to_proto(), rows(1))[0].dtype == np.float16
    assert "norm" not in low_nodes(autocast.convert(model, rows(), target="tensorrt"))


def test_an_optional_input_may_be_given_or_left_out():
    text = """g (float[1,16] x, optional(float[1,16]) extra) => (float[1,16] y) {
        [dense] h = MatMul (x, w)
        given = OptionalHasElement (extra)
        y = If (given) <
            then_branch = a () => (float[1,16] s) { e = OptionalGetElement (extra)  s = Add (h, e) },
            else_branch = b () => (float[1,16] t) { t = Neg (h) }>
    }"""
    feeds = [rows(1), {**rows(1), "extra": rows(1, seed=5)["x"]}]
    result = autocast.convert(parse(text, W), feeds, keep_io_types=True)
    assert result.report.passed and "dense" in low_nodes(result)
    assert len(run(result.to_proto(), feeds[1])) == 1


def test_sequences_cross_the_interface_and_loops_in_fp32():
    text = """g (seq(float[1,16]) xs) => (seq(float[1,16]) ys) <bool go = {1}> {
        count = SequenceLength (xs)
        none = SequenceEmpty ()
        ys = Loop (count, go, none) <body = b (int64 i, bool c, seq(float[1,16]) sofar) => (bool d, seq(float[1,16]) more) {
            d = Identity (c)  x = SequenceAt (xs, i)  [dense] h = MatMul (x, w)  more = SequenceInsert (sofar, h) }>
    }"""
    feed = {"xs": [sample["x"] for sample in split(rows(3))]}
    result = autocast.convert(parse(text, W), feed)
    assert 0 < result.report.error < 0.01 and "dense" in low_nodes(result)
    assert [item.dtype for item in run(result.to_proto(), feed)[0]] == [np.float32] * 3


def test_a_body_that_cannot_be_probed_stays_fp32():
    text = """g (float[4,16] x) => (float[4,16] y) {
        [dense] h = MatMul (x, w)
        parts = SplitToSequence (h)
        mapped = SequenceMap (parts) <body = b (float[1,16] p) => (float[1,16] q) { [inner] q = MatMul (p, w) }>
        y = ConcatFromSequence <axis = 0> (mapped)
    }"""
    result = autocast.convert(parse(text, W), rows(4))
    assert "dense" in low_nodes(result) and "inner" in reasons(result)


def test_a_classifier_with_strings_and_maps_is_verified():
    text = """g (float[1,16] x) => (string[1] label, seq(map(string, float)) scores) {
        [dense] h = MatMul (x, w)
        label, p = ai.onnx.ml.LinearClassifier <classlabels_strings = ["a", "b"], coefficients = [1.0, 0.0, 0.0, 1.0],
            intercepts = [0.0, 0.0]> (h)
        scores = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (p)
    }"""
    result = autocast.convert(parse(text, {"w": Draw().matrix(16, 2)}, domain="ai.onnx.ml"), rows())
    assert 0 < result.report.error < 0.01 and "dense" in low_nodes(result)


@pytest.mark.parametrize("opset", [7, 8, 9, 11])
def test_old_opsets_are_kept_and_still_searched(opset):
    text = """g (float[1,16] x, float[16,16] w, float big) => (float[1,16] y) {
        [dense] h = MatMul (x, w)  up = Add (h, big)  down = Sub (up, big)  y = MatMul (down, w) }"""
    model = parse(text, {**W, "big": np.array(2000, np.float32)}, opset=opset, ir_version=3)
    converted = autocast.convert(model, rows()).to_proto()
    assert (converted.opset_import[0].version, converted.ir_version) == (opset, 3)
    assert "dense" in low_nodes(converted)
    assert measure(model, converted, split(rows(seed=2))).error < 0.01


def test_a_stale_output_shape_is_kept_with_a_warning(caplog):
    model = dense(batch=4)
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    converted = autocast.convert(model, rows()).to_proto()
    assert converted.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 1
    assert "strict checker" in caplog.text


def test_an_empty_first_sample_does_not_hide_a_later_overflow():
    model = parse("g (float[N,16] x) => (float[N,16] y) { [square] s = Mul (x, x)  y = MatMul (s, w) }", W)
    result = autocast.convert(model, [rows(0), rows(2, scale=300)], no_rescale=True)
    assert reasons(result)["square"].startswith("too large")


def test_a_model_without_float_tensors_comes_back_as_it_was(caplog):
    model = parse("g (int64[2] x) => (int64[2] y) { y = Add (x, x) }")
    assert autocast.convert(model, {"x": [1, 2]}).to_proto().graph.node == model.graph.node
    assert "No node went to FP16" in caplog.text


def test_a_bf16_model_can_be_read_again():
    once = autocast.convert(dense(), rows(), low_precision_type="bf16").to_proto()
    twice = autocast.convert(once, rows(), low_precision_type="bf16")
    assert twice.report.passed
    assert set(types(twice.to_proto()).values()) == {TensorProto.BFLOAT16}
    onnx.checker.check_model(twice.to_proto(), full_check=True)
