import json
import logging

import pytest

import autocast
from tests.support.commands import cli
from tests.support.graphs import chain, inputs
from tests.support.models import dense, rows, write_dense


def searched(tolerance, target="tensorrt"):
    return autocast.convert(chain(), inputs(32, 1), tolerance=tolerance, target=target).report


def test_the_choices_lead_from_the_rules_plan_to_ours():
    report = searched(1.6e-3)
    choices = report.to_dict()["choices"]
    assert 3 <= len(choices) <= 6 and choices[0]["low_share"] == 1
    assert [choice["tolerance"] for choice in choices if choice["is_chosen"]] == [1.6e-3]
    assert [choice["tolerance"] for choice in choices] == sorted({choice["tolerance"] for choice in choices})[::-1]
    assert str(report).count("Other     --tolerance ") == len(choices) - 1


@pytest.mark.parametrize(
    ("tolerance", "target"), [(1.6e-3, "tensorrt"), (1.7e-3, "any"), (8e-4, "any"), (5e-4, "cuda")]
)
def test_each_row_is_exactly_what_its_tolerance_gives(tolerance, target):
    choices = searched(tolerance, target).to_dict()["choices"]
    assert len(choices) >= 2
    for choice in choices:
        got = searched(choice["tolerance"], target).to_dict()
        assert (got["error"], got["speed"]) == (choice["error"], choice["speed"])


def test_there_are_no_choices_where_one_number_cannot_scale_the_limits():
    assert searched({"x24": 1.6e-3}).to_dict()["choices"] == []


def test_without_a_search_there_are_no_choices():
    assert autocast.convert(dense(), rows()).report.to_dict()["choices"] == []


def test_the_log_names_what_started_the_search_and_repeats_no_line(caplog):
    with caplog.at_level(logging.INFO, "autocast"):
        searched(8e-4)
    assert any("'x24'" in line and "so the search begins" in line for line in caplog.messages)
    assert len(set(caplog.messages)) == len(caplog.messages)


@pytest.mark.parametrize(
    ("flags", "code"), [(("--min_speedup", "1.5"), 4), (("-opi", "MatMul", "--tolerance", "1e-6"), 3)]
)
def test_a_refused_result_leaves_its_report_and_no_model(tmp_path, flags, code):
    model, data = write_dense(tmp_path)
    ended = cli("--onnx_path", model, "-d", data, "--report", tmp_path / "report.json", *flags)
    assert ended.code == code and not list(tmp_path.glob("*.fp16.onnx"))
    assert json.loads((tmp_path / "report.json").read_bytes())["passed"] is (code == 4)


def test_a_speedup_that_is_reached_is_no_obstacle():
    assert autocast.convert(dense(), rows(), min_speedup=0.9).report.passed
    with pytest.raises(autocast.SpeedupError, match=r"below --min_speedup 1\.5"):
        autocast.convert(dense(), rows(), min_speedup=1.5)
