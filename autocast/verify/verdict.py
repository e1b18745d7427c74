"""The result of verifying one converted model, and the user's criteria that it is judged by.

A ``Verdict`` is a list of findings. Each ``Finding`` is one error with its limit, such as the relative L2 error of the
output "logits" against the tolerance. Its *severity* is the error divided by the limit, and the model passes if no
severity exceeds 1. The built-in limits are all multiples of the tolerance, so one verdict also tells which tolerance
the model would need (``needed_tolerance``), and what the verdict at any other would be (``at``).

The cheapest plan that passes has an error just under the limit, so on fresh data it would fail about every second time.
The search therefore aims lower. ``margin`` says how much lower, from the scatter of the error between the feeds.

``Criteria`` holds the tolerances, the elementwise limits and any metric. ``judge.py`` applies them.
"""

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
from autocast.verify.metrics import METRICS


class View(StrEnum):
    """The kinds of finding, which ``docs/verdict.md`` explains. Their texts appear in reports, and must not change."""

    OVERALL = "overall"  # the relative L2 error over all feeds
    WORST_FEED = "worst feed"  # the same on the one worst feed
    FILLS = "fill values"  # the huge negative values that mask out scores have changed
    SCALE = "scale"  # one of the tensors that were concatenated into the output is off
    SLICE = "slice"  # one channel or column is off
    VARIATION = "variation"  # the error is large against the variation along one axis
    CHANGE = "change"  # the error is large against the change from feed to feed
    FLIPS = "flips"  # discrete results differ, such as those of an ArgMax
    SIDE = "side"  # a probability far from 0.5 has crossed 0.5
    TIES = "ties"  # rounding has made high scores equal
    ELEMENTS = "elements"  # the check of --atol and --rtol
    METRIC = "metric"  # the user's own metric
    FAULT = "fault"  # a new inf or NaN, or another shape


@dataclass(frozen=True)
class Finding:
    """One kind of error of one output or decision, with its limit."""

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
    """The figures that the report gives for an output, or for the floats that go into a decision."""

    tolerance: float
    errors: list[float] = field(default_factory=list)  # for each feed: the L2 error, or the probability that moves
    l2_errors: list[float] = field(default_factory=list)  # the L2 errors alone, which leave out probabilities
    moved: float = 0.0  # for probabilities: the sum of their absolute changes over their sum, on all feeds
    faults: dict[int, str] = field(default_factory=dict)  # by feed: what went wrong beyond any tolerance
    cosines: list[float] = field(default_factory=list)  # for each feed, the cosine similarity to the original
    same_top: int = 0  # how many of the `rows` of class scores keep their top-1 class
    rows: int = 0
    flipped: float = 0  # how many of a decision's `total` results, or of an output's integers, differ
    total: int = 0

    @property
    def error(self) -> float:
        return max(root_mean_square(self.l2_errors), self.moved)


@dataclass(frozen=True)
class Verdict:
    """All that was measured on one converted model."""

    feeds: Sequence[int]  # the indices of the verified feeds
    tolerance: float  # the one for outputs that have none of their own
    outputs: Mapping[str, SubjectErrors]
    decisions: Mapping[str, SubjectErrors]
    feed_errors: Sequence[float]  # for each feed, its worst error, or the user's metric
    worst_first: Sequence[int]  # the feeds, from the one that fails most to the one that fails least
    error: float  # the headline figure: the relative L2 error, the probability that moves, or the metric
    findings: Sequence[Finding]
    weakest_parts: Sequence[Finding] = ()  # each output's worst part, against the limit for a warning
    run_failure: str | None = None  # the runtime's own words, if the model does not load or run
    why_not_loaded: str | None = None  # why the converted model itself, and not its emulation, could not be loaded

    @property
    def worst(self) -> Finding:
        return max(self.findings, key=lambda finding: finding.severity)

    @property
    def needed_tolerance(self) -> float:
        """The least tolerance that passes, if all the other limits grow with it."""
        return math.inf if self.run_failure else self.worst.severity * self.tolerance

    @property
    def squared_error(self) -> float:
        """The sum of the findings' squared severities, in which the effects of separate roundings roughly add up.

        Findings that are maxima or counts do not add up, and are left out.
        """
        averages = [each for each in self.findings if each.view not in (View.WORST_FEED, View.FLIPS, View.SIDE)]
        return sum(finding.severity * finding.severity for finding in averages)

    @property
    def passed(self) -> bool:
        return self.run_failure is None and self.worst.severity <= 1 + 1e-9

    @property
    def accuracy_warnings(self) -> list[Finding]:
        """The parts that are off by more than the tolerance, and the ties among the highest scores."""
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
    """Return the verdict on a model that does not load, or that fails to run on ``failing_feed``."""
    errors = [math.inf] * len(feeds)
    worst_first = sorted(feeds, key=lambda feed: feed != failing_feed)
    finding = Finding(View.FAULT, "", math.inf, tolerance, message)
    return Verdict(feeds, tolerance, {}, {}, errors, worst_first, math.inf, [finding], run_failure=message)


def root_mean_square(errors: Sequence[float]) -> float:
    return math.hypot(*errors) / math.sqrt(len(errors)) if errors else 0.0


# Findings in words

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


def describe(finding: Mapping[str, Any], limit_is: str = "against a limit of") -> str:
    """Return a phrase for a finding, given as the dictionary that a report stores.

    ``limit_is`` introduces the finding's limit. A warning's limit fails no model, so a warning gives it other words.
    """
    view, subject, detail = View(finding["view"]), finding["subject"], finding["detail"]
    if view in (View.FAULT, View.SIDE):
        return f"in '{subject}' {detail}"
    if view is View.ELEMENTS:
        return f"in '{subject}' {detail}, which is {float(finding['error']):.3g} times what --atol and --rtol allow"
    if math.isinf(float(finding["error"])):
        return f"a finite value in '{subject}' becomes inf or NaN, or its shape changes"
    phrase = _PHRASES[view].format(subject=subject, detail=detail, error=f"{float(finding['error']):.3g}")
    return f"{phrase}, {limit_is} {float(finding['limit']):.3g}"


def describe_finding(finding: Finding) -> str:
    return describe(asdict(finding))


# The margin for unseen data

_STANDARD_ERRORS = 2
_FAR_OFF = 2  # chosen: above this severity, the error has causes that a passing plan will not have


def margin(verdict: Verdict) -> float:
    """Return the share of the tolerance that a model may use, if it is to pass on a fresh sample of feeds too.

    The bound is two standard errors, for a sample of the same size.
    It is near 1 for many feeds with much the same error, and about a half where one feed has all of the error.
    """
    squares = [error * error for error in verdict.feed_errors]
    if len(squares) < 2 or not 0 < sum(squares) < math.inf:
        standard_error = 1.0  # relative to the mean. Non-negative numbers can have no larger one
    else:
        standard_error = statistics.stdev(squares) / math.sqrt(len(squares)) / statistics.fmean(squares)
    of_the_difference = math.sqrt(2) * standard_error  # between this sample's mean and another's
    return 1 / math.sqrt(1 + _STANDARD_ERRORS * of_the_difference)


def least_margin(verdicts: Sequence[Verdict]) -> float:
    """Return the margin for the last of a search's verdicts: the strictest among those that nearly pass.

    A plan may be lucky on the worst feeds. Its own errors then scatter less, and its own margin would be too lenient.
    """
    *earlier, last = verdicts
    alike = [verdict for verdict in earlier if verdict.worst.severity <= _FAR_OFF]
    return min(map(margin, [*alike, last]))


def has_margin(verdict: Verdict) -> bool:
    return verdict.passed and verdict.worst.severity <= margin(verdict)


# The user's criteria


@dataclass(frozen=True)
class _Metric:
    """The user's ``--metric``, with checks that turn its mistakes into clear errors."""

    name: str
    function: MetricFunction | None  # None for one of `metrics.METRICS`
    script: Script | None = None  # where the function comes from, if it was given as "script.py:function"

    @staticmethod
    def load(given: MetricFunction | str) -> _Metric:
        if not isinstance(given, str):
            return _Metric(getattr(given, "__name__", type(given).__name__), given)
        if given in METRICS:
            return _Metric(given, None)
        script = script_of(given, default_function="metric")
        assert script is not None  # the option was validated
        with importing_beside(script):
            return _Metric(given, load_function(script, UsageError, "--metric"), script)

    def __call__(
        self, expected: Mapping[str, Any], actual: Mapping[str, Any], feed: Mapping[str, Any], label: str
    ) -> float:
        """Return the error on one feed, which ``label`` names. The function gets copies, which it is free to change."""
        assert self.function is not None
        arguments = [copy.deepcopy(dict(arrays)) for arrays in (expected, actual, feed)]
        try:
            # What the function prints goes to stderr, because stdout carries the summary.
            with redirect_stdout(sys.stderr) if self.script is None else importing_beside(self.script):
                result: Any = self.function(*arguments)
        except SCRIPT_ERRORS as error:
            raise UsageError(
                f"The metric {self.name} raised {type(error).__name__} on {label}: {brief(error)}. "
                "It is called as metric(expected, actual, feed), each a dict of arrays by name."
            ) from error
        is_one_element = hasattr(result, "item") and math.prod(getattr(result, "shape", ())) == 1
        number = result.item() if is_one_element else result
        if not isinstance(number, numbers.Real) or math.isnan(number):
            raise UsageError(
                f"The metric {self.name} returned {result!r:.60} on {label}. "
                "It must return one number: the error, which is 0 for equal outputs."
            )
        return float(number)


_POLYGRAPHY_DEFAULT = 1e-5  # of --atol or --rtol, when only the other is given


@dataclass(frozen=True)
class Criteria:
    """What counts as error, and how much is allowed. The mappings go by output, and "" stands for all others."""

    tolerances: Mapping[str, float]
    atol: Mapping[str, float] = field(default_factory=dict)
    rtol: Mapping[str, float] = field(default_factory=dict)
    metric: _Metric | None = None  # it takes the place of the built-in statistic

    @staticmethod
    def of(options: Options, graph: Graph) -> Criteria:
        named = METRICS.get(options.metric) if isinstance(options.metric, str) else None
        default = {DEFAULT_KEY: options.precision.default_tolerance if named is None else named.tolerance}
        return Criteria(
            default | _by_output(options.tolerance, "--tolerance", graph),
            _by_output(options.atol, "--atol", graph),
            _by_output(options.rtol, "--rtol", graph),
            None if options.metric is None else _Metric.load(options.metric),
        )

    @property
    def tolerance(self) -> float:
        return self.tolerances[DEFAULT_KEY]

    def tolerance_of(self, output: str) -> float:
        return self.tolerances.get(output, self.tolerance)

    def checks_elements_of(self, output: str) -> bool:
        return any(key in limits for key in (output, DEFAULT_KEY) for limits in (self.atol, self.rtol))

    def worst_element(self, output: str, feed: int, expected: Array, actual: Array) -> Finding:
        """Find the element that exceeds its limit most. As in Polygraphy, it fails only beyond both atol and rtol."""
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
    """Return a flag's limits as a mapping, and refuse the name of an output that the model lacks."""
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
