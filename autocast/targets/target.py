"""Where a target has kernels. Each JSON file in this folder is one target, with its source and version."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from importlib import resources

from autocast.base.errors import UsageError, suggestion
from autocast.base.precision import FP16, Format

_FOLDER = resources.files("autocast.targets")
_CPU = "cpu"  # not a target to choose: it says what `any` must also load on, and what can be measured


@dataclass(frozen=True)
class Kernels:
    title: str
    contrib: bool  # whether the target runs ONNX Runtime's own operators at all
    spans: dict[str, dict[str, str]]  # operator -> type -> opsets, such as "7-21,23-"
    no_fp16: tuple[str, ...]

    def has(self, op: str, type_name: str, opset: int) -> bool:
        for span in filter(None, self.spans.get(op, {}).get(type_name, "").split(",")):
            first, _, last = span.partition("-")
            if int(first) <= opset <= int(last or opset):
                return True
        return False


@cache
def kernels(name: str) -> Kernels:
    table = json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    return Kernels(
        table["title"], table["contrib"], table["kernels"] | table.get("added", {}), tuple(table.get("no_fp16", ()))
    )


@cache
def _members(target: str) -> tuple[Kernels, ...]:
    known = sorted({file.name.removesuffix(".json") for file in _FOLDER.iterdir() if file.name.endswith(".json")})
    known.remove(_CPU)
    if target != "any" and target not in known:
        raise UsageError(f"--target must be any, {' or '.join(known)}, not '{target}'.{suggestion(target, known)}")
    return tuple(map(kernels, known if target == "any" else [target]))


def check_target(target: str) -> None:
    _members(target)


@cache
def lacking(target: str, op: str, standard: bool, low: Format, opset: int) -> str | None:
    """The title of a runtime in the target that has no 16-bit kernel for the operator."""
    members = list(_members(target))
    op = op if standard else f"com.microsoft.{op}"  # some contrib operators share a standard one's name
    if target == "any":
        if low == FP16 and op in kernels(_CPU).no_fp16:
            return kernels(_CPU).title
        # A model with a contrib operator runs on ONNX Runtime alone, so only that has a say.
        members = [member for member in members if standard or member.contrib]
    return next((member.title for member in members if not member.has(op, low.name, opset)), None)


def loses_kernel(target: str, op: str, old: int, new: int) -> bool:
    """Whether raising the opset leaves the operator without an FP32 kernel that it had."""
    members = (*_members(target), kernels(_CPU))
    return any(member.has(op, "fp32", old) and not member.has(op, "fp32", new) for member in members)
