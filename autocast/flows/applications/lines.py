"""Compares what two runs printed: line by line, with decimal numbers within a tolerance."""

from __future__ import annotations

import difflib
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

# Whole numbers are classes, tokens and counts, so they are text. So is a version, such as 1.2.3.
_DECIMAL = re.compile(
    r"\s*(?<![A-Za-z0-9_.])([-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d{1,3})?|\d+[eE][-+]\d{1,3}))(?!\.?\d)\s*"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FEWEST_LINES_OF_A_TABLE = 4
_FEWEST_NUMBERS_OF_A_VECTOR = 8  # fewer may be a score beside a box


class Difference(NamedTuple):
    line: int  # counted from 1
    original: str | None
    converted: str | None


class _Line(NamedTuple):
    text: str
    form: tuple[str, ...]  # what stands around its numbers
    numbers: list[Decimal]


def differences(original: Sequence[str], converted: Sequence[str], tolerance: float) -> list[Difference]:
    ours, theirs = list(map(_parse, original)), list(map(_parse, converted))
    usual = _usual_sizes(ours)
    found = []
    for place, expected, actual in _paired(ours, theirs):
        if expected is None or actual is None or not _agree(expected, actual, usual.get(expected.form), tolerance):
            found.append(Difference(place + 1, expected and expected.text, actual and actual.text))
    return found


def _parse(text: str) -> _Line:
    parts = _DECIMAL.split(_COLOUR.sub("", text))
    return _Line(text, tuple(parts[::2]), list(map(Decimal, parts[1::2])))


def _usual_sizes(lines: Sequence[_Line]) -> dict[tuple[str, ...], list[float]]:
    """For lines of one form, the usual size of each of their numbers."""
    tables = defaultdict(list)
    for line in lines:
        tables[line.form].append(line.numbers)
    return {
        form: [_usual_size(column) for column in zip(*rows, strict=True)]
        for form, rows in tables.items()
        if len(rows) >= _FEWEST_LINES_OF_A_TABLE
    }


def _usual_size(numbers: Sequence[Decimal]) -> float:
    return float(statistics.median_low(map(abs, numbers)))


def _paired(ours: Sequence[_Line], theirs: Sequence[_Line]) -> Iterator[tuple[int, _Line | None, _Line | None]]:
    """Each line with its counterpart, so that one lost line does not put all the others out of step."""
    blocks = [(0, len(ours), 0, len(theirs))]
    if len(ours) != len(theirs):
        matcher = difflib.SequenceMatcher(None, [line.form for line in ours], [line.form for line in theirs])
        blocks = [opcode[1:] for opcode in matcher.get_opcodes()]
    for start, end, other_start, other_end in blocks:
        for offset, (one, other) in enumerate(itertools.zip_longest(ours[start:end], theirs[other_start:other_end])):
            yield min(start + offset, end), one, other


def _agree(expected: _Line, actual: _Line, usual: Sequence[float] | None, tolerance: float) -> bool:
    """A number that is near zero by chance is judged by the size of its like. Its last digit may round either way."""
    if expected.form != actual.form:
        return False
    if usual is None:
        is_a_vector = len(expected.numbers) >= _FEWEST_NUMBERS_OF_A_VECTOR
        usual = [_usual_size(expected.numbers) if is_a_vector else 0.0] * len(expected.numbers)
    for one, other, size in zip(expected.numbers, actual.numbers, usual, strict=True):
        exponent = min(int(number.as_tuple().exponent) for number in (one, other))
        last_digit = Decimal(1).scaleb(exponent) if exponent < -1 else 0
        if float(abs(one - other) - last_digit) > tolerance * max(float(abs(one)), size):
            return False
    return True
