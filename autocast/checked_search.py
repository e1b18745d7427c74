"""Searches for a plan whose real model also loads in ONNX Runtime and, if asked, builds with TensorRT."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from autocast.ir.graph import Graph
from autocast.plan import Plan
from autocast.policy.planner import Planner
from autocast.runtime.builder import Build
from autocast.search.repair import Gate, Refusal, repair
from autocast.search.rounds import Candidate
from autocast.search.search import search
from autocast.transforms.apply import apply
from autocast.verify.build_check import BuildCheck
from autocast.verify.verifier import Verifier

_MOST_SEARCHES = 4


class Checked(NamedTuple):
    candidate: Candidate
    build: Build | None


def checked_search(planner: Planner, verifier: Verifier, build_check: BuildCheck | None) -> Checked:
    """A node that a runtime refuses is pinned to FP32, and the search starts again."""
    for searches_left in reversed(range(_MOST_SEARCHES)):
        best = search(planner, verifier)
        best = replace(best, verdict=verifier.with_load_check(best.applied.converted, best.verdict))
        if best.verdict.run_failure is not None:
            if searches_left and repair(planner, best.plan, _run_gate(verifier), Refusal(best.verdict.run_failure)):
                continue
            return Checked(best, None)
        if build_check is None:
            return Checked(best, None)
        build = build_check.build(best.applied.converted)
        if not searches_left or not _repair_build(planner, best.plan, build_check, build):
            break
    return Checked(best, build)


def checked_plan(planner: Planner, build_check: BuildCheck | None) -> tuple[Plan, Build | None]:
    """The rules' plan, where nothing can be verified."""
    plan = planner.plan()
    if build_check is None:
        return plan, None
    build = build_check.build(apply(planner.graph, plan).converted)
    if not _repair_build(planner, plan, build_check, build):
        return plan, build
    plan = planner.plan()
    return plan, build_check.build(apply(planner.graph, plan).converted)


def _run_gate(verifier: Verifier) -> Gate:
    def refusal(converted: Graph) -> Refusal | None:
        words = verifier.run_failure(converted)
        return None if words is None else Refusal(words)

    return Gate("the runtime", refusal)


def _repair_build(planner: Planner, plan: Plan, check: BuildCheck, build: Build) -> bool:
    """Pin the nodes that the builder refuses, and return whether there were any."""
    if build.refusal is None or not check.original_builds:
        return False
    gate = Gate(check.title, lambda converted: _refusal_in(check.build(converted)))
    return repair(planner, plan, gate, _refusal_in(build))


def _refusal_in(build: Build) -> Refusal | None:
    return None if build.refusal is None else Refusal(build.refusal, build.refused_node)
