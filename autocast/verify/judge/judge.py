"""Turns a model's outputs on some feeds into a verdict, by the built-in views or by the user's metric."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from autocast.analysis.outputs import tolerance_of_decisions
from autocast.base.arrays import Outputs
from autocast.emulation.decisions import Replay
from autocast.verify.judge.baseline import Baseline
from autocast.verify.judge.criteria import Criteria
from autocast.verify.judge.members import members
from autocast.verify.judge.tally import DecisionTally, OutputTally
from autocast.verify.judge.verdict import DecisionErrors, Finding, OutputErrors, Verdict, View, root_mean_square
from autocast.verify.judge.views import ALLOWANCE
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
        self._outputs = {name: OutputTally(name, own, criteria, is_final) for name, own in baseline.outputs.items()}

        nodes = [replay.decision.node for replay in replays]
        tolerances = tolerance_of_decisions(reference.graph, nodes, criteria.tolerance_of, criteria.tolerance)
        self._decisions = [
            DecisionTally(replay, baseline.decisions[replay.decision], reference, tolerances[replay.decision.node])
            for replay in replays
        ]

    def add(self, feed: int, outputs: Outputs) -> None:
        self._feeds.append(feed)
        for name, tally in self._outputs.items():
            tally.add(feed, self._reference.members(feed, name), members(outputs[name]))
        for decision in self._decisions:
            decision.add(feed, outputs)

        if self._criteria.metric is not None:
            self._metric_values.append(self._metric_on(feed, outputs))
            self._severities.append(self._metric_values[-1])
            return
        severities = [tally.last_severity for tally in self._outputs.values()]
        severities += [tally.result.errors[-1] / tally.result.tolerance for tally in self._decisions]
        self._severities.append(max(severities))

    def verdict(self) -> Verdict:
        outputs = {name: tally.result for name, tally in self._outputs.items()}
        decisions = {tally.name: tally.result for tally in self._decisions}
        tolerance = self._criteria.tolerance
        if self._criteria.metric is None:
            subjects: list[tuple[str, OutputErrors | DecisionErrors]] = [*outputs.items(), *decisions.items()]
            feed_errors = [max(errors) for errors in zip(*(result.errors for _, result in subjects), strict=True)]
            error = root_mean_square(feed_errors)
            findings = [*self._faults(), *self._overall_findings(subjects), *self._finer_findings()]
        else:
            feed_errors = self._metric_values
            error = math.inf if math.inf in feed_errors else max(statistics.fmean(feed_errors), 0.0)
            findings = [Finding(View.METRIC, self._criteria.metric.name, error, tolerance)]
        findings += [finding for tally in self._outputs.values() for finding in tally.element_findings()]
        return Verdict(self._feeds, tolerance, outputs, decisions, feed_errors, self._severities, error, findings)

    def _metric_on(self, feed: int, outputs: Outputs) -> float:
        """An overflow is a failure of the model, so the user's function is spared it."""
        reference, metric = self._reference, self._criteria.metric
        assert metric is not None
        for name in self._outputs:
            if _count_not_finite(members(outputs[name])) > _count_not_finite(reference.members(feed, name)):
                return math.inf
        expected: dict[str, Any] = {name: reference.members(feed, name) for name in self._outputs}
        actual: dict[str, Any] = {name: members(outputs[name]) for name in self._outputs}
        for tensors in (expected, actual):  # only a sequence is given as a list
            tensors.update({name: tensors[name][0] for name in tensors if reference.graph.types.get(name)})
        return metric(expected, actual, reference.feeds[feed], reference.feeds.label(feed))

    def _faults(self) -> Iterator[Finding]:
        for name, tally in self._outputs.items():
            for feed, fault in list(tally.result.faults.items())[:1]:
                detail = f"{fault} ({self._reference.feeds.label(feed)})"
                yield Finding(View.FAULT, name, math.inf, tally.result.tolerance, detail)

    def _overall_findings(self, subjects: Sequence[tuple[str, OutputErrors | DecisionErrors]]) -> Iterator[Finding]:
        """Each feed counts with its worst subject, where errors are weighed by their tolerances."""
        errors = np.array([result.errors for _, result in subjects])
        tolerances = np.array([min(result.tolerance, 1e300) for _, result in subjects])
        shares = errors / tolerances[:, None]

        name, result = subjects[int(np.argmax([root_mean_square(row.tolist()) for row in shares]))]
        overall = root_mean_square(shares.max(axis=0).tolist())
        yield Finding(View.OVERALL, name, overall * min(result.tolerance, 1e300), result.tolerance)

        subject, place = np.unravel_index(shares.argmax(), shares.shape)
        name, result = subjects[subject]
        label = self._reference.feeds.label(self._feeds[place])
        yield Finding(View.WORST_FEED, name, result.errors[place], ALLOWANCE[View.WORST_FEED] * result.tolerance, label)

    def _finer_findings(self) -> Iterator[Finding]:
        for tally in self._outputs.values():
            yield from tally.findings()
        for decision in self._decisions:
            yield decision.finding()


def _count_not_finite(tensors: Sequence[np.typing.NDArray[np.generic]]) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(tensor))) for tensor in tensors if tensor.dtype.kind == "f")
