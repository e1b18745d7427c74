"""Runs a model on TensorRT itself, strongly typed, through Polygraphy."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autocast.base.arrays import Shape
from autocast.base.errors import ModelError, ProviderError, RunError, brief
from autocast.runtime.providers import load_plugins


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
    if find_spec("tensorrt") is None:
        raise ProviderError(
            "--verify_on trt needs an NVIDIA GPU and TensorRT's own package: run 'pip install tensorrt'. "
            "The extra 'tensorrt' installs tensorrt-rtx, which serves only --check_build."
        )


def select_device(number: int) -> None:
    """Make this thread's engines use that GPU."""
    from polygraphy import cuda

    try:
        status = cuda.wrapper().handle.cudaSetDevice(number)
    except Exception as error:  # Polygraphy's own, or the loader's
        raise ProviderError(f"--verify_on trt: CUDA's runtime library does not load: {brief(error)}.") from error
    if status:
        raise ProviderError(f"--verify_on trt:{number}: there is no such GPU (CUDA error {status}). See nvidia-smi.")


def build_engine(path: Path, settings: EngineSettings, **config: Any) -> Any:
    """A serialised engine. ``config`` goes to Polygraphy's ``CreateConfig``."""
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
    """An engine that takes the shapes in its profile."""

    def __init__(self, path: Path, settings: EngineSettings) -> None:
        from polygraphy.backend import trt

        try:
            with redirect_stdout(sys.stderr):  # Polygraphy logs to stdout
                select_device(settings.device)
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
