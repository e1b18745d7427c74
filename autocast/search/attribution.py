"""Finds out which roundings cause a plan's error, with few runs of the model.

A *source* of error is one rounding: of a tensor on its way between nodes, or of the running sum inside a product.
A *trial* runs a few feeds with only some sources turned on. The squared errors of separate roundings roughly add up,
so a trial measures the sum of the squared errors of the sources that are on.

First each kind of source is measured as a whole. Then the most promising *span*, a list of sources that are adjacent
in graph order, is halved again and again. That finds k sensitive sources among n in about k log n trials. One
non-negative error for each source is then fitted to all the trials.

The tolerance plays no part here, so one attribution holds for every tolerance.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autocast.arrays import FP16
from autocast.graph.constraints import Constraint
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, COMPUTE_BOUND, EXACT, MOVING, QUANTIZING, Effect
from autocast.graph.sessions import on_runtime
from autocast.graph.weights import Array
from autocast.passes.apply import apply
from autocast.passes.norms import decompose
from autocast.plan import Heading, Plan, Reason
from autocast.rules.facts import Facts
from autocast.rules.partition import merge_groups
from autocast.rules.planner import Planner
from autocast.verify.arithmetic import tf32_operands
from autocast.verify.emulation import Edge, Rounding, rounds_inside, switched
from autocast.verify.verdict import Verdict
from autocast.verify.verifier import Verifier

# The sources of error, and trials of them


class Source(NamedTuple):
    """One source of error. It is gone once all its nodes are FP32."""

    nodes: tuple[Node, ...]
    roundings: tuple[Rounding, ...] = ()  # its switches in the emulated model
    is_sum: bool = False  # it is a product's running sum, which Casts around a 16-bit node remove too


_Trial = Callable[[Collection[Source]], Verdict]


class Sources:
    """The sources of error in the rules' plan, sorted into ``kinds`` that differ widely in error and in cost."""

    def __init__(self, planner: Planner, plan: Plan, verifier: Verifier) -> None:
        self._planner, self._plan, self._verifier = planner, plan, verifier
        self._facts = facts = planner.facts
        self._low = planner.low_nodes(plan)
        self._always_on: list[Rounding] = []  # the roundings that no plan can remove
        for node in facts.constraints:
            self._always_on += _rounded_edges(facts, node, Constraint.LOW)

        kinds: dict[str, list[Source]] = defaultdict(list)
        for source in sorted([*self._tensors(), *self._kernels()], key=lambda each: min(n.index for n in each.nodes)):
            if planner.forced.isdisjoint(source.nodes):
                kinds[self._kind_of(source)].append(source)
            else:
                self._always_on += source.roundings
        self.kinds = list(kinds.values())

    @contextmanager
    def trials(self, verifier: Verifier, feeds: Sequence[int], step: Callable[[], object]) -> Iterator[_Trial]:
        """Yield a function that gives the verdict on these feeds when just the given sources are on."""

        def on_the_device(on: Collection[Source]) -> Verdict:
            """A device's error arises inside real kernels, so each trial is a real conversion."""
            step()
            return verifier.on(feeds).verify(apply(self._planner.graph, self._plan_with(on)).converted)

        if verifier.is_on_a_device:
            yield on_the_device
            return
        facts, reference = self._facts, verifier.reference
        roundings = [*self._always_on, *(each for kind in self.kinds for source in kind for each in source.roundings)]
        arithmetic, precision = verifier.runner.arithmetic, facts.options.precision
        model, inputs_for = switched(facts.graph, arithmetic, reference.seed, precision, roundings, self._plan.masks)
        graph, replays = verifier.replaying(decompose(model))
        with on_runtime(graph.proto, graph.weights, reference.backend, len(feeds)) as loaded:

            def trial(on: Collection[Source]) -> Verdict:
                step()
                inputs = inputs_for(set(self._always_on).union(*(source.roundings for source in on)))
                return verifier.measure(loaded, replays, feeds, inputs)

            yield trial

    def _tensors(self) -> Iterator[Source]:
        """Yield a source for each rounded tensor. Nodes that only hand a rounded value on share one source.

        A device has no switches, so there a source is a group of nodes that must have one type.
        """
        if self._verifier.is_on_a_device:
            low = set(self._low)
            groups = (tuple(node for node in group if node in low) for group in self._planner.groups)
            yield from map(Source, filter(None, groups))
            return
        owners: dict[Edge, list[Node]] = defaultdict(list)
        chains = []
        for node in self._low:
            edges = _rounded_edges(self._facts, node, Constraint.FOLLOWS)
            for edge in edges:
                owners[edge].append(node)
            if node.effect in EXACT and len(edges) == 2:
                chains.append(edges)
        for edges in merge_groups(owners, chains):
            if not any(map(self._is_rounded_by_tf32, edges)):
                yield Source(tuple(dict.fromkeys(node for edge in edges for node in owners[edge])), tuple(edges))

    def _kernels(self) -> Iterator[Source]:
        """Yield a source for each kernel that rounds inside.

        Casts around a product would split its Q/DQ group, so a quantized product is not marked as a sum.
        """
        facts = self._facts
        if facts.target.stores_only:
            return
        quantized = [group for group in self._planner.groups if any(node.effect in QUANTIZING for node in group)]
        in_quantized = set().union(*quantized)
        for node in self._low:
            if rounds_inside(facts.graph, node, self._verifier.runner.arithmetic, facts.options.precision):
                yield Source((node,), (node.name,), is_sum=node.effect is Effect.LINEAR and node not in in_quantized)

    def _is_rounded_by_tf32(self, edge: Edge) -> bool:
        """Return whether FP32 would gain nothing on this edge, because TF32 keeps as few of its digits as FP16."""
        facts = self._facts
        consumer, seen = facts.graph.by_name[edge.consumer], facts.ranges.get(edge.value)
        is_operand = edge.value in consumer.inputs_at(tuple(tf32_operands(facts.graph, consumer)))
        fits = seen is not None and seen.mean > FP16.smallest_normal and seen.peak < FP16.largest
        return is_operand and fits and self._verifier.runner.tf32 and facts.options.precision == FP16

    def _kind_of(self, source: Source) -> str:
        """Return a label that groups similar sources. It is never shown."""
        effects = {node.effect for node in source.nodes}
        edges = [rounding for rounding in source.roundings if isinstance(rounding, Edge)]
        if source.is_sum:
            return "sum with a weight" if any(map(self._facts.graph.is_foldable, source.nodes[0].inputs)) else "sum"
        if Effect.INTERFACE in effects:
            return "interface"
        if not effects.isdisjoint(COMPUTE_BOUND) and any(self._facts.graph.is_foldable(edge.value) for edge in edges):
            return "weight"
        return "residual stream" if effects <= ADDING | EXACT and len(source.nodes) > 1 else "layer"

    def _plan_with(self, on: Collection[Source]) -> Plan:
        """Return the plan in which only these sources round, for a trial on a device."""
        low = self._planner.forced.union(*(source.nodes for source in on))
        low = low.union(*(group for group in self._planner.groups if not low.isdisjoint(group))).intersection(self._low)
        sums_off = {source for kind in self.kinds for source in kind if source.is_sum}.difference(on)
        widened = {source.nodes[0].name: Reason(Heading.TOLERANCE) for source in sums_off}
        return replace(self._planner.with_only(self._plan, low), fp32_arithmetic=widened)


def _rounded_edges(facts: Facts, node: Node, kind: Constraint) -> list[Edge]:
    """Return the edges that round when the node's operands with this constraint are 16-bit."""
    graph, constraints = facts.graph, facts.constraints[node]
    edges = []
    for value, constraint in zip(node.inputs, constraints.inputs, strict=True):
        # Rounding what is taken from a weight is the same as rounding the weight, and far cheaper.
        is_rounded_later = node.effect in MOVING and value in graph.constants and not facts.is_mask(value)
        if constraint is kind and (facts.target.stores_only or not is_rounded_later):
            edges.append(Edge(value, node.name))
    for value, constraint in zip(node.outputs, constraints.outputs, strict=True):
        if constraint is kind:
            edges += [Edge(value, other.name) for other in graph.consumers(value) if other.effect is not Effect.SHAPE]
    return edges


# Bisection

_RELIABLE_REMAINDER = 1 / 4  # measured: a smaller difference of two measured errors is mostly chance
_MIN_COST = 0.004  # of the estimated time. A span that costs less to move to FP32 whole is not worth a trial
_FITTING_STEPS = 50  # chosen: many more would fit the trials' own scatter
_FAULT_MULTIPLE = 1e4  # a fault that takes several sources together counts as this times the largest error
_TINY = 1e-30


class Attribution(NamedTuple):
    """The squared error of each source. The root of their sum is the tolerance that a plan with them would need."""

    floor: float  # of what is always on, such as TF32 and forced nodes
    errors: dict[Source, float]  # infinite for a source that may cause a fault


def attribute(
    kinds: Sequence[Sequence[Source]], cost_of: Callable[[Sequence[Source]], float], trial: _Trial, trials: int
) -> Attribution:
    """Estimate each source's squared error in about so many ``trials``.

    ``cost_of`` gives the share of the estimated time that it costs to remove some sources.
    """
    sources = [source for kind in kinds for source in kind]
    places = {source: place for place, source in enumerate(sources, 1)}  # place 0 is the floor
    rows: list[Array] = []  # for each observation, which places were on
    sums: list[float] = []
    units = [(0.0, 1.0)]  # for each trial, its squared error and how that converts to a needed tolerance

    def record(span: Sequence[Source], squared_error: float) -> float:
        rows.append(np.zeros(len(places) + 1, bool))
        rows[-1][[0, *(places[source] for source in span)]] = True
        sums.append(float(f"{squared_error:.6g}"))  # so that the last digits, which vary with the tolerance, are gone
        return sums[-1]

    def measure(span: Sequence[Source]) -> float:
        nonlocal trials
        trials -= 1
        verdict = trial(span).at(1.0)
        if 0 < verdict.squared_error < math.inf and verdict.needed_tolerance < math.inf:
            units.append((verdict.squared_error, verdict.needed_tolerance**2 / verdict.squared_error))
        return record(span, verdict.squared_error)

    for span in ([], *kinds, sources):
        measure(span)
    spans = [(span, cost_of(span)) for span in kinds]
    while trials > 1:
        fitted = _fit(np.array(rows), np.array(sums))
        errors = [fitted[[places[source] for source in span]].sum() for span, _ in spans]
        # Splitting a span pays by its error at a loose tolerance, and by its cost at a tight one.
        # Loose tolerances are commoner, so the error has the larger exponent.
        costs = [cost if len(span) > 1 and cost > _MIN_COST else 0 for span, cost in spans]
        priorities = [error * math.sqrt(cost) if cost else 0 for error, cost in zip(errors, costs, strict=True)]
        place = int(np.argmax(priorities))
        if not priorities[place]:
            break
        whole, _ = spans[place]
        first, second = whole[: len(whole) // 2], whole[len(whole) // 2 :]
        # The second half's error is the whole less the first half's, unless that difference is unreliable.
        remainder = float(errors[place]) - (measure(first) - float(fitted[0]))
        if _RELIABLE_REMAINDER * errors[place] < remainder < errors[place]:
            record(second, fitted[0] + remainder)
        else:
            measure(second)
        spans[place : place + 1] = [(half, cost_of(half)) for half in (first, second)]

    floor, *errors = (_fit(np.array(rows), np.array(sums)) * float(f"{max(units)[1]:.6g}")).tolist()
    return Attribution(floor, dict(zip(sources, errors, strict=True)))


def _fit(switches: Array, sums: Array) -> Array:
    """Return non-negative errors for which ``switches @ errors`` is close to ``sums``, each sum in relative terms.

    ``switches`` has a row for each trial, and a column for each source. The method is the multiplicative update of
    non-negative matrix factorisation, for the Itakura-Saito divergence.
    """
    # A fault is blamed on the sources that were on in no trial with a finite error.
    is_finite = sums < math.inf
    is_cleared = switches[is_finite].any(axis=0)
    is_usable = ~switches[:, ~is_cleared].any(axis=1)
    fault_error = _FAULT_MULTIPLE * sums[is_finite].max(initial=_TINY)
    switches, sums = switches[is_usable], np.nan_to_num(sums[is_usable], posinf=fault_error).clip(_TINY)

    # A cell holds the sources that no trial tells apart. Its error is shared out unevenly, along a slope.
    # With equal shares, any price on error would move either all of them to FP32 or none.
    cells, cell_of = np.unique(switches, axis=1, return_inverse=True)
    slope = np.linspace(1, 2, switches.shape[1])
    sizes = np.bincount(cell_of.reshape(-1), slope)
    is_known = cells.any(axis=0)
    cells, fitted = cells[:, is_known].astype(float), sizes[is_known] * fault_error / _FAULT_MULTIPLE
    for _ in range(_FITTING_STEPS):
        predicted = cells @ fitted
        fitted = fitted * ((sums / predicted**2) @ cells) / ((1 / predicted) @ cells)
    factors = np.full(len(sizes), math.inf)
    factors[is_known] = fitted.clip(_TINY) / sizes[is_known]
    errors: Array = slope * factors[cell_of.reshape(-1)]
    return errors
