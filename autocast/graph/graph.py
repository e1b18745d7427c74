"""A read-only view of a normalized ONNX model, as one flat list of nodes.

In a ``ModelProto``, control flow hides nodes in subgraphs, and the model's inputs and outputs are no nodes at all.
``Graph`` lists the nodes of all subgraphs together, and adds a node for each boundary, so that one mechanism can choose
a precision and insert a Cast anywhere:

- ``Input`` and ``Output`` stand for the model's interface.
- ``Carry`` stands for one value that crosses into or out of an If, Loop or Scan (see ``node.py``).

A *value* is the name of a tensor, which ``passes/normalize.py`` has made unique across subgraphs. A *scope* is the
number of a graph or subgraph. A Constant node is not listed as a node: like an initializer, it is in ``constants``.

A graph never changes, so its answers are cached. ``Editor`` makes a changed copy.

Analyses often need a number that the exporter wrote as a formula, such as ``Sqrt(Cast(64))``. ``Graph`` folds such
small values on demand. Its ``evaluate`` is the package's only constant evaluator: it lets ONNX Runtime compute the
nodes, and ``passes/fold.py`` uses it for whole weights too.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from autocast.arrays import FLOAT, FLOAT_TYPES, LOW_TYPES
from autocast.errors import AutocastError, ModelError
from autocast.files import AnyPath
from autocast.graph import protos, save
from autocast.graph.node import Node, Use, is_loop, split_off_carries
from autocast.graph.operators import CARRY, COMPOSITE, INPUT, OUTPUT, REARRANGING, Effect
from autocast.graph.protos import DeclaredShape, Names
from autocast.graph.weights import SMALLEST_ON_DISK, Array, Weights, is_on_disk, numpy_type
from autocast.runtime.providers import Backend
from autocast.runtime.session import Session, Tuning

# Before this IR version, every weight had to be listed as an input. From it on, a listed weight can be overridden.
FIRST_IR_WITH_OVERRIDES = 4
# The integer types, and bool.
WHOLE_TYPES = frozenset(number for name, number in TensorProto.DataType.items() if "INT" in name or name == "BOOL")

_MAX_SMALL_ELEMENTS = SMALLEST_ON_DISK  # values are folded on demand up to the size at which weights stay on disk
_NEVER_GROWING = ("Reshape", "Slice", "Split")  # these take sizes as inputs, but never write more than they read
_EVALUATION_IR_VERSION = 10  # every supported ONNX Runtime loads it


class Graph:
    """The nodes, types, shapes and constants of a normalized model, across all its subgraphs."""

    def __init__(self, proto: ModelProto, weights: Weights, source: AnyPath | ModelProto | None = None) -> None:
        self.source = source  # what the user gave; a derived graph has none
        self.proto = proto
        self.weights = weights
        self.opsets = protos.opsets(proto)
        self.opset = self.opsets.get("", 1)
        self.scopes: list[GraphProto] = []  # the main graph is scope 0
        self.nodes: list[Node] = []  # in topological order, except for the values that loops feed back
        self.declared: dict[str, TypeProto] = {}
        self.types: dict[str, int] = {}  # element types; 0 for sequences, optionals and maps
        self.constants: dict[str, TensorProto] = {}  # initializers and Constant nodes, except defaults of inputs
        self.scope_of: dict[str, int] = {}  # the scope in which each value is defined
        self.writers: dict[str, str] = {}  # the name of the proto node that writes each value
        self._owners: dict[int, Node] = {}
        self._shapes: dict[str, DeclaredShape | None] = {}
        self._static_shapes: dict[str, tuple[int, ...] | None] = {}
        self._small_values: dict[str, Array | None] = {}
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
        # Unlike `writers`, this holds our own nodes, so an input has a producer too: its Input node.
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            node.index = index
            for position, name in enumerate(node.inputs):
                self._uses[name].append(Use(node, position))

    # Structure

    def uses(self, value: str) -> Sequence[Use]:
        return self._uses.get(value, ()) if value else ()

    def consumers(self, value: str) -> list[Node]:
        return list(dict.fromkeys(use.consumer for use in self.uses(value)))

    def owners_of(self, scope: int) -> list[Node]:
        """Return the If, Loop and Scan nodes that enclose a scope, innermost first."""
        owners = []
        while scope:
            owners.append(self._owners[scope])
            scope = owners[-1].scope
        return owners

    def is_loop(self, node: Node) -> bool:
        return is_loop(node, self.opset)

    def enters_subgraph(self, carry: Node) -> bool:
        """Whether a Carry's first output is an input of a subgraph."""
        return bool(carry.outputs) and self.scope_of[carry.outputs[0]] != carry.scope

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the structure, which retraining leaves the same. Stored plans hold it, so it must not change."""
        digest = hashlib.sha256()
        for node in self.nodes:
            digest.update(repr((node.name, node.op, node.inputs, node.outputs)).encode())
        for name, tensor in sorted(self.constants.items()):
            digest.update(repr((name, tensor.data_type, list(tensor.dims))).encode())
        return digest.hexdigest()[:16]

    # Types and shapes

    def fp32_among(self, values: Iterable[str]) -> list[str]:
        """Return those of the values that are FP32 tensors."""
        return [value for value in values if self.types.get(value) == FLOAT]

    def is_float(self, value: str) -> bool:
        """Whether the value is a tensor of any float type."""
        return self.types.get(value) in FLOAT_TYPES

    def float_type(self, node: Node) -> int | None:
        """Return the narrowest float type that the node writes, or that it reads if it is an Output."""
        types = {self.types.get(value) for value in node.outputs or node.inputs}
        return next((element_type for element_type in (*LOW_TYPES, FLOAT) if element_type in types), None)

    @property
    def has_low_tensors(self) -> bool:
        """Whether the model has any FP16 or BF16 tensor."""
        return any(element_type in LOW_TYPES for element_type in self.types.values())

    def is_decision(self, node: Node) -> bool:
        """Whether the node turns floats into a discrete result, as ArgMax does. Even a tiny error can change that."""
        if node.effect is Effect.CAST:
            chooses = self.types.get(node.outputs[0]) in WHOLE_TYPES
        else:
            chooses = node.effect in (Effect.ROUND, Effect.COMPARE, Effect.CHOOSE)
        return chooses and self.types.get(node.input(0)) in FLOAT_TYPES

    def shape(self, value: str) -> DeclaredShape | None:
        """Return the declared or inferred shape, or ``None`` if even the rank is unknown."""
        if value not in self._shapes:
            if value in self.constants:
                self._shapes[value] = tuple(self.constants[value].dims)
            elif value in self.declared:
                self._shapes[value] = protos.declared_shape(self.declared[value])
        return self._shapes.get(value)

    def static_shape(self, value: str) -> tuple[int, ...] | None:
        """Return the shape if all its dimensions are fixed numbers."""
        if value not in self._static_shapes:
            shape = self.shape(value)
            is_static = shape is not None and all(isinstance(size, int) for size in shape)
            self._static_shapes[value] = cast(tuple[int, ...], shape) if is_static else None
        return self._static_shapes[value]

    @cached_property
    def has_fixed_inputs(self) -> bool:
        return all(self.static_shape(name) is not None for name in self.inputs)

    # Copies: exporters scatter Identity nodes and no-op Casts, which pattern matching must see through

    def is_copy(self, node: Node) -> bool:
        """Whether the node gives its input unchanged: an Identity, or a Cast to the type that it already has."""
        if node.effect is Effect.CAST:
            return self.types.get(node.inputs[0], -1) == self.types.get(node.outputs[0])
        return node.op == "Identity"

    def skip_copies(self, value: str) -> str:
        """Return the value at the start of the chain of copies that ends in this one."""
        return self._copy_sources.get(value, value)

    def real_producer(self, value: str) -> Node | None:
        """Return the node that computes the value, looking through copies. A constant has none."""
        return self.producers.get(self.skip_copies(value))

    def real_consumers(self, value: str) -> list[Node]:
        """Return the nodes that read the value or a copy of it, except the copying nodes."""
        found = []
        pending = [value]
        while pending:
            for consumer, position in self.uses(pending.pop()):
                if not self.is_copy(consumer):
                    found.append(consumer)
                elif position == 0:
                    pending.append(consumer.outputs[0])
        return list(dict.fromkeys(found))

    @cached_property
    def _copy_sources(self) -> dict[str, str]:
        sources: dict[str, str] = {}
        for node in self.nodes:
            if self.is_copy(node):
                sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
        return sources

    # Constants

    def is_weight(self, value: str) -> bool:
        """Whether the model stores the value: a constant, or the default of an input."""
        return value in self.constants or value in self.defaults

    def literals(self) -> list[str]:
        """Return the FP32 values that are written in the model: its constants, and ConstantOfShape's fills."""
        filled = [node.outputs[0] for node in self.nodes if node.op == "ConstantOfShape"]
        return self.fp32_among([*self.constants, *filled])

    def is_foldable(self, value: str) -> bool:
        """Whether the value is a constant, or is computed from constants alone."""
        return value in self._foldable

    def small_constant(self, value: str) -> Array | None:
        """Return the numbers of a small foldable value, or ``None`` if they are unknown.

        A value that only rearranges or repeats a small constant gives that constant's numbers, in the constant's
        shape. So ``Expand(2.5, Shape(x))`` gives 2.5, although it is neither foldable nor small.
        """
        cast_types = []
        array = self._small_value(value)
        while array is None and value in self.producers:
            node = self.producers[value]
            if node.op == "ConstantOfShape":
                fill = node.attribute("value")
                array = np.zeros(1, np.float32) if fill is None else _small_array(fill)
                break
            if node.effect is Effect.CAST and self.types.get(value):
                cast_types.append(self.types[value])
            elif node.effect not in REARRANGING or len(node.data_inputs) != 1:
                break
            value = node.inputs[0]
            array = self._small_value(value)

        if array is None or not array.size or TensorProto.STRING in cast_types:
            return None
        with np.errstate(all="ignore"):
            for element_type in reversed(cast_types):
                array = array.astype(numpy_type(element_type))
        return array

    def constant_values(self, value: str) -> Array | None:
        """Return the numbers of a stored constant of any size, or else those of ``small_constant``."""
        stored = self.constants.get(self.skip_copies(value))
        return self.small_constant(value) if stored is None else self.weights.values(stored)

    def scalar(self, value: str) -> float | None:
        """Return the number that fills the value, if it is or repeats one constant. The rank does not matter."""
        numbers = self.small_constant(value)
        if numbers is None or numbers.size != 1:
            return None
        return float(np.real(numbers.reshape(-1)[0]))

    def single_number(self, value: str) -> float | None:
        """Return what ``scalar`` does, but only for one element. A larger tensor would broadcast the other operand."""
        return self.scalar(value) if math.prod(self.static_shape(value) or ()) == 1 else None

    def power(self, node: Node) -> float | None:
        """Return the exponent, if the node raises its first input to a fixed power, as Sqrt and ``x * x`` do."""
        if node.effect is Effect.POWER:
            return node.operator.power or self.scalar(node.input(1))
        if node.effect is Effect.MULTIPLY and self.skip_copies(node.inputs[0]) == self.skip_copies(node.inputs[1]):
            return 2
        return None

    # Constant folding

    def foldable_values(self, needed_inputs: Callable[[Node], Sequence[str] | None]) -> dict[str, None]:
        """Return the constants, and then the values that are computed from them alone, as an ordered set.

        ``needed_inputs`` gives the inputs that must be known to compute a node, or ``None`` to leave it unfolded.
        """
        values = dict.fromkeys(self.constants)
        for node in self.nodes:
            if node.is_boundary or node.bodies or node.operator.is_random:
                continue
            needed = needed_inputs(node)
            if needed is not None and all(value in values for value in needed):
                values |= dict.fromkeys(filter(None, node.outputs))
        return values

    def evaluate(self, nodes: Sequence[Node], inputs: Mapping[str, TensorProto], outputs: Iterable[str]) -> list[Any]:
        """Run the nodes on constant inputs, and return the outputs. The list is empty if ONNX Runtime fails.

        The nodes must be in topological order. They are copied into a model of their own, in which values are
        numbered and not named. Equal layers then give equal bytes, so ONNX Runtime computes each only once.
        """
        written = [value for node in nodes for value in node.outputs if value]
        numbered = {value: f"v{number}" for number, value in enumerate([*inputs, *written])}
        model = ModelProto(ir_version=_EVALUATION_IR_VERSION, opset_import=self.proto.opset_import)
        for value, tensor in inputs.items():
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].name = numbered[value]
        for node in nodes:
            assert node.proto is not None
            copy = model.graph.node.add(op_type=node.proto.op_type, domain=node.proto.domain)
            copy.attribute.extend(node.proto.attribute)
            copy.input.extend(numbered.get(value, "") for value in node.inputs)
            copy.output.extend(numbered.get(value, "") for value in node.outputs)
            if node.op == "CastLike":  # its second input need not be constant
                copy.op_type = "Cast"
                del copy.input[1:]
                copy.attribute.append(helper.make_attribute("to", self.types[node.outputs[0]]))
        for value in outputs:
            model.graph.output.add(name=numbered[value])
        if any(map(is_on_disk, inputs.values())):
            return _run(*save.for_runtime(model, self.weights))
        return _run_cached(model.SerializeToString(), None)

    @cached_property
    def _foldable(self) -> dict[str, None]:
        return self.foldable_values(_needed_inputs)

    def _small_value(self, value: str) -> Array | None:
        """Return the value if it is foldable and small. Chains may be thousands long, so this does not recurse."""
        if value not in self.constants and value not in self._foldable:
            return None
        known = self._small_values
        pending = [value]
        while value not in known:
            current = pending.pop()
            if current in self.constants:
                known[current] = _small_array(self.constants[current])
                continue
            missing = [name for name in _needed_inputs(self.producers[current]) if name not in known]
            if missing:
                pending += [current, *missing]
            else:
                known[current] = self._fold_if_small(current)
        return known[value]

    def _fold_if_small(self, value: str) -> Array | None:
        """Compute a value whose producer's inputs are in ``_small_values``, unless that could be costly."""
        node = self.producers[value]
        if node.operator.sizes and node.op not in _NEVER_GROWING:  # an input sets the output's size, as for Expand
            shape = self.static_shape(value)
            is_cheap = shape is not None and math.prod(shape) <= _MAX_SMALL_ELEMENTS
        else:
            is_cheap = node.effect is not Effect.OTHER and not node.is_compute_bound and bool(self.types.get(value))
        needed = _needed_inputs(node)
        arrays = {name: array for name in needed if (array := self._small_values[name]) is not None}
        if not is_cheap or len(arrays) < len(set(needed)):
            return None
        if node.op == "Identity":
            return arrays[node.inputs[0]]
        inputs = {name: numpy_helper.from_array(array) for name, array in arrays.items()}
        (result,) = self.evaluate([node], inputs, [value]) or [None]
        is_numeric = isinstance(result, np.ndarray) and not result.dtype.hasobject
        return result if is_numeric and result.size <= _MAX_SMALL_ELEMENTS else None

    # Construction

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
        if proto.domain not in ("", "com.microsoft", COMPOSITE) or op in (INPUT, OUTPUT, CARRY):
            op = f"{proto.domain}.{op}"
        outputs = tuple(proto.output[:])  # a slice is faster to iterate than protobuf's container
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
            carries = split_off_carries(node, self.scopes, self.opset, self._names)
        except (LookupError, ValueError) as error:
            raise ModelError(f"the node '{node.name}' does not match its subgraph. Export it again.") from error
        entering = [carry for carry in carries if self.enters_subgraph(carry)]
        leaving = [carry for carry in carries if not self.enters_subgraph(carry)]
        self.nodes[start:] = [node, *entering, *self.nodes[start:], *leaving]


def _needed_inputs(node: Node) -> list[str]:
    """Return the inputs whose values the node reads. CastLike takes only the type of its second input."""
    return node.data_inputs if node.effect is Effect.CAST else [value for value in node.inputs if value]


def _small_array(tensor: TensorProto) -> Array | None:
    if is_on_disk(tensor) or tensor.data_type == TensorProto.STRING:
        return None
    return numpy_helper.to_array(tensor)


def _run(model: bytes, weights_folder: Path | None) -> list[Any]:
    tuning = Tuning(optimise=False, pack=False, concurrent_runs=1)
    try:
        with closing(Session(model, weights_folder, Backend(), tuning)) as session:
            return list(session.run({}).values())
    except AutocastError:  # usually the CPU provider has no kernel for these types, so the values stay unknown
        return []


_run_cached = lru_cache(maxsize=1024)(_run)
