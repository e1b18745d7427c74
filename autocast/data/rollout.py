"""Makes whole feeds of data that lacks the state, by running the original from step to step."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autocast import parsing
from autocast.arrays import Feed, Outputs
from autocast.config import Options
from autocast.data.columns import Column, Input, Source, inputs_of, spooled
from autocast.data.feeds import Feeds, Runs, next_state
from autocast.data.layout import Splitter
from autocast.errors import CalibrationDataError, RunError, listing, suggestion
from autocast.files import Spool
from autocast.graph import protos
from autocast.graph.dataflow import Along, downstream, unlabelled
from autocast.graph.graph import Graph
from autocast.graph.operators import PASSING, Effect
from autocast.graph.protos import Dimension
from autocast.graph.state import StatePair, fed_back_pairs
from autocast.graph.weights import Array
from autocast.log import logger, progress, warn
from autocast.parsing import shape_for

# The state that a model starts from: zeros, and empty along an axis that grows.

_LENGTH = re.compile("past|seq|len|time|cache|frame|token|total", re.IGNORECASE)


def first_state(
    states: Sequence[Input], others: Sequence[Input], feed: Feed, given_shapes: Mapping[str, tuple[int, ...]]
) -> Feed:
    """The first value of each state, in shapes that fit the ``feed`` of the other inputs."""
    fed = [spec for spec in others if spec.shape and spec.name in feed and not spec.is_sequence]
    sizes: dict[Dimension, int] = {}
    for spec in fed:
        sizes.update(zip(spec.shape or (), feed[spec.name].shape, strict=False))

    batch_dimension: Dimension = 1
    batch = 1
    if fed:
        main = max(fed, key=lambda spec: min(len(spec.shape or ()), 2))
        axis = Splitter(fed).batch_axis(main.shape or ())
        batch_dimension, batch = (main.shape or ())[axis], feed[main.name].shape[axis]
    state = {}
    for spec in states:
        shape = shape_for(spec.name, given_shapes) or _shape(spec, sizes, batch_dimension, batch)
        state[spec.name] = np.zeros(shape, spec.dtype)
    return state


def _shape(spec: Input, sizes: Mapping[Dimension, int], batch_dimension: Dimension, batch: int) -> list[int]:
    if spec.shape is None:
        raise CalibrationDataError(
            f"The model does not declare the rank of the state '{spec.name}'. Give its first shape in --input_shapes."
        )
    # Where the batch is free and no axis has its name, the first nameless one stands for it.
    needs_batch = not isinstance(batch_dimension, int) and (batch_dimension or "") not in spec.shape
    shape = []
    for dimension in spec.shape:
        if isinstance(dimension, int):
            size = dimension
        elif dimension and (dimension == batch_dimension or "batch" in dimension.lower()):
            size, needs_batch = batch, False
        elif _LENGTH.search(dimension or ""):
            size = 0
        elif dimension and dimension in sizes:
            size = sizes[dimension]
        elif needs_batch:
            size, needs_batch = batch, False
        else:
            size = 0
        shape.append(size)
    return shape


# The inputs of a language model, from a prompt and then from each token that it gives.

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


# Makes whole feeds of data that lacks the state, by running the original from step to step.

DEFAULT_STEPS = 8


@dataclass(frozen=True)
class Statefulness:
    """The inputs that a rollout can supply."""

    pairs: Sequence[StatePair]
    language: LanguageModel | None
    named: Collection[str]  # the inputs that --state names

    @staticmethod
    def of(graph: Graph, options: Options) -> Statefulness:
        named = [name for _, name in parsing.parse_states(options.state, graph.outputs)]
        pairs = fed_back_pairs(graph, options.state)
        pairs = [pair for pair in pairs if pair.input in named or _can_start_from_nothing(graph, pair)]
        by_input: dict[str, StatePair] = {}
        for pair in pairs:
            by_input.setdefault(pair.input, pair)
        return Statefulness(list(by_input.values()), LanguageModel.of(graph, pairs) if pairs else None, named)

    @property
    def inputs(self) -> set[str]:
        derived = [] if self.language is None else self.language.derived
        return {*(pair.input for pair in self.pairs), *derived}

    def left_out_of(self, graph: Graph, source: Source) -> list[StatePair]:
        """The states that the data lacks."""
        required = {spec.name for spec in inputs_of(graph) if spec.required}
        unnamed = sum(isinstance(key, int) for key in source.columns)
        if unnamed and unnamed >= len(required - source.columns.keys()):
            return []
        lacking = [pair for pair in self.pairs if pair.input not in source.columns]
        unused = [key for key in source.columns if isinstance(key, str) and key not in graph.inputs]
        is_misspelt = any(suggestion(pair.input, unused) for pair in lacking if pair.input not in self.named)
        return [] if is_misspelt else lacking


class Rollout:
    """``run`` runs the original on one feed."""

    def __init__(self, graph: Graph, options: Options, state: Statefulness, run: Callable[[Feed], Outputs]) -> None:
        self._graph = graph
        self._options = options
        self._pairs = state.pairs
        self._language = state.language
        self._run = run
        self._spool = Spool()
        self._sources: list[Source] = []
        self._starts: list[int] = []

    def feeds(self, sources: Sequence[Source]) -> Feeds:
        self._refuse_a_mixture(sources)
        given = self._read(sources)
        names = listing((pair.input for pair in self._pairs), 2)
        logger.info("The data lacks the state %s. It starts empty or at zero, and is fed back.", names)
        with progress("Running the model on its own state", len(given), "sample") as step:
            if self._language is None:
                self._stream(given, step)
            else:
                for index in range(len(given)):
                    self._generate(self._language, given, index)
                    step()
        given.close()
        return Feeds(self._graph, self._sources, runs=Runs(self._pairs, self._starts, len(self._sources)))

    def _refuse_a_mixture(self, sources: Sequence[Source]) -> None:
        for source, pair in itertools.product(sources, self._pairs):
            if pair.input in source.columns:
                raise CalibrationDataError(
                    f"{source.label} has the state '{pair.input}', but {sources[0].label} lacks it. "
                    "Give it in all of the data, or in none."
                )

    def _read(self, sources: Sequence[Source]) -> Feeds:
        language, graph = self._language, self._graph
        if language is not None and language.takes_single_tokens:
            graph = _taking_prompts(graph, language)
        derived = [] if language is None else language.derived
        return Feeds(graph, sources, left_out=[pair.input for pair in self._pairs], optional=derived)

    def _stream(self, given: Feeds, step: Callable[[], object]) -> None:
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

    def _generate(self, language: LanguageModel, given: Feeds, index: int) -> None:
        feed = language.first_feed(given[index])
        rest_of_the_prompt = []
        if language.takes_single_tokens:
            rest_of_the_prompt = list(feed[language.tokens.name].T[1:])
            feed = language.beginning(feed)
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
        self._starts.append(len(self._sources))
        names = {pair.input for pair in self._pairs}
        inputs = inputs_of(self._graph)
        states = [spec for spec in inputs if spec.name in names]
        return first_state(states, inputs, feed, parsing.parse_shapes(self._options.input_shapes))

    def _step(self, feed: Feed, label: str, samples: int) -> Outputs:
        """Keep the feed, and run it."""
        for pair in self._pairs:
            state = feed.get(pair.input)
            if isinstance(state, np.ndarray) and state.dtype.kind == "f" and np.isnan(state).any():
                raise RunError(
                    f"{label}: by then the original model's own state '{pair.input}' has diverged to NaN. Check "
                    "that its pairs in --state are right and that the samples are consecutive steps, or give fewer."
                )
        self._sources.append(Source(label, self._spooled(feed), is_one_feed=True, samples=samples))
        try:
            return self._run(feed)
        except RunError as error:
            names = listing((pair.input for pair in self._pairs), 2)
            raise RunError(
                f"{label}: the original model fails when {names} starts empty or at zero and is fed back: {error}. "
                "Check the data's values and lengths. Else give fewer --steps, the state's first shapes in "
                "--input_shapes, or its pairs in --state; or record your application."
            ) from error

    def _spooled(self, feed: Feed) -> dict[str | int, Column | list[Column]]:
        columns: dict[str | int, Column | list[Column]] = {}
        for name, value in feed.items():
            if isinstance(value, list):
                columns[name] = [spooled(item, self._spool) for item in value]
            else:
                columns[name] = spooled(value, self._spool)
        return columns


def _taking_prompts(graph: Graph, language: LanguageModel) -> Graph:
    """The graph as the data is read for it: with a free length, where it takes one token at a time."""
    model = protos.copy_of(graph.proto)
    for value in model.graph.input:
        dimensions = value.type.tensor_type.shape.dim
        if value.name in language.along_the_prompt and len(dimensions) == 2 and dimensions[1].dim_value == 1:
            dimensions[1].dim_param = "prompt_length"
    return Graph(model, graph.weights, graph.source)


def _can_start_from_nothing(graph: Graph, pair: StatePair) -> bool:
    """Whether a state may start empty: not if the model has a default for it, or only hands it on."""
    return pair.input not in graph.defaults and graph.skip_copies(pair.output) != pair.input


def _beginnings_of_streams(given: Feeds) -> Iterator[int]:
    """A source of several steps, such as one clip, is a stream. Sources of single steps form one together."""
    start, previous = 0, 0
    for length in given.feeds_of_each_source():
        if length > 1 or previous != 1:
            yield start
        start, previous = start + length, length
