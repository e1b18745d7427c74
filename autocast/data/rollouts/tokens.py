"""The inputs of a language model, from a prompt and then from each token that it gives."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autocast.analysis.patterns.state import StatePair
from autocast.base.arrays import Feed
from autocast.data.inputs import Input, inputs_of
from autocast.ir.dataflow import Along, downstream, unlabelled
from autocast.ir.graph import Graph
from autocast.ir.operators import PASSING, Effect
from autocast.ir.weights import Array

# Nothing in a graph says which integers are tokens, so exporters' naming habits decide.
_OF_THE_ENCODER = re.compile("encoder|cross|source|src|memory", re.IGNORECASE)
_MASK = re.compile("mask", re.IGNORECASE)
_POSITIONS = re.compile("position|(^|[._])pos([._]|$)", re.IGNORECASE)
_FLAG = re.compile("cache|past", re.IGNORECASE)
_SEGMENTS = re.compile("type|segment", re.IGNORECASE)
_LOGITS = re.compile("logit|score|prob", re.IGNORECASE)


@dataclass(frozen=True)
class LanguageModel:
    tokens: Input
    logits: str
    masks: Sequence[Input]
    positions: Sequence[Input]
    flags: Sequence[Input]  # true once there is a cache
    segments: Sequence[Input]

    @staticmethod
    def of(graph: Graph, pairs: Collection[StatePair]) -> LanguageModel | None:
        states = {name for pair in pairs for name in pair}
        inputs = [spec for spec in inputs_of(graph) if spec.name not in states and spec.shape is not None]
        inputs = [spec for spec in inputs if spec.required and not _OF_THE_ENCODER.search(spec.name)]
        matrices = [spec for spec in inputs if len(spec.shape or ()) == 2]
        masks = [spec for spec in matrices if _MASK.search(spec.name)]
        positions = [spec for spec in inputs if _POSITIONS.search(spec.name) and spec.dtype.kind == "i"]
        segments = [spec for spec in matrices if _SEGMENTS.search(spec.name)]
        flags = [spec for spec in inputs if spec.dtype.kind == "b" and spec not in masks and _FLAG.search(spec.name)]
        tokens = [spec for spec in matrices if spec.dtype.kind == "i" and spec not in (*masks, *positions, *segments)]

        outputs = [name for name in graph.outputs if name not in states and graph.is_float(name)]
        logits = [name for name in outputs if _LOGITS.search(name)]
        tokens = [spec for spec in tokens if _is_looked_up(graph, spec.name)]
        if not tokens or not outputs:
            return None
        length = (tokens[0].shape or ())[1]
        takes_prompts = not isinstance(length, int) or (length == 1 and logits)
        if not takes_prompts:
            return None
        return LanguageModel(tokens[0], (logits or outputs)[0], masks, positions, flags, segments)

    @property
    def derived(self) -> list[str]:
        """The inputs that follow from the tokens."""
        return [spec.name for spec in (*self.masks, *self.positions, *self.flags)]

    @property
    def takes_single_tokens(self) -> bool:
        return (self.tokens.shape or ())[1] == 1

    def beginning(self, feed: Feed) -> Feed:
        """The feed of a whole prompt, cut down to its first token."""
        return feed | {
            name: np.ascontiguousarray(feed[name][..., :1]) for name in self.along_the_prompt if name in feed
        }

    @property
    def along_the_prompt(self) -> list[str]:
        """The inputs that have an entry for each token."""
        return [spec.name for spec in (self.tokens, *self.masks, *self.positions, *self.segments)]

    def first_feed(self, prompt: Feed) -> Feed:
        """Padding on the right is cut off where all rows have it, since generation goes on from the last token."""
        mask = self._mask_of(prompt)
        length = int(np.flatnonzero(mask.any(axis=0)).max(initial=0)) + 1
        feed = dict(prompt)
        for name in prompt.keys() & self.along_the_prompt:
            feed[name] = np.ascontiguousarray(prompt[name][..., :length])
        mask = mask[:, :length]
        for spec in self.masks:
            feed.setdefault(spec.name, mask.astype(spec.dtype))
        for spec in self.positions:
            is_for_each_row = len(spec.shape or ()) == 2
            positions = np.maximum(mask.cumsum(axis=1) - 1, 0) if is_for_each_row else np.arange(length)
            feed.setdefault(spec.name, positions.astype(spec.dtype))
        return feed | self._flags(False)

    def next_feed(self, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        """The feed with the likeliest token after each row's last. The caller replaces the state."""
        rows, length = feed[self.tokens.name].shape
        real = self._mask_of(feed)[:, -length:]
        last = length - 1 - real[:, ::-1].argmax(axis=1)
        scores = outputs[self.logits].reshape(rows, -1, outputs[self.logits].shape[-1])
        chosen = scores[np.arange(rows), np.minimum(last, scores.shape[1] - 1)].argmax(axis=-1)

        following = feed | {self.tokens.name: chosen[:, None].astype(self.tokens.dtype)}
        for spec in self.masks:
            following[spec.name] = np.pad(feed[spec.name], [(0, 0), (0, 1)], constant_values=1)
        for spec in self.positions:
            following[spec.name] = feed[spec.name].max(axis=-1, keepdims=True) + 1
        for spec in self.segments:
            following[spec.name] = np.ascontiguousarray(feed[spec.name][:, -1:])
        return following | self._flags(True)

    def _mask_of(self, feed: Feed) -> Array:
        given = [feed[spec.name] for spec in self.masks if spec.name in feed]
        return np.asarray(given[0] != 0) if given else np.ones(feed[self.tokens.name].shape, bool)

    def _flags(self, has_cache: bool) -> Feed:
        return {spec.name: np.full([1] * len(spec.shape or ()), has_cache) for spec in self.flags}


def _is_looked_up(graph: Graph, name: str) -> bool:
    """Whether the integers pick rows of a table."""
    passing = PASSING | {Effect.BOUND}
    values = downstream(graph, unlabelled([name]), lambda node: node.effect in passing, Along.DATA).values
    uses = [use for value in values for use in graph.uses(value)]
    return any(
        (node.op.startswith("Gather") and position == 1) or node.op.startswith("Embed") for node, position in uses
    )
