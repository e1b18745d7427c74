"""Writes the calls that one process records.

Each model of each process gets a folder of its own, in the form of a whole recording. So no lock between processes is
needed, and the cost of a write does not depend on how many other models there are. ``record`` merges the folders.

The writer also finds *links*: outputs that the application passes on as inputs, such as an encoder's result or a KV
cache. It recognises them by a sample of their values, which survives copying, reshaping and repeating along the batch.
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

_SAMPLED_VALUES = 64
_MOST_REMEMBERED = 4096


class _LinkFinder:
    """Remembers the fingerprints of recent outputs, and looks for them among the inputs of later calls."""

    def __init__(self) -> None:
        self._producers: OrderedDict[bytes, set[tuple[str, str]]] = OrderedDict()

    def note_outputs(self, model: str, outputs: dict[str, Any]) -> None:
        for name, array in outputs.items():
            for fingerprint in _fingerprints(array):
                self._producers.setdefault(fingerprint, set()).add((model, name))
                self._producers.move_to_end(fingerprint)
        while len(self._producers) > _MOST_REMEMBERED:
            self._producers.popitem(last=False)

    def links_into(self, model: str, feed: dict[str, Any]) -> Iterator[Link]:
        for name, array in feed.items():
            if not isinstance(array, list) and array.dtype.kind == "f":
                for fingerprint in _fingerprints(array):
                    for producer, output in self._producers.get(fingerprint, ()):
                        yield Link(producer, output, model, name)


def _fingerprints(array: Any) -> Iterator[bytes]:
    """Yield a sample of the whole array and one of its first row, unless it is a constant that any source may give."""
    parts = [array, array[0]] if array.ndim > 1 and len(array) > 1 else [array]
    for part in parts:
        sample = part.flat[:: max(part.size // _SAMPLED_VALUES, 1) | 1]
        is_lone_value = array.size == 1 and sample[0] not in (0, 1)
        if is_lone_value or (sample.size and sample.min() < sample.max()):
            yield str(part.size).encode() + sample.tobytes()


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
            self._drop_unkept_calls()

    def write(self) -> None:
        self._drop_unkept_calls()
        for tensor in self.index.tensors():
            if tensor.values is not None:
                _save(array_path(self._folder, tensor), tensor.values)
                tensor.values = None
        self.index.write(self._folder)

    def _drop_unkept_calls(self) -> None:
        self.model.calls = choose(self.model.calls)
        self._bytes_waiting = 0


class Recorder(Listener):
    """Records the calls of all sessions in this process, into folders whose paths begin with ``prefix``."""

    def __init__(self, prefix: str) -> None:
        self._prefix = Path(prefix)
        self._links = _LinkFinder()
        self._is_closed = False
        self._reset()
        atexit.register(self.close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with nothing recorded. A forked child does this too, because the parent writes the earlier calls."""
        self._lock = threading.RLock()
        self._writers: dict[str, _ModelWriter] = {}  # by digest
        self._unwritten: set[_ModelWriter] = set()
        self._closes_at_exit: bool | None = None  # if not, every call is written at once; None until the first call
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

            if self._closes_at_exit is None:
                self._closes_at_exit = _close_at_worker_exit(self.close)
            if writer.model.total_calls <= _CALLS_WRITTEN_AT_ONCE or not self._closes_at_exit:
                writer.write()
                return
            self._unwritten.add(writer)
            if self._timer is None:
                self._timer = threading.Timer(_SECONDS_BETWEEN_WRITES, self._flush)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        self._flush()
        self._is_closed = True

    def _flush(self) -> None:
        with self._lock:
            self._timer = None  # cancelling it takes a lock, on which a signal handler that gets here would deadlock
            try:
                for writer in list(self._unwritten):
                    writer.write()
                    self._unwritten.discard(writer)  # only now, because a signal may interrupt the write and repeat it
            except OSError as error:
                print(f"warning: autocast could not write the last calls: {error}", file=sys.stderr)


def _close_at_worker_exit(close: Callable[[], None]) -> bool:
    """Arrange for ``close`` to run when a pool's worker ends, which happens by a signal or without ``atexit``.

    Return whether ``close`` is certain to run at the end of this process.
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
