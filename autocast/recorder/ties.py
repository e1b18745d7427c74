"""Finds near ties between the highest scores of an output, and decides them as the original model did.

A generator feeds its best token back as an input. If its two best scores are almost equal, any rounding may pick the
other token, and all later text then differs although the model is sound. So the run on the originals notes its near
ties, and a later run on the converted models gets the original's choice there. The rest of the text is then comparable.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

MASK_LEVEL = -9000.0  # exporters mask a score with -10,000 or less
_TOP_SCORES = 8  # chosen: these identify a row in another run, whatever the order of the calls
_CONTENDERS = 3  # chosen: the converted model's two best entries are almost always among the original's three best
_MOST_ROWS = 4096  # chosen: the last rows of an output, which bounds the work on a feature map


class Tie(NamedTuple):
    """The highest scores of one row of an output, in descending order."""

    indices: list[int]
    scores: list[float]

    @property
    def margin(self) -> float:
        return self.scores[0] - self.scores[1]

    @property
    def size(self) -> float:
        return max(map(abs, self.scores))


def near_ties(output: Any, tolerance: float) -> Iterator[tuple[Any, Tie]]:
    """Yield each row along the last axis whose two best scores could change places by moving within the tolerance."""
    if output.ndim == 0 or output.shape[-1] < 2 or not output.size:
        return
    rows = output.reshape(-1, output.shape[-1])[-_MOST_ROWS:]
    count = min(_TOP_SCORES, rows.shape[1])
    indices = np.argpartition(rows, -count)[:, -count:]
    scores = np.take_along_axis(rows, indices, 1).astype(float)
    order = np.lexsort((indices, -scores))  # among equal scores, argmax picks the first
    indices = np.take_along_axis(indices, order, 1)
    scores = np.take_along_axis(scores, order, 1)
    is_real = np.isfinite(scores) & (scores > MASK_LEVEL)
    scores = np.where(is_real, scores, 0)
    is_close = scores[:, 0] - scores[:, 1] < 2 * tolerance * np.abs(scores).max(1)
    for number in np.flatnonzero(is_close & is_real[:, 0] & is_real[:, 1]):
        real = is_real[number]
        yield rows[number], Tie(indices[number, real].tolist(), scores[number, real].tolist())


class OriginalTies:
    """The near ties that the original had in one output."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_pair: dict[frozenset[int], list[Tie]] = defaultdict(list)

    def add(self, tie: Tie) -> None:
        for pair in itertools.combinations(tie.indices[:_CONTENDERS], 2):
            self._by_pair[frozenset(pair)].append(tie)

    def decide(self, output: Any) -> Iterator[Tie]:
        """Let the original's choice win each near tie in ``output``, in place, and yield the ties that change."""
        # The converted model's margin may be the original's plus the errors of both scores.
        for row, own in near_ties(output, 2 * self._tolerance):
            candidates = self._by_pair.get(frozenset(own.indices[:2]), [])
            errors = [np.abs(row[tie.indices] - np.array(tie.scores)).max() / tie.size for tie in candidates]
            if not errors or min(errors) > self._tolerance:
                continue
            original = candidates[int(np.argmin(errors))]
            winner, own_winner = original.indices[0], int(row.argmax())
            if winner != own_winner:
                row[winner] = np.nextafter(row[own_winner], row.dtype.type(np.inf))
                yield original
