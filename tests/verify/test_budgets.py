"""What verification spends: runs of the original, feeds and scratch space."""

import tempfile
import threading

import numpy as np
import onnx
import pytest

import autocast
from autocast.graph import save, weights
from autocast.graph.editor import Editor
from autocast.graph.sessions import on_runtime
from autocast.passes.normalize import load_graph
from autocast.runtime.providers import Backend
from autocast.runtime.session import Session
from autocast.verify import reference as feed_choice
from tests.support.models import dense, parse, rows


def test_one_more_feed_costs_two_more_runs(monkeypatch):
    runs, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, feed: runs.append(1) or run(self, feed))
    counts = []
    for feeds in (64, 65):
        runs.clear()
        autocast.convert(dense(), rows(feeds))
        counts.append(len(runs))
    assert counts[1] == counts[0] + 2


@pytest.mark.parametrize(("tolerance", "verified"), [(0.01, 8), (0.0008, 40)])
def test_a_costly_model_is_verified_on_few_feeds_only_if_it_is_far_below_its_limit(monkeypatch, tolerance, verified):
    monkeypatch.setattr(feed_choice, "_GREAT_WORK", 1)
    assert f"on {verified} of 40 feeds" in str(autocast.convert(dense(), rows(40), tolerance=tolerance).report)


def test_a_model_of_gigabytes_gets_few_feeds_at_first_although_it_multiplies_little():
    layers, width = 384, 2048  # 6 GiB of weights, of which a run at batch size 1 uses each once
    body = " ".join(f"x{i + 1} = MatMul (x{i}, w)" for i in range(layers))
    model = parse(
        f"g (float[1,{width}] x0) => (float[1,{width}] x{layers}) {{ {body} }}", {"w": np.eye(width, dtype="f")}
    )
    statistics = autocast.calibrate(model, {"x0": np.ones((1, width), np.float32)})
    assert feed_choice.feeds_for_a_first_look(load_graph(model), statistics) <= 32


def test_one_form_of_large_weights_makes_way_for_the_next(here, monkeypatch):
    monkeypatch.setattr(weights, "_LARGE_MODEL", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(here))
    sizes, place = [], weights.Weights.place

    def measuring(self, *arguments, **named):
        extents = place(self, *arguments, **named)
        sizes.append(sum(file.stat().st_size for file in here.glob("autocast-*") if file.is_file()))
        return extents

    monkeypatch.setattr(weights.Weights, "place", measuring)
    (here / "m.onnx").write_bytes(dense(512).SerializeToString())
    assert autocast.convert("m.onnx", rows(4, 512)).report.passed
    assert 0.9 < max(sizes) / (here / "m.onnx").stat().st_size < 1.1


def test_a_model_on_another_drive_than_the_scratch_space_is_not_copied(here, monkeypatch):
    monkeypatch.setattr(save, "_drive", lambda extent: extent.path.name == "m.onnx")
    (here / "m.onnx").write_bytes(dense(512).SerializeToString())
    graph = load_graph("m.onnx")
    editor = Editor(graph)
    editor.add_tensor("folded", graph.weights.tensor_of(np.arange(2048, dtype=np.float32)))
    editor.add_output(editor.add("Identity", ["folded"], "copy"), onnx.TensorProto.FLOAT)
    model = editor.finish()
    assert save.for_runtime(model, graph.weights).folder == here.resolve()
    with on_runtime(model, graph.weights, Backend()) as loaded:
        assert loaded.run(rows(1, 512))["copy"].tolist() == list(range(2048))


def test_a_metric_is_called_only_on_the_callers_thread():
    threads = set()
    autocast.convert(dense(), rows(4), metric=lambda *_: threads.add(threading.get_ident()) or 0.0)
    assert threads == {threading.get_ident()}


def test_one_weight_that_two_forms_share_does_not_keep_the_older_form(here, monkeypatch):
    monkeypatch.setattr(weights, "_LARGE_MODEL", 0)
    store = weights.Weights()
    shared, old, new = (store.tensor_of(np.ones(size, np.float32)) for size in (2048, 1 << 16, 1 << 16))
    for tensor in (shared, old, new):
        store.change(tensor, weights.Scale(1))
    _, first = store.place([shared, old])
    store.place([shared, new])
    assert not first.path.exists()
