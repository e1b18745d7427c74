"""Attention: the scores that go into a Softmax, the weights that come out of it, and the block around both."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from autocast.ir.dataflow import Along, downstream, once_per_graph, origins, outputs_of, unlabelled, upstream
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import ADDING, COPYING, SCALING, Effect

_IN_ATTENTION = COPYING | ADDING | SCALING | {Effect.BOUND, Effect.SATURATE}
_IN_A_SPELLED_OUT_SOFTMAX = _IN_ATTENTION | {Effect.CARRY, Effect.EXP}


@once_per_graph
def attention_blocks(graph: Graph) -> Iterator[list[Node]]:
    """For each ``Softmax(q @ k ...) @ v``: the nodes from the first product to the second, in order."""

    def is_between(node: Node) -> bool:
        return node.effect in _IN_ATTENTION and graph.is_float(node.outputs[0])

    products = [node for node in graph.nodes if node.op in ("MatMul", "Einsum")]
    products = [node for node in products if not any(map(graph.is_foldable, node.inputs))]
    scores = downstream(graph, outputs_of(products), is_between, Along.DATA)
    for softmax in graph.nodes:
        if softmax.op != "Softmax" or softmax.inputs[0] not in scores.values:
            continue
        before = upstream(graph, unlabelled(softmax.inputs), scores.nodes.__contains__, Along.DATA).nodes
        after = downstream(graph, outputs_of([softmax]), is_between, Along.DATA)
        mixes = [node for value in after.values for node in graph.consumers(value) if node.op in ("MatMul", "Einsum")]
        if mixes:
            nodes = {scores.values[softmax.inputs[0]], *before, softmax, *after.nodes, mixes[0]}
            yield sorted(nodes, key=lambda node: node.index)


def with_projections(graph: Graph, block: Sequence[Node]) -> list[Node]:
    """An attention block, with the products that only reshaping separates from it.

    A Cast between them would have no light kernel to join, and so would be a kernel of its own.
    """

    def reshapes(node: Node) -> bool:
        return node.effect is Effect.VIEW or node.op == "Transpose"

    first, last = block[0], block[-1]
    before = upstream(graph, unlabelled([*first.inputs, *last.inputs]), reshapes, Along.DATA)
    after = downstream(graph, unlabelled(last.outputs), reshapes, Along.DATA)
    neighbours = [graph.producers.get(value) for value in before.values]
    neighbours += [node for value in after.values for node in graph.consumers(value)]
    products = [node for node in neighbours if node is not None and node.effect is Effect.LINEAR]
    return [*block, *before.nodes, *after.nodes, *products]


class AroundSoftmaxes(NamedTuple):
    scores: Container[str]
    weights: Container[str]


def around_softmaxes(graph: Graph) -> AroundSoftmaxes:
    """The values that only light arithmetic separates from a Softmax, or from the Exp of a spelled-out one."""

    def passes(node: Node) -> bool:
        return node.effect in _IN_A_SPELLED_OUT_SOFTMAX

    softmaxes = [node for node in graph.nodes if node.effect in (Effect.SOFTMAX, Effect.EXP)]
    scores = upstream(graph, unlabelled(node.inputs[0] for node in softmaxes), passes, Along.DATA)
    weights = downstream(graph, outputs_of(softmaxes), passes, Along.DATA)
    return AroundSoftmaxes(scores.values, weights.values)


def applies_attention_weights(graph: Graph, node: Node) -> bool:
    """Whether the node is a MatMul that sums values with the unchanged results of a Softmax."""
    if node.op != "MatMul":
        return False
    sources = origins(graph, node.inputs[0], lambda node: node.effect in COPYING or node.op == "Dropout")
    return any(value in graph.producers and graph.producers[value].op == "Softmax" for value in sources)
