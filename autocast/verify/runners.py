"""Runners: the ways to run a 16-bit model so that it really rounds."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from autocast.analysis.dependence import shape_inputs
from autocast.base.arrays import Feed
from autocast.calibration.profile import InputTally, profile
from autocast.emulation.model import emulated_proto
from autocast.ir.graph import Graph
from autocast.ir.running.sessions import LoadedModel, on_runtime, on_tensorrt
from autocast.options import Options
from autocast.runtime.providers import Backend, plugin_paths, select
from autocast.runtime.tensorrt import EngineSettings, require_tensorrt
from autocast.targets.target import Arithmetic, target_named
from autocast.transforms.interface import with_fp32_interface


@dataclass(frozen=True)
class Workload:
    """What a model is going to be run on."""

    feeds: Iterable[Feed]  # read lazily, and only by a runner that must know the shapes in advance
    count: int
    reference_backend: Backend  # where the original ran


class Runner(Protocol):
    @property
    def name(self) -> str:
        """What the report calls it."""

    @property
    def arithmetic(self) -> Arithmetic | None:
        """The arithmetic that it emulates inside a node. A device has ``None``, since its kernels are real."""

    def load(self, graph: Graph, workload: Workload) -> AbstractContextManager[LoadedModel]:
        """The model, taking and giving FP32 in place of 16 bits."""


@dataclass(frozen=True)
class Emulator:
    """Runs the emulated model where the original ran."""

    arithmetic: Arithmetic
    seed: int
    is_brief: bool = False  # for so few runs that optimising the graph takes longer than they do
    name: str = "emulation"

    def load(self, graph: Graph, workload: Workload) -> AbstractContextManager[LoadedModel]:
        emulated = emulated_proto(graph, self.arithmetic, self.seed)
        backend = replace(workload.reference_backend, unoptimised=True) if self.is_brief else workload.reference_backend
        return on_runtime(emulated, graph.weights, backend, workload.count)


@dataclass(frozen=True)
class Device:
    """Runs the real model on one of ONNX Runtime's providers, with the options that an application has."""

    backend: Backend
    arithmetic: None = None

    @property
    def name(self) -> str:
        return str(self.backend)

    def load(self, graph: Graph, workload: Workload) -> AbstractContextManager[LoadedModel]:
        return on_runtime(with_fp32_interface(graph).proto, graph.weights, self.backend)


@dataclass(frozen=True)
class TensorRT:
    """Runs the real model as a TensorRT engine."""

    name: str
    device: int
    plugins: tuple[str, ...]
    arithmetic: None = None

    def load(self, graph: Graph, workload: Workload) -> AbstractContextManager[LoadedModel]:
        tally = InputTally(shape_inputs(graph))
        for feed in workload.feeds:
            tally.add(feed)
        shapes = profile(graph, tally.result())
        # A result is built as its printed command says. An FP32 model gets TF32, as it does from trtexec.
        settings = EngineSettings(shapes, self.plugins, self.device, tf32=not graph.has_low_tensors)
        return on_tensorrt(with_fp32_interface(graph).proto, graph.weights, settings)


def choose_runner(options: Options) -> Runner:
    """The runner that ``--verify_on`` asks for. A device that does not load is an error."""
    device = options.device
    if device is None:
        return Emulator(target_named(options.target).arithmetic, options.seed)
    if device.kind != "trt":
        return Device(replace(select([device]), as_deployed=True))
    require_tensorrt()
    return TensorRT(str(device), device.device, plugin_paths(options.trt_plugins))
