"""compare ORIGINAL CONVERTED -- COMMAND."""

import json
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

import autocast
from tests.cases.kit import Draw
from tests.support.commands import cli, posix_only
from tests.support.models import STORED, dense, halved, parse, rows

# Each step turns the state and stretches it, so that an error compounds.
STEP = "g (float[1,16] x) => (float[1,16] y) { h = MatMul (x, w)  y = Tanh (h) }"
SAMPLER = """
import sys, numpy as np, onnxruntime
path = sys.argv[1]
session = onnxruntime.InferenceSession(open(path, "rb").read(), providers=["CPUExecutionProvider"])
x = np.random.default_rng(0).standard_normal((1, 16)).astype(np.float32)
for step in range(30):
    (x,) = session.run(None, {"x": x})
"""


def sampler(folder, gain, ending="print(*x[0], sep='\\n')"):
    model = parse(STEP, {"w": gain * np.linalg.qr(Draw().normal(16, 16))[0]})
    onnx.save(model, folder / "step.onnx")
    assert autocast.convert(model, rows(), output_path=folder / "step.fp16.onnx", keep_io_types=True).report.passed
    (folder / "app.py").write_text(SAMPLER + ending)
    return (
        folder / "step.onnx",
        folder / "step.fp16.onnx",
        "--",
        sys.executable,
        folder / "app.py",
        folder / "step.onnx",
    )


def test_a_sampler_whose_steps_forget_their_errors_passes_and_no_file_changes(tmp_path):
    arguments = sampler(tmp_path, gain=1.05)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ended = cli("compare", *arguments)
    assert ended.code == 0 and "0 of 16 lines differ" in ended.out and "30 of step.onnx" in ended.out
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_sampler_whose_errors_compound_fails_although_each_step_passes(tmp_path):
    ended = cli("compare", "--report", tmp_path / "report.json", *sampler(tmp_path, gain=4))
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert ended.code == 3 and report["error"] > 0.1 and 0 < report["first_parting"]["call"] < 30
    assert (report["differences"][0]["original"] or report["differences"][0]["converted"]) in ended.out
    assert str(autocast.Report.load(tmp_path / "report.json")) == ended.out.strip()


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("sys.exit('no camera')", "no camera"),
        ("", "prints nothing"),
        ("import os; print(os.getpid())", "does not repeat itself"),
    ],
)
def test_an_application_that_cannot_be_judged_is_refused(tmp_path, ending, words):
    ended = cli("compare", *sampler(tmp_path, 1, ending))
    assert ended.code == 2 and words in ended.err


def test_an_application_that_opens_none_of_the_models_is_refused(tmp_path):
    ended = cli("compare", *sampler(tmp_path, 1)[:4], "-c", "print(1)")
    assert ended.code == 2 and "ran none of" in ended.err


def test_an_application_that_fails_only_on_the_result_gives_exit_3(here):
    save_pair(SQUARE)
    ended, _ = compared("""
        print("done")
        assert load("m.onnx").run(None, {"x": np.float32([1.0001])})[0] > 1, "coarse"
    """)
    assert ended.code == 3 and "coarse" in ended.out


@pytest.mark.parametrize("words", [("a.onnx", "b.onnx", "-d", "c.npz"), ("-d", "c.npz", "a.onnx", "b.onnx")])
def test_data_does_not_go_with_an_application(words):
    ended = cli("compare", *words, "--", "python", "app.py")
    assert ended.code == 2 and "--calibration_data" in ended.err


def test_the_applications_cache_of_its_optimised_model_never_holds_the_emulation(tmp_path):
    ending = """
settings = onnxruntime.SessionOptions()
settings.log_severity_level = 3  # under Wine a warning crashes it
settings.optimized_model_filepath = path + ".cache.onnx"
onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
print(settings.optimized_model_filepath)"""
    assert cli("compare", *sampler(tmp_path, 1, ending)).code == 0
    assert "Cast" not in {node.op_type for node in onnx.load(tmp_path / "step.onnx.cache.onnx").graph.node}


START = """import sys, numpy as np, onnxruntime as ort
load = lambda path: ort.InferenceSession(path, providers=["CPUExecutionProvider"])
"""


def compared(body, *arguments, models=("m.onnx", "c.onnx")):
    """Compare the models in the current folder by this application, and return how that ended and the report."""
    Path("app.py").write_text(START + textwrap.dedent(body))
    ended = cli("compare", *models, "--report", "report.json", "--", sys.executable, "app.py", *arguments)
    assert ended.code in (0, 3), ended
    return ended, json.loads(Path("report.json").read_bytes())


def save_pair(text, weights=None, changed=None, paths=("m.onnx", "c.onnx")):
    """Save a graph in which ``LOW`` is FP32, and its conversion in which it is FP16 and some weights are changed."""
    onnx.save(parse(text.replace("LOW", "1"), weights), paths[0])
    narrow = {name: value.astype(np.float16) for name, value in {**(weights or {}), **(changed or {})}.items()}
    onnx.save(parse(text.replace("LOW", "10"), narrow), paths[1])


SQUARE = "g (float[N] x) => (float[N] y) { c = Cast <to = LOW> (x)  s = Mul (c, c)  y = Cast <to = 1> (s) }"
ONE_OVERFLOW = """
    s = load("m.onnx")
    def work(number):
        x = np.random.default_rng(number).uniform(1, 2, 5000).astype("f")
        x[1234] = 100 if number == 77 else 1
        x[0] = 200 + number  # so that call 77 holds no extreme value
        {call}
    if __name__ == "__main__":
        {loop}
        print("done")"""
PLAIN_CALL, PLAIN_LOOP = "s.run(None, {'x': x})", "list(map(work, range(150)))"


@pytest.mark.parametrize(
    ("call", "loop"),
    [
        (PLAIN_CALL, PLAIN_LOOP),
        ("b = s.io_binding(); b.bind_cpu_input('x', x); b.bind_output('y'); s.run_with_iobinding(b)", PLAIN_LOOP),
        (PLAIN_CALL, "from multiprocessing.pool import ThreadPool; ThreadPool(4).map(work, range(150))"),
        pytest.param(PLAIN_CALL, "from multiprocessing import Pool; Pool(2).map(work, range(150))", marks=posix_only),
    ],
    ids=["plain", "binding", "threads", "processes"],
)
def test_one_inf_in_one_call_fails_whatever_is_printed(here, call, loop):
    text = """g (float[5000] x) => (float[5000] y) {
        c = Cast <to = LOW> (x)  p = Mul (c, w)  q = Div (p, w)  y = Cast <to = 1> (q)
    }"""
    save_pair(text, {"w": np.where(np.arange(5000) == 1234, 1000, 1).astype(np.float32)})
    ended, report = compared(ONE_OVERFLOW.format(call=call, loop=loop))
    assert ended.code == 3 and "inf or NaN" in report["failure"] and report["differing_lines"] == 0


def test_one_call_that_is_far_off_fails_although_it_holds_no_extreme_value(here):
    text = "g (float[8] x) => (float[8] y) { c = Cast <to = LOW> (x)  p = Mul (c, w)  y = Cast <to = 1> (p) }"
    save_pair(text, {"w": np.ones(8, np.float32)}, {"w": np.float32([1] * 7 + [0])})
    ended, report = compared("""
        s = load(open("m.onnx", "rb").read())
        for number, x in enumerate(np.random.default_rng(0).standard_normal((500, 8)).astype("f")):
            x[7] = 1 if number == 321 else 0
            s.run(None, {"x": x})
        print("done")""")
    assert ended.code == 3 and "call 321" in report["failure"]


def test_a_fault_in_a_folders_second_model_fails_although_rounding_changes_its_inputs(here):
    for folder in ("fp32", "fp16"):
        (here / folder).mkdir()
    save_pair(SQUARE, paths=("fp32/a.onnx", "fp16/a.onnx"))
    save_pair(SQUARE.replace("g (", "second ("), paths=("fp32/b.onnx", "fp16/b.onnx"))
    body = """
        (y,) = load("fp32/a.onnx").run(None, {"x": np.float32([1.1, 20.3])})
        load("fp32/b.onnx").run(None, {"x": y})
        print("done")"""
    ended, report = compared(body, models=("fp32", "fp16"))
    assert ended.code == 3 and report["failure"].startswith("b.onnx")


def test_models_that_differ_only_in_their_data_files_each_get_their_own_conversion(here):
    for seed in (1, 2):
        (here / f"fp32/{seed}").mkdir(parents=True)
        onnx.save(dense(32, seed=seed), f"fp32/{seed}/m.onnx", save_as_external_data=True, location="weights.bin")
    autocast.convert("fp32", rows(width=32), output_path="fp16", keep_io_types=True)
    body = """for seed in (1, 2): print(*load(f"fp32/{seed}/m.onnx").run(None, {"x": np.ones((1, 32), "f")})[0][0])"""
    ended, report = compared(body, models=("fp32", "fp16"))
    assert ended.code == 0 and report["calls"] == {"1/m.onnx": 1, "2/m.onnx": 1}


@pytest.mark.parametrize(("gain", "code"), [(1, 0), (0.5, 3)])
def test_a_shape_may_change_only_by_a_near_tie(here, gain, code):
    text = """g (float[200,1] x) => (int64[2,K] found) <float half = {0.5}> {
        c = Cast <to = LOW> (x)  p = MatMul (c, w)  score = Cast <to = 1> (p)
        above = Greater (score, half)  found = NonZero (above)
    }"""
    save_pair(text, {"w": np.float32([[1]])}, {"w": np.float32([[gain]])})
    ended, report = compared("""
        x = np.random.default_rng(0).choice(np.float32([0.1, 0.9]), (200, 1))
        x[7] = 0.50001
        load("m.onnx").run(None, {"x": x})
        print("done")""")
    assert ended.code == code, report["failure"]


@pytest.mark.parametrize("is_run", [True, False])
def test_a_conversion_that_the_runtime_cannot_load_fails(here, is_run):
    # ONNX Runtime fuses this LayerNorm across the Cast, and then has no kernel for the mix of types.
    text = """g (float[1,8] x) => (float[1,8] y) <float two = {2}, float eps = {1e-5}, int64[1] last = {-1}> {
        m = ReduceMean (x, last)  d = Sub (x, m)  p = Pow (d, two)  v = ReduceMean (p, last)  e = Add (v, eps)
        r = Sqrt (e)  n = Div (d, r)  c = Cast <to = LOW> (n)  g = Mul (c, gain)  b = Add (g, bias)  y = Cast <to = 1> (b)
    }"""
    for folder in ("fp32", "fp16"):
        (here / folder).mkdir()
    weights = {"gain": np.full(8, 2, np.float32), "bias": np.ones(8, np.float32)}
    save_pair(text, weights, paths=("fp32/norm.onnx", "fp16/norm.onnx"))
    save_pair(SQUARE, paths=("fp32/square.onnx", "fp16/square.onnx"))
    body = f"""
        load("fp32/square.onnx").run(None, dict(x=np.ones(8, "f")))
        if {is_run}:
            load("fp32/norm.onnx").run(None, dict(x=np.arange(8, dtype="f")[None]))
        print("done")"""
    ended, report = compared(body, models=("fp32", "fp16"))
    assert ended.code == 3 and "norm.onnx fails in ONNX Runtime" in report["failure"]


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("work('f')", 3),
        ("import threading; thread = threading.Thread(target=work, args='f'); thread.start(); thread.join()", 3),
        ("work('e' if 'float16' in s.get_inputs()[0].type else 'f')", 0),
    ],
    ids=["it crashes", "only a thread crashes", "it adapts"],
)
def test_the_application_gets_the_real_interface(here, call, code):
    onnx.save(dense(), "m.onnx")
    onnx.save(halved(dense()), "c.onnx")
    ended, _ = compared(f"""
        s = load("m.onnx")
        work = lambda kind: s.run(None, dict(x=np.ones((1, 16), kind)))
        {call}
        print("done")""")
    assert ended.code == code and ("--keep_io_types" in ended.out) == bool(code)


# The scores of the next token are a row of a table. The cache drifts by rounding, as a real one does.
DECODER = """g (int64[1] token, float[1,4] past) => (float[1,32] scores, float[1,4] present) {
    e = Gather (identity, token)  s = MatMul (e, table)  scores = Cast <to = 1> (s)
    p = Cast <to = LOW> (past)  q = Mul (p, decay)  present = Cast <to = 1> (q)
}"""
GENERATOR = """
    from multiprocessing.pool import ThreadPool
    s = load("m.onnx")
    def generate(token):
        text, past = [], np.float32([[0.1, 0.2, 0.3, 0.7]])
        for _ in range(8):
            scores, past = s.run(None, {"token": np.array([token]), "past": past})
            text.append(token := int(scores.argmax()))
        return text, scores.max()
    for text, score in ThreadPool(2).map(generate, [0, 10, 1]):
        print(*text, f"{score:.3f}" * ("scored" in sys.argv))"""


def save_decoder(margin, changes=()):
    """Each token is followed by the next one, but after 3 the token 20 wins by ``margin``."""
    table = Draw().normal(32, 32, scale=0.5)
    table[np.arange(32), (np.arange(32) + 1) % 32] = 4
    table[3, 20] = 4 + margin
    changed = table.copy()
    for place, score in changes:
        changed[place] = score
    weights = {"identity": np.eye(32, dtype=np.float32), "table": table, "decay": np.float32([0.9])}
    save_pair(DECODER, weights, {"table": changed})


def test_text_that_parts_at_a_near_tie_passes_and_the_margin_is_given(here):
    save_decoder(margin=0.0005)
    ended, report = compared(GENERATOR)
    assert ended.code == 0 and "near tie" in ended.out and "margin of 0.0005" in " ".join(ended.out.split())
    assert [tie["margin"] for tie in report["near_ties"]] == pytest.approx([0.0005, 0.0005], rel=0.01)


def test_text_that_parts_at_a_clear_margin_fails(here):
    save_decoder(margin=0.2, changes=[((3, 20), 3.95)])
    ended, report = compared(GENERATOR)
    assert ended.code == 3 and not report["near_ties"] and report["differing_lines"] == 2


def test_a_near_tie_excuses_no_other_difference(here):
    save_decoder(margin=0.0005, changes=[((17, 18), 4.2)])
    ended, report = compared(GENERATOR, "scored")
    assert ended.code == 3 and report["near_ties"] and [each["line"] for each in report["differences"]] == [2]


def test_a_near_tie_that_changes_no_input_counts_as_a_line_that_differs(here):
    save_decoder(margin=0.0005)
    ended, report = compared("""
        s, past = load("m.onnx"), np.float32([[0.1, 0.2, 0.3, 0.7]])
        for token in range(8):
            scores, past = s.run(None, {"token": np.array([token]), "past": past})
            print(scores.argmax())""")
    assert ended.code == 3 and not report["near_ties"] and report["differing_lines"] == 1


def test_the_report_keeps_only_the_programs_name(here):
    save_pair(SQUARE)
    body = """
        (y,) = load("m.onnx").run(None, {"x": np.float32([1.0001])})
        print(sys.executable, *sys.argv, sys.argv[1].partition("=")[2], y[0] == 1)
        if y[0] == 1:
            sys.exit(f"failed with {sys.argv}")"""
    ended, report = compared(body, "--token=hf_s3cret", "https://me:hunter2@example.invalid/")
    assert ended.code == 3 and report["command"] == [Path(sys.executable).name] and report["differences"]
    for secret in ("s3cret", "hunter2", "app.py", str(Path(sys.executable).parent)):
        assert secret not in Path("report.json").read_text()


def test_a_report_of_an_earlier_release_still_prints():
    assert "FAILED: 1 of 1 line differ" in str(autocast.Report.load(STORED / "application-report-2.json"))
