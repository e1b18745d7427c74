"""Runs a model on TensorRT itself, strongly typed, through Polygraphy."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from autocast.base.errors import ProviderError, RunError, brief
from autocast.runtime.providers import load_plugins

Shape = tuple[int, ...]
ShapeRange = tuple[Shape, Shape, Shape]  # TensorRT's min, opt and max


def require_tensorrt() -> None:
    if find_spec("tensorrt") is None:
        raise ProviderError("--verify_on trt needs an NVIDIA GPU and TensorRT's Python package, 'tensorrt'.")


class Engine:
    """An engine that takes the shapes in ``profile``; for a shape tensor these are its values."""

    def __init__(self, path: Path, profile: Mapping[str, ShapeRange], plugins: Sequence[str]) -> None:
        from polygraphy.backend import trt

        load_plugins(plugins)
        shapes = trt.Profile()
        for name, (smallest, usual, largest) in profile.items():
            shapes.add(name, min=smallest, opt=usual, max=largest)
        try:
            with redirect_stdout(sys.stderr):  # Polygraphy logs to stdout
                network = trt.NetworkFromOnnxPath(str(path), strongly_typed=True)
                config = trt.CreateConfig(tf32=False, profiles=[shapes])
                self._runner = trt.TrtRunner(trt.EngineFromNetwork(network, config=config))
                self._runner.activate()
        except Exception as error:
            raise ProviderError(f"TensorRT cannot build an engine for the model: {brief(error)}.") from error

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        try:
            with redirect_stdout(sys.stderr):
                outputs = self._runner.infer(feed, check_inputs=False)
        except Exception as error:
            raise RunError(brief(error)) from error
        return {name: np.array(value) for name, value in outputs.items()}  # the runner reuses its buffers

    def close(self) -> None:
        self._runner.deactivate()
