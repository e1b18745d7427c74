"""Each named metric sees the damage that it is about, and no other."""

import numpy as np
import pytest

import autocast
from tests.support.models import Draw, parse

D = Draw()


def times(factor, width=8):
    """A model that multiplies by a constant, in a node that a comparison accepts as a conversion."""
    text = f"g (float[1,{width}] x) => (float[1,{width}] y) {{ m = Mul (x, factor)  y = Add (m, shift) }}"
    factor, shift = factor if isinstance(factor, tuple) else (factor, 0)
    return parse(text, {"factor": np.float32(factor), "shift": np.float32(shift)})


def error_of(metric, factor, x):
    width = x.shape[1]
    return autocast.compare(times(1, width), times(factor, width), {"x": x}, metric=metric).error


@pytest.mark.parametrize(
    ("metric", "factor", "expected"),
    [
        ("top1", 3, 0),
        ("top1", -1, 1),
        ("cosine", 3, 0),
        ("cosine", -1, 2),
        ("ranking", (3, 5), 0),
        ("ranking", -1, 1),
        ("ranking", 0, 0.5),
    ],
)
def test_the_error_of_a_vector_of_scores(metric, factor, expected):
    assert error_of(metric, factor, D.normal(12, 8)) == pytest.approx(expected, abs=1e-6)


def test_a_rerankers_single_scores_are_ranked_across_the_samples():
    scores = np.arange(20, dtype=np.float32)[:, None] - 9.5
    assert error_of("ranking", 1.001, scores) == 0 and error_of("ranking", -1, scores) > 0.4


@pytest.mark.parametrize(("scores", "shift"), [([-2, -0.1, 0.1, 2], 0.15), ([0, 0.4, 0.6, 0.8], 0.15)])
def test_a_single_score_answers_by_its_side(scores, shift):
    assert error_of("top1", (1, shift), np.float32(scores)[:, None]) == 0.25


def test_log_mel_hears_the_level_and_not_the_phase():
    noise = D.normal(2, 4096)
    assert error_of("log_mel", -1, noise) == 0 and error_of("log_mel", 2, noise) == pytest.approx(6.02, abs=0.01)


@pytest.mark.parametrize(("metric", "shape"), [("log_mel", (4, 8)), ("cosine", (4, 1)), ("ranking", (1, 1))])
def test_a_metric_that_fits_no_output_is_refused(metric, shape):
    with pytest.raises(autocast.UsageError, match=f"--metric {metric} needs an output with"):
        error_of(metric, 1, D.normal(*shape))


@pytest.mark.parametrize(("metric", "tolerance"), [("top1", 0.01), ("Cosine", 1e-4), ("log_mel", 1)])
def test_each_metric_has_its_own_default_tolerance(metric, tolerance):
    report = autocast.convert(times(2, 2048), {"x": D.normal(4, 2048)}, metric=metric).report
    assert report.passed and report.to_dict()["tolerance"] == tolerance
