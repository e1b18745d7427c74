"""What is measured once, on the final model, beside its verdict."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autocast.analysis.patterns.state import StatePair, state_pairs
from autocast.base.errors import ModelError, RunError
from autocast.base.log import warn
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.verify.divergence import Divergence
from autocast.verify.judge.verdict import Verdict
from autocast.verify.verifier import Verifier

_TIMED_RUNS = 5


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    verifier: Verifier
    states: Sequence[StatePair]
    times: Mapping[str, float] | None  # seconds for one feed, with the copies to and from the device
    divergence: Divergence | None = None


def conclude(verifier: Verifier, converted: Graph, verdict: Verdict, options: Options) -> Conclusion:
    for warning in verifier.baseline.warnings():
        warn(warning)
    metric = verifier.criteria.metric
    if metric is not None and verdict.feed_errors and statistics.fmean(verdict.feed_errors) < -verdict.tolerance:
        warn(
            f"The metric {metric.name} is negative, which passes. It must be larger for worse outputs: check its sign."
        )
    times = None if verdict.run_failure else _measure_times(verifier, converted)
    return Conclusion(verdict, verifier, state_pairs(verifier.reference.graph, options.state), times)


def _measure_times(verifier: Verifier, converted: Graph) -> dict[str, float] | None:
    """``None`` under emulation, whose time says nothing, or if the original does not run on the device."""
    if not verifier.is_on_a_device:
        return None
    try:
        return {"before": _median_time(verifier, verifier.reference.graph), "after": _median_time(verifier, converted)}
    except (ModelError, RunError):
        return None


def _median_time(verifier: Verifier, graph: Graph) -> float:
    feed = verifier.reference.feed(verifier.indices[0], [])
    seconds = []
    with verifier.load(graph, []) as loaded:
        loaded.run(feed)  # the first run compiles kernels
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            loaded.run(feed)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
