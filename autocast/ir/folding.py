"""Constant folding on demand: which values a runtime can compute in advance, and what the small ones are."""

from __future__ import annotations

import math
from contextlib import closing
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from autocast.base.errors import AutocastError
from autocast.ir.node import Node
from autocast.ir.operators import HEAVY, REARRANGING, Effect
from autocast.ir.weights import SMALLEST_ON_DISK, Array, is_on_disk, numpy_type
from autocast.runtime.providers import Backend
from autocast.runtime.session import Session, Tuning

if TYPE_CHECKING:
    from autocast.ir.graph import Graph

_MOST_ELEMENTS = SMALLEST_ON_DISK
_NEVER_GROWING = ("Reshape", "Slice", "Split")
_IR_VERSION = 10


class ConstantFolder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._arrays: dict[str, Array | None] = {}

    @cached_property
    def foldable(self) -> set[str]:
        """The constants, and all that is computed from them alone."""
        values = set(self._graph.constants)
        for node in self._graph.nodes:
            if node.is_boundary or node.bodies or node.operator.is_random:
                continue
            if all(value in values for value in _needed_inputs(node)):
                values.update(filter(None, node.outputs))
        return values

    def numbers(self, value: str) -> Array | None:
        """The numbers of a small foldable value, or those that a value only repeats in another shape."""
        cast_types = []
        array = self._array(value)
        while array is None and value in self._graph.producers:
            node = self._graph.producers[value]
            if node.op == "ConstantOfShape":
                fill = node.attribute("value")
                array = np.zeros(1, np.float32) if fill is None else _small_array(fill)
                break
            if node.effect is Effect.CAST and self._graph.types.get(value):
                cast_types.append(self._graph.types[value])
            elif node.effect not in REARRANGING or len(node.data_inputs) != 1:
                break
            value = node.inputs[0]
            array = self._array(value)

        if array is None or not array.size or TensorProto.STRING in cast_types:
            return None
        with np.errstate(all="ignore"):
            for element_type in reversed(cast_types):
                array = array.astype(numpy_type(element_type))
        return array

    def _array(self, value: str) -> Array | None:
        """The value itself, if it is foldable and small. Chains may be long, so this does not recurse."""
        if value not in self._graph.constants and value not in self.foldable:
            return None
        pending = [value]
        while value not in self._arrays:
            current = pending.pop()
            if current in self._graph.constants:
                self._arrays[current] = _small_array(self._graph.constants[current])
                continue
            node = self._graph.producers[current]
            missing = [name for name in _needed_inputs(node) if name not in self._arrays]
            if missing:
                pending += [current, *missing]
            else:
                self._arrays[current] = self._evaluate(node, current)
        return self._arrays[value]

    def _evaluate(self, node: Node, output: str) -> Array | None:
        arrays = {name: array for name in _needed_inputs(node) if (array := self._arrays[name]) is not None}
        if len(arrays) < len(set(_needed_inputs(node))) or not self._is_cheap(node, output):
            return None
        if node.op == "Identity":
            return arrays[node.inputs[0]]
        result = _run(self._one_node_model(node, arrays, output))
        return result if result is not None and result.size <= _MOST_ELEMENTS else None

    def _is_cheap(self, node: Node, output: str) -> bool:
        """Whether small inputs are sure to give a small output."""
        if node.operator.sizes and node.op not in _NEVER_GROWING:
            shape = self._graph.static_shape(output)
            return shape is not None and math.prod(shape) <= _MOST_ELEMENTS
        return node.effect is not Effect.OTHER and node.effect not in HEAVY and bool(self._graph.types.get(output))

    def _one_node_model(self, node: Node, arrays: dict[str, Array], output: str) -> bytes:
        """A model that computes one output. Its names are positions, so equal nodes give equal bytes."""
        assert node.proto is not None
        inputs = {position: name for position, name in enumerate(node.inputs) if name in arrays}
        proto = NodeProto(op_type=node.proto.op_type, domain=node.proto.domain, attribute=node.proto.attribute)
        proto.input.extend(f"x{position}" if position in inputs else "" for position in range(len(node.inputs)))
        proto.output.extend(f"y{position}" for position in range(len(node.outputs)))
        if node.op == "CastLike":
            proto = helper.make_node("Cast", ["x0"], ["y0"], to=self._graph.types[output])
        tensors = [numpy_helper.from_array(arrays[name], f"x{position}") for position, name in inputs.items()]
        result = ValueInfoProto(name=f"y{node.outputs.index(output)}")
        graph = helper.make_graph([proto], "folded", [], [result], tensors)
        model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=self._graph.proto.opset_import)
        return model.SerializeToString()


def _needed_inputs(node: Node) -> list[str]:
    """CastLike takes only the type of its second input."""
    return node.data_inputs if node.effect is Effect.CAST else [value for value in node.inputs if value]


def _small_array(tensor: TensorProto) -> Array | None:
    if is_on_disk(tensor) or tensor.data_type == TensorProto.STRING:
        return None
    return numpy_helper.to_array(tensor)


@lru_cache(maxsize=1024)
def _run(model: bytes) -> Array | None:
    try:
        with closing(Session(model, None, Backend(), Tuning(optimise=False, pack=False, concurrent_runs=1))) as session:
            (result,) = session.run({}).values()
    except AutocastError:  # the CPU has no kernel for these types, so the value stays unknown
        return None
    return result if isinstance(result, np.ndarray) and not result.dtype.hasobject else None
