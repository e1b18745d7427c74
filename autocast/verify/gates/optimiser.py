"""Finds an error that ONNX Runtime's default optimisations bring into the real converted model."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from autocast.base.arrays import Outputs
from autocast.ir.graph import Graph
from autocast.verify.gates.load import try_to_run
from autocast.verify.judge.baseline import Baseline
from autocast.verify.judge.criteria import Criteria
from autocast.verify.judge.judge import Judge
from autocast.verify.reference import Reference

_LEAST_ERROR = 0.01  # below it, other kernels and another order of sums may be the cause
_CLEARLY_WORSE = 4


@dataclass(frozen=True)
class OptimiserCheck:
    reference: Reference
    baseline: Baseline
    criteria: Criteria
    index: int  # of the one feed that is run

    def failure(self, converted: Graph, outputs: Outputs) -> str | None:
        """An error that neither the unoptimised model has, nor the optimised original. ``outputs`` are the model's."""
        limit = max(self.criteria.tolerance, _LEAST_ERROR) if self.criteria.metric is None else _LEAST_ERROR
        error = self._error(converted, optimise=True, outputs=outputs)
        if not error > limit:
            return None
        for graph, optimise in ((converted, False), (self.reference.graph, True)):
            if not error > _CLEARLY_WORSE * self._error(graph, optimise):
                return None
        return f"ONNX Runtime's default optimisations put its outputs off by {error:.2g}"

    def _error(self, graph: Graph, optimise: bool, outputs: Outputs | None = None) -> float:
        """On the original's random draws and decisions. It is NaN if the model does not run so."""
        reference = self.reference
        replaying, replays = reference.replaying(graph)
        if outputs is None or replaying is not graph:
            outputs = try_to_run(replaying, reference.feed(self.index, replays), optimise)
        if outputs is None:
            return math.nan
        judge = Judge(reference, self.baseline, replace(self.criteria, metric=None), replays, is_final=False)
        judge.add(self.index, outputs)
        return judge.verdict().feed_errors[0]
