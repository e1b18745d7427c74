"""Targets: the runtimes on which a result must run. Each JSON file in this folder describes one runtime."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources

from autocast.base.errors import UsageError, suggestion
from autocast.base.precision import FP16, Format

ANY = "any"
_FOLDER = resources.files("autocast.targets")
_CPU = "cpu"  # not a target to choose: it says what `any` must also load on, and what can be measured


@dataclass(frozen=True)
class Runtime:
    name: str
    title: str
    runs_contrib: bool  # whether it runs ONNX Runtime's own operators at all
    kernels: Mapping[str, Mapping[str, str]]  # operator -> type -> opsets, such as "7-21,23-"
    fails_in_fp16: tuple[str, ...]

    def has_kernel(self, op: str, type_name: str, opset: int) -> bool:
        spans = self.kernels.get(op, {}).get(type_name, "")
        for span in filter(None, spans.split(",")):
            first, _, last = span.partition("-")
            if int(first) <= opset <= int(last or opset):
                return True
        return False


@dataclass(frozen=True)
class Target:
    """One runtime, or for ``any`` several."""

    name: str
    runtimes: tuple[Runtime, ...]

    def missing_kernel(self, op: str, is_standard: bool, precision: Format, opset: int) -> str | None:
        """The title of a runtime that has no 16-bit kernel for the operator."""
        runtimes = self.runtimes
        if not is_standard:
            op = f"com.microsoft.{op}"  # some contrib operators share a standard one's name
        if self.name == ANY and precision == FP16 and op in _runtime(_CPU).fails_in_fp16:
            return _runtime(_CPU).title
        if self.name == ANY and not is_standard:
            # A model with a contrib operator runs on ONNX Runtime alone, so only that has a say.
            runtimes = tuple(runtime for runtime in runtimes if runtime.runs_contrib)
        for runtime in runtimes:
            if not runtime.has_kernel(op, precision.name, opset):
                return runtime.title
        return None

    def loses_kernel(self, op: str, old_opset: int, new_opset: int) -> bool:
        """Whether raising the opset leaves the operator without an FP32 kernel that it had."""
        return any(
            runtime.has_kernel(op, "fp32", old_opset) and not runtime.has_kernel(op, "fp32", new_opset)
            for runtime in (*self.runtimes, _runtime(_CPU))
        )


@cache
def target_named(name: str) -> Target:
    files = sorted(file.name for file in _FOLDER.iterdir() if file.name.endswith(".json"))
    known = [file.removesuffix(".json") for file in files]
    known.remove(_CPU)
    if name == ANY:
        return Target(name, tuple(map(_runtime, known)))
    if name not in known:
        raise UsageError(f"--target must be any, {' or '.join(known)}, not '{name}'.{suggestion(name, known)}")
    return Target(name, (_runtime(name),))


@cache
def _runtime(name: str) -> Runtime:
    table = json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    kernels = table["kernels"] | table.get("added", {})
    return Runtime(name, table["title"], table["contrib"], kernels, tuple(table.get("no_fp16", ())))
