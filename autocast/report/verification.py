"""The report's verdict, and the measurements behind it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict

from autocast.base.precision import FP16
from autocast.data.feeds import Feeds
from autocast.options import Options
from autocast.report.record import Section
from autocast.verify.conclusion import Conclusion
from autocast.verify.judge.verdict import Finding, SubjectErrors, Verdict, View
from autocast.verify.verifier import Verifier

_MOST_FINDINGS = 50


def unverified(why: str, tolerance: float) -> Section:
    return {"passed": None, "error": None, "tolerance": tolerance, "not_verified": why, "verification": None}


def verified(conclusion: Conclusion, options: Options) -> Section:
    verdict, verifier, times = conclusion.verdict, conclusion.verifier, conclusion.times
    feeds = verifier.reference.feeds
    metric = verifier.criteria.metric
    details = {
        "method": verifier.runner.name,
        "accumulation": _accumulation(verifier, options),
        "tf32": verifier.runner.tf32,
        "measured_seconds": times,
        "reference": str(verifier.reference.backend),
        "random_inputs": feeds.random,
        "total_feeds": len(feeds),
        "repeats": verifier.repeats,
        "metric": None if metric is None else metric.name,
        "needed_tolerance": verdict.needed_tolerance,
        "reachable_tolerance": verdict.needed_tolerance,
        "run_failure": verdict.run_failure,
        "not_loaded": verdict.why_not_loaded,
        "findings": _findings(verdict.findings),
        "doubts": _findings(verdict.doubts),
        "outputs": [_output(name, errors, verdict, feeds) for name, errors in verdict.outputs.items()],
        "decisions": [_decision(name, each) for name, each in verdict.decisions.items()],
        "feeds": [
            {"feed": feed, "source": feeds.label(feed), "error": error}
            for feed, error in zip(verdict.feeds, verdict.feed_errors, strict=True)
        ],
        "state": [pair._asdict() for pair in conclusion.states],
        "longest_run": None
        if feeds.runs is None
        else max(map(len, feeds.runs.leading_to(verdict.feeds, verdict.feeds))),
        "divergence": None if conclusion.divergence is None else asdict(conclusion.divergence),
    }
    # A failure on made-up inputs is a real one. A pass says nothing, unless the user gave the inputs' range.
    if verdict.passed and feeds.random and not options.val_range:
        why = f"no calibration data or --val_range was given. On random inputs the error is {verdict.error:.2g}"
        return unverified(why, verdict.tolerance) | {"verification": details}
    return {
        "passed": verdict.passed,
        "error": verdict.error,
        "tolerance": verdict.tolerance,
        "not_verified": None,
        "verification": details,
    }


def _accumulation(verifier: Verifier, options: Options) -> str | None:
    """Return the emulated type of the sums inside a 16-bit product. That of a device is not known."""
    if verifier.is_on_a_device:
        return None
    return "fp16" if verifier.runner.arithmetic.terms_per_rounding and options.precision == FP16 else "fp32"


def _findings(findings: Sequence[Finding]) -> list[Section]:
    """The worst finding of each view of each subject, worst first."""
    worst: dict[tuple[View, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.severity):
        worst.setdefault((finding.view, finding.subject), finding)
    listed = list(worst.values())[:_MOST_FINDINGS]
    return [{**asdict(finding), "view": str(finding.view), "severity": finding.severity} for finding in listed]


def _output(name: str, output: SubjectErrors, verdict: Verdict, feeds: Feeds) -> Section:
    worst_error = max(output.errors)
    worst_feed = verdict.feeds[output.errors.index(worst_error)]
    return {
        "name": name,
        "error": output.error,
        "tolerance": output.tolerance,
        "worst_error": worst_error,
        "worst_feed": worst_feed,
        "worst_sample": feeds.label(worst_feed),
        "fault": output.faults.get(worst_feed),
        "cosine_similarity": statistics.fmean(output.cosines) if output.cosines else None,
        "top1_agreement": output.same_top / output.rows if output.rows else None,
    }


def _decision(name: str, found: SubjectErrors) -> Section:
    return {"node": name, "flipped": round(found.flipped), "total": found.total, "input_error": found.error}
