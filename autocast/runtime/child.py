"""Calls functions in a child process. This is the only way in which autocast runs its own code in another process.

Native libraries may crash, and the fusers print, log and change ``sys.path``. In a child, none of that reaches the
caller. The function, its arguments and its result travel as pickles through the child's stdin and stdout::

    with Child() as child:
        pid = child.call(os.getpid)

The process pools of ``multiprocessing`` and of loky 3.7 cannot do this job. Their workers cannot be started from a
daemon process, such as a Dask worker. They also start resource trackers with the current folder on ``sys.path``, so a
user's ``random.py`` runs, and only a change to the caller's own environment prevents that.
"""

from __future__ import annotations

import atexit
import gc
import glob
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from autocast.errors import EXIT_SIGNALLED, AutocastError, ProviderError
from autocast.system import deferring_interrupts

T = TypeVar("T")

_READY = b"autocast is ready\n"  # whatever Python's start-up hooks print comes before this line
_SECONDS_TO_EXIT = 10  # how long a child may live on after its pipes have closed, before it is killed

# The child imports autocast from where the parent found it, and leaves the rest of that folder off sys.path.
_PACKAGE_FOLDER = Path(__file__).parents[2]
_PROGRAM = """
import importlib.machinery, importlib.util, sys
spec = importlib.machinery.PathFinder.find_spec("autocast", [sys.argv.pop()])
sys.modules["autocast"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["autocast"])
importlib.import_module("autocast.runtime.child").serve()
"""


class ChildCrashError(AutocastError):
    """A child process ended before it answered. A negative ``exit_code`` is the signal that killed it."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


class Child:
    """A Python process that runs one call at a time. It starts on first use, and again after a crash or a fork.

    Args:
        folder: The child's current folder. The default is the temporary folder.
        environment: Variables that the child gets in addition to the caller's.
        warm_up: A function that the child calls when it starts, such as one that imports a library.
        seconds_to_clean_up: How long ``stop`` lets the child remove its temporary files before it is killed.
    """

    def __init__(
        self,
        folder: Path | None = None,
        environment: Mapping[str, str] | None = None,
        warm_up: Callable[[], object] | None = None,
        seconds_to_clean_up: float = 0,
    ) -> None:
        self.output = ""  # what the last process wrote to stdout and stderr; it is set when the process ends
        self._folder = folder
        self._environment = environment or {}
        self._warm_up = warm_up
        self._seconds_to_clean_up = seconds_to_clean_up
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        _children.add(self)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Start the process unless it is running, and do not wait for it to be ready."""
        with self._lock, deferring_interrupts():
            if self._process is not None and self._process.poll() is None:
                return
            self.stop()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115  (stop closes it)
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, _PACKAGE_FOLDER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=self._folder or tempfile.gettempdir(),
                env={**_child_environment(), **self._environment},
            )
            self._requests = cast(IO[bytes], process.stdin)
            self._answers = cast(IO[bytes], process.stdout)
            self._is_ready = False
            self._process = process

            with suppress(OSError):  # the first call reports a child that has died already
                _send(self._warm_up, self._requests)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Return ``function(*arguments)``, computed in the child. The child must be able to import the function.

        An ``AutocastError`` or a ``MemoryError`` of the function is raised here. Any other exception ends the child
        with a traceback in ``output``, and raises ``ChildCrashError`` as a crash does.
        """
        with self._lock:
            self.start()
            try:
                self._wait_until_ready()
                _send((function, arguments), self._requests)
                answer = pickle.load(self._answers)
            except (EOFError, OSError, pickle.UnpicklingError):
                raise ChildCrashError(self._wait_for_exit()) from None
            except BaseException:
                self.stop()  # or the answer to this call would be taken for the answer to the next
                raise
        if isinstance(answer, Exception):
            raise answer
        return cast(T, answer)

    def stop(self) -> None:
        """End the process, if there is one, and keep what it wrote in ``output``."""
        process, self._process = self._process, None
        if process is None:
            return
        _close_without_flushing(self._requests)  # the child stops when its input ends
        with suppress(subprocess.TimeoutExpired):
            process.wait(self._seconds_to_clean_up)
        process.kill()
        process.wait()
        _close_without_flushing(self._answers)
        with self._log:
            self._log.seek(0)
            self.output = self._log.read().decode(errors="replace").strip()

    def _wait_until_ready(self) -> None:
        self._is_ready = self._is_ready or any(line.endswith(_READY) for line in self._answers)
        if not self._is_ready:
            exit_code = self._wait_for_exit()
            cause = self.output.rpartition("\n")[2] or "Is memory short?"
            raise ProviderError(f"A child process of Python ends with exit code {exit_code} as it starts. {cause}")

    def _wait_for_exit(self) -> int:
        """Return the exit code of a process that has closed its pipes."""
        process = self._process
        assert process is not None
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_EXIT)
        self.stop()
        return process.returncode

    def _leave_to_parent(self) -> None:
        """After a fork, let go of the process and of the lock, which both belong to the parent."""
        self._lock = threading.RLock()
        process, self._process = self._process, None
        if process is not None:
            process.poll()  # this marks it as not ours, so that no warning says it is still running
            for file in (self._requests, self._answers, self._log):
                _close_without_flushing(file)


_children: weakref.WeakSet[Child] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    for child in list(_children):
        child.stop()


def _leave_all_to_parent() -> None:
    for child in list(_children):
        child._leave_to_parent()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_all_to_parent)


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _close_without_flushing(file: Any) -> None:
    """Close a buffered file without its buffer, which may hold half a message, or be locked by another thread."""
    file.raw.close()


def _child_environment() -> dict[str, str]:
    """Return the caller's environment, with a ``PYTHONPATH`` that lets the child import the same libraries."""
    folders = [os.path.abspath(entry) for entry in sys.path if os.path.isdir(entry) and _holds_libraries(entry)]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(folders),
        "PYTHONIOENCODING": "utf-8",
        "TMPDIR": tempfile.gettempdir(),  # the caller's may be relative to another current folder
    }


def _holds_libraries(folder: str) -> bool:
    """Return whether a folder of ``sys.path`` holds libraries, as opposed to the user's own scripts.

    Python puts the current folder or the script's folder on ``sys.path``, where a file such as ``onnx_model.py`` would
    be imported in place of a library's module. So a child gets only the standard library, the folders that packages
    are installed in, and the folders in ``PYTHONPATH`` other than the current one.
    """
    if folder == os.path.dirname(os.__file__) or glob.glob("*.dist-info", root_dir=folder):
        return True
    named = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.path.isdir(entry)]
    return any(os.path.samefile(folder, entry) for entry in named) and not os.path.samefile(folder, os.curdir)


def serve() -> None:
    """Answer calls until the parent closes stdin or dies. This is the main function of the child."""
    # The pipes leave stdin and stdout, so that no library reads a request or prints among the answers.
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, _ignore)  # Ctrl-C reaches the parent too, which decides what to stop
    signal.signal(signal.SIGTERM, _interrupt)
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    try:
        warm_up = pickle.load(requests)
        if warm_up is not None:
            warm_up()
        gc.freeze()  # the collections below need not visit the libraries' objects
        threading.Thread(target=_read_calls, args=(requests, calls), daemon=True).start()
        answers.write(_READY)
        answers.flush()
        while _answer_next(calls, answers):
            gc.collect()  # so that an idle child does not hold on to a model
    except KeyboardInterrupt:
        sys.exit(EXIT_SIGNALLED + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, _ignore)


def _answer_next(calls: queue.SimpleQueue[Any], answers: IO[bytes]) -> bool:
    """Wait for a call and answer it. Return ``False`` if no more calls will come."""
    call = calls.get()
    if call is None:
        return False
    function, arguments = call
    try:
        _send(function(*arguments), answers)
    except (AutocastError, MemoryError) as error:
        _send(error, answers)
    return True


def _read_calls(requests: IO[bytes], calls: queue.SimpleQueue[Any]) -> None:
    """Queue the parent's calls. When its pipe closes, interrupt the call in progress, which nobody waits for."""
    try:
        while True:
            calls.put(pickle.load(requests))
    except EOFError:
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGTERM)
        else:
            signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGTERM)
    finally:
        calls.put(None)


def _ignore(*_: object) -> None:
    """Ignore a signal. Unlike ``SIG_IGN``, this is not inherited by the programs that the child runs."""


def _interrupt(*_: object) -> None:
    """Handle SIGTERM in the child like Ctrl-C, so that the call in progress removes its temporary files."""
    signal.signal(signal.SIGTERM, _ignore)  # a second signal must not cut the clean-up short
    raise KeyboardInterrupt
