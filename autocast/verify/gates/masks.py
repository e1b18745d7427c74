"""Checks that a fused graph still honours attention masks of other patterns than the calibration data has.

A fuser may turn a mask into a length, or drop it. Data that is padded on the right, or not at all, cannot show
that. So both graphs run in FP32 on a feed whose masks hide other tokens:

    padded on the left   0 0 0 1 1 1 1 1 1
    with gaps            1 0 1 1 0 1 1 0 1

Only the real tokens are compared, because the outputs at hidden positions may rightly differ.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autocast.analysis.dependence import reads_values
from autocast.base.arrays import Feed, Outputs
from autocast.base.errors import RunError
from autocast.emulation.model import emulate
from autocast.emulation.randomness import with_fixed_draws
from autocast.ir.dataflow import unlabelled, upstream
from autocast.ir.graph import Graph
from autocast.ir.operators import HEAVY
from autocast.ir.running.sessions import on_runtime
from autocast.ir.weights import Array
from autocast.verify.judge.parts import relative_error
from autocast.verify.judge.unpacking import members
from autocast.verify.verifier import Verifier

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
