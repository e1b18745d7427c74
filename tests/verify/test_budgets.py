"""What verification spends: runs of the original, feeds and scratch space."""

import tempfile

import pytest

import autocast
from autocast.ir import weights
from autocast.runtime.session import Session
from autocast.verify import feed_choice
from tests.support.models import dense, rows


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


def test_one_form_of_large_weights_makes_way_for_the_next(here, monkeypatch):
    monkeypatch.setattr(weights, "_MOST_SCRATCH_TO_KEEP", 0)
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
