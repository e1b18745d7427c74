"""Prepares an FP32 graph for planning. The result computes the same, with fewer and larger nodes."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Container, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import onnx

from autocast.arrays import BF16
from autocast.config import Options
from autocast.errors import ModelError
from autocast.graph import protos, save
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import FIRST_IR_WITH_OVERRIDES, Graph
from autocast.graph.load import read_model
from autocast.graph.node import Node
from autocast.graph.patterns import spelled_out_gelus
from autocast.graph.save import new_fault
from autocast.passes import opset
from autocast.passes.fold import Rewrite, Rewriter, channel_arithmetic, constant_subgraphs
from autocast.passes.normalize import normalize
from autocast.passes.norms import norms_and_gelus
from autocast.plan import Plan
from autocast.runtime.fusers import require_fusers, run_fuser
from autocast.targets.target import target_of

# Takes apart the operators in which ONNX Runtime's optimiser has joined a product and its activation.
#
# A model that was saved after optimising has them, and most runtimes have no 16-bit kernel for them.

PLAIN_PRODUCTS = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
_SUMMAND = 3  # FusedConv adds this input before the activation
_FIRST_OPSET_WITH_CLIP_INPUTS = 11
# Each activation, with the names of its parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def fused_products(pays: Callable[[str], bool], graph: Graph) -> Iterator[Rewrite]:
    for node in graph.nodes:
        if node.op in PLAIN_PRODUCTS and graph.floats(node.outputs) and pays(node.op):
            activation = node.attribute("activation", b"").decode()
            if not activation or (activation in _ACTIVATIONS and onnx.defs.has(activation, graph.opset)):
                yield Rewrite(node.name, [node], partial(_split_activation, node, activation))


def _split_activation(node: Node, activation: str, editor: Editor) -> None:
    own = {name: value for name, value in node.attributes.items() if not name.startswith("activation")}
    editor.replace(node, PLAIN_PRODUCTS[node.op], node.inputs[:_SUMMAND], **own)
    add = NodeBuilder(editor, f"{node.outputs[0]}_step").within(node.scope)
    result = editor.detach(node.outputs[0], "product")
    if node.input(_SUMMAND):
        result = add("Add", result, node.inputs[_SUMMAND])

    names = _ACTIVATIONS.get(activation, ())
    parameters = dict(zip(names, node.attribute("activation_params", ()), strict=False))
    parameters |= {
        name: node.attribute(f"activation_{name}") for name in names if f"activation_{name}" in node.attributes
    }
    if activation == "Clip" and editor.graph.opset >= _FIRST_OPSET_WITH_CLIP_INPUTS:
        add("Clip", result, *map(add.constant, parameters.values()), output=node.outputs[0])
    else:
        add(activation or "Identity", result, output=node.outputs[0], **parameters)


# Has a library fuse the graph, and checks that the result is a valid model with the same interface.

_CONTRIB = "com.microsoft"


def fused_by(fuser: str, graph: Graph) -> Graph:
    """Return the fused graph, or raise ``ModelError``. The fuser holds all the weights in memory."""
    require_fusers()
    with tempfile.TemporaryDirectory(prefix="autocast-") as folder:
        path = Path(folder, "model.onnx")
        save.save(graph.proto, graph.weights, path, external_data=False)
        fused = run_fuser(fuser, path)
    if _CONTRIB not in protos.opsets(fused):
        fused.opset_import.add(domain=_CONTRIB, version=1)  # ONNX Runtime's fuser leaves it out
    for side in ("input", "output"):
        wanted = [value for value in getattr(graph.proto.graph, side) if value.name in graph.inputs + graph.outputs]
        found = {value.name: value.type.tensor_type.elem_type for value in getattr(fused.graph, side)}
        if any(found.get(value.name) != value.type.tensor_type.elem_type for value in wanted):
            raise ModelError(f"it changes the model's {side}s")
        del getattr(fused.graph, side)[:]
        getattr(fused.graph, side).extend(wanted)
    fused.producer_name, fused.producer_version = graph.proto.producer_name, graph.proto.producer_version
    fused.ir_version = max(fused.ir_version, FIRST_IR_WITH_OVERRIDES)

    result = Graph(normalize(read_model(fused, graph.weights), graph.weights), graph.weights)
    fault = new_fault(result.proto, graph.proto)
    if fault:
        raise ModelError(f"it writes an invalid model: {fault}")
    return result


# Prepares an FP32 graph for planning. The result computes the same, with fewer and larger nodes.

_FIRST_OPSET_WITH_GELU = 20


class Prepared(NamedTuple):
    graph: Graph
    rewritten: tuple[str, ...]
    has_new_tensors: bool  # whose ranges the original's statistics do not hold


def prepare(graph: Graph, options: Options, apart: Container[str], may_add_tensors: bool) -> Prepared:
    """The graph for a new plan. The nodes in ``apart`` stay as they are."""
    rewriter = Rewriter(lambda rewrite: not any(node.name in apart for node in rewrite.nodes))
    taken_apart = graph
    if may_add_tensors:
        taken_apart = _take_apart(graph, rewriter, cache(partial(_pays_to_take_apart, graph, options)))
    raised = opset.raise_where_useful(taken_apart, options, _opset_for_gelus(taken_apart, options))
    result = _fold_and_join(raised, options, rewriter, changes_weights=not options.no_rescale)
    return Prepared(result, tuple(dict.fromkeys(rewriter.names)), taken_apart is not graph)


def prepare_as_planned(graph: Graph, plan: Plan) -> Prepared:
    """The graph that the plan speaks of. A rewrite is left out if the plan lists a node that it would remove."""
    planned = set(plan.rewritten)

    def is_wanted(rewrite: Rewrite) -> bool:
        removed = (node.name for node in rewrite.nodes if node.name != rewrite.name)
        return rewrite.name in planned and plan.fp32.keys().isdisjoint(removed)

    rewriter = Rewriter(is_wanted)
    fused = graph
    if plan.fuser is not None:
        fused = fused_by(plan.fuser, graph)
    taken_apart = _take_apart(fused, rewriter, lambda op: True)
    raised = opset.at_least(taken_apart, plan.options.opset)
    result = _fold_and_join(raised, plan.options, rewriter, changes_weights=True) if planned else raised
    return Prepared(result, plan.rewritten, taken_apart is not graph)


def _take_apart(graph: Graph, rewriter: Rewriter, pays: Callable[[str], bool]) -> Graph:
    result = rewriter.run(graph, partial(fused_products, pays))
    return graph if result is graph else Graph(normalize(result.proto, graph.weights), graph.weights)


def _fold_and_join(graph: Graph, options: Options, rewriter: Rewriter, changes_weights: bool) -> Graph:
    if changes_weights:
        graph = rewriter.run(rewriter.run(graph, constant_subgraphs), channel_arithmetic)
    return rewriter.run(graph, partial(norms_and_gelus, partial(_has_kernel, options)))


def _has_kernel(options: Options, op: str, version: int) -> bool:
    runtimes = target_of(options).runtimes
    return all(runtime.has_kernel(op, options.precision.name, version) for runtime in runtimes)


def _pays_to_take_apart(graph: Graph, options: Options, op: str) -> bool:
    """Whether the plain product can be 16-bit, where the fused one cannot."""
    versions = [max(graph.opset, options.opset or 0), *opset.harmless_milestones(graph, options)]
    has_plain = any(_has_kernel(options, PLAIN_PRODUCTS[op], version) for version in versions)
    return has_plain and not _has_kernel(options, f"com.microsoft.{op}", 1)


def _opset_for_gelus(graph: Graph, options: Options) -> int | None:
    """ONNX Runtime fuses no GELU in BF16, so there it needs the operator. TensorRT needs no opset for that."""
    is_needed = options.precision == BF16 and not target_of(options).includes_tensorrt
    return _FIRST_OPSET_WITH_GELU if is_needed and spelled_out_gelus(graph) else None
