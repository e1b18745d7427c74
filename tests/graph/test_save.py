import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import autocast
from autocast.graph import save
from tests.cases.kit import Draw
from tests.support.commands import cli, command, posix_only, process, refusal, wait_for
from tests.support.models import dense, parse, rows, run, weight, write_dense

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def limiting(name, value):
    import resource

    return lambda: resource.setrlimit(getattr(resource, name), (value, value))


def test_a_streamed_file_has_the_bytes_of_the_whole_proto(tmp_path):
    result = autocast.convert(dense(64), rows(width=64))
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == result.to_proto().SerializeToString()


def test_large_constants_inside_subgraphs_are_streamed_too(tmp_path):
    text = """g (float[1,64] x, bool c) => (float[1,64] y) { y = If (c) <
        then_branch = t () => (float[1,64] a) { w = Constant <value_float = 0.0> ()  a = MatMul (x, w) },
        else_branch = e () => (float[1,64] b) { b = Neg (x) }> }"""
    model, feed = parse(text), {**rows(1, 64), "c": np.array(True)}
    constant = model.graph.node[0].attribute[0].g.node[0]
    constant.attribute[0].CopyFrom(
        onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(Draw().matrix(64, 64)))
    )
    onnx.save(model, tmp_path / "m.onnx")
    result = autocast.convert(tmp_path / "m.onnx", feed)
    for external_data in (False, True):
        result.save(tmp_path / "out.onnx", external_data=external_data)
        np.testing.assert_allclose(run(tmp_path / "out.onnx", feed)[0], run(model, feed)[0], atol=0.01)


def test_external_data_has_a_predictable_name_also_over_an_older_output(tmp_path):
    for seed in (0, 1):
        result = autocast.convert(dense(64, seed=seed), rows(width=64), external_data=True)
        result.save(tmp_path / "out.onnx")
        assert names(tmp_path) == ["out.onnx", "out.onnx.data"]
        np.testing.assert_array_equal(weight(onnx.load(tmp_path / "out.onnx"), "w"), weight(result.to_proto(), "w"))


def test_a_result_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "MAX_SINGLE_FILE", 10_000)
    autocast.convert(dense(64), rows(width=64)).save(tmp_path / "out.onnx")
    assert names(tmp_path) == ["out.onnx", "out.onnx.data"]


@pytest.mark.parametrize(
    ("source", "output"), [("model", "model.fp16.onnx"), ("M.ONNX", "M.fp16.onnx"), ("a.b.onnx", "a.b.fp16.onnx")]
)
def test_the_default_output_never_has_the_name_of_the_source(tmp_path, source, output):
    model, data = write_dense(tmp_path, name=source, format="protobuf")
    assert cli("--onnx_path", model, "-d", data).code == 0
    assert names(tmp_path) == sorted([source, output, "c.npz"])


@posix_only
def test_no_input_is_overwritten_whatever_it_is_called(tmp_path):
    model, data = write_dense(tmp_path, 64, save_as_external_data=True, location="out.onnx.data")
    (tmp_path / "link.onnx").symlink_to(model)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for flags in (
        ["--output_path", model],
        ["--output_path", tmp_path / "link.onnx"],
        ["--output_path", data],
        ["--output_path", tmp_path / "out.onnx.data"],
        ["--output_path", tmp_path / "out.onnx", "--external_data"],
        ["--save_plan", model],
    ):
        assert "would overwrite the input" in refusal("--onnx_path", model, "-d", data, *flags)
    with pytest.raises(ValueError, match="would overwrite"):
        autocast.convert(model, data).save(model)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_an_unwritable_output_is_refused_before_the_data_is_read(tmp_path):
    model, data = write_dense(tmp_path)
    data.write_bytes(b"never read")
    assert "o.onnx" in refusal("--onnx_path", model, "-d", data, "--output_path", data / "o.onnx")
    assert "is a folder" in refusal("--onnx_path", model, "-d", data, "--output_path", tmp_path)
    assert "two outputs" in refusal(
        "--onnx_path", model, "--save_plan", tmp_path / "a.json", "--report", tmp_path / "a.json"
    )


KILLED_WHILE_SAVING = """
import os, signal, sys, autocast
result = autocast.convert("m.onnx", "c.npz", external_data=sys.argv[1] == "True")
for step in range(20):
    if not (child := os.fork()):
        calls = iter(range(100))
        def dying(function):
            def call(*arguments):
                if next(calls) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)
            return call
        os.replace, os.fsync, os.unlink = map(dying, (os.replace, os.fsync, os.unlink))
        result.save(f"{step}/out.onnx")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@posix
@pytest.mark.parametrize("external_data", [False, True])
def test_after_a_kill_at_any_step_the_older_output_or_the_new_one_is_whole(tmp_path, external_data):
    model, data = write_dense(tmp_path, 64)
    old, new = autocast.convert(dense(96), rows(width=96), external_data=True), autocast.convert(model, data)
    for step in range(20):
        (tmp_path / str(step)).mkdir()
        old.save(tmp_path / str(step) / "out.onnx")
    script = [sys.executable, "-c", KILLED_WHILE_SAVING, str(external_data)]
    codes = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    assert (codes[0], codes[-1]) == ("-9", "0")
    wholes = [weight(result.to_proto(), "v").tobytes() for result in (old, new)]
    for step in range(20):
        output = tmp_path / str(step) / "out.onnx"
        assert weight(onnx.load(output), "v").tobytes() in wholes
        new.save(output, external_data=True)
        assert names(output.parent) == ["out.onnx", "out.onnx.data"]


@posix
def test_a_full_disk_leaves_the_older_output_and_no_litter(tmp_path):
    model, data = write_dense(tmp_path, 256)
    (output := tmp_path / "out.onnx").write_bytes(b"older")
    flags = ["--onnx_path", model, "-d", data, "--output_path", output, "--verify_samples", 0]
    ended = process(*flags, preexec_fn=limiting("RLIMIT_FSIZE", 100_000))
    assert ended.code == 2 and "out.onnx: cannot write" in ended.err and "Traceback" not in ended.err
    assert output.read_bytes() == b"older" and names(tmp_path) == ["c.npz", "m.onnx", "out.onnx"]


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_exits_quietly_and_leaves_no_litter(tmp_path, number):
    model, _ = write_dense(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "slow.py").write_text(
        "import time, numpy\ndef load_data():\n    yield {'x': numpy.ones((1, 16))}\n    open('ready', 'w')\n    time.sleep(60)\n"
    )
    running = subprocess.Popen(
        command("--onnx_path", model, "-d", "slow.py"),
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for((tmp_path / "ready").exists)
    assert names(scratch)
    running.send_signal(number)
    assert (running.communicate(timeout=30)[1], running.returncode) == (b"", 128 + number)
    assert not names(scratch) and names(tmp_path) == ["c.npz", "m.onnx", "ready", "scratch", "slow.py"]


@posix
def test_a_model_may_have_more_weight_files_than_the_limit_on_open_files(tmp_path):
    count, d = 120, Draw()
    body = " ".join(f"x{i + 1} = MatMul (x{i}, w{i})" for i in range(count))
    rotations = {f"w{i}": np.linalg.qr(d.normal(32, 32))[0] for i in range(count)}
    model = parse(f"g (float[1,32] x0) => (float[1,32] x{count}) {{ {body} }}", rotations)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    np.save(tmp_path / "c.npy", d.normal(2, 32))
    flags = ["--onnx_path", tmp_path / "m.onnx", "-d", tmp_path / "c.npy", "--external_data", "--tolerance", "0.004"]
    ended = process(*flags, preexec_fn=limiting("RLIMIT_NOFILE", 96))
    assert ended.code == 0, ended.err
    assert "the search begins" in ended.err
