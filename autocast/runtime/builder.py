"""Tries to build a TensorRT engine, in a process of its own: the builder may crash, and it writes to stderr."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from autocast.base.errors import ProviderError, brief
from autocast.runtime.gpus import visible_gpus
from autocast.runtime.isolated import child_environment
from autocast.runtime.tensorrt import EngineSettings, Profile, ShapeRange, build_engine

_RTX = "tensorrt_rtx"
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
        """TensorRT on a GPU, and else TensorRT-RTX, which needs none."""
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
        request = {"package": self.package, "path": str(path), "profile": profile, "plugins": list(self.plugins)}
        environment = child_environment() | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(self.package == _RTX))}
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, env=environment)
        log = child.stdout.decode(errors="replace")
        if child.returncode:
            return _refused(log, child.stderr.decode(errors="replace"), child.returncode)
        kernels = [match["name"] for match in _KERNEL.finditer(log) if match["kind"].lower() not in _NOT_KERNELS]
        if not kernels:
            return Build()
        return Build(kernels=len(kernels), fused_attention=sum("mha" in name.lower() for name in kernels))


def _refused(log: str, stderr: str, exit_code: int) -> Build:
    errors = _ERROR.findall(log)
    for error in errors:
        named = _REFUSED_NODE.match(error)
        if named:
            return Build(brief(Exception(error)), named["node"])
    if errors:
        return Build(brief(Exception(errors[0])))
    last_words = stderr.strip().rpartition("\n")[2]
    return Build(brief(Exception(last_words or f"the builder crashed with exit code {exit_code}")))


def _build_in_this_process() -> None:
    from polygraphy.logger import G_LOGGER

    request = json.load(sys.stdin)
    G_LOGGER.module_severity = G_LOGGER.EXTRA_VERBOSE
    G_LOGGER.colors = False
    detailed = import_module(request["package"]).ProfilingVerbosity.DETAILED
    profile = {name: ShapeRange(*map(tuple, shapes)) for name, shapes in request["profile"].items()}
    build_engine(Path(request["path"]), EngineSettings(profile, request["plugins"]), profiling_verbosity=detailed)


if __name__ == "__main__":
    _build_in_this_process()
