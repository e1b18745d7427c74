"""Type constraints: for each node, which FP32 operands change type with it, or why the node cannot be 16-bit.

Converting a node does not convert all its operands. A 16-bit Resize still takes FP32 scales, and Shape reads any type.
Some nodes cannot be converted at all, because the schema lacks the type at the model's opset, or the target runtime has
no kernel. With ``--target cpu`` only a node's weights change type with it, and the node itself computes in FP32.

This module derives all that from the operator schemas, the target's kernel table, and the user's options for plugins.
The planner uses the result to know what it may choose, and ``passes/casts.py`` to know where a Cast is needed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from autocast import parsing
from autocast.arrays import DOUBLE, FLOAT, FORMATS, LOW_TYPES, Format
from autocast.config import Options
from autocast.errors import UsageError
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import CARRY, OUTPUT, QUANTIZING, SCALE, Effect
from autocast.runtime.providers import Signature, signature

_OPSET_OF_COMPOSITES = 23  # the first that has LayerNormalization, Gelu and RMSNormalization
_FEWEST_TO_STORE = 64  # elements. A Cast takes about 128 bytes of the file, which a smaller weight does not save


class Constraint(Enum):
    """The type that a node needs one FP32 operand to have."""

    FOLLOWS = auto()  # the precision that the plan gives to the node
    FP32 = auto()
    LOW = auto()  # 16 bits, whatever the plan says
    ANY = auto()  # whatever it is given, as with Shape


@dataclass(frozen=True)
class Constraints:
    """One constraint for each operand of a node. Operands that are not FP32 tensors have ``None``."""

    inputs: tuple[Constraint | None, ...]
    outputs: tuple[Constraint | None, ...]
    unsupported: str | None = None  # why the node stays FP32 whatever is asked

    @property
    def operands(self) -> tuple[Constraint | None, ...]:
        return self.inputs + self.outputs

    @property
    def is_convertible(self) -> bool:
        return Constraint.FOLLOWS in self.inputs or Constraint.FOLLOWS in self.outputs


class Kernels(Protocol):
    """What the constraints need to know of a target. ``targets/`` lies above this layer, so it cannot be imported."""

    @property
    def stores_only(self) -> bool:
        """Whether only the weights become 16-bit."""

    def missing_kernel(self, node: Node, op: str, is_standard: bool, precision: Format, opset: int) -> str | None:
        """Return the title of a runtime that has no 16-bit kernel for the operator, if there is one."""


NodeConstraints = Mapping[Node, Constraints]


def type_constraints(graph: Graph, options: Options, target: Kernels) -> NodeConstraints:
    """Return the constraints of every node that has an FP32 operand, in topological order."""
    plugins = parsing.parse_plugin_types(options.trt_plugins_precision)
    solution = {}
    for node in graph.nodes:
        if not graph.fp32_among(node.operands):
            continue
        if target.stores_only:
            solution[node] = _of_weights(graph, node, options, target)
        elif node.proto is not None and node.proto.op_type in plugins:
            solution[node] = _of_plugin(graph, node, plugins[node.proto.op_type])
        else:
            solution[node] = _of_node(graph, node, options, target)
    return solution


def is_low(constraint: Constraint | None, node_is_low: bool) -> bool:
    """Whether an operand with this constraint is 16-bit."""
    return constraint is Constraint.LOW or (constraint is Constraint.FOLLOWS and node_is_low)


def signature_of(graph: Graph, node: Node, opset: int | None = None) -> Signature | None:
    """Return the node's schema at the given opset, by default the model's. A plugin has none."""
    assert node.proto is not None
    if node.is_composite:
        return signature("", node.op, _OPSET_OF_COMPOSITES)
    domain = node.proto.domain
    if domain or opset is None:
        opset = graph.opsets.get(domain, 1)
    return signature(domain, node.proto.op_type, opset)


def unsupported_reason(graph: Graph, node: Node, options: Options, target: Kernels, opset: int) -> str | None:
    """Return why the node could not be 16-bit if the model had this opset, or ``None`` if it could."""
    if target.stores_only:
        has_weights = any(_is_storable(graph, value, options) for value in node.inputs)
        return _why_no_cast(options, opset) if has_weights else "--target cpu computes in FP32"
    if node.proto is None:
        return _why_interface_stays(graph, node, options, opset)
    if node.is_tensorrt_quantizer:
        return None
    op, precision = node.proto.op_type, options.precision
    schema = signature_of(graph, node, opset)
    if node.is_composite:  # a composite operator can be 16-bit wherever Mul can
        op, schema = "Mul", signature("", "Mul", opset)
    types = [graph.types.get(value) for value in node.operands if value]
    if schema is None:
        return f"the types that {op} takes are unknown (see --trt_plugins_precision)"
    if node.bodies:
        return f"{op} passes its values on in FP32"
    if not all(types):
        return "it works on a sequence, an optional or a value of unknown type"
    if node.effect is not Effect.CAST and not {DOUBLE, *LOW_TYPES}.isdisjoint(types):
        return "it already has operands of another float type"
    if node.effect is Effect.SCATTER and node.attribute("reduction", b"none") != b"none":
        return f"{op} with a reduction has no {precision.label} kernel on the CPU, and elsewhere rounds each step"

    if node.op == CARRY or graph.fp32_among(node.outputs[:1]):
        main_variable = schema.output(0)
    elif graph.fp32_among(node.inputs[:1]):
        main_variable = schema.input(0)
    else:
        return "its only FP32 inputs are parameters"
    if precision.schema_type not in schema.types(main_variable):
        return f"{op} has no {precision.label} form at opset {opset}"
    kernel = op if node.op == CARRY or node.is_composite else node.op
    runtime = target.missing_kernel(node, kernel, schema.standard, precision, opset)
    if runtime is not None:
        return f"{runtime} has no {precision.label} kernel for {op} at opset {opset}"
    return None


def _why_interface_stays(graph: Graph, node: Node, options: Options, opset: int) -> str | None:
    """Return why an Input or Output node must stay FP32, if it must."""
    if node.op == OUTPUT and node.inputs[0] in graph.constants:
        return "it is a constant"
    if options.keep_io_types:
        return "--keep_io_types is given"
    return _why_no_cast(options, opset)


def _why_no_cast(options: Options, opset: int) -> str | None:
    cast = signature("", "Cast", opset)
    if cast is None or options.precision.schema_type not in cast.types(cast.output(0)):
        return f"Cast has no {options.precision.label} form at opset {opset}"
    return None


def _is_storable(graph: Graph, value: str, options: Options) -> bool:
    """Whether the value is a weight that may be stored in 16 bits for FP32 nodes. A Q/DQ scale must stay a constant."""
    if value not in graph.constants or graph.types[value] != FLOAT:
        return False
    tensor, limit = graph.constants[value], options.init_conversion_max_bytes
    if math.prod(tensor.dims) < _FEWEST_TO_STORE or (limit is not None and graph.weights.length(tensor) > limit):
        return False
    uses = graph.uses(value)
    return not any(node.op == OUTPUT or (node.effect in QUANTIZING and position == SCALE) for node, position in uses)


def _of_weights(graph: Graph, node: Node, options: Options, target: Kernels) -> Constraints:
    """Return the constraints of a node that computes in FP32, and that only its weights follow."""
    reason = unsupported_reason(graph, node, options, target, graph.opset)
    if reason is not None:
        return _uniform(graph, node, Constraint.FP32, reason)
    inputs = [Constraint.FOLLOWS if _is_storable(graph, value, options) else Constraint.FP32 for value in node.inputs]
    return _for_floats(graph, node, inputs, [Constraint.FP32] * len(node.outputs))


def _of_node(graph: Graph, node: Node, options: Options, target: Kernels) -> Constraints:
    blocked = None if node.proto is None else options.tensor_block_dict.get(node.proto.op_type)
    if blocked is not None and signature_of(graph, node) is None:
        return _with_blocked_in_fp32(_uniform(graph, node, Constraint.LOW), blocked)
    reason = unsupported_reason(graph, node, options, target, graph.opset)
    if reason is not None:
        return _uniform(graph, node, Constraint.FP32, reason)
    if node.is_boundary or node.is_tensorrt_quantizer:
        return _uniform(graph, node, Constraint.FOLLOWS)
    constraints = _from_schema(graph, node, options.precision)
    if blocked and _with_blocked_in_fp32(constraints, blocked) != constraints:
        return _uniform(graph, node, Constraint.FP32, "tensor_block_dict holds one of its tensors")
    return constraints


def _for_floats(
    graph: Graph, node: Node, inputs: Sequence[Constraint], outputs: Sequence[Constraint], reason: str | None = None
) -> Constraints:
    """Return the given constraints, with ``None`` for the operands that are not FP32 tensors."""
    pairs = zip(node.operands, [*inputs, *outputs], strict=True)
    kept = tuple(constraint if graph.types.get(value) == FLOAT else None for value, constraint in pairs)
    return Constraints(kept[: len(inputs)], kept[len(inputs) :], reason)


def _uniform(graph: Graph, node: Node, constraint: Constraint, reason: str | None = None) -> Constraints:
    return _for_floats(graph, node, [constraint] * len(node.inputs), [constraint] * len(node.outputs), reason)


def _from_schema(graph: Graph, node: Node, precision: Format) -> Constraints:
    """Return the constraints of a convertible node. An operand follows it if its type variable allows 16 bits."""
    schema = signature_of(graph, node)
    assert schema is not None

    def constraint(variable: str, may_change: bool) -> Constraint:
        if may_change and precision.schema_type in schema.types(variable):
            return Constraint.FOLLOWS
        return Constraint.FP32

    inputs = [constraint(schema.input(i), i not in node.operator.parameters) for i in range(len(node.inputs))]

    input_variables = {schema.input(position) for position, value in enumerate(node.inputs) if value}
    has_type_attribute = node.operator.type_attribute is not None or node.op == "ConstantOfShape"
    outputs = []
    for position in range(len(node.outputs)):
        variable = schema.output(position)
        # Where a runtime's own inference types the output, as for a contrib norm, it copies the input's type.
        is_inferred = not schema.standard and position in (0, *node.operator.states.values())
        copies_input = variable in input_variables or is_inferred
        outputs.append(constraint(variable, copies_input or has_type_attribute))

    is_cast = node.effect is Effect.CAST
    if node.effect is Effect.SHAPE or (is_cast and node.inputs[0] not in graph.constants):
        inputs[0] = Constraint.ANY
    elif is_cast and not graph.fp32_among(node.outputs):
        inputs[0] = Constraint.FP32  # rounding a constant first would change what it is cast to
    return _for_floats(graph, node, inputs, outputs)


def _with_blocked_in_fp32(constraints: Constraints, blocked: Mapping[str, tuple[int, ...]]) -> Constraints:
    """Return the constraints with the operands that ``tensor_block_dict`` lists set to FP32."""
    inputs, outputs = list(constraints.inputs), list(constraints.outputs)
    for key, side in (("inp", inputs), ("out", outputs)):
        for position in blocked.get(key, ()):
            if position < len(side) and side[position] is not None:
                side[position] = Constraint.FP32
    return Constraints(tuple(inputs), tuple(outputs))


def _of_plugin(graph: Graph, node: Node, types: parsing.PluginTypes) -> Constraints:
    """Return the constraints that ``--trt_plugins_precision`` states for a plugin."""

    def side(values: Sequence[str], type_names: Sequence[str], noun: str) -> list[Constraint]:
        if len(type_names) == 1:
            type_names = [type_names[0]] * len(values)
        if len(type_names) != len(values):
            raise UsageError(
                f"--trt_plugins_precision: '{node.name}' has {len(values)} {noun}, but {len(type_names)} types "
                "are given. Give one for each."
            )
        return [Constraint.LOW if name in FORMATS else Constraint.FP32 for name in type_names]

    inputs = side(node.inputs, types.inputs, "inputs")
    outputs = side(node.outputs, types.outputs, "outputs")
    constraints = _for_floats(graph, node, inputs, outputs)
    if Constraint.LOW in constraints.operands:
        return constraints
    return _for_floats(graph, node, inputs, outputs, "--trt_plugins_precision says FP32")
