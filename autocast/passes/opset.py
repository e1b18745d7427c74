"""Raises a model's opset where 16-bit types need a later one, and only where that breaks nothing.

Many operators accept a 16-bit type only from some opset on: a BF16 Conv needs opset 22, for example. But raising the
opset has two risks. ONNX's version converter changes what a few operators compute, and a runtime may lack kernels at
the new opset: ONNX Runtime 1.32 has no CUDA MaxPool from opset 22 on, and silently runs it on the CPU.

So this module tries a few milestone opsets, counts the important nodes that each would make convertible, and takes the
best one that has neither risk. If a risk stands in the way, a warning tells the user what to do.
"""

from __future__ import annotations

from functools import partial

import onnx.defs
import onnx.version_converter
from onnx import ModelProto, helper

from autocast.arrays import FP16
from autocast.config import Options
from autocast.errors import ModelError, UsageError, brief, counted, listing
from autocast.graph import constraints, protos
from autocast.graph.graph import FIRST_IR_WITH_OVERRIDES, Graph
from autocast.graph.node import Node
from autocast.graph.operators import COMPUTE_BOUND, QUANTIZING, Effect
from autocast.log import logger, warn
from autocast.passes.normalize import normalize
from autocast.targets.target import target_of

# The opsets that brought BF16, Q/DQ with 16-bit scales, and BF16 convolutions.
_MILESTONES = (13, 19, 22)
_WORTH_RAISING_FOR = COMPUTE_BOUND | QUANTIZING | {Effect.INTERFACE}
_FIRST_IR_WITH_BF16 = 4
_SET_ASIDE = "autocast.set_aside"
# The version converter of onnx 1.21 to 1.24 changes what these operators compute when it raises them to these opsets.
_BROKEN_AT = {"GroupNormalization": 21, "Scan": 9}
if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):  # Resize: https://github.com/onnx/onnx/issues/8480
    _BROKEN_AT |= {"Resize": 11, "Upsample": 11, "Hardmax": 13}


def at_least(graph: Graph, opset: int | None) -> Graph:
    """Return the graph raised to this opset, or the graph itself if its opset is not lower."""
    if opset is None or opset <= graph.opset:
        return graph
    newest = onnx.defs.onnx_opset_version()
    if opset > newest:
        raise UsageError(f"--opset {opset} does not exist: the newest that the installed onnx knows is {newest}.")
    # The converter stops at operators that only a runtime knows, unless they have a custom domain.
    source = protos.with_unknown_operators_in(
        _SET_ASIDE, graph.proto, lambda op, version, domain: bool(domain) or onnx.defs.has(op, version)
    )
    try:
        converted = onnx.version_converter.convert_version(source, opset)
    except Exception as error:  # the C++ converter raises several unrelated types
        raise ModelError(
            f"ONNX cannot raise the model from opset {graph.opset} to {opset}: {brief(error)}. "
            f"Export it at opset {opset}."
        ) from error
    model = _with_nodes_of(converted, graph, opset)
    return Graph(normalize(model, graph.weights), graph.weights)


def _with_nodes_of(converted: ModelProto, graph: Graph, opset: int) -> ModelProto:
    """Return the original model with the converter's nodes. The converter drops metadata and edits the interface."""
    model = protos.copy_of(graph.proto)
    originals = {node.name: node for node in protos.all_nodes(graph.proto)}
    for node in protos.all_nodes(converted):
        if node.domain == _SET_ASIDE:
            node.ClearField("domain")
        if node.name in originals and not node.metadata_props:
            node.metadata_props.extend(originals[node.name].metadata_props)
    del model.graph.node[:]
    model.graph.node.extend(converted.graph.node)
    known = {tensor.name for tensor in model.graph.initializer}
    model.graph.initializer.extend(t for t in converted.graph.initializer if t.name not in known)
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = opset
    return _at_ir_version(model, graph, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))


def with_an_ir_for_bf16(graph: Graph) -> Graph:
    """Return the graph at an IR version that has the type BFLOAT16."""
    if graph.proto.ir_version >= _FIRST_IR_WITH_BF16:
        return graph
    return Graph(_at_ir_version(protos.copy_of(graph.proto), graph, _FIRST_IR_WITH_BF16), graph.weights)


def _at_ir_version(model: ModelProto, graph: Graph, least: int) -> ModelProto:
    """Raise the IR version in place.

    Before IR 4 every weight is listed as an input. From IR 4 on that would make it overridable, so those entries go.
    """
    model.ir_version = max(model.ir_version, least)
    if model.ir_version >= FIRST_IR_WITH_OVERRIDES:
        protos.remove_named(model.graph.input, {value.name for value in model.graph.input} - set(graph.inputs))
    return model


def _is_misconverted(graph: Graph, node: Node, opset: int) -> bool:
    """Whether ONNX's converter changes what the node computes on the way to this opset."""
    if graph.opset < _BROKEN_AT.get(node.op, 0) <= opset or node.has_custom_bodies:  # it skips such subgraphs
        return True
    if node.op == "Resize" and graph.opset < 11 and node.attribute("mode", b"nearest") == b"nearest":
        # Up to onnx 1.24 at least, a nearest Resize that shrinks rounds the other way after conversion.
        # See https://github.com/onnx/onnx/issues/3326.
        scales = graph.small_constant(node.inputs[1])
        return scales is None or bool(scales.min() < 1)
    return False


def _change_of_meaning(graph: Graph, opset: int) -> str | None:
    changed = [node.name for node in graph.nodes if _is_misconverted(graph, node, opset)]
    if not changed:
        return None
    return f"ONNX's converter may change what {listing(changed)} computes. Export the model at opset {opset}"


def _harm(graph: Graph, options: Options, opset: int) -> str | None:
    """Return the end of a warning that says what raising the graph to this opset would break, if anything."""
    change = _change_of_meaning(graph, opset)
    target = target_of(options)
    ops = dict.fromkeys(node.op for node in graph.nodes)
    losers = {op: title for op in ops if (title := target.losing_kernel(op, graph.opset, opset))}
    if change or not losers:
        return change
    runtimes = " or ".join(dict.fromkeys(losers.values()))
    fix = f"Name another --target, or pass --opset {opset} to accept that"
    return f"{listing(losers)} would have no kernel on {runtimes}. {fix}"


def harmless_milestones(graph: Graph, options: Options) -> list[int]:
    """Return the later milestone opsets to which the graph can safely be raised."""
    return [opset for opset in _MILESTONES if opset > graph.opset and not _harm(graph, options, opset)]


def _lacks_fp16(graph: Graph, node: Node, options: Options) -> bool:
    """Whether the target has an FP16 kernel from the first milestone on, as for Clip, but not at the model's opset."""
    runtimes = target_of(options).runtimes if options.precision == FP16 else ()
    has_kernel = [partial(runtime.has_kernel, node.op, FP16.name) for runtime in runtimes]
    return any(has(_MILESTONES[0]) and not has(graph.opset) for has in has_kernel)


def _best_opset(graph: Graph, options: Options) -> int:
    """Return the harmless opset that lets the most compute-bound operators and Q/DQ nodes be 16-bit."""
    target = target_of(options)
    floats = [node for node in graph.nodes if graph.fp32_among(node.operands)]
    wanted = [node for node in floats if node.effect in _WORTH_RAISING_FOR or _lacks_fp16(graph, node, options)]

    def count_unsupported(opset: int) -> int:
        return sum(constraints.unsupported_reason(graph, node, options, target, opset) is not None for node in wanted)

    best = graph.opset
    fewest = count_unsupported(best)
    for opset in _MILESTONES:
        if opset <= graph.opset or not fewest:
            continue
        gained = fewest - count_unsupported(opset)
        if gained <= 0:
            continue
        harm = _harm(graph, options, opset)
        if harm:
            warn(f"{counted(gained, 'more node')} could be {options.precision.label} at opset {opset}, where {harm}.")
        else:
            best = opset
            fewest -= gained
    return best


def raise_where_useful(graph: Graph, options: Options, wanted: int | None = None) -> Graph:
    """Return the graph at the user's opset, or at a later one that lets more important nodes be 16-bit.

    The graph is also raised to ``wanted``, if that does no harm.
    """
    if options.opset and options.opset > graph.opset and (harm := _change_of_meaning(graph, options.opset)):
        warn(f"With --opset {options.opset}, {harm}.")
    if options.opset and options.opset < graph.opset:
        warn(f"--opset {options.opset} is below the model's {graph.opset}, which is kept: an opset is never lowered.")
    graph = at_least(graph, options.opset)

    best = _best_opset(graph, options)
    if wanted is not None and wanted > best and not _harm(graph, options, wanted):
        best = wanted
    if best == graph.opset:
        return graph
    try:
        raised = at_least(graph, best)
    except ModelError as error:
        warn(f"{error} Until then, the nodes that need it stay FP32.")
        return graph
    logger.info("Raised the opset from %d to %d, which %s needs here.", graph.opset, best, options.precision.label)
    return raised
