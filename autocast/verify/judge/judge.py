"""Turns a model's outputs on some feeds into a verdict, by the built-in statistic or by the user's metric."""

from __future__ import annotations

import heapq
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from autocast.analysis.outputs import tolerance_of_decisions
from autocast.base.arrays import Outputs
from autocast.emulation.decisions import Replay
from autocast.ir.weights import Array
from autocast.verify.judge.baseline import Baseline
from autocast.verify.judge.criteria import Criteria
from autocast.verify.judge.flips import count_flips
from autocast.verify.judge.tally import PART_MULTIPLE, Tally
from autocast.verify.judge.unpacking import members
from autocast.verify.judge.verdict import Finding, Verdict, View, root_mean_square
from autocast.verify.reference import Reference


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
