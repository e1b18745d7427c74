"""Runs an application with some models in place of others, and reads the trace that it leaves."""

from __future__ import annotations

import json
import os
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autocast.base.errors import cannot_run
from autocast.flows.record import environment_for
from autocast.recorder.activation import SWAPS_VARIABLE
from autocast.recorder.swapping import TRACE_PREFIX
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
    last_words: str  # on stderr

    def calls(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each call's model, with the shape and a sample of each float output."""
        for trace in sorted(self.folder.glob(f"{TRACE_PREFIX}*")):
            with trace.open(encoding="utf-8") as file:
                yield from (json.loads(line) for line in file if line.endswith("\n"))


def run(command: Sequence[str], folder: Path, models: Mapping[str, str | None], device: object = None) -> Run:
    """``models`` gives, for each digest, the path to open in its place. ``None`` only watches that model."""
    folder.mkdir()
    orders = folder / "swaps.json"
    orders.write_text(json.dumps({"models": models, "device": device}), encoding="utf-8")
    environment = os.environ | environment_for(orders, SWAPS_VARIABLE)
    try:
        ended = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="backslashreplace"
        )
    except OSError as error:
        raise cannot_run(command[0], error) from error
    lines = [line.rstrip() for line in ended.stdout.splitlines() if line.strip()]
    return Run(folder, ended.returncode, lines, ended.stderr.strip().rpartition("\n")[2])


def first_parting(original: Run, converted: Run, tolerance: float) -> Parting | None:
    numbers: Counter[str] = Counter()
    later = converted.calls()
    for digest, expected in original.calls():
        other_digest, actual = next(later, (None, {}))
        what = "is not made" if other_digest != digest else next(_changes(expected, actual, tolerance), None)
        if what is not None:
            return Parting(digest, numbers[digest], what)
        numbers[digest] += 1
    extra = next(later, None)
    return None if extra is None else Parting(extra[0], numbers[extra[0]], "is one more than the original makes")


def _changes(expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: float) -> Iterator[str]:
    for name, (shape, values) in expected.items():
        other_shape, other_values = actual.get(name, (shape, values))
        if other_shape != shape:
            yield f"gives '{name}' the shape {other_shape}, not {shape}"
        elif (error := relative_error(np.array(values), np.array(other_values))) > tolerance:
            yield f"is off by {error:.2g} in a sample of '{name}'"
