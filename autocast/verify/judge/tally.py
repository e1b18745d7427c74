"""Compares one output or one decision with the original's, feed by feed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from autocast.base.arrays import Outputs
from autocast.data.inputs import show
from autocast.emulation.decisions import Replay
from autocast.ir.weights import Array
from autocast.verify.judge.baseline import DecisionBaseline, OutputBaseline
from autocast.verify.judge.criteria import Criteria
from autocast.verify.judge.flips import Flips, count_flips, flip_rate
from autocast.verify.judge.moments import NOTHING, Moments
from autocast.verify.judge.verdict import DecisionErrors, Finding, OutputErrors, View
from autocast.verify.judge.views import ALLOWANCE, allowance, difference, finer_views, relative
from autocast.verify.reference import Reference

_ELEMENTS_AT_ONCE = 1 << 16


class OutputTally:
    """With ``is_final`` it also gathers the figures that only the report and the choice of steering feeds need."""

    def __init__(self, name: str, baseline: OutputBaseline, criteria: Criteria, is_final: bool) -> None:
        self.result = OutputErrors(criteria.tolerance_of(name))
        self.last_severity = 0.0  # of the latest feed on its own
        self._name = name
        self._baseline = baseline
        self._criteria = criteria
        self._is_final = is_final
        self._errors = [NOTHING] * len(baseline.signals)  # for each member, over all feeds
        self._fill_error = 0.0
        self._flips = Flips(0, 0)
        self._worst_element = Finding(View.ELEMENTS, name, 0.0, 1.0)

    def add(self, feed: int, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        self.last_severity = 0.0
        errors = [0.0]
        if len(expected) != len(actual):
            self.result.faults[feed] = f"its length changes from {len(expected)} to {len(actual)}"
        for member, (wanted, found) in enumerate(zip(expected, actual, strict=False)):
            if wanted.shape != found.shape:
                self.result.faults[feed] = f"its shape changes from {show(wanted.shape)} to {show(found.shape)}"
            elif self._baseline.rare_share is None:
                errors.append(self._add_floats(feed, member, wanted, found))
            else:
                errors.append(self._add_integers(wanted, found))
            if feed not in self.result.faults and wanted.dtype.kind in "fiu":
                self._check_elements(feed, wanted, found)
        error = math.inf if feed in self.result.faults else max(errors)
        self.result.errors.append(error)
        self.last_severity = max(self.last_severity, error / self.result.tolerance)

    def findings(self) -> Iterator[Finding]:
        """The finer views, over all feeds."""
        for member, errors in enumerate(self._errors):
            yield from self._finer_findings(member, errors)
        if self._fill_error:
            yield self._finding(View.FILLS, self._fill_error)
        if self._baseline.rare_share is not None:
            detail = f"differs in {self._flips.flipped:,} of its {self._flips.total:,} values"
            yield self._finding(View.FLIPS, flip_rate(self._flips, self._baseline.rare_share), detail)

    def element_findings(self) -> list[Finding]:
        return [self._worst_element] if self._criteria.checks_elements_of(self._name) else []

    def _add_floats(self, feed: int, member: int, expected: Array, actual: Array) -> float:
        signal = self._baseline.signals[member]
        found = difference(expected, actual, signal, feed)
        if found.fault:
            self.result.faults[feed] = found.fault
            return math.inf
        self._errors[member] += found.errors
        self._fill_error = max(self._fill_error, found.fill_error)
        if self._is_final:
            self._add_agreement(expected, actual, signal.feeds[feed].fill_threshold)
            severities = [finding.severity for finding in self._finer_findings(member, found.errors)]
            self.last_severity = max([self.last_severity, *severities])
        # A member of a sequence with few values may be small by chance.
        is_one_of_several = len(self._errors) > 1
        floor = self._baseline.mean_square * 0.25 ** min(signal.pooled.count, 64) if is_one_of_several else 0.0
        return relative(found.errors.mean_square, signal.feed_size(feed, floor))

    def _add_integers(self, expected: Array, actual: Array) -> float:
        differing = int(np.count_nonzero(expected != actual))
        self._flips = Flips(self._flips.flipped + differing, self._flips.total + expected.size)
        return differing / max(expected.size, 1)

    def _check_elements(self, feed: int, expected: Array, actual: Array) -> None:
        if not self._criteria.checks_elements_of(self._name) or not expected.size:
            return
        excess = self._criteria.element_excess(self._name, expected, actual)
        place = np.unravel_index(excess.argmax(), excess.shape)
        self.last_severity = max(self.last_severity, float(excess[place]))
        if excess[place] > self._worst_element.error:
            indices = show(list(map(int, place)))
            detail = f"element {indices} of feed {feed} is {actual[place]:.6g}, not {expected[place]:.6g}"
            self._worst_element = Finding(View.ELEMENTS, self._name, float(excess[place]), 1.0, detail)

    def _add_agreement(self, expected: Array, actual: Array, fill_threshold: float | None) -> None:
        if self._baseline.has_classes and expected.size and expected.ndim:
            same = expected.argmax(-1) == actual.argmax(-1)
            self.result.same_top += int(same.sum())
            self.result.rows += same.size
        if fill_threshold is not None:
            is_real = np.abs(expected) < fill_threshold
            expected, actual = expected[is_real], actual[is_real]
        cosine = _cosine(expected.reshape(-1), actual.reshape(-1))
        if cosine is not None:
            self.result.cosines.append(cosine)

    def _finer_findings(self, member: int, errors: Moments) -> Iterator[Finding]:
        prefix = f"member {member}, " if len(self._errors) > 1 else ""
        for view, error, detail in finer_views(errors, self._baseline.signals[member], self._baseline.has_classes):
            yield self._finding(view, error, prefix + detail)

    def _finding(self, view: View, error: float, detail: str = "") -> Finding:
        return Finding(view, self._name, error, allowance(view, error) * self.result.tolerance, detail)


def _cosine(first: Array, second: Array) -> float | None:
    """From the difference, whose sums keep enough digits in FP32 too."""
    size = along = error = 0.0
    dtype = first.dtype if first.size > _ELEMENTS_AT_ONCE and first.dtype == np.float32 else np.dtype(np.float64)
    with np.errstate(all="ignore"):
        for start in range(0, first.size, _ELEMENTS_AT_ONCE):
            wanted = first[start : start + _ELEMENTS_AT_ONCE].astype(dtype, copy=False)
            off = second[start : start + _ELEMENTS_AT_ONCE] - wanted
            size += float(np.einsum("i,i", wanted, wanted))
            along += float(np.einsum("i,i", wanted, off))
            error += float(np.einsum("i,i", off, off))
    lengths = math.sqrt(size) * math.sqrt(max(size + 2 * along + error, 0.0))
    return min((size + along) / lengths, 1.0) if 0 < lengths < math.inf else None


class DecisionTally:
    def __init__(self, replay: Replay, baseline: DecisionBaseline, reference: Reference, tolerance: float) -> None:
        self.result = DecisionErrors(tolerance)
        self.name = replay.decision.node.name
        self._replay = replay
        self._baseline = baseline
        self._reference = reference

    def add(self, feed: int, outputs: Outputs) -> None:
        decision, _, taps = self._replay
        expected = decision.choices(self._reference.choice(feed, decision))
        for wanted, found in zip(expected, decision.choices(outputs[taps.choice]), strict=False):
            flips = count_flips(decision.node, wanted, found)
            self.result.flipped += flips.flipped
            self.result.total += flips.total

        errors = []
        for number, (signal, name) in enumerate(zip(self._baseline.evidence, taps.evidence, strict=True)):
            wanted = self._reference.evidence(feed, decision, number)
            measured = difference(wanted, decision.evidence_values(outputs[name]), signal, feed)
            # Near a tie the evidence may be near zero, so it is measured against its size over all feeds.
            size = signal.feed_size(feed, floor=signal.pooled.mean_square)
            errors.append(math.inf if measured.fault else relative(measured.errors.mean_square, size))
        self.result.errors.append(max(errors))

    def finding(self) -> Finding:
        flips = Flips(self.result.flipped, self.result.total)
        detail = f"makes {flips.flipped} of its {flips.total} choices differently"
        limit = ALLOWANCE[View.FLIPS] * self.result.tolerance
        return Finding(View.FLIPS, self.name, flip_rate(flips, self._baseline.rare_share), limit, detail)
