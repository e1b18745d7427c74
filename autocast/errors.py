"""What can go wrong. A message names the thing, what was found, what was expected and the fix."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

# What can go wrong. A message names the thing, what was found, what was expected and the fix.

EXIT_FAULT = 1
EXIT_USAGE = 2
EXIT_TOLERANCE = 3
EXIT_SPEEDUP = 4
EXIT_SIGNALLED = 128  # shells report death by a signal as this plus its number

_MAX_BRIEF_CHARACTERS = 500


class AutocastError(Exception):
    """The base of every error that this package raises on purpose."""


class ModelError(AutocastError, ValueError):
    """The model cannot be read or run."""


class CalibrationDataError(AutocastError, ValueError):
    """The calibration data cannot be read, or does not fit the model."""


class ProviderError(AutocastError):
    """An execution provider that was asked for does not load."""


class ToleranceError(AutocastError):
    """The options rule out every model that is within the tolerance."""


class SpeedupError(AutocastError):
    """The result gains less than ``min_speedup`` asks."""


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
    exit_code, message = _explanation(error)
    return Explanation(exit_code, printable(message))


def _explanation(error: Exception) -> Explanation:
    if isinstance(error, ToleranceError):
        return Explanation(EXIT_TOLERANCE, str(error))
    if isinstance(error, SpeedupError):
        return Explanation(EXIT_SPEEDUP, str(error))
    if type(error) is AutocastError:  # only its subclasses are the user's to fix
        return Explanation(EXIT_FAULT, str(error))
    if isinstance(error, AutocastError):
        return Explanation(EXIT_USAGE, str(error))
    if isinstance(error, MemoryError):
        return Explanation(EXIT_FAULT, "Out of memory. Use smaller samples, or a larger machine.")
    message = (
        f"{type(error).__name__}: {brief(error)}. This is a fault in autocast, or in a rule or script of yours; "
        "--log_level DEBUG shows where."
    )
    return Explanation(EXIT_FAULT, message)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to ``word``, or an empty string."""
    by_lowercase = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    if not matches:
        return ""
    return f" Did you mean '{by_lowercase[matches[0]]}'?"


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, quoted, and a count of the rest."""
    all_names = list(names)
    shown = ", ".join(f"'{name}'" for name in all_names[:most])
    if len(all_names) > most:
        return f"{shown} and {len(all_names) - most} more"
    return shown


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 node", "1,200 nodes"."""
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"


def rounded_up(number: float) -> float:
    """The number to two digits, and never less."""
    if math.isinf(number):
        return number
    step = 10.0 ** (math.floor(math.log10(number)) - 1)
    return float(f"{math.ceil(number / step + 1e-9) * step:.2g}")


def brief(error: BaseException) -> str:
    """Another library's error message, on one line and without its final full stop."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    one_line = " ".join(text.split())
    return one_line[:_MAX_BRIEF_CHARACTERS].rstrip(".")


def cannot_run(program: str, error: OSError) -> UsageError:
    return UsageError(
        f"Cannot run '{program}': {brief(error)}. Write the command as a shell takes it, without quotes "
        "around it, as in: -- python app.py"
    )


# Says what to use in place of ModelOpt's internal classes, which are not mirrored.


def not_mirrored(names: str, advice: str) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__``, for ModelOpt's ``names``. An import shows only an ``ImportError``'s text."""

    def refuse(name: str) -> NoReturn:
        if not re.fullmatch(names, name):
            raise AttributeError(name)
        raise ImportError(f"'{name}' is internal to ModelOpt, and autocast does not mirror it. {advice}")

    return refuse
