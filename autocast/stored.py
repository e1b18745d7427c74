"""The versioned JSON files that users keep: plans, statistics and reports."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from autocast.errors import UsageError, brief, suggestion
from autocast.files import AnyPath, check_writable, write_whole

# The release number.

VERSION = "0.3.0"


# The versioned JSON files that users keep: plans, statistics and reports.

MAX_BYTES = 256 << 20
T = TypeVar("T")

_NON_FINITE = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
_NOUNS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}
_MULTILINE_LEVELS = 2
_FLOAT_SAFE_INTEGER = 1 << 1000  # float() overflows a little above this


def strict(value: Any) -> Any:
    """A copy that is strict JSON: infinities and NaN become the strings that ``float`` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        if math.isnan(value):
            return "NaN"
        return "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def header(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"autocast-{kind}", "version": version}


def is_ours(path: Path) -> bool:
    """Whether the file begins with the header that autocast writes."""
    with suppress(OSError), path.open("rb") as file:
        return b'"format": "autocast-' in file.read(64)
    return False


def _one_line(value: Any) -> str:
    return json.dumps(value, allow_nan=False, ensure_ascii=False)


def _format_json(value: Any, depth: int = 0) -> str:
    """JSON with a line for each entry of the two outer levels, so that files diff well."""
    if depth == _MULTILINE_LEVELS or not value or not isinstance(value, dict | list):
        return _one_line(value)
    if isinstance(value, dict):
        opening, closing = "{}"
        entries = [f"{_one_line(key)}: {_format_json(item, depth + 1)}" for key, item in value.items()]
    else:
        opening, closing = "[]"
        entries = [_format_json(item, depth + 1) for item in value]
    indent = "  " * depth
    body = ",\n".join(f"{indent}  {entry}" for entry in entries)
    return f"{opening}\n{body}\n{indent}{closing}"


def write_text(path: AnyPath, text: str) -> None:
    check_writable(Path(path))
    write_whole(Path(path), [text.encode("utf-8", "backslashreplace")])


def write_json(path: AnyPath, document: Mapping[str, Any]) -> None:
    write_text(path, _format_json(strict(document)) + "\n")


def read_text(path: AnyPath, limit: int = MAX_BYTES) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        if Path(path).stat().st_size > limit:
            raise UsageError(f"{path}: the file is larger than the limit of {limit >> 20} MiB.")
        raw = Path(path).read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UsageError(f"{path}: cannot read: {brief(error)}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object as a dict. Raises ``ValueError`` if a key has two different values."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise ValueError(f"'{key}' is given twice, with different values")
    return table


def read_any_json(path: AnyPath) -> Entry:
    text = read_text(path)
    try:
        return Entry(json.loads(text, object_pairs_hook=_without_repeats), str(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: this is not valid JSON: {brief(error)}.") from error


def read_json(path: AnyPath, kind: str, version: int) -> Entry:
    """Open a stored file of this kind, written by this release or an earlier one."""
    root = read_any_json(path)
    if not isinstance(root.value, dict) or root.value.get("format") != f"autocast-{kind}":
        raise UsageError(f'{path}: this is not a {kind} file: it lacks "format": "autocast-{kind}".')
    root["version"].check_version(version)
    return root


@dataclass(frozen=True)
class Entry:
    """A value from a stored file, with its place in that file, so that an error can name it."""

    value: Any
    file: str
    place: str = ""  # such as "nodes[3].name"; empty for the whole file

    def refuse(self, complaint: str) -> NoReturn:
        subject = f"'{self.place}'" if self.place else "the file"
        raise UsageError(f"{self.file}: {subject} {complaint}")

    def of(self, kind: type[T]) -> T:
        """The value, which must be of exactly this type."""
        if type(self.value) is not kind:
            self.refuse(f"must be {_NOUNS[kind]}, not {self.value!r:.60}.")
        return self.value

    def number(self) -> float:
        if isinstance(self.value, str) and self.value in _NON_FINITE:
            return _NON_FINITE[self.value]
        is_usable_integer = type(self.value) is int and abs(self.value) < _FLOAT_SAFE_INTEGER
        if type(self.value) is not float and not is_usable_integer:
            self.refuse(f"must be a number, not {self.value!r:.60}.")
        return float(self.value)

    def integers(self) -> tuple[int, ...]:
        return tuple(item.of(int) for item in self.elements())

    def check_version(self, newest: int) -> None:
        if not 1 <= self.of(int) <= newest:
            self.refuse(f"is {self.value}, but this release reads up to {newest}. Upgrade autocast.")

    def check_keys(self, known: Collection[str]) -> None:
        for key in self.of(dict):
            if key not in known:
                self.refuse(f"has the unknown key '{key}'.{suggestion(key, known)}")

    def __getitem__(self, key: str) -> Entry:
        if key not in self.of(dict):
            self.refuse(f"lacks the key '{key}'.")
        place = f"{self.place}.{key}" if self.place else key
        return Entry(self.value[key], self.file, place)

    def items(self) -> list[tuple[str, Entry]]:
        return [(key, self[key]) for key in self.of(dict)]

    def elements(self) -> list[Entry]:
        return [Entry(item, self.file, f"{self.place}[{i}]") for i, item in enumerate(self.of(list))]
