"""Any plan for any graph gives a valid model, and any rescaling gives the same outputs."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autocast
from autocast.config import Options
from autocast.graph.save import to_proto
from autocast.passes.apply import apply
from autocast.passes.normalize import load_graph
from autocast.passes.rescale import rescale
from autocast.plan import Plan, Reason
from autocast.verify.emulation import emulate
from tests.cases.kit import Draw
from tests.support.models import dense, low_nodes, parse, rows, run, types, weight

T = "float[4,4]"
FORMULAS = [
    "Relu ({a})", "Tanh ({a})", "Neg ({a})", "Identity ({a})", "Transpose ({a})", "Softmax ({a})",
    "Add ({a}, {b})", "Mul ({a}, {b})", "Max ({a}, {b})", "MatMul ({a}, {b})", "MatMul ({a}, w)", "Gemm ({a}, v, w)",
    "Mul ({a}, half)", "Div ({a}, half)", "Add (half, {a})", "Pow ({a}, two)", "Cast <to = 1> ({a})",
    "CastLike ({a}, {b})", "Where (flag, {a}, {b})", "LayerNormalization ({a}, gain)", "Clip ({a}, half)",
    "Constant <value = float[4,4] {{1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6, 7}}> ()",
]  # fmt: skip


def random_nodes(pick, visible, numbers, depth):
    """Lines of a graph, and the values that they make. The two branches of an If repeat names."""
    lines, made = [], []
    for _ in range(pick(range(1, 6 if depth == 0 else 4))):
        a, b, name = pick(visible + made), pick(visible + made), f"t{next(numbers)}"
        kind = pick(["plain"] * 4 + ["If", "Loop", "Scan"] * (depth < 2))
        if kind == "If":
            start, branches = next(numbers), []
            for side in ("then", "else"):
                body, values = random_nodes(pick, visible + made, itertools.count(start * 1000), depth + 1)
                branches.append(f"{side}_branch = b () => ({T} {pick(values)}) {{ {body} }}")
            lines.append(f"{name} = If (flag) <{', '.join(branches)}>")
        elif kind == "Loop":
            body, values = random_nodes(pick, [*visible, *made, f"{name}s"], numbers, depth + 1)
            head = f"(int64 {name}i, bool {name}c, {T} {name}s) => (bool {name}d, {T} {pick(values)})"
            lines.append(f"{name} = Loop (trips, yes, {a}) <body = b {head} {{ {name}d = Identity ({name}c) {body} }}>")
        elif kind == "Scan":
            body, values = random_nodes(pick, [*visible, *made, f"{name}s"], numbers, depth + 1)
            head = f"({T} {name}s, float[4] {name}r) => ({T} {name}n, float[4] {name}o)"
            tail = f"{name}n = Add ({pick(values)}, {name}r)  {name}o = Tanh ({name}r)"
            lines.append(
                f"{name}, {name}z = Scan ({a}, {b}) <num_scan_inputs = 1, body = b {head} {{ {body} {tail} }}>"
            )
            made.append(f"{name}z")
        else:
            lines.append(f"{name} = {pick(FORMULAS).format(a=a, b=b)}")
        made.append(name)
    return "\n".join(lines), made


@st.composite
def models(draw):
    def pick(items):
        return draw(st.sampled_from(items))

    body, values = random_nodes(pick, ["x"], itertools.count(1), 0)
    outputs = ", ".join(f"{T} {name}" for name in dict.fromkeys([values[-1], pick(values)]))
    constants = "float half = {0.5}, float two = {2}, int64 trips = {2}, bool yes = {1}"
    d = Draw()
    weights = {"w": d.matrix(4, 4), "v": d.matrix(4, 4), "gain": d.uniform(0.5, 1, 4)}
    return parse(f"g ({T} x, bool flag) => ({outputs}) <{constants}> {{ {body} }}", weights, name_nodes=False)


FEEDS = [{"x": Draw(3).normal(4, 4, scale=0.3), "flag": np.array(flag)} for flag in (True, False)]


@settings(max_examples=150)
@given(models(), st.data(), st.booleans(), st.sampled_from(["fp16", "fp16", "bf16"]))
def test_every_plan_gives_a_valid_model_that_runs(model, data, keep_io_types, low):
    graph = load_graph(model)
    fp32 = dict.fromkeys(data.draw(st.sets(st.sampled_from(list(graph.by_name)))), "")
    options = Options.of(keep_io_types=keep_io_types, low_precision_type=low)
    converted = apply(graph, Plan(graph.fingerprint, options, fp32)).converted
    proto = to_proto(converted.proto, graph.weights)
    onnx.checker.check_model(proto, full_check=True)
    assert not low_nodes(proto) & fp32.keys()
    for feed in FEEDS:
        shapes = [output.shape for output in run(model, feed)]
        for candidate in [emulate(converted).proto, *[proto] * (low == "fp16")]:
            assert [output.shape for output in run(candidate, feed)] == shapes


@settings(max_examples=150)
@given(models(), st.data())
def test_every_rescaling_gives_the_outputs_of_the_original(model, data):
    graph = load_graph(model)
    activations = st.sampled_from(graph.fp32_among(graph.producers))
    exponents = data.draw(st.dictionaries(activations, st.integers(-3, 3).filter(bool), min_size=1))
    rescaled = to_proto(rescale(graph, exponents).graph.proto, graph.weights)
    onnx.checker.check_model(rescaled, full_check=True)
    for feed in FEEDS:
        for actual, expected in zip(run(rescaled, feed), run(model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@settings(max_examples=40)
@given(models())
def test_every_graph_converts_within_the_tolerance(model):
    result = autocast.convert(model, FEEDS, tolerance=2e-3)
    assert result.report.passed
    assert autocast.compare(model, result, FEEDS, tolerance=2e-3).passed


def test_a_tied_weight_is_stored_once_even_across_precisions():
    text = "g (float[1,64] x) => (float[1,64] y) { [a] h = MatMul (x, w)  [b] y = MatMul (h, w) }"
    model = parse(text, {"w": Draw().matrix(64, 64)})
    for exclude, dtype in (([], np.float16), (["b"], np.float32)):
        converted = autocast.convert(model, rows(width=64), nodes_to_exclude=exclude).to_proto()
        assert [tensor.name for tensor in converted.graph.initializer] == ["w"]
        assert weight(converted, "w").dtype == dtype


def test_one_cast_serves_all_readers():
    text = """g (float[1,16] x) => (float[1,16] y) {
        a = MatMul (x, w)  b = MatMul (x, w)  c = MatMul (x, w)  s = Sum (a, b, c)  y = MatMul (s, w) }"""
    converted = autocast.convert(parse(text, {"w": Draw().matrix()}), rows(), keep_io_types=True).to_proto()
    assert [node.op_type for node in converted.graph.node].count("Cast") == 2


def with_plan(model, fp32):
    graph = load_graph(model)
    converted = apply(graph, Plan(graph.fingerprint, Options.of(), dict.fromkeys(fp32, Reason("any")))).converted
    return to_proto(converted.proto, graph.weights)


@pytest.mark.parametrize("step", ["[on] u = Identity (c)", "[on] u = CastLike (c, x)"])
def test_a_subgraph_can_read_a_value_that_went_through_fp32_and_back(step):
    branch = f"b () => ({T} r) {{ r = Relu (u) }}"
    text = f"""g ({T} x, bool flag) => ({T} y) {{
        [up] c = Cast <to = 1> (x)  {step}  y = If (flag) <then_branch = {branch}, else_branch = {branch}> }}"""
    (actual,) = run(with_plan(parse(text), ["up", "on"]), FEEDS[0])
    np.testing.assert_array_equal(actual, np.maximum(FEEDS[0]["x"], 0).astype(np.float16))


def test_no_cast_is_left_between_equal_types():
    converted = with_plan(parse(f"g ({T} x, bool flag) => ({T} y) {{ h = Tanh (x)  y = CastLike (h, x) }}"), [])
    assert [node.op_type for node in converted.graph.node] == ["Tanh", "Identity"]
    np.testing.assert_allclose(run(converted, FEEDS[0])[0], np.tanh(FEEDS[0]["x"]), atol=1e-3)


def test_metadata_names_and_versions_are_the_originals():
    model = dense()
    model.producer_name, model.doc_string, model.graph.node[0].doc_string = "trainer", "notes", "a layer"
    model.metadata_props.add(key="labels", value="cat,dog")
    converted = autocast.convert(model, rows()).to_proto()
    for field in ("producer_name", "doc_string", "metadata_props", "ir_version", "opset_import"):
        assert getattr(converted, field) == getattr(model, field)
    assert converted.graph.node == model.graph.node


def test_large_weights_are_cast_at_run_time_when_asked():
    converted = autocast.convert(dense(), rows(), init_conversion_max_bytes=1000).to_proto()
    assert weight(converted, "w").dtype == np.float32
    assert {"first", "second"} <= low_nodes(converted)


def test_a_plan_that_lists_everything_changes_nothing():
    graph = load_graph(dense())
    plan = autocast.convert(dense(), rows()).plan
    converted = apply(graph, replace(plan, fp32=dict.fromkeys(graph.by_name, Reason("any")))).converted
    assert set(types(converted.proto).values()) == {onnx.TensorProto.FLOAT}
