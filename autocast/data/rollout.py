"""Supplies the state that the calibration data of a stateful model leaves out, by running the original model.

A decoder takes a KV cache and a streaming model takes a hidden state, but users have only prompts or audio. A state of
zeros in every feed would give ranges that are far too small. So a *rollout* runs the original as an application would:
the state starts empty or at zero, and each step's state outputs become the next step's inputs. Every step's complete
feed is kept in scratch space, and those feeds replace the user's data.

For a language model, each sample is a prompt, followed by ``--steps`` greedily generated tokens. For any other model,
each sample is one step of a stream. ``graph/state.py`` finds which outputs are fed back into which inputs.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autocast import parsing
from autocast.arrays import Feed, Outputs
from autocast.config import Options
from autocast.data.columns import Input, Source, inputs_of, spooled_feed
from autocast.data.feeds import Feeds, Runs, next_state
from autocast.data.layout import Splitter, is_batch_name, is_length_name, main_input
from autocast.errors import CalibrationDataError, RunError, listing, suggestion
from autocast.files import Spool
from autocast.graph.dataflow import Along, downstream, unlabelled
from autocast.graph.graph import Graph
from autocast.graph.operators import PASSING, Effect
from autocast.graph.protos import Dimension
from autocast.graph.state import StatePair, fed_back_pairs
from autocast.graph.weights import Array
from autocast.log import logger, progress, warn
from autocast.parsing import shape_for


def _first_shape(state: Input, inputs: Sequence[Input], feed: Feed) -> list[int]:
    """Return the shape in which a state starts: with the batch size of ``feed``, and empty along an axis that grows."""
    if state.shape is None:
        raise CalibrationDataError(
            f"The model does not declare the rank of the state '{state.name}'. Give its first shape in --input_shapes."
        )
    fed = [spec for spec in inputs if spec.shape and spec.name in feed and not spec.is_sequence]
    sizes = {dim: size for spec in fed for dim, size in zip(spec.dims, feed[spec.name].shape, strict=False)}
    batch_dim: Dimension = 1
    batch = 1
    if fed:
        main = main_input(fed)
        axis = Splitter(fed).batch_axis(main)
        batch_dim, batch = main.dims[axis], feed[main.name].shape[axis]

    # If the batch is dynamic and no axis of the state has its name, the first unexplained axis is taken for it.
    needs_batch = not isinstance(batch_dim, int) and (batch_dim or "") not in state.shape
    shape = []
    for dim in state.shape:
        if isinstance(dim, int):
            size = dim
        elif dim and (dim == batch_dim or is_batch_name(dim)):
            size, needs_batch = batch, False
        elif is_length_name(dim):
            size = 0
        elif dim and dim in sizes:
            size = sizes[dim]
        elif needs_batch:
            size, needs_batch = batch, False
        else:
            size = 0
        shape.append(size)
    return shape


# Language models

# Nothing in a graph says which integers are tokens, so exporters' naming habits decide.
_OF_THE_ENCODER = re.compile("encoder|cross|source|src|memory", re.IGNORECASE)
MASK = re.compile("mask", re.IGNORECASE)
POSITIONS = re.compile("position|(^|[._])pos([._]|$)", re.IGNORECASE)
_FLAG = re.compile("cache|past", re.IGNORECASE)
SEGMENTS = re.compile("type|segment", re.IGNORECASE)
_LOGITS = re.compile("logit|score|prob", re.IGNORECASE)


@dataclass(frozen=True)
class _LanguageModel:
    """The roles of a decoder's inputs, from which the feed of a prompt and of each generated token can be built."""

    tokens: Input
    logits: str
    masks: Sequence[Input]
    positions: Sequence[Input]
    flags: Sequence[Input]  # true once there is a cache
    segments: Sequence[Input]

    @staticmethod
    def of(graph: Graph, pairs: Collection[StatePair]) -> _LanguageModel | None:
        """Recognise a decoder: a model that looks up a matrix of token ids in a table, and has a float output."""
        states = {name for pair in pairs for name in pair}
        inputs = [spec for spec in inputs_of(graph) if spec.name not in states and spec.shape is not None]
        inputs = [spec for spec in inputs if spec.required and not _OF_THE_ENCODER.search(spec.name)]
        matrices = [spec for spec in inputs if len(spec.dims) == 2]
        masks = [spec for spec in matrices if MASK.search(spec.name)]
        positions = [spec for spec in inputs if POSITIONS.search(spec.name) and spec.dtype.kind == "i"]
        segments = [spec for spec in matrices if SEGMENTS.search(spec.name)]
        flags = [spec for spec in inputs if spec.dtype.kind == "b" and spec not in masks and _FLAG.search(spec.name)]
        tokens = [spec for spec in matrices if spec.dtype.kind == "i" and spec not in (*masks, *positions, *segments)]

        outputs = [name for name in graph.outputs if name not in states and graph.is_float(name)]
        logits = [name for name in outputs if _LOGITS.search(name)]
        tokens = [spec for spec in tokens if _is_looked_up(graph, spec.name)]
        if not tokens or not outputs:
            return None
        length = tokens[0].dims[1]
        takes_prompts = not isinstance(length, int) or (length == 1 and logits)
        if not takes_prompts:
            return None
        return _LanguageModel(tokens[0], (logits or outputs)[0], masks, positions, flags, segments)

    @property
    def derived(self) -> list[str]:
        """The inputs that can be computed from the tokens, so that the data may leave them out."""
        return [spec.name for spec in (*self.masks, *self.positions, *self.flags)]

    @property
    def per_token_inputs(self) -> list[str]:
        """The inputs that have an entry for each token."""
        return [spec.name for spec in (self.tokens, *self.masks, *self.positions, *self.segments)]

    def first_feed(self, prompt: Feed) -> Feed:
        """Return the feed of a prompt, with any missing mask, positions and flags.

        Padding on the right is cut off where all rows have it, because generation continues from the last token.
        """
        mask = self._mask_of(prompt)
        length = int(np.flatnonzero(mask.any(axis=0)).max(initial=0)) + 1
        feed = dict(prompt)
        for name in prompt.keys() & self.per_token_inputs:
            feed[name] = np.ascontiguousarray(prompt[name][..., :length])
        mask = mask[:, :length]
        for spec in self.masks:
            feed.setdefault(spec.name, mask.astype(spec.dtype))
        for spec in self.positions:
            is_for_each_row = len(spec.dims) == 2
            positions = np.maximum(mask.cumsum(axis=1) - 1, 0) if is_for_each_row else np.arange(length)
            feed.setdefault(spec.name, positions.astype(spec.dtype))
        return feed | self._flags(False)

    def next_feed(self, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        """Return the feed of the most likely next token of each row. The caller adds the new state."""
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
        return {spec.name: np.full([1] * len(spec.dims), has_cache) for spec in self.flags}


def _is_looked_up(graph: Graph, name: str) -> bool:
    """Return whether an integer input reaches the indices of a Gather or of an embedding operator."""
    passing = PASSING | {Effect.BOUND}
    values = downstream(graph, unlabelled([name]), lambda node: node.effect in passing, Along.DATA).values
    uses = [use for value in values for use in graph.uses(value)]
    return any(
        (node.op.startswith("Gather") and position == 1) or node.op.startswith("Embed") for node, position in uses
    )


# The rollout

DEFAULT_STEPS = 8  # tokens that are generated after each prompt


@dataclass(frozen=True)
class Statefulness:
    """The inputs of a model that a rollout can supply: its states and, for a decoder, masks and positions."""

    pairs: Sequence[StatePair]
    language: _LanguageModel | None
    named: Collection[str]  # the inputs that --state names

    @staticmethod
    def of(graph: Graph, options: Options) -> Statefulness:
        named = [name for _, name in parsing.parse_states(options.state, graph.outputs)]
        pairs = fed_back_pairs(graph, options.state)
        pairs = [pair for pair in pairs if pair.input in named or _can_start_from_nothing(graph, pair)]
        by_input: dict[str, StatePair] = {}
        for pair in pairs:
            by_input.setdefault(pair.input, pair)
        return Statefulness(list(by_input.values()), _LanguageModel.of(graph, pairs) if pairs else None, named)

    @property
    def inputs(self) -> set[str]:
        derived = [] if self.language is None else self.language.derived
        return {*(pair.input for pair in self.pairs), *derived}

    def left_out_of(self, graph: Graph, source: Source) -> list[StatePair]:
        """Return the states that the source lacks, or none if it seems to hold them unnamed or under misspelt names."""
        required = {spec.name for spec in inputs_of(graph) if spec.required}
        unnamed = sum(isinstance(key, int) for key in source.columns)
        if unnamed and unnamed >= len(required - source.columns.keys()):
            return []
        lacking = [pair for pair in self.pairs if pair.input not in source.columns]
        unused = [key for key in source.columns if isinstance(key, str) and key not in graph.inputs]
        is_misspelt = any(suggestion(pair.input, unused) for pair in lacking if pair.input not in self.named)
        return [] if is_misspelt else lacking


class Rollout:
    """Builds complete feeds step by step. The argument ``run`` runs the original model on one feed."""

    def __init__(self, graph: Graph, options: Options, state: Statefulness, run: Callable[[Feed], Outputs]) -> None:
        self._graph = graph
        self._options = options
        self._inputs = inputs_of(graph)
        self._pairs = state.pairs
        self._states = [pair.input for pair in state.pairs]
        self._language = state.language
        self._run = run
        self._spool = Spool()
        self._sources: list[Source] = []  # one for each step so far
        self._starts: list[int] = []  # the first step of each prompt or stream

    def feeds(self, sources: Sequence[Source]) -> Feeds:
        """Return the complete feed of every step, given sources that lack the state."""
        for source, name in itertools.product(sources, self._states):
            if name in source.columns:
                raise CalibrationDataError(
                    f"{source.label} has the state '{name}', but {sources[0].label} lacks it. "
                    "Give it in all of the data, or in none."
                )
        step_inputs = [self._as_saved(spec) for spec in self._inputs if spec.name not in self._states]
        given = Feeds(self._graph, sources, step_inputs=step_inputs)
        logger.info(
            "The data lacks the state %s. It starts empty or at zero, and is fed back.", listing(self._states, 2)
        )
        with progress("Running the model on its own state", len(given), "sample") as step:
            if self._language is None:
                self._stream(given, step)
            else:
                for index in range(len(given)):
                    self._generate(self._language, given, index)
                    step()
        given.close()
        return Feeds(self._graph, self._sources, runs=Runs(self._pairs, self._starts, len(self._sources)))

    def _as_saved(self, spec: Input) -> Input:
        """Describe an input as the data holds it: with whole prompts, even for a decoder that takes single tokens."""
        language = self._language
        if language is None:
            return spec
        has_one_token = language.tokens.dims[1] == 1 and spec.dims[1:] == (1,)
        if has_one_token and spec.name in language.per_token_inputs:
            spec = replace(spec, shape=(spec.dims[0], "prompt_length"))
        return replace(spec, required=False) if spec.name in language.derived else spec

    def _stream(self, given: Feeds, step: Callable[[], object]) -> None:
        """Run each sample as one step, and start from a new state at the beginning of each stream."""
        if self._options.steps is not None:
            warn("--steps counts a language model's tokens, so it is ignored. Each sample is one step of this model.")
        state: Feed = {}
        beginnings = set(_beginnings_of_streams(given))
        for index in range(len(given)):
            feed = given[index]
            if index in beginnings:
                state = self._begin(feed)
            outputs = self._step(feed | state, given.label(index), given.samples_in(index))
            state = next_state(self._pairs, state, outputs)
            step()

    def _generate(self, language: _LanguageModel, given: Feeds, index: int) -> None:
        """Run one feed of prompts, and then generate tokens from it."""
        feed = language.first_feed(given[index])
        rest_of_the_prompt = []
        if language.tokens.dims[1] == 1:  # the model takes the prompt one token at a time
            rest_of_the_prompt = list(feed[language.tokens.name].T[1:])
            for name in feed.keys() & language.per_token_inputs:
                feed[name] = np.ascontiguousarray(feed[name][..., :1])
        state = self._begin(feed)
        outputs = self._step(feed | state, given.label(index), given.samples_in(index))
        steps = DEFAULT_STEPS if self._options.steps is None else self._options.steps
        for number in range(len(rest_of_the_prompt) + steps):
            feed = language.next_feed(feed, outputs)
            if number < len(rest_of_the_prompt):
                feed[language.tokens.name] = rest_of_the_prompt[number][:, None].copy()
            state = next_state(self._pairs, state, outputs)
            outputs = self._step(feed | state, f"{given.label(index)}, token {number + 1}", samples=0)

    def _begin(self, feed: Feed) -> Feed:
        """Start a new run of steps, and return its first state: zeros, in shapes that fit ``feed``."""
        self._starts.append(len(self._sources))
        given_shapes = parsing.parse_shapes(self._options.input_shapes)
        state = {}
        for spec in self._inputs:
            if spec.name in self._states:
                shape = shape_for(spec.name, given_shapes) or _first_shape(spec, self._inputs, feed)
                state[spec.name] = np.zeros(shape, spec.dtype)
        return state

    def _step(self, feed: Feed, label: str, samples: int) -> Outputs:
        """Keep the complete feed of one step, and run the original on it."""
        for pair in self._pairs:
            state = feed.get(pair.input)
            if isinstance(state, np.ndarray) and state.dtype.kind == "f" and np.isnan(state).any():
                raise RunError(
                    f"{label}: by then the original model's own state '{pair.input}' has diverged to NaN. Check "
                    "that its pairs in --state are right and that the samples are consecutive steps, or give fewer."
                )
        self._sources.append(Source(label, spooled_feed(feed, self._spool), is_one_feed=True, samples=samples))
        try:
            return self._run(feed)
        except RunError as error:
            names = listing(self._states, 2)
            raise RunError(
                f"{label}: the original model fails when {names} starts empty or at zero and is fed back: {error}. "
                "Check the data's values and lengths. Else give fewer --steps, the state's first shapes in "
                "--input_shapes, or its pairs in --state; or record your application."
            ) from error


def _can_start_from_nothing(graph: Graph, pair: StatePair) -> bool:
    """Return whether a state may start empty. It may not if it has a default, or if the model only copies it out."""
    return pair.input not in graph.defaults and graph.skip_copies(pair.output) != pair.input


def _beginnings_of_streams(given: Feeds) -> Iterator[int]:
    """Yield the first feed of each stream.

    A source of several steps, such as an audio clip, is a stream. Consecutive one-step sources form a single stream.
    """
    start, previous = 0, 0
    for length in given.feeds_of_each_source():
        if length > 1 or previous != 1:
            yield start
        start, previous = start + length, length
