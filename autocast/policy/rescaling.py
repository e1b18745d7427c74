"""Chooses the tensors to hold divided by a power of two, so that heavy operators around them fit."""

from __future__ import annotations

import math
from collections.abc import Container

from autocast.analysis.facts import Facts
from autocast.ir import operators
from autocast.ir.graph import Node
from autocast.policy.groups import classes
from autocast.policy.limits import is_too_large
from autocast.transforms.rescale import Passage, absorbing_input, is_own, natural_exponent, passage

MAX_EXPONENT = 12


def choose_exponents(facts: Facts, untouchable: Container[Node]) -> dict[str, int]:
    """For each tensor to rescale, the k by which it is held as value / 2^k."""
    heavy = (node for node in facts.constraints if node.op in operators.LINEAR and node not in untouchable)
    hot = [v for node in heavy for v in facts.changing(node) if v in facts.graph.producers and is_too_large(facts, v)]
    return _Chooser(facts, untouchable).choose(hot) if hot else {}


class _Chooser:
    """A region is a set of tensors between which a common factor passes unchanged. It goes by its first."""

    def __init__(self, facts: Facts, untouchable: Container[Node]) -> None:
        self._facts, self._graph = facts, (graph := facts.graph)
        self._kinds = {node: self._passage(node) for node in graph.nodes if node not in untouchable}
        self._kinds = {node: kind for node, kind in self._kinds.items() if kind not in (Passage.NONE, Passage.NORM)}
        self._regions = classes(
            (value for node in self._kinds for value in graph.floats(node.outputs)),
            (node.operands for node, kind in self._kinds.items() if kind is Passage.SAME),
        )
        self._wanted: dict[str, int] = {}

    def choose(self, hot: list[str]) -> dict[str, int]:
        for first in dict.fromkeys(self._regions[value][0] for value in hot if value in self._regions):
            peak = max(self._facts.ranges[v].peak for v in self._regions[first] if v in self._facts.ranges)
            if math.isfinite(peak):
                least = math.ceil(math.log2(peak / self._facts.activation_limit))
                if not self._want(first, least + 1):  # spare room, if the digits allow
                    self._want(first, least)
        for node in reversed(self._kinds):
            if self._kinds[node] is Passage.PRODUCT and not self._absorbs(node):
                self._pass_back(node)
        return self._spread()

    def _passage(self, node: Node) -> Passage:
        kind, graph = passage(self._graph, node), self._graph
        # Scaling what is read from a tied table would mean scaling the whole table on each run.
        shared = [v for v in graph.floats(node.inputs) if graph.is_weight(v) and not is_own(graph, v)]
        return Passage.NONE if kind is Passage.SAME and node.op in operators.MOVING and shared else kind

    def _absorbs(self, node: Node) -> bool:
        return self._kinds[node] is Passage.PRODUCT and absorbing_input(self._graph, node) is not None

    def _want(self, value: str, exponent: int) -> bool:
        """Ask for the value's region to be scaled, if its small values and its weights keep their digits."""
        graph, ranges, members = self._graph, self._facts.ranges, self._regions[value]
        producers = [graph.producers[member] for member in members]
        weights = [node.inputs[absorbing_input(graph, node) or 0] for node in producers if self._absorbs(node)]
        least = math.ldexp(self._facts.options.precision.smallest_normal, exponent - 1)
        if exponent > MAX_EXPONENT or any(v not in ranges or 0 < ranges[v].mean < least for v in (*members, *weights)):
            return False
        self._wanted[members[0]] = max(self._wanted.get(members[0], 0), exponent)
        return True

    def _pass_back(self, node: Node) -> None:
        """A product of two activations is scaled through the one that weights make."""
        if not (exponent := self._wanted.get(self._regions[node.outputs[0]][0])):
            return

        def is_free(value: str) -> bool:
            producers = [self._graph.producers[member] for member in self._regions.get(value, ())]
            return any(map(self._absorbs, producers)) and all(
                self._kinds[producer] is Passage.SAME or self._absorbs(producer) for producer in producers
            )

        factors = [v for v in node.inputs[: 1 if node.op == "Div" else 2] if is_free(v) and v in self._facts.ranges]
        for value in sorted(factors, key=lambda v: -self._facts.ranges[v].peak):
            if self._want(value, exponent):
                return

    def _spread(self) -> dict[str, int]:
        """Follow the factors forward: through squares and roots, until weights or a norm take them up."""
        exponents: dict[str, int] = {}
        settled: dict[str, int] = {}
        for node, kind in self._kinds.items():
            first = self._regions[node.outputs[0]][0]
            wanted = self._wanted.get(first, 0)
            if kind is Passage.SAME or self._absorbs(node):
                exponent = settled.setdefault(first, wanted)
            else:
                natural = natural_exponent(self._graph, node, exponents)
                exponent = 0 if natural % 1 or abs(natural) > 3 * MAX_EXPONENT else int(natural)
                settled.setdefault(first, max(wanted, exponent) if wanted else exponent)
            if exponent:
                exponents |= dict.fromkeys(self._graph.floats(node.outputs), exponent)
        return exponents
