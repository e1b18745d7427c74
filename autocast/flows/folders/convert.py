"""The flow for a folder: converts each part, and again until the two ends of every link have one type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from autocast.base.errors import UsageError, listing
from autocast.base.log import keeping_warnings, logger
from autocast.data.readers.objects import reusable
from autocast.flows.convert import Conversion
from autocast.flows.folders.contents import Contents
from autocast.flows.folders.data import FolderData
from autocast.flows.folders.links import ends_to_widen, find_links
from autocast.flows.folders.parts import Part, report_of, requests_for, work_on_each
from autocast.flows.folders.progress import Progress
from autocast.flows.measure import Request
from autocast.ir.graph import Graph
from autocast.options import Options
from autocast.plan import FolderPlan
from autocast.report.report import Report
from autocast.runtime.providers import select

_WITHOUT_DATA = "is converted by the rules alone, and is not verified"


class FolderConversion(NamedTuple):
    models: Mapping[str, Graph]
    plan: FolderPlan
    report: Report


def convert_folder(
    contents: Contents, data: Any, options: Options, output: Path, plan: FolderPlan | None, progress: Progress
) -> FolderConversion:
    originals = contents.models
    shared = FolderData(reusable(data), originals, select(options.reference_providers, options.trt_plugins))
    requests = requests_for(contents, options, output)
    if plan is not None:
        requests = _replaying(requests, plan)
    without_data = _WITHOUT_DATA if plan is None else "is not verified"
    parts = work_on_each(requests, shared, lambda _, request: progress.convert(request), without_data)
    links = find_links(originals, shared.links(), shared.recorded) if plan is None else list(shared.links())

    while pins := ends_to_widen(links, originals, _graphs(parts)):
        for name, reasons in pins.items():
            request = parts[name].request
            if plan is not None:
                raise UsageError(f"{name}: the plan leaves '{min(reasons)}' in 16 bits, but {min(reasons.items())[1]}.")
            if reasons.keys() <= request.fp32_interface.keys():
                raise UsageError(f"{name}: '{min(reasons)}' cannot be FP32 as its other end is. Give --keep_io_types.")
            logger.info("Converting %s again, with %s in FP32.", name, listing(reasons, 2))
            request = replace(request, fp32_interface={**request.fp32_interface, **reasons})
            with keeping_warnings():
                parts[name] = Part(request, progress.convert(request), parts[name].borrowed_from)

    report = report_of(contents.folder, output, shared, parts, lambda conversion: conversion.report)
    plans = FolderPlan({name: part.outcome.plan for name, part in parts.items()})
    return FolderConversion(_graphs(parts), plans, report)


def _replaying(requests: Mapping[str, Request], plan: FolderPlan) -> dict[str, Request]:
    if requests.keys() != plan.parts.keys():
        raise UsageError(f"The plan is for {listing(plan.parts)}, but the folder holds {listing(requests)}.")
    return {
        name: replace(request, plan=plan.parts[name], options=plan.parts[name].applied_to(request.options))
        for name, request in requests.items()
    }


def _graphs(parts: Mapping[str, Part[Conversion]]) -> dict[str, Graph]:
    return {name: part.outcome.graph for name, part in parts.items()}
