"""The real converted model loads and runs, and the report says how far it was tested."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autocast
from autocast.plan import Reason
from autocast.runtime.session import run_isolated
from autocast.verify.verifier import Verifier
from tests.cases import field
from tests.cases.kit import Draw
from tests.support import judge
from tests.support.graphs import chain, inputs
from tests.support.models import dense, halved, low_nodes, parse, reasons, rows, run, session, split

NORM = """g (float[1,4,16] x) => (float[1,4,16] y) <float two = {2}, float epsilon = {1e-5}> {
    [dense] h = MatMul (x, v)  [mean] m = ReduceMean <axes = [-1]> (h)  [centre] c = Sub (h, m)  p = Pow (c, two)
    variance = ReduceMean <axes = [-1]> (p)  e = Add (variance, epsilon)  s = Sqrt (e)  [divide] n = Div (c, s)
    [gain] scaled = Mul (n, g)  [bias] shifted = Add (scaled, b)  y = MatMul (shifted, w) }"""
WEIGHTS = {"g": Draw().uniform(0.5, 1.5, 16), "b": Draw().normal(16), "w": Draw(1).matrix(), "v": Draw(2).matrix()}
SPLIT = {"nodes_to_exclude": ["dense", "make_p"], "nodes_to_include": ["gain", "bias"]}
TOKENS = {"x": Draw(3).normal(1, 4, 16)}


def test_flags_that_split_a_norm_give_a_model_that_loads():
    model = parse(NORM, WEIGHTS, opset=17)
    result = autocast.convert(model, TOKENS, op_types_to_exclude=["Mul"], op_types_to_include=["MatMul"])
    assert result.report.passed and "dense" in low_nodes(result)
    np.testing.assert_allclose(run(result.to_proto(), TOKENS)[0], run(model, TOKENS)[0], atol=0.02)


def test_every_plan_that_splits_a_norm_gives_a_model_that_loads():
    model = parse(NORM, WEIGHTS, opset=17)
    plan = autocast.convert(model, TOKENS).plan
    variance = {name: reason for name, reason in plan.fp32.items() if name != "divide"}
    names = ["dense", "mean", "centre", "divide", "gain", "bias"]
    for inner, *chosen in itertools.product([variance, {}], *[[False, True]] * len(names)):
        fp32 = inner | {name: Reason("mine") for name, is_chosen in zip(names, chosen, strict=True) if is_chosen}
        assert np.isfinite(run(autocast.convert(model, plan=replace(plan, fp32=fp32)).to_proto(), TOKENS)[0]).all()


def name_alike(model):
    for node in model.graph.node:
        node.name = "node"


def declare_stale_type(model):
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT, None))


@pytest.mark.parametrize("from_a_file", [False, True])
@pytest.mark.parametrize(("damage", "words"), [(name_alike, "same node name"), (declare_stale_type, "Type Error")])
def test_compare_loads_the_model_as_it_is_written(damage, words, from_a_file, tmp_path):
    converted = halved(dense(64))
    damage(converted)
    onnx.save(converted, tmp_path / "m.onnx")
    report = autocast.compare(dense(64), tmp_path / "m.onnx" if from_a_file else converted, rows(width=64))
    assert report.passed is False and words in str(report)


def test_compare_loads_large_weights_that_are_sparse_or_inside_a_function(tmp_path):
    values = Draw().matrix(64, 64)
    model = parse("g (float[1,64] x) => (float[1,64] y) { h = MatMul (x, w)  y = own.Dense (h) }", opset=17)
    tensors = [onnx.numpy_helper.from_array(array, "w") for array in (values.ravel(), np.arange(values.size))]
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*tensors, values.shape))
    body = [
        onnx.helper.make_node("Constant", [], ["v"], value=onnx.numpy_helper.from_array(values)),
        onnx.helper.make_node("MatMul", ["a", "v"], ["b"]),
    ]
    model.functions.append(onnx.helper.make_function("own", "Dense", ["a"], ["b"], body, model.opset_import[:1]))
    model.opset_import.add(domain="own", version=1)
    onnx.save(model, tmp_path / "m.onnx")
    report = autocast.compare(model, tmp_path / "m.onnx", rows(width=64))
    assert report.passed and report.to_dict()["verification"]["not_loaded"] is None


def test_compare_replays_a_choice_that_another_converter_gives_another_type():
    text = "g (float[1,16] x) => (int64[1,16] y) {{ h = MatMul (x, w)  whole = Cast <to = {}> (h)  y = Cast <to = 7> (whole) }}"
    original, other = (parse(text.format(to), {"w": Draw().matrix()}) for to in (6, 7))
    assert autocast.compare(original, halved(other), rows()).passed


def test_compare_fails_a_model_that_onnx_runtime_cannot_load(monkeypatch):
    model = parse(NORM, WEIGHTS, opset=17)
    monkeypatch.setattr("autocast.passes.apply.block_broken_fusions", lambda graph: graph)
    split_norm = autocast.convert(model, TOKENS, verify_samples=0, **SPLIT).to_proto()
    report = autocast.compare(model, split_norm, TOKENS)
    assert report.passed is False and "LayerNormalization" in str(report) and "--tolerance" not in str(report)


def test_a_node_that_the_runtime_refuses_stays_fp32_and_no_tolerance_is_blamed(monkeypatch, caplog):
    monkeypatch.setattr("autocast.passes.apply.block_broken_fusions", lambda graph: graph)
    result = autocast.convert(parse(NORM, WEIGHTS, opset=17), TOKENS, **SPLIT)
    assert result.report.passed and session(result.to_proto()) and "make_y" in low_nodes(result)
    assert "LayerNormalization" in caplog.text and not any(
        why.startswith("tolerance") for why in reasons(result).values()
    )


def test_a_bf16_result_says_that_it_was_not_loaded():
    assert "Loading   not checked" in str(autocast.convert(dense(), rows(), low_precision_type="bf16").report)
    assert "Loading" not in str(autocast.convert(dense(), rows()).report)


UPSCALER = """g (float[1,2,H,W] x) => (float[1,2,H,W] y) <float[4] twice = {1, 1, 2, 2}> {
    [dense] a = Conv (x, k)  b = Exp (a)  c = Tanh (b)  big = Resize (c, , twice)  [head] d = Conv (big, k)  y = Exp (d) }"""


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize("name", ["heads", "upscaler"])
def test_dimension_names_that_are_shared_wrongly_do_no_harm(name, keep_io_types):
    if name == "heads":
        case = field.heads_share_a_dimension_name()
        model, data = case.model, case.calibration
    else:
        model, data = parse(UPSCALER, {"k": Draw().kernel(2, 2, 1, 1) / 4}), {"x": Draw().normal(2, 2, 4, 4)}
    for _ in range(10):  # ONNX Runtime's choice of buffers varies from load to load
        result = autocast.convert(model, data, keep_io_types=keep_io_types)
        assert result.report.to_dict()["totals"]["low_share"] == 1
        run(result.to_proto(), split(data)[0])


def test_a_state_that_accumulates_does_not_drift():
    d = Draw()
    text = """g (float[1,16] x, float[1,16] state) => (float[1,8] y, float[1,16] state_out) <float keep = {0.999}, float take = {0.001}> {
        [dense] h = MatMul (x, w)  size = Abs (h)  old = Mul (state, keep)  new = Mul (size, take)
        state_out = Add (old, new)  y = MatMul (state_out, v) }"""
    model, stream = parse(text, {"w": d.matrix(), "v": d.matrix(16, 8)}), d.normal(3000, 1, 16)

    def states(model):
        model = onnx.shape_inference.infer_shapes(model)
        judge.emulate(model)
        runner, seen = session(model), [np.zeros((1, 16), np.float32)]
        for x in stream:
            seen.append(runner.run(None, {"x": x, "state": seen[-1]})[1])
        return np.concatenate(seen)

    want = states(model)
    result = autocast.convert(model, {"x": stream[100::50, 0], "state": want[100:3000:50]})
    assert "dense" in low_nodes(result) and judge.relative_error(want[-1], states(result.to_proto())[-1]) <= 0.01
    assert "only single steps were verified" in str(result.report)


def test_three_odd_samples_in_a_thousand_are_verified():
    d = Draw()
    text = "g (float[1,32] x) => (float[1,8] y) { n = LayerNormalization (x, gain)  [dense] h = MatMul (n, w)  a = Relu (h)  y = MatMul (a, v) }"
    x = d.normal(1000, 32) * d.uniform(0.5, 300, 1000, 1)
    x[[123, 457, 801]] = 100 + d.normal(3, 32, scale=0.01)
    result = autocast.convert(
        parse(text, {"gain": np.ones(32, np.float32), "w": d.matrix(32, 64), "v": d.matrix(64, 8)}), {"x": x}
    )
    assert (
        "on 1,000 of 1,000 feeds" in str(result.report)
        and "input x" in reasons(result)
        and "dense" in low_nodes(result)
    )


def test_the_budget_of_work_allows_at_least_64_feeds(monkeypatch):
    monkeypatch.setattr("autocast.verify.reference.BUDGET", 1)
    assert "on 64 of 100 feeds" in str(autocast.convert(dense(), rows(100)).report)


def test_a_branch_that_the_data_never_took_is_named(caplog):
    text = """g (float[1,16] x, bool[1] use_cache_branch) => (float[1,16] y) { y = If (use_cache_branch) <
        then_branch = a () => (float[1,16] later) { later = MatMul (x, w) }, else_branch = b () => (float[1,16] first) { first = Tanh (x) }> }"""
    model = parse(text, {"w": Draw().matrix()})
    summary = str(autocast.convert(model, {**rows(), "use_cache_branch": np.zeros(8, bool)}).report)
    assert (
        "'use_cache_branch' was never true" in caplog.text
        and "warning" in summary
        and "never took its then branch" in caplog.text
    )
    assert "exercise" not in str(
        autocast.convert(model, {**rows(), "use_cache_branch": np.arange(8) > 3}).report.to_dict()["warnings"]
    )


def test_statistics_know_their_data(caplog):
    shards = [autocast.calibrate(dense(), rows(), shard=f"{i}/2") for i in range(2)]
    assert "statistics" not in str(autocast.convert(dense(), rows(), statistics=shards).report.to_dict()["warnings"])
    autocast.convert(dense(), rows(seed=2), statistics=shards)
    assert "measured on other data" in caplog.text


def test_statistics_know_the_models_attributes():
    text = "g (float[1,16] x) => (float[1,16] y) {{ y = Gemm <alpha = {}> (x, w) }}"
    small, large = (parse(text.format(alpha), {"w": Draw().matrix()}) for alpha in (1.0, 1e5))
    with pytest.raises(autocast.UsageError, match="another model"):
        autocast.convert(large, statistics=autocast.calibrate(small, rows()))


def test_the_error_is_never_above_that_of_the_worst_feed():
    text = "g (float[1,16] x) => (int64[1,1] y) { h = MatMul (x, w)  y = ArgMax <axis = 1> (h) }"
    record = autocast.convert(parse(text, {"w": Draw().matrix()}), rows()).report.to_dict()
    assert 0 < record["error"] <= max(feed["error"] for feed in record["verification"]["feeds"])


def test_an_fp16_model_is_not_called_bf16():
    text = "g (float[1,16] x) => (float[1,16] y) { h = MatMul (x, w)  y = Identity (h) }"
    mixed = halved(
        parse(
            text.replace("y = Identity (h)", "b = Cast <to = 16> (h)  y = Cast <to = 10> (b)"), {"w": Draw().matrix()}
        )
    )
    record = autocast.compare(parse(text, {"w": Draw().matrix()}), mixed, rows()).to_dict()
    assert (record["format_limits"]["name"], record["tolerance"]) == ("fp16", 0.01)


def test_top_1_agreement_is_given_for_classes_and_not_for_a_waveform():
    text = """g (float[1,4,64] x) => (float[1,1,64] waveform, float[1,4,10] scores) { waveform = Conv (x, k)  scores = MatMul (x, w) }"""
    model = parse(text, {"k": Draw().kernel(1, 4, 1), "w": Draw().matrix(64, 10)})
    found = autocast.convert(model, {"x": Draw().normal(4, 4, 64)}).report.to_dict()["verification"]["outputs"]
    assert [output["top1_agreement"] for output in found] == [None, 1]


def test_the_tolerance_that_is_suggested_is_that_of_the_best_plan():
    model, options = chain(culprit=3), {"nodes_to_include": "layer0$"}
    with pytest.raises(autocast.ToleranceError, match=r"--tolerance \S+ would pass") as refusal:
        autocast.convert(model, inputs(8, 1), tolerance=1e-5, **options)
    suggested = float(str(refusal.value).split("--tolerance ")[1].split()[0])
    assert suggested < 1e-3 and autocast.convert(model, inputs(8, 1), tolerance=suggested, **options).report.passed


def loads_with_the_defaults(result, path):
    """In a process of its own, which a crash may end."""
    result.save(path)
    load = """import onnxruntime, sys
onnxruntime.set_default_logger_severity(3)  # under Wine a warning crashes it
onnxruntime.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"""
    return subprocess.run([sys.executable, "-c", load, path]).returncode == 0


def batch_first_lstm(width=8):
    d = Draw()
    text = f"""g (float[N,4,8] x) => (float[N,4,{width}] y) <int64[1] direction = {{1}}> {{
        [dense] h = MatMul (x, w)  a = Add (h, b)  steps = Transpose <perm = [1,0,2]> (a)
        memory = LSTM <hidden_size = 8> (steps, wi, wh)  flat = Squeeze (memory, direction)
        rows = Transpose <perm = [1,0,2]> (flat)  z = MatMul (rows, v)  y = Add (z, c) }}"""
    weights = {"w": d.matrix(8, 8), "v": d.matrix(8, width), "wi": d.matrix(32, 8)[None], "wh": d.matrix(32, 8)[None]}
    return parse(text, {**weights, "b": d.normal(8), "c": d.normal(width)}, opset=17), {"x": d.normal(40, 4, 8)}


@pytest.mark.parametrize("has_unread_weights", [False, True])
def test_a_result_does_not_crash_the_runtime(has_unread_weights, tmp_path, monkeypatch):
    if has_unread_weights:
        monkeypatch.setattr("autocast.verify.checks._MOST_BYTES_TO_READ", 1000)
    result = autocast.convert(*batch_first_lstm(width=600))
    assert result.report.passed and "dense" in low_nodes(result)
    assert loads_with_the_defaults(result, tmp_path / "m.onnx")


def test_finding_the_node_that_fails_to_load_runs_no_more_than_one_feed_at_each_step(monkeypatch):
    model, data = parse(NORM, WEIGHTS, opset=17), {"x": Draw().normal(40, 4, 16)}
    monkeypatch.setattr("autocast.passes.apply.block_broken_fusions", lambda graph: graph)
    lengths, measure = [], Verifier.measure
    monkeypatch.setattr(
        Verifier, "measure", lambda *given, **more: lengths.append(len(given[3])) or measure(*given, **more)
    )
    assert autocast.convert(model, data, **SPLIT).report.passed
    assert lengths.count(40) == 2  # before the repair, and after it


def test_a_child_that_dies_is_a_model_error_and_the_next_load_gets_a_new_one():
    model, feed = dense().SerializeToString(), rows(1)

    class Fatal:
        def __reduce__(self):
            return os._exit, (7,)

    with pytest.raises(autocast.ModelError, match="crashes on the model, with exit code 7"):
        run_isolated(model, None, {"x": Fatal()}, optimise=True)
    np.testing.assert_array_equal(run_isolated(model, None, feed, optimise=True)["y"], run(dense(), feed)[0])


LAYERS = [
    "{b} = Tanh ({a})",
    "{b}p = MatMul ({a}, w)  {b} = Add ({b}p, bias)",
    "{b} = LayerNormalization ({a}, bias)",
    "{b} = Add ({a}, x)",
    *(
        f"""{{b}}t = Transpose <perm = [1,0,2]> ({{a}})  {{b}}m = {op} <hidden_size = 8> ({{b}}t, w{op}, w{op})
        {{b}}s = Squeeze ({{b}}m, direction)  {{b}} = Transpose <perm = [1,0,2]> ({{b}}s)"""
        for op in ("LSTM", "GRU", "RNN")
    ),
]


@settings(max_examples=20)
@given(st.lists(st.sampled_from(LAYERS), min_size=2, max_size=5), st.sampled_from(["N,4", "N,T", "1,4"]), st.booleans())
def test_every_recurrent_graph_gives_a_result_that_loads_with_the_defaults(
    tmp_path_factory, layers, sizes, keep_io_types
):
    d = Draw()
    lines = [layer.format(a=f"t{n}" if n else "x", b=f"t{n + 1}") for n, layer in enumerate(layers)]
    text = f"g (float[{sizes},8] x) => (float[{sizes},8] t{len(layers)}) {{ {' '.join(lines)} }}"
    weights = {f"w{op}": d.matrix(8, 8 * gates).T[None] for op, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1))}
    weights |= {"w": d.matrix(8, 8), "bias": d.normal(8), "direction": np.int64([1])}
    result = autocast.convert(parse(text, weights, opset=17), {"x": d.normal(4, 4, 8)}, keep_io_types=keep_io_types)
    assert result.report.passed and loads_with_the_defaults(result, tmp_path_factory.mktemp("result") / "m.onnx")
