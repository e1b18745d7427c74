"""What can go wrong. A message names the thing, what was found, what was expected and the mend."""

import difflib
from collections.abc import Iterable

EXIT_FAULT, EXIT_USAGE, EXIT_TOLERANCE = 1, 2, 3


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


class UsageError(AutocastError, ValueError):
    """An option, or a stored file that an option names, is wrong."""


class OutputError(AutocastError, OSError):
    """A file cannot be written."""


class NoKernelError(ModelError):
    """The model is sound, but the providers in use cannot run one of its operators."""


class RunError(CalibrationDataError):
    """A model failed on one feed."""


def explain(error: Exception) -> tuple[int, str]:
    """The exit code and the message for an error."""
    if isinstance(error, ToleranceError):
        return EXIT_TOLERANCE, str(error)
    if isinstance(error, AutocastError):
        return EXIT_FAULT if type(error) is AutocastError else EXIT_USAGE, str(error)
    if isinstance(error, MemoryError):
        return EXIT_FAULT, "Out of memory. Use smaller samples, or a larger machine."
    return EXIT_FAULT, (
        f"{type(error).__name__}: {brief(error)}. This is a fault in autocast, or in a rule or script of yours; "
        "--log_level DEBUG shows where."
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to ``word``, or nothing."""
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean '{by_lower[near[0]]}'?" if near else ""


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, quoted, and a count of the rest."""
    every = list(names)
    shown = ", ".join(f"'{name}'" for name in every[:most])
    return f"{shown} and {len(every) - most} more" if len(every) > most else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def brief(error: BaseException) -> str:
    """Another library's error, on one line."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:500].rstrip(".")
