"""Small helpers for ONNX protos: walking nested graphs, and reading declared types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

Dimension = int | str | None  # a size, a symbol, or unknown
DeclaredShape = tuple[Dimension, ...]


def bodies(node: NodeProto) -> list[GraphProto]:
    found = []
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            found.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            found += attribute.graphs
    return found


def scopes(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph, then every graph nested in it."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from scopes(body)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for scope in scopes(model.graph) for node in scope.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for scope in scopes(model.graph):
        yield from scope.initializer
        for node in scope.node:
            yield from (a.t for a in node.attribute if a.type == AttributeProto.TENSOR)


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def opsets(model: ModelProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def remove_attribute(node: NodeProto, name: str) -> None:
    for index in reversed(range(len(node.attribute))):
        if node.attribute[index].name == name:
            del node.attribute[index]


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    remove_attribute(node, name)
    node.attribute.append(helper.make_attribute(name, value))


def declared_shape(declared: TypeProto) -> DeclaredShape | None:
    """``None`` where even the rank is unknown. Some exporters write a free dimension as -1."""
    if not declared.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in declared.tensor_type.shape.dim
    )


def innermost(declared: TypeProto) -> TypeProto:
    """The tensor type inside any sequences and optionals."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name
