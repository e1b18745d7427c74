"""The original model, ready to run on the user's feeds."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from autocast.base.arrays import Outputs
from autocast.base.errors import RunError
from autocast.base.log import progress
from autocast.data.feeds import Feeds
from autocast.data.inputs import show
from autocast.ir.graph import Graph
from autocast.ir.running.sessions import LoadedModel, on_runtime
from autocast.runtime.providers import Backend

_MOST_SHAPES_IN_A_MESSAGE = 8


class ProbeError(RuntimeError):
    """A failure of what autocast added to the model, and so no fault of the user's."""


@dataclass(frozen=True)
class Original:
    graph: Graph
    feeds: Feeds
    backend: Backend
    shape_inputs: Collection[str]  # the inputs whose values set sizes

    def run(self, model: ModelProto, indices: Sequence[int], title: str) -> Iterator[tuple[int, Outputs]]:
        """The outputs of ``model``, an instrumented copy of the graph, for each feed. A failed run is an error."""
        with self.load(model) as loaded:
            yield from self.run_on(loaded, indices, title)

    def load(self, model: ModelProto) -> AbstractContextManager[LoadedModel]:
        # Tuning changes the last digit, so a shard is tuned as the whole run would be.
        return on_runtime(model, self.graph.weights, self.backend, len(self.feeds))

    def run_on(self, loaded: LoadedModel, indices: Sequence[int], title: str) -> Iterator[tuple[int, Outputs]]:
        with progress(title, len(indices), "feed") as step:
            runs = loaded.run_each(self.feeds[index] for index in indices)
            for index, outputs in zip(indices, runs, strict=True):
                if isinstance(outputs, RunError):
                    self._require_a_plain_run(index)
                    raise ProbeError(f"the original runs on {self.feeds.label(index)}, but not with probes: {outputs}")
                yield index, outputs
                step()

    def _require_a_plain_run(self, index: int) -> None:
        with on_runtime(self.graph.proto, self.graph.weights, self.backend) as plain:
            try:
                plain.run(self.feeds[index])
            except RunError as error:
                raise self._failure(index, error) from error

    def _failure(self, index: int, error: RunError) -> RunError:
        feed = self.feeds[index]
        shapes = [f"'{name}' {show(array.shape)}" for name, array in feed.items() if isinstance(array, np.ndarray)]
        shown = ", ".join(shapes[:_MOST_SHAPES_IN_A_MESSAGE])
        if self.feeds.random:
            fix = "Set --input_shapes and --val_range, or give --calibration_data."
        else:
            fix = "Check its sizes and values. If the data's first axis does not count samples, add one that does."
        return RunError(f"{self.feeds.label(index)}: the original model fails on {shown}: {error}. {fix}")
