"""Writes the calls that one process records.

Each model of each process gets a folder of its own, in the form of a whole recording. So no lock between processes is
needed, and the cost of a write does not depend on how many other models there are. ``record`` merges the folders.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .hooks import Listener, float_arrays
from .index import ARRAYS, Index, Link, Model, array_path, call_of, choose, session_digest

# Notices an output that comes back as an input, even after it was copied, reshaped or repeated along its batch.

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


# Writes the calls that one process records.

# A model's first calls are written at once and later ones in batches, because a write takes longer than a small
# model does. A kill loses only the calls since the last write.
_CALLS_WRITTEN_AT_ONCE = 8
_SECONDS_BETWEEN_WRITES = 1.0
# When a model's calls in memory exceed either limit, those that the recording will not keep are dropped.
_MOST_BYTES_WAITING = 16 << 20
_MOST_CALLS_WAITING = 256


class _ModelWriter:
    """Holds the calls of one model, and the links that lead into it, and writes them to the model's folder."""

    def __init__(self, session: Any, prefix: Path) -> None:
        inputs = [value.name for value in session.get_inputs()]
        outputs = [value.name for value in session.get_outputs()]
        self.model = Model(os.path.basename(session._model_path or ""), inputs, outputs)
        self.index = Index({session_digest(session): self.model})
        self._folder = Path(tempfile.mkdtemp(prefix=prefix.name, dir=prefix.parent))
        (self._folder / ARRAYS).mkdir()
        self._bytes_waiting = 0

    def add(self, feed: dict[str, Any], outputs: dict[str, Any], errors: dict[str, float]) -> None:
        call = call_of(self.model.total_calls, feed, outputs, errors)
        self.model.calls.append(call)
        self.model.total_calls += 1
        self._bytes_waiting += sum(tensor.size for tensor in call.tensors())
        if self._bytes_waiting > _MOST_BYTES_WAITING or len(self.model.calls) > _MOST_CALLS_WAITING:
            self._choose()

    def write(self) -> None:
        self._choose()
        for tensor in self.index.tensors():
            if tensor.values is not None:
                _save(array_path(self._folder, tensor), tensor.values)
                tensor.values = None
        self.index.write(self._folder)

    def _choose(self) -> None:
        self.model.calls = choose(self.model.calls)
        self._bytes_waiting = 0


class Recorder(Listener):
    """Records the calls of all sessions in this process, into folders whose paths begin with ``prefix``."""

    def __init__(self, prefix: str) -> None:
        self._prefix = Path(prefix)
        self._links = LinkFinder()
        self._is_closed = False
        self._begin()
        atexit.register(self.close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._lock = threading.RLock()
        self._writers: dict[str, _ModelWriter] = {}  # by digest
        self._unwritten: set[_ModelWriter] = set()
        self._is_told_of_its_end: bool | None = None
        self._timer: threading.Timer | None = None

    def add(
        self, session: Any, feed: dict[str, Any], outputs: dict[str, Any], errors: dict[str, float] | None = None
    ) -> None:
        """Record a call. The calls in which each of the named ``errors`` is highest are among those that are kept."""
        digest = session_digest(session)
        floats = float_arrays(outputs)
        with self._lock:
            if self._is_closed:
                return
            if digest not in self._writers:
                self._writers[digest] = _ModelWriter(session, self._prefix)
            writer = self._writers[digest]
            writer.add(feed, floats, errors or {})
            writer.index.links.update(self._links.links_into(digest, feed))
            self._links.note_outputs(digest, floats)

            if self._is_told_of_its_end is None:
                self._is_told_of_its_end = _call_at_the_end(self.close)
            if writer.model.total_calls <= _CALLS_WRITTEN_AT_ONCE or not self._is_told_of_its_end:
                writer.write()
                return
            self._unwritten.add(writer)
            if self._timer is None:
                self._timer = threading.Timer(_SECONDS_BETWEEN_WRITES, self._write_what_is_left)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        self._write_what_is_left()
        self._is_closed = True

    def _write_what_is_left(self) -> None:
        with self._lock:
            self._timer = None  # cancelling it takes a lock, on which a signal handler that gets here would deadlock
            try:
                for writer in list(self._unwritten):
                    writer.write()
                    self._unwritten.discard(writer)  # only now, because a signal may interrupt the write and repeat it
            except OSError as error:
                print(f"warning: autocast could not write the last calls: {error}", file=sys.stderr)


def _call_at_the_end(close: Callable[[], None]) -> bool:
    """Arrange for ``close`` to run when a pool's worker ends, which happens by a signal or without ``atexit``.

    Returns whether the end of this process will be noticed.
    """
    if "multiprocessing" not in sys.modules or sys.modules["multiprocessing"].parent_process() is None:
        return True
    is_main_thread = threading.current_thread() is threading.main_thread()
    if os.name != "posix" or not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return False
    from multiprocessing.util import Finalize

    def close_and_end(number: int, _: object) -> None:
        close()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    Finalize(None, close, exitpriority=0)
    signal.signal(signal.SIGTERM, close_and_end)
    return True


def _save(path: Path, values: Any) -> None:
    if not path.exists():
        draft = path.with_name("draft.npy")
        np.save(draft, values, allow_pickle=False)
        os.replace(draft, path)
