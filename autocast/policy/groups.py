"""Nodes that must share one type, because a Cast between them would do harm."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from autocast.analysis import flow
from autocast.analysis import op_sets as operators
from autocast.analysis.facts import Facts
from autocast.ir.graph import Graph
from autocast.ir.node import Node

T = TypeVar("T", bound=Hashable)

_LONGEST_GELU = 8
_IN_A_GELU = ("Add", "Mul", "Div", "Pow")


class Tie(NamedTuple):
    nodes: Sequence[Node]
    name: str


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


def same_type_groups(facts: Facts) -> list[Tie]:
    graph = facts.graph
    ties = [Tie(mask.nodes, "a mask") for mask in facts.masks]
    ties += [
        Tie(
            [graph.producers[name], *(n for n in graph.consumers(output) if not n.outputs and n.is_boundary)], "a cache"
        )
        for name, output in facts.caches
    ]
    return [*ties, *quantized_groups(graph), *_gelus(graph), *_layer_norms(graph)]


def _producer(graph: Graph, value: str, *ops: str) -> Node | None:
    node = graph.producers.get(value)
    return node if node is not None and node.op in ops else None


def quantized_groups(graph: Graph) -> Iterator[Tie]:
    """Runtimes fuse an operator with its DequantizeLinears, bias, activation and QuantizeLinear."""
    for node in graph.nodes:
        if node.op == operators.DEQUANTIZE:
            reshaping = flow.downstream(graph, node.outputs, lambda n: n.op in ("Transpose", "Reshape"))
            consumers = [r for n in (node, *reshaping) for r in graph.consumers(n.outputs[0]) if not r.is_boundary]
            yield Tie([node, *consumers], "a Q/DQ group")
        elif node.op == operators.QUANTIZE:
            group = [node]
            while (source := graph.producers.get(group[-1].inputs[0])) is not None and not source.is_boundary:
                group.append(source)
                if source.op == "Add":
                    group += filter(None, (_producer(graph, value, *operators.LINEAR) for value in source.inputs))
                if source.op not in ("Relu", "Clip"):
                    break
            yield Tie(group, "a Q/DQ group")


def _gelus(graph: Graph) -> Iterator[Tie]:
    """x times a saturating function of x, with only constants beside: the GELUs, and SiLU."""
    for centre in (node for node in graph.nodes if node.op in operators.SATURATING):
        before, source = [centre], centre.inputs[0]
        for _ in range(_LONGEST_GELU):
            if after := _rejoining(graph, centre, source):
                formula = flow.downstream(graph, [source], set(before).__contains__)
                yield Tie([*formula, *after], "a fused activation")
                break
            if (node := _producer(graph, source, *_IN_A_GELU)) is None:
                break
            varying = [value for value in node.inputs if graph.small_constant(value) is None]
            # x + c * x^3 has two ways back to x, and the longer one holds the rest of the formula.
            longer = [v for v in varying if len(varying) == 1 or len(graph.consumers(v)) == 1] or varying
            if not longer:
                break
            before.append(node)
            source = longer[0]


def _rejoining(graph: Graph, centre: Node, source: str) -> list[Node]:
    """The nodes after ``centre`` up to its product with ``source``, and a constant factor on either."""
    chain: list[Node] = []
    node = centre
    while (
        len(chain) < 4 and len(consumers := graph.consumers(node.outputs[0])) == 1 and consumers[0].op in ("Add", "Mul")
    ):
        others = [value for value in consumers[0].inputs if value != node.outputs[0]]
        chain.append(node := consumers[0])
        if not others or graph.scalar(others[0]) is not None:
            continue
        half = _producer(graph, others[0], "Mul")
        if node.op != "Mul" or not (others[0] == source or (half is not None and source in half.inputs)):
            return []
        last = [r for r in graph.consumers(node.outputs[0]) if r.op == "Mul" and 0.5 in map(graph.scalar, r.inputs)]
        return [*chain, *last, *([half] if half is not None and others[0] != source else [])]
    return []


def _layer_norms(graph: Graph) -> Iterator[Tie]:
    """What comes before a spelled-out norm's FP32 variance, and the gain and bias after it.

    ONNX Runtime fuses the whole norm, with any Cast at its input or around its variance. If the input
    and the gain then differ in type, the fused model fails to load.
    """
    for division in graph.nodes:
        if division.op != "Div" or not _producer(graph, division.inputs[1], "Sqrt"):
            continue
        nodes: list[Node] = []
        if (centring := _producer(graph, division.inputs[0], "Sub")) and (
            mean := _producer(graph, centring.inputs[1], "ReduceMean")
        ):
            nodes += filter(None, [graph.producers.get(mean.inputs[0])])
            nodes += [mean, *(consumer for consumer in graph.consumers(mean.outputs[0]) if consumer.op == "Sub")]
        for gain in (r for r in graph.consumers(division.outputs[0]) if r.op == "Mul" and _has_constant(graph, r)):
            nodes += [gain, *(r for r in graph.consumers(gain.outputs[0]) if r.op == "Add" and _has_constant(graph, r))]
        yield Tie(nodes, "a fused norm")


def _has_constant(graph: Graph, node: Node) -> bool:
    return any(value in graph.constants for value in node.inputs)
