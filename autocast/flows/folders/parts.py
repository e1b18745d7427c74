"""Gives each part of a folder its data, whether it is converted or compared."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from autocast.base.errors import CalibrationDataError
from autocast.base.log import keeping_warnings, logger, warn, warnings_so_far
from autocast.data.readers.objects import label_of
from autocast.flows.folders.contents import Contents
from autocast.flows.folders.data import FolderData
from autocast.flows.folders.options import options_of_part
from autocast.flows.measure import Request
from autocast.options import Options
from autocast.report.folder import folder_record
from autocast.report.report import Report
from autocast.verify.judge.criteria import Criteria

T = TypeVar("T")


class Part(NamedTuple, Generic[T]):
    request: Request
    outcome: T
    borrowed_from: str | None = None


def requests_for(contents: Contents, options: Options, output: Path) -> dict[str, Request]:
    requests = {}
    for name, graph in contents.models.items():
        own_options = options_of_part(options, graph, contents.models.values())
        Criteria.of(own_options, graph)  # so that a wrong name is refused before anything slow
        requests[name] = Request(graph, own_options, str(contents.folder / name), str(output / name))
    return requests


def work_on_each(
    requests: Mapping[str, Request], shared: FolderData, work: Callable[[str, Request], T], without_data: str
) -> dict[str, Part[T]]:
    """``without_data`` says what happens to a part that no data fits."""
    parts: dict[str, Part[T]] = {}
    misfits: dict[str, CalibrationDataError] = {}
    for name, request in requests.items():
        logger.info("Working on %s", name)
        found = shared.of(name)
        if found is None:
            continue
        request = replace(request, data=found.data)
        try:
            with keeping_warnings():
                parts[name] = Part(request, work(name, request), found.borrowed_from)
        except CalibrationDataError as error:
            if name in shared.recorded:
                raise
            misfits[name] = error
    if not parts:
        raise next(iter(misfits.values()), None) or CalibrationDataError(
            f"{label_of(shared.data)}: no model of the folder ran while that was recorded."
        )

    for name in (name for name in requests if name not in parts):
        why = "the data does not fit it" if name in misfits else "it never ran, and no sibling's feeds fit"
        warn(f"{name} {without_data}: {why}. {misfits.get(name, '')}".strip())
        request = replace(requests[name], may_run=False, why_no_run=why)
        with keeping_warnings():
            parts[name] = Part(request, work(name, request))
    return {name: parts[name] for name in requests}


def report_of(
    original: Path, converted: Path, shared: FolderData, parts: Mapping[str, Part[T]], report: Callable[[T], Report]
) -> Report:
    entries = [
        {
            "name": name,
            "calls": shared.calls(name),
            "borrowed_from": part.borrowed_from,
            "report": report(part.outcome).to_dict(),
        }
        for name, part in parts.items()
    ]
    return Report(folder_record(str(original), str(converted), entries, sorted(set(shared.links())), warnings_so_far()))
