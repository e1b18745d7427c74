"""Checks the real converted model, for the faults that emulation cannot see.

Emulation runs another graph, so it says nothing about what a runtime makes of the real one. Three checks cover that:

- The *load check* runs one feed in ONNX Runtime with the default options, whose optimiser and memory planner may
  refuse a valid mixed-precision model, crash on it, or change its results.
- The *build check* builds a TensorRT engine, for ``--check_build``.
- The *mask check* tries the result of ``--fuse`` on attention masks of patterns that the calibration data lacks.

A refusal is no matter of accuracy, so the search is not asked to fix it. ``repair`` finds the nodes that cause it, by
bisection, and keeps them in FP32.
"""

from __future__ import annotations

import bisect
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper

from autocast.arrays import BFLOAT16, FLOAT, FLOAT16, Feed, Outputs
from autocast.errors import ModelError, NoKernelError, RunError, listing
from autocast.graph import protos, save
from autocast.graph.dataflow import reads_values, unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.load import read_as_written
from autocast.graph.node import Node
from autocast.graph.operators import COMPUTE_BOUND, operator
from autocast.graph.sessions import on_runtime
from autocast.graph.weights import Array, Weights
from autocast.log import logger, warn
from autocast.passes.apply import apply
from autocast.passes.retype import with_fp32_interface
from autocast.plan import Heading, Plan, Reason
from autocast.rules.planner import Planner
from autocast.runtime.session import run_isolated
from autocast.runtime.tensorrt import Build, EngineBuilder, Profile
from autocast.system import release_freed_memory
from autocast.verify.emulation import emulate, with_fixed_draws
from autocast.verify.judge import Judge
from autocast.verify.pieces import members
from autocast.verify.reference import runnable_part
from autocast.verify.statistic import relative_error
from autocast.verify.verdict import Verdict
from autocast.verify.verifier import Verifier

_MOST_BYTES_TO_READ = 32 << 20  # of weights that the load check lets ONNX Runtime copy into memory
_MIN_OPTIMISER_ERROR = 0.01  # a smaller relative error may come from other kernels, or from another order of sums
_CLEARLY_WORSE = 4  # the optimiser is blamed for an error this many times larger than without it
_ADDITIVE_MASK = -10_000  # what BERT adds to the score of a hidden token

# The load check


class LoadCheck(NamedTuple):
    """How one run of the real model ended."""

    failure: str | None = None  # in ONNX Runtime's own words
    why_skipped: str | None = None
    outputs: Outputs | None = None


def load_check(converted: Graph, original: Graph, feed: Feed, as_written: bool = False) -> LoadCheck:
    """Run one feed through the real model, with ONNX Runtime's default options, in a process that may crash.

    ``as_written`` loads the user's own file, because normalizing a graph fixes faults such as stale types.
    """
    try:
        return LoadCheck(outputs=_run(converted, feed, as_written=as_written))
    except (ModelError, RunError) as error:
        if isinstance(error, NoKernelError) and _try_to_run(converted, feed, optimise=False) is None:
            return LoadCheck(why_skipped="the CPU provider has no kernels for its types")
        if _try_to_run(original, feed, optimise=True) is None:
            return LoadCheck(why_skipped="the original does not run with default options either")
        return LoadCheck(failure=str(error).rstrip("."))


def with_last_checks(verifier: Verifier, converted: Graph, verdict: Verdict, as_written: bool = False) -> Verdict:
    """Return the verdict, with any failure of the real model added to it."""
    if verdict.run_failure:
        return verdict
    release_freed_memory()
    check = _load_and_compare(verifier, converted, as_written)
    return replace(verdict, run_failure=check.failure, why_not_loaded=check.why_skipped)


def run_failure(verifier: Verifier, converted: Graph, failed: Verdict) -> str | None:
    """Return the runtime's own words, if the model fails to load or to run as the model of that verdict did."""
    if not failed.outputs:  # that model did not get through the feeds
        verdict = verifier.on(failed.worst_first[:1]).verify(converted)
        if verdict.run_failure:
            return verdict.run_failure
    return _load_and_compare(verifier, converted).failure


def _load_and_compare(verifier: Verifier, converted: Graph, as_written: bool = False) -> LoadCheck:
    """Do the load check, and also fail a model whose outputs ONNX Runtime's default optimisations spoil.

    The optimiser is to blame if neither the unoptimised model nor the optimised original has such an error.
    """
    reference, criteria = verifier.reference, verifier.criteria
    (index,) = verifier.sample(1)
    converted = runnable_part(converted, reference.missing)
    check = load_check(converted, reference.graph, reference.feeds[index], as_written)
    if check.outputs is None:
        return check

    def error_of(graph: Graph, optimise: bool, outputs: Outputs | None = None) -> float:
        """Return the error with the original's draws and decisions, or NaN if the model does not run that way."""
        replaying, replays = reference.replaying(graph)
        if outputs is None or replaying is not graph:
            outputs = _try_to_run(replaying, reference.feed(index, replays), optimise)
        if outputs is None:
            return math.nan
        judge = Judge(reference, verifier.baseline, replace(criteria, metric=None), replays, in_detail=False)
        judge.add(index, outputs)
        return judge.verdict().feed_errors[0]

    limit = max(criteria.tolerance, _MIN_OPTIMISER_ERROR) if criteria.metric is None else _MIN_OPTIMISER_ERROR
    error = error_of(converted, optimise=True, outputs=check.outputs)
    controls = ((converted, False), (reference.graph, True))
    if error > limit and all(error > _CLEARLY_WORSE * error_of(graph, optimise) for graph, optimise in controls):
        return LoadCheck(failure=f"ONNX Runtime's default optimisations put its outputs off by {error:.2g}")
    return check


def _try_to_run(graph: Graph, feed: Feed, optimise: bool) -> Outputs | None:
    try:
        return _run(graph, feed, optimise)
    except (ModelError, RunError):
        return None


def _run(graph: Graph, feed: Feed, optimise: bool = True, as_written: bool = False) -> Outputs:
    """Run the real model in a child process. NumPy has no BF16, so such inputs and outputs get Casts."""
    if any(graph.types.get(value) == BFLOAT16 for value in (*graph.inputs, *graph.outputs)):
        graph = with_fp32_interface(graph)
    model = read_as_written(graph.source, graph.weights) if as_written and graph.source is not None else graph.proto
    model = with_large_weights_unread(model, graph.weights)
    return run_isolated(*save.for_runtime(model, graph.weights), _narrowed(feed, graph), optimise)


def _narrowed(feed: Feed, graph: Graph) -> Feed:
    """Return the feed with FP16 arrays for the inputs that take FP16."""
    narrowed = dict(feed)
    for name, value in feed.items():
        if protos.innermost(graph.declared[name]).tensor_type.elem_type == FLOAT16:
            with np.errstate(over="ignore"):
                arrays = [array.astype(np.float16) for array in members(value)]
            narrowed[name] = arrays if isinstance(value, list) else arrays[0]
    return narrowed


def with_large_weights_unread(model: ModelProto, weights: Weights) -> ModelProto:
    """Return a copy in which the largest weights are the defaults of inputs, so that they stay in their files.

    With its default options, ONNX Runtime 1.32 would copy each constant weight into memory, widened and packed.
    """
    model = protos.copy_of(model)
    listed = {value.name for value in model.graph.input}
    total = 0
    narrow = set()
    for tensor in sorted(model.graph.initializer, key=weights.length):
        total += weights.length(tensor)
        if total > _MOST_BYTES_TO_READ and tensor.name not in listed:
            model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            if tensor.data_type == FLOAT16:
                narrow.add(tensor.name)
    if narrow:
        _widen_just_in_time(model, narrow)
    return model


def _widen_just_in_time(model: ModelProto, narrow: set[str]) -> None:
    """Make the CPU provider widen each of these FP16 weights only right before the node that reads it.

    The CPU provider of ONNX Runtime 1.32 multiplies in FP32, and left alone it widens many weights before it uses the
    first. Of a node's inputs it computes first the one whose producer comes last in the graph, and its own Casts count
    as coming after all nodes. So each weight gets Casts at the very start of the graph, which therefore run last.
    """
    graph = model.graph
    names = protos.Names(protos.all_value_names(graph))
    detours: list[NodeProto] = []
    for node in graph.node:
        for position, weight in enumerate(node.input):
            if weight in narrow and operator(node.op_type).effect in COMPUTE_BOUND:
                wide, kept, narrowed = (names.fresh(weight) for _ in range(3))
                detours.append(helper.make_node("Cast", [weight], [wide], to=FLOAT))
                detours.append(helper.make_node("Sum", [wide], [kept]))  # or the two Casts would cancel
                detours.append(helper.make_node("Cast", [kept], [narrowed], to=FLOAT16))
                node.input[position] = narrowed
    nodes = [*detours, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)


# The build check


class BuildCheck:
    """Builds converted models with TensorRT. After a refusal it also tries the original, to tell which is to blame."""

    def __init__(self, builder: EngineBuilder, original: Graph, profile: Profile) -> None:
        self.title = builder.title
        self._builder = builder
        self._original = original
        self._profile = profile

    def build(self, converted: Graph) -> Build:
        build = replace(self._try(converted), builder=self.title)
        return build if build.refusal is None else replace(build, original_builds=self._original_builds)

    @cached_property
    def _original_builds(self) -> bool:
        return self._try(self._original).refusal is None

    def _try(self, graph: Graph) -> Build:
        logger.info("Building with %s.", self.title)
        with tempfile.TemporaryDirectory(prefix="autocast-") as folder:
            path = Path(folder) / "model.onnx"
            save.save(graph.proto, graph.weights, path, external_data=False)
            return self._builder.build(path, self._profile)


# Keeping a refused node in FP32


class Refusal(NamedTuple):
    """Why a runtime does not take a converted model."""

    words: str  # the runtime's own
    node: str | None = None  # if it names one


class Gate(NamedTuple):
    """A runtime that must take the converted model."""

    runtime: str  # its name, for messages
    refusal: Callable[[Graph], Refusal | None]  # tries a converted model


def repair(planner: Planner, plan: Plan, gate: Gate, refusal: Refusal | None) -> bool:
    """Pin nodes to FP32 in the planner until the runtime takes the plan's model, and return whether it then does."""
    while refusal is not None:
        nodes = _refused_nodes(planner, plan, gate, refusal)
        if not nodes:
            return False
        names = listing(node.name for node in nodes)
        warn(f"{names} stays FP32, because {gate.runtime} fails otherwise: {refusal.words}.")
        reason = Reason(Heading.UNSUPPORTED, f"{gate.runtime} fails with it in 16 bits: {refusal.words}")
        planner.pin(nodes, reason)
        plan = replace(plan, fp32={**plan.fp32, **{node.name: reason for node in nodes}})
        refusal = gate.refusal(apply(planner.graph, plan).converted)
    return True


def _refused_nodes(planner: Planner, plan: Plan, gate: Gate, refusal: Refusal) -> Sequence[Node]:
    """Return the group of the node that the runtime names, or else the first group that makes it fail in 16 bits.

    A group is a set of nodes that must have one type. The result is empty if the runtime also refuses all-FP32.
    """
    low_nodes = set(planner.low_nodes(plan))
    groups = [[node for node in group if node in low_nodes] for group in planner.groups]
    groups = sorted(filter(None, groups), key=lambda group: group[0].index)
    for group in groups:
        if any(node.name == refusal.node for node in group):
            return group

    def is_refused_with(count: int) -> bool:
        fewer = planner.with_only(plan, {node for group in groups[:count] for node in group})
        return gate.refusal(apply(planner.graph, fewer).converted) is not None

    count = bisect.bisect_left(range(len(groups)), True, key=is_refused_with)
    return groups[count - 1] if count else []


# The mask check


def error_on_other_masks(verifier: Verifier, fused: Graph) -> float:
    """Return a fused graph's worst relative error with other attention masks. It is 0 for a model without a mask.

    A fuser may turn a mask into a length, or drop it. Data that is padded on the right, or not at all, cannot show
    that. So both graphs run in FP32 on the longest feed, with masks that hide other tokens:

        padded on the left   0 0 0 1 1 1 1 1 1
        with gaps            1 0 1 1 0 1 1 0 1

    Only the visible tokens are compared, because the outputs at hidden positions may rightly differ.
    """
    reference = verifier.reference
    masks = _mask_inputs(reference.graph)
    if not masks:
        return 0.0

    def size_of_masks(index: int) -> tuple[int, int]:
        feed = reference.feeds[index]
        return sum(np.size(feed.get(name, ())) for name in masks), reference.feeds.fingerprint(index)

    feed = reference.feeds[max(verifier.indices, key=size_of_masks)]
    arrays = {name: feed[name] for name in masks if isinstance(feed.get(name), np.ndarray) and feed[name].ndim > 1}
    # Each pattern marks the visible tokens, by the mask's length. The last token stays, since a decoder reads it.
    left_padding, gaps = {}, {}
    for length in {array.shape[-1] for array in arrays.values()}:
        positions = np.arange(length)
        left_padding[length] = (positions == length - 1) | (positions >= length / 3)
        gaps[length] = (positions == length - 1) | (positions % 3 != 1)
    patterns = (left_padding, gaps)
    feeds = []
    for pattern in patterns:
        feeds.append(feed | {name: _hiding(mask, pattern) for name, mask in arrays.items() if mask.size})

    def run(graph: Graph) -> list[Outputs | RunError]:
        runnable = emulate(with_fixed_draws(graph, reference.seed))
        with on_runtime(runnable.proto, runnable.weights, reference.backend) as loaded:
            return list(loaded.run_each(feeds))

    errors = [0.0]
    for pattern, expected, actual in zip(patterns, run(reference.graph), run(fused), strict=True):
        if isinstance(expected, RunError):  # the original does not take such a mask either
            continue
        if isinstance(actual, RunError):
            raise actual
        for name in reference.graph.outputs:
            for wanted, found in zip(members(expected[name]), members(actual[name]), strict=True):
                errors.append(relative_error(_visible_tokens(wanted, pattern), _visible_tokens(found, pattern)))
    return max(errors)


def _mask_inputs(graph: Graph) -> list[str]:
    """Return the inputs that reach a Softmax or an attention operator's mask without passing a MatMul or a Conv."""
    masked = [value for node in graph.nodes for value in node.inputs_at(node.operator.masks)]
    sources = upstream(graph, unlabelled(masked), lambda node: reads_values(node) and not node.is_compute_bound)
    return [name for name in graph.inputs if name in sources.values]


def _hiding(mask: Array, pattern: dict[int, Array]) -> Array:
    """Rewrite a mask so that it lets just the pattern's tokens through. Its lowest value is taken to hide a token."""
    hidden, visible = mask.min(), mask.max()
    if hidden == visible and visible != 0:
        hidden = 0
    elif hidden == visible:
        hidden = _ADDITIVE_MASK if mask.dtype.kind == "f" else 1
    all_visible = np.where(mask == hidden, visible, mask)
    return np.where(pattern[mask.shape[-1]], all_visible, hidden).astype(mask.dtype)


def _visible_tokens(output: Array, pattern: dict[int, Array]) -> Array:
    """Drop the hidden positions along every axis that is as long as a mask."""
    for axis, length in enumerate(output.shape):
        if length in pattern:
            output = output.compress(pattern[length], axis)
    return output
