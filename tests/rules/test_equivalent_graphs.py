"""A graph that is written in another way, and computes the same, keeps every protection."""

from functools import cache

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import autocast
from tests.cases import flow, numeric, structure  # noqa: F401  (importing a theme registers its cases)
from tests.cases.kit import CASES, graphs
from tests.support import sequences as unseen
from tests.support.models import low_nodes, reasons

NOT_PROTECTIONS = ("no gain", "interface", "cannot be low")
FROM_CASES = [
    "epsilon_guards_zero_row",
    "variance_by_subtraction",
    "long_sum_overflow",
    "tiny_weights",
    "shape_arithmetic_in_float",
    "floor_picks_a_bucket",
    "rotary_positions",
    "grid_sample_coordinates",
    "detector_keeps_some_boxes",
    "loop_accumulates",
]
BODIES = {
    "distances": f"{unseen.STEPS}  a = Unsqueeze (at, last)  d = Sub (a, at)  p = Softmax (d)  y = MatMul (p, h)",
    "softplus": "e = Exp (h)  a = Add (e, one)  y = Log (a)",
    "log_of_sigmoid": "p = Sigmoid (h)  q = Sub (one, p)  y = Log (q)",
    "guarded_sum": "r = Relu (h)  g = Add (r, tiny)  d = ReduceSum (g, last)  y = Div (g, d)",
    "inverse_root": "p = Mul (h, h)  m = ReduceSum (p, last)  g = Add (m, tiny)  r = Sqrt (g)  i = Div (one, r)  y = Mul (h, i)",
    "cubic_mean": "r = Relu (h)  c = Pow (r, three)  m = ReduceMean (c, last)  y = Pow (m, third)",
    "standardized": "c = Sub (x, offset)  n = Div (c, tiny)  y = Add (n, h)",
}


@cache
def example(name):
    if name in BODIES:
        return unseen.model(BODIES[name]), unseen.tokens(scale=6 if name == "cubic_mean" else 1.5)
    return CASES[name]().model, CASES[name]().calibration


def by_rules_alone(model, data):
    if data is None:
        return autocast.convert_to_f16(model, keep_io_types=False)
    return autocast.convert(model, data, verify_samples=0, no_rescale=True)


@cache
def protected(name):
    """The nodes that a rule keeps in FP32 with data, and those of them that are FP32 without data too."""
    model, data = example(name)
    result = by_rules_alone(model, data)
    with_data = {node for node, reason in reasons(result).items() if not reason.startswith(NOT_PROTECTIONS)}
    return with_data, with_data - low_nodes(by_rules_alone(model, None))


def with_identities(model, choose):
    for graph in list(graphs(model.graph)):
        for place in reversed(range(len(graph.node))):
            node = graph.node[place]
            for position, value in enumerate(node.input):
                if value and choose():
                    node.input[position] = copy = f"{node.name}_{position}_copy"
                    graph.node.insert(place, helper.make_node("Identity", [value], [copy], copy))


def computed(name, values, way):
    """The tensors and the nodes that give ``values`` under ``name``."""
    stored, other = f"{name}_stored", f"{name}_other"
    tensors, steps = {
        "sum": ({stored: values, other: np.zeros((), values.dtype)}, [("Add", [stored, other], {})]),
        "product": ({stored: values, other: np.ones((), values.dtype)}, [("Mul", [other, stored], {})]),
        "negation": ({stored: -values}, [("Neg", [stored], {})]),
        "reshape": ({stored: values.reshape(-1), other: np.int64(values.shape)}, [("Reshape", [stored, other], {})]),
        "cast": (
            {stored: values.astype(np.float64)},
            [("Cast", [stored], {"to": helper.np_dtype_to_tensor_dtype(values.dtype)})],
        ),
    }[way]
    nodes = [helper.make_node(op, inputs, [name], f"fold_{name}", **attributes) for op, inputs, attributes in steps]
    return [numpy_helper.from_array(np.asarray(array), key) for key, array in tensors.items()], nodes


def with_computed_constants(model, choose_way):
    for tensor in list(model.graph.initializer):
        way = choose_way()
        if way and tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.INT64):
            tensors, nodes = computed(tensor.name, numpy_helper.to_array(tensor), way)
            model.graph.initializer.remove(tensor)
            model.graph.initializer.extend(tensors)
            model.graph.node.insert(0, *nodes)


@pytest.mark.parametrize("name", [*FROM_CASES, *BODIES])
@settings(max_examples=8)
@given(choices=st.randoms(use_true_random=False))
def test_identities_and_computed_constants_never_remove_a_protection(name, choices):
    original, data = example(name)
    model = onnx.ModelProto.FromString(original.SerializeToString())
    with_identities(model, lambda: choices.random() < 0.6)
    with_computed_constants(model, lambda: choices.choice([None, "sum", "product", "negation", "reshape", "cast"]))

    with_data, without_data = protected(name)
    assert with_data
    assert with_data <= set(reasons(by_rules_alone(model, data)))
    assert not without_data & low_nodes(by_rules_alone(model, None))
