"""Compares what two runs of an application printed.

Two lines agree if their text and their whole numbers are equal, and their decimal numbers are within a tolerance.
With a tolerance of 0.01, "cat 0.912" agrees with "cat 0.915", but "token 5001" does not agree with "token 5002".
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from decimal import Decimal
from typing import NamedTuple

from autocast.flows.applications.alignment import edits

# Whole numbers are classes, tokens and counts, so they are text. So is a version, such as 1.2.3.
_DECIMAL = re.compile(
    r"\s*(?<![A-Za-z0-9_.])([-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d{1,3})?|\d+[eE][-+]\d{1,3}))(?!\.?\d)\s*"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FEWEST_LINES_OF_A_TABLE = 4
_FEWEST_NUMBERS_OF_A_VECTOR = 8  # fewer may be a score beside a box
_NUMBERS_IN_A_KEY = 4  # with more, rounding would change the key of most lines


class Difference(NamedTuple):
    line: int  # counted from 1
    original: str | None
    converted: str | None


class _Line(NamedTuple):
    form: tuple[str, ...]  # the text around the decimal numbers
    numbers: list[float]
    last_digits: list[float]  # for each number, by how much printing may have rounded it


def differences(original: Sequence[str], converted: Sequence[str], tolerance: float) -> list[Difference]:
    """Return the lines that were changed, lost or added. Each counts once, and does not affect the lines after it."""
    ours = list(map(_parse, original))
    theirs = list(map(_parse, converted))
    sizes = _sizes(ours)

    def agree(here: int, there: int) -> bool:
        return _agree(ours[here], theirs[there], sizes[here], tolerance)

    found = []
    for edit in edits(list(map(_key, ours)), list(map(_key, theirs)), agree):
        expected = original[edit.first] if edit.is_in_first else None
        actual = converted[edit.second] if edit.is_in_second else None
        found.append(Difference(edit.first + 1, expected, actual))
    return found


def _parse(text: str) -> _Line:
    parts = _DECIMAL.split(_COLOUR.sub("", text))
    numbers = parts[1::2]
    return _Line(tuple(parts[::2]), list(map(float, numbers)), list(map(_last_digit, numbers)))


def _last_digit(number: str) -> float:
    """Return the unit of a number's last digit, or 0 if it has under two decimals, where one unit is too much."""
    exponent = int(Decimal(number).as_tuple().exponent)
    return 10.0**exponent if exponent < -1 else 0.0


def _key(line: _Line) -> Hashable:
    """Return the line with its first numbers cut to one digit, which lines that agree usually share."""
    return line.form, *(f"{number:.0e}" for number in line.numbers[:_NUMBERS_IN_A_KEY])


def _sizes(lines: Sequence[_Line]) -> list[list[float]]:
    """Return, for each number of each line, the usual size in its column or else in its line.

    A number that is near zero by chance is measured against that size and not against its own.
    """
    tables = defaultdict(list)
    for line in lines:
        tables[line.form].append(line.numbers)
    columns = {}
    for form, rows in tables.items():
        if len(rows) >= _FEWEST_LINES_OF_A_TABLE:
            columns[form] = [_usual_size(column) for column in zip(*rows, strict=True)]
    sizes = []
    for line in lines:
        if line.form in columns:
            sizes.append(columns[line.form])
        elif len(line.numbers) >= _FEWEST_NUMBERS_OF_A_VECTOR:
            sizes.append([_usual_size(line.numbers)] * len(line.numbers))
        else:
            sizes.append([0.0] * len(line.numbers))
    return sizes


def _usual_size(numbers: Sequence[float]) -> float:
    return statistics.median_low(map(abs, numbers))


def _agree(expected: _Line, actual: _Line, sizes: Sequence[float], tolerance: float) -> bool:
    if expected.form != actual.form:
        return False
    for position, number in enumerate(expected.numbers):
        last_digit = min(expected.last_digits[position], actual.last_digits[position])
        if abs(actual.numbers[position] - number) > last_digit + tolerance * max(abs(number), sizes[position]):
            return False
    return True
