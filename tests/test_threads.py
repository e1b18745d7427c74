"""Work on two threads."""

import itertools
import threading

from autocast.files import Spool
from autocast.system import map_ahead, thread_pool


def test_results_come_in_order_and_only_a_few_items_are_taken_ahead():
    endless = itertools.count()
    with thread_pool() as pool:
        squares = list(itertools.islice(map_ahead(pool, lambda number: number**2, endless), 5))
    assert squares == [0, 1, 4, 9, 16] and next(endless) <= 8


def test_appends_that_overlap_in_time_do_not_mix_their_bytes():
    spool = Spool()
    both_are_writing = threading.Barrier(2, timeout=10)

    def chunks(letter):
        for _ in range(3):
            both_are_writing.wait()
            yield letter * 100_000

    letters = [b"a", b"b", b"c", b"d"]
    with thread_pool() as pool:
        positions = list(pool.map(lambda letter: spool.append(chunks(letter)), letters))
    for letter, (path, offset) in zip(letters, positions, strict=True):
        assert path.read_bytes()[offset : offset + 300_000] == letter * 300_000

    paths = {position.path for position in positions}
    spool = None
    assert len(paths) == 2 and not any(path.exists() for path in paths)
