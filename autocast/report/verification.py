"""The report's verdict, and the measurements behind it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict

from autocast.analysis.state import state_pairs
from autocast.base.log import warn
from autocast.data.feeds import Feeds
from autocast.ir.graph import Graph
from autocast.report.record import Section
from autocast.verify.divergence import Divergence
from autocast.verify.runners import Emulator, Runner
from autocast.verify.timing import measure_times
from autocast.verify.verdict import Finding, OutputErrors, Verdict, View, root_mean_square
from autocast.verify.verifier import Verifier

_MOST_FINDINGS = 50


def unverified(why: str, tolerance: float) -> Section:
    return {"passed": None, "error": None, "tolerance": tolerance, "not_verified": why, "verification": None}


def verified(
    verdict: Verdict,
    verifier: Verifier,
    converted: Graph,
    given_states: Sequence[str],
    reachable_tolerance: float | None = None,
    divergence: Divergence | None = None,
) -> Section:
    """``reachable_tolerance`` is that of the most accurate plan that was tried, if that is another."""
    feeds = verifier.reference.feeds
    metric = verifier.criteria.metric
    if metric is not None and verdict.feed_errors and statistics.fmean(verdict.feed_errors) < -verdict.tolerance:
        warn(
            f"The metric {metric.name} is negative, which passes. It must be larger for worse outputs: check its sign."
        )
    times = None if verdict.run_failure else measure_times(verifier, converted)
    details = {
        "method": verifier.runner.name,
        "accumulation": _accumulation(verifier.runner),
        "with_fp16_accumulators": verifier.error_with_fp16_accumulators(converted) if verdict.passed else None,
        "measured_seconds": None if times is None else times._asdict(),
        "reference": str(verifier.reference.backend),
        "random_inputs": feeds.random,
        "total_feeds": len(feeds),
        "metric": None if metric is None else metric.name,
        "needed_tolerance": verdict.needed_tolerance,
        "reachable_tolerance": min(reachable_tolerance or verdict.needed_tolerance, verdict.needed_tolerance),
        "run_failure": verdict.run_failure,
        "not_loaded": verdict.why_not_loaded,
        "findings": _findings(verdict),
        "outputs": [_output(name, errors, verdict, feeds) for name, errors in verdict.outputs.items()],
        "decisions": [
            {"node": name, "flipped": each.flipped, "total": each.total, "input_error": root_mean_square(each.errors)}
            for name, each in verdict.decisions.items()
        ],
        "feeds": [
            {"feed": feed, "source": feeds.label(feed), "error": error}
            for feed, error in zip(verdict.feeds, verdict.feed_errors, strict=True)
        ],
        "state": [pair._asdict() for pair in state_pairs(verifier.reference.graph, given_states)],
        "longest_run": None
        if feeds.runs is None
        else max(map(len, feeds.runs.leading_to(verdict.feeds, verdict.feeds))),
        "divergence": None if divergence is None else asdict(divergence),
    }
    return {
        "passed": verdict.passed,
        "error": verdict.error,
        "tolerance": verdict.tolerance,
        "not_verified": None,
        "verification": details,
    }


def _accumulation(runner: Runner) -> str | None:
    if not isinstance(runner, Emulator):
        return None
    return "fp16" if runner.arithmetic.terms_per_rounding else "fp32"


def _findings(verdict: Verdict) -> list[Section]:
    """The worst finding of each view of each subject, worst first."""
    worst: dict[tuple[View, str], Finding] = {}
    for finding in sorted(verdict.findings, key=lambda finding: -finding.severity):
        worst.setdefault((finding.view, finding.subject), finding)
    listed = list(worst.values())[:_MOST_FINDINGS]
    return [{**asdict(finding), "view": str(finding.view), "severity": finding.severity} for finding in listed]


def _output(name: str, output: OutputErrors, verdict: Verdict, feeds: Feeds) -> Section:
    worst_error = max(output.errors)
    worst_feed = verdict.feeds[output.errors.index(worst_error)]
    return {
        "name": name,
        "error": root_mean_square(output.errors),
        "tolerance": output.tolerance,
        "worst_error": worst_error,
        "worst_feed": worst_feed,
        "worst_sample": feeds.label(worst_feed),
        "fault": output.faults.get(worst_feed),
        "cosine_similarity": statistics.fmean(output.cosines) if output.cosines else None,
        "top1_agreement": output.same_top / output.rows if output.rows else None,
    }
