"""Describes the runtimes on which a result must run: their kernels, their arithmetic and their speed.

Conversion usually happens without the GPU at hand, yet it must know three things about it. The rules need to know which
operators have 16-bit kernels. Verification needs to know what those kernels round. The partition and the estimate of
the speedup need to know what a kernel costs.

Each JSON file in this folder answers that for one runtime, and says where its facts come from. Together with a GPU from
the table below it gives a ``Runtime``. A ``Target`` is what ``--target`` names: one runtime, or for ``any`` both
TensorRT and ONNX Runtime's CUDA provider, whose limits then both apply. The target ``cpu`` has no such runtime, because
it computes nothing in 16 bits. So no kernel rounds, and there is no time to estimate.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from autocast.arrays import BFLOAT16, FLOAT, FLOAT16, FP16, TYPE_NAMES, Format
from autocast.config import Options
from autocast.errors import UsageError, suggestion
from autocast.graph.node import Node


class _Gpu(NamedTuple):
    """A GPU that ``--gpu`` can name. The rates are the dense peaks of NVIDIA's data sheets.

    A tensor core that sums in FP16 rounds its running sum after every 8 terms on Turing, Ampere and Ada, and after
    every 16 from Hopper on.
    """

    title: str
    gigabytes_per_second: float
    fp32_teraflops: float  # without tensor cores
    tf32_teraflops: float | None  # None for a GPU that has neither TF32 nor BF16
    fp16_teraflops: float  # with FP32 sums
    is_geforce: bool = False  # a GeForce is faster with FP16 sums than with FP32 sums
    terms_per_rounding: int = 8


_GPUS = {
    "t4": _Gpu("T4", 320, 8.1, None, 65),
    "l4": _Gpu("L4", 300, 30.3, 60, 121),
    "a100": _Gpu("A100", 2039, 19.5, 156, 312),
    "h100": _Gpu("H100", 3350, 67, 495, 989, terms_per_rounding=16),
    "rtx3060": _Gpu("GeForce RTX 3060", 360, 12.7, 12.7, 25.5, is_geforce=True),
    "rtx3090": _Gpu("GeForce RTX 3090", 936, 35.6, 35.6, 71, is_geforce=True),
    "rtx4090": _Gpu("GeForce RTX 4090", 1008, 82.6, 82.6, 165.2, is_geforce=True),
}

# This GPU has TF32 and rounds every 8 terms, so its arithmetic is also the least accurate in the table.
_DEFAULT_GPU = "rtx4090"

ANY = "any"
_IN_ANY = ("tensorrt", "cuda")
# TensorRT fuses elementwise nodes, so most plans for them cost it the same. This much of CUDA's time breaks the tie.
_TIE_BREAK = 0.02
_FOLDER = resources.files("autocast.targets")
_CPU = "cpu"  # its table says what `any` must also load on, and what can be measured
_GAIN_OF_FP16_SUMS = 1.6  # on a GeForce. An RTX 5090 was measured at 290 TFLOPS, against 180 with FP32 sums


@dataclass(frozen=True)
class Arithmetic:
    """What a runtime's kernels round inside a node. The default is to round nothing."""

    terms_per_rounding: int | None = None  # of the running sum of an FP16 MatMul or Conv; None if that sum is FP32
    narrow_means: frozenset[str] = frozenset()  # the operators that hold their sum and their count in 16 bits
    tf32: bool = False  # whether an FP32 MatMul or Conv rounds its operands to 11 significant bits


@dataclass(frozen=True)
class Rates:
    """How fast a runtime is on one GPU."""

    device: str
    compiles: bool  # whether it fuses Casts, elementwise operators and attention into a few kernels
    launch: float  # seconds for each kernel
    run: float  # seconds for each run, whatever the model
    launches_in_attention: int  # for one fused attention node
    launches_in_projections: int  # how many more if that node also multiplies by the weights of its projections
    bytes_per_second: float
    multiply_adds_per_second: Mapping[int, float]  # by the operands' ONNX element type
    with_fp32_sums: float  # multiply-adds per second, for 16-bit operands that are summed in FP32

    def roofline(self, bytes_moved: float, multiply_adds: float, element_type: int, fp32_sums: bool = False) -> float:
        """Return the seconds that a kernel runs for: the longer of moving its bytes and of its arithmetic."""
        rate = self.with_fp32_sums if fp32_sums else self.multiply_adds_per_second[element_type]
        return max(bytes_moved / self.bytes_per_second, multiply_adds / rate)


@dataclass(frozen=True)
class Runtime:
    """One runtime on one GPU."""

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

    def runs_on_the_cpu(self, node: Node, element_type: int, opset: int) -> bool:
        """Return whether ONNX Runtime has no kernel for the node on this provider, and so falls back to the CPU."""
        if self.rates.compiles or node.proto is None or node.is_composite:
            return False
        op = f"{node.proto.domain}.{node.proto.op_type}".removeprefix(".")
        # ONNX Runtime expands a function that no provider has a kernel for. The CPU's table omits contrib operators.
        is_described = op in self.kernels or op in runtime_named(_CPU).kernels
        return is_described and not self.has_kernel(op, TYPE_NAMES[element_type], opset)

    def refuses(self, op: str, type_name: str, node: Node) -> bool:
        """Return whether the runtime fails on the node, although it has a kernel for the operator and the type.

        The table lists the optional inputs and attributes that make it fail. An empty list means that it always does.
        """
        features = self.refused.get(op, {}).get(type_name)
        if features is None:
            return False
        return not features or any(_has_feature(node, feature) for feature in features)


def _has_feature(node: Node, feature: int | str) -> bool:
    return bool(node.input(feature)) if isinstance(feature, int) else node.attribute(feature) is not None


@dataclass(frozen=True)
class Target:
    """One runtime that computes in 16 bits, or for ``any`` several, or for ``cpu`` none."""

    name: str
    runtimes: tuple[Runtime, ...]
    gpu: str

    @property
    def arithmetic(self) -> Arithmetic:
        """The least accurate arithmetic among the target's runtimes."""
        kinds = [runtime.arithmetic for runtime in self.runtimes]
        steps = [kind.terms_per_rounding for kind in kinds if kind.terms_per_rounding]
        narrow_means = frozenset().union(*(kind.narrow_means for kind in kinds))
        return Arithmetic(min(steps, default=None), narrow_means, any(kind.tf32 for kind in kinds))

    @property
    def objective(self) -> tuple[tuple[Runtime, float], ...]:
        """The runtimes whose time a plan minimises, with their weights."""
        if self.name != "tensorrt":
            return tuple((runtime, 1.0) for runtime in self.runtimes)
        return (self.runtimes[0], 1.0), (runtime_named("cuda", self.gpu, self.arithmetic.tf32), _TIE_BREAK)

    @property
    def stores_only(self) -> bool:
        """Whether only weights become 16-bit. A node then counts as 16-bit in a plan if its weights are stored so."""
        return not self.runtimes

    @property
    def includes_tensorrt(self) -> bool:
        return self.name in (ANY, "tensorrt")

    def missing_kernel(self, node: Node, op: str, is_standard: bool, precision: Format, opset: int) -> str | None:
        """Return the title of a runtime that has no 16-bit kernel for the node, whose operator is ``op``."""
        runtimes = self.runtimes
        if not is_standard:
            op = f"com.microsoft.{op}"  # some contrib operators share a standard one's name
        if self.name == ANY and precision == FP16 and runtime_named(_CPU).refuses(op, FP16.name, node):
            return runtime_named(_CPU).title
        if self.name == ANY and not is_standard:
            # A model with a contrib operator runs on ONNX Runtime alone, so TensorRT's kernels do not count.
            runtimes = tuple(runtime for runtime in runtimes if runtime.runs_contrib)
        for runtime in reversed(runtimes):
            if not runtime.has_kernel(op, precision.name, opset) or runtime.refuses(op, precision.name, node):
                return runtime.title
        return None

    def losing_kernel(self, op: str, old_opset: int, new_opset: int) -> str | None:
        """Return the title of a runtime that has an FP32 kernel for the operator at the old opset, but not the new."""
        for runtime in (*self.runtimes, runtime_named(_CPU)):
            if runtime.has_kernel(op, "fp32", old_opset) and not runtime.has_kernel(op, "fp32", new_opset):
                return runtime.title
        return None


def target_of(options: Options, tf32: bool = True) -> Target:
    """Return the target that the options name. With ``tf32`` false, its runtimes have TF32 turned off."""
    return target_named(options.target, options.gpu or _DEFAULT_GPU, tf32)


@cache
def target_named(name: str, gpu: str = _DEFAULT_GPU, tf32: bool = True) -> Target:
    """Return the target of this name on this GPU, and refuse a name that is unknown."""
    files = sorted(file.name for file in _FOLDER.iterdir() if file.name.endswith(".json"))
    known = [ANY, *(file.removesuffix(".json") for file in files)]
    if name not in known:
        raise UsageError(f"--target must be one of {', '.join(known)}, not '{name}'.{suggestion(name, known)}")
    if gpu not in _GPUS:  # a similar name, such as a100 for a10, may be a very different card
        raise UsageError(f"--gpu must be one of {', '.join(_GPUS)}, not '{gpu}'. Give the one that is most like yours.")
    runtimes = {ANY: _IN_ANY, _CPU: ()}.get(name, [name])
    return Target(name, tuple(runtime_named(each, gpu, tf32) for each in runtimes), gpu)


@cache
def runtime_named(name: str, gpu: str = _DEFAULT_GPU, tf32: bool = True) -> Runtime:
    table = _table(name)
    behaviour = _table("cuda") if name == _CPU else table  # of the CPU provider, only the kernels are ever read
    arithmetic = _arithmetic(behaviour["arithmetic"], _GPUS[gpu], tf32)
    return Runtime(
        title=table["title"],
        runs_contrib=table["contrib"],
        kernels=table["kernels"] | table.get("added", {}),
        refused=table.get("refused", {}),
        arithmetic=arithmetic,
        rates=_rates(behaviour, _GPUS[gpu], arithmetic),
    )


@cache
def _table(name: str) -> Any:
    return json.loads((_FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def _arithmetic(described: Mapping[str, Any], gpu: _Gpu, tf32: bool) -> Arithmetic:
    terms_per_rounding = gpu.terms_per_rounding if described["tensor_cores"] else 1
    return Arithmetic(
        terms_per_rounding=terms_per_rounding if described["fp16_sums"] else None,
        narrow_means=frozenset(described["narrow_means"]),
        tf32=tf32 and described["tensor_cores"] and gpu.tf32_teraflops is not None,
    )


def _rates(table: Mapping[str, Any], gpu: _Gpu, arithmetic: Arithmetic) -> Rates:
    """Combine a runtime's overheads with a GPU's rates. Without tensor cores every type runs at the FP32 rate."""
    teraflops = dict.fromkeys((FLOAT, FLOAT16, BFLOAT16), gpu.fp32_teraflops)
    with_fp32_sums = gpu.fp32_teraflops
    if table["arithmetic"]["tensor_cores"]:
        teraflops[FLOAT16] = with_fp32_sums = gpu.fp16_teraflops
        if arithmetic.terms_per_rounding and gpu.is_geforce:
            teraflops[FLOAT16] *= _GAIN_OF_FP16_SUMS
        if gpu.tf32_teraflops is not None:
            teraflops[BFLOAT16] = gpu.fp16_teraflops
            teraflops[FLOAT] = gpu.tf32_teraflops if arithmetic.tf32 else gpu.fp32_teraflops
    multiply_adds_in_a_teraflop = 1e12 / 2
    overheads = table["overheads"]
    return Rates(
        device=gpu.title,
        compiles=overheads["compiles"],
        launch=overheads["node_seconds"],
        run=overheads["run_seconds"],
        launches_in_attention=overheads["launches_in_attention"],
        launches_in_projections=overheads["launches_in_projections"],
        bytes_per_second=gpu.gigabytes_per_second * 1e9,
        multiply_adds_per_second={kind: rate * multiply_adds_in_a_teraflop for kind, rate in teraflops.items()},
        with_fp32_sums=with_fp32_sums * multiply_adds_in_a_teraflop,
    )
