"""Same-type groups: nodes that must share one type, because a Cast between them would do harm."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from autocast.analysis.patterns.activations import gated_activations
from autocast.analysis.patterns.attention import attention_blocks
from autocast.analysis.patterns.quantized import quantized_operators
from autocast.ir.node import Node
from autocast.ir.operators import OUTPUT
from autocast.policy.facts import Facts

T = TypeVar("T", bound=Hashable)


class SameTypeGroup(NamedTuple):
    nodes: Sequence[Node]
    name: str  # as in "it shares a mask with ..."


def same_type_groups(facts: Facts) -> list[SameTypeGroup]:
    """The groups, which may overlap."""
    graph = facts.graph
    # One mask serves many attention blocks, each of which may take its own type.
    in_attention = {node for block in attention_blocks(graph) for node in block}
    groups = [
        SameTypeGroup([node for node in mask.nodes if node not in in_attention], "a mask") for mask in facts.masks
    ]
    for pair in facts.states:
        outputs = [node for node in graph.consumers(pair.output) if node.op == OUTPUT]
        groups.append(SameTypeGroup([graph.producers[pair.input], *outputs], "a cache"))
    for nodes in quantized_operators(graph):
        groups.append(SameTypeGroup([node for node in nodes if node not in facts.folded_biases], "a Q/DQ group"))
    groups += [SameTypeGroup(nodes, "a fused activation") for nodes in gated_activations(graph)]
    return groups


def merge_groups(items: Iterable[T], groups: Iterable[Iterable[T]]) -> list[list[T]]:
    """The items in disjoint groups, where overlapping groups are one. Members that are not items are ignored."""
    group_of = {item: [item] for item in items}
    for group in groups:
        members = [item for item in group if item in group_of]
        for item in members[1:]:
            smaller, larger = sorted((group_of[item], group_of[members[0]]), key=len)
            if smaller is not larger:
                larger += smaller
                group_of.update(dict.fromkeys(smaller, larger))
    return list({group[0]: group for group in group_of.values()}.values())
