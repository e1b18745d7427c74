"""An emulated model is an ordinary one that rounds."""

import numpy as np
import onnx
import pytest

import autocast
from tests.support.commands import cli, refusal
from tests.support.graphs import chain, inputs
from tests.support.models import dense, halved, outputs, parse, rows, run, session, types


def test_it_overflows_on_the_cpu_where_the_result_itself_does_not():
    model = halved(parse("g (float[1,16] x) => (float[1,16] y) { s = Mul (x, x)  y = Sqrt (s) }"))
    feed = {"x": np.full((1, 16), 300, np.float32)}
    emulated = autocast.emulate(model)
    assert np.isfinite(run(model, feed)[0]).all() and np.isinf(run(emulated, feed)[0]).all()
    assert (emulated.graph.input, emulated.graph.output) == (model.graph.input, model.graph.output)


@pytest.mark.parametrize(
    "options", [{}, {"keep_io_types": True}, {"keep_io_types": True, "low_precision_type": "bf16"}]
)
def test_it_gives_what_an_independent_emulator_does(options):
    result, feed = autocast.convert(dense(), rows(), **options), rows(1)
    (expected,) = outputs(result, [feed])[0]
    assert np.array_equal(run(autocast.emulate(result, target="cuda", gpu="t4"), feed)[0], expected)


def test_the_target_decides_the_arithmetic():
    result, feed = autocast.convert(chain(), inputs(8, 1)), inputs(1, 2)
    exact = run(chain(), feed)[0]
    wide, narrow = (
        np.linalg.norm(run(autocast.emulate(result, target=t), feed)[0] - exact) for t in ("cuda", "webgpu")
    )
    assert narrow > 2 * wide > 0


def test_the_command_takes_a_model_or_a_folder(here):
    (here / "fp16").mkdir()
    (here / "fp16/config.json").write_text("{}")
    autocast.convert(dense(), rows(), output_path="fp16/m.onnx")
    assert cli("emulate", "fp16", "--output_path", "out").code == cli("emulate", "fp16/m.onnx").code == 0
    assert (here / "out/m.onnx").read_bytes() == (here / "fp16/m.emulated.onnx").read_bytes()
    assert (here / "out/config.json").exists() and session("out/m.onnx").get_inputs()[0].type == "tensor(float16)"
    assert types(onnx.load("out/m.onnx"))["w"] == onnx.TensorProto.FLOAT
    assert "overwrite the input" in refusal("emulate", "fp16/m.onnx", "--output_path", "fp16/m.onnx")
