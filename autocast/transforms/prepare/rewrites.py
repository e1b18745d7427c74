"""A rewrite replaces some nodes by others that compute the same in FP32. A plan lists those that were made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.node import Node


class Rewrite(NamedTuple):
    name: str  # of the node that remains, or that the result is known by
    nodes: Sequence[Node]  # all that it changes or removes
    apply: Callable[[Editor], None]


Finder = Callable[[Graph], Iterable[Rewrite]]


class Rewriter:
    """Makes the rewrites that ``is_wanted`` lets through, and notes their names."""

    def __init__(self, is_wanted: Callable[[Rewrite], bool]) -> None:
        self._is_wanted = is_wanted
        self.names: list[str] = []

    def run(self, graph: Graph, find: Finder) -> Graph:
        rewrites = list(filter(self._is_wanted, find(graph)))
        if not rewrites:
            return graph
        editor = Editor(graph)
        for rewrite in rewrites:
            rewrite.apply(editor)
            self.names.append(rewrite.name)
        editor.remove_unread()
        return editor.to_graph()
