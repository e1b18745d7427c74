"""Logs, warnings and progress, all of which go to stderr so that stdout holds only the summary.

``warn`` both logs a warning and keeps it for the report. Messages quote names from the model, so control characters in
them are escaped: a model must not be able to forge a line of output.
"""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from autocast.errors import OutputError, UsageError, brief, printable

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
SECONDS_BETWEEN_LINES = 20.0

logger = logging.getLogger("autocast")
_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)
_handlers: list[logging.Handler] = []


def _escape_message(record: logging.LogRecord) -> bool:
    """Escape control characters on the logger itself, so that an application's own handlers are safe too."""
    record.msg, record.args = printable(record.getMessage()), None
    return True


logger.addFilter(_escape_message)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        lines = super().format(record).split("\n")  # only a traceback has several
        return prefix + "\n".join(map(printable, lines))


def configure_logging(level: int | str | None = logging.INFO, log_file: str | os.PathLike[str] | None = None) -> None:
    """Send this package's logs to stderr.

    Args:
        level: The lowest level to show, as a number or a name such as "DEBUG".
        log_file: A file that gets the logs too.
    """
    if isinstance(level, str):
        level = level.upper()
        if level not in LEVELS:
            raise UsageError(f"The log level '{level}' is unknown. Use one of {', '.join(LEVELS)}.")
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if log_file is not None:
        try:
            os.makedirs(os.path.dirname(os.path.abspath(log_file)), exist_ok=True)
            handlers.append(logging.FileHandler(log_file, encoding="utf-8"))
        except OSError as error:
            raise OutputError(f"{log_file}: cannot write the log: {brief(error)}.") from error

    # Only the handlers of an earlier call are replaced. The application's own handlers stay.
    for handler in _handlers:
        logger.removeHandler(handler)
        handler.close()
    _handlers[:] = handlers
    for handler in handlers:
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
    logger.setLevel(logging.INFO if level is None else level)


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
    """Collect the warnings of this block for ``warnings_so_far``."""
    token = _warnings.set([])
    try:
        yield
    finally:
        _warnings.reset(token)


@contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[], object]]:
    """Yield a function to call after each step. It draws a bar on a terminal, and elsewhere logs an occasional line."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if is_terminal and logger.level <= logging.INFO:
        from tqdm import tqdm

        with tqdm(desc=title, total=total, unit=unit, leave=False) as bar:
            yield bar.update
        return
    done = 0
    last_logged = time.monotonic()
    of_total = f" of {total}" if total else ""

    def step() -> None:
        nonlocal done, last_logged
        done += 1
        if time.monotonic() - last_logged >= SECONDS_BETWEEN_LINES:
            last_logged = time.monotonic()
            logger.info("%s: %d%s %ss", title, done, of_total, unit)

    yield step
