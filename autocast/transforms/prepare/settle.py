"""Makes a valid model of one that an exporter left half converted, such as an FP16 product beside an FP32 bias.

Where a node's operands disagree, the 16-bit ones are cast to FP32. Conversion then decides, as for any FP32 node.
"""

from __future__ import annotations

from collections import defaultdict

from autocast.base.errors import listing
from autocast.base.log import warn
from autocast.base.precision import FLOAT, LOW_TYPES
from autocast.ir.constraints import signature_of
from autocast.ir.editor import Editor
from autocast.ir.graph import Graph
from autocast.ir.load import ModelSource
from autocast.ir.node import Node
from autocast.ir.operators import CARRY
from autocast.transforms.prepare.normalize import load_graph, normalize

_SETTLED_TYPES = (FLOAT, *LOW_TYPES)


def load_original(source: ModelSource) -> Graph:
    """The graph of a model that is to be converted."""
    graph = load_graph(source)
    if not graph.has_low_tensors:
        return graph
    settler = _Settler(graph)
    for node in graph.nodes:
        if node.op == CARRY:
            settler.restore_operands(node)
        elif node.proto is not None and not node.bodies:
            settler.settle(node)
    if not settler.mixed:
        return graph
    warn(f"The model is not valid: {listing(settler.mixed, 3)} mixes 16-bit and FP32 operands. Casts settle that.")
    settler.restore_outputs()
    return Graph(normalize(settler.editor.finish(), graph.weights), graph.weights, source)


class _Settler:
    def __init__(self, graph: Graph) -> None:
        self.editor = Editor(graph)
        self.mixed: list[str] = []
        self._graph = graph
        self._types = dict(graph.types)  # as they follow from the nodes that are settled
        self._widened: dict[str, str] = {}

    def settle(self, node: Node) -> None:
        schema = signature_of(self._graph, node)
        if schema is None:
            return
        positions_of = defaultdict(list)
        for position, value in enumerate(node.inputs):
            if self._types.get(value) in _SETTLED_TYPES:
                positions_of[schema.input(position)].append(position)

        for variable, positions in positions_of.items():
            types = {self._types[node.inputs[position]] for position in positions}
            if len(types) > 1:
                self.mixed.append(node.name)
                for position in positions:
                    self.editor.rewire(node, position, self._in_fp32(node.inputs[position]))
            for position, value in enumerate(node.outputs):
                if value and schema.output(position) == variable:
                    self._types[value] = FLOAT if len(types) > 1 else min(types)

    def restore_operands(self, carry: Node) -> None:
        """What crosses the border of a subgraph keeps the type that it has on the other side."""
        declared = self._graph.types.get(carry.outputs[-1]) if carry.outputs else None
        for position, value in enumerate(carry.inputs):
            if declared in _SETTLED_TYPES and self._types.get(value) not in (declared, None):
                owner = carry.slot(position).owner
                scope = owner if isinstance(owner, int) else carry.scope
                name = self.editor.name(f"{value}_settled")
                self.editor.rewire(
                    carry, position, self.editor.add("Cast", [value], name, declared, scope, to=declared)
                )

    def restore_outputs(self) -> None:
        """Each output keeps the type that the model declares."""
        for value in dict.fromkeys(self._graph.outputs):
            declared = self._graph.types.get(value)
            if declared in _SETTLED_TYPES and self._types[value] != declared:
                inner = self.editor.detach(value, "settled")
                for node in self.editor.nodes.values():
                    node.input[:] = [inner if name == value else name for name in node.input]
                self.editor.add("Cast", [inner], value, to=declared)

    def _in_fp32(self, value: str) -> str:
        if self._types[value] == FLOAT:
            return value
        if value not in self._widened:
            self._widened[value] = self.editor.add("Cast", [value], self.editor.name(f"{value}_fp32"), to=FLOAT)
        return self._widened[value]
