"""Notices an output that comes back as an input, even after it was copied, reshaped or repeated along its batch."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from .index import Link

_SAMPLED_VALUES = 64
_MOST_REMEMBERED = 4096


class LinkFinder:
    def __init__(self) -> None:
        self._producers: OrderedDict[bytes, set[tuple[str, str]]] = OrderedDict()

    def note_outputs(self, model: str, outputs: dict[str, Any]) -> None:
        for name, array in outputs.items():
            for mark in _marks(array):
                self._producers.setdefault(mark, set()).add((model, name))
                self._producers.move_to_end(mark)
        while len(self._producers) > _MOST_REMEMBERED:
            self._producers.popitem(last=False)

    def links_into(self, model: str, feed: dict[str, Any]) -> Iterator[Link]:
        for name, array in feed.items():
            if not isinstance(array, list) and array.dtype.kind == "f":
                for mark in _marks(array):
                    for producer, output in self._producers.get(mark, ()):
                        yield Link(producer, output, model, name)


def _marks(array: Any) -> Iterator[bytes]:
    """A sample of the whole array, and one of its first row. Zeros and other fills could come from anywhere."""
    parts = [array, array[0]] if array.ndim > 1 and len(array) > 1 else [array]
    for part in parts:
        sample = part.flat[:: max(part.size // _SAMPLED_VALUES, 1) | 1]
        is_lone_value = array.size == 1 and sample[0] not in (0, 1)
        if is_lone_value or (sample.size and sample.min() < sample.max()):
            yield str(part.size).encode() + sample.tobytes()
