"""The metrics that ``--metric`` can name: ``top1``, ``cosine``, ``ranking`` and ``log_mel``.

Each function compares one output of the converted model with the original's, on one feed, and returns an error that is
0 for equal outputs. It returns ``None`` for an output that it does not apply to, such as a length beside a waveform.
A feed's error is that of its worst output.

A reranker gives one score for each sample, so a single feed has nothing to rank. ``others`` therefore gives the
original's values of the same output on all the verified feeds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autocast.graph.weights import Array

_Others = Callable[[], Array]

_TOP_RANKS = 100  # nobody reads further down a ranking
_FRAME, _HOP, _BANDS = 1024, 256, 80  # the spectrogram of most speech synthesisers
_SAMPLE_RATE = 24_000  # in Hz. A model does not say its rate, and another one only shifts the bands a little
_FLOOR = 1e-8  # of the original's loudest band: nobody hears what is 80 dB below that


def _rows(values: Array) -> Array:
    """Return a matrix with one vector of scores or features in each row. In a 4-D map, the channels are the vector."""
    vectors = np.moveaxis(values, 1, -1) if values.ndim == 4 else np.atleast_1d(values)
    return vectors.reshape(-1, vectors.shape[-1]).astype(np.float64)


def _top1(expected: Array, actual: Array, others: _Others) -> float:
    """Return the share of the answers that change. A single score answers by its side of 0.5, or for a logit of 0."""
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual))
    before, after = _rows(expected), _rows(actual)
    if before.shape[1] > 1:
        return float(np.mean(before.argmax(1) != after.argmax(1)))
    scores = others()
    threshold = 0.5 if scores.min() >= 0 and scores.max() <= 1 else 0.0
    return float(np.mean((before > threshold) != (after > threshold)))


def _cosine(expected: Array, actual: Array, _: _Others) -> float | None:
    """Return one less the mean cosine similarity of the vectors."""
    before, after = _rows(expected), _rows(actual)
    if expected.dtype.kind != "f" or before.shape[1] == 1:
        return None
    lengths = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
    cosines = np.divide((before * after).sum(1), lengths, out=np.zeros_like(lengths), where=lengths > 0)
    return float(np.mean(np.where((before == after).all(1), 0, 1 - np.minimum(cosines, 1))))


def _ranking(expected: Array, actual: Array, others: _Others) -> float | None:
    """Return the share of the pairs among the highest scores whose order is lost. A new tie counts as half."""
    if expected.dtype.kind != "f":
        return None
    before, after = _rows(expected), _rows(actual)
    if before.shape[1] == 1:
        rivals = others()
        was, now = np.sign(before - rivals), np.sign(after - rivals)
        return float(np.mean(np.abs(now - was)[was != 0]) / 2) if was.any() else None
    shares = []
    for old, new in zip(before, after, strict=True):
        top = np.union1d(np.argsort(-old)[:_TOP_RANKS], np.argsort(-new)[:_TOP_RANKS])
        is_above = old[top, None] > old[top]
        lost = (new[top, None] < new[top]) + (new[top, None] == new[top]) / 2
        shares.append(lost[is_above].mean() if is_above.any() else 0.0)
    return float(np.mean(shares))


def _log_mel(expected: Array, actual: Array, _: _Others) -> float | None:
    """Return the mean distance of two waveforms' mel spectrograms in decibels. Like a listener, it ignores phase."""
    if expected.size < _FRAME or expected.dtype.kind not in "fi":
        return None
    mels = np.log1p(np.fft.rfftfreq(_FRAME, 1 / _SAMPLE_RATE) / 700)
    centres, spacing = np.linspace(0, mels[-1], _BANDS + 2, retstep=True)
    bands = np.maximum(1 - abs(mels[:, None] - centres[1:-1]) / spacing, 0)

    def power(waveform: Array) -> Array:
        frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), _FRAME)[::_HOP]
        return np.asarray(abs(np.fft.rfft(frames * np.hanning(_FRAME))) ** 2 @ bands)

    before, after = power(expected), power(actual)
    floor = _FLOOR * (before.max() or 1.0)
    return float(np.mean(abs(10 * np.log10((after + floor) / (before + floor)))))


class NamedMetric(NamedTuple):
    error: Callable[[Array, Array, _Others], float | None]
    tolerance: float  # the default
    needs: str  # the kind of output that it applies to


METRICS = {
    "top1": NamedMetric(_top1, 0.01, "class scores"),  # one answer in a hundred
    "cosine": NamedMetric(_cosine, 1e-4, "vectors of floats"),  # about a relative error of 1.4%
    "ranking": NamedMetric(_ranking, 0.01, "several different scores, in one sample or over all of them"),
    "log_mel": NamedMetric(_log_mel, 1.0, f"a waveform of at least {_FRAME} samples"),  # 1 dB is barely audible
}
