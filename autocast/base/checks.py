"""Checks of the values that users give to options. Each returns the value in its one stored form."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from autocast.base import syntax
from autocast.base.errors import UsageError
from autocast.base.precision import FORMATS
from autocast.base.scripts import script_of

DEFAULT_KEY = ""  # among limits by output name, that of all other outputs
PREPROCESSINGS = ("imagenet", "yolo", "raw")
Limits = float | Mapping[str, float]

_UNLIMITED = 1 << 62
_LARGEST_OPSET = 1000
_LARGEST_BATCH = (1 << 31) - 1  # TensorRT's limit on a dimension


def wrong(flag: str, value: object, wanted: str) -> UsageError:
    return UsageError(f"{flag} must be {wanted}, not {value!r:.80}.")


def switch(value: Any, flag: str) -> bool:
    if not isinstance(value, int) or value not in (False, True):
        raise wrong(flag, value, "true or false")
    return bool(value)


def text(value: Any, flag: str) -> str:
    if not isinstance(value, str):
        raise wrong(flag, value, "text")
    return value


def format_name(value: Any, flag: str) -> str:
    name = text(value, flag).lower()
    if name not in FORMATS:
        raise wrong(flag, value, " or ".join(FORMATS))
    return name


def count(value: Any, flag: str, most: int = _UNLIMITED) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not 0 <= int(value) <= most:
        upper_end = "up" if most == _UNLIMITED else f"to {most}"
        raise wrong(flag, value, f"a whole number from 0 {upper_end}")
    return int(value)


def opset(value: Any, flag: str) -> int:
    return count(value, flag, _LARGEST_OPSET)


def batch_size(value: Any, flag: str) -> int:
    if value == 0:
        raise wrong(flag, value, "1 or more")
    return count(value, flag, _LARGEST_BATCH)


def gpu(value: Any, flag: str) -> str:
    """Return a GPU's name as the table spells it, so that "RTX 4090" is "rtx4090"."""
    return re.sub(r"[\s_-]", "", text(value, flag).lower())


def limit(value: Any, flag: str) -> int | None:
    """A count, where infinity means that there is no limit."""
    return None if value == math.inf else count(value, flag)


def positive(value: Any, flag: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not value > 0:
        raise wrong(flag, value, "a number above 0")
    if isinstance(value, int) and value > 1e308:  # float() would overflow
        return math.inf
    return float(value)


def not_negative(value: Any, flag: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not value >= 0:
        raise wrong(flag, value, "a number from 0 up")
    return positive(value, flag) if value else 0.0


def _limits(value: Any, flag: str, check: Callable[[Any, str], float]) -> Limits | None:
    """A number; a mapping from output names to numbers; or entries such as "0.01" and "scores:0.001"."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        entries = value if isinstance(value, list | tuple) else [value]
        pairs = [_name_and_number(entry) for entry in entries]
    found = {text(name, f"An output's name in {flag}"): check(_as_number(number), flag) for name, number in pairs}
    return found.get(DEFAULT_KEY) if found.keys() <= {DEFAULT_KEY} else found


def _name_and_number(entry: Any) -> tuple[str, Any]:
    if not isinstance(entry, str):
        return DEFAULT_KEY, entry
    name, _, number = entry.rpartition(":")  # a name may hold colons too
    return name, number


def _as_number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def tolerances(value: Any, flag: str) -> Limits | None:
    return _limits(value, flag, positive)


def element_limits(value: Any, flag: str) -> Limits | None:
    return _limits(value, flag, not_negative)


def metric(value: Any, flag: str) -> Any:
    if isinstance(value, list) and len(value) == 1:  # as a job file gives paths
        (value,) = value
    given = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not callable(given) and not (isinstance(given, str) and script_of(given)):
        raise wrong(flag, value, "a function, or script.py:function")
    return given


def texts(value: Any, flag: str) -> tuple[str, ...]:
    """One text or path, or several."""
    items = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(items, Iterable) or isinstance(items, Mapping):
        raise wrong(flag, value, "text, or a list of texts")
    found = []
    for item in items:
        entry = os.fspath(item) if isinstance(item, os.PathLike) else item
        if not isinstance(entry, str):
            raise wrong(flag, value, "text, or a list of texts")
        found.append(entry)
    return tuple(found)


def patterns(value: Any, flag: str) -> tuple[str, ...]:
    given = texts(value, flag)
    for pattern in given:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(
                f"{flag}: '{pattern}' is not a regular expression ({error}). "
                "Write .* for any text, and put a backslash before a literal bracket."
            ) from error
    return given


def _entries(value: Any, flag: str, parse: Callable[[Iterable[str]], object]) -> tuple[str, ...]:
    """Entries in a flag's own syntax. In Python, a mapping from names to lists says the same."""
    if isinstance(value, Mapping) and all(isinstance(items, list | tuple) for items in value.values()):
        value = [f"{name}:[{','.join(map(str, items))}]" for name, items in value.items()]
    entries = texts(value, flag)
    parse(entries)
    return entries


def shapes(value: Any, flag: str) -> tuple[str, ...]:
    return _entries(value, flag, lambda entries: syntax.parse_shapes(entries, flag))


def plugin_types(value: Any, flag: str) -> tuple[str, ...]:
    return _entries(value, flag, syntax.parse_plugin_types)


def ranges(value: Any, flag: str) -> tuple[str, ...]:
    if isinstance(value, list | tuple) and value and all(isinstance(bound, numbers.Real) for bound in value):
        value = {"": value}  # one range, for all inputs
    return _entries(value, flag, syntax.parse_ranges)


def states(value: Any, flag: str) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{output}:{name}" for output, name in value.items()]
    return _entries(value, flag, syntax.parse_states)


def preprocess(value: Any, flag: str) -> str:
    if isinstance(value, list) and len(value) == 1:  # as a job file gives paths
        (value,) = value
    given = text(os.fspath(value) if isinstance(value, os.PathLike) else value, flag)
    if given.lower() in PREPROCESSINGS:
        return given.lower()
    if not given.lower().endswith(".json") and not os.path.exists(given):
        raise wrong(flag, value, f"{', '.join(PREPROCESSINGS)} or the path of a preprocessor_config.json")
    return given


def provider(value: Any, flag: str) -> str:
    return str(syntax.parse_provider(text(value, flag), flag))


def providers(value: Any, flag: str) -> tuple[str, ...] | None:
    return tuple(provider(name, flag) for name in texts(value, flag)) or None


def node_rule(value: Any, flag: str) -> Any:
    if isinstance(value, type) or not callable(getattr(value, "check", None)):
        raise wrong(flag, value, "an object with a check(node) method")
    return value


def blocked_tensors(value: Any, flag: str) -> dict[str, dict[str, tuple[int, ...]]]:
    misshapen = wrong(flag, value, 'of the form {op_type: {"inp": [0], "out": [0]}}')
    if not isinstance(value, Mapping):
        raise misshapen
    blocked: dict[str, dict[str, tuple[int, ...]]] = {}
    for op_type, sides in value.items():
        if not isinstance(sides, Mapping) or not set(sides) <= {"inp", "out"}:
            raise misshapen
        blocked[op_type] = {}
        for side, indices in sides.items():
            if not isinstance(indices, list | tuple | set):
                raise misshapen
            blocked[op_type][side] = tuple(count(index, f"An index in {flag}") for index in indices)
    return blocked
