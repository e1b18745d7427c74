"""Reads and writes the versioned JSON files that users keep, such as plans, statistics and reports.

Every such file is a JSON object that begins with a header: ``{"format": "autocast-plan", "version": 4, ...}``.
A release opens every earlier version of a format, and refuses a newer one. ``docs/formats.md`` describes the formats.

The module that owns a format declares its keys as a ``msgspec.Struct``, which this module calls a schema. A key that a
later version added has a default in the schema, and that default is the migration of older files.

Users edit these files by hand, so an error names the file, the key, what was expected and what was found::

    p.json: 'rescaled.h' must be a whole number, not 1.5.

``convert`` words the part after the colon, and ``naming`` puts the file before it.

"""

from __future__ import annotations

import bisect
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from autocast.errors import UsageError, brief, suggestion
from autocast.files import AnyPath, check_writable, write_whole

T = TypeVar("T")

_MAX_BYTES = 256 << 20
_MULTILINE_LEVELS = 2
# msgspec's names of types, in the words of our messages.
_NOUNS = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}

# Writing


def header(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"autocast-{kind}", "version": version}


def strict(value: Any) -> Any:
    """Return a copy that is strict JSON: infinities and NaN become the strings that ``float`` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def to_document(kind: str, version: int, content: object) -> dict[str, Any]:
    """Return an instance of a schema as it is saved: plain, strict JSON values after a header."""
    values = msgspec.to_builtins(content, enc_hook=lambda numpy_scalar: numpy_scalar.item())
    return header(kind, version) | dict(strict(values))


def write_text(path: AnyPath, text: str) -> None:
    check_writable(Path(path))
    write_whole(Path(path), [text.encode("utf-8", "backslashreplace")])


def write_json(path: AnyPath, document: Mapping[str, Any]) -> None:
    write_text(path, _format_json(strict(document)) + "\n")


def _format_json(value: Any, depth: int = 0) -> str:
    """Return JSON with a line for each entry of the two outer levels, so that files are easy to edit and to diff."""
    if depth == _MULTILINE_LEVELS or not value or not isinstance(value, dict | list):
        return json.dumps(value, allow_nan=False, ensure_ascii=False)
    if isinstance(value, dict):
        opening, closing = "{}"
        entries = [f"{_format_json(key)}: {_format_json(item, depth + 1)}" for key, item in value.items()]
    else:
        opening, closing = "[]"
        entries = [_format_json(item, depth + 1) for item in value]
    indent = "  " * depth
    body = ",\n".join(f"{indent}  {entry}" for entry in entries)
    return f"{opening}\n{body}\n{indent}{closing}"


# Reading


def is_ours(path: Path) -> bool:
    """Return whether the file begins with the header that autocast writes."""
    with suppress(OSError), path.open("rb") as file:
        return b'"format": "autocast-' in file.read(64)
    return False


def read_text(path: AnyPath, limit: int = _MAX_BYTES) -> str:
    """Read a text file as editors save it: UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        if Path(path).stat().st_size > limit:
            raise UsageError(f"{path}: the file is larger than the limit of {limit >> 20} MiB.")
        raw = Path(path).read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UsageError(f"{path}: cannot read: {brief(error)}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: AnyPath) -> Any:
    """Read any JSON file. The standard library parses it, because msgspec would not notice a repeated key."""
    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: this is not valid JSON: {brief(error)}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise ValueError(f"'{key}' is given twice, with different values")
    return table


def read_document(path: AnyPath, kind: str, version: int) -> dict[str, Any]:
    """Read a stored file of this kind, of this format version or an earlier one. Only its header is checked."""
    document = read_json(path)
    with naming(path):
        if not isinstance(document, dict) or document.get("format") != f"autocast-{kind}":
            raise UsageError(f'this is not a {kind} file: it lacks "format": "autocast-{kind}".')
        check_version(document.get("version"), version)
    return document


def load(path: AnyPath, kind: str, version: int, schema: type[T]) -> T:
    """Read a stored file as ``read_document`` does, and check all of it against its schema."""
    document = read_document(path, kind, version)
    with naming(path):
        return convert(document, schema)


# Checking


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put the subject, which is usually a file, before the message of any ``UsageError`` from the block."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from error


def check_version(found: Any, newest: int) -> None:
    if not 1 <= convert(found, int, "version") <= newest:
        raise UsageError(f"'version' is {found}, but this release reads up to {newest}. Upgrade autocast.")


def check_keys(table: Mapping[str, Any], known: Collection[str], place: str = "") -> None:
    """Refuse a key that is not known, and suggest the nearest one, which msgspec would not do."""
    for key in table:
        if key not in known:
            raise UsageError(f"{_subject(place)} has the unknown key '{key}'.{suggestion(key, known)}")


def convert(value: Any, schema: type[T], place: str = "") -> T:
    """Return parsed JSON or TOML as an instance of the schema, or raise a ``UsageError`` that names the wrong key.

    ``place`` is where the value lies in its file, such as "options", and is empty for the whole file. The conversion is
    msgspec's lax one, which reads "Infinity" as a float and 224.0 as an integer. A value that is refused may be left
    with entries missing.
    """
    try:
        return msgspec.convert(value, schema, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        message = str(error)

    # msgspec's messages look like: Expected `int`, got `str` - at `$.ranges[...].fingerprints[0]`
    problem, _, path = message.partition(" - at `$")
    found = value
    for name, index in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", path):
        if index.isdigit():
            found, place = found[int(index)], f"{place}[{index}]"
        else:
            key = name or _failing_key(found, value, schema, message)
            found, place = found[key], f"{place}.{key}"
    raise UsageError(f"{_subject(place)} {_complaint(problem, found)}.")


def _failing_key(table: dict[str, Any], whole: Any, schema: type, message: str) -> str:
    """Return the key of ``table``, a part of ``whole``, that msgspec's message hides behind ``[...]``.

    msgspec stops at the first wrong entry. So that entry ends the shortest prefix of the table that gives the same
    message, and a binary search finds it. The table is left holding that prefix.
    """
    entries = list(table.items())

    def fails_up_to(last: int) -> bool:
        table.clear()
        table.update(entries[: last + 1])
        try:
            msgspec.convert(whole, schema, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            return str(error) == message
        return False

    position = bisect.bisect_left(range(len(entries)), True, key=fails_up_to)
    fails_up_to(position)
    return entries[position][0]


def _complaint(problem: str, found: Any) -> str:
    """Reword msgspec's description of a problem as the predicate of a sentence."""
    if missing := re.fullmatch("Object missing required field `(.*)`", problem):
        return f"lacks the key '{missing[1]}'"
    if expected := re.fullmatch("Expected `(.*?)`(.*?)(?:, got .*)?", problem):
        types = " or ".join(_NOUNS.get(name, name) for name in expected[1].split(" | "))
        return f"must be {types}{expected[2]}, not {found!r:.60}"
    return f"cannot be {found!r:.60} ({problem})"


def _subject(place: str) -> str:
    return f"'{place.removeprefix('.')}'" if place else "the file"
