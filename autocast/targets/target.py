"""Targets: the runtimes on which a result must run. Each JSON file in this folder describes one runtime."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources

from autocast.base.errors import UsageError, suggestion
from autocast.base.precision import FP16, Format
from autocast.ir.node import Node

ANY = "any"
_IN_ANY = ("tensorrt", "cuda")
_TIE_BREAK = 0.02  # to TensorRT most plans for light nodes are equal, so CUDA's time decides between them
_FOLDER = resources.files("autocast.targets")
_CPU = "cpu"  # not a target to choose: it says what `any` must also load on, and what can be measured


@dataclass(frozen=True)
class Arithmetic:
    """What 16-bit kernels round inside a node."""

    terms_per_rounding: int | None = None  # of the running sum of a MatMul or a Conv; None if that is FP32
    narrow_means: frozenset[str] = frozenset()  # the operators that hold their sum and their count in 16 bits
    may_sum_in_fp16: bool = False  # whether a compiler may choose such kernels, although FP32 sums are assumed


@dataclass(frozen=True)
class Rates:
    """How fast a runtime is on one device, for estimates."""

    device: str
    basis: str
    compiles: bool  # whether it fuses Casts, light operators and attention into a few kernels
    launch: float  # seconds for each kernel
    bytes_per_second: float
    low_macs_per_second: float
    fp32_macs_per_second: float

    def roofline(self, bytes_moved: float, multiply_adds: float, is_low: bool) -> float:
        """The seconds that a kernel runs for."""
        rate = self.low_macs_per_second if is_low else self.fp32_macs_per_second
        return max(bytes_moved / self.bytes_per_second, multiply_adds / rate)


@dataclass(frozen=True)
class Runtime:
    title: str
    runs_contrib: bool  # whether it runs ONNX Runtime's own operators at all
    kernels: Mapping[str, Mapping[str, str]]  # operator -> type -> opsets, such as "7-21,23-"
    refused: Mapping[str, Mapping[str, Sequence[int | str]]]  # operator -> type -> input positions, attribute names
    arithmetic: Arithmetic
    rates: Rates

    def has_kernel(self, op: str, type_name: str, opset: int) -> bool:
        spans = self.kernels.get(op, {}).get(type_name, "")
        for span in filter(None, spans.split(",")):
            first, _, last = span.partition("-")
            if int(first) <= opset <= int(last or opset):
                return True
        return False

    def refuses(self, op: str, type_name: str, node: Node) -> bool:
        """Whether it fails on the node in spite of a kernel: with one of the listed features, or with none listed."""
        features = self.refused.get(op, {}).get(type_name)
        if features is None:
            return False
        return not features or any(_has_feature(node, feature) for feature in features)


def _has_feature(node: Node, feature: int | str) -> bool:
    return bool(node.input(feature)) if isinstance(feature, int) else node.attribute(feature) is not None


@dataclass(frozen=True)
class Target:
    """One runtime, or for ``any`` several."""

    name: str
    runtimes: tuple[Runtime, ...]

    @property
    def arithmetic(self) -> Arithmetic:
        """The least accurate of its runtimes'."""
        kinds = [runtime.arithmetic for runtime in self.runtimes]
        steps = [kind.terms_per_rounding for kind in kinds if kind.terms_per_rounding]
        narrow_means = frozenset().union(*(kind.narrow_means for kind in kinds))
        return Arithmetic(min(steps, default=None), narrow_means, self.includes_tensorrt and not steps)

    @property
    def objective(self) -> tuple[tuple[Runtime, float], ...]:
        """The runtimes whose time a plan minimises, with their weights."""
        if self.name != "tensorrt":
            return tuple((runtime, 1.0) for runtime in self.runtimes)
        return (self.runtimes[0], 1.0), (runtime_named("cuda"), _TIE_BREAK)

    @property
    def includes_tensorrt(self) -> bool:
        return self.name in (ANY, "tensorrt")

    def missing_kernel(self, node: Node, op: str, is_standard: bool, precision: Format, opset: int) -> str | None:
        """The title of a runtime that has no 16-bit kernel for the node, whose operator is ``op``."""
        runtimes = self.runtimes
        if not is_standard:
            op = f"com.microsoft.{op}"  # some contrib operators share a standard one's name
        if self.name == ANY and precision == FP16 and runtime_named(_CPU).refuses(op, FP16.name, node):
            return runtime_named(_CPU).title
        if self.name == ANY and not is_standard:
            # A model with a contrib operator runs on ONNX Runtime alone, so only that has a say.
            runtimes = tuple(runtime for runtime in runtimes if runtime.runs_contrib)
        for runtime in reversed(runtimes):
            if not runtime.has_kernel(op, precision.name, opset) or runtime.refuses(op, precision.name, node):
                return runtime.title
        return None

    def losing_kernel(self, op: str, old_opset: int, new_opset: int) -> str | None:
        """The title of a runtime on which raising the opset leaves the operator without an FP32 kernel that it had."""
        for runtime in (*self.runtimes, runtime_named(_CPU)):
            if runtime.has_kernel(op, "fp32", old_opset) and not runtime.has_kernel(op, "fp32", new_opset):
                return runtime.title
        return None


@cache
def target_named(name: str) -> Target:
    if name == ANY:
        return Target(name, tuple(map(runtime_named, _IN_ANY)))
    files = sorted(file.name for file in _FOLDER.iterdir() if file.name.endswith(".json"))
    known = [file.removesuffix(".json") for file in files]
    known.remove(_CPU)
    if name not in known:
        raise UsageError(f"--target must be one of any, {', '.join(known)}, not '{name}'.{suggestion(name, known)}")
    return Target(name, (runtime_named(name),))


@cache
def runtime_named(name: str) -> Runtime:
    table = json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    inside = table.get("arithmetic", {})
    return Runtime(
        title=table["title"],
        runs_contrib=table["contrib"],
        kernels=table["kernels"] | table.get("added", {}),
        refused=table.get("refused", {}),
        arithmetic=Arithmetic(inside.get("terms_per_rounding"), frozenset(inside.get("narrow_means", ()))),
        rates=Rates(**table["rates"]) if "rates" in table else runtime_named("cuda").rates,
    )
