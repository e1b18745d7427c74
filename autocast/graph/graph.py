"""A read-only view of a normalized model, flat across all its subgraphs.

Boundaries appear as nodes of their own, so that one mechanism decides and casts everything:

- ``Input`` and ``Output`` stand for the model's interface;
- ``Carry`` stands for one value that crosses into or out of an If, Loop or Scan. It reads all that
  flows in (the first value and each iteration's, or both branches') and writes all that comes of it.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property, lru_cache
from typing import cast

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from autocast.arrays import FLOAT, FLOAT_TYPES, LOW_TYPES
from autocast.errors import AutocastError, ModelError
from autocast.files import AnyPath
from autocast.graph import protos
from autocast.graph.node import Crossing, Node, Use, crossings, is_loop, keep_uncarried_operands, names_at
from autocast.graph.operators import CARRY, HEAVY, INPUT, OUTPUT, REARRANGING, STAND_IN, Effect
from autocast.graph.protos import DeclaredShape, Names
from autocast.graph.weights import SMALLEST_ON_DISK, Array, Weights, is_on_disk, numpy_type
from autocast.runtime.providers import Backend
from autocast.runtime.session import Session, Tuning

# Constant folding on demand: which values a runtime can compute in advance, and what the small ones are.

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


# A read-only view of a normalized model, flat across all its subgraphs.

FIRST_IR_WITH_OVERRIDES = 4  # before it, every weight had to be listed as an input; since, that makes it overridable
WHOLE_TYPES = frozenset(number for name, number in TensorProto.DataType.items() if "INT" in name or name == "BOOL")


class Graph:
    def __init__(self, proto: ModelProto, weights: Weights, source: AnyPath | ModelProto | None = None) -> None:
        self.source = source  # what the user gave; a derived graph has none
        self.proto = proto
        self.weights = weights
        self.opsets = protos.opsets(proto)
        self.opset = self.opsets.get("", 1)
        self.scopes: list[GraphProto] = []  # the main graph is scope 0
        self.nodes: list[Node] = []  # in topological order, but for the values that loops feed back
        self.declared: dict[str, TypeProto] = {}
        self.types: dict[str, int] = {}  # element types; 0 for sequences, optionals and maps
        self.constants: dict[str, TensorProto] = {}  # initializers and Constant nodes, less the overridable
        self.scope_of: dict[str, int] = {}  # the scope in which each value is defined
        self.writers: dict[str, str] = {}  # the name of the proto node that writes each value
        self._owners: dict[int, Node] = {}
        self._shapes: dict[str, DeclaredShape | None] = {}
        self._static_shapes: dict[str, tuple[int, ...] | None] = {}
        self._names = Names(node.name for node in protos.all_nodes(proto))

        main = proto.graph
        initializers = {tensor.name: tensor for tensor in main.initializer}
        can_override = proto.ir_version >= FIRST_IR_WITH_OVERRIDES
        self.inputs = [value.name for value in main.input if can_override or value.name not in initializers]
        self.defaults = {name: initializers[name] for name in self.inputs if name in initializers}
        self.required_inputs = [name for name in self.inputs if name not in initializers]
        self.outputs = [value.name for value in main.output]
        self._add_main_graph()

        self.by_name = {node.name: node for node in self.nodes}
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            node.index = index
            for position, name in enumerate(node.inputs):
                self._uses[name].append(Use(node, position))

    def uses(self, value: str) -> Sequence[Use]:
        return self._uses.get(value, ()) if value else ()

    def consumers(self, value: str) -> list[Node]:
        return list(dict.fromkeys(use.consumer for use in self.uses(value)))

    def floats(self, values: Iterable[str]) -> list[str]:
        """Those of the values that are FP32 tensors."""
        return [value for value in values if self.types.get(value) == FLOAT]

    def is_float(self, value: str) -> bool:
        """Whether the value is a tensor of any float type."""
        return self.types.get(value) in FLOAT_TYPES

    def is_weight(self, value: str) -> bool:
        """Whether the model stores the value: a constant, or the default of an input."""
        return value in self.constants or value in self.defaults

    def literals(self) -> list[str]:
        """The FP32 values that the model spells out: its constants, and what ConstantOfShape fills in."""
        filled = [node.outputs[0] for node in self.nodes if node.op == "ConstantOfShape"]
        return self.floats([*self.constants, *filled])

    def is_loop(self, node: Node) -> bool:
        return is_loop(node, self.opset)

    def owners_of(self, scope: int) -> list[Node]:
        """The If, Loop and Scan nodes around a scope, innermost first."""
        owners = []
        while scope:
            owners.append(self._owners[scope])
            scope = owners[-1].scope
        return owners

    def float_type(self, node: Node) -> int | None:
        """The narrowest float type that the node writes; for an Output, that it reads."""
        types = {self.types.get(value) for value in node.outputs or node.inputs}
        return next((element_type for element_type in (*LOW_TYPES, FLOAT) if element_type in types), None)

    def is_decision(self, node: Node) -> bool:
        """Whether the node turns floats into a choice, which the smallest error can change."""
        if node.effect is Effect.CAST:
            chooses = self.types.get(node.outputs[0]) in WHOLE_TYPES
        else:
            chooses = node.effect in (Effect.ROUND, Effect.COMPARE, Effect.CHOOSE)
        return chooses and self.types.get(node.input(0)) in FLOAT_TYPES

    def shape(self, value: str) -> DeclaredShape | None:
        """The declared or inferred shape; ``None`` where even the rank is unknown."""
        if value not in self._shapes:
            if value in self.constants:
                self._shapes[value] = tuple(self.constants[value].dims)
            elif value in self.declared:
                self._shapes[value] = protos.declared_shape(self.declared[value])
        return self._shapes.get(value)

    def static_shape(self, value: str) -> tuple[int, ...] | None:
        if value not in self._static_shapes:
            shape = self.shape(value)
            is_static = shape is not None and all(isinstance(size, int) for size in shape)
            self._static_shapes[value] = cast(tuple[int, ...], shape) if is_static else None
        return self._static_shapes[value]

    def is_copy(self, node: Node) -> bool:
        """Whether the node gives its input unchanged: an Identity, or a Cast to the type that it already has."""
        if node.effect is Effect.CAST:
            return self.types.get(node.inputs[0], -1) == self.types.get(node.outputs[0])
        return node.op == "Identity"

    def skip_copies(self, value: str) -> str:
        """The value of which this one is only a copy, or else itself."""
        return self._sources.get(value, value)

    def real_producer(self, value: str) -> Node | None:
        """The node that computes the value, seen through copies. A constant has none."""
        return self.producers.get(self.skip_copies(value))

    def real_consumers(self, value: str) -> list[Node]:
        """The nodes that read the value or a copy of it, without the nodes that copy."""
        found = []
        pending = [value]
        while pending:
            for consumer, position in self.uses(pending.pop()):
                if not self.is_copy(consumer):
                    found.append(consumer)
                elif position == 0:
                    pending.append(consumer.outputs[0])
        return list(dict.fromkeys(found))

    def is_foldable(self, value: str) -> bool:
        """Whether the value is a constant, or is computed from constants alone."""
        return value in self._folder.foldable

    def small_constant(self, value: str) -> Array | None:
        """The numbers of a small foldable value, or those that a value only repeats in another shape."""
        return self._folder.numbers(value)

    def constant_values(self, value: str) -> Array | None:
        """The numbers of a stored constant of any size, or else those of a small foldable value."""
        stored = self.constants.get(self.skip_copies(value))
        return self.small_constant(value) if stored is None else self.weights.values(stored)

    @property
    def has_low_tensors(self) -> bool:
        return any(element_type in LOW_TYPES for element_type in self.types.values())

    def scalar(self, value: str) -> float | None:
        """The number, if the value is one constant or only repeats it. The value need not have rank 0."""
        numbers = self.small_constant(value)
        if numbers is None or numbers.size != 1:
            return None
        return float(np.real(numbers.reshape(-1)[0]))

    def single_number(self, value: str) -> float | None:
        """The number, if the value is a constant of one element, and so widens nothing by broadcasting."""
        return self.scalar(value) if math.prod(self.static_shape(value) or ()) == 1 else None

    def power(self, node: Node) -> float | None:
        """The exponent, if the node raises each element of its first input to a fixed power."""
        if node.effect is Effect.POWER:
            return node.operator.power or self.scalar(node.input(1))
        if node.effect is Effect.MULTIPLY and self.skip_copies(node.inputs[0]) == self.skip_copies(node.inputs[1]):
            return 2
        return None

    @cached_property
    def has_fixed_inputs(self) -> bool:
        return all(self.static_shape(name) is not None for name in self.inputs)

    @cached_property
    def _folder(self) -> ConstantFolder:
        return ConstantFolder(self)

    @cached_property
    def _sources(self) -> dict[str, str]:
        sources: dict[str, str] = {}
        for node in self.nodes:
            if self.is_copy(node):
                sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
        return sources

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the structure: retrained weights leave it the same."""
        digest = hashlib.sha256()
        for node in self.nodes:
            digest.update(repr((node.name, node.op, node.inputs, node.outputs)).encode())
        for name, tensor in sorted(self.constants.items()):
            digest.update(repr((name, tensor.data_type, list(tensor.dims))).encode())
        return digest.hexdigest()[:16]

    def _add_main_graph(self) -> None:
        for name in self.inputs:
            self.nodes.append(Node(self._names.fresh(f"input {name}"), INPUT, (), (name,), scope=0))
        self._add_scope(self.proto.graph)
        for name in dict.fromkeys(self.outputs):
            if name not in self.inputs:
                self.nodes.append(Node(self._names.fresh(f"output {name}"), OUTPUT, (name,), (), scope=0))
        for name in self.defaults:
            del self.constants[name]

    def _add_scope(self, proto: GraphProto) -> int:
        """Add a graph's values and nodes, and return its number."""
        scope = len(self.scopes)
        self.scopes.append(proto)
        for value in (*proto.value_info, *proto.output, *proto.input):
            self.declared[value.name] = value.type
            self.types[value.name] = value.type.tensor_type.elem_type
        for value in proto.input:
            self.scope_of[value.name] = scope
        for tensor in proto.initializer:
            self._add_constant(tensor.name, tensor, scope)
        for node in proto.node:
            self._add_node(node, scope)
        return scope

    def _add_node(self, proto: NodeProto, scope: int) -> None:
        op = proto.op_type
        if proto.domain not in ("", "com.microsoft", STAND_IN) or op in (INPUT, OUTPUT, CARRY):
            op = f"{proto.domain}.{op}"
        outputs = tuple(proto.output[:])  # a slice is quicker to walk than protobuf's container
        for name in filter(None, outputs):
            self.scope_of[name] = scope
            self.writers[name] = proto.name

        attributes = proto.attribute[:] if op == "Constant" else ()
        if attributes and attributes[0].type == AttributeProto.TENSOR:
            for name in outputs:
                self._add_constant(name, attributes[0].t, scope)
            return
        node = Node(proto.name, op, tuple(proto.input[:]), outputs, scope, proto)
        if bodies := protos.bodies(proto):
            self._add_control_flow(node, bodies)
        else:
            self.nodes.append(node)

    def _add_constant(self, name: str, tensor: TensorProto, scope: int) -> None:
        self.constants[name] = tensor
        self.types[name] = tensor.data_type
        self.scope_of[name] = scope

    def _add_control_flow(self, node: Node, bodies: list[GraphProto]) -> None:
        """Add, in this order: the node, the Carries into its subgraphs, the subgraphs' nodes, the Carries out."""
        start = len(self.nodes)
        node.bodies = tuple(self._add_scope(body) for body in bodies)
        self._owners |= dict.fromkeys(node.bodies, node)
        try:
            carries = [self._carry(node, crossing) for crossing in crossings(node, self.scopes, self.opset)]
        except (IndexError, ValueError) as error:
            raise ModelError(f"the node '{node.name}' does not match its subgraph. Export it again.") from error
        keep_uncarried_operands(node, carries, self.scopes)

        entering = [carry for carry in carries if self.enters_subgraph(carry)]
        leaving = [carry for carry in carries if not self.enters_subgraph(carry)]
        self.nodes[start:] = [node, *entering, *self.nodes[start:], *leaving]

    def _carry(self, owner: Node, crossing: Crossing) -> Node:
        inputs = names_at(crossing.sources, owner, self.scopes)
        outputs = tuple(filter(None, crossing.outputs))
        name = self._names.fresh(f"{owner.name} carrying {(outputs or inputs)[0]}")
        return Node(name, CARRY, inputs, outputs, owner.scope, owner.proto, tuple(crossing.sources))

    def enters_subgraph(self, carry: Node) -> bool:
        """Whether a Carry's first output is an input of a subgraph."""
        return bool(carry.outputs) and self.scope_of[carry.outputs[0]] != carry.scope
