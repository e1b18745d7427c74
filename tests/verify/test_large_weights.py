"""The load check of a large model holds one widened weight at a time."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import autocast
from autocast.graph.weights import Weights
from autocast.verify.checks import with_large_weights_unread
from tests.cases.kit import Draw
from tests.support.models import parse, run, session

LAYERS, WIDTH = 6, 24
ACTIVATIONS = {
    "plain": "{b} = Tanh ({a})",
    # The runtime makes one node of these, which then comes after its own Casts.
    "fused": """{b}p = Pow ({a}, two)  {b}m = ReduceMean <axes = [-1]> ({b}p)  {b}e = Add ({b}m, epsilon)
        {b}s = Sqrt ({b}e)  {b}n = Div ({a}, {b}s)  {b} = Mul (gain, {b}n)""",
}


def stack(activation):
    layers = [activation.format(a=f"x{i}", b=f"h{i}") + f"  x{i + 1} = MatMul (h{i}, w{i})" for i in range(LAYERS)]
    text = f"""g (float[1,4,{WIDTH}] x0) => (float[1,4,{WIDTH}] x{LAYERS}) <float two = {{2}}, float epsilon = {{1e-5}}>
        {{ {"  ".join(layers)} }}"""
    weights = {f"w{i}": Draw(i).matrix(WIDTH, WIDTH) for i in range(LAYERS)}
    return parse(text, {**weights, "gain": Draw().uniform(0.5, 1.5, WIDTH)}, opset=17)


def most_weights_widened_ahead(profile):
    held = most = 0
    for event in json.loads(Path(profile).read_bytes()):
        kernel = event["args"]
        if kernel.get("op_name") == "Cast" and kernel["output_type_shape"] == [{"float": [WIDTH, WIDTH]}]:
            held += 1
        elif kernel.get("op_name") == "MatMul":
            held -= 1
        most = max(most, held)
    return most


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_weight_is_widened_right_before_it_is_used(activation, tmp_path, monkeypatch):
    feed = {"x0": Draw().normal(1, 4, WIDTH)}
    converted = autocast.convert(stack(ACTIVATIONS[activation]), feed, keep_io_types=True).to_proto()
    monkeypatch.setattr("autocast.verify.checks._MOST_BYTES_TO_READ", 1000)
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")

    loaded = session(with_large_weights_unread(converted, Weights()), options)
    (output,) = loaded.run(None, feed)

    assert most_weights_widened_ahead(loaded.end_profiling()) == 1
    np.testing.assert_allclose(output, run(converted, feed)[0], atol=5e-3)
