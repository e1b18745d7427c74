"""What is checked on the model that a search ends with: that it loads, and what FP16 accumulators would do to it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from autocast.base.memory import release_freed_memory
from autocast.base.precision import FLOAT16
from autocast.base.threads import thread_pool
from autocast.ir.graph import Graph
from autocast.ir.operators import Effect
from autocast.verify.gates.load import LoadCheck, load_check
from autocast.verify.gates.optimiser import OptimiserCheck
from autocast.verify.judge.verdict import Verdict
from autocast.verify.runners import Emulator
from autocast.verify.verifier import Verifier

_FEEDS_FOR_AN_ESTIMATE = 2


def with_last_checks(verifier: Verifier, converted: Graph, verdict: Verdict, as_written: bool = False) -> Verdict:
    if verdict.run_failure:
        return verdict
    release_freed_memory()
    estimate = partial(_error_with_fp16_accumulators, verifier, converted, verdict)
    # Only one form of large weights has room, and a user's function may need the main thread.
    if converted.weights.is_large or verifier.criteria.metric is not None:
        narrow = estimate()
        check = _load_check(verifier, converted, as_written)
    else:
        with thread_pool() as meanwhile:
            estimating = meanwhile.submit(estimate)
            check = _load_check(verifier, converted, as_written)
            narrow = estimating.result()
    return replace(verdict, run_failure=check.failure, why_not_loaded=check.why_skipped, with_fp16_accumulators=narrow)


def run_failure(verifier: Verifier, converted: Graph, failed: Verdict) -> str | None:
    """The runtime's own words, if the model fails to load or to run as the model of that verdict did."""
    if not failed.outputs:  # it did not get through the feeds
        verdict = verifier.on(failed.worst_feeds(1)).verify_once(converted)
        if verdict.run_failure:
            return verdict.run_failure
    return _load_check(verifier, converted).failure


def _load_check(verifier: Verifier, converted: Graph, as_written: bool = False) -> LoadCheck:
    reference, index = verifier.reference, verifier.sample(1)[0]
    check = load_check(converted, reference.graph, reference.feeds[index], as_written)
    if check.outputs is None:
        return check
    optimiser = OptimiserCheck(reference, verifier.baseline, verifier.criteria, index)
    return replace(check, failure=optimiser.failure(converted, check.outputs))


def _error_with_fp16_accumulators(verifier: Verifier, converted: Graph, verdict: Verdict) -> float | None:
    """The tolerance that a few feeds would need on such kernels, if the target may have them."""
    arithmetic = verifier.runner.arithmetic
    if arithmetic is None or not arithmetic.may_sum_in_fp16 or not verdict.passed:
        return None
    if not any(node.effect is Effect.LINEAR and converted.float_type(node) == FLOAT16 for node in converted.nodes):
        return None
    narrow = verifier.on_some(_FEEDS_FOR_AN_ESTIMATE)
    narrow.runner = Emulator(replace(arithmetic, terms_per_rounding=1), verifier.reference.seed, is_brief=True)
    estimate = narrow.verify_once(converted)
    return None if estimate.run_failure else estimate.needed_tolerance
