"""The verdict on one converted model: what was measured, and how that compares with what is allowed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum


class View(StrEnum):
    """Labels for what a finding is about, which ``docs/verdict.md`` explains. Their texts are public."""

    OVERALL = "overall"
    WORST_FEED = "worst feed"
    FILLS = "fill values"
    SCALE = "scale"
    SLICE = "slice"
    VARIATION = "variation"
    CHANGE = "change"
    FLIPS = "flips"
    SIDE = "side"
    TIES = "ties"
    ELEMENTS = "elements"
    METRIC = "metric"
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    """One view of one output or decision."""

    view: View
    subject: str  # the name of the output or the decision
    error: float
    limit: float
    detail: str = ""  # where in the subject, or what went wrong

    @property
    def severity(self) -> float:
        """The error as a multiple of its limit. Up to 1 passes."""
        return math.inf if math.isinf(self.error) else self.error / self.limit


@dataclass
class SubjectErrors:
    """The errors of an output, or of the floats that go into a decision."""

    tolerance: float
    errors: list[float] = field(default_factory=list)  # for each feed
    l2_errors: list[float] = field(default_factory=list)  # the same, without the pieces that hold probabilities
    moved: float = 0.0  # the share of the probability that moves over all feeds, in the worst such piece
    faults: dict[int, str] = field(default_factory=dict)  # by feed: what went wrong beyond any tolerance
    cosines: list[float] = field(default_factory=list)
    same_top: int = 0  # the rows whose largest entry stays in place
    rows: int = 0
    flipped: float = 0  # of its choices, or of an output's integers
    total: int = 0

    @property
    def error(self) -> float:
        return max(root_mean_square(self.l2_errors), self.moved)


@dataclass(frozen=True)
class Verdict:
    feeds: Sequence[int]
    tolerance: float  # the one for outputs that have none of their own
    outputs: Mapping[str, SubjectErrors]
    decisions: Mapping[str, SubjectErrors]
    feed_errors: Sequence[float]  # for each feed, its worst error, or the user's metric
    worst_first: Sequence[int]  # the feeds, by the worst view of each on its own
    error: float
    findings: Sequence[Finding]
    weakest_parts: Sequence[Finding] = ()  # of each output, against a tighter limit that fails nothing
    run_failure: str | None = None  # the runtime's own words, if the model does not load or run
    why_not_loaded: str | None = None  # why the real model could not be tried

    @property
    def worst(self) -> Finding:
        return max(self.findings, key=lambda finding: finding.severity)

    @property
    def needed_tolerance(self) -> float:
        """The least tolerance that passes, if all the other limits grow with it."""
        return math.inf if self.run_failure else self.worst.severity * self.tolerance

    @property
    def squared_error(self) -> float:
        """The sum of the squared severities that are means of squares. Separate roundings add up in it."""
        means = [finding for finding in self.findings if finding.view not in (View.WORST_FEED, View.FLIPS, View.SIDE)]
        return sum(finding.severity * finding.severity for finding in means)

    @property
    def passed(self) -> bool:
        return self.run_failure is None and self.worst.severity <= 1 + 1e-9

    @property
    def doubts(self) -> list[Finding]:
        return [finding for finding in self.weakest_parts if finding.severity > 1]

    def at(self, tolerance: float) -> Verdict:
        """Return the verdict on the same measurements at another tolerance, with all limits scaled alike."""
        if tolerance == self.tolerance:
            return self

        def scaled(findings: Sequence[Finding]) -> list[Finding]:
            return [replace(finding, limit=finding.limit / self.tolerance * tolerance) for finding in findings]

        findings, weakest_parts = scaled(self.findings), scaled(self.weakest_parts)
        return replace(self, tolerance=tolerance, findings=findings, weakest_parts=weakest_parts)


def failed_run(feeds: Sequence[int], tolerance: float, message: str, failing_feed: int | None = None) -> Verdict:
    errors = [math.inf] * len(feeds)
    worst_first = sorted(feeds, key=lambda feed: feed != failing_feed)
    finding = Finding(View.FAULT, "", math.inf, tolerance, message)
    return Verdict(feeds, tolerance, {}, {}, errors, worst_first, math.inf, [finding], run_failure=message)


def root_mean_square(errors: Sequence[float]) -> float:
    return math.hypot(*errors) / math.sqrt(len(errors)) if errors else 0.0
