"""Small models, with their data, that tests of several layers use."""

import numpy as np

from tests.cases.kit import Draw
from tests.support.models import parse, rows

NORMS = {
    "spelled out": "p = Pow (s, two)  m = ReduceMean (p, last)  g = Add (m, eps)  r = Sqrt (g)  i = Reciprocal (r)  n = Mul (s, i)",
    "fused": "n = LayerNormalization (s, gain)",
    "none": "n = Tanh (s)",
}


IDS = {"ids": Draw(1).integers(0, 40, 16, 6)}


def block(norm="spelled out", table_scale=50):
    """An embedding that is tied to the head, and a gated feed-forward layer whose result is far beyond FP16."""
    d = Draw()
    text = f"""g (int64[1,6] ids) => (float[1,6,40] y) <float two = {{2}}, float eps = {{1e-6}}, int64[1] last = {{-1}}> {{
        e = Gather (table, ids)
        [gate] a = MatMul (e, w_gate)  [up] b = MatMul (e, w_up)  bent = Sigmoid (a)  act = Mul (a, bent)  both = Mul (act, b)
        [down] update = MatMul (both, w_down)  s = Add (e, update)
        {NORMS[norm]}
        turned = Transpose (table)  [head] y = MatMul (n, turned) }}"""
    weights = {"w_gate": d.matrix(gain=2), "w_up": d.matrix(gain=8), "w_down": d.matrix(gain=4)}
    return parse(text, {**weights, "table": d.normal(40, 16, scale=table_scale), "gain": d.uniform(0.5, 1, 16)})


W = {"w": Draw().matrix()}


MASKS = {
    "times": "hidden = Sub (one, mask)  p = Mul (hidden, lowest)  [add] m = Add (s, p)",
    "subtracted": "hidden = Sub (one, mask)  p = Mul (hidden, huge)  [add] m = Sub (s, p)",
    "negated": "hidden = Sub (mask, one)  p = Mul (hidden, huge)  [add] m = Add (s, p)",
    "chosen": "keep = Cast <to = 9> (mask)  [add] m = Where (keep, s, lowest)",
    "filled": """size = Shape (s)  p = ConstantOfShape <value = float[1] {-3e38}> (size)
        keep = Cast <to = 9> (mask)  [add] m = Where (keep, s, p)""",
}


PADDED = [{**rows(1), "mask": np.float32([[1] * kept + [0] * (16 - kept)])} for kept in (16, 9, 0)]


def masked(form):
    text = f"""g (float[1,16] x, float[1,16] mask) => (float[1,16] y) <float one = {{1}}, float lowest = {{-3.4028234e38}},
        float huge = {{1e9}}> {{ s = MatMul (x, w)  {MASKS[form]}  [softmax] a = Softmax (m)  y = MatMul (a, w) }}"""
    return parse(text, W, opset=20, ir_version=9)


def chain(layers=24, culprit=None, width=64):
    """Rotations, which hand each rounding error on unchanged. A culprit layer adds and removes 500."""
    d, lines = Draw(), []
    for i in range(layers):
        detour = f"[up] u = Add (x{i}, big)  [down] d = Sub (u, big)" if i == culprit else ""
        lines.append(f"{detour} [layer{i}] x{i + 1} = MatMul ({'d' if detour else f'x{i}'}, w{i})")
    text = f"g (float[1,{width}] x0) => (float[1,{width}] x{layers}) <float big = {{500}}> {{ {' '.join(lines)} }}"
    return parse(text, {f"w{i}": np.linalg.qr(d.normal(width, width))[0] for i in range(layers)})


def inputs(count, seed):
    return {"x0": Draw(seed).normal(count, 64)}


PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def taking(shape="1,3,8,8", kind="float"):
    return parse(f"g ({kind}[{shape}] x) => (float[{shape}] y) {{ f = Cast <to = 1> (x)  y = Tanh (f) }}")
