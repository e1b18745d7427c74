"""Opens a graph for running, on ONNX Runtime or TensorRT."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from onnx import ModelProto

from autocast.graph import save
from autocast.graph.weights import Weights
from autocast.runtime.providers import Backend
from autocast.runtime.session import MAX_NODES_TO_OPTIMISE, Session
from autocast.runtime.tensorrt import Engine, ShapeRange

Outputs = dict[str, Any]


class Runner(Protocol):
    def run(self, feed: dict[str, Any]) -> Outputs: ...


@contextmanager
def on_runtime(model: ModelProto, weights: Weights, backend: Backend) -> Iterator[Runner]:
    serialised, folder = save.for_runtime(model, weights)
    optimise = len(model.graph.node) <= MAX_NODES_TO_OPTIMISE
    with closing(Session(serialised, folder, backend, optimise=optimise, prepack=False)) as session:
        yield session


@contextmanager
def on_tensorrt(
    model: ModelProto, weights: Weights, profile: Mapping[str, ShapeRange], plugins: tuple[str, ...]
) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="autocast-") as folder:
        save.save(model, weights, path := Path(folder) / "model.onnx", external_data=False)
        with closing(Engine(path, profile, plugins)) as engine:
            yield engine
