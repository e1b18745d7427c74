"""Compares what two runs of an application printed.

Two lines agree if their text and their integers are equal, and their decimal numbers are within a tolerance. With a
tolerance of 0.01, "cat 0.912" agrees with "cat 0.915", but "token 5001" does not agree with "token 5002".

One lost line, such as a detection that fell below a threshold, must not make all later lines differ. So the two outputs
are aligned by a search for their edit distance (Ukkonen's furthest-reaching paths). To take linear time, the search
looks only a few edits ahead, and then continues from the best path. A longer block of lost or added lines is found
through an *anchor*: a run of lines that occurs exactly once in each output.

``difflib`` cannot do this, for two reasons. It matches items by their hashes, and no hash is equal for all numbers that
are merely close. It also takes quadratic time on lines with few distinct values, such as a classifier's labels. Its
``autojunk`` option avoids that by ignoring frequent lines, but then reports nearly every line of such an output as
changed.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

# Aligning two sequences

_EDITS_AHEAD = 16  # chosen: where nothing agrees, each item costs about this many comparisons
_ITEMS_IN_STEP = 32  # chosen: even items with only two values do not agree this often in a row by chance
_ANCHOR_LENGTHS = (4, 32)  # in items: short for varied items, and long for items with few values
_CHANGED, _LOST, _ADDED = (1, 1), (1, 0), (0, 1)  # how far each kind of edit advances in the two sequences


class Edit(NamedTuple):
    """One item that was changed, lost or added, at these positions of the two sequences."""

    first: int
    second: int
    is_in_first: bool
    is_in_second: bool


class _Path(NamedTuple):
    """A partial alignment. It is *in step* once the two sequences have matched for too long to be chance."""

    first: int  # the positions that the path has reached
    second: int
    edits: tuple[Edit, ...] = ()
    matches: int = 0
    ends_in_a_match: bool = False
    is_in_step: bool = False  # it ends in a long run of matches, or at the end of both sequences


def edits(first: Sequence[Hashable], second: Sequence[Hashable], agree: Callable[[int, int], bool]) -> Iterator[Edit]:
    """Yield the edits that turn one sequence into the other.

    Args:
        first: A key for each item of the first sequence. Items that agree should usually have equal keys.
        second: The same for the second sequence.
        agree: Says whether the items at a position of the first and a position of the second sequence agree.
    """
    search = _Search(len(first), len(second), agree)
    anchors: deque[tuple[int, int]] = deque()
    here = there = 0
    while (here, there) != search.end:
        path = search.best_path(here, there)
        if not path.is_in_step:
            anchors = anchors or deque([*_anchors(first, second), search.end])
            while anchors[0][0] < here or anchors[0][1] < there:
                anchors.popleft()
            # Try skipping the block of items that one sequence has in excess before the next anchor.
            surplus = (anchors[0][0] - here) - (anchors[0][1] - there)
            lost = range(here, here + max(surplus, 0))
            added = range(there, there + max(-surplus, 0))
            shifted = search.best_path(lost.stop, added.stop) if surplus else path
            if shifted.is_in_step or shifted.matches > 2 * path.matches + _EDITS_AHEAD:  # more than chance gives
                yield from (Edit(position, there, True, False) for position in lost)
                yield from (Edit(here, position, False, True) for position in added)
                path = shifted
        yield from path.edits
        here, there = path.first, path.second


class _Search:
    def __init__(self, first_length: int, second_length: int, agree: Callable[[int, int], bool]) -> None:
        self.end = (first_length, second_length)
        self._agree = agree

    def best_path(self, first: int, second: int) -> _Path:
        """Return the path from these positions that gets in step with the fewest edits, or else goes furthest."""
        best = self._past_matches(_Path(first, second))
        paths = [best]
        for _ in range(_EDITS_AHEAD):
            if best.is_in_step:
                break
            paths = [self._past_matches(path) for path in self._with_one_more_edit(paths)]
            leader = max(paths, key=lambda path: (path.is_in_step, path.first + path.second))
            # Edits that no match follows are guesses, so they are left to the next search if possible.
            if leader.is_in_step or leader.ends_in_a_match or not best.edits or not best.matches:
                best = leader
        return best

    def _with_one_more_edit(self, paths: Sequence[_Path]) -> list[_Path]:
        """Extend the paths by each kind of edit, and keep the furthest for each offset between the sequences."""
        furthest: dict[int, _Path] = {}
        for first_step, second_step in (_CHANGED, _LOST, _ADDED):
            for path in paths:
                first = path.first + first_step
                second = path.second + second_step
                rival = furthest.get(first - second)
                if first <= self.end[0] and second <= self.end[1] and (rival is None or rival.first < first):
                    edit = Edit(path.first, path.second, bool(first_step), bool(second_step))
                    furthest[first - second] = _Path(first, second, (*path.edits, edit), path.matches)
        return list(furthest.values())

    def _past_matches(self, path: _Path) -> _Path:
        first, second = path.first, path.second
        while first < self.end[0] and second < self.end[1] and self._agree(first, second):
            first += 1
            second += 1
        run = first - path.first
        is_in_step = run >= _ITEMS_IN_STEP or (first, second) == self.end
        return _Path(first, second, path.edits, path.matches + run, run > 0, is_in_step)


def _anchors(first: Sequence[Hashable], second: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Return the two positions of each run of keys that occurs once in each sequence, in order."""
    anchors = []
    for length in _ANCHOR_LENGTHS:
        ours = _unique_runs(first, length)
        theirs = _unique_runs(second, length)
        anchors += [(ours[run], theirs[run]) for run in ours.keys() & theirs.keys()]
    return sorted(anchors)


def _unique_runs(keys: Sequence[Hashable], length: int) -> dict[int, int]:
    """Return the position of each run of ``length`` keys that occurs only once, by the run's hash."""
    hashes = list(map(hash, keys))
    positions: dict[int, int | None] = {}
    for position in range(len(keys) - length + 1):
        run = hash(tuple(hashes[position : position + length]))
        positions[run] = None if run in positions else position
    return {run: position for run, position in positions.items() if position is not None}


# Comparing lines

# Integers are classes, tokens and counts, so they are compared as text. So is a version, such as 1.2.3.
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
    magnitudes = _typical_magnitudes(ours)

    def agree(here: int, there: int) -> bool:
        return _agree(ours[here], theirs[there], magnitudes[here], tolerance)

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
    """Return the unit of a number's last digit, or 0 if it has under two decimals, where one unit is too lenient."""
    exponent = int(Decimal(number).as_tuple().exponent)
    return 10.0**exponent if exponent < -1 else 0.0


def _key(line: _Line) -> Hashable:
    """Return the line with its first numbers cut to one digit, which lines that agree usually share."""
    return line.form, *(f"{number:.0e}" for number in line.numbers[:_NUMBERS_IN_A_KEY])


def _typical_magnitudes(lines: Sequence[_Line]) -> list[list[float]]:
    """Return a typical magnitude for each number of each line: the median of its column, or else of its line.

    The tolerance of a number that is near zero by chance is relative to that magnitude, and not to the number itself.
    Lines with the same text around their numbers form a table. A number with too few neighbours gets the magnitude 0.
    """
    tables = defaultdict(list)
    for line in lines:
        tables[line.form].append(line.numbers)
    columns = {}
    for form, rows in tables.items():
        if len(rows) >= _FEWEST_LINES_OF_A_TABLE:
            columns[form] = [_median_magnitude(column) for column in zip(*rows, strict=True)]
    magnitudes = []
    for line in lines:
        if line.form in columns:
            magnitudes.append(columns[line.form])
        elif len(line.numbers) >= _FEWEST_NUMBERS_OF_A_VECTOR:
            magnitudes.append([_median_magnitude(line.numbers)] * len(line.numbers))
        else:
            magnitudes.append([0.0] * len(line.numbers))
    return magnitudes


def _median_magnitude(numbers: Sequence[float]) -> float:
    return statistics.median_low(map(abs, numbers))


def _agree(expected: _Line, actual: _Line, magnitudes: Sequence[float], tolerance: float) -> bool:
    if expected.form != actual.form:
        return False
    for position, number in enumerate(expected.numbers):
        last_digit = min(expected.last_digits[position], actual.last_digits[position])
        if abs(actual.numbers[position] - number) > last_digit + tolerance * max(abs(number), magnitudes[position]):
            return False
    return True
