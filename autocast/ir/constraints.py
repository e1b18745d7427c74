"""The type solver: for each node, which FP32 operands change type with it, or why none can."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from autocast.base import syntax
from autocast.base.errors import UsageError
from autocast.base.precision import FLOAT, FLOAT_TYPES
from autocast.ir import operators
from autocast.ir.graph import CARRY, OUTPUT, Graph, Node
from autocast.options import Options
from autocast.runtime.schemas import Signature, signature
from autocast.targets import target as targets


class Constraint(Enum):
    """The type that a node needs one FP32 operand to have."""

    FOLLOWS = auto()  # that of the node
    FP32 = auto()
    LOW = auto()
    ANY = auto()  # whatever it is given, as with Shape


@dataclass(frozen=True)
class Constraints:
    """Operands that are not FP32 tensors have ``None``."""

    inputs: tuple[Constraint | None, ...]
    outputs: tuple[Constraint | None, ...]
    unsupported: str | None = None  # why the node stays FP32 whatever is asked

    @property
    def is_convertible(self) -> bool:
        return Constraint.FOLLOWS in self.inputs or Constraint.FOLLOWS in self.outputs


Solution = Mapping[Node, Constraints]


def solve(graph: Graph, options: Options) -> Solution:
    """Ports for every node that has an FP32 operand, in topological order."""
    plugins = syntax.parse_plugin_types(options.trt_plugins_precision)
    return {
        node: _plugin(graph, node, plugins[node.proto.op_type])
        if node.proto is not None and node.proto.op_type in plugins
        else _solve(graph, node, options)
        for node in graph.nodes
        if graph.floats(node.operands)
    }


def is_low(constraint: Constraint | None, node_is_low: bool) -> bool:
    return constraint is Constraint.LOW or (constraint is Constraint.FOLLOWS and node_is_low)


def signature_of(graph: Graph, node: Node, opset: int | None = None) -> Signature | None:
    assert node.proto is not None
    domain = node.proto.domain
    return signature(domain, node.proto.op_type, opset if opset and not domain else graph.opsets.get(domain, 1))


def _uniform(graph: Graph, node: Node, constraint: Constraint, unsupported: str | None = None) -> Constraints:
    inputs, outputs = (
        tuple(constraint if graph.types.get(value) == FLOAT else None for value in side)
        for side in (node.inputs, node.outputs)
    )
    return Constraints(inputs, outputs, unsupported)


def _plugin(graph: Graph, node: Node, types: syntax.PluginTypes) -> Constraints:
    def side(values: tuple[str, ...], wanted: tuple[str, ...], noun: str) -> tuple[Constraint | None, ...]:
        if len(wanted) not in (1, len(values)):
            raise UsageError(
                f"--trt_plugins_precision: '{node.name}' has {len(values)} {noun}, but {len(wanted)} types "
                "are given. Give one for each."
            )
        return tuple(
            (Constraint.LOW if name in ("fp16", "bf16") else Constraint.FP32)
            if graph.types.get(value) == FLOAT
            else None
            for value, name in zip(values, wanted * len(values), strict=False)
        )

    inputs, outputs = side(node.inputs, types.inputs, "inputs"), side(node.outputs, types.outputs, "outputs")
    return Constraints(
        inputs, outputs, None if Constraint.LOW in inputs + outputs else "--trt_plugins_precision says FP32"
    )


def _solve(graph: Graph, node: Node, options: Options) -> Constraints:
    blocked = options.tensor_block_dict.get(node.proto.op_type) if node.proto is not None else None
    if blocked is not None and signature_of(graph, node) is None:
        return _holding(_uniform(graph, node, Constraint.LOW), blocked)
    if reason := unsupported(graph, node, options, graph.opset):
        return _uniform(graph, node, Constraint.FP32, reason)
    if node.is_boundary:
        return _uniform(graph, node, Constraint.FOLLOWS)
    constraints = _by_type_variable(graph, node, options)
    if blocked and _holding(constraints, blocked) != constraints:
        return _uniform(graph, node, Constraint.FP32, "tensor_block_dict holds one of its tensors")
    return constraints


def _holding(constraints: Constraints, blocked: Mapping[str, tuple[int, ...]]) -> Constraints:
    """The ports, with those that ``tensor_block_dict`` lists in FP32."""
    inputs, outputs = (
        tuple(
            Constraint.FP32 if constraint and i in blocked.get(key, ()) else constraint
            for i, constraint in enumerate(side)
        )
        for key, side in (("inp", constraints.inputs), ("out", constraints.outputs))
    )
    return Constraints(inputs, outputs)


def _interface_obstacle(graph: Graph, node: Node, options: Options, opset: int) -> str | None:
    if node.op == OUTPUT and node.inputs[0] in graph.constants:
        return "it is a constant"
    if options.keep_io_types:
        return "--keep_io_types is given"
    if (cast := signature("", "Cast", opset)) is None or options.precision.schema_type not in cast.types(
        cast.output(0)
    ):
        return f"Cast has no {options.precision.label} form at opset {opset}"
    return None


def unsupported(graph: Graph, node: Node, options: Options, opset: int) -> str | None:
    """Why the node would have no 16-bit form if the model had this opset."""
    if node.proto is None:
        return _interface_obstacle(graph, node, options, opset)
    known, low, op = signature_of(graph, node, opset), options.precision, node.proto.op_type
    if known is None:
        return f"the types that {op} takes are unknown (see --trt_plugins_precision)"
    if node.bodies:
        return f"{op} passes its values on in FP32"
    if any(value and not graph.types.get(value) for value in node.operands):
        return "it works on a sequence, an optional or a value of unknown type"
    if node.op not in operators.CASTS and any(graph.types.get(value) in FLOAT_TYPES[1:] for value in node.operands):
        return "it already has operands of another float type"
    if node.op in operators.SCATTERS and node.attribute("reduction", b"none") != b"none":
        return f"{op} with a reduction has no {low.label} kernel on the CPU, and elsewhere rounds each step"
    main = known.output(0) if graph.floats(node.outputs[:1]) or node.op == CARRY else known.input(0)
    if node.op != CARRY and not graph.floats(node.outputs[:1] + node.inputs[:1]):
        return "its FP32 inputs only steer it"
    if low.schema_type not in known.types(main):
        return f"{op} has no {low.label} form at opset {opset}"
    if lacking := targets.lacking(options.target, node.op if node.op != CARRY else op, known.standard, low, opset):
        return f"{lacking} has no {low.label} kernel for {op} at opset {opset}"
    return None


def _by_type_variable(graph: Graph, node: Node, options: Options) -> Constraints:
    known = signature_of(graph, node)
    assert known is not None
    bound = {known.input(position) for position, value in enumerate(node.inputs) if value}
    settable = node.op in operators.TYPE_ATTRIBUTES or node.op == "ConstantOfShape"

    def constraint(value: str, variable: str, is_free: bool) -> Constraint | None:
        if graph.types.get(value) != FLOAT:
            return None
        return (
            Constraint.FOLLOWS
            if is_free and options.precision.schema_type in known.types(variable)
            else Constraint.FP32
        )

    # Where a runtime's own inference types the output, as for a contrib norm, it copies the input's.
    outputs = tuple(
        constraint(value, known.output(i), known.output(i) in bound or settable or (i == 0 and not known.standard))
        for i, value in enumerate(node.outputs)
    )
    steering = operators.PARAMETERS.get(node.op, ())
    inputs = [constraint(value, known.input(i), i not in steering) for i, value in enumerate(node.inputs)]
    if node.op in operators.SHAPE_READERS or (node.op in operators.CASTS and node.inputs[0] not in graph.constants):
        inputs[0] = inputs[0] and Constraint.ANY
    elif node.op in operators.CASTS and outputs[0] is None:
        inputs[0] = inputs[0] and Constraint.FP32
    return Constraints(tuple(inputs), outputs)
