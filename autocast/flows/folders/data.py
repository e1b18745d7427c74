"""Finds each part's data: its own, a sibling's that fits, or none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from autocast.base.errors import CalibrationDataError, ModelError
from autocast.data.columns import Column, Source
from autocast.data.feeds import Feeds
from autocast.data.inputs import Input, inputs_of
from autocast.data.layout import fits
from autocast.data.readers.objects import data_files
from autocast.data.readers.recordings import Recording, is_index
from autocast.emulation.model import emulate
from autocast.ir.graph import Graph
from autocast.ir.running.sessions import on_runtime
from autocast.recorder.index import Link
from autocast.runtime.providers import Backend


@dataclass(frozen=True)
class PartData:
    data: Any
    borrowed_from: str | None = None


class FolderData:
    """The user's data, as the models of a folder share it. They go by their names there."""

    def __init__(self, data: Any, models: Mapping[str, Graph], backend: Backend) -> None:
        self.data = data
        self._models = models
        self._backend = backend
        files = data_files(data)
        self._recordings = [Recording.open(file.parent) for file in files if is_index(file)]
        self._is_only_recordings = bool(files) and len(files) == len(self._recordings)
        self._digests = [recording.find_parts(models) for recording in self._recordings]
        self.recorded = {name for digests in self._digests for name in digests}

    def links(self) -> Iterator[Link]:
        for recording, digests in zip(self._recordings, self._digests, strict=True):
            for link in sorted(recording.index.links):
                for producer in (name for name in digests if digests[name] == link.producer):
                    for consumer in (name for name in digests if digests[name] == link.consumer):
                        yield Link(producer, link.output, consumer, link.input)

    def calls(self, name: str) -> int:
        """How often the application ran the part."""
        pairs = zip(self._recordings, self._digests, strict=True)
        return sum(recording.index.models[digests[name]].total_calls for recording, digests in pairs if name in digests)

    def of(self, name: str) -> PartData | None:
        if name in self.recorded or not self._is_only_recordings:
            return PartData(self.data)
        graph = self._models[name]
        for sibling in sorted(self.recorded, key=lambda other: (-self._shared_names(name, other), other)):
            sources = _that_run(graph, list(_that_fit(graph, self._sources_of(sibling))), self._backend)
            if sources:
                return PartData(sources, sibling)
        return None

    def _shared_names(self, first: str, second: str) -> int:
        one, other = self._models[first], self._models[second]
        return len({*one.inputs, *one.outputs} & {*other.inputs, *other.outputs})

    def _sources_of(self, name: str) -> Iterator[Source]:
        for recording, digests in zip(self._recordings, self._digests, strict=True):
            if name in digests:
                yield from recording.sources(digests[name])


def _that_fit(graph: Graph, sources: Iterator[Source]) -> Iterator[Source]:
    """The sources that have every input in a shape that the model takes, less the arrays that it does not take."""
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
    """The sources on which the model runs. A decoder that needs a cache fails on a sibling's first steps."""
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
