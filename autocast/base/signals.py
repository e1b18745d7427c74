"""Signals that arrive while native code runs."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from autocast.base.errors import EXIT_USAGE
from autocast.base.files import remove_scratch_files

_BUS_ERROR = (
    b"error: A file could no longer be read while it was mapped: the model was cut short or replaced during the run, "
    b"or its disk failed. Convert again once it is whole.\n"
)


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


def _end_after_a_bus_error(_: int) -> None:
    os.write(2, _BUS_ERROR)
    remove_scratch_files()
    os._exit(EXIT_USAGE)


_BUS_ERROR_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_end_after_a_bus_error)


def explain_bus_errors() -> None:
    """End this process with a message if a mapped file shrinks. Python's own handlers run too late for that."""
    if sys.platform != "win32":
        ctypes.CDLL(None).signal(int(signal.SIGBUS), _BUS_ERROR_HANDLER)
