"""A recorded call, and the choice of the calls that a recording keeps."""

from __future__ import annotations

import hashlib
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

SPREAD = 32
SPREAD_OF_EACH_KIND = 4
MOST_BYTES_OF_A_SPREAD = 256 << 20
_MOST_KINDS = 8
_MOST_VALUES_OF_A_FLAG = 8
_MOST_INPUTS_WITH_EXTREMES = 8
_MOST_OUTPUTS_WITH_EXTREMES = 2
_CALLS_AT_AN_OUTPUTS_END = 3  # a rare detection shows only there
_OUTPUT = "output: "
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Tensor:
    """One array of a call. Until it is written, it holds its ``values``."""

    def __init__(self, size: int, values: Any = None, digest: str | None = None) -> None:
        self.size = size  # in bytes
        self.values = values
        if digest is not None:
            self.digest = digest

    @cached_property
    def digest(self) -> str:
        """A hash that names the array's file, so an array that repeats is stored once."""
        digest = hashlib.sha256(repr((self.values.dtype.str, self.values.shape)).encode())
        digest.update(self.values.reshape(-1).view(np.uint8))
        return digest.hexdigest()[:24]


@dataclass(eq=False)
class Call:
    number: int
    inputs: dict[str, Tensor | list[Tensor]]
    kind: str  # the values of its bool flags, and whether an input is empty. A decoder's first steps are a kind
    measures: dict[str, float]  # the recording keeps the call in which each is highest

    def tensors(self) -> Iterator[Tensor]:
        for value in self.inputs.values():
            yield from value if isinstance(value, list) else [value]


def call_of(number: int, feed: dict[str, Any], outputs: dict[str, Any], errors: dict[str, float]) -> Call:
    """Describe a call by its feed and its float outputs. ``errors`` are further measures of the outputs, by name."""
    inputs: dict[str, Tensor | list[Tensor]] = {}
    for name, value in feed.items():
        is_sequence = isinstance(value, list)
        inputs[name] = [Tensor(item.nbytes, item) for item in value] if is_sequence else Tensor(value.nbytes, value)
    arrays = {name: value for name, value in sorted(feed.items()) if not isinstance(value, list)}
    flags = {f"{name}={array.item()}": array for name, array in arrays.items() if _is_flag(array)}
    kind = [flag for flag, array in flags.items() if array.dtype.kind == "b"]
    if any(not array.size for array in arrays.values()):
        kind.append("empty")

    elements = sum(array.size for array in arrays.values())
    peaks = {name: _peak(array) for name, array in arrays.items()}
    measures = {"longest": elements, "shortest": -elements, "largest": max(peaks.values(), default=0.0)}
    for name in list(arrays)[:_MOST_INPUTS_WITH_EXTREMES]:
        measures.update({f"longest {name}": arrays[name].size, f"largest {name}": peaks[name]})
    measures.update(dict.fromkeys(flags, 1))
    for name, array in list(outputs.items())[:_MOST_OUTPUTS_WITH_EXTREMES]:
        if array.size:
            ends = {f"{_OUTPUT}highest {name}": float(array.max()), f"{_OUTPUT}lowest {name}": -float(array.min())}
            measures.update({measure: value for measure, value in ends.items() if math.isfinite(value)})
    measures.update({_OUTPUT + name: error for name, error in errors.items()})
    return Call(number, inputs, " ".join(kind), measures)


def _is_flag(array: Any) -> bool:
    """Return whether the array is one bool or one small integer, which may select a branch of the model."""
    return bool(array.size == 1 and array.dtype.kind in "biu" and 0 <= array.item() < _MOST_VALUES_OF_A_FLAG)


def _peak(array: Any) -> float:
    if not array.size or array.dtype.kind not in "fiu":
        return 0.0
    peak = max(-float(array.min()), float(array.max()))
    return peak if math.isfinite(peak) else _peak(array[np.isfinite(array)])


def choose(calls: Sequence[Call]) -> list[Call]:
    """Return the calls that a recording keeps, given a model's calls in order.

    The choice depends on the calls alone, so the same run gives the same recording.
    """
    if not calls:
        return []
    kept = {calls[0], calls[-1]}
    for measure in {measure for call in calls for measure in call.measures}:
        count = _CALLS_AT_AN_OUTPUTS_END if measure.startswith(_OUTPUT) else 1
        measured = {call: call.measures[measure] for call in calls if measure in call.measures}
        kept.update(heapq.nlargest(count, measured, key=measured.__getitem__))

    by_rank = sorted(calls, key=_rank)
    kinds = list(dict.fromkeys(call.kind for call in calls))[:_MOST_KINDS]
    of_each_kind = [[call for call in by_rank if call.kind == kind][:SPREAD_OF_EACH_KIND] for kind in kinds]
    kept.update(group[0] for group in of_each_kind)
    spread = [call for group in of_each_kind for call in group] + by_rank[:SPREAD]
    kept.update(_within_the_budget(spread))
    return [call for call in calls if call in kept]


def _rank(call: Call) -> float:
    """Rank a call so that the lowest ranks are spread evenly over the run, whatever period the application has."""
    return call.number * _GOLDEN_RATIO % 1


def _within_the_budget(calls: Sequence[Call]) -> Iterator[Call]:
    if sum(tensor.size for call in calls for tensor in call.tensors()) <= MOST_BYTES_OF_A_SPREAD:
        yield from calls
        return
    sizes: dict[str, int] = {}
    for call in calls:
        sizes.update({tensor.digest: tensor.size for tensor in call.tensors()})
        if sum(sizes.values()) > MOST_BYTES_OF_A_SPREAD:
            return
        yield call
