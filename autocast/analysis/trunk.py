"""The trunk of a network: its heavy operators and the layers between them, where 16 bits pay."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from autocast.analysis.dependence import computed_values, feeding_heavy_operators, learned_values, reads_values
from autocast.analysis.patterns.attention import around_softmaxes
from autocast.ir.dataflow import Along, downstream, once_per_graph, outputs_of
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import EXACT, HEAVY, PASSING, QUANTIZING, TOTALLING, Effect

_SAFE_ANYWHERE = EXACT | QUANTIZING | {Effect.INTERFACE, Effect.CAST, Effect.SHAPE, Effect.NORMALIZE}
_ENDING_A_LAYER = _SAFE_ANYWHERE | {Effect.ADD, Effect.ACTIVATE, Effect.SATURATE, Effect.SOFTMAX}


@once_per_graph
def bare_products(graph: Graph) -> Iterator[Node]:
    """The products of activations, but for attention's: its scores end in a Softmax, and its weights add up to 1."""
    products = [node for node in graph.nodes if node.op in ("MatMul", "Gemm", "Einsum")]
    products = [node for node in products if not any(map(graph.is_foldable, node.inputs[:2]))]
    if not products:
        return
    scores, weights = around_softmaxes(graph)
    computed = computed_values(graph)
    logarithms = outputs_of(node for node in graph.nodes if node.effect is Effect.SOFTMAX)
    exponentials = [node for node in graph.nodes if node.effect is Effect.EXP and node.inputs[0] not in logarithms]
    undivided = downstream(graph, outputs_of(exponentials), lambda node: node.effect in PASSING | TOTALLING).values
    for node in products:
        has_weights = any(value in weights and value not in undivided for value in node.inputs[:2])
        is_attention = has_weights or node.outputs[0] in scores
        if not is_attention and not computed.isdisjoint(node.inputs):
            yield node


def outside_the_trunk(graph: Graph, in_masks: Collection[Node]) -> list[Node]:
    """Light arithmetic before the first heavy operator, after the last or on a side branch, and what hands it on."""
    heavy = [node for node in graph.nodes if node.effect in HEAVY]
    if not heavy:
        return []
    learned = learned_values(graph)
    lookups = [node for node in graph.nodes if node.effect is Effect.SELECT and graph.is_weight(node.inputs[0])]
    sources = [*heavy, *(node for node in lookups if node.inputs[0] in learned)]
    computed = downstream(graph, outputs_of(sources), reads_values)
    trunk = {*sources, *feeding_heavy_operators(graph).intersection(computed.nodes)}
    for node in graph.nodes:
        varying = [value for value in graph.floats(node.data_inputs) if not graph.is_foldable(value)]
        if node.effect in _ENDING_A_LAYER and varying and all(graph.producers[value] in trunk for value in varying):
            trunk.add(node)

    trunk.update(in_masks)
    for node in reversed(graph.nodes if in_masks else ()):  # what only makes a mask holds zeros and ones
        readers = [reader for value in graph.floats(node.outputs) for reader in graph.consumers(value)]
        if readers and all(reader in in_masks for reader in readers):
            trunk.add(node)

    def is_outside(node: Node) -> bool:
        return node not in trunk and not all(map(graph.is_foldable, node.outputs))

    arithmetic = [node for node in graph.nodes if node.effect not in _SAFE_ANYWHERE and is_outside(node)]
    # A table of such numbers must not be rounded first.
    arithmetic += [node for node in lookups if is_outside(node)]
    handing_on = downstream(
        graph, outputs_of(arithmetic), lambda node: node.effect in EXACT and is_outside(node), Along.DATA
    )
    return [*arithmetic, *handing_on.nodes]
