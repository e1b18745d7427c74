"""When ONNX Runtime's graph optimiser is used."""

import numpy as np
import pytest

from autocast.graph.sessions import is_worth_optimising
from tests.support.models import parse


def chain(first_node, length, weight_shape=(4, 4)):
    rest = "  ".join(f"h{number + 1} = Tanh (h{number})" for number in range(length))
    text = f"g (float[] x) => (float[] h{length}) {{ {first_node}  {rest} }}"
    return parse(text, {"w": np.zeros(weight_shape, np.float32)})


def test_a_long_graph_is_optimised_only_for_many_runs():
    product = "h0 = MatMul (x, w)"
    assert is_worth_optimising(chain(product, 100), runs=32)
    assert not is_worth_optimising(chain(product, 1000), runs=32)
    assert is_worth_optimising(chain(product, 1000), runs=1000)


@pytest.mark.parametrize(
    ("first_node", "weight_shape"),
    [
        ("h0 = Conv (x, w)", (4, 4, 3, 3)),
        ("h0 = DequantizeLinear (x, w)", ()),
        ("t = Transpose (w)  h0 = MatMul (x, t)", (1024, 1024)),
    ],
)
def test_it_is_optimised_where_a_node_gets_much_faster(first_node, weight_shape):
    assert is_worth_optimising(chain(first_node, 1000, weight_shape), runs=32)
