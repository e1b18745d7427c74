"""Runners: the ways to run a 16-bit model so that it really rounds."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from autocast.analysis.dependence import shape_inputs
from autocast.base.arrays import Feed
from autocast.base.syntax import Provider
from autocast.calibration.profile import InputTally, profile
from autocast.emulation.model import emulated_proto
from autocast.ir.graph import Graph
from autocast.ir.running.sessions import LoadedModel, on_runtime, on_tensorrt
from autocast.options import Options
from autocast.runtime.providers import Backend, plugin_paths, select
from autocast.runtime.tensorrt import EngineSettings, require_tensorrt
from autocast.targets.target import Arithmetic, target_of
from autocast.transforms.interface import with_fp32_interface


@dataclass(frozen=True)
class Workload:
    """What a model is going to be run on."""

    feeds: Iterable[Feed]  # read lazily, and only by a runner that must know the shapes in advance
    count: int
    reference_backend: Backend  # where the original ran


@dataclass(frozen=True)
class Emulator:
    """Runs the emulated model where the original ran."""

    arithmetic: Arithmetic
    seed: int
    name: str = "emulation"

    @property
    def tf32(self) -> bool:
        return self.arithmetic.tf32

    def without_tf32(self) -> Emulator:
        return replace(self, arithmetic=replace(self.arithmetic, tf32=False))

    def load(self, graph: Graph, workload: Workload) -> AbstractContextManager[LoadedModel]:
        emulated = emulated_proto(graph, self.arithmetic, self.seed)
        return on_runtime(emulated, graph.weights, workload.reference_backend, workload.count)


@dataclass(frozen=True)
class Device:
    """Runs the real model on a GPU with an application's default options: on a provider, or as a TensorRT engine."""

    provider: Provider
    plugins: tuple[str, ...]
    tf32: bool

    @property
    def name(self) -> str:
        return str(self.provider)

    @property
    def arithmetic(self) -> Arithmetic:
        """What its kernels may round. They are real, so this only tells the search which remedies to try."""
        return Arithmetic(terms_per_rounding=None if self.provider.kind == "cuda" else 1, tf32=self.tf32)

    def without_tf32(self) -> Device:
        return replace(self, tf32=False)

    def load(self, graph: Graph, workload: Workload) -> AbstractContextManager[LoadedModel]:
        model = with_fp32_interface(graph).proto
        if self.provider.kind != "trt":
            return on_runtime(model, graph.weights, Backend((self.provider,), as_deployed=True, tf32=self.tf32))
        tally = InputTally(shape_inputs(graph))
        for feed in workload.feeds:
            tally.add(feed)
        settings = EngineSettings(profile(graph, tally.result()), self.plugins, self.provider.device, self.tf32)
        return on_tensorrt(model, graph.weights, settings)


Runner = Emulator | Device  # the model that either loads takes and gives FP32 in place of 16 bits


def choose_runner(options: Options) -> Runner:
    """Return the runner that ``--verify_on`` asks for. A device that does not load is an error."""
    device = options.device
    if device is None:
        return Emulator(target_of(options).arithmetic, options.seed)
    if device.kind == "trt":
        require_tensorrt()
    else:
        select([device])
    return Device(device, plugin_paths(options.trt_plugins), tf32=device.kind in ("cuda", "trt"))
