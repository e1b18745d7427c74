"""Compares a converted model's outputs with the original's, feed by feed, and gives the ``Verdict``.

A *feed* is the inputs of one run. What is compared comes in four levels, from the largest to the smallest:

- A *subject* is an output of the model, or the float inputs of a decision such as an ArgMax (``decisions.py``).
- A *member* is one tensor of a subject. Only a sequence, or a decision with several inputs, has more than one.
- A *piece* is one of the tensors that the graph packed into a member, such as the boxes in ``Concat(boxes, scores)``.
- A *part* of a piece is one channel, or its variation along one axis, or its change from feed to feed.

``pieces.py`` finds the pieces, and ``statistic.py`` measures their errors. Only *valid* elements count, which are those
that are finite and no mask value in the original. This file gives each error its limit, which makes it a ``Finding``:

- The relative L2 error, in root mean square over the feeds, must be within the tolerance. So must the share of a
  Softmax's or a Sigmoid's probability that moves.
- The worst feed, each part of a piece, the mask values and the flipped decisions must be within ten times that.
- A changed shape, a new inf or NaN, and a probability that crosses 0.5 from far away fail at any tolerance.

A user's metric replaces all three. ``--atol`` and ``--rtol`` add an elementwise check to either.

``Baseline`` holds what depends only on the original, and is measured once. A ``Judge`` is made for each converted
model or trial: ``add`` takes the outputs of one feed, and ``verdict`` sums up. No output is kept in memory.
"""

from __future__ import annotations

import heapq
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from autocast.arrays import Outputs, Shape
from autocast.data.columns import show
from autocast.data.feeds import Feeds
from autocast.errors import UsageError, listing
from autocast.graph.state import state_pairs
from autocast.graph.weights import Array
from autocast.rules.roles import only_stores_an_output, tolerance_of_decisions
from autocast.system import in_background
from autocast.verify import statistic
from autocast.verify.decisions import Decision, Replay
from autocast.verify.metrics import METRICS
from autocast.verify.pieces import Piece, members
from autocast.verify.reference import PieceKey, Reference, Subject
from autocast.verify.statistic import FaultError, Flips, PartError, PieceErrors, PieceScale, relative, valid_elements
from autocast.verify.verdict import Criteria, Finding, SubjectErrors, Verdict, View, root_mean_square

# The limit of a part, as a multiple of the tolerance. In our measurements the parts of sound models stayed below 5
# times the tolerance, and those of broken models exceeded 50 times.
_PART_MULTIPLE = 10
# This number of feeds is enough to tell whether the samples differ, or are one sample with noise.
_FEEDS_FOR_DIVERSITY = 8


class Baseline:
    """The scale of the original's outputs and decisions over the verified feeds, which errors are relative to."""

    def __init__(self, reference: Reference, indices: Sequence[int]) -> None:
        reference.run_missing(indices)
        self._reference = reference
        self._indices = indices
        self._values: dict[str, Array] = {}
        self._input_diversity = _input_diversity(reference.feeds, indices)
        # Planning and loading the converted model use only one core, so another core measures meanwhile.
        self._scales = in_background(lambda: {subject: self._measure(subject) for subject in reference.subjects})

    @property
    def scales(self) -> dict[Subject, dict[PieceKey, PieceScale]]:
        """The scale of each piece that has a valid element on some feed. This waits for the measurement."""
        return self._scales.result()

    def all_values(self, output: str) -> Array:
        """Return the original's values of an output on all the verified feeds, as one vector."""
        if output not in self._values:
            tensors = [each for feed in self._indices for each in self._reference.tensors(feed, output)]
            self._values[output] = np.concatenate([tensor.ravel() for tensor in tensors])
        return self._values[output]

    @cached_property
    def results(self) -> list[str]:
        """The outputs that a named metric reads, which are all but the state that is fed back."""
        graph = self._reference.graph
        state = {pair.output for pair in state_pairs(graph, ())}
        return [name for name in graph.outputs if name not in state] or graph.outputs

    @cached_property
    def minority_shares(self) -> dict[Subject, float]:
        """For each subject, the share of its discrete results that differ from the commonest one."""
        return {subject: statistic.minority_share(self._discrete_results(subject)) for subject in self.scales}

    def why_nothing_to_compare(self) -> str | None:
        """Return why any converted model would pass on this data, or ``None`` if the comparison means something."""
        outputs = self._reference.graph.outputs
        # This stops at the first valid piece, so in the usual case it does not wait for `scales`.
        if any(next(self._valid_pieces(name), None) for name in outputs):
            return None
        tensors = (each for index in self._indices for name in outputs for each in self._reference.tensors(index, name))
        kinds = {tensor.dtype.kind for tensor in tensors if tensor.size}
        if "f" in kinds:
            return "the original gives no finite value on this data, so there is nothing to compare with"
        if kinds or any(self.scales.values()):
            return None
        return "the original's outputs are all empty on this data, so there is nothing to compare with"

    def warnings(self) -> Iterator[str]:
        """Yield warnings about the float outputs that this data does not test."""
        graph = self._reference.graph
        floats = {name: self.scales[name].values() for name in graph.outputs if graph.is_float(name)}
        untested = [name for name, scales in floats.items() if not scales]
        if untested:
            yield f"The original gives no finite value in {listing(untested)} on this data, so that is not verified."
        zeros = [name for name, scales in floats.items() if scales and not any(each.squares for each in scales)]
        if zeros:
            yield f"The original gives only zeros in {listing(zeros)} on this data, so the verdict says little there."

    def _measure(self, subject: Subject) -> dict[PieceKey, PieceScale]:
        scales: dict[PieceKey, PieceScale] = {}
        for feed, key, piece, values, valid in self._valid_pieces(subject):
            if key not in scales:
                scales[key] = PieceScale(piece, self._input_diversity)
            scales[key].add(feed, values, valid)
        for scale in scales.values():
            scale.finish()
        return scales

    def _valid_pieces(self, subject: Subject) -> Iterator[tuple[int, PieceKey, Piece, Array, Array | None]]:
        """Yield, feed by feed, each piece that has valid elements, with its values and the marks of the valid ones."""
        for feed in self._indices:
            tensors = self._reference.tensors(feed, subject)
            for key, unpacked in self._reference.unpack(feed, subject, tensors).items():
                valid = valid_elements(unpacked)
                if unpacked.piece is not None and (valid is None or valid.any()):
                    yield feed, key, unpacked.piece, unpacked.values, valid

    def _discrete_results(self, subject: Subject) -> Iterator[Array]:
        """Yield the original's results of a decision, or the integers and booleans of an output.

        Changed results are counted against the rarer outcome, such as the few detections among many empty cells.
        TopK and filters such as NonZero yield nothing, because their outputs already hold only that rarer outcome.
        """
        for feed in self._indices:
            if isinstance(subject, Decision):
                if not subject.node.operator.is_filter and subject.node.op != "TopK":
                    yield from subject.choices(self._reference.choice(feed, subject))
            elif not self.scales[subject]:
                yield from (each for each in self._reference.tensors(feed, subject) if each.dtype.kind != "f")


def _input_diversity(feeds: Feeds, indices: Sequence[int]) -> float:
    """Return the share of the inputs' variance that lies between the feeds. Inputs are weighted by their sizes.

    It is near 1 for unrelated samples, and near 0 for the frames of a still camera.
    """
    sample = [feeds[index] for index in sorted(indices, key=feeds.fingerprint)[:_FEEDS_FOR_DIVERSITY]]
    first_feed, *others = sample
    if not others:
        return 1.0
    shares, sizes = [], []
    for name, first in first_feed.items():
        if not isinstance(first, np.ndarray) or first.dtype.kind not in "fiu" or not first.size:
            continue
        sizes.append(first.size)
        if any(getattr(feed.get(name), "shape", None) != first.shape for feed in others):
            shares.append(1.0)
            continue
        with np.errstate(all="ignore"):
            # The difference of two independent samples has twice their variance.
            between = statistics.fmean(np.square(feed[name] - first.astype(np.float64)).mean() for feed in others) / 2
            within = first.var(dtype=np.float64)
        shares.append(min(between / within, 1.0) if 0 < within < math.inf else float(between != 0))
    return statistics.fmean(shares, sizes) if sizes else 1.0


class Judge:
    """Judges one converted model.

    Each of the ``replays`` is a decision at which the model was rewired to go on with the original's choice.
    Its ``taps`` name the extra outputs that give the model's own choice, and the floats that went into it.

    With ``in_detail`` it also measures the cosine similarity, the top-1 agreement and the parts of each single feed.
    Only the report and the order of ``Verdict.worst_first`` need those, so a search's trials leave them out.
    """

    def __init__(
        self, reference: Reference, baseline: Baseline, criteria: Criteria, replays: Sequence[Replay], in_detail: bool
    ) -> None:
        self._reference = reference
        self._baseline = baseline
        self._criteria = criteria
        self._severities: dict[int, float] = {}  # by feed: its worst error over the limit, or the metric's value
        self._worst_elements: dict[str, Finding] = {}  # by output, for --atol and --rtol
        graph = reference.graph
        self._outputs = {
            name: _Comparison(name, criteria.tolerance_of(name), reference, baseline, in_detail)
            for name in graph.outputs
        }
        nodes = [replay.decision.node for replay in replays]
        tolerances = tolerance_of_decisions(graph, nodes, criteria.tolerance_of, criteria.tolerance)
        self._decisions = {
            replay: _Comparison(replay.decision, tolerances[replay.decision.node], reference, baseline, in_detail)
            for replay in replays
        }
        self._subjects = [*self._outputs.values(), *self._decisions.values()]

    def add(self, feed: int, outputs: Outputs) -> None:
        """Compare the converted model's outputs on the feed with this index."""
        reference = self._reference
        severities: list[float] = []
        for name, comparison in self._outputs.items():
            expected, actual = reference.tensors(feed, name), members(outputs[name])
            comparison.add(feed, expected, actual)
            if self._criteria.checks_elements_of(name) and feed not in comparison.result.faults:
                severities += self._check_elements(name, feed, expected, actual)
        for (decision, _, taps), comparison in self._decisions.items():
            operands = [decision.operand_values(outputs[name]) for name in taps.operands]
            comparison.add(feed, reference.tensors(feed, decision), operands)
            expected = decision.choices(reference.choice(feed, decision))
            for wanted, found in zip(expected, decision.choices(outputs[taps.choice]), strict=False):
                comparison.add_flips(statistic.count_flips(decision.node, wanted, found))
        if self._criteria.metric is None:
            self._severities[feed] = max(severities + [subject.latest_severity for subject in self._subjects])
        else:
            self._severities[feed] = self._metric_on(feed, outputs)

    def verdict(self) -> Verdict:
        """Return the verdict on all the feeds that were added."""
        tolerance, feeds = self._criteria.tolerance, list(self._severities)
        weakest_parts = []
        if self._criteria.metric is None:
            results = [subject.result for subject in self._subjects]
            feed_errors = list(map(max, zip(*(result.errors for result in results), strict=True)))
            l2_errors = list(map(max, zip(*(result.l2_errors for result in results), strict=True)))
            error = max(root_mean_square(l2_errors), *(result.moved for result in results))
            findings = [*self._first_faults(), *self._overall_and_worst_feed(feeds)]
            findings += [finding for subject in self._subjects for finding in subject.findings()]
            for subject in self._outputs.values():
                weakest_parts += heapq.nlargest(1, subject.possible_warnings(), key=lambda part: part.severity)
        else:
            feed_errors = list(self._severities.values())
            error = math.inf if math.inf in feed_errors else max(statistics.fmean(feed_errors), 0.0)
            findings = [Finding(View.METRIC, self._criteria.metric.name, error, tolerance)]
        findings += self._worst_elements.values()
        outputs = {name: subject.result for name, subject in self._outputs.items()}
        decisions = {subject.name: subject.result for subject in self._decisions.values()}
        # Ties are broken by the feeds' content, so that the order of the user's samples does not matter.
        worst_first = sorted(feeds, key=lambda feed: (-self._severities[feed], self._reference.feeds.fingerprint(feed)))
        return Verdict(feeds, tolerance, outputs, decisions, feed_errors, worst_first, error, findings, weakest_parts)

    def _check_elements(self, name: str, feed: int, expected: list[Array], actual: list[Array]) -> Iterator[float]:
        """Apply ``--atol`` and ``--rtol``. Yield each tensor's severity, and remember the output's worst element."""
        for wanted, found in zip(expected, actual, strict=True):
            if wanted.size and wanted.dtype.kind in "fiu":
                finding = self._criteria.worst_element(name, feed, wanted, found)
                if finding.error > self._worst_elements.setdefault(name, finding).error:
                    self._worst_elements[name] = finding
                yield finding.severity

    def _metric_on(self, feed: int, outputs: Outputs) -> float:
        """Return the user's metric on one feed. An overflow fails the feed without a call of the user's function."""
        reference, metric = self._reference, self._criteria.metric
        assert metric is not None
        expected: dict[str, Any] = {}
        actual: dict[str, Any] = {}
        for name in self._outputs:
            expected[name], actual[name] = reference.tensors(feed, name), members(outputs[name])
            if _count_not_finite(actual[name]) > _count_not_finite(expected[name]):
                return math.inf
            if reference.graph.types.get(name):  # a plain tensor; only a sequence is passed as a list
                expected[name], actual[name] = expected[name][0], actual[name][0]
        if metric.function is None:
            return self._named_metric_on(metric.name, feed, outputs)
        return metric(expected, actual, reference.feeds[feed], reference.feeds.label(feed))

    def _named_metric_on(self, metric: str, feed: int, outputs: Outputs) -> float:
        """Return the error of the worst output that the metric applies to. A changed shape is an infinite error."""
        errors: list[float | None] = []
        for name in self._baseline.results:
            expected, actual = self._reference.tensors(feed, name), members(outputs[name])
            if [each.shape for each in expected] != [each.shape for each in actual]:
                return math.inf
            others = partial(self._baseline.all_values, name)
            for wanted, found in zip(expected, actual, strict=True):
                is_finite = np.isfinite(wanted) if wanted.dtype.kind == "f" else None
                if is_finite is not None and not is_finite.all():  # such as masked logits of minus infinity
                    lowest = wanted.min(where=is_finite, initial=0)
                    wanted, found = np.where(is_finite, wanted, lowest), np.where(is_finite, found, lowest)
                errors.append(METRICS[metric].error(wanted, found, others) if wanted.size else 0.0)
        if all(error is None for error in errors):
            raise UsageError(f"--metric {metric} needs an output with {METRICS[metric].needs}, and the model has none.")
        return max(error or 0.0 for error in errors)

    def _first_faults(self) -> Iterator[Finding]:
        """Yield the first fault of each subject that has any."""
        for subject in self._subjects:
            for feed, fault in list(subject.result.faults.items())[:1]:
                detail = f"{fault} ({self._reference.feeds.label(feed)})"
                yield Finding(View.FAULT, subject.name, math.inf, subject.result.tolerance, detail)

    def _overall_and_worst_feed(self, feeds: Sequence[int]) -> Iterator[Finding]:
        """Yield the two findings that combine all subjects. The arrays have a row per subject and a column per feed.

        Subjects may have different tolerances, so errors are compared as multiples of those. Each feed counts with
        its worst piece of any subject, and the finding is named after the subject that is worst over all feeds.
        """
        tolerances = np.array([min(subject.result.tolerance, sys.float_info.max) for subject in self._subjects])
        errors = np.array([[piece.error for piece in subject.worst_pieces] for subject in self._subjects])
        severities = errors / tolerances[:, None]
        row = int(np.argmax([root_mean_square(of_subject.tolist()) for of_subject in severities]))
        worst = self._subjects[row]
        view, _, where = worst.worst_pieces[errors[row].argmax()]
        overall = root_mean_square(severities.max(axis=0).tolist()) * float(tolerances[row])
        # Probabilities get their own overall finding. If all outputs are such, this one would only say 0.
        if overall or not any(subject.result.moved for subject in self._subjects):
            yield Finding(view, worst.name, overall, worst.result.tolerance, where if view is View.SCALE else "")

        errors = np.array([subject.worst_errors for subject in self._subjects])
        row, column = map(int, np.unravel_index((errors / tolerances[:, None]).argmax(), errors.shape))
        worst, label = self._subjects[row], self._reference.feeds.label(feeds[column])
        yield Finding(View.WORST_FEED, worst.name, float(errors[row, column]), worst.part_limit, label)


class _Comparison:
    """Collects the errors of one subject over the feeds."""

    def __init__(
        self, subject: Subject, tolerance: float, reference: Reference, baseline: Baseline, in_detail: bool
    ) -> None:
        self.name = subject if isinstance(subject, str) else subject.node.name
        self.result = SubjectErrors(tolerance)
        self.part_limit = _PART_MULTIPLE * tolerance
        self.worst_pieces: list[PartError] = []  # for each feed, the piece with the largest relative L2 error
        self.worst_errors: list[float] = []  # that error, or the share of probability that moves if that is larger
        self.latest_severity = 0.0  # the worst error of the latest feed alone, as a multiple of its limit
        self._subject = subject
        self._reference = reference
        self._scales = baseline.scales[subject]
        self._minority_share = baseline.minority_shares[subject]
        self._in_detail = in_detail
        self._pooled: dict[PieceKey, PieceErrors] = {}  # over all feeds so far
        self._mask_error = 0.0
        self._crossing: str | None = None  # describes the latest confident score that crossed one half

    def add(self, feed: int, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        """Compare the subject's tensors on one feed: the members of an output, or the operands of a decision."""
        self.latest_severity = 0.0
        try:
            _require_same_shapes(expected, actual)
            with np.errstate(all="ignore"):
                integer_error = self._compare_integers(expected, actual)
                self._add_pieces(feed, self._compare_floats(feed, expected, actual), integer_error)
        except FaultError as fault:
            self.result.faults[feed] = str(fault)
            self._record_feed(math.inf, PartError(View.OVERALL, math.inf, ""), moved=0.0)

    def add_flips(self, flips: Flips) -> None:
        self.result.flipped += flips.flipped
        self.result.total += flips.total

    def findings(self) -> Iterator[Finding]:
        """Yield the findings over all feeds about the subject's parts, probabilities, masks and flips."""
        for errors in self._pooled.values():
            piece = errors.scale.piece
            yield from (self._finding(part, self.part_limit, piece) for part in errors.worst_parts())
            if piece.is_probability:
                view, where = (View.OVERALL, "") if len(self._pooled) == 1 else (View.SCALE, f"'{piece.value}'")
                yield Finding(view, self.name, errors.moved_share, self.result.tolerance, where)
        if self._crossing is not None:
            yield Finding(View.SIDE, self.name, math.inf, self.part_limit, self._crossing)
        if self._mask_error:
            yield Finding(View.FILLS, self.name, self._mask_error, self.part_limit)
        flips = Flips(self.result.flipped, self.result.total)
        counts = f"{flips.flipped:,.0f} of its {flips.total:,}"
        if isinstance(self._subject, str):
            detail = f"differs in {counts} values"
        elif only_stores_an_output(self._reference.graph, self._subject.node):
            return  # a last rounding to integers, as for 16-bit audio, is often off by one without harm
        else:
            detail = f"makes {counts} choices differently"
        if flips.total:
            yield Finding(View.FLIPS, self.name, flips.rate(self._minority_share), self.part_limit, detail)

    def possible_warnings(self) -> Iterator[Finding]:
        """Yield the stricter checks, which fail no model: parts against the tolerance itself, and tied top scores."""
        for errors in self._pooled.values():
            for part in errors.worst_parts(for_warnings=True):
                yield self._finding(part, self.result.tolerance, errors.scale.piece)
            ties = errors.ties()
            if ties.flipped:
                detail = f"{ties.flipped} of its {ties.total} highest scores"
                yield Finding(View.TIES, self.name, ties.rate(minority_share=1), self.part_limit, detail)

    def _finding(self, part: PartError, limit: float, piece: Piece) -> Finding:
        where = part.where if piece.value == self.name else f"{part.where} of '{piece.value}'".removeprefix(" of ")
        return Finding(part.view, self.name, part.error, limit, where)

    def _compare_integers(self, expected: Sequence[Array], actual: Sequence[Array]) -> float:
        """Count the differences in the tensors that hold no floats, and return the largest share that differs."""
        error = 0.0
        for wanted, found in zip(expected, actual, strict=True):
            if wanted.dtype.kind != "f":
                self.add_flips(Flips(int(np.count_nonzero(wanted != found)), wanted.size))
                error = max(error, statistic.relative_error(wanted, found))
        return error

    def _compare_floats(
        self, feed: int, expected: Sequence[Array], actual: Sequence[Array]
    ) -> dict[PieceKey, PieceErrors]:
        """Return the errors of each piece's valid elements. Its masks and infinities are compared separately."""
        found = self._reference.unpack(feed, self._subject, actual)
        pieces = {}
        for key, wanted in self._reference.unpack(feed, self._subject, expected).items():
            valid, values = valid_elements(wanted), found[key].values
            if valid is not None:
                # After a Gather or a Where, only the `selected` elements belong to this piece.
                is_mask = ~valid if wanted.selected is None else wanted.selected & ~valid
                self._mask_error = max(self._mask_error, statistic.mask_error(wanted.values[is_mask], values[is_mask]))
            if valid is None or valid.any():
                pieces[key] = PieceErrors.of(self._scales[key], wanted.values, values, valid)
                if self._in_detail:
                    self._add_top_1(self._scales[key].piece, wanted.values, values, expected[key.member].shape)
        return pieces

    def _add_pieces(self, feed: int, pieces: dict[PieceKey, PieceErrors], integer_error: float) -> None:
        """Pool one feed's pieces with those of the earlier feeds, and record the feed's own errors."""
        worst_piece = PartError(View.OVERALL, integer_error, "")
        moved = 0.0
        by_member: dict[int, Array] = {}  # the sums of squares of the error, and of the original
        for key, errors in pieces.items():
            scale = errors.scale
            self._pooled.setdefault(key, PieceErrors(scale)).add(errors)
            if errors.crossing is not None:
                before, after = errors.crossing
                label = self._reference.feeds.label(feed)
                self._crossing = f"a confident score changes side, from {before:.2g} to {after:.2g} ({label})"
                self.latest_severity = math.inf
            if scale.piece.is_probability:
                moved = max(moved, errors.moved / scale.probability_sum_on(feed))
                continue
            expected_squares = scale.mean_square_on(feed) * errors.count
            by_member[key.member] = by_member.get(key.member, 0) + np.array([errors.squares, expected_squares])
            error = relative(errors.squares, expected_squares)
            if error > worst_piece.error:
                view = View.OVERALL if len(pieces) == 1 else View.SCALE
                worst_piece = PartError(view, error, f"'{scale.piece.value}'")
        self.result.moved = max((errors.moved_share for errors in self._pooled.values() if errors.moved), default=0.0)
        if self._in_detail:
            self._add_details(list(pieces.values()))
        l2_error = max([integer_error, *(relative(*sums) for sums in by_member.values())])
        self._record_feed(l2_error, worst_piece, moved)

    def _record_feed(self, l2_error: float, worst_piece: PartError, moved: float) -> None:
        self.result.l2_errors.append(l2_error)
        self.result.errors.append(max(l2_error, moved))
        self.worst_pieces.append(worst_piece)
        self.worst_errors.append(max(worst_piece.error, moved))
        self.latest_severity = max(self.latest_severity, self.worst_errors[-1] / self.result.tolerance)

    def _add_top_1(self, piece: Piece, expected: Array, actual: Array, output_shape: Shape) -> None:
        """Count the rows whose highest class stays the same."""
        axis = piece.class_axis
        if axis is None or expected.ndim < -axis or expected.shape[axis] == 1:
            return
        # The axis holds classes only if it reaches the output whole. A KV cache, for one, splits it into heads.
        if expected.shape[axis] in output_shape or piece.sums_to_one:
            same = expected.argmax(axis) == actual.argmax(axis)
            self.result.same_top += int(same.sum())
            self.result.rows += same.size

    def _add_details(self, pieces: Sequence[PieceErrors]) -> None:
        """Let the feed's worst part count towards its severity, and record its cosine similarity."""
        worst = max((part.error for errors in pieces for part in errors.worst_parts()), default=0)
        self.latest_severity = max(self.latest_severity, worst / _PART_MULTIPLE / self.result.tolerance)
        # With actual = expected + error, both the dot product and the norm of actual follow from these sums.
        expected_squares = sum(errors.expected_squares for errors in pieces)
        error_dot_expected = sum(errors.error_dot_expected for errors in pieces)
        actual_squares = expected_squares + 2 * error_dot_expected + sum(errors.squares for errors in pieces)
        if expected_squares > 0 and actual_squares > 0:
            cosine = (expected_squares + error_dot_expected) / math.sqrt(expected_squares) / math.sqrt(actual_squares)
            self.result.cosines.append(min(cosine, 1.0))


def _require_same_shapes(expected: Sequence[Array], actual: Sequence[Array]) -> None:
    if len(expected) != len(actual):
        raise FaultError(f"its length changes from {len(expected)} to {len(actual)}")
    for wanted, found in zip(expected, actual, strict=True):
        if wanted.shape != found.shape:
            raise FaultError(f"its shape changes from {show(wanted.shape)} to {show(found.shape)}")


def _count_not_finite(tensors: Sequence[Array]) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(tensor))) for tensor in tensors if tensor.dtype.kind == "f")
