"""Gathers what the rules may know about a graph.

A rule is a function that takes ``Facts`` and yields a ``Pin`` for each node that must stay FP32:

    def running_sums(facts: Facts) -> Iterator[Pin]:
        for node in facts.constraints:
            if node.op == "CumSum":
                yield Pin(node, Heading.RUNNING_SUM, "CumSum rounds each step")

``Facts`` holds the analyses that several rules share. Each runs on first use, and only once. An analysis that only one
rule needs lies beside that rule.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from autocast.arrays import Shape
from autocast.calibration.statistics import Statistics
from autocast.config import Options
from autocast.graph.constraints import Constraint, NodeConstraints, type_constraints
from autocast.graph.dataflow import computed_values
from autocast.graph.graph import Graph
from autocast.graph.masks import Mask, Sign, find_masks
from autocast.graph.node import Node
from autocast.graph.patterns import is_folded_bias
from autocast.graph.ranges import HEADROOM, Ranges, complete, weight_ranges
from autocast.graph.state import StatePair, state_pairs
from autocast.graph.work import Work
from autocast.passes.rescale import Rescaled
from autocast.plan import Heading
from autocast.rules import magnitude
from autocast.targets.speed import Costs
from autocast.targets.target import Target, target_of


@dataclass(frozen=True)
class Facts:
    """One FP32 graph with the user's options, the results of calibration, and the analyses that follow from those."""

    graph: Graph
    options: Options
    measured_ranges: Ranges  # those of the weights, and those that calibration measured
    shapes: Mapping[str, Shape]  # the largest that calibration saw
    is_measured: bool  # whether calibration ran. If it did, a tensor without a range was always empty or never reached
    inner_ranges: Ranges = field(default_factory=dict)  # of what lies inside a node, such as attention's scores

    @staticmethod
    def gather(graph: Graph, options: Options, statistics: Statistics | None) -> Facts:
        """Read the ranges of the weights, and combine them with calibration's ``statistics`` if there are any."""
        known = weight_ranges(graph)
        if statistics is None:
            return Facts(graph, options, known, {}, is_measured=False)
        for name, measured in statistics.ranges.items():
            if name in graph.scope_of:
                known[name] = known[name].union(measured) if name in known else measured
        # No probe can leave the subgraph of an operator such as BeamSearch, so its ranges are guessed as without data.
        is_measured = not any(node.has_custom_bodies for node in graph.nodes)
        inner = {name: seen for name, seen in statistics.ranges.items() if name not in graph.scope_of}
        return Facts(graph, options, known, statistics.shapes, is_measured, inner_ranges=inner)

    def after_rescaling(self, rescaled: Rescaled) -> Facts:
        """Return the facts of the rescaled graph. The old ranges are scaled, and not measured again."""
        if rescaled.graph is self.graph:
            return self
        known, shapes = dict(self.ranges_with_masks), dict(self.shapes)
        for name, origin in rescaled.origins.items():
            if origin.value in self.ranges_with_masks:
                known[name] = self.ranges_with_masks[origin.value].scaled(-origin.exponent)
            shape = self.work.known_shape(origin.value)
            if shape is not None:
                shapes[name] = shape
        known |= weight_ranges(rescaled.graph, known)
        return Facts(rescaled.graph, self.options, known, shapes, self.is_measured, self.inner_ranges)

    @property
    def target(self) -> Target:
        return target_of(self.options)

    @property
    def activation_limit(self) -> float:
        """The largest magnitude that a 16-bit activation may have reached in calibration."""
        return self.options.data_max or self.options.precision.largest / HEADROOM

    @cached_property
    def constraints(self) -> NodeConstraints:
        """For each node, the types that the operator's schema and the target allow its operands to have."""
        return type_constraints(self.graph, self.options, self.target)

    @cached_property
    def work(self) -> Work:
        return Work(self.graph, self.shapes)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.graph, self.work, self.target, self.options)

    @cached_property
    def computed(self) -> set[str]:
        """The tensors that depend on the result of some compute-bound operator."""
        return computed_values(self.graph)

    @cached_property
    def folded_biases(self) -> set[Node]:
        """The DequantizeLinear nodes of the biases that the conversion stores as floats. They stay FP32 until then."""
        return {node for node in self.constraints if is_folded_bias(self.graph, node, self.options.precision)}

    @cached_property
    def states(self) -> list[StatePair]:
        return state_pairs(self.graph, self.options.state)

    @cached_property
    def ranges_with_masks(self) -> Ranges:
        """The measured ranges and those that follow from them, including the huge values of masks."""
        guess_for = None if self.is_measured else self.options.precision
        seen = complete(self.graph, self.measured_ranges, guess_for)
        # A cache that was always empty in calibration will later hold the values of its output.
        filled = {name: seen[output] for name, output in self.states if name not in seen and output in seen}
        return complete(self.graph, seen | filled, guess_for) if filled else seen

    @cached_property
    def masks(self) -> list[Mask]:
        if self.target.stores_only:
            return []  # a mask is then a weight like any other, which stays FP32 if it does not fit
        return find_masks(self.graph, self.ranges_with_masks, self.options.precision, self.computed)

    @cached_property
    def ranges(self) -> Ranges:
        """The ranges without the huge values of masks, which will be clamped and so cannot overflow."""
        ranges = dict(self.ranges_with_masks)
        for mask in self.masks:
            for value in mask.signs.keys() & self.ranges_with_masks.keys():
                seen = self.ranges_with_masks[value]
                if mask.signs[value] is Sign.NEGATIVE:
                    ranges[value] = replace(seen, min=0.0, max=max(seen.max, 0.0), mean=0.0)
                else:
                    ranges[value] = replace(seen, min=min(seen.min, 0.0), max=0.0, mean=0.0)
        return ranges

    @cached_property
    def in_masks(self) -> set[Node]:
        """The nodes through which some mask passes."""
        return {node for mask in self.masks for node in mask.nodes}

    @cached_property
    def saturation_points(self) -> Mapping[str, float]:
        return magnitude.saturation_points(self.graph, self.ranges)

    def is_mask(self, value: str) -> bool:
        """Whether the tensor is the constant or the input at which a mask starts."""
        return any(mask.source == value for mask in self.masks)

    def convertible_operands_of(self, node: Node) -> list[str]:
        """Return the inputs and outputs that are 16-bit when the node is."""
        pairs = zip(node.operands, self.constraints[node].operands, strict=True)
        return [value for value, constraint in pairs if constraint is Constraint.FOLLOWS]

    def convertible_operands(self) -> Iterator[tuple[Node, str]]:
        """Yield each node with each of its convertible operands."""
        return ((node, value) for node in self.constraints for value in self.convertible_operands_of(node))


class Pin(NamedTuple):
    """A rule's demand that a node stay FP32. The report prints the reason as "heading: detail"."""

    node: Node
    heading: Heading
    detail: str
