"""Small helpers for ONNX protos: walking nested graphs, and reading declared types."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from functools import cache
from typing import Any

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    defs,
    helper,
)

Dimension = int | str | None  # a size, a symbol, or unknown
DeclaredShape = tuple[Dimension, ...]


def bodies(node: NodeProto) -> list[GraphProto]:
    """The node's subgraphs."""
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
    """A graph, then every graph nested in it."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from scopes(body)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for scope in scopes(model.graph) for node in scope.node)


def inputs_and_initializers(scope: GraphProto) -> list[str]:
    """Their names, each once: an initializer may be listed as an input too."""
    inputs = [value.name for value in scope.input]
    initializers = [tensor.name for tensor in scope.initializer]
    return list(dict.fromkeys(inputs + initializers))


def defined_names(scope: GraphProto) -> list[str]:
    """The values that this scope itself defines. A name that two nodes write is listed twice."""
    outputs = [name for node in scope.node for name in node.output if name]
    return inputs_and_initializers(scope) + outputs


def all_value_names(graph: GraphProto) -> Iterator[str]:
    """The values that a graph defines, those in subgraphs too."""
    return (name for scope in scopes(graph) for name in defined_names(scope))


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every initializer and tensor attribute, those in subgraphs too."""
    for scope in scopes(model.graph):
        yield from scope.initializer
        for node in scope.node:
            for attribute in node.attribute[:]:  # a list is quicker to walk than protobuf's container
                if attribute.type == AttributeProto.TENSOR:
                    yield attribute.t


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def opsets(model: ModelProto) -> dict[str, int]:
    """The opset version of each domain. ONNX's own domain has the key ``""``, however the model spells it."""
    versions = {}
    for entry in model.opset_import:
        domain = "" if entry.domain == "ai.onnx" else entry.domain
        versions[domain] = entry.version
    return versions


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    for candidate in node.attribute:
        if candidate.name == name:
            return helper.get_attribute_value(candidate)
    return default


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    remove_named(node.attribute, [name])
    node.attribute.append(helper.make_attribute(name, value))


def declared_shape(declared: TypeProto) -> DeclaredShape | None:
    """A tensor type's shape, or ``None`` where even the rank is unknown."""
    if not declared.tensor_type.HasField("shape"):
        return None
    return tuple(map(_dimension, declared.tensor_type.shape.dim))


def _dimension(dim: TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value") and dim.dim_value >= 0:  # some exporters write a dynamic dimension as -1
        return dim.dim_value
    return dim.dim_param or None


def forget_symbols(declared: TypeProto) -> None:
    """Drop the names of a shape's dimensions.

    Exporters give one name to axes of different sizes. On an output that is harmless, but ONNX Runtime lets
    inner tensors with the same named shape share a buffer.
    """
    for dimension in declared.tensor_type.shape.dim:
        if dimension.dim_param:
            dimension.ClearField("dim_param")


def innermost(declared: TypeProto) -> TypeProto:
    """The tensor type inside any sequences and optionals."""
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


def remove_named(entries: Any, names: Container[str | None]) -> None:
    for position in reversed(range(len(entries))):
        if entries[position].name in names:
            del entries[position]
