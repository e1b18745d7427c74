"""Parses and checks the values that users give to options, and loads the Python scripts that they name.

A value may come from the command line, from Python, from a job file or from a plan, so one option can arrive in several
forms. ``--input_shapes`` may be the text ``"x:[1,3]"``, a list of such texts, or the mapping ``{"x": [1, 3]}``.

The file has three parts:

- The ``parse_`` functions read the flags that have a syntax of their own.
- The script functions run a user's ``script.py[:function]``, for calibration data or for a metric.
- The checks, which ``config.py`` attaches to the options. A check takes a value and the name of its flag. It returns
  the value in the one form that ``Options`` and plans store, or raises a ``UsageError`` that says what is expected.
"""

from __future__ import annotations

import math
import numbers
import os
import re
import runpy
import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from autocast.arrays import FORMATS
from autocast.errors import AutocastError, UsageError, brief, listing, suggestion
from autocast.log import LEVELS

# Flags with a syntax of their own

_PROVIDERS = ("cpu", "cuda", "trt", "dml", "webgpu")
_PLUGIN_TYPES = ("fp32", "fp16", "bf16", "int64", "int32", "int8", "uint8", "bool")

_DIMENSION_LIMIT = 1 << 62
_NAMED_LIST = re.compile(r"(?:(?P<name>.*):)?\[(?P<items>[^\[\]]*)\]", re.DOTALL)
_TYPE = f"(?ai:{'|'.join(_PLUGIN_TYPES)})"
_TYPES = rf"(?:{_TYPE}\b|,)*"
_PLUGIN = re.compile(rf"(?P<op>[^:\[\]]+):(?:(?P<all>{_TYPE})|\[(?P<inputs>{_TYPES})\]:\[(?P<outputs>{_TYPES})\])")


@dataclass(frozen=True)
class Provider:
    """An execution provider of ONNX Runtime, by its short name, and the number of its device."""

    kind: str
    device: int = 0

    def __str__(self) -> str:
        if self.kind in ("cuda", "dml") or self.device:
            return f"{self.kind}:{self.device}"
        return self.kind


@dataclass(frozen=True)
class PluginTypes:
    """The types of a plugin's inputs and outputs. A single type applies to all the operands on its side."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Shard(NamedTuple):
    """Every ``step``-th feed, starting at feed ``first``."""

    first: int
    step: int


def parse_provider(text: str, flag: str) -> Provider:
    """Parse ``cuda`` or ``cuda:1``, or ONNX Runtime's own name, such as ``CUDAExecutionProvider``."""
    short_name = text.strip().lower().removesuffix("executionprovider")
    kind, colon, device = short_name.partition(":")
    if kind == "tensorrt":
        kind = "trt"
    message = f"{flag}: '{text}' is not a provider. Use cpu, cuda[:N], trt, dml[:N] or webgpu."
    if kind not in _PROVIDERS:
        raise UsageError(message + suggestion(kind, _PROVIDERS))
    if colon and not re.fullmatch(r"[0-9]{1,4}", device):
        raise UsageError(message)
    return Provider(kind, int(device or 0))


def _named_list(text: str) -> tuple[str, list[str]]:
    """Split ``name:[a,b]`` or ``[a,b]`` into the name, which may be empty, and the items. Raises ``ValueError``."""
    match = _NAMED_LIST.fullmatch(text.strip())
    if match is None:
        raise ValueError(text)
    items = match["items"].split(",") if match["items"].strip() else []
    return match["name"] or "", items


def parse_states(entries: Iterable[str], outputs: Container[str] = ()) -> list[tuple[str, str]]:
    """Parse ``OUTPUT:INPUT`` entries. Names may hold colons too, so a split after one of ``outputs`` is preferred."""
    pairs = []
    for entry in entries:
        splits = [(entry[: colon.start()], entry[colon.end() :]) for colon in re.finditer("(?<=.):(?=.)", entry)]
        if not splits:
            raise UsageError(f"--state: '{entry}' is not of the form OUTPUT:INPUT, as in 'h_next:h'.")
        pairs.append(next((split for split in reversed(splits) if split[0] in outputs), splits[0]))
    return pairs


def parse_shapes(entries: Iterable[str], flag: str = "--input_shapes") -> dict[str, tuple[int, ...]]:
    """Parse entries such as ``name:[1,3,224,224]``, where the name may hold wildcards."""
    shapes = {}
    for entry in entries:
        try:
            name, items = _named_list(entry)
            shape = tuple(map(int, items))
            if not name or not all(0 <= size < _DIMENSION_LIMIT for size in shape):
                raise ValueError(entry)
        except ValueError:
            raise UsageError(f"{flag}: cannot read '{entry}'. Write 'name:[1,3,224,224]'.") from None
        shapes[name] = shape
    return shapes


def names_matching(pattern: str, names: Collection[str]) -> list[str]:
    """Return the name that equals the pattern, or else all names that match it as a wildcard."""
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def inputs_matching(pattern: str, inputs: Collection[str], flag: str) -> list[str]:
    """Return the model's inputs that an entry of a flag names, and refuse an entry that names none."""
    names = names_matching(pattern, inputs)
    if not names:
        hint = suggestion(pattern, inputs)
        raise UsageError(f"{flag}: '{pattern}' matches no input. The model takes {listing(inputs, 20)}.{hint}")
    return names


def shape_for(name: str, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...] | None:
    """Return the shape that is given for an input, by its name or else by the first wildcard that matches."""
    matching = (shape for pattern, shape in shapes.items() if fnmatchcase(name, pattern))
    return shapes[name] if name in shapes else next(matching, None)


def parse_ranges(entries: Iterable[str]) -> dict[str, tuple[float, float]]:
    """Parse ``name:[low,high]`` entries. A range without a name is the default, and has the key ``""``."""
    ranges = {}
    for entry in entries:
        try:
            name, items = _named_list(entry)
            low, high = map(float, items)
            if not (low <= high and math.isfinite(high - low)):
                raise ValueError(entry)
        except ValueError:
            message = f"--val_range: cannot read '{entry}'. Write 'name:[low,high]' or '[low,high]', low first."
            raise UsageError(message) from None
        ranges[name] = (low, high)
    return ranges


def parse_plugin_types(entries: Iterable[str]) -> dict[str, PluginTypes]:
    """Parse entries such as ``Op:fp16`` or ``Op:[fp16,fp32]:[fp16]``, and return the types by operator."""
    plugins = {}
    for entry in entries:
        match = _PLUGIN.fullmatch(entry.replace(" ", ""))
        if match is None:
            raise UsageError(
                f"--trt_plugins_precision: cannot read '{entry}'. Write 'Op:fp16' or "
                f"'Op:[fp16,fp32]:[fp16]', with types from {', '.join(_PLUGIN_TYPES)}."
            )
        inputs = re.findall(r"\w+", (match["all"] or match["inputs"]).lower())
        outputs = re.findall(r"\w+", (match["all"] or match["outputs"]).lower())
        plugins[match["op"]] = PluginTypes(tuple(inputs), tuple(outputs))
    return plugins


def parse_shard(text: str, flag: str = "--shard") -> Shard:
    """Parse ``I/N``, where I is counted from 0."""
    match = re.fullmatch(r"(?P<first>[0-9]{1,9})/(?P<step>[0-9]{1,9})", text.strip())
    if match is None or int(match["first"]) >= int(match["step"]):
        raise UsageError(f"{flag}: cannot read '{text}'. Write I/N with I from 0 to N-1, such as 0/4.")
    return Shard(int(match["first"]), int(match["step"]))


# Users' scripts

SCRIPT_ERRORS = (Exception, SystemExit)  # a script's sys.exit(0) must not pass for our success


class Script(NamedTuple):
    path: Path
    function: str


def script_of(text: str, default_function: str = "load_data") -> Script | None:
    """Return the script and the function that ``script.py[:function]`` names, or ``None`` for any other text."""
    match = re.fullmatch(r"(?P<path>.*\.py)(?::(?P<function>\w+))?", text, re.DOTALL)
    if match is None or os.path.isdir(text):
        return None
    return Script(Path(match["path"]), match["function"] or default_function)


@contextmanager
def importing_beside(script: Script) -> Iterator[None]:
    """Let a script import the modules in its folder, and send what it prints to stderr, away from the summary."""
    folder = str(script.path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path.remove(folder)


def load_function(script: Script, error_type: type[AutocastError], purpose: str) -> Callable[..., Any]:
    """Run the script, and return its function. ``purpose`` says in an error message what the script is for."""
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


# Checks

DEFAULT_KEY = ""  # in a mapping from output names to limits, the key of the limit for all other outputs
METRIC_NAMES = ("top1", "cosine", "ranking", "log_mel")  # verify/metrics.py computes them
PREPROCESSINGS = ("imagenet", "yolo", "raw")
Limits = float | Mapping[str, float]

_UNLIMITED = 1 << 62


def _wrong(flag: str, value: object, wanted: str) -> UsageError:
    return UsageError(f"{flag} must be {wanted}, not {value!r:.80}.")


def switch(value: Any, flag: str) -> bool:
    if not isinstance(value, int) or value not in (False, True):
        raise _wrong(flag, value, "true or false")
    return bool(value)


def text(value: Any, flag: str) -> str:
    if not isinstance(value, str):
        raise _wrong(flag, value, "text")
    return value


def format_name(value: Any, flag: str) -> str:
    name = text(value, flag).lower()
    if name not in FORMATS:
        raise _wrong(flag, value, " or ".join(FORMATS))
    return name


def log_level(value: Any, flag: str) -> str:
    if text(value, flag).upper() not in LEVELS:
        raise _wrong(flag, value, f"one of {', '.join(LEVELS)}")
    return str(value)


def count(value: Any, flag: str, most: int = _UNLIMITED) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not 0 <= int(value) <= most:
        upper_end = "up" if most == _UNLIMITED else f"to {most}"
        raise _wrong(flag, value, f"a whole number from 0 {upper_end}")
    return int(value)


opset = partial(count, most=1000)


def batch_size(value: Any, flag: str) -> int:
    if value == 0:
        raise _wrong(flag, value, "1 or more")
    return count(value, flag, most=(1 << 31) - 1)  # TensorRT's limit on a dimension


def gpu(value: Any, flag: str) -> str:
    """Return a GPU's name as the table spells it, so that "RTX 4090" is "rtx4090"."""
    return re.sub(r"[\s_-]", "", text(value, flag).lower())


def limit(value: Any, flag: str) -> int | None:
    """Check a count that may be infinite. Infinity means that there is no limit, and becomes ``None``."""
    return None if value == math.inf else count(value, flag)


def _number(value: Any, flag: str, may_be_zero: bool) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not (value >= 0 if may_be_zero else value > 0):
        raise _wrong(flag, value, "a number from 0 up" if may_be_zero else "a number above 0")
    if isinstance(value, int) and value > 1e308:  # float() would overflow
        return math.inf
    return float(value)


def _limits(value: Any, flag: str, may_be_zero: bool) -> Limits | None:
    """Check a number, a mapping from output names to numbers, or entries such as "0.01" and "scores:0.001"."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        entries = value if isinstance(value, list | tuple) else [value]
        pairs = [_name_and_number(entry) for entry in entries]
    limits = {}
    for name, number in pairs:
        with suppress(ValueError):  # text that is no number is refused on the next line
            number = float(number) if isinstance(number, str) else number
        limits[text(name, f"An output's name in {flag}")] = _number(number, flag, may_be_zero)
    return limits.get(DEFAULT_KEY) if limits.keys() <= {DEFAULT_KEY} else limits


def _name_and_number(entry: Any) -> tuple[str, Any]:
    if not isinstance(entry, str):
        return DEFAULT_KEY, entry
    name, _, number = entry.rpartition(":")  # a name may hold colons too
    return name, number


positive = partial(_number, may_be_zero=False)
tolerances = partial(_limits, may_be_zero=False)
element_limits = partial(_limits, may_be_zero=True)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def metric(value: Any, flag: str) -> Any:
    given = _path_as_text(value)
    if isinstance(given, str) and given.lower() in METRIC_NAMES:
        return given.lower()
    if not callable(given) and not (isinstance(given, str) and script_of(given)):
        raise _wrong(flag, value, f"{', '.join(METRIC_NAMES)}, a function, or script.py:function")
    return given


def texts(value: Any, flag: str) -> tuple[str, ...]:
    """Check one text or path, or a collection of them."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    found = tuple(map(_path_as_text, value if is_collection else [value]))
    if not all(isinstance(item, str) for item in found):
        raise _wrong(flag, value, "text, or a list of texts")
    return found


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
    """Check that ``parse`` reads each entry. Python may also give ``{"x": [1, 3]}`` for the entry ``x:[1,3]``."""
    if isinstance(value, Mapping) and all(isinstance(items, list | tuple) for items in value.values()):
        value = [f"{name}:[{','.join(map(str, items))}]" for name, items in value.items()]
    entries = texts(value, flag)
    parse(entries)
    return entries


def shapes(value: Any, flag: str) -> tuple[str, ...]:
    return _entries(value, flag, lambda entries: parse_shapes(entries, flag))


plugin_types = partial(_entries, parse=parse_plugin_types)


def ranges(value: Any, flag: str) -> tuple[str, ...]:
    if isinstance(value, list | tuple) and value and all(isinstance(bound, numbers.Real) for bound in value):
        value = {"": value}  # one range, for all inputs
    return _entries(value, flag, parse_ranges)


def states(value: Any, flag: str) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{output}:{name}" for output, name in value.items()]
    return _entries(value, flag, parse_states)


def preprocess(value: Any, flag: str) -> str:
    given = text(_path_as_text(value), flag)
    if given.lower() in PREPROCESSINGS:
        return given.lower()
    if not given.lower().endswith(".json") and not os.path.exists(given):
        raise _wrong(flag, value, f"{', '.join(PREPROCESSINGS)} or the folder of the model's processor or tokenizer")
    return given


def provider(value: Any, flag: str) -> str:
    return str(parse_provider(text(value, flag), flag))


def providers(value: Any, flag: str) -> tuple[str, ...] | None:
    return tuple(provider(name, flag) for name in texts(value, flag)) or None


def node_rule(value: Any, flag: str) -> Any:
    if isinstance(value, type) or not callable(getattr(value, "check", None)):
        raise _wrong(flag, value, "an object with a check(node) method")
    return value


def blocked_tensors(value: Any, flag: str) -> dict[str, dict[str, tuple[int, ...]]]:
    """Check ModelOpt's ``tensor_block_dict``: by operator, the positions of the inputs and outputs to keep FP32."""
    misshapen = _wrong(flag, value, 'of the form {op_type: {"inp": [0], "out": [0]}}')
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
