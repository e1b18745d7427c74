"""Faults that must end in one message that names the cause, and never in exit code 0."""

import shutil

import numpy as np
import onnx
import pytest

import autocast
from tests.support.commands import cli, refusal
from tests.support.models import dense, parse, rows, write_dense


@pytest.mark.parametrize("script", ["import sys\nsys.exit(0)", "import sys\ndef metric(*_): sys.exit(0)"])
def test_a_metric_that_exits_is_no_success(here, script):
    model, data = write_dense(here)
    (here / "m.py").write_text(script)
    assert "SystemExit" in refusal("--onnx_path", model, "-d", data, "--metric", "m.py")


def test_a_data_script_that_exits_is_no_success(here):
    model, _ = write_dense(here)
    (here / "d.py").write_text("import sys\ndef load_data(): sys.exit(0)")
    assert "SystemExit" in refusal("--onnx_path", model, "-d", "d.py")


def test_a_metric_may_import_its_sibling_when_it_is_called(here):
    model, data = write_dense(here)
    (here / "own").mkdir()
    (here / "own/late_sibling.py").write_text("ERROR = 0.0")
    (here / "own/m.py").write_text("def metric(*_):\n    import late_sibling\n    return late_sibling.ERROR")
    assert cli("--onnx_path", model, "-d", data, "--metric", "own/m.py").code == 0


@pytest.mark.parametrize("flag", [("-t", "fp16"), ("--target", "any")])
def test_a_flag_that_contradicts_a_plan_is_refused_even_if_it_is_the_default(here, flag):
    model, data = write_dense(here)
    autocast.convert(model, data, low_precision_type="bf16", target="cuda", save_plan="p.json")
    assert "contradicts" in refusal("--onnx_path", model, "--plan", "p.json", *flag)


def test_a_state_that_diverges_is_not_blamed_on_a_sample():
    text = """g (float[1,16] x, float[1,16] state_in) => (float[1,16] state_out) {
        a = Add (state_in, x)  e = Exp (a)  twice = Add (e, e)  state_out = Sub (twice, e) }"""
    with pytest.raises(autocast.CalibrationDataError, match="own state 'state_in' has diverged"):
        autocast.convert(parse(text), {"x": np.ones((12, 16), np.float32)})


def test_bf16_raises_an_ir_version_that_lacks_it():
    model = dense()
    model.ir_version, model.opset_import[0].version = 3, 13
    model.graph.input.extend(onnx.helper.make_tensor_value_info(w.name, 1, w.dims) for w in model.graph.initializer)
    converted = autocast.convert(model, rows(), low_precision_type="bf16").to_proto()
    assert converted.ir_version == 4 and [value.name for value in converted.graph.input] == ["x"]


def test_an_opset_that_the_runtime_does_not_know_names_the_fix():
    model = dense()
    model.opset_import[0].version = onnx.defs.onnx_opset_version() + 1
    with pytest.raises(autocast.ModelError, match=r"convert_version\(model, \d+\)"):
        autocast.convert(model, rows())


def test_a_disk_without_room_is_refused_with_the_figure(here, monkeypatch):
    model, data = write_dense(here)
    usage = shutil.disk_usage(here)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    assert "GB, but only 1e-07 GB are free" in refusal("--onnx_path", model, "-d", data)
