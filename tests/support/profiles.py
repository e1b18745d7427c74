"""Models with free axes, their feeds, and the flags of a result's trtexec command."""

import shlex

import numpy as np

from tests.cases.kit import Draw
from tests.support.models import parse

D = Draw()


W = {"w": D.matrix()}


DECODER = parse(
    """g (float[1,new,16] x, float[1,old,16] past, float[1,total] mask) => (float[1,total,16] y) <int64[1] last = {2}> {
    k = MatMul (x, w)  all = Concat <axis = 1> (past, k)  m = Unsqueeze (mask, last)  y = Mul (all, m) }""",
    W,
)


LENGTHS = (
    parse(
        """g (float[batch,t,16] x, int64[batch] lengths) => (float[batch,t,16] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] second = {1}, int64[1] third = {2}> {
        n = ReduceMax <keepdims = 0> (lengths)  places = Range (zero, n, one)  column = Unsqueeze (lengths, second)
        real = Less (places, column)  flat = Cast <to = 1> (real)  m = Unsqueeze (flat, third)  k = MatMul (x, w)  y = Mul (k, m) }""",
        W,
    ),
    [{"x": D.normal(1, length, 16), "lengths": np.array([length])} for length in (20, 35, 50)],
)


STEPS = [
    {"x": D.normal(1, new, 16), "past": D.normal(1, old, 16), "mask": np.ones((1, new + old))}
    for new, old in [(16, 0), (1, 16), (1, 17), (1, 18), (40, 0), (1, 40), (1, 41), (1, 42)]
]


def flags_of(result):
    """The command's flags. Those of the profile give each input's shape."""
    flags = dict(word.partition("=")[::2] for word in shlex.split(result.report.to_dict()["trtexec"]))
    for flag in [flag for flag in flags if flag.endswith("Shapes")]:
        entries = (entry.rpartition(":") for entry in flags[flag].split(","))
        flags[flag] = {name: tuple(map(int, sizes.split("x"))) for name, _, sizes in entries}
    return flags
