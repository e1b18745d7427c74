"""Runs the user's application as a shell would: with our streams, our signals, and its own exit code."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from autocast.base.errors import EXIT_SIGNALLED, cannot_run
from autocast.flows.record import environment_for, recording_into

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def record(output_path: str, application: list[str]) -> int:
    with recording_into(output_path) as prefix:
        return run_application(application, os.environ | environment_for(prefix))


def run_application(command: Sequence[str], environment: Mapping[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise cannot_run(command[0], error) from error

    def pass_on(number: int, _: object) -> None:
        # A terminal sends Ctrl-C to the application by itself.
        if number != signal.SIGINT or not any(map(os.isatty, range(3))):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        code = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return code if code >= 0 else EXIT_SIGNALLED - code
