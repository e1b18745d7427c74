"""Helpers for raw ONNX protos: walking nested graphs, and reading or changing opsets, attributes and declared types.

The ``onnx`` package's own helpers mostly stop at the main graph. These include the subgraphs of If, Loop and Scan. Code
that only reads a normalized model should use ``Graph`` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, defs, helper

Dimension = int | str | None  # a size, a symbol, or unknown
DeclaredShape = tuple[Dimension, ...]


def bodies(node: NodeProto) -> list[GraphProto]:
    """Return the node's subgraphs."""
    found: list[GraphProto] = []
    if not node.domain and _never_has_bodies(node.op_type):
        return found  # reading every node's attributes would take most of the time of a walk
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            found.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            found += attribute.graphs
    return found


@cache
def _never_has_bodies(standard_op: str) -> bool:
    return defs.has(standard_op) and standard_op not in ("If", "Loop", "Scan", "SequenceMap")


def scopes(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield a graph, and then every graph nested in it."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from scopes(body)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for scope in scopes(model.graph) for node in scope.node)


def defined_names(scope: GraphProto) -> list[str]:
    """Return the values that this graph itself defines. A name that two nodes write is listed twice."""
    given = dict.fromkeys(value.name for value in scope.input)
    given |= dict.fromkeys(tensor.name for tensor in scope.initializer)  # which may be listed as an input too
    return [*given, *(name for node in scope.node for name in node.output if name)]


def consumed_names(node: NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and the values that its subgraphs take from outer scopes."""
    yield from node.input
    for body in bodies(node):
        yield from outer_names(body)


def outer_names(body: GraphProto) -> Iterator[str]:
    """Yield the values that a subgraph takes from outer scopes."""
    local = set(defined_names(body))
    consumed = [value.name for value in body.output]
    consumed += [name for inner in body.node for name in consumed_names(inner)]
    return (name for name in consumed if name not in local)


def all_value_names(graph: GraphProto) -> Iterator[str]:
    """Yield the values that a graph and its subgraphs define."""
    return (name for scope in scopes(graph) for name in defined_names(scope))


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every initializer and tensor attribute, including those of subgraphs."""
    for scope in scopes(model.graph):
        yield from scope.initializer
        for node in scope.node:
            for attribute in node.attribute[:]:  # a list is faster to iterate than protobuf's container
                if attribute.type == AttributeProto.TENSOR:
                    yield attribute.t


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def opsets(model: ModelProto) -> dict[str, int]:
    """Return the opset version of each domain. ONNX's own domain has the key ``""``, however the model spells it."""
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def import_domain(model: ModelProto, domain: str, version: int = 1) -> None:
    """Add the domain to the model's opset imports, unless it is there."""
    if domain not in opsets(model):
        model.opset_import.add(domain=domain, version=version)


def with_unknown_operators_in(domain: str, model: ModelProto, is_known: Callable[[str, int, str], bool]) -> ModelProto:
    """Return a copy whose unknown operators are moved to this domain, so that a checker or a runtime accepts them.

    ``is_known`` takes a node's operator type, opset and domain.
    """
    model = copy_of(model)
    versions = opsets(model)
    for node in all_nodes(model):
        if not is_known(node.op_type, versions.get(node.domain, 1), node.domain):
            node.domain = domain
    import_domain(model, domain)
    return model


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    for candidate in node.attribute:
        if candidate.name == name:
            return helper.get_attribute_value(candidate)
    return default


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    remove_named(node.attribute, [name])
    node.attribute.append(helper.make_attribute(name, value))


def declared_shape(declared: TypeProto) -> DeclaredShape | None:
    """Return a tensor type's shape, or ``None`` if even the rank is unknown."""
    if not declared.tensor_type.HasField("shape"):
        return None
    shape: list[Dimension] = []
    for dim in declared.tensor_type.shape.dim:
        is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0  # some exporters write a dynamic one as -1
        shape.append(dim.dim_value if is_fixed else dim.dim_param or None)
    return tuple(shape)


def forget_symbols(declared: TypeProto, keep: Container[str] = ()) -> None:
    """Drop the names of a shape's dimensions, except those in ``keep``.

    Exporters sometimes wrongly give one name to axes of different sizes. On an output that is harmless.
    But ONNX Runtime lets inner tensors with the same named shape share a buffer.
    """
    for dimension in declared.tensor_type.shape.dim:
        if dimension.dim_param and dimension.dim_param not in keep:
            dimension.ClearField("dim_param")


def forget_shape(declared: TypeProto) -> None:
    if declared.HasField("tensor_type"):
        declared.tensor_type.ClearField("shape")


def innermost(declared: TypeProto) -> TypeProto:
    """Return the tensor type inside any sequences and optionals."""
    kind = declared.WhichOneof("value")
    if kind == "sequence_type":
        return innermost(declared.sequence_type.elem_type)
    if kind == "optional_type":
        return innermost(declared.optional_type.elem_type)
    return declared


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        """Reserve and return ``wanted``, or ``wanted_1``, ``wanted_2`` and so on if it is taken."""
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


# An operator such as ONNX Runtime's BeamSearch finds its subgraphs' inputs and outputs by name. We rename values, so
# the node holds those names in this attribute until the model is written.
INTERFACE_NAMES = "autocast.interface_names"


def rename_values(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename values in a graph and in its subgraphs, wherever they are written, read or declared."""
    for scope in scopes(graph):
        for node in scope.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for listed in (scope.initializer, scope.input, scope.value_info, scope.output):
            for entry in listed:
                entry.name = names.get(entry.name, entry.name)


def remove_named(entries: Any, names: Container[str | None]) -> None:
    """Remove from a repeated protobuf field the entries that have one of these names."""
    for position in reversed(range(len(entries))):
        if entries[position].name in names:
            del entries[position]
