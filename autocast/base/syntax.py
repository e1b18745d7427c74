"""Parsers for the flags that have a syntax of their own."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from autocast.base.errors import UsageError, suggestion

PROVIDERS = ("cpu", "cuda", "trt", "dml", "webgpu")
PLUGIN_TYPES = ("fp32", "fp16", "bf16", "int64", "int32", "int8", "uint8", "bool")

_NAMED_LIST = re.compile(r"(?:(?P<name>.*):)?\[(?P<items>[^\[\]]*)\]", re.DOTALL)
_PLUGIN = re.compile(r"(?P<op>[^:\[\]]+):(?:(?P<all>\w+)|\[(?P<inputs>[\w,]*)\]:\[(?P<outputs>[\w,]*)\])")


@dataclass(frozen=True)
class Provider:
    kind: str
    device: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.device}" if self.kind in ("cuda", "dml") or self.device else self.kind


@dataclass(frozen=True)
class PluginTypes:
    """The types of a plugin's inputs and outputs. A lone type serves all the operands on its side."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def parse_provider(text: str, flag: str) -> Provider:
    kind, colon, device = text.strip().lower().removesuffix("executionprovider").partition(":")
    kind = "trt" if kind == "tensorrt" else kind
    if kind not in PROVIDERS or (colon and not re.fullmatch(r"[0-9]{1,4}", device)):
        raise UsageError(
            f"{flag}: '{text}' is not a provider. Use cpu, cuda[:N], trt, dml[:N] or webgpu."
            + (suggestion(kind, PROVIDERS) if kind not in PROVIDERS else "")
        )
    return Provider(kind, int(device or 0))


def _named_list(text: str) -> tuple[str, list[str]]:
    match = _NAMED_LIST.fullmatch(text.strip())
    if match is None:
        raise ValueError(text)
    return match["name"] or "", match["items"].split(",") if match["items"].strip() else []


def parse_shapes(entries: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """``name:[1,3,224,224]``, where the name may hold wildcards."""
    shapes = {}
    for entry in entries:
        try:
            name, items = _named_list(entry)
            shapes[name] = tuple(map(int, items))
            if not name or any(not 0 <= size < 1 << 62 for size in shapes[name]):
                raise ValueError(entry)
        except ValueError:
            raise UsageError(f"--input_shapes: cannot read '{entry}'. Write 'name:[1,3,224,224]'.") from None
    return shapes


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
        match = _PLUGIN.fullmatch(entry.replace(" ", ""))
        if match is not None:
            sides = [(match["all"] or match[side]).lower().split(",") for side in ("inputs", "outputs")]
            inputs, outputs = (tuple(filter(None, side)) for side in sides)
        if match is None or not {*inputs, *outputs} <= set(PLUGIN_TYPES):
            raise UsageError(
                f"--trt_plugins_precision: cannot read '{entry}'. Write 'Op:fp16' or "
                f"'Op:[fp16,fp32]:[fp16]', with types from {', '.join(PLUGIN_TYPES)}."
            )
        plugins[match["op"]] = PluginTypes(inputs, outputs)
    return plugins


def parse_shard(text: str) -> tuple[int, int]:
    """``I/N``, counted from 0."""
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if match is None or int(match[1]) >= int(match[2]):
        raise UsageError(f"--shard: cannot read '{text}'. Write I/N with I from 0 to N-1, such as 0/4.")
    return int(match[1]), int(match[2])
