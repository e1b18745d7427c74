"""Checks that a fused graph still honours attention masks of other patterns than the calibration data has.

A fuser may turn a mask into a length, or drop it. Data that is padded on the right, or not at all, cannot show
that. So both graphs run in FP32 on a feed whose masks hide other tokens:

    padded on the left   0 0 0 1 1 1 1 1 1
    with gaps            1 0 1 1 0 1 1 0 1

Only the real tokens are compared, because the outputs at hidden positions may rightly differ.
"""

from __future__ import annotations

import bisect
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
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
from autocast.graph.operators import HEAVY, operator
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
from autocast.verify.judge import Baseline, Judge
from autocast.verify.pieces import members
from autocast.verify.reference import Reference
from autocast.verify.statistic import relative_error
from autocast.verify.verdict import Criteria, Verdict
from autocast.verify.verifier import Verifier

# Keeps a large model's weights out of memory while it runs with ONNX Runtime's default options.

_MOST_BYTES_TO_READ = 32 << 20


def with_large_weights_unread(model: ModelProto, weights: Weights) -> ModelProto:
    """A copy whose largest weights are the defaults of inputs, so that the runtime leaves them in their files.

    With its default options it would copy each weight into memory, widened and packed.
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
    """The CPU provider multiplies in FP32. Left alone, it widens many weights before it uses the first.

    Of a node's inputs it computes first the one whose producer comes last, and its own Casts come after all nodes.
    So each weight is widened by nodes at the very start, and these run right before its reader.
    """
    graph = model.graph
    names = protos.Names(protos.all_value_names(graph))
    detours: list[NodeProto] = []
    for node in graph.node:
        for position, weight in enumerate(node.input):
            if weight in narrow and operator(node.op_type).effect in HEAVY:
                wide, kept, narrowed = (names.fresh(weight) for _ in range(3))
                detours.append(helper.make_node("Cast", [weight], [wide], to=FLOAT))
                detours.append(helper.make_node("Sum", [wide], [kept]))  # or the two Casts would cancel
                detours.append(helper.make_node("Cast", [kept], [narrowed], to=FLOAT16))
                node.input[position] = narrowed
    nodes = [*detours, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)


# Loads the real converted model as an application would, and runs one feed.
#
# Emulation runs another graph, so it cannot see what ONNX Runtime's optimiser and memory planner make of this one.


@dataclass(frozen=True)
class LoadCheck:
    failure: str | None = None  # in ONNX Runtime's own words
    why_skipped: str | None = None
    outputs: Outputs | None = None


def load_check(converted: Graph, original: Graph, feed: Feed, as_written: bool = False) -> LoadCheck:
    """``as_written`` loads the user's own file, because normalizing mends faults such as stale types."""
    try:
        return LoadCheck(outputs=_run(converted, feed, as_written=as_written))
    except (ModelError, RunError) as error:
        if isinstance(error, NoKernelError) and try_to_run(converted, feed, optimise=False) is None:
            return LoadCheck(why_skipped="the CPU provider has no kernels for its types")
        if try_to_run(original, feed, optimise=True) is None:
            return LoadCheck(why_skipped="the original does not run with default options either")
        return LoadCheck(failure=str(error).rstrip("."))


def try_to_run(graph: Graph, feed: Feed, optimise: bool) -> Outputs | None:
    """The real model's outputs, unless it fails."""
    try:
        return _run(graph, feed, optimise)
    except (ModelError, RunError):
        return None


def _run(graph: Graph, feed: Feed, optimise: bool = True, as_written: bool = False) -> Outputs:
    if any(graph.types.get(value) == BFLOAT16 for value in (*graph.inputs, *graph.outputs)):
        graph = with_fp32_interface(graph)
    model = read_as_written(graph.source, graph.weights) if as_written and graph.source is not None else graph.proto
    model = with_large_weights_unread(model, graph.weights)
    return run_isolated(*save.for_runtime(model, graph.weights), _narrowed(feed, graph), optimise)


def _narrowed(feed: Feed, graph: Graph) -> Feed:
    """The feed, in FP16 where the model takes that."""
    narrowed = dict(feed)
    for name, value in feed.items():
        if protos.innermost(graph.declared[name]).tensor_type.elem_type == FLOAT16:
            with np.errstate(over="ignore"):
                narrowed[name] = (
                    [item.astype(np.float16) for item in value] if isinstance(value, list) else value.astype(np.float16)
                )
    return narrowed


# Finds an error that ONNX Runtime's default optimisations bring into the real converted model.

_LEAST_ERROR = 0.01  # below it, other kernels and another order of sums may be the cause
_CLEARLY_WORSE = 4


@dataclass(frozen=True)
class OptimiserCheck:
    reference: Reference
    baseline: Baseline
    criteria: Criteria
    index: int  # of the one feed that is run

    def failure(self, converted: Graph, outputs: Outputs) -> str | None:
        """An error that neither the unoptimised model has, nor the optimised original. ``outputs`` are the model's."""
        limit = max(self.criteria.tolerance, _LEAST_ERROR) if self.criteria.metric is None else _LEAST_ERROR
        error = self._error(converted, optimise=True, outputs=outputs)
        if not error > limit:
            return None
        for graph, optimise in ((converted, False), (self.reference.graph, True)):
            if not error > _CLEARLY_WORSE * self._error(graph, optimise):
                return None
        return f"ONNX Runtime's default optimisations put its outputs off by {error:.2g}"

    def _error(self, graph: Graph, optimise: bool, outputs: Outputs | None = None) -> float:
        """On the original's random draws and decisions. It is NaN if the model does not run so."""
        reference = self.reference
        replaying, replays = reference.replaying(graph)
        if outputs is None or replaying is not graph:
            outputs = try_to_run(replaying, reference.feed(self.index, replays), optimise)
        if outputs is None:
            return math.nan
        judge = Judge(reference, self.baseline, replace(self.criteria, metric=None), replays, is_final=False)
        judge.add(self.index, outputs)
        return judge.verdict().feed_errors[0]


# Checks that the real model, as opposed to its emulation, loads and runs with ONNX Runtime's default options.


def with_last_checks(verifier: Verifier, converted: Graph, verdict: Verdict, as_written: bool = False) -> Verdict:
    """Return the verdict, with any failure of the real model added to it."""
    if verdict.run_failure:
        return verdict
    release_freed_memory()
    check = _load_check(verifier, converted, as_written)
    return replace(verdict, run_failure=check.failure, why_not_loaded=check.why_skipped)


def run_failure(verifier: Verifier, converted: Graph, failed: Verdict) -> str | None:
    """Return the runtime's own words, if the model fails to load or to run as the model of that verdict did."""
    if not failed.outputs:  # that model did not get through the feeds
        verdict = verifier.on(failed.worst_first[:1]).verify(converted)
        if verdict.run_failure:
            return verdict.run_failure
    return _load_check(verifier, converted).failure


def _load_check(verifier: Verifier, converted: Graph, as_written: bool = False) -> LoadCheck:
    reference, (index,) = verifier.reference, verifier.sample(1)
    check = load_check(converted, reference.graph, reference.feeds[index], as_written)
    if check.outputs is None:
        return check
    optimiser = OptimiserCheck(reference, verifier.baseline, verifier.criteria, index)
    return replace(check, failure=optimiser.failure(converted, check.outputs))


# Builds converted models with TensorRT, for ``--check_build``.


class BuildCheck:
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


# Finds the nodes for which a runtime refuses a converted model. That is no matter of accuracy.


class Refusal(NamedTuple):
    words: str  # the runtime's own
    node: str | None = None  # if it names one


@dataclass(frozen=True)
class Gate:
    """Something that a result must get through."""

    runtime: str
    refusal: Callable[[Graph], Refusal | None]


def repair(planner: Planner, plan: Plan, gate: Gate, refusal: Refusal | None) -> bool:
    """Pin nodes to FP32 until the gate takes the plan's model, and return whether it then does."""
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
    """The group of the node that the runtime names, or else the first group whose 16 bits make it fail."""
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


# Checks that a fused graph still honours attention masks of other patterns than the calibration data has.

_ADDITIVE_MASK = -10_000  # what BERT adds to the score of a hidden token


class _Variant(NamedTuple):
    feed: Feed
    is_real: list[Array]  # for each mask, a vector that marks the tokens which it lets through


def error_on_other_masks(verifier: Verifier, fused: Graph) -> float:
    """Return the fused graph's worst relative error on the real tokens. It is 0 for a model without a mask."""
    reference = verifier.reference
    masks = _mask_inputs(reference.graph)
    if not masks:
        return 0.0

    def size_of_masks(index: int) -> int:
        feed = reference.feeds[index]
        return sum(np.size(feed.get(name, ())) for name in masks)

    longest = max(verifier.indices, key=lambda index: (size_of_masks(index), reference.feeds.fingerprint(index)))
    variants = list(_variants(reference.feeds[longest], masks))

    def run(graph: Graph) -> list[Outputs | RunError]:
        runnable = emulate(with_fixed_draws(graph, reference.seed))
        with on_runtime(runnable.proto, runnable.weights, reference.backend) as loaded:
            return list(loaded.run_each(variant.feed for variant in variants))

    errors = [0.0]
    for variant, expected, actual in zip(variants, run(reference.graph), run(fused), strict=True):
        if isinstance(expected, RunError):  # the original does not take such a mask either
            continue
        if isinstance(actual, RunError):
            raise actual
        for name in reference.graph.outputs:
            for wanted, found in zip(members(expected[name]), members(actual[name]), strict=True):
                errors.append(relative_error(_real_tokens(wanted, variant), _real_tokens(found, variant)))
    return max(errors)


def _mask_inputs(graph: Graph) -> list[str]:
    """Return the inputs that reach a Softmax or an attention operator's mask without passing a MatMul or a Conv."""
    masked = [value for node in graph.nodes for value in node.inputs_at(node.operator.masks)]
    sources = upstream(graph, unlabelled(masked), lambda node: reads_values(node) and node.effect not in HEAVY)
    return [name for name in graph.inputs if name in sources.values]


def _variants(feed: Feed, masks: list[str]) -> Iterator[_Variant]:
    """Yield the feed with left padding, and then with gaps. The last token stays real, since a decoder reads it."""
    arrays = {name: feed[name] for name in masks if isinstance(feed.get(name), np.ndarray) and feed[name].ndim > 1}
    left_padding, gaps = {}, {}
    for name, array in arrays.items():
        positions = np.arange(array.shape[-1])
        is_last = positions == len(positions) - 1
        left_padding[name] = is_last | (positions >= len(positions) / 3)
        gaps[name] = is_last | (positions % 3 != 1)
    for is_real in (left_padding, gaps):
        varied = {name: _hiding(array, is_real[name]) for name, array in arrays.items() if array.size}
        yield _Variant(feed | varied, list(is_real.values()))


def _hiding(mask: Array, is_real: Array) -> Array:
    """Rewrite a mask so that it lets just these tokens through. Its lowest value is taken to hide a token."""
    hidden, visible = mask.min(), mask.max()
    if hidden == visible and visible != 0:
        hidden = 0
    elif hidden == visible:
        hidden = _ADDITIVE_MASK if mask.dtype.kind == "f" else 1
    all_visible = np.where(mask == hidden, visible, mask)
    return np.where(is_real, all_visible, hidden).astype(mask.dtype)


def _real_tokens(output: Array, variant: _Variant) -> Array:
    """Drop the hidden positions along every axis that is as long as a mask."""
    by_length = {len(is_real): is_real for is_real in variant.is_real}
    for axis, length in enumerate(output.shape):
        if length in by_length:
            output = output.compress(by_length[length], axis)
    return output
