"""Running the command line, in this process or in its own."""

import io
import os
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from autocast.cli import main

posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs links, fork or signals")


class Ended(NamedTuple):
    code: int
    out: str
    err: str


def cli(*words):
    out, err, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    with redirect_stdout(out), redirect_stderr(err):
        code = main([str(word) for word in words])
    signal.signal(signal.SIGTERM, handler)
    return Ended(code, out.getvalue(), err.getvalue())


def refusal(*words):
    """The one message of a command that must end with exit code 2."""
    ended = cli(*words)
    assert (ended.code, ended.out) == (2, ""), ended
    (message,) = [line for line in ended.err.splitlines() if not line.startswith("warning: ")]
    assert message.startswith("error: ")
    return message


def command(*words):
    return [sys.executable, "-m", "autocast", *map(str, words)]


def process(*words, **options):
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=240, **options)
    return Ended(done.returncode, done.stdout, done.stderr)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value
