import json
import os

import numpy as np
import onnx
import pytest

import autocast
from autocast.apps.jobs import read_jobs
from tests.support.commands import cli, posix_only, refusal
from tests.support.models import dense, rows, session, write_dense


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


def test_what_a_batch_writes_names_files_as_the_job_file_does(here):
    (folder := here / "nightly [1]").mkdir()
    (folder / "export").mkdir()
    write_dense(folder)
    onnx.save(dense(), folder / "export/part.onnx")
    (folder / "jobs.toml").write_text(
        """[defaults]\ncalibration_data = "*.npz"
        [[job]]\nonnx_path = "m.onnx"\nreport = ["r.json", "r.html"]\nsave_plan = "p.json"
        [[job]]\nonnx_path = "export"\nreport = "folder.json"
        [[job]]\nonnx_path = "missing.onnx"
        [[job]]\nonnx_path = "export"\noutput_path = "m.onnx/out"\n"""
    )
    for first_status in ("done", "skipped"):
        ended = cli("batch", folder / "jobs.toml", "--report", "summary.json")
        jobs = json.loads((here / "summary.json").read_text())["jobs"]
        assert [job["status"] for job in jobs] == [first_status, first_status, "failed", "failed"]
    assert (jobs[0]["onnx_path"], jobs[0]["output_path"]) == ("m.onnx", "m.fp16.onnx")
    texts = [path.read_text(encoding="utf-8") for path in (*here.rglob("*.json"), folder / "r.html")]
    assert not any(here.name in text for text in (ended.out, ended.err, *texts))


@pytest.mark.parametrize(
    "line", ['calibration_data = "mine.py"', 'calibration_data = "c.npz"\nmetric = "mine.py:zero"']
)
def test_a_job_that_runs_a_script_is_never_skipped(here, line):
    write_dense(here)
    (here / "mine.py").write_text("import numpy\nload_data = lambda: dict(numpy.load('c.npz'))\nzero = lambda *_: 0.0")
    (here / "jobs.toml").write_text(f'[[job]]\nonnx_path = "m.onnx"\n{line}')
    assert statuses()[1] == statuses()[1] == ["done"]


@posix_only
@pytest.mark.parametrize("pattern", ["elsewhere/weights.bin", "feeds/arrays/*.npy"])
def test_a_file_that_a_job_reads_indirectly_counts_even_if_its_size_and_time_stay(here, pattern):
    (here / "elsewhere").mkdir()
    (here / "export").mkdir()
    onnx.save(dense(64), "elsewhere/m.onnx", save_as_external_data=True, location="weights.bin")
    with autocast.record("feeds"):
        session("elsewhere/m.onnx").run(None, rows(1, 64))
    (here / "export/linked").symlink_to(here / "elsewhere")
    (here / "jobs.toml").write_text('[[job]]\nonnx_path = "export"\ncalibration_data = "feeds"')
    assert statuses()[1] + statuses()[1] == ["done", "skipped"]

    file = next(here.glob(pattern))
    before = file.stat()
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert statuses()[1] != ["skipped"]


def test_a_job_that_misses_its_tolerance_fails_on_every_run(here):
    write_dense(here)
    (here / "jobs.toml").write_text(
        '[[job]]\nonnx_path = "m.onnx"\ncalibration_data = "c.npz"\ntolerance = 1e-9\nop_types_to_include = "MatMul"'
    )
    assert statuses()[1] == statuses()[1] == ["failed"]
    assert json.loads((here / "summary.json").read_text())["jobs"][0]["exit_code"] == 3


def test_a_job_replays_the_plan_of_a_folder(here):
    (here / "export").mkdir()
    onnx.save(dense(), "export/m.onnx")
    autocast.convert("export", rows(), output_path="first", save_plan="p.json", low_precision_type="bf16")
    (here / "jobs.toml").write_text('[[job]]\nonnx_path = "export"\nplan = "p.json"')
    assert statuses()[1] == ["done"]
    assert (here / "export.bf16/m.onnx").read_bytes() == (here / "first/m.onnx").read_bytes()


def test_no_job_replaces_the_folder_that_the_batch_runs_in(here, monkeypatch):
    (here / "out").mkdir()
    (here / "jobs.toml").write_text('[[job]]\nonnx_path = "export"\noutput_path = "out"')
    monkeypatch.chdir("out")
    assert "the current folder" in refusal("batch", "../jobs.toml")


def test_a_refused_job_keeps_its_figures_and_a_metric_may_be_a_name(here):
    write_dense(here)
    (here / "jobs.toml").write_text(
        """[defaults]\nonnx_path = "m.onnx"\ncalibration_data = "c.npz"\nmetric = "cosine"
        [[job]]\noutput_path = "new/a.onnx"
        [[job]]\noutput_path = "new/b.onnx"\nmin_speedup = 100\n"""
    )
    for status in ("done", "skipped"):
        ended = cli("batch", "jobs.toml", "--report", "summary.json")
        first, refused = json.loads((here / "summary.json").read_text())["jobs"]
        assert (first["status"], refused["status"]) == (status, "failed")
    for key in ("error", "estimated_speedups", "weight_bytes"):
        assert refused[key] == first[key] and first[key]
    assert ended.out.count(f"{first['estimated_speedups']['TensorRT']:.2f}x and") == 2
