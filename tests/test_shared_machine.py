"""Other runs, other processes and other programs do not cost the user a result."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import autocast
from tests.support.commands import command, process
from tests.support.models import dense, rows, run, weight, write_dense

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals, devices and file names")


def converted(seed):
    return autocast.convert(dense(64, seed=seed), rows(width=64))


def values(model):
    return weight(model if isinstance(model, onnx.ModelProto) else onnx.load(model), "w").tobytes()


@pytest.mark.parametrize("external_data", [False, True])
def test_one_whole_result_survives_a_race(here, external_data):
    results = [converted(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda result: result.save("o.onnx", external_data=external_data), results * 5))
    assert values("o.onnx") in [values(result.to_proto()) for result in results]
    assert sorted(os.listdir()) == ["o.onnx", "o.onnx.data"][: 1 + external_data]


@pytest.mark.parametrize("kept", ["v1.onnx", "o.onnx.bak"])
def test_a_renamed_result_keeps_its_weights(here, kept):
    first, second, third = map(converted, range(3))
    first.save("o.onnx", external_data=True)
    os.rename("o.onnx", kept)
    second.save("o.onnx", external_data=True)
    third.save("o.onnx", external_data=True)
    assert (values(kept), values("o.onnx")) == (values(first.to_proto()), values(third.to_proto()))
    assert set(os.listdir()) == {kept, "o.onnx", "o.onnx.data", "o.onnx.2.data"}


def test_a_result_comes_back_whole_from_a_worker(here):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(autocast.convert, (dense(64), rows(width=64)))
    result.save("o.onnx")
    assert values("o.onnx") == values(converted(0).to_proto())


def test_ctrl_c_during_onnx_runtimes_import_gives_no_advice(here):
    """A native module reports the interrupt as an ImportError."""
    write_dense(here)
    (here / "slow/onnxruntime").mkdir(parents=True)
    (here / "slow/onnxruntime/__init__.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\n    broken = False\nexcept KeyboardInterrupt:\n    broken = True\n"
        "if broken:\n    raise ImportError('initialization failed')"
    )
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    ended = process("--onnx_path", "m.onnx", "-d", "c.npz", env=os.environ | {"PYTHONPATH": "slow"}, **restore)
    assert (ended.code, ended.err) == (130, "")


def test_a_source_that_is_cut_short_during_the_run_gets_a_message(here):
    write_dense(here, 256)
    (here / "scratch").mkdir()
    (here / "cut.py").write_text("import os\ndef metric(*_):\n    os.truncate('m.onnx', 100)\n    return 0")
    ended = process(
        "--onnx_path", "m.onnx", "-d", "c.npz", "--metric", "cut.py", env=os.environ | {"TMPDIR": "scratch"}
    )
    assert ended.code == 2 and "has changed" in ended.err and not os.listdir("scratch")


@pytest.mark.parametrize("external", [False, True])
def test_a_folder_with_a_latin_1_name_works(here, external):
    (here / "plain").mkdir()
    write_dense(here / "plain", 64, save_as_external_data=external, location="m.data")
    folder = os.fsdecode(b"caf\xe9")
    os.rename("plain", folder)
    flags = ["--onnx_path", f"{folder}/m.onnx", "-d", folder, "--report", f"{folder}/r.json", "--external_data"]
    assert process(*flags).code == 0 and autocast.Report.load(f"{folder}/r.json").passed
    os.rename(folder, "plain")
    assert np.isfinite(run("plain/m.fp16.onnx", rows(1, 64))[0]).all()


@pytest.mark.parametrize(("redirection", "code"), [(">&-", 0), (">/dev/full", 2)])
def test_a_closed_or_full_stdout_is_no_fault_of_ours(here, redirection, code):
    write_dense(here)
    words = command("--onnx_path", "m.onnx", "-d", "c.npz", "--log_level", "ERROR")
    ended = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *words], capture_output=True, text=True)
    assert ended.returncode == code and (here / "m.fp16.onnx").exists()
    assert ended.stderr == (
        "error: Cannot write the summary to stdout: No space left on device. All files are written.\n" if code else ""
    )


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_linked_result_keeps_its_weights(here, link):
    converted(0).save("o.onnx", external_data=True)
    os.rename("o.onnx", "v1.onnx")
    link("v1.onnx", "o.onnx")
    converted(1).save("o.onnx", external_data=True)
    assert values("v1.onnx") == values(converted(0).to_proto())
