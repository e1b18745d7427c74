"""Holds chosen tensors divided by powers of two, while the graph is still FP32.

Any choice of exponents gives a graph with the same outputs. Each node reconciles what it reads with
what it must write: in a weight of its own where it has one, else with a Mul.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from autocast.base.precision import FLOAT
from autocast.ir import operators, protos
from autocast.ir.editor import Editor
from autocast.ir.graph import OUTPUT, Graph, Node
from autocast.ir.weights import MAX_ELEMENTS_TO_COPY, Scale


class Passage(Enum):
    """What becomes of a factor on a node's inputs."""

    SAME = auto()  # the output has the factor that all inputs share
    PRODUCT = auto()  # the factors of the first two inputs multiply, or for Div divide
    POWER = auto()
    NORM = auto()  # the factor vanishes
    NONE = auto()  # the node needs its true inputs


def passage(graph: Graph, node: Node) -> Passage:
    if not graph.floats(node.outputs[:1]):
        return Passage.NONE
    if operators.power(graph, node) is not None:
        return Passage.POWER
    if node.op in operators.LINEAR or node.op in ("Mul", "Div"):
        return Passage.PRODUCT
    if node.op in operators.SCALE_FREE and not any(node.outputs[1:]):
        return Passage.NORM
    if node.op in operators.HOMOGENEOUS and not node.attribute("value"):  # an old Pad's fill
        return Passage.SAME
    return Passage.NONE


def is_own(graph: Graph, value: str) -> bool:
    """Whether one reader may scale this constant: it is no one else's, or is small enough to copy."""
    tensor = graph.constants.get(value)
    return tensor is not None and (len(graph.uses(value)) == 1 or math.prod(tensor.dims) <= MAX_ELEMENTS_TO_COPY)


def absorbing_input(graph: Graph, node: Node) -> int | None:
    """The position of the weight in which a product can take up any factor."""
    return next((position for position in (1, 0) if is_own(graph, node.inputs[position])), None)


def natural_exponent(graph: Graph, node: Node, exponents: Mapping[str, int]) -> float:
    """The exponent of what a product or a power writes if nothing is changed."""
    first = exponents.get(node.inputs[0], 0)
    if (power := operators.power(graph, node)) is not None:
        return first and first * power
    return first + exponents.get(node.inputs[1], 0) * (-1 if node.op == "Div" else 1)


@dataclass
class Rescaled:
    graph: Graph
    origins: dict[str, tuple[str, int]] = field(default_factory=dict)  # value -> original value, exponent
    weights: dict[str, int] = field(default_factory=dict)  # original weight -> exponent of its factor


def rescale(graph: Graph, exponents: Mapping[str, int]) -> Rescaled:
    """The graph in which each tensor in ``exponents`` holds its value times ``2 ** -exponent``."""
    return _Rescaler(graph, exponents).run() if exponents else Rescaled(graph)


class _Rescaler:
    def __init__(self, graph: Graph, exponents: Mapping[str, int]) -> None:
        self.graph, self.exponents, self.editor = graph, exponents, Editor(graph)
        self.result = Rescaled(graph)
        self.versions: dict[tuple[str, int], str] = {}  # (value, exponent) -> the name that holds it
        self.sources: dict[str, str] = {}  # value -> the name that its own node writes

    def run(self) -> Rescaled:
        # Loops read values that are made later, so every source is settled before any reader.
        needs = {node: self._needs(node) for node in self.graph.nodes}
        for node, (_, written) in needs.items():
            for value in self.graph.floats(node.outputs):
                self._settle(value, written)
        for node, (read, _) in needs.items():
            for position, exponent in read.items():
                if node.op != OUTPUT:
                    self._supply(node, position, exponent)
        self.result.graph = self.editor.to_graph()
        return self.result

    def _needs(self, node: Node) -> tuple[dict[int, int], int]:
        """The exponent at which the node reads each float input, and that at which it then writes."""
        graph = self.graph
        held = {i: self.exponents.get(v, 0) for i, v in enumerate(node.inputs) if graph.types.get(v) == FLOAT}
        wanted = self.exponents.get(node.outputs[0], 0) if node.outputs else 0
        true = dict.fromkeys(held, 0)
        if node.op in operators.SHAPE_READERS or not (wanted or any(held.values())):
            return held, 0
        kind = passage(graph, node)
        if kind is Passage.SAME:
            return dict.fromkeys(held, wanted), wanted
        if kind is Passage.NORM:
            epsilon = node.attribute("epsilon", operators.SCALE_FREE[node.op])
            protos.set_attribute(self.editor.nodes[node.name], "epsilon", math.ldexp(epsilon, -2 * held[0]))
            return true | {0: held[0]}, 0
        if kind is Passage.NONE or (natural := natural_exponent(graph, node, self.exponents)) % 1:
            return true, 0
        if kind is Passage.POWER:
            return held if node.op == "Mul" else true | {0: held[0]}, int(natural)
        if (position := absorbing_input(graph, node)) is None:
            return held | {2: int(natural)} if 2 in held else held, int(natural)
        sign = -1 if node.op == "Div" and position == 1 else 1
        return held | {position: sign * (wanted - int(natural))} | ({2: wanted} if 2 in held else {}), wanted

    def _settle(self, value: str, written: int) -> None:
        """Note which name holds a value. One that leaves its scope keeps its true size under its name."""
        leaves = any(consumer.op == OUTPUT or consumer.slots is not None for consumer in self.graph.consumers(value))
        name = self.editor.detach(value, "scaled") if written and leaves else value
        self._note(value, written, name)
        self.sources[value] = name
        if name != value:
            self._multiply(value, 0, value)

    def _supply(self, node: Node, position: int, exponent: int) -> None:
        graph, editor, value = self.graph, self.editor, node.inputs[position]
        if node.op in operators.SHAPE_READERS or (value in graph.constants and not exponent):
            return
        if is_own(graph, value):
            name = value
            if len(graph.uses(value)) > 1:
                editor.add_tensor(name := editor.name(f"{value}_scaled"), graph.constants[value])
            graph.weights.change(editor.tensor(name), Scale(-exponent))
            self.result.origins[name], self.result.weights[value] = (value, exponent), -exponent
        else:
            name = self.versions.get((value, exponent)) or self._multiply(
                value, exponent, editor.name(f"{value}_scaled")
            )
        if name != value:
            editor.rewire(node, position, name)

    def _multiply(self, value: str, exponent: int, name: str) -> str:
        source = self.sources.get(value, value)
        shift = self.result.origins.get(source, (value, 0))[1] - exponent
        factor = self.editor.add_constant(f"{name}_factor", np.float32(2.0**shift))
        self.editor.add("Mul", [source, factor], name, FLOAT, scope=self.graph.scope_of[value])
        self._note(value, exponent, name)
        return name

    def _note(self, value: str, exponent: int, name: str) -> None:
        self.versions[value, exponent] = name
        if exponent or name != value:
            self.result.origins[name] = (value, exponent)
