import numpy as np
import pytest

from autocast.passes.normalize import load_graph
from tests.support.models import parse


def graph_of(body):
    constants = "float c = {2.5}, float one = {1}, int64[2] sizes = {2, 3}, int64[2] vast = {100000, 100000}"
    return load_graph(parse(f"g (float[N] x) => (float[N] y) <{constants}> {{ {body}  y = Neg (x) }}"))


@pytest.mark.parametrize(
    ("body", "number"),
    [
        ("v = Cast <to = 7> (c)", 2),
        ("i = Cast <to = 7> (c)  v = Cast <to = 1> (i)", 2),
        ("s = Shape (x)  e = Expand (c, s)  v = Cast <to = 6> (e)", 2),
        ("v = Add (c, one)", 3.5),
        ("s = Mul (c, c)  r = Sqrt (s)  v = Identity (r)", 2.5),
        ("v = CastLike (c, x)", 2.5),
        ("v = Expand (c, vast)", 2.5),
        ("s = Shape (x)  v = ConstantOfShape <value = float[1] {7}> (s)", 7),
        ("v = Add (c, x)", None),
        ("v = RandomUniformLike (c)", None),
        ("e = Expand (c, vast)  v = ReduceSum <keepdims = 0> (e)", None),
    ],
)
def test_the_number_that_a_value_holds(body, number):
    assert graph_of(body).scalar("v") == number


def test_a_folded_array_has_its_true_shape():
    folded = graph_of("e = Expand (c, sizes)  v = Add (e, one)").small_constant("v")
    np.testing.assert_array_equal(folded, np.full((2, 3), 3.5, np.float32), strict=True)


def test_a_long_chain_folds():
    chain = "  ".join(f"v{i + 1} = Identity (v{i})" for i in range(3000))
    assert graph_of(f"v0 = Neg (c)  {chain}").scalar("v3000") == -2.5
