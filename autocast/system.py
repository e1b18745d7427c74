"""Threads, memory and signals: what the package needs from the operating system beyond files.

ONNX Runtime, NumPy and file writes release the GIL, so a second thread can overlap them. The standard library's pool
is wrapped here, because it would queue all of its items at once, and finish them all even after an error.
"""

from __future__ import annotations

import ctypes
import platform
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

THREADS = 2

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool that cancels its waiting tasks at the end, so that an error or Ctrl-C need not wait for them."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead(
    pool: ThreadPoolExecutor, function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """Yield the results in order. Unlike ``pool.map``, take only a few items ahead, so that memory stays bounded."""
    pending: deque[Future[_Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > THREADS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def in_background(function: Callable[[], _Result]) -> Future[_Result]:
    """Start the function on a daemon thread. Unlike a pool's thread, that does not delay the exit of the process."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def release_freed_memory() -> None:
    """Return freed heap memory to the system.

    glibc keeps the memory of a closed session, and the weights that the next session maps would come on top of it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Delay Ctrl-C and SIGTERM until the end of the block.

    During the import of a native module, a ``KeyboardInterrupt`` would turn into a misleading ``ImportError``.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if callable(signal.getsignal(number))]
    handlers = {number: signal.signal(number, lambda got, _: arrived.append(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
