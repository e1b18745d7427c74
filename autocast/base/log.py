"""Logs, warnings and progress. All of them go to stderr."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from autocast.base.errors import OutputError, UsageError, brief

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
SECONDS_BETWEEN_LINES = 20.0

logger = logging.getLogger("autocast")
_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)
_handlers: list[logging.Handler] = []


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return prefix + super().format(record)


def configure_logging(level: int | str = logging.INFO, log_file: str | os.PathLike[str] | None = None) -> None:
    """Send this package's logs at ``level`` and above to stderr, and to ``log_file`` if one is given."""
    if isinstance(level, str) and (level := level.upper()) not in LEVELS:
        raise UsageError(f"The log level '{level}' is unknown. Use one of {', '.join(LEVELS)}.")
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if log_file is not None:
        try:
            os.makedirs(os.path.dirname(os.path.abspath(log_file)), exist_ok=True)
            handlers.append(logging.FileHandler(log_file, encoding="utf-8"))
        except OSError as error:
            raise OutputError(f"{log_file}: cannot write the log: {brief(error)}.") from error
    for handler in _handlers:
        logger.removeHandler(handler)
        handler.close()
    _handlers[:] = handlers
    for handler in handlers:
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
    logger.setLevel(level)


def warn(message: str) -> None:
    """Log a warning once, and keep it for the report."""
    kept = _warnings.get()
    if kept is not None:
        if message in kept:
            return
        kept.append(message)
    logger.warning("%s", message)


def warnings_so_far() -> list[str]:
    return list(_warnings.get() or ())


@contextmanager
def keeping_warnings() -> Iterator[None]:
    token = _warnings.set([])
    try:
        yield
    finally:
        _warnings.reset(token)


@contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[], object]]:
    """Yields a function to call after each step: a bar on a terminal, else an occasional line."""
    if sys.stderr is not None and sys.stderr.isatty() and logger.level <= logging.INFO:
        from tqdm import tqdm

        with tqdm(desc=title, total=total, unit=unit, leave=False) as bar:
            yield bar.update
        return
    done, last = 0, time.monotonic()

    def step() -> None:
        nonlocal done, last
        done += 1
        if time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            logger.info("%s: %d%s %ss", title, done, f" of {total}" if total else "", unit)

    yield step
