"""Child processes work wherever the caller runs, and neither side disturbs the other."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import psutil
import pytest

import autocast
from autocast.runtime.child import Child, ChildCrashError
from tests.support.blocks import BLOCK_TOKENS, encoder
from tests.support.commands import command, posix_only, process, wait_for
from tests.support.models import write_dense


def plant(folder, *modules):
    """Write files of the user's that leave a mark if they are imported."""
    for module in modules:
        (folder / f"{module}.py").write_text("open(__file__ + '.ran', 'w').close()")


def has_ended(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_threads_share_a_child_and_each_gets_its_own_answer():
    with Child() as child, ThreadPoolExecutor(4) as pool:
        squares = list(pool.map(lambda number: child.call(pow, number, 2), range(40)))
    assert squares == [number**2 for number in range(40)]


def test_what_a_child_prints_is_kept_apart_from_the_callers_output(capfd):
    with Child() as child:
        child.call(print, "from Python")
        child.call(os.write, 1, b"from C")
    assert child.output.splitlines() == ["from Python", "from C"]
    assert capfd.readouterr() == ("", "")


@posix_only
def test_a_segfault_is_an_error_and_the_next_call_gets_a_new_process():
    with Child() as child:
        with pytest.raises(ChildCrashError) as crash:
            child.call(signal.raise_signal, signal.SIGSEGV)
        assert crash.value.exit_code == -signal.SIGSEGV
        assert child.call(abs, -1) == 1


@posix_only
def test_an_interrupted_call_does_not_answer_the_next_one():
    interrupt_the_caller = f"import os, time; os.kill({os.getpid()}, {signal.SIGINT:d}); time.sleep(600)"
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with Child() as child:
        with pytest.raises(KeyboardInterrupt):
            child.call(exec, interrupt_the_caller)
        assert child.call(abs, -1) == 1
    signal.signal(signal.SIGINT, handler)


@posix_only
def test_a_script_without_a_main_guard_converts_in_forked_pool_workers(here):
    write_dense(here)
    (here / "script.py").write_text(
        """import multiprocessing, autocast
def passes(_):
    return autocast.convert("m.onnx", "c.npz").report.passed
print(passes(0), flush=True)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(passes, range(2)))
print(passes(0))"""
    )
    ended = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=240)
    assert ended.stdout.split() == ["True"] * 4, ended.stderr


def test_no_child_imports_from_the_current_folder_or_the_scripts(here, monkeypatch):
    (here / "scripts").mkdir()
    for folder in (here, here / "scripts"):
        plant(folder, "onnx_model", "fusion_options", "random", "torch")
        monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.curdir)
    monkeypatch.setattr("autocast.runtime.fusers._child", Child(here))
    assert autocast.convert(encoder(), BLOCK_TOKENS, target="cuda", fuse=True).plan.fuser
    assert not list(here.rglob("*.ran"))


def test_a_child_imports_from_pythonpath(here, monkeypatch):
    (here / "libraries").mkdir()
    plant(here / "libraries", "in_house")
    monkeypatch.setenv("PYTHONPATH", "libraries")
    monkeypatch.syspath_prepend(here / "libraries")
    with Child() as child:
        child.call(exec, "import in_house")
    assert (here / "libraries/in_house.py.ran").exists()


def test_the_command_and_its_workers_prefer_the_standard_library_to_the_current_folder(here):
    write_dense(here)
    plant(here, "statistics", "secrets", "socket")
    assert process("calibrate", "--onnx_path", "m.onnx", "-d", "c.npz", "--workers", 1).code == 0
    assert not list(here.glob("*.ran"))


def test_fusing_leaves_the_callers_process_as_it_was(here):
    onnx.save(encoder(), "m.onnx")
    script = """import logging, os, sys, autocast
def state():
    return sys.stdout, list(sys.path), dict(os.environ), logging.root.manager.disable, list(logging.root.handlers)
before = state()
assert autocast.convert("m.onnx", target="cuda", fuse=True).plan.fuser
assert state() == before and not {"onnx_model", "onnxscript"} & sys.modules.keys()"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=240)
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr


@posix_only
@pytest.mark.parametrize(
    ("name", "to_group"), [("SIGINT", True), ("SIGTERM", True), ("SIGTERM", False), ("SIGKILL", False)]
)
def test_a_job_cleans_up_and_ends_when_its_batch_is_stopped(here, name, to_group):
    write_dense(here)
    (here / "scratch").mkdir()
    (here / "slow.py").write_text(
        "import tempfile, time\ndef load_data():\n    with tempfile.TemporaryDirectory():\n        open('started', 'w').close()\n        time.sleep(600)"
    )
    (here / "jobs.toml").write_text('[[job]]\nonnx_path = "m.onnx"\ncalibration_data = "slow.py"')
    batch = subprocess.Popen(
        command("batch", "jobs.toml"),
        env=os.environ | {"TMPDIR": "scratch"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for((here / "started").exists)
    children = psutil.Process(batch.pid).children(recursive=True)
    number = getattr(signal, name)
    (os.killpg if to_group else os.kill)(batch.pid, number)
    assert batch.wait() == (-number if name == "SIGKILL" else 128 + number)
    wait_for(lambda: all(map(has_ended, children)))
    assert not os.listdir("scratch")
