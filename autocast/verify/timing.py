"""Times the original and the converted model on a real device."""

from __future__ import annotations

import statistics
import time
from typing import NamedTuple

from autocast.base.errors import ModelError, RunError
from autocast.ir.graph import Graph
from autocast.verify.runners import Emulator
from autocast.verify.verifier import Verifier

_TIMED_RUNS = 5


class Times(NamedTuple):
    """Seconds for one feed, with the copies to and from the device."""

    before: float
    after: float


def measure_times(verifier: Verifier, converted: Graph) -> Times | None:
    """``None`` under emulation, whose time says nothing, or if the original does not run on the device."""
    if isinstance(verifier.runner, Emulator):
        return None
    try:
        return Times(_median_time(verifier, verifier.reference.graph), _median_time(verifier, converted))
    except (ModelError, RunError):
        return None


def _median_time(verifier: Verifier, graph: Graph) -> float:
    feed = verifier.reference.feed(verifier.indices[0], [])
    seconds = []
    with verifier.load(graph, []) as loaded:
        loaded.run(feed)  # the first run compiles kernels
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            loaded.run(feed)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
