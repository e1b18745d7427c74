"""Folds what scales or shifts each channel of a product into its weights: a batch norm, or a constant."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from autocast.arrays import FLOAT, LOW_TYPES
from autocast.errors import ModelError, RunError
from autocast.graph.dataflow import Direction, feeding_heavy_operators, outputs_of, solve, unlabelled, upstream
from autocast.graph.editor import Editor
from autocast.graph.graph import FIRST_IR_WITH_OVERRIDES, Graph
from autocast.graph.node import Node
from autocast.graph.operators import BIAS, EXACT, QUANTIZING, WEIGHT, Effect
from autocast.graph.sessions import on_runtime
from autocast.graph.weights import SMALLEST_ON_DISK, Array
from autocast.runtime.providers import Backend
from autocast.targets.speed import FP32_BYTES

# A rewrite replaces some nodes by others that compute the same in FP32. A plan lists those that were made.


class Rewrite(NamedTuple):
    name: str  # of the node that remains, or that the result is known by
    nodes: Sequence[Node]  # all that it changes or removes
    apply: Callable[[Editor], None]


Finder = Callable[[Graph], Iterable[Rewrite]]


class Rewriter:
    """Makes the rewrites that ``is_wanted`` lets through, and notes their names."""

    def __init__(self, is_wanted: Callable[[Rewrite], bool]) -> None:
        self._is_wanted = is_wanted
        self.names: list[str] = []

    def run(self, graph: Graph, find: Finder) -> Graph:
        rewrites = list(filter(self._is_wanted, find(graph)))
        if not rewrites:
            return graph
        editor = Editor(graph)
        for rewrite in rewrites:
            rewrite.apply(editor)
            self.names.append(rewrite.name)
        editor.remove_unread()
        return editor.to_graph()


# Folds arithmetic on weights in FP32, so that each weight is rounded once.
#
# A runtime folds it too, but only where its CPU provider has kernels. In 16 bits it may else run on every call.

_NOT_ROUNDING = EXACT | {Effect.CAST, Effect.SHAPE}


def constant_subgraphs(graph: Graph) -> Iterator[Rewrite]:
    """Each value that arithmetic makes of constants alone, where storing it does not make the file larger."""
    formulas = _formulas(graph)
    sharing = Counter(value for nodes in formulas.values() for value in _constants_of(graph, nodes))
    inside = {node for nodes in formulas.values() for node in nodes}
    room = {}
    for value, nodes in formulas.items():
        freed = [name for name in _constants_of(graph, nodes) if inside.issuperset(graph.consumers(name))]
        room[value] = SMALLEST_ON_DISK + sum(
            graph.weights.length(graph.constants[name]) / sharing[name] for name in freed
        )
    fitting = [value for value in formulas if FP32_BYTES * math.prod(graph.static_shape(value) or ()) <= room[value]]
    for value, array in _evaluate(graph, {value: formulas[value] for value in fitting}).items():
        if array.nbytes <= room[value]:
            yield Rewrite(graph.producers[value].name, formulas[value], partial(_store, value, array))


def _formulas(graph: Graph) -> dict[str, list[Node]]:
    """The nodes behind each constant FP32 value that a varying node reads, if some of them round."""

    def is_known_shape(node: Node) -> bool:
        return node.effect is Effect.SHAPE and graph.static_shape(node.inputs[0]) is not None

    def transfer(node: Node, known: Mapping[str, None]) -> dict[str, None]:
        if node.is_boundary or node.bodies or node.operator.is_random or node.effect in QUANTIZING:
            return {}
        is_constant = is_known_shape(node) or all(value in known for value in node.inputs if value)
        is_plain = all(graph.types.get(value) not in (0, None, *LOW_TYPES) for value in node.operands if value)
        return unlabelled(filter(None, node.outputs)) if is_constant and is_plain else {}

    known = solve(
        graph, Direction.FORWARD, unlabelled(graph.constants), transfer, starts=filter(is_known_shape, graph.nodes)
    )
    formulas = {}
    for value in graph.floats(known):
        readers = [node for node in graph.consumers(value) if not any(name in known for name in node.outputs)]
        if value in graph.constants or not readers or any(node.is_boundary or node.bodies for node in readers):
            continue
        nodes = list(upstream(graph, unlabelled([value]), lambda node: not is_known_shape(node)).nodes)
        if any(_rounds(graph, node) for node in nodes):
            formulas[value] = nodes
    return formulas


def _rounds(graph: Graph, node: Node) -> bool:
    return node.effect not in _NOT_ROUNDING and bool(graph.floats(node.inputs))


def _constants_of(graph: Graph, nodes: Iterable[Node]) -> set[str]:
    return {value for node in nodes for value in node.inputs if value in graph.constants}


def _evaluate(graph: Graph, formulas: Mapping[str, list[Node]]) -> Mapping[str, Array]:
    """The values, or none of them if ONNX Runtime cannot compute one."""
    if not formulas:
        return {}
    nodes = sorted({node for formula in formulas.values() for node in formula}, key=lambda node: node.index)
    model = ModelProto(
        ir_version=max(graph.proto.ir_version, FIRST_IR_WITH_OVERRIDES), opset_import=graph.proto.opset_import
    )
    model.graph.node.extend(node.proto for node in nodes if node.proto is not None)
    model.graph.output.extend(helper.make_tensor_value_info(value, FLOAT, None) for value in formulas)
    written = outputs_of(nodes)
    for value in {value for node in nodes for value in node.inputs if value and value not in written}:
        tensor = model.graph.initializer.add()
        tensor.CopyFrom(graph.constants[value] if value in graph.constants else _sizes(graph, graph.producers[value]))
        tensor.name = value
    try:
        with on_runtime(model, graph.weights, Backend(unoptimised=True)) as loaded:
            return loaded.run({})
    except (ModelError, RunError):
        return {}


def _sizes(graph: Graph, node: Node) -> TensorProto:
    """What a Shape or a Size gives for a tensor of a fixed shape."""
    shape = np.array(graph.static_shape(node.inputs[0]), np.int64)
    sizes = shape.prod() if node.op == "Size" else shape[node.attribute("start") : node.attribute("end")]
    return numpy_helper.from_array(np.asarray(sizes))


def _store(value: str, array: Array, editor: Editor) -> None:
    editor.detach(value, "unfolded")
    editor.add_tensor(value, editor.graph.weights.tensor_of(array))


# Folds what scales or shifts each channel of a product into its weights: a batch norm, or a constant.

_BATCH_NORM_EPSILON = 1e-5
_MOST_FACTOR = 16  # chosen: a larger one, or its inverse, could take the weights out of FP16's range


class _Affine(NamedTuple):
    """``x * factors + shifts``, for each channel or for all."""

    factors: Array
    shifts: Array


def channel_arithmetic(graph: Graph) -> Iterator[Rewrite]:
    """Each Conv or Gemm with a weight of its own, together with the nodes after it that the weight can take up."""
    products = [node for node in graph.nodes if _can_take_up(graph, node)]
    trunk = feeding_heavy_operators(graph) if products else set()
    for product in products:
        chain, total = [product], _Affine(np.ones(1), np.zeros(1))
        while len(consumers := graph.consumers(chain[-1].outputs[0])) == 1 and consumers[0].scope == product.scope:
            (node,) = consumers
            step = _batch_norm(graph, node)
            # After the last product, such arithmetic sets an output's level, and may need to be FP32.
            if step is None and node in trunk and product.op != "Gemm":
                step = _arithmetic(graph, product, node, chain[-1].outputs[0])
            if step is None:
                break
            chain.append(node)
            total = _Affine(total.factors * step.factors, total.shifts * step.factors + step.shifts)
        if len(chain) > 1:
            yield Rewrite(product.name, chain, partial(_fold, chain, total))


def _can_take_up(graph: Graph, node: Node) -> bool:
    if _channel_axis(node) is None or not graph.floats(node.outputs):
        return False
    weight, bias = node.inputs[WEIGHT], node.input(BIAS)
    has_plain_bias = not bias or (graph.skip_copies(bias) in graph.constants and len(graph.shape(bias) or ()) == 1)
    return weight in graph.constants and len(graph.uses(weight)) == 1 and has_plain_bias


def _channel_axis(product: Node) -> int | None:
    """The axis of the weight that runs along the output's channels."""
    if product.op == "Gemm":
        return 1 - int(product.attribute("transB", 0)) if product.attribute("beta", 1) == 1 else None
    if product.op == "ConvTranspose":
        return 1 if product.attribute("group", 1) == 1 else None
    return 0 if product.op == "Conv" else None


def _batch_norm(graph: Graph, node: Node) -> _Affine | None:
    if node.op != "BatchNormalization" or any(node.outputs[1:]) or node.attribute("training_mode"):
        return None
    arrays = [graph.constant_values(value) for value in node.inputs[1:]]
    vectors = [array.astype(np.float64) for array in arrays if array is not None and array.ndim == 1]
    if len(vectors) < len(arrays):
        return None
    gain, shift, mean, variance = vectors
    factors = gain / np.sqrt(variance + node.attribute("epsilon", _BATCH_NORM_EPSILON))
    return _Affine(factors, shift - mean * factors)


def _arithmetic(graph: Graph, product: Node, node: Node, value: str) -> _Affine | None:
    """What the node does to the value, if it multiplies by or adds one number, or one for each channel."""
    constants = [name for name in node.inputs if name != value]
    if node.op not in ("Mul", "Add") or len(constants) != 1 or constants[0] not in graph.constants:
        return None
    numbers = graph.weights.values(graph.constants[constants[0]]).astype(np.float64)
    kernel = graph.constants[product.inputs[WEIGHT]].dims
    shape = (1,) * (len(kernel) - numbers.ndim) + numbers.shape
    channels = kernel[_channel_axis(product) or 0]
    if len(shape) != len(kernel) or numbers.size != shape[1] or numbers.size not in (1, channels):
        return None
    if node.op == "Add":
        return _Affine(np.ones(1), numbers.reshape(-1))
    is_moderate = 1 / _MOST_FACTOR <= np.abs(numbers).max() <= _MOST_FACTOR
    return _Affine(numbers.reshape(-1), np.zeros(1)) if is_moderate else None


def _fold(chain: Sequence[Node], total: _Affine, editor: Editor) -> None:
    graph, product, last = editor.graph, chain[0], chain[-1]
    stored = editor.tensor(product.inputs[WEIGHT])
    channel_axis = _channel_axis(product) or 0
    bias = graph.constant_values(product.inputs[BIAS]) if product.input(BIAS) else None
    new_bias = np.zeros(stored.dims[channel_axis]) + (0 if bias is None else bias * total.factors) + total.shifts
    other_axes = [axis for axis in range(len(stored.dims)) if axis != channel_axis]
    scaled = graph.weights.values(stored) * np.expand_dims(total.factors, other_axes)
    stored.CopyFrom(graph.weights.tensor_of(scaled.astype(np.float32), stored.name))

    folded = editor.nodes[product.name]
    folded.input[BIAS:] = [editor.add_constant(f"{product.name}_bias", new_bias.astype(np.float32))]
    # The product writes the chain's result. The last node takes the name that is left over, which nothing reads.
    folded.output[0], editor.nodes[last.name].output[0] = last.outputs[0], product.outputs[0]
    for node in chain[1:]:
        del editor.nodes[node.name].input[:]
