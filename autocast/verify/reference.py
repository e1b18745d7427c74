"""Chooses the feeds to verify on, and stores the original model's outputs on them.

Verification runs as many feeds as a fixed budget of work allows, and at least 64. If those are not all, it takes the
feeds that gave the extreme ranges in calibration, and a random sample of the rest. Feeds are chosen by a fingerprint
of their content, so the order of the user's samples does not matter.

The original runs only once. ``Reference`` takes its outputs from calibration's own runs, keeps them in scratch space,
and gives them to the judge of every converted model. It also stores the taps of ``decisions.py`` and ``pieces.py``.

If nothing here can run some operator, such as a TensorRT plugin, both models are cut off before it (``runnable_part``).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from autocast.arrays import Feed, Outputs
from autocast.calibration.calibrate import Original
from autocast.calibration.statistics import Statistics
from autocast.data.columns import Column, spooled
from autocast.data.feeds import Feeds, Runs
from autocast.files import Spool
from autocast.graph import protos
from autocast.graph.dataflow import shape_inputs
from autocast.graph.editor import Editor
from autocast.graph.graph import Graph
from autocast.graph.sessions import is_worth_optimising, on_runtime
from autocast.graph.weights import Array
from autocast.graph.work import Work
from autocast.runtime.providers import Backend
from autocast.targets.speed import FP32_BYTES
from autocast.verify.decisions import Decision, Replay, Replaying, Taps, add_replays, counterpart, find_decisions, tap
from autocast.verify.emulation import emulate, with_fixed_draws
from autocast.verify.pieces import Unpacked, Unpacker, members
from autocast.verify.statistic import relative_error

_MIN_FEEDS = 64  # a sample of n feeds vouches for all but about 3/n of similar inputs
_MAX_STORED_FEEDS = 4000  # the most that the budget allows: BUDGET / _WORK_OF_A_RUN
_MAX_STORED_BYTES = 1 << 30  # of the original's outputs
_MIN_FEEDS_FOR_A_FIRST_LOOK = 8
_MAX_STRETCHES = 24  # of consecutive steps, for a model with state

# Work is counted in multiply-adds, and other costs as the multiply-adds that take as long on a CPU.
BUDGET = 2e11  # for verifying one model
_GREAT_WORK = 5e12  # above this, fewer feeds are tried first
_WORK_OF_A_RUN = 5e7  # the fixed cost of one run
_WORK_OF_A_NODE = 5e5
_WORK_OF_AN_ELEMENT = 100  # of writing and rounding one activation, or of reading one weight from a mapped file
_GUESSED_TRIPS = 100  # of a loop


def affordable_feeds(graph: Graph, statistics: Statistics) -> int:
    """Return how many feeds the budget of work allows, but at least 64."""
    return max(int(BUDGET / work_of_a_run(graph, Work(graph, statistics.shapes))), _MIN_FEEDS)


def feeds_for_a_first_look(graph: Graph, statistics: Statistics) -> int | None:
    """Return how many feeds to try first if even 64 take very long or give huge outputs, and otherwise ``None``."""
    work = Work(graph, statistics.shapes)
    output_bytes = FP32_BYTES * sum(map(work.elements, graph.fp32_among(graph.outputs)))
    count = int(min(_GREAT_WORK / work_of_a_run(graph, work), _MAX_STORED_BYTES / max(output_bytes, 1)))
    return max(count, _MIN_FEEDS_FOR_A_FIRST_LOOK) if count < _MIN_FEEDS else None


def work_of_a_run(graph: Graph, work: Work) -> float:
    """Estimate the time of one emulated run on a CPU, in multiply-adds.

    At batch size 1 a large MatMul spends far longer on reading its weight than on multiplying by it.
    """
    total = _WORK_OF_A_RUN
    for node in graph.nodes:
        weights = filter(graph.is_foldable, node.inputs if node.is_compute_bound else ())
        elements = sum(map(work.elements, graph.fp32_among([*weights, *node.outputs])))
        is_in_a_loop = any(map(graph.is_loop, graph.owners_of(node.scope)))
        once = _WORK_OF_A_NODE + work.multiply_adds(node) + _WORK_OF_AN_ELEMENT * elements
        total += once * _GUESSED_TRIPS if is_in_a_loop else once
    return total


def choose_feeds(feeds: Feeds, most: int, statistics: Statistics) -> list[int]:
    """Return the indices of up to ``most`` feeds to verify on."""
    if len(feeds) <= most:
        return list(range(len(feeds)))
    if feeds.runs is None:
        return sorted(_extremes_and_a_sample(feeds, most, statistics))
    wanted = _extremes_and_a_sample(feeds, min(most, _MAX_STRETCHES), statistics)
    return sorted(_runs_and_stretches(feeds, feeds.runs, wanted, most))


def _runs_and_stretches(feeds: Feeds, runs: Runs, wanted: Sequence[int], most: int) -> list[int]:
    """Choose the steps of a model with state, whose feeds form runs in which each step takes the previous one's state.

    Drift shows late, so half of the feeds are whole runs. The rest are short stretches from all over the data, which
    end at a ``wanted`` feed or at the last step of a run.
    """
    by_start = {run.start: run for run in runs.each()}
    starts = dict.fromkeys([*map(runs.start_of, wanted), *sorted(by_start, key=feeds.fingerprint)])
    in_whole_runs = [feed for start in starts for feed in by_start[start]]

    length = max(most // 2 // _MAX_STRETCHES, 1)
    last_steps = [by_start[start][-1] for start in list(starts)[: _MAX_STRETCHES // 4]]
    ends = [*last_steps, *wanted]
    in_stretches = [feed for end in ends for feed in range(max(end - length + 1, runs.start_of(end)), end + 1)]
    return list(dict.fromkeys([*in_whole_runs[: math.ceil(most / 2)], *in_stretches, *in_whole_runs]))[:most]


def _extremes_and_a_sample(feeds: Feeds, most: int, statistics: Statistics) -> list[int]:
    """Choose ``most`` distinct feeds: 3/8 for their large tensors, 1/8 for their small ones, and the rest at random.

    The feeds with the lowest fingerprints serve as the random sample.
    """
    ranges = statistics.ranges.values()
    by_peak = sorted(ranges, key=lambda seen: (-seen.peak, seen.peak_feed))
    by_mean = sorted(ranges, key=lambda seen: (seen.mean or math.inf, seen.smallest_feed))
    chosen: dict[int, int] = {}  # by fingerprint

    def take(indices: Iterable[int], until: int) -> None:
        for index in indices:
            if len(chosen) < until and 0 <= index < len(feeds):
                chosen.setdefault(feeds.fingerprint(index), index)

    take((seen.peak_feed.number for seen in by_peak), until=math.ceil(most * 3 / 8))
    take((seen.smallest_feed.number for seen in by_mean if seen.mean), until=most // 2)
    take(sorted(range(len(feeds)), key=feeds.fingerprint), until=most)
    return list(chosen.values())


# The stored outputs

Subject = str | Decision  # an output, by its name, or the float operands of a decision


class PieceKey(NamedTuple):
    """Identifies one piece of a subject over all feeds."""

    member: int  # the position among the subject's tensors
    place: int  # the position among that tensor's pieces


def measurable(graph: Graph, feeds: Feeds, backend: Backend, seed: int) -> Original:
    """Return the original in the form in which it runs: with fixed random draws, and any 16-bit parts emulated."""
    return Original(emulate(with_fixed_draws(graph, seed)), feeds, backend, shape_inputs(graph))


def runnable_part(graph: Graph, missing: Collection[str]) -> Graph:
    """Return the graph without the nodes of the ``missing`` operators, and without all that depends on them.

    Each tensor that such a node would read becomes an output. Its name comes from the node and the position, because a
    Cast may give the tensor another name in a converted model.
    """
    if not missing:
        return graph
    editor = Editor(graph)
    main = editor.proto.graph
    cannot_run = {node.name for node in graph.nodes if node.op in missing}
    dropped: set[str] = set()
    lost: set[str] = set()  # the values that cannot be computed
    for node in list(main.node):
        scopes = [scope for body in protos.bodies(node) for scope in protos.scopes(body)]
        nodes = [node, *(inner for scope in scopes for inner in scope.node)]
        reads = {value for each in nodes for value in each.input} | {out.name for each in scopes for out in each.output}
        is_missing = any(each.name in cannot_run for each in nodes)
        if is_missing or reads & lost:
            dropped.add(node.name)
            lost.update(filter(None, node.output))
        for position, value in enumerate(node.input if is_missing else ()):
            if value in graph.writers and value not in lost and graph.types.get(value) and not graph.is_foldable(value):
                name = editor.add("Identity", [value], editor.name(f"input {position} of {node.name}"))
                editor.add_output(name, graph.types[value], graph.static_shape(value))
    protos.remove_named(main.node, dropped)
    for declared in (main.output, main.value_info):
        protos.remove_named(declared, lost)
    return editor.to_graph()


class Reference:
    """The original's outputs and decisions, by the index of the feed. It is calibration's ``Observer``."""

    def __init__(self, graph: Graph, feeds: Feeds, backend: Backend, seed: int, missing: Collection[str] = ()) -> None:
        self.missing = missing  # the operators that cannot run here
        self.graph = graph = runnable_part(graph, missing)
        self.feeds = feeds
        self.seed = seed
        self.original = measurable(graph, feeds, backend, seed)
        # Each decision's node in the graph that really runs, which differs if the original has 16-bit or random parts.
        nodes = {decision: counterpart(self.original.graph, decision) for decision in find_decisions(graph)}
        self._deciders = {decision: node for decision, node in nodes.items() if node is not None}
        self._taps: dict[Decision, Taps] = {}
        # For each subject, the values of the graph that its tensors hold.
        self.subjects: dict[Subject, list[str]] = {name: [name] for name in graph.outputs}
        self.subjects |= {decision: node.inputs_at(decision.operands) for decision, node in self._deciders.items()}
        self._unpacker = Unpacker(self.original.graph, itertools.chain(*self.subjects.values()))
        self._stored: dict[int, dict[str, list[Column]]] = {}  # by feed and name: the members of each output and tap
        self._stored_bytes = 0
        self._spool = Spool()
        self._latest: tuple[Graph, Replaying] | None = None  # the last argument and result of `replaying`

    @property
    def backend(self) -> Backend:
        return self.original.backend

    def tensors(self, index: int, subject: Subject) -> list[Array]:
        """Return the original's tensors on one feed: an output's members, or a decision's operands."""
        if isinstance(subject, str):
            return [column.read() for column in self._stored[index][subject]]
        return [subject.operand_values(self._read_tap(index, tap)) for tap in self._taps[subject].operands]

    def unpack(self, index: int, subject: Subject, tensors: Sequence[Array]) -> dict[PieceKey, Unpacked]:
        """Split a subject's float tensors, as either model gave them on this feed, into pieces. Omit empty ones."""
        pieces: dict[PieceKey, Unpacked] = {}
        for member, (value, tensor) in enumerate(zip(itertools.cycle(self.subjects[subject]), tensors)):
            if tensor.dtype.kind == "f" and tensor.size:
                unpacked = self._unpacker.unpack(value, tensor, partial(self._read_tap, index))
                pieces |= {PieceKey(member, place): each for place, each in enumerate(unpacked) if each.values.size}
        return pieces

    def choice(self, index: int, decision: Decision) -> Array:
        """Return the original's choice on one feed, which is a tape if the decision lies in a subgraph."""
        return self._read_tap(index, self._taps[decision].choice)

    def feed(self, index: int, replays: Sequence[Replay]) -> Feed:
        """Return a feed, with the original's choices as extra inputs for a model that replays them."""
        return self.feeds[index] | {replay.given: self.choice(index, replay.decision) for replay in replays}

    def replaying(self, graph: Graph) -> Replaying:
        """Return the graph with the original's random draws and decisions. The last result is cached."""
        latest = self._latest
        if latest is None or latest[0] is not graph:
            runnable = with_fixed_draws(runnable_part(graph, self.missing), self.seed)
            latest = self._latest = graph, add_replays(runnable, list(self._deciders))
        return latest[1]

    def expose(self, editor: Editor) -> None:
        """Add the taps to a copy of the original. They get the same names in every copy."""
        for decision, node in self._deciders.items():
            self._taps[decision] = tap(editor, decision, node, node.outputs[-1])
        self._unpacker.expose(editor)

    def store(self, index: int, outputs: Outputs) -> None:
        """Store the outputs of one of calibration's runs, within a budget: the verified feeds are not yet chosen."""
        if len(self._stored) < _MAX_STORED_FEEDS and self._stored_bytes < _MAX_STORED_BYTES:
            self._store(index, outputs)

    def _store(self, index: int, outputs: Outputs) -> None:
        names = [*self.graph.outputs, *self._unpacker.taps]
        names += [name for taps in self._taps.values() for name in (taps.choice, *taps.operands)]
        self._stored[index] = {name: [spooled(each, self._spool) for each in members(outputs[name])] for name in names}
        self._stored_bytes += sum(each.nbytes for name in names for each in members(outputs[name]))

    def run_missing(self, indices: Sequence[int]) -> None:
        """Run the original on those of the feeds whose outputs are not yet stored."""
        missing = [index for index in indices if index not in self._stored]
        if not missing:
            return
        editor = Editor(self.original.graph)
        self.expose(editor)
        with self.original.load(editor.finish()) as loaded:
            for index, outputs in self.original.run(loaded, missing, "Running the original"):
                self._store(index, outputs)

    def optimiser_drift(self, index: int) -> float:
        """Return the relative error that ONNX Runtime's optimisations alone cause in the FP32 original, on one feed."""
        # The stored outputs may come from calibration, whose probes prevent some fusions. So either run may differ.
        graph = self.original.graph
        errors = [0.0]
        backends = [replace(self.backend, unoptimised=True)]
        if is_worth_optimising(graph.proto, len(self.feeds)):
            backends.append(self.backend)
        for backend in backends:
            with on_runtime(graph.proto, graph.weights, backend, len(self.feeds)) as loaded:
                outputs = loaded.run(self.feeds[index])
            for name in graph.outputs:
                errors += map(relative_error, self.tensors(index, name), members(outputs[name]))
        return max(errors)

    def _read_tap(self, index: int, name: str) -> Array:
        return self._stored[index][name][0].read()
