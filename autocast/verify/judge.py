"""Turns a model's outputs on some feeds into a verdict, by the built-in statistic or by the user's metric."""

from __future__ import annotations

import heapq
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autocast.arrays import Outputs, Shape
from autocast.data.columns import show
from autocast.data.feeds import Feeds
from autocast.errors import listing
from autocast.graph.weights import Array
from autocast.rules.roles import only_stores_an_output, tolerance_of_decisions
from autocast.system import in_background
from autocast.verify.decisions import Decision, Replay
from autocast.verify.pieces import Piece, members
from autocast.verify.reference import PieceKey, Reference, Subject
from autocast.verify.statistic import (
    Errors,
    Fault,
    Flips,
    PartError,
    Signal,
    change_of_fills,
    count_flips,
    flip_rate,
    picks_a_set,
    rarer_share,
    real_elements,
    relative,
    relative_error,
)
from autocast.verify.verdict import Criteria, Finding, SubjectErrors, Verdict, View, root_mean_square

# What the original's outputs and decisions are like over the verified feeds.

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


# Compares one output, or the floats that go into one decision, with the original's, feed by feed.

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


# Turns a model's outputs on some feeds into a verdict, by the built-in statistic or by the user's metric.


class Judge:
    def __init__(
        self, reference: Reference, baseline: Baseline, criteria: Criteria, replays: Sequence[Replay], is_final: bool
    ) -> None:
        self._reference = reference
        self._criteria = criteria
        self._feeds: list[int] = []
        self._severities: list[float] = []
        self._metric_values: list[float] = []
        self._worst_elements: dict[str, Finding] = {}
        graph = reference.graph
        self._outputs = {
            name: Tally(name, criteria.tolerance_of(name), reference, baseline, is_final) for name in graph.outputs
        }
        nodes = [replay.decision.node for replay in replays]
        tolerances = tolerance_of_decisions(graph, nodes, criteria.tolerance_of, criteria.tolerance)
        self._decisions = {
            replay: Tally(replay.decision, tolerances[replay.decision.node], reference, baseline, is_final)
            for replay in replays
        }
        self._tallies = [*self._outputs.values(), *self._decisions.values()]

    def add(self, feed: int, outputs: Outputs) -> None:
        self._feeds.append(feed)
        severities: list[float] = []
        for name, tally in self._outputs.items():
            expected, actual = self._reference.tensors(feed, name), members(outputs[name])
            tally.add(feed, expected, actual)
            if self._criteria.checks_elements_of(name) and feed not in tally.result.faults:
                severities += self._check_elements(name, feed, expected, actual)
        for replay, tally in self._decisions.items():
            self._add_decision(feed, replay, tally, outputs)
        if self._criteria.metric is None:
            self._severities.append(max(severities + [tally.last_severity for tally in self._tallies]))
        else:
            self._metric_values.append(self._metric_on(feed, outputs))
            self._severities.append(self._metric_values[-1])

    def verdict(self) -> Verdict:
        outputs = {name: tally.result for name, tally in self._outputs.items()}
        decisions = {tally.name: tally.result for tally in self._decisions.values()}
        tolerance = self._criteria.tolerance
        weakest = []
        if self._criteria.metric is None:
            feed_errors = list(map(max, zip(*(tally.result.errors for tally in self._tallies), strict=True)))
            l2_errors = list(map(max, zip(*(tally.result.l2_errors for tally in self._tallies), strict=True)))
            error = max(root_mean_square(l2_errors), *(tally.result.moved for tally in self._tallies))
            findings = [*self._faults(), *self._overall_findings()]
            findings += [finding for tally in self._tallies for finding in tally.findings()]
            for tally in self._outputs.values():
                weakest += heapq.nlargest(1, tally.weak_parts(), key=lambda part: part.severity)
        else:
            feed_errors = self._metric_values
            error = math.inf if math.inf in feed_errors else max(statistics.fmean(feed_errors), 0.0)
            findings = [Finding(View.METRIC, self._criteria.metric.name, error, tolerance)]
        findings += self._worst_elements.values()
        severities = dict(zip(self._feeds, self._severities, strict=True))
        fingerprint = self._reference.feeds.fingerprint
        worst_first = sorted(self._feeds, key=lambda feed: (-severities[feed], fingerprint(feed)))
        return Verdict(self._feeds, tolerance, outputs, decisions, feed_errors, worst_first, error, findings, weakest)

    def _add_decision(self, feed: int, replay: Replay, tally: Tally, outputs: Outputs) -> None:
        decision, _, taps = replay
        evidence = [decision.evidence_values(outputs[name]) for name in taps.evidence]
        tally.add(feed, self._reference.tensors(feed, decision), evidence)
        expected = decision.choices(self._reference.choice(feed, decision))
        for wanted, found in zip(expected, decision.choices(outputs[taps.choice]), strict=False):
            tally.add_flips(count_flips(decision.node, wanted, found))

    def _check_elements(self, name: str, feed: int, expected: list[Array], actual: list[Array]) -> Iterator[float]:
        """Keep the output's worst element so far, and yield the severity of each member's."""
        for wanted, found in zip(expected, actual, strict=True):
            if wanted.size and wanted.dtype.kind in "fiu":
                finding = self._criteria.worst_element(name, feed, wanted, found)
                if finding.error > self._worst_elements.setdefault(name, finding).error:
                    self._worst_elements[name] = finding
                yield finding.severity

    def _metric_on(self, feed: int, outputs: Outputs) -> float:
        """An overflow is a failure of the model, so the user's function is spared it."""
        reference, metric = self._reference, self._criteria.metric
        assert metric is not None
        for name in self._outputs:
            if _count_not_finite(members(outputs[name])) > _count_not_finite(reference.tensors(feed, name)):
                return math.inf
        expected: dict[str, Any] = {name: reference.tensors(feed, name) for name in self._outputs}
        actual: dict[str, Any] = {name: members(outputs[name]) for name in self._outputs}
        for tensors in (expected, actual):  # only a sequence is given as a list
            tensors.update({name: tensors[name][0] for name in tensors if reference.graph.types.get(name)})
        return metric(expected, actual, reference.feeds[feed], reference.feeds.label(feed))

    def _faults(self) -> Iterator[Finding]:
        for tally in self._tallies:
            for feed, fault in list(tally.result.faults.items())[:1]:
                detail = f"{fault} ({self._reference.feeds.label(feed)})"
                yield Finding(View.FAULT, tally.name, math.inf, tally.result.tolerance, detail)

    def _overall_findings(self) -> Iterator[Finding]:
        """Each feed counts with its worst piece, where errors are weighed by their tolerances."""
        errors = np.array([[piece.error for piece in tally.piece_errors] for tally in self._tallies])
        tolerances = np.array([min(tally.result.tolerance, sys.float_info.max) for tally in self._tallies])
        shares = errors / tolerances[:, None]

        row = int(np.argmax([root_mean_square(own.tolist()) for own in shares]))
        tally = self._tallies[row]
        view, _, where = tally.piece_errors[errors[row].argmax()]
        overall = root_mean_square(shares.max(axis=0).tolist()) * float(tolerances[row])
        if overall or not any(each.result.moved for each in self._tallies):  # probabilities have their own finding
            yield Finding(view, tally.name, overall, tally.result.tolerance, where if view is View.SCALE else "")

        errors = np.array([tally.worst_errors for tally in self._tallies])
        row, place = map(int, np.unravel_index((errors / tolerances[:, None]).argmax(), errors.shape))
        tally, label = self._tallies[row], self._reference.feeds.label(self._feeds[place])
        limit = PART_MULTIPLE * tally.result.tolerance
        yield Finding(View.WORST_FEED, tally.name, float(errors[row, place]), limit, label)


def _count_not_finite(tensors: Sequence[np.typing.NDArray[np.generic]]) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(tensor))) for tensor in tensors if tensor.dtype.kind == "f")
