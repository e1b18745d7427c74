"""Tries to build a TensorRT engine, in a child process because the builder may crash and prints its log."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from autocast.base.errors import ProviderError, brief
from autocast.runtime.child import Child, ChildCrashError
from autocast.runtime.gpus import visible_gpus
from autocast.runtime.tensorrt import EngineSettings, Profile, build_engine

_RTX = "tensorrt_rtx"
_UNCAUGHT_EXCEPTION = 1  # Python's exit code
# The log's format is not a promised interface, so a report does without what is not found there.
_KERNEL = re.compile(r"^\s*(?:\[\w\] )?Name: (?P<name>.*?), LayerType: (?P<kind>\w+)", re.MULTILINE)
_NOT_KERNELS = ("noop", "signal", "wait", "shape_call")
_ERROR = re.compile(r"^\[[E!]\] (.*)", re.MULTILINE)
_REFUSED_NODE = re.compile(r"In node -?\d+ with name: (?P<node>.*?) and operator: ")


@dataclass(frozen=True)
class Build:
    refusal: str | None = None  # in the builder's own words
    refused_node: str | None = None
    kernels: int | None = None
    fused_attention: int | None = None
    builder: str = ""  # its name and version
    original_builds: bool | None = None  # tried only after a refusal, which otherwise says nothing about the conversion


@dataclass(frozen=True)
class EngineBuilder:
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
            return Build(brief(Exception(error)), named["node"])
    if errors:
        return Build(brief(Exception(errors[0])))
    if exit_code == _UNCAUGHT_EXCEPTION and log:
        return Build(brief(Exception(log.splitlines()[-1])))  # the last line of the traceback
    return Build(f"the builder crashed with exit code {exit_code}")


def _build_with_detailed_log(package: str, path: Path, settings: EngineSettings) -> None:
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.EXTRA_VERBOSE
    G_LOGGER.colors = False
    build_engine(path, settings, profiling_verbosity=import_module(package).ProfilingVerbosity.DETAILED)
