"""The summary is short, gives no harmful advice, and agrees with the other forms of the report."""

import json

import numpy as np
import pytest

import autocast
from tests.support.models import dense, parse, rows


def test_a_crowded_summary_keeps_its_verdict_within_20_lines_of_120_characters():
    document = autocast.convert(dense(), rows()).report.to_dict()
    node = document["nodes"][1]
    for number in range(30):
        document["nodes"].append({**node, "name": "layer/" * 40, "precision": "fp32", "reason": f"why {number}: so"})
        document["reasons"].append({"heading": f"why {number}", "nodes": 1, "cost": 0.02, "work": 0, "lift": None})
    lines = str(autocast.Report(document)).splitlines()
    assert len(lines) <= 20 and all(len(line) <= 120 for line in lines if "trtexec" not in line)
    assert lines[1].split()[:2] == ["Verdict", "passed:"] and any("Speed-up" in line for line in lines)


def test_the_summary_says_what_the_calling_code_must_change():
    assert "must now give 'x' and read 'y' in FP16" in str(autocast.convert(dense(), rows()).report)
    assert "Your code" not in str(autocast.convert(dense(), rows(), keep_io_types=True).report)


def test_few_samples_get_the_advice_to_add_some():
    assert "add samples" in str(autocast.convert(dense(), rows(4)).report)
    assert "add samples" not in str(autocast.convert(dense(), rows(40)).report)


@pytest.mark.parametrize(("factor", "is_advised"), [(1.02, True), (2.2, False)])
def test_no_tolerance_is_suggested_for_a_broken_model(factor, is_advised):
    original, changed = (
        parse("g (float[1,16] x) => (float[1,16] y) { y = Mul (x, f) }", {"f": np.float32(f)}) for f in (1, factor)
    )
    report = autocast.compare(original, changed, rows())
    assert report.passed is False and ("--tolerance" in str(report)) == is_advised


def test_every_form_has_the_same_warnings_and_names_stay_text(tmp_path, caplog):
    model = parse(
        'g (float[1,16] x, bool "<b>|use") => (float[1,16] y) { n = Neg (x)  y = Where ("<b>|use", x, n) }', {}
    )
    paths = [tmp_path / "new folder" / f"r.{suffix}" for suffix in ("json", "html", "md")]
    autocast.convert(model, [{"x": rows()["x"][:1], "<b>|use": np.array(True)}], report=paths)
    document, page, markdown = (path.read_text(encoding="utf-8") for path in paths)
    warnings = json.loads(document)["warnings"]
    assert any("was never false" in warning for warning in warnings) and "<b>" not in markdown
    for warning in warnings:
        assert warning in caplog.text and warning in markdown.replace("\\", "")
        assert warning in page.replace("\\u003c", "<")
