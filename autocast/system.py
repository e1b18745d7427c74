"""Signals that arrive while native code runs."""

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

# Work on two threads. ONNX Runtime, NumPy and file writes release Python's lock, so they gain from it.

THREADS = 2

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its waiting tasks at the end, so that an error or Ctrl-C need not wait for them."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead(
    pool: ThreadPoolExecutor, function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """The results in order. Unlike ``pool.map`` it takes only a few items ahead, so that memory stays bounded."""
    pending: deque[Future[_Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > THREADS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def in_background(function: Callable[[], _Result]) -> Future[_Result]:
    """Start the function on a thread of its own, for which the process does not wait when it ends."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


# Gives freed memory back to the system.


def release_freed_memory() -> None:
    """glibc keeps what a closed session held, and the weights that the next one maps would come on top of that."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


# Signals that arrive while native code runs.


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Let Ctrl-C and SIGTERM wait for the end of the block. In a native import they would become ImportErrors."""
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
