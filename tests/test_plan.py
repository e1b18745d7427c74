import json

import numpy as np
import onnx
import pytest

import autocast
from tests.support.commands import cli, refusal
from tests.support.graphs import IDS, PADDED, block, masked
from tests.support.models import dense, low_nodes, rows, write_dense


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        (block(), IDS, {"keep_io_types": True, "tolerance": 1e-3}),
        (masked("times"), PADDED, {"init_conversion_max_bytes": 100}),
        (dense(), rows(), {"low_precision_type": "bf16", "opset": 22, "nodes_to_exclude": "first", "target": "cuda"}),
    ],
)
def test_a_plan_gives_the_same_bytes_with_no_data_and_no_run(here, model, data, options, monkeypatch):
    onnx.save(model, "m.onnx")
    autocast.convert("m.onnx", data, output_path="first.onnx", save_plan="p.json", **options)
    monkeypatch.setattr("autocast.graph.sessions.Session", None)
    ended = cli("--onnx_path", "m.onnx", "--plan", "p.json")
    assert ended.code == 0 and "NOT VERIFIED" in ended.out
    replayed = here / f"m.{options.get('low_precision_type', 'fp16')}.onnx"
    assert replayed.read_bytes() == (here / "first.onnx").read_bytes()


@pytest.fixture
def plan(here):
    write_dense(here)
    autocast.convert("m.onnx", "c.npz", output_path="first.onnx", save_plan="p.json", nodes_to_exclude="first")
    return here / "p.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_gives_the_same_result(plan, here, encoding):
    plan.write_bytes(plan.read_text().replace("\n", "\r\n").encode(encoding))
    assert cli("--onnx_path", "m.onnx", "--plan", plan).code == 0
    assert (here / "m.fp16.onnx").read_bytes() == (here / "first.onnx").read_bytes()


def test_a_plan_has_a_line_for_each_node_and_can_be_edited(plan):
    assert """    "first": "excluded: its name matches 'first'",""" in plan.read_text().splitlines()
    edit(plan, lambda document: document.update(fp32={"second": "I say so"}))
    assert low_nodes(autocast.convert("m.onnx", plan=plan)) & {"first", "second"} == {"first"}


def test_a_plan_applies_to_retrained_weights_and_is_verified_again(plan):
    assert autocast.convert(dense(seed=9), rows(), plan=plan).report.passed
    with pytest.raises(autocast.ToleranceError, match=r"p\.json"):
        autocast.convert(dense(seed=9), rows(scale=1e6), plan=plan)


def test_retrained_weights_that_leave_the_format_are_refused_without_data(plan):
    model = dense()
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.full((16, 16), 1e6, np.float32), "v"))
    with pytest.raises(autocast.ToleranceError, match="'v' reaches 1e"):
        autocast.convert(model, plan=plan)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["fp32"].update(secnd=""), "no node of that name. Did you mean 'second'"),
        (lambda d: d["fp32"].update(first="fp16"), "Delete its line"),
        (lambda d: d["fp32"].update(first=True), "'fp32.first' must be text"),
        (lambda d: d.update(fp23={}), "unknown key 'fp23'"),
        (lambda d: d["options"].update(keep_io_type=True), "Did you mean 'keep_io_types'"),
        (lambda d: d["options"].update(keep_io_types="no"), "true or false"),
        (lambda d: d["rescaled"].update(h=1.5), "'rescaled.h' must be a whole number"),
        (lambda d: d["rescaled"].update(a=1, b=61, c=2, d=61), "'rescaled.b' must be a whole number <= 60, not 61"),
        (lambda d: d["masks"].extend(["h", 3]), "'masks[1]' must be text, not 3"),
        (lambda d: d.pop("masks"), "lacks the key 'masks'"),
        (lambda d: d["masks"].append("h"), "'masks' lists 'h'"),
        (lambda d: d.update(version=99), "Upgrade autocast"),
        (lambda d: d.update(graph="0" * 16), "another graph"),
        (lambda d: d.update(format="autocast-report"), "not a plan file"),
    ],
)
def test_a_mistyped_edit_is_refused_by_name(plan, change, words):
    edit(plan, change)
    message = refusal("--onnx_path", "m.onnx", "--plan", plan)
    assert "p.json" in message and words in message


def test_a_flag_that_contradicts_the_plan_is_refused(plan):
    assert "--low_precision_type contradicts" in refusal("--onnx_path", "m.onnx", "--plan", plan, "-t", "bf16")
    assert "--nodes_to_exclude contradicts" in refusal("--onnx_path", "m.onnx", "--plan", plan, "-ne", "x")
