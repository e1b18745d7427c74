"""How a model packs its numbers, and how often a sample repeats, change no verdict."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autocast
from tests.cases.kit import Draw
from tests.support.models import halved, parse

F = np.float32
ROWS = 12

# Each takes the name and shape of a tensor, and gives lines that end in `out`, and the shape of that.
STEPS = {
    "flatten": lambda value, shape, out: (f"{out} = Flatten <axis = 0> ({value})", (1, math.prod(shape))),
    "reverse axes": lambda value, shape, out: (f"{out} = Transpose ({value})", shape[::-1]),
    "negate": lambda value, shape, out: (f"{out} = Neg ({value})", shape),
    "copy": lambda value, shape, out: (f"{out} = Identity ({value})", shape),
    "fold": lambda value, shape, out: (f"{out} = Reshape ({value}, folded)", (2, 3, math.prod(shape) // 6)),
}
QUANTITIES = {
    "boxes": "s{n} = Sigmoid (z{n})  q{n} = Mul (s{n}, side)",
    "scores": "q{n} = Sigmoid (z{n})",
    "logits": "q{n} = Identity (z{n})",
    "tiny": "q{n} = Mul (z{n}, thousandth)",
    "level": "q{n} = Add (z{n}, side)",
}
CONSTANTS = {"side": F(640), "thousandth": F(1e-3), "folded": np.int64([2, 3, -1]), "every_row": np.arange(ROWS)[::-1]}


def packed(kinds, widths, steps, joining):
    """A model that computes some quantities, and gives them in one packaging."""
    lines = [f"z{n} = MatMul (x, w{n})  {QUANTITIES[kind].format(n=n)}" for n, kind in enumerate(kinds)]
    tensors = {f"q{n}": (1, ROWS, width) for n, width in enumerate(widths)}
    if joining != "apart":
        lines.append(f"joined = Concat <axis = 2> ({', '.join(tensors)})")
        tensors = {"joined": (1, ROWS, sum(widths))}
    if joining == "gathered":
        lines.append("picked = Gather <axis = 1> (joined, every_row)")
        tensors = {"picked": tensors["joined"]}
    if joining == "split":
        lines.append("top, bottom = Split <axis = 1, num_outputs = 2> (joined)")
        tensors = dict.fromkeys(["top", "bottom"], (1, ROWS // 2, sum(widths)))
    results = []
    for value, shape in tensors.items():
        for step in steps:
            line, shape = STEPS[step](value, shape, f"{value}_")
            lines.append(line)
            value += "_"
        results.append(f"float[{','.join(map(str, shape))}] {value}")
    text = f"g (float[1,{ROWS},16] x) => ({', '.join(results)}) {{ {' '.join(lines)} }}"
    weights = {f"w{n}": Draw(n).matrix(16, width) for n, width in enumerate(widths)}
    return parse(
        text, weights | {name: np.asarray(array) for name, array in CONSTANTS.items() if name in text}
    ), weights


@settings(max_examples=60)
@given(
    quantities=st.lists(st.tuples(st.sampled_from(list(QUANTITIES)), st.integers(1, 40)), min_size=1, max_size=3),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=4),
    joining=st.sampled_from(["apart", "joined", "gathered", "split"]),
    damage=st.sampled_from([1, 1.002, 0.7, 0]),
    repeats=st.integers(1, 4),
)
def test_packaging_and_repeats_change_no_verdict(quantities, steps, joining, damage, repeats):
    kinds, widths = zip(*quantities, strict=True)
    x = Draw(9).normal(6, ROWS, 16)

    def judged(steps, joining, x):
        model, weights = packed(kinds, widths, steps, joining)
        report = autocast.compare(model, halved(model, w0=weights["w0"] * damage), {"x": x})
        return report.passed, report.to_dict()["verification"]["needed_tolerance"]

    passed, needed = judged([], "apart", x)
    other_passed, other_needed = judged(steps, joining, np.concatenate([x] * repeats))
    assert passed == other_passed == (damage >= 1 and "level" not in kinds)
    if joining in ("apart", "joined"):
        assert other_needed == pytest.approx(needed, rel=1e-3)


@pytest.mark.parametrize("factor", [0.5, 3])
def test_every_limit_is_linear_in_the_tolerance(factor):
    model, _ = packed(["level", "scores"], [3, 5], [], "joined")
    data = {"x": Draw().normal(6, ROWS, 16)}
    needed = autocast.compare(model, halved(model), data).to_dict()["verification"]["needed_tolerance"]
    report = autocast.compare(model, halved(model), data, tolerance=needed * factor)
    assert report.passed == (factor > 1)
    assert report.to_dict()["verification"]["needed_tolerance"] == pytest.approx(needed)
