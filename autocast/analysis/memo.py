"""A graph never changes, so an analysis of the graph alone needs to run only once."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from autocast.ir.graph import Graph

T = TypeVar("T")


def once_per_graph(analysis: Callable[[Graph], Iterable[T]]) -> Callable[[Graph], Sequence[T]]:
    """Callers share the results, and must not change them."""
    results: weakref.WeakKeyDictionary[Graph, Sequence[T]] = weakref.WeakKeyDictionary()

    @functools.wraps(analysis)
    def remembered(graph: Graph) -> Sequence[T]:
        if graph not in results:
            results[graph] = tuple(analysis(graph))
        return results[graph]

    return remembered
