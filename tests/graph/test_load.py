import os

import numpy as np
import onnx
import pytest
from onnx import helper

import autocast
from autocast import ModelError
from autocast.passes.normalize import load_graph
from tests.support.commands import posix_only, refusal
from tests.support.models import dense, parse, rows, write_dense

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}


def converted_bytes(model):
    return autocast.convert(model, rows(width=64)).to_proto().SerializeToString()


def test_every_way_of_storing_weights_gives_the_same_bytes(tmp_path):
    single, _ = write_dense(tmp_path, 64, "single.onnx")
    external, _ = write_dense(tmp_path, 64, "external.onnx", **EXTERNAL)
    apart, _ = write_dense(tmp_path, 64, "apart.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    listed = dense(64)
    for tensor in listed.graph.initializer:
        tensor.CopyFrom(helper.make_tensor(tensor.name, 1, tensor.dims, onnx.numpy_helper.to_array(tensor).ravel()))
    onnx.save(listed, tmp_path / "listed.onnx")
    assert (
        len({converted_bytes(m) for m in (dense(64), single, external, apart, listed, tmp_path / "listed.onnx")}) == 1
    )


def test_the_callers_model_and_data_are_not_changed():
    model, data = dense(64), rows(width=64)
    autocast.convert(model, data, nodes_to_exclude="bend")
    assert model == dense(64)
    np.testing.assert_array_equal(data["x"], rows(width=64)["x"])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda raw: b"", "empty"),
        (lambda raw: raw[: len(raw) // 2], "truncated"),
        (lambda raw: raw[:-4], "truncated"),
        (lambda raw: raw[:2], "not a whole ONNX model"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda raw: b"PK\x03\x04 a PyTorch checkpoint", "not an ONNX model"),
    ],
)
def test_a_damaged_model_gives_one_message(tmp_path, damage, words):
    model, data = write_dense(tmp_path, 64)
    model.write_bytes(damage(model.read_bytes()))
    message = refusal("--onnx_path", model, "-d", data)
    assert "m.onnx" in message and words in message


def test_a_missing_model_or_a_folder_is_named(tmp_path):
    assert "absent.onnx" in refusal("--onnx_path", tmp_path / "absent.onnx")
    assert "is a folder" in refusal("--onnx_path", tmp_path)


def test_missing_or_short_external_data_is_named(tmp_path):
    model, data = write_dense(tmp_path, 64, **EXTERNAL)
    os.truncate(tmp_path / "weights.bin", 20_000)
    assert "'weights.bin' is too short" in refusal("--onnx_path", model, "-d", data)
    os.remove(tmp_path / "weights.bin")
    assert "'weights.bin' is missing" in refusal("--onnx_path", model, "-d", data)


def test_a_proto_whose_external_data_was_not_loaded_is_refused(tmp_path):
    model, data = write_dense(tmp_path, 64, **EXTERNAL)
    with pytest.raises(ModelError, match="Pass the model's path"):
        autocast.convert(onnx.load(model, load_external_data=False), data)


@posix_only
def test_a_model_in_the_hugging_face_cache_works(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    write_dense(blobs, 64, "1f2e", **EXTERNAL)
    (blobs / "weights.bin").rename(blobs / "9a8b")
    (snapshot / "model.onnx").symlink_to("../../blobs/1f2e")
    (snapshot / "weights.bin").symlink_to("../../blobs/9a8b")
    assert converted_bytes(snapshot / "model.onnx") == converted_bytes(dense(64))


def test_hard_linked_external_data_works(tmp_path):
    model, _ = write_dense(tmp_path, 64, **EXTERNAL)
    os.link(tmp_path / "weights.bin", tmp_path / "another name")
    assert converted_bytes(model) == converted_bytes(dense(64))


@pytest.mark.parametrize(
    "location",
    ["../weights.bin", "sub/../../weights.bin", "{folder}/weights.bin", pytest.param("link.bin", marks=posix_only)],
)
def test_a_data_path_that_leaves_the_folder_is_refused(tmp_path, location):
    model = onnx.load(write_dense(tmp_path, 64, **EXTERNAL)[0], load_external_data=False)
    (inner := tmp_path / "inner").mkdir()
    (inner / "link.bin").symlink_to(tmp_path / "weights.bin")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(folder=tmp_path)
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal("--onnx_path", inner / "m.onnx")


def nested(depth):
    body = "v0 = Neg (x)"
    for level in range(1, depth + 1):
        other = f"else_branch = e () => (float[1] e{level}) {{ e{level} = Abs (x) }}"
        body = f"v{level} = If (c) <then_branch = t () => (float[1] v{level - 1}) {{ {body} }}, {other}>"
    return parse(f"g (float[1] x, bool c) => (float[1] v{depth}) {{ {body} }}")


def test_subgraphs_may_nest_up_to_a_stated_limit(tmp_path):
    feed = {"x": np.float32([1.1]), "c": True}
    assert autocast.convert(nested(24), feed).report.passed
    onnx.save(nested(25), tmp_path / "deep.onnx")
    for model in (nested(25), nested(27), tmp_path / "deep.onnx"):
        with pytest.raises(ModelError, match="more than 24 deep"):
            autocast.convert(model, feed)


@pytest.mark.parametrize(
    ("body", "words"),
    [("y = Neg (nowhere)", "'nowhere'"), ("a = Neg (y)  y = Neg (a)", "cycle"), ("y = Add (x, n)", "cannot load")],
)
def test_a_broken_graph_is_a_model_error(body, words):
    with pytest.raises(ModelError, match=words):
        autocast.convert(parse(f"g (float[1] x) => (float[1] y) <int64 n = {{1}}> {{ {body} }}"), {"x": [1.0]})


def test_a_source_that_changes_before_saving_is_noticed(tmp_path):
    model, data = write_dense(tmp_path, 64)
    result = autocast.convert(model, data)
    onnx.save(dense(96), model)
    with pytest.raises(ModelError, match="has changed"):
        result.save(tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_a_weight_in_value_floats_leaves_the_proto_as_one_in_a_tensor_does(tmp_path):
    model = parse("g (float[2000] x) => (float[2000] y) { w = Constant <value_floats = [1.0]> ()  y = Mul (x, w) }")
    model.graph.node[0].attribute[0].floats[:] = range(2000)
    onnx.save(model, tmp_path / "m.onnx")
    graph = load_graph(tmp_path / "m.onnx")
    assert graph.proto.ByteSize() < 1000 and next(graph.weights.chunks(graph.constants["w"]))[1999] == 1999
