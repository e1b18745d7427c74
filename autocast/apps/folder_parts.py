"""Shares the user's data and options among the models of a folder, and finds the links between those models.

- Data. A recording holds the calls of each model that ran. A model that never ran borrows the feeds of a sibling, if it
  can run on them. Any other data is offered to every model.
- Options. A flag that names an input or an output goes only to the models that have it.
- Links. A link is an output of one model that the application passes to another. Both of its ends must have one type.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from autocast import parsing
from autocast.apps.folder_files import Contents
from autocast.arrays import FLOAT
from autocast.config import Options
from autocast.data.columns import Column, Input, Source, inputs_of
from autocast.data.feeds import Feeds
from autocast.data.layout import fits
from autocast.data.recordings import Recording, is_index
from autocast.data.sources import data_files, label_of, reusable
from autocast.errors import CalibrationDataError, ModelError
from autocast.graph.graph import Graph
from autocast.graph.operators import OUTPUT
from autocast.graph.sessions import on_runtime
from autocast.log import keeping_warnings, logger, warn, warnings_so_far
from autocast.measure import Request
from autocast.parsing import DEFAULT_KEY
from autocast.plan import Heading, Reason
from autocast.recorder.index import Link
from autocast.report.build import folder_record
from autocast.report.schema import ComparisonRecord, ConversionRecord, FolderRecord, PartRow
from autocast.runtime.providers import Backend, select
from autocast.verify.emulation import emulate
from autocast.verify.verdict import Criteria

T = TypeVar("T")


class FolderData:
    """The user's data, as the models of a folder share it. A model goes by its file's name within the folder."""

    def __init__(self, data: Any, models: Mapping[str, Graph], options: Options) -> None:
        self._data = reusable(data)
        self._models = models
        self._backend = select(options.reference_providers, options.trt_plugins)
        files = data_files(self._data)
        recordings = [Recording.open(file.parent) for file in files if is_index(file)]
        self._is_only_recordings = bool(files) and len(files) == len(recordings)
        # Each recording, with the digest under which it knows each of the models.
        self._recordings = [(recording, recording.find_parts(models)) for recording in recordings]
        self._lenders: dict[str, str] = {}
        self.recorded = {name for _, digests in self._recordings for name in digests}

    def work_on_each(
        self, requests: dict[str, Request], work: Callable[[str, Request], T], without_data: str
    ) -> dict[str, T]:
        """Give each of the ``requests`` its data, in place, and return what ``work`` makes of it.

        A part that no data fits comes last, with a warning. ``without_data`` says what then happens to it.
        """
        done: dict[str, T] = {}
        misfits: dict[str, CalibrationDataError] = {}
        for name, request in requests.items():
            logger.info("Working on %s", name)
            data = self._data
            if self._is_only_recordings and name not in self.recorded and not (data := self._borrow(name)):
                continue
            try:
                with keeping_warnings():
                    done[name] = work(name, replace(request, data=data))
                requests[name] = replace(request, data=data)
            except CalibrationDataError as error:
                if name in self.recorded:
                    raise
                misfits[name] = error
                self._lenders.pop(name, None)
        if not done:
            raise next(iter(misfits.values()), None) or CalibrationDataError(
                f"{label_of(self._data)}: no model of the folder ran while that was recorded."
            )

        for name in [name for name in requests if name not in done]:
            why = "the data does not fit it" if name in misfits else "it never ran, and no sibling's feeds fit"
            warn(f"{name} {without_data}: {why}. {misfits.get(name, '')}".strip())
            requests[name] = replace(requests[name], may_run=False, why_no_run=why)
            with keeping_warnings():
                done[name] = work(name, requests[name])
        return {name: done[name] for name in requests}

    def record(
        self, original: Path, converted: Path, records: Mapping[str, ConversionRecord | ComparisonRecord]
    ) -> FolderRecord:
        """Return the folder's record, from those of its parts."""
        parts = [PartRow(name, self._lenders.get(name), own, self._calls(name)) for name, own in records.items()]
        return folder_record(str(original), str(converted), parts, sorted(set(self.links())), warnings_so_far())

    def links(self) -> Iterator[Link]:
        """Yield the links that the recordings saw, with the models' names in place of their digests."""
        for recording, digests in self._recordings:
            for link in sorted(recording.index.links):
                for producer in (name for name in digests if digests[name] == link.producer):
                    for consumer in (name for name in digests if digests[name] == link.consumer):
                        yield Link(producer, link.output, consumer, link.input)

    def _calls(self, name: str) -> int:
        """Return how often the application ran the part."""
        models = [each.index.models[digests[name]] for each, digests in self._recordings if name in digests]
        return sum(model.total_calls for model in models)

    def _borrow(self, name: str) -> list[Source]:
        """Return the recorded calls of the most similar sibling on which this part runs, or none."""
        graph = self._models[name]
        for sibling in sorted(self.recorded, key=lambda other: (-self._shared_names(name, other), other)):
            if sources := _that_run(graph, list(_that_fit(graph, self._sources_of(sibling))), self._backend):
                self._lenders[name] = sibling
                return sources
        return []

    def _shared_names(self, first: str, second: str) -> int:
        one, other = self._models[first], self._models[second]
        return len({*one.inputs, *one.outputs} & {*other.inputs, *other.outputs})

    def _sources_of(self, name: str) -> Iterator[Source]:
        for recording, digests in self._recordings:
            if name in digests:
                yield from recording.sources(digests[name])


def _that_fit(graph: Graph, sources: Iterator[Source]) -> Iterator[Source]:
    """Yield the sources that have every input in a shape that the model takes. Other arrays are dropped."""
    inputs = inputs_of(graph)
    names = {spec.name for spec in inputs}
    for source in sources:
        if all(_can_feed(source, spec) for spec in inputs):
            yield replace(source, columns={key: column for key, column in source.columns.items() if key in names})


def _can_feed(source: Source, spec: Input) -> bool:
    column = source.columns.get(spec.name)
    if column is None:
        return not spec.required
    return not isinstance(column, Column) or spec.shape is None or fits(column.shape, spec.shape)


def _that_run(graph: Graph, sources: Sequence[Source], backend: Backend) -> list[Source]:
    """Return the sources on which the model runs. A decoder that needs a cache fails on a sibling's first steps."""
    if not sources:
        return []
    feeds = Feeds(graph, sources)
    runnable = emulate(graph)
    good = []
    with suppress(ModelError), on_runtime(runnable.proto, runnable.weights, backend) as loaded:
        for index, source in enumerate(sources):
            with suppress(CalibrationDataError):
                loaded.run(feeds[index])
                good.append(source)
    return good


# Options.

_BY_OUTPUT = ("tolerance", "atol", "rtol")
_BY_INPUT = ("input_shapes", "profile_shapes", "val_range")


def requests_for(contents: Contents, options: Options, output: Path) -> dict[str, Request]:
    """Return a request for each part, with its own options and no data yet."""
    requests = {}
    for name, graph in contents.models.items():
        own_options = _options_of_part(options, graph, contents.models.values())
        Criteria.of(own_options, graph)  # so that a wrong name is refused before anything slow
        requests[name] = Request(graph, own_options, str(contents.folder / name), str(output / name))
    return requests


def _options_of_part(options: Options, graph: Graph, all_parts: Collection[Graph]) -> Options:
    """Drop the entries that name an input or an output of another part.

    A name that no part has is left in, so that it is refused as it would be for one model.
    """
    foreign_inputs = {name for part in all_parts for name in part.inputs} - set(graph.inputs)
    all_outputs = {name for part in all_parts for name in part.outputs}
    foreign_outputs = all_outputs - {*graph.outputs, DEFAULT_KEY}

    changes: dict[str, Any] = {}
    for option in _BY_OUTPUT:
        limits = getattr(options, option)
        if isinstance(limits, Mapping):
            changes[option] = {name: limit for name, limit in limits.items() if name not in foreign_outputs}
    for option in _BY_INPUT:
        entries = getattr(options, option)
        changes[option] = tuple(
            entry for entry in entries if _names_one_of(entry, graph.inputs) or not _names_one_of(entry, foreign_inputs)
        )
    pairs = zip(options.state, parsing.parse_states(options.state, all_outputs), strict=True)
    own = [entry for entry, (output, name) in pairs if output not in foreign_outputs and name not in foreign_inputs]
    return replace(options, state=tuple(own), **changes)


def _names_one_of(entry: str, inputs: Collection[str]) -> bool:
    return bool(parsing.names_matching(entry.rpartition(":")[0], inputs))


# Links.


def find_links(models: Mapping[str, Graph], seen: Iterable[Link], recorded: Collection[str]) -> list[Link]:
    """Return the float links that the recording has ``seen``, and those that it may have missed.

    If a part never ran, every output and input whose declared shapes fit counts as a link.
    The recorder also misses a slice of an output. So an input with no known source is linked if just one output fits.
    """
    links = set(seen)
    explained = {(link.consumer, link.input) for link in links}
    guesses = defaultdict(list)
    for producer, consumer in itertools.permutations(models, 2):
        for link in _possible_links(models, producer, consumer):
            if producer not in recorded or consumer not in recorded:
                links.add(link)
            elif (consumer, link.input) not in explained:
                guesses[consumer, link.input].append(link)
    links.update(fitting[0] for fitting in guesses.values() if len(fitting) == 1)
    return sorted(link for link in links if _types(models, link) == (FLOAT, FLOAT))


def _possible_links(models: Mapping[str, Graph], producer: str, consumer: str) -> Iterator[Link]:
    giving, taking = models[producer], models[consumer]
    inputs = [name for name in taking.fp32_among(taking.inputs) if name not in taking.defaults]
    for output, name in itertools.product(giving.fp32_among(giving.outputs), inputs):
        given, taken = giving.shape(output), taking.shape(name)
        if given is not None and taken is not None:
            sizes = zip(given, taken, strict=False)
            differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
            if differ or len(given) != len(taken):
                continue
        yield Link(producer, output, consumer, name)


def _types(models: Mapping[str, Graph], link: Link) -> tuple[int | None, int | None]:
    return models[link.producer].types.get(link.output), models[link.consumer].types.get(link.input)


def ends_to_widen(
    links: Iterable[Link], originals: Mapping[str, Graph], converted: Mapping[str, Graph]
) -> dict[str, dict[str, Reason]]:
    """Return each part's Input and Output nodes that are 16-bit although the other end of their link is FP32."""
    pins: dict[str, dict[str, Reason]] = {}
    for link in links:
        given, taken = _types(converted, link)
        if given == taken:
            continue
        if given == FLOAT:
            part, why = link.consumer, f"it takes the FP32 '{link.output}' of {link.producer}"
            nodes = [originals[part].producers[link.input]]
        else:
            part, why = link.producer, f"it becomes the FP32 '{link.input}' of {link.consumer}"
            nodes = [node for node in originals[part].consumers(link.output) if node.op == OUTPUT]
        for node in nodes:
            pins.setdefault(part, {}).setdefault(node.name, Reason(Heading.TIED, why))
    return pins
