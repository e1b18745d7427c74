"""The estimated speed-up, and the cost of each reason."""

import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import dense, parse, rows

WIDE = 2048


def wide():
    """Large enough for the weights' bytes, and not the launches, to take the time."""
    text = f"""g (float[1,{WIDE}] x) => (float[1,{WIDE}] y) {{
        [first] h = MatMul (x, w)  [second] k = MatMul (h, v)  [a] p = Relu (k)  [b] q = Neg (p)  [c] y = Abs (q) }}"""
    return parse(text, {"w": Draw(0).matrix(WIDE, WIDE), "v": Draw(1).matrix(WIDE, WIDE)})


def record(model, data, **options):
    return autocast.convert(model, data, **options).report.to_dict()


def test_a_model_that_is_bound_by_its_weights_is_estimated_nearly_twice_as_fast():
    report = autocast.convert(wide(), rows(2, WIDE), target="tensorrt").report
    (entry,) = report.to_dict()["speed"]
    # Two products, each a launch of 2 us and 16 MB or 8 MB at 1 TB/s, and one kernel for the rest.
    assert entry["estimated_seconds"]["before"] == pytest.approx(2 * 18.7e-6, rel=0.1)
    assert 1.6 < entry["estimated_speedup"] < 2 and not report.to_dict()["warnings"]
    assert "Speed-up  estimated, not measured" in str(report)


def test_reasons_are_ranked_by_their_time_and_not_by_their_number_of_nodes():
    found = record(wide(), rows(2, WIDE), nodes_to_exclude=["^[abc]$"], max_depth_of_reduction=100)
    assert [(entry["heading"], entry["nodes"]) for entry in found["reasons"]][:2] == [
        ("deep reduction", 2),
        ("excluded", 3),
    ]
    assert "'deep reduction'. A larger --max_depth_of_reduction would convert these nodes" in " ".join(
        found["warnings"]
    )


def test_next_to_no_gain_gives_a_warning_that_says_why():
    (warning,) = record(dense(), rows())["warnings"]
    assert "only 1.00" in warning and "launching the kernels" in warning


def test_a_result_that_is_slower_than_the_original_gives_a_warning():
    warnings = record(dense(), rows(), target="cuda", nodes_to_exclude="first")["warnings"]
    assert any("CUDA provider the result is slower" in text for text in warnings)


def test_the_reasons_prices_add_up_to_the_time_that_is_lost():
    data = rows(2, WIDE)
    (free,) = record(wide(), data, target="cuda")["speed"]
    held = record(wide(), data, target="cuda", nodes_to_exclude=["^[abc]$"], max_depth_of_reduction=100)
    lost = 1 / held["speed"][0]["estimated_speedup"] - 1 / free["estimated_speedup"]
    assert sum(entry["cost"] for entry in held["reasons"]) == pytest.approx(lost, rel=0.05)


def test_one_fp32_node_inside_attention_costs_the_fused_kernel():
    text = """g (float[1,256,64] q, float[1,64,256] k, float[1,256,64] v) => (float[1,256,64] y) {
        s = MatMul (q, k)  [softmax] p = Softmax (s)  y = MatMul (p, v) }"""
    d = Draw()
    data = {"q": d.normal(1, 256, 64, scale=0.3), "k": d.normal(1, 64, 256, scale=0.3), "v": d.normal(1, 256, 64)}
    fused, split = (record(parse(text), data, target="tensorrt", nodes_to_exclude=e) for e in ([], ["softmax"]))
    assert (fused["speed"][0]["kernels"]["after"], split["speed"][0]["kernels"]["after"]) == (1, 3)


@pytest.mark.parametrize(("feeds", "share"), [(8, "31%"), (64, "4.6%")])
def test_the_summary_says_what_the_sample_can_vouch_for(feeds, share):
    assert f"up to {share} of inputs like these" in str(autocast.convert(dense(), rows(feeds)).report)


def test_a_decomposed_layer_norm_is_one_kernel_with_its_casts():
    text = """g (float[1,16] x) => (float[1,16] y) <float two = {2}, float eps = {1e-5}> {
        h = MatMul (x, w)  m = ReduceMean <axes = [-1]> (h)  z = Sub (h, m)  p = Pow (z, two)  v = ReduceMean <axes = [-1]> (p)
        g = Add (v, eps)  r = Sqrt (g)  n = Div (z, r)  s = Mul (n, gain)  t = Add (s, gain)  y = MatMul (t, w) }"""
    model = parse(text, {"w": Draw().matrix(), "gain": Draw().uniform(0.5, 1, 16)}, opset=13)
    assert record(model, rows(), target="cuda")["speed"][0]["kernels"] == {"before": 3, "after": 3}


def wide_model(op="Relu"):
    text = f"g (float[batch,256] x) => (float[batch,256] y) {{ h = MatMul (x, w)  a = {op} (h)  y = MatMul (a, w) }}"
    return parse(text, {"w": Draw().matrix(256, 256, gain=0.2)})


def test_the_summary_names_the_gpu_and_the_batch_size_and_both_count():
    data = {"x": Draw().normal(40, 256)}
    usual = autocast.convert(wide_model(), data).report
    assert "GeForce RTX 4090, at batch size 1" in str(usual)
    on_t4, on_h100 = (autocast.convert(wide_model(), data, gpu=gpu, batch_size=8192).report for gpu in ("T4", "h100"))
    assert "T4, at batch size 8192" in str(on_t4)
    assert "--minShapes=x:1x256 --optShapes=x:8192x256 --maxShapes=x:8192x256" in str(on_t4)
    gains = [report.to_dict()["speed"][0]["estimated_speedup"] for report in (usual, on_h100, on_t4)]
    assert gains == sorted(gains)


@pytest.mark.parametrize(
    ("options", "message"), [({"gpu": "a10"}, "most like yours"), ({"batch_size": 0}, "1 or more")]
)
def test_a_wrong_gpu_or_batch_size_is_refused(options, message):
    with pytest.raises(autocast.UsageError, match=message):
        autocast.convert(wide_model(), **options)


def test_a_node_without_a_cuda_kernel_costs_its_trip_to_the_cpu():
    def seconds(op):
        result = autocast.convert(wide_model(op), {"x": Draw().normal(4, 256)}, target="cuda", batch_size=8192)
        return result.report.to_dict()["speed"][0]["estimated_seconds"]["after"]

    assert seconds("Atan") > 5 * seconds("Tanh")
