import numpy as np
import onnx
import onnxruntime as ort
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import low_nodes, parse, reasons, rows, session

W = {"w": Draw().matrix()}


def test_a_light_node_between_fp32_neighbours_is_not_worth_two_casts():
    text = "g (float[1,16] x) => (float[1,16] y) { [a] h = MatMul (x, w)  [light] t = Tanh (h)  [b] y = MatMul (t, w) }"
    result = autocast.convert(parse(text, W), rows(), nodes_to_exclude=["a", "b"])
    assert reasons(result)["light"].startswith("no gain")


def test_the_cast_goes_where_the_tensor_is_smallest():
    text = """g (float[1,16] x) => (float[64,16] y) <int64[2] shape = {64, 16}> {
        [a] h = MatMul (x, w)  [grow] wide = Expand (h, shape)  [b] y = MatMul (wide, w) }"""
    assert "grow" in low_nodes(autocast.convert(parse(text, W), rows(), nodes_to_exclude="a"))


def test_a_lookup_goes_low_to_halve_its_table():
    model = parse("g (int64[1] i) => (float[1,16] y) { [look] y = Gather (table, i) }", {"table": rows(500)["x"]})
    assert "look" in low_nodes(autocast.convert(model, {"i": np.arange(4)}, keep_io_types=True, target="tensorrt"))


FUSED = {
    "LayerNormalization": """m = ReduceMean (h, last)  z = Sub (h, m)  p = Pow (z, two)  v = ReduceMean (p, last)
        g = Add (v, eps)  r = Sqrt (g)  n = Div (z, r)  s = Mul (n, gain)  t = Add (s, gain)""",
    "Gelu": "d = Div (h, root)  e = Erf (d)  a = Add (e, one)  m = Mul (h, a)  t = Mul (m, half)",
    "FastGelu": """k = Mul (h, half)  p = Pow (h, three)  q = Mul (p, c)  r = Add (h, q)  s = Mul (r, c2)  u = Tanh (s)
        a = Add (u, one)  t = Mul (k, a)""",
}


def optimised_nodes(model, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    session(model, options)
    return {node.name for node in onnx.load(folder / "optimised.onnx").graph.node}


def around(kind, exclude):
    scalars = {"two": 2, "three": 3, "eps": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5, "c": 0.044715, "c2": 0.7978846}
    weights = {**W, "gain": Draw().uniform(0.5, 1, 16), "last": np.array([-1])}
    text = f"""g (float[1,4,16] x) => (float[1,4,16] y) {{
        [before] h = MatMul (x, w)  {FUSED[kind]}  [after] y = MatMul (t, w) }}"""
    model = parse(text, weights | {k: np.array(v, np.float32) for k, v in scalars.items()}, opset=20, ir_version=9)
    return model, autocast.convert(model, Draw().normal(4, 4, 16), nodes_to_exclude=exclude).to_proto()


NEIGHBOURS_IN_FP32 = [[], ["before"], ["after"], ["before", "after"]]


@pytest.mark.parametrize("exclude", NEIGHBOURS_IN_FP32)
@pytest.mark.parametrize("kind", ["LayerNormalization", "Gelu"])
def test_onnx_runtime_still_fuses_what_it_fused_in_the_original(kind, exclude, tmp_path):
    for model in around(kind, exclude):
        # The CPU provider expands an FP16 Gelu again once it is fused, but not into the original's nodes.
        left = optimised_nodes(model, tmp_path)
        assert any(name.startswith(("before", "after")) for name in left)
        assert not left & {"make_p", "make_n", "make_d", "make_e"}


@pytest.mark.parametrize("kind", FUSED)
def test_the_result_loads_with_every_fusion_on_whichever_node_is_excluded(kind):
    for node in around(kind, [])[0].graph.node:
        assert session(around(kind, [f"{node.name}$"])[1]).get_outputs()
