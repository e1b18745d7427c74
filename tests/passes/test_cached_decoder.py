"""Decoders as Optimum exports them, and what is found out about the fusers before any feed runs."""

import logging
import re
import time

import numpy as np
import onnxruntime
import pytest

import autocast
from autocast.passes import prepare
from autocast.runtime import fusers
from tests.cases.kit import Draw
from tests.support.blocks import BLOCK_TOKENS, NORM_SPELLINGS, encoder
from tests.support.models import measure, parse, reasons, split

FEEDS = split(BLOCK_TOKENS)
NUMBERS = {"nought": 0, "one": 1, "two": 2, "eps": 1e-6, "quarter": 0.25}
SHAPES = {"zero": [0], "count": [2], "size": [16], "joined": [0, 0, 32]}


def build(lines, inputs="", outputs="", stream=1):
    """The weights that write to the residual stream are named w_out, and give it about this size."""
    d = Draw()
    text = f"g (float[1,8,32] x {inputs}) => (float[1,8,32] y {outputs}) {{ {' '.join(lines)} }}"
    words = dict.fromkeys(re.findall(r"\w+", text))
    constants = {name: np.array(number, np.float32) for name, number in NUMBERS.items()}
    constants |= {name: np.int64(sizes) for name, sizes in SHAPES.items()}
    constants |= {"gain": d.uniform(0.5, 1.5, 32), "bias": d.normal(32, scale=0.1)}
    constants |= {word: d.matrix(32, 32, stream if "out" in word else 1) for word in words if word.startswith("w_")}
    constants |= {word: d.normal(32, scale=0.1) for word in words if word.startswith("b_")}
    return parse(text, {name: array for name, array in constants.items() if name in words}, opset=17)


def cached_decoder(copy):
    """Each norm reads a copy of the large residual stream, and so does the next Add."""
    lines, layers = ["s0 = MatMul (x, w_out)"], range(3)
    for n in layers:
        lines += [f"c{n} = {copy.format(f's{n}')}", NORM_SPELLINGS["rms by one over"].format(i=f"c{n}", o=f"n{n}")]
        lines.append(f"""q{n} = MatMul (n{n}, w_q{n})  k{n} = MatMul (n{n}, w_k{n})
            present_{n} = Concat <axis = 1> (past_{n}, k{n})  t{n} = Transpose <perm = [0,2,1]> (present_{n})
            z{n} = MatMul (q{n}, t{n})  u{n} = Mul (z{n}, quarter)  p{n} = Softmax (u{n})
            a{n} = MatMul (p{n}, present_{n})  o{n} = MatMul (a{n}, w_out{n})  s{n + 1} = Add (c{n}, o{n})""")
    lines += [NORM_SPELLINGS["rms by one over"].format(i="s3", o="last"), "y = MatMul (last, w_head)"]
    inputs = "".join(f", float[1,past,32] past_{n}" for n in layers)
    return build(lines, inputs, "".join(f", float[1,total,32] present_{n}" for n in layers), stream=3e4)


@pytest.mark.parametrize("copy", ["Identity ({})", "Cast <to = 1> ({})", "CastLike ({}, x)", "CastLike ({}, gain)"])
def test_a_copy_in_the_residual_stream_is_rescaled_with_it(copy):
    model = cached_decoder(copy)
    data = BLOCK_TOKENS | {f"past_{n}": Draw(n).normal(4, 3, 32) for n in range(3)}
    result = autocast.convert(model, data, target="cuda")
    kernels = result.report.to_dict()["speed"][0]["kernels"]
    assert not reasons(result) and kernels["after"] <= kernels["before"]
    assert measure(model, result, split(data)).worst < 0.01


def bare_attention(layers):
    """Attention in a form that no fuser knows, without norms or activations."""
    lines = ["s0 = MatMul (x, w_in)"]
    for n in range(layers):
        lines.append(f"""k{n} = MatMul (s{n}, w_k{n})  z{n} = Einsum <equation = "bid,bjd->bij"> (s{n}, k{n})
            p{n} = Softmax (z{n})  s{n + 1} = MatMul (p{n}, s{n})""")
    return build([*lines, f"y = MatMul (s{layers}, w_head)"])


def test_that_nothing_fuses_is_known_from_the_first_layers_before_any_feed_runs(monkeypatch, caplog):
    softmaxes = []

    def counting(*arguments):
        fused = fusers.run_fuser(*arguments)
        softmaxes.append(sum(node.op_type == "Softmax" for node in fused.graph.node))
        return fused

    def feeds():
        assert "Nothing was fused" in caplog.text
        yield from FEEDS

    monkeypatch.setattr(prepare, "run_fuser", counting)
    result = autocast.convert(bare_attention(12), feeds(), target="cuda", fuse=True)
    assert result.report.passed and result.plan.fuser is None
    assert softmaxes and max(softmaxes) < 4
    assert sum("Nothing was fused" in warning for warning in result.report.to_dict()["warnings"]) == 1


def test_a_fuser_that_knows_the_first_layers_fuses_all_of_them():
    result = autocast.convert(encoder(layers=5), BLOCK_TOKENS, target="cuda", fuse=True)
    assert sum("Attention" in node.op_type for node in result.to_proto().graph.node) == 5


def vision_encoder(layers=4):
    """CLIP's blocks, which have the norm first, and which the patterns for BERT miss."""
    lines = ["e = MatMul (x, w_in)  s0 = LayerNormalization (e, gain, bias)"]
    for n in range(layers):
        lines.append(f"n{n} = LayerNormalization (s{n}, gain, bias)")
        lines.append(f"dims{n} = Shape <end = 1> (n{n})  shape{n} = Concat <axis = 0> (dims{n}, zero, count, size)")
        for part, order in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
            p = f"{part}{n}"
            lines.append(f"{p}m = MatMul (n{n}, w_{p})  {p}b = Add (b_{p}, {p}m)  {p}r = Reshape ({p}b, shape{n})")
            lines.append(f"{p} = Transpose <perm = [{order}]> ({p}r)")
        lines.append(f"""z{n} = MatMul (q{n}, k{n})  t{n} = Mul (z{n}, quarter)  p{n} = Softmax <axis = -1> (t{n})
            f{n} = Cast <to = 1> (p{n})  g{n} = Cast <to = 1> (f{n})  c{n} = MatMul (g{n}, v{n})
            e{n} = Transpose <perm = [0,2,1,3]> (c{n})  j{n} = Reshape (e{n}, joined)
            o{n} = MatMul (j{n}, w_o{n})  h{n} = Add (b_o{n}, o{n})  r{n} = Add (s{n}, h{n})
            m{n} = LayerNormalization (r{n}, gain, bias)  d{n} = MatMul (m{n}, w_d{n})  s{n + 1} = Add (r{n}, d{n})""")
    return build([*lines, f"last = LayerNormalization (s{layers}, gain, bias)  y = MatMul (last, w_head)"])


@pytest.mark.skipif(
    onnxruntime.__version__.startswith(("1.30", "1.31")), reason="their patterns for CLIP miss this form"
)
def test_the_model_type_is_chosen_from_the_graph_and_a_plan_replays_it(monkeypatch):
    monkeypatch.setattr("autocast.planning.FUSERS", ("onnxruntime",))
    model = vision_encoder()
    result = autocast.convert(model, BLOCK_TOKENS, target="cuda", fuse=True)
    assert "onnxruntime for clip" in result.plan.rewritten
    assert sum(node.op_type == "Attention" for node in result.to_proto().graph.node) == 4
    assert measure(model, result, FEEDS).worst < 0.01
    assert autocast.convert(model, plan=result.plan).to_proto() == result.to_proto()


def test_a_slow_fuser_shows_its_progress(monkeypatch, caplog, tmp_path):
    def slow(*arguments):
        deadline = time.monotonic() + 30
        while not caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        raise autocast.ModelError("it gives up")

    monkeypatch.setattr("autocast.log.SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(fusers._child, "call", slow)
    with caplog.at_level(logging.INFO, "autocast"), pytest.raises(autocast.ModelError):
        fusers.run_fuser("onnxscript", tmp_path / "model.onnx")
    assert "Fusing with onnxscript: 1 second" in caplog.text


def as_pytorch_exports_attention(layers=4):
    """The scale multiplies both operands, and a Where replaces NaN after the Softmax."""
    lines = ["s0 = MatMul (x, w_in)"]
    for n in range(layers):
        lines.append(f"shape{n} = Concat <axis = 0> (zero, zero, count, size)")
        for part, order in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
            p = f"{part}{n}"
            lines.append(f"{p}m = MatMul (s{n}, w_{p})  {p}b = Add (b_{p}, {p}m)  {p}r = Reshape ({p}b, shape{n})")
            lines.append(f"{p} = Transpose <perm = [{order}]> ({p}r)")
        lines.append(f"""a{n} = Mul (q{n}, quarter)  b{n} = Mul (k{n}, quarter)
            z{n} = MatMul (a{n}, b{n})  p{n} = Softmax (z{n})  [test{n}] nan{n} = IsNaN (p{n})
            g{n} = Where (nan{n}, nought, p{n})  c{n} = MatMul (g{n}, v{n})  e{n} = Transpose <perm = [0,2,1,3]> (c{n})
            j{n} = Reshape (e{n}, joined)  s{n + 1} = MatMul (j{n}, w_o{n})""")
    model = build([*lines, f"y = MatMul (s{layers}, w_head)"])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def test_the_check_for_nan_after_a_softmax_costs_no_cast():
    assert "test0" not in reasons(autocast.convert(as_pytorch_exports_attention(), BLOCK_TOKENS))


def test_the_hint_to_fuse_counts_the_biases_and_scales_before_attention():
    assert "--fuse gains up to" in str(autocast.convert(as_pytorch_exports_attention(), BLOCK_TOKENS).report)
