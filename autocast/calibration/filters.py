"""Holds the results of a model's filters fixed, so that a derived feed costs no more than the user's own.

A filter is an operator such as NonZero or NonMaxSuppression, whose output has a size that depends on the data.
One model gives the filters' results as outputs. A second model takes them as inputs, in place of the filters.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx import ModelProto, NodeProto, ValueInfoProto

from autocast.analysis.dependence import reads_values
from autocast.ir import protos
from autocast.ir.dataflow import downstream, unlabelled
from autocast.ir.graph import Graph


def filters_after(graph: Graph, inputs: Iterable[str]) -> list[NodeProto]:
    """Return the nodes of the main graph that are, or contain, a filter which depends on these inputs."""
    names = set()
    for node in downstream(graph, unlabelled(inputs), reads_values).nodes:
        if node.operator.is_filter:
            outermost = [node, *graph.owners_of(node.scope)][-1]
            names.add(outermost.name)
    return [node for node in graph.proto.graph.node if node.name in names]


def with_results_as_outputs(graph: Graph, nodes: Sequence[NodeProto]) -> ModelProto:
    """Return a copy of the model whose only outputs are the results of these nodes."""
    model = protos.copy_of(graph.proto)
    del model.graph.output[:]
    model.graph.output.extend(_results(graph, nodes))
    return model


def with_results_as_inputs(graph: Graph, nodes: Sequence[NodeProto]) -> Graph:
    """Return a copy of the graph that lacks these nodes, and takes their results as inputs."""
    model = protos.copy_of(graph.proto)
    results = _results(graph, nodes)
    protos.remove_named(model.graph.node, {node.name for node in nodes})
    protos.remove_named(model.graph.value_info, {value.name for value in results})
    model.graph.input.extend(results)
    return Graph(model, graph.weights)


def _results(graph: Graph, nodes: Sequence[NodeProto]) -> list[ValueInfoProto]:
    """Declare the nodes' outputs by type alone, because a declared shape may be wrong."""
    results = []
    for node in nodes:
        for name in filter(None, node.output):
            result = ValueInfoProto(name=name, type=graph.declared.get(name))
            protos.innermost(result.type).tensor_type.ClearField("shape")
            results.append(result)
    return results
