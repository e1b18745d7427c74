"""The flow for a folder: converts each part, and again until the two ends of every link have one type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from autocast.base.errors import CalibrationDataError, UsageError, listing
from autocast.base.log import keeping_warnings, logger, warn, warnings_so_far
from autocast.data.readers.objects import label_of, reusable
from autocast.flows.convert import Conversion, convert_model
from autocast.flows.folders.contents import Contents
from autocast.flows.folders.data import FolderData
from autocast.flows.folders.links import ends_to_widen, find_links
from autocast.flows.folders.options import options_of_part
from autocast.flows.measure import Request
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.report.folder import folder_record
from autocast.report.report import Report
from autocast.runtime.providers import select
from autocast.verify.judge.criteria import Criteria


class FolderConversion(NamedTuple):
    models: Mapping[str, Graph]
    report: Report


@dataclass(frozen=True)
class _Part:
    request: Request
    conversion: Conversion
    borrowed_from: str | None = None


def convert_folder(contents: Contents, data: Any, options: Options, output: Path) -> FolderConversion:
    originals = contents.models
    shared = FolderData(reusable(data), originals, select(options.reference_providers, options.trt_plugins))
    parts = _convert_each(contents, shared, options, output)
    links = find_links(originals, shared.links(), shared.recorded)

    while pins := ends_to_widen(links, originals, _graphs(parts)):
        for name, reasons in pins.items():
            request = parts[name].request
            if reasons.keys() <= request.fp32_interface.keys():
                raise UsageError(f"{name}: '{min(reasons)}' cannot be FP32 as its other end is. Give --keep_io_types.")
            logger.info("Converting %s again, with %s in FP32.", name, listing(reasons, 2))
            request = replace(request, fp32_interface={**request.fp32_interface, **reasons})
            parts[name] = replace(parts[name], request=request, conversion=_convert(request))

    entries = [
        {"name": name, "borrowed_from": part.borrowed_from, "report": part.conversion.report.to_dict()}
        for name, part in parts.items()
    ]
    record = folder_record(str(contents.folder), str(output), entries, sorted(set(shared.links())), warnings_so_far())
    return FolderConversion(_graphs(parts), Report(record))


def _convert_each(contents: Contents, shared: FolderData, options: Options, output: Path) -> dict[str, _Part]:
    requests = {}
    for name, graph in contents.models.items():
        own_options = options_of_part(options, graph, contents.models.values())
        Criteria.of(own_options, graph)  # so that a wrong name is refused before anything slow
        requests[name] = Request(graph, own_options, str(contents.folder / name), str(output / name))

    parts: dict[str, _Part] = {}
    misfits: dict[str, CalibrationDataError] = {}
    for name, request in requests.items():
        logger.info("Converting %s", name)
        found = shared.of(name)
        if found is None:
            continue
        request = replace(request, data=found.data)
        try:
            parts[name] = _Part(request, _convert(request), found.borrowed_from)
        except CalibrationDataError as error:
            if name in shared.recorded:
                raise
            misfits[name] = error
    if not parts:
        raise next(iter(misfits.values()), None) or CalibrationDataError(
            f"{label_of(shared.data)}: no model of {contents.folder} ran while that was recorded."
        )

    for name in (name for name in requests if name not in parts):
        why = "the data does not fit it" if name in misfits else "it never ran, and no sibling's feeds fit"
        warn(f"{name} is converted by the rules alone, and is not verified: {why}. {misfits.get(name, '')}".strip())
        request = replace(requests[name], may_run=False, why_no_run=why)
        parts[name] = _Part(request, _convert(request))
    return {name: parts[name] for name in requests}


def _convert(request: Request) -> Conversion:
    with keeping_warnings():
        return convert_model(request)


def _graphs(parts: Mapping[str, _Part]) -> dict[str, Graph]:
    return {name: part.conversion.graph for name, part in parts.items()}
