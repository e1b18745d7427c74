"""compare ORIGINAL CONVERTED -- COMMAND."""

import json
import sys

import numpy as np
import onnx
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.commands import cli
from tests.support.models import parse, rows

# Each step turns the state and stretches it, so that an error compounds.
STEP = "g (float[1,16] x) => (float[1,16] y) { h = MatMul (x, w)  y = Tanh (h) }"
SAMPLER = """
import sys, numpy as np, onnxruntime
path = sys.argv[1]
session = onnxruntime.InferenceSession(open(path, "rb").read(), providers=["CPUExecutionProvider"])
x = np.random.default_rng(0).standard_normal((1, 16)).astype(np.float32)
for step in range(30):
    (x,) = session.run(None, {"x": x})
"""


def sampler(folder, gain, ending="print(*x[0], sep='\\n')"):
    model = parse(STEP, {"w": gain * np.linalg.qr(Draw().normal(16, 16))[0]})
    onnx.save(model, folder / "step.onnx")
    assert autocast.convert(model, rows(), output_path=folder / "step.fp16.onnx").report.passed
    (folder / "app.py").write_text(SAMPLER + ending)
    return (
        folder / "step.onnx",
        folder / "step.fp16.onnx",
        "--",
        sys.executable,
        folder / "app.py",
        folder / "step.onnx",
    )


def test_a_sampler_whose_steps_forget_their_errors_passes_and_no_file_changes(tmp_path):
    arguments = sampler(tmp_path, gain=1.05)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ended = cli("compare", *arguments)
    assert ended.code == 0 and "0 of 16 lines differ" in ended.out and "30 of step.onnx" in ended.out
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_sampler_whose_errors_compound_fails_although_each_step_passes(tmp_path):
    ended = cli("compare", "--report", tmp_path / "report.json", *sampler(tmp_path, gain=4))
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert ended.code == 3 and report["error"] > 0.1 and 0 < report["first_parting"]["call"] < 30
    assert report["differences"][0]["original"] in ended.out
    assert str(autocast.Report.load(tmp_path / "report.json")) == ended.out.strip()


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("sys.exit('no camera')", "no camera"),
        ("", "prints nothing"),
        ("import os; print(os.getpid())", "does not repeat itself"),
    ],
)
def test_an_application_that_cannot_be_judged_is_refused(tmp_path, ending, words):
    ended = cli("compare", *sampler(tmp_path, 1, ending))
    assert ended.code == 2 and words in ended.err


def test_an_application_that_opens_none_of_the_models_is_refused(tmp_path):
    ended = cli("compare", *sampler(tmp_path, 1)[:4], "-c", "print(1)")
    assert ended.code == 2 and "ran none of" in ended.err


def test_an_application_that_fails_only_on_the_result_gives_exit_3(tmp_path):
    ended = cli("compare", *sampler(tmp_path, 1, "print('done')\nassert (x != x.astype(np.float16)).any(), 'coarse'"))
    assert ended.code == 3 and "coarse" in ended.out


@pytest.mark.parametrize("words", [("a.onnx", "b.onnx", "-d", "c.npz"), ("-d", "c.npz", "a.onnx", "b.onnx")])
def test_data_does_not_go_with_an_application(words):
    ended = cli("compare", *words, "--", "python", "app.py")
    assert ended.code == 2 and "--calibration_data" in ended.err


def test_the_applications_cache_of_its_optimised_model_never_holds_the_emulation(tmp_path):
    ending = """
settings = onnxruntime.SessionOptions()
settings.log_severity_level = 3  # under Wine a warning crashes it
settings.optimized_model_filepath = path + ".cache.onnx"
onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
print(settings.optimized_model_filepath)"""
    assert cli("compare", *sampler(tmp_path, 1, ending)).code == 0
    assert "Cast" not in {node.op_type for node in onnx.load(tmp_path / "step.onnx.cache.onnx").graph.node}
