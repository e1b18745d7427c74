"""Builds and runs TensorRT engines through Polygraphy, without ONNX Runtime.

Networks are strongly typed, so TensorRT computes each node in the type that the model gives it. There are two uses:

- ``Engine`` runs a model on a GPU, for ``--verify_on trt``.
- ``EngineBuilder`` only tries to build one, for ``--check_build``, which TensorRT-RTX can do without a GPU. The builder
  may crash, so it runs in a child process. Its log then shows how many kernels it made, or which node it refused.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autocast.arrays import Shape
from autocast.errors import ModelError, ProviderError, RunError, brief
from autocast.runtime.child import Child, ChildCrashError
from autocast.runtime.providers import load_plugins, visible_gpus


class ShapeRange(NamedTuple):
    """One input of an optimization profile. For a shape tensor these are its values."""

    min: Shape
    opt: Shape
    max: Shape


Profile = Mapping[str, ShapeRange]


class EngineSettings(NamedTuple):
    profile: Profile
    plugins: Sequence[str]
    device: int = 0
    tf32: bool = False


def require_tensorrt() -> None:
    """Raise if the package that runs engines is not installed."""
    if find_spec("tensorrt") is None:
        raise ProviderError(
            "--verify_on trt needs an NVIDIA GPU and TensorRT's own package: run 'pip install tensorrt'. "
            "The extra 'tensorrt' installs tensorrt-rtx, which serves only --check_build."
        )


def _select_device(number: int) -> None:
    """Make this thread's engines use that GPU."""
    from polygraphy import cuda

    try:
        status = cuda.wrapper().handle.cudaSetDevice(number)
    except Exception as error:  # Polygraphy's own, or the loader's
        raise ProviderError(f"--verify_on trt: CUDA's runtime library does not load: {brief(error)}.") from error
    if status:
        raise ProviderError(f"--verify_on trt:{number}: there is no such GPU (CUDA error {status}). See nvidia-smi.")


def build_engine(path: Path, settings: EngineSettings, **config: Any) -> Any:
    """Return a serialised engine for the model at ``path``. ``config`` goes to Polygraphy's ``CreateConfig``."""
    from polygraphy.backend import trt

    load_plugins(settings.plugins)
    shapes = trt.Profile()
    for name, shape_range in settings.profile.items():
        shapes.add(name, *shape_range)
    network = trt.NetworkFromOnnxPath(str(path), strongly_typed=True)
    return trt.engine_bytes_from_network(
        network, config=trt.CreateConfig(tf32=settings.tf32, profiles=[shapes], **config)
    )


class Engine:
    """A built engine, which accepts the input shapes within its optimization profile."""

    def __init__(self, path: Path, settings: EngineSettings) -> None:
        from polygraphy.backend import trt

        try:
            with redirect_stdout(sys.stderr):  # Polygraphy logs to stdout
                _select_device(settings.device)
                self._runner = trt.TrtRunner(trt.EngineFromBytes(build_engine(path, settings)))
                self._runner.activate()
        except ProviderError:
            raise
        except Exception as error:
            raise ModelError(f"TensorRT cannot build an engine for the model: {brief(error)}.") from error

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        try:
            with redirect_stdout(sys.stderr):
                outputs = self._runner.infer(feed, check_inputs=False)
        except Exception as error:
            raise RunError(brief(error)) from error
        return {name: np.array(value) for name, value in outputs.items()}  # the runner reuses its buffers

    def close(self) -> None:
        self._runner.deactivate()


# The build check

_RTX = "tensorrt_rtx"
_UNCAUGHT_EXCEPTION = 1  # Python's exit code
# These patterns match the log of TensorRT-RTX 1.7. Its format may change, so a report omits what they do not find.
_KERNEL = re.compile(r"^\s*(?:\[\w\] )?Name: (?P<name>.*?), LayerType: (?P<kind>\w+)", re.MULTILINE)
_NOT_KERNELS = ("noop", "signal", "wait", "shape_call")
_ERROR = re.compile(r"^\[[E!]\] (.*)", re.MULTILINE)
_REFUSED_NODE = re.compile(r"In node -?\d+ with name: (?P<node>.*?) and operator: ")


@dataclass(frozen=True)
class Build:
    """The outcome of a build. The counts are ``None`` if the build failed, or if the log does not show them."""

    refusal: str | None = None  # in the builder's own words
    refused_node: str | None = None
    kernels: int | None = None
    fused_attention: int | None = None
    builder: str = ""  # its name and version
    original_builds: bool | None = None  # tried after a refusal, to show whether the conversion is the cause


@dataclass(frozen=True)
class EngineBuilder:
    """Builds engines with the Python package ``package``, which is TensorRT's or TensorRT-RTX's."""

    package: str
    plugins: Sequence[str] = ()

    @staticmethod
    def find(plugins: Sequence[str] = ()) -> EngineBuilder:
        """Return TensorRT if there is a GPU, and otherwise TensorRT-RTX, which builds without one."""
        if find_spec("tensorrt") is not None and visible_gpus():
            return EngineBuilder("tensorrt", plugins)
        if find_spec(_RTX) is not None:
            return EngineBuilder(_RTX, plugins)
        raise ProviderError(
            "--check_build needs TensorRT. Install onnx-autocast with its extra 'tensorrt', which works without a GPU."
        )

    @property
    def title(self) -> str:
        name = "TensorRT-RTX" if self.package == _RTX else "TensorRT"
        distributions = metadata.packages_distributions().get(self.package)
        return f"{name} {metadata.version(distributions[0])}" if distributions else name

    def build(self, path: Path, profile: Profile) -> Build:
        """Build the model at ``path``, and read the outcome from the builder's log."""
        child = Child(environment={"POLYGRAPHY_USE_TENSORRT_RTX": str(int(self.package == _RTX))})
        settings = EngineSettings(profile, [os.path.abspath(plugin) for plugin in self.plugins])
        try:
            with child:
                child.call(_build_with_detailed_log, self.package, path.absolute(), settings)
        except ChildCrashError as crash:
            return _refused(child.output, crash.exit_code)
        except ProviderError as error:  # such as a plugin that does not load
            return Build(brief(error))
        layers = _KERNEL.finditer(child.output)
        kernels = [layer["name"] for layer in layers if layer["kind"].lower() not in _NOT_KERNELS]
        if not kernels:
            return Build()
        return Build(kernels=len(kernels), fused_attention=sum("mha" in name.lower() for name in kernels))


def _refused(log: str, exit_code: int) -> Build:
    """Find the cause of a failed build, preferring an error that names a node."""
    errors = _ERROR.findall(log)
    for error in errors:
        named = _REFUSED_NODE.match(error)
        if named:
            return Build(brief(error), named["node"])
    if errors:
        return Build(brief(errors[0]))
    if exit_code == _UNCAUGHT_EXCEPTION and log:
        return Build(brief(log.splitlines()[-1]))  # the last line of the traceback
    return Build(f"the builder crashed with exit code {exit_code}")


def _build_with_detailed_log(package: str, path: Path, settings: EngineSettings) -> None:
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.EXTRA_VERBOSE
    G_LOGGER.colors = False
    build_engine(path, settings, profiling_verbosity=import_module(package).ProfilingVerbosity.DETAILED)
