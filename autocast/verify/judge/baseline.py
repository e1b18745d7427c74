"""What the original's outputs and decisions are like over the verified feeds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autocast.analysis.pieces import Piece
from autocast.base.errors import listing
from autocast.base.threads import in_background
from autocast.data.feeds import Feeds
from autocast.emulation.decisions import Decision
from autocast.ir.weights import Array
from autocast.verify.judge.flips import picks_a_set, rarer_share
from autocast.verify.judge.signal import Signal, real_elements
from autocast.verify.reference import PieceKey, Reference, Subject

_FEEDS_TO_COMPARE = 8  # enough to tell samples from one sample with noise


class _SeenPiece(NamedTuple):
    feed: int
    key: PieceKey
    piece: Piece
    values: Array
    real: Array | None


class Baseline:
    def __init__(self, reference: Reference, indices: Sequence[int]) -> None:
        reference.run_missing(indices)
        self._reference = reference
        self._indices = indices
        self._diversity = _diversity(reference.feeds, indices)
        # Planning and loading a model take one core, so the other measures meanwhile.
        self._signals = in_background(lambda: {subject: self._measure(subject) for subject in reference.subjects})

    @property
    def signals(self) -> dict[Subject, dict[PieceKey, Signal]]:
        return self._signals.result()

    @cached_property
    def rare_shares(self) -> dict[Subject, float]:
        """The share of each subject's choices that are not the commonest outcome."""
        return {subject: rarer_share(self._choices(subject)) for subject in self._reference.subjects}

    def why_nothing_to_compare(self) -> str | None:
        """Why any model would pass, if that is so."""
        outputs = self._reference.graph.outputs
        if any(next(self._pieces(name), None) for name in outputs):
            return None
        tensors = (each for index in self._indices for name in outputs for each in self._reference.tensors(index, name))
        kinds = {tensor.dtype.kind for tensor in tensors if tensor.size}
        if "f" in kinds:
            return "the original gives no finite value on this data, so there is nothing to compare with"
        if kinds or any(self.signals.values()):
            return None
        return "the original's outputs are all empty on this data, so there is nothing to compare with"

    def warnings(self) -> Iterator[str]:
        """Warnings about the outputs that this data does not test."""
        graph = self._reference.graph
        floats = {name: self.signals[name].values() for name in graph.outputs if graph.is_float(name)}
        untested = [name for name, signals in floats.items() if not signals]
        if untested:
            yield f"The original gives no finite value in {listing(untested)} on this data, so that is not verified."
        zeros = [name for name, signals in floats.items() if signals and not any(each.squares for each in signals)]
        if zeros:
            yield f"The original gives only zeros in {listing(zeros)} on this data, so the verdict says little there."

    def _measure(self, subject: Subject) -> dict[PieceKey, Signal]:
        signals: dict[PieceKey, Signal] = {}
        for index, key, piece, values, real in self._pieces(subject):
            if key not in signals:
                signals[key] = Signal(piece, self._diversity)
            signals[key].add(index, values, real)
        for signal in signals.values():
            signal.finish()
        return signals

    def _pieces(self, subject: Subject) -> Iterator[_SeenPiece]:
        """Those that hold real elements, on each feed in turn."""
        for index in self._indices:
            tensors = self._reference.tensors(index, subject)
            for key, unpacked in self._reference.unpack(index, subject, tensors).items():
                real = real_elements(unpacked)
                if unpacked.piece is not None and (real is None or real.any()):
                    yield _SeenPiece(index, key, unpacked.piece, unpacked.values, real)

    def _choices(self, subject: Subject) -> Iterator[Array]:
        for index in self._indices:
            if isinstance(subject, Decision) and not picks_a_set(subject.node):
                yield from subject.choices(self._reference.choice(index, subject))
            elif isinstance(subject, str) and not self.signals[subject]:
                yield from (each for each in self._reference.tensors(index, subject) if each.dtype.kind != "f")


def _diversity(feeds: Feeds, indices: Sequence[int]) -> float:
    """The share of the inputs' variance that lies between the feeds: near 0 for the frames of a still camera."""
    some = [feeds[index] for index in sorted(indices, key=feeds.fingerprint)[:_FEEDS_TO_COMPARE]]
    if len(some) == 1:
        return 1.0
    shares, sizes = [], []
    for name, first in some[0].items():
        if not isinstance(first, np.ndarray) or first.dtype.kind not in "fiu" or not first.size:
            continue
        sizes.append(first.size)
        if any(getattr(feed.get(name), "shape", None) != first.shape for feed in some):
            shares.append(1.0)
            continue
        with np.errstate(all="ignore"):
            between = statistics.fmean(np.square(feed[name] - first.astype(np.float64)).mean() for feed in some[1:]) / 2
            within = first.var(dtype=np.float64)
        shares.append(min(between / within, 1.0) if 0 < within < math.inf else float(between != 0))
    return statistics.fmean(shares, sizes) if sizes else 1.0
