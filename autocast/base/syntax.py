"""Parsers for the flags that have a syntax of their own."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from autocast.base.errors import UsageError, listing, suggestion

PROVIDERS = ("cpu", "cuda", "trt", "dml", "webgpu")
PLUGIN_TYPES = ("fp32", "fp16", "bf16", "int64", "int32", "int8", "uint8", "bool")

_DIMENSION_LIMIT = 1 << 62
_NAMED_LIST = re.compile(r"(?:(?P<name>.*):)?\[(?P<items>[^\[\]]*)\]", re.DOTALL)
_PLUGIN = re.compile(r"(?P<op>[^:\[\]]+):(?:(?P<all>\w+)|\[(?P<inputs>[\w,]*)\]:\[(?P<outputs>[\w,]*)\])")


@dataclass(frozen=True)
class Provider:
    kind: str
    device: int = 0

    def __str__(self) -> str:
        if self.kind in ("cuda", "dml") or self.device:
            return f"{self.kind}:{self.device}"
        return self.kind


@dataclass(frozen=True)
class PluginTypes:
    """The types of a plugin's inputs and outputs. A lone type serves all the operands on its side."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Shard(NamedTuple):
    """Every ``step``-th feed, starting at feed ``first``."""

    first: int
    step: int


class _NamedList(NamedTuple):
    name: str  # empty if there is none
    items: list[str]


def parse_provider(text: str, flag: str) -> Provider:
    """``cuda`` or ``cuda:1``, or ONNX Runtime's own name, such as ``CUDAExecutionProvider``."""
    short_name = text.strip().lower().removesuffix("executionprovider")
    kind, colon, device = short_name.partition(":")
    if kind == "tensorrt":
        kind = "trt"
    message = f"{flag}: '{text}' is not a provider. Use cpu, cuda[:N], trt, dml[:N] or webgpu."
    if kind not in PROVIDERS:
        raise UsageError(message + suggestion(kind, PROVIDERS))
    if colon and not re.fullmatch(r"[0-9]{1,4}", device):
        raise UsageError(message)
    return Provider(kind, int(device or 0))


def _named_list(text: str) -> _NamedList:
    """``name:[a,b]`` or ``[a,b]``. Raises ``ValueError`` for anything else."""
    match = _NAMED_LIST.fullmatch(text.strip())
    if match is None:
        raise ValueError(text)
    items = match["items"].split(",") if match["items"].strip() else []
    return _NamedList(match["name"] or "", items)


def parse_states(entries: Iterable[str], outputs: Container[str] = ()) -> list[tuple[str, str]]:
    """``OUTPUT:INPUT``. Names may hold colons too, so a colon after one of the ``outputs`` is preferred."""
    pairs = []
    for entry in entries:
        splits = [(entry[: colon.start()], entry[colon.end() :]) for colon in re.finditer("(?<=.):(?=.)", entry)]
        if not splits:
            raise UsageError(f"--state: '{entry}' is not of the form OUTPUT:INPUT, as in 'h_next:h'.")
        pairs.append(next((split for split in reversed(splits) if split[0] in outputs), splits[0]))
    return pairs


def parse_shapes(entries: Iterable[str], flag: str = "--input_shapes") -> dict[str, tuple[int, ...]]:
    """``name:[1,3,224,224]``, where the name may hold wildcards."""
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
    """The name itself, or else all that match it as a wildcard."""
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def inputs_matching(pattern: str, inputs: Collection[str], flag: str) -> list[str]:
    """The same for a flag's entry, which must match some input."""
    names = names_matching(pattern, inputs)
    if not names:
        hint = suggestion(pattern, inputs)
        raise UsageError(f"{flag}: '{pattern}' matches no input. The model takes {listing(inputs, 20)}.{hint}")
    return names


def shape_for(name: str, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...] | None:
    """The shape that is given for an input, by its name or else by the first wildcard that matches."""
    matching = (shape for pattern, shape in shapes.items() if fnmatchcase(name, pattern))
    return shapes[name] if name in shapes else next(matching, None)


def parse_ranges(entries: Iterable[str]) -> dict[str, tuple[float, float]]:
    """``name:[low,high]``. A range without a name is the default, and has the key ``""``."""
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
    """``Op:fp16`` or ``Op:[fp16,fp32]:[fp16]``."""
    plugins = {}
    for entry in entries:
        try:
            match = _PLUGIN.fullmatch(entry.replace(" ", ""))
            if match is None:
                raise ValueError(entry)
            inputs = _type_names(match["all"] or match["inputs"])
            outputs = _type_names(match["all"] or match["outputs"])
        except ValueError:
            raise UsageError(
                f"--trt_plugins_precision: cannot read '{entry}'. Write 'Op:fp16' or "
                f"'Op:[fp16,fp32]:[fp16]', with types from {', '.join(PLUGIN_TYPES)}."
            ) from None
        plugins[match["op"]] = PluginTypes(inputs, outputs)
    return plugins


def _type_names(text: str) -> tuple[str, ...]:
    """The types in ``fp16,fp32``. Raises ``ValueError`` if one is unknown."""
    names = tuple(name for name in text.lower().split(",") if name)
    if not set(names) <= set(PLUGIN_TYPES):
        raise ValueError(text)
    return names


def parse_shard(text: str) -> Shard:
    """``I/N``, counted from 0."""
    match = re.fullmatch(r"(?P<first>[0-9]{1,9})/(?P<step>[0-9]{1,9})", text.strip())
    if match is None or int(match["first"]) >= int(match["step"]):
        raise UsageError(f"--shard: cannot read '{text}'. Write I/N with I from 0 to N-1, such as 0/4.")
    return Shard(int(match["first"]), int(match["step"]))
