"""The entry point: turns every way of ending into one message and an exit code."""

from __future__ import annotations

import atexit
import gc
import io
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from autocast.base.declarations import RECORD
from autocast.base.errors import EXIT_SIGNALLED, explain
from autocast.base.log import configure_logging, logger
from autocast.base.signals import deferring_interrupts, explain_bus_errors
from autocast.cli.flags import parse

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's 700, collecting takes a third of the time for a large graph
_SIGPIPE = 13  # Windows has no signal.SIGPIPE


class _Terminated(KeyboardInterrupt):
    """A scheduler's SIGTERM unwinds as Ctrl-C does, so that temporary files are removed."""


def _terminate(*_: object) -> None:
    raise _Terminated


def _function_of(command: str) -> Callable[..., int]:
    """An application that is recorded does not wait for the converter's imports."""
    if command == RECORD:
        from autocast.cli.application import record

        return record
    from autocast.cli.commands import COMMANDS

    return COMMANDS[command]


def main(argv: Sequence[str] | None = None) -> int:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)
    explain_bus_errors()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # spares the interpreter's last collection, which would walk every graph
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names from a model, on a narrow console
    try:
        command, arguments = parse(sys.argv[1:] if argv is None else list(argv))
        configure_logging(arguments.pop("log_level"))
        with deferring_interrupts():
            run = _function_of(command)
        code = run(**arguments)
    except KeyboardInterrupt as interrupt:
        return EXIT_SIGNALLED + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # as under `| head`; the files are already written
        return EXIT_SIGNALLED + _SIGPIPE
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # a later import was interrupted
            return EXIT_SIGNALLED + signal.SIGINT
        logger.debug("The traceback:", exc_info=True)
        code, message = explain(error)
        if sys.stderr is not None:
            with suppress(OSError):
                print(f"error: {message}", file=sys.stderr)
    return code
