import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.commands import cli, command, process, refusal
from tests.support.models import SAMPLE, SAMPLE_DATA, dense, low_nodes, parse, types, write_dense


def test_the_sample_converts_with_a_summary_on_stdout(tmp_path):
    ended = process("--onnx_path", SAMPLE, "--calibration_data", SAMPLE_DATA, "--output_path", tmp_path / "o.onnx")
    assert ended.code == 0 and "warning" not in ended.err
    for words in (
        "estimated, not measured",
        "passed: error",
        "200 samples",
        "100.0% of multiply-adds",
        "26.3 kB -> 13.3 kB",
        "trtexec",
    ):
        assert words in ended.out
    assert "dense_0" in low_nodes(onnx.load(tmp_path / "o.onnx"))


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autocast", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "--tolerance" in done.stdout
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {"numpy", "onnx", "onnxruntime"}


def test_a_modelopt_command_line_works(tmp_path):
    model, data = write_dense(tmp_path)
    ended = cli(
        *(
            "--onnx_path",
            model,
            "-t",
            "bf16",
            "-d",
            data,
            "-ne",
            "bend",
            "absent",
            "-ni",
            "-ope",
            "Relu",
            "-opi",
            "MatMul",
        ),
        *("--data_max", "inf", "--init_max", "65504", "--init_conversion_max_bytes", "100000", "--opset", "22"),
        *("--max_depth_of_reduction", "1024", "--keep_io_types", "--providers", "cpu", "--log_level", "ERROR"),
        *("--calibrate_per_node", "--use_standalone_type_inference"),
    )
    assert (ended.code, ended.err) == (0, "")
    assert low_nodes(onnx.load(tmp_path / "m.bf16.onnx")) & {"first", "bend", "second"} == {"first", "second"}


def test_flags_work_with_hyphens(tmp_path):
    model, data = write_dense(tmp_path)
    assert (
        cli(
            "--onnx-path", model, f"--calibration-data={data}", "--keep-io-types", f"--output-path={tmp_path}/a-b.onnx"
        ).code
        == 0
    )
    assert types(onnx.load(tmp_path / "a-b.onnx"))["x"] == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-ne", "*conv"], "'*conv' is not a regular expression"),
        (["--tolerance", "-1"], "--tolerance must be a number above 0"),
        (["--tolerance", "nan"], "--tolerance must be"),
        (["--tolerence", "1"], "Did you mean '--tolerance'"),
        (["-t", "fp8"], "fp16 or bf16"),
        (["--providers", "gpu"], "not a provider"),
        (["--opset", "99"], "does not exist"),
        (["--report", "r.txt"], ".json, .html or .md"),
        (["--verify_samples", "many"], "--verify_samples"),
        (["--log_level", "LOUD"], "DEBUG"),
        (["--statistics", "absent.json"], "absent.json"),
    ],
)
def test_a_mistake_gives_one_message_before_the_data_is_read(here, flags, words):
    model, data = write_dense(here)
    data.write_bytes(b"never read")
    assert words in refusal("--onnx_path", model, "-d", data, *flags)


def test_a_bare_path_or_a_misspelt_command_gets_a_hint():
    assert "write --onnx_path m.onnx" in refusal("m.onnx")
    assert "Did you mean 'compare'" in refusal("compair", "a", "b")
    assert "--onnx_path" in refusal()


def test_statistics_from_shards_convert_without_data(here):
    write_dense(here)
    for index in range(2):
        assert "4 samples" in cli("calibrate", "--onnx_path", "m.onnx", "-d", "c.npz", "--shard", f"{index}/2").out
    ended = cli(
        "--onnx_path", "m.onnx", "--statistics", "m.statistics.0.json", "m.statistics.1.json", "--report", "r.json"
    )
    assert ended.code == 0 and "nothing was verified" in ended.out
    assert json.loads((here / "r.json").read_text())["calibration"]["samples"] == 8
    assert "from 0 to N-1" in refusal("calibrate", "--onnx_path", "m.onnx", "--shard", "2/2")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(tmp_path):
    import pty
    import termios

    model, data = write_dense(tmp_path)
    np.savez(data, x=np.ones((3, 16)))
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(command("--onnx_path", model, "-d", data), stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert b"Calibrating:   0%" in os.read(ours, 1 << 16)


def test_outputs_in_the_calibration_folder_do_not_stop_a_rerun(tmp_path):
    model, _ = write_dense(tmp_path)
    words = ["--onnx_path", model, "-d", tmp_path, "--save_plan", tmp_path / "p.json", "--report", tmp_path / "r.json"]
    assert [cli(*words).code for _ in range(2)] == [0, 0]


def test_an_output_that_names_a_folder_is_refused(tmp_path):
    model, data = write_dense(tmp_path)
    assert "names a folder" in refusal("--onnx_path", model, "-d", data, "--output_path", f"{tmp_path}/new/")


def test_data_that_is_all_zeros_gives_a_warning(tmp_path):
    model, data = write_dense(tmp_path)
    np.savez(data, x=np.zeros((4, 16), np.float32), notes=np.array([{"an extra key": "may hold anything"}]))
    ended = cli("--onnx_path", model, "-d", data)
    assert ended.code == 0 and "all zeros" in ended.err


def plugin_model():
    model = dense()
    model.graph.node[1].op_type, model.graph.node[1].domain = "Plugin", "mine"
    model.opset_import.add(domain="mine", version=1)
    return model


@pytest.mark.parametrize("criterion", [("--tolerance", 0.01), ("--atol", 0.1)])
def test_an_accuracy_that_cannot_be_checked_gives_exit_3_unless_the_user_insists(here, criterion):
    model, data = write_dense(here)
    onnx.save(plugin_model(), "plugin.onnx")
    assert cli("calibrate", "--onnx_path", model, "-d", data, "--output_path", "s.json").code == 0
    for request in (["plugin.onnx", "-d", data], [model, "--statistics", "s.json"], [model]):
        words = ["--onnx_path", *request, "--output_path", "out.onnx"]
        assert cli(*words, *criterion).code == 3 and not (here / "out.onnx").exists()
        assert cli(*words, *criterion, "--verify_samples", 0).code == cli(*words).code == 0
        (here / "out.onnx").unlink()


def test_min_speedup_gives_exit_4_without_an_estimate(here):
    model = dense()
    model.graph.node[1].op_type, model.graph.node[1].domain = "FastGelu", "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, "m.onnx")
    ended = cli("--onnx_path", "m.onnx", "--target", "tensorrt", "--min_speedup", 0.5)
    assert ended.code == 4 and "no estimate" in ended.err


@pytest.mark.parametrize("flags", [(), ("--force_io_types",), ("--tolerance", "nope:1")])
def test_a_name_cannot_forge_a_line_or_steer_the_terminal(here, flags):
    model = parse("g (float[1,16] x) => (float[1,16] y) <float k = {1e6}> { y = Mul (x, k) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "a\nforged\x1b[2J\x9b\u202e"
    onnx.save(model, "m.onnx")
    ended = cli("--onnx_path", "m.onnx", *flags)
    lines = (ended.out + ended.err).split("\n")
    assert "forged" in ended.err and all(line.isprintable() and not line.startswith("forged") for line in lines)
