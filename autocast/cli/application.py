"""Runs the user's application as a shell would: with our streams, our signals, and its own exit code."""

from __future__ import annotations

import signal
import subprocess
from collections.abc import Mapping, Sequence

from autocast.base.errors import EXIT_SIGNALLED, UsageError, brief


def run_application(command: Sequence[str], environment: Mapping[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UsageError(f"Cannot run '{command[0]}': {brief(error)}. Give the command after --.") from error
    # A terminal sends Ctrl-C to the application too, which decides what that means.
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
    }
    try:
        code = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return code if code >= 0 else EXIT_SIGNALLED - code
