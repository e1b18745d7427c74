"""Makes whole feeds of data that lacks the state, by running the original from step to step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autocast.analysis.patterns.state import StatePair, fed_back_pairs
from autocast.base import syntax
from autocast.base.arrays import Feed, Outputs
from autocast.base.errors import CalibrationDataError, RunError, listing, suggestion
from autocast.base.files import Spool
from autocast.base.log import logger, progress, warn
from autocast.data.columns import Column, Source, spooled
from autocast.data.feeds import Feeds
from autocast.data.inputs import inputs_of
from autocast.data.rollouts.first_state import first_state
from autocast.data.rollouts.tokens import LanguageModel
from autocast.data.runs import Runs, next_state
from autocast.ir import protos
from autocast.ir.graph import Graph
from autocast.options import Options

DEFAULT_STEPS = 8


@dataclass(frozen=True)
class Statefulness:
    """The inputs that a rollout can supply."""

    pairs: Sequence[StatePair]
    language: LanguageModel | None
    named: Collection[str]  # the inputs that --state names

    @staticmethod
    def of(graph: Graph, options: Options) -> Statefulness:
        named = [name for _, name in syntax.parse_states(options.state, graph.outputs)]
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
        return first_state(states, inputs, feed, syntax.parse_shapes(self._options.input_shapes))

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
