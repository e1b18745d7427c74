"""Finds a model's state: the outputs that the caller feeds back as inputs, such as a key-value cache.

State matters in two ways. Both ends of a pair must have one type, or the caller could not feed the output back. And a
state to which each step adds, an *accumulator*, loses small steps in 16 bits, which no single verified call shows.

ONNX does not record what a caller feeds back, so ``state_pairs`` takes the first evidence that it finds:

1. the user's ``--state OUTPUT:INPUT``;
2. names that differ only in a word of direction, such as ``past.0.key`` and ``present.0.key``;
3. the structure: the output is the input with new values appended, or the next state of an LSTM or an Attention node.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from autocast import parsing
from autocast.arrays import FLOAT
from autocast.errors import UsageError, listing, suggestion
from autocast.graph.dataflow import Along, downstream, origins, unlabelled, upstream
from autocast.graph.graph import Graph
from autocast.graph.node import Node
from autocast.graph.operators import ADDING, BIAS, CARRY, PASSING, Effect

# The words with which exporters tell the two names of a pair apart, and the words that suggest a state at all.
_DIRECTION_WORD = re.compile(r"past|present|prev|next|new|input|output|in|out")
_STATE_WORD = re.compile(r"past|present|prev|next|new|(state|cache|hidden|memory|history|buffer)s?\d*|kv|[hc]x?\d*")
_IN_A_TOTAL = PASSING | ADDING | {Effect.MULTIPLY, Effect.DIVIDE, Effect.BOUND}


class StatePair(NamedTuple):
    input: str
    output: str  # the caller passes it as `input` to the next call


class Accumulator(NamedTuple):
    state: str
    nodes: list[Node]  # the nodes that compute the next value of the state from the current one


def state_pairs(graph: Graph, given: Sequence[str] = ()) -> list[StatePair]:
    """Return the FP32 caches and recurrent states. ``given`` holds the entries of ``--state``."""
    stated = _given_pairs(graph, given)
    named = _pairs_by_name(graph, graph.fp32_among)
    pairs = []
    for name in graph.fp32_among(graph.inputs):
        if name in stated:
            pairs.append(StatePair(name, stated[name]))
            continue
        outputs = [named[name]] if name in named else _outputs_updating(graph, name)
        pairs += [StatePair(name, output) for output in outputs if output != name and _same_rank(graph, name, output)]
    return pairs


def fed_back_pairs(graph: Graph, given: Sequence[str] = ()) -> list[StatePair]:
    """Return the FP32 states and also those of other types, such as an integer count of frames."""

    def others(values: Iterable[str]) -> list[str]:
        return [value for value in values if graph.types.get(value) not in (FLOAT, 0, None)]

    found = _pairs_by_name(graph, others) | _given_pairs(graph, given)
    return state_pairs(graph, given) + [StatePair(name, found[name]) for name in others(found)]


def _given_pairs(graph: Graph, entries: Sequence[str]) -> dict[str, str]:
    """Check the entries of ``--state`` against the model, and return the output for each input that they name."""
    pairs = {}
    for output, name in parsing.parse_states(entries, graph.outputs):
        for noun, value, known in (("output", output, graph.outputs), ("input", name, graph.inputs)):
            if value not in known:
                hint = suggestion(value, known) or " The form is OUTPUT:INPUT."
                raise UsageError(f"--state: the model has no {noun} '{value}'. It has {listing(known, 20)}.{hint}")
        if not graph.types.get(name) or graph.types.get(name) != graph.types.get(output):
            raise UsageError(f"--state: '{output}' and '{name}' must be tensors of one type.")
        pairs[name] = output
    return pairs


def accumulators(graph: Graph, pairs: Sequence[StatePair]) -> Iterator[Accumulator]:
    """Yield the states to which each step adds, whether a Loop or Scan carries them or the caller does."""
    for carry in graph.nodes:
        if carry.op == CARRY and len(carry.inputs) > 1 and graph.enters_subgraph(carry):
            state = carry.outputs[0]
            cycle = _adding_path(graph, state, carry.inputs[1:], graph.scope_of[state])
            if cycle:
                yield Accumulator(state, [carry, *cycle])
    for pair in pairs:
        cycle = _adding_path(graph, pair.input, [pair.output], 0)
        if cycle:
            yield Accumulator(pair.input, [graph.producers[pair.input], *cycle])


def _adding_path(graph: Graph, start: str, ends: Iterable[str], scope: int) -> list[Node]:
    """Return the elementwise nodes from ``start`` to ``ends`` if one of them is an addition, and otherwise none."""

    def passes(node: Node) -> bool:
        # Exporters write `state + a @ b` as one Gemm.
        is_fused_sum = node.op == "Gemm" and bool(node.input(BIAS)) and not graph.is_foldable(node.inputs[BIAS])
        return (node.effect in _IN_A_TOTAL or is_fused_sum) and node.scope >= scope

    after_start = downstream(graph, unlabelled([start]), passes, Along.DATA).nodes
    between = list(upstream(graph, unlabelled(ends), after_start.__contains__, Along.DATA).nodes)
    return between if any(node.effect in ADDING or node.op == "Gemm" for node in between) else []


def _pairs_by_name(graph: Graph, of_the_type: Callable[[Iterable[str]], list[str]]) -> dict[str, str]:
    """Return the output for each input whose name differs from it only in words such as "past" and "present".

    ``of_the_type`` selects the names to consider.
    """
    if len(graph.fp32_among(graph.inputs)) == 1 and len(graph.outputs) == 1:
        return {}  # one stage of a pipeline, such as from `hidden_states` to `hidden_states_out`
    outputs_by_stem = {_stem(name): name for name in of_the_type(graph.outputs)}
    alike = {name: outputs_by_stem[_stem(name)] for name in of_the_type(graph.inputs) if _stem(name) in outputs_by_stem}
    # `input_image` and `output_image` share a stem too. So a pair counts only if its names have a word for state,
    # or if the model has another input and another output that can be its real interface.
    has_other_interface = bool(alike) and graph.inputs[0] not in alike and len(graph.outputs) > len(alike)
    pairs = {}
    for name, output in alike.items():
        says_state = any(_STATE_WORD.fullmatch(word) for word in _words(name) + _words(output))
        if says_state or (has_other_interface and graph.shape(name) == graph.shape(output)):
            pairs[name] = output
    return pairs


def _words(name: str) -> list[str]:
    """Split a name into lower-case words, after unifying two common spellings."""
    shortened = re.sub(r"(past|present)_key_values", r"\1", name.lower())
    shortened = re.sub(r"^(state|h|c)_?[n0]$", r"\1", shortened)  # as from h0 to hn
    return re.split(r"[._/:-]", shortened)


def _stem(name: str) -> str:
    """Return the name without its words of direction, or the whole name if only numbers would remain."""
    stem = ".".join(word for word in _words(name) if not _DIRECTION_WORD.fullmatch(word))
    is_cache = re.search("past|present", name.lower()) is not None
    return stem if stem.strip(".0123456789") or is_cache else name


def _same_rank(graph: Graph, first: str, second: str) -> bool:
    """Whether the two tensors have the same rank, as far as their ranks are known."""
    shapes = graph.shape(first), graph.shape(second)
    return len({len(shape) for shape in shapes if shape is not None}) <= 1


def _outputs_updating(graph: Graph, name: str) -> list[str]:
    """Return the outputs that hold this input with computed values appended, or an operator's next value of it."""
    shape = graph.shape(name) or ()
    can_grow = not all(isinstance(size, int) for size in shape[1:])
    copies = downstream(graph, unlabelled([name]), _passes_values, Along.DATA).values
    updated: list[str] = []
    for value in copies:
        for node, position in graph.uses(value):
            if position in node.operator.states:
                updated += node.outputs[node.operator.states[position] :][:1]
            elif node.op == "Concat" and can_grow:
                parts = origins(graph, node.outputs[0], _passes_values)
                if any(part in graph.producers and part not in graph.inputs for part in parts):
                    updated += node.outputs
    reached = downstream(graph, unlabelled(filter(None, updated)), _passes_values, Along.DATA).values
    return sorted(output for output in set(graph.fp32_among(graph.outputs)) if output in reached)


def _passes_values(node: Node) -> bool:
    return node.effect in PASSING
