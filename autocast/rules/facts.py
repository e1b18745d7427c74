"""All that rules may know about a graph. Each analysis runs when it is first asked, and once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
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
from autocast.graph.state import Accumulator, StatePair, accumulators, state_pairs
from autocast.graph.work import Work
from autocast.passes.rescale import Rescaled
from autocast.plan import Heading, Reason
from autocast.rules import magnitude
from autocast.rules.magnitude import outside_the_trunk
from autocast.targets.speed import Costs
from autocast.targets.target import Target, target_of

# All that rules may know about a graph. Each analysis runs when it is first asked, and once.


@dataclass(frozen=True)
class Facts:
    graph: Graph
    options: Options
    measured_ranges: Ranges  # of the weights, and as calibration measured them
    shapes: Mapping[str, Shape]  # the largest that calibration saw
    is_measured: bool  # if so, a tensor without a range never held values; if not, it was never looked at

    @staticmethod
    def gather(graph: Graph, options: Options, statistics: Statistics | None) -> Facts:
        known = weight_ranges(graph)
        if statistics is None:
            return Facts(graph, options, known, {}, is_measured=False)
        for name, measured in statistics.ranges.items():
            if name in graph.scope_of:
                known[name] = known[name].union(measured) if name in known else measured
        return Facts(graph, options, known, statistics.shapes, is_measured=True)

    def after_rescaling(self, rescaled: Rescaled) -> Facts:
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
        return Facts(rescaled.graph, self.options, known, shapes, self.is_measured)

    @property
    def target(self) -> Target:
        return target_of(self.options)

    @property
    def activation_limit(self) -> float:
        return self.options.data_max or self.options.precision.largest / HEADROOM

    @cached_property
    def constraints(self) -> NodeConstraints:
        return type_constraints(self.graph, self.options, self.target)

    @cached_property
    def work(self) -> Work:
        return Work(self.graph, self.shapes)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.graph, self.work, self.target, self.options)

    @cached_property
    def computed(self) -> set[str]:
        """The values that depend on what some heavy operator gives."""
        return computed_values(self.graph)

    @cached_property
    def folded_biases(self) -> set[Node]:
        """The DequantizeLinear nodes that may be FP32 beside a 16-bit operator, whose bias is then stored."""
        return {node for node in self.constraints if is_folded_bias(self.graph, node, self.options.precision)}

    @cached_property
    def states(self) -> list[StatePair]:
        return state_pairs(self.graph, self.options.state)

    @cached_property
    def accumulators(self) -> list[Accumulator]:
        return list(accumulators(self.graph, self.states))

    @cached_property
    def ranges_with_masks(self) -> Ranges:
        """The measured ranges, and those that follow from them."""
        guess_for = None if self.is_measured else self.options.precision
        seen = complete(self.graph, self.measured_ranges, guess_for)
        # A cache that was always empty will hold what the model gave for it.
        filled = {
            pair.input: seen[pair.output] for pair in self.states if pair.input not in seen and pair.output in seen
        }
        return complete(self.graph, seen | filled, guess_for) if filled else seen

    @cached_property
    def masks(self) -> list[Mask]:
        return find_masks(self.graph, self.ranges_with_masks, self.options.precision, self.computed)

    @cached_property
    def ranges(self) -> Ranges:
        """The ranges without the huge values of masks, which are clamped and do not overflow."""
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
        return {node for mask in self.masks for node in mask.nodes}

    @cached_property
    def risky(self) -> set[Node]:
        """The light nodes whose rounding gains little, and whose values may be anything."""
        return set(outside_the_trunk(self.graph, self.in_masks))

    @cached_property
    def _saturation_points(self) -> Mapping[str, float]:
        return magnitude.saturation_points(self.graph, self.ranges)

    def may_overflow_harmlessly(self, value: str) -> bool:
        """Whether infinity has the same effect on the value's consumers as the format's largest number."""
        point = self._saturation_points.get(value)
        return point is not None and point <= self.options.precision.largest

    def is_mask(self, value: str) -> bool:
        return any(mask.source == value for mask in self.masks)

    def convertible_operands_of(self, node: Node) -> list[str]:
        """The operands that are 16-bit when the node is."""
        pairs = zip(node.operands, self.constraints[node].operands, strict=True)
        return [value for value, constraint in pairs if constraint is Constraint.FOLLOWS]

    def convertible_operands(self) -> Iterator[tuple[Node, str]]:
        """Each node with each of its convertible operands."""
        return ((node, value) for node in self.constraints for value in self.convertible_operands_of(node))


# What a rule answers with.


class Pin(NamedTuple):
    """Keeps a node in FP32."""

    node: Node
    reason: Reason


Rule = Callable[[Facts], Iterable[Pin]]


def pin(node: Node, heading: Heading, detail: str) -> Pin:
    return Pin(node, Reason(heading, detail))


def pin_all(nodes: Iterable[Node], heading: Heading, detail: str) -> Iterator[Pin]:
    return (pin(node, heading, detail) for node in nodes)
