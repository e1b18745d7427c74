import json
import logging
from dataclasses import replace

import pytest

import autocast
from autocast.plan import Choice
from autocast.search.choices import choices_to_list
from tests.support.commands import cli
from tests.support.graphs import chain, inputs
from tests.support.models import dense, rows, write_dense


def searched(tolerance):
    return autocast.convert(chain(), inputs(32, 1), tolerance=tolerance, target="tensorrt").report


def test_the_choices_lead_from_the_rules_plan_to_ours():
    report = searched(8e-4)
    choices = report.to_dict()["choices"]
    assert 3 <= len(choices) <= 6 and choices[0]["low_share"] == 1
    assert [choice["tolerance"] for choice in choices if choice["is_chosen"]] == [8e-4]
    for key in ("tolerance", "low_share"):
        assert [choice[key] for choice in choices] == sorted((choice[key] for choice in choices), reverse=True)
    assert str(report).count("\n  --tolerance ") == len(choices)


def test_the_tolerance_that_is_said_to_lift_the_search_does():
    report = searched(8e-4)
    tolerance = report.to_dict()["choices"][0]["tolerance"]
    assert f"--tolerance {tolerance:g} lifts it" in str(report)
    assert searched(tolerance).to_dict()["totals"]["low_share"] == 1


@pytest.mark.parametrize("tolerance", [1e-3, 8e-4, 6e-4, 4e-4])
def test_each_choice_has_a_tolerance_of_its_own(tolerance):
    tolerances = [choice["tolerance"] for choice in searched(tolerance).to_dict()["choices"]]
    assert len(set(tolerances)) == len(tolerances) >= 3


def test_no_slower_plan_is_listed_above_a_result_that_is_the_rules_own():
    barely = 1.01 * searched(1).to_dict()["error"]
    first = searched(barely).to_dict()["choices"][0]
    assert first["is_chosen"] and first["low_share"] == 1


@pytest.fixture(scope="module")
def choice():
    plan = autocast.convert(dense(), rows()).plan

    def made(name, tolerance, error, cost, is_verified=False):
        return Choice(replace(plan, fp32={name: None}), tolerance, error, is_verified, cost)

    return made


def test_a_plan_that_buys_nothing_is_not_listed(choice):
    rules, ours = choice("rules", 0.0189, 0.012, 0), choice("ours", 0.01, 0.0062, 0.3)
    like_the_rules = choice("like the rules", 0.0185, 0.012, 0.1)
    no_more_accurate = choice("no more accurate", 0.0097, 0.007, 0.4)
    more_accurate = choice("more accurate", 0.0049, 0.003, 0.5)
    listed = choices_to_list([rules, like_the_rules, no_more_accurate, more_accurate], ours, rules_pass_at=0.0188)
    assert [each.tolerance for each in listed] == [0.019, 0.01, 0.005]


def test_an_estimate_that_a_verified_plan_contradicts_is_not_listed(choice):
    rules, ours = choice("rules", 0.0495, 0.04, 0), choice("ours", 0.01, 0.0062, 0.6)
    verified, hopeful = choice("verified", 0.0295, 0.02, 0.4, is_verified=True), choice("hopeful", 0.0195, 0.015, 0.3)
    listed = choices_to_list([rules, verified, hopeful], ours, rules_pass_at=0.04)
    assert [each.tolerance for each in listed] == [0.05, 0.03, 0.01]


def test_no_costly_plan_is_listed_at_a_tolerance_that_gives_the_rules_plan(choice):
    rules, ours = choice("rules", 0.0495, 0.025, 0), choice("ours", 0.01, 0.0062, 0.6)
    others = [
        choice("cheap", 0.0395, 0.02, 0.02),
        choice("costly", 0.0295, 0.015, 0.2),
        choice("safe", 0.0195, 0.01, 0.4),
    ]
    listed = choices_to_list([rules, *others], ours, rules_pass_at=0.025)
    assert [each.tolerance for each in listed] == [0.05, 0.04, 0.02, 0.01]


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
