"""Counting the lines that differ between two runs of an application."""

import numpy as np
import pytest

from autocast.apps.text_diff import differences, edits

# Each prints a row of uniform numbers. Rounding has changed the row by ``noise``, which whole numbers do not show.
STYLES = {
    "boxes": lambda row, noise: "box " + " ".join(f"{value:.3f}" for value in row * noise),
    "one score": lambda row, noise: f"{row[0] * noise:.4f}",
    "class and score": lambda row, noise: f"class {int(row[0] * 300)} {row[1] * noise:.3f}",
    "tokens": lambda row, noise: str(int(row[0] * 50_000)),
    "ten classes": lambda row, noise: str(int(row[0] * 10)),
    "yes or no": lambda row, noise: str(row[0] > 0.5),
}
# The rows that only the original prints, and those that only the converted model prints.
CHANGES = {
    "one lost": ([10], []),
    "one lost and one added": ([10], [2900]),
    "many lost and added": (range(5, 3000, 150), range(70, 3000, 150)),
    "a lost block": (range(500, 800), []),
    "a lost and an added block": (range(500, 600), range(2000, 2100)),
    "blocks at both ends": (range(50), range(2930, 3000)),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("change", CHANGES)
def test_each_lost_or_added_line_counts_once(style, change):
    rng = np.random.default_rng(0)
    rows = list(enumerate(rng.random((3000, 5))))
    lost, added = CHANGES[change]
    original = [STYLES[style](row, 1) for number, row in rows if number not in added]
    converted = [STYLES[style](row, rng.normal(1, 0.001)) for number, row in rows if number not in lost]
    assert len(differences(original, converted, 0.01)) == len(lost) + len(added)


def test_a_changed_line_is_shown_beside_its_counterpart_after_a_lost_one():
    found = differences(["a 0.10", "a 0.20", "a 0.30", "b 0.40"], ["a 0.20", "a 0.30", "b 0.90"], 0.01)
    assert found == [(1, "a 0.10", None), (4, "b 0.40", "b 0.90")]


@pytest.mark.parametrize("share_lost", [0.002, 0.1])
@pytest.mark.parametrize("share_changed", [0, 0.5, 1])
def test_the_comparisons_grow_linearly_with_the_lines(share_lost, share_changed):
    def comparisons(count):
        rng = np.random.default_rng(0)
        first = rng.integers(300, size=count)
        second = np.where(rng.random(count) < share_changed, -1, first)[rng.random(count) > share_lost]
        made = []
        list(edits(first.tolist(), second.tolist(), lambda i, j: made.append(1) or first[i] == second[j]))
        return len(made)

    assert comparisons(5000) < 8 * comparisons(1000)


@pytest.mark.parametrize(
    ("original", "converted", "differing"),
    [
        (["cat 0.912"], ["cat 0.915"], []),
        (["cat 0.912"], ["cat 0.95"], [1]),
        (["token 5001"], ["token 5002"], [1]),
        ([f"[ {'1.5  ' * 7}-0.001 ]"], [f"[{'1.501 ' * 7}0.002]"], []),
        (["cat 0.95 412.0 300.0 640.0 480.0"], ["cat 0.05 412.0 300.0 640.0 480.0"], [1]),
        (["\x1b[32m0.9812", "置信度0.9812"], ["\x1b[32m0.9815", "置信度0.9815"], []),
        (["0.05"], ["0.06"], []),
        (["a", "b", "c"], ["a", "c"], [2]),
        (["0.5"], ["nan"], [1]),
        (["box 512.5 score 0.90"], ["box 512.5 score 0.50"], [1]),
    ],
)
def test_lines_differ_by_their_text_and_by_numbers_beyond_the_tolerance(original, converted, differing):
    assert [each.line for each in differences(original, converted, 0.01)] == differing
