"""Checks that the real model, as opposed to its emulation, loads and runs with ONNX Runtime's default options."""

from __future__ import annotations

from dataclasses import replace

from autocast.base.memory import release_freed_memory
from autocast.ir.graph import Graph
from autocast.verify.gates.load import LoadCheck, load_check
from autocast.verify.gates.optimiser import OptimiserCheck
from autocast.verify.judge.verdict import Verdict
from autocast.verify.verifier import Verifier


def with_last_checks(verifier: Verifier, converted: Graph, verdict: Verdict, as_written: bool = False) -> Verdict:
    """Return the verdict, with any failure of the real model added to it."""
    if verdict.run_failure:
        return verdict
    release_freed_memory()
    check = _load_check(verifier, converted, as_written)
    return replace(verdict, run_failure=check.failure, why_not_loaded=check.why_skipped)


def run_failure(verifier: Verifier, converted: Graph, failed: Verdict) -> str | None:
    """Return the runtime's own words, if the model fails to load or to run as the model of that verdict did."""
    if not failed.outputs:  # that model did not get through the feeds
        verdict = verifier.on(failed.worst_first[:1]).verify(converted)
        if verdict.run_failure:
            return verdict.run_failure
    return _load_check(verifier, converted).failure


def _load_check(verifier: Verifier, converted: Graph, as_written: bool = False) -> LoadCheck:
    reference, (index,) = verifier.reference, verifier.sample(1)
    check = load_check(converted, reference.graph, reference.feeds[index], as_written)
    if check.outputs is None:
        return check
    optimiser = OptimiserCheck(reference, verifier.baseline, verifier.criteria, index)
    return replace(check, failure=optimiser.failure(converted, check.outputs))
