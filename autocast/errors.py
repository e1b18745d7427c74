"""The package's exceptions, the exit codes that they map to, and helpers for the wording of messages.

An error that the user can fix is a subclass of ``AutocastError``. Its message names the thing, what was found, what
was expected and the fix. The command line prints any exception as one line, through ``explain``.
"""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

EXIT_FAULT = 1
EXIT_USAGE = 2
EXIT_TOLERANCE = 3
EXIT_SPEEDUP = 4
EXIT_SIGNALLED = 128  # shells report death by a signal as this plus its number

_MAX_BRIEF_CHARACTERS = 500


class AutocastError(Exception):
    """The base of every error that this package raises on purpose."""

    report: Any = None  # of the result that this error refuses, if there is one


class ModelError(AutocastError, ValueError):
    """The model cannot be read or run."""


class CalibrationDataError(AutocastError, ValueError):
    """The calibration data cannot be read, or does not fit the model."""


class ProviderError(AutocastError):
    """An execution provider that was asked for does not load."""


class ToleranceError(AutocastError):
    """The options rule out every model that is within the tolerance."""


class SpeedupError(AutocastError):
    """The estimated speed-up of the result is below ``min_speedup``."""


class UsageError(AutocastError, ValueError):
    """An option, or a stored file that an option names, is wrong."""


class OutputError(AutocastError, OSError):
    """A file cannot be written."""


class MissingModelError(ModelError, FileNotFoundError):
    """No file has the model's path."""


class NoKernelError(ModelError):
    """The model is valid, but the providers in use cannot run one of its operators."""


class RunError(CalibrationDataError):
    """A model failed on one feed."""


class Explanation(NamedTuple):
    exit_code: int
    message: str


def printable(text: str) -> str:
    """Escape line breaks, terminal escapes and the like. Names come from a model, and could forge a line of output."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def explain(error: Exception) -> Explanation:
    """Return the exit code and the one-line message for an error."""
    if isinstance(error, AutocastError):
        # The base class itself stands for a fault in autocast. Its subclasses are the user's to fix.
        exit_codes = {AutocastError: EXIT_FAULT, ToleranceError: EXIT_TOLERANCE, SpeedupError: EXIT_SPEEDUP}
        return Explanation(exit_codes.get(type(error), EXIT_USAGE), printable(str(error)))
    if isinstance(error, MemoryError):
        return Explanation(EXIT_FAULT, "Out of memory. Use smaller samples, or a larger machine.")
    message = (
        f"{type(error).__name__}: {brief(error)}. This is a fault in autocast, or in a rule or script of yours; "
        "--log_level DEBUG shows where."
    )
    return Explanation(EXIT_FAULT, printable(message))


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known word that is closest to ``word``, or "" if none is close."""
    by_lowercase = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    if not matches:
        return ""
    return f" Did you mean '{by_lowercase[matches[0]]}'?"


def listing(names: Iterable[str], most: int = 5) -> str:
    """Return the first few names in quotes, and a count of the rest: "'a', 'b' and 3 more"."""
    all_names = list(names)
    shown = ", ".join(f"'{name}'" for name in all_names[:most])
    if len(all_names) > most:
        return f"{shown} and {len(all_names) - most} more"
    return shown


def counted(count: int, noun: str) -> str:
    """Return a count with its noun: "1 node", "1,200 nodes"."""
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"


def rounded_up(number: float) -> float:
    """Round a positive number up to two significant digits."""
    if math.isinf(number):
        return number
    step = 10.0 ** (math.floor(math.log10(number)) - 1)
    return float(f"{math.ceil(number / step + 1e-9) * step:.2g}")


def brief(error: BaseException | str) -> str:
    """Return another library's error message on one line and without its final full stop, to be quoted in ours."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    one_line = " ".join(text.split())
    return one_line[:_MAX_BRIEF_CHARACTERS].rstrip(".")


def cannot_run(program: str, error: OSError) -> UsageError:
    """Return the error for an application's command that could not be started."""
    return UsageError(
        f"Cannot run '{program}': {brief(error)}. Write the command as a shell takes it, without quotes "
        "around it, as in: -- python app.py"
    )


def not_mirrored(names: str, advice: str) -> Callable[[str], NoReturn]:
    """Return a module's ``__getattr__`` that gives ``advice`` for those internals of ModelOpt that match ``names``.

    It raises ``ImportError``, because ``from module import name`` discards the text of an ``AttributeError``.
    """

    def refuse(name: str) -> NoReturn:
        if not re.fullmatch(names, name):
            raise AttributeError(name)
        raise ImportError(f"'{name}' is internal to ModelOpt, and autocast does not mirror it. {advice}")

    return refuse
