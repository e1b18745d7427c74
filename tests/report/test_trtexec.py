"""The trtexec command must be right to paste."""

import numpy as np
import pytest

import autocast
from tests.support.models import dense, halved, parse, rows
from tests.support.profiles import DECODER, LENGTHS, STEPS, D, W, flags_of

PAIR = parse(
    "g (float[batch,s,16] x, float[batch,s,16] z) => (float[batch,s,16] y) { h = MatMul (x, w)  y = Add (h, z) }", W
)


def pairs(*shapes):
    return [{"x": D.normal(*shape, 16), "z": D.normal(*shape, 16)} for shape in shapes]


def test_the_usual_shapes_are_those_of_one_real_feed_also_from_shards():
    shards = [autocast.calibrate(DECODER, STEPS, shard=f"{i}/3") for i in range(3)]
    usual, again = (
        flags_of(autocast.convert(DECODER, STEPS, statistics=given))["--optShapes"] for given in (None, shards)
    )
    assert usual == again and usual in [{name: array.shape for name, array in feed.items()} for feed in STEPS]


def test_the_profile_covers_the_batches_but_not_a_whole_data_set():
    assert flags_of(autocast.convert(PAIR, pairs((2, 30), (4, 20), (3, 40))))["--maxShapes"]["x"] == (4, 40, 16)
    assert flags_of(autocast.convert(PAIR, pairs((100, 3))[0]))["--maxShapes"]["x"] == (1, 3, 16)


def test_lengths_are_no_shape_tensor():
    assert flags_of(autocast.convert(*LENGTHS))["--maxShapes"] == {"x": (1, 50, 16), "lengths": (1,)}


def test_profile_shapes_widen_every_axis_of_that_name():
    result = autocast.convert(PAIR, pairs((1, 13)), profile_shapes=["x:[8,512,16]", "x:[1,1,16]"])
    flags = flags_of(result)
    assert [flags[f"--{bound}Shapes"]["z"] for bound in ("min", "opt", "max")] == [
        (1, 1, 16),
        (1, 13, 16),
        (8, 512, 16),
    ]
    assert "covers only the shapes that were seen or given" in str(result.report)


def test_profile_shapes_widen_an_axis_that_is_named_as_a_sum():
    text = """g (float[1,new] x, float[1,old] past, float[1,both] mask) => (float[1,?] y) {
        both = Concat <axis = 1> (past, x)  y = Mul (both, mask) }"""
    feed = {name: np.ones((1, length), np.float32) for name, length in (("x", 2), ("past", 3), ("mask", 5))}
    model = parse(text)
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "old + new"  # onnx 1.21 cannot parse such a name
    result = autocast.convert(model, [feed], profile_shapes="past:[1,100]")
    assert flags_of(result)["--maxShapes"]["mask"] == (1, 102)


@pytest.mark.parametrize(
    ("entry", "message"), [("y:[1,2,16]", "matches no input"), ("x:[1,2,8]", "the model takes"), ("x", "cannot read")]
)
def test_wrong_profile_shapes_are_refused(entry, message):
    with pytest.raises(autocast.UsageError, match=f"--profile_shapes.*{message}"):
        autocast.convert(PAIR, pairs((1, 13)), profile_shapes=entry)


def test_there_is_no_command_for_operators_that_tensorrt_lacks_and_none_from_compare():
    model = parse(
        "g (float[1,16] x) => (float[1,16] y) { h = MatMul (x, w)  y = com.microsoft.Gelu (h) }",
        W,
        domain="com.microsoft",
    )
    summary = str(autocast.convert(model, rows()).report)
    assert "TensorRT lacks 'Gelu'" in summary and "--onnx" not in summary
    assert "trtexec" not in str(autocast.compare(dense(), halved(dense()), rows()))


def test_a_long_command_is_left_to_the_report():
    names = [f"past_key_values.{layer}.key" for layer in range(40)]
    declared, listed = (", ".join(f'{prefix}"{name}"' for name in names) for prefix in ("float[1,T] ", ""))
    report = autocast.convert(
        parse(f"g ({declared}) => (float[1,T] y) {{ y = Sum ({listed}) }}"), dict.fromkeys(names, np.ones((1, 3)))
    ).report
    assert len(report.to_dict()["trtexec"]) > 3000 and max(map(len, str(report).splitlines())) < 200


def test_check_build_without_tensorrt_says_what_to_install(monkeypatch):
    monkeypatch.setattr("autocast.runtime.tensorrt.find_spec", lambda name: None)
    with pytest.raises(autocast.ProviderError, match="extra 'tensorrt'"):
        autocast.convert(dense(), rows(), check_build=True)
