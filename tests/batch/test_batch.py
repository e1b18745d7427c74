import json
import os

import numpy as np
import onnx
import pytest

from autocast.batch.jobs import read_jobs
from tests.support.commands import cli, refusal
from tests.support.models import dense, rows, write_dense


def statuses(*flags):
    ended = cli("batch", "jobs.toml", "--report", "summary.json", *flags)
    with open("summary.json") as file:
        return ended, [job["status"] for job in json.load(file)["jobs"]]


def test_a_crash_or_a_broken_model_fails_its_job_alone(here):
    write_dense(here)
    (here / "broken.onnx").write_bytes(b"junk")
    (here / "crash.py").write_text("import os\ndef load_data():\n    os.kill(os.getpid(), 9)\n")
    (here / "jobs.toml").write_text(
        """[defaults]\ncalibration_data = "c.npz"
        [[job]]\nonnx_path = "broken.onnx"
        [[job]]\nonnx_path = "m.onnx"\ncalibration_data = "crash.py"\noutput_path = "never.onnx"
        [[job]]\nonnx_path = "m.onnx"\n"""
    )
    ended, found = statuses()
    assert (ended.code, found) == (1, ["failed", "failed", "done"])
    assert (
        "Job 1 failed" in ended.out
        and "broken.onnx: the file is truncated" in ended.out
        and "Job 2 failed: Its process" in ended.out
    )
    assert "\r" not in ended.err and "[3/3] job 3 done" in ended.err


def test_a_rerun_repeats_a_job_only_if_an_input_an_option_or_the_output_changed(here):
    write_dense(here, 64, save_as_external_data=True, location="weights.bin")
    (data := here / "data").mkdir()
    np.savez(data / "0.npz", **rows(width=64))
    (jobs := here / "jobs.toml").write_text('[[job]]\nonnx_path = "m.onnx"\ncalibration_data = "data"\n')
    assert statuses()[1] == ["done"]
    for change in (
        lambda: np.savez(data / "1.npz", **rows(width=64)),
        lambda: os.utime("weights.bin", (0, 0)),
        lambda: jobs.write_text(jobs.read_text() + "tolerance = 0.02\n"),
        lambda: (here / "m.fp16.onnx").write_bytes(b"damaged"),
    ):
        assert statuses()[1] == ["skipped"]
        change()
        assert statuses()[1] == ["done"]


def test_a_shard_takes_its_share_of_the_jobs(here):
    write_dense(here)
    (here / "jobs.toml").write_text(
        "".join(f'[[job]]\nonnx_path = "m.onnx"\noutput_path = "{i}.onnx"\n' for i in range(4))
    )
    assert statuses("--shard", "1/3")[1] == ["done"]
    assert sorted(path.name for path in here.glob("?.onnx")) == ["1.onnx", "m.onnx"]


def test_a_job_file_as_people_type_it_works_from_any_folder(tmp_path):
    (folder := tmp_path / "my models").mkdir()
    write_dense(folder, name="a model.onnx")
    text = "# nightly\n[defaults]\nkeep-io-types = true\n\n[[job]]\nonnx-path = \"my models/a model.onnx\"\ncalibration_data = 'my models/c.npz'\n"
    (tmp_path / "jobs.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli("batch", tmp_path / "jobs.toml").code == 0
    assert onnx.load(folder / "a model.fp16.onnx").graph.input == dense().graph.input


def test_a_job_overrides_the_defaults(tmp_path):
    (path := tmp_path / "jobs.toml").write_text(
        '[defaults]\nproviders = "cuda"\n[[job]]\nonnx_path = "a"\n[[job]]\nonnx_path = "b"\nproviders = ["cuda", "cpu"]\n'
    )
    assert [job.needs_gpu for job in read_jobs(path)] == [True, False]


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (
            '[[job]]\nonnx_path = "b.onnx"\ntolerence = 1',
            "'job 2' has the unknown key 'tolerence'. Did you mean 'tolerance'",
        ),
        ('[[job]]\nonnx_path = "b.onnx"\ntolerance = "1%"', "--tolerance must be a number"),
        ('[[job]]\nonnx_path = "b.onnx"\nnodes_to_exclude = ["("]', "not a regular expression"),
        ("[[job]]\nseed = 1", "lacks the key 'onnx_path'"),
        ('[[job]]\nonnx_path = "m.onnx"', "also an output of job 1"),
        ('[[job]]\nonnx_path = "b.onnx"\noutput_path = "m.onnx"', "also an input of job 1"),
        ("[default]\nseed = 1", "Did you mean 'defaults'"),
        ('[[job]]\nonnx_path = "C:\\models\\m.onnx"', "single quotes"),
    ],
)
def test_the_whole_file_is_checked_first(here, last, words):
    write_dense(here)
    (here / "jobs.toml").write_text(f'[[job]]\nonnx_path = "m.onnx"\n{last}\n')
    assert words in refusal("batch", "jobs.toml")
    assert not (here / "m.fp16.onnx").exists()
