"""Transformer blocks, with each norm and GELU in the spellings that exporters use."""

import re

import numpy as np

from tests.cases.kit import Draw
from tests.support.models import parse

F = np.float32
_VARIANCE = "{o}p = Pow ({i}, two)  {o}v = ReduceMean <axes = [-1]> ({o}p)  {o}e = Add ({o}v, eps)"
_ROOT = _VARIANCE + "  {o}s = Sqrt ({o}e)"
_CENTRED = "{o}m = ReduceMean <axes = [-1]> ({i})  {o}c = Sub ({i}, {o}m)  " + _ROOT.replace("{i}", "{o}c")
_FLAX = """{o}t = ReduceSum <keepdims = 0> ({i}, features)  {o}m = Mul ({o}t, share)  {o}p = Mul ({i}, {i})
    {o}u = ReduceSum <keepdims = 0> ({o}p, features)  {o}q = Mul ({o}u, share)  {o}k = Mul ({o}m, {o}m)  {o}d = Sub ({o}q, {o}k)
    {o}v = Max (zero, {o}d)  {o}w = Reshape ({o}v, column)  {o}x = Expand ({o}w, column)  {o}e = Add ({o}x, eps)  {o}s = Sqrt ({o}e)
    {o}r = Reciprocal ({o}s)  {o}g = Mul ({o}r, wide_gain)  {o}a = Reshape ({o}m, column)  {o}b = Expand ({o}a, column)
    {o}c = Sub ({i}, {o}b)  {o}n = Mul ({o}c, {o}g)  {o} = Add ({o}n, bias)"""
FLAX_SPELLINGS = {
    "by tf2onnx": _FLAX,
    "over tokens": _FLAX.replace("features", "tokens").replace("column", "row").replace("share", "token_share").replace("wide_gain", "token_gain").replace("bias", "token_gain"),
    "with means": """{o}m = ReduceMean <axes = [-1]> ({i})  {o}p = Pow ({i}, two)  {o}q = ReduceMean <axes = [-1]> ({o}p)  {o}k = Pow ({o}m, two)
        {o}d = Sub ({o}q, {o}k)  {o}v = Relu ({o}d)  {o}e = Add ({o}v, eps)  {o}s = Sqrt ({o}e)  {o}c = Sub ({i}, {o}m)
        {o}n = Div ({o}c, {o}s)  {o}g = Mul ({o}n, gain)  {o} = Add ({o}g, bias)""",
    "rms": """{o}u = ReduceSumSquare <axes = [2], keepdims = 0> ({i})  {o}q = Div ({o}u, width)  {o}v = Unsqueeze ({o}q, features)
        {o}e = Add ({o}v, eps)  {o}r = Pow ({o}e, root)  {o}g = Mul (gain, {o}r)  {o} = Mul ({i}, {o}g)""",
}  # fmt: skip
NORM_SPELLINGS = {
    "rms by division": _ROOT + "  {o}n = Div ({i}, {o}s)  {o} = Mul ({o}n, gain)",
    "rms by one over": _ROOT + "  {o}r = Div (one, {o}s)  {o}n = Mul ({i}, {o}r)  {o} = Mul (gain, {o}n)",
    "rms by reciprocal": _ROOT + "  {o}r = Reciprocal ({o}s)  {o}n = Mul ({o}r, {i})  {o}f = Cast <to = 1> ({o}n)  {o} = Mul ({o}f, gain)",
    "rms by a power": _VARIANCE + "  {o}r = Pow ({o}e, root)  {o}n = Mul ({i}, {o}r)  {o}g = Add (one, bias)  {o} = Mul ({o}n, {o}g)",
    "rms with no gain": _ROOT.replace("Pow ({i}, two)", "Mul ({i}, {i})") + "  {o} = Div ({i}, {o}s)",
    "layer": _CENTRED + "  {o}n = Div ({o}c, {o}s)  {o}g = Mul ({o}n, gain)  {o} = Add ({o}g, bias)",
    "layer with no bias": _CENTRED + "  {o}r = Reciprocal ({o}s)  {o}n = Mul ({o}c, {o}r)  {o} = Mul ({o}n, wide_gain)",
}  # fmt: skip
_GATE = "{o}a = Mul ({o}c, small)  {o}b = Add ({i}, {o}a)  {o}d = Mul ({o}b, slope)  {o}t = Tanh ({o}d)  {o}g = Add ({o}t, one)"
GELU_SPELLINGS = {
    "erf": "{o}d = Div ({i}, root_of_two)  {o}e = Erf ({o}d)  {o}g = Add ({o}e, one)  {o}m = Mul ({i}, {o}g)  {o} = Mul ({o}m, half)",
    "tanh": "{o}c = Pow ({i}, three)  " + _GATE + "  {o}h = Mul ({i}, half)  {o} = Mul ({o}h, {o}g)",
    "tanh by products": "{o}q = Mul ({i}, {i})  {o}c = Mul ({o}q, {i})  " + _GATE + "  {o}h = Div ({o}g, two)  {o} = Mul ({i}, {o}h)",
}  # fmt: skip
_NUMBERS = {"one": 1, "two": 2, "three": 3, "half": 0.5, "root": -0.5, "eps": 1e-6, "small": 0.044715}
_NUMBERS |= {
    "slope": 0.7978846,
    "root_of_two": 2**0.5,
    "eighth": 0.25,
    "zero": 0,
    "width": 32,
    "share": 1 / 32,
    "token_share": 1 / 8,
}
BLOCK_TOKENS = {"x": Draw(7).normal(4, 8, 32)}


def _parse(lines, stream, opset):
    d = Draw()
    text = f"g (float[1,8,32] x) => (float[1,8,32] y) {{ {' '.join(lines)} }}"
    constants = {name: np.array(number, F) for name, number in _NUMBERS.items()}
    constants |= {
        "gain": d.uniform(0.5, 1.5, 32),
        "wide_gain": d.uniform(0.5, 1.5, 1, 1, 32),
        "bias": d.normal(32, scale=0.1),
    }
    constants |= {"heads": np.int64([0, 0, 2, 16]), "joined": np.int64([0, 0, 32])}
    constants |= {"features": np.int64([2]), "column": np.int64([1, 8, 1])}
    constants |= {
        "tokens": np.int64([1]),
        "row": np.int64([1, 1, 32]),
        "token_gain": Draw(1).uniform(0.5, 1.5, 1, 8, 1),
    }
    words = re.findall(r"\w+", text)
    constants |= {word: d.matrix(32, 32, stream if "out" in word else 1) for word in words if word.startswith("w_")}
    constants |= {word: d.normal(32, scale=0.1) for word in words if word.startswith("b_")}
    return parse(text, {name: array for name, array in constants.items() if name in words}, opset=opset, ir_version=9)


def stack(norm="layer", gelu="erf", stream=1, opset=17):
    """Two feed-forward blocks on a residual stream of about this size. It needs 13 kernels."""
    spelling = (NORM_SPELLINGS | FLAX_SPELLINGS)[norm]
    lines = ["[first] s0 = MatMul (x, w_out)"]
    for n in range(2):
        lines += [spelling.format(i=f"s{n}", o=f"n{n}"), f"[up{n}] u{n} = MatMul (n{n}, w_up{n})"]
        lines += [GELU_SPELLINGS[gelu].format(i=f"u{n}", o=f"a{n}"), f"[down{n}] d{n} = MatMul (a{n}, w_out{n})"]
        lines.append(f"s{n + 1} = Add (s{n}, d{n})")
    return _parse([*lines, spelling.format(i="s2", o="last"), "y = MatMul (last, w_head)"], stream, opset)


def encoder(layers=2):
    """BERT's attention blocks, as PyTorch exports them."""
    lines = [NORM_SPELLINGS["layer"].format(i="x", o="s0")]
    for n in range(layers):
        for part, order in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
            p = f"{part}{n}"
            lines.append(f"{p}m = MatMul (s{n}, w_{p})  {p}b = Add (b_{p}, {p}m)  {p}r = Reshape ({p}b, heads)")
            lines.append(f"{p} = Transpose <perm = [{order}]> ({p}r)")
        lines.append(f"""[scores{n}] z{n} = MatMul (q{n}, k{n})  t{n} = Mul (z{n}, eighth)  p{n} = Softmax <axis = -1> (t{n})
            c{n} = MatMul (p{n}, v{n})  e{n} = Transpose <perm = [0,2,1,3]> (c{n})  j{n} = Reshape (e{n}, joined)
            o{n} = MatMul (j{n}, w_o{n})  f{n} = Add (b_o{n}, o{n})  r{n} = Add (f{n}, s{n})""")
        lines.append(NORM_SPELLINGS["layer"].format(i=f"r{n}", o=f"s{n + 1}"))
    return _parse([*lines, f"y = MatMul (s{layers}, w_head)"], 1, 14)
