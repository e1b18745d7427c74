"""The scores inside a fused attention node are probed and rounded, and its fully masked rows stay as they are."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.models import halved, low_nodes, measure, parse, reasons, run

GROUPED = "com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1"
# Each form has two heads of 16 over 6 tokens, and its scores grow with the square of the weight wq.
FORMS = {
    "standard": "[attention] a = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (q, q, v)",
    "by head": """h = Reshape (q, heads)  u = Reshape (v, heads)
        [attention] o = Attention <scale = 0.25> (h, h, u, allowed)  a = Reshape (o, flat)""",
    "cached": "[attention] a, k1, v1 = Attention <q_num_heads = 2, kv_num_heads = 2> (q, q, v, , past, past)",
    "multi-head": "[attention] a = com.microsoft.MultiHeadAttention <num_heads = 2> (q, q, v, bias)",
    "multi-head, cached and padded": """[attention] a, k1, v1 = com.microsoft.MultiHeadAttention
        <num_heads = 2, unidirectional = 1> (q, q, v, bias, padding, , past, past)""",
    "multi-head, keys by head": """h = Reshape (q, heads)  u = Reshape (v, heads)
        [attention] a = com.microsoft.MultiHeadAttention <num_heads = 2> (q, h, u)""",
    "projecting, with a length": """[attention] a = com.microsoft.Attention
        <num_heads = 2, qkv_hidden_sizes = [32, 32, 32]> (x, packed, bias, last)""",
    "grouped, with a longer buffer": f"""k = MatMul (x, wk)  u = MatMul (x, wu)
        [attention] a, k1, v1 = {GROUPED}, local_window_size = 3> (q, k, u, buffer, buffer, last, total)""",
    "projecting": "[attention] a = com.microsoft.Attention <num_heads = 2> (x, packed, bias)",
    "projecting, cached": "[attention] a, both1 = com.microsoft.Attention <num_heads = 2> (x, packed, bias, , both)",
    "grouped": f"""k = MatMul (x, wk)  u = MatMul (x, wu)
        [attention] a, k1, v1 = {GROUPED}> (q, k, u, empty, empty, last, total)""",
    "grouped, packed and rotary": f"""p = MatMul (x, joined)
        [attention] a, k1, v1 = {GROUPED}, do_rotary = 1> (p, , , empty, empty, last, total, cos, sin)""",
}
FEEDS = [{"x": Draw(seed).normal(1, 6, 32)} for seed in range(1, 5)]


def model(body, size=1.0, more=""):
    d = Draw()
    wq, wv, angles = d.matrix(32, 32) * size, d.matrix(32, 32), np.outer(np.arange(8), 0.5 ** np.arange(8))
    weights = {
        "wq": wq, "wv": wv, "wk": wq[:, :16], "wu": wv[:, :16], "wo": d.matrix(32, 32), "bias": d.normal(96, scale=0.1),
        "packed": np.hstack([wq, wq, wv]), "joined": np.hstack([wq, wq[:, :16], wv[:, :16]]),
        "past": d.normal(1, 2, 3, 16), "both": d.normal(2, 1, 2, 3, 16), "allowed": np.tri(6, dtype=bool),
        "heads": np.array([1, 2, 6, 16]), "flat": np.array([1, 6, 32]), "last": np.array([5], np.int32),
        "total": np.array(6, np.int32), "cos": np.cos(angles, dtype="f"), "sin": np.sin(angles, dtype="f"),
        "empty": np.zeros((1, 1, 0, 16), "f"), "buffer": np.zeros((1, 1, 8, 16), "f"),
        "padding": np.ones((1, 9), np.int32),
        "one": np.array(1, "f"), "zero": np.array(0, "f"), "lowest": np.array(np.finfo("f").min),
    }  # fmt: skip
    projections = "" if "(x, packed" in body else "q = MatMul (x, wq)  v = MatMul (x, wv)"
    text = f"g (float[1,6,32] x {more}) => (float[1,6,32] y) {{ {projections}  {body}  [head] y = MatMul (a, wo) }}"
    words = text.replace(",", " ").replace("(", " ").replace(")", " ").split()
    used = {name: values for name, values in weights.items() if name in words}
    return parse(text, used, opset=23, ir_version=11, domain="com.microsoft")


def passes(original, converted, feeds):
    return autocast.compare(original, converted, feeds, target="cuda").passed


@pytest.mark.parametrize("form", FORMS)
def test_attention_with_small_scores_is_converted(form):
    original = model(FORMS[form])
    result = autocast.convert(original, FEEDS, target="cuda")
    assert "attention" in low_nodes(result) and measure(original, result, FEEDS).error < 0.005


@pytest.mark.parametrize("form", FORMS)
def test_attention_whose_scores_overflow_stays_fp32_and_fails_in_a_plain_conversion(form):
    original = model(FORMS[form], size=200)
    result = autocast.convert(original, FEEDS, target="cuda")
    assert "attention" not in low_nodes(result) and "its scores reach" in str(reasons(result)["attention"])
    assert not passes(original, halved(original), FEEDS)


@pytest.mark.parametrize("form", FORMS)
def test_the_emulated_model_is_valid_and_close_to_the_original(form, tmp_path):
    original = model(FORMS[form])
    converted = autocast.convert(original, FEEDS, target="cuda", keep_io_types=True)
    autocast.emulate(converted.to_proto(), tmp_path / "emulated.onnx", target="cuda")
    (emulated,) = run(str(tmp_path / "emulated.onnx"), FEEDS[0])
    assert emulated == pytest.approx(run(original, FEEDS[0])[0], abs=0.02)


def scores_range(original, feeds):
    ranges = autocast.calibrate(original, feeds).to_dict()["ranges"]
    return [ranges["scores in attention"][key] for key in ("min", "max")]


@pytest.mark.parametrize(
    ("interleaved", "pairs", "length", "positions"), [(0, 16, 150, ""), (1, 8, 150, ", places"), (0, 8, 1, "")]
)
def test_the_probe_gives_the_range_of_the_operators_own_scores(interleaved, pairs, length, positions):
    d = Draw()
    angles = np.outer(np.arange(200), 0.5 ** np.arange(pairs))
    weights = {"cos": np.cos(angles, dtype="f"), "sin": np.sin(angles, dtype="f"), "past": d.normal(1, 1, 9, 32) * 9}
    weights |= {"last": np.array([length + 8], np.int32), "total": np.array(length + 9, np.int32)}
    weights |= {"places": np.arange(length)[None] + 20}
    text = f"""g (float[1,{length},128] x) => (float[1,{length},64] y, float[1,2,{length},T] scores) {{
        [attention] y, k, v, scores = {GROUPED}, do_rotary = 1, rotary_interleaved = {interleaved}, qk_output = 1>
        (x, , , past, past, last, total, cos, sin {positions}) }}"""
    original, feed = parse(text, weights, domain="com.microsoft"), {"x": d.normal(1, length, 128)}
    scores = run(original, feed)[1]
    assert scores_range(original, [feed]) == pytest.approx([scores.min(), scores.max()], rel=1e-4)


def test_large_scores_that_fit_are_rounded():
    """The operands are exact in FP16. The scores are 4096 and 4097, which it cannot tell apart."""
    text = """g (float[1,1,1,2] q, float[1,1,2,2] k, float[1,1,2,2] v) => (float[1,1,1,2] y) {
        y = Attention <scale = 1.0> (q, k, v) }"""
    original = parse(text, opset=23, ir_version=11)
    feed = {"q": [64, 1], "k": [64, 0, 64, 1], "v": [1, 0, 0, 1]}
    feed = {name: np.array(values, "f").reshape(1, 1, -1, 2) for name, values in feed.items()}
    assert not passes(original, halved(original), [feed])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_long_sequence_is_probed_and_verified_without_holding_its_scores(tmp_path):
    """The scores would take 1 GB."""
    text = """g (float[1,8192,32] x) => (float[1,8192,32] y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 4> (x, x, x) }"""
    onnx.save(parse(text, domain="com.microsoft"), tmp_path / "m.onnx")
    script = """import autocast, numpy as np
x = np.random.default_rng(0).integers(0, 2, (1, 8192, 32)).astype("f")
autocast.convert("m.onnx", [{"x": x}], target="cuda")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert int(done.stdout.split()[-1]) < 700_000


STANDARD = "[attention] a = Attention <q_num_heads = 2, kv_num_heads = 2> (q, q, v, m)"
MASKED = {
    "an input": "m = Identity (mask)  " + STANDARD,
    "an input of grouped attention": FORMS["grouped"].replace("total)", "total, , , , mask)"),
    "a product": "hidden = Sub (one, mask)  m = Mul (hidden, lowest)  " + STANDARD,
    "a choice": "seen = Cast <to = 9> (mask)  m = Where (seen, zero, lowest)  " + STANDARD,
}


@pytest.mark.parametrize("fill", [-np.inf, np.finfo("f").min])
@pytest.mark.parametrize("seen_padding", [0, 2])
@pytest.mark.parametrize("form", MASKED)
def test_a_fully_masked_row_stays_zero(form, seen_padding, fill):
    def padded(feed, padding):
        visible = np.tri(6, dtype="f")[None, None]
        visible[..., :padding] = 0
        return feed | {"mask": np.where(visible, 0, fill).astype("f") if "input" in form else visible}

    original = model(MASKED[form], more=", float[1,1,6,6] mask")
    result = autocast.convert(original, [padded(feed, seen_padding) for feed in FEEDS], target="cuda")
    assert "attention" in low_nodes(result)
    assert measure(original, result, [padded(FEEDS[0], 3)]).error < 0.005


@pytest.mark.parametrize("options", [{"low_precision_type": "bf16"}, {"keep_io_types": True}, {"target": "any"}])
def test_attention_in_a_branch_is_probed_and_emulated(options):
    inner = FORMS["standard"].replace("] a =", "] b =")
    body = f"a = If (go) <then_branch = yes () => (float[1,6,32] b) {{ {inner} }}, "
    body += "else_branch = no () => (float[1,6,32] c) { c = Identity (v) }>"
    feeds = [feed | {"go": np.array(number > 0)} for number, feed in enumerate(FEEDS)]
    original = model(body, more=", bool go")
    assert "attention" in low_nodes(autocast.convert(original, feeds, tolerance=0.05, **options))
    assert scores_range(model(body, 200, ", bool go"), feeds)[1] > 65504


@pytest.mark.parametrize("form", ["standard", "projecting", "grouped, packed and rotary"])
def test_the_search_finds_a_plan_when_the_scores_lose_digits(form):
    original = model(FORMS[form], size=2)
    result = autocast.convert(original, FEEDS, target="cuda", tolerance=0.0005)
    assert result.report.passed and measure(original, result, FEEDS).error < 0.001


def test_a_mask_that_other_attention_reads_too_is_clamped_only_for_that():
    other = "c = com.microsoft.MultiHeadAttention <num_heads = 2> (q, q, v, , , mask)"
    body = f"{other}  m = Identity (mask)  {STANDARD.replace('] a =', '] b =')}  a = Mul (b, c)"
    original = model(body, more=", float[1,1,6,6] mask")
    mask = np.zeros((1, 1, 6, 6), "f")
    result = autocast.convert(original, [feed | {"mask": mask} for feed in FEEDS], target="cuda")
    mask[..., 0, :] = np.finfo("f").min
    assert "attention" in low_nodes(result) and measure(original, result, [FEEDS[0] | {"mask": mask}]).error < 0.005
