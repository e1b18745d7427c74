"""Runs an application under the hooks of ``recorder/swapping.py``, and compares the traces of two runs."""

from __future__ import annotations

import json
import os
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autocast.base.errors import cannot_run
from autocast.flows.record import environment_for
from autocast.recorder.activation import SWAPS_VARIABLE
from autocast.recorder.swapping import Orders, TracedCall, read_trace
from autocast.verify.judge.parts import relative_error


class Parting(NamedTuple):
    """The first call whose outputs differ between two runs."""

    digest: str
    call: int  # among those of that model, from 0
    what: str


@dataclass(frozen=True)
class Run:
    folder: Path
    exit_code: int
    lines: list[str]
    last_words: str  # the last line on stderr

    def calls(self) -> Iterator[tuple[int, TracedCall]]:
        """Yield each call that succeeded, with its number among the calls of its model."""
        numbers: Counter[str] = Counter()
        for call in read_trace(self.folder):
            if call.failure is None:
                yield numbers[call.digest], call
                numbers[call.digest] += 1

    @cached_property
    def call_counts(self) -> Counter[str]:
        """The number of calls that succeeded, by the model's digest."""
        return Counter(call.digest for _, call in self.calls())

    @cached_property
    def inputs(self) -> Counter[tuple[str, str, str]]:
        """How often each input of each model was given each value."""
        return Counter((call.digest, *each) for _, call in self.calls() for each in call.inputs.items())


def run(command: Sequence[str], folder: Path, orders: Orders) -> Run:
    """Run the command in the mode that the name of ``folder`` gives. The folder receives the orders and the trace."""
    folder.mkdir()
    path = folder / "orders.json"
    path.write_text(json.dumps(orders), encoding="utf-8")
    environment = os.environ | environment_for(path, SWAPS_VARIABLE)
    try:
        ended = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="backslashreplace"
        )
    except OSError as error:
        raise cannot_run(command[0], error) from error
    lines = [line.rstrip() for line in ended.stdout.splitlines() if line.strip()]
    return Run(folder, ended.returncode, lines, ended.stderr.strip().rpartition("\n")[2])


def first_refused_call(original: Run, converted: Run) -> TracedCall | None:
    """Return the first call that ONNX Runtime refused in place of one that it ran on the original.

    The exit code does not show such a call if the application catches the error, or makes the call in a thread.
    """
    refused_before = Counter(call.digest for call in read_trace(original.folder) if call.failure is not None)
    lost_calls = original.call_counts - converted.call_counts
    for call in read_trace(converted.folder):
        if call.failure is not None and lost_calls[call.digest]:
            refused_before[call.digest] -= 1
            if refused_before[call.digest] < 0:
                return call
    return None


def first_parting(original: Run, converted: Run, tolerance: float) -> Parting | None:
    """Return the first call of the converted run whose sampled outputs differ from those of the original run.

    Threads and processes make their calls in no fixed order. So a call is compared with the original call that had the
    same inputs, and only if there is none, with the one that has its number.
    """
    by_number: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    by_inputs = {}
    for _, call in original.calls():
        outputs = {name: (shape, np.array(sample, np.float32)) for name, (shape, sample) in call.outputs.items()}
        by_number[call.digest].append(outputs)
        by_inputs[call.digest, *call.inputs.values()] = outputs
    for number, call in converted.calls():
        if number >= len(by_number[call.digest]):
            return Parting(call.digest, number, "is one more than the original makes")
        expected = by_inputs.get((call.digest, *call.inputs.values()), by_number[call.digest][number])
        for what in _changes(expected, call.outputs, tolerance):
            return Parting(call.digest, number, what)
    for digest in original.call_counts - converted.call_counts:
        return Parting(digest, converted.call_counts[digest], "is not made")
    return None


def _changes(expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: float) -> Iterator[str]:
    for name, (shape, values) in expected.items():
        other_shape, other_values = actual.get(name, (shape, values))
        if other_shape != shape:
            yield f"gives '{name}' the shape {other_shape}, not {shape}"
        elif (error := relative_error(values, np.array(other_values))) > tolerance:
            yield f"is off by {error:.2g} in a sample of '{name}'"
