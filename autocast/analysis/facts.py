"""All that rules may know about a graph, and the pins that they answer with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from autocast.analysis import flow
from autocast.analysis.masks import Mask, find_masks
from autocast.analysis.ranges import Ranges, complete, weight_ranges
from autocast.analysis.state import fed_back
from autocast.analysis.work import Work
from autocast.calibration.statistics import Shape, Statistics
from autocast.ir.constraints import Constraint, Solution, solve
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.options import Options
from autocast.targets.target import target_named
from autocast.transforms.rescale import Rescaled

HEADROOM = 4  # for inputs louder than any in the calibration data


@dataclass(frozen=True)
class Facts:
    graph: Graph
    options: Options
    constraints: Solution
    work: Work
    shapes: Mapping[str, Shape]
    is_measured: bool  # whether a tensor without a range went unobserved, or was never looked at
    seen: Ranges  # as measured
    ranges: Ranges  # the same, without the values that only mask
    masks: list[Mask]
    caches: list[tuple[str, str]]  # an input, and the output that is fed back to it

    @property
    def activation_limit(self) -> float:
        return self.options.data_max or self.options.precision.largest / HEADROOM

    @staticmethod
    def gather(graph: Graph, options: Options, statistics: Statistics | None) -> Facts:
        return gather(graph, options, statistics)

    def after_rescaling(self, rescaled: Rescaled) -> Facts:
        return after_rescaling(self, rescaled)

    def is_mask(self, value: str) -> bool:
        return any(mask.source == value for mask in self.masks)

    @cached_property
    def varying(self) -> set[str]:
        return flow.varying(self.graph)

    def following_operands(self, node: Node) -> list[str]:
        """The operands that are low when the node is."""
        constraints = self.constraints[node]
        return [
            v
            for v, constraint in zip(node.operands, constraints.inputs + constraints.outputs, strict=True)
            if constraint is Constraint.FOLLOWS
        ]

    def operands(self) -> Iterator[tuple[Node, str]]:
        return ((node, value) for node in self.constraints for value in self.following_operands(node))


def gather(graph: Graph, options: Options, statistics: Statistics | None) -> Facts:
    known = weight_ranges(graph)
    for name, measured in statistics.ranges.items() if statistics else ():
        if name in graph.scope_of:
            known[name] = known[name].union(measured) if name in known else measured
    return _facts(graph, options, known, statistics.shapes if statistics else {}, statistics is not None)


def after_rescaling(facts: Facts, rescaled: Rescaled) -> Facts:
    graph, origins = rescaled.graph, rescaled.origins
    known, shapes = dict(facts.seen), dict(facts.shapes)
    for name, (original, exponent) in origins.items():
        if original in facts.seen:
            known[name] = facts.seen[original].scaled(-exponent)
        if (shape := facts.work.known_shape(original)) is not None:
            shapes[name] = shape
    known |= weight_ranges(graph, skip=known)
    return _facts(graph, facts.options, known, shapes, facts.is_measured)


def _facts(graph: Graph, options: Options, known: Ranges, shapes: Mapping[str, Shape], measured: bool) -> Facts:
    guess_for = None if measured else options.precision
    seen = complete(graph, known, guess_for)
    caches = fed_back(graph)
    if filled := {name: seen[output] for name, output in caches if name not in seen and output in seen}:
        seen = complete(graph, seen | filled, guess_for)
    masks = find_masks(graph, seen, options.precision)
    ranges = dict(seen)
    for value, sign in (item for mask in masks for item in mask.signs.items() if item[0] in seen):
        whole = seen[value]
        low, high = (0.0, max(whole.max, 0.0)) if sign < 0 else (min(whole.min, 0.0), 0.0)
        ranges[value] = replace(whole, min=low, max=high, mean=0.0)
    return Facts(
        graph,
        options,
        solve(graph, options, target_named(options.target)),
        Work(graph, shapes),
        shapes,
        measured,
        seen,
        ranges,
        masks,
        caches,
    )
