"""Real Dask schedulers and workers, on loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest

import autocast
from autocast.runtime import cluster
from tests.support.commands import cli, command, refusal, wait_for
from tests.support.models import dense, rows, write_dense

PRIVATE = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def dask(tmp_path):
    """The address of a scheduler, and the processes of its two workers."""
    file, started = tmp_path / "scheduler.json", []

    def start(*words):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started.append(
            subprocess.Popen([sys.executable, "-m", "dask", *words, *PRIVATE, "--scheduler-file", file], **quiet)
        )
        return started[-1]

    start("scheduler", "--port", "0")
    wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
    workers = [start("worker", "--nthreads", "1", "--no-nanny", "--local-directory", tmp_path) for _ in range(2)]
    address = json.loads(file.read_text())["address"]
    with cluster.connect(None, address, needs_gpu=False) as pool:
        wait_for(lambda: pool.size(False) == 2)
    yield address, workers
    for process in started:
        process.kill()
        process.wait()


def test_twenty_jobs_survive_a_broken_model_and_a_killed_worker(dask, here):
    address, workers = dask
    np.savez("c.npz", **rows())
    for number in range(20):
        onnx.save(dense(seed=number), f"{number}.onnx")
    (here / "7.onnx").write_bytes(b"junk")
    jobs = "".join(f'[[job]]\nonnx_path = "{number}.onnx"\n' for number in range(20))
    (here / "jobs.toml").write_text(f'[defaults]\ncalibration_data = "c.npz"\n{jobs}')
    flags = ["batch", "jobs.toml", "--scheduler", address, "--report", "summary.json"]

    running = subprocess.Popen(command(*flags), stdout=subprocess.PIPE, text=True)
    wait_for(lambda: len(list(here.glob("*.fp16.onnx"))) >= 4 and psutil.Process(workers[0].pid).children())
    workers[0].kill()
    table = running.communicate(timeout=240)[0]

    assert (
        running.returncode == 1 and "19 done, 0 skipped, 1 failed" in table and "7.onnx: the file is truncated" in table
    )
    for number in set(range(20)) - {7}:
        assert onnx.load(f"{number}.fp16.onnx") == autocast.convert(dense(seed=number), rows()).to_proto()
    assert "0 done, 19 skipped, 1 failed" in cli(*flags).out


def test_a_request_that_no_worker_can_meet_fails(dask, here, monkeypatch):
    monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 2)
    write_dense(here)
    flags = ["--onnx_path", "m.onnx", "-d", "c.npz", "--providers", "cuda", "--scheduler", dask[0]]
    assert "has the resource GPU=1" in refusal("calibrate", *flags)


def test_calibration_over_local_workers_gives_the_statistics_of_one_run(here):
    write_dense(here)
    assert cli("calibrate", "--onnx_path", "m.onnx", "-d", "c.npz", "--workers", 2, "--output_path", "s.json").code == 0
    assert autocast.Statistics.load("s.json").to_dict() == autocast.calibrate("m.onnx", "c.npz").to_dict()


def test_local_workers_get_a_gpu_each_and_listen_on_loopback_only(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with cluster.connect(2, None, needs_gpu=True) as pool:
        assert sorted(pool._client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "5"]
        assert pool.size(needs_gpu=True) == 2
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert {link.laddr.ip for process in family for link in process.net_connections()} == {"127.0.0.1"}
    with pytest.raises(autocast.ProviderError, match="2 are visible"), cluster.connect(3, None, needs_gpu=True):
        pass


def test_workers_get_paths_and_never_arrays(tmp_path):
    with pytest.raises(ValueError, match="never arrays"):
        autocast.calibrate(write_dense(tmp_path)[0], rows(), workers=2)


def test_a_task_that_raises_a_timeout_ends(dask):
    with (
        cluster.connect(None, dask[0], needs_gpu=False) as pool,
        pytest.raises(autocast.AutocastError, match="too slow"),
    ):
        pool.results(exec, [("raise TimeoutError('too slow')",)], needs_gpu=False)
