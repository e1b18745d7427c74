"""Users' own Python scripts, named as ``script.py[:function]``."""

from __future__ import annotations

import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from autocast.base.errors import AutocastError, brief

SCRIPT_ERRORS = (Exception, SystemExit)  # a script's sys.exit(0) must not pass for our success


class Script(NamedTuple):
    path: Path
    function: str


def script_of(text: str, default_function: str = "load_data") -> Script | None:
    """The script and the function, if the text names them."""
    match = re.fullmatch(r"(?P<path>.*\.py)(?::(?P<function>\w+))?", text, re.DOTALL)
    if match is None or os.path.isdir(text):
        return None
    return Script(Path(match["path"]), match["function"] or default_function)


@contextmanager
def importing_beside(script: Script) -> Iterator[None]:
    """Let a script import its neighbours, and keep what it prints out of the summary."""
    folder = str(script.path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path.remove(folder)


def load_function(script: Script, error_type: type[AutocastError], purpose: str) -> Callable[..., Any]:
    """Run the script, and return its function. ``purpose`` is what messages call it."""
    path = script.path
    if not path.is_file():
        raise error_type(f"{path}: no such script. Check the path of {purpose}.")
    try:
        function: object = runpy.run_path(str(path), run_name=path.stem).get(script.function)
    except SCRIPT_ERRORS as error:
        raise script_failure(script, error, error_type) from error
    if not callable(function):
        raise error_type(f"{path}: it has no function '{script.function}'. Name one as {path}:FUNCTION.")
    return function


def script_failure(script: Script, error: BaseException, error_type: type[AutocastError]) -> AutocastError:
    return error_type(f"{script.path}: the script raised {type(error).__name__}: {brief(error)}.")
