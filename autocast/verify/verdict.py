"""The verdict on one converted model: what was measured, and how that compares with what is allowed."""

from __future__ import annotations

import copy
import math
import numbers
import statistics
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np

from autocast.config import MetricFunction, Options
from autocast.data.columns import show
from autocast.errors import UsageError, brief, listing, suggestion
from autocast.graph.graph import Graph
from autocast.graph.weights import Array
from autocast.parsing import DEFAULT_KEY, SCRIPT_ERRORS, Limits, Script, importing_beside, load_function, script_of

# The verdict on one converted model: what was measured, and how that compares with what is allowed.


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


# Says in words what a finding is, for the log and for the report.

_PHRASES = {
    View.OVERALL: "the error is {error} in '{subject}'",
    View.WORST_FEED: "'{subject}' is off by {error} on {detail}",
    View.FILLS: "the mask values in '{subject}' change by {error}",
    View.SCALE: "the part of '{subject}' that has a scale of its own ({detail}) is off by {error}",
    View.SLICE: "one slice of '{subject}' ({detail}) is off by {error}",
    View.VARIATION: "'{subject}' is off by {error} of its variation ({detail})",
    View.CHANGE: "'{subject}' is off by {error} of how much it changes from feed to feed",
    View.FLIPS: "'{subject}' {detail}, which is {error} of the rarer outcome",
    View.TIES: "in '{subject}' {detail} become ties, a rate of {error}",
    View.METRIC: "the metric {subject} is {error}",
}


def describe(finding: Mapping[str, Any]) -> str:
    """The words for a finding as a report stores it."""
    view, subject, detail = View(finding["view"]), finding["subject"], finding["detail"]
    if view in (View.FAULT, View.SIDE):
        return f"in '{subject}' {detail}"
    if view is View.ELEMENTS:
        return f"in '{subject}' {detail}, which is {float(finding['error']):.3g} times what --atol and --rtol allow"
    if math.isinf(float(finding["error"])):
        return f"a finite value in '{subject}' becomes inf or NaN, or its shape changes"
    phrase = _PHRASES[view].format(subject=subject, detail=detail, error=f"{float(finding['error']):.3g}")
    return f"{phrase}, against a limit of {float(finding['limit']):.3g}"


def describe_finding(finding: Finding) -> str:
    return describe(asdict(finding))


# How far below the tolerance a verdict must be, to leave room for data that calibration never saw.

_STANDARD_ERRORS = 2
FAR_OFF = 2  # chosen: above this severity, the error has causes that a passing plan will not have


def margin(verdict: Verdict) -> float:
    """The share of the tolerance at which as many other feeds would still pass, by a confidence bound.

    It is near 1 for many feeds with much the same error, and about a half where one feed has all of it.
    """
    squares = [error * error for error in verdict.feed_errors]
    if len(squares) < 2 or not 0 < sum(squares) < math.inf:
        relative_error = 1.0  # the most that the mean of numbers of one sign can have
    else:
        relative_error = statistics.stdev(squares) / math.sqrt(len(squares)) / statistics.fmean(squares)
    of_the_difference = math.sqrt(2) * relative_error
    return 1 / math.sqrt(1 + _STANDARD_ERRORS * of_the_difference)


def least_margin(verdicts: Sequence[Verdict]) -> float:
    """The margin for the last of a search's plans. One that is lucky on the worst feeds also hides their scatter."""
    *earlier, last = verdicts
    alike = [verdict for verdict in earlier if verdict.worst.severity <= FAR_OFF]
    return min(map(margin, [*alike, last]))


def has_margin(verdict: Verdict) -> bool:
    return verdict.passed and verdict.worst.severity <= margin(verdict)


# The user's own measure of error.


@dataclass(frozen=True)
class Metric:
    name: str
    function: MetricFunction
    script: Script | None = None

    def __call__(
        self, expected: Mapping[str, Any], actual: Mapping[str, Any], feed: Mapping[str, Any], label: str
    ) -> float:
        """The error on one feed, which ``label`` names. The function gets copies, which it is free to change."""
        arguments = [copy.deepcopy(dict(arrays)) for arrays in (expected, actual, feed)]
        try:
            # stdout is for the summary.
            with redirect_stdout(sys.stderr) if self.script is None else importing_beside(self.script):
                result = self.function(*arguments)
        except SCRIPT_ERRORS as error:
            raise UsageError(
                f"The metric {self.name} raised {type(error).__name__} on {label}: {brief(error)}. "
                "It is called as metric(expected, actual, feed), each a dict of arrays by name."
            ) from error
        number = _as_number(result)
        if math.isnan(number):
            raise UsageError(
                f"The metric {self.name} returned {result!r:.60} on {label}. "
                "It must return one number: the error, which is 0 for equal outputs."
            )
        return number


def load_metric(given: MetricFunction | str) -> Metric:
    if not isinstance(given, str):
        return Metric(getattr(given, "__name__", type(given).__name__), given)
    script = script_of(given, default_function="metric")
    assert script is not None  # the option's check has seen to it
    with importing_beside(script):
        return Metric(given, load_function(script, UsageError, "--metric"), script)


def _as_number(result: object) -> float:
    """NaN for anything but one real number, which may come as an array or a tensor."""
    if hasattr(result, "item") and math.prod(getattr(result, "shape", ())) == 1:
        result = result.item()
    return float(result) if isinstance(result, numbers.Real | np.bool_) else math.nan


# The criteria: what counts as error, and how much of it is allowed.

_POLYGRAPHY_DEFAULT = 1e-5


@dataclass(frozen=True)
class Criteria:
    """Each mapping goes by output name, and its key "" stands for the other outputs."""

    tolerances: Mapping[str, float]
    atol: Mapping[str, float] = field(default_factory=dict)
    rtol: Mapping[str, float] = field(default_factory=dict)
    metric: Metric | None = None  # it takes the place of the built-in statistic

    @staticmethod
    def of(options: Options, graph: Graph) -> Criteria:
        default = {DEFAULT_KEY: options.precision.default_tolerance}
        return Criteria(
            default | _by_output(options.tolerance, "--tolerance", graph),
            _by_output(options.atol, "--atol", graph),
            _by_output(options.rtol, "--rtol", graph),
            None if options.metric is None else load_metric(options.metric),
        )

    @property
    def tolerance(self) -> float:
        return self.tolerances[DEFAULT_KEY]

    def tolerance_of(self, output: str) -> float:
        return self.tolerances.get(output, self.tolerance)

    def checks_elements_of(self, output: str) -> bool:
        return any(key in limits for key in (output, DEFAULT_KEY) for limits in (self.atol, self.rtol))

    def worst_element(self, output: str, feed: int, expected: Array, actual: Array) -> Finding:
        """The element that is off by most times its limit. As in Polygraphy, it fails only beyond both limits."""
        atol = self.atol.get(output, self.atol.get(DEFAULT_KEY, _POLYGRAPHY_DEFAULT))
        rtol = self.rtol.get(output, self.rtol.get(DEFAULT_KEY, _POLYGRAPHY_DEFAULT))
        expected = expected.astype(np.float64)
        with np.errstate(all="ignore"):
            excess = np.abs(actual - expected) / np.maximum(atol, rtol * np.abs(expected))
        excess = np.where((actual == expected) | ~np.isfinite(expected), 0.0, excess)  # the faults cover inf and NaN
        place = np.unravel_index(excess.argmax(), excess.shape)
        detail = (
            f"element {show(list(map(int, place)))} of feed {feed} is {actual[place]:.6g}, not {expected[place]:.6g}"
        )
        return Finding(View.ELEMENTS, output, float(excess[place]), 1.0, detail)


def _by_output(limits: Limits | None, flag: str, graph: Graph) -> dict[str, float]:
    if limits is None:
        return {}
    if not isinstance(limits, Mapping):
        return {DEFAULT_KEY: limits}
    for name in limits:
        if name != DEFAULT_KEY and name not in graph.outputs:
            raise UsageError(
                f"{flag}: the model has no output '{name}'. It gives {listing(graph.outputs, 20)}."
                + suggestion(name, graph.outputs)
            )
    return dict(limits)
