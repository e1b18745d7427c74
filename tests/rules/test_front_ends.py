"""A MatMul or Conv stays FP32 where a logarithm or a division magnifies its smallest results, and only there."""

import re

import numpy as np
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import low_nodes, measure, parse

F = np.float32
ANGLES = 2 * np.pi * np.outer(np.arange(129), np.arange(256)) / 256
FOURIER = (np.concatenate([np.cos(ANGLES), -np.sin(ANGLES)]) * np.hanning(256)).astype(F)
CONSTANTS = {
    "kernels": FOURIER[:, None],
    "cosines": FOURIER[:129].T,
    "sines": FOURIER[129:].T,
    "window": np.hanning(256).astype(F),
    "mel": np.repeat(np.eye(43, dtype=F), 3, axis=0),
    "w": Draw(1).matrix(43, 32),
    "v": Draw(2).matrix(32, 32),
    "learned": Draw(3).matrix(256, 43),
    "mixing": Draw(4).uniform(0, 0.1, 43, 43),
    "smoothing": np.full((1, 1, 9), 1 / 9, F),
    "ones": np.ones((43, 1), F),
    "same": np.eye(256, 43, dtype=F),
    **{name: np.array(number, F) for name, number in {"guard": 1e-10, "two": 2, "one": 1}.items()},
    **{name: np.int64(numbers) for name, numbers in {"last": [-1], "second": [1], "hop": 256}.items()},
    **{name: np.int64(shape) for name, shape in {"mono": [1, 1, -1], "samples": [1, -1, 1], "framed": [1, -1, 256]}.items()},
    **{name: np.int64(shape) for name, shape in {"pairs": [1, 2, 129, -1], "real": [-1, 256, 1], "bins": [1, -1, 129]}.items()},
}  # fmt: skip


def model(body):
    """The body makes 43 features, or their product with w, from the samples x or from their frames."""
    frames = "frames = Reshape (x, framed)" if "frames" in body else ""
    layer = "" if re.search(r"\bh =", body) else "h = MatMul (features, w)"
    text = f"g (float[1,8192] x) => (float[1,32,32] y) {{ {frames}  {body}  {layer}  a = Relu (h)  [head] y = MatMul (a, v) }}"
    return parse(text, {name: array for name, array in CONSTANTS.items() if name in re.findall(r"\w+", text)})


def voice(highest=1.0, level=0.3, seed=0):
    """Noise with nothing above this share of the band."""
    spectrum = np.fft.rfft(Draw(seed).normal(8192))
    spectrum[int(len(spectrum) * highest) :] = 0
    return {"x": (np.fft.irfft(spectrum) * level).astype(F)[None]}


def assert_holds(source, unseen):
    result = autocast.convert(source, voice(), keep_io_types=False)
    assert measure(source, result, [unseen]).worst < 0.01 and "head" in low_nodes(result)


SPECTRA = {
    "Conv": """m = Reshape (x, mono)  c = Conv <strides = [256]> (m, kernels)  p = Reshape (c, pairs)
        s = ReduceSumSquare <keepdims = 0> (p, second)  power = Transpose <perm = [0,2,1]> (s)""",
    "MatMul": "re = MatMul (frames, cosines)  im = MatMul (frames, sines)  r = Mul (re, re)  i = Pow (im, two)  power = Add (r, i)",
    "STFT": "m = Reshape (x, samples)  c = STFT <onesided = 1> (m, hop, window)  power = ReduceSumSquare <keepdims = 0> (c, last)",
    "DFT": """f = Mul (frames, window)  r = Reshape (f, real)  c = DFT <axis = 1, onesided = 1> (r)
        s = ReduceL2 <keepdims = 0> (c, last)  power = Reshape (s, bins)""",
}
COMPRESSIONS = {
    "log": "bands = MatMul (power, mel)  safe = Max (bands, guard)  features = Log (safe)",
    "log first": "safe = Add (power, guard)  level = Log (safe)  features = MatMul (level, mel)",
    "gain control": """bands = MatMul (power, mel)  usual = ReduceMean (bands, second)  safe = Add (usual, guard)
        features = Div (bands, safe)""",
}


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_a_front_end_holds_on_a_telephone_call(spectrum, compression):
    assert_holds(model(f"{SPECTRA[spectrum]}  {COMPRESSIONS[compression]}"), voice(highest=0.42, seed=1))


def test_a_front_end_is_found_without_data():
    source = model(f"{SPECTRA['Conv']}  {COMPRESSIONS['log']}")
    assert measure(source, autocast.convert_to_f16(source), [voice(highest=0.42)]).worst < 0.01


@pytest.mark.parametrize(
    "norm",
    [
        "n = ReduceL2 (e, last)  features = Div (e, n)",
        "s = Mul (e, e)  m = MatMul (s, mixing)  g = Add (m, one)  n = Sqrt (g)  features = Div (e, n)",
        "s = Mul (e, e)  n = ReduceMean (s, last)  level = Log (n)  features = Add (e, level)",
    ],
    ids=["unit length", "divisive", "log energy"],
)
def test_a_learned_layer_before_a_norm_is_no_front_end(norm):
    assert "dense" in low_nodes(autocast.convert(model(f"[dense] e = MatMul (frames, learned)  {norm}"), voice()))


def test_a_signal_that_fades_before_it_is_divided_by_its_envelope():
    body = """m = Reshape (x, mono)  s = Mul (m, m)  e = Conv <pads = [4,4]> (s, smoothing)  r = Sqrt (e)  n = Div (m, r)
        f = Reshape (n, framed)  features = MatMul (f, learned)"""
    assert_holds(model(body), {"x": voice()["x"] * np.geomspace(1, 3e-4, 8192, dtype=F)})


@pytest.mark.parametrize("weights", ["Exp", "Sigmoid", "Softplus"])
@pytest.mark.parametrize(
    "mean",
    [
        "total = ReduceSum (p, last)  top = MatMul (p, w)  h = Div (top, total)",
        "total = MatMul (p, ones)  safe = Add (total, guard)  r = Reciprocal (safe)  top = MatMul (p, w)  h = Mul (top, r)",
    ],
    ids=["by a sum", "by a product"],
)
def test_weights_that_all_underflow_before_they_are_normalised(weights, mean):
    source = model(f"[dense] e = MatMul (frames, same)  p = {weights} (e)  {mean}")
    assert_holds(source, {"x": np.round(voice(level=1)["x"] * 16) / 16 - (14 if weights == "Sigmoid" else 19)})


def test_a_softmax_whose_unmasked_weights_all_underflow():
    body = """e = MatMul (frames, same)  p = Softmax (e)  seen = Less (e, one)  mask = Cast <to = 1> (seen)  kept = Mul (p, mask)
        total = ReduceSum (kept, last)  top = MatMul (kept, w)  h = Div (top, total)"""
    unseen = voice()
    unseen["x"][:, ::256] = 20
    assert_holds(model(body), unseen)


def test_a_softmax_that_divides_last_keeps_its_matmul_in_16_bits():
    body = """e = MatMul (frames, learned)  most = ReduceMax (e, last)  d = Sub (e, most)  p = Exp (d)
        total = ReduceSum (p, last)  [mix] top = MatMul (p, w)  h = Div (top, total)"""
    assert "mix" in low_nodes(autocast.convert(model(body), voice()))
