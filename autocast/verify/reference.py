"""The original model's outputs, which every candidate is judged against. They wait in scratch space."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import ModelProto

from autocast.base.errors import RunError
from autocast.base.files import Spool
from autocast.base.log import progress, warn
from autocast.calibration.sessions import Outputs, on_runtime
from autocast.data.columns import Column, spooled
from autocast.data.feeds import Feeds
from autocast.data.inputs import show
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.weights import Array
from autocast.runtime.providers import Backend
from autocast.verify.decisions import find_decisions
from autocast.verify.emulation import emulate
from autocast.verify.randomness import fix_noise
from autocast.verify.verdict import difference


def as_array(output: Any) -> Array:
    """Any output as one array: a sequence's tensors end to end, a map's values, an empty optional."""
    if isinstance(output, dict):
        return np.array(list(output.values()))
    if isinstance(output, list):
        return np.concatenate([as_array(item).reshape(-1) for item in output]) if output else np.zeros(0)
    return np.zeros(0) if output is None else np.asarray(output)


class Reference:
    def __init__(self, graph: Graph, feeds: Feeds, backend: Backend, seed: int) -> None:
        self.graph, self.feeds, self.backend, self.seed = graph, feeds, backend, seed
        self.decisions = find_decisions(graph)
        self._hidden = [v for d in self.decisions for v in (d.choice, *(d.node.inputs[i] for i in d.evidence))]
        self._stored: dict[int, dict[str, Column]] = {}
        self._spool = Spool()
        self._is_settled = False

    @cached_property
    def runnable(self) -> Graph:
        """The original as it is measured: with fixed noise, and with its own 16-bit parts emulated."""
        return emulate(fix_noise(self.graph, self.seed))

    def expose(self, editor: Editor) -> None:
        for value in dict.fromkeys(self._hidden):
            if value not in self.graph.outputs:
                editor.add_output(value, editor.graph.types[value])

    def run(self, model: ModelProto, indices: Sequence[int], title: str) -> Iterator[tuple[int, Outputs]]:
        """Run a form of the original, which must not fail."""
        # Tuning changes the last digit, so a shard is tuned as the whole run would be.
        with (
            on_runtime(model, self.graph.weights, self.backend, len(self.feeds)) as runner,
            progress(title, len(indices), "feed") as step,
        ):
            for index, outputs in zip(indices, runner.each(self.feeds[index] for index in indices), strict=True):
                if isinstance(outputs, RunError):
                    raise self._failure(index, outputs) from outputs
                yield index, outputs
                step()

    def _failure(self, index: int, error: RunError) -> RunError:
        arrays = [(name, array) for name, array in self.feeds[index].items() if isinstance(array, np.ndarray)]
        shapes = ", ".join(f"'{name}' {show(array.shape)}" for name, array in arrays[:8])
        fix = (
            "Set --input_shapes and --val_range, or give --calibration_data."
            if self.feeds.random
            else "Check its sizes and values. If the data's first axis does not count samples, add one that does."
        )
        return RunError(f"{self.feeds.label(index)}: the original model fails on {shapes}: {error}. {fix}")

    def store(self, index: int, outputs: Outputs) -> None:
        names = dict.fromkeys((*self.graph.outputs, *self._hidden))
        self._stored[index] = {name: spooled(as_array(outputs[name]), self._spool) for name in names}

    def prepare(self, indices: Sequence[int]) -> None:
        """Run the original on those of the feeds whose outputs are not yet stored."""
        if not (missing := [index for index in indices if index not in self._stored]):
            return
        self.expose(editor := Editor(self.runnable))
        for index, outputs in self.run(editor.finish(), missing, "Running the original"):
            self.store(index, outputs)

    def settle(self, index: int, limit: float) -> bool:
        """Whether the model moves by more than ``limit`` with the runtime's optimisations alone. It asks once.

        Quantized models and vocoders amplify even FP32's last digit. Those are run literally from here on.
        """
        if self._is_settled:
            return False
        self._is_settled, literal = True, replace(self.backend, literal=True)
        # The stored outputs may come from calibration, whose probes prevent some fusions. So either run may differ.
        if (drift := max(self._drift(index, backend) for backend in (self.backend, literal))) <= limit:
            return False
        warn(
            f"The model amplifies the smallest rounding, as quantized ones do: in FP32, ONNX Runtime's optimisations "
            f"alone move its outputs by {drift:.2g}. A tolerance below that keeps much of it in FP32."
        )
        self.backend = literal
        self._stored.clear()
        return True

    def _drift(self, index: int, backend: Backend) -> float:
        with on_runtime(self.runnable.proto, self.graph.weights, backend, len(self.feeds)) as runner:
            outputs = runner.run(self.feeds[index])
        return max(difference(self.value(index, name), as_array(outputs[name])).error for name in self.graph.outputs)

    def value(self, index: int, name: str) -> Array:
        return self._stored[index][name].read()
