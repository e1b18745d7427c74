"""Compares one output, or the floats that go into one decision, with the original's, feed by feed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autocast.analysis.outputs import only_stores_an_output
from autocast.analysis.pieces import Piece
from autocast.base.arrays import Shape
from autocast.data.inputs import show
from autocast.ir.weights import Array
from autocast.verify.judge.baseline import Baseline
from autocast.verify.judge.flips import Flips, flip_rate
from autocast.verify.judge.parts import Errors, Fault, PartError, change_of_fills, relative, relative_error
from autocast.verify.judge.signal import real_elements
from autocast.verify.judge.verdict import Finding, SubjectErrors, View
from autocast.verify.reference import PieceKey, Reference, Subject

PART_MULTIPLE = 10  # of the tolerance. Measured: parts of sound models stay below 5, and those of broken ones pass 50


class _FeedErrors(NamedTuple):
    of_worst_member: float  # relative L2 errors, which leave probabilities out
    of_worst_piece: PartError
    moved: float  # the share of the probability that moves, in the worst piece that holds probabilities


class Tally:
    """With ``is_final`` it also gathers the figures that only the report and the choice of steering feeds need."""

    def __init__(
        self, subject: Subject, tolerance: float, reference: Reference, baseline: Baseline, is_final: bool
    ) -> None:
        self.name = subject if isinstance(subject, str) else subject.node.name
        self.result = SubjectErrors(tolerance)
        self.piece_errors: list[PartError] = []  # for each feed, the relative L2 error of its worst piece
        self.worst_errors: list[float] = []  # the same, or the share of its probability that moves if that is more
        self.last_severity = 0.0  # of the latest feed on its own
        self._subject = subject
        self._reference = reference
        self._signals = baseline.signals[subject]
        self._rare_share = baseline.rare_shares[subject]
        self._is_final = is_final
        self._pooled: dict[PieceKey, Errors] = {}
        self._fill_error = 0.0
        self._changed_side: str | None = None

    def add(self, feed: int, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        self.last_severity = 0.0
        try:
            _require_same_shapes(expected, actual)
            with np.errstate(all="ignore"):
                error, worst_piece, moved = self._compare(feed, expected, actual)
        except Fault as fault:
            self.result.faults[feed] = str(fault)
            error, worst_piece, moved = math.inf, PartError(View.OVERALL, math.inf, ""), 0.0
        self.result.l2_errors.append(error)
        self.result.errors.append(max(error, moved))
        self.piece_errors.append(worst_piece)
        self.worst_errors.append(max(worst_piece.error, moved))
        self.last_severity = max(self.last_severity, self.worst_errors[-1] / self.result.tolerance)

    def add_flips(self, flips: Flips) -> None:
        self.result.flipped += flips.flipped
        self.result.total += flips.total

    def findings(self) -> Iterator[Finding]:
        """The parts, the fills and the flips, over all feeds."""
        limit = PART_MULTIPLE * self.result.tolerance
        for errors in self._pooled.values():
            yield from (self._finding(part, limit, errors.signal.piece) for part in errors.parts())
            if errors.signal.piece.is_probability:
                view = View.OVERALL if len(self._pooled) == 1 else View.SCALE
                where = f"'{errors.signal.piece.value}'" if view is View.SCALE else ""
                yield Finding(view, self.name, errors.moved_share, self.result.tolerance, where)
        if self._changed_side is not None:
            yield Finding(View.SIDE, self.name, math.inf, limit, self._changed_side)
        if self._fill_error:
            yield Finding(View.FILLS, self.name, self._fill_error, limit)
        flips = Flips(self.result.flipped, self.result.total)
        counts = f"{flips.flipped:,.0f} of its {flips.total:,}"
        if isinstance(self._subject, str):
            detail = f"differs in {counts} values"
        elif only_stores_an_output(self._reference.graph, self._subject.node):
            return
        else:
            detail = f"makes {counts} choices differently"
        if flips.total:
            yield Finding(View.FLIPS, self.name, flip_rate(flips, self._rare_share), limit, detail)

    def weak_parts(self) -> Iterator[Finding]:
        """Yield the parts against the tolerance itself, and the ties among the highest scores."""
        for errors in self._pooled.values():
            parts = errors.parts(for_doubts=True)
            yield from (self._finding(part, self.result.tolerance, errors.signal.piece) for part in parts)
            ties, limit = errors.ties(), PART_MULTIPLE * self.result.tolerance
            if ties.flipped:
                detail = f"{ties.flipped} of its {ties.total} highest scores"
                yield Finding(View.TIES, self.name, flip_rate(ties, 1), limit, detail)

    def _finding(self, part: PartError, limit: float, piece: Piece) -> Finding:
        where = part.where if piece.value == self.name else f"{part.where} of '{piece.value}'".removeprefix(" of ")
        return Finding(part.view, self.name, part.error, limit, where)

    def _compare(self, feed: int, expected: Sequence[Array], actual: Sequence[Array]) -> _FeedErrors:
        error = moved = 0.0
        for wanted, found in zip(expected, actual, strict=True):
            if wanted.dtype.kind != "f":
                self.add_flips(Flips(int(np.count_nonzero(wanted != found)), wanted.size))
                error = max(error, relative_error(wanted, found))

        worst = PartError(View.OVERALL, error, "")
        by_member: dict[int, Array] = {}  # the squares of the error, and the size that they are measured against
        pieces = self._compare_pieces(feed, expected, actual)
        for key, errors in pieces.items():
            self._pooled.setdefault(key, Errors(errors.signal)).add(errors)
            if errors.signal.piece.is_probability:
                moved = max(moved, errors.moved / errors.signal.mass_on(feed))
                self._note_change_of_side(feed, errors)
                continue
            size = errors.signal.size_on(feed) * errors.count
            by_member[key.member] = by_member.get(key.member, 0) + np.array([errors.squares, size])
            if relative(errors.squares, size) > worst.error:
                view = View.OVERALL if len(pieces) == 1 else View.SCALE
                worst = PartError(view, relative(errors.squares, size), f"'{errors.signal.piece.value}'")
        self.result.moved = max((errors.moved_share for errors in self._pooled.values() if errors.moved), default=0.0)
        if self._is_final:
            self._add_figures(list(pieces.values()))
        return _FeedErrors(max([error, *(relative(*sums) for sums in by_member.values())]), worst, moved)

    def _note_change_of_side(self, feed: int, errors: Errors) -> None:
        if errors.changed_side is not None:
            before, after = errors.changed_side
            label = self._reference.feeds.label(feed)
            self._changed_side = f"a confident score changes side, from {before:.2g} to {after:.2g} ({label})"
            self.last_severity = math.inf

    def _compare_pieces(self, feed: int, expected: Sequence[Array], actual: Sequence[Array]) -> dict[PieceKey, Errors]:
        found = self._reference.unpack(feed, self._subject, actual)
        pieces = {}
        for key, wanted in self._reference.unpack(feed, self._subject, expected).items():
            real, values = real_elements(wanted), found[key].values
            if real is not None:
                is_fill = ~real if wanted.own is None else wanted.own & ~real
                self._fill_error = max(self._fill_error, change_of_fills(wanted.values[is_fill], values[is_fill]))
            if real is None or real.any():
                pieces[key] = Errors.of(self._signals[key], wanted.values, values, real)
                if self._is_final:
                    self._add_top_1(self._signals[key].piece, wanted.values, values, expected[key.member].shape)
        return pieces

    def _add_top_1(self, piece: Piece, expected: Array, actual: Array, output_shape: Shape) -> None:
        """Features that packaging splits or merges, as into the heads of a cache, are no classes."""
        axis = piece.class_axis
        if axis is None or expected.ndim < -axis or expected.shape[axis] == 1:
            return
        if expected.shape[axis] in output_shape or piece.sums_to_one:
            same = expected.argmax(axis) == actual.argmax(axis)
            self.result.same_top += int(same.sum())
            self.result.rows += same.size

    def _add_figures(self, pieces: Sequence[Errors]) -> None:
        """Note the feed's worst part, and its cosine similarity."""
        worst = max((part.error for errors in pieces for part in errors.parts()), default=0)
        self.last_severity = max(self.last_severity, worst / PART_MULTIPLE / self.result.tolerance)
        size = sum(errors.squares_of_original for errors in pieces)
        overlap = sum(errors.overlap for errors in pieces)
        size_of_result = size + 2 * overlap + sum(errors.squares for errors in pieces)
        if size > 0 and size_of_result > 0:
            self.result.cosines.append(min((size + overlap) / math.sqrt(size) / math.sqrt(size_of_result), 1.0))


def _require_same_shapes(expected: Sequence[Array], actual: Sequence[Array]) -> None:
    if len(expected) != len(actual):
        raise Fault(f"its length changes from {len(expected)} to {len(actual)}")
    for wanted, found in zip(expected, actual, strict=True):
        if wanted.shape != found.shape:
            raise Fault(f"its shape changes from {show(wanted.shape)} to {show(found.shape)}")
