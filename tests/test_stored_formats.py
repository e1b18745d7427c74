"""Files that releases wrote. They are never regenerated: every later version must open them whole."""

import json
import shutil
import sys

import pytest

import autocast
from tests.support.commands import cli
from tests.support.models import SAMPLE, SAMPLE_DATA, STORED, low_nodes


def holds(now, then):
    """Whether all of ``then`` is in ``now``, which a migration may have added to."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    return now == then


@pytest.mark.parametrize("kind", ["Plan", "Statistics", "Report"])
def test_every_version_opens_whole(kind, tmp_path):
    versions = []
    for path in sorted(STORED.glob(f"{kind.lower()}-*.json")):
        getattr(autocast, kind).load(path).save(tmp_path / "again.json")
        then, now = json.loads(path.read_text()), json.loads((tmp_path / "again.json").read_text())
        versions.append(then.pop("version"))
        assert holds(now, then)
    assert versions == list(range(1, sys.modules[getattr(autocast, kind).__module__].VERSION + 1))


def test_an_error_deep_in_a_file_names_its_key_and_infinities_are_read(tmp_path):
    document = json.loads((STORED / "statistics-2.json").read_text())
    document["ranges"]["image"]["max"] = "Infinity"
    (path := tmp_path / "s.json").write_text(json.dumps(document))
    assert autocast.Statistics.load(path).to_dict()["ranges"]["image"]["max"] == "Infinity"
    document["ranges"]["mean"]["min"] = "low"
    path.write_text(json.dumps(document))
    with pytest.raises(autocast.UsageError, match=r"s\.json: 'ranges\.mean\.min' must be a number, not 'low'"):
        autocast.Statistics.load(path)


def test_a_version_1_plan_and_statistics_still_fit_their_model():
    replayed = autocast.convert(SAMPLE, SAMPLE_DATA, plan=STORED / "plan-1.json")
    planned = autocast.convert(SAMPLE, statistics=STORED / "statistics-1.json")
    assert replayed.report.passed and "dense_0" in low_nodes(replayed) & low_nodes(planned)


def test_a_version_1_report_still_makes_a_page(tmp_path):
    report = autocast.Report.load(STORED / "report-1.json")
    report.save(tmp_path / "r.html")
    assert report.passed and "norm_square" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted(STORED.glob("*report-*.json")), ids=lambda path: path.name)
def test_every_stored_report_reads_as_a_summary(path):
    report = autocast.Report.load(path)
    assert ("passed" if report.passed else "FAILED") in str(report)


@pytest.mark.parametrize("key", ["kind", "totals", "verification", "nodes"])
def test_an_incomplete_report_is_refused_with_its_name(key, tmp_path):
    document = json.loads((STORED / "report-2.json").read_text())
    del document[key]
    (tmp_path / "r.json").write_text(json.dumps(document))
    with pytest.raises(autocast.UsageError, match=rf"r\.json: .*'{key}'"):
        autocast.Report.load(tmp_path / "r.json")


def test_a_version_1_job_file_runs_and_its_summary_keeps_its_keys(here):
    for path in (SAMPLE, SAMPLE_DATA, STORED / "jobs-1.toml"):
        shutil.copy(path, here)
    assert cli("batch", "jobs-1.toml", "--report", "b.json").code == 0
    now, then = (json.loads(path.read_text()) for path in (here / "b.json", STORED / "batch-1.json"))
    assert then.keys() <= now.keys() and then["jobs"][0].keys() <= now["jobs"][0].keys()


def test_a_version_1_recording_still_feeds_its_model():
    report = autocast.convert(SAMPLE, STORED / "recording-1").report
    assert report.passed and report.to_dict()["calibration"]["feeds"] == 3


def test_a_folders_version_3_plan_replays_and_its_version_1_manifest_is_read(here):
    (here / "export").mkdir()
    shutil.copy(SAMPLE, "export")
    assert autocast.convert("export", SAMPLE_DATA, plan=STORED / "folder-plan-3.json", output_path="out").report.passed
    shutil.copy(STORED / "manifest-1.json", "out/.autocast.json")
    (here / "out/digits.onnx").write_text("edited since")
    with pytest.raises(autocast.UsageError, match="would lose"):
        autocast.convert("export", SAMPLE_DATA, output_path="out")
