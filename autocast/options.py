"""Everything that a user can ask of a conversion, checked once and before any work."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Protocol

from autocast.base import syntax
from autocast.base.errors import UsageError, suggestion
from autocast.base.precision import FORMATS, Format
from autocast.base.syntax import Provider


class NodeRule(Protocol):
    def check(self, node: Any) -> bool:
        """Whether this ``onnx.NodeProto`` must stay in FP32."""


@dataclass(frozen=True)
class Options:
    """Fields are named as the flags are. Build one with ``Options.of``, which checks its values."""

    low_precision_type: str = "fp16"
    keep_io_types: bool = False
    target: str = "any"
    opset: int | None = None
    external_data: bool = False
    init_conversion_max_bytes: int | None = None
    trt_plugins_precision: tuple[str, ...] = ()
    tensor_block_dict: Mapping[str, Mapping[str, tuple[int, ...]]] = field(default_factory=dict)

    nodes_to_exclude: tuple[str, ...] = ()
    nodes_to_include: tuple[str, ...] = ()
    op_types_to_exclude: tuple[str, ...] = ()
    op_types_to_include: tuple[str, ...] = ()
    custom_rule: NodeRule | None = None
    data_max: float | None = None
    init_max: float | None = None
    max_depth_of_reduction: int | None = None
    no_rescale: bool = False

    tolerance: float | None = None
    verify_samples: int = 64
    verify_on: str | None = None
    providers: tuple[str, ...] = ("cpu",)
    trt_plugins: tuple[str, ...] = ()

    input_shapes: tuple[str, ...] = ()
    val_range: tuple[str, ...] = ()
    seed: int = 0

    @staticmethod
    def of(**given: Any) -> Options:
        """Options from a user's values, where ``None`` means the default."""
        checked = {}
        for name, value in given.items():
            if name not in _CHECKS:
                raise UsageError(f"The option '{name}' is unknown.{suggestion(name, _CHECKS)}")
            if value is not None and (value := _CHECKS[name](value, f"--{name}")) is not None:
                checked[name] = value
        options = Options(**checked)
        for op, types in syntax.parse_plugin_types(options.trt_plugins_precision).items():
            for other in {*types.inputs, *types.outputs} & (FORMATS.keys() - {options.precision.name}):
                raise UsageError(
                    f"--trt_plugins_precision: '{op}' asks for {other}, but --low_precision_type is "
                    f"{options.precision.name}. Use one 16-bit type."
                )
        return options

    @property
    def precision(self) -> Format:
        return FORMATS[self.low_precision_type]

    @property
    def allowed_error(self) -> float:
        return self.precision.default_tolerance if self.tolerance is None else self.tolerance

    @property
    def reference_providers(self) -> tuple[Provider, ...]:
        """Where FP32 models run. Plugins need TensorRT, so they put it first."""
        names = ("trt", *self.providers) if self.trt_plugins else self.providers
        return tuple(dict.fromkeys(syntax.parse_provider(name, "--providers") for name in names))

    @property
    def device(self) -> Provider | None:
        """Where 16-bit models run, or ``None`` to emulate. The CPU skips the rounding, so it emulates."""
        provider = syntax.parse_provider(self.verify_on or "cpu", "--verify_on")
        return None if provider.kind == "cpu" else provider

    @property
    def needs_gpu(self) -> bool:
        """Whether the work fails without an NVIDIA GPU."""
        kinds = {provider.kind for provider in self.reference_providers}
        kinds = (set() if "cpu" in kinds else kinds) | ({self.device.kind} if self.device else set())
        return not kinds.isdisjoint(("cuda", "trt"))

    def to_dict(self) -> dict[str, Any]:
        values = {option.name: getattr(self, option.name) for option in fields(self)}
        return values | {"custom_rule": None if self.custom_rule is None else type(self.custom_rule).__name__}


def _wrong(flag: str, value: object, wanted: str) -> UsageError:
    return UsageError(f"{flag} must be {wanted}, not {value!r:.80}.")


def _switch(value: Any, flag: str) -> bool:
    if not isinstance(value, int) or value not in (False, True):
        raise _wrong(flag, value, "true or false")
    return bool(value)


def _text(value: Any, flag: str) -> str:
    if not isinstance(value, str):
        raise _wrong(flag, value, "text")
    return value


def _format(value: Any, flag: str) -> str:
    if (name := _text(value, flag).lower()) not in FORMATS:
        raise _wrong(flag, value, " or ".join(FORMATS))
    return name


def _count(value: Any, flag: str, most: int = 1 << 62) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) <= most:
        raise _wrong(flag, value, f"a whole number from 0 {'up' if most >= 1 << 62 else f'to {most}'}")
    return int(value)


def _limit(value: Any, flag: str) -> int | None:
    return None if value == math.inf else _count(value, flag)


def _positive(value: Any, flag: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not value > 0:
        raise _wrong(flag, value, "a number above 0")
    return math.inf if isinstance(value, int) and value > 1e308 else float(value)


def _texts(value: Any, flag: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str | os.PathLike) else value
    if isinstance(items, Iterable) and not isinstance(items, Mapping):
        texts = tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in items)
        if all(isinstance(text, str) for text in texts):
            return texts
    raise _wrong(flag, value, "text, or a list of texts")


def _patterns(value: Any, flag: str) -> tuple[str, ...]:
    for pattern in (patterns := _texts(value, flag)):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(
                f"{flag}: '{pattern}' is not a regular expression ({error}). "
                "Write .* for any text, and put a backslash before a literal bracket."
            ) from error
    return patterns


def _parsed(parse: Callable[[Iterable[str]], object], value: Any, flag: str) -> tuple[str, ...]:
    """Entries in a flag's own syntax. In Python, a mapping from names to lists says the same."""
    if isinstance(value, Mapping) and all(isinstance(items, list | tuple) for items in value.values()):
        value = [f"{name}:[{','.join(map(str, items))}]" for name, items in value.items()]
    parse(entries := _texts(value, flag))
    return entries


def _ranges(value: Any, flag: str) -> tuple[str, ...]:
    is_pair = isinstance(value, list | tuple) and value and all(isinstance(v, numbers.Real) for v in value)
    return _parsed(syntax.parse_ranges, {"": value} if is_pair else value, flag)


def _provider(value: Any, flag: str) -> str:
    return str(syntax.parse_provider(_text(value, flag), flag))


def _providers(value: Any, flag: str) -> tuple[str, ...] | None:
    return tuple(_provider(name, flag) for name in _texts(value, flag)) or None


def _rule(value: Any, _: str) -> Any:
    if isinstance(value, type) or not callable(getattr(value, "check", None)):
        raise _wrong("custom_rule", value, "an object with a check(node) method")
    return value


def _blocked_tensors(value: Any, _: str) -> dict[str, dict[str, tuple[int, ...]]]:
    if not isinstance(value, Mapping) or not all(
        isinstance(sides, Mapping)
        and set(sides) <= {"inp", "out"}
        and all(isinstance(indices, list | tuple | set) for indices in sides.values())
        for sides in value.values()
    ):
        raise _wrong("tensor_block_dict", value, 'of the form {op_type: {"inp": [0], "out": [0]}}')
    return {
        op: {side: tuple(_count(i, "An index in tensor_block_dict") for i in sides[side]) for side in sides}
        for op, sides in value.items()
    }


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "low_precision_type": _format,
    "keep_io_types": _switch,
    "target": _text,
    "opset": partial(_count, most=1000),
    "external_data": _switch,
    "init_conversion_max_bytes": _limit,
    "trt_plugins_precision": partial(_parsed, syntax.parse_plugin_types),
    "tensor_block_dict": _blocked_tensors,
    "nodes_to_exclude": _patterns,
    "nodes_to_include": _patterns,
    "op_types_to_exclude": _texts,
    "op_types_to_include": _texts,
    "custom_rule": _rule,
    "data_max": _positive,
    "init_max": _positive,
    "max_depth_of_reduction": _limit,
    "no_rescale": _switch,
    "tolerance": _positive,
    "verify_samples": _count,
    "verify_on": _provider,
    "providers": _providers,
    "trt_plugins": _texts,
    "input_shapes": partial(_parsed, syntax.parse_shapes),
    "val_range": _ranges,
    "seed": _count,
}
OPTION_NAMES = frozenset(_CHECKS)
