"""What each kind of model is for, as one figure. A relative error can be small while the answers are wrong.

Each function takes, for each feed, the original's outputs and the converted model's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

Runs = Sequence[Sequence[np.ndarray]]

_CONFIDENT = 0.5
_FRAME, _HOP, _BANDS, _SAMPLE_RATE = 1024, 256, 80, 22_050


def top1(expected: Runs, actual: Runs) -> str:
    """The share of answers or next tokens that stay the same."""
    same = [(a[0].argmax(-1) == b[0].argmax(-1)).reshape(-1) for a, b in zip(expected, actual, strict=True)]
    return f"top-1 {np.concatenate(same).mean():.1%}"


def cosine(expected: Runs, actual: Runs) -> str:
    """The least cosine similarity of any token's embedding, once the mean embedding is taken out."""
    want, got = (np.concatenate([run[0].reshape(-1, run[0].shape[-1]) for run in runs]) for runs in (expected, actual))
    mean = want.mean(0, dtype=np.float64)
    want, got = want - mean, got - mean
    cosines = (want * got).sum(1) / (np.linalg.norm(want, axis=1) * np.linalg.norm(got, axis=1))
    return f"cosine {cosines.min():.4f}"


def iou(expected: Runs, actual: Runs) -> str:
    """The mean overlap of DETR's confident boxes with the same queries' boxes. Another class counts as none."""
    overlaps = []
    for (logits, boxes), (new_logits, new_boxes) in zip(expected, actual, strict=True):
        scores = np.exp(logits - logits.max(-1, keepdims=True))
        is_confident = (scores / scores.sum(-1, keepdims=True))[..., :-1].max(-1) > _CONFIDENT
        has_same_class = logits.argmax(-1) == new_logits.argmax(-1)
        overlaps.append((_overlap(boxes, new_boxes) * has_same_class)[is_confident])
    return f"IoU {np.concatenate(overlaps).mean():.3f}"


def log_mel(expected: Runs, actual: Runs) -> str:
    """The mean distance between the log-mel spectrograms, in decibels."""
    pairs = [(a[0].reshape(-1), b[0].reshape(-1)) for a, b in zip(expected, actual, strict=True)]
    if any(len(a) != len(b) for a, b in pairs):
        return "wrong length"
    return f"log-mel {np.mean([np.abs(_decibels(a) - _decibels(b)).mean() for a, b in pairs]):.2f} dB"


TASKS: dict[str, Callable[[Runs, Runs], str]] = {task.__name__: task for task in (top1, cosine, iou, log_mel)}


def _overlap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union, of boxes given as a centre and a size."""
    start = np.maximum(first[..., :2] - first[..., 2:] / 2, second[..., :2] - second[..., 2:] / 2)
    end = np.minimum(first[..., :2] + first[..., 2:] / 2, second[..., :2] + second[..., 2:] / 2)
    shared = np.maximum(end - start, 0).prod(-1)
    return shared / (first[..., 2:].prod(-1) + second[..., 2:].prod(-1) - shared)


def _decibels(waveform: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(waveform, _FRAME)[::_HOP] * np.hanning(_FRAME)
    power = np.abs(np.fft.rfft(frames)) ** 2
    mels = np.log1p(np.fft.rfftfreq(_FRAME, 1 / _SAMPLE_RATE) / 700)
    centres, spacing = np.linspace(0, mels[-1], _BANDS + 2, retstep=True)
    bands = np.maximum(1 - np.abs(mels[:, None] - centres[1:-1]) / spacing, 0)
    return 10 * np.log10(power @ bands + 1e-5)
