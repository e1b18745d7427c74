"""Gives freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc keeps what a closed session held, and the weights that the next one maps would come on top of that."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
