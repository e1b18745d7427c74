"""Small sequence models around one dense layer, for inputs that calibration never saw."""

import numpy as np

from tests.cases.kit import Draw
from tests.support.models import parse

CONSTANTS = {
    **{name: Draw(seed).matrix() for seed, name in enumerate("wvu")},
    **{
        k: np.array(v, np.float32)
        for k, v in {"one": 1, "three": 3, "third": 1 / 3, "tiny": 1e-8, "huge": -1e9}.items()
    },
    **{k: np.array(v, np.int64) for k, v in {"last": [-1], "time": [1], "i0": 0, "i1": 1, "i_huge": -(10**9)}.items()},
    "offset": Draw().normal(16, scale=10),
}


STEPS = "shape = Shape (x)  length = Gather (shape, i1)  steps = Range (i0, length, i1)  at = Cast <to = 1> (steps)"


def model(body, more=""):
    text = f"g (float[1,T,16] x {more}) => (float[1,A,B] y) {{ [dense] h = MatMul (x, w)  {body} }}"
    words = text.replace(",", " ").replace("(", " ").replace(")", " ").split()
    return parse(text, {name: value for name, value in CONSTANTS.items() if name in words})


def tokens(length=8, scale=1.0, seed=0):
    return {"x": Draw(seed).normal(1, length, 16, scale=scale)}
