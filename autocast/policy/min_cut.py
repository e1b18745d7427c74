"""A minimum cut between a 16-bit side and an FP32 side."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module

import numpy as np

LOW, FP32 = 0, 1  # the source and the sink

# SciPy's capacities are 32-bit integers.
_TOTAL_CAPACITY = 1 << 28
_UNCUTTABLE = 1 << 30


def load_solver() -> None:
    """Import SciPy, which takes long enough to be worth doing while something else goes on."""
    import_module("scipy.sparse.csgraph")


class Network:
    """An edge's cost is paid when its tail is 16-bit and its head is FP32."""

    def __init__(self) -> None:
        self._count = 2
        self._costs: dict[tuple[int, int], float] = defaultdict(float)

    def copy(self) -> Network:
        other = copy.copy(self)
        other._costs = self._costs.copy()
        return other

    def add_vertex(self) -> int:
        self._count += 1
        return self._count - 1

    def add_edge(self, tail: int, head: int, cost: float) -> None:
        is_never_paid = tail in (head, FP32) or head == LOW
        is_always_paid = tail == LOW and head == FP32
        if cost > 0 and not is_never_paid and not is_always_paid:
            self._costs[tail, head] += cost

    def charge_if_any_fp32(self, tail: int, heads: Sequence[int], cost: float) -> None:
        """Add a cost that is paid once if ``tail`` is 16-bit and any of ``heads`` is FP32."""
        if FP32 in heads:
            self.add_edge(tail, FP32, cost)
        elif len(heads) == 1:
            self.add_edge(tail, heads[0], cost)
        elif heads:
            any_fp32 = self.add_vertex()
            self.add_edge(tail, any_fp32, cost)
            for head in heads:
                self.add_edge(any_fp32, head, np.inf)

    def charge_if_any_low(self, head: int, tails: Sequence[int], cost: float) -> None:
        """Add a cost that is paid once if ``head`` is FP32 and any of ``tails`` is 16-bit."""
        if LOW in tails:
            self.add_edge(LOW, head, cost)
        elif len(tails) == 1:
            self.add_edge(tails[0], head, cost)
        elif tails:
            any_low = self.add_vertex()
            self.add_edge(any_low, head, cost)
            for tail in tails:
                self.add_edge(tail, any_low, np.inf)

    def fp32_side(self) -> set[int]:
        """The smallest FP32 side of a minimum cut."""
        if not self._costs:
            return {FP32}
        from scipy.sparse import csgraph, csr_array  # see load_solver

        tails, heads = np.array(list(self._costs), np.int32).T
        network = csr_array((self._capacities(), (tails, heads)), shape=(self._count, self._count))
        residual = network - csgraph.maximum_flow(network, LOW, FP32).flow
        residual.eliminate_zeros()
        reaching_the_sink = csgraph.breadth_first_order(residual.T.tocsr(), FP32, return_predecessors=False)
        return set(reaching_the_sink.tolist())

    def _capacities(self) -> np.typing.NDArray[np.int32]:
        """The costs as integers. They are scaled by a power of two, so that equal sums stay equal."""
        costs = np.array(list(self._costs.values()))
        total = max(costs[np.isfinite(costs)].sum(), 1e-30)
        scale = 2.0 ** np.floor(np.log2(_TOTAL_CAPACITY / total))
        capacities: np.typing.NDArray[np.int32] = np.clip(np.round(costs * scale), 1, _UNCUTTABLE).astype(np.int32)
        return capacities
