"""Loads and runs models with ONNX Runtime's defaults in a child process, which a faulty optimiser may kill.

The child takes a while to start, so one serves all requests. It ends when its input closes.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from autocast.base.arrays import Feed, Outputs
from autocast.base.errors import AutocastError, ModelError, ProviderError
from autocast.runtime.library import onnxruntime
from autocast.runtime.session import run_with_defaults

_READY = b"autocast is ready\n"  # what start-up hooks print comes before it


def child_environment() -> dict[str, str]:
    """The environment in which a child imports what this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONIOENCODING": "utf-8"}


class _Child:
    def __init__(self) -> None:
        self.owner = os.getpid()  # a fork must not share the pipes
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=tempfile.gettempdir(),
            env=child_environment(),
        )
        self._is_ready = False
        atexit.register(self.stop)

    def ask(self, request: object) -> Any:
        assert self.process.stdin is not None and self.process.stdout is not None
        self._is_ready = self._is_ready or any(line.endswith(_READY) for line in self.process.stdout)
        if not self._is_ready:
            raise ProviderError(f"A child process of {sys.executable} does not start. Is memory short?")
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def stop(self) -> int:
        """End the child, and return its exit code."""
        atexit.unregister(self.stop)
        if self.owner == os.getpid():
            with suppress(OSError), self.process:
                self.process.kill()
        return self.process.returncode


_children: list[_Child] = []  # the one that is running, if any
_lock = threading.RLock()


def start() -> _Child:
    """The child, which is started if it is not running. Calling this early hides its start-up."""
    with _lock:
        if not _children or _children[0].owner != os.getpid() or _children[0].process.poll() is not None:
            _children[:] = [_Child()]
        return _children[0]


def run_isolated(model: bytes, folder: Path | None, feed: Feed, optimise: bool) -> Outputs:
    """Load a model as an application would, and run one feed. A crash is a ``ModelError``."""
    with _lock:
        child = start()
        try:
            answer = child.ask((model, folder and folder.absolute(), feed, optimise))
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ModelError(f"ONNX Runtime crashes on the model, with exit code {child.stop()}.") from None
        except BaseException:
            child.stop()  # its answer would be taken for the next one
            raise
    if isinstance(answer, Exception):
        raise answer
    return cast(Outputs, answer)


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing else writes among the answers
    onnxruntime()
    answers.write(_READY)
    answers.flush()
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        try:
            pickle.dump(run_with_defaults(*pickle.load(requests)), answers)
        except (AutocastError, MemoryError) as error:
            pickle.dump(error, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
