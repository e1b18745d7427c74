"""Aligns two sequences with few edits, in time that is linear in their length.

``difflib`` needs items that are equal or not, but two lines agree if their numbers are merely close. So this is a
search for the edit distance (Ukkonen's furthest-reaching paths), which looks only a few edits ahead and then goes on
from the best path. A block of lost or added items that is longer than that is found through an *anchor*: a stretch of
items that occurs exactly once in each sequence.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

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
    """Return the two positions of each stretch of keys that occurs once in each sequence, in order."""
    anchors = []
    for length in _ANCHOR_LENGTHS:
        ours = _unique_stretches(first, length)
        theirs = _unique_stretches(second, length)
        anchors += [(ours[stretch], theirs[stretch]) for stretch in ours.keys() & theirs.keys()]
    return sorted(anchors)


def _unique_stretches(keys: Sequence[Hashable], length: int) -> dict[int, int]:
    """Return the position of each stretch of ``length`` keys that occurs only once, by the stretch's hash."""
    hashes = list(map(hash, keys))
    positions: dict[int, int | None] = {}
    for position in range(len(keys) - length + 1):
        stretch = hash(tuple(hashes[position : position + length]))
        positions[stretch] = None if stretch in positions else position
    return {stretch: position for stretch, position in positions.items() if position is not None}
