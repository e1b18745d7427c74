"""The original model's outputs, which every candidate is judged against. They wait in scratch space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autocast.analysis.dependence import shape_inputs
from autocast.base.files import Spool
from autocast.calibration.original import Original
from autocast.calibration.sessions import Outputs, on_runtime
from autocast.data.columns import Column, spooled
from autocast.data.feeds import Feeds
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


def measurable(graph: Graph, feeds: Feeds, backend: Backend, seed: int) -> Original:
    """The original as it is measured: with fixed noise, and with its own 16-bit parts emulated."""
    return Original(emulate(fix_noise(graph, seed)), feeds, backend, shape_inputs(graph))


class Reference:
    def __init__(self, graph: Graph, feeds: Feeds, backend: Backend, seed: int) -> None:
        self.graph = graph
        self.feeds = feeds
        self.seed = seed
        self.original = measurable(graph, feeds, backend, seed)
        self.decisions = find_decisions(graph)
        self._inner_values = [value for decision in self.decisions for value in decision.values]
        self._stored: dict[int, dict[str, Column]] = {}
        self._spool = Spool()

    @property
    def backend(self) -> Backend:
        return self.original.backend

    def value(self, index: int, name: str) -> Array:
        return self._stored[index][name].read()

    def expose(self, editor: Editor) -> None:
        """Make outputs of the inner values that verification needs."""
        for value in dict.fromkeys(self._inner_values):
            if value not in self.graph.outputs:
                editor.add_output(value, editor.graph.types[value])

    def store(self, index: int, outputs: Outputs) -> None:
        names = dict.fromkeys((*self.graph.outputs, *self._inner_values))
        self._stored[index] = {name: spooled(as_array(outputs[name]), self._spool) for name in names}

    def run_missing(self, indices: Sequence[int]) -> None:
        """Run the original on those of the feeds whose outputs are not yet stored."""
        missing = [index for index in indices if index not in self._stored]
        if not missing:
            return
        editor = Editor(self.original.graph)
        self.expose(editor)
        for index, outputs in self.original.run(editor.finish(), missing, "Running the original"):
            self.store(index, outputs)

    def fp32_noise(self, index: int) -> float:
        """How far the outputs for one feed move in FP32, through ONNX Runtime's optimisations alone."""
        # The stored outputs may come from calibration, whose probes prevent some fusions. So either run may differ.
        graph = self.original.graph
        errors = []
        for backend in (self.backend, replace(self.backend, unoptimised=True)):
            with on_runtime(graph.proto, graph.weights, backend, len(self.feeds)) as loaded:
                outputs = loaded.run(self.feeds[index])
            errors += [difference(self.value(index, name), as_array(outputs[name])).error for name in graph.outputs]
        return max(errors)

    def disable_optimisations(self) -> None:
        """Run every node as it is written from here on, so that equal graphs give equal bits."""
        self.original = replace(self.original, backend=replace(self.backend, unoptimised=True))
        self._stored.clear()
