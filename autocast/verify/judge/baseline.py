"""What the original's outputs and decisions are like over the verified feeds: the denominators of every error."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autocast.analysis.outputs import class_score_outputs, whole_number_outputs
from autocast.base.errors import listing
from autocast.data.feeds import Feeds
from autocast.emulation.decisions import Decision
from autocast.ir.weights import Array
from autocast.verify.judge.flips import picks_a_set, rarer_share
from autocast.verify.judge.moments import moments
from autocast.verify.judge.signal import Signal
from autocast.verify.reference import Reference

_FEEDS_TO_COMPARE = 4
_CLEAR_DIFFERENCE = 0.25  # of an input's standard deviation


@dataclass(frozen=True)
class OutputBaseline:
    signals: list[Signal]  # for each member of a float output
    rare_share: float | None  # for any other output: the share of its elements that are not the commonest
    has_classes: bool  # whether its last axis holds scores to choose from

    @property
    def mean_square(self) -> float:
        count = sum(signal.pooled.count for signal in self.signals)
        return sum(signal.pooled.squares for signal in self.signals) / max(count, 1)


@dataclass(frozen=True)
class DecisionBaseline:
    evidence: list[Signal]
    rare_share: float


class Baseline:
    def __init__(self, reference: Reference, indices: Sequence[int]) -> None:
        reference.run_missing(indices)
        self._reference = reference
        self._indices = indices
        self._with_whole_numbers = whole_number_outputs(reference.graph)
        self._with_classes = class_score_outputs(reference.graph)
        self._feeds_differ = _differ(reference.feeds, indices)
        self.outputs = {name: self._of_output(name) for name in reference.graph.outputs}
        self.decisions = {decision: self._of_decision(decision) for decision in reference.decisions}

    def why_nothing_to_compare(self) -> str | None:
        """Why any model would pass, if that is so."""
        floats = [output for output in self.outputs.values() if output.rare_share is None]
        if any(map(_has_finite_values, floats)):
            return None
        if any(signal.has_values for output in floats for signal in output.signals):
            return "the original gives no finite value on this data, so there is nothing to compare with"
        has_evidence = any(signal.pooled.count for found in self.decisions.values() for signal in found.evidence)
        if has_evidence or any(self._has_elements(name) for name in self.outputs):
            return None
        return "the original's outputs are all empty on this data, so there is nothing to compare with"

    def warnings(self) -> Iterator[str]:
        """About the outputs that this data does not test."""
        floats = {name: output for name, output in self.outputs.items() if output.rare_share is None}
        untested = [name for name, output in floats.items() if not _has_finite_values(output)]
        if untested:
            yield f"The original gives no finite value in {listing(untested)} on this data, so that is not verified."
        zeros = [name for name, output in floats.items() if name not in untested and not output.mean_square]
        if zeros:
            yield f"The original gives only zeros in {listing(zeros)} on this data, so the verdict says little there."

    def _has_elements(self, name: str) -> bool:
        return any(tensor.size for index in self._indices for tensor in self._reference.members(index, name))

    def _of_output(self, name: str) -> OutputBaseline:
        most_members = max(self._reference.member_count(index, name) for index in self._indices)
        first = next((tensor for _, tensor in self._tensors(name, 0)), None)
        if first is not None and first.dtype.kind != "f":
            tensors = (tensor for member in range(most_members) for _, tensor in self._tensors(name, member))
            return OutputBaseline([], rarer_share(tensors), has_classes=False)
        may_be_whole = name in self._with_whole_numbers
        signals = [
            Signal(self._tensors(name, member), may_be_whole, self._feeds_differ) for member in range(most_members)
        ]
        return OutputBaseline(signals, None, name in self._with_classes)

    def _tensors(self, name: str, member: int) -> Iterator[tuple[int, Array]]:
        for index in self._indices:
            if member < self._reference.member_count(index, name):
                yield index, self._reference.member(index, name, member)

    def _of_decision(self, decision: Decision) -> DecisionBaseline:
        reference = self._reference
        evidence = []
        for number in range(len(decision.evidence)):
            evidence.append(Signal((index, reference.evidence(index, decision, number)) for index in self._indices))
        if picks_a_set(decision.node):
            return DecisionBaseline(evidence, 1.0)
        choices = (choice for index in self._indices for choice in decision.choices(reference.choice(index, decision)))
        return DecisionBaseline(evidence, rarer_share(choices))


def _differ(feeds: Feeds, indices: Sequence[int]) -> bool:
    """Whether the feeds are more than one sample with noise, as the frames of a still camera are."""
    first = feeds[indices[0]]
    for index in indices[:: -math.ceil(len(indices) / _FEEDS_TO_COMPARE)]:
        if any(_differs(first.get(name), value) for name, value in feeds[index].items()):
            return True
    return False


def _differs(first: object, second: object) -> bool:
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray) or first.dtype.kind not in "fiu":
        return False
    if first.shape != second.shape:
        return True
    return moments(second, minus=first).mean_square > moments(first).variance * _CLEAR_DIFFERENCE**2


def _has_finite_values(output: OutputBaseline) -> bool:
    return any(signal.pooled.count for signal in output.signals)
