"""Prepares an FP32 graph for planning. The result computes the same, in a form that converts better.

The steps are:

1. Unfuse FusedConv and FusedGemm. A model that was saved after ONNX Runtime's optimiser ran has these, and most
   runtimes have no 16-bit kernel for them.
2. Raise the opset where a 16-bit type needs it (``opset.py``).
3. Fold constant arithmetic into the weights (``fold.py``).
4. Make one node of each decomposed norm and GELU (``norms.py``).

A plan names nodes of the prepared graph, so it also lists the rewrites that were made. ``prepare`` chooses them for a
new plan, and ``prepare_as_planned`` repeats those of a stored one.
"""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import onnx

from autocast.arrays import BF16, FLOAT
from autocast.config import Options
from autocast.errors import ModelError
from autocast.graph import protos, save
from autocast.graph.dataflow import outputs_of, upstream
from autocast.graph.editor import Editor, NodeBuilder
from autocast.graph.graph import FIRST_IR_WITH_OVERRIDES, Graph
from autocast.graph.load import read_model
from autocast.graph.node import Node
from autocast.graph.patterns import attention_blocks, decomposed_gelus
from autocast.graph.save import new_fault
from autocast.graph.work import ATTENTION
from autocast.passes import opset
from autocast.passes.fold import Rewrite, Rewriter, channel_arithmetic, constant_subgraphs
from autocast.passes.normalize import normalize
from autocast.passes.norms import norms_and_gelus
from autocast.plan import Plan
from autocast.runtime.fusers import OTHER_MODEL_TYPES, Fuser, require_fusers, run_fuser
from autocast.targets.target import target_of

_FIRST_OPSET_WITH_GELU = 20


class Prepared(NamedTuple):
    graph: Graph
    rewritten: tuple[str, ...]  # the names of the rewrites that were made
    has_new_tensors: bool  # if so, the original's calibration does not cover them


def prepare(graph: Graph, options: Options, apart: Container[str], may_add_tensors: bool) -> Prepared:
    """Return the graph for a new plan. No rewrite touches the nodes that are named in ``apart``."""
    rewriter = Rewriter(lambda rewrite: not any(node.name in apart for node in rewrite.nodes))
    unfused = graph
    if may_add_tensors:
        unfused = _unfuse(graph, rewriter, cache(partial(_pays_to_unfuse, graph, options)))
    raised = opset.raise_where_useful(unfused, options, _opset_for_gelus(unfused, options))
    result = _fold_and_fuse(raised, options, rewriter, changes_weights=not options.no_rescale)
    return Prepared(result, tuple(dict.fromkeys(rewriter.names)), unfused is not graph)


def prepare_as_planned(graph: Graph, plan: Plan) -> Prepared:
    """Return the graph for a stored plan. A rewrite is skipped if it would remove a node that is to be FP32."""
    planned = set(plan.rewritten)

    def is_wanted(rewrite: Rewrite) -> bool:
        removed = (node.name for node in rewrite.nodes if node.name != rewrite.name)
        return rewrite.name in planned and plan.fp32.keys().isdisjoint(removed)

    rewriter = Rewriter(is_wanted)
    fused = graph
    if plan.fuser is not None:
        special = (fuser for fuser in _for_other_model_types(plan.fuser) if str(fuser) in planned)
        fused = fused_by(next(special, Fuser(plan.fuser)), graph)
    unfused = _unfuse(fused, rewriter, lambda op: True)
    raised = opset.at_least(unfused, plan.options.opset)
    result = _fold_and_fuse(raised, plan.options, rewriter, changes_weights=True) if planned else raised
    return Prepared(result, plan.rewritten, unfused is not graph)


def _unfuse(graph: Graph, rewriter: Rewriter, pays: Callable[[str], bool]) -> Graph:
    result = rewriter.run(graph, partial(_fused_activations, pays))
    return graph if result is graph else Graph(normalize(result.proto, graph.weights), graph.weights)


def _fold_and_fuse(graph: Graph, options: Options, rewriter: Rewriter, changes_weights: bool) -> Graph:
    if changes_weights:
        graph = rewriter.run(rewriter.run(graph, constant_subgraphs), channel_arithmetic)
    return rewriter.run(graph, partial(norms_and_gelus, partial(_has_kernel, options)))


def _has_kernel(options: Options, op: str, version: int) -> bool:
    runtimes = target_of(options).runtimes
    return all(runtime.has_kernel(op, options.precision.name, version) for runtime in runtimes)


def _pays_to_unfuse(graph: Graph, options: Options, op: str) -> bool:
    """Whether the target has a 16-bit kernel for the plain Conv or Gemm, and none for the fused operator."""
    versions = [max(graph.opset, options.opset or 0), *opset.harmless_milestones(graph, options)]
    has_plain = any(_has_kernel(options, _UNFUSED_OPS[op], version) for version in versions)
    return has_plain and not _has_kernel(options, f"com.microsoft.{op}", 1)


def _opset_for_gelus(graph: Graph, options: Options) -> int | None:
    """Return the opset of the Gelu operator, if it is needed.

    ONNX Runtime 1.32 does not fuse a decomposed GELU in BF16. TensorRT does, at any opset.
    """
    target = target_of(options)
    is_needed = options.precision == BF16 and not target.includes_tensorrt and not target.stores_only
    return _FIRST_OPSET_WITH_GELU if is_needed and decomposed_gelus(graph) else None


# Unfusing

_UNFUSED_OPS = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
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


def _fused_activations(pays: Callable[[str], bool], graph: Graph) -> Iterator[Rewrite]:
    """Yield a rewrite for each FusedConv and FusedGemm whose operator ``pays`` accepts."""
    for node in graph.nodes:
        if node.op in _UNFUSED_OPS and graph.fp32_among(node.outputs) and pays(node.op):
            activation = node.attribute("activation", b"").decode()
            if not activation or (activation in _ACTIVATIONS and onnx.defs.has(activation, graph.opset)):
                yield Rewrite(node.name, [node], partial(_split_activation, node, activation))


def _split_activation(node: Node, activation: str, editor: Editor) -> None:
    """Replace the node by a plain Conv or Gemm, followed by its Add and its activation."""
    own = {name: value for name, value in node.attributes.items() if not name.startswith("activation")}
    editor.replace(node, _UNFUSED_OPS[node.op], node.inputs[:_SUMMAND], **own)
    add = NodeBuilder(editor, f"{node.outputs[0]}_step").within(node.scope)
    result = editor.detach(node.outputs[0], "product")
    if node.input(_SUMMAND):
        result = add("Add", result, node.inputs[_SUMMAND])

    names = _ACTIVATIONS.get(activation, ())
    parameters = dict(zip(names, node.attribute("activation_params", ()), strict=False))
    for name in names:  # FusedGemm has an attribute for each parameter, where FusedConv has a list
        if f"activation_{name}" in node.attributes:
            parameters[name] = node.attribute(f"activation_{name}")
    if activation == "Clip" and editor.graph.opset >= _FIRST_OPSET_WITH_CLIP_INPUTS:
        add("Clip", result, *map(add.constant, parameters.values()), output=node.outputs[0])
    else:
        add(activation or "Identity", result, output=node.outputs[0], **parameters)


# Fusing with an external library


_BLOCKS_TO_TRY = 2  # a decoder's layer has two kinds of attention, and an encoder's first layer may be unlike the rest


def promising_fusers(library: str, graph: Graph) -> list[Fuser]:
    """Return the ways in which a library may fuse this graph. The list is empty if it has nothing to fuse.

    A fuser's time is quadratic in the number of nodes, and a transformer repeats one layer. So the library is tried on
    the first layers alone. If its default patterns miss the attention there, those of other model types are tried too.
    """
    default, excerpt = Fuser(library), _first_layers(graph)
    if excerpt is None:
        return [default]

    def added_by(fuser: Fuser) -> Counter[str]:
        return contrib_operators(_run(fuser, excerpt)) - contrib_operators(excerpt.proto)

    try:
        added = added_by(default)
    except ModelError:
        return [default]  # the excerpt may be to blame
    found = [default] if added else []
    if added.keys().isdisjoint(ATTENTION):
        for fuser in _for_other_model_types(library):
            with suppress(ModelError):
                if not added_by(fuser).keys().isdisjoint(ATTENTION):
                    return [*found, fuser]
    return found


def contrib_operators(model: onnx.ModelProto) -> Counter[str]:
    """Count the nodes of each operator that is outside ONNX's own domain."""
    return Counter(node.op_type for scope in protos.scopes(model.graph) for node in scope.node if node.domain)


def _for_other_model_types(library: str) -> list[Fuser]:
    return [Fuser(library, model_type) for model_type in OTHER_MODEL_TYPES.get(library, ())]


def _first_layers(graph: Graph) -> Graph | None:
    """Return the part of the graph around its first attention blocks, or ``None`` if the main graph has none."""
    starts = [block[0] for block in attention_blocks(graph) if block[0].scope == 0]
    if len(starts) <= _BLOCKS_TO_TRY:
        return graph if starts else None
    end = starts[_BLOCKS_TO_TRY]
    needed = upstream(graph, outputs_of([end]), lambda node: True).values
    editor = Editor(graph)
    protos.remove_named(editor.proto.graph.output, set(graph.outputs).difference(needed))
    editor.add_output(end.outputs[0], FLOAT)
    for node in graph.nodes:  # the table of embeddings may be larger than all the rest, so an input replaces it
        if node.op == "Gather" and node.inputs[0] in graph.constants and node.inputs[1] in graph.inputs:
            table = graph.constants[node.inputs[0]]
            editor.rewire(node, 0, editor.add_input(table.name, table.data_type, table.dims))
    editor.remove_unread()
    return editor.to_graph()


def _run(fuser: Fuser, graph: Graph) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory(prefix="autocast-") as folder:
        path = Path(folder, "model.onnx")
        save.save(graph.proto, graph.weights, path, external_data=False)
        return run_fuser(fuser.library, path, fuser.model_type)


def fused_by(fuser: Fuser, graph: Graph) -> Graph:
    """Return the graph as an external library fuses it. The library holds all the weights in memory.

    Raises ``ModelError`` if the result is invalid, or has other inputs or outputs than the original.
    """
    require_fusers()
    fused = _run(fuser, graph)
    protos.import_domain(fused, "com.microsoft")  # the transformers optimizer of ONNX Runtime 1.32 leaves it out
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
