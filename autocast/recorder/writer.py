"""Keeps the chosen calls of one process on the disk, in a folder that no other process writes to."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .calls import call_of, choose
from .index import ARRAYS, Index, Model, array_path, model_digest
from .links import LinkFinder

# Writing after every call would slow a quick model down. A kill loses only what came since the last write.
_CALLS_WRITTEN_AT_ONCE = 8
_SECONDS_BETWEEN_WRITES = 1.0
_MOST_BYTES_WAITING, _MOST_CALLS_WAITING = 16 << 20, 256  # to be chosen from


class Recorder:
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
        self._index = Index()
        self._folder: Path | None = None
        self._bytes_waiting = 0
        self._is_told_of_its_end: bool | None = None
        self._timer: threading.Timer | None = None  # set while some calls are not written

    def add(self, session: Any, feed: dict[str, Any], outputs: dict[str, Any]) -> None:
        with self._lock:
            if self._is_closed:
                return
            digest = self._identify(session)
            model = self._index.models[digest]
            model.calls.append(call_of(model.total_calls, feed, outputs))
            self._bytes_waiting += sum(tensor.size for tensor in model.calls[-1].tensors())
            if self._bytes_waiting > _MOST_BYTES_WAITING or len(model.calls) > _MOST_CALLS_WAITING:
                self._choose()
            model.total_calls += 1
            self._index.links.update(self._links.links_into(digest, feed))
            self._links.note_outputs(digest, outputs)

            if self._is_told_of_its_end is None:
                self._is_told_of_its_end = _call_at_the_end(self.close)
            if model.total_calls <= _CALLS_WRITTEN_AT_ONCE or not self._is_told_of_its_end:
                self._write()
            elif self._timer is None:
                self._timer = threading.Timer(_SECONDS_BETWEEN_WRITES, self._write_what_is_left)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        self._write_what_is_left()
        self._is_closed = True

    def _identify(self, session: Any) -> str:
        path = session._model_path
        digest = digest_of(session)
        if digest not in self._index.models:
            inputs = [value.name for value in session.get_inputs()]
            outputs = [value.name for value in session.get_outputs()]
            self._index.models[digest] = Model(os.path.basename(path or ""), inputs, outputs)
        return digest

    def _choose(self) -> None:
        self._bytes_waiting = 0
        for model in self._index.models.values():
            model.calls = choose(model.calls)

    def _write_what_is_left(self) -> None:
        with self._lock:
            if self._timer is None:
                return
            try:
                self._write()
            except OSError as error:
                print(f"warning: autocast could not write the last calls: {error}", file=sys.stderr)

    def _write(self) -> None:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix=self._prefix.name, dir=self._prefix.parent))
            (self._folder / ARRAYS).mkdir()
        self._choose()
        for tensor in self._index.tensors():
            if tensor.values is not None:
                _save(array_path(self._folder, tensor), tensor.values)
                tensor.values = None
        self._index.write(self._folder)
        if self._timer is not None:  # only now, since a signal may cut this short and start it again
            self._timer.cancel()
            self._timer = None


def _call_at_the_end(close: Callable[[], None]) -> bool:
    """A pool's worker ends by a signal, or without ``atexit``. Returns whether its end can be noticed."""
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


def digest_of(session: Any) -> str:
    """It is kept on the session, whose class may not be hashable."""
    if "_autocast_digest" not in vars(session):
        vars(session)["_autocast_digest"] = _read_digest(session)
    return str(session._autocast_digest)


def _read_digest(session: Any) -> str:
    try:
        return model_digest(session._model_path or session._model_bytes)
    except OSError:  # the file was a temporary one, or its path is relative to a folder that was left
        names = [value.name for value in (*session.get_inputs(), *session.get_outputs())]
        return model_digest(repr((session._model_path, names)).encode())


def _save(path: Path, values: Any) -> None:
    if not path.exists():
        draft = path.with_name("draft.npy")
        np.save(draft, values, allow_pickle=False)
        os.replace(draft, path)
