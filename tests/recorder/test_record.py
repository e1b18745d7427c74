"""Recording real applications, in real child processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import autocast
from autocast.passes.normalize import load_graph
from tests.support.commands import command, posix_only, process, refusal, wait_for
from tests.support.models import dense, parse, read_feeds, rows, session

START = """import numpy as np, onnxruntime as ort
s = ort.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
x = lambda value: np.full((1, 16), value, np.float32)
"""
FLAGGED = """g (float[1,T] x, bool[1] flag) => (float[1,T] y) { f = Cast <to = 1> (flag)  y = Mul (x, f) }"""


@pytest.fixture(autouse=True)
def _model(here):
    onnx.save(dense(), "m.onnx")


def script(body, name="app.py"):
    with open(name, "w") as file:
        file.write(START + textwrap.dedent(body))
    return [sys.executable, name]


def record(body, folder="feeds", **options):
    return process("record", "--output_path", folder, "--", *script(body), **options)


def recorded(model="m.onnx", folder="feeds"):
    feeds = read_feeds(load_graph(model), folder)
    return [feeds[index] for index in range(len(feeds))]


def values(**where):
    return [float(feed["x"][0, 0]) for feed in recorded(**where)]


def test_every_way_to_run_a_session_is_recorded():
    ended = record("""
        s.run(None, {"x": x(1)})
        s.run(output_names=["y"], input_feed={"x": x(2).tolist()})
        s.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(x(3))})
        s.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x(4))})
        b = s.io_binding()
        b.bind_output("y")
        b.bind_cpu_input("x", x(5)); s.run_with_iobinding(b)
        b.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x(6))); s.run_with_iobinding(b)
        buffer = x(7)
        b.bind_input("x", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data); s.run_with_iobinding(b)
        buffer[:] = 8  # bound once, and changed in place
        b.bind_output("y", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data); s.run_with_iobinding(b)
        try:
            s.run(None, {"x": x(9)[:, :3]})
        except Exception:
            print("refused")""")
    assert (ended.code, ended.out) == (0, "refused\n") and "warning" not in ended.err
    assert values() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_children_are_recorded_whether_started_forked_or_in_a_pool():
    script("s.run(None, {'x': x(1)})", "child.py")
    record("""
        import multiprocessing, subprocess, sys
        def work(value):
            s.run(None, {"x": x(value)})
        if __name__ == "__main__":
            work(0)
            subprocess.run([sys.executable, "child.py"], check=True)
            with multiprocessing.Pool(2) as pool:
                pool.map(work, [2, 3])""")
    assert sorted(values()) == [0, 1, 2, 3]
    assert sorted(os.listdir("feeds")) == ["arrays", "recording.json"]


def test_the_application_keeps_its_results_its_exit_code_its_arguments_and_its_sitecustomize(here):
    (here / "own").mkdir()
    (here / "own" / "sitecustomize.py").write_text("MARK = 'own'")
    body = """
        import sitecustomize, sys
        print(s.run(None, {"x": x(1)})[0].sum(), sitecustomize.MARK, sys.argv[1:], "autocast" in sys.modules)
        sys.exit(7)"""
    application, environment = [*script(body), "--some-flag", "--"], os.environ | {"PYTHONPATH": str(here / "own")}
    plain = subprocess.run(application, capture_output=True, text=True, env=environment)
    ended = process("record", "--output-path", "feeds", "--", *application, env=environment)
    assert (ended.code, ended.out) == (7, plain.stdout) and plain.stdout.endswith("own ['--some-flag', '--'] False\n")


def test_a_recording_is_bounded_and_repeatable_and_keeps_the_calls_that_matter():
    onnx.save(parse(FLAGGED), "m.onnx")
    body = """
        for n in range(1000):
            x = np.full((1, 40 if n == 333 else 4), 1e4 if n == 444 else n, np.float32)
            s.run(None, {"x": x, "flag": np.array([n == 555])})"""
    record(body), record(body, "again")
    kept = values()
    assert {0, 333, 1e4, 555, 999} <= set(kept) and len(kept) <= 48
    assert np.diff(sorted(set(kept) - {1e4})).max() < 60
    assert open("feeds/recording.json").read() == open("again/recording.json").read()  # noqa: SIM115
    assert len(os.listdir("feeds/arrays")) == len(kept) + 2  # each value of the flag is stored once


@pytest.mark.parametrize("kill", ["SIGKILL", "SIGTERM"])
@posix_only
def test_a_kill_keeps_what_was_recorded(kill):
    body = "import time\nfor n in range(3): s.run(None, {'x': x(n)})\nopen('ran', 'w')\ntime.sleep(60)"
    with subprocess.Popen(
        command("record", "--output_path", "feeds", "--", *script(body)), start_new_session=True
    ) as child:
        wait_for(lambda: os.path.exists("ran"))
        os.killpg(child.pid, signal.Signals[kill])
    assert values() == [0, 1, 2]


def test_it_says_when_no_session_ran():
    ended = record("pass")
    assert ended.code == 0 and "No ONNX Runtime session ran" in ended.err and not os.path.exists("feeds")


def test_a_block_records_only_itself_and_adds_to_an_earlier_recording():
    running, run, environment = session("m.onnx"), ort.InferenceSession.run, dict(os.environ)
    for value in (1, 2):
        with autocast.record("feeds"):
            running.run(None, {"x": np.full((1, 16), value, np.float32)})
        running.run(None, {"x": np.zeros((1, 16), np.float32)})
    assert values() == [1, 2] and ort.InferenceSession.run is run and os.environ == environment


def test_each_model_finds_its_own_feeds_after_both_have_moved():
    onnx.save(dense(seed=1), "other.onnx")
    with autocast.record("feeds"):
        session("m.onnx").run(None, rows(1, scale=0))
        session(dense(seed=1)).run(None, {"x": np.ones((1, 16), np.float32)})
    shutil.move("feeds", "moved"), shutil.move("m.onnx", "renamed.onnx")
    assert values(model="renamed.onnx", folder="moved") == [0] and values(model="other.onnx", folder="moved") == [1]
    assert autocast.convert(dense(seed=1), "moved").report.passed
    assert autocast.calibrate("other.onnx", "moved").to_dict()["feeds"] == 1


def test_a_batch_stays_as_the_application_ran_it():
    onnx.save(dense(batch="N"), "m.onnx")
    with autocast.record("feeds"):
        session("m.onnx").run(None, rows(4))
    assert [feed["x"].shape for feed in recorded()] == [(4, 16)]


def test_what_is_wrong_gets_one_message(here):
    with autocast.record("feeds"):
        session("m.onnx").run(None, rows(1))
    onnx.save(dense(seed=1), "other.onnx")
    assert "did not run" in refusal("--onnx_path", "other.onnx", "-d", "feeds")
    assert "after --" in refusal("record", "--output_path", "f", "python")
    assert "Cannot run 'no-such-program'" in refusal("record", "--output_path", "f", "--", "no-such-program")
    assert "no recording" in refusal("record", "--output_path", ".", "--", sys.executable)

    index = json.loads((here / "feeds/recording.json").read_text())
    (here / "feeds/recording.json").write_text(json.dumps(index | {"version": 99}))
    assert "Upgrade" in refusal("--onnx_path", "m.onnx", "-d", "feeds")
    (here / "feeds/recording.json").write_text(json.dumps(index))
    shutil.rmtree("feeds/arrays")
    assert "Copy the whole recording" in refusal("--onnx_path", "m.onnx", "-d", "feeds")


@posix_only
def test_the_workers_of_a_pool_lose_no_call():
    record("""
        import multiprocessing
        def work(value):
            s.run(None, {"x": x(value)})
        with multiprocessing.Pool(1) as pool:
            pool.map(work, range(100))""")
    assert 99 in values()


def test_two_runs_may_record_into_one_folder_and_the_applications_files_stay(here):
    running = session("m.onnx")
    with autocast.record("feeds"):
        running.run(None, {"x": np.full((1, 16), 1, np.float32)})
        record("s.run(None, {'x': x(2)})")
        running.run(None, {"x": np.full((1, 16), 3, np.float32)})
    assert sorted(values()) == [1, 2, 3]
    with autocast.record("out"):
        (here / "out/results.csv").write_text("mine")
    assert os.listdir("out") == ["results.csv"]


def test_rare_outputs_are_kept_although_their_inputs_are_no_larger():
    word = np.tile(np.float32([1, -1]), 8)
    onnx.save(parse("g (float[1,16] x) => (float[1,1] y) { y = MatMul (x, w) }", {"w": word[:, None]}), "m.onnx")
    frames = np.random.default_rng(0).uniform(-1, 1, (1000, 1, 16)).astype(np.float32)
    frames[[123, 456, 789], 0] = np.float32([[0.9], [0.91], [0.92]]) * word
    detector = session("m.onnx")
    with autocast.record("feeds"):
        for frame in frames:
            detector.run(None, {"x": frame})
    assert sum((feed["x"] @ word).item() > 14 for feed in recorded()) == 3


def test_a_score_that_never_fired_is_named():
    model = parse("g (float[1,16] x) => (float[1,16] y) <float c = {9}> { h = Sub (x, c)  y = Sigmoid (h) }")
    assert "the score 'y' never rose above" in str(autocast.convert(model, rows()).report.to_dict()["warnings"][0])


def test_a_session_that_is_not_hashable_is_recorded():
    class Comparable(ort.InferenceSession):
        __hash__ = None

    with autocast.record("feeds"):
        Comparable("m.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": np.full((1, 16), 7, np.float32)})
    assert values() == [7]


@pytest.mark.parametrize(("provider", "seen"), [("CPUExecutionProvider", 2), ("CUDAExecutionProvider", 1)])
def test_an_array_that_changes_after_it_is_bound_is_recorded_as_the_provider_reads_it(provider, seen):
    class Claiming(ort.InferenceSession):
        def get_providers(self):
            return [provider]

    with autocast.record("feeds"):
        loaded, x = Claiming("m.onnx", providers=["CPUExecutionProvider"]), np.ones((1, 16), np.float32)
        binding = loaded.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        x += 1
        loaded.run_with_iobinding(binding)
    assert values() == [seen]
